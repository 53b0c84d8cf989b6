"""Decide each claim's outcome. The primary method decides first, and the others then vote."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bothways.analysis.claim_estimates import build_range_context
from bothways.analysis.claims import Claim
from bothways.analysis.evaluator import MethodEvaluator, MethodResult, ResultIndex
from bothways.core.data import Array
from bothways.core.protocols import Context
from bothways.methods.base import BuiltIn
from bothways.methods.catalogue import supports_data
from bothways.models.base import Estimand
from bothways.models.functionals import Scale
from bothways.models.links import LOG
from bothways.report import text
from bothways.report.rounding import Rounding

VERDICT_COLUMNS = ("claim", "term", "outcome", "cause", "explanation")
NOTABLE_DISTANCE = 0.25  # between two intervals, in half-widths


@dataclass(frozen=True)
class ClaimEvidence:
    """The results of the primary and of the voting methods, for one claim on one data set."""

    evaluator: MethodEvaluator
    claim: Claim
    index: ResultIndex
    primary: MethodResult
    results: list[MethodResult]  # of the requested methods

    @property
    def estimand(self) -> Estimand:
        """A function of the terms has its own units."""
        return Estimand() if self.claim.function else self.evaluator.estimand

    @property
    def context(self) -> Context:
        """The level and the alternative of the claim's intervals."""
        context = self.evaluator.context
        return build_range_context(context) if self.claim.is_range else context

    @property
    def is_simultaneous(self) -> bool:
        """Whether intervals and p-values are adjusted for all of an effect's comparisons."""
        effect = self.evaluator.effect
        return effect is not None and effect.is_simultaneous and not self.claim.function

    @property
    def is_difference_claim(self) -> bool:
        """Whether the claim is that a term differs from a value, in either direction."""
        return self.claim.side == 0

    @cached_property
    def voters(self) -> list[MethodResult]:
        return [
            result
            for result in self.results
            if result.status == "ok"
            and result.label != self.evaluator.requested_primary_label
            and getattr(result.method, "has_vote", True)
            and not np.isnan(result.conf_low)
        ]

    @cached_property
    def distinct_voters(self) -> list[MethodResult]:
        """The voters, without those that equal the primary or an earlier voter."""
        results = [self.primary, *self.voters]
        return [each for i, each in enumerate(results) if i and not each.find_equal(results[:i])]

    def find_user_posteriors(self) -> list[MethodResult]:
        """Return the sound results under the user's prior, with robust likelihoods first."""
        results = [
            result
            for result in (self.primary, *self.voters)
            if result.status == "ok" and getattr(result.method, "prior", None) is not None
        ]
        return sorted(results, key=lambda each: not getattr(each.method, "handles_clusters", False))

    def compute_result(self, method: BuiltIn) -> MethodResult | None:
        """Return the result of `method`, requested or not, or None if it is not for these data."""
        if not supports_data(type(method), self.evaluator.data):
            return None
        return self.evaluator.compute_auxiliary_result(method.name, method, self.index)

    @cached_property
    def _is_exponentiated(self) -> bool:
        return self.claim.is_exponentiated or bool(self.estimand.scale)

    @cached_property
    def scale_name(self) -> str:
        """The name of a displayed exponential, such as "odds ratio", or "" if there is none."""
        if not self.estimand.scale:
            return "exponential" if self.claim.is_exponentiated else ""
        return self.evaluator.get_exponential_scale(self.claim.contrast)

    @cached_property
    def rounding(self) -> Rounding:
        return build_result_rounding(self.results, self.estimand.is_ratio)

    def format_level(self) -> str:
        return f"{100 * self.context.level:.10g}%"

    def format_null(self) -> str:
        bounds = [self.claim.null, self.claim.upper][: 1 + self.claim.is_range]
        values = np.exp(bounds) if self._is_exponentiated else bounds
        return " or ".join(map(text.format_bound, values))

    def format_number(self, value: float, is_log: bool = False) -> str:
        """Round as in the tables, or to more digits if that would hide the side of the bound.

        A coefficient on a log scale is exponentiated, unless `is_log` is set.
        """
        is_near_upper = abs(value - self.claim.upper) < abs(value - self.claim.null)
        bound = self.claim.upper if is_near_upper else self.claim.null
        values, format_value = np.array([value, bound]), self.rounding.format_value
        if self._is_exponentiated and not is_log:
            values, format_value = np.exp(values), self.rounding.format_ratio
        for extra_digits in range(5):
            formatted, null = (format_value(float(each), extra_digits) for each in values)
            is_null = formatted == null or (formatted != "-" and float(formatted) == values[1])
            if not is_null or np.isclose(values[0], values[1], rtol=1e-12, atol=0):
                return formatted
        return format_value(float(values[0]))

    def format_limits(self, result: MethodResult, is_log: bool = False) -> str:
        low, high = (self.format_number(x, is_log) for x in (result.conf_low, result.conf_high))
        one_sided = {"greater": f"at least {low}", "less": f"at most {high}"}
        return one_sided.get(self.context.alternative, f"{low} to {high}")

    def format_p_value(self, result: MethodResult) -> str:
        """Return a clause such as ", p = 0.036", or "" if `result` has no p-value."""
        return "" if np.isnan(result.p_value) else f", {text.format_p_clause(result.p_value)}"

    def describe_result(self, result: MethodResult) -> str:
        name = getattr(result.method, "plain_name", "")
        label = f"{name} ({result.label})" if name else result.label
        return f"{label} gives {self.format_limits(result)}{self.format_p_value(result)}"

    @property
    def working_scale(self) -> Scale:
        """The scale on which the estimate is nearly normal: the log, for a ratio or a lift."""
        if self.evaluator.effect and not self.claim.function:
            return self.evaluator.effect.scale
        return Scale(LOG) if self.estimand.is_ratio else Scale()

    @property
    def prior_scale_suffix(self) -> str:
        """The words that follow a prior that is not on the displayed scale."""
        is_logarithmic = self.working_scale != Scale() or bool(self.estimand.scale)
        return " on the log scale" * is_logarithmic

    def convert_to_working_scale(self, values: Any) -> Array:
        return self.working_scale.convert_to_working(np.asarray(values))

    def _get_limits(self, result: MethodResult) -> Array:
        """Return the reported limits on the working scale: one or two."""
        sides = {"greater": [0], "less": [1]}.get(self.context.alternative, [0, 1])
        return np.asarray(self.convert_to_working_scale([result.conf_low, result.conf_high])[sides])

    def compute_half_width(self, result: MethodResult) -> float:
        estimate = self.convert_to_working_scale(result.estimate)
        return float(np.abs(self._get_limits(result) - estimate).mean())

    def compute_shift(self, first: MethodResult, second: MethodResult) -> float:
        """Return the larger difference between the limits, less twice its Monte Carlo error."""
        a, b = self._get_limits(first), self._get_limits(second)
        mc_margin = np.nan_to_num(2 * np.hypot(first.mc_error, second.mc_error), posinf=0)
        shift = np.where(a == b, 0, np.abs(a - b)).max() - mc_margin
        return float(np.nan_to_num(shift, posinf=np.inf))

    def compute_distance(self, first: MethodResult, second: MethodResult) -> float:
        """Return `compute_shift` in units of the smaller half-width."""
        half_width = np.fmin(self.compute_half_width(first), self.compute_half_width(second))
        distance = np.divide(self.compute_shift(first, second), half_width)
        return float(np.nan_to_num(distance, posinf=np.inf))

    def find_most_distant_voter(self) -> tuple[MethodResult, float]:
        """Return the voter whose interval differs most from the primary's, and that distance."""
        distances = [(voter, self.compute_distance(self.primary, voter)) for voter in self.voters]
        return max(distances, key=lambda pair: pair[1], default=(self.primary, 0.0))


