"""The distribution of the largest of K correlated t statistics.

With a correlation of rank r, max T = ρ·h(u) for a uniform direction u and ρ²/r ~ F(r, df). The
radius ρ is integrated exactly, and h over a fixed sample of directions.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.threads import split_into_tiles
from bothways.numerics.roots import find_root

_BIN_COUNT = 128


@lru_cache(maxsize=4)
def _sample_directions(count: int, rank: int) -> Array:
    vectors = np.random.default_rng(0).standard_normal((count, rank), np.float32)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


@dataclass(frozen=True)
class MaxT:
    """`heights`, (bins,), are values of h with `probabilities`, for `test_count` statistics.

    With `is_two_sided`, the maximum is of absolute values, and a tail is half of its probability.
    """

    heights: Array
    probabilities: Array
    rank: int
    test_count: int
    is_two_sided: bool

    @classmethod
    def from_covariance(cls, covariance: Array, is_two_sided: bool, sample_size: int) -> Self:
        """Statistics with an undefined or zero variance in `covariance`, (K, K), are ignored."""
        sd = np.sqrt(np.diagonal(covariance))
        is_valid = np.isfinite(sd) & (sd > 0)
        correlation = (covariance / np.outer(sd, sd))[np.ix_(is_valid, is_valid)]
        variances, axes = np.linalg.eigh(correlation if is_valid.any() else np.ones((1, 1)))
        loadings = (axes * np.sqrt(np.abs(variances)))[:, variances > 1e-9].astype(np.float32)
        count, rank = loadings.shape
        directions = _sample_directions(min(sample_size, 2**22 // rank), rank)
        extremes = []
        for tile in split_into_tiles(len(directions), 2**18 // count):
            statistics = loadings @ directions[tile].T
            extremes.append([statistics.max(axis=0), -statistics.min(axis=0)])
        both = np.hstack(extremes)  # h(u) and h(−u)
        values = both.max(axis=0) if is_two_sided else both.ravel()
        low = values.min()
        bins = ((values - low) * (_BIN_COUNT / max(values.max() - low, 1e-6))).astype(np.intp)
        counts, totals = np.bincount(bins), np.bincount(bins, values)
        heights = totals[counts > 0] / counts[counts > 0]
        return cls(heights, counts[counts > 0] / len(values), rank, count, is_two_sided)

    def compute_tail(self, t: Array, df: Array) -> Array:
        """Return the adjusted probability beyond `t`, between the unadjusted and Bonferroni's."""
        df = np.minimum(df, 1e9)
        bound = (np.abs(t) if self.is_two_sided else t)[..., None]
        beyond = special.fdtrc(self.rank, df[..., None], (bound / self.heights) ** 2 / self.rank)
        beyond = np.where(bound * self.heights > 0, beyond, bound == 0)
        exceeds = np.where(bound > 0, beyond, np.where(self.heights > 0, 1, 1 - beyond))
        tail = exceeds @ self.probabilities / (1 + self.is_two_sided)
        single = special.stdtr(df, -bound[..., 0])
        tail = np.clip(tail, single, self.test_count * single)
        return np.asarray(np.where(self.is_two_sided & (t < 0), 1 - tail, tail))

    def compute_critical_value(self, tail: float, df: Array) -> Array:
        """Invert `compute_tail` for each of `df`."""
        distinct, inverse = np.unique(df, return_inverse=True)
        low, high = (-special.stdtrit(distinct, tail / count) for count in (1, self.test_count))

        def compute_error(t: Array, df: Array) -> Array:
            return np.asarray(np.log(self.compute_tail(t, df) / tail))

        roots = find_root(compute_error, low - 1e-6, high + 1e-6, distinct, tolerance=1e-9)
        return np.asarray(roots[inverse])
