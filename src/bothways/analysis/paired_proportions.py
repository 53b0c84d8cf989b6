"""The entry point for paired proportions. No result depends on random sampling."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bothways.analysis import prior_checks
from bothways.analysis.count_comparison import CountComparison
from bothways.analysis.counts import parse_pairs
from bothways.analysis.evaluator import MethodEvaluator
from bothways.analysis.evidence import BayesFactor
from bothways.analysis.statements import Wording, describe_estimate
from bothways.analysis.verdict import ClaimEvidence
from bothways.core.data import Array
from bothways.core.errors import format_count, format_list
from bothways.methods import MidP
from bothways.methods.evaluate import evaluate_method
from bothways.methods.paired_proportions import parse_dirichlet_prior
from bothways.methods.proportion.priors import parse_prior
from bothways.models.count_batches import Counts, PairedCounts
from bothways.report import text
from bothways.report.comparison_view import MAX_PRINTED_GROUPS
lazy from bothways.analysis.count_stress import run_paired_stress_test
lazy from bothways.study.results.results import Results

_STANDARD_PRIORS = frozendict(
    {
        "uniform, Dirichlet(1, 1, 1, 1)": (1,) * 4,
        "Jeffreys, 1/2 in each cell": (0.5,) * 4,
        "Perks, 1/4 in each cell": (0.25,) * 4,
        "central, 2 in each cell": (2,) * 4,
    }
)


def compare_paired_proportions(
    both: Any,
    first_only: Any,
    second_only: Any,
    neither: Any,
    *,
    methods: Any = None,
    level: float = 0.95,
    alternative: str = "two-sided",
    prior: Any = None,
    claims: str | Sequence[str] | None = None,
    primary: Any = None,
    groups: Any = None,
) -> PairedComparison:
    """Compare two binary outcomes on the same units: the first proportion minus the second.

    Parameters
    ----------
    both, first_only, second_only, neither : int, array or Series
        The number of pairs with each combination of successes. With arrays, every table gains a
        column `group`. A group with no pairs or a missing count is `failed`.
    methods, level, alternative, groups
        As for `proportion`.
    prior : sequence of four numbers, optional
        The shapes of a Dirichlet prior, in the order of the counts; by default (1, 1, 1, 1).
    claims : str or list of str, optional
        Such as "p1 > p2" or "difference > -0.05". By default, that the proportions differ.
    primary : optional
        The method that decides each claim first; by default `tango`.

    Returns
    -------
    Comparison
        Each method's interval for the term `difference`, the verdict on each claim, and
        McNemar's mid-p test as `mcnemar`.

    Raises
    ------
    InputError
        If a count or an option is invalid, or no group has pairs.

    Examples
    --------
    >>> compare_paired_proportions(6, 1, 7, 7).mcnemar.round(3)
       first_only  second_only  p_value
    0         1.0          7.0    0.039
    """
    counts = {
        "both": both,
        "first_only": first_only,
        "second_only": second_only,
        "neither": neither,
    }
    (a, b, c, d), labels = parse_pairs(counts, groups)
    data = PairedCounts(a, b, c, d)
    prior = None if prior is None else parse_dirichlet_prior(prior)
    evaluator = MethodEvaluator(
        data, methods, prior=prior, claims=claims, level=level, alternative=alternative,
        primary=primary,
    )  # fmt: skip
    title = format_count(len(a), "paired comparison")
    if labels is None:
        successes = f"{a[0] + b[0]:,.0f} against {a[0] + c[0]:,.0f}"
        title = f"{successes} in {format_count(data.sizes[0], 'pair')}"
    return PairedComparison(evaluator, title, labels)


class PairedComparison(CountComparison):
    """A `Comparison` of paired proportions, which also reports McNemar's test."""

    def __init__(self, evaluator: MethodEvaluator, title: str, groups: pd.Index | None) -> None:
        assert isinstance(evaluator.data, PairedCounts)
        self._pairs = evaluator.data
        subject = (
            "Intervals for a difference of paired proportions, the first minus the second. Each "
            "pair is taken as independent."
        )
        super().__init__(evaluator, title, subject, groups)

    @cached_property
    def mcnemar(self) -> pd.DataFrame:
        """The discordant counts and McNemar's mid-p, which is 1 without discordant pairs."""
        b, c = self._pairs.first_only, self._pairs.second_only
        context = replace(
            self._evaluator.context, contrasts=np.ones((1, 1)), null=np.array([0.5]), shared={}
        )
        p_value = evaluate_method(MidP(), Counts(b, b + c), context).p_value[:, 0]
        p_value = np.where(self._pairs.sizes > 0, np.where(b + c > 0, p_value, 1), np.nan)
        table = pd.DataFrame({"first_only": b, "second_only": c, "p_value": p_value})
        return self._add_group_column(table)

    def _get_standard_priors(self) -> Mapping[str, Any]:
        return _STANDARD_PRIORS

    def _check_prior(self, prior: Any) -> Iterator[tuple[str, str, Array, str]]:
        """Check the two shares that determine the difference: discordant, and first of those."""
        shapes = a, b, c, d = parse_dirichlet_prior(prior)
        pairs = self._pairs
        discordant = pairs.first_only + pairs.second_only
        has_conflict = prior_checks.detect_conflicts(
            parse_prior((b, c)), pairs.first_only, discordant
        )
        if max(shapes) > 1:  # a flat Dirichlet's share is not flat, but it is no conflict
            has_conflict |= prior_checks.detect_conflicts(
                parse_prior((b + c, a + d)), discordant, pairs.sizes
            )
        observed = f"{pairs.first_only[0]:,.0f} and {pairs.second_only[0]:,.0f} discordant pairs"
        yield "", f"Dirichlet({', '.join(f'{x:g}' for x in shapes)})", has_conflict, observed

    def _build_exact_factor(self, evidence: ClaimEvidence, prior: Any) -> BayesFactor:
        if evidence.claim.null:
            return BayesFactor.from_reason("it is defined only against equal proportions")
        b, c = (
            cell[evidence.index[0]] for cell in (self._pairs.first_only, self._pairs.second_only)
        )
        shapes, suffix = (
            parse_dirichlet_prior(prior)[1:3],
            " on the first's share of discordant pairs",
        )
        return prior_checks.build_binomial_factor(b, c, 0, shapes, suffix)

    def _describe_estimate(self, evidence: ClaimEvidence) -> Wording:
        return describe_estimate(evidence, "The first proportion minus the second")

    def _build_notes(self) -> list[str]:
        rows = self.mcnemar.head(MAX_PRINTED_GROUPS).dropna(subset="p_value")
        values = [text.format_p_value(p_value) for p_value in rows["p_value"]]
        name = f"McNemar's {'' if self._evaluator.context.two_sided else 'one-sided '}mid-p"
        if self._groups is not None:
            results = (f"{value} for {group}" for value, group in zip(values, rows["group"]))
            notes = [f"{name} is {format_list(results, MAX_PRINTED_GROUPS)}."] if values else []
        elif (b := self._pairs.first_only[0]) + (c := self._pairs.second_only[0]):
            notes = [
                f"{name} is {values[0]}, from {format_count(b, 'pair')} with only the first "
                f"and {c:,.0f} with only the second."
            ]
        else:
            notes = [f"There are no discordant pairs, so {name} is 1."]
        return notes + super()._build_notes()

    def _compute_term_densities(self, terms: Sequence[str]) -> dict[str, pd.DataFrame]:
        """The Bayes factor's prior is on the first's share of the discordant pairs."""
        if self._groups is not None:
            return {}
        shapes = parse_dirichlet_prior(next(iter(self._user_priors.values()), None))[1:3]
        b, c = self._pairs.first_only[0], self._pairs.second_only[0]
        densities = prior_checks.compute_densities(parse_prior(shapes), b, b + c)
        return {"discordant pairs": densities.rename_axis("share with only the first")}

    def _run_stress_test(self, reps: int, **options: Any) -> Results:
        return run_paired_stress_test(self._evaluator, reps, **options)
