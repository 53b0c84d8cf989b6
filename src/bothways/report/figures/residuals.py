"""A regression's residuals against its fitted values, and against normal quantiles."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bothways.core.errors import InputError
from bothways.report.comparison_view import ComparisonView
from bothways.report.figures.canvas import (
    GREY,
    REFERENCE_LINE_STYLE,
    NotebookFigure,
    add_legend,
    create_panels,
)
from bothways.report.html import COLOURS

_MAX_POINTS = 3000
_EXTREME_COUNT = 100  # at each end; these residuals are always drawn
_MIN_BIN_SIZE = 15
_POINT_STYLE: dict[str, Any] = {"color": GREY, "marker": ".", "linestyle": "", "alpha": 0.5}
_MEAN_STYLE: dict[str, Any] = {"color": COLOURS["frequentist"], "marker": "o", "markersize": 4}


def draw_residuals(view: ComparisonView, points: pd.DataFrame | None) -> NotebookFigure:
    """`points` has the fitted values and the residuals, named as the axes are labelled."""
    if points is None:
        raise InputError('kind="residuals" needs a regression.')
    fitted, residuals = points.to_numpy().T
    count, order = len(residuals), np.argsort(residuals)
    ranks = np.arange(count)
    if count > _MAX_POINTS:
        extremes = np.r_[:_EXTREME_COUNT, count - _EXTREME_COUNT : count]
        ranks = np.union1d(extremes, np.linspace(0, count - 1, _MAX_POINTS).astype(int))
    assumes_normality = not points.columns[1].startswith("Pearson")
    titles = ["against fitted values", "against a normal distribution"][: 1 + assumes_normality]
    figure, panels = create_panels(titles, f"{view.title}: residuals", (3.4, 2.9))
    panels[0].plot(fitted[order[ranks]], residuals[order[ranks]], **_POINT_STYLE)
    levels = np.linspace(0, 1, np.clip(count // _MIN_BIN_SIZE, 1, 12) + 1)[1:-1]
    means = points.groupby(np.searchsorted(np.quantile(fitted, levels), fitted)).mean()
    panels[0].plot(*means.to_numpy().T, **_MEAN_STYLE)
    panels[0].axhline(0, **REFERENCE_LINE_STYLE)
    panels[0].set(xlabel=points.columns[0], ylabel=points.columns[1])
    for axes in panels[1:]:
        axes.plot(special.ndtri((ranks + 0.5) / count), residuals[order[ranks]], **_POINT_STYLE)
        axes.axline((0, 0), slope=1, **REFERENCE_LINE_STYLE)
        axes.set(xlabel="normal quantile", ylabel=points.columns[1])
    label = "row" if len(ranks) == count else f"{len(ranks):,} of {count:,} rows"
    add_legend(figure, {label: _POINT_STYLE, "mean of similar rows": _MEAN_STYLE})
    return figure
