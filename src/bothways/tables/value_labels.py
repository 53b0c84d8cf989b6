"""Columns whose numeric codes have labels, as in Stata, SPSS and SAS."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd


class ValueLabel(str):
    """A level that also holds its numeric `code`."""

    code: float

    def __new__(cls, text: str, code: float = np.nan) -> Self:
        label = super().__new__(cls, text)
        label.code = code
        return label


def apply_value_labels(column: pd.Series, labels: Mapping[Any, str]) -> pd.Series:
    """Return a factor in the order of the codes. Each code remains a level of its own."""
    indices, codes = pd.factorize(column, sort=True)
    texts = [labels.get(code) or format_code(code) for code in codes]
    counts = Counter(texts)
    levels: list[str] = [
        text if counts[text] == 1 else f"{text} ({format_code(code)})"
        for text, code in zip(texts, codes)
    ]
    if column.dtype.kind != "O":
        levels = [ValueLabel(level, float(code)) for level, code in zip(levels, codes)]
    dtype = pd.CategoricalDtype(pd.Index(levels, dtype=object), ordered=True)
    return pd.Series(pd.Categorical.from_codes(indices, dtype=dtype), column.index)


def convert_to_codes(values: Any) -> Any:
    """Return the codes of a labelled column as floats, and any other `values` unchanged."""
    levels = values.categories if isinstance(values, pd.Categorical) else ()
    if not len(levels) or not all(isinstance(level, ValueLabel) for level in levels):
        return values
    return np.array([*(level.code for level in levels), np.nan])[values.codes]


def format_code(code: Any) -> str:
    return f"{code:.15g}" if isinstance(code, float) else str(code)
