"""Select and draw the figure of a comparison."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bothways.core import checks
from bothways.core.errors import InputError
from bothways.report.comparison_view import ComparisonView
from bothways.report.figures import distributions, forest
from bothways.report.figures.canvas import NotebookFigure
from bothways.report.figures.evidence import draw_bayes_factors
from bothways.report.figures.residuals import draw_residuals

PLOT_KINDS = ("intervals", "distributions", "prior", "evidence", "residuals")


class FigureSources(NamedTuple):
    """Functions that compute a figure's data, so that only those of the figure drawn run.

    `compute_densities` is exact, for counts. `compute_term_densities` is on the working scale.
    """

    collect_draws: Callable[[], dict[str, pd.DataFrame]]
    compute_densities: Callable[[], pd.DataFrame | None]
    compute_term_densities: Callable[[Sequence[str]], dict[str, pd.DataFrame]]
    compute_factor_curves: Callable[[Sequence[str] | None], pd.DataFrame]
    compute_residuals: Callable[[], pd.DataFrame | None]


def draw_comparison(
    kind: str | None,
    view: ComparisonView,
    sources: FigureSources,
    terms: str | Sequence[str] | None = None,
    truth: Mapping[str, float] | None = None,
) -> NotebookFigure:
    """Draw the plot `kind`. The default is "distributions" for one parameter with a prior."""
    available_terms = list(view.table["term"].unique())
    selected_terms = (
        available_terms if terms is None else [terms] if isinstance(terms, str) else list(terms)
    )
    for term in (*selected_terms, *(truth or ())):
        checks.validate_choice("term", term, available_terms)
    has_user_prior = (
        not view.model.estimand.has_default_test
        and view.sensitivity is not None
        and "yours" in set(view.sensitivity["prior"])
    )
    kind = checks.validate_choice("kind of figure", kind or PLOT_KINDS[has_user_prior], PLOT_KINDS)
    if truth and kind not in PLOT_KINDS[:2]:
        raise InputError(f'truth is for the kinds intervals and distributions, not for "{kind}".')
    with np.errstate(all="ignore"):
        if kind == "intervals":
            return (
                forest.draw_by_group(view)
                if "group" in view.table
                else forest.draw_by_term(view, selected_terms, truth or {})
            )
        if kind == "evidence":
            curves = sources.compute_factor_curves(None if terms is None else selected_terms)
            return draw_bayes_factors(view, curves)
        if kind == "residuals":
            return draw_residuals(view, sources.compute_residuals())
        if (densities := sources.compute_densities()) is not None:
            return distributions.draw_prior_and_posterior(view, {selected_terms[0]: densities})
        if kind == "prior":
            by_term = sources.compute_term_densities(
                view.subject_terms if terms is None else selected_terms
            )
            return distributions.draw_prior_and_posterior(
                view, by_term, view.model.estimand.is_ratio
            )
        return distributions.draw_sample_distributions(
            view, sources.collect_draws(), selected_terms, truth or {}
        )
