"""The rows in which no term is missing, and the values of expressions in those rows."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from bothways.core.data import Array
from bothways.core.errors import DegenerateDataError, InputError, format_count, format_list
from bothways.models.weighting import count_expanded_rows
from bothways.tables.expressions import Expression, FittedCalls, ReadMode
from bothways.tables.formula_functions.factors import build_factor
from bothways.tables.formula_functions.values import (
    Basis,
    Factor,
    Text,
    convert_to_numbers,
    detect_missing,
    is_column,
)
from bothways.tables.table import Table


class CompleteRows:
    """As in R, `expressions` are evaluated on all rows, and a row is dropped if one is missing.

    A row is also dropped if it is missing in a column of `keys` or of `other_columns`.
    `frequency_column`, one of `keys`, counts each row's copies for the functions of a whole column.

    `indices` are the remaining rows of `table`, and `columns` holds the inputs in those rows.
    `calls` holds the fitted state of each expression, by its text.
    """

    def __init__(
        self,
        table: Table,
        expressions: Iterable[Expression],
        keys: Iterable[tuple[str, ReadMode]],
        notes: list[str],
        other_columns: Iterable[str] = (),
        frequency_column: str | None = None,
    ) -> None:
        by_text, keys = {each.text: each for each in expressions}, list(keys)
        inputs = [key for each in by_text.values() for key in each.columns.items()]
        self.table, self.indices = table, np.arange(len(table))
        for expression in by_text.values():
            table.keep_quoted_labels(expression.columns, expression.text)
            if not expression.is_column:
                table.record_tested_numbers(expression.columns, expression.text)
        table.declare_numeric_columns(name for name, mode in inputs + keys if mode == "inferred")
        self.columns = {key: _read_column(table, *key) for key in dict.fromkeys(inputs + keys)}
        self.calls: dict[str, FittedCalls] = {text: {} for text in by_text}
        self._frequency_column = frequency_column
        column_masks = {name: detect_missing(values) for (name, _), values in self.columns.items()}
        try:
            self._values = {text: self._evaluate_expression(e) for text, e in by_text.items()}
        except InputError:  # an empty column is the likelier cause
            self._drop_missing_rows({n: m for n, m in column_masks.items() if m.all()}, notes)
            raise
        masks: dict[str, Array] = {}
        for expression in by_text.values():
            masks |= self._find_missing_rows(expression, column_masks)
        masks |= {name: column_masks[name] for name, _ in keys}
        # As in R, a column that the formula names and then removes still decides the rows.
        masks |= {n: table.detect_missing(n) for n in other_columns if n not in column_masks}
        self._model_row_expressions = [each for each in by_text.values() if each.uses_model_rows]
        self._drop_missing_rows({name: mask for name, mask in masks.items() if mask.any()}, notes)

    def _evaluate_expression(self, expression: Expression) -> Any:
        calls = self.calls[expression.text]
        if expression.uses_other_rows and self._frequency_column is not None:
            weights = self.table.parse_numbers(self._frequency_column)[self.indices]
            counts = count_expanded_rows(
                np.fmax(weights, 0), expression.text, "Compute it as a column first."
            )
            if counts.any():
                rows = np.arange(len(counts)).repeat(counts)
                expanded = {key: self.columns[key][rows] for key in expression.columns.items()}
                expression.compute_values(expanded, calls)
        value = expression.compute_values(self.columns, calls)
        if not is_column(value):
            raise InputError(f'"{expression.text}" does not give one value for each row.')
        return value

    def _find_missing_rows(
        self, expression: Expression, column_masks: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Return the masks of the missing inputs, or the expression's own mask if it differs."""
        masks = {name: column_masks[name] for name in expression.columns}
        if expression.is_column:
            return masks
        has_missing_input = reduce(np.logical_or, masks.values(), np.zeros(len(self.table), bool))
        is_missing = detect_missing(self._values[expression.text])
        if (is_missing & ~has_missing_input).any():  # an undefined result is refused, not dropped
            calls = self.calls[expression.text]
            values = expression.compute_values(self.columns, calls, replaces_invalid=True)
            is_missing = is_missing & (has_missing_input | detect_missing(values))
        is_same = np.array_equal(is_missing, has_missing_input)
        return masks if is_same else {expression.text: is_missing}

    def _drop_missing_rows(self, masks: dict[str, Array], notes: list[str]) -> None:
        if not masks:
            return
        is_dropped = reduce(np.logical_or, masks.values())
        counts = format_list(f"{name} ({mask.sum():,})" for name, mask in masks.items())
        if is_dropped.all():
            raise DegenerateDataError(f"no row is complete: values are missing in {counts}.")
        self.select_rows(~is_dropped)
        notes.append(
            f"Dropped {is_dropped.sum():,} of {format_count(len(self.table), 'row')} for missing "
            f"values in {counts}: {'rows' if is_dropped.sum() > 1 else 'row'} "
            f"{format_list(self.table.frame.index[is_dropped], 8)}. Every method uses the other "
            f"{len(self.indices):,}."
        )

    def select_rows(self, is_kept: Array) -> None:
        """Keep the rows in the mask `is_kept`, and refit `center`, `scale` and the bases."""
        rows = np.flatnonzero(is_kept)
        self.indices = self.indices[rows]
        selected = {id(values): values[rows] for values in self.columns.values()}
        self._values = {
            text: selected[id(values)] if id(values) in selected else values[rows]
            for text, values in self._values.items()
        }
        self.columns = {key: selected[id(values)] for key, values in self.columns.items()}
        for each in self._model_row_expressions:
            self.calls[each.text] = each.select_data_calls(self.calls[each.text])
            self._values[each.text] = self._evaluate_expression(each)

    def is_boolean(self, expression: Expression) -> bool:
        value = self._values[expression.text]
        return getattr(getattr(value, "dtype", None), "kind", "") == "b" or any(
            mode == "inferred" and value is self.columns[name, mode] and self.table.is_boolean(name)
            for name, mode in expression.columns.items()
        )

    def get_values(self, expression: Expression) -> Any:
        """Return a Factor, finite floats, or a Basis. Raise InputError for an undefined value."""
        value = self._values[expression.text]
        if isinstance(value, Factor | pd.Categorical):
            value = build_factor(value)
            is_valid = ~detect_missing(value)
        else:
            value = value if isinstance(value, Basis) else convert_to_numbers(value)
            is_valid = np.isfinite(value.x if isinstance(value, Basis) else value)
        for row_index in (invalid_rows := self.indices[np.flatnonzero(~is_valid)]):
            inputs = (
                f"{name} is {self.table.get_raw_column(name).iloc[row_index]}"
                for name in expression.columns
            )
            raise InputError(
                f"{self.table.format_row(int(row_index))}: {expression.text} is not finite, since "
                f"{format_list(inputs)} ({format_count(len(invalid_rows), 'such row')} in all). "
                "Correct any value that is an error. Another transform, or removing those rows, "
                "would change what is estimated."
            )
        return value

    def encode_groups(self, term: Iterable[Expression], kept: Any) -> tuple[Array, list[Any]]:
        """Return the code of each combination of the factors of `term`, and each code's label."""
        factors = []
        for factor in (term := list(term)):
            if not factor.is_column:
                self.get_values(factor)
            values = (
                self.columns[get_grouping_keys([factor])[0]]
                if factor.is_column
                else self._values[factor.text]
            )
            factors.append(build_factor(values[kept]).values)
        codes, labels = factors[0].codes, factors[0].categories
        if len(factors) > 1:
            codes, labels = pd.MultiIndex.from_arrays(factors).factorize(sort=True)
        if len(labels) < 2:
            raise DegenerateDataError(
                f'"{format_term(term)}" has one value, so there is only one cluster or group.'
            )
        return codes.astype(np.intp), list(labels)


def format_term(term: Iterable[Expression]) -> str:
    return ":".join(factor.text.strip("`") for factor in term)


def get_grouping_keys(factors: Iterable[Expression]) -> list[tuple[str, ReadMode]]:
    """Return the bare columns among `factors`. As labels, identifiers keep every digit."""
    return [(name, "labels") for each in factors if each.is_column for name in each.columns]


def _read_column(table: Table, name: str, mode: ReadMode) -> Any:
    """Return numbers as a NumPy array, and labels as a Categorical."""
    if mode != "inferred":
        column = table.parse_labels(name, allow_case_variants=mode == "listed_labels")
    elif (column := table.parse_column(name)).dtype.kind in "biuf":
        return table.parse_numbers(name)
    is_factor = isinstance(table.get_raw_column(name).dtype, pd.CategoricalDtype)
    if is_factor or name in table.value_labels:
        return pd.Categorical(column.array)
    return Text(column.array)
