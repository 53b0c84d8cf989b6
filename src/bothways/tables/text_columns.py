"""One column of text, as numbers or as labels. Each distinct cell is parsed once."""

from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bothways.core.data import Array
from bothways.tables import number_formats as formats

_SAMPLE_ROW_COUNT = 300
# The soft hyphen, zero-width space, direction marks, word joiner and byte order mark.
_INVISIBLE_PATTERN = "[\u00ad\u200b\u200e\u200f\u2060\ufeff]"
_MAX_LEVEL_COUNT = 12  # a column with more distinct numbers is not a set of labels
_DATE_HINT = "Convert it to a number, such as days since the start, or write C({name}) for levels."
DATE_PROBLEM = f"is a date or a time. {_DATE_HINT}"


class CellError(Exception):
    """The first cell in the mask `is_invalid` has `problem`, a template with the column's name."""

    def __init__(self, is_invalid: Any, problem: str) -> None:
        self.row_index, self.problem = int(np.argmax(is_invalid)), problem


class TextColumn:
    """`column` holds strings. With dtype object it may also hold numbers, which are not parsed."""

    def __init__(self, column: pd.Series) -> None:
        self.column = column
        self.is_typed_number = np.zeros(len(column), bool)
        if column.dtype == object and pd.api.types.infer_dtype(column) != "string":
            is_number = [
                type(cell) is not bool and isinstance(cell, Real | Decimal) for cell in column
            ]
            self.is_typed_number = np.array(is_number, bool) & column.notna().to_numpy()
            column = column.map(format_cell, na_action="ignore")
        # For a categorical, `cells` has only its categories, and a null for the code −1.
        self._codes: Array | None = None
        if isinstance(column.dtype, pd.CategoricalDtype):
            levels, codes = column.cat.categories, column.cat.codes.to_numpy()
            self._codes = (
                np.where(codes < 0, np.intp(len(levels)), codes) if column.hasnans else codes
            )
            column = pd.Series([*map(format_cell, levels), None], dtype=object)
        self.cells = convert_to_arrow(column)

    @cached_property
    def _encoded(self) -> tuple[Any, Array]:
        """The distinct cells, and each row's index among them."""
        if self._codes is not None:  # categories may be unused, after rows are dropped
            is_used = np.bincount(self._codes, minlength=len(self.cells)) > 0
            return self.cells.filter(is_used).combine_chunks(), (is_used.cumsum() - 1)[self._codes]
        encoded = self.cells.dictionary_encode(null_encoding="encode").combine_chunks()
        return encoded.dictionary, encoded.indices.to_numpy()

    @cached_property
    def _normalized(self) -> Any:
        return formats.normalize_cells(self._encoded[0])

    @cached_property
    def _is_number(self) -> Array:
        return formats.match_cells(self._normalized, formats.ANY_NUMBER_PATTERN)

    @cached_property
    def _is_present(self) -> Array:
        return np.asarray(self._normalized.is_valid())

    @cached_property
    def _counts(self) -> Array:
        return np.bincount(self._encoded[1], minlength=len(self._encoded[0]))

    @cached_property
    def _text_numbers(self) -> Any:
        """The distinct normalized numbers that are stored as text."""
        is_text = np.ones(len(self._is_number), bool)
        is_text[self._encoded[1][self.is_typed_number]] = False
        return self._normalized.filter(self._is_number & is_text)

    @cached_property
    def plain_numbers(self) -> Array | None:
        """Fast path: the floats if Arrow can cast every cell, reading "." as the decimal mark."""
        with suppress(pa.ArrowInvalid):
            if self._codes is not None:
                return np.asarray(_cast_to_floats(self._encoded[0])[self._encoded[1]])
            _cast_to_floats(self.cells[:_SAMPLE_ROW_COUNT])  # Arrow is slow to reject text
            if self.cells.num_chunks < 2:
                return _cast_to_floats(self.cells)
            with ThreadPoolExecutor(pa.cpu_count()) as pool:
                return np.concatenate(list(pool.map(_cast_to_floats, self.cells.chunks)))
        return None

    @cached_property
    def sampled_mark(self) -> str | None:
        """The decimal mark that the first rows show, if most of them are numbers."""
        cells = convert_to_arrow(self.column.iloc[:_SAMPLE_ROW_COUNT])
        is_text = ~self.is_typed_number[:_SAMPLE_ROW_COUNT]
        sample = formats.normalize_cells(cells.filter(is_text)).drop_null()
        is_number = formats.match_cells(sample, formats.ANY_NUMBER_PATTERN)
        return formats.find_shown_mark(sample) if 2 * is_number.sum() > len(sample) else None

    @cached_property
    def shown_mark(self) -> str | None:
        """The decimal mark that the column shows, or None if each number is valid with either."""
        if self.sampled_mark or not self.has_separator:
            return self.sampled_mark
        return formats.find_shown_mark(self._text_numbers) if self.is_numeric else None

    @cached_property
    def has_separator(self) -> bool:
        is_plain = self.plain_numbers is not None and self._codes is None
        if is_plain and not self.is_typed_number.any():
            return (
                may_contain(self.cells, ".") and pc.any(pc.match_substring(self.cells, ".")).as_py()
            )
        return bool(formats.match_cells(self._text_numbers, "[.,]").any())

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the column holds numbers, of which some may be malformed."""
        if self.plain_numbers is not None:
            return True
        if self._is_present.any() and not formats.match_cells(self._normalized, r"\d").any():
            return False
        counts, number_count = self._counts * self._is_present, self._is_number.sum()
        # Among few distinct values, "5 mg" is a level. Among many, it is a malformed number.
        is_like_number = self._is_number
        if self._is_present.sum() > min(_MAX_LEVEL_COUNT, counts.sum() / 2):
            annotated = formats.match_cells(self._normalized, formats.ANNOTATED_NUMBER_PATTERN)
            is_like_number = is_like_number | annotated
        return bool(
            2 * counts[is_like_number].sum() >= counts.sum()
            or 2 * number_count >= self._is_present.sum()
            or number_count > _MAX_LEVEL_COUNT
        )

    def match_rows(self, pattern: str) -> Array:
        """Return the mask of the rows whose unparsed cell matches `pattern`."""
        matches = formats.match_cells(self._encoded[0], pattern)
        return matches[self._encoded[1]] if matches.any() else np.zeros(len(self.column), bool)

    def count_words(self, is_selected: Array) -> Counter[str]:
        """Return the frequency of each cell that starts with a letter, in the selected rows."""
        counts = Counter[str]()
        for index, count in zip(*np.unique(self._encoded[1][is_selected], return_counts=True)):
            if (cell := (self._encoded[0][index].as_py() or "").strip())[:1].isalpha():
                counts[cell] += int(count)
        return counts

    def parse_booleans(self) -> Array | None:
        """Return 1, 0 and NaN if every value is true or false, and otherwise None."""
        is_boolean = formats.match_cells(self._normalized, "^(?i:true|false)$")
        if not is_boolean.any() or (is_boolean != self._is_present).any():
            return None
        is_true = formats.match_cells(self._normalized, "^(?i:true)$")
        return np.asarray(np.where(is_boolean, is_true, np.nan)[self._encoded[1]])

    def reject_dates(self) -> None:
        is_date = formats.match_cells(self._normalized, formats.DATE_PATTERN) & ~self._is_number
        if is_date.any() and 2 * self._counts[is_date].sum() > self._counts[self._is_present].sum():
            raise CellError(is_date[self._encoded[1]], DATE_PROBLEM)

    def find_ambiguous_separator(self) -> tuple[str, bool]:
        """Return the separator in numbers such as 1,234, and whether it is in every number."""
        separator = "." if formats.match_cells(self._text_numbers, "[.]").any() else ","
        return separator, bool(formats.match_cells(self._text_numbers, f"[{separator}]").all())

    def convert_numbers(self, mark: str) -> Array:
        """Return floats, with NaN for each cell that is not a number with the decimal `mark`."""
        if self.plain_numbers is not None and (mark == "." or not self.has_separator):
            return self.plain_numbers
        values = formats.parse_numbers(self._normalized, mark).to_numpy(zero_copy_only=False)
        values = values[self._encoded[1]]
        values[self.is_typed_number] = self.column[self.is_typed_number].to_numpy(float)
        return np.asarray(values)

    def parse_numbers(self, mark: str, hint: str) -> Array:
        """Return floats. Raise CellError, with `hint`, for a cell that is not a number."""
        if (values := self.convert_numbers(mark)) is self.plain_numbers:
            return values
        indices = self._encoded[1]
        is_invalid = self._is_present[indices] & np.isnan(values)
        if (has_other_mark := is_invalid & self._is_number[indices]).any():
            raise CellError(
                has_other_mark,
                f'does not use the decimal mark "{mark}" of the other numbers. Use one mark '
                "throughout.",
            )
        if is_invalid.any():
            raise CellError(is_invalid, f"is not a number. {hint}")
        is_percentage = self.match_rows("%")
        is_plain = ~is_percentage & (np.nan_to_num(values) != 0)
        if is_percentage.any() and is_plain.any():
            raise CellError(
                min(is_percentage, is_plain, key=np.sum),
                "is in a column where only some numbers have a % sign. Write it in all or in none.",
            )
        return values

    def clean_labels(self, missing_labels: Collection[str], is_typed: bool) -> pd.Categorical:
        """Return the cells in Unicode's NFC form and without padding, with sorted categories."""
        texts = pc.replace_substring_regex(self._encoded[0], _INVISIBLE_PATTERN, "")
        texts = pc.utf8_normalize(texts, "NFC")
        if not is_typed:
            texts = pc.replace_substring_regex(texts, "[\\s\\x00\u00a0]+", " ")
        texts = pc.utf8_trim_whitespace(texts)
        levels = texts.unique().drop_null().sort()
        levels = levels.filter(pc.invert(pc.is_in(levels, pa.array(missing_labels, levels.type))))
        codes = pc.index_in(texts, levels).fill_null(-1).to_numpy()
        return pd.Categorical.from_codes(codes[self._encoded[1]], pd.Index(levels, dtype="str"))


