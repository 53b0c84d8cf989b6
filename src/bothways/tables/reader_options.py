"""The validated keywords of every function that reads a table."""

import re
import sys
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError

type MissingCodes = tuple[str | float, ...]


class ReaderOptions:
    """The parameters are those of `bothways.regress`. Raises InputError for an invalid one.

    `missing` maps a column's name to its codes, and None to the codes of every column.
    """

    def __init__(
        self,
        sheet: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        missing: Any = None,
        skip_rows: Any = None,
    ) -> None:
        if decimal is not None:
            checks.validate_choice("decimal mark", decimal, (".", ","))
        self.sheet, self.encoding, self.decimal = sheet, encoding, decimal
        if not isinstance(missing, Mapping):
            missing = {} if missing is None else {None: missing}
        self.missing: dict[str | None, MissingCodes] = {
            name if name is None else str(name): _validate_codes(codes)
            for name, codes in missing.items()
        }
        self.skip_rows = [] if skip_rows is None else _parse_row_ranges(skip_rows)

    def reject_options(self, source_description: str, *names: str) -> None:
        """Raise InputError if one of the options `names`, which do not apply, is set."""
        for name in names:
            if getattr(self, name) not in (None, []):
                raise InputError(f"{name} does not apply to {source_description}. Omit {name}.")

    def detect_skipped(self, row_numbers: Any) -> Array:
        """Return the mask of the ascending `row_numbers` that `skip_rows` lists."""
        mask = np.zeros(len(row_numbers), bool)
        numbers = np.asarray(row_numbers) if self.skip_rows else row_numbers
        for first, last in self.skip_rows:
            mask[np.searchsorted(numbers, first) : np.searchsorted(numbers, last, "right")] = True
        return mask


def format_skip_option(first: int, last: int) -> str:
    """Return the command's and the library's spelling of the option that skips these rows."""
    rows = str(first) if first == last else f"{first}-{last}"
    return f'--skip-rows {rows} or skip_rows="{rows}"'


def _validate_codes(codes: Any) -> MissingCodes:
    is_collection = isinstance(codes, Iterable) and not isinstance(codes, str | bytes)
    for code in (codes := tuple(codes) if is_collection else (codes,)):
        if not isinstance(code, str | Real):
            raise InputError(
                f'missing takes numbers or text, as in missing={{"age": [99, -9]}}, not {code!r}.'
            )
    return tuple(code.strip() if isinstance(code, str) else code for code in codes)


def _parse_row_ranges(rows: Any) -> list[tuple[int, int]]:
    """Return inclusive ranges from row numbers, or from text such as "2,5-7,20-"."""
    error = InputError(
        "skip_rows takes row numbers from 1, not a count: a list such as [2, 3], or text such as "
        f'"2,3,14-17" or "14-". Got {rows!r:.60}.'
    )
    if isinstance(rows, range) and rows.step == 1:
        rows = f"{rows.start}-{rows.stop - 1}" if rows else []
    if not isinstance(rows, Iterable):
        raise error
    ranges = []
    for item in rows.split(",") if isinstance(rows, str) else rows:
        match = re.fullmatch(r"\s*(\d{1,18})\s*(-\s*(\d{0,18})\s*)?", str(item))
        if not match or not isinstance(item, str | Integral):
            raise error
        first = int(match[1])
        last = int(match[3] or sys.maxsize) if match[2] else first
        if not 1 <= first <= last:
            raise error
        ranges.append((first, last))
    return ranges
