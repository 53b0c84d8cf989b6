"""The types of an expression's values, and the conversions between them.

A column is a float array, a logical array, labels or a `Basis`. A constant is a scalar, or a list
for a vector such as c(1, 2). A missing value is NaN, or masked in a pandas `BooleanArray`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import (
    DegenerateDataError,
    InputError,
    build_unknown_name_error,
)

MAX_VECTOR_LENGTH = 10_000
MAX_LABEL_COUNT = 1_000_000  # distinct labels that are matched or converted one by one

type Function = Callable[..., Any]


class LabelError(InputError):
    """A function of numbers was given labels."""


class Text(pd.Categorical):  # type: ignore[misc]
    """Labels that were not declared as a factor. R's character vector, dictionary-encoded."""


@dataclass(frozen=True)
class Factor:
    """Categorical values and their formulaic contrast coding; None is treatment coding.

    `unlisted_levels` are those that `C(levels=)` omits, which no row of the model may have.
    `declared_levels` are the categories, in order, before the unused ones were dropped.
    """

    values: pd.Categorical
    contrasts: Any = None
    unlisted_levels: tuple[Any, ...] = ()
    declared_levels: pd.Index | None = None

    def __getitem__(self, rows: Any) -> Factor:
        return replace(self, values=self.values[rows])

    def drop_unused_levels(self) -> Factor:
        """Raise InputError if an unlisted level is used, or if the reference level is not."""
        values = drop_unused_categories(self.values)
        for level in filter(values.categories.__contains__, self.unlisted_levels):
            raise InputError(f'the level "{level}" is in the data but not in levels. Add it.')
        if isinstance(base := getattr(self.contrasts, "base", None), str | int | float):
            resolve_level(base, values)
        declared_levels = self.declared_levels
        if declared_levels is None and not isinstance(self.values, Text):
            declared_levels = self.values.categories
        return Factor(values, self.contrasts, declared_levels=declared_levels)


@dataclass(frozen=True)
class Basis:
    """The `column_count` columns of `transform(x)`, computed once the design's size is checked."""

    x: Array
    transform: Function
    column_count: int

    def __getitem__(self, rows: Any) -> Basis:
        return replace(self, x=self.x[rows])


def has_labels(value: Any) -> bool:
    return isinstance(value, pd.Categorical | Factor | str)


def is_logical(value: Any) -> bool:
    return isinstance(value, bool) or getattr(getattr(value, "dtype", None), "kind", "") == "b"


def is_column(value: Any) -> bool:
    return isinstance(value, Factor | Basis) or getattr(value, "ndim", 0) > 0


def convert_to_numbers(value: Any) -> Array:
    """Return floats, since integer powers overflow and booleans add as `or`."""
    if isinstance(value, pd.arrays.BooleanArray):
        return np.asarray(value.to_numpy(float, na_value=np.nan))
    if has_labels(value) or (isinstance(value, list) and any(map(has_labels, value))):
        raise LabelError("expected numbers, got labels")
    if isinstance(value, Basis):
        raise InputError("a polynomial or a spline has several columns, and must be a whole term")
    if isinstance(value, tuple):
        raise InputError("cbind() belongs in rowSums() or rowMeans(), and ~ in case_when()")
    if value is None or callable(value):
        raise InputError("expected numbers, got NULL or a contrast coding")
    return np.asarray(value, float)


def convert_to_column(value: Any) -> Array:
    if not is_column(value):
        raise InputError("expected a column as the first argument, got a constant")
    return convert_to_numbers(value)


def convert_to_scalar(name: str, value: Any) -> float:
    """Return the argument `name` as one number."""
    if has_labels(value) or is_column(value) or (numbers := convert_to_numbers(value)).size != 1:
        raise InputError(f"{name} must be one number")
    return float(numbers.item())


