"""Rounding-error bounds for least squares, and tests for data that need more precision."""

from dataclasses import replace

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.numerics.least_squares import (
    LinearFit,
    combine_basis_vectors,
    project_onto_basis,
    solve_weighted_step,
)
from bothways.numerics.units import Units

EPSILON = np.finfo(float).eps
# A resample omits k given units with probability e⁻ᵏ, so larger sets are practically never omitted.
_MAX_OUTLIERS = 8
_MAX_DYNAMIC_RANGE = 1e11


def bound_rounding_error(
    fit: LinearFit, directions: Array, units: Units | None = None, power: float = 0
) -> Array:
    """Return a first-order bound on the rounding error of each contrast and its SE, (B, K).

    QR is exact for columns perturbed by ε times their norms. That changes a contrast by
    vᵀδXᵀe + aᵀ(δy − δX β), where a = Xv is its influence. With `units`, the bound is for a
    sandwich whose residuals are divided by (1 − leverage)^`power`.
    """
    amplification = fit.basis.amplification
    influence_error = np.abs(directions @ amplification.mT).sum(axis=-1)
    residual_norm = fit.sigma * np.sqrt(fit.df)
    fitted_error = np.abs(project_onto_basis(amplification, fit.coordinates)).sum(
        axis=-1, keepdims=True
    )
    lengths = np.linalg.norm(directions, axis=-1)
    if units is None:
        return np.asarray(EPSILON * (influence_error * residual_norm + lengths * fitted_error))
    influence, residuals = directions @ units.q, units.residuals[:, None]
    # An error that passes through I − H shrinks by √(1 − leverage) at each row.
    inflation, projected_inflation = (
        units.compute_inflation(power),
        units.compute_inflation(power - 0.5),
    )
    row_amplification = np.abs(amplification @ units.q).sum(axis=1, keepdims=True)
    return EPSILON * np.asarray(
        influence_error * np.linalg.norm(residuals * projected_inflation, axis=-1)
        + lengths * np.linalg.norm(row_amplification * residuals * inflation, axis=-1)
        + residual_norm * np.linalg.norm(row_amplification * influence * inflation, axis=-1)
        + fitted_error * np.linalg.norm(influence * projected_inflation, axis=-1)
    )


def detect_exact_fit(x: Array, y: Array) -> bool:
    """Return whether `y`, (n,), is in the column space of `x`, (n, p), up to rounding error."""
    x = x / np.maximum(np.abs(x).max(axis=0), np.finfo(float).tiny)
    coefficients = np.linalg.lstsq(x, y)[0]
    magnitude = (np.abs(x) @ np.abs(coefficients)).max()
    return bool(np.abs(y - x @ coefficients).max() <= 1e-13 * magnitude)


def detect_dominant_residuals(units: Units) -> Array:
    """Return a (B,) mask of data sets in which a few units cause 99.9% of the residual variance.

    Resampling distributions of such data have narrow modes, which float32 cannot resolve.
    """
    column_count, row_count = units.q.shape[1:]
    if units.frequencies is not None:
        units = replace(units, residuals=units.residuals * np.sqrt(units.frequencies))
    squares = units.residuals**2
    total = squares.sum(axis=-1)
    is_candidate = units.sum_within_units(squares).max(axis=-1) > total / (2 * _MAX_OUTLIERS)
    omitted_count = min(
        _MAX_OUTLIERS * row_count // units.unit_count, (row_count - column_count) // 2
    )
    if not is_candidate.any() or omitted_count < 1:
        return np.asarray(is_candidate)
    reductions = squares * units.compute_inflation(1)[:, 0]
    threshold = np.partition(reductions, -omitted_count, axis=-1)[:, -omitted_count, None]
    is_omitted = (reductions >= threshold).astype(float)
    # Omitting rows removes at most their squares over 1 − their summed leverage.
    leverage = units.leverage if units.frequencies is None else units.leverage * units.frequencies
    max_remainder = 1e-3 * total
    is_candidate &= np.vecdot(is_omitted, squares) >= (total - 2 * max_remainder) * (
        1 - np.vecdot(is_omitted, leverage)
    )
    if len(indices := np.flatnonzero(is_candidate)):
        q, weights = select_datasets(units.q, indices), 1 - is_omitted[indices]
        residuals = units.residuals[indices]
        residuals -= combine_basis_vectors(q, solve_weighted_step(q, weights, residuals))
        is_candidate[indices] = np.vecdot(weights, residuals**2) < max_remainder[indices]
    return np.asarray(is_candidate)


def detect_extreme_values(columns: Array) -> Array:
    """Return a (B, 1) mask of data sets whose `columns`, (B, p, n), exceed float64's precision.

    In such a column, a few values are over 1e11 times as far from the median as all the others.
    """
    # Ordinary columns exit early: one of these pairs has no extreme value, and yet is far apart.
    pair_count, n = _MAX_OUTLIERS + 1, columns.shape[-1]
    is_candidate = np.ones(columns.shape[:2], bool)
    if n >= 2 * pair_count:
        gaps = np.abs(columns[..., :pair_count] - columns[..., pair_count : 2 * pair_count])
        norms = np.sqrt(np.vecdot(columns, columns))
        is_candidate = gaps.min(axis=-1) <= 4 * norms / _MAX_DYNAMIC_RANGE
    ordered = np.sort(np.ascontiguousarray(columns[:, is_candidate.any(axis=0)]))
    # So do discrete ones: their range barely shrinks without the most extreme values.
    trimmed_count = min(_MAX_OUTLIERS, (n - 1) // 2)
    full_range, inner_range = (ordered[..., -1 - k] - ordered[..., k] for k in (0, trimmed_count))
    if ((full_range == 0) | (inner_range > 4 * full_range / _MAX_DYNAMIC_RANGE)).all():
        return np.zeros((len(columns), 1), bool)
    distances = np.abs(ordered - ordered[..., (n - 1) // 2, None])
    threshold = distances.max(axis=-1, keepdims=True) / _MAX_DYNAMIC_RANGE
    extreme_count = np.count_nonzero(distances > threshold, axis=-1)
    has_variation = np.count_nonzero(distances, axis=-1) > 2 * extreme_count
    return np.asarray((has_variation & (extreme_count <= _MAX_OUTLIERS)).any(axis=1, keepdims=True))
