"""State a statistic's estimate, its sample and its notes in the words of its data."""

from functools import partial

import numpy as np

from bothways.analysis.evaluator import MethodEvaluator
from bothways.analysis.regression_priors import check_priors
from bothways.analysis.statements import Wording, describe_estimate
from bothways.analysis.verdict import ClaimEvidence, build_evidence, build_term_claim
from bothways.core.errors import format_count, format_list
from bothways.core.estimates import Estimates
from bothways.methods import BayesRobust
from bothways.models.observations import Observations
from bothways.models.statistic_definition import ExpressionStatistic
from bothways.models.statistics.function_fit import FunctionFit
from bothways.models.statistics.group_rows import GroupRows
from bothways.models.statistics.registry import get_statistic_fit
from bothways.models.statistics.row_fit import RankFit
from bothways.report import text

_MAX_LISTED_GROUPS = 8
_CALL_SOURCES = {
    "multinomial": "bootstrap resamples",
    "exponential": "Bayesian bootstrap resamples",
    "jackknife": "jackknife samples",
}


def describe_sample(data: Observations, by_name: str, cluster_name: str) -> str:
    size = f"Estimated from {format_count(data.row_count, 'row')}"
    if data.levels:
        counts = (f"{count:,} in {level}" for level, count in zip(data.levels, data.row_counts))
        size += f", by {by_name}: {format_list(counts, _MAX_LISTED_GROUPS)}"
    if data.cluster is None:
        return f"{size}. Each row is taken as independent."
    spanning = ", and span the groups" * (len(data.strata) < data.group_count)
    clusters = f"{data.cluster.max() + 1:,} clusters of {cluster_name}"
    return f"{size}. The {clusters} are taken as independent{spanning}."


def _get_group_evidence(evaluator: MethodEvaluator, group: int) -> ClaimEvidence:
    return build_evidence(evaluator, build_term_claim(evaluator, group), (0, group))


def describe_statistic_estimate(
    data: Observations, evidence: ClaimEvidence, by_name: str
) -> Wording:
    name, term, estimate = data.statistic.text, evidence.claim.term, evidence.primary.estimate
    if not data.levels and not evidence.claim.function:
        return describe_estimate(evidence, name)
    if term in data.levels:
        return describe_estimate(evidence, f"{name} with {by_name} = {term}")
    if term not in data.terms or np.isnan(estimate):
        return describe_estimate(evidence, f"For {name}, {term}")
    group = data.terms.index(term) - data.group_count + 1
    setting, reference = f"with {by_name} = {data.levels[group]}", f"with {data.levels[0]}"
    groups = [_get_group_evidence(evidence.evaluator, index) for index in (group, 0)]
    values = " against ".join(each.format_number(each.primary.estimate) for each in groups)
    number, is_positive = evidence.format_number(estimate), groups[1].primary.estimate > 0
    if data.contrast == "ratio" or (data.contrast == "lift" and not is_positive) or estimate == 0:
        preposition = "from" if data.contrast == "difference" else "to"
        subject = f"The {data.contrast} of {name} {setting} {preposition} that {reference}"
        return Wording(f"{subject} is {number} ({values})")
    change = number.lstrip("-")
    if data.contrast == "lift":
        change, values = f"{100 * float(change):.10g}%", f"{values}, a lift of {number}"
    direction = "lower" if estimate < 0 else "higher"
    return Wording(f"{name} is {change} {direction} {setting} than {reference} ({values})", True)


def describe_groups(data: Observations, evaluator: MethodEvaluator) -> list[str]:
    """Return a sentence with each group's interval from the primary method, if there are groups."""
    descriptions = []
    for index, level in enumerate(data.levels[: _MAX_LISTED_GROUPS + 1]):
        evidence = _get_group_evidence(evaluator, index)
        result = evidence.primary
        limits = evidence.format_limits(result) if result.status == "ok" else "no sound interval"
        descriptions.append(f"{level}, {evidence.format_number(result.estimate)} ({limits})")
    if len(data.levels) > _MAX_LISTED_GROUPS:
        descriptions[-1] = "the table has the others"
    summary = f"Each group, by {evaluator.primary_label}: {'; '.join(descriptions)}."
    return [summary] if descriptions else []


