"""Word a claim's verdict: the answer, each school's result, and whether the choice matters."""

from typing import NamedTuple

import numpy as np

from bothways.analysis.evaluator import MethodResult
from bothways.analysis.evidence import BayesFactor
from bothways.analysis.verdict import NOTABLE_DISTANCE, ClaimEvidence, decide_outcome
from bothways.core.errors import format_list
from bothways.methods import Jackknife
from bothways.report import text
from bothways.report.comparison_view import OUTCOME_LABELS, Verdict

_MIN_EVIDENCE = 3  # Bayes factors between 1/3 and 3 are inconclusive, and beyond 10 strong
_STRONG_EVIDENCE = 10


class Wording(NamedTuple):
    """A sentence that states an estimate. If it `is_comparative`, it says "higher" or "lower"."""

    sentence: str
    is_comparative: bool = False


def build_verdict(
    evidence: ClaimEvidence,
    wording: Wording,
    diagnosis: tuple[str, ...],
    factor: BayesFactor,
) -> Verdict:
    """`diagnosis` is the cause, and then the sentences that describe it."""
    claim, primary, outcome = evidence.claim, evidence.primary, decide_outcome(evidence)
    label, (cause, *cause_sentences) = OUTCOME_LABELS[outcome], diagnosis
    bayes_factor, prior = factor.compute_values(np.ones(1)).item(), factor.prior
    answer = (
        f"{wording.sentence}: {label}."
        if evidence.evaluator.uses_default_claims and wording.is_comparative and not claim.side
        else f"{wording.sentence}. {_name_claim(evidence)}: {label}."
    )
    schools = {
        "Frequentist": _describe_frequentist_result(evidence),
        "Bayesian": _describe_bayesian_result(evidence, wording, bayes_factor, prior),
    }
    reasons = [
        _describe_evidence(evidence, outcome, bayes_factor),
        _describe_choice(evidence, outcome, cause),
        *cause_sentences,
    ]
    summary = (
        evidence.format_number(primary.estimate),
        evidence.format_limits(primary) + f" ({evidence.format_level()})" * claim.is_range,
        text.format_p_value(primary.p_value),
        text.format_bayes_factor(bayes_factor),
    )
    return Verdict(
        claim.text,
        claim.term,
        outcome,
        cause,
        answer,
        [(school, sentence) for school, sentence in schools.items() if sentence],
        [reason for reason in reasons if reason],
        summary,
    )


def _name_claim(evidence: ClaimEvidence) -> str:
    claim = evidence.claim
    if evidence.evaluator.uses_default_claims:
        relation = {1: "is above", -1: "is below", 0: "differs from"}[claim.side]
        return f"That it {relation} {evidence.format_null()}"
    scale = "" if claim.is_exponentiated else evidence.estimand.scale
    return f"Claim {claim.text}{scale and f' (in {scale})'}"


def describe_estimate(evidence: ClaimEvidence, name: str) -> Wording:
    """State the primary's estimate of the quantity `name`, on the displayed scale."""
    subject = f"The {evidence.scale_name} for {name}" if evidence.scale_name else name
    if np.isnan(evidence.primary.estimate):
        return Wording(f"{subject} has no estimate")
    return Wording(f"{subject} is {evidence.format_number(evidence.primary.estimate)}")


def describe_intervals(evidence: ClaimEvidence, wording: Wording) -> str:
    """State an estimate that has no claim, with each school's interval."""
    clauses = [_describe_frequentist_result(evidence, has_p_value=False)]
    selected = _select_posterior(evidence)
    if selected and selected[0].method.school == "bayesian":
        limits, name = evidence.format_limits(selected[0]), selected[1]
        noun = "interval" if evidence.context.two_sided else "bound"
        clauses.append(f"{evidence.format_level()} credible {noun} {limits} ({name})")
    if evidence.primary.status != "ok":
        clauses = [evidence.primary.status]
    return f"{wording.sentence}: {'; '.join(filter(None, clauses))}."


def _describe_frequentist_result(evidence: ClaimEvidence, has_p_value: bool = True) -> str:
    results = (evidence.primary, *evidence.voters)
    result = next((each for each in results if each.method.school != "bayesian"), None)
    if result is None or np.isnan(result.conf_low):
        return ""
    if result.status != "ok" and result.conf_low == result.conf_high:
        return ""
    name = "CI" if evidence.context.two_sided else "confidence bound"
    limits = evidence.format_limits(result)
    if evidence.estimand.scale and not (
        evidence.claim.is_exponentiated or evidence.evaluator.uses_default_claims
    ):
        limits += f" ({evidence.format_limits(result, is_log=True)} in {evidence.estimand.scale})"
    source = result.label + ", simultaneous" * evidence.is_simultaneous
    if evidence.claim.is_range:
        source += f", two one-sided tests at {100 * evidence.context.tail:.10g}% each"
    p_clause = evidence.format_p_value(result) * has_p_value
    return f"{evidence.format_level()} {name} {limits}{p_clause} ({source})"


