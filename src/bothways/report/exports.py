"""Export tables as CSV, JSON, Markdown or LaTeX, with user-supplied text escaped."""

import json
import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd

from bothways.report import latex, text
from bothways.report.comparison_view import RATIO_SUFFIXES, build_rounding
from bothways.report.study_view import format_grid_value

_FORMATTERS: dict[str, Callable[[float], str]] = {
    "p_value": text.format_p_value,
    "probability": text.format_probability,
    "mc_error": partial(text.format_significant, digits=1),
    "tipping_sd": text.format_significant,
    **{f"bayes_factor{suffix}": text.format_bayes_factor for suffix in ("", "_low", "_high")},
}


def format_csv(table: pd.DataFrame) -> str:
    """Return CSV at full precision. Text that a spreadsheet would evaluate gets a leading '."""

    def escape_formula(cell: Any) -> Any:
        # In many locales a spreadsheet splits at semicolons, so a cell can start after one too.
        pattern = r'(?:^|(?<=[;\t\r\n]))(?=[\s"]{0,200}[=+\-@])|^(?=[\t\r]|\s+[=+\-@])'
        return re.sub(pattern, "'", cell) if isinstance(cell, str) else cell

    table = table.rename(columns=escape_formula)
    for name, column in table.items():
        if column.dtype.kind == "O" and any(
            escape_formula(cell) != cell for cell in column.dropna().unique()
        ):
            table[name] = column.map(escape_formula)
    return str(table.to_csv(index=False, lineterminator="\n"))


def format_json(table: pd.DataFrame) -> str:
    """Return a JSON array of records. NaN becomes null and infinity 1e999: JSON has neither."""

    def encode_value(cell: Any) -> str:
        if cell is None or cell is pd.NA or (isinstance(cell, float) and math.isnan(cell)):
            return "null"
        if isinstance(cell, float) and math.isinf(cell):
            return "1e999" if cell > 0 else "-1e999"
        return json.dumps(cell, default=str)

    keys = [json.dumps(str(name)) for name in table.columns]
    rows = table.astype(object).itertuples(index=False, name=None)
    records = (
        ", ".join(f"{key}: {encode_value(cell)}" for key, cell in zip(keys, row)) for row in rows
    )
    return "[" + ",".join(f"\n  {{{record}}}" for record in records) + "\n]\n"


def round_table(table: pd.DataFrame) -> pd.DataFrame:
    """Format every cell as text, rounded as in the printed output."""
    table = table.reset_index(drop=True)
    formatted = table.astype(object).map(
        lambda cell: "" if pd.isna(cell) else format_grid_value(cell)
    )
    if "mcse" in table and len(table):
        formatted[["value", "mcse"]] = [
            text.format_with_mcse(*pair) for pair in table[["value", "mcse"]].to_numpy()
        ]
    if "conf_low" in table and "mcse" not in table:
        keys = [key for key in ("group", "term") if key in table]
        for _, rows in table.groupby(keys, sort=False, dropna=False) if keys else [(None, table)]:
            rounding = build_rounding(rows)
            for name in ("estimate", "std_error", "conf_low", "conf_high"):
                formatted.loc[rows.index, name] = rows[name].map(rounding.format_value)
            for name in filter(lambda name: name.endswith(RATIO_SUFFIXES), table.columns):
                formatted.loc[rows.index, name] = rows[name].map(rounding.format_ratio)
    # In a study's summary, a column with one of these names is a grid key.
    for name in () if "mcse" in table else table.columns.intersection(list(_FORMATTERS)):
        texts = table[name].map(_FORMATTERS[name], na_action="ignore")
        formatted[name] = texts.astype(object).fillna("")
    return formatted


def _list_cells(table: pd.DataFrame) -> tuple[list[list[str]], list[bool]]:
    """Return the rounded rows, header first, and whether each column is numeric."""
    rows = [list(table.columns), *round_table(table).to_numpy().tolist()]
    return rows, [dtype.kind in "iuf" for dtype in table.dtypes]


def format_pipe_table(rows: Sequence[Sequence[str]], is_numeric: Sequence[bool]) -> str:
    """Return Markdown for `rows`, of which the first is the header."""

    def escape_markdown(cell: str) -> str:
        cell = text.escape_control_characters(cell)
        cell = re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell)
        return re.sub(r"<(?![\s\d])", "&lt;", cell.replace("&", "&amp;"))

    header, *body = ([*map(escape_markdown, row)] for row in rows)
    delimiter_row = ["---:" if align_right else "---" for align_right in is_numeric]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, delimiter_row, *body))


def format_markdown(table: pd.DataFrame) -> str:
    """Return a rounded pipe table."""
    return format_pipe_table(*_list_cells(table))


def escape_latex_rows(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    return [[latex.escape_latex(text.escape_control_characters(c)) for c in row] for row in rows]


def format_latex(table: pd.DataFrame) -> str:
    """Return a rounded `tabular` environment that needs no LaTeX package."""
    rows, is_numeric = _list_cells(table)
    header, *body = escape_latex_rows(rows)
    alignments = "".join("r" if align_right else "l" for align_right in is_numeric)
    return latex.format_tabular([header], body, alignments)


EXPORTS = {
    "csv": format_csv,
    "json": format_json,
    "markdown": format_markdown,
    "latex": format_latex,
}
