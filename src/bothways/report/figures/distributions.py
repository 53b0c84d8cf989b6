"""Density plots: posteriors with bootstrap histograms, or with the prior and the likelihood."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.report.comparison_view import ComparisonView
from bothways.report.figures.canvas import (
    GREY,
    TRUTH_STYLE,
    NotebookFigure,
    add_legend,
    build_method_styles,
    create_panels,
    label_left_column,
    label_ticks_as_ratios,
)
from bothways.report.figures.forest import label_estimate_axis
from bothways.report.html import COLOURS

_DENSITY_STYLES: dict[str, Any] = {
    "prior": {"color": GREY, "linestyle": ":"},
    "likelihood": {"color": COLOURS["frequentist"], "linestyle": "--"},
    "posterior": {"color": COLOURS["bayesian"], "linewidth": 2},
}
_ESTIMATE_STYLE: dict[str, Any] = {"color": GREY, "linewidth": 1.2, "linestyle": (0, (2, 2))}


def draw_prior_and_posterior(
    view: ComparisonView, densities_by_term: Mapping[str, pd.DataFrame], is_log: bool = False
) -> NotebookFigure:
    """Each table is indexed by the term's value, or with `is_log` by that of a ratio's log.

    A named index is of another quantity, and labels its axis.
    """
    if not densities_by_term:
        raise InputError('kind="prior" needs one data set, and a term with a prior of its own.')
    terms = list(densities_by_term)
    figure, panels = create_panels(terms, f"{view.title}: from prior to posterior", (3.3, 2.8))
    legend: dict[str, Any] = {}
    for axes, (term, densities) in zip(panels, densities_by_term.items()):
        for name, density in densities.items():
            axes.plot(density.index, density, **legend.setdefault(name, _DENSITY_STYLES[name]))
        axes.fill_between(
            densities.index, densities["posterior"], color=COLOURS["bayesian"], alpha=0.12
        )
        max_density = max(densities["likelihood"].max(), densities["posterior"].iloc[3:-3].max())
        axes.set(
            xlim=densities.index[[0, -1]],
            ylim=(0, 1.08 * np.clip(densities.max(axis=None), max_density, 1.5 * max_density)),
        )
        label_estimate_axis(axes, view, term)
        if densities.index.name:
            axes.set_xlabel(densities.index.name)
        elif is_log:
            label_ticks_as_ratios(axes)
    label_left_column(panels, "density")
    add_legend(figure, legend)
    return figure


def draw_sample_distributions(
    view: ComparisonView,
    samples: Mapping[str, pd.DataFrame],
    terms: Sequence[str],
    truth: Mapping[str, float],
) -> NotebookFigure:
    if not any(np.isfinite(frame[list(terms)]).any(axis=None) for frame in samples.values()):
        raise InputError(
            'kind="distributions" needs one data set and a method with draws. Use kind="intervals".'
        )
    styles = build_method_styles({k: view.metadata.schools[k] for k in samples}, show_markers=False)
    is_ratio = view.model.estimand.is_ratio
    filled_label = next((k for k in samples if view.metadata.schools[k] != "bayesian"), None)
    figure, panels = create_panels(terms, f"{view.title}: draws by each method", (3.1, 2.3))
    legend_entries: dict[str, Any] = {}
    for axes, term in zip(panels, terms):
        values = {
            k: np.log(frame[term].to_numpy()) if is_ratio else frame[term].to_numpy()
            for k, frame in samples.items()
        }
        infinite_shares = {label: np.isinf(draws).mean() for label, draws in values.items()}
        values = {k: v[np.isfinite(v)] for k, v in values.items() if np.isfinite(v).any()}
        ranges = [np.quantile(v, [0.001, 0.999]) for v in values.values()] or [np.zeros(2)]
        low, high = np.min(ranges), np.max(ranges)
        padding = 0.08 * (high - low) or 0.1 * abs(low) or 1
        for label, draws in values.items():
            method_style = styles[label]
            bin_count = int(np.clip(2.5 * len(draws) ** (1 / 3), 10, 50))
            if view.metadata.schools[label] == "bayesian":
                axes.plot(*estimate_density(draws, low - padding, high + padding), **method_style)
                legend_entries[label] = method_style
            else:
                counts, edges = np.histogram(draws, bin_count, (low - padding, high + padding))
                line_style = (
                    {"fill": True, "alpha": 0.3}
                    if label == filled_label
                    else {"linestyle": method_style["linestyle"]}
                )
                legend_entries[label] = axes.stairs(
                    counts / len(draws) / np.diff(edges),
                    edges,
                    color=method_style["color"],
                    **line_style,
                )
        fit_rows = view.table[
            (view.table["term"] == term)
            & view.table["method"].isin(["ols", "robust", "pairs", "mle"])
        ]
        reference_lines = {
            "truth": (truth.get(term, np.nan), TRUTH_STYLE),
            view.model.estimator: (fit_rows["estimate"].max(), _ESTIMATE_STYLE),
        }
        for name, (position, line_style) in reference_lines.items():
            position = np.log(position) if is_ratio else position
            if np.isfinite(position):
                legend_entries[name] = axes.axvline(position, **line_style)
        label_estimate_axis(axes, view, term)
        if is_ratio:
            label_ticks_as_ratios(axes)
        _annotate_infinite_draws(axes, infinite_shares)
        axes.set_ylim(bottom=0)
        axes.set_yticks([])
        axes.spines["left"].set_visible(False)
    label_left_column(panels, "density")
    add_legend(figure, legend_entries)
    return figure


def _annotate_infinite_draws(axes: Any, fractions: Mapping[str, float]) -> None:
    lines = [
        f"{k}: {100 * v:.2g}% infinite, not drawn" for k, v in fractions.items() if 0 < v < 0.995
    ]
    lines += [f"{k}: infinite, not drawn" for k, v in fractions.items() if v >= 0.995]
    if lines:
        axes.set_xlabel(
            "\n".join([axes.get_xlabel(), *lines]).strip(), color=GREY, fontsize="small"
        )


def estimate_density(draws: Array, low: float, high: float) -> tuple[Array, Array]:
    """Return grid points and a binned Gaussian kernel density, with Silverman's bandwidth."""
    counts, edges = np.histogram(draws, 400, (low, high))
    centres, robust_sd = (
        (edges[1:] + edges[:-1]) / 2,
        np.ptp(np.quantile(draws, [0.25, 0.75])) / 1.34,
    )
    bandwidth = max(1.06 * robust_sd * len(draws) ** -0.2, edges[1] - edges[0])
    kernel = np.exp(-0.5 * (np.subtract.outer(centres, centres) / bandwidth) ** 2)
    return centres, kernel @ counts / (len(draws) * bandwidth * np.sqrt(2 * np.pi))