def _select_posterior(evidence: ClaimEvidence) -> tuple[MethodResult, str] | None:
    """Return the Bayesian answer and its name, preferring the user's prior to a default one.

    Under a flat prior, the posterior from the jackknife's likelihood has the jackknife's tails.
    """
    primary = evidence.primary
    if primary.method.school == "bayesian":
        return primary, primary.label
    if posteriors := evidence.find_user_posteriors():
        return posteriors[0], f"your prior, {posteriors[0].label}"
    if isinstance(primary.method, Jackknife) and not evidence.is_simultaneous:
        return (primary, "flat prior") if primary.status == "ok" else None
    voter = next((each for each in evidence.voters if each.method.school == "bayesian"), None)
    return (voter, voter.label) if voter else None


def _describe_bayesian_result(
    evidence: ClaimEvidence, wording: Wording, bayes_factor: float, prior: str
) -> str:
    claim, clauses = evidence.claim, []
    if selected := _select_posterior(evidence):
        posterior, name = selected
        is_upper = claim.side > 0 if claim.side else posterior.above > posterior.below
        probability = posterior.above if is_upper else posterior.below
        if claim.side:
            event = "of the range" if claim.is_range else "of the claim"
        elif wording.is_comparative and claim.null == evidence.estimand.null:
            event = f"that it is {'higher' if is_upper else 'lower'}"
        else:
            event = f"that it is {'above' if is_upper else 'below'} {evidence.format_null()}"
        if posterior.method.school == "bayesian":
            name += f": {evidence.format_limits(posterior)}"
        if not np.isnan(probability):
            clauses.append(f"{text.format_probability(probability)} probability {event} ({name})")
    if not np.isnan(bayes_factor):
        ratio = max(bayes_factor, np.divide(1, bayes_factor))
        strength = "strong" if ratio > _STRONG_EVIDENCE else "moderate"
        grade = f"{strength} evidence of {_name_hypotheses(evidence)[bool(bayes_factor > 1)]}"
        clauses.append(
            f"Bayes factor {text.format_bayes_factor(bayes_factor)}, "
            f"{grade if ratio > _MIN_EVIDENCE else 'inconclusive'}, under {prior}"
        )
    return "; ".join(clauses)


def _name_hypotheses(evidence: ClaimEvidence) -> tuple[str, str]:
    """Return the null and the alternative. Only the estimand's own null value means no effect."""
    if evidence.estimand.has_default_test and evidence.claim.null == evidence.estimand.null:
        return "no effect", "an effect"
    difference = f"difference from {evidence.format_null()}"
    return f"no {difference}", f"a {difference}"


def _describe_evidence(evidence: ClaimEvidence, outcome: str, bayes_factor: float) -> str:
    """Say where the p-value and the Bayes factor disagree, and why a claim is not shown."""
    if outcome == "undetermined" or np.isnan(bayes_factor):
        return ""
    null, alternative = _name_hypotheses(evidence)
    if evidence.primary.compute_side(evidence.claim.null):
        return (
            f"The schools disagree: p < {1 - evidence.evaluator.context.level:.3g}, but the Bayes "
            f"factor favours {null}, since the prior expects a larger one."
            if bayes_factor < 1
            else ""
        )
    if bayes_factor < 1 / _MIN_EVIDENCE:
        return (
            f"The data are enough to speak against {alternative} of the size that the prior "
            "expects."
        )
    if bayes_factor > _MIN_EVIDENCE:
        return f"The schools disagree: the Bayes factor favours {alternative} that p does not show."
    return f"There is too little data to tell {alternative} from none."


def _describe_choice(evidence: ClaimEvidence, outcome: str, cause: str) -> str:
    claim, primary, voters = evidence.claim, evidence.primary, evidence.distinct_voters
    null, alternative = claim.null, evidence.context.alternative
    if outcome == "undetermined":
        return f"The primary method, {primary.label}, gives no sound answer ({primary.status})."
    if (alternative, claim.side) in (("greater", -1), ("less", 1)):
        return f'With alternative="{alternative}", no bound can support this claim.'
    if outcome == "borderline":
        unstable = [
            each.label
            for each in (primary, *voters)
            if each.compute_side(null, -2) != each.compute_side(null, 2)
        ]
        return (
            f"For {format_list(unstable, 3)}, a limit is within Monte Carlo error of "
            f"{evidence.format_null()}. Use more draws."
        )
    if opposing_results := [
        v for v in voters if v.compute_side(null) != primary.compute_side(null)
    ]:
        first, *others = sorted(
            opposing_results, key=lambda each: not getattr(each.method, "plain_name", "")
        )
        labels = format_list((each.label for each in others), 3)
        also = f"; {labels} also differ{'s' * (len(others) == 1)}" if others else ""
        reason = (
            ""
            if cause != "none" or evidence.compute_distance(primary, first) > NOTABLE_DISTANCE
            else f" The intervals are similar, but a limit is close to {evidence.format_null()}."
        )
        return (
            f"The choice of method matters here: {evidence.describe_result(first)}{also}.{reason}"
        )
    for result in evidence.results:
        is_different = result.compute_side(null) != primary.compute_side(null)
        is_classical = getattr(result.method, "plain_name", "") and not np.isnan(result.conf_low)
        if is_classical and is_different and cause != "clusters":  # that cause gives the figures
            return (
                f"The choice of method matters here: {evidence.describe_result(result)}, but has "
                "a caution and no vote."
            )
    if not voters:
        return "No other method gives a separate check."
    if cause == "none":
        return "The choice of method does not change the conclusion."
    return "The choice of method changes the interval, but not the conclusion."
