"""A wide table of measures for a paper, with "value (MCSE)" in each entry."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from bothways.core import checks
from bothways.core.errors import InputError, format_list
from bothways.core.files import save_output
from bothways.report import exports, latex, text
from bothways.report.study_view import disambiguate_columns, format_grid_value, list_grid_keys

_MAX_ENTRIES = 1_000_000


class MeasureTable(pd.DataFrame):  # type: ignore[misc, unused-ignore]
    """A DataFrame of formatted entries, whose LaTeX and Markdown exports escape all labels."""

    @property
    def _constructor(self) -> type[MeasureTable]:  # pandas' documented hook for subclasses
        return MeasureTable

    def _list_cells(self) -> tuple[list[list[str]], list[list[str]]]:
        """Return the header rows and the body rows, with the index in the first columns."""
        key_count, header_rows = self.index.nlevels, []
        for level, name in enumerate(self.columns.names):
            prefix = "" if name in (None, "term", "method", "measure") else f"{name} = "
            labels = [prefix + format_grid_value(v) for v in self.columns.get_level_values(level)]
            header_rows.append([""] * key_count + labels)
        header_rows[-1][:key_count] = [str(name or "") for name in self.index.names]
        keys = self.index.to_frame().astype(object).map(format_grid_value).to_numpy()
        return header_rows, np.hstack([keys, self.to_numpy(object)]).astype(str).tolist()

    def flatten_labels(self) -> pd.DataFrame:
        """Return a plain DataFrame with one header row, and the index in its first columns."""
        header_rows, rows = self._list_cells()
        header = [", ".join(filter(None, labels)) for labels in zip(*header_rows)]
        return pd.DataFrame(rows, columns=header)

    def to_markdown(self, buf: Any = None) -> Any:  # type: ignore[override, unused-ignore]
        """Return a pipe table, or write it to the path or file `buf`."""
        table = self.flatten_labels()
        is_numeric = [index >= self.index.nlevels for index in range(table.shape[1])]
        source = exports.format_pipe_table([list(table), *table.to_numpy().tolist()], is_numeric)
        return _write_source(source, buf)

    def to_latex(  # type: ignore[override, unused-ignore]
        self,
        buf: Any = None,
        *,
        caption: str | None = None,
        label: str | None = None,
        booktabs: bool = False,
    ) -> Any:
        """Return a `tabular` environment, or write it to `buf`.

        Parameters
        ----------
        buf : path or file, optional
        caption, label : str, optional
            With either, the result is a `table` environment. `caption` is escaped; `label` is not.
        booktabs : bool
            Use the rules of the booktabs package. By default no package is needed.

        Returns
        -------
        str or None
            None if `buf` is given.
        """
        header_rows, rows = map(exports.escape_latex_rows, self._list_cells())
        key_count = self.index.nlevels
        for row, previous_row in zip(rows[:0:-1], rows[-2::-1]):  # omit repeated outer labels
            for index in range(key_count - 1):
                if row[index] != previous_row[index]:
                    break
                row[index] = ""
        alignments = "l" * key_count + "r" * self.shape[1]
        source = latex.format_tabular(header_rows, rows, alignments, booktabs)
        if caption or label:
            lines = [r"\begin{table}", r"\centering"]
            lines += (
                [rf"\caption{{{latex.escape_latex(' '.join(caption.split()))}}}"] if caption else []
            )
            lines += [rf"\label{{{label}}}"] if label else []
            source = "\n".join([*lines, source + r"\end{table}", ""])
        return _write_source(source, buf)


def _write_source(source: str, destination: Any) -> str | None:
    if isinstance(destination, str | PathLike):
        save_output(destination, source.encode())
    elif destination is not None:
        destination.write(source)
    return source if destination is None else None


def _choose_decimals(rows: pd.DataFrame) -> pd.Series:
    """Return each row's decimal places: a number common to all rows, or more if needed.

    A row needs the first digit of its MCSE. Exact values share four digits, and each keeps two.
    """
    magnitudes = rows["value"].abs()
    has_mcse = (rows["mcse"] > 1e-12 * magnitudes) & np.isfinite(rows["mcse"])
    if has_mcse.any():
        required = rows["mcse"][has_mcse].map(text.count_decimal_places)
        common = min(required.max(), required.min() + 1)
    else:
        magnitudes = magnitudes[(magnitudes > 1e-14) & np.isfinite(magnitudes)]
        required = magnitudes.map(lambda value: text.count_decimal_places(value, 2))
        common = text.count_decimal_places(magnitudes.max(), 4) if len(magnitudes) else 0
    return required.clip(lower=common).reindex(rows.index).fillna(common).astype(int)


def _format_entries(summary: pd.DataFrame, digits: int | None, show_mcse: bool) -> list[str]:
    decimals = pd.Series(digits, summary.index)
    if digits is None:
        groups = summary.groupby(["term", "measure"])
        decimals = pd.concat([_choose_decimals(rows) for _, rows in groups])[summary.index]
    show_reps = show_mcse and summary["reps"].nunique() > 1
    return [
        text.format_fixed(value, decimal_count)
        + f" ({text.format_fixed(mcse, decimal_count)})" * bool(show_mcse and reps)
        + f" [{reps}]" * show_reps
        for value, mcse, reps, decimal_count in zip(
            summary["value"], summary["mcse"], summary["reps"], decimals
        )
    ]


def _resolve_axes(summary: pd.DataFrame, rows: Any, columns: Any) -> tuple[list[str], list[str]]:
    """Return the keys of the rows and of the columns. Every key that varies is in one of them."""
    keys = [*list_grid_keys(summary), "term", "measure", "method"]
    rows, columns = (
        [
            checks.validate_choice(f"key in {name}", key, keys)
            for key in checks.convert_to_list(value)
        ]
        for name, value in (("rows", rows), ("columns", columns))
    )
    if len({*rows, *columns}) < len(rows) + len(columns):
        raise InputError(f"rows={rows} and columns={columns} repeat a key. Name each key once.")
    remaining = [
        key for key in keys if key not in rows + columns and summary[key].nunique(dropna=False) > 1
    ]
    if not columns:
        columns = [key for key in ("measure", "method") if key in remaining]
        if remaining == columns and not rows and "method" in columns:
            columns.remove("method")
    elif "measure" in remaining:
        columns.insert(0, "measure")
    rows += [key for key in remaining if key not in columns]
    unused = [key for key in ("method", "measure", "term") if key not in rows + columns]
    rows = rows or [unused.pop(0) if unused else columns.pop()]
    if not columns:
        columns = [rows.pop() if not unused else "measure" if "measure" in unused else unused[0]]
    return rows, columns


def _build_axis(labels: pd.DataFrame) -> tuple[Any, pd.Index]:
    """Return each row's position, and the distinct `labels`, nested in order of first use."""
    codes = [pd.factorize(column, use_na_sentinel=False)[0] for _, column in labels.items()]
    _, first_rows, positions = np.unique(codes, axis=1, return_index=True, return_inverse=True)
    index = pd.MultiIndex.from_frame(labels.iloc[first_rows])
    return positions.ravel(), index if index.nlevels > 1 else index.get_level_values(0)


