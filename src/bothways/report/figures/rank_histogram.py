"""Rank histograms: where the truth falls in each posterior, which is uniform under calibration."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from bothways.core.errors import InputError
from bothways.report.figures.canvas import NotebookFigure, label_left_column
from bothways.report.figures.measure_data import MeasureData, split_into_facets

_BAND_STYLE: dict[str, Any] = {"color": "black", "alpha": 0.18, "linewidth": 0}


def draw_rank_histogram(data: MeasureData, ranks: pd.DataFrame) -> NotebookFigure:
    """Draw `ranks`, whose `value` is the share of replicates with a rank below `reference`."""
    if ranks.empty:
        raise InputError(
            'kind="rank" needs a study with a truth, and methods that return intervals or "rank".'
        )
    facet_keys = data.choose_facets(["term", *(k for k in data.keys if k in ranks), "method"])
    facets = split_into_facets(ranks, facet_keys)
    title = "Posterior rank of the truth"
    if max(map(len, facets.values())) <= 2:
        title += " (each further level of the study adds bins)"
    figure, panels = data.create_panels(
        list(facets), title, (2.6, 2.1), data.count_columns(facet_keys, 4), sharey=True
    )
    legend: dict[str, Any] = {}
    for axes, rows in zip(panels, facets.values()):
        rows = rows.sort_values("reference")
        edges = np.array([0, *rows["reference"], 1])
        widths, shares = np.diff(edges), np.diff([0, *rows["value"], 1]).clip(0)
        colour = data.styles[rows["method"].iat[0]]["color"]
        axes.bar(edges[:-1], shares / widths, widths, align="edge", color=colour, edgecolor="white")
        if reps := rows["reps"].min():
            low, high = np.array(stats.binom.interval(0.99, reps, widths)) / (reps * widths)
            legend["99% band for each bin under calibration"] = axes.stairs(
                high, edges, baseline=low, fill=True, zorder=2, **_BAND_STYLE
            )
        legend["uniform"] = axes.axhline(1, color="black", linewidth=0.8)
        axes.set(xlim=(0, 1), xlabel="probability below the truth")
    label_left_column(panels, "density")
    data.add_legend(figure, legend)
    return figure
