"""Codes for missing values: those that the user declares, and values that look like one."""

from contextlib import suppress

import numpy as np
import pandas as pd

from bothways.core.data import Array
from bothways.core.errors import format_count, format_list
from bothways.tables.reader_options import MissingCodes

_HIGH_CODES = [9, 77, 88, 777, 888, 7777, 8888, 99.9, 999.9, 99.99]
_HIGH_CODES += [10**power - offset for power in range(2, 10) for offset in (1, 2, 3)]
_LOW_CODES = [-code for code in (1, 2, 3, 7, 8, *_HIGH_CODES)]
_MIN_ROW_COUNT = 6


def list_numeric_codes(codes: MissingCodes) -> list[float]:
    """Return those of `codes` that are numbers, or text that spells one."""
    numbers = []
    for code in codes:
        with suppress(ValueError):
            numbers.append(float(code.replace("−", "-") if isinstance(code, str) else code))
    return numbers


def mask_codes(column: pd.Series, codes: MissingCodes) -> pd.Series:
    """Return `column` with a missing value in each cell that equals one of `codes`."""
    numbers = list_numeric_codes(codes)
    texts = [*map(str, codes), *(f"{number:.15g}" for number in numbers)]
    is_code = column.isin(numbers)
    if column.dtype.kind == "O":
        is_code |= column.astype("string").str.strip().isin(texts)
    if column.dtype.kind == "b" or not is_code.any():
        return column
    return (column.convert_dtypes() if column.dtype.kind in "iu" else column).mask(is_code)


def describe_suspected_codes(name: str, values: Array) -> list[str]:
    """Return a note if the extremes of `values` are customary codes, apart from the others."""
    if len(values) < _MIN_ROW_COUNT or not (
        np.fmax.reduce(values) in _HIGH_CODES or np.fmin.reduce(values) in _LOW_CODES
    ):
        return []
    is_candidate = np.isin(values, _HIGH_CODES + _LOW_CODES)
    others = values[~is_candidate & np.isfinite(values)]
    if len(others) < _MIN_ROW_COUNT - 1 or (low := others.min()) == (high := others.max()):
        return []
    codes, counts = np.unique(values[is_candidate], return_counts=True)
    for code in codes[codes > 0]:  # a scale that runs up to 99 has no gap
        high = max(high, code) if code - high <= 2 else high
    gaps = np.maximum(codes - high, low - codes)
    is_outlying = (gaps > 2) & (gaps > (high - low) * np.where(counts > 2, 0.1, 0.5))
    # Small negative codes are adjacent to the values, so only their sign identifies them.
    is_only_negative = (codes < 0) & (low >= 0) & (counts > 1) & (len(np.unique(others)) > 4)
    if not (is_code := is_outlying | is_only_negative).any():
        return []
    texts = [f"{code:.15g}" for code in codes[is_code]]
    return [
        f"{name} is {format_list(texts)} in {format_count(counts[is_code].sum(), 'row')}, and "
        f"otherwise from {low:g} to {high:g}. If that is a code for a missing value, declare it: "
        f'--missing "{name}={",".join(texts)}" or missing={{"{name}": [{", ".join(texts)}]}}.'
    ]
