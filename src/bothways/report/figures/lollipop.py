"""Lollipop plots: a measure for each cell and method, as a line from its target value."""

import pandas as pd

from bothways.report.figures.canvas import (
    REFERENCE_LINE_STYLE,
    NotebookFigure,
    escape_label,
)
from bothways.report.figures.measure_data import TARGET_COLUMN, MeasureData, split_into_facets

_MAX_ROWS = 60


def draw_lollipop(data: MeasureData) -> NotebookFigure:
    facet_keys = data.choose_facets(["term"])
    cell_labels, methods, title = (
        data.label_cells(facet_keys),
        pd.Index(data.styles),
        data.format_title("bars"),
    )
    cells = pd.Index(cell_labels.unique()[: max(1, _MAX_ROWS // len(methods))])
    if len(cells) < cell_labels.nunique():
        title += f" (the first {len(cells)} of {cell_labels.nunique():,} cells)"
    cell_height = len(methods) + (1.2 if cells[0] else 0)
    facets = split_into_facets(data.rows[cell_labels.isin(cells)], facet_keys)
    figure, panels = data.create_panels(
        list(facets),
        title,
        (2.7, 0.6 + 0.17 * cell_height * len(cells)),
        data.count_columns(facet_keys, 4),
        sharey=True,
    )
    for axes, rows in zip(panels, facets.values()):
        y_positions = cell_height * cells.get_indexer(
            cell_labels[rows.index]
        ) + methods.get_indexer(rows["method"])
        colours = [data.styles[method]["color"] for method in rows["method"]]
        low, high = (rows["value"] + z * rows["mcse"] for z in (-1.96, 1.96))
        for target in rows[TARGET_COLUMN].dropna().unique().tolist() or [0]:
            axes.axvline(target, **REFERENCE_LINE_STYLE)
        axes.set_xlabel(escape_label(data.format_measure_name(rows)))
        axes.hlines(
            y_positions, rows[TARGET_COLUMN].fillna(0), rows["value"], colours, linewidth=0.8
        )
        axes.hlines(y_positions, low, high, colours, linewidth=5, alpha=0.25)
        axes.scatter(rows["value"], y_positions, 18, colours, zorder=3)
    ticks = {
        i * cell_height + j: method for i in range(len(cells)) for j, method in enumerate(methods)
    }
    headings = {i * cell_height - 1: cell for i, cell in enumerate(cells) if cell}
    tick_labels = [escape_label(text, 200) for text in (*ticks.values(), *headings.values())]
    data.widen_figure(figure, 0.07 * max(0, max(map(len, tick_labels)) - 16))
    for axes in panels:
        axes.set_yticks([*ticks, *headings], tick_labels)
        axes.set_ylim(max(ticks) + 0.7, min([0, *headings]) - 0.7)
        axes.tick_params(axis="y", length=0)
        for text in axes.get_yticklabels()[len(ticks) :]:
            text.set_fontweight("bold")
    return figure
