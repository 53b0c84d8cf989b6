"""Select and draw the figure of a study's results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bothways.core import checks
from bothways.core.errors import InputError
from bothways.report.figures.canvas import NotebookFigure, build_distinct_styles
from bothways.report.figures.curves import draw_curves, draw_nested_loop
from bothways.report.figures.estimate_distributions import draw_estimate_distributions
from bothways.report.figures.heatmap import draw_heatmap
from bothways.report.figures.lollipop import draw_lollipop
from bothways.report.figures.measure_data import IS_NULL_COLUMN, TARGET_COLUMN, MeasureData
from bothways.report.figures.zip_plot import draw_zip_plot
from bothways.report.study_view import (
    StudyView,
    disambiguate_columns,
    select_cells,
    select_summary_rows,
)
lazy from bothways.report.figures.rank_histogram import draw_rank_histogram

PLOT_KINDS = ("curve", "lollipop", "zip", "nested_loop", "heatmap", "distribution", "rank")
_TARGETS = dict.fromkeys(["bias", "relative_bias", "model_se_error", "relative_precision"], 0)


def _get_numeric_keys(rows: pd.DataFrame, keys: Sequence[str]) -> list[str]:
    """Return the numeric `keys`, in decreasing order of their number of distinct values."""
    numeric_keys = [key for key in keys if rows[key].dtype.kind in "iuf"]
    return sorted(numeric_keys, key=lambda key: -rows[key].nunique())


def choose_plot_kind(view: StudyView) -> str:
    """Return the plot kind that suits the grid's size and column types."""
    rows = view.summary
    keys = [key for key in view.grid_keys if rows[key].nunique() > 1]
    level_counts = [rows[key].nunique() for key in _get_numeric_keys(rows, keys)]
    if (len(keys) == len(level_counts) == 2 and level_counts[1] > 6) or (
        view.is_stress_test and "world" in keys
    ):
        return "heatmap"
    if (
        level_counts
        and level_counts[0] > 2
        and view.cell_count / level_counts[0] * rows["term"].nunique() <= 12
    ):
        return "curve"
    return (
        "lollipop"
        if view.cell_count * len(view.metadata.methods) <= 40 or not keys
        else "nested_loop"
    )


def _compute_targets(rows: pd.DataFrame, view: StudyView, measure: str) -> Any:
    """Return the ideal value of `measure`, for all rows or for each. NaN means that it has none."""
    metadata = view.metadata
    level = rows["level"] if metadata.levels else metadata.level
    if measure in view.targets:
        return view.targets[measure]
    if measure in ("coverage", "bias_eliminated_coverage"):
        return level
    if measure == "power":
        return np.where(rows[IS_NULL_COLUMN], 1 - level, np.nan)
    if measure in ("miss_low", "miss_high"):
        is_bounded = metadata.alternative == ("less" if measure == "miss_low" else "greater")
        return (1 - level) * (0.5 if metadata.alternative == "two-sided" else is_bounded)
    return _TARGETS.get(measure, np.nan)


def _select_measure(
    view: StudyView, measure: str | None, term: Any, methods: Any, where: Any
) -> MeasureData:
    selected = select_summary_rows(view.summary, [], term, methods, where)
    available_measures = list(selected["measure"].unique())
    measure = measure or next(
        name
        for name in ("coverage", "mse", "power", *available_measures)
        if name in available_measures
    )
    rows = select_summary_rows(selected, [measure], None, None).sort_index()
    is_infinite, is_null = np.isinf(rows["value"]), pd.Series(False, view.summary.index)
    if measure == "power" and measure not in view.targets:
        is_null[view.summary["measure"] == "power"] = view.detect_true_nulls()
    rows = rows.assign(value=rows["value"].mask(is_infinite), **{IS_NULL_COLUMN: is_null})
    rows[TARGET_COLUMN] = _compute_targets(rows, view, measure)
    keys = [key for key in view.grid_keys if rows[key].nunique(dropna=False) > 1]
    # Styles are assigned among all methods, so that a method looks the same in every figure.
    styles, labels = build_distinct_styles(list(view.metadata.methods)), set(rows["method"])
    styles = {k: styles[k] for k in checks.convert_to_list(methods) or styles if k in labels}
    return MeasureData(rows, keys, measure, styles, bool(is_infinite.any()))


