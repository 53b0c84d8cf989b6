"""Random resampling weights, and the tiled matrix product that applies them.

Every reweighted statistic is a sum of per-unit features times weights. Draws and units are tiled
by shape alone, and each tile has its own random stream, so results do not depend on the number of
cores and memory use is bounded.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bothways.core.data import Array
from bothways.core.streams import Stream
from bothways.core.threads import count_cores, map_in_parallel, split_into_tiles
from bothways.numerics.frequency_weights import sample_frequency_weights
from bothways.numerics.multinomial import (
    add_uniform_indices,
    sample_multinomial_counts,
    sample_random_bits,
)

type Scheme = Literal["multinomial", "exponential", "rademacher", "webb"]

DATASETS_PER_GROUP = 32  # data sets of a batch that share one weight matrix
MAX_FLOAT32_FREQUENCY = 100  # a frequency multiplies its row's rounding error
WEIGHT_COST = 100  # the multiplications that take as long as generating one weight
_WEIGHTS_PER_TILE = 2**19  # with smaller tiles, threads mostly wait for the GIL
_MAX_CACHED_FEATURES = 2**26  # above this count, features are recomputed for each draw tile
_MAX_PERMUTATIONS = 8
_UNITS_PER_PERMUTATION = 16
_MIN_PERMUTED_WEIGHTS = 2**16
_WEBB_WEIGHTS = np.sqrt([0.5, 1, 1.5]).repeat(2) * np.tile([1, -1], 3)


@dataclass(frozen=True)
class Weights:
    """A (draw_count, unit_count) weight matrix that is generated tile by tile.

    `feature_count`, the approximate number of features per unit, determines the tile sizes. A unit
    with `frequencies` represents that many identical units and gets the sum of their weights.
    """

    scheme: Scheme
    unit_count: int
    draw_count: int
    stream: Stream
    feature_count: int
    frequencies: Array | None = None

    @property
    def sum_cost(self) -> int:
        """The multiplications that take as long as `map_sums`, for each unit."""
        return self.draw_count * (self.feature_count + WEIGHT_COST)

    @cached_property
    def unit_tiles(self) -> list[slice]:
        return split_into_tiles(
            self.unit_count, int(np.clip(2**22 // self.feature_count, 128, 2048))
        )

    @cached_property
    def draw_tiles(self) -> list[slice]:
        """Slices of the draws. They are large because short NumPy calls contend for the GIL."""
        max_size = min(max(2**20 // max(self.feature_count, len(self.unit_tiles)), 256), 2**15)
        if len(self.unit_tiles) >= 16:  # the unit tiles alone provide enough parallelism
            return split_into_tiles(self.draw_count, max_size)
        operation_count = self.unit_count * self.sum_cost
        task_count = 2 ** max((operation_count // 2**28).bit_length() - 1, 0)
        return split_into_tiles(
            self.draw_count, min(max_size, max(-(-self.draw_count // task_count), 256))
        )

    def assign_groups(self, groups: list[slice]) -> list[tuple[slice, Weights]]:
        """Return slices of the data sets, with weights that are independent between `groups`."""
        return [
            (each, replace(self, stream=self.stream.derive_child(each.start))) for each in groups
        ]

    def map_sums[R](
        self,
        compute_features: Callable[[slice, Any], Array],
        reduce_sums: Callable[[Callable[[Any], Array]], R],
    ) -> Iterator[R]:
        """Yield `reduce_sums(compute_sums)` for each draw tile.

        `compute_features(unit_tile, dtype)` returns (F, ..., units). `compute_sums(dtype)` returns
        features @ weightsᵀ, (F, ..., draws).
        """
        cache: dict[tuple[int, Any], Array] = {}
        locks = [threading.Lock() for _ in self.unit_tiles]
        is_cached = 2 * self.feature_count * self.unit_count <= _MAX_CACHED_FEATURES
        is_parallel_over_units = len(self.unit_tiles) > max(len(self.draw_tiles), 4 * count_cores())

        def get_features(tile_index: int, dtype: Any) -> Array:
            if len(self.draw_tiles) == 1:
                return self._prepare_features(compute_features, tile_index, dtype)
            with locks[tile_index]:
                if (values := cache.get((tile_index, dtype))) is None:
                    values = self._prepare_features(compute_features, tile_index, dtype)
                    if values.size * len(self.unit_tiles) <= _MAX_CACHED_FEATURES:
                        cache[tile_index, dtype] = values
            return values

        def compute_sums(draw_tile: slice, dtype: Any) -> Array:
            totals = self._sample_totals(draw_tile)
            if len(self.draw_tiles) > 1 and not is_parallel_over_units and is_cached:
                for index, lock in enumerate(locks):  # the threads fill the cache together
                    if not lock.locked():
                        get_features(index, dtype)

            def multiply_tile(index: int) -> Array:
                return self._multiply_tile(get_features(index, dtype), draw_tile, index, totals)

            partial_sums = map_in_parallel(multiply_tile, range(len(self.unit_tiles)))
            total = next(partial_sums)
            for partial_sum in partial_sums:
                total += partial_sum
            return self._finish_sums(total)

        def process_draw_tile(draw_tile: slice) -> R:
            return reduce_sums(lambda dtype: compute_sums(draw_tile, dtype))

        return (
            map(process_draw_tile, self.draw_tiles)
            if is_parallel_over_units
            else map_in_parallel(process_draw_tile, self.draw_tiles)
        )

    def _prepare_features(
        self, compute_features: Callable[[slice, Any], Array], tile_index: int, dtype: Any
    ) -> Array:
        return compute_features(self.unit_tiles[tile_index], dtype).astype(dtype, copy=False)

    def _multiply_tile(
        self, features: Array, draw_tile: slice, tile_index: int, totals: Array
    ) -> Array:
        matrix = features.reshape(-1, features.shape[-1])
        # BLAS is faster with the long side first, unless the transpose costs more.
        out = np.empty((len(totals), len(matrix)), matrix.dtype, "C" if len(matrix) < 100 else "F")
        for tile, weights in self._generate_tiles(draw_tile, tile_index, totals):
            np.matmul(weights.astype(matrix.dtype, copy=False), matrix.T, out=out[tile])
        return np.ascontiguousarray(out.T).reshape(*features.shape[:-1], -1)

    def _finish_sums(self, total: Array) -> Array:
        """Return the sums, given the `total` of `_multiply_tile` over the unit tiles."""
        return total

    def generate_rows(self, draw_indices: Array) -> Iterator[tuple[Array, Array]]:
        """Yield subsets of the sorted `draw_indices`, each with the weights that `map_sums` uses.

        The weights are (len(subset), units).
        """
        for draw_tile in self.draw_tiles:
            selected = draw_indices[
                (draw_indices >= draw_tile.start) & (draw_indices < draw_tile.stop)
            ]
            for chunk in split_into_tiles(len(selected), 2**24 // self.unit_count):
                totals = self._sample_totals(draw_tile)
                is_selected = np.isin(np.arange(draw_tile.start, draw_tile.stop), selected[chunk])
                blocks = [
                    np.vstack(
                        [w[is_selected[t]] for t, w in self._generate_tiles(draw_tile, i, totals)]
                    )
                    for i in range(len(self.unit_tiles))
                ]
                yield selected[chunk], np.hstack(blocks)

    def generate_matrix(self) -> Array:
        """Return the full weight matrix that `map_sums` applies, for a small `unit_count`."""
        rows = self.generate_rows(np.arange(self.draw_count))
        return np.vstack([weights for _, weights in rows], dtype=float)

    def _generate_tiles(
        self, draw_tile: slice, tile_index: int, totals: Array
    ) -> Iterator[tuple[slice, Array]]:
        """Yield slices of `draw_tile`, each with its weights for `unit_tiles[tile_index]`."""
        rng, units = (
            self.stream.derive_child(draw_tile.start, tile_index).create_generator(),
            self.unit_tiles[tile_index],
        )
        tile_size = max(
            _WEIGHTS_PER_TILE // (units.stop - units.start), min(self.feature_count, 256)
        )
        for tile in split_into_tiles(len(totals), tile_size):
            yield tile, self._permute_weights(rng, totals[tile, tile_index], units)

    def _permute_weights(self, rng: np.random.Generator, totals: Array, unit_tile: slice) -> Array:
        """Return `_sample_weights`, with each sampled vector used in r random orders of the units.

        Counts are exchangeable, so every draw has the exact distribution. The draws of one vector
        are nearly independent: they add about 0.4·(r − 1)/units to the Monte Carlo variance. Other
        schemes are not permuted, because those draws would share the vector's random total.
        """
        unit_count = unit_tile.stop - unit_tile.start
        order_count = min(unit_count // _UNITS_PER_PERMUTATION, _MAX_PERMUTATIONS)
        if (
            order_count < 2
            or len(totals) * unit_count < _MIN_PERMUTED_WEIGHTS
            or self.frequencies is not None
            or self.scheme != "multinomial"
        ):
            return self._sample_weights(rng, totals, unit_tile)
        grouped = np.resize(totals, (order_count, -(-len(totals) // order_count)))
        shared_totals = grouped.min(axis=0)
        vectors = np.ascontiguousarray(self._sample_weights(rng, shared_totals, unit_tile).T)
        orders = rng.permutation(unit_count)[:, None] + np.arange(order_count)
        weights = vectors.take(orders, axis=0, mode="wrap").reshape(unit_count, -1).T
        if (deficits := grouped - shared_totals).any():
            add_uniform_indices(rng, weights, deficits.ravel())
        return np.asarray(weights[: len(totals)])

    def sample_rows(self, draw_tile: slice) -> Array:
        """Return all units' weights for `draw_tile`, from a different stream than `map_sums`."""
        totals = self._sample_totals(draw_tile)
        rng = self.stream.derive_child(draw_tile.start, "rows").create_generator()
        return np.hstack(
            [
                self._sample_weights(rng, totals[:, i], unit_tile)
                for i, unit_tile in enumerate(self.unit_tiles)
            ]
        )

    def _sample_totals(self, draw_tile: slice) -> Array:
        """Return the number of resampled units in each unit tile, (draws, unit tiles)."""
        draw_count = draw_tile.stop - draw_tile.start
        if len(self.unit_tiles) == 1 and self.frequencies is None:
            return np.full((draw_count, 1), self.unit_count)
        sizes = np.array(
            [
                tile.stop - tile.start if self.frequencies is None else self.frequencies[tile].sum()
                for tile in self.unit_tiles
            ],
            dtype=np.int64,
        )
        if self.scheme != "multinomial" or len(sizes) == 1:
            return np.broadcast_to(sizes, (draw_count, len(sizes)))
        rng = self.stream.derive_child(draw_tile.start).create_generator()
        return rng.multinomial(sizes.sum(), sizes / sizes.sum(), draw_count)

    def get_frequencies(self, unit_tile: slice) -> Array | None:
        return None if self.frequencies is None else self.frequencies[unit_tile]

    def _sample_weights(self, rng: np.random.Generator, totals: Array, unit_tile: slice) -> Array:
        shape = (len(totals), unit_tile.stop - unit_tile.start)
        if (copies := self.get_frequencies(unit_tile)) is not None:
            return sample_frequency_weights(rng, self.scheme, copies, totals)
        if self.scheme == "multinomial":
            return sample_multinomial_counts(rng, totals, shape[1])
        if self.scheme == "webb":
            return np.asarray(rng.choice(_WEBB_WEIGHTS, shape))
        size = shape[0] * shape[1]
        if self.scheme == "rademacher":
            bits = np.unpackbits(sample_random_bits(rng, -(-size // 8), np.uint8), count=size)
            return (2 * bits.view(np.int8) - 1).astype(np.float32).reshape(shape)
        uniform = (
            (sample_random_bits(rng, size, np.uint32) >> 1 | 1).view(np.int32).astype(np.float32)
        )
        uniform *= np.float32(2**-31)
        return np.asarray(-np.log(uniform, out=uniform)).reshape(shape)
