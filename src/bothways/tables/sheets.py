"""Location of the header and the data rows in a grid of cells from a text file or a workbook."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from bothways.core.data import Array
from bothways.core.errors import InputError, build_unknown_name_error, format_count, format_list
from bothways.tables.number_formats import detect_numbers
from bothways.tables.reader_options import ReaderOptions, format_skip_option
from bothways.tables.surveys import Row, count_survey_header_rows
from bothways.tables.table import Table
from bothways.tables.text_columns import convert_to_arrow, may_contain
from bothways.tables.totals import drop_summary_rows

HEADER_SEARCH_ROWS = 200
_SAMPLE_ROW_COUNT = 50
_FOOTNOTE = re.compile(r"\s*(\*+\s*\w|(sources?|notes?|quelle)\s*:)", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    """The header at `index`, above `extra_row_count` further header rows with `variable_labels`."""

    index: int
    names: list[str]
    extra_row_count: int
    variable_labels: dict[str, str]

    @property
    def data_index(self) -> int:
        return self.index + 1 + self.extra_row_count


def normalize_header(name: object) -> str:
    """Return `name` for comparison: casefolded, without padding, BOM or a comment prefix."""
    text = unicodedata.normalize("NFC", str(name)).replace("\ufeff", "")
    return " ".join(text.casefold().split()).removeprefix("# ")


def count_nonblank(row: Row) -> int:
    return sum(1 for cell in row if cell.strip())


def clear_skipped_rows(rows: Sequence[Row], row_numbers: Any, options: ReaderOptions) -> list[Row]:
    is_skipped = options.detect_skipped(row_numbers[: len(rows)])
    return [() if skip else row for row, skip in zip(rows, is_skipped)]


def find_header(
    rows: Sequence[Row], required_columns: Sequence[str], row_count: int = HEADER_SEARCH_ROWS
) -> Header | None:
    """Return the first of `row_count` rows that has all `required_columns` and is no title."""
    required = set(map(normalize_header, required_columns))
    for index, row in enumerate(rows[:row_count]):
        text = normalize_header(" ".join(row))
        if not text or (required and not any(name in text for name in required)):
            continue
        cells = set(map(normalize_header, row))
        next_row = next(filter(count_nonblank, rows[index + 1 : index + 9]), ())
        next_cells = set(map(normalize_header, next_row))
        is_title = count_nonblank(row) == 1 < count_nonblank(next_row) and required <= next_cells
        if is_title or not required <= cells | next_cells or (required and not required & cells):
            continue
        extra_count = count_survey_header_rows(row, rows[index + 1 : index + _SAMPLE_ROW_COUNT])
        # SurveyMonkey names a question once, and its items in the row below.
        pairs = list(zip_longest(row, rows[index + 1] if extra_count else (), fillvalue=""))
        header = [
            item if not name or normalize_header(item) in required - cells else name
            for name, item in pairs
        ]
        if required <= set(map(normalize_header, header)):
            names = resolve_column_names(header, required_columns)
            labels = {
                name: " ".join(item.split())
                for name, (_, item) in zip(names, pairs)
                if not item.startswith("{") and not item.endswith("Response")
            }
            return Header(index, names, extra_count, labels)
    return None


def build_header_error(
    source_name: str, candidate_rows: Iterable[Row], required_columns: Sequence[str], hint: str = ""
) -> InputError:
    """Return an error that names a column missing from the most probable header row."""

    def score_row(row: Row) -> tuple[int, int]:
        cells = set(map(normalize_header, row)) - {""}
        text_count = sum(not cell[0].isdigit() and cell[0] != "-" for cell in cells)
        return len(cells & set(map(normalize_header, required_columns))), text_count

    best_row = max(candidate_rows, key=score_row, default=())
    if not (header := [cell.strip() for cell in best_row if cell.strip()]):
        return InputError(f"{source_name} is empty.")
    present = set(map(normalize_header, header))
    missing = next((name for name in required_columns if normalize_header(name) not in present), "")
    error = build_unknown_name_error("column", missing, [name[:40] for name in header])
    return InputError(f"{source_name}: {error}{'' if missing.isascii() else hint}")


def resolve_column_names(header: Iterable[Any], required_columns: Sequence[str]) -> list[str]:
    """Return the names in `header`, with the spelling of `required_columns` where they match."""
    names = [" ".join(str(cell).replace("\ufeff", "").split()) for cell in header]
    aliases = {normalize_header(name): name for name in required_columns if name not in names}
    return [
        name if name in required_columns else aliases.get(normalize_header(name), name)
        for name in names
    ]


def drop_skipped_rows(table: Table) -> Table:
    """Drop the rows that `skip_rows` lists. Raise InputError for one that the file lacks."""
    if not table.options.skip_rows or not len(table):
        return table
    if (first := max(table.options.skip_rows)[0]) > table.frame.index[-1]:
        raise InputError(
            f"skip_rows names row {first}, but {table.source_name} ends at {table.format_row(-1)}."
        )
    is_skipped = table.options.detect_skipped(table.frame.index)
    if is_skipped.any():
        rows = table.frame.index[is_skipped]
        table.notes.append(
            f"Skipped {'rows' if len(rows) > 1 else 'row'} {format_list(rows, 8)}, by skip_rows."
        )
    return replace(table, frame=table.frame[~is_skipped])


def select_data_rows(table: Table, header: Header) -> Table:
    """Drop skipped and blank rows, remarks and summary rows from the rows under `header`."""
    if header.extra_row_count:
        count = format_count(header.extra_row_count, "more header row")
        table.notes.append(f"Skipped {count} of a survey export.")
    table = drop_skipped_rows(table)
    frame = table.frame
    candidates = np.arange(len(frame))  # reduced to the rows that are blank after their first cell
    for index in range(frame.shape[1] - 1, 0, -1):
        if len(candidates):
            column = frame.iloc[:, index]
            is_all = len(candidates) == len(frame)
            candidates = candidates[_detect_blank(column if is_all else column.iloc[candidates])]
    is_dropped = np.zeros(len(frame), bool)
    is_dropped[candidates[_detect_blank(frame.iloc[candidates, 0])]] = True
    if len(frame) and frame.iloc[:, 0].dtype.kind == "O":
        remarks = _find_remarks(table, candidates, is_dropped)
        is_dropped[remarks] = True
        if len(remarks):
            table.notes.append(
                f"Skipped {format_count(len(remarks), 'row')} of remarks, from "
                f'{table.format_row(remarks[0])}: "{frame.iat[remarks[0], 0]!s:.60}".'
            )
    if is_dropped.any():
        table = replace(table, frame=frame[~is_dropped])
    if not len(table):
        raise InputError(f"{table.source_name} has a header but no rows of data.")
    _reject_repeated_header(table)
    return drop_summary_rows(table)


def _find_remarks(table: Table, single_cell_rows: Array, is_blank: Array) -> Array:
    """Return the indices of comments and footnotes. `single_cell_rows` have only a first cell."""
    cells = table.frame.iloc[:, 0].astype("string[pyarrow]")
    has_one_cell = np.zeros(len(table), bool)
    has_one_cell[single_cell_rows] = True
    is_remark = np.zeros(len(table), bool)
    if may_contain(convert_to_arrow(cells), "#"):
        # "#12" in a full row is an identifier, and "#N/A" is a cell's value.
        is_remark |= cells.str.startswith("#", na=False).to_numpy(bool)
        is_comment = cells.str.startswith("# ", na=False).to_numpy(bool)
        is_remark &= has_one_cell & ~cells.str.match(r"#(\d+|[A-Z/0]+[!?]?)$", na=False).to_numpy(
            bool
        )
        is_remark = (is_remark | is_comment) & (2 * (is_remark | is_comment).sum() < len(table))
    # If the first column is the only one in use, a row with no other cell may be an observation.
    is_only_column = set(table.required_columns) <= {table.column_names[0]}
    end = len(table) - int(np.argmin(np.append((has_one_cell | is_remark)[::-1], False)))
    tail = np.arange(max(end, len(table) - HEADER_SEARCH_ROWS), len(table))
    tail = tail[~is_blank[tail] & ~is_remark[tail]]
    for index in tail[~detect_numbers(cells.iloc[tail])]:
        is_set_off = index > 0 and is_blank[index - 1] and (cells == cells.iloc[index]).sum() == 1
        is_set_off = is_set_off and " " in cells.iloc[index].strip()
        is_footnote = is_set_off or bool(_FOOTNOTE.match(cells.iloc[index]))
        is_remark[index] = is_footnote or not is_only_column
    return np.flatnonzero(is_remark)


def _reject_repeated_header(table: Table) -> None:
    """Raise InputError for a row that repeats the header, as where files are concatenated."""
    names = [name for name in table.column_names if name in table.required_columns]
    columns = [table.get_raw_column(name) for name in names]
    if len(names) < 2 or any(column.dtype.kind != "O" for column in columns):
        return
    if any(table.get_text_column(name).plain_numbers is not None for name in names):
        return
    is_header = np.all(
        [(k == name).to_numpy(bool, na_value=False) for k, name in zip(columns, names)], 0
    )
    for row in table.frame.index[is_header][:1]:
        raise InputError(
            f"{table.source_name}, row {row} repeats the header. Delete it, or give "
            f"{format_skip_option(row, row)}."
        )


def _detect_blank(column: pd.Series) -> Array:
    if column.dtype.kind != "O":
        return np.asarray(column.isna())
    if isinstance(column.dtype, pd.CategoricalDtype):
        is_blank_level = _detect_blank(pd.Series([*column.cat.categories, None], dtype=object))
        return np.asarray(is_blank_level[column.cat.codes])
    is_blank = pc.equal(cells := convert_to_arrow(column), "")
    if any(may_contain(cells, space) for space in " \t\u00a0"):
        is_blank = pc.or_(is_blank, pc.utf8_is_space(cells))
    return np.asarray(is_blank.fill_null(True))