def format_cell(cell: Any) -> str:
    """Return the text of a typed cell, as a spreadsheet shows it."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def convert_numeric_levels(labels: pd.Categorical) -> pd.Categorical:
    """Return `labels` with numbers as categories, in numeric order, if that merges none."""
    levels = pa.array(labels.categories, pa.string())
    converters: dict[str, Callable[[str], Any]] = {
        r"^[+-]?\d{1,19}$": int,
        r"^[+-]?(\d{1,15}\.?\d*|\.\d+)([eE][+-]?\d+)?$|^-?(?i:inf)$": float,
    }
    for pattern, converter in converters.items():
        if len(levels) and formats.match_cells(levels, pattern).all():
            numbers = pd.Index(list(map(converter, levels.to_pylist())))
            if numbers.is_unique:
                return labels.rename_categories(numbers).reorder_categories(numbers.sort_values())
            return labels
    if len(levels) and formats.match_cells(levels, r"^-?\d{1,15}(,\d+)?$").all():  # decimal commas
        order = sorted(labels.categories, key=lambda level: float(level.replace(",", ".")))
        return labels.reorder_categories(order)
    return labels


def reject_case_variants(labels: pd.Categorical) -> None:
    """Raise CellError at the rarer of two levels that differ only by case."""
    casefolded = labels.categories.astype(str).str.casefold()
    if casefolded.has_duplicates:
        variants = labels.categories[casefolded == casefolded[casefolded.duplicated()][0]]
        counts = labels.value_counts()[variants].sort_values(ascending=False, kind="stable")
        usual = str(counts.index[0]).replace("{name}", "{ name }")
        raise CellError(
            labels == counts.index[-1],
            f'differs from "{usual}" only by case. Use one spelling or, if they are different '
            "levels, list all levels, as in C({name}, levels=[...]).",
        )


def convert_to_arrow(column: pd.Series) -> Any:
    return pa.table({"cells": column.astype("string[pyarrow]")})["cells"]


def may_contain(cells: Any, text: str) -> bool:
    """Search the buffers of `cells`, which is far faster than a test of each. False is certain."""
    buffers = (chunk.buffers()[2] for chunk in cells.chunks)
    return any(text.encode() in buffer.to_pybytes() for buffer in buffers if buffer)


def _cast_to_floats(cells: Any) -> Array:
    """Return NaN for "" and NA. Raise ArrowInvalid for other text."""
    if (pc.min(pc.binary_length(cells)).as_py() or 0) <= len("NA"):
        is_missing = pc.or_(pc.equal(cells, ""), pc.equal(cells, "NA"))
        cells = pc.if_else(is_missing, None, cells) if pc.any(is_missing).as_py() else cells
    return np.asarray(pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False))
