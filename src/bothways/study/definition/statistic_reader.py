"""Read generated data frames for a statistic, with the code that `estimate_statistic` uses."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from bothways.core.errors import DegenerateDataError, InputError
from bothways.models.batches import Batch
from bothways.models.observations import Observations
from bothways.models.statistic_definition import FunctionStatistic
from bothways.study.definition.formula_reader import (
    ColumnReader,
    Columns,
    concatenate_snapshots,
    count_rows,
)
from bothways.tables.statistic_frame import StatisticFrame, StatisticSpecification

_DROPPED_ROWS_NOTE = "In some replicates the built-in methods dropped rows with a missing value."


class StatisticReader(ColumnReader):
    """A `DataReader` whose keywords are those of `StatisticSpecification`."""

    keyword = "statistic"

    def __init__(
        self,
        statistic: Any,
        by: Any = None,
        contrast: Any = None,
        cluster: Any = None,
        **others: Any,
    ) -> None:
        for name in others:
            raise InputError(f"{name} is for a regression, and cannot be used with statistic.")
        self._specification = StatisticSpecification(statistic, by, contrast, cluster)
        is_function = isinstance(self._specification.statistic, FunctionStatistic)
        super().__init__(
            self._specification.required_columns, is_function, self._specification.constant_names
        )

    def parse_datasets(self, snapshots: Sequence[Columns]) -> list[Batch | InputError]:
        if not self._reads_all_columns and (columns := concatenate_snapshots(snapshots)):
            with suppress(InputError):  # each data set then reports its own error
                frame = self._build_frame(columns)
                edges = frame.row_indices.searchsorted(np.cumsum([0, *map(count_rows, snapshots)]))
                return [_select_rows(frame.data, *each) for each in pairwise(edges.tolist())]
        datasets = list(map(self._parse_dataset, snapshots))
        levels = {x for data in datasets if isinstance(data, Observations) for x in data.levels}
        return [
            _build_missing_group_error()
            if isinstance(data, Observations) and len(data.levels) < len(levels)
            else data
            for data in datasets
        ]

    def _build_frame(self, columns: Columns) -> StatisticFrame:
        frame = self._specification.read_frame(columns)
        if len(frame.row_indices) < count_rows(columns):
            self.notes.add(_DROPPED_ROWS_NOTE)
        return frame

    def _parse_dataset(self, columns: Columns) -> Observations | InputError:
        if not count_rows(columns):
            return DegenerateDataError("the data have no rows.")
        try:
            return self._build_frame(columns).data
        except InputError as error:
            return error


def _build_missing_group_error() -> InputError:
    return DegenerateDataError("a group has no rows.")


def _select_rows(data: Observations, start: int, stop: int) -> Observations | InputError:
    """Return those rows in the order of the groups, so that equal designs share a batch."""
    rows = np.arange(start, stop)
    rows = rows if data.group is None else rows[np.argsort(data.group[rows], kind="stable")]
    selected = replace(
        data,
        values=data.values[..., rows],
        group=None if data.group is None else data.group[rows],
        cluster=None if data.cluster is None else np.unique_inverse(data.cluster[rows])[1],
    )
    return selected if selected.row_counts.all() else _build_missing_group_error()
