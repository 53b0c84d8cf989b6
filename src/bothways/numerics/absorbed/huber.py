"""Huber's M-estimate with absorbed effects. Every iteration estimates the effects again."""

import numpy as np

from bothways.core.data import Array
from bothways.numerics.absorbed.design import AbsorbedDesign
from bothways.numerics.absorbed.projection import Projection
from bothways.numerics.huber import MAX_ITERATIONS, HuberFit, compute_huber_sd, compute_mad_scale
from bothways.numerics.least_squares import solve_weighted_step

_MAX_PROJECTIONS = 120
_MOMENTUM = 0.3


def fit_absorbed_huber(
    design: AbsorbedDesign, residuals: Array, k: float, frequencies: Array | None
) -> HuberFit:
    """Fit from the whitened least-squares `residuals`, (B, n), as `fit_huber` does.

    Each step is the least-squares fit of the clipped residuals, so all steps and data sets share
    one projection. That is slow if a level has few inliers, and reweighting then finishes the fit.
    """
    roots = design.projection.roots
    copy_roots = np.ones(len(roots)) if frequencies is None else np.sqrt(frequencies)
    min_scale = 1e-15 * np.linalg.norm(residuals, axis=1)
    current, active = residuals.copy(), np.arange(len(residuals))
    step, converged = np.zeros(residuals.shape), np.zeros((len(residuals), 1), bool)
    for _ in range(_MAX_PROJECTIONS):
        scale = compute_mad_scale(current[active] / copy_roots, frequencies)
        threshold = k * scale * copy_roots
        clipped = np.maximum(current[active], -threshold)
        clipped = np.minimum(clipped, threshold)
        fitted = design.projection.fit_effects(clipped) * roots + clipped @ design.q.T @ design.q
        step = fitted + _MOMENTUM * step
        current[active] -= step
        is_done = np.abs(fitted).max(axis=1) < 1e-9 * scale[:, 0]
        converged[active, 0] = is_done & (scale[:, 0] > min_scale[active])
        active, step = active[~is_done], step[~is_done]
        if not len(active):
            break
    for i in np.flatnonzero(~converged):
        current[i], converged[i] = _reweight_rows(design, current[i], k, frequencies, min_scale[i])
    parameter_count = len(design.q) + design.projection.rank
    sd, _ = compute_huber_sd(current / copy_roots, k, parameter_count, frequencies)
    return HuberFit((residuals - current) @ design.q.T, sd, converged)


def _reweight_rows(
    design: AbsorbedDesign, residuals: Array, k: float, frequencies: Array | None, min_scale: float
) -> tuple[Array, bool]:
    """Return one data set's whitened residuals, (n,), and whether the iteration converged."""
    factors, roots = design.projection.factors, design.projection.roots
    copies = np.ones(len(roots)) if frequencies is None else frequencies
    single_roots, converged = roots / np.sqrt(copies), False
    columns = np.vstack([design.q, residuals]) / roots
    for _ in range(MAX_ITERATIONS):
        single_residuals = columns[-1:] * single_roots
        if not (scale := compute_mad_scale(single_residuals, frequencies).item()) > min_scale:
            break
        weights = roots**2 * np.fmin(1, k * scale / np.abs(single_residuals))
        projection = Projection(factors, weights[0])
        centered = columns - projection.fit_effects(columns * projection.roots)
        step = solve_weighted_step(centered[None, :-1], weights, centered[-1:])
        updated = centered[-1] - step[0] @ centered[:-1]
        change, columns[-1] = np.abs((updated - columns[-1]) * roots).max(), updated
        if converged := bool(change < max(1e-8 * scale, min_scale)):
            break
    return columns[-1] * roots, converged
