"""Beta and binomial distributions on the logit scale t, which is precise near both 0 and 1.

Swapping successes with failures maps t to −t, so upper limits are computed as lower limits.
"""

from typing import Any

import numpy as np
from scipy import special

from bothways.core.data import Array


def compute_beta_cdf(a: Any, b: Any, t: Any) -> Array:
    """Return P(logit X ≤ t) for X ~ Beta(a, b)."""
    a, b, t = np.broadcast_arrays(a, b, t)
    is_extreme = (t > 6) | (t < -700)
    if not is_extreme.any():
        return np.asarray(special.betainc(a, b, special.expit(t)))
    result = np.empty(t.shape)
    result[~is_extreme] = special.betainc(
        a[~is_extreme], b[~is_extreme], special.expit(t[~is_extreme])
    )
    a, b, t = a[is_extreme], b[is_extreme], t[is_extreme]
    # With a small shape there is mass where p or 1 − p underflows. That tail is a power law.
    shape = np.where(t < 0, a, b)
    tail = np.exp(-shape * np.abs(t) - np.log(shape) - special.betaln(a, b))
    result[is_extreme] = np.select(
        [t < 0, t > 700], [tail, 1 - tail], special.betaincc(b, a, special.expit(-t))
    )
    return result


def compute_log_kernel(a: Any, b: Any, t: Any) -> Array:
    """Return a·log p + b·log(1 − p) at p = expit(t)."""
    log_correction = np.log1p(np.exp(-np.abs(t)))
    return np.asarray(a * np.minimum(t, 0) - b * np.maximum(t, 0) - (a + b) * log_correction)


def compute_log_evidence(a: Array, b: Array, successes: Array, failures: Array) -> Array:
    """Return log B(a + successes, b + failures) − log B(a, b).

    For large shapes the difference cancels, so the leading terms of Stirling's series are
    subtracted analytically.
    """
    new_a, new_b = a + successes, b + failures
    if np.max(a + b) < 1e6:
        return np.asarray(special.betaln(new_a, new_b) - special.betaln(a, b))
    shift = (successes * b - failures * a) / (new_a + new_b)
    leading = a * np.log1p(shift / a) + b * np.log1p(-shift / b)
    leading += compute_log_kernel(successes, failures, np.log(new_a / new_b))
    return np.asarray(leading + _compute_remainder(new_a, new_b) - _compute_remainder(a, b))


def _compute_remainder(a: Array, b: Array) -> Array:
    """Return log B(a, b) − a·log(a / (a + b)) − b·log(b / (a + b))."""
    x = np.stack([a, b, a + b])
    series = np.log(2 * np.pi / x) / 2 + 1 / (12 * x)
    terms = np.where(x > 1e3, series, special.gammaln(x) - x * np.log(x) + x)
    return np.asarray(terms[0] + terms[1] - terms[2])


def compute_beta_quantile(a: Any, b: Any, probability: Any) -> Array:
    """Return the logit of a Beta(a, b) quantile: −∞ if a = 0, and ∞ if b = 0.

    SciPy's betaincinv is wrong by a factor of 2 at (1000, 1e9), so this inverts the CDF. The log
    CDF is concave in t, and Halley's method from a Cornish–Fisher start mostly needs one step.
    """
    a, b, probability = np.broadcast_arrays(a, b, probability)
    is_upper = probability > 0.5
    a, b, probability = (
        np.where(is_upper, b, a),
        np.where(is_upper, a, b),
        np.where(is_upper, 1 - probability, probability),
    )
    result = np.where((a == 0) | (probability == 0), -np.inf, np.where(b == 0, np.inf, np.nan))
    indices = np.flatnonzero(np.isnan(result))
    a, b, probability = (array.ravel()[indices].astype(float) for array in (a, b, probability))
    log_probability, log_beta = np.log(probability), special.betaln(a, b)
    # Each tail probability is bounded above by its asymptotic power law, which brackets the root.
    low, high = (log_probability + np.log(a) + log_beta) / a, -(np.log(b / 2) + log_beta) / b
    t = np.fmin(np.fmax(_approximate_quantile(a, b, special.ndtri(probability)), low), high)
    t = np.where((a < 1) | (log_probability < -4 * a - 4), low, t)
    for _ in range(200):
        log_cdf = np.log(compute_beta_cdf(a, b, t))
        slope = np.exp(compute_log_kernel(a, b, t) - log_beta - log_cdf)
        residual = log_cdf - log_probability
        curvature = (a * special.expit(-t) - b * special.expit(t)) / slope - 1
        low, high = np.where(residual < 0, t, low), np.where(residual < 0, high, t)
        t = t - residual / slope / np.clip(1 - residual * curvature / 2, 0.5, 2)
        is_active = ~(np.abs(residual) < 1e-4)
        t = np.where(is_active & ~((t > low) & (t < high)), (low + high) / 2, t)
        result.flat[indices] = t
        if not is_active.any():
            break
        indices, a, b, t, low, high, log_probability, log_beta = (
            array[is_active] for array in (indices, a, b, t, low, high, log_probability, log_beta)
        )
    return np.asarray(np.where(is_upper, -result, result))


