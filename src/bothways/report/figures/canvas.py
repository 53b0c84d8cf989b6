"""Shared figure code: method styles, panel layout, legends and text escaping."""

import colorsys
import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from bothways.core.files import save_output
from bothways.report.figures.fonts import add_fallback_fonts
from bothways.report.html import COLOURS
from bothways.report.progress import print_notice
from bothways.report.text import escape_control_characters

GREY = "#555555"
TRUTH_STYLE: dict[str, Any] = {"color": "black", "linewidth": 1.4}
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "zorder": 0}
MAX_PANELS = 24
_MARKERS = "os^Dv<>PXph*"
LINE_STYLES = ["-", "--", ":", "-.", (0, (6, 1.5, 1, 1.5, 1, 1.5)), (0, (8, 3)), (0, (1, 3))]
# Okabe and Ito's palette without yellow and black, then grey and four of Paul Tol's colours.
_METHOD_COLOURS = (
    "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#777777", "#882255",
    "#999933", "#332288", "#44AA99",
)  # fmt: skip


class NotebookFigure(Figure):
    """A Figure that displays in a notebook without importing pyplot."""

    def render_image(self, image_format: str, dpi: int) -> bytes:
        buffer, unavailable = io.BytesIO(), add_fallback_fonts(self)
        if unavailable and image_format != "svg":
            print_notice(
                f'No installed font has "{unavailable:.20}", so the figure shows boxes. Install '
                "a font such as Noto Sans for that script, or save the figure as SVG."
            )
        # An SVG file can leave its text to the fonts of the program that displays it.
        settings: Any = {"svg.fonttype": "none"} if unavailable else {}
        with warnings.catch_warnings(), rc_context(settings):
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.savefig(buffer, format=image_format, dpi=dpi)
        return buffer.getvalue()

    def savefig(self, *arguments: Any, **options: Any) -> None:
        add_fallback_fonts(self)
        super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        return self.render_image("png", 100)


def save_figure(figure: Any, path: str | PathLike[str]) -> None:
    """Write `figure` to `path`, in the image format of its suffix."""
    save_output(path, figure.render_image(Path(path).suffix[1:].lower(), 200))


def escape_label(text: object, width: int = 40) -> str:
    """Wrap `text` to `width` characters, and escape $ so that it does not start mathtext."""
    wrapped = textwrap.fill(escape_control_characters(text), width, max_lines=4, placeholder=" ...")
    return wrapped.replace("$", r"\$")


def build_method_styles(
    schools: Mapping[str, str], show_markers: bool = True
) -> dict[str, dict[str, Any]]:
    """Return line properties by label: the colour by school, the marker and dashes by method."""
    styles: dict[str, dict[str, Any]] = {}
    for i, (label, school) in enumerate(schools.items()):
        index_in_school = sum(style["color"] == COLOURS[school] for style in styles.values())
        styles[label] = {
            "color": COLOURS[school],
            "marker": _MARKERS[i % len(_MARKERS)] if show_markers else "",
            "linestyle": LINE_STYLES[index_in_school % len(LINE_STYLES)],
        }
    return styles


def build_distinct_styles(labels: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return line properties by label, each with its own colour, and with markers and dashes."""
    golden_ratio = (5**0.5 - 1) / 2
    return {
        label: {
            "color": _METHOD_COLOURS[i]
            if i < len(_METHOD_COLOURS)
            else to_hex(colorsys.hsv_to_rgb(i * golden_ratio % 1, 0.8, 0.5 + 0.15 * (i % 3))),
            "marker": _MARKERS[i % len(_MARKERS)],
            "linestyle": LINE_STYLES[i % len(LINE_STYLES)],
        }
        for i, label in enumerate(labels)
    }


def create_panels(
    titles: Sequence[str],
    title: str,
    panel_size: tuple[float, float],
    column_count: int = 3,
    **subplot_options: Any,
) -> tuple[NotebookFigure, list[Axes]]:
    """Create a panel of `panel_size` inches for each of the first MAX_PANELS `titles`."""
    if len(titles) > MAX_PANELS:
        title += f" (the first {MAX_PANELS} of {len(titles):,} panels)"
        titles = titles[:MAX_PANELS]
    row_count = math.ceil(len(titles) / column_count)
    column_count = math.ceil(len(titles) / row_count)
    width = max(6.5, panel_size[0] * column_count + 1.2)
    figure = NotebookFigure((width, panel_size[1] * row_count + 1.1), layout="constrained")
    panels = figure.subplots(row_count, column_count, squeeze=False, **subplot_options).ravel()
    for axes, text in zip(panels, titles):
        axes.set_title(escape_label(text, int(11 * (width - 1.2) / column_count)), fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8.5, labelbottom=True)
        axes.xaxis.set_major_locator(MaxNLocator(5 if column_count > 1 else 8, steps=[1, 2, 5, 10]))
        axes.ticklabel_format(scilimits=(-3, 5))
    for axes in panels[len(titles) :]:
        axes.remove()
    figure.suptitle(escape_label(title, int(10 * width)), fontsize=11)
    return figure, list(panels[: len(titles)])


def build_ratio_locator(decades: float) -> MaxNLocator | LogLocator:
    """Return a locator of a few round ratios, for an axis that spans `decades`."""
    if decades < 0.9:
        return MaxNLocator(5, steps=[1, 2, 5, 10])
    return LogLocator(subs=(1,) if decades > 2.2 else (1, 2, 5), numticks=6)


def label_ticks_as_ratios(axes: Axes) -> None:
    """Put the ticks of an axis of logarithms at round ratios. The limits must be final."""
    limits = axes.get_xlim()
    low, high = np.exp(np.clip(limits, -600, 600))
    locator = build_ratio_locator(np.log10(high) - np.log10(low))
    ticks = [tick for tick in locator.tick_values(low, high) if low <= tick <= high]
    axes.set_xticks(np.log(ticks), [f"{tick:.8g}" for tick in ticks])
    axes.set_xlim(limits)


def label_left_column(panels: Sequence[Any], text: str) -> None:
    for axes in panels:
        position = axes.get_subplotspec()
        if axes is panels[0] or position is None or position.is_first_col():
            axes.set_ylabel(escape_label(text))


def add_legend(figure: Figure, entries: Mapping[str, Any], axes: Axes | None = None) -> None:
    """Add a legend in `axes`, or below all panels. `entries` holds line properties or artists."""
    handles = [
        Line2D([], [], **entry) if isinstance(entry, dict) else entry for entry in entries.values()
    ]
    labels = [escape_label(label, 28) for label in entries]
    if axes is not None:
        axes.legend(handles, labels, frameon=False, fontsize=8, handlelength=3)
        return
    entry_width = 0.75 + 0.075 * max(len(line) for label in labels for line in label.split("\n"))
    column_count = max(1, min(len(labels), int(figure.get_figwidth() / entry_width)))
    figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(labels) / column_count))
    figure.legend(
        handles,
        labels,
        loc="outside lower center",
        ncols=column_count,
        frameon=False,
        fontsize=9,
        handlelength=3,
    )


def add_school_legend(figure: Figure, schools: Sequence[str], **extra_entries: Any) -> None:
    display_names = {"frequentist": "frequentist", "bayesian": "Bayesian", "user": "your own"}
    add_legend(
        figure,
        {
            display_names[school]: {"color": COLOURS[school], "marker": "o"}
            for school in display_names
            if school in schools
        }
        | extra_entries,
    )
