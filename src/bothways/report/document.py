"""A document as a list of parts, independent of output format, and its plain-text renderer."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

lazy from rich.cells import cell_len, chop_cells

from bothways.report.text import escape_control_characters

LINE_WIDTH = 80


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Paragraph:
    """`lead` is an optional heading: bold in HTML, and on a separate line in plain text."""

    text: str
    lead: str = ""


@dataclass(frozen=True)
class Statement:
    """A `headline`, followed by (label, text) `entries` and by a paragraph of `detail`."""

    headline: str
    entries: Sequence[tuple[str, str]]
    detail: str


@dataclass(frozen=True)
class BulletList:
    items: Sequence[str]


@dataclass(frozen=True)
class Table:
    """A table whose first `key_column_count` columns identify the row; the rest are numbers.

    `schools` selects each row's colour in HTML. `interval_bars` are ASCII interval bars, appended
    to the rows in plain text if they fit in LINE_WIDTH. `sections` maps a row's index to the
    heading above it.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    key_column_count: int = 1
    schools: Sequence[str] = ()
    interval_bars: Sequence[str] = ()
    sections: Mapping[int, str] = frozendict()


@dataclass(frozen=True)
class Image:
    png: bytes
    caption: str


type Part = Heading | Paragraph | Statement | BulletList | Table | Image


def render_text(parts: Sequence[Part]) -> str:
    """Render `parts` as plain text of at most LINE_WIDTH columns."""
    lines: list[str] = []
    previous_part: Part | None = None
    for part in parts:
        if lines and not isinstance(previous_part, Heading):
            lines.append("")
        if isinstance(part, Heading):
            lines += _wrap_text(part.text)
            if part.level < 3:
                lines.append("=-"[part.level - 1] * min(LINE_WIDTH, len(lines[-1])))
        elif isinstance(part, Paragraph):
            lines += (
                _wrap_text(part.lead) + _wrap_text(part.text, "  ", "  ")
                if part.lead
                else _wrap_text(part.text)
            )
        elif isinstance(part, Statement):
            lines += _wrap_text(part.headline)
            for label, entry in part.entries:
                lines += _wrap_text(entry, f"  {label:13}", " " * 15)
            lines += _wrap_text(part.detail, "  ", "  ") if part.detail else []
        elif isinstance(part, BulletList):
            lines += [line for item in part.items for line in _wrap_text(item, "- ", "  ")]
        elif isinstance(part, Table):
            lines += _render_table(part)
        previous_part = part
    return "\n".join(line.rstrip() for line in lines)


def _wrap_text(text: str, initial_indent: str = "", subsequent_indent: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(
        LINE_WIDTH, initial_indent, subsequent_indent, break_on_hyphens=False
    )
    return wrapper.wrap(escape_control_characters(text)) or [""]


def _render_table(table: Table) -> list[str]:
    """Render `table`, split into blocks that repeat the key columns if it exceeds LINE_WIDTH."""
    rows = [
        [escape_control_characters(cell) for cell in row] for row in (table.header, *table.rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*rows)]
    max_key_width = LINE_WIDTH - 2 - max(widths[table.key_column_count :], default=0)
    while (
        sum(widths[: table.key_column_count]) + 2 * table.key_column_count > max_key_width
        and max(widths[: table.key_column_count]) > 4
    ):
        widths[widths.index(max(widths[: table.key_column_count]))] -= 1
    blocks: list[list[int]] = [[]]
    for column in range(table.key_column_count, len(widths)):
        if (
            blocks[-1]
            and sum(widths[i] + 2 for i in (*range(table.key_column_count), *blocks[-1], column))
            > LINE_WIDTH
        ):
            blocks.append([])
        blocks[-1].append(column)
    lines: list[str] = []
    for block in blocks:
        if lines:
            lines.append("")
        interval_bars = "", *(table.interval_bars or [""] * len(rows))
        for row_index, (row, interval_bar) in enumerate(zip(rows, interval_bars), -1):
            if row_index in table.sections:
                lines += _wrap_text(table.sections[row_index], " ", " ")
            wrapped_keys = [
                chop_cells(row[i], max(2, widths[i])) or [""] for i in range(table.key_column_count)
            ]
            for line_index in range(max(map(len, wrapped_keys), default=1)):
                cells = [
                    key_lines[line_index] if line_index < len(key_lines) else ""
                    for key_lines in wrapped_keys
                ]
                line = "".join(
                    f"  {cell}{' ' * (widths[i] - cell_len(cell))}" for i, cell in enumerate(cells)
                )
                if not line_index:
                    line += "".join(
                        f"  {' ' * (widths[i] - cell_len(row[i]))}{row[i]}" for i in block
                    )
                    if len(blocks) == 1 and cell_len(line) + 2 + len(interval_bar) <= LINE_WIDTH:
                        line += f"  {interval_bar}"
                lines.append(line)
    return lines
