"""The result of an analysis, with its draws, stress test, printed output, figures and report."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from bothways.analysis.comparison_base import ComparisonBase
from bothways.analysis.evidence import (
    describe_method_priors,
)
from bothways.analysis.result_tables import (
    build_panels,
)
from bothways.analysis.verdict import (
    build_evidence,
    build_term_claim,
    list_subjects,
)
from bothways.core import checks
from bothways.core.errors import InputError, format_list
from bothways.core.files import validate_report_path
from bothways.core.threads import single_blas_thread
from bothways.methods.catalogue import describe_method
from bothways.models.batches import Regression
from bothways.models.registry import MODELS, get_family
from bothways.report.comparison_layout import build_overview
from bothways.report.comparison_view import (
    MAX_PRINTED_GROUPS,
    ComparisonView,
)
from bothways.report.display import Displayable
from bothways.report.document import Part
from bothways.report.metadata import Metadata, get_versions
lazy from bothways.analysis import figure_data
lazy from bothways.report.comparison_page import ReportContent, write_comparison_page
lazy from bothways.report.figures.comparison import FigureSources, draw_comparison
lazy from bothways.study.results.results import Results

_MAX_REPORTED_GROUPS = 500
_MAX_SENSITIVITY_TERMS = 6  # in a report


class Comparison(ComparisonBase, Displayable):
    """Bayesian and frequentist results side by side, and whether the choice matters.

    Examples
    --------
    >>> import bothways as bw
    >>> result = bw.proportion(3, 25, claims="p < 0.4")
    >>> result.verdict["outcome"].item()
    'holds'
    """

    def _get_samplers(self) -> dict[str, Callable[[], Any]]:
        """Return, by label, the function that generates each method's draws, if it has one."""
        by_label = self._evaluator.estimates if self._groups is None else {}
        return {label: each.draws for label, each in by_label.items() if each.draws is not None}

    def draws(self, method: str) -> pd.DataFrame:
        """Return a method's posterior or bootstrap draws.

        Parameters
        ----------
        method : str
            The method's label in `table`.

        Returns
        -------
        DataFrame
            One column for each term. NaN marks a resample that could not estimate the term.

        Raises
        ------
        InputError
            If `method` is unknown or has no draws, or if the analysis has several groups.
        """
        samplers, terms = self._get_samplers(), self._evaluator.terms
        if checks.validate_choice("method", method, self._evaluator.methods) not in samplers:
            hint = f" Those with draws are {format_list(samplers)}." if samplers else ""
            if self._groups is not None:
                hint = " Draws are made for one group at a time."
            raise InputError(f'method "{method}" has no draws.{hint}')
        with single_blas_thread, np.errstate(all="ignore"):
            return pd.DataFrame(samplers[method]()[:, : len(terms)], columns=terms)

    def _collect_draws(self) -> dict[str, pd.DataFrame]:
        return {label: self.draws(label) for label in self._get_samplers()}

    def stress(self, reps: int = 1000, **options: Any) -> Results:
        """Measure each method's coverage on this design.

        For proportions the result is exact. A regression keeps x and simulates y in each of a
        fixed list of worlds. For an effect that varies between rows, it also resamples x.

        Parameters
        ----------
        reps : int
            The number of replicates in each world, for a regression.
        **options
            `draws`, 999 by default, and the `workers` and `executor` of `Study.run`.

        Returns
        -------
        Results
            Its `worst` gives each method's lowest coverage. `report` includes these results.

        Raises
        ------
        InputError
            If the counts are too large to enumerate.
        """
        self._stress_results = self._run_stress_test(reps, **options)
        return self._stress_results

    def _build_view(self, max_groups: int = MAX_PRINTED_GROUPS) -> ComparisonView:
        evaluator, data, context = self._evaluator, self._evaluator.data, self._evaluator.context
        group_count = min(len(data), max_groups)
        is_sampled = self.table["mc_error"].gt(0).any()
        metadata = Metadata(
            methods={label: describe_method(method) for label, method in evaluator.methods.items()},
            schools={label: method.school for label, method in evaluator.methods.items()},
            level=context.level,
            alternative=context.alternative,
            draws=context.draws if is_sampled else None,
            seed=self.seed if is_sampled else None,
            versions=get_versions(),
        )
        group_labels = [] if self._groups is None else list(map(str, self._groups[:group_count]))
        with single_blas_thread, np.errstate(all="ignore"):
            panels = build_panels(evaluator, group_labels)
        model = get_family(data) if isinstance(data, Regression) else MODELS[data.kind]
        return ComparisonView(
            title=self._title,
            subject=self._subject,
            model=replace(model, estimand=evaluator.estimand),
            table=self.table.head(group_count * len(self.table) // len(data)),
            verdicts=self._get_verdicts(group_count),
            joint_statements=self._joint_statements,
            is_one_question=len(evaluator.claims) == 1
            or (evaluator.uses_default_claims and evaluator.effect is not None),
            uses_default_claims=evaluator.uses_default_claims,
            panels=panels,
            notes=self._get_printed_notes(),
            metadata=metadata,
            primary_label=evaluator.primary_label,
            uses_default_methods=evaluator.uses_default_methods,
            subject_terms=[claim.term for claim in list_subjects(evaluator).values()],
            quantity_name=self._name_quantity(),
            priors=describe_method_priors(evaluator, model),
            sensitivity=self._get_printed_sensitivity(),
            variance_components=self._variance_table,
            omitted_group_count=len(data) - group_count,
            has_two_way_clusters=isinstance(data, Regression) and data.second_cluster is not None,
            exponential_scales=self._exponential_scales,
            quantity_names=self._exponential_scales | self._name_term_quantities(),
        )

    def _build_parts(self) -> list[Part]:
        return build_overview(self._build_view())

    def _compute_term_densities(self, terms: Sequence[str]) -> dict[str, pd.DataFrame]:
        evaluator, densities = self._evaluator, {}
        for index, term in enumerate(self.table["term"].unique()):
            if term in terms and self._groups is None:
                evidence = build_evidence(evaluator, build_term_claim(evaluator, index), (0, index))
                unit = self._compute_effect_unit(evidence)
                if (table := figure_data.compute_prior_densities(evidence, unit)) is not None:
                    densities[term] = table
        return densities

    def _compute_factor_curves(self, terms: Sequence[str] | None) -> pd.DataFrame:
        factors = self._collect_bayes_factors(min(len(self._evaluator.data), MAX_PRINTED_GROUPS))
        selected = [each for each in factors if terms is None or each[0].claim.term in terms]
        return figure_data.compute_factor_curves(selected, self._groups)

    def _get_figure_sources(self) -> FigureSources:
        return FigureSources(
            self._collect_draws,
            self._compute_densities,
            self._compute_term_densities,
            self._compute_factor_curves,
            self._compute_residuals,
        )

    def plot(
        self,
        kind: str | None = None,
        *,
        terms: str | Sequence[str] | None = None,
        truth: dict[str, float] | None = None,
    ) -> Figure:
        """Draw the intervals, the distributions behind them, the evidence or the residuals.

        Parameters
        ----------
        kind : {"intervals", "distributions", "prior", "evidence", "residuals"}, optional
            `prior` has the prior, likelihood and posterior, and `evidence` the Bayes factor against
            the prior's scale.
            By default `distributions` for one proportion with a prior, and otherwise `intervals`.
        terms : str or list of str, optional
            The terms to show. By default all, or for `prior` and `evidence` those of the claims.
        truth : dict, optional
            Known values to mark, by term.

        Returns
        -------
        matplotlib.figure.Figure

        Raises
        ------
        InputError
            If `kind` or a term is unknown, or if the analysis lacks what `kind` shows.
        """
        return draw_comparison(kind, self._build_view(), self._get_figure_sources(), terms, truth)

    def report(self, path: str | PathLike[str], *, title: str | None = None) -> Path:
        """Write one self-contained HTML file, with the stress test if it was run.

        Parameters
        ----------
        path : str or path-like
            It must end in .html. An existing file is replaced only once the new one is complete.
        title : str, optional
            The page's title; by default the formula or the counts.

        Returns
        -------
        pathlib.Path
            The file that was written.

        Raises
        ------
        InputError
            If `path` has another extension, or cannot be written.
        """
        validate_report_path(path)
        evaluator, view = self._evaluator, self._build_view(_MAX_REPORTED_GROUPS)
        has_few_terms = self._groups is None and len(view.panels) <= _MAX_SENSITIVITY_TERMS
        content = ReportContent(
            title,
            self._describe_estimand(),
            {evaluator.primary_label: evaluator.primary_method} | evaluator.methods,
            self._summarize_groups(),
            self._build_evidence_table(min(len(evaluator.data), _MAX_REPORTED_GROUPS)),
            self.sensitivity if has_few_terms else None,
            self._get_figure_sources(),
            None if self._stress_results is None else self._stress_results._build_view(),
        )
        return write_comparison_page(path, view, content)