def _approximate_quantile(a: Array, b: Array, z: Array) -> Array:
    """Return the Cornish–Fisher approximation to the logit quantile at the normal score `z`.

    The cumulants are polygamma functions, approximated by powers of 1/(a − ½) and 1/(b − ½).
    """
    u, v = 1 / (a - 0.5), 1 / (b - 0.5)
    u2, v2, z2 = u * u, v * v, z * z
    cubes = u2 * u + v2 * v
    variance = u + v - cubes / 12
    sd = np.sqrt(variance)
    skewness, kurtosis = (v2 - u2) / (variance * sd), 2 * cubes / variance**2
    w = (
        z
        + (z2 - 1) * skewness / 6
        + z * ((z2 - 3) * kurtosis / 24 - (2 * z2 - 5) * skewness**2 / 36)
    )
    return np.asarray(np.log(v / u) + (u2 - v2) / 24 + sd * w)


def compute_binomial_upper_tail(y: Any, n: Any, t: Any) -> Array:
    """Return P(Y ≥ y) for Y ~ Binomial(n, expit t)."""
    interior_tail = compute_beta_cdf(np.maximum(y, 1), np.maximum(n - y + 1, 1), t)
    return np.where(y <= 0, 1.0, np.where(y > n, 0.0, interior_tail))


def compute_binomial_cdf(y: Any, n: Any, t: Any) -> Array:
    """Return P(Y ≤ y) for Y ~ Binomial(n, expit t)."""
    return compute_binomial_upper_tail(n - y, n, -t)


def compute_count_window(mean: Any, variance: Any, tail_probability: Any) -> tuple[Array, Array]:
    """Return the range of a binomial or Poisson count that omits at most `tail_probability` per
    tail, by Bernstein's bound."""
    log_bound = -np.log(tail_probability)
    half_width = log_bound / 3 + np.sqrt(log_bound * log_bound / 9 + 2 * log_bound * variance)
    half_width = half_width * (variance > 0)
    return np.maximum(np.floor(mean - half_width), 0), np.ceil(mean + half_width)


def compute_binomial_window(n: Any, p: Any, tail_probability: Any) -> tuple[Array, Array]:
    low, high = compute_count_window(n * p, n * p * (1 - p), tail_probability)
    return low, np.minimum(high, n)


def compute_binomial_quantile(n: Array, t: Array, probability: Any) -> Array:
    """Return the smallest k with P(Y ≤ k) ≥ `probability`, by bisection."""
    low, high = compute_binomial_window(
        n, special.expit(t), np.minimum(probability, 1 - probability)
    )
    low = low - 1
    while np.any(high - low > 1):
        middle = np.ceil((low + high) / 2)
        is_upper_bound = compute_binomial_cdf(middle, n, t) >= probability
        low, high = np.where(is_upper_bound, low, middle), np.where(is_upper_bound, middle, high)
    return high


def compute_binomial_probabilities(n: float, p: Array, first_count: int, last_count: int) -> Array:
    """Return P(Y = y) for y from `first_count` to `last_count`, with one row for each `p`.

    Rows are normalized, so the range must contain almost all of the mass. Ratios of adjacent
    terms avoid the cancellation in log-gamma differences at large `n`.
    """
    y = np.arange(first_count, last_count + 1.0)
    t = np.clip(special.logit(p), -800, 800)
    center_logit = special.logit(((first_count + last_count) / 2 + 0.5) / (n + 1))
    log_ratios = np.log((n - y[:-1]) / y[1:]) + center_logit
    log_weights = np.concatenate([[0], np.cumsum(log_ratios)])
    mode = np.clip(np.floor((n + 1) * p) - first_count, 0, len(y) - 1).astype(np.intp)
    logit_shift, offsets = t - center_logit, y - y[len(y) // 2]
    factors = np.column_stack(
        [np.ones(len(p)), logit_shift, -log_weights[mode] - logit_shift * offsets[mode]]
    )
    log_probabilities = factors @ np.stack([log_weights, offsets, np.ones(len(y))])
    probabilities = np.exp(log_probabilities, out=log_probabilities)
    probabilities *= 1 / (probabilities @ np.ones((len(y), 1)))
    return np.asarray(probabilities)