def _parse_axes(ax: Any) -> list[Axes] | None:
    axes = None if ax is None else np.ravel(ax).tolist()
    if axes is not None and not (axes and all(isinstance(item, Axes) for item in axes)):
        raise InputError(f"ax must be a matplotlib Axes or a sequence of them, not {ax!r}.")
    return axes


def draw_study(
    kind: str | None,
    view: StudyView,
    measure: str | None = None,
    *,
    term: str | Sequence[str] | None = None,
    methods: str | Sequence[str] | None = None,
    where: Mapping[str, Any] | None = None,
    x: str | None = None,
    y: str | None = None,
    facets: str | Sequence[str] | None = None,
    ax: Any = None,
) -> NotebookFigure:
    """Draw the plot `kind`, or the default kind. The parameters are those of `Results.plot`."""
    for key in filter(None, (x, y)):
        checks.validate_choice("grid key", key, view.grid_keys)
    # Every method has a failure rate, so it selects the rows for the kinds that show no measure.
    shows_replicates = kind in ("zip", "distribution", "rank")
    data = _select_measure(
        view, "failure_rate" if shows_replicates else measure, term, methods, where
    )
    selection = replace(view, summary=view.summary.loc[data.rows.index]) if where else view
    default_kind = "heatmap" if y else "curve" if x else choose_plot_kind(selection)
    selected_kind = checks.validate_choice("kind of figure", kind or default_kind, PLOT_KINDS)
    if selected_kind == "zip" and view.metadata.reps is None:
        raise InputError('kind="zip" needs replicates, which an exact study lacks. Use run(reps).')
    facet_keys = None if facets is None else checks.convert_to_list(facets)
    axis_keys = [key for key in data.keys if key not in (facet_keys or ())]
    if selected_kind in ("curve", "nested_loop") and not (
        axis_keys or (x and selected_kind == "curve")
    ):
        if kind:
            raise InputError(
                f'kind="{kind}" needs more than one cell in a panel. Use kind="lollipop".'
            )
        selected_kind = "lollipop"
    choices = [
        k
        for k in (*view.grid_keys, "term")
        if k not in (x, y) and (k, selected_kind) != ("level", "rank")
    ]
    choices += ["method"] * (selected_kind not in ("lollipop", "heatmap"))
    for key in facet_keys or ():
        checks.validate_choice("key in facets", key, choices)
    data = replace(data, facets=facet_keys, axes=_parse_axes(ax))
    with np.errstate(all="ignore"):
        if shows_replicates:
            return _draw_replicates(selected_kind, view, data, where)
        if selected_kind == "curve":
            return draw_curves(data, x or (_get_numeric_keys(data.rows, axis_keys) or axis_keys)[0])
        if selected_kind == "heatmap":
            return draw_heatmap(data, x, y)
        return draw_lollipop(data) if selected_kind == "lollipop" else draw_nested_loop(data)


def _draw_replicates(kind: str, view: StudyView, data: MeasureData, where: Any) -> NotebookFigure:
    """Draw a kind of figure that shows the estimates instead of a measure."""
    rows = view.build_rank_table() if kind == "rank" else view.build_estimates()
    where = {key: values for key, values in (where or {}).items() if key in rows}
    rows = select_cells(disambiguate_columns(rows, [k for k in view.grid_keys if k in rows]), where)
    rows = rows[rows["term"].isin(data.rows["term"].unique()) & rows["method"].isin(data.styles)]
    if kind == "rank":
        return draw_rank_histogram(data, rows)
    rows = rows[~rows["status"].str.startswith("failed")]
    if kind == "zip":
        return draw_zip_plot(data, rows, view.metadata.level)
    if "level" in data.keys:  # the estimates are the same at every level
        rows = rows[rows["level"] == rows["level"].iat[0]]
        data = replace(data, keys=[key for key in data.keys if key != "level"])
    return draw_estimate_distributions(data, rows, view.metadata.reps is None)
