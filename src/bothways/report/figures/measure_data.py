"""The data of a study figure: one measure's summary rows, and their division into panels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bothways.core.errors import InputError, format_count
from bothways.report.figures import canvas
from bothways.report.study_view import format_grid_value

_MEASURE_NAMES = {"miss_low": "Intervals below the truth", "miss_high": "Intervals above the truth"}
# Columns that figures add to the rows. No grid key can have these names.
TARGET_COLUMN, IS_NULL_COLUMN = "reference", "rejected"


@dataclass(frozen=True)
class MeasureData:
    """The summary `rows` of one measure, and the user's choice of `facets` and `axes`.

    The rows' TARGET_COLUMN is the ideal value or NaN, and their IS_NULL_COLUMN marks a power that
    is a Type I error. `keys` are the grid columns that vary. `styles` holds each method's line
    properties. `has_infinite` says whether infinite values were replaced by NaN.
    """

    rows: pd.DataFrame
    keys: list[str]
    measure: str
    styles: dict[str, dict[str, Any]]
    has_infinite: bool
    facets: list[str] | None = None
    axes: list[Axes] | None = None

    @property
    def target(self) -> float | None:
        """The ideal value, if all rows have the same one."""
        targets = self.rows[TARGET_COLUMN].unique()
        return float(targets[0]) if len(targets) == 1 and not np.isnan(targets[0]) else None

    def format_measure_name(self, rows: pd.DataFrame) -> str:
        if (is_null := rows[IS_NULL_COLUMN]).any():
            return "Type I error" if is_null.all() else "Power (Type I error at the null)"
        words = [
            word.upper() if word in ("mse", "rmse", "se", "mae") else word
            for word in _MEASURE_NAMES.get(self.measure, self.measure).split("_")
        ]
        name = " ".join(words)
        return name[0].upper() + name[1:] if name[0].isascii() else name

    def format_title(self, error_mark: str = "") -> str:
        """Return the figure title. `error_mark`, such as "bars", names what shows the MCSE."""
        has_mcse = error_mark and self.rows["mcse"].gt(0).any()
        suffix = f", with {error_mark} of 1.96 Monte Carlo SEs" if has_mcse else ""
        name = self.format_measure_name(self.rows)
        return name + suffix + " (blank where infinite)" * self.has_infinite

    def choose_facets(self, default_keys: Sequence[str], can_overlay: bool = False) -> list[str]:
        """Return the keys of the panels. Unless `can_overlay`, they include `default_keys`."""
        if self.rows["term"].nunique() == 1:  # the figure's title names it
            default_keys = [key for key in default_keys if key != "term"]
        if self.facets is None:
            has_one_panel = can_overlay and self.axes is not None and len(self.axes) == 1
            return [] if has_one_panel else list(default_keys)
        return list(dict.fromkeys([*(() if can_overlay else default_keys), *self.facets]))

    def label_cells(self, facet_keys: Sequence[str]) -> pd.Series:
        """Describe each row's values of the grid keys other than `facet_keys`."""
        keys = [key for key in self.keys if key not in facet_keys]
        cells = self.rows[keys].astype(object).to_numpy()
        return pd.Series([format_key_values(keys, values) for values in cells], self.rows.index)

    def count_columns(self, facet_keys: Sequence[str], default: int) -> int:
        """Return the panels in a row: if several keys vary, one for each value of the last."""
        counts = [n for key in facet_keys if (n := self.rows[key].nunique(dropna=False)) > 1]
        return counts[-1] if len(counts) > 1 and counts[-1] <= 6 else default

    def create_panels(
        self, titles: Sequence[str], title: str, *layout: Any, **options: Any
    ) -> tuple[canvas.NotebookFigure, list[Axes]]:
        """Return a new figure's panels, as `canvas.create_panels` does, or the user's `axes`."""
        if self.axes is None:
            terms = self.rows["term"].unique()
            title = f"{terms[0]}: {title}" if len(terms) == 1 and terms[0] else title
            return canvas.create_panels(titles, title, *layout, **options)
        if len(self.axes) != len(titles):
            raise InputError(
                f"ax has {len(self.axes)} axes, but this figure has "
                f"{format_count(len(titles), 'panel')}. Pass that many, or change term, methods, "
                "where or facets."
            )
        for axes, text in zip(self.axes, titles):
            axes.set_title(axes.get_title() or canvas.escape_label(text), fontsize=10)
        figure: Any = self.axes[0].get_figure(root=True)
        return figure, self.axes

    def add_legend(self, figure: Figure, entries: Mapping[str, Any]) -> None:
        canvas.add_legend(figure, entries, self.axes[-1] if self.axes else None)

    def widen_figure(self, figure: Figure, inches: float) -> None:
        if self.axes is None:
            figure.set_figwidth(figure.get_figwidth() + inches)

    def build_overlay_styles(
        self, rows: pd.DataFrame, keys: Sequence[str], show_markers: bool
    ) -> tuple[dict[tuple[str, str], dict[str, Any]], dict[str, dict[str, Any]]]:
        """Return the line properties by (overlay, method), and the legend's entries.

        An overlay is a combination of `keys` within a panel. It sets the dashes, and the method
        sets the colour and the marker.
        """
        overlays = list(split_into_facets(rows, keys))
        marker = {} if show_markers else {"marker": ""}
        solid = {"linestyle": "-"} if keys else {}
        legend = {label: style | marker | solid for label, style in self.styles.items()}
        if len(overlays) > len(canvas.LINE_STYLES):
            raise InputError(
                f"one panel would have {len(overlays)} lines for each method, above the limit of "
                f"{len(canvas.LINE_STYLES)}. Add keys to facets, or select cells with where."
            )
        dashes = {k: {"linestyle": v} if keys else {} for k, v in zip(overlays, canvas.LINE_STYLES)}
        styles = {(k, label): legend[label] | dashes[k] for k in overlays for label in legend}
        return styles, legend | {k: {"color": canvas.GREY, **dashes[k]} for k in overlays if keys}


def format_key_values(keys: Sequence[str], values: Any) -> str:
    return ", ".join(
        str(value) if key in ("term", "method") else f"{key} = {format_grid_value(value)}"
        for key, value in zip(keys, values)
    )


def split_into_facets(rows: pd.DataFrame, keys: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Group `rows` by `keys`, with the last varying fastest, and return the groups by title."""
    if not keys:
        return {"": rows}
    codes = [pd.factorize(rows[key], use_na_sentinel=False)[0] for key in keys]
    groups = rows.iloc[np.lexsort(codes[::-1])].groupby(list(keys), sort=False, dropna=False)
    return {format_key_values(keys, values): group_rows for values, group_rows in groups}


def list_overlay_keys(data: MeasureData, used_keys: Sequence[str]) -> list[str]:
    """Return the keys that vary within a panel, other than the method."""
    keys = ["term"] * (data.rows["term"].nunique() > 1) + data.keys
    return [key for key in keys if key not in used_keys]
