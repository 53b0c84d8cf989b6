"""Bayes factors and tipping priors for the claims that a term differs from a value."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from bothways.analysis.evaluator import MethodEvaluator, MethodResult
from bothways.analysis.verdict import ClaimEvidence
from bothways.core.data import Array
from bothways.core.errors import format_list
from bothways.methods.catalogue import format_setting
from bothways.models.base import Model
from bothways.models.priors import list_prior_indices, list_prior_terms, parse_prior_distributions
from bothways.numerics import bayes_factors
from bothways.numerics.t_likelihood import DistributionPrior
from bothways.report import text

EVIDENCE_COLUMNS = (
    "claim", "term", "method", "p_value", "bayes_factor", "bayes_factor_low", "bayes_factor_high",
    "prior", "tipping_sd",
)  # fmt: skip
DEFAULT_CAUCHY_SCALE = np.sqrt(0.5)
_SCALE_MULTIPLES = np.array([1, 0.5, 2])


@dataclass(frozen=True)
class BayesFactor:
    """BF₁₀ as a function of the prior's scale.

    `compute_log` maps multiples of the scale to log BF₁₀. Without it there is no Bayes factor,
    and `prior` gives the reason in place of the prior's description.
    """

    prior: str
    compute_log: Callable[[Array], Array] | None = None

    @classmethod
    def from_reason(cls, reason: str) -> Self:
        return cls(f"none: {reason}")

    @np.errstate(all="ignore")
    def compute_values(self, multiples: Array) -> Array:
        if self.compute_log is None:
            return np.full(len(multiples), np.nan)
        return np.asarray(np.exp(self.compute_log(multiples)))


@dataclass(frozen=True)
class Likelihood:
    """A method's result as a t likelihood. For a ratio, all values are of its logarithm."""

    estimate: float
    std_error: float
    df: float
    null: float

    @classmethod
    def from_result(
        cls, evidence: ClaimEvidence, result: MethodResult, max_wald_ratio: float = 1.25
    ) -> Self | None:
        """Return None if `result` has a caution, or no finite estimate and standard error.

        If the z of the method's own p-value exceeds Wald's by `max_wald_ratio`, as near
        separation, the standard error is the one that reproduces that p-value.
        """
        estimate, null = evidence.convert_to_working_scale([result.estimate, evidence.claim.null])
        se = np.divide(result.std_error, evidence.working_scale.compute_slope(estimate))
        z = -special.ndtri(np.minimum(result.below, result.above))
        implied_se = abs(estimate - null) / z
        if np.isinf(result.df) and 1 < z < np.inf and not implied_se * max_wald_ratio > se:
            se = implied_se
        if result.status != "ok" or not (np.isfinite(estimate - null) and 0 < se < np.inf):
            return None
        return cls(estimate, float(se), result.df, null)

    @property
    def t(self) -> float:
        return (self.estimate - self.null) / self.std_error


def find_user_prior(evidence: ClaimEvidence) -> tuple[float, float] | DistributionPrior | None:
    """Return the first method's prior on the claim's term, if any method has one."""
    evaluator, claim = evidence.evaluator, evidence.claim
    terms, indices = (
        list_prior_terms(evaluator.data),
        list_prior_indices(evaluator.data, claim.term),
    )
    for result in (evidence.primary, *evidence.results):
        if isinstance(prior := getattr(result.method, "prior", None), Mapping):
            for index, parsed in parse_prior_distributions(prior, terms).items():
                if index in indices:
                    return parsed
    return None


def build_t_factor(
    evidence: ClaimEvidence, result: MethodResult, unit: float | None
) -> BayesFactor:
    """Use the user's prior on the term, or else the default prior on the effect over `unit`."""
    if result.method.school == "bayesian":
        return BayesFactor.from_reason(f"{result.label} gives a posterior, not a likelihood")
    if (likelihood := Likelihood.from_result(evidence, result)) is None:
        return BayesFactor.from_reason(f"{result.label} has no sound estimate and standard error")
    if (prior := find_user_prior(evidence)) is not None:
        factor = _build_user_factor(likelihood, prior)
    elif unit is not None and 0 < unit < np.inf:
        factor = _build_default_factor(likelihood, unit)
    else:
        return BayesFactor.from_reason("this quantity has no default prior, and none was given")
    return replace(factor, prior=factor.prior + evidence.prior_scale_suffix)


