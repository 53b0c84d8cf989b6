"""The resampling of order statistics of independent rows. `values` are sorted."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.numerics.weights import Scheme


def _interpolate_values(low: Array, high: Array, fraction: Array) -> Array:
    return np.asarray(low + fraction * (high - low))


def compute_quantile(values: Array, level: float) -> Array:
    """Return the quantile of NumPy and R of `values`, (B, n), as (B, 1)."""
    fraction, rank = np.modf([(values.shape[1] - 1) * level])
    low, high = (values.take(rank.astype(int) + step, axis=1, mode="clip") for step in (0, 1))
    return _interpolate_values(low, high, fraction)


def resample_quantiles(
    values: Array,
    levels: Sequence[float],
    scheme: Scheme,
    draw_count: int,
    rng: np.random.Generator,
) -> Array:
    """Return joint draws of weighted quantiles, (levels, B, D), for `values`, (B, n).

    No weights are generated. A resample's order statistics are at the indices floor(n × U), for
    the order statistics U of n uniforms. Cumulative Dirichlet weights are the order statistics of
    n − 1 uniforms, so the number below a threshold is binomial.
    """
    batch_size, n = values.shape
    fractions, ranks = np.modf((n - 1) * np.array(levels))
    ranks, inverse = np.unique(np.minimum([ranks, ranks + 1], n - 1), return_inverse=True)
    if scheme == "multinomial":
        gaps = np.diff(ranks, prepend=-1, append=n)
        sums = rng.standard_gamma(gaps, (batch_size, draw_count, len(gaps))).cumsum(axis=-1)
        indices = np.minimum(n * sums[..., :-1] / sums[..., -1:], n - 1).astype(np.intp)
    else:
        probabilities = np.diff((ranks + 0.5) / n, prepend=0, append=1)
        indices = rng.multinomial(n - 1, probabilities, (batch_size, draw_count))
        indices = indices.cumsum(axis=-1)[..., :-1]
    selected = np.moveaxis(values[np.arange(batch_size)[:, None, None], indices], -1, 0)
    low, high = selected[inverse.reshape(2, -1)]
    return _interpolate_values(low, high, fractions[:, None, None])


def jackknife_quantile(values: Array, level: float) -> Array:
    """Return the quantile without each of `values`, (B, n), in turn."""
    n = values.shape[1]
    fraction, rank = np.modf(max(n - 2, 0) * level)
    ranks = (np.minimum(k + (np.arange(n) <= k), n - 1) for k in (int(rank), int(rank) + 1))
    low, high = (values[:, each] for each in ranks)
    return _interpolate_values(low, high, fraction)


def compute_binomial_cdf(count: Array | int, n: int, probability: float) -> Array:
    return np.where(
        count < n, special.betaincc(count + 1, np.maximum(n - count, 1), probability), 1
    )


def find_limit_rank(n: int, level: float, tail: float) -> int:
    """Return the highest rank that exceeds the `level` quantile with a probability up to `tail`.

    Ranks start at 1, and 0 means that even the minimum does not qualify.
    """
    return bisect_right(
        range(n), tail * (1 + 1e-12), key=lambda k: float(compute_binomial_cdf(k, n, level))
    )
