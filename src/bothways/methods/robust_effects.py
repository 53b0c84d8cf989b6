"""Draws of nonlinear effects from priors on coefficients and the jackknife's t likelihood.

A prior can move the coefficients far from their estimates, where the effect's Jacobian no longer
holds. So the effect is evaluated at each draw of the coefficients.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
lazy from scipy import stats

from bothways.core.data import Array
from bothways.core.protocols import Context
from bothways.core.streams import Stream
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.methods.sandwich import Jackknife
from bothways.models.functional_fit import AverageContrasts, FunctionalFit
from bothways.models.two_way import compute_jackknife_influence
from bothways.numerics.scale_mixture import build_scale_mixture
from bothways.numerics.t_likelihood import DistributionPrior, sample_several_priors

_NORMAL_DF = 100  # from here on, t limits are within about 1% of normal ones


def sample_effects(
    priors: dict[int, Any], extra_contrasts: Array, fit: FunctionalFit, df: Array, context: Context
) -> tuple[Array, Array, Array]:
    """Return draws of `extra_contrasts`, (J, T), and of each contrast, as (B, K, J + 1, D).

    Also return the `relative_error` of `Draws`, and the sampler's convergence, both (B, K). The
    draws are NaN if a coefficient with a prior has no finite estimate and standard error.
    """
    influence = np.nan_to_num(compute_jackknife_influence(fit.base), posinf=0, neginf=0)
    roots = np.linalg.qr(influence.mT, mode="r").mT
    divisors = np.ones(df.shape)  # the jackknife's a, for each contrast's Jacobian
    if fit.data.second_cluster is None:
        divisors = fit.linearized.compute_sandwich_se(1) / Jackknife().compute_std_error(
            fit.linearized
        )
    is_usable = np.isfinite(fit.base.estimate) & roots.any(axis=-1)
    estimates = fit.base.finite_estimate
    values = np.full((*df.shape, len(extra_contrasts) + 1, context.draws), np.nan)
    errors, is_reliable = np.zeros(df.shape), np.ones(df.shape, bool)
    for b, k in np.ndindex(df.shape):
        if not (is_usable[b, list(priors)].all() and divisors[b, k] > 0):
            continue
        stream = context.stream.derive_child(b, k)
        coefficients, is_reliable[b, k] = _sample_coefficients(
            priors, estimates[b], roots[b] / divisors[b, k], df.item(b, k), context.draws, stream
        )
        average = replace(fit.average, contrasts=np.vstack([extra_contrasts, fit.contrasts[k]]))
        partition_fit, variance_ratio = _select_partition(fit, (b, k))
        refits = partition_fit.average_draws(average, b, coefficients, stream)
        values[b, k], errors[b, k] = refits.values, refits.relative_error[-1]
        if df[b, k] < _NORMAL_DF or variance_ratio > 1.02:
            rng = stream.derive_child("scale").create_generator()
            variances = variance_ratio * df[b, k] / rng.chisquare(df[b, k], context.draws)
            values[b, k] = _scale_averaging_error(refits.values, average, coefficients, variances)
    return values, errors, is_reliable


def _select_partition(fit: FunctionalFit, index: tuple[int, int]) -> tuple[FunctionalFit, float]:
    """Return the fit whose units get Dirichlet weights, and the factor that their variance lacks.

    Under two-way clusters it is the partition in which the average at `index` varies most.
    """
    ratio = 1.0
    if fit.data.second_cluster is not None:
        fits = cast(Sequence[FunctionalFit], fit.partition_fits)
        first, second, both = (np.sum(each.average_influence[index] ** 2) for each in fits)
        fit = fits[int(second > first)]
        ratio = float(np.fmax((first + second - both) / max(first, second), 1))
    frequencies = fit.unit_frequencies
    return fit, ratio * (1 + 1 / (fit.unit_count if frequencies is None else frequencies.sum()))


def _sample_coefficients(
    priors: dict[int, Any], estimate: Array, root: Array, df: float, draw_count: int, stream: Stream
) -> tuple[Array, bool]:
    """Return (D, p) draws for the scale matrix `root` @ `root`.T, and whether they converged."""
    indices = list(priors)
    root = np.pad(root, [(0, 0), (0, len(root) - root.shape[1])])  # with fewer units than terms
    if all(isinstance(prior, tuple) for prior in priors.values()):
        means, sds = np.transpose(list(priors.values()))
        rows, offsets = root[indices] / sds[:, None], (means - estimate[indices]) / sds
        mixture = build_scale_mixture(rows[None], offsets[None], df)
        coordinates = mixture.sample_coordinates(stream.create_generator(), draw_count)
        return estimate + coordinates @ root.T, True
    distributions = [
        DistributionPrior(stats.norm(*prior)) if isinstance(prior, tuple) else prior
        for prior in priors.values()
    ]
    order = [*indices, *range(len(estimate))]
    deviations, is_reliable = sample_several_priors(
        distributions, estimate[order], root[order], df, draw_count, stream
    )
    return estimate + deviations, is_reliable


def _scale_averaging_error(
    values: Array, average: AverageContrasts, coefficients: Array, variances: Array
) -> Array:
    """Multiply the Dirichlet weights' part of `values`, (J + 1, D), by √`variances`, (D,)."""
    tiles = split_into_tiles(len(coefficients), max(2**17 // len(average.effect.x), 8))
    unweighted = np.vstack(list(map_in_parallel(lambda t: average(coefficients[t]), tiles))).T
    scaled = unweighted + (values - unweighted) * np.sqrt(variances)
    return np.where(np.isfinite(values), scaled, values)
