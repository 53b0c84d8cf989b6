"""Parsing of localized numbers: either decimal mark, and thousands in groups of three."""

import re
import string
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bothways.core.data import Array

MISSING_LABELS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", ".", "#NULL!")
_STATA_MISSING = tuple(f".{letter}" for letter in string.ascii_lowercase)
MISSING_NUMBERS = (
    *MISSING_LABELS,
    "null",
    "None",
    "na",
    "NAN",
    "Na",
    "n.a.",
    "#NV",
    "\\N",
    *_STATA_MISSING,
)
SPREADSHEET_ERROR_PATTERN = r"^#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|SPILL!|CALC!)$"
_GROUP_SEPARATORS = " \u00a0\u2009\u202f'’"  # valid with either decimal mark
_SEPARATOR_PATTERNS = {".": f"[,{_GROUP_SEPARATORS}]", ",": f"[.{_GROUP_SEPARATORS}]"}
CURRENCY = "[$€£¥₹]"

# Keyed by decimal mark.
NUMBER_PATTERNS = {
    mark: (
        rf"^[+-]?(((\d+|[1-9]\d{{0,2}}({separator}\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][+-]?\d+)?|(?i:inf|infinity))$"
    )
    for mark, separator in _SEPARATOR_PATTERNS.items()
}
ANY_NUMBER_PATTERN = "|".join(NUMBER_PATTERNS.values())
_NUMBER_REGEXES = {mark: re.compile(pattern, re.ASCII) for mark, pattern in NUMBER_PATTERNS.items()}
# A number with a qualifier, a unit, quotes or Fortran's exponent: <5, 3 mg, '8, ="8" or 1.5D+01.
ANNOTATED_NUMBER_PATTERN = (
    rf"^(?:[<>]=?|[~≤≥('’]|=?\x22)?\s?[+-]?[.,]?\d[\d.,{_GROUP_SEPARATORS}]*([eEdD][+-]?\d+)?"
    r"(\s?[%)*'\x22-]|\s?[\pL°/]{1,5}\d?)?$"
)
_MONTH = "(?i:jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\\.?"
DATE_PATTERN = (
    r"^(\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/.]\d{1,2}[-/.](\d\d|\d{4})|(19|20)\d\d[-/]\d\d"
    rf"|\d{{1,2}}\.?[ -]?{_MONTH}([ -]?\d{{2,4}})?"
    rf"|{_MONTH}[ -]\d{{1,2}},? \d{{4}}|{_MONTH}[ -]\d{{2,4}}"
    r"|\d{1,2}/(19|20)\d\d|[0-2]?\d:[0-5]\d(:\d\d)?)(,?[ T]\d.*)?$"
)


def normalize_cells(cells: Any) -> Any:
    """Return Arrow strings with ASCII signs, no currency or % signs, and null where missing."""
    cells = pc.utf8_trim_whitespace(cells)
    cells = pc.replace_substring_regex(cells, "^[−–‒]", "-")
    cells = pc.replace_substring_regex(cells, rf"(\d)[{_GROUP_SEPARATORS}]?%(\)?)$", r"\1\2")
    cells = pc.replace_substring_regex(cells, rf"^([(+-]?){CURRENCY}\s?([\d.,(+-])", r"\1\2")
    cells = pc.replace_substring_regex(cells, rf"(\d)[{_GROUP_SEPARATORS}]?{CURRENCY}$", r"\1")
    cells = pc.replace_substring_regex(cells, r"^\(([\d.,]+)\)$", r"-\1")
    return pc.if_else(pc.is_in(cells, pa.array(MISSING_NUMBERS, cells.type)), None, cells)


def find_valid_marks(cell: str) -> list[str]:
    """Return the decimal marks under which the normalized `cell` is a number."""
    return [mark for mark, regex in _NUMBER_REGEXES.items() if regex.match(cell)]


def detect_numbers(cells: Iterable[Any]) -> Array:
    """Return the mask of the raw `cells` that are numbers under either decimal mark."""
    normalized = normalize_cells(pa.array(map(str, cells), pa.string()))
    return match_cells(normalized, ANY_NUMBER_PATTERN)


def match_cells(cells: Any, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(cells, pattern).fill_null(False))


def find_shown_mark(cells: Any) -> str | None:
    """Return the decimal mark of most unambiguous numbers in the normalized `cells`, if any."""
    has_point, has_comma = (match_cells(cells, NUMBER_PATTERNS[mark]) for mark in ".,")
    if (has_point == has_comma).all():
        return None
    return "." if has_point.sum() >= has_comma.sum() else ","


def parse_numbers(cells: Any, mark: str) -> Any:
    """Convert normalized `cells` to floats; null where one is no number with the decimal `mark`."""
    valid = pc.if_else(pc.match_substring_regex(cells, NUMBER_PATTERNS[mark]), cells, None)
    ungrouped = pc.replace_substring_regex(valid, _SEPARATOR_PATTERNS[mark], "")
    return pc.cast(pc.replace_substring(ungrouped, ",", "."), pa.float64())
