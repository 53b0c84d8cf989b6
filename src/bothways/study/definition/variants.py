"""Expand a study's methods over its `method_grid` and its levels.

Each variant is run and stored under its own label. Results show it under the method's name, in
every method cell (one combination of `method_grid` values and a level) that has its values.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bothways.core import checks
from bothways.core.errors import InputError, format_list, format_suggestion
from bothways.methods.base import BuiltIn
from bothways.methods.function_method import FunctionMethod
from bothways.study.definition.cells import Cell, build_cells

type Method = BuiltIn | FunctionMethod
type MethodCell = dict[str, Any]

_MAX_VARIANTS = 10_000


@dataclass(frozen=True)
class MethodVariant:
    """The method `name`, as the user gave it in `base`, with `tuning_values` and `level`.

    `columns` holds the display forms of `tuning_values`, and `level` if the study has a list.
    """

    name: str
    base: Method
    level: float
    tuning_values: Mapping[str, Any] = frozendict()
    columns: Mapping[str, Any] = frozendict()

    @property
    def label(self) -> str:
        return f"{self.name} [{get_columns_key(self.columns)}]" if self.columns else self.name

    def build_method(self) -> Method:
        base: Any = self.base
        if not self.tuning_values:
            return self.base
        if isinstance(base, FunctionMethod):
            return FunctionMethod(base.function, tuning_values=self.tuning_values)
        method: BuiltIn = dataclasses.replace(base, **self.tuning_values)
        return method


def get_columns_key(columns: Mapping[str, Any]) -> str:
    """Return text that is equal for equal `columns`, including NaN and 1 against 1.0."""
    return Cell.from_values(columns).key


def matches_method_cell(columns: Mapping[str, Any], method_cell: MethodCell) -> bool:
    """Return whether `method_cell` has all of a variant's `columns`."""
    shared = {name: method_cell[name] for name in columns if name in method_cell}
    return get_columns_key(shared) == get_columns_key(columns)


def parse_levels(level: Any, alternative: str) -> list[float]:
    """Validate `level`, which is a number or a sequence of distinct numbers."""
    values = list(level) if np.iterable(level) and not isinstance(level, str) else [level]
    levels = [checks.validate_level(value, alternative) for value in values]
    if not levels or len(set(levels)) < len(levels):
        raise InputError(f"level must be a number or a list of distinct numbers, not {level!r}.")
    return levels


def _list_settings(method: Method) -> list[str]:
    if isinstance(method, FunctionMethod):
        return sorted(method.parameters - {"truth"})
    return [f.name for f in dataclasses.fields(method)] if dataclasses.is_dataclass(method) else []


def _accepts_setting(method: Method, name: str) -> bool:
    if isinstance(method, FunctionMethod):
        return name != "truth" and method.accepts_keyword(name)
    return name in _list_settings(method)


def expand_methods(
    methods: Mapping[str, Method],
    method_grid: Any,
    level: Any,
    alternative: str,
    grid_keys: Collection[str],
) -> tuple[dict[str, MethodVariant], Sequence[MethodCell]]:
    """Return the variants by label, and the method cells. The arguments are those of `Study`."""
    levels = parse_levels(level, alternative)
    try:
        cells = build_cells(method_grid)
    except InputError as error:
        raise InputError(f"method_grid is invalid: {error}") from None
    for name in dict.fromkeys(name for cell in cells for name in cell.values):
        if name in grid_keys:
            raise InputError(f'"{name}" is a key of both grid and method_grid. Remove it from one.')
        if not any(_accepts_setting(method, name) for method in methods.values()):
            settings = [setting for each in methods.values() for setting in _list_settings(each)]
            raise InputError(
                f'none of the methods ({format_list(methods)}) takes the method_grid key "{name}".'
                f"{format_suggestion(name, settings)} Declare it as a parameter, or remove it."
            )
    variant_count = len(methods) * len(cells) * len(levels)
    checks.validate_integer(
        "methods times method_grid times levels", variant_count, 1, _MAX_VARIANTS
    )
    level_columns = [{"level": value} if np.iterable(level) else {} for value in levels]
    variants = {}
    for name, method in methods.items():
        for cell in cells:
            values = {k: v for k, v in cell.values.items() if _accepts_setting(method, k)}
            for value, level_column in zip(levels, level_columns):
                columns = {key: cell.labels[key] for key in values} | level_column
                variant = MethodVariant(name, method, value, values, columns)
                variants[variant.label] = variant
    return variants, [cell.labels | column for cell in cells for column in level_columns]
