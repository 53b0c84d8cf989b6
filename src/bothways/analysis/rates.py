"""The entry points for one and two rates. No result depends on random sampling."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bothways.analysis import rate_priors
from bothways.analysis.count_comparison import CountComparison
from bothways.analysis.counts import parse_events
from bothways.analysis.evaluator import MethodEvaluator
from bothways.analysis.evidence import BayesFactor
from bothways.analysis.statements import Wording, describe_estimate
from bothways.analysis.verdict import ClaimEvidence
from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import format_count
from bothways.methods.rates.posterior import GammaPrior, parse_gamma_prior, parse_gamma_priors
from bothways.models.count_batches import Events
from bothways.models.rates import RATE_CONTRASTS
from bothways.models.registry import MODELS
lazy from bothways.analysis.count_stress import run_rate_stress_test
lazy from bothways.study.results.results import Results


def estimate_rate(
    events: Any,
    exposure: Any,
    *,
    methods: Any = None,
    level: float = 0.95,
    alternative: str = "two-sided",
    prior: Any = None,
    claims: str | Sequence[str] | None = None,
    primary: Any = None,
    groups: Any = None,
) -> RateComparison:
    """Compute intervals for the rate of events for each unit of exposure, or for many rates.

    Parameters
    ----------
    events, exposure : number, array or Series
        A Poisson count, and the time or other amount in which it arose. With arrays, every table
        gains a column `group`. A group with no exposure or a missing value is `failed`.
    methods, level, alternative, groups
        As for `proportion`.
    prior : optional
        `(shape, rate)` for a gamma prior that is worth `shape` events in an exposure of `rate`,
        or a `scipy.stats.gamma`. The default is Jeffreys' prior, `(0.5, 0)`.
    claims : str or list of str, optional
        Such as "rate < 0.02".
    primary : optional
        The method that decides each claim first; by default `garwood`.

    Returns
    -------
    Comparison
        Each method's interval for the term `rate`, and the verdict on each claim.

    Raises
    ------
    InputError
        If a count, an exposure or an option is invalid, or no group has exposure.

    Examples
    --------
    >>> estimate_rate(3, 410).table[["method", "conf_low", "conf_high"]].round(4)
        method  conf_low  conf_high
    0  garwood    0.0015     0.0214
    1    mid_p    0.0019     0.0199
    2    score    0.0025     0.0215
    3    bayes    0.0021     0.0195
    """
    (y, t), labels = parse_events({"events": events, "exposure": exposure}, groups)
    prior = None if prior is None else parse_gamma_prior(prior)
    evaluator = MethodEvaluator(
        Events(y, t), methods, prior=prior, claims=claims, level=level, alternative=alternative,
        primary=primary,
    )  # fmt: skip
    title = _format_events(y, t) if labels is None else format_count(len(y), "rate")
    return RateComparison(evaluator, title, labels)


def compare_rates(
    events1: Any,
    exposure1: Any,
    events2: Any,
    exposure2: Any,
    *,
    contrast: str = "ratio",
    methods: Any = None,
    level: float = 0.95,
    alternative: str = "two-sided",
    prior: Any = None,
    claims: str | Sequence[str] | None = None,
    primary: Any = None,
    groups: Any = None,
) -> RateComparison:
    """Compare two rates of events: always group 1 against group 2.

    Parameters
    ----------
    events1, exposure1, events2, exposure2 : number, array or Series
        The Poisson count and the exposure of each group, as for `estimate_rate`.
    contrast : {"ratio", "difference"}
        The estimand, and the name of its term.
    methods, level, alternative, groups
        As for `proportion`.
    prior : optional
        One gamma prior for both rates, as for `estimate_rate`, or a pair of them.
    claims : str or list of str, optional
        Such as "ratio < 0.8" or "rate1 > rate2". By default, that the rates differ.
    primary : optional
        The method that decides each claim first; by default `conditional_exact` for a ratio and
        `score` for a difference.

    Returns
    -------
    Comparison
        Each method's interval, and the verdict on each claim.

    Raises
    ------
    InputError
        If a count, an exposure or an option is invalid, or no comparison has both exposures.

    Examples
    --------
    >>> compare_rates(11, 800, 23, 3011).table[["method", "conf_low", "conf_high"]].round(2)[:1]
                  method  conf_low  conf_high
    0  conditional_exact      0.79       3.84
    """
    model = RATE_CONTRASTS[checks.validate_choice("contrast", contrast, RATE_CONTRASTS)]
    values = {
        "events1": events1,
        "exposure1": exposure1,
        "events2": events2,
        "exposure2": exposure2,
    }
    (y1, t1, y2, t2), labels = parse_events(values, groups)
    data = Events(np.column_stack([y1, y2]), np.column_stack([t1, t2]), model.kind)
    prior = None if prior is None else parse_gamma_priors(prior)
    evaluator = MethodEvaluator(
        data, methods, prior=prior, claims=claims, level=level, alternative=alternative,
        primary=primary,
    )  # fmt: skip
    title = f"{_format_events(y1, t1)}, against {y2[0]:,.0f} in {t2[0]:,.10g}"
    return RateComparison(
        evaluator, title if labels is None else format_count(len(y1), "comparison"), labels
    )


def _format_events(events: Array, exposure: Array) -> str:
    return f"{format_count(events[0], 'event')} in an exposure of {exposure[0]:,.10g}"


class RateComparison(CountComparison):
    """A `Comparison` of one rate or of two."""

    def __init__(self, evaluator: MethodEvaluator, title: str, groups: pd.Index | None) -> None:
        assert isinstance(evaluator.data, Events)
        self._events, self._is_contrast = evaluator.data, evaluator.data.events.ndim > 1
        estimand = "a rate, in events for each unit of exposure"
        if self._is_contrast:
            estimand = f"{MODELS[evaluator.data.kind].subject}, group 1 against group 2"
        subject = f"Intervals for {estimand}. Events are taken as independent (Poisson counts)."
        super().__init__(evaluator, title, subject, groups)

    def _parse_priors(self, prior: Any) -> Sequence[GammaPrior]:
        return parse_gamma_priors(prior) if self._is_contrast else [parse_gamma_prior(prior)]

    def _get_standard_priors(self) -> Mapping[str, Any]:
        return rate_priors.STANDARD_PRIORS

    def _check_prior(self, prior: Any) -> Iterator[tuple[str, str, Array, str]]:
        columns = (np.atleast_2d(array.T) for array in self._events.arrays.values())
        for group, (parsed, y, t) in enumerate(zip(self._parse_priors(prior), *columns), 1):
            suffix = f" for group {group}" * self._is_contrast
            has_conflict = rate_priors.detect_conflicts(parsed, y, t)
            yield suffix, str(parsed), has_conflict, _format_events(y, t)

    def _build_exact_factor(self, evidence: ClaimEvidence, prior: Any) -> BayesFactor:
        y, t = (array[evidence.index[0]] for array in self._events.arrays.values())
        null, priors = evidence.claim.null, self._parse_priors(prior)
        if not self._is_contrast:
            return rate_priors.build_rate_factor(y, t, null, priors[0])
        if evidence.estimand.is_ratio:
            return rate_priors.build_ratio_factor(y, t, null, priors)
        if null:
            return BayesFactor.from_reason("for a difference, it is defined only against 0")
        return rate_priors.build_ratio_factor(y, t, 1, priors)

    def _describe_estimate(self, evidence: ClaimEvidence) -> Wording:
        if not self._is_contrast:
            return describe_estimate(evidence, "The rate")
        name = MODELS[self._events.kind].subject.partition(" ")[2]
        return describe_estimate(evidence, f"The {name}, group 1 against group 2,")

    def _build_notes(self) -> list[str]:
        notes = super()._build_notes()
        if self._evaluator.estimand.is_ratio and (self._events.events.sum(axis=1) == 0).any():
            notes.append(
                "Without events in either group, the data say nothing about the ratio: the "
                "confidence intervals hold every value, and a posterior reflects its prior."
            )
        return notes

    def _compute_densities(self) -> pd.DataFrame | None:
        if self._is_contrast or self._groups is not None:
            return None
        prior = parse_gamma_prior(next(iter(self._user_priors.values()), None))
        return rate_priors.compute_densities(
            prior, self._events.events[0], self._events.exposure[0]
        )

    def _compute_term_densities(self, terms: Sequence[str]) -> dict[str, pd.DataFrame]:
        """The priors are on the groups' rates, so each group has a panel."""
        if self._groups is not None:
            return {}
        priors = self._parse_priors(next(iter(self._user_priors.values()), None))
        groups = zip(priors, self._events.events[0], self._events.exposure[0])
        return {
            f"group {index}": rate_priors.compute_densities(*group).rename_axis("rate")
            for index, group in enumerate(groups, 1)
        }

    def _run_stress_test(self, reps: int, **options: Any) -> Results:
        return run_rate_stress_test(self._evaluator, reps, **options)
