"""The entry point for regression."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any, cast

import numpy as np
import pandas as pd

from bothways.analysis.comparison import Comparison
from bothways.analysis.diagnostics import build_regression_notes, describe_influential_units
from bothways.analysis.effect_notes import describe_effect
from bothways.analysis.evaluator import MethodEvaluator, MethodResult
from bothways.analysis.factor_statements import describe_joint_tests
from bothways.analysis.regression_priors import compute_effect_unit
from bothways.analysis.sample_description import describe_independence, describe_sample_size
from bothways.analysis.statements import Wording
from bothways.analysis.term_tests import build_test_table, select_tested_terms
from bothways.analysis.term_wording import describe_effect_estimate, describe_regression_estimate
from bothways.analysis.verdict import ClaimEvidence, list_subjects
from bothways.core import checks
from bothways.core.errors import InputError, format_list
from bothways.core.scope import reject_unsupported_keywords
from bothways.core.threads import single_blas_thread
from bothways.methods import MLE, OLS, REML
from bothways.models.absorbed.fit import AbsorbedFit
from bothways.models.absorbed.validation import validate_absorbed_terms
from bothways.models.batches import Regression
from bothways.models.priors import Priors, list_prior_terms, parse_prior_distributions
from bothways.models.registry import FAMILIES, get_fit
from bothways.models.validation import validate_regression
from bothways.report.document import Table
from bothways.tables.estimands import EstimandOptions
from bothways.tables.model_frame import ModelFrame, build_model_frame
from bothways.tables.model_specification import ModelSpecification
from bothways.tables.source import open_table
lazy from bothways.analysis import figure_data
lazy from bothways.analysis.group_sizes import build_group_table
lazy from bothways.analysis.stress import run_regression_stress_test
lazy from bothways.study.results.results import Results


@reject_unsupported_keywords
def regress(
    formula: str,
    data: Any,
    *,
    family: str = "gaussian",
    cluster: str | Sequence[str] | None = None,
    weights: str | None = None,
    weight_type: str | None = None,
    terms: str | Sequence[str] | None = None,
    effect: str | None = None,
    contrast: str | None = None,
    by: str | None = None,
    pairs: str | None = None,
    methods: Any = None,
    primary: Any = None,
    level: float = 0.95,
    alternative: str = "two-sided",
    prior: Priors | None = None,
    claims: str | Sequence[str] | None = None,
    draws: int = 9999,
    rng: int | np.random.Generator | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    missing: Any = None,
    skip_rows: str | Iterable[int] | None = None,
) -> Comparison:
    """Fit a linear, logistic or count regression by Bayesian and frequentist methods.

    Parameters
    ----------
    formula : str
        As in R and statsmodels, such as "y ~ x + C(group)". It may have an "offset(log(t))",
        absorbed effects, as in "y ~ x | a + b", or a random intercept, "(1 | g)".
    data : data frame, dict of arrays or path
        The columns that `formula` and `cluster` name.
    family : {"gaussian", "binomial", "poisson", "negative_binomial"}
        Logistic coefficients are in log odds, and those of counts in log rate.
    cluster : str or list of two str, optional
        The column that names the independent units, or two columns for two-way clusters.
    weights : str, optional
        The column of weights.
    weight_type : {"sampling", "precision", "frequency"}, optional
        Inverse probabilities of selection (the default), inverse variances, or counts of rows.
    terms : str or list of str, optional
        The formula terms or coefficients to report; all by default. The model keeps every term.
    effect : str, optional
        A column whose population average effect, on the response's scale, replaces the
        coefficients: its levels against the first, or the average slope of a measurement.
    contrast : {"difference", "ratio", "odds_ratio", "lift", "mean"}, optional
        How `effect` compares levels; "difference" by default. "lift" is the ratio minus 1, and
        "mean" gives each level's adjusted mean.
    by : str, optional
        A column within each of whose values `effect` is averaged.
    pairs : {"reference", "all"}, optional
        "all" compares every pair of levels, with simultaneous intervals and p-values.
    methods : list or dict, optional
        Names, configured built-ins and functions; as a dict, by label.
    primary : str or method, optional
        The method that decides each claim first, such as the one that a protocol prescribes. By
        default `jackknife`, or `firth` for unweighted, unclustered logistic coefficients.
    level : float
        The confidence or credible level.
    alternative : {"two-sided", "less", "greater"}
        "less" gives upper bounds, and "greater" lower bounds.
    prior : dict, optional
        By term, on the coefficients' own scale: `(mean, sd)` or a SciPy distribution.
        An effect can have one too, as "effect" if there is only one, and a ratio on the log scale.
    claims : str or list of str, optional
        Such as "x > 0", "income > education" or, for an odds ratio, "exp(x) < 0.8". A smooth
        function, "-b / (2 * c) > 30", and a range, "-0.5 < x < 0.5", are claims too. A single
        effect is "effect". By default, that each slope differs from 0.
    draws : int
        Bootstrap or posterior draws for each method.
    rng : int or Generator, optional
        By default fresh entropy, which the result records as `seed`.
    sheet, encoding, decimal : str, optional
        For a file, if they cannot be inferred from its contents.
    missing : dict or list, optional
        Codes for a missing value: by column, as in {"age": [99, -9]}, or a list for all columns.
    skip_rows : list of int or str, optional
        A file's rows to leave out, numbered as in a spreadsheet: [2, 3], "14-17" or "14-".

    Returns
    -------
    Comparison
        The estimates of each term by each method, and the verdict on each claim.

    Raises
    ------
    InputError
        If an argument or the data are invalid, or the coefficients are not identified.

    Examples
    --------
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.1, 2.3, 2.8, 4.2, 4.9, 6.3]}
    >>> table = regress("y ~ x", data, methods=["ols", "robust"]).table
    >>> table[["term", "method", "estimate", "std_error"]].round(3).tail(2)
      term  method  estimate  std_error
    2    x     ols     1.006      0.056
    3    x  robust     1.006      0.050
    """
    estimands = EstimandOptions(terms, effect, contrast, by, pairs)
    specification = ModelSpecification(formula, family, cluster, weights, weight_type, estimands)
    checks.validate_level(level, alternative)
    table = open_table(
        data, specification.required_columns,
        sheet=sheet, encoding=encoding, decimal=decimal, missing=missing, skip_rows=skip_rows,
    )  # fmt: skip
    model = build_model_frame(specification, table)
    validate_regression(model.data)
    parse_prior_distributions(prior, list_prior_terms(model.data))
    evaluator = MethodEvaluator(
        model.data,
        methods,
        prior=prior or None,
        claims=claims,
        level=level,
        alternative=alternative,
        draws=draws,
        primary=primary,
        seed=derive_seed(rng),
    )
    model = replace(model, data=cast(Regression, evaluator.data))
    _validate_full_rank(evaluator, model)
    with single_blas_thread, np.errstate(all="ignore"):
        get_fit(model.data, evaluator.context).coefficient_fit.validate_identification()
    return _RegressionComparison(evaluator, model, specification.formula.text)


def derive_seed(rng: Any) -> int:
    """Return the seed to record: `rng` itself, a draw from it, or fresh entropy for None."""
    if rng is None:
        return secrets.randbits(48)
    if isinstance(rng, np.random.Generator | np.random.SeedSequence | np.random.BitGenerator):
        return int(np.random.default_rng(rng).integers(2**48))
    return checks.validate_seed("the seed", rng)


def _validate_full_rank(evaluator: MethodEvaluator, model: ModelFrame) -> None:
    """Raise InputError that names the first constant or collinear term, if there is one."""
    with single_blas_thread, np.errstate(all="ignore"):
        basis = (fit := get_fit(model.data, evaluator.context).coefficient_fit).basis
        if isinstance(fit, AbsorbedFit):
            validate_absorbed_terms(fit, model.absorbed_names)
    if not basis.is_dependent.any():
        return
    index, x, terms = int(basis.is_dependent[0].argmax()), model.data.x[0], model.data.terms
    ranges = np.ptp(x[:, : index + 1], axis=0)
    if ranges[index] == 0:
        hint = "" if x[0, index] else " No row has those levels or values."
        raise InputError(
            f"the term {terms[index]} is constant: it is {x[0, index]:g} in every row.{hint} "
            "Remove it."
        )
    weights = basis.to_coefficients[0, :index, index] / basis.to_coefficients[0, index, index]
    contributions = np.abs(weights) * np.where(ranges[:-1] > 0, ranges[:-1], np.abs(x[0, :index]))
    collinear_terms = list(compress(terms, contributions > 1e-5 * ranges[index]))
    hint = "Remove one of them."
    if len(collinear_terms) > 2 and not set(collinear_terms) <= set(evaluator.slopes):
        hint += ' A cr() or cc() spline spans a constant unless it has constraints="center".'
    raise InputError(
        f"the terms are collinear: {terms[index]} is a linear combination of "
        f"{format_list(collinear_terms, 8)}, so their effects cannot be told apart. {hint}"
    )


class _RegressionComparison(Comparison):
    def __init__(self, evaluator: MethodEvaluator, model: ModelFrame, formula: str) -> None:
        data, self._model, self._formula_terms = model.data, model, model.term_columns
        size, self._outcome_name = describe_sample_size(model), model.outcome_description
        subject = f"{FAMILIES[data.kind].subject.removeprefix('a ')} on {size}"
        if scale := evaluator.estimand.scale:
            subject += f", for the {scale} of {model.outcome_description}"
        subject = f"{subject[0].upper()}{subject[1:]}. {describe_independence(model)}"
        super().__init__(evaluator, formula, subject)

    @cached_property
    def _group_table(self) -> Table:
        effect, subjects = self._evaluator.effect, list_subjects(self._evaluator).values()
        names = [effect.column] if effect else [claim.term for claim in subjects]
        return build_group_table(self._model, names)

    def __getstate__(self) -> bytes:
        self._summarize_groups()  # it needs the model frame, which is not pickled
        return super().__getstate__()

    def _summarize_groups(self) -> Table:
        return self._group_table

    def _describe_estimand(self) -> str:
        return self.notes[0] if self._evaluator.effect else ""

    def _name_quantity(self) -> str:
        if effect := self._evaluator.effect:
            return effect.quantity
        return f"coefficient, in units of {self._outcome_name}"

    def _compute_residuals(self) -> pd.DataFrame:
        return figure_data.compute_residual_points(cast(Regression, self._evaluator.data))

    def _collect_state(self) -> dict[str, Any]:
        """Omit the model frame, whose unused columns must not reach a pickle."""
        return super()._collect_state() | {"_model": None}

    def _build_test_table(self) -> pd.DataFrame:
        terms = select_tested_terms(self._evaluator, self._formula_terms)
        return build_test_table(self._evaluator, self._formula_terms, terms)

    def _describe_joint_tests(self) -> list[str]:
        return describe_joint_tests(self._evaluator, self._model)

    def _build_notes(self) -> list[str]:
        notes = build_regression_notes(self._evaluator, self._model)
        if scale := self._evaluator.estimand.scale:
            notes.insert(
                0,
                f"The outcome modelled is {self._model.outcome_description}. Coefficients, their "
                f"standard errors, limits, draws and priors are in {scale}.",
            )
        if effect := self._evaluator.effect:
            notes.insert(0, describe_effect(effect, self._model))
        return notes

    def _get_printed_notes(self) -> list[str]:
        """Omit the note on the scale, which the printed subject and tables name."""
        return self.notes[bool(self._evaluator.estimand.scale) :]

    def _describe_estimate(self, evidence: ClaimEvidence) -> Wording:
        if self._evaluator.effect:
            return describe_effect_estimate(evidence, self._model)
        return describe_regression_estimate(evidence, self._model)

    def _compute_effect_unit(self, evidence: ClaimEvidence) -> float | None:
        return compute_effect_unit(evidence)

    def _select_evidence_results(self, evidence: ClaimEvidence) -> list[MethodResult]:
        results = (evidence.compute_result(method()) for method in (REML, OLS, MLE))
        classical = next(filter(None, results), evidence.primary)
        return [evidence.primary, classical][: 1 + (classical.method != evidence.primary.method)]

    def _diagnose_cause(self, evidence: ClaimEvidence) -> tuple[str, ...]:
        cause, description = super()._diagnose_cause(evidence)
        units = (
            describe_influential_units(self._evaluator, self._model, evidence.index[1])
            if cause != "none"
            else ""
        )
        return cause, description, units

    def _run_stress_test(self, reps: int, **options: Any) -> Results:
        return run_regression_stress_test(self._evaluator, reps, **options)
