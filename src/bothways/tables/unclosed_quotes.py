"""Quotes in delimited text that do not enclose a cell: ditto marks, and quotes left open."""

import csv
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from bothways.tables.number_formats import MISSING_NUMBERS, detect_numbers


def detect_joined_rows(
    row: Sequence[str], delimiter: str, width: int, numeric_indices: Sequence[int]
) -> bool:
    """Return whether the further lines of a multi-line `row` are themselves rows of data."""
    first_line, *lines = delimiter.join(row).split("\n")
    lines = [line for line in lines if line.strip()]
    inner_rows = [cells for line in lines if len(cells := line.split(delimiter)) >= width]
    if first_line.count(delimiter) < width - 1 or 2 * len(inner_rows) <= len(lines):
        return False
    is_ditto = any("\n" in cell and cell.lstrip(" ")[0] in f"\r\n{delimiter}" for cell in row)
    if numeric_indices:
        cells = [cells[i].strip(' "') for cells in inner_rows for i in numeric_indices]
        cells = [cell for cell in cells if cell not in MISSING_NUMBERS]
        is_data = bool(cells) and detect_numbers(cells).mean() > 0.9
    else:
        is_data = is_ditto or len(inner_rows) > 1
    return bool(is_data or (is_ditto and width > 1 and len(inner_rows) == len(lines)))


def has_valid_quotes(content: bytes, delimiter: str) -> bool:
    """Return whether each quote that opens a cell is closed at the end of a cell."""
    ends = rf"\x{ord(delimiter):02x}\r\n"
    cell = rf' *(?:"(?:[^"]|"")*" *|[^" {ends}][^{ends}]*)?'
    pattern = rf"\A{cell}(?:[{ends}]{cell})*\z"
    return bool(pc.match_substring_regex(pa.scalar(content, pa.large_binary()), pattern).as_py())


def split_unclosed_line(
    lines: Sequence[bytes], delimiter: str, width: int, is_invalid_row: bool
) -> list[str] | None:
    """Return the `width` cells of `lines[0]`, keeping each unclosed quote as text.

    `lines` are those that the csv module read as one row, and `is_invalid_row` is true if that
    cannot be a row of the table. Return None if the quotes may enclose a cell.
    """
    texts = [line.decode(errors="replace") for line in lines]
    cells = _split_line(texts[0], delimiter)
    if delimiter == " " or len(cells) != width:
        return None
    last_cells = _split_line(texts[-1], delimiter)
    try:
        list(csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        # Otherwise it is a multi-line cell with pairs of unescaped inner quotes.
        is_unclosed = (
            is_invalid_row
            or "".join(texts).count('"') % 2 == 1
            or any(cell.rfind('"') == 0 for cell in last_cells)
            or any(len(_split_line(text, delimiter)) == width for text in texts[1:])
        )
        return cells if is_unclosed else None
    return cells if '"' in cells and '"' in last_cells and len(last_cells) == width else None


def _split_line(text: str, delimiter: str) -> list[str]:
    end = re.escape(delimiter)
    pattern = rf' *(?:(") *|"((?:[^"]|"")*)" *|([^{end}]*)){end}'
    return [
        ditto or quoted.replace('""', '"') or plain
        for ditto, quoted, plain in re.findall(pattern, text + delimiter)
    ]
