"""Build the document that presents a study's results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError, format_count, format_list
from bothways.report import text
from bothways.report.document import BulletList, Heading, Paragraph, Part, Table
from bothways.report.metadata import Metadata

HEADLINE_MEASURES = ("bias", "empirical_se", "mse", "coverage", "width", "power")
_MAX_ROWS = 60
_MAX_FAILURES = 12


@dataclass
class StudyView:
    """The tables and metadata that a study's text, figures and report are rendered from.

    The functions read the replicates, and are called only by the figures that need them.
    `detect_true_nulls` returns a mask of the rows of power. `targets` holds the ideal values of the
    user's measures, or NaN.
    """

    summary: pd.DataFrame
    failures: pd.DataFrame
    worst: pd.DataFrame
    metadata: Metadata
    notes: Sequence[str]
    build_estimates: Callable[[], pd.DataFrame]
    build_rank_table: Callable[[], pd.DataFrame]
    detect_true_nulls: Callable[[], Array]
    targets: Mapping[str, float] = frozendict()
    is_stress_test: bool = False

    def __post_init__(self) -> None:
        self.summary = disambiguate_columns(self.summary, self.grid_keys)

    @property
    def title(self) -> str:
        kind = "Simulation" if self.metadata.reps else "Exact"
        return "Stress test" if self.is_stress_test else f"{kind} study of {self.metadata.scenario}"

    @property
    def grid_keys(self) -> list[str]:
        return list_grid_keys(self.summary)

    @property
    def cell_count(self) -> int:
        return len(self.summary[self.grid_keys].drop_duplicates()) if self.grid_keys else 1

    @property
    def size_description(self) -> str:
        """The numbers of cells and replicates, as a phrase."""
        cell_text, reps = format_count(self.cell_count, "cell"), self.metadata.reps
        if reps is None:
            return f"{cell_text}, each enumerated exactly"
        replicate_text = format_count(reps[1], "replicate")
        return (
            f"{cell_text} of {reps[0]:,} to {replicate_text}"
            if reps[0] < reps[1]
            else f"{cell_text} of {replicate_text}"
        )


def list_grid_keys(summary: pd.DataFrame) -> list[str]:
    """Return the names of the grid columns, which precede `term`."""
    return list(summary.columns[: summary.columns.get_loc("term")])


def select_cells(table: pd.DataFrame, where: Any) -> pd.DataFrame:
    """Return the rows whose grid values are in `where`, a mapping to a value or a list of them."""
    if where is not None and not isinstance(where, Mapping):
        raise InputError(f'where must be like {{"n": 20}} or {{"n": [20, 50]}}, not {where!r}.')
    for key, values in (where or {}).items():
        checks.validate_choice("grid key", key, list_grid_keys(table))
        codes, levels = pd.factorize(table[key], use_na_sentinel=False)
        labels = list(map(format_grid_value, levels))
        selected = list(map(format_grid_value, checks.convert_to_list(values) or [None]))
        for label in (label for label in selected if label not in labels):
            raise InputError(f"no cell has {key}={label}. The values are {format_list(labels)}.")
        table = table[np.isin(labels, selected)[codes]]
    return table


def select_summary_rows(
    summary: pd.DataFrame, measures: Sequence[str], terms: Any, methods: Any, where: Any = None
) -> pd.DataFrame:
    """Return the rows of `measures`, `terms` and `methods`, in their order. None selects all."""
    summary = select_cells(summary, where)
    available_measures = set(summary["measure"])
    for name in (name for name in measures if name not in available_measures):
        raise InputError(
            f'the measure "{name}" cannot be computed from these results. Check that truth is set '
            "and that the methods return the values that it needs."
        )
    for key, names in (("measure", measures), ("method", methods), ("term", terms)):
        if names := checks.convert_to_list(names):
            available = list(summary[key].unique())
            names = dict.fromkeys(checks.validate_choice(key, name, available) for name in names)
            summary = pd.concat([summary[summary[key] == name] for name in names])
    return summary


def format_grid_value(value: object) -> str:
    """Format a grid value, omitting floating-point rounding error."""
    if not isinstance(value, float):
        return str(value)
    if value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    is_short_decimal = f"{value:.10g}" == f"{value:.13g}"  # 0.9999999, but not 1/3
    return f"{value:.{10 if is_short_decimal else 6}g}"


def disambiguate_columns(table: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """Replace values by their `repr` in each grid column where two values format alike."""
    table = table.copy(deep=False)
    for key in keys:
        values = table[key].unique().tolist()
        if len(set(map(format_grid_value, values))) < len(values):
            table[key] = table[key].map(repr)
    return table


def build_overview(view: StudyView) -> list[Part]:
    """Build the document that printing the results displays."""
    if view.is_stress_test:
        return [Heading(view.title, 1), *build_stress_section(view)]
    metadata = view.metadata
    seed_text = "" if metadata.reps is None or metadata.seed is None else f", seed {metadata.seed}"
    introduction = f"{view.size_description}{seed_text}. {metadata.interval_name}s."
    return [
        Heading(view.title, 1),
        Paragraph(introduction),
        *build_performance_section(view),
        *build_closing_sections(view),
    ]


def build_performance_section(view: StudyView, max_rows: int = _MAX_ROWS) -> list[Part]:
    """Tabulate HEADLINE_MEASURES by cell, or as ranges if that needs more than `max_rows` rows."""
    summary = view.summary
    available_measures = set(summary["measure"])
    measures = [name for name in HEADLINE_MEASURES if name in available_measures]
    measures = (
        measures
        if "bias" in available_measures or "mean" not in available_measures
        else ["mean", *measures]
    )
    if summary.loc[summary["measure"] == "failure_rate", "value"].any():
        measures.append("failure_rate")
    if not view.metadata.has_test:
        measures = [name for name in measures if name != "power"]
    parts: list[Part] = []
    show_each_cell = view.cell_count * len(view.metadata.methods) <= max_rows
    for term, rows in summary[summary["measure"].isin(measures)].groupby("term", sort=False):
        build_table = _build_cell_table if show_each_cell else _build_range_table
        parts.append(Heading(str(term) or "(no term)", 3))
        for measure_group in (measures[:3], measures[3:]) if len(measures) > 4 else (measures,):
            group_rows = rows[rows["measure"].isin(measure_group)]
            parts += [build_table(group_rows, view, measure_group)] if len(group_rows) else []
    footnote = "The summary table has every measure in full."
    if not show_each_cell:
        footnote = f"Each entry is the range over the cells. {footnote}"
    elif view.metadata.reps is not None:
        footnote = f"Monte Carlo SEs are in brackets. {footnote}"
    if "failure_rate" in measures and view.metadata.reps is not None:
        footnote += (
            " failure_rate counts the replicates without an estimate or without an interval; "
            "coverage and width exclude them."
        )
    return [*parts, Paragraph(footnote)]


def _build_cell_table(rows: pd.DataFrame, view: StudyView, measures: list[str]) -> Table:
    keys = [*view.grid_keys, "method"]
    entries_by_row: dict[tuple[str, ...], dict[str, str]] = {}
    for _, *key, measure, value, mcse in rows[[*keys, "measure", "value", "mcse"]].itertuples():
        value_text, mcse_text = text.format_with_mcse(value, mcse)
        entry = entries_by_row.setdefault(
            tuple(map(format_grid_value, key)), dict.fromkeys(measures, "")
        )
        entry[measure] = value_text if view.metadata.reps is None else f"{value_text} ({mcse_text})"
    table_rows = [[*key, *entry.values()] for key, entry in entries_by_row.items()]
    return Table(
        [*keys, *measures],
        table_rows,
        len(keys),
        [view.metadata.schools[key[-1]] for key in entries_by_row],
    )


def _build_range_table(rows: pd.DataFrame, view: StudyView, measures: list[str]) -> Table:
    """Levels get separate rows, since a range over them would hide undercoverage."""
    keys = ["level"] * bool(view.metadata.levels) + ["method"]
    extremes = rows.groupby([*keys, "measure"], sort=False)["value"].agg(["min", "max"]).round(14)
    entries = extremes.map(text.format_significant).agg(" to ".join, axis=1)
    row_keys = list(rows[keys].drop_duplicates().itertuples(index=False))
    table_rows = [
        [*map(format_grid_value, key), *(entries.get((*key, name), "") for name in measures)]
        for key in row_keys
    ]
    schools = [view.metadata.schools[key[-1]] for key in row_keys]
    return Table([*keys, *measures], table_rows, len(keys), schools)


def format_failures(failures: pd.DataFrame) -> list[str]:
    """Describe the most frequent errors and warnings, aggregated over the cells."""
    amount_column = failures.columns[-2]  # the count, or the probability
    totals = failures.groupby(["method", "message"], sort=False)[amount_column].agg(
        ["sum", "max", "size"]
    )
    totals = totals.sort_values("sum", ascending=False, kind="stable")
    lines = []
    for (method, message), total, maximum, cell_count in totals.head(_MAX_FAILURES).itertuples():
        frequency_text = (
            format_count(total, "replicate")
            if amount_column == "count"
            else f"with probability up to {maximum:.3g}"
        )
        lines.append(f"{method}, {frequency_text} in {format_count(cell_count, 'cell')}: {message}")
    if len(totals) > _MAX_FAILURES:
        lines.append(
            f"The failures table has {format_count(len(totals) - _MAX_FAILURES, 'more message')}."
        )
    return lines


def build_closing_sections(view: StudyView) -> list[Part]:
    """Build the sections for failures and notes, omitting empty ones."""
    sections = {
        "Failures and cautions": format_failures(view.failures),
        "Notes": view.notes,
    }
    return [
        part
        for title, items in sections.items()
        if items
        for part in (Heading(title), BulletList(items))
    ]


def build_stress_section(view: StudyView) -> list[Part]:
    """Tabulate each method's coverage, by stress world or over all p, with its minimum."""
    metadata, summary = view.metadata, view.summary
    parts: list[Part] = [
        Paragraph(f"Coverage (%) of the {metadata.interval_name}s, {metadata.scenario}.")
    ]
    keys = [*view.worst.columns[:-4], "term"]
    for (*group, term), worst in view.worst.groupby(keys, sort=False):
        rows = summary[summary["term"] == term]
        if group:
            rows = rows[rows[keys[0]] == group[0]]
        coverage = rows[rows["measure"] == "coverage"]
        table_rows, methods = [], list(worst["method"])
        if "world" in summary:
            coverage_by_world = 100 * coverage.pivot(
                index="method", columns="world", values="value"
            )
            worlds = list(coverage["world"].unique())
            header = ["method", *worlds, "worst"]
            for row in worst.itertuples():
                values = [*coverage_by_world.loc[row.method, worlds], 100 * row.coverage]
                table_rows.append([row.method, *(text.format_fixed(value, 1) for value in values)])
        else:
            means = rows.groupby(["method", "measure"])["value"].mean()
            header = ["method", "mean", "worst", "where", "mean width"]
            for row in worst.itertuples():
                percentages = (
                    text.format_fixed(100 * v, 2)
                    for v in (means[row.method, "coverage"], row.coverage)
                )
                location = row.where if isinstance(row.where, str) else f"p={row.where:.4g}"
                width = text.format_significant(means.get((row.method, "width"), float("nan")))
                table_rows.append([row.method, *percentages, location, width])
        title = f"{term}, {keys[0]} = {group[0]}" if group else term
        parts += [
            Heading(title, 3),
            Table(header, table_rows, schools=[metadata.schools[k] for k in methods]),
        ]
    return parts + build_closing_sections(view)
