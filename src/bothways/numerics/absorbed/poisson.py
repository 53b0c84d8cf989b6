"""Newton's method for a Poisson regression with absorbed effects."""

from typing import NamedTuple

import numpy as np

from bothways.core.data import Array
from bothways.numerics.absorbed.projection import Factors, Projection, invert_roots

_MAX_ITERATIONS = 200
_MAX_HALVINGS = 60
_STEP_TOLERANCE = 1e-9  # in the linear predictor
_RANK_TOLERANCE = 1e-10


class PoissonSolution(NamedTuple):
    """The maximum, and the weighted least-squares problem at it.

    `mean`, (n,), includes the weights, and is 0 in separated rows. `q`, (p, n), is the whitened
    basis, and `to_coefficients`, (p, p), maps its coordinates; both are 0 in the dimensions that
    only separated rows determine. The rows of `null_vectors` span those dimensions, and those of
    `drifts` are the directions in which the coefficients diverge, fastest first.
    """

    coefficients: Array
    mean: Array
    projection: Projection
    q: Array
    to_coefficients: Array
    null_vectors: Array
    drifts: Array
    has_converged: bool


def fit_poisson(factors: Factors, x: Array, events: Array, log_exposure: Array) -> PoissonSolution:
    """Fit `events`, (n,), with mean exp(`log_exposure` + effects + coefficients @ `x`)."""
    is_active = np.ones(len(events), bool)
    for codes in (factors.levels, *factors.columns.T):
        is_active &= np.bincount(codes, events)[codes] > 0
    maxima = np.full(factors.level_count, -np.inf)
    np.maximum.at(maxima, factors.levels, log_exposure)
    eta = log_exposure - maxima[factors.levels]
    rates = np.bincount(factors.levels, events) / np.bincount(factors.levels, np.exp(eta))
    eta += np.log(np.where(rates > 0, rates, 1))[factors.levels]
    coefficients, drifts = np.zeros(len(x)), np.empty((0, len(x)))
    for _ in range(_MAX_ITERATIONS):
        mean = np.where(is_active, np.exp(np.clip(eta, -600, 600)), 0)
        projection, residuals = Projection(factors, mean), (events - mean) * invert_roots(mean)
        centered = projection.remove_effects(x)
        scales = invert_roots(x**2 @ mean)
        left, singular, right = np.linalg.svd((centered * projection.roots).T * scales, False)
        is_kept = singular > _RANK_TOLERANCE
        q = left.T * is_kept[:, None]
        to_coefficients = scales[:, None] * right.T / np.where(is_kept, singular, np.inf)
        step = to_coefficients @ (q @ residuals)
        eta_step = (projection.fit_effects(residuals[None])[0] + step @ centered) * is_active
        if has_converged := bool(np.abs(eta_step).max() < _STEP_TOLERANCE):
            coefficients += step
            break
        # The likelihood rises without bound along a step that only lowers rows without events.
        if eta_step.min() < -0.1 and np.where(events > 0, np.abs(eta_step), eta_step).max() < 1e-6:
            is_active &= eta_step > -1e-3
            drifts = np.vstack([drifts, step])
            continue
        size = _find_step_size(events, mean, eta_step)
        coefficients += size * step
        eta += size * eta_step
    null_vectors = right[~is_kept] * np.where(scales > 0, scales, 1)
    return PoissonSolution(
        coefficients, mean, projection, q, to_coefficients, null_vectors, drifts, has_converged
    )


def _find_step_size(events: Array, mean: Array, eta_step: Array) -> float:
    """Return the largest power of ½ that does not lower the likelihood."""
    size = 1.0
    for _ in range(_MAX_HALVINGS if np.abs(eta_step).max() > 0.1 else 0):
        if size * events @ eta_step >= mean @ np.expm1(size * eta_step):
            break
        size /= 2
    return size
