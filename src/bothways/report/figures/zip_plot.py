"""Zip plots: intervals centred on the truth, ranked by their standardized distance from it."""

from typing import Any

import numpy as np
import pandas as pd

from bothways.core.errors import InputError
from bothways.report.figures.canvas import (
    GREY,
    NotebookFigure,
    label_left_column,
)
from bothways.report.figures.measure_data import MeasureData, split_into_facets

_MAX_INTERVALS = 400
_NOMINAL_LEVEL_STYLE: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "linestyle": "--"}


def draw_zip_plot(data: MeasureData, estimates: pd.DataFrame, level: float) -> NotebookFigure:
    rows = estimates.dropna(subset=["conf_low", "true_value"])
    facet_keys = data.choose_facets([*data.keys, "term", "method"])
    facets = split_into_facets(rows, facet_keys)
    if rows.empty:
        raise InputError(
            'kind="zip" needs methods that return intervals, and a study with `truth`.'
        )
    column_count = len(data.styles) if 1 < len(data.styles) <= 6 else 4
    title = "Intervals less the truth, ranked by their distance from it"
    figure, panels = data.create_panels(list(facets), title, (2.3, 2.2), column_count, sharey=True)
    for axes, facet_rows in zip(panels, facets.values()):
        centred_limits = (
            facet_rows[["conf_low", "conf_high"]].to_numpy() - facet_rows[["true_value"]].to_numpy()
        )
        low, high = centred_limits.T
        excludes_truth = (low > 0) | (high < 0)
        order = np.lexsort((np.nan_to_num(np.abs(low + high) / (high - low)), excludes_truth))
        order = order[np.linspace(0, len(order) - 1, min(len(order), _MAX_INTERVALS)).astype(int)]
        finite_limits = np.abs(centred_limits[np.isfinite(centred_limits)])
        axis_limit = 1.1 * np.quantile(finite_limits, 0.995) if finite_limits.size else 1
        colour = data.styles[facet_rows["method"].iloc[0]]["color"]
        colours = ["black" if excluded else colour for excluded in excludes_truth[order]]
        left, right = centred_limits[order].clip(-axis_limit, axis_limit).T
        axes.hlines(np.linspace(0, 100, len(order)), left, right, colours, linewidth=0.5)
        axes.axvline(0, color="white", linewidth=0.8)
        panel_level = facet_rows["level"].iat[0] if "level" in facet_rows else level
        axes.axhline(100 * panel_level, **_NOMINAL_LEVEL_STYLE)
    label_left_column(panels, "centile")
    extra_entries = {"misses the truth": {"color": "black"}, "nominal level": _NOMINAL_LEVEL_STYLE}
    data.add_legend(figure, extra_entries)
    return figure
