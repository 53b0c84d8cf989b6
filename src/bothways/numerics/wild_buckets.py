"""The wild bootstrap of many units, with one random sign for each bucket of them.

The most influential units keep their own signs. Each other unit gets a random bucket and a fixed
random sign, which multiplies the bucket's. The buckets are then transformed so that the statistic's
numerator has exactly the variance that it has under independent signs, for every null value.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
lazy from scipy import sparse

from bothways.core.data import Array
from bothways.numerics.buckets import MAX_BUCKETED_SHARE, ReducedWeights, select_kept_units
from bothways.numerics.weights import Weights

_KEPT_COUNT, _BUCKET_COUNT = 512, 1024


@dataclass(frozen=True)
class SignedBuckets:
    """Buckets for the units of `source`, whose `shares`, (units,), are those of `Units`."""

    source: Weights
    shares: Array

    @cached_property
    def weights(self) -> ReducedWeights:
        is_kept = select_kept_units(self.shares, _KEPT_COUNT, MAX_BUCKETED_SHARE)
        source = self.source
        return ReducedWeights.from_source(
            source, is_kept, _BUCKET_COUNT, source.draw_count, source.stream
        )

    @cached_property
    def assignment(self) -> tuple[Array, Array]:
        """Each unit's index in `weights`, and its multiplier."""
        source, is_kept = self.source, self.weights.is_kept
        rng = source.stream.derive_child("buckets").create_generator()
        codes = rng.integers(2 * _BUCKET_COUNT, size=source.unit_count, dtype=np.int32)
        signs = (2 * (codes & 1) - 1) * np.sqrt(
            1 if source.frequencies is None else source.frequencies
        )
        kept_count = self.weights.unit_tiles[0].stop
        codes = kept_count + codes // 2
        codes[is_kept], signs[is_kept] = np.arange(kept_count), 1
        return codes, signs

    def sum_moments(self, unit_indices: Array, values: Array, q: Array) -> Array:
        """Return the buckets' sums of `values`, (..., rows), times `q`, (p, rows).

        `unit_indices`, (rows,), maps rows to units. The result is (..., buckets, p).
        """
        codes, signs = (array[unit_indices] for array in self.assignment)
        shape = self.weights.unit_count, len(codes)
        rows = np.ascontiguousarray(values.reshape(-1, len(codes)).T)
        matrix = sparse.csc_array((signs, codes, np.arange(len(codes) + 1, dtype=np.int32)), shape)
        sums = np.empty((len(q), shape[0], rows.shape[1]))
        for index, column in enumerate(q):
            matrix.data = column * signs
            sums[index] = matrix @ rows
        return sums.T.reshape(*values.shape[:-1], shape[0], len(q))

    def sum_products(self, unit_tile: slice, numerators: Array) -> Array:
        """Return the bucketed units' covariance, (K, 2, 2), of `numerators`, (2, K, units)."""
        copies = self.assignment[1][unit_tile] ** 2 * ~self.weights.is_kept[unit_tile]
        return np.asarray(np.vecdot((numerators * copies)[:, None], numerators).T)

    def match_covariance(self, features: Array, numerators: Array, covariance: Array) -> None:
        """Transform the buckets in `features`, (..., 2, K, p, buckets), in place.

        `numerators`, (2, K, buckets), are a linear function of them, and then have `covariance`.
        """
        buckets = self.weights.unit_tiles[1]
        values = numerators[..., buckets].swapaxes(0, 1)
        matrices = np.stack([covariance, values @ values.mT])
        matrices[:, ~np.isfinite(matrices).all(axis=(0, 2, 3))] = 0
        ridge = (1e-6 * matrices.sum(axis=0) + 1e-100) * np.eye(2)
        target, actual = np.linalg.cholesky(matrices + ridge)
        transform = target @ np.linalg.inv(actual)
        features[..., buckets] = np.einsum(
            "kij,...jkpb->...ikpb", transform, features[..., buckets]
        )

    def bound_relative_error(self, s: Array, t: Array, directions: Array) -> Array:
        """Bound the relative error, (K,), that the buckets add to a quantile of up to 3.

        With signs v, the statistic is `directions`·Σvs over √(1 + Σvs·Σvt), for `s` and `t`, (K, p,
        weights). The buckets lower its kurtosis by κ, which moves a quantile z by zκ(z² − 3)/24.
        Their products s·t include those of different units, which add noise to the variance.
        """
        buckets = self.weights.unit_tiles[1]
        squares = np.vecmat(directions, s) ** 2
        kurtosis = 2 * np.sum(squares[:, buckets] ** 2, axis=1) / squares.sum(axis=1) ** 2
        variance_error = np.linalg.norm(np.vecdot(s, t, axis=1)[:, buckets], axis=1)
        return np.asarray(np.nan_to_num(np.hypot(kurtosis / 4, variance_error / 2), posinf=0))
