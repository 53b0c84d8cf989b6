"""Statistics that are recomputed from every row's weight, such as quantiles and trimmed means."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import ClassVar, cast

import numpy as np

from bothways.core.data import Array
from bothways.core.streams import Stream
from bothways.core.threads import disable_parallelism, map_in_parallel, split_into_tiles
from bothways.models.observations import Stratum
from bothways.models.statistic_definition import ExpressionStatistic
from bothways.models.statistics.fit import Resamples, StatisticFit
from bothways.models.statistics.group_rows import GroupRows
from bothways.models.statistics.linearization import MIN_LINEARIZED_UNITS, LinearizedStratum
from bothways.numerics import order_statistics
from bothways.numerics.weights import Scheme, Weights

_WEIGHTS_PER_TILE = 2**18
_MAX_JACKKNIFE_UNITS = 1000  # with more, units are deleted in `_DELETED_SET_COUNT` random sets
_DELETED_SET_COUNT = 200


class RowFit(StatisticFit):
    """A fit that can compute its statistic under any weights."""

    is_thread_safe: ClassVar[bool] = True

    @abstractmethod
    def compute_weighted(self, group: int, weights: Array, source: str) -> Array:
        """Return the statistic, (B, D), under `weights`, (D, the stratum's units).

        `source` is the resampling scheme, "estimate" or "jackknife".
        """

    @cached_property
    def unit_codes(self) -> dict[int, Array | None]:
        """By group, the unit of each row within its stratum, or None if rows are units."""
        return {g: codes for each in self.data.strata for g, codes in each.unit_codes.items()}

    def _count_values_per_draw(self, stratum: Stratum) -> int:
        """Return the size of the arrays that one draw needs."""
        return int(self.data.row_counts[list(stratum.unit_codes)].sum())

    def compute_uniformly_weighted(self, weight: float, source: str) -> Array:
        """Return each group's statistic, (G, B, 1), with the same `weight` for every unit."""
        return np.array(
            [
                self.compute_weighted(group, np.full((1, stratum.unit_count), weight), source)
                for stratum in self.data.strata
                for group in stratum.unit_codes
            ]
        )

    @cached_property
    def group_estimates(self) -> Array:
        return self.compute_uniformly_weighted(1.0, "estimate")

    def _map_weights(
        self, stratum: Stratum, count: int, get_weights: Callable[[slice], Array], source: str
    ) -> dict[int, Array]:
        """Return, by group, the statistic under `count` sets of unit weights, (B, `count`)."""

        def compute_tile(tile: slice) -> list[Array]:
            weights = get_weights(tile)
            return [self.compute_weighted(group, weights, source) for group in stratum.unit_codes]

        size = self._count_values_per_draw(stratum)
        tiles = split_into_tiles(count, max(_WEIGHTS_PER_TILE // size, min(2**23 // size, 64)))
        with nullcontext() if self.is_thread_safe else disable_parallelism():
            results = list(map_in_parallel(compute_tile, tiles))
        return dict(zip(stratum.unit_codes, np.concatenate(results, axis=-1)))

    def _sample_stratum(
        self, index: int, scheme: Scheme, draw_count: int, stream: Stream
    ) -> dict[int, Array]:
        stratum = self.data.strata[index]
        driver = Weights(scheme, stratum.unit_count, draw_count, stream, 1)

        def sample_weights(tile: slice) -> Array:
            weights = driver.sample_rows(tile).astype(float)
            if scheme == "exponential":
                weights /= weights.mean(axis=1, keepdims=True)
            return weights

        return self._map_weights(stratum, draw_count, sample_weights, scheme)

    def _sample_groups(self, scheme: Scheme, draw_count: int, stream: Stream) -> Resamples:
        by_stratum = (
            self._sample_stratum(index, scheme, draw_count, stream.derive_child(index)).values()
            for index in range(len(self.data.strata))
        )
        return Resamples(scheme, np.array([value for values in by_stratum for value in values]))

    def _delete_units(self, stratum_index: int) -> dict[int, Array]:
        stratum = self.data.strata[stratum_index]
        sets = np.arange(stratum.unit_count)
        if len(sets) > _MAX_JACKKNIFE_UNITS:
            sets = Stream(0).create_generator().permutation(sets) % _DELETED_SET_COUNT

        def build_weights(tile: slice) -> Array:
            return np.asarray(sets != np.arange(tile.start, tile.stop)[:, None], float)

        return self._map_weights(stratum, int(sets.max()) + 1, build_weights, "jackknife")


class RankFit(RowFit):
    """An expression that is not a smooth function of means."""

    @property
    def _statistic(self) -> ExpressionStatistic:
        return cast(ExpressionStatistic, self.data.statistic)

    @cached_property
    def groups(self) -> list[GroupRows]:
        values, aggregates = self.data.values.swapaxes(0, 1), self._statistic.aggregates
        return [
            GroupRows(values[..., rows], aggregates, self.unit_codes[group])
            for group, rows in enumerate(self.data.group_rows)
        ]

    def _count_values_per_draw(self, stratum: Stratum) -> int:
        row_count = super()._count_values_per_draw(stratum)
        has_ranks = any(each.name == "spearman" for each in self._statistic.aggregates)
        return row_count if has_ranks else stratum.unit_count + row_count // 64

    @property
    def _has_quantile_shortcut(self) -> bool:
        """Whether the statistic is arithmetic on quantiles of one column's independent rows."""
        statistic = self._statistic
        has_only_quantiles = len(statistic.quantile_levels) == len(statistic.aggregates)
        return has_only_quantiles and len(statistic.arguments) == 1 and self.data.cluster is None

    @cached_property
    def _linearized_strata(self) -> dict[int, LinearizedStratum]:
        """By index, the strata that are large and regular enough to be resampled in buckets."""
        candidates = (
            (index, LinearizedStratum(self.data, self._statistic, stratum))
            for index, stratum in enumerate(self.data.strata)
            if stratum.unit_count > MIN_LINEARIZED_UNITS
            and len(self.data) == 1
            and not self._has_quantile_shortcut
        )
        return {index: stratum for index, stratum in candidates if stratum.is_accurate}

    def compute_weighted(self, group: int, weights: Array, source: str) -> Array:
        rows, statistic = self.groups[group], self._statistic
        if source == "estimate" and self._has_quantile_shortcut:  # needs no indirect sort
            aggregates = [
                order_statistics.compute_quantile(rows.sorted_values[0], level)
                for level in statistic.quantile_levels
            ]
            return statistic.combine_aggregates(aggregates)
        return statistic.combine_aggregates(rows.compute_aggregates(weights))

    def _sample_stratum(
        self, index: int, scheme: Scheme, draw_count: int, stream: Stream
    ) -> dict[int, Array]:
        if linearized := self._linearized_strata.get(index):
            return linearized.sample_groups(scheme, draw_count, stream)
        if not self._has_quantile_shortcut:
            return super()._sample_stratum(index, scheme, draw_count, stream)
        statistic = self._statistic
        quantiles = order_statistics.resample_quantiles(
            self.groups[index].sorted_values[0],
            statistic.quantile_levels,
            scheme,
            draw_count,
            stream.create_generator(),
        )
        return {index: statistic.combine_aggregates(list(quantiles))}

    def _delete_units(self, stratum_index: int) -> dict[int, Array]:
        if linearized := self._linearized_strata.get(stratum_index):
            return linearized.delete_units()
        if not self._has_quantile_shortcut:
            return super()._delete_units(stratum_index)
        values, statistic = self.groups[stratum_index].sorted_values[0], self._statistic
        deleted = [
            order_statistics.jackknife_quantile(values, q) for q in statistic.quantile_levels
        ]
        return {stratum_index: statistic.combine_aggregates(deleted)}
