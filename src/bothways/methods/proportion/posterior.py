"""Credible intervals for one proportion."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.core.streams import Stream
from bothways.methods.base import BuiltIn
from bothways.methods.proportion.priors import parse_prior
from bothways.models.batches import Counts
from bothways.numerics.posteriors import Posterior, find_shortest_interval
from bothways.numerics.quadrature import TabulatedPosterior


def _sample_posterior(posterior: Posterior, draw_count: int, stream: Stream) -> Array:
    """Return the first data set's equally spaced quantiles in random order, (draw_count, 1)."""
    quantile_levels = (stream.create_generator().permutation(draw_count) + 0.5) / draw_count
    logits = posterior.select_datasets(np.zeros(draw_count, int)).compute_quantile(quantile_levels)
    return np.asarray(special.expit(logits))[:, None]


def summarize_proportion_posterior(
    data: Counts, context: Context, prior: Any, use_shortest: bool = False
) -> Estimates:
    """Return the posterior mean, SD and equal-tailed (or shortest) interval under `prior`."""
    posterior = parse_prior(prior).compute_posterior(data.successes, data.trials - data.successes)
    reflected = posterior.swap_outcomes()
    if use_shortest and context.two_sided:
        low, high = find_shortest_interval(posterior, 2 * context.tail)
    else:
        low, high = (
            posterior.compute_quantile(context.tail),
            -reflected.compute_quantile(context.tail),
        )
    columns = (*posterior.compute_moments(), special.expit(low), special.expit(high))
    mean, sd, low_p, high_p = (column[:, None] for column in columns)
    draws = partial(_sample_posterior, posterior, context.draws, context.stream)
    result = Estimates(mean, sd, low_p, high_p, draws=draws if context.detail else None)
    if context.has_tests:
        null_logits = [np.full(len(data), t) for t in special.logit(context.null)]
        below = np.column_stack([posterior.compute_cdf(t) for t in null_logits])
        above = np.column_stack([reflected.compute_cdf(-t) for t in null_logits])
        result = replace(result, below=below, above=above)
    if isinstance(posterior, TabulatedPosterior):
        # If the prior density underflows, the posterior concentrates at its last nonzero value.
        log_prior = posterior.log_prior(posterior.compute_quantile(0.5))
        has_underflow = (log_prior < -700) & (log_prior > -746)
        result = result.flag(
            has_underflow[:, None], "failed: the prior underflows where the data lie"
        )
    return result


@dataclass(frozen=True)
class Jeffreys(BuiltIn):
    """Equal tails under Beta(½, ½), but from 0 at y = 0 and up to 1 at y = n."""

    name = "jeffreys"
    cost = 1
    kinds = ("p",)
    school = "bayesian"

    def __call__(self, data: Counts, context: Context) -> Estimates:
        result = summarize_proportion_posterior(data, context, (0.5, 0.5))
        y, n = data.successes[:, None], data.trials[:, None]
        low, high = np.where(y > 0, result.conf_low, 0), np.where(y < n, result.conf_high, 1)
        return replace(result, conf_low=low, conf_high=high)


@dataclass(frozen=True)
class BayesHPD(BuiltIn):
    """The shortest posterior interval.

    Parameters
    ----------
    prior : optional
        Any prior that `proportion` accepts. The default is Beta(1, 1).
    """

    prior: Any = None

    name = "bayes_hpd"
    kinds = ("p",)
    school = "bayesian"
    cost = 80

    def __call__(self, data: Counts, context: Context) -> Estimates:
        return summarize_proportion_posterior(data, context, self.prior, use_shortest=True)
