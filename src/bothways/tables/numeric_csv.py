"""Fast path for a large comma-separated file: pandas converts its numbers while it parses."""

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bothways.tables.surveys import Row

_MIN_BYTES = 2**21
_BLOCK_BYTES = 2**18  # fits in a CPU's cache
_MISSING_CELLS = ["", "NA"]
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORD = re.compile(r"(?!true|false|inf|nan)[^\W\d_]", re.IGNORECASE)


def count_bytes(content: bytes, character: str, offset: int = 0) -> int:
    """Return how often `character` occurs after `offset`, several times faster than `count`."""
    codes = np.frombuffer(content, np.uint8)[offset:]
    blocks = (codes[start : start + _BLOCK_BYTES] for start in range(0, len(codes), _BLOCK_BYTES))
    return sum(int(np.count_nonzero(block == ord(character))) for block in blocks)


def read_numeric_csv(
    content: bytes, offset: int, shape: tuple[int, int], sample: Sequence[Row]
) -> pd.DataFrame | None:
    """Return the rows from the byte `offset`, with floats for the columns of plain numbers.

    Return None for a small file, or unless it is a complete table of `shape` like `sample`.
    """
    if len(content) < _MIN_BYTES or set(map(len, sample)) != {shape[1]}:
        return None
    dtypes = dict(enumerate(map(_select_dtype, zip(*sample))))
    # A decimal comma must be compared with the text of the other columns.
    if any(re.search(r'\d,\d|"', cell) for row in sample for cell in row):
        return None
    (stream := io.BytesIO(content)).seek(offset)
    try:
        frame = pd.read_csv(
            stream,
            header=None,
            dtype=dtypes,
            keep_default_na=False,
            na_values={k: _MISSING_CELLS for k, dtype in dtypes.items() if dtype is float},
            skip_blank_lines=False,
            skipinitialspace=b', "' in content[:_BLOCK_BYTES],
        )
    except ValueError, TypeError:
        return None
    last_column = frame.iloc[:, -1]
    is_last_empty = last_column.hasnans or (
        last_column.dtype != float and (last_column == "").any()
    )
    # pandas pads a short row silently. Two adjacent ditto marks shorten a row, but keep its commas.
    if is_last_empty and (
        count_bytes(content, ",", offset) != shape[0] * (shape[1] - 1)
        or (b'"' in content and b'",",' in content)
    ):
        return None
    return frame if frame.shape == shape else None


def _select_dtype(cells: Sequence[str]) -> Any:
    values = [cell for cell in cells if cell not in _MISSING_CELLS]
    if values and all(map(_PLAIN_NUMBER.fullmatch, values)):
        return float
    # pandas would convert categories that are all numbers or booleans.
    has_levels = len(set(values)) < len(values) and any(map(_WORD.match, values))
    return "category" if has_levels else "string"
