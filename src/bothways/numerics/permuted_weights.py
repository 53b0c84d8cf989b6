"""Resampling weights whose sums cost a fraction of a dense matrix product.

The units, which must be in a random order, are split into blocks of r = 2ᵏ slots. One sampled
vector w gives r draws: draw s assigns w[block, t xor s] to slot t. Weights are exchangeable, so
every draw has the exact distribution. The r sums are a dyadic convolution, which the Hadamard
matrix H diagonalizes: they are H((Hf)·(Hw))/r, summed over the blocks. A draw then costs about
units/r + r multiplications for each feature, and units/r random weights.

The draws of one vector are nearly independent: they add up to 0.8·(r − 1)/units to the Monte
Carlo variance of a 2.5% quantile. They share the vector's total, so a statistic must not depend
on the scale of exponential weights.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import groupby
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.core.threads import split_into_tiles
from bothways.numerics.weights import WEIGHT_COST, Weights

_MIN_BLOCK_COUNT = 24  # this bounds the added Monte Carlo variance
_MAX_BLOCK_SIZE = 64
_SIMD_WIDTH = 8  # products are up to a third faster if this divides the number of vectors
_TRANSFORM_OVERHEAD = 30  # the multiplications that take as long as moving one element
_FEATURES_PER_TILE, _MAX_FEATURES_PER_TILE = 2**19, 2**23
_ELEMENTS_PER_TILE = 2**20
_ELEMENTS_PER_STACK = 2**21


def limit_order_count(weights: Weights, dataset_count: int) -> int:
    """Return the most draws that may share a vector, if `dataset_count` data sets share them."""
    max_count = weights.unit_count // _MIN_BLOCK_COUNT
    if dataset_count > 1:
        # The vectors' norms correlate the data sets' interval widths by up to r/(draws + 2·units),
        # or twice that if exponential. The sum of the correlations must stay below 1/8.
        divisor = 8 * dataset_count * (2 if weights.scheme == "exponential" else 1)
        max_count = min(max_count, (weights.draw_count + 2 * weights.unit_count) // divisor)
    return max(max_count, 1)


def permute_weights(weights: Weights, dataset_count: int = 1) -> Weights:
    """Return the fastest `PermutedWeights` like `weights`, or `weights` if there is none.

    `dataset_count` data sets will share the weights. The result can have a few more draws.
    """
    max_size = min(limit_order_count(weights, dataset_count), _MAX_BLOCK_SIZE)
    candidates = [weights]
    for size in (2**k for k in range(1, max_size.bit_length()) if weights.frequencies is None):
        multiple = size * (_SIMD_WIDTH if weights.draw_count > 7 * _SIMD_WIDTH * size else 1)
        draw_count = -(-weights.draw_count // multiple) * multiple
        arguments = weights.unit_count, draw_count, weights.stream, weights.feature_count
        candidates.append(PermutedWeights(weights.scheme, *arguments, block_size=size))
    return min(candidates, key=lambda candidate: candidate.sum_cost)


def _count_tail_units(unit_count: int, block_size: int) -> int:
    remainder = unit_count % block_size
    return remainder and remainder + block_size


@cache
def _build_hadamard(size: int, dtype: Any) -> Array:
    indices = np.arange(size)
    return np.where(np.bitwise_count(indices[:, None] & indices) % 2, -1, 1).astype(dtype)


@dataclass(frozen=True, kw_only=True)
class PermutedWeights(Weights):
    """`Weights` that use each sampled vector for r = `block_size` draws.

    If `block_size` does not divide a tile, its last r to 2r units are a tail, in which draw s
    shifts the weights cyclically by s. A tail unit is a block with a feature in slot 0 alone.

    Features are (F, B, units). `slots`, (G, vectors, slots), stacks the small matrices of G equal
    groups of the B data sets, so that fewer and longer NumPy calls contend for the GIL.
    `sample_rows` does not apply.
    """

    block_size: int
    slots: Array | None = None

    @property
    def sum_cost(self) -> int:
        vector_count = self.draw_count // self.block_size
        transform_cost = self.block_size + _TRANSFORM_OVERHEAD
        tail_count = _count_tail_units(self.unit_count, self.block_size)
        inverse_cost = (transform_cost + tail_count) * self.draw_count // self.unit_count
        feature_cost = transform_cost + vector_count + inverse_cost
        return self.feature_count * feature_cost + vector_count * (WEIGHT_COST + transform_cost)

    @cached_property
    def unit_tiles(self) -> list[slice]:
        size = self.block_size
        # Accumulating a tile's sums costs as much as multiplying some 30 blocks.
        max_blocks = _MAX_FEATURES_PER_TILE // (self.feature_count * size)
        block_count = min(
            max(_FEATURES_PER_TILE // (self.feature_count * size), 96), max(max_blocks, 8)
        )
        tiles = split_into_tiles(self.unit_count // size, block_count)
        starts = [tile.start * size for tile in tiles]
        return [*map(slice, starts, [*starts[1:], self.unit_count])]

    @cached_property
    def draw_tiles(self) -> list[slice]:
        size = self.block_size
        # Many unit tiles provide enough parallelism, and their features may not fit in the cache.
        factor = 4 if len(self.unit_tiles) >= 16 else 1
        vector_size = max(self.feature_count * size, self.unit_tiles[0].stop)
        max_count = factor * _ELEMENTS_PER_TILE // vector_size
        step = size * _SIMD_WIDTH
        step_count = -(-self.draw_count // step)
        tile_count = -(-step_count // max(max_count // _SIMD_WIDTH, 4))
        tile_count += tile_count % 2 * (tile_count > 1)  # core counts are even
        tiles = split_into_tiles(step_count, -(-step_count // tile_count))
        return [slice(tile.start * step, min(tile.stop * step, self.draw_count)) for tile in tiles]

    def sample_order(self) -> Array:
        """Return the random order in which the caller must put the units."""
        return self.stream.derive_child("order").create_generator().permutation(self.unit_count)

    def assign_groups(self, groups: list[slice]) -> list[tuple[slice, Weights]]:
        vector_count = self.draw_count // self.block_size
        sum_count = self.feature_count * self.draw_count
        max_count = _ELEMENTS_PER_STACK // max(sum_count, vector_count * self.unit_count)
        if len(groups) == 1 or len(self.unit_tiles) * len(self.draw_tiles) > 1:
            return super().assign_groups(groups)
        stacks: list[tuple[slice, Weights]] = []
        for _, run in groupby(groups, lambda group: group.stop - group.start):
            equal_groups = list(run)
            for tile in split_into_tiles(len(equal_groups), max_count):
                members = equal_groups[tile]
                weights = replace(self, stream=self.stream.derive_child(members[0].start))
                totals = np.full((len(members) * vector_count, 1), self.unit_count)
                slots = weights._sample_slots(self.draw_tiles[0], 0, totals)
                weights = replace(weights, slots=slots.reshape(len(members), vector_count, -1))
                stacks.append((slice(members[0].start, members[-1].stop), weights))
        return stacks

    def split_stack(self) -> list[Weights]:
        """Return the weights of each stacked group, for `generate_rows`."""
        return [self] if self.slots is None else [replace(self, slots=s[None]) for s in self.slots]

    def _prepare_features(
        self, compute_features: Callable[[slice, Any], Array], tile_index: int, dtype: Any
    ) -> Array:
        """Return the transformed features, (G, F, B/G, r, blocks)."""
        values, size = compute_features(self.unit_tiles[tile_index], dtype), self.block_size
        group_count, unit_count = 1 if self.slots is None else len(self.slots), values.shape[-1]
        values = values.reshape(len(values), group_count, -1, unit_count).swapaxes(0, 1)
        shape, tail_count = values.shape[:-1], _count_tail_units(unit_count, size)
        block_count = (unit_count - tail_count) // size
        blocks = values[..., : block_count * size].reshape(*shape, block_count, size)
        out = np.empty((*shape, size, block_count + tail_count), dtype)
        np.matmul(_build_hadamard(size, dtype), blocks.mT, out=out[..., :block_count])
        out[..., block_count:] = values[..., None, block_count * size :]
        return out

    def _multiply_tile(
        self, features: Array, draw_tile: slice, tile_index: int, totals: Array
    ) -> Array:
        """Return the sums, (F, B, r, vectors). With several unit tiles, they stay transformed."""
        group_count, feature_count, group_size, size, block_count = features.shape
        hadamard = _build_hadamard(size, features.dtype)
        slots = self._sample_slots(draw_tile, tile_index, totals).reshape(-1, size)
        weights = (hadamard @ slots.T).reshape(size, group_count, -1, block_count).mT
        shape = feature_count, group_count, group_size, size, weights.shape[-1]
        sums = np.empty(shape, features.dtype)
        for index, group_features in enumerate(features):
            matrices = group_features.reshape(-1, size, block_count).swapaxes(0, 1)
            if len(self.unit_tiles) > 1:  # there is no stack
                out = sums.reshape(-1, *shape[-2:]).swapaxes(0, 1)
                np.matmul(matrices, weights[:, index], out=out)
            else:  # a group's product is inverted while it is in the cache
                product = (matrices @ weights[:, index]).reshape(size, *shape[::2])
                np.matmul(hadamard / size, product.transpose(1, 2, 0, 3), out=sums[:, index])
        return sums.reshape(feature_count, -1, *shape[-2:])

    def _finish_sums(self, total: Array) -> Array:
        if len(self.unit_tiles) > 1:
            total = _build_hadamard(self.block_size, total.dtype) / self.block_size @ total
        return total.reshape(*total.shape[:2], -1)

    def _sample_totals(self, draw_tile: slice) -> Array:
        """Return the totals of each vector, (vectors, unit tiles)."""
        size = self.block_size
        return super()._sample_totals(slice(draw_tile.start // size, draw_tile.stop // size))

    def _sample_slots(self, draw_tile: slice, tile_index: int, totals: Array) -> Array:
        """Return each vector's weight in each slot, (vectors, slots)."""
        if self.slots is not None:
            return self.slots.reshape(-1, self.slots.shape[-1])
        rng = self.stream.derive_child(draw_tile.start, tile_index).create_generator()
        vectors = self._sample_weights(rng, totals[:, tile_index], self.unit_tiles[tile_index])
        if not (tail_count := _count_tail_units(vectors.shape[1], self.block_size)):
            return vectors
        shifts = np.add.outer(np.arange(tail_count), np.arange(self.block_size)) % tail_count
        tail = vectors[:, -tail_count:].take(shifts.ravel(), axis=1)
        return np.hstack([vectors[:, :-tail_count], tail])

    def _generate_tiles(
        self, draw_tile: slice, tile_index: int, totals: Array
    ) -> Iterator[tuple[slice, Array]]:
        slots, units = (
            self._sample_slots(draw_tile, tile_index, totals),
            self.unit_tiles[tile_index],
        )
        unit_count = units.stop - units.start
        split = unit_count - _count_tail_units(unit_count, self.block_size)
        unit_slots = np.r_[:split, split : slots.shape[1] : self.block_size]
        for s in range(self.block_size):
            yield slice(s * len(slots), (s + 1) * len(slots)), slots.take(unit_slots ^ s, axis=1)
