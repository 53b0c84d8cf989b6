"""Counts from fractions on the command line, or from the named columns of a file."""

import re
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from bothways.core.errors import InputError
from bothways.report.progress import print_notice
from bothways.tables.source import open_table

_FORMS = {1: "fractions", 2: "pairs of fractions", 4: "four counts"}  # by arguments in a group


def read_counts(
    arguments: tuple[str, ...],
    columns: dict[str, str | None],
    group_column: str | None,
    reader_options: dict[str, Any],
    example: str,
) -> tuple[Any, Any]:
    """Return the counts for each key of `columns`, and the group labels (None for one group).

    `columns` maps each option, such as "trials", to the column that it names, or to None.
    `example` is one group's arguments, whose form the given `arguments` must repeat.
    """
    for argument in arguments:
        if argument.startswith("--"):
            raise InputError(f'unknown option "{argument}". See --help.')
    if any(columns.values()) or (len(arguments) == 1 and _is_path(arguments[0])):
        if len(arguments) != 1:
            raise InputError("with named columns, give one file and no counts.")
        names = [name or option for option, name in columns.items()]
        return _read_count_columns(arguments[0], names, group_column, reader_options)
    arguments_per_group = len(example.split())
    parts_per_argument = len(columns) // arguments_per_group
    hint = f"{_FORMS[arguments_per_group]}, as in {example}"
    if not arguments or len(arguments) % arguments_per_group:
        raise InputError(f"give {hint}, or a file.")
    form = "/".join(list(columns)[:2])
    counts = []
    for argument in arguments:
        if len(parts := _parse_numbers(argument)) != parts_per_argument:
            if parts_per_argument == 1:
                raise InputError(f'"{argument}" is not a count. Give {hint}.')
            raise InputError(f'"{argument}" is not a fraction. Write {form}, as in {example}.')
        counts += parts
    if len(arguments) == arguments_per_group:
        return counts, None
    separator = " vs " if parts_per_argument > 1 else " "
    labels = list(map(separator.join, batched(arguments, arguments_per_group, strict=True)))
    return [counts[index :: len(columns)] for index in range(len(columns))], labels


def _is_path(text: str) -> bool:
    return text == "-" or Path(text).suffix[1:2].isalpha() or Path(text).is_file()


def _parse_numbers(text: str) -> list[float]:
    """Return the numbers in text such as 3/25, 1,100/1,000,000 or 1e9, or none if it is invalid."""
    parts = [re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", part) for part in text.split("/")]
    try:
        return list(map(float, parts))
    except ValueError:
        return []


def _read_count_columns(
    path: str, names: list[str], group_column: str | None, reader_options: dict[str, Any]
) -> tuple[Any, Any]:
    """Return the columns `names`, and labels from `group_column` or else from the row numbers."""
    required_columns = names if group_column is None else [*names, group_column]
    table = open_table(path, required_columns, **reader_options)
    table.declare_numeric_columns(names)
    counts = [table.parse_numbers(name) for name in names]
    for note in table.notes + table.build_column_notes(suspects_codes=False):
        print_notice(note)
    for name, column in zip(names, counts):
        for row_index in np.flatnonzero(np.isnan(column)).tolist():
            raise InputError(
                f"{table.format_location(name, row_index)}: the count is missing. "
                "Fill it in or remove the row."
            )
    if group_column is None and "group" not in table.column_names:
        return counts, [table.format_row(row_index) for row_index in range(len(table))]
    name = "group" if group_column is None else group_column
    labels = table.get_text_column(name).column
    labels = table.parse_labels(name) if name in table.value_labels else labels
    return counts, labels.astype("string").fillna("").str.strip().astype(str)