def convert_to_flag(name: str, value: Any) -> bool:
    if is_column(value) or value not in (False, True):
        raise InputError(f"{name} must be TRUE or FALSE")
    return bool(value)


def convert_to_list(*values: Any) -> list[Any]:
    """Return the items of the scalars and vectors in `values`."""
    items = []
    for value in values:
        if is_column(value) or isinstance(value, tuple):
            raise InputError("expected constants, as in c(1, 2), got a column")
        if callable(value):
            raise InputError("expected constants, as in c(1, 2), got a contrast coding")
        if value is not None:
            items += value if isinstance(value, list) else [np.asarray(value).item()]
        if len(items) > MAX_VECTOR_LENGTH:
            raise InputError(f"a vector can have at most {MAX_VECTOR_LENGTH:,} values")
    return items


def convert_to_labels(value: Any) -> pd.Categorical:
    if isinstance(value, Factor):
        return value.values
    if isinstance(value, pd.Categorical):
        return value
    return Text(value if is_logical(value) and is_column(value) else convert_to_column(value))


def build_logical(values: Any, is_missing: Any) -> Any:
    """Return booleans, with a mask if any `is_missing`."""
    if not np.any(is_missing):
        return values
    if np.ndim(values) != 1:
        return np.where(is_missing, np.nan, values)
    return pd.arrays.BooleanArray(values, np.broadcast_to(is_missing, values.shape).copy())


def map_codes(mapping: Any, codes: Any) -> Array:
    """Return `mapping[codes]`, in which the code -1 of a missing value remains -1."""
    return np.asarray(np.append(np.asarray(mapping, np.intp), np.intp(-1))[codes])


def drop_unused_categories(values: pd.Categorical) -> pd.Categorical:
    """Count the codes first, since pandas sorts them even if every category is used."""
    counts = np.bincount(values.codes.astype(np.intp) + 1, minlength=len(values.categories) + 1)
    return values if counts[1:].all() else values.remove_unused_categories()


def build_text(labels: Any, codes: Array) -> Text:
    """Return `labels[codes]`. The labels may repeat, and the code -1 is a missing value."""
    distinct = Text(labels)
    text: Text = Text.from_codes(map_codes(distinct.codes, codes), dtype=distinct.dtype)
    return text


def detect_missing(value: Any) -> Any:
    """Implement `is.na()`."""
    if isinstance(value, Factor | Basis):
        value = value.values if isinstance(value, Factor) else value.x
    return np.asarray(pd.isna(value))


def format_label(value: Any) -> str:
    """Return R's `as.character()` of a scalar, by which labels and numbers are matched."""
    if isinstance(value, bool | np.bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, float):
        return "NA" if np.isnan(value) else f"{value + 0:.15g}"
    return str(value)


def find_level_indices(levels: list[Any], values: pd.Categorical) -> list[int]:
    """Return the index of each of `levels` among the categories, by value, text or code, or -1."""
    if not levels:
        return []
    texts, categories = format_categories(values), values.categories.tolist()
    codes = [getattr(category, "code", category) for category in categories]  # of value labels
    indices = {
        key: index
        for keys in (codes, texts, map(str, categories), categories)
        for index, key in enumerate(keys)
    }
    return [indices.get(level, indices.get(format_label(level), -1)) for level in levels]


def format_categories(values: pd.Categorical) -> list[str]:
    checks.validate_integer("the number of labels", len(values.categories), 0, MAX_LABEL_COUNT)
    return list(map(format_label, values.categories.tolist()))


def resolve_level(level: Any, values: pd.Categorical) -> Any:
    """Return the category of `values` that matches `level`."""
    if len(levels := convert_to_list(level)) != 1:
        raise InputError(f"expected one level, got {len(levels)}. To test for several, use %in%")
    if (index := find_level_indices(levels, values)[0]) < 0:
        error = build_unknown_name_error("level", levels[0], values.categories)
        raise DegenerateDataError(str(error))
    return values.categories.tolist()[index]
