"""Samples from real data, for plasmode studies."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError, build_unknown_name_error
from bothways.core.signatures import get_signature


def _copy_column(values: Any) -> Any:
    """Return an array. A series keeps its dtype, and NaN among labels does not become text."""
    if hasattr(values, "iloc"):
        return values.array.copy()
    array = np.array(values)
    return np.array(values, object) if array.dtype.kind in "SU" else array


def _count_rows(data: Any) -> int:
    column = next(iter(data.values()), np.empty(0)) if isinstance(data, dict) else data
    return len(column) if column.ndim else 0


def _has_missing_values(column: Any) -> bool:
    if hasattr(column, "isna"):
        return bool(column.isna().any())
    return any(value is None or (value == value) is not True for value in column.tolist())


@dataclass(frozen=True, eq=False)
class Resample:
    """Draw rows of `data` with replacement, and optionally simulate an outcome on them.

    Built-in methods need the `formula` of `Study`. Without `outcome`, `data` is the population, so
    the default truth is that model's estimate from all of its rows.

    Parameters
    ----------
    data : data frame, dict of columns or array
        The rows that are drawn have the same form.
    n : int, optional
        The number of rows to draw, or of clusters; by default as many as `data` has. It is also a
        grid key.
    cluster : str, optional
        Draw whole clusters of this column. Each drawn cluster gets a new number in it.
    outcome : callable, optional
        `outcome(rng, rows, **cell)` returns the data set or a `Sample`. It receives the grid's
        other keys, and `n` if it declares it.

    Raises
    ------
    InputError
        If `data` is empty, or another parameter is invalid.

    Examples
    --------
    >>> Resample({"y": [1, 2, 4]}, n=5)(np.random.default_rng(0))["y"].shape
    (5,)
    """

    data: Any = field(repr=False)
    n: int | None = None
    _: KW_ONLY
    cluster: str | None = None
    outcome: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        data: Any = self.data.to_pandas() if hasattr(self.data, "to_pandas") else self.data
        has_columns = isinstance(data, Mapping) or hasattr(data, "columns")
        if isinstance(data, Mapping):
            data = {name: _copy_column(values) for name, values in data.items()}
            if len(shapes := {values.shape for values in data.values()}) > 1:
                raise InputError(
                    f"data's columns must have equal lengths, not the shapes {sorted(shapes)}."
                )
        else:
            data = data.copy() if has_columns else np.array(data)
        if not _count_rows(data):
            raise InputError(
                f"data must be a data frame, a dict of columns or an array with at least one row, "
                f"not {self.data!r}. Read a file with pandas first."
            )
        object.__setattr__(self, "data", data)
        if self.n is not None:
            checks.validate_integer("n", self.n, 1, checks.MAX_ROWS)
        if self.cluster is not None:
            names = list(data) if has_columns else []
            checks.validate_choice("cluster column", self.cluster, names)
            if _has_missing_values(data[self.cluster]):
                raise InputError(
                    f'the cluster column "{self.cluster}" has missing values. Drop them.'
                )
        if self.outcome is not None and not callable(self.outcome):
            raise InputError(
                f"outcome must be a function of rng and the rows, not {self.outcome!r}."
            )

    @cached_property
    def _cluster_rows(self) -> list[Array]:
        rows_by_label = defaultdict(list)
        for index, label in enumerate(self.data[self.cluster].tolist()):
            rows_by_label[label].append(index)
        return [np.array(rows) for rows in rows_by_label.values()]

    def _select_rows(self, indices: Array) -> Any:
        if isinstance(self.data, dict):
            return {name: values[indices] for name, values in self.data.items()}
        if isinstance(self.data, np.ndarray):
            return self.data[indices]
        return self.data.take(indices).reset_index(drop=True)

    def __call__(self, rng: np.random.Generator, n: int | None = None, **cell: Any) -> Any:
        unit_count = _count_rows(self.data) if self.cluster is None else len(self._cluster_rows)
        n = (self.n or unit_count) if n is None else n
        units = rng.integers(unit_count, size=checks.validate_integer("n", n, 1, checks.MAX_ROWS))
        if self.cluster is None:
            rows = self._select_rows(units)
        else:
            members = [self._cluster_rows[unit] for unit in units]
            rows = self._select_rows(np.concatenate(members))
            rows[self.cluster] = np.arange(len(members)).repeat([*map(len, members)])
        if self.outcome is None:
            for name in cell:
                raise build_unknown_name_error("grid key", name, ["n"])
            return rows
        size_argument = {"n": n} if "n" in get_signature(self.outcome).parameters else {}
        return self.outcome(rng, rows, **cell, **size_argument)
