"""A statistic's `Observations`, built from the complete rows of a table."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import DegenerateDataError, InputError, format_list
from bothways.models.observations import GROUP_CONTRASTS, Observations
from bothways.models.statistic_definition import ExpressionStatistic
from bothways.models.statistics.function_fit import enable_relabeling
from bothways.models.statistics.moments import list_monomials
from bothways.tables.complete_rows import CompleteRows, get_grouping_keys
from bothways.tables.expressions import Expression
from bothways.tables.formula_functions.values import Factor, convert_to_scalar
from bothways.tables.functions import FACTOR_FUNCTIONS
from bothways.tables.source import open_table
from bothways.tables.statistic_parser import parse_statistic
from bothways.tables.table import Table
from bothways.tables.value_labels import convert_to_codes

MAX_GROUPS = 100
_MAX_SPANNING_FEATURES = 64  # the bootstrap-t sums the product of every pair of them


class StatisticSpecification:
    """The validated arguments that define a statistic's terms and its independent units."""

    def __init__(
        self, statistic: Any, by: Any = None, contrast: Any = None, cluster: Any = None
    ) -> None:
        self.statistic, self.arguments = parse_statistic(statistic)
        if isinstance(cluster, Sequence) and len(cluster) == 1:
            (cluster,) = cluster
        for name, value in (("by", by), ("cluster", cluster)):
            if not (value is None or (isinstance(value, str) and value)):
                raise InputError(f"{name} must be the name of one column, not {value!r:.60}.")
        if contrast is not None and by is None:
            raise InputError(f"contrast={contrast!r} compares groups. Name their column in by.")
        self.contrast = checks.validate_choice(
            "contrast", "difference" if contrast is None else contrast, GROUP_CONTRASTS
        )
        is_factor_call = by and re.match(rf"({'|'.join(FACTOR_FUNCTIONS)})\(", by)
        parse_by = Expression.from_source if is_factor_call else Expression.from_column
        self.by = None if by is None else parse_by(by)
        self.cluster = None if cluster is None else Expression.from_column(cluster)
        factors = [factor for factor in (self.by, self.cluster) if factor]
        self.keys = get_grouping_keys(factors)
        self.expressions = [*self.arguments, *(each for each in factors if not each.is_column)]

    @property
    def constant_names(self) -> set[str]:
        """The names, such as T or pi, that a column of the same name would replace."""
        return set[str]().union(*(argument.constant_names for argument in self.arguments))

    @property
    def required_columns(self) -> list[str]:
        names = [name for expression in self.expressions for name in expression.columns]
        return list(dict.fromkeys([*names, *(name for name, _ in self.keys)]))

    @property
    def by_name(self) -> str:
        return format_list(self.by.columns) if self.by else ""

    @property
    def cluster_name(self) -> str:
        return format_list(self.cluster.columns) if self.cluster else ""

    def read_frame(self, data: Any, **reader_options: Any) -> StatisticFrame:
        """Read `data`, as `open_table` does. A user's function also takes one array of numbers."""
        is_function = not isinstance(self.statistic, ExpressionStatistic)
        if (
            is_function
            and not self.required_columns
            and (values := _convert_vector(data)) is not None
        ):
            frame = _build_frame(self, open_table({"data": values}, [], **reader_options))
            return replace(frame, data=replace(frame.data, values=(values,)))
        return _build_frame(self, open_table(data, self.required_columns, **reader_options))


@dataclass(frozen=True)
class StatisticFrame:
    """A statistic's `data`, with the `row_indices` of its rows in the source table."""

    data: Observations
    row_indices: Array
    notes: list[str]


def _convert_vector(values: Any) -> Array | None:
    """Return `values` as an array if they are one column of numbers, which has no name."""
    if not isinstance(values, np.ndarray | pd.Series | list | tuple):
        return None
    with suppress(ValueError):
        array = np.array(values)
        if array.dtype.kind in "biuf" and array.ndim == 1:
            return array
    return None