def _describe_function_failures(fit: FunctionFit) -> list[str]:
    notes = []
    for source, label in _CALL_SOURCES.items():
        by_cause = sorted(fit.failures[source].values(), key=len, reverse=True)
        if count := sum(map(len, by_cause)):
            causes = format_list((f"{each[0]} ({len(each):,})" for each in by_cause), 3)
            notes.append(
                f"{fit.data.statistic.text} failed in {count:,} of {fit.call_counts[source]:,} "
                f"{label}, which are left out: {causes}."
            )
    return notes


def _describe_lost_resamples(data: Observations, evaluator: MethodEvaluator) -> list[str]:
    fractions = (
        np.max(np.where(np.isnan(each.conf_low), 0, each.lost))
        for each in evaluator.estimates.values()
    )
    if not (fraction := max(fractions)) > 0:
        return []
    return [
        f"{data.statistic.text} is undefined in up to {text.format_probability(fraction)} of the "
        "resamples, which are left out."
    ]


def _describe_ties(fit: RankFit) -> list[str]:
    """Report a quantile that falls on a value which many rows share."""
    if fit.data.statistic.single_aggregate_name != "quantile":
        return []
    counts = [
        np.count_nonzero(rows.sorted_values == estimate.item())
        for rows, estimate in zip(fit.groups, fit.group_estimates)
    ]
    group = int(np.argmax(counts / np.sqrt(fit.data.row_counts)))
    if counts[group] < max(np.sqrt(fit.data.row_counts[group]), 3):
        return []
    return [
        f"{counts[group]:,} rows tie at the quantile {fit.group_estimates[group].item():g}, so it "
        "moves in steps and can hide a real change. The share of rows above a value, as in "
        "mean(x > 3), does not."
    ]


def _depends_on_row_count(data: Observations) -> bool:
    """Return whether an expression with a sum changes much if every row is doubled."""
    statistic = data.statistic
    if not isinstance(statistic, ExpressionStatistic):
        return False
    sums = [aggregate.name == "sum" for aggregate in statistic.aggregates]
    if not any(sums):
        return False
    rows = np.arange(data.row_count)[:: -(-data.row_count // 10_000)]
    group = GroupRows(data.values.swapaxes(0, 1)[..., rows], statistic.aggregates)
    values = group.compute_aggregates(np.ones((1, len(rows))))
    doubled = statistic.combine_aggregates([x * (1 + is_sum) for x, is_sum in zip(values, sums)])
    return not np.isclose(
        doubled, statistic.combine_aggregates(values), atol=0, equal_nan=True
    ).all()


def _estimate_terms(evaluator: MethodEvaluator, indices: list[int]) -> list[Estimates]:
    """Return the t likelihood of the terms at `indices`, which is that of `bayes_robust`."""
    result = evaluator.evaluate_auxiliary_method("flat prior", BayesRobust())
    return [result.map_arrays(lambda array: np.broadcast_to(array, evaluator.shape)[:, indices])]


def build_notes(data: Observations, evaluator: MethodEvaluator) -> list[str]:
    fit, notes = get_statistic_fit(data, evaluator.context), []
    evaluator.evaluate_auxiliary_method(evaluator.primary_label, evaluator.primary_method)
    if isinstance(fit, FunctionFit):
        notes += _describe_function_failures(fit)
    else:
        notes += _describe_lost_resamples(data, evaluator)
    if isinstance(fit, RankFit):
        notes += _describe_ties(fit)
    if data.levels and _depends_on_row_count(data):
        notes.append(
            "A total grows with its group's size, and the intervals take each size as fixed. To "
            "compare groups of different or random sizes, use a mean or a ratio of sums."
        )
    if data.is_mean and data.cluster is None and np.isin(data.values, (0, 1)).all():
        function = "two_proportions" if data.levels else "proportion"
        notes.append(f"The values are 0 or 1. With few of either, {function} is more accurate.")
    return notes + check_priors(evaluator, data.terms, partial(_estimate_terms, evaluator))