def build_wide_table(
    summary: pd.DataFrame,
    rows: str | Sequence[str] | None,
    columns: str | Sequence[str] | None,
    percent_measures: Sequence[str],
    digits: int | None,
    show_mcse: bool,
) -> MeasureTable:
    """Pivot and format `summary`. The parameters are those of `Results.build_table`."""
    digits = None if digits is None else checks.validate_integer("digits", digits, 0, 15)
    summary = disambiguate_columns(summary, list_grid_keys(summary))
    is_percent = summary["measure"].isin(percent_measures)
    summary.loc[is_percent, ["value", "mcse"]] *= 100
    summary.loc[is_percent, "measure"] += " (%)"
    axes = _resolve_axes(summary, rows, columns)
    (row_positions, index), (column_positions, header) = (_build_axis(summary[k]) for k in axes)
    if len(index) * len(header) > _MAX_ENTRIES:
        raise InputError(
            f"the table would have {len(index):,} rows and {len(header):,} columns, above the "
            f"limit of {_MAX_ENTRIES:,} entries. Move some of {format_list(axes[1])} to rows."
        )
    entries = np.full((len(index), len(header)), "", object)
    entries[row_positions, column_positions] = _format_entries(summary, digits, show_mcse)
    return MeasureTable(entries, index, header)
