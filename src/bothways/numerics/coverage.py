"""The infimum over p of an interval's coverage."""

from itertools import pairwise

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.numerics.beta import compute_binomial_cdf


def _compute_limit_cdf(limits: Array, p: Array, is_strict: bool) -> Array:
    """Return P(limits[Y] ≤ p) for Y ~ Binomial(n, p), or P(limits[Y] < p) if `is_strict`.

    Each nondecreasing run of `limits` contributes one difference of binomial CDFs.
    """
    n, t, total = len(limits) - 1, special.logit(p), np.zeros(len(p))
    for start, stop in pairwise([0, *np.flatnonzero(limits[1:] < limits[:-1]) + 1, n + 1]):
        count = np.searchsorted(limits[start:stop], p, "left" if is_strict else "right")
        is_nonempty = count > 0
        total[is_nonempty] += compute_binomial_cdf(
            start + count[is_nonempty] - 1, n, t[is_nonempty]
        ) - compute_binomial_cdf(start - 1, n, t[is_nonempty])
    return total


def compute_infimum_coverage(low: Array, high: Array) -> tuple[float, float]:
    """Return the infimum of coverage and its p, given the limits for y = 0 … n.

    An interval with a NaN limit does not cover. Between adjacent endpoints the covering outcomes
    are fixed, and their probability has no interior minimum. The infimum is therefore a one-sided
    limit at an endpoint, which a grid of p would miss.
    """
    is_undefined = np.isnan(low) | np.isnan(high)
    low, high = np.where(is_undefined, 2, low), np.where(is_undefined, 2, high)
    lower_endpoints = np.append(low[(low > 0) & (low < 1)], 1)
    upper_endpoints = np.append(high[(high > 0) & (high < 1)], 0)
    coverage = np.concatenate(
        [
            _compute_limit_cdf(low, p, is_strict) - _compute_limit_cdf(high, p, is_strict)
            for p, is_strict in ((lower_endpoints, True), (upper_endpoints, False))
        ]
    )
    points = np.concatenate([lower_endpoints, upper_endpoints])
    return max(float(coverage.min()), 0), float(points[coverage <= coverage.min() + 1e-10].min())
