"""A shortcut for resampling many units, whose cost for each draw does not grow with their number.

The most influential units keep their own weights. The others are assigned at random to buckets,
and each bucket gets one weight, which multiplies its units' deviations from their common mean.
The buckets are then transformed to have exactly those units' covariance in all features, or in the
few that act to first order, so the assignment adds no error to it. If even those are many, blocks
of draws use independent assignments, and `relative_error` gives the error that remains.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from bothways.core.data import Array
from bothways.core.streams import Stream
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.numerics.weights import Weights

MAX_MATCHED_FEATURES = 256
# A unit with this share of a variance or of the information always keeps its own weight.
MAX_BUCKETED_SHARE = 0.02
_MIN_REDUCTION = 4  # the ratio of units to weights below which every unit keeps its own weight
_MIN_BATCH_UNITS = 2**15  # below this, it is faster for a batch's data sets to share full weights


def _select_layout(feature_count: int) -> tuple[int, int, int]:
    """Return the numbers of kept units, of buckets and of assignments."""
    if feature_count > MAX_MATCHED_FEATURES:
        return 1024, 3072, 8
    return 512, 512 if feature_count <= 128 else 1024, 1


def _count_matched_features(weights: Weights, first_order: Array | None) -> int:
    if first_order is None or weights.feature_count <= MAX_MATCHED_FEATURES:
        return weights.feature_count
    return len(first_order)


def is_bucketed(weights: Weights, dataset_count: int = 1, first_order: Array | None = None) -> bool:
    """Return whether `weights` has enough units for `BucketedWeights`, by its shape alone."""
    kept_count, bucket_count, _ = _select_layout(_count_matched_features(weights, first_order))
    min_count = _MIN_REDUCTION * (kept_count + bucket_count)
    return weights.unit_count > max(min_count, _MIN_BATCH_UNITS * (dataset_count > 1))


def sum_variance_shares(features: Array) -> Array:
    """Return each unit's summed share of the variances of `features`, (F, units)."""
    shares = np.zeros(features.shape[1])
    for row in features:
        squares = np.square(row - row.mean())
        shares += squares / (squares.sum() or 1)
    return shares


def compute_score_shares(compute_scores: Callable[[slice], Array], tiles: list[slice]) -> Array:
    """Return each unit's largest share of any contrast's variance, from (p, units) scores."""
    gram = sum(np.dot(scores, scores.T) for scores in map(compute_scores, tiles))
    variances, axes = np.linalg.eigh(np.nan_to_num(gram))
    whitening = (axes / np.sqrt(np.maximum(variances, 1e-14 * variances[-1]) + 1e-300)).T
    whitened = (whitening @ compute_scores(tile) for tile in tiles)
    return np.concatenate([np.einsum("pn,pn->n", each, each) for each in whitened])


def select_kept_units(influence: Array, min_count: int, max_influence: float) -> Array:
    """Return a mask of the `min_count` most influential units and any above `max_influence`."""
    is_kept = influence > max_influence
    is_kept[np.argpartition(influence, -min_count)[-min_count:]] = True
    return is_kept


@dataclass(frozen=True, kw_only=True)
class ReducedWeights(Weights):
    """Weights for the units of `source` in the mask `is_kept`, followed by those for the buckets.

    `frequencies` is that of the kept units.
    """

    source: Weights
    is_kept: Array

    @classmethod
    def from_source(
        cls, source: Weights, is_kept: Array, bucket_count: int, draw_count: int, stream: Stream
    ) -> ReducedWeights:
        return cls(
            source.scheme,
            int(is_kept.sum()) + bucket_count,
            draw_count,
            stream,
            source.feature_count,
            None if source.frequencies is None else source.frequencies[is_kept],
            source=source,
            is_kept=is_kept,
        )

    @cached_property
    def unit_tiles(self) -> list[slice]:
        kept_count = int(self.is_kept.sum())
        return [slice(0, kept_count), slice(kept_count, self.unit_count)]

    def _sample_totals(self, draw_tile: slice) -> Array:
        rng = self.stream.derive_child(draw_tile.start).create_generator()
        kept_count, copies = self.unit_tiles[0].stop, self.source.frequencies
        total = self.source.unit_count if copies is None else int(copies.sum())
        share = (kept_count if self.frequencies is None else self.frequencies.sum()) / total
        kept_totals = rng.binomial(total, share, draw_tile.stop - draw_tile.start)
        return np.column_stack(
            [kept_totals, np.full_like(kept_totals, self.unit_count - kept_count)]
        )

    def get_frequencies(self, unit_tile: slice) -> Array | None:
        return None if unit_tile.start else self.frequencies

    def complete_rows(self, rows: Array, key: int) -> Array:
        """Return weights for all units of `source`: the kept units' in `rows`, and new ones."""
        source = replace(self.source, stream=self.stream.derive_child("complete", key))
        weights = source.sample_rows(slice(0, len(rows))).astype(float)
        weights[:, self.is_kept] = rows[:, self.unit_tiles[0]]
        return weights


