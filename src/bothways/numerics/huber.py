"""Huber's M-estimate, by iteratively reweighted least squares."""

from typing import NamedTuple

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.numerics.least_squares import combine_basis_vectors, solve_weighted_step

MAX_ITERATIONS = 1000
_NORMAL_MAD = 0.6744897501960817


class HuberFit(NamedTuple):
    """`shift`, (B, p), is the change in θ from least squares. `sd`, (B, 1), replaces σ."""

    shift: Array
    sd: Array
    converged: Array


def compute_mad_scale(residuals: Array, frequencies: Array | None = None) -> Array:
    """Return the median absolute residual, scaled to estimate a normal σ: (B, 1).

    Each residual is repeated `frequencies`, (n,), times.
    """
    if frequencies is not None:
        order = np.abs(residuals).argsort()
        ranks, half = frequencies[order].cumsum(axis=1), frequencies.sum() / 2
        middle = np.stack([(ranks < half).sum(axis=1), (ranks <= half).sum(axis=1)], axis=1)
        medians = np.take_along_axis(residuals, np.take_along_axis(order, middle, 1), 1)
        return np.asarray(np.abs(medians).mean(axis=1, keepdims=True) / _NORMAL_MAD)
    # np.median partitions at several indices, which disables NumPy's SIMD partition.
    magnitudes, middle_index = np.abs(residuals), residuals.shape[1] // 2
    magnitudes.partition(middle_index)
    lower_median = magnitudes[:, : residuals.shape[1] - middle_index].max(axis=1)
    return np.asarray((lower_median + magnitudes[:, middle_index])[:, None] / (2 * _NORMAL_MAD))


def fit_huber(q: Array, residuals: Array, k: float, frequencies: Array | None = None) -> HuberFit:
    """Fit from least-squares `residuals` with the threshold `k`. The variance is Huber's H1.

    Each row is repeated `frequencies`, (n,), times, and `q` is orthonormal over the repeated rows.
    """
    copies = np.ones(q.shape[2]) if frequencies is None else frequencies
    p = q.shape[1]
    shift, active = np.zeros((len(residuals), p)), np.arange(len(residuals))
    min_scale = 1e-15 * np.sqrt(residuals**2 @ copies)[:, None]  # their rounding error
    for _ in range(MAX_ITERATIONS):
        basis = select_datasets(q, active)
        current_residuals = residuals[active] - combine_basis_vectors(basis, shift[active])
        scale = compute_mad_scale(current_residuals, frequencies)
        weights = copies * np.fmin(1, k * scale / np.abs(current_residuals))
        step = solve_weighted_step(basis, weights, current_residuals)
        shift[active] += step
        is_changing = np.abs(step) > np.maximum(1e-8 * scale, min_scale[active])
        active = active[(is_changing & (scale > min_scale[active])).any(axis=1)]
        if not len(active):
            break
    sd, scale = compute_huber_sd(residuals - combine_basis_vectors(q, shift), k, p, frequencies)
    converged = scale > min_scale
    converged[active] = False
    return HuberFit(shift, sd, converged)


def compute_huber_sd(
    residuals: Array, k: float, p: int, frequencies: Array | None
) -> tuple[Array, Array]:
    """Return the H1 replacement for σ and the MAD scale, each (B, 1), for `p` coefficients."""
    copies = np.ones(residuals.shape[1]) if frequencies is None else frequencies
    n, scale = copies.sum(), compute_mad_scale(residuals, frequencies)
    inlier_fraction = ((np.abs(residuals) <= k * scale) @ copies)[:, None] / n
    psi = np.clip(residuals, -k * scale, k * scale)
    correction = 1 + p / n * (1 - inlier_fraction) / inlier_fraction
    return correction * np.sqrt((psi**2 @ copies)[:, None] / (n - p)) / inlier_fraction, scale
