"""Delimited text. Arrow parses rectangular files, and the csv module parses all others."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from bothways.core.errors import InputError, format_count
from bothways.tables.column_types import validate_row_count
from bothways.tables.encodings import convert_to_utf8
from bothways.tables.number_formats import detect_numbers
from bothways.tables.numeric_csv import read_numeric_csv
from bothways.tables.reader_options import ReaderOptions, format_skip_option
from bothways.tables.sheets import (
    HEADER_SEARCH_ROWS,
    Header,
    build_header_error,
    clear_skipped_rows,
    count_nonblank,
    find_header,
    select_data_rows,
)
from bothways.tables.surveys import Row
from bothways.tables.table import Table
from bothways.tables.unclosed_quotes import (
    detect_joined_rows,
    has_valid_quotes,
    split_unclosed_line,
)

_DELIMITERS = (",", ";", "\t", "|", " ")
_SINGLE_COLUMN_DELIMITER = "\x1f"  # a control character that does not occur in text
_PREFIX_BYTES = 2**20


@dataclass(frozen=True)
class _Layout:
    """`sample` has the first data rows, which start at the byte `offset`.

    With `has_row_names`, each row starts with a cell that has no header, as in R's write.table.
    """

    source_name: str
    delimiter: str
    header: Header
    sample: list[Row]
    offset: int
    has_row_names: bool

    @property
    def width(self) -> int:
        return len(self.header.names) + self.has_row_names

    @cached_property
    def numeric_indices(self) -> list[int]:
        """The columns in which most cells of `sample` are numbers."""
        columns = zip(*(row for row in self.sample if len(row) == self.width))
        return [index for index, cells in enumerate(columns) if detect_numbers(cells).mean() > 0.5]

    def has_joined_rows(self, row: Row) -> bool:
        return detect_joined_rows(row, self.delimiter, self.width, self.numeric_indices)


def read_delimited(
    content: bytes,
    line_count: int,
    source_name: str,
    required_columns: Sequence[str],
    options: ReaderOptions,
) -> Table:
    """Read `content` with the delimiter that gives a header with `required_columns`."""
    content, assumed_encoding = convert_to_utf8(content, source_name, options.encoding)
    if b"\\" in content and re.search(rb'\\"[^",;\t|\r\n]', content):
        content = content.replace(b'\\"', b'""')  # write.table escapes quotes with a backslash
    layout = _find_layout(content, source_name, required_columns, options)
    validate_row_count(max(line_count - HEADER_SEARCH_ROWS, 0), layout.width)
    notes = ["The first cell of each row has no header, so it is read as a row name."]
    notes = notes if layout.has_row_names else []
    frame, read_text = None, None
    if layout.delimiter == "," and options.decimal != "," and b"\0" not in content:
        row_count = line_count + (not content.endswith(b"\n")) - layout.header.data_index
        frame = read_numeric_csv(content, layout.offset, (row_count, layout.width), layout.sample)
    if frame is None:
        frame = _read_text_frame(content, line_count, layout, options, notes)
    else:
        frame = _label_axes(frame, layout)
        read_text = partial(_read_text_frame, content, line_count, layout, options, [])
    table = Table(
        frame,
        source_name,
        options,
        required_columns,
        is_typed=False,
        delimiter=layout.delimiter,
        assumed_encoding=assumed_encoding,
        variable_labels=layout.header.variable_labels,
        read_text=read_text,
        notes=notes,
    )
    return select_data_rows(table, layout.header)


def _read_text_frame(
    content: bytes, line_count: int, layout: _Layout, options: ReaderOptions, notes: list[str]
) -> pd.DataFrame:
    frame = _read_rectangular(content, line_count, layout)
    frame = _read_ragged(content, layout, options, notes) if frame is None else frame
    return _label_axes(frame, layout)


def _label_axes(frame: pd.DataFrame, layout: _Layout) -> pd.DataFrame:
    """Drop the row names, and set the column names and the row numbers."""
    frame = frame.iloc[:, int(layout.has_row_names) :].set_axis(layout.header.names, axis=1)
    return frame.set_axis(pd.RangeIndex(len(frame)) + layout.header.data_index + 1)


def _find_layout(
    content: bytes, source_name: str, required_columns: Sequence[str], options: ReaderOptions
) -> _Layout:
    lines = content[:_PREFIX_BYTES].splitlines(keepends=True)
    lines = lines[:-1] if len(content) > _PREFIX_BYTES and len(lines) > 1 else lines
    row_numbers = np.arange(1, HEADER_SEARCH_ROWS + 1)
    samples = {
        delimiter: clear_skipped_rows(_read_first_rows(lines, delimiter), row_numbers, options)
        for delimiter in _DELIMITERS
    }
    headers: dict[str, Header] = {}
    for delimiter, rows in samples.items():
        row_count = min((each.index + 1 for each in headers.values()), default=len(rows))
        if header := find_header(rows, required_columns, row_count):
            headers[delimiter] = header
    if not headers:
        candidate_rows = (row for delimiter in _DELIMITERS[:-1] for row in samples[delimiter])
        hint = " If the names look wrong, give the file's --encoding."
        raise build_header_error(source_name, candidate_rows, required_columns, hint)
    # Prefer the earliest, then the widest header. Space is last: a title may contain the names.
    delimiter, header = min(
        headers.items(), key=lambda item: (item[0] == " ", item[1].index, -len(item[1].names))
    )
    reader = _create_reader(lines, delimiter)
    list(islice(reader, header.data_index))
    offset = sum(map(len, lines[: reader.line_num]))
    is_quoted = content[offset : offset + 1] == b'"'
    # A header with one name does not show the delimiter.
    for candidate in _DELIMITERS if len(header.names) == 1 else [delimiter]:
        rows = list(filter(count_nonblank, samples[candidate][header.data_index :]))
        if _has_row_names(rows, len(header.names), candidate, is_quoted):
            return _Layout(source_name, candidate, header, rows, offset, True)
    rows = samples[delimiter][header.data_index :]
    delimiter = delimiter if len(header.names) > 1 else _SINGLE_COLUMN_DELIMITER
    return _Layout(source_name, delimiter, header, rows, offset, False)


def _has_row_names(rows: list[Row], column_count: int, delimiter: str, is_quoted: bool) -> bool:
    """Return whether each row has one cell more than the header, and starts with a unique name."""
    names = [row[0] for row in rows]
    if not any(row[-1].strip() for row in rows) or len(set(names)) < len(names):
        return False
    if any(len(row) != column_count + 1 for row in rows):
        return False
    if is_quoted or delimiter == "\t":
        return column_count == 1 or is_quoted or not any("." in name for name in names)
    is_sequence = names == [str(index + 1) for index in range(len(names))]
    if column_count == 1:  # "1,5" and "New York" are one cell
        return is_sequence and delimiter != ","
    is_numbered = is_sequence or (delimiter != "," and all(map(str.isdigit, names)))
    return is_numbered or all(name[:1].isalpha() for name in names)


def _create_reader(lines: Any, delimiter: str) -> Any:
    texts: Iterator[str] = (line.decode(errors="ignore").rstrip("\r\n") + "\n" for line in lines)
    if delimiter == " ":
        texts = (text.replace("\t", " ").strip() + "\n" for text in texts)
    return csv.reader(texts, delimiter=delimiter, skipinitialspace=True)


def _read_first_rows(lines: list[bytes], delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):  # with the wrong delimiter, a quote can open an oversized field
        rows.extend(islice(_create_reader(lines, delimiter), HEADER_SEARCH_ROWS))
    return rows


def _read_rectangular(content: bytes, line_count: int, layout: _Layout) -> pd.DataFrame | None:
    """Parse with Arrow, keeping each cell as text. Return None unless every row is complete."""
    has_quotes = b'"' in content
    if layout.delimiter == " ":  # Arrow does not merge runs of spaces
        if any(run in content for run in (b"  ", b"\t", b"\n ", b" \n", b" \r")):
            return None
    elif has_quotes and f'{layout.delimiter} "'.encode() in content[:_PREFIX_BYTES]:
        return None
    names = list(map(str, range(layout.width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(content).slice(layout.offset)),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter, ignore_empty_lines=False, newlines_in_values=has_quotes
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()),
                check_utf8=not content.isascii(),
            ),
        )
    except pa.ArrowInvalid:
        return None
    dtypes = {pa.large_string(): pd.StringDtype("pyarrow")}
    frame = table.to_pandas(types_mapper=dtypes.get, split_blocks=True)
    if has_quotes and len(frame) + layout.header.data_index != line_count + (content[-1] != 10):
        if not has_valid_quotes(content[layout.offset :], layout.delimiter):
            return None
        is_multiline = np.any([frame[name].str.contains("\n", regex=False) for name in names], 0)
        if any(layout.has_joined_rows(list(row)) for row in frame[is_multiline].to_numpy(object)):
            return None
    return frame


def _read_ragged(
    content: bytes, layout: _Layout, options: ReaderOptions, notes: list[str]
) -> pd.DataFrame:
    """Parse with the csv module, padding short rows."""
    delimiter, width, first_number = layout.delimiter, layout.width, layout.header.data_index + 1
    rows = _parse_rows(content[layout.offset :].splitlines(), layout)
    is_skipped = options.detect_skipped(np.arange(len(rows)) + first_number)
    short_numbers = []
    for index, row in enumerate(rows):
        number = first_number + index
        if len(row) == width:
            continue
        is_comment = is_skipped[index] or (row and row[0].startswith("#"))
        is_short = len(row) < width and count_nonblank(row) > 1
        # With spaces as the delimiter, or two ditto marks, it is unknown which cell is absent.
        is_ambiguous = is_short and (delimiter == " " or delimiter in row)
        if not is_comment and (count_nonblank(row[width:]) or is_ambiguous):
            raise InputError(
                f'{layout.source_name}, row {number}: "{delimiter.join(row)[:60]}" has '
                f"{format_count(len(row), 'cell')} but the header has {width}. Put quotes around "
                f'any cell that contains a "{delimiter}", or give '
                f"{format_skip_option(number, number)}."
            )
        is_identifier = is_comment and is_short and re.match(r"#\d", row[0])
        short_numbers += [number] if is_short and (is_identifier or not is_comment) else []
        rows[index] = ((row[:1] if is_comment and not is_identifier else row) + [""] * width)[
            :width
        ]
    if short_numbers:
        notes.append(
            f"Row {short_numbers[0]} and {len(short_numbers) - 1} more are shorter than the "
            "header; their last cells count as empty."
        )
    return pd.DataFrame(rows, columns=range(width), dtype="string[pyarrow]")


def _parse_rows(lines: list[bytes], layout: _Layout) -> list[list[str]]:
    """Return the rows in `lines`. A ditto mark or an unclosed quote stays in its cell as text."""
    rows: list[list[str]] = []
    start, width, delimiter = 0, layout.width, layout.delimiter
    while start < len(lines):
        offset = start
        reader = _create_reader(map(lines.__getitem__, range(start, len(lines))), delimiter)
        try:
            for row in reader:
                end = offset + reader.line_num
                if end > start + 1 or (len(row) != width and b'"' in lines[start]):
                    is_joined = end > start + 1 and layout.has_joined_rows(row)
                    is_invalid = is_joined or len(row) != width
                    cells = split_unclosed_line(lines[start:end], delimiter, width, is_invalid)
                    if cells or is_joined:
                        break
                rows.append(row)
                start = end
            else:
                break
        except csv.Error:  # the quoted text is above the csv module's size limit
            cells = split_unclosed_line(lines[start : start + 1], delimiter, width, True)
        if cells is None:
            raise _build_quote_error(layout.header.data_index + 1 + len(rows), layout)
        rows.append(cells)
        start += 1
    return rows


def _build_quote_error(row_number: int, layout: _Layout) -> InputError:
    return InputError(
        f'{layout.source_name}, row {row_number}: a quote (") is opened and not closed, so the '
        "next rows would be read as one cell. Close or remove it."
    )