def build_result_rounding(results: list[MethodResult], is_ratio: bool) -> Rounding:
    values = [(each.estimate, each.std_error, each.conf_low, each.conf_high) for each in results]
    return Rounding.from_results(values, is_ratio)


def build_term_claim(evaluator: MethodEvaluator, index: int) -> Claim:
    """Return the default test of the term at `index`. Its null is NaN if there is none."""
    term, context = evaluator.terms[index], evaluator.context
    return Claim(term, term, context.contrasts[index], context.null[index], 0)


def list_subjects(evaluator: MethodEvaluator) -> dict[int, Claim]:
    """Return what was asked about, by contrast index: the claims, or without any, every term."""
    indices = range(len(evaluator.terms))
    return dict(zip(evaluator.claim_indices, evaluator.claims)) or {
        index: build_term_claim(evaluator, index) for index in indices
    }


def build_evidence(evaluator: MethodEvaluator, claim: Claim, index: ResultIndex) -> ClaimEvidence:
    primary = evaluator.compute_auxiliary_result(
        evaluator.primary_label, evaluator.primary_method, index
    )
    return ClaimEvidence(evaluator, claim, index, primary, evaluator.get_results(index))


def collect_evidence(evaluator: MethodEvaluator, dataset_count: int) -> Iterator[ClaimEvidence]:
    """Yield the evidence for each claim on each of the first `dataset_count` data sets."""
    for dataset_index in range(dataset_count):
        for claim, contrast_index in zip(evaluator.claims, evaluator.claim_indices):
            yield build_evidence(evaluator, claim, (dataset_index, contrast_index))


def decide_outcome(evidence: ClaimEvidence) -> str:
    """Return "borderline" if twice the Monte Carlo error of the limits changes the outcome."""
    outcomes = {_decide_outcome(evidence, multiple) for multiple in (-2, 0, 2)}
    return outcomes.pop() if len(outcomes) == 1 else "borderline"


def _decide_outcome(evidence: ClaimEvidence, mc_error_multiple: float) -> str:
    side, *voter_sides = (
        result.compute_side(evidence.claim.null, mc_error_multiple)
        for result in (evidence.primary, *evidence.voters)
    )
    if evidence.primary.status != "ok":
        return "undetermined"
    if side == 0:
        return "not_shown"
    if side == -evidence.claim.side:
        return "contradicted"
    return "holds" if set(voter_sides) <= {side} else "depends"
