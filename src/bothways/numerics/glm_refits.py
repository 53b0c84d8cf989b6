"""Reweighted refits of generalized linear models, for the bootstraps."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.core.streams import Stream
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.numerics.cholesky import compute_packed_products
from bothways.numerics.expansions.averages import Average
from bothways.numerics.expansions.plans import Resampling
from bothways.numerics.expansions.refits import GlmRefits
from bothways.numerics.expansions.resampling import Refits, resample_refits
from bothways.numerics.factor_design import FactorDesign
from bothways.numerics.glm import GeneralizedLinearModel, Nuisance, RowWeights
from bothways.numerics.mle import fit_regular, fit_stiff
from bothways.numerics.patterns import Patterns
from bothways.numerics.scoring import ScoringSolver
from bothways.numerics.weights import Scheme, Weights

_PATTERNS_PER_TILE = 2**19
_WEIGHTS_PER_TILE = 2**19
_MAX_TILE_SIZE = 2**13  # in resamples of all data sets
_MAX_DRAWS_PER_TILE = 2**11


class Parameterization(NamedTuple):
    """B data sets of one design, with `start`, (B, p), and `contrasts`, (1, K, p)."""

    model: GeneralizedLinearModel[Any]
    start: Array
    contrasts: Array


def refit_glm(
    parameterizations: Sequence[Parameterization],
    cluster: Array | None,
    frequencies: Array | None,
    scheme: Scheme,
    draws: int,
    stream: Stream,
    patterns: Patterns,
    transform: Average | None = None,
    design: FactorDesign | None = None,
    optimum: tuple[Parameterization, Array] | None = None,
) -> Refits:
    """Return the refitted contrasts, (B, K, draws): ±∞ if separated, NaN if inestimable.

    A separated contrast without a unique sign, such as ∞ − ∞, is inestimable.
    The data sets share the weights. Each resample uses the first of `parameterizations` that gives
    a valid fit. Without `cluster`, `frequencies` counts the units in each row: (n,), or (2, n) for
    one data set's binomial events and non-events. With `transform`, its values replace the
    contrasts. With the `design` of a regular model's `patterns`, a `ScoringSolver` is tried first.
    `optimum` is one data set's regular parameterization that starts at its fit, and its contrasts,
    (K,); with it, many rows are expanded.
    """
    model, start, contrasts = parameterizations[0]
    p, n = model.q.shape[1:]
    events, trials = model.response, model.weights[0]
    copies = None if frequencies is None else frequencies.ravel()
    is_split = copies is not None and len(copies) > n
    if copies is None:
        unit_count = n if cluster is None else int(cluster.max()) + 1
    else:
        unit_count, row_totals = len(copies), copies.reshape(-1, n).sum(axis=0)
        events, trials = events / row_totals, trials / row_totals
    weights = Weights(scheme, unit_count, draws, stream, 1, copies)
    solver = design and ScoringSolver(
        model, patterns, design, start, contrasts[0], scheme == "multinomial"
    )
    tile_size = min(max(_PATTERNS_PER_TILE // len(patterns), 4 * p), _MAX_TILE_SIZE)

    @cache
    def compute_row_products() -> Array | None:
        is_useful = p * p * n <= 2**26 and not model.is_stiff
        return compute_packed_products(model.q[0]) if is_useful else None

    def weight_rows(w: Array, dtype: Any = float) -> RowWeights:
        w = np.ascontiguousarray(w.T, float if is_split else dtype)
        if is_split:
            return RowWeights(trials[None], trials, w[:n], w[:n] + w[n:])
        w = w if cluster is None else w[cluster]
        return RowWeights(events, trials, w, w)

    def refit_exactly(w: Array, _: Any = None) -> Array:
        """Return (B·D, K) results for the units' weights `w`, (D, units)."""
        estimates = np.full((len(model) * len(w), contrasts.shape[1]), np.nan)
        finite, pending = estimates.copy(), np.arange(len(estimates))
        rows, datasets = weight_rows(w, solver.dtype if solver else float), np.arange(len(model))
        if solver:
            refits = [
                solver.fit_resamples(datasets[tile], rows._replace(events=rows.events[tile]))
                for tile in split_into_tiles(len(model), tile_size // len(w))
            ]
            theta, estimates, is_valid, is_undefined = map(np.concatenate, zip(*refits))
            pending = pending[~is_valid]
            if transform:
                finite = theta @ contrasts[0].T
            else:
                estimates[is_undefined] = np.nan
            estimates[pending] = finite[pending] = np.nan
        for tile in split_into_tiles(len(pending), max(2**17 // n, 4 * p)):
            refit_with_line_search(w, pending[tile], estimates, finite)
        if transform:
            multipliers = rows.trial_weights.T
            multipliers = multipliers if copies is None else multipliers * (trials / model.weights)
            shape = len(model), len(w), -1
            return np.vstack(
                [
                    transform(coefficients, multipliers, np.isnan(limits), np.isinf(limits))
                    for coefficients, limits in zip(finite.reshape(shape), estimates.reshape(shape))
                ]
            )
        return estimates

    def refit_with_line_search(w: Array, pending: Array, estimates: Array, finite: Array) -> None:
        """Set the rows `pending` of `estimates` and `finite`."""
        for base, start, basis_contrasts in parameterizations:
            datasets, draw_indices = np.divmod(pending, len(w))
            rows = weight_rows(w[draw_indices])
            resamples = replace(
                base.select_datasets(datasets),
                response=rows.events[datasets] * rows.event_weights.T,
                weights=np.multiply(trials, rows.trial_weights.T, order="C"),
                products=compute_row_products(),
            )
            start = select_datasets(start, datasets)
            if base.is_stiff:
                solution = fit_stiff(resamples, start, basis_contrasts)
            else:
                solution = fit_regular(resamples, start, basis_contrasts, 2e-3)
            if transform:
                values = solution.estimate
                finite_values = solution.compute_finite_estimate(basis_contrasts)
                finite[pending[solution.is_valid]] = finite_values[solution.is_valid]
            else:
                values = solution.mask_undefined_limits(resamples, basis_contrasts)
            estimates[pending[solution.is_valid]] = values[solution.is_valid]
            if not len(pending := pending[~solution.is_valid]):
                break

    resampling = Resampling(weights, cluster, n if copies is None else len(copies))
    if optimum is not None and resampling.is_large:
        response = np.r_[trials, 0 * trials] if is_split else events[0]
        refits = _expand_model(*optimum, resampling.copies, response, trials, model.is_stiff)
        if (result := resample_refits(refits, transform, resampling, refit_exactly)) is not None:
            return Refits.stack_refits([result])
    draws_per_tile = min(_WEIGHTS_PER_TILE // n, _MAX_DRAWS_PER_TILE)
    tiles = split_into_tiles(draws, max(draws_per_tile, min(4 * p, 2**21 // n)))
    values = map_in_parallel(
        lambda t: refit_exactly(weights.sample_rows(t)).reshape(len(model), t.stop - t.start, -1),
        tiles,
    )
    return Refits.from_exact(np.concatenate([tile.mT for tile in values], axis=2))


def _expand_model(
    fit: Parameterization,
    limits: Array,
    copies: Array,
    response: Array,
    trials: Array,
    has_extreme_values: bool,
) -> GlmRefits:
    """Expand at `fit.start`. `copies` and one copy's `response` cover the rows once, or twice."""
    model, theta, (contrasts,) = fit
    n = model.design_rows
    model, nuisance = model.fix_nuisance(theta)
    offset = theta @ model.q[0] + (0 if model.offset is None else model.offset)
    model = replace(model, offset=offset, weights=trials[None])
    if len(copies) > n:
        model = model.select_rows(np.arange(len(copies)) % n, np.ones(1))
    model = replace(model, response=response[None])
    rows = model.compute_derivatives(0 * theta)
    scores = np.resize(nuisance.scores, len(copies)) / np.maximum(copies, 1)
    return GlmRefits(
        model.q[0],
        rows.gradient[0],
        rows.hessian[0],
        copies,
        contrasts,
        contrasts @ theta[0],
        limits,
        model,
        Nuisance(scores, nuisance.cross_information),
        has_extreme_values,
    )
