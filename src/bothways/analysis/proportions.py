"""The entry points for one and two proportions. No result depends on random sampling."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bothways.analysis import prior_checks
from bothways.analysis.count_comparison import CountComparison
from bothways.analysis.counts import parse_counts
from bothways.analysis.evaluator import MethodEvaluator
from bothways.analysis.evidence import BayesFactor
from bothways.analysis.statements import Wording, describe_estimate
from bothways.analysis.verdict import ClaimEvidence
from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import format_count
from bothways.methods.proportion.priors import parse_prior
from bothways.methods.two_proportions.posterior import parse_group_priors
from bothways.models.batches import Counts
from bothways.models.proportions import CONTRASTS
lazy from bothways.analysis.count_stress import run_proportion_stress_test
lazy from bothways.study.results.results import Results


def proportion(
    successes: Any,
    trials: Any,
    *,
    methods: Any = None,
    level: float = 0.95,
    alternative: str = "two-sided",
    prior: Any = None,
    claims: str | Sequence[str] | None = None,
    groups: Any = None,
) -> ProportionComparison:
    """Compute intervals for a proportion, or for many at once.

    Parameters
    ----------
    successes, trials : int, array or Series
        With arrays, every table gains a column `group`. A group with 0 trials is `failed`.
    methods : list or dict, optional
        Names, configured built-ins and functions; as a dict, by label.
    level : float
        The confidence or credible level.
    alternative : {"two-sided", "less", "greater"}
        "less" gives upper bounds, and "greater" lower bounds.
    prior : optional
        `(a, b)` for a Beta, by default `(1, 1)`; `[(weight, a, b), ...]` for a mixture of Betas; a
        SciPy distribution; or a density function of p, which need not be normalised.
    claims : str or list of str, optional
        Such as "p < 0.1".
    groups : sequence, optional
        Labels for arrays of counts; by default a Series' index, or the positions.

    Returns
    -------
    Comparison
        Each method's interval, the verdict on each claim, and `sensitivity` to the prior.

    Raises
    ------
    InputError
        If a count or an option is invalid, or no group has trials.

    Examples
    --------
    >>> proportion(3, 25).table[["method", "conf_low", "conf_high"]].round(3)
                method  conf_low  conf_high
    0  clopper_pearson     0.025      0.312
    1           wilson     0.042      0.300
    2         jeffreys     0.035      0.287
    3            bayes     0.044      0.302
    """
    (y, n), labels = parse_counts({"successes": successes, "trials": trials}, groups)
    prior = None if prior is None else parse_prior(prior)
    evaluator = MethodEvaluator(
        Counts(y, n), methods, prior=prior, claims=claims, level=level, alternative=alternative
    )
    title = (
        f"{y[0]:,.0f} out of {n[0]:,.0f}" if labels is None else format_count(len(y), "proportion")
    )
    return ProportionComparison(evaluator, title, labels)


def two_proportions(
    y1: Any,
    n1: Any,
    y2: Any,
    n2: Any,
    *,
    contrast: str = "difference",
    methods: Any = None,
    level: float = 0.95,
    alternative: str = "two-sided",
    prior: Any = None,
    claims: str | Sequence[str] | None = None,
    groups: Any = None,
) -> ProportionComparison:
    """Compare y1 successes in n1 trials with y2 in n2: always group 1 against group 2.

    Parameters
    ----------
    y1, n1, y2, n2 : int, array or Series
        The successes and trials of group 1 and of group 2.
    contrast : {"difference", "risk_ratio", "odds_ratio"}
        The estimand.
    methods, level, alternative, groups
        As for `proportion`.
    prior : optional
        `(a, b)` for a Beta prior on both proportions, or `((a1, b1), (a2, b2))`.
    claims : str or list of str, optional
        Such as "p1 > p2" or "difference > -0.05". By default, that the groups differ.

    Returns
    -------
    Comparison
        Each method's interval, the verdict on each claim, and `sensitivity` to the prior.

    Raises
    ------
    InputError
        If a count or an option is invalid, or no group has trials.

    Examples
    --------
    >>> result = two_proportions(1100, 10**6, 1000, 10**6, claims="p1 > p2")
    >>> result.claims["probability"].round(5).iloc[-1].item()
    0.98549
    """
    checks.validate_choice("contrast", contrast, CONTRASTS)
    (y1, n1, y2, n2), labels = parse_counts({"y1": y1, "n1": n1, "y2": y2, "n2": n2}, groups)
    data = Counts(np.column_stack([y1, y2]), np.column_stack([n1, n2]), contrast)
    prior = None if prior is None else parse_group_priors(prior)
    evaluator = MethodEvaluator(
        data, methods, prior=prior, claims=claims, level=level, alternative=alternative
    )
    title = f"{y1[0]:,.0f}/{n1[0]:,.0f} against {y2[0]:,.0f}/{n2[0]:,.0f}"
    return ProportionComparison(
        evaluator, title if labels is None else format_count(len(y1), "comparison"), labels
    )


class ProportionComparison(CountComparison):
    """A `Comparison` of one proportion or of two."""

    def __init__(self, evaluator: MethodEvaluator, title: str, groups: pd.Index | None) -> None:
        assert isinstance(evaluator.data, Counts)
        self._counts = evaluator.data
        estimand = (
            "a proportion"
            if evaluator.data.group_count == 1
            else f"{CONTRASTS[evaluator.data.kind].subject}, group 1 against group 2"
        )
        super().__init__(
            evaluator,
            title,
            f"Intervals for {estimand}. Each trial is taken as independent.",
            groups,
        )

    def _get_standard_priors(self) -> Mapping[str, Any]:
        return prior_checks.STANDARD_PRIORS

    def _build_exact_factor(self, evidence: ClaimEvidence, prior: Any) -> BayesFactor:
        return prior_checks.build_count_factor(self._counts, evidence, prior)

    def _describe_estimate(self, evidence: ClaimEvidence) -> Wording:
        if self._counts.group_count == 1:
            return describe_estimate(evidence, "The proportion")
        name = CONTRASTS[self._counts.kind].subject.partition(" ")[2]
        return describe_estimate(evidence, f"The {name}, group 1 against group 2,")

    def _check_prior(self, prior: Any) -> Iterator[tuple[str, str, Array, str]]:
        is_contrast = self._counts.group_count > 1
        priors = parse_group_priors(prior) if is_contrast else [parse_prior(prior)]
        columns = (np.atleast_2d(array.T) for array in self._counts.arrays.values())
        for group, (parsed, y, n) in enumerate(zip(priors, *columns), 1):
            suffix, observed = f" for group {group}" * is_contrast, f"{y[0]:,.0f}/{n[0]:,.0f}"
            yield suffix, str(parsed), prior_checks.detect_conflicts(parsed, y, n), observed

    def _compute_densities(self) -> pd.DataFrame | None:
        data = self._counts
        if data.group_count != 1 or self._groups is not None:
            return None
        prior = parse_prior(next(iter(self._user_priors.values()), None))
        return prior_checks.compute_densities(prior, data.successes[0], data.trials[0])

    def _compute_term_densities(self, terms: Sequence[str]) -> dict[str, pd.DataFrame]:
        """The priors are on the groups' proportions, so each group has a panel."""
        data = self._counts
        if self._groups is not None:
            return {}
        priors = parse_group_priors(next(iter(self._user_priors.values()), None))
        return {
            f"group {index}": prior_checks.compute_densities(*group).rename_axis("proportion")
            for index, group in enumerate(zip(priors, data.successes[0], data.trials[0]), 1)
        }

    def _run_stress_test(self, reps: int, **options: Any) -> Results:
        return run_proportion_stress_test(self._evaluator, reps, **options)
