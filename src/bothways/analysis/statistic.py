"""The entry point for any statistic."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from bothways.analysis import statistic_evidence, statistic_notes
from bothways.analysis.causes import diagnose_cause
from bothways.analysis.comparison import Comparison
from bothways.analysis.evaluator import MethodEvaluator, MethodResult
from bothways.analysis.evidence import BayesFactor
from bothways.analysis.regression import derive_seed
from bothways.analysis.statements import Wording
from bothways.analysis.verdict import ClaimEvidence
from bothways.core import checks
from bothways.core.errors import InputError
from bothways.core.scope import reject_unsupported_keywords
from bothways.core.streams import Stream
from bothways.core.threads import single_blas_thread
from bothways.methods import T
from bothways.models.observations import Observations
from bothways.models.statistics.function_fit import FunctionFit
from bothways.models.statistics.priors import name_prior_terms, parse_statistic_priors
from bothways.models.statistics.registry import get_statistic_fit
from bothways.tables.statistic_frame import StatisticFrame, StatisticSpecification
lazy from bothways.analysis.statistic_stress import run_statistic_stress_test
lazy from bothways.study.results.results import Results


@reject_unsupported_keywords
def estimate_statistic(
    statistic: str | Callable[..., Any],
    data: Any,
    *,
    by: str | None = None,
    contrast: str | None = None,
    cluster: str | None = None,
    methods: Any = None,
    primary: Any = None,
    level: float = 0.95,
    alternative: str = "two-sided",
    prior: Any = None,
    claims: str | Sequence[str] | None = None,
    draws: int = 9999,
    rng: int | np.random.Generator | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    missing: Any = None,
    skip_rows: str | Iterable[int] | None = None,
) -> Comparison:
    """Estimate any statistic, or compare it between groups, by Bayesian and frequentist methods.

    Parameters
    ----------
    statistic : str or function
        Arithmetic on `mean`, `sum`, `sd`, `var`, `median`, `quantile(x, q)`,
        `trimmed_mean(x, fraction)`, `cor` and `spearman`, such as "sum(revenue) / sum(visits)". Or
        a function, `f(data)` or `f(data, weights)`, that returns one number from a data frame.
    data : data frame, dict of arrays or path
        The columns that `statistic`, `by` and `cluster` name. A function also takes one array.
    by : str, optional
        The column of groups. Each level is compared with the first in sorted order, or with the
        reference of "C(arm, ref='control')".
    contrast : {"difference", "ratio", "lift"}, optional
        How groups are compared; by default their difference. A lift is the ratio less 1.
    cluster : str, optional
        The column that names the independent units.
    methods : list or dict, optional
        Names, configured built-ins and functions; as a dict, by label.
    primary : str or method, optional
        The method that decides each claim first. By default `bootstrap_t` for a smooth function of
        means, `order_statistics` for one quantile of independent rows, and otherwise `expanded`.
    level : float
        The confidence or credible level.
    alternative : {"two-sided", "less", "greater"}
        "less" gives upper bounds, and "greater" lower bounds.
    prior : tuple, SciPy distribution or dict, optional
        `(mean, sd)` or a distribution, for the statistic or the contrast of two groups; or a dict
        of those by term.
    claims : str or list of str, optional
        Such as "statistic > 0.3" or "B vs A > 0". By default, that each contrast differs from no
        effect, or without `by` that the statistic differs from 0.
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
        Its term is "statistic". With `by`, its terms are the levels and contrasts such as "B vs A".

    Raises
    ------
    InputError
        If an argument or the data are invalid, or the function fails on the data themselves.

    Examples
    --------
    >>> data = {"pre": [3, 5, 4, 6, 7, 5], "post": [5, 6, 7, 7, 9, 5]}
    >>> table = estimate_statistic("mean(post - pre)", data, methods="t").table
    >>> table[["term", "estimate", "conf_low", "conf_high", "p_value"]].round(3)
            term  estimate  conf_low  conf_high  p_value
    0  statistic       1.5     0.399      2.601    0.017
    """
    specification = StatisticSpecification(statistic, by, contrast, cluster)
    checks.validate_level(level, alternative)
    frame = specification.read_frame(
        data, sheet=sheet, encoding=encoding, decimal=decimal, missing=missing, skip_rows=skip_rows
    )
    parse_statistic_priors(prior, frame.data)
    seed = derive_seed(rng)
    evaluator = MethodEvaluator(
        replace(frame.data, stream=Stream(seed).derive_child("shared resamples")),
        methods,
        prior=name_prior_terms(prior, frame.data),
        claims=claims,
        level=level,
        alternative=alternative,
        draws=draws,
        primary=primary,
        seed=seed,
    )
    return _StatisticComparison(evaluator, specification, frame)


def _validate_function(data: Observations, evaluator: MethodEvaluator, notes: list[str]) -> None:
    """Raise InputError if a user's function has a value for none of the groups."""
    if not isinstance(fit := get_statistic_fit(data, evaluator.context), FunctionFit):
        return
    with single_blas_thread, np.errstate(all="ignore"):
        if np.isnan(fit.group_estimates).all():
            reason = fit.describe_undefined_estimate()
            raise InputError(" ".join([f"the statistic fails on the data: {reason}.", *notes]))


