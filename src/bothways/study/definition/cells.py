"""Expand a study's grid into cells, each with a key that depends only on its values."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bothways.core import checks
from bothways.core.errors import InputError
from bothways.core.estimates import ESTIMATE_COLUMNS
from bothways.study.definition.fingerprint import compute_fingerprint

_ESTIMATE_TABLE_COLUMNS = {*ESTIMATE_COLUMNS, "rep", "term", "method", "status", "true_value"}
_ESTIMATE_TABLE_COLUMNS |= {"rejected", "cell_key"}
_RESULT_COLUMNS = _ESTIMATE_TABLE_COLUMNS | {"measure", "value", "mcse", "reps", "reference"}
_RESULT_COLUMNS |= {"message", "count", "rng"}
_SETTING_HINTS = {
    "level": "Pass a list, as in Study(level=[0.8, 0.95])",
    "alternative": "Run one Study(alternative=...) for each value",
}


def name_extra_columns(names: Collection[str], grid_keys: Collection[str]) -> dict[str, str]:
    """Return the column of each extra output. One whose name is in use gets the suffix _output."""
    columns: dict[str, str] = {}
    reserved = {*grid_keys, *_ESTIMATE_TABLE_COLUMNS}
    for name in names:
        column = name
        while column in reserved or (column != name and column in names):
            column += "_output"
        columns[name] = column
    return columns


@dataclass(frozen=True)
class Cell:
    """One combination of grid values.

    `values` are the scenario's arguments, `labels` are their display forms, and `key` identifies
    the cell in random streams and stores.
    """

    values: dict[str, Any]
    labels: dict[str, Any]
    key: str

    @classmethod
    def from_values(cls, row: Mapping[str, Any]) -> Cell:
        values = {name: v.item() if isinstance(v, np.generic) else v for name, v in row.items()}
        for name in values:
            if not isinstance(name, str) or name in _RESULT_COLUMNS:
                raise InputError(
                    f'the grid cannot have a key "{name}": a key must be a string that names no '
                    "result column. Rename the key."
                )
        key = ", ".join(f"{name}={_canonicalize_value(values[name])!r}" for name in sorted(values))
        return cls(values, {name: _format_label(v) for name, v in values.items()}, key)

    def matches_query(self, query: Mapping[str, Any]) -> bool:
        """Return whether the cell has the values or labels in `query`, up to rounding error."""

        def is_equal(name: str, value: Any) -> bool:
            cell_value = self.values.get(name)
            if isinstance(cell_value, float) and isinstance(value, float):
                return math.isclose(cell_value, value, rel_tol=1e-14)
            return _canonicalize_value(value) in (
                _canonicalize_value(cell_value),
                self.labels.get(name),
            )

        return all(is_equal(name, value) for name, value in query.items())

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.labels.items())


def _canonicalize_value(value: Any) -> Any:
    """Return the form of `value` whose repr goes into the cell key, and so seeds the draws."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.size <= 100:
        return _canonicalize_value(value.tolist())
    if isinstance(value, list | tuple):
        return [_canonicalize_value(item) for item in value]
    return ("object", compute_fingerprint(value))


def _format_label(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "dist") and hasattr(value, "kwds"):  # a frozen SciPy distribution
        arguments = [*map(str, value.args), *(f"{k}={v}" for k, v in value.kwds.items())]
        return f"{value.dist.name}({', '.join(arguments)})"
    text = getattr(value, "__name__", None) or " ".join(str(value).split())
    if text == "<lambda>" or " at 0x" in text or len(text) > 60:
        return f"{type(value).__name__} {compute_fingerprint(value)[:6]}"
    return text


def format_field(value: Any) -> str:
    """Return the repr of a scenario's field, or its label if the repr has a memory address."""
    return str(_format_label(value)) if " at 0x" in repr(value) else repr(value)


def _list_axis_values(values: Any) -> list[Any]:
    if not np.iterable(values) or isinstance(values, str | Mapping):
        return [values]
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return list(values.tolist())
    return list(itertools.islice(values, checks.MAX_CELLS + 1))


def build_cells(grid: Any) -> list[Cell]:
    """Return the Cartesian product of a mapping's values, or one cell for each row of a table."""
    if grid is None:
        grid = {}
    if hasattr(grid, "to_dicts"):  # polars
        grid = grid.to_dicts()
    elif hasattr(grid, "columns") and hasattr(grid, "to_dict"):
        grid = grid.to_dict("records")
    if isinstance(grid, Mapping):
        axes = [_list_axis_values(values) for values in grid.values()]
        checks.validate_integer(
            "the number of cells", math.prod(map(len, axes)), 1, checks.MAX_CELLS
        )
        rows = [dict(zip(grid, values)) for values in itertools.product(*axes)]
    else:
        rows = list(grid) if isinstance(grid, Iterable) else [grid]
        if not all(isinstance(row, Mapping) for row in rows):
            raise InputError('grid must be like {"n": [10, 100]} or [{"n": 10}, {"n": 100}].')
        checks.validate_integer("the number of cells", len(rows), 1, checks.MAX_CELLS)
    cells: dict[str, Cell] = {}
    for cell in map(Cell.from_values, rows):
        for name in cell.values.keys() & _SETTING_HINTS.keys():
            raise InputError(
                f'the grid key "{name}" would not set the {name} of the intervals. '
                f"{_SETTING_HINTS[name]}, or rename the key."
            )
        if cells.setdefault(cell.key, cell) is not cell:
            raise InputError(f"the grid holds the cell {cell} twice. Remove one of them.")
    return _disambiguate_labels(list(cells.values()))


def _disambiguate_labels(cells: list[Cell]) -> list[Cell]:
    """Append a fingerprint to each label that different values of one grid key share."""
    text_keys = {k for cell in cells for k, label in cell.labels.items() if isinstance(label, str)}
    for name in text_keys:
        labelled_cells = [cell for cell in cells if isinstance(cell.labels.get(name), str)]
        values_by_id = {id(cell.values[name]): cell.values[name] for cell in labelled_cells}
        digests = {value_id: compute_fingerprint(value) for value_id, value in values_by_id.items()}
        digests_by_label = defaultdict(set)
        for cell in labelled_cells:
            digests_by_label[cell.labels[name]].add(digests[id(cell.values[name])])
        for cell in labelled_cells:
            if len(digests_by_label[cell.labels[name]]) > 1:
                cell.labels[name] += f" {digests[id(cell.values[name])][:6]}"
    return cells
