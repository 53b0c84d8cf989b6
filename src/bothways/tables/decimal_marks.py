"""The decimal mark of a text column. Only columns that are read as numbers are evidence."""

from collections.abc import Iterable

from bothways.tables.number_formats import CURRENCY
from bothways.tables.text_columns import CellError, TextColumn

_OPTION_HINT = 'Give the decimal mark, as in --decimal "," or decimal=",".'


def select_decimal_mark(
    column: TextColumn, other_columns: Iterable[TextColumn], delimiter: str
) -> tuple[str, bool]:
    """Return the mark of `column`, and whether it rests on the convention of `delimiter` alone.

    Raises CellError if the numbers are ambiguous, or contradict those of `other_columns`.
    """
    others = list(other_columns)
    if column.sampled_mark == "," and any(other.sampled_mark == "." for other in others):
        raise CellError(
            column.match_rows(","),
            'does not use the decimal mark "." of the other numbers. Use one mark throughout or, '
            "if the column holds labels, write C({name}).",
        )
    is_plain_csv = delimiter == "," and all(
        each.plain_numbers is not None or each.sampled_mark != "," for each in others
    )
    if is_plain_csv and column.plain_numbers is not None:
        return ".", False
    if column.shown_mark or not column.has_separator:
        return column.shown_mark or ".", False
    separator, is_in_every_number = column.find_ambiguous_separator()
    marks = {other.shown_mark for other in others} - {None}
    if len(marks) == 1 and (delimiter, separator, marks) != (",", ".", {","}):
        return str(marks.pop()), False
    if not marks and delimiter == ",":
        return ".", separator == ","
    # A thousands separator would be absent from small values, and prices have no three decimals.
    is_usual = separator == ("," if delimiter == ";" else ".")
    if not marks and is_usual and is_in_every_number and not column.match_rows(CURRENCY).any():
        return separator, True
    raise CellError(
        column.match_rows(rf"\d[{separator}]\d"),
        f'is ambiguous: "{separator}" could be a decimal mark or a thousands separator. '
        f"{_OPTION_HINT}",
    )
