"""Line plots of a measure by method: against one grid column, or across all cells."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bothways.core.data import Array
from bothways.report.figures.canvas import (
    GREY,
    REFERENCE_LINE_STYLE,
    NotebookFigure,
    escape_label,
    label_left_column,
)
from bothways.report.figures.measure_data import (
    IS_NULL_COLUMN,
    TARGET_COLUMN,
    MeasureData,
    list_overlay_keys,
    split_into_facets,
)
from bothways.report.study_view import format_grid_value

_MAX_MARKERS = 25
_STEP_INCHES = 0.42


def _draw_targets(axes: Axes, rows: pd.DataFrame, x: str | None = None) -> dict[str, Any]:
    """Draw the ideal values, and return the legend's entry if they are a nominal Type I error."""
    targets = rows.dropna(subset=TARGET_COLUMN)
    if x == "level" and targets[TARGET_COLUMN].nunique() > 1:
        targets = targets.sort_values(x)
        axes.plot(targets[x], targets[TARGET_COLUMN], **REFERENCE_LINE_STYLE)
    else:
        for target in targets[TARGET_COLUMN].unique():
            axes.axhline(target, **REFERENCE_LINE_STYLE)
    return {"nominal Type I error": REFERENCE_LINE_STYLE} if rows[IS_NULL_COLUMN].any() else {}


def draw_curves(data: MeasureData, x: str) -> NotebookFigure:
    facet_keys = data.choose_facets(["term", *(k for k in data.keys if k != x)], can_overlay=True)
    facets = split_into_facets(data.rows, facet_keys)
    overlay_keys = list_overlay_keys(data, [x, *facet_keys])
    levels = data.rows[x].unique()
    is_numeric = levels.dtype.kind in "iuf" and np.isfinite(levels).all()
    styles, legend = data.build_overlay_styles(data.rows, overlay_keys, len(levels) <= _MAX_MARKERS)
    names = [data.format_measure_name(rows) for rows in facets.values()]
    figure, panels = data.create_panels(
        list(facets),
        data.format_title("bands"),
        (3.2, 2.5) if len(facets) > 1 else (5.5, 3.2),
        data.count_columns(facet_keys, 3),
        sharey=data.measure.endswith(("coverage", "power"))
        and len({name == "Type I error" for name in names}) == 1
        and "level" not in set(facet_keys),
    )
    for axes, rows, name in zip(panels, facets.values(), names):
        for overlay, lines in split_into_facets(rows, overlay_keys).items():
            for method, line in (lines.sort_values(x) if is_numeric else lines).groupby(
                "method", sort=False
            ):
                x_values = line[x] if is_numeric else pd.Index(levels).get_indexer(line[x])
                low, high = (line["value"] + z * line["mcse"] for z in (-1.96, 1.96))
                style = styles[overlay, method]
                axes.plot(x_values, line["value"], markersize=4, linewidth=1.2, **style)
                axes.fill_between(
                    x_values, low, high, color=style["color"], alpha=0.13, linewidth=0
                )
        if len(set(names)) > 1:
            axes.set_ylabel(escape_label(name))
        if not is_numeric:
            tick_labels = [escape_label(format_grid_value(level), 14) for level in levels]
            axes.set_xticks(range(len(levels)), tick_labels, rotation=30, ha="right")
        elif levels.min() > 0 and np.median(levels) < levels.max() / 5:
            axes.update_datalim([(levels.min(), 0), (levels.max(), 0)], updatey=False)
            axes.set_xscale("log")
            if len(levels) <= 8:
                axes.set_xticks(levels, [*map(format_grid_value, levels.tolist())])
                axes.set_xticks([], minor=True)
        legend |= _draw_targets(axes, rows, x)
        axes.set_xlabel(escape_label(x))
    if len(set(names)) == 1:
        label_left_column(panels, names[0])
    data.add_legend(figure, legend)
    return figure


def draw_nested_loop(data: MeasureData) -> NotebookFigure:
    """Plot all cells along the x axis, above step lines that show each cell's grid values."""
    facet_keys = data.choose_facets(["term"])
    facets = split_into_facets(data.rows, facet_keys)
    data = replace(data, keys=[key for key in data.keys if key not in facet_keys])
    styles: dict[str, Any] = {label: style | {"marker": ""} for label, style in data.styles.items()}
    codes = [pd.factorize(data.rows[key], use_na_sentinel=False)[0] for key in data.keys]
    cell_codes, inverse = np.unique(codes, axis=1, return_inverse=True)
    cell_indices, cell_count = pd.Series(inverse.ravel(), data.rows.index), cell_codes.shape[1]
    panel_size = (5.6, 2.3 + _STEP_INCHES * len(data.keys))
    figure, panels = data.create_panels(
        list(facets), data.format_title(), panel_size, column_count=2 if len(facets) > 3 else 1
    )
    for axes, rows in zip(panels, facets.values()):
        for method, method_rows in rows.groupby("method", sort=False):
            values = (
                method_rows["value"]
                .set_axis(cell_indices[method_rows.index])
                .reindex(range(cell_count))
            )
            axes.step(
                *_build_step_coordinates(values.to_numpy()),
                where="post",
                linewidth=1.1,
                **styles[method],
            )
        styles |= _draw_targets(axes, rows)
        _draw_grid_steps(axes, data, cell_codes)
        axes.set(xlim=(0, cell_count), xticks=[])
    data.add_legend(figure, styles)
    return figure


def _build_step_coordinates(values: Array) -> tuple[Array, Array]:
    return np.arange(len(values) + 1), np.append(values, values[-1])


def _draw_grid_steps(axes: Axes, data: MeasureData, cell_codes: Array) -> None:
    bottom, top = axes.get_ylim()
    axes.set_yticks([tick for tick in axes.get_yticks() if bottom <= tick <= top])
    band_height = (top - bottom) * _STEP_INCHES / 1.9
    for key_number, (key, codes) in enumerate(zip(data.keys, cell_codes), 1):
        baseline = bottom - key_number * band_height
        heights = baseline + 0.35 * band_height * codes / codes.max()
        axes.step(*_build_step_coordinates(heights), where="post", color=GREY, linewidth=0.8)
        levels = [format_grid_value(value) for value in data.rows[key].unique()]
        level_text = ", ".join(levels if len(levels) <= 6 else [*levels[:3], "...", levels[-1]])
        caption = escape_label(f" {key}: {level_text}"[:80], 90)
        axes.text(0, baseline + 0.5 * band_height, caption, fontsize=8, color=GREY)
    axes.set_ylim(bottom - (len(data.keys) + 0.15) * band_height, top)
