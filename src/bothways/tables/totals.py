"""Totals and other summary rows, which must not be analysed as observations.

A summary row is dropped if its label and its values agree. If only one of them suggests a
summary, the row is refused, unless its label is also an ordinary level or name.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bothways.core.data import Array
from bothways.core.errors import InputError, format_count, format_list
from bothways.tables.reader_options import format_skip_option
from bothways.tables.table import Table

_TOTALS = r"(?:sub[ -]?)?total[set]?|totaal|sum|summe|somme|(?:ins)?gesamt|итого|合計|合计|总计"
_MEANS = r"mean|avg|mittelwert|durchschnitt|moyenne|promedio|gemiddelde|平均"
_SPREADS = r"median|s\.?d|s\.?e\.?m|st(?:d|andard)?\.? ?(?:dev|deviation|err|error)|std|variance"
# These are also ratings, names and abbreviations.
_AMBIGUOUS_WORDS = r"average|overall|all|sd|se|cv|min|max|minimum|maximum|range|count|n|media|var"
_ANY_WORD = re.compile(
    rf"\b(?:{_TOTALS}|{_MEANS}|{_SPREADS}|{_AMBIGUOUS_WORDS})\b|^(?:25|50|75)%$", re.IGNORECASE
)
_PLAIN_LABEL = re.compile(
    rf"((grand|overall|column)[ -]?)?(?!sd\W*$)({_TOTALS}|{_MEANS}|{_SPREADS})(\s*[(±].*)?\W*",
    re.IGNORECASE,
)
_POOLED_LABEL = re.compile(r"((?i:average|overall)|All)\W*")
_SUBTOTAL_LABEL = re.compile(rf"\b(?:{_TOTALS}|{_MEANS}|average)\b", re.IGNORECASE)
_STATISTICS: tuple[Callable[[Array], Any], ...] = (
    np.sum, np.mean, np.median, np.min, np.max, len, np.std,
    lambda values: np.std(values, ddof=1),
    lambda values: np.var(values, ddof=1),
    lambda values: np.std(values, ddof=1) / np.sqrt(len(values)),
)  # fmt: skip
_FOOTER_ROW_COUNT = 12
_SAMPLE_ROW_COUNT = 500
_MIN_ROW_COUNT = 3  # above a summary row


@dataclass(frozen=True)
class _Label:
    """A cell with a word of summary rows, which its column has only in the last rows."""

    row_index: int
    column_index: int
    text: str


def drop_summary_rows(table: Table) -> Table:
    """Drop the summary rows under the table. Raise InputError for one that is in doubt."""
    columns = dict(_convert_numeric_columns(table))
    _reject_subtotals(table, columns)
    labels = _find_footer_labels(table)
    for row_index, label in labels.items():
        if (table.frame.iloc[:row_index, label.column_index] == label.text).any():
            continue
        footer = [labels.get(index) for index in range(row_index, len(table))]
        is_plain = bool(_PLAIN_LABEL.fullmatch(label.text))
        is_set_off = _is_set_off(table, label)
        texts = [each.text for each in footer if each and each.column_index == label.column_index]
        is_identifier = row_index >= _MIN_ROW_COUNT and _is_identifier(table, label)
        if len(set(texts)) < len(texts) and not (all(footer) and (is_set_off or is_identifier)):
            continue  # repeated words are levels, such as the methods "mean" and "median"
        is_block = len(texts) > 1 and any(map(_PLAIN_LABEL.fullmatch, texts))
        is_confirmed = _matches_statistics(label, columns, 1 if is_plain or is_block else 0.02)
        if all(footer) and (is_confirmed or (is_set_off and (is_plain or is_block))):
            rows = format_list(
                f'{table.frame.index[k.row_index]} ("{k.text}")' for k in footer if k
            )
            table.notes.append(f"Skipped {format_count(len(footer), 'summary row')}: {rows}.")
            return drop_summary_rows(replace(table, frame=table.frame.iloc[:row_index]))
        is_pooled = is_identifier and _POOLED_LABEL.fullmatch(label.text)
        is_last = all(footer) or is_set_off or (is_identifier and len(texts) > 2)
        if (is_plain and is_confirmed) or (is_last and (is_plain or is_block or is_pooled)):
            raise _build_label_error(table, label, len(table) - 1)
    _reject_unlabelled_summary(table, columns)
    return table


def _convert_numeric_columns(table: Table) -> Iterator[tuple[str, Array]]:
    """Yield each required numeric column, with NaN for text. Its scale may be provisional."""
    names = table.required_columns or table.column_names[:5]
    for name in (name for name in names if table.column_names.count(name) == 1):
        if (column := table.get_raw_column(name)).dtype.kind in "iuf":
            yield name, column.to_numpy(float, na_value=np.nan)
        elif column.dtype.kind == "O" and (text := table.get_text_column(name)).is_numeric:
            is_plain = text.plain_numbers is not None and table.delimiter == ","
            mark = table.options.decimal or ("." if is_plain else text.shown_mark)
            yield name, text.convert_numbers(mark or ("," if table.delimiter == ";" else "."))


def _find_footer_labels(table: Table) -> dict[int, _Label]:
    """Return the most distinctive label of each of the last rows that has one, by row index."""
    start = max(len(table) - _FOOTER_ROW_COUNT, 2)
    labels = {}
    for row_index, row in enumerate(table.frame.iloc[start:].to_numpy(object), start):
        candidates = [
            _Label(row_index, index, cell.strip())
            for index, cell in enumerate(row)
            if isinstance(cell, str)
            and len(cell) < 40
            and _ANY_WORD.search(cell)
            and not (table.frame.iloc[:start, index] == cell).any()
        ]
        if candidates:
            labels[row_index] = min(candidates, key=lambda k: not _PLAIN_LABEL.fullmatch(k.text))
    return labels


def _matches_statistics(
    label: _Label, columns: dict[str, Array], max_probability: float = 1
) -> bool:
    """Return whether each number in the row of `label` is a statistic of the rows above it."""
    words = {word.casefold() for word in _ANY_WORD.findall(label.text)}
    is_extreme = words & {"min", "max", "minimum", "maximum"}
    is_plain = _PLAIN_LABEL.fullmatch(label.text) or words & {"sd", "se", "n", "count", "var"}
    statistics = _STATISTICS[:2] + (_STATISTICS[5:] if is_plain else ())
    statistics += _STATISTICS[2:3] if "median" in words else ()
    probabilities = [
        _compute_match_probability(
            values, label.row_index, _STATISTICS[3:5] if is_extreme else statistics
        )
        for values in columns.values()
        if np.isfinite(values[label.row_index])
    ]
    return bool(
        probabilities
        and np.isfinite(probabilities).all()
        and np.prod(probabilities) <= max_probability
    )


def _compute_match_probability(
    values: Array, row_index: int, statistics: tuple[Callable[[Array], Any], ...]
) -> float:
    """Return roughly how often an observation would match one of `statistics` as closely.

    The result is infinite if the value at `row_index` is not one of them after rounding.
    """
    value, above = values[row_index], values[:row_index]
    if not np.isfinite(total := above.sum()):
        total = (above := above[np.isfinite(above)]).sum()
    if len(above) < _MIN_ROW_COUNT - 1:
        return np.inf
    decimals = len(np.format_float_positional(value, trim="-").partition(".")[2])
    tolerance = 0.51 * 10.0**-decimals + 1e-9 * abs(value)
    for statistic in statistics:
        if statistic is np.sum:  # the addends are rounded too
            if abs(value - total) <= max(1e-3 * abs(value), tolerance):
                is_outside = not above.min() <= value <= above.max()
                return 0.01 if is_outside else min(1.0, tolerance / (above.std() or tolerance))
        elif (
            abs(value - (total / len(above) if statistic is np.mean else statistic(above)))
            <= tolerance
        ):
            return min(1.0, tolerance / (above.std() or tolerance))
    return np.inf


def _is_set_off(table: Table, label: _Label) -> bool:
    """Return whether the row follows a blank row, or has its label in a column of numbers."""
    cells = table.frame.iloc[: label.row_index, label.column_index].tail(_SAMPLE_ROW_COUNT)
    is_numeric = cells.astype(str).str.fullmatch(r"[-\d.,]+").all()
    return bool(is_numeric) or _follows_blank_row(table, label.row_index)


def _follows_blank_row(table: Table, row_index: int) -> bool:
    """Return whether a blank row precedes this row, and none of the rows just above it."""
    numbers = table.frame.index[max(row_index - _FOOTER_ROW_COUNT, 0) : row_index + 1]
    has_gap = np.diff(numbers) > 1
    is_skipped = table.options.detect_skipped([numbers[-1] - 1])[0]
    return bool(has_gap[-1] and has_gap.sum() == 1 and not is_skipped)


def _is_identifier(table: Table, label: _Label) -> bool:
    """Return whether the column of `label` is empty or distinct above it, unlike a factor."""
    cells = table.frame.iloc[: label.row_index, label.column_index].dropna()
    return bool(cells[cells != ""].is_unique)


def _build_label_error(table: Table, label: _Label, last_index: int) -> InputError:
    first, last = table.frame.index[[label.row_index, last_index]]
    return InputError(
        f"{table.format_location(table.column_names[label.column_index], label.row_index)}: "
        f'"{label.text}" marks a row of totals. If it is one, give '
        f"{format_skip_option(first, last)}; if it is an observation, change its label."
    )


def _reject_subtotals(table: Table, columns: dict[str, Array]) -> None:
    """Raise InputError for a total above the rows, or for rows that summarize blocks of rows."""
    sample = table.frame
    if len(table) > 2 * _SAMPLE_ROW_COUNT:
        sample = pd.concat([sample.head(_SAMPLE_ROW_COUNT), sample.tail(_SAMPLE_ROW_COUNT)])
    for column_index, (_, cells) in enumerate(sample.items()):
        if cells.dtype.kind != "O" or not _list_subtotal_labels(cells):
            continue
        cells = table.frame.iloc[:, column_index]
        row_indices = np.flatnonzero(cells.isin(_list_subtotal_labels(cells)))
        label = _Label(int(row_indices[0]), column_index, cells.iloc[row_indices[0]].strip())
        is_plain = bool(_PLAIN_LABEL.fullmatch(label.text))
        if label.row_index == 0 and is_plain and "tot" in label.text.lower():
            rotated = {name: np.roll(values, -1) for name, values in columns.items()}
            is_confirmed = _matches_statistics(replace(label, row_index=len(table) - 1), rotated)
            if len(row_indices) == 1 and (is_confirmed or cells.is_unique):
                raise _build_label_error(table, label, 0)
        # A grand total follows the last subtotal directly.
        row_indices = row_indices[np.diff(row_indices, prepend=-1) > 1]
        is_footer = all(_ANY_WORD.search(str(cell)) for cell in cells.iloc[label.row_index :])
        if label.row_index < 2 or is_footer:
            continue
        match_count = len(row_indices) * sum(
            _matches_blocks(values, row_indices) for values in columns.values()
        )
        # A label such as "total hip" needs two matches, since one can occur by chance.
        if match_count >= (1 if is_plain else 2):
            raise _build_label_error(table, label, label.row_index)


def _list_subtotal_labels(cells: pd.Series) -> list[str]:
    texts = [cell for cell in cells.unique().tolist() if isinstance(cell, str)]
    # Most columns have no letter, or no such word, which one search of all cells shows.
    joined = "\n".join(texts)
    has_label = joined.lower() != joined.upper() or not joined.isascii()
    has_label = has_label and _SUBTOTAL_LABEL.search(joined) is not None
    return list(filter(_SUBTOTAL_LABEL.search, texts)) if has_label else []


def _matches_blocks(values: Array, row_indices: Array) -> bool:
    """Return whether each of `row_indices` holds the sum or mean since the previous one."""
    starts = np.append(0, row_indices[:-1] + 1)
    cumulative = np.nancumsum([np.append(0, values), np.append(0, ~np.isnan(values))], axis=1)
    sums, counts = cumulative[:, row_indices] - cumulative[:, starts]
    if np.allclose(values[row_indices], sums, rtol=1e-3, atol=0):
        return bool((abs(sums) > 1).any())
    tolerance = 0.02 * np.nanstd(values) if counts.min() > 1 else -1
    is_mean = abs(values[row_indices] - sums / np.maximum(counts, 1)) < tolerance
    return len(row_indices) > 1 and bool(is_mean.all())


def _reject_unlabelled_summary(table: Table, columns: dict[str, Array]) -> None:
    """Raise InputError if one of the last rows is the sum or the mean in every numeric column."""
    for row_index in range(max(len(table) - 5, _MIN_ROW_COUNT), len(table)):
        names = [name for name, values in columns.items() if np.isfinite(values[row_index])]
        probability, is_total = 1.0, row_index == len(table) - 1
        for values in map(columns.__getitem__, names):
            if np.isinf(
                probability := probability
                * _compute_match_probability(values, row_index, _STATISTICS[:2])
            ):
                break
            above = np.nan_to_num(values[:row_index])
            is_total &= np.isclose(values[row_index], above.sum(), rtol=1e-4, atol=0)
            is_total &= np.count_nonzero(above) > 2 and values[row_index] != 0
        threshold = 0.02 if _follows_blank_row(table, row_index) else 1e-5
        if names and (probability <= threshold or (is_total and np.isfinite(probability))):
            raise InputError(
                f"{table.format_location(names[0], row_index)}: "
                f'"{table.get_raw_column(names[0]).iloc[row_index]}" is the '
                f"{'total' if is_total else 'mean or the total'} of the rows above. If the row is "
                f"a summary, give {format_skip_option(*table.frame.index[[row_index, -1]])}; "
                "if it is an observation, move it up."
            )
