"""Bootstrap refits of generalized linear models by Newton steps without a line search.

A concave likelihood has one stationary point, so its value is never needed, and float32 suffices.
A level without events, or with only events, is separated: its effect is ±∞, and its rows
are dropped. A refit that diverges or is ill conditioned is invalid, and is left to `fit_regular`.

Shapes: B data sets share m covariate patterns of n rows, and D draws of weights, so N = B·D.
"""

from typing import Any, NamedTuple

import numpy as np

from bothways.core.data import Array
from bothways.numerics.cholesky import compute_packed_products
from bothways.numerics.factor_design import FactorDesign
from bothways.numerics.glm import GeneralizedLinearModel, RowScorer, RowWeights
from bothways.numerics.patterns import Patterns

# A step that changes η by at most s, and has a length of λ SEs, leaves errors of at most s²/2 in η
# and s·λ/2 SEs. Only few patterns give exact ties, which `FLOAT32_TOLERANCE` must resolve.
_TOLERANCE, _TIE_TOLERANCE = 1e-2, 2e-3  # on s
_MAX_ERROR = 5e-4  # in SEs; the Monte Carlo SE of a limit from 9,999 draws is 50 times as large
_MAX_TIED_PATTERNS = 64
_MAX_STEP = 4
_MAX_ITERATIONS = 20
_MIN_PIVOT = 1e-4  # relative to the mean response, which sets the gradient's rounding error
_MIN_LEVEL_PIVOT = 1e-6  # relative to the level's events
_MAX_FLOAT32_TOTAL = 2**14  # more events or trials give SEs too small to resolve ties
_SEPARATED_ETA = 40


class Refits(NamedTuple):
    """`estimate`, (N, K), and `is_valid`, (N,), are those of a `Solution`.

    At `theta`, (N, p), the separated rows have almost their limiting means. `is_undefined`,
    (N, K), marks the contrasts that are ∞ − ∞.
    """

    theta: Array
    estimate: Array
    is_valid: Array
    is_undefined: Array


def _compute_step_excess(score: Array, events: Array, non_events: Array) -> Array:
    """Return the relative excess over Newton's step of the exact step for a level of equal rows."""
    event_ratio, non_event_ratio = score / (events - score), score / (non_events + score)
    ratio = np.log((1 + event_ratio) / (1 - non_event_ratio)) / (event_ratio + non_event_ratio)
    is_stable = (np.abs(event_ratio + non_event_ratio) > 0.01) & (ratio < np.inf)
    return np.asarray(np.where(is_stable, ratio - 1, 0))


