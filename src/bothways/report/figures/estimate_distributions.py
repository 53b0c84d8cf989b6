"""The sampling distribution of each method's estimates."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bothways.core.errors import InputError
from bothways.report.figures.canvas import TRUTH_STYLE, NotebookFigure, label_left_column
from bothways.report.figures.distributions import estimate_density
from bothways.report.figures.measure_data import MeasureData, list_overlay_keys, split_into_facets


def draw_estimate_distributions(
    data: MeasureData, estimates: pd.DataFrame, is_exact: bool
) -> NotebookFigure:
    """Draw densities, or the probabilities of discrete estimates. A varying truth is removed."""
    rows = estimates[np.isfinite(estimates["estimate"])]
    if rows.empty:
        raise InputError('kind="distribution" needs methods that return an estimate.')
    facet_keys = data.choose_facets(["term", *data.keys], can_overlay=True)
    overlay_keys = list_overlay_keys(data, facet_keys)
    series = rows.groupby([*data.keys, "term", "method"], dropna=False)
    has_varying_truth = series["true_value"].nunique().max() > 1
    if has_varying_truth:
        rows = rows.assign(estimate=rows["estimate"] - rows["true_value"], true_value=0).dropna(
            subset="estimate"
        )
    is_discrete = is_exact or (
        not has_varying_truth
        and (series["estimate"].nunique() <= np.minimum(series.size() / 5, 60)).all()
    )
    styles, legend = data.build_overlay_styles(rows, overlay_keys, show_markers=is_discrete)
    facets = split_into_facets(rows, facet_keys)
    figure, panels = data.create_panels(
        list(facets),
        "Distribution of the estimates",
        (3.1, 2.3) if len(facets) > 1 else (5.5, 3.2),
        data.count_columns(facet_keys, 3),
    )
    for axes, facet_rows in zip(panels, facets.values()):
        limits = _choose_limits(facet_rows, is_exact)
        for overlay, overlay_rows in split_into_facets(facet_rows, overlay_keys).items():
            for method, method_rows in overlay_rows.groupby("method", sort=False):
                style = styles[overlay, method]
                if is_discrete:
                    _draw_probabilities(axes, method_rows, is_exact, style)
                else:
                    axes.plot(
                        *estimate_density(method_rows["estimate"].to_numpy(), *limits), **style
                    )
        for truth in facet_rows["true_value"].dropna().unique():
            axes.axvline(truth, zorder=1, **TRUTH_STYLE)
            legend["truth"] = TRUTH_STYLE
        label = "estimate − truth" if has_varying_truth else "estimate"
        axes.set(xlim=limits, ylim=(0, None), xlabel=label)
    label_left_column(panels, "probability" if is_discrete else "density")
    data.add_legend(figure, legend)
    return figure


def _choose_limits(rows: pd.DataFrame, is_exact: bool) -> tuple[float, float]:
    weights = rows["probability"] if is_exact else None
    quantiles = np.quantile(
        rows["estimate"], [0.002, 0.998], weights=weights, method="inverted_cdf"
    )
    values = np.append(quantiles, rows["true_value"].unique())
    low, high = values[np.isfinite(values)].min(), values[np.isfinite(values)].max()
    padding = 0.08 * (high - low) or 0.1 * abs(low) or 1
    return low - padding, high + padding


def _draw_probabilities(
    axes: Axes, rows: pd.DataFrame, is_exact: bool, style: dict[str, Any]
) -> None:
    weights = rows["probability"] if is_exact else pd.Series(1 / len(rows), rows.index)
    masses = weights.groupby(rows["estimate"].round(12)).sum()
    axes.vlines(masses.index, 0, masses, style["color"], linewidth=0.6, alpha=0.5)
    axes.plot(masses.index, masses, markersize=4, linewidth=0.6, **style)