class BucketBlock(NamedTuple):
    """The sums of a block of draws are `features`, (F, ..., units), times `weights`, + `offset`."""

    weights: ReducedWeights
    features: Array
    offset: Array

    def map_sums[R](self, reduce_sums: Callable[[Callable[[Any], Array]], R]) -> Iterator[R]:
        return self.weights.map_sums(
            lambda tile, dtype: self.features[..., tile].astype(dtype),
            lambda compute: reduce_sums(lambda dtype: compute(dtype) + self.offset.astype(dtype)),
        )


@dataclass(frozen=True)
class BucketedWeights:
    """An approximation to `weights.map_sums` for one data set, where `is_bucketed(weights)`.

    `influence`, (units,), ranks the units: those with the largest values are kept, including all
    above `max_influence`. Resamplings of the same features may share a `cache`. Matched buckets
    are then summed once, under an assignment that does not depend on the stream. `first_order`
    holds the indices of the features in which the result is nearly linear, such as a fit's scores.
    """

    weights: Weights
    influence: Array
    max_influence: float = np.inf
    cache: dict[str, tuple[Array, Array, Array]] | None = None
    first_order: Array | None = None

    @property
    def _layout(self) -> tuple[int, int, int]:
        return _select_layout(_count_matched_features(self.weights, self.first_order))

    @property
    def relative_error(self) -> float:
        """An upper bound on the relative standard error that the assignments add to an SD."""
        _, bucket_count, assignment_count = self._layout
        return 0.0 if assignment_count == 1 else (2 * bucket_count * assignment_count) ** -0.5

    @cached_property
    def is_kept(self) -> Array:
        return select_kept_units(self.influence, self._layout[0], self.max_influence)

    @property
    def is_reducing(self) -> bool:
        """Whether few enough units are kept for the buckets to save work."""
        return bool(_MIN_REDUCTION * self.is_kept.sum() < self.weights.unit_count)

    @cached_property
    def _blocks(self) -> list[tuple[slice, ReducedWeights]]:
        """Each assignment's slice of the draws, and its weights."""
        source = self.weights
        _, bucket_count, assignment_count = self._layout
        blocks = split_into_tiles(source.draw_count, -(-source.draw_count // assignment_count))
        arguments = source, self.is_kept, bucket_count
        return [
            (draws, ReducedWeights.from_source(*arguments, draws.stop - draws.start, stream))
            for draws, stream in zip(blocks, map(source.stream.derive_child, range(len(blocks))))
        ]

    def map_sums[R](
        self,
        compute_features: Callable[[slice, Any], Array],
        reduce_sums: Callable[[Callable[[Any], Array]], R],
    ) -> Iterator[R]:
        """Yield `reduce_sums(compute_sums)` for each draw tile, as `Weights.map_sums` does."""
        for block in self.generate_blocks(compute_features):
            yield from block.map_sums(reduce_sums)

    def generate_rows(self, draw_indices: Array) -> Iterator[tuple[Array, Array]]:
        """As `Weights.generate_rows`, except that the bucketed units get new weights."""
        for draws, weights in self._blocks:
            for indices, rows in weights.generate_rows(draw_indices - draws.start):
                for tile in split_into_tiles(len(indices), 2**23 // self.weights.unit_count):
                    key = int(indices[tile.start])
                    yield draws.start + indices[tile], weights.complete_rows(rows[tile], key)

    def generate_blocks(
        self, compute_features: Callable[[slice, Any], Array]
    ) -> Iterator[BucketBlock]:
        """Yield a block of consecutive draws for each assignment."""
        source = self.weights
        copies = np.ones(source.unit_count) if source.frequencies is None else source.frequencies
        other_count = float(copies[~self.is_kept].sum())
        if self.cache is None or self.relative_error:
            sums = self._sum_buckets(compute_features, other_count, source.stream)
        else:
            if not self.cache:
                self.cache["sums"] = self._sum_buckets(compute_features, other_count, Stream(0))
            sums = self.cache["sums"]
        kept, mean, assignments = sums
        if source.scheme == "multinomial":  # the weights of all units have a fixed total
            kept, offset = kept - mean, copies.sum() * mean
        else:  # the total weight of the bucketed units has the variance `other_count`
            bucket_count = assignments.shape[-1]
            size = np.sqrt(other_count / bucket_count)
            assignments = assignments + size * mean
            offset = (other_count - size * bucket_count) * mean * (source.scheme == "exponential")
        for (_, weights), buckets in zip(self._blocks, assignments):
            yield BucketBlock(weights, np.concatenate([kept, buckets], axis=-1), offset)

    def _sum_buckets(
        self, compute_features: Callable[[slice, Any], Array], other_count: float, stream: Stream
    ) -> tuple[Array, Array, Array]:
        """Return the kept units' features, the other units' mean, and their bucketed deviations.

        The shapes are (F, ..., kept), (F, ..., 1) and (assignments, F, ..., buckets). The
        deviation of a unit with a frequency f is multiplied by √f.
        """
        source, is_kept = self.weights, self.is_kept
        _, bucket_count, assignment_count = self._layout
        roots = ~is_kept * np.sqrt(1 if source.frequencies is None else source.frequencies)
        # Deviations from a typical unit do not cancel, and are exactly 0 for a constant feature.
        origin_index = int(np.argmin(np.where(is_kept, np.inf, self.influence)))
        origin = compute_features(slice(origin_index, origin_index + 1), np.float64)
        is_complete = _count_matched_features(source, self.first_order) == source.feature_count
        matched = slice(origin.size) if is_complete else self.first_order

        def sum_tile(tile: slice) -> tuple[Array, Array, Array, Array | float]:
            features = compute_features(tile, np.float64)
            size = features.shape[-1]
            deviations = np.empty((origin.size + 1, size))
            deviations[-1] = 1  # this row counts the units
            np.subtract(features.reshape(-1, size), origin.reshape(-1, 1), out=deviations[:-1])
            if source.frequencies is not None:
                deviations *= roots[tile]
            deviations[:, is_kept[tile]] = 0
            rng = stream.derive_child("buckets", tile.start).create_generator()
            codes = rng.integers(bucket_count, size=(size, assignment_count))
            codes += bucket_count * np.arange(assignment_count)
            assignment = sparse.csc_array(
                (np.ones(codes.size), codes.ravel(), assignment_count * np.arange(size + 1)),
                (assignment_count * bucket_count, size),
            )
            selected = deviations[matched]
            gram = selected @ selected.T if assignment_count == 1 else 0.0
            total = deviations @ roots[tile]
            return features[..., is_kept[tile]], assignment @ deviations.T, total, gram

        kept, totals = [], list[Any]([0.0] * 3)
        tiles = split_into_tiles(source.unit_count, max(2**17 // origin.size, 2 * bucket_count))
        for features, *terms in map_in_parallel(sum_tile, tiles):
            kept.append(features)
            for index, term in enumerate(terms):
                totals[index] += term
        sums, mean = totals[0].reshape(assignment_count, bucket_count, -1).mT, totals[1][:-1, None]
        mean /= other_count
        sums = sums[:, :-1] - mean * sums[:, -1:]
        if assignment_count == 1:
            gram = totals[2] - other_count * mean[matched] * mean[matched].T
            sums[0, matched] = _match_covariance(sums[0, matched], gram)
        sums -= sums.mean(axis=-1, keepdims=True)
        return (
            np.concatenate(kept, axis=-1),
            origin + mean.reshape(origin.shape),
            sums.reshape(assignment_count, *origin.shape[:-1], bucket_count),
        )


def _orthonormalize_rows(matrix: Array) -> Array:
    """Return the polar factor of a wide `matrix`. Only an ill-conditioned one needs an SVD."""
    squares, axes = np.linalg.eigh(matrix @ matrix.T)
    if squares.min(initial=1) > 1e-4 * squares.max(initial=0):
        return np.asarray(axes / np.sqrt(squares) @ axes.T @ matrix)
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return np.asarray(left @ right)


def _match_covariance(buckets: Array, gram: Array) -> Array:
    """Return the matrix nearest to `buckets`, (F, buckets), whose Gram matrix is `gram`."""
    norms = np.sqrt(np.maximum(np.diag(gram), 0))[:, None]
    divisors = np.where(norms > 0, norms, 1)
    variances, axes = np.linalg.eigh(gram / divisors / divisors.T)
    is_spanned = variances > 1e-13
    roots, axes = np.sqrt(variances[is_spanned]), axes[:, is_spanned]
    matched = norms * (axes * roots @ _orthonormalize_rows((axes / roots).T @ (buckets / divisors)))
    return np.asarray(matched)
