"""Validation of scalar arguments, and size limits. Invalid values raise InputError."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any

from bothways.core.errors import InputError, build_unknown_name_error

MAX_TRIALS = 10**13
MAX_ROWS = 10_000_000
MAX_FILE_CELLS = 10**9  # rows × columns
MAX_FILE_BYTES = 4 * 10**9  # of text, after decompression
MAX_WORKBOOK_BYTES = 10**9  # after decompression
MAX_SHEET_CELLS = 50_000_000
MAX_EXPANDED_ROWS = 1_000_000  # where frequency weights must be expanded
MAX_TERMS = 1_000
MAX_DESIGN_ELEMENTS = 200_000_000  # rows × terms
MIN_DRAWS = 19
MAX_DRAWS = 10_000_000
MAX_STORED_DRAWS = 100_000_000  # draws × terms
MAX_CELLS = 100_000
MAX_REPS = 10**9


def validate_number(name: str, value: Any) -> float:
    """Return `value` as a finite float. `name` is the parameter name for error messages."""
    if (
        isinstance(value, bool)
        or not isinstance(value, float | int | Real)
        or not math.fabs(value) < 1e308
    ):
        text = str(value) if isinstance(value, Real) else repr(value)
        raise InputError(f"{name} must be a finite number, not {text}.")
    return float(value)


def validate_integer(name: str, value: Any, minimum: int, maximum: int) -> int:
    """Return `value` as an int in [`minimum`, `maximum`]. Integral floats are accepted."""
    if not validate_number(name, value).is_integer() or value < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value}.")
    if value > maximum:
        raise InputError(f"{name} is {int(value):,}, which is above the limit of {maximum:,}.")
    return int(value)


def validate_probability(name: str, value: Any) -> float:
    """Return `value` as a float in [0, 1]."""
    if not 0 <= validate_number(name, value) <= 1:
        raise InputError(f"{name} must lie between 0 and 1, not {value}.")
    return float(value)


def validate_choice(name: str, value: Any, options: Collection[str]) -> str:
    """Return `value`, which must be one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise build_unknown_name_error(name, value, options)
    return value


def convert_to_list(value: Any) -> list[Any]:
    """Return the items of an argument that is None, one item, or an iterable of items."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def validate_level(value: Any, alternative: str = "two-sided") -> float:
    """Return `value` as a confidence level that is valid for `alternative`."""
    validate_choice("alternative", alternative, ("two-sided", "less", "greater"))
    if not 0 < validate_number("level", value) < 1:
        hint = f" For {value:g}%, write {value / 100:g}." if 1 < value < 100 else ""
        raise InputError(f"level must lie strictly between 0 and 1, not {value:g}.{hint}")
    if alternative != "two-sided" and value <= 0.5:
        raise InputError(f"the level of a one-sided bound must be above 0.5, not {value:g}.")
    return float(value)


def validate_draw_count(value: Any) -> int:
    """Return `value` as a number of bootstrap or posterior draws."""
    return validate_integer("draws", value, MIN_DRAWS, MAX_DRAWS)


def validate_seed(name: str, value: Any) -> int:
    """Return `value` as a nonnegative int. Integers may have any size; floats must be exact."""
    return (
        int(value)
        if isinstance(value, Integral) and int(value) > 1
        else validate_integer(name, value, 0, 2**53)
    )
