"""The design at other values of one column, with the centers, knots and levels of the data."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.tables.design_matrix import build_design_matrix
from bothways.tables.expressions import Columns, Expression, FittedCalls
from bothways.tables.formula import Term
from bothways.tables.formula_functions.factors import recode_values
from bothways.tables.formula_functions.values import Factor, Function, convert_to_numbers


@dataclass(frozen=True)
class CounterfactualDesign:
    """`values` holds the expressions of `terms` on the rows of `columns`, and `x` is their design.

    `calls` holds each expression's fitted state. `kept` selects the rows that the regression uses.
    `column` is the one that varies; if it `is_boolean`, its values are 0 and 1.
    """

    terms: list[Term]
    values: Mapping[str, Any]
    columns: Columns
    x: Array
    calls: Mapping[str, FittedCalls]
    kept: Array
    column: str
    is_boolean: bool

    @property
    def row_count(self) -> int:
        return len(self.x)

    @cached_property
    def expressions(self) -> list[Expression]:
        """The expressions that read `column`."""
        by_text = {each.text: each for term in self.terms for each in term}
        return [each for each in by_text.values() if self.column in each.columns]

    @property
    def observed_values(self) -> Any:
        """`column` in every row: as numbers, if any expression reads it so."""
        modes = {each.columns[self.column] for each in self.expressions}
        return self.columns[self.column, min(modes, key=lambda mode: mode != "inferred")]

    def evaluate_expression(self, expression: Expression, replace_values: Function) -> Any:
        """Return the values of `expression` after `replace_values` is applied to `column`."""
        columns = {
            key: replace_values(values) if key[0] == self.column else values
            for key, values in self.columns.items()
        }
        value = expression.compute_values(columns, self.calls[expression.text])
        if isinstance(observed := self.values[expression.text], Factor):
            is_logical = observed.values.categories.dtype == bool and type(value) is np.ndarray
            return recode_values(value != 0 if is_logical else value, observed)
        return convert_to_numbers(value) if type(observed) is np.ndarray else value

    def build_matrix(self, replace_values: Function) -> Array:
        """Return the design's `kept` rows after `replace_values` is applied to `column`.

        It is NaN if a factor gets a level that the data do not have.
        """
        values = {e.text: self.evaluate_expression(e, replace_values) for e in self.expressions}
        if any(isinstance(each, Factor) and each.values.isna().any() for each in values.values()):
            return np.full_like(self.x[self.kept], np.nan)
        x = build_design_matrix(self.terms, {**self.values, **values}, self.row_count)[0]
        return np.asarray(x[self.kept])
