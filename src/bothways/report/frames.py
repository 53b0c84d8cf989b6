"""Fast construction of string columns for long tables."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import pandas as pd

from bothways.core.data import Array


@lru_cache(maxsize=64)
def _build_string_array(names: tuple[str, ...]) -> Any:
    return pd.Series(names, dtype=str).array


def build_string_column(names: Sequence[str], codes: Array) -> Any:
    """Return `names[codes]` with pandas' `str` dtype, without creating a Python object per row."""
    return _build_string_array(tuple(names)).take(codes)
