"""Excel and OpenDocument workbooks."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from bothways.core import checks
from bothways.core.errors import InputError, format_list
from bothways.tables.file_signatures import reject_plain_archive
from bothways.tables.reader_options import ReaderOptions
from bothways.tables.sheets import (
    HEADER_SEARCH_ROWS,
    Header,
    build_header_error,
    clear_skipped_rows,
    find_header,
    select_data_rows,
)
from bothways.tables.sparse_sheets import compact_workbook
from bothways.tables.surveys import Row
from bothways.tables.table import Table
from bothways.tables.text_columns import format_cell

_ODS_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def read_workbook(
    stream: IO[bytes], source_name: str, required_columns: Sequence[str], options: ReaderOptions
) -> Table:
    """Read `options.sheet`, or by default the first visible sheet that has `required_columns`."""
    samples: list[list[Row]] = []
    matches: dict[str, Header] = {}
    try:
        stream = compact_workbook(stream)
        book = CalamineWorkbook.from_filelike(stream)
        for name in _select_sheets(book, options.sheet):
            rows = _read_cells(book, stream, name, HEADER_SEARCH_ROWS if matches else None)
            sample = [
                [format_cell(_get_value(k)) for k in row] for row in rows[:HEADER_SEARCH_ROWS]
            ]
            samples.append(clear_skipped_rows(sample, np.arange(len(sample)) + 1, options))
            if header := find_header(samples[-1], required_columns):
                if not matches:
                    frame = _build_frame(rows, header)
                matches[name] = header
    except (CalamineError, ElementTree.ParseError, zipfile.BadZipFile, zlib.error) as error:
        reject_plain_archive(stream, source_name)
        raise InputError(
            f"{source_name} cannot be read as a workbook: {error}. Save it again."
        ) from None
    if not matches:
        raise build_header_error(source_name, chain(*samples), required_columns)
    (sheet, header), *other_matches = matches.items()
    labels = header.variable_labels
    table = Table(frame, source_name, options, required_columns, False, variable_labels=labels)
    if other_matches:
        other_sheets = format_list(f'"{name}"' for name, _ in other_matches)
        table.notes.append(
            f'Read the sheet "{sheet}". The same columns are in {other_sheets}; --sheet picks one.'
        )
    return select_data_rows(table, header)


def _select_sheets(book: CalamineWorkbook, sheet_name: str | None) -> list[str]:
    if sheet_name is not None:
        return [checks.validate_choice("sheet", sheet_name, book.sheet_names)]
    return [
        sheet.name
        for sheet in book.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
    ]


def _read_cells(
    book: CalamineWorkbook, stream: IO[bytes], sheet_name: str, row_count: int | None
) -> list[list[Any]]:
    """Return the sheet's rows, with each vertically merged value repeated in all of its rows."""
    try:
        sheet = book.get_sheet_by_name(sheet_name, load_merged_cells=True)
        merges = [(top, bottom, left) for (top, left), (bottom, _) in sheet.merged_cell_ranges]
    except MergedCellsNotSupported:
        sheet = book.get_sheet_by_name(sheet_name, load_merged_cells=False)
        merges = list(_find_ods_merges(stream, sheet_name))
    rows: list[list[Any]] = sheet.to_python(False, row_count, preserve_errors=True)
    for top, bottom, column in merges:
        for row in rows[top + 1 : bottom + 1]:
            # pandas writes ODS ranges that are too long, so another value ends a range.
            if column >= len(row) or row[column] not in ("", rows[top][column]):
                break
            row[column] = rows[top][column]
    return rows


def _find_ods_merges(stream: IO[bytes], sheet_name: str) -> Iterator[tuple[int, int, int]]:
    """Yield the first row, last row and column of each merged range. calamine omits them."""
    xml = zipfile.ZipFile(stream).read("content.xml")
    sheets = (
        ElementTree.fromstring(xml).iter(f"{_ODS_NAMESPACE}table") if b"rows-spanned" in xml else ()
    )
    rows = (
        row
        for sheet in sheets
        if sheet.get(f"{_ODS_NAMESPACE}name") == sheet_name
        for row in sheet.iter(f"{_ODS_NAMESPACE}table-row")
    )
    row_index = 0
    for row in rows:
        column_index = 0
        for cell in row:
            if (span := int(cell.get(f"{_ODS_NAMESPACE}number-rows-spanned", 1))) > 1:
                yield row_index, row_index + span - 1, column_index
            column_index += int(cell.get(f"{_ODS_NAMESPACE}number-columns-repeated", 1))
        row_index += int(row.get(f"{_ODS_NAMESPACE}number-rows-repeated", 1))


def _build_frame(rows: list[list[Any]], header: Header) -> pd.DataFrame:
    rows = rows[header.data_index :]
    columns = (_convert_column([row[i] for row in rows]) for i in range(len(header.names)))
    frame = pd.DataFrame(dict(enumerate(columns))).set_axis(header.names, axis=1)
    return frame.set_axis(pd.RangeIndex(len(rows)) + header.data_index + 1)


def _get_value(cell: Any) -> Any:
    """Return a number as it is, and any other cell as text."""
    return (
        cell if type(cell) in (int, float) else str(cell.value if type(cell) is CellError else cell)
    )


def _convert_column(cells: list[Any]) -> pd.Series:
    """Return numbers or text if every cell is one or empty, and otherwise objects of both types."""
    values = cells if set(map(type, cells)) <= {int, float, str} else list(map(_get_value, cells))
    texts = [value for value in values if type(value) is str]
    if not any(text.strip() for text in texts):
        values = [np.nan if type(value) is str else value for value in values] if texts else values
        numbers = np.array(values, float)
        is_integer = not np.nan_to_num(numbers % 1).any() and not (np.abs(numbers) > 2**53).any()
        return pd.Series(numbers, dtype="Int64" if is_integer else float)
    return pd.Series(values, dtype="string[pyarrow]" if len(texts) == len(values) else object)
