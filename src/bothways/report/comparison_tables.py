"""The tables of a comparison: methods, claims, evidence, priors and variance components."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bothways.core.data import Array
from bothways.core.errors import format_count, format_list
from bothways.report import text
from bothways.report.comparison_view import (
    RATIO_SUFFIXES,
    ComparisonView,
    MethodRow,
    Panel,
    build_rounding,
)
from bothways.report.document import (
    Heading,
    Part,
    Table,
)

_INTERVAL_PLOT_WIDTH = 13


def _list_statuses(view: ComparisonView) -> list[str]:
    statuses = (row.status for panel in view.panels for row in panel.rows)
    return [status for status in dict.fromkeys(statuses) if status != "ok"]


def build_method_parts(view: ComparisonView) -> list[Part]:
    parts, statuses = list[Part](), _list_statuses(view)
    previous_name = ""
    for panel in view.panels:
        name = panel.interval_name or view.metadata.interval_name
        legend = f": {name}s by method (* primary)" * (name != previous_name)
        previous_name = name
        parts += [Heading(panel.title + legend, 3), _build_estimate_table(panel, view, statuses)]
    return parts


def build_method_matrix(view: ComparisonView) -> list[Part]:
    """Return a row for each method, with its limits for each term."""
    statuses, panels = _list_statuses(view), view.panels
    order, sections = _group_by_assumption(panels[0].rows)
    lines = []
    for index in order:
        rows = [panel.rows[index] for panel in panels]
        equals = rows[0].equals if len({row.equals for row in rows}) == 1 else ""
        cells = [_label_method(rows[0]._replace(equals=equals, status="ok"), view, statuses)]
        for panel, row in zip(panels, rows):
            rounding = panel.rounding
            format_limit = (
                rounding.format_exponential if panel.scale_name else rounding.format_value
            )
            cells.append(
                (
                    "none"
                    if np.isnan(row.values[2])
                    else " to ".join(map(format_limit, row.values[2:4]))
                )
                + _mark_status(row, statuses)
            )
        lines.append(cells)
    scales = format_list(dict.fromkeys(panel.scale_name for panel in panels))
    title = f"{view.metadata.interval_name}s{scales and f' for the {scales}'} by method (* primary)"
    schools = [panels[0].rows[index].school for index in order]
    header = ["method", *(panel.title for panel in panels)]
    return [Heading(title, 3), Table(header, lines, schools=schools, sections=sections)]


def build_primary_parts(view: ComparisonView, max_rows: int) -> list[Part]:
    """Return the primary's estimate and limits for each of the first `max_rows` terms."""
    rows = []
    for panel in view.panels[:max_rows]:
        row = next(row for row in panel.rows if row.label == view.primary_label)
        estimate, _, low, high = map(panel.rounding.format_value, row.values[:4])
        mark = "" if row.status == "ok" else f" [{row.status.partition(':')[0]}]"
        rows.append([panel.title + mark, estimate, f"{low} to {high}"])
    title = f"Results by {view.primary_label}"
    title += f", for the first {max_rows} of {len(view.panels)}" * (len(view.panels) > max_rows)
    return [Heading(title, 3), Table(["term", "estimate", view.metadata.interval_name], rows)]


def _group_by_assumption(rows: Sequence[MethodRow]) -> tuple[list[int], dict[int, str]]:
    """Return the order of `rows`, and each assumption by the position of its first row."""
    assumptions = [row.assumption for row in rows]
    order = sorted(range(len(rows)), key=lambda index: assumptions.index(assumptions[index]))
    ordered = [assumptions[index] for index in order]
    return order, {ordered.index(heading): heading for heading in ordered if heading}


def _mark_status(row: MethodRow, statuses: list[str]) -> str:
    return "" if row.status == "ok" else f" [{statuses.index(row.status) + 1}]"


def _label_method(row: MethodRow, view: ComparisonView, statuses: list[str]) -> str:
    star, equals = " *" * (row.label == view.primary_label), row.equals and f" = {row.equals}"
    return f"{row.label}{star}{equals}{_mark_status(row, statuses)}"


def build_footnotes(view: ComparisonView) -> list[str]:
    footnotes = [f"[{i}] {status}" for i, status in enumerate(_list_statuses(view), 1)]
    if view.omitted_group_count:
        omitted = format_count(view.omitted_group_count, "more group")
        footnotes.append(f"The table, and any export, has {omitted}.")
    return footnotes


def build_sensitivity_parts(view: ComparisonView) -> list[Part]:
    if view.sensitivity is None:
        return []
    return [
        Heading("How far the prior moves the answer", 3),
        build_sensitivity_table(view.sensitivity),
    ]


