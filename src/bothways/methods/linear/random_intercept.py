"""The methods that assume the random-intercept model: normal group effects and normal errors."""

from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.core.streams import Stream
from bothways.core.threads import split_into_tiles
from bothways.methods.base import BuiltIn, t_interval
from bothways.models.batches import ROW_FEATURES, Feature, Regression
from bothways.models.priors import Priors, parse_priors
from bothways.models.random_intercept_fit import RandomInterceptFit
from bothways.models.registry import get_fit
from bothways.numerics.random_intercept_posterior import (
    CoefficientPriors,
    RatioPosterior,
    build_ratio_posterior,
)


class _RandomInterceptMethod(BuiltIn):
    kinds = ("gaussian",)
    averaging = "delta"
    required_features = frozenset({Feature.RANDOM_INTERCEPT})
    features = ROW_FEATURES | required_features


@dataclass(frozen=True)
class REML(_RandomInterceptMethod):
    """Generalized least squares at the REML variances, with Satterthwaite's degrees of freedom."""

    name = "reml"
    plain_name = "the mixed model"

    def __call__(self, data: Regression, context: Context) -> Estimates:
        fit = cast(RandomInterceptFit, get_fit(data, context))
        df = fit.reml.compute_satterthwaite_df(fit.contrasts)
        return t_interval(fit.estimate, fit.model_std_error, df, context)


@dataclass(frozen=True)
class KenwardRoger(_RandomInterceptMethod):
    """Kenward and Roger's standard error and degrees of freedom for the REML fit."""

    name = "kenward_roger"

    def __call__(self, data: Regression, context: Context) -> Estimates:
        fit = cast(RandomInterceptFit, get_fit(data, context))
        inflation, df = fit.reml.compute_kenward_roger(fit.contrasts)
        return t_interval(fit.estimate, fit.model_std_error * np.sqrt(inflation), df, context)


def _draw_posterior(
    posterior: RatioPosterior, contrasts: Array, stream: Stream, draw_count: int
) -> Array:
    return posterior.sample_contrasts(contrasts, stream.create_generator(), draw_count)


def summarize_random_intercept_posterior(
    fit: RandomInterceptFit, context: Context, priors: Priors | None
) -> Estimates:
    problem, parsed = fit.reml.problem, CoefficientPriors(*parse_priors(priors, fit.data.terms))
    summaries, draws = [], None
    for tile in split_into_tiles(len(problem), 8 if parsed.indices else 256):
        posterior = build_ratio_posterior(
            problem.select_datasets(tile), fit.reml.ratio[tile], parsed
        )
        marginals, mean, sd = posterior.compute_marginals(fit.contrasts)
        tails, signs = marginals.stack_with_negation(), np.array([1, -1])[:, None, None]
        limits = signs * tails.compute_quantile(context.tail)
        probabilities = tails.compute_cdf(signs * np.broadcast_to(context.null, mean.shape))
        summaries.append([mean, sd, *limits, *probabilities])
        draws = draws or partial(
            _draw_posterior, posterior, fit.contrasts, context.stream, context.draws
        )
    mean, sd, low, high, below, above = np.concatenate(summaries, axis=1)
    return Estimates(mean, sd, low, high, below, above, draws=draws)
