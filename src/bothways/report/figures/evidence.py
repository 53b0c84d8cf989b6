"""The Bayes factor against the scale of its prior."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, NullLocator

from bothways.core.errors import InputError
from bothways.report.comparison_view import ComparisonView
from bothways.report.figures.canvas import (
    REFERENCE_LINE_STYLE,
    NotebookFigure,
    add_legend,
    build_method_styles,
    create_panels,
    escape_label,
    label_left_column,
)

_TICKS = {1 / 16: "1/16", 1 / 4: "1/4", 1: "1", 4: "4", 16: "16"}
_MAX_FACTOR = 1e250  # the margins of a log axis must not overflow


def draw_bayes_factors(view: ComparisonView, curves: pd.DataFrame) -> NotebookFigure:
    """`curves` has the columns title, method, prior, multiple and bayes_factor."""
    if curves.empty:
        raise InputError(
            'kind="evidence" needs a Bayes factor. Claim that a term differs from a value, and see '
            "the column prior of evidence for why one is missing."
        )
    styles = build_method_styles(dict.fromkeys(curves["method"], "bayesian"), show_markers=False)
    titles = list(curves["title"].unique())
    figure, panels = create_panels(
        titles, f"{view.title}: how the prior moves the evidence", (3.3, 2.9)
    )
    legend: dict[str, Any] = dict(styles)
    for axes, title in zip(panels, titles):
        rows = curves[curves["title"] == title]
        for method, curve in rows.groupby("method", sort=False):
            values = curve["bayes_factor"].clip(1 / _MAX_FACTOR, _MAX_FACTOR)
            axes.plot(curve["multiple"], values, **styles[method])
            axes.plot(1, values[curve["multiple"] == 1].max(), "o", color=styles[method]["color"])
        legend["inconclusive: 1/3 to 3"] = axes.axhspan(1 / 3, 3, color="0.92", zorder=-1)
        axes.axhline(1, **REFERENCE_LINE_STYLE)
        axes.set(xscale="log", yscale="log", xlim=(1 / 32, 32))
        axes.xaxis.set_major_locator(FixedLocator(list(_TICKS)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: _TICKS.get(value, "")))
        axes.xaxis.set_minor_locator(NullLocator())
        is_narrow = np.ptp(np.log10(axes.get_ylim())) < 3
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if is_narrow else (1,), numticks=8))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.set_xlabel(
            f"prior scale, as a multiple of that of\n{escape_label(rows['prior'].iloc[0])}"
        )
    label_left_column(panels, "Bayes factor for an effect")
    add_legend(figure, legend)
    return figure
