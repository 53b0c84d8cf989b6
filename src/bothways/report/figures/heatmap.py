"""Heatmaps: cells by methods or, for a large grid, two grid columns with a panel per method."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axis import Axis
from matplotlib.colors import Normalize

from bothways.report.figures.canvas import NotebookFigure, escape_label
from bothways.report.figures.measure_data import TARGET_COLUMN, MeasureData, split_into_facets
from bothways.report.study_view import format_grid_value

_MAX_LABELLED_ROWS = 20
_CELL_COLUMN = "_cell"


def draw_heatmap(data: MeasureData, x: str | None, y: str | None) -> NotebookFigure:
    facet_keys = data.choose_facets(["term"])
    rows = data.rows.assign(**{_CELL_COLUMN: data.label_cells(facet_keys)})
    unused_keys = sorted(
        (k for k in data.keys if k not in (x, y, *facet_keys)), key=lambda k: -rows[k].nunique()
    )
    has_many_cells = rows[_CELL_COLUMN].nunique() > _MAX_LABELLED_ROWS
    if (x or y or has_many_cells) and len(unused_keys) >= (x, y).count(None):
        x, y = x or unused_keys.pop(0), y or unused_keys.pop(0)
        facets = split_into_facets(
            rows, list(dict.fromkeys(["term", "method", *unused_keys, *facet_keys]))
        )
    else:
        x, y, facets = "method", _CELL_COLUMN, split_into_facets(rows, facet_keys)
    x_values, y_values = rows[x].unique(), rows[y].unique()
    show_values = len(x_values) <= 12 and len(y_values) <= _MAX_LABELLED_ROWS
    panel_size = (
        (0.5 * len(x_values) + 0.5, 0.26 * len(y_values) + 1.4) if show_values else (3, 2.9)
    )
    figure, panels = data.create_panels(
        list(facets), data.format_title(), panel_size, max(1, int(11 / panel_size[0])), sharey=True
    )
    # Where each row has its own target, as with several levels, colour shows the difference.
    is_relative = data.target is None and rows[TARGET_COLUMN].notna().all()
    offsets = rows[TARGET_COLUMN] if is_relative else 0
    image_options = _build_image_options(rows["value"] - offsets, 0 if is_relative else data.target)
    for axes, facet_rows in zip(panels, facets.values()):
        table, targets = (
            facet_rows.pivot(index=y, columns=x, values=name).reindex(y_values, columns=x_values)
            for name in ("value", TARGET_COLUMN)
        )
        colours = (table - targets if is_relative else table).to_numpy()
        image = axes.imshow(
            colours, origin="upper" if y == _CELL_COLUMN else "lower", **image_options
        )
        for (i, j), value in np.ndenumerate(table.to_numpy() if show_values else []):
            if not np.isnan(value):
                text_colour = (
                    "white" if np.mean(image.cmap(image.norm(colours[i, j]))[:3]) < 0.5 else "black"
                )
                text = f"{value:.3f}" if data.target or is_relative else f"{value:.2g}"
                axes.text(j, i, text, ha="center", va="center", fontsize=7.5, color=text_colour)
        _set_ticks(axes.xaxis, x, x_values, show_values)
        _set_ticks(axes.yaxis, y, y_values, show_values)
        if max(len(format_grid_value(value)) for value in x_values) > 5:
            for tick in axes.get_xticklabels():
                tick.set(rotation=40, ha="right", rotation_mode="anchor")
    colorbar = figure.colorbar(
        image, ax=panels, fraction=0.04, aspect=max(20, 5 * figure.get_figheight())
    )
    if is_relative:
        colorbar.set_label("difference from the nominal value", fontsize=8)
    if data.target and 0 < data.target < 1 and rows["value"].between(0, 1).all():
        low, high = image.get_clim()
        colorbar.ax.set_ylim(max(0, low), min(1, high))
        if (min_value := rows["value"].min()) < image_options["norm"].vmin:
            colorbar.set_label(f"darkest: down to {min_value:.2f}", fontsize=8)
    max_label_length = min(60, max(len(format_grid_value(value)) for value in y_values))
    data.widen_figure(figure, 0.6 + 0.06 * max_label_length)
    return figure


def _build_image_options(values: pd.Series, target: float | None) -> dict[str, Any]:
    """Return `imshow` options."""
    colormap_name, limits = "viridis", (values.min(), values.max())
    if target is not None and values.notna().any():
        half_range = max((values - target).abs().max(), 1e-9)
        if (
            0.5 <= target < 1
        ):  # clip, so that a few very low coverages do not compress the colour scale
            half_range = np.clip(half_range, 1 - target, max(0.15, 1 - target))
        colormap_name, limits = "PRGn", (target - half_range, target + half_range)
    return {
        "cmap": colormaps[colormap_name],
        "norm": Normalize(*limits),
        "aspect": "auto",
        "interpolation": "nearest",
    }


def _set_ticks(axis: Axis, name: str, values: Any, label_all: bool) -> None:
    positions = np.unique(
        np.linspace(0, len(values) - 1, len(values) if label_all else 6).round().astype(int)
    )
    axis.set_ticks(
        positions,
        [
            escape_label(format_grid_value(values[i]), 60 if name == _CELL_COLUMN else 20)
            for i in positions
        ],
    )
    if name not in ("method", _CELL_COLUMN):
        axis.set_label_text(escape_label(name))