def build_sensitivity_table(sensitivity: pd.DataFrame) -> Table:
    """If every term is a log ratio, show the ratios."""
    keys, rows = [key for key in ("group", "term") if key in sensitivity], []
    ratios = sensitivity.filter(regex=f"{RATIO_SUFFIXES[0]}$")
    shows_ratios = not ratios.empty and ratios.notna().all(axis=None)
    for _, group in sensitivity.groupby(keys, sort=False) if keys else [(None, sensitivity)]:
        rounding = build_rounding(group)
        format_value = rounding.format_exponential if shows_ratios else rounding.format_value
        values = group[["estimate", "conf_low", "conf_high"]].map(format_value)
        rows += group[[*keys, "prior"]].astype(str).join(values).to_numpy().tolist()
    name = "estimate" if ratios.empty else ratios.columns[0].replace("_", " ")
    name = name if shows_ratios or ratios.empty else f"log {name.removesuffix(' ratio')}"
    return Table([*keys, "prior", name, "low", "high"], rows, len(keys) + 1)


def build_evidence_table(evidence: pd.DataFrame) -> Table:
    keys = [key for key in ("group", "term", "method") if key in evidence]
    rows = [
        [
            *(str(row[key]) for key in keys),
            text.format_p_value(row["p_value"]),
            text.format_bayes_factor(row["bayes_factor"]),
            " to ".join(
                dict.fromkeys(
                    text.format_bayes_factor(row[f"bayes_factor_{k}"]) for k in ("low", "high")
                )
            ),
            text.format_significant(row["tipping_sd"]),
            row["prior"],
        ]
        for row in evidence.to_dict("records")
    ]
    return Table([*keys, "p", "BF10", "range", "tipping SD", "prior"], rows, len(keys))


def build_variance_parts(view: ComparisonView) -> list[Part]:
    if view.variance_components is None:
        return []
    rows = []
    for component, by_method in view.variance_components.groupby("component", sort=False):
        values = by_method[["estimate", "conf_low", "conf_high"]]
        cells = values.map(lambda value: text.format_significant(value) if value else "0")
        rows.append([str(component), *(f"{a} ({b} to {c})" for a, b, c in cells.to_numpy())])
    return [
        Heading(f"Variance components and {100 * view.metadata.level:g}% intervals", 3),
        Table(["component", "reml (profile likelihood)", "bayes (posterior median)"], rows),
    ]


def build_claim_table(claims: pd.DataFrame) -> Table:
    keys = list(claims.columns[:-3])
    rows = [
        [
            *map(str, labels),
            "yes" if supported else "no",
            "" if np.isnan(probability) else text.format_probability(probability),
            "" if np.isnan(p_value) else text.format_p_value(p_value),
        ]
        for *labels, supported, probability, p_value in claims.itertuples(index=False)
    ]
    return Table([*keys, "supported", "probability", "p"], rows, len(keys))


def _build_estimate_table(panel: Panel, view: ComparisonView, statuses: list[str]) -> Table:
    """Group the rows by assumption. A coefficient on a log scale is led by its exponential."""
    order, sections = _group_by_assumption(panel.rows)
    rows = [panel.rows[index] for index in order]
    rounding, estimand = panel.rounding, view.model.estimand
    estimate, se, low, high, p_value = np.array([row.values for row in rows]).T
    p_values = ["" if np.isnan(p) else text.format_p_value(p) for p in p_value]
    p_column = {"p": p_values} if any(p_values) else {}

    def format_columns(format_value: Callable[[float], str], **columns: Array) -> dict[str, Any]:
        return {name: list(map(format_value, values)) for name, values in columns.items()}

    if panel.scale_name:
        logs = {panel.scale_name: estimate, "low": low, "high": high}
        columns = format_columns(rounding.format_exponential, **logs) | p_column
        columns |= format_columns(rounding.format_value, **{estimand.scale: estimate, "SE": se})
    else:
        columns = format_columns(
            rounding.format_value, estimate=estimate, SE=se, low=low, high=high
        )
        columns |= p_column
    labels = [_label_method(row, view, statuses) for row in rows]
    limits = np.column_stack([low, estimate, high])
    return Table(
        ["method", *columns],
        list(zip(labels, *columns.values())),
        schools=[row.school for row in rows],
        interval_bars=_draw_text_intervals(limits, rounding.is_ratio),
        sections=sections,
    )


def _draw_text_intervals(values: Array, is_ratio: bool) -> list[str]:
    """Return each row of (low, estimate, high) as a fixed-width text plot, on a common axis."""
    with np.errstate(all="ignore"):
        values = np.log(values) if is_ratio else values
    finite = values[np.isfinite(values)]
    if not finite.size or np.ptp(finite) == 0:
        return []
    positions = np.clip((values - finite.min()) / np.ptp(finite), 0, 1) * (_INTERVAL_PLOT_WIDTH - 1)
    lines = []
    for low, estimate, high in positions.round():
        characters = [
            "o" if i == estimate else "-" if low <= i <= high else " "
            for i in range(_INTERVAL_PLOT_WIDTH)
        ]
        lines.append("".join(characters) if np.isfinite(low) else " " * _INTERVAL_PLOT_WIDTH)
    return lines