class ScoringSolver:
    """Refits a regular `model` with one design from `start`, (B, p), for `contrasts`, (K, p).

    `design` has a row for each of `patterns`. A `start` of 0 is replaced by the data set's fit.
    `has_integer_weights` says whether resamples can tie.
    """

    def __init__(
        self,
        model: GeneralizedLinearModel[Any],
        patterns: Patterns,
        design: FactorDesign,
        start: Array,
        contrasts: Array,
        has_integer_weights: bool,
    ) -> None:
        is_small = max(model.response.sum(axis=1).max(), model.weights.sum()) <= _MAX_FLOAT32_TOTAL
        self.dtype = dtype = np.float32 if is_small else np.float64
        self._model, self._patterns, self._design = model, patterns, design.convert_dtype(dtype)
        self._contrasts, self._create_scorer = contrasts, model.prepare_scoring(patterns)
        self._start = (start @ design.from_basis).T.astype(dtype)
        offset = None if model.offset is None else patterns.select_columns(model.offset).T
        self._offset = None if offset is None else offset.astype(dtype)
        self._min_pivots = _MIN_PIVOT * model.response.mean(axis=1).astype(dtype)
        self._max_row_norm = float(np.linalg.norm(design.covariates, axis=0).max())
        can_tie = has_integer_weights and len(patterns) <= _MAX_TIED_PATTERNS + design.level_count
        self._tolerance = _TIE_TOLERANCE if can_tie else _TOLERANCE
        self._directions = design.level_directions @ design.to_basis
        loadings = contrasts @ self._directions.T
        norms = np.linalg.norm(contrasts, axis=1), np.linalg.norm(self._directions, axis=1)
        self._loadings = np.where(np.abs(loadings) > 1e-9 * np.outer(*norms), loadings, 0)
        # A dropped level of another factor leaves a direction free. A ridge penalty fixes it.
        slopes = design.level_directions[design.level_count :, design.level_count :]
        slopes = slopes / np.linalg.norm(slopes, axis=1, keepdims=True)
        self._ridges = compute_packed_products(slopes.T.astype(dtype))
        if len(index := np.flatnonzero(~start.any(axis=1))):
            ones = np.ones((model.design_rows, 1), dtype)
            weights = RowWeights(model.response[index], model.weights[0], ones, ones)
            phi, is_valid, *_ = self._fit_retained_rows(index, weights)
            self._start[:, index] = np.where(is_valid, phi, np.nan)

    def fit_resamples(self, datasets: Array, weights: RowWeights) -> Refits:
        """Fit the resamples of the data sets with the indices `datasets`."""
        phi, is_valid, signs, trials = self._fit_retained_rows(datasets, weights)
        level_count = self._design.level_count
        np.copyto(phi[:level_count], 0, where=signs[:level_count] != 0)
        theta = phi.T @ self._design.to_basis
        estimate = theta @ self._contrasts.T
        is_undefined = np.zeros(estimate.shape, bool)
        if len(index := np.flatnonzero((signs | (trials == 0)).any(axis=0))):
            signs, trials = signs.T[index].astype(float), trials.T[index]
            magnitudes = np.abs(self._loadings.T)
            directions = np.sign(self._loadings.T)
            is_undefined[index] = np.abs(signs @ directions) < np.abs(signs) @ np.abs(directions)
            # Of two levels that are separated in the same direction, the larger is more extreme.
            ranks = np.arange(signs.shape[1]) / (1 + signs.shape[1])
            recession = signs * np.log(2 + trials + ranks)
            theta[index] += (_SEPARATED_ETA * signs + recession) @ self._directions
            infinities = np.copysign(np.inf, recession @ self._loadings.T)
            values = np.where(np.abs(recession) @ magnitudes > 0, infinities, estimate[index])
            estimate[index] = np.where((trials == 0) @ magnitudes > 0, np.nan, values)
        return Refits(theta, estimate, is_valid, is_undefined)

    def _sum_outcomes(self, weights: RowWeights) -> tuple[Array, Array, Array, Array]:
        """Return the patterns' events and trials, (m, N), and the levels' events and trials.

        In a model with trials, the last is the levels' non-events.
        """
        events, trials, event_weights, trial_weights = weights
        sum_products, levels = self._patterns.sum_products, self._design.all_indicators
        response = sum_products(events, event_weights).astype(self.dtype, copy=False)
        if not self._model.has_trials:
            totals = sum_products(trials[None], trial_weights)
            if len(events) > 1:
                totals = np.tile(totals, len(events))
            return response, totals, levels @ response, levels @ totals
        # Non-events have their own sums, since a difference of float32 sums could round to 0.
        if event_weights is trial_weights:
            totals = sum_products(trials - events, trial_weights)
        else:
            totals = sum_products(trials[None], trial_weights - event_weights).astype(self.dtype)
        non_events = levels @ totals
        return response, np.add(totals, response, out=totals), levels @ response, non_events

    def _fit_retained_rows(self, datasets: Array, weights: RowWeights) -> tuple[Array, ...]:
        """Return φ, (p, N), a mask of valid fits, and all levels' recession signs and trials."""
        levels, level_count = self._design.all_indicators, self._design.level_count
        response, totals, events, trials = self._sum_outcomes(weights)
        non_events = trials if self._model.has_trials else np.full_like(events, np.inf)
        trials = trials + events if self._model.has_trials else trials
        signs = np.subtract(non_events == 0, events == 0, dtype=np.int8) * (trials > 0)
        is_dropped, is_identified = (events == 0) | (non_events == 0), np.ones(signs.shape[1], bool)
        draw_count = weights.event_weights.shape[1]
        min_pivots, ridges = self._min_pivots[datasets].repeat(draw_count), None
        if len(index := np.flatnonzero(is_dropped[level_count:].any(axis=0))):
            ridges = is_dropped[level_count:] * (min_pivots / _MIN_PIVOT)
            # Separated levels can overlap. They are not aliased if each has a row of its own.
            is_separated = signs[:, index] != 0
            is_own = (levels.T @ is_separated == 1) & (totals[:, index] > 0)
            is_identified[index] = ((levels @ is_own > 0) | ~is_separated).all(axis=0)
        is_retained = levels.T @ is_dropped.astype(self.dtype) == 0 if is_dropped.any() else None
        counts = np.stack([events[:level_count], non_events[:level_count]])
        np.copyto(counts, np.nan, where=is_dropped[:level_count])
        scorer = self._create_scorer(datasets, response, totals, is_retained, weights)
        phi, is_valid = self._iterate_steps(
            scorer, self._start[:, datasets], counts, min_pivots, ridges
        )
        return phi, is_valid & is_identified, signs, trials

    def _iterate_steps(
        self, scorer: RowScorer, start: Array, counts: Array, min_pivots: Array, ridges: Any
    ) -> tuple[Array, Array]:
        """Return φ, (p, N), and a mask of convergence. `start` is (p, B).

        `counts`, (2, G, N), are each level's events and non-events, or NaN if it is dropped.
        `ridges`, None or (other levels, N), are the weights of the other levels' penalties.
        """
        design, level_count, count = self._design, self._design.level_count, len(min_pivots)
        phi, index = start.repeat(count // start.shape[1], axis=1), np.arange(count)
        result, is_valid = phi, np.zeros(count, bool)
        for iteration in range(_MAX_ITERATIONS):
            eta = design.columns.T @ (phi if iteration else start)
            gradient, hessian, is_settled = scorer.score_rows(
                eta if self._offset is None else np.add(eta, self._offset, out=eta)
            )
            factors = design.factor_gram(
                hessian.T, None if ridges is None else self._ridges @ ridges
            )
            score = design.columns @ gradient
            step = factors.solve(score)
            if iteration < 2:
                linear = score[:level_count] * factors.inverse_totals
                step[:level_count] += linear * _compute_step_excess(score[:level_count], *counts)
            slopes = step[level_count:]
            size = np.abs(step[:level_count]).max(axis=0, initial=0)
            size += np.sqrt(np.einsum("dn,dn->n", slopes, slopes)) * self._max_row_norm
            squared_error = np.einsum("pn,pn->n", score, step) * size**2 / 4
            if (size > _MAX_STEP).any():
                step /= np.maximum(size / _MAX_STEP, 1)
            phi += step
            is_singular = (factors.totals <= _MIN_LEVEL_PIVOT * counts[0]).any(axis=0)
            is_regular = np.isfinite(size) & ~is_singular
            if factors.within is not None:
                is_regular &= factors.within.pivots.min(axis=0) > min_pivots
            is_accurate = (size < self._tolerance) & (squared_error < _MAX_ERROR**2)
            is_done = is_regular & is_settled & is_accurate
            active = np.flatnonzero(is_regular & ~is_done)
            if len(active) > 0.7 * len(index):  # a copy would cost more than it saves
                continue
            is_valid[index] = is_done
            if phi is not result:
                result[:, index] = phi
            if not len(active):
                break
            index, min_pivots = index[active], min_pivots[active]
            phi, counts = phi.take(active, axis=1), counts.take(active, axis=2)
            ridges = None if ridges is None else ridges.take(active, axis=1)
            scorer = scorer.select_resamples(active)
        return result, is_valid
