"""The gamma distribution with rate 1 on the log scale t, and Poisson probabilities."""

from typing import Any

import numpy as np
from scipy import special

from bothways.core.data import Array

# For larger shapes, SciPy's gammainc truncates its series beyond 4.5 SDs: at 1e12 it is 100 times
# too small. The expansions that replace it have a relative error below 1e-9.
_MAX_SERIES_SHAPE = 1e5


def compute_gamma_tail(shape: Any, t: Any, is_upper: bool = False) -> Array:
    """Return P(log X ≤ t), or P(log X > t) if `is_upper`. X is 0 if `shape` is 0."""
    shape, t = np.broadcast_arrays(shape, t)
    is_large = (shape > _MAX_SERIES_SHAPE) & np.isfinite(t)
    incomplete_gamma = special.gammaincc if is_upper else special.gammainc
    tail = np.array(incomplete_gamma(np.where(is_large, 1, shape), np.exp(t)))
    # With a small shape there is mass where X underflows. That tail is a power law.
    if (is_tiny := (t < -700) | (shape == 0)).any():
        lower = np.exp(np.where(shape == 0, 0, shape * t) - special.gammaln(shape + 1))
        tail = np.where(is_tiny, 1 - lower if is_upper else lower, tail)
    if is_large.any():  # Temme's uniform expansion
        a, u = shape[is_large], t[is_large] - np.log(shape[is_large])
        eta = np.sign(u) * np.sqrt(2 * np.maximum(np.expm1(u) - u, 0))
        coefficient = np.where(np.abs(u) < 1e-4, eta / 12 - 1 / 3, 1 / np.expm1(u) - 1 / eta)
        correction = coefficient * np.exp(-a * eta**2 / 2) / np.sqrt(2 * np.pi * a)
        sign = -1 if is_upper else 1
        tail[is_large] = special.ndtr(sign * eta * np.sqrt(a)) - sign * correction
    return np.where(np.isnan(t), np.nan, tail)


def compute_gamma_quantile(shape: Any, probability: Any, is_upper: bool = False) -> Array:
    """Return the t at which `compute_gamma_tail` equals `probability`: −∞ if `shape` is 0."""
    inverse = special.gammainccinv if is_upper else special.gammaincinv
    t = np.log(inverse(np.minimum(shape, _MAX_SERIES_SHAPE), probability))
    log_cdf = np.log1p(-probability) if is_upper else np.log(probability)
    t = np.where(t > -700, t, (log_cdf + special.gammaln(shape + 1)) / shape)
    z, sd = special.ndtri(probability) * (-1 if is_upper else 1), np.sqrt(shape)
    cornish_fisher = (
        z * sd
        + (z**2 - 1) / 3
        + (z**3 - 7 * z) / (36 * sd)
        - (3 * z**4 + 7 * z**2 - 16) / (810 * shape)
    )
    return np.asarray(np.where(shape > _MAX_SERIES_SHAPE, np.log(shape + cornish_fisher), t))


def compute_poisson_probabilities(means: Array, first_count: int, last_count: int) -> Array:
    """Return P(Y = y) for y from `first_count` to `last_count`, with one row for each of `means`.

    Rows are normalized, so they are conditional on that range. Ratios of adjacent terms avoid the
    cancellation in log-gamma differences at large counts.
    """
    y, center = np.arange(first_count, last_count + 1.0), (first_count + last_count + 1) / 2
    log_weights = np.concatenate([[0], np.cumsum(np.log(center / y[1:]))])
    log_weights = log_weights + np.maximum(np.log(means / center), -800)[:, None] * (y - y[0])
    return np.asarray(special.softmax(log_weights, axis=1))