def _build_frame(specification: StatisticSpecification, table: Table) -> StatisticFrame:
    """Evaluate the statistic's arguments on the rows of `table` that have no missing value."""
    checks.validate_integer("the number of rows", len(table), 1, checks.MAX_ROWS)
    notes, statistic = list(table.notes), specification.statistic
    expressions = [each.resolve_constants(table.column_names) for each in specification.expressions]
    rows = CompleteRows(table, [e for e in expressions if e.columns], specification.keys, notes)
    row_indices = rows.indices
    notes += table.build_column_notes()
    values: Any
    if isinstance(statistic, ExpressionStatistic):
        arguments = expressions[: len(specification.arguments)]
        values = np.array([[_evaluate_argument(x, rows) for x in arguments]])
    else:
        values = (_read_all_columns(table, row_indices, notes),)
    group, labels, cluster = None, list[Any](), None
    if specification.by is not None:
        group, labels = rows.encode_groups([specification.by], slice(None))
        checks.validate_integer(
            f"the number of groups in {specification.by_name}", len(labels), 2, MAX_GROUPS
        )
    if specification.cluster is not None:
        cluster = rows.encode_groups([specification.cluster], slice(None))[0]
        if not isinstance(statistic, ExpressionStatistic):
            column = values[0].columns[table.column_names.index(specification.cluster_name)]
            statistic = enable_relabeling(statistic, values[0], column, cluster)
    levels = tuple(map(_format_level, labels))
    data = Observations(statistic, values, group, levels, specification.contrast, cluster)
    _validate_groups(data, specification)
    return StatisticFrame(data, row_indices, notes)


def _format_level(label: Any) -> str:
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def _evaluate_argument(expression: Expression, rows: CompleteRows) -> Array:
    if not expression.columns:
        constant = convert_to_scalar(expression.text, expression.compute_values({}))
        return np.full(len(rows.indices), checks.validate_number(expression.text, constant))
    value = rows.get_values(expression)
    if isinstance(value, Factor) and isinstance(
        codes := convert_to_codes(value.values), np.ndarray
    ):
        value = codes
    if not isinstance(value, np.ndarray):
        example = f'mean({expression.text} == "{value.values.categories[-1]}")'
        raise InputError(
            f"{expression.text} holds labels, not numbers. For a label's share, write {example}."
        )
    return value


def _read_all_columns(table: Table, row_indices: Array, notes: list[str]) -> pd.DataFrame:
    """Return the rows for a user's function. A file's columns are parsed where that succeeds."""
    frame = table.frame
    if not table.is_typed or table.options.missing or table.deferred_columns:
        frame = frame.copy()
        read_column = table.get_raw_column if table.is_typed else table.parse_column
        for index, name in enumerate(table.column_names):
            with suppress(InputError):
                frame.isetitem(index, read_column(name))
    frame = frame.iloc[row_indices].reset_index(drop=True)
    counts = [f"{name} ({count:,})" for name, count in frame.isna().sum().items() if count]
    if counts:
        notes.append(
            f"Values are missing in {format_list(counts, 8)}. The function receives those rows, "
            "and they count in the sample size; drop them first if it ignores them."
        )
    return frame


def _validate_groups(data: Observations, specification: StatisticSpecification) -> None:
    if len(set(data.terms)) < len(data.terms):
        raise DegenerateDataError(
            f"the levels of {specification.by_name} give two terms one name: "
            f"{format_list(data.terms)}. Rename the levels."
        )
    statistic = data.statistic
    if isinstance(statistic, ExpressionStatistic) and len(data.strata) < data.group_count:
        limit = _MAX_SPANNING_FEATURES // len(list_monomials(statistic.aggregates))
        name = "the number of groups whose clusters overlap"
        checks.validate_integer(name, data.group_count, 2, limit)
