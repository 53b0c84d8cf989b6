"""Read generated data frames through a formula, with the code that `regress` uses."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from os import PathLike
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from bothways.core.errors import DegenerateDataError, InputError
from bothways.models.batches import Batch, Regression
from bothways.study.definition.factor_levels import FactorCoding, validate_declared_levels
from bothways.tables.estimands import EstimandOptions
from bothways.tables.formula_functions.values import Factor, format_categories
from bothways.tables.model_frame import ModelFrame, build_model_frame
from bothways.tables.model_specification import ModelSpecification
from bothways.tables.source import open_table
from bothways.tables.table import Table

type Columns = dict[str, Any]  # NumPy arrays or pandas Series, of one length

_MAPPING_TYPES = (dict, Mapping)  # the test for dict is faster
_DROPPED_ROWS_NOTE = (
    "In some replicates the built-in methods dropped rows with a missing value, a weight of 0 or "
    "no trials, as regress does."
)


def count_rows(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _copy_column(column: pd.Series) -> Any:
    is_numpy = isinstance(column.dtype, np.dtype)
    return np.array(column.values) if is_numpy else column.reset_index(drop=True)


def _concatenate_columns(parts: list[Any]) -> Any:
    """Return None if the types of `parts` differ, since a common type could change values."""
    if all(type(part) is np.ndarray for part in parts):
        return np.concatenate(parts) if len({part.dtype.kind for part in parts}) == 1 else None
    if all(part.dtype == parts[0].dtype for part in parts[1:] if isinstance(part, pd.Series)):
        with suppress(TypeError):
            return pd.concat(parts, ignore_index=True)
    return None


def concatenate_snapshots(snapshots: Sequence[Columns]) -> Columns | None:
    """Return the rows of all `snapshots`, or None if their columns or types differ."""
    if not snapshots or any(snapshot.keys() != snapshots[0].keys() for snapshot in snapshots):
        return None
    columns = {k: _concatenate_columns([s[k] for s in snapshots]) for k in snapshots[0]}
    return None if any(column is None for column in columns.values()) else columns


class ColumnReader:
    """The part of a `DataReader` that copies the columns `names`, or all, for the `keyword`.

    It also copies the `optional_names` that a data set has.
    """

    keyword: ClassVar[str]

    def __init__(
        self, names: Sequence[str], reads_all_columns: bool, optional_names: Iterable[str]
    ) -> None:
        self._names, self._reads_all_columns = names, reads_all_columns
        self._name_set, self._optional_names = set(names), sorted(optional_names)
        self._has_numeric_frames: bool | None = None
        self.notes: set[str] = set()
        self.codings: list[FactorCoding] = []

    def copy_dataset(self, data: Any) -> Columns:
        names, reads_all = self._names, self._reads_all_columns
        if self._optional_names:
            present = getattr(data, "column_names", getattr(data, "columns", data))
            present = present if isinstance(present, Container) else ()
            names = [*names, *(name for name in self._optional_names if name in present)]
        if not reads_all and isinstance(data, _MAPPING_TYPES) and data.keys() >= self._name_set:
            data = {name: data[name] for name in names}  # other keys may be for users' methods
            shapes = {type(values) is np.ndarray and values.shape for values in data.values()}
            if len(shapes) == 1 and len(shapes.pop() or ()) == 1:
                return {name: values.copy() for name, values in data.items()}
        if not reads_all and isinstance(data, pd.DataFrame):
            headers = data.columns.tolist()  # a lookup by name would first build a hash table
            if all(headers.count(name) == 1 for name in names):
                return self._copy_frame(data, {name: headers.index(name) for name in names})
        is_table = hasattr(data, "__len__") or hasattr(data, "columns")
        if not is_table or isinstance(data, str | PathLike):
            raise InputError(
                f"with {self.keyword}, the scenario must return a data frame or a dict of "
                f"columns, not {type(data).__name__}."
            )
        table = open_table(data, names)
        names = table.column_names if reads_all else names
        return {name: _copy_column(table.get_raw_column(name)) for name in names}

    def _copy_frame(self, frame: pd.DataFrame, indices: dict[str, int]) -> Columns:
        """Selecting a column costs more than a fit, so a numeric frame is converted at once."""
        if self._has_numeric_frames is None:
            self._has_numeric_frames = all(
                isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in frame.dtypes
            )
        columns = {}
        if self._has_numeric_frames and (values := frame.to_numpy()).dtype == float and len(values):
            for name, index in indices.items():
                column = values[:, index]
                if not column[0].is_integer():  # otherwise integers may have been converted
                    columns[name] = column.copy()
        return {
            name: columns[name] if name in columns else _copy_column(frame.iloc[:, index])
            for name, index in indices.items()
        }

    def count_values(self, snapshot: Columns) -> int:
        return max(count_rows(snapshot), 1) * len(snapshot)


class FormulaReader(ColumnReader):
    """A `DataReader` whose `keywords` are those of `ModelSpecification` and `EstimandOptions`."""

    keyword = "formula"

    def __init__(self, **keywords: Any) -> None:
        options = {name: keywords.pop(name, None) for name in vars(EstimandOptions())}
        self._specification = ModelSpecification(**keywords, estimands=EstimandOptions(**options))
        formula = self._specification.formula
        super().__init__(
            self._specification.required_columns, formula.has_dot, formula.constant_names
        )
        # A row-wise model can be evaluated once, on the concatenated rows of many data sets.
        self._is_row_wise = not formula.grouping_factors and not any(
            expression.uses_other_rows for expression in formula.expressions
        )

    def parse_datasets(self, snapshots: Sequence[Columns]) -> list[Batch | InputError]:
        parsed: Sequence[Regression | None] = [None] * len(snapshots)
        self.codings = [FactorCoding()] * len(snapshots)
        if self._is_row_wise and len(snapshots) > 1:
            with suppress(InputError):  # each data set then reports its own error
                parsed = self._parse_concatenated(snapshots) or parsed
        return [
            self._parse_dataset(snapshot, index) if data is None else data
            for index, (snapshot, data) in enumerate(zip(snapshots, parsed))
        ]

    def _build_frame(self, columns: Columns) -> ModelFrame:
        table = Table(pd.DataFrame(columns, copy=False))
        frame = build_model_frame(self._specification, table)
        validate_declared_levels(frame)
        if len(frame.row_indices) < len(table):
            self.notes.add(_DROPPED_ROWS_NOTE)
        return frame

    def _parse_dataset(self, columns: Columns, index: int) -> Regression | InputError:
        if not count_rows(columns):
            return DegenerateDataError("the data have no rows.")
        try:
            frame = self._build_frame(columns)
        except InputError as error:
            return error
        self.codings[index] = _describe_coding(frame)
        return frame.data

    def _parse_concatenated(self, snapshots: Sequence[Columns]) -> list[Regression | None]:
        """Return each data set, or None for one that needs the checks of a separate frame."""
        if (columns := concatenate_snapshots(snapshots)) is None:
            return []
        frame = self._build_frame(columns)
        # A data set that lacks one of these levels has collinear columns, and fails for that.
        self.codings = [_describe_coding(frame)] * len(snapshots)
        edges = frame.row_indices.searchsorted(np.cumsum([0, *map(count_rows, snapshots)]))
        data, select_rows = frame.data, _create_row_selector(frame.data)
        y = data.y[0] if data.trials is None else data.y[0] / data.trials
        change_counts = np.append(0, np.cumsum(y[1:] != y[:-1])).tolist()
        return [
            select_rows(slice(start, stop))
            if stop > start and change_counts[stop - 1] > change_counts[start]
            else None
            for start, stop in pairwise(edges.tolist())
        ]


def _describe_coding(frame: ModelFrame) -> FactorCoding:
    levels = frozenset(
        (name, label)
        for name, value in frame.predictors.items()
        if isinstance(value, Factor)
        for label in format_categories(value.values)
    )
    return FactorCoding(levels, frozenset(frame.data.terms if levels else ()))


def _create_row_selector(data: Regression) -> Callable[[slice], Regression | None]:
    """Return a function that selects rows of `data`, and gives them their own cluster codes.

    That function returns None for rows in one cluster.
    """
    fields = vars(data).copy()
    row_arrays = {k: v for k, v in fields.items() if type(v) is np.ndarray and v.ndim == 1}

    def select_rows(rows: slice) -> Regression | None:
        fields["x"], fields["y"] = data.x[:, rows], data.y[:, rows]
        fields["functional"] = data.functional and data.functional.select_rows(rows)
        for name, values in row_arrays.items():
            fields[name] = values[rows]
            if name in ("cluster", "second_cluster"):
                labels, fields[name] = np.unique(fields[name], return_inverse=True)
                if len(labels) == 1:
                    return None
        return Regression(*fields.values())

    return select_rows