def _build_default_factor(likelihood: Likelihood, unit: float) -> BayesFactor:
    """Return the Bayes factor under Cauchy(0, √2/2) on the effect divided by `unit`."""
    scale = DEFAULT_CAUCHY_SCALE * unit
    return BayesFactor(
        f"Cauchy({likelihood.null:g}, {text.format_significant(scale)})",
        lambda multiples: bayes_factors.compute_cauchy_log_factor(
            likelihood.t, likelihood.df, multiples * scale / likelihood.std_error
        ),
    )


def _build_user_factor(
    likelihood: Likelihood, prior: tuple[float, float] | DistributionPrior
) -> BayesFactor:
    """Scale `prior` about its median, or about the bound of a one-sided support."""
    estimate, se, df, t = likelihood.estimate, likelihood.std_error, likelihood.df, likelihood.t
    if isinstance(prior, tuple):
        mean, sd = (prior[0] - likelihood.null) / se, prior[1] / se
        return BayesFactor(
            describe_prior(prior),
            lambda multiples: bayes_factors.compute_normal_log_factor(t, df, mean, multiples * sd),
        )
    bounds = [bound for bound in prior.distribution.support() if np.isfinite(bound)]
    center = bounds[0] if len(bounds) == 1 else prior.distribution.median()

    def compute_log(multiple: float) -> float:  # a wider prior equals a narrower likelihood
        scaled = center + (estimate - center) / multiple
        return bayes_factors.compute_distribution_log_factor(prior, scaled, se / multiple, df, t)

    return BayesFactor(describe_prior(prior), np.vectorize(compute_log))


def describe_prior(prior: tuple[float, float] | DistributionPrior) -> str:
    if isinstance(prior, tuple):
        return f"normal(mean {prior[0]:g}, SD {prior[1]:g})"
    return format_setting(prior.distribution)


def describe_method_priors(evaluator: MethodEvaluator, model: Model) -> list[str]:
    """Return sentences that state the prior of each method that takes one."""
    methods = evaluator.methods
    labels_by_prior = defaultdict[str, list[str]](list)
    for label, method in methods.items():
        if isinstance(prior := getattr(method, "prior", None), Mapping):
            parsed = zip(prior, parse_prior_distributions(prior, list(prior)).values())
            phrases = (f"{describe_prior(each)} on {term}" for term, each in parsed)
            labels_by_prior[format_list(phrases)].append(label)
        elif prior is not None:
            parts = prior if isinstance(prior, tuple) and not np.isscalar(prior[0]) else [prior]
            labels_by_prior[format_list(map(format_setting, parts))].append(label)
    sentences = [
        f"The prior of {format_list(labels)} was {prior}."
        for prior, labels in labels_by_prior.items()
    ]
    has_user_prior = bool(sentences)
    if has_user_prior and evaluator.estimand.scale:
        sentences.append(f"Priors are in {evaluator.estimand.scale}.")
    if has_user_prior and evaluator.effect and evaluator.effect.is_logarithmic:
        sentences.append("A prior on the effect is on the log of the ratio.")
    uses_default = any(
        method.name == "bayes" and isinstance(getattr(method, "prior", False), Mapping | None)
        for method in methods.values()
    )
    if uses_default:
        subject = "Otherwise the" if sentences else "The"
        sentences.append(f"{subject} prior of the model's posterior was {model.default_prior}.")
    return sentences


def build_evidence_row(
    evidence: ClaimEvidence, result: MethodResult, factor: BayesFactor
) -> tuple[str | float, ...]:
    """Return the values of EVIDENCE_COLUMNS."""
    values, tipping_sd = factor.compute_values(_SCALE_MULTIPLES), np.nan
    likelihood = Likelihood.from_result(evidence, result, max_wald_ratio=0)
    if likelihood is not None and result.compute_side(evidence.claim.null):
        tail = evidence.context.tail
        if np.isfinite(likelihood.df):  # a simultaneous interval has a smaller tail
            critical_value = evidence.compute_half_width(result) / likelihood.std_error
            tail = special.stdtr(likelihood.df, -critical_value)
        tipping_sd = likelihood.std_error * bayes_factors.find_tipping_sd(
            likelihood.t, likelihood.df, tail
        )
    labels = evidence.claim.text, evidence.claim.term, result.label
    return *labels, result.p_value, values[0], values.min(), values.max(), factor.prior, tipping_sd
