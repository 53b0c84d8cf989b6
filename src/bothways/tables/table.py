"""A table that parses each column on first use, so that errors can name the cell."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bothways.core.data import Array
from bothways.core.errors import InputError, build_unknown_name_error, format_count, format_list
from bothways.tables import number_formats as formats
from bothways.tables.column_types import normalize_dtype
from bothways.tables.decimal_marks import select_decimal_mark
from bothways.tables.missing_codes import describe_suspected_codes, list_numeric_codes, mask_codes
from bothways.tables.parsing import NUMBER, STRING
from bothways.tables.reader_options import MissingCodes, ReaderOptions, format_skip_option
from bothways.tables.text_columns import (
    DATE_PROBLEM,
    CellError,
    TextColumn,
    convert_numeric_levels,
    reject_case_variants,
)
from bothways.tables.value_labels import apply_value_labels, format_code

_CELL_HINT = "Correct it or, if it means missing, declare it with --missing or missing=."
_LABEL_PROBLEMS = {
    formats.SPREADSHEET_ERROR_PATTERN: f"is a spreadsheet's error. {_CELL_HINT}",
    "\ufffd": "has bytes that cannot be decoded. Give the file's --encoding or encoding=.",
    r'^\s*["〃”″]\s*$': "is a ditto mark. Write the value that it stands for.",
    r'^\s*"[^"]+$': "has a quote that is opened and not closed. Close or remove it.",
}


@dataclass(frozen=True)
class Table:
    """A data frame and the information needed to parse its columns.

    The index of `frame` identifies rows in messages: a file's row numbers, or a data frame's own
    labels. `is_typed` is true if the source declares column types, so that text stays text.
    `read_text` reads the file again as text, if some of its columns are already floats.
    `deferred_columns` are empty in `frame`, and `read_columns` reads them on first use.
    `assumed_encoding` is set if the bytes are valid in other encodings too. `notes` are about
    the rows; `build_column_notes` gives those about the columns that have been parsed.
    """

    frame: pd.DataFrame
    source_name: str = "the data"
    options: ReaderOptions = field(default_factory=ReaderOptions)
    required_columns: Sequence[str] = ()
    is_typed: bool = True
    delimiter: str = ""
    assumed_encoding: str = ""
    variable_labels: dict[str, str] = field(default_factory=dict)
    value_labels: dict[str, Mapping[Any, str]] = field(default_factory=dict)
    read_text: Callable[[], pd.DataFrame] | None = None
    deferred_columns: Sequence[str] = ()
    read_columns: Callable[[list[str]], Table] | None = None
    notes: list[str] = field(default_factory=list)
    _numeric_columns: list[str] = field(default_factory=list, init=False)
    _kept_labels: dict[str, set[str]] = field(default_factory=dict, init=False)
    _tested_numbers: dict[str, list[float]] = field(default_factory=dict, init=False)
    _boolean_columns: set[str] = field(default_factory=set, init=False)
    _typed_text_columns: list[str] = field(default_factory=list, init=False)
    _column_notes: dict[str, dict[str, None]] = field(default_factory=dict, init=False)
    _raw_cache: dict[str, pd.Series] = field(default_factory=dict, init=False)
    _text_cache: dict[str, TextColumn] = field(default_factory=dict, init=False)
    _number_cache: dict[str, Array] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.frame)

    @cached_property
    def column_names(self) -> list[str]:
        return list(map(str, self.frame.columns.tolist()))

    @cached_property
    def _text_frame(self) -> pd.DataFrame:
        return self.read_text() if self.read_text else self.frame

    @cached_property
    def _deferred_table(self) -> Table | None:
        """All deferred columns, or None if one is invalid, so that each must be read alone."""
        with suppress(InputError):
            return self.read_columns(list(self.deferred_columns)) if self.read_columns else None
        return None

    def format_row(self, row_index: int) -> str:
        return f"row {self.frame.index[row_index]}"

    def format_location(self, name: str, row_index: int) -> str:
        return f'column "{name}", {self.format_row(row_index)}'

    def declare_numeric_columns(self, names: Iterable[str]) -> None:
        """Name the columns that are not read as labels. They share one decimal mark."""
        self._numeric_columns[:] = dict.fromkeys(names)

    def keep_quoted_labels(self, names: Iterable[str], expression: str) -> None:
        """Make a marker such as "NA" a level of the columns `names`, if `expression` quotes it."""
        for name in () if self.is_typed else names:
            labels = (text[1:-1] for text in re.findall(STRING, expression))
            self._kept_labels.setdefault(name, set()).update(labels)

    def record_tested_numbers(self, names: Iterable[str], expression: str) -> None:
        """Exempt the codes that `expression` tests for, as in x == 99, from the column notes."""
        pattern = r"(?:[=!]= |na_if\([^,]+, )(-?[\d.]+)|%in% c\(([-\d., ]+)"
        texts = re.findall(rf"-?{NUMBER}", " ".join(map("".join, re.findall(pattern, expression))))
        for name in names:
            self._tested_numbers.setdefault(name, []).extend(map(float, texts))

    def get_raw_column(self, name: str) -> pd.Series:
        """Return the unparsed column, without its declared missing codes."""
        if name not in self._raw_cache:
            index = self._find_column_index(name)
            has_text_headers = isinstance(self.frame.columns.dtype, pd.StringDtype)
            # A lookup by name is twice as fast.
            column = self.frame[name] if has_text_headers else self.frame.iloc[:, index]
            if self.read_columns and name in self.deferred_columns:
                source = self._deferred_table or self.read_columns([name])
                self.variable_labels.update(source.variable_labels)
                self.value_labels.update(source.value_labels)
                column = source.frame[name].loc[column.index]
            column = normalize_dtype(column)
            if codes := self._get_missing_codes(name):
                column = mask_codes(column, codes)
            self._raw_cache[name] = column
        return self._raw_cache[name]

    def get_text_column(self, name: str) -> TextColumn:
        if name not in self._text_cache:
            column = self.get_raw_column(name)
            if self.read_text and column.dtype.kind == "f":
                column = self._text_frame[name].loc[column.index].mask(column.isna())
            self._text_cache[name] = TextColumn(column)
        return self._text_cache[name]

    def is_boolean(self, name: str) -> bool:
        """Return whether the column is boolean. A text column must have been parsed first."""
        return name in self._boolean_columns or self.get_raw_column(name).dtype.kind == "b"

    def detect_missing(self, name: str) -> Array:
        """Return the mask of missing values. As in R's read.csv, empty text is not missing."""
        column = self.get_raw_column(name)
        if not self.is_typed and column.dtype.kind == "O":
            is_numeric = self.get_text_column(name).is_numeric
            return np.asarray(
                column.isna() | column.isin(formats.MISSING_NUMBERS if is_numeric else ["NA"])
            )
        return np.asarray(column.isna())

    def parse_numbers(self, name: str, require_finite: bool = True) -> Array:
        """Return floats, with NaN for missing values. `require_finite` rejects infinities."""
        values = self.parse_column(name, require_numeric=True).to_numpy(float, na_value=np.nan)
        self._number_cache[name] = values
        if require_finite and np.isinf(values).any():
            with self._locate_errors(name):
                raise CellError(np.isinf(values), f"is not finite. {_CELL_HINT}")
        return np.asarray(values)

    def parse_labels(self, name: str, allow_case_variants: bool = False) -> pd.Series:
        """Return the column as labels. An untyped one becomes numeric if that merges no labels."""
        column, notes = self.get_raw_column(name), self._column_notes.setdefault(name, {})
        if name in self.value_labels:
            return apply_value_labels(column.replace("", None), self.value_labels[name])
        is_text = column.dtype.kind == "O" or self.read_text is not None
        if not is_text or (self.is_typed and isinstance(column.dtype, pd.CategoricalDtype)):
            return column
        text = self.get_text_column(name)
        if self.is_typed:
            return pd.Series(text.clean_labels([""], True), column.index)
        markers = set(formats.MISSING_NUMBERS if text.is_numeric else formats.MISSING_LABELS)
        markers = markers - {"None", *self._kept_labels.get(name, ())} | {""}
        labels = text.clean_labels([""] if self.options.missing.get(name) == () else markers, False)
        labels = convert_numeric_levels(labels)
        if labels.categories.dtype.kind != "O":
            codes = labels.categories.intersection(
                list_numeric_codes(self._get_missing_codes(name))
            )
            return pd.Series(labels.remove_categories(codes), column.index)
        with self._locate_errors(name):
            for pattern, problem in _LABEL_PROBLEMS.items():
                if (is_invalid := text.match_rows(pattern)).any():
                    raise CellError(is_invalid, problem)
            if not allow_case_variants:
                reject_case_variants(labels)
        notes |= dict.fromkeys(self._describe_labels(name, labels))
        return pd.Series(labels, column.index)

    def parse_column(self, name: str, require_numeric: bool = False) -> pd.Series:
        """Return numbers, or else labels. Raise InputError for dates and partly numeric text."""
        column, notes = self.get_raw_column(name), self._column_notes.setdefault(name, {})
        if (labels := self.value_labels.get(name)) and not require_numeric:
            values = column.dropna().unique()
            legend = [f'{format_code(k)} for "{labels[k]}"' for k in sorted(values) if k in labels]
            if len(legend) == len(values) or column.dtype.kind == "O":
                return self.parse_labels(name)
            if legend:
                notes[f"{name} is read as numbers, with {format_list(legend)}."] = None
        if column.dtype.kind in "biuf":
            return column
        if self.is_typed and isinstance(column.dtype, pd.CategoricalDtype) and not require_numeric:
            return column
        if name in self._number_cache and (require_numeric or not self.is_typed):
            return pd.Series(self._number_cache[name], column.index, copy=False)
        with self._locate_errors(name):
            if column.dtype.kind in "mM":
                raise CellError(column.notna(), DATE_PROBLEM)
            if (numbers := self._parse_text(name, require_numeric)) is None:
                return self.parse_labels(name)
        if codes := list_numeric_codes(self._get_missing_codes(name)):
            numbers = np.where(np.isin(numbers, codes), np.nan, numbers)
        self._number_cache[name] = numbers
        return pd.Series(numbers, column.index, copy=False)

    def build_column_notes(self, suspects_codes: bool = True) -> list[str]:
        """Return notes on the parsed columns; with `suspects_codes`, on undeclared codes too."""
        names = list(self._column_notes)
        notes = [note for name in names for note in self._column_notes[name]]
        for name in filter(self._number_cache.__contains__, names):
            if suspects_codes and self.options.missing.get(name) != ():
                values = self._number_cache[name]
                if tested := self._tested_numbers.get(name):
                    values = values[~np.isin(values, tested)]
                notes += describe_suspected_codes(name, values)
        notes += [
            f"{name} is stored as text, so it is a factor. For a slope, write "
            f"as.numeric({_quote_name(name)})."
            for name in dict.fromkeys(self._typed_text_columns)
            if self.get_text_column(name).is_numeric
        ]
        labels = {name: self.variable_labels.get(name) or name for name in names}
        if described := [f'{k} is "{label}"' for k, label in labels.items() if label != k]:
            notes.append(f"In the file's variable labels, {format_list(described)}.")
        return notes

    def _parse_text(self, name: str, require_numeric: bool) -> Array | None:
        """Return floats, or None for a column of labels."""
        text, notes = self.get_text_column(name), self._column_notes[name]
        is_text = self.is_typed and pd.api.types.infer_dtype(text.column) in ("string", "bytes")
        if is_text and not require_numeric:
            self._typed_text_columns.append(name)
            return None
        if text.plain_numbers is None:
            if (booleans := text.parse_booleans()) is not None:
                self._boolean_columns.add(name)
                return booleans
            text.reject_dates()
            if not (require_numeric or text.is_numeric):
                return None
        mark, is_assumed = self.options.decimal, False
        if mark is None:
            others = (
                self.get_text_column(other)
                for other in self._numeric_columns
                if other != name
                and not self.is_typed
                and self.get_raw_column(other).dtype.kind == "O"
            )
            mark, is_assumed = select_decimal_mark(text, others, self.delimiter)
        hint = "" if require_numeric else " If the column holds labels, write C({name})."
        values = text.parse_numbers(mark, _CELL_HINT + hint)
        notes |= dict.fromkeys(self._describe_numbers(name, values, is_assumed))
        return values

    def _describe_numbers(self, name: str, values: Array, is_mark_assumed: bool) -> Iterator[str]:
        text = self.get_text_column(name)
        if is_mark_assumed:
            index = np.argmax(text.match_rows(r"\d[.,]\d"))
            yield (
                f'{name}: "{text.column.iloc[index]}" is read as {values[index]:.15g}. If that is '
                "wrong, give the decimal mark with --decimal or decimal=."
            )
        if text.plain_numbers is None and text.match_rows("%").any():
            yield f"{name} is in percentage points: 12% is read as 12."
        has_padded_codes = formats.match_cells(text.cells[:300], r"^0\d+$").any()
        is_stored_as_text = not (self.is_typed or self.delimiter or text.is_typed_number.any())
        if has_padded_codes or (is_stored_as_text and text.plain_numbers is not None):
            yield f"{name} is read as numbers. If it holds codes, write C({_quote_name(name)})."

    def _describe_labels(self, name: str, labels: pd.Categorical) -> Iterator[str]:
        for marker, count in self.get_text_column(name).count_words(labels.isna()).items():
            yield (
                f'{name}: "{marker}" is read as missing, in {format_count(count, "row")}. If it is '
                f'a level, keep it with --missing "{name}=" or missing={{"{name}": []}}.'
            )
        if "null" in labels.categories and name not in self.options.missing:
            yield f'{name}: "null" is read as a level. If it is not, give --missing "{name}=null".'
        if self.assumed_encoding:
            for label in [level for level in labels.categories if not level.isascii()][:1]:
                yield (
                    f'{name} is decoded as {self.assumed_encoding}, which gives "{label}". If that '
                    "is wrong, give the encoding with --encoding or encoding=."
                )

    def _get_missing_codes(self, name: str) -> MissingCodes:
        codes = (*self.options.missing.get(None, ()), *self.options.missing.get(name, ()))
        labels = self.value_labels.get(name, {})
        return (*codes, *(code for code, label in labels.items() if label in codes))

    def _find_column_index(self, name: str) -> int:
        if name not in self.column_names:
            raise build_unknown_name_error("column", name, filter(None, self.column_names))
        if self.column_names.count(name) > 1:
            positions = format_list(
                i for i, other in enumerate(self.column_names, 1) if other == name
            )
            raise InputError(
                f'{self.source_name} has the column "{name}" more than once, as columns '
                f"{positions}. Rename or remove all but one."
            )
        return self.column_names.index(name)

    @contextmanager
    def _locate_errors(self, name: str) -> Iterator[None]:
        """Convert a CellError to an InputError that locates and quotes the cell."""
        try:
            yield
        except CellError as error:
            index, problem = error.row_index, error.problem.replace("{name}", _quote_name(name))
            cell = str(self.get_raw_column(name).iloc[index])
            is_outer_row = not self.is_typed and index in (0, len(self) - 1)
            if is_outer_row and not any(map(str.isdigit, cell)):
                row = self.frame.index[index]
                problem += f" If the row is not data, give {format_skip_option(row, row)}."
            raise InputError(
                f'{self.format_location(name, index)}: "{cell:.100}" {problem}'
            ) from None


def _quote_name(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"
