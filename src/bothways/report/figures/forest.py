"""Forest plots: each method's estimate and interval."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from bothways.core.data import Array
from bothways.core.estimates import is_failure
from bothways.models.base import Estimand
from bothways.report.comparison_view import ComparisonView
from bothways.report.figures.canvas import (
    GREY,
    TRUTH_STYLE,
    NotebookFigure,
    add_legend,
    add_school_legend,
    build_method_styles,
    build_ratio_locator,
    create_panels,
    escape_label,
    label_ticks_as_ratios,
)
from bothways.report.html import COLOURS


def _draw_intervals(
    axes: Axes, rows: pd.DataFrame, y_positions: Array, estimand: Estimand, markers: Sequence[str]
) -> None:
    """Draw one interval per row. A hollow marker is a caution, and an arrow an infinite limit."""
    is_ratio = estimand.is_ratio
    values = rows[["conf_low", "estimate", "conf_high"]].to_numpy()
    scaled = np.log(values) if is_ratio else values
    finite = scaled[np.isfinite(scaled)]
    low, high = (finite.min(), finite.max()) if finite.size else (-1, 1)
    null = 0 if estimand.has_default_test else np.nan
    if low - (high - low) / 2 < null < high + (high - low) / 2:
        low, high = min(low, null), max(high, null)
        axes.axvline(estimand.null, color=GREY, linewidth=0.8, zorder=0)
    padding = 0.07 * (high - low) or 0.1 * abs(low) or 0.1
    clipped = np.clip(scaled, low - 0.7 * padding, high + 0.7 * padding)
    clipped, axis_limits = (
        np.exp(array) if is_ratio else array
        for array in (clipped, np.array([low - padding, high + padding]))
    )
    for row, y, (left, estimate, right), unclipped, marker in zip(
        rows.itertuples(), y_positions, clipped, scaled, markers
    ):
        colour = COLOURS[row.school]
        if is_failure(row.status):
            axes.text(
                0.5,
                y,
                "no answer",
                transform=axes.get_yaxis_transform(),
                ha="center",
                va="center",
                color=GREY,
                fontsize=8,
            )
            continue
        axes.plot(
            [left, right],
            [y, y],
            color=colour,
            linewidth=2.6 if row.primary else 1.4,
            solid_capstyle="butt",
        )
        axes.plot(
            estimate if np.isfinite(unclipped[1]) else np.nan,
            y,
            marker,
            color=colour,
            markersize=5.5,
            markerfacecolor=colour if row.status == "ok" else "white",
        )
        for limit, x, arrow in ((unclipped[0], left, "<"), (unclipped[2], right, ">")):
            if np.isinf(limit):
                axes.plot(x, y, arrow, color=colour, markersize=5)
    if is_ratio:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(build_ratio_locator((high - low) / np.log(10)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:.8g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlim(*axis_limits)


def label_estimate_axis(axes: Axes, view: ComparisonView, term: str) -> None:
    """Name the quantity on the x axis. A coefficient on a log scale is read as its exponential."""
    axes.set_xlabel(escape_label(view.quantity_names.get(term, view.quantity_name)))
    if term in view.exponential_scales:
        label_ticks_as_ratios(axes)


def draw_by_term(
    view: ComparisonView, terms: Sequence[str], truth: Mapping[str, float]
) -> NotebookFigure:
    method_count = len(view.metadata.methods)
    title = f"{view.title}: {view.metadata.interval_name}s"
    figure, panels = create_panels(terms, title, (2.9, 0.55 + 0.22 * method_count), sharey=True)
    for axes, term in zip(panels, terms):
        rows = view.table[view.table["term"] == term]
        _draw_intervals(
            axes, rows, np.arange(method_count), view.model.estimand, "o" * method_count
        )
        axes.set_yticks(
            range(method_count),
            [
                escape_label(f"{method} *" if is_primary else method, 30)
                for method, is_primary in zip(rows["method"], rows["primary"])
            ],
        )
        axes.set_ylim(method_count - 0.4, -0.6)
        if term in truth:
            axes.axvline(truth[term], **TRUTH_STYLE)
        label_estimate_axis(axes, view, term)
    extra_entries: dict[str, Any] = {"truth": TRUTH_STYLE} if truth else {}
    if view.table["primary"].any():
        extra_entries["* primary"] = {"color": GREY, "linewidth": 2.6}
    if view.table["status"].str.startswith("caution").any():
        extra_entries["caution"] = {"color": GREY, "marker": "o", "markerfacecolor": "white"}
    add_school_legend(figure, list(view.table["school"]), **extra_entries)
    return figure


def draw_by_group(view: ComparisonView) -> NotebookFigure:
    styles, method_count = build_method_styles(view.metadata.schools), len(view.metadata.methods)
    rows = view.table.head(40 * method_count)
    groups, group_count = (
        rows["group"].iloc[::method_count],
        len(view.table) // method_count + view.omitted_group_count,
    )
    title = f"{view.title}: {view.metadata.interval_name}s"
    if group_count > len(groups):
        title += f" (the first {len(groups)})"
    figure, (axes,) = create_panels(
        [""], title, (5.5, 0.5 + len(groups) * (0.12 + 0.1 * method_count))
    )
    row_indices = np.arange(len(rows))
    y_positions = (
        row_indices // method_count
        + (row_indices % method_count - (method_count - 1) / 2) * 0.75 / method_count
    )
    _draw_intervals(
        axes,
        rows,
        y_positions,
        view.model.estimand,
        [styles[method]["marker"] for method in rows["method"]],
    )
    axes.set_yticks(range(len(groups)), [escape_label(group, 30) for group in groups])
    axes.set_xlabel(escape_label(view.quantity_name))
    axes.set_ylim(len(groups) - 0.45, -0.55)
    add_legend(figure, {method: style | {"linestyle": "-"} for method, style in styles.items()})
    return figure
