"""The aggregates of one group's rows, such as quantiles and means, under any weights."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bothways.core.data import Array
from bothways.models.statistic_definition import MOMENT_AGGREGATES, Aggregate
from bothways.models.statistics.moments import Standardization, list_monomials
from bothways.numerics.sorted_blocks import SortedBlocks, count_blocks
from bothways.numerics.weighted_ranks import compute_rank_correlation, count_tie_ranges


class GroupRows:
    """One group's `values`, (C, B, n), prepared for computing `aggregates` under unit weights.

    `units`, (n,), gives each row's unit, and is None if the rows are the units.
    """

    def __init__(
        self, values: Array, aggregates: Sequence[Aggregate], units: Array | None = None
    ) -> None:
        self._values, self._aggregates, self._units = values, aggregates, units
        self._monomials = list_monomials(aggregates)
        self._unit_count = values.shape[-1] if units is None else int(units.max()) + 1
        self._blocks: dict[tuple[int, int], list[SortedBlocks]] = {}

    @cached_property
    def sorted_values(self) -> Array:
        return np.sort(self._values, axis=-1)

    @cached_property
    def _order(self) -> Array:
        return np.argsort(self._values, axis=-1, kind="stable")

    @cached_property
    def _tie_ranges(self) -> Array:
        return count_tie_ranges(self.sorted_values, self._order)

    @cached_property
    def _moments(self) -> tuple[Standardization, Array]:
        """The standardization, and the sums of its monomials by unit, (F, B, U)."""
        standardization = Standardization.from_values(self._values)
        features = np.empty((len(self._monomials), *self._values.shape[1:]))
        standardization.fill_features(self._values, self._monomials, features)
        if (units := self._units) is not None:
            features = np.apply_along_axis(lambda row: np.bincount(units, row), -1, features)
        return standardization, features

    def compute_aggregates(self, weights: Array) -> list[Array]:
        """Return each aggregate, (B, D), under `weights`, (D, units)."""
        weights, values = np.ascontiguousarray(weights[:, : self._unit_count], float), []
        for aggregate in self._aggregates:
            if aggregate.name in MOMENT_AGGREGATES:
                standardization, features = self._moments
                sums = dict(zip(self._monomials, features @ weights.T))
                values.append(standardization.compute_aggregate(aggregate, sums)[0])
            elif aggregate.name == "spearman":
                values.append(self._compute_spearman(list(aggregate.columns), weights))
            else:
                is_quantile = aggregate.name == "quantile"
                compute = (
                    SortedBlocks.compute_quantile
                    if is_quantile
                    else SortedBlocks.compute_trimmed_mean
                )
                blocks = self._get_blocks(aggregate.columns[0], len(weights))
                values.append(np.array([compute(x, weights, aggregate.parameter) for x in blocks]))
        return values

    def _get_blocks(self, column: int, draw_count: int) -> list[SortedBlocks]:
        """Return each data set's blocks. A single draw does not repay a table of many."""
        row_count = self._values.shape[-1]
        block_count = count_blocks(row_count, self._unit_count) if draw_count > 1 else 1
        if (key := (column, block_count)) not in self._blocks:
            order = self._order[column]
            units = order if self._units is None else self._units[order]
            self._blocks[key] = [
                SortedBlocks(*each, self._unit_count, block_count)
                for each in zip(self.sorted_values[column], units)
            ]
        return self._blocks[key]

    def _compute_spearman(self, columns: list[int], weights: Array) -> Array:
        weights = np.ascontiguousarray(weights.T)
        weights = weights if self._units is None else weights[self._units]
        return np.array(
            [
                compute_rank_correlation(
                    weights,
                    [self._order[column, dataset] for column in columns],
                    [self._tie_ranges[column, dataset] for column in columns],
                )
                for dataset in range(self._values.shape[1])
            ]
        )