class _StatisticComparison(Comparison):
    def __init__(
        self,
        evaluator: MethodEvaluator,
        specification: StatisticSpecification,
        frame: StatisticFrame,
    ) -> None:
        data = cast(Observations, evaluator.data)
        _validate_function(data, evaluator, frame.notes)
        self._data, self._table_notes = data, frame.notes
        self._by_name, self._cluster_name = specification.by_name, specification.cluster_name
        subject = statistic_notes.describe_sample(data, self._by_name, self._cluster_name)
        super().__init__(evaluator, data.statistic.text, subject)

    def _build_notes(self) -> list[str]:
        return [*self._table_notes, *statistic_notes.build_notes(self._data, self._evaluator)]

    def _get_printed_notes(self) -> list[str]:
        """Start with the groups' own intervals, since only the claims have printed tables."""
        return [*statistic_notes.describe_groups(self._data, self._evaluator), *self.notes]

    def _name_quantity(self) -> str:
        return self._data.statistic.text

    def _name_term_quantities(self) -> dict[str, str]:
        contrasts = self._data.terms[self._data.group_count :]
        return dict.fromkeys(contrasts, f"{self._data.contrast} of {self._name_quantity()}")

    def _describe_estimate(self, evidence: ClaimEvidence) -> Wording:
        return statistic_notes.describe_statistic_estimate(self._data, evidence, self._by_name)

    def _diagnose_cause(self, evidence: ClaimEvidence) -> tuple[str, ...]:
        default = diagnose_cause(evidence)
        return statistic_evidence.diagnose_statistic(self._data, evidence, default)

    def _compute_effect_unit(self, evidence: ClaimEvidence) -> float | None:
        return statistic_evidence.compute_residual_sd(self._data, evidence)

    def _select_evidence_results(self, evidence: ClaimEvidence) -> list[MethodResult]:
        is_separate = self._data.is_mean and evidence.primary.method != T()
        classical = evidence.compute_result(T()) if is_separate else None
        return [evidence.primary, classical] if classical else [evidence.primary]

    def _build_bayes_factor(self, evidence: ClaimEvidence, result: MethodResult) -> BayesFactor:
        factor = statistic_evidence.build_correlation_factor(self._data, evidence, result)
        return factor or super()._build_bayes_factor(evidence, result)

    def _run_stress_test(self, reps: int, **options: Any) -> Results:
        design_columns = self._by_name, self._cluster_name
        return run_statistic_stress_test(self._evaluator, design_columns, reps, **options)
