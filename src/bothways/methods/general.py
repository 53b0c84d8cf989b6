"""The methods that have one name across several kinds of data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, singledispatch
from typing import Any, cast

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.base import BuiltIn, Sampled
from bothways.methods.contrasts import WaldContrast
from bothways.methods.glm.posterior import summarize_absorbed_posterior, summarize_glm_posterior
from bothways.methods.linear.posterior import summarize_gaussian_posterior
from bothways.methods.linear.random_intercept import summarize_random_intercept_posterior
from bothways.methods.paired_proportions import summarize_paired_posterior
from bothways.methods.proportion.base import ProportionInterval
from bothways.methods.proportion.exact import BinomialMidP
from bothways.methods.proportion.normal import Wilson, compute_wald_limits
from bothways.methods.proportion.posterior import summarize_proportion_posterior
from bothways.methods.rates import posterior as rate_posterior
from bothways.methods.rates.conditional import compute_conditional_interval
from bothways.methods.rates.difference import DifferenceScore
from bothways.methods.rates.one_rate import PoissonMidP, PoissonScore, PoissonWald
from bothways.methods.robust_posterior import BayesRobust
from bothways.methods.statistics.posterior import summarize_statistic_posterior
from bothways.methods.two_proportions.posterior import summarize_contrast_posterior
from bothways.models.absorbed.poisson import AbsorbedPoissonSolver
from bothways.models.batches import ROW_FEATURES, Batch, Feature
from bothways.models.count_batches import CountBatch, Events
from bothways.models.gaussian_fit import GaussianFit
from bothways.models.observations import Observations
from bothways.models.proportions import CONTRASTS
from bothways.models.random_intercept_fit import RandomInterceptFit
from bothways.models.registry import GROUP_CONTRASTS, MODELS, get_fit
from bothways.models.statistic_definition import STATISTIC_KINDS

# Sampling serves any likelihood. A fit with a closed form registers an override.
summarize_regression_posterior: Any = singledispatch(summarize_glm_posterior)
summarize_regression_posterior.register(AbsorbedPoissonSolver, summarize_absorbed_posterior)
summarize_regression_posterior.register(GaussianFit, summarize_gaussian_posterior)
summarize_regression_posterior.register(RandomInterceptFit, summarize_random_intercept_posterior)

_COUNT_POSTERIORS: dict[str, Callable[[Any, Context, Any], Estimates]] = {
    "p": summarize_proportion_posterior,
    **dict.fromkeys(CONTRASTS, summarize_contrast_posterior),
    "rate": rate_posterior.summarize_rate,
    "rate_ratio": rate_posterior.summarize_ratio,
    "rate_difference": rate_posterior.summarize_difference,
    "paired_difference": summarize_paired_posterior,
}
QUADRATURE_KINDS = (*CONTRASTS, "rate_difference", "paired_difference")
_SCORE_INTERVALS: dict[str, Callable[[Events, Context], Estimates]] = {
    "rate": PoissonScore(),
    "rate_ratio": partial(compute_conditional_interval, Wilson()),
    "rate_difference": DifferenceScore(),
}


@dataclass(frozen=True)
class Wald(ProportionInterval):
    """The estimate ± z standard errors, on the log scale for a ratio."""

    name = "wald"
    kinds = ("p", "difference", "rate", "rate_ratio", "rate_difference", "paired_difference")
    reads_nuisance_counts = False

    def compute_limits(self, y: Array, n: Array, context: Context) -> tuple[Array, Array]:
        return compute_wald_limits(y, n, context.z)

    def compute_p_value(self, y: Array, n: Array, t: Array, context: Context) -> Array:
        gap = (n - y) * special.expit(t) - y * special.expit(-t)
        return np.asarray(
            np.where(np.abs(gap) < 1e-200, 0.5, special.ndtr(gap / np.sqrt(y * (n - y) / n)))
        )

    def __call__(self, data: Any, context: Context) -> Estimates:
        if data.kind in GROUP_CONTRASTS:
            return WaldContrast(data.kind)(data, context)
        return (PoissonWald() if isinstance(data, Events) else super().__call__)(data, context)


@dataclass(frozen=True)
class MidP(BinomialMidP):
    """Each exact tail equals α/2, with the observed count given half its probability."""

    name = "mid_p"
    kinds = ("p", "rate", "rate_ratio")
    cost = 10

    def __call__(self, data: Any, context: Context) -> Estimates:
        if data.kind in GROUP_CONTRASTS:
            return compute_conditional_interval(self, data, context)
        return (PoissonMidP() if isinstance(data, Events) else super().__call__)(data, context)


@dataclass(frozen=True)
class Score(BuiltIn):
    """Every value that the Poisson score test does not reject. For a ratio of rates, it is
    Wilson's interval given the total count."""

    name = "score"
    kinds = tuple(_SCORE_INTERVALS)
    cost = 2

    def __call__(self, data: Events, context: Context) -> Estimates:
        return _SCORE_INTERVALS[data.kind](data, context)


@dataclass(frozen=True)
class Bayes(Sampled):
    """The posterior interval with equal tails."""

    prior: Any = None

    name = "bayes"
    is_percentile = True
    averaging = "draws"
    features = ROW_FEATURES | {Feature.ABSORBED, Feature.RANDOM_INTERCEPT}
    cost = 1
    reads_nuisance_counts = False
    kinds = (*(kind for kind in MODELS if kind not in STATISTIC_KINDS), "mean", "correlation")
    school = "bayesian"

    def __call__(self, data: Batch, context: Context) -> Estimates:
        context = replace(context, draws=self.draws or context.draws)
        if isinstance(data, CountBatch):
            return _COUNT_POSTERIORS[data.kind](data, context, self.prior)
        if isinstance(data, Observations):
            return summarize_statistic_posterior(data, context, self.prior, BayesRobust(self.prior))
        return cast(
            Estimates, summarize_regression_posterior(get_fit(data, context), context, self.prior)
        )
