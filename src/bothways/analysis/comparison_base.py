"""The tables of an analysis, and the methods that each kind of analysis overrides."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
lazy import cloudpickle

from bothways.analysis.causes import diagnose_cause
from bothways.analysis.evaluator import MethodEvaluator, MethodResult
from bothways.analysis.evidence import (
    EVIDENCE_COLUMNS,
    BayesFactor,
    build_evidence_row,
    build_t_factor,
)
from bothways.analysis.random_intercept import build_variance_table
from bothways.analysis.result_tables import (
    build_claim_table,
    build_estimate_table,
    build_ratio_columns,
)
from bothways.analysis.sensitivity import build_sensitivity_table
from bothways.analysis.statements import (
    Wording,
    build_verdict,
    describe_estimate,
    describe_intervals,
)
from bothways.analysis.verdict import (
    VERDICT_COLUMNS,
    ClaimEvidence,
    build_evidence,
    collect_evidence,
    list_subjects,
)
from bothways.core.errors import InputError
from bothways.core.threads import single_blas_thread
from bothways.models.batches import Regression
from bothways.models.registry import MODELS, get_fit
from bothways.report.comparison_view import (
    IS_RATIO,
    MAX_PRINTED_GROUPS,
    MAX_WORDED_CLAIMS,
    Verdict,
)
from bothways.report.document import Table
lazy from bothways.study.results.results import Results


class ComparisonBase:
    """The part of `Comparison` that computes tables, verdicts and notes."""

    def __init__(
        self, evaluator: MethodEvaluator, title: str, subject: str, groups: Any = None
    ) -> None:
        self._evaluator, self._groups = evaluator, groups
        self._title, self._subject = title, subject
        self._stress_results: Results | None = None
        evaluator.evaluate_methods()
        # An explicit `methods` is the fast path to `table`, so it defers the diagnostic fits.
        if evaluator.uses_default_methods:
            self._collect_state()

    @cached_property
    def notes(self) -> list[str]:
        """Facts needed to interpret the results, such as dropped rows and influential rows."""
        with single_blas_thread, np.errstate(all="ignore"):
            return self._build_notes()

    @cached_property
    def _printed_verdicts(self) -> list[Verdict]:
        return self._build_verdicts(min(len(self._evaluator.data), MAX_PRINTED_GROUPS))

    @cached_property
    def _joint_statements(self) -> list[str]:
        return self._describe_joint_tests() or self._describe_unclaimed_terms()

    def _describe_unclaimed_terms(self) -> list[str]:
        """Return the answer of an analysis of one data set and a few terms, without claims."""
        evaluator = self._evaluator
        if evaluator.claims or self._groups is not None or len(evaluator.terms) > MAX_WORDED_CLAIMS:
            return []
        with single_blas_thread, np.errstate(all="ignore"):
            subjects = list_subjects(evaluator).items()
            results = (build_evidence(evaluator, claim, (0, index)) for index, claim in subjects)
            return [describe_intervals(each, self._describe_estimate(each)) for each in results]

    @cached_property
    def _variance_table(self) -> pd.DataFrame | None:
        if getattr(self._evaluator.data, "groups", None) is None:
            return None
        with single_blas_thread, np.errstate(all="ignore"):
            return build_variance_table(self._evaluator)

    @property
    def variance_components(self) -> pd.DataFrame:
        """A random intercept's `group_sd`, `residual_sd` and `icc`, with two-sided intervals.

        `reml` rows have the REML estimate and the profile interval of the restricted likelihood.
        `bayes` rows have the posterior median and the equal-tailed interval.

        Raises
        ------
        InputError
            If the model has no random intercept.
        """
        if self._variance_table is None:
            raise InputError(
                "variance_components needs a regression with a random intercept, such as "
                '"y ~ x + (1 | group)".'
            )
        return self._variance_table

    @cached_property
    def tests(self) -> pd.DataFrame:
        """A regression's type II test of each formula term, by the primary and classical methods.

        `statistic` is F, or χ² where `df_denominator` is NaN. The tests are of coefficients, and
        do not depend on reference levels. `status` has the method's caution, if any.

        Raises
        ------
        InputError
            If the analysis is no regression.
        """
        return self._build_test_table()

    def _build_test_table(self) -> pd.DataFrame:
        raise InputError("tests needs a regression, since it tests the terms of a formula.")

    def _collect_state(self) -> dict[str, Any]:
        """Return the attributes, after running every fit that printing needs."""
        names = ("_printed_verdicts", "_joint_statements", "notes", "_variance_table")
        return {name: getattr(self, name) for name in names} | vars(self)

    def __getstate__(self) -> bytes:
        """Serialize with cloudpickle, because methods and priors may be lambdas or closures."""
        return bytes(cloudpickle.dumps(self._collect_state()))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def _build_notes(self) -> list[str]:
        raise NotImplementedError

    def _run_stress_test(self, reps: int, **options: Any) -> Results:
        raise NotImplementedError

    def _diagnose_cause(self, evidence: ClaimEvidence) -> tuple[str, ...]:
        return diagnose_cause(evidence)

    def _describe_estimate(self, evidence: ClaimEvidence) -> Wording:
        """Return the verdict's first sentence, without its full stop."""
        return describe_estimate(evidence, evidence.claim.term)

    def _compute_effect_unit(self, evidence: ClaimEvidence) -> float | None:
        """Return the value of a standardized effect of 1, or None if there is no such scale."""
        return None

    def _select_evidence_results(self, evidence: ClaimEvidence) -> list[MethodResult]:
        """Return the results that get a row in `evidence`, with the primary first."""
        return [evidence.primary]

    def _build_bayes_factor(self, evidence: ClaimEvidence, result: MethodResult) -> BayesFactor:
        """By default, use the t likelihood of `result`. Counts override this with an exact one."""
        return build_t_factor(evidence, result, self._compute_effect_unit(evidence))

    def _build_sensitivity(self) -> pd.DataFrame:
        """Return equally many rows for each data set."""
        return build_sensitivity_table(self._evaluator, self._compute_effect_unit)

    def _describe_joint_tests(self) -> list[str]:
        """Return the sentences that precede the verdicts on single terms."""
        return []

    def _describe_estimand(self) -> str:
        """Return sentences that define the estimates, if the subject line does not."""
        return ""

    def _name_quantity(self) -> str:
        """Return the label of an axis of estimates."""
        return MODELS[self._evaluator.data.kind].subject.partition(" ")[2]

    def _name_term_quantities(self) -> dict[str, str]:
        """Return the axis labels that differ from `_name_quantity`, by term."""
        return {}

    def _summarize_groups(self) -> Table | None:
        """Return the sizes and outcomes of the groups in the data, for the report."""
        return None

    def _compute_residuals(self) -> pd.DataFrame | None:
        return None

    def _get_printed_notes(self) -> list[str]:
        return self.notes

    def _compute_densities(self) -> pd.DataFrame | None:
        """Return the densities for the `distributions` figure, or None if it needs draws."""
        return None

    def _get_printed_sensitivity(self) -> pd.DataFrame | None:
        return None

    def _add_group_column(self, table: pd.DataFrame, group_count: int = 0) -> pd.DataFrame:
        """Label `table`, which has equally many rows for the first `group_count` groups, or all."""
        if self._groups is None:
            return table
        group_count = group_count or len(self._groups)
        labels = self._groups.take(np.arange(group_count).repeat(len(table) // group_count))
        return pd.DataFrame({"group": labels, **dict(table)}, copy=False)

    @property
    def seed(self) -> int:
        """The seed that reproduces this result."""
        return self._evaluator.seed

    @property
    def nuisance_parameters(self) -> dict[str, float]:
        """Estimates of a family's other parameters, such as the negative binomial's "theta"."""
        data = self._evaluator.data
        if not isinstance(data, Regression):
            return {}
        with single_blas_thread, np.errstate(all="ignore"):
            return get_fit(data, self._evaluator.context).coefficient_fit.nuisance_parameters

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row for each term and method. Coefficients are on the scale of the family's link.

        For a logistic or count model, three more columns hold the odds ratio or the rate ratio.
        """
        table = self._add_group_column(build_estimate_table(self._evaluator))
        return self._add_ratios(table)

    @cached_property
    def _exponential_scales(self) -> dict[str, str]:
        evaluator = self._evaluator
        with single_blas_thread, np.errstate(all="ignore"):
            return {
                term: evaluator.get_exponential_scale(contrast)
                for term, contrast in zip(evaluator.terms, evaluator.context.contrasts)
                if evaluator.estimand.scale
            }

    def _add_ratios(self, table: pd.DataFrame) -> pd.DataFrame:
        """Mark a table of ratios, or add the exponentials of the terms that are log ratios."""
        estimand = self._evaluator.estimand
        if names := estimand.exp_names:
            terms = [term for term, name in self._exponential_scales.items() if name == names[1]]
            table = table.assign(**build_ratio_columns(table, table["term"].isin(terms), names[1]))
        if estimand.is_ratio:
            table.attrs[IS_RATIO] = True
        return table

    @cached_property
    def claims(self) -> pd.DataFrame:
        """Each method's support for each claim, with its posterior probability or p-value."""
        return self._add_group_column(build_claim_table(self._evaluator))

    @cached_property
    def verdict(self) -> pd.DataFrame:
        """One row for each claim: its outcome, why the intervals differ, and an explanation."""
        rows = [
            [getattr(verdict, name) for name in VERDICT_COLUMNS]
            for verdict in self._get_verdicts(len(self._evaluator.data))
        ]
        return self._add_group_column(pd.DataFrame(rows, columns=VERDICT_COLUMNS))

    def _get_verdicts(self, group_count: int) -> list[Verdict]:
        is_printed = group_count <= MAX_PRINTED_GROUPS
        return self._printed_verdicts if is_printed else self._build_verdicts(group_count)

    def _build_verdicts(self, group_count: int) -> list[Verdict]:
        verdicts = []
        with single_blas_thread, np.errstate(all="ignore"):
            for evidence in collect_evidence(self._evaluator, group_count):
                factor = BayesFactor("")
                if evidence.is_difference_claim:
                    result = evidence.primary
                    if result.method.school == "bayesian":  # it has no likelihood
                        result = self._select_evidence_results(evidence)[-1]
                    factor = self._build_bayes_factor(evidence, result)
                verdict = build_verdict(
                    evidence,
                    self._describe_estimate(evidence),
                    self._diagnose_cause(evidence),
                    factor,
                )
                group = "" if self._groups is None else str(self._groups[evidence.index[0]])
                verdicts.append(verdict._replace(group=group))
        return verdicts

    def _collect_bayes_factors(
        self, group_count: int
    ) -> list[tuple[ClaimEvidence, MethodResult, BayesFactor]]:
        with single_blas_thread, np.errstate(all="ignore"):
            return [
                (evidence, result, self._build_bayes_factor(evidence, result))
                for evidence in collect_evidence(self._evaluator, group_count)
                if evidence.is_difference_claim
                for result in self._select_evidence_results(evidence)
            ]

    @cached_property
    def evidence(self) -> pd.DataFrame:
        """The p-value and the Bayes factor BF₁₀ of each claim that a term differs from a value.

        `bayes_factor_low` and `bayes_factor_high` span half to twice the scale of `prior`. Where
        there is no Bayes factor, `prior` gives the reason. `tipping_sd` is the SD of a normal
        prior at the null value below which the claim stops holding, or NaN if it does not hold.
        """
        return self._build_evidence_table(len(self._evaluator.data))

    def _build_evidence_table(self, group_count: int) -> pd.DataFrame:
        factors = self._collect_bayes_factors(group_count)
        with np.errstate(all="ignore"):
            rows = [build_evidence_row(*each) for each in factors]
        return self._add_group_column(pd.DataFrame(rows, columns=EVIDENCE_COLUMNS), group_count)

    @cached_property
    def sensitivity(self) -> pd.DataFrame:
        """The posterior under the user's prior and under a few standard ones."""
        with single_blas_thread, np.errstate(all="ignore"):
            return self._add_ratios(self._add_group_column(self._build_sensitivity()))
