"""Posteriors for rates under independent gamma priors."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.core.streams import Stream
from bothways.methods.contrasts import summarize_contrast
from bothways.models.contrast_posteriors import GammaDifference
from bothways.models.count_batches import Events
from bothways.numerics.gamma import compute_gamma_tail
from bothways.numerics.margins import LogGamma, LogitBeta, Margin


class GammaPrior(NamedTuple):
    """The information of `shape` events in an exposure of `rate`. It is improper if `rate` is 0."""

    shape: float = 0.5
    rate: float = 0.0

    def __str__(self) -> str:
        return f"Gamma({self.shape:g}, {self.rate:g})"


def parse_gamma_prior(prior: Any) -> GammaPrior:
    """Convert (shape, rate) or a frozen `scipy.stats.gamma`; None gives Jeffreys' prior."""
    if prior is None:
        return GammaPrior()
    name = getattr(getattr(prior, "dist", None), "name", None)
    if name in ("gamma", "expon") and prior.support()[0] == 0:
        prior = prior.mean() ** 2 / prior.var(), prior.mean() / prior.var()
    if not isinstance(prior, list | tuple | np.ndarray) or len(prior) != 2:
        raise InputError(
            f"a rate takes a gamma prior, not {name or format(repr(prior), '.80')}. Give "
            "prior=(shape, rate), as in (2, 100) for 2 events in an exposure of 100."
        )
    result = GammaPrior(*(checks.validate_number("each number in the prior", x) for x in prior))
    if not (0 < result.shape <= checks.MAX_TRIALS and 0 <= result.rate < 1e70):
        raise InputError(
            f"the prior {result} is invalid: its shape must be positive and at most "
            f"{checks.MAX_TRIALS:.0e}, and its rate nonnegative and below 1e+70."
        )
    return result


def parse_gamma_priors(prior: Any) -> tuple[GammaPrior, GammaPrior]:
    """Return each group's prior, given one prior for both groups or a pair of priors."""
    is_pair = isinstance(prior, list | tuple) and len(prior) == 2 and not np.isscalar(prior[0])
    first, second = map(parse_gamma_prior, prior if is_pair else (prior, prior))
    return first, second


def _update_priors(data: Events, prior: Any) -> tuple[Array, Array]:
    """Return the two groups' posterior shapes and rates, each (B, 2)."""
    shape, rate = np.transpose(parse_gamma_priors(prior))
    return shape + data.events, rate + data.exposure


def _sample_margin(margin: Margin, factor: float, draw_count: int, stream: Stream) -> Array:
    """Return `factor` × exp of the first data set's equally spaced quantiles, in random order."""
    levels = (stream.create_generator().permutation(draw_count) + 0.5) / draw_count
    t = type(margin)(*(parameter[0] for parameter in margin)).compute_quantile(levels)
    return np.asarray(factor * np.exp(t)[:, None])


def summarize_rate(data: Events, context: Context, prior: Any) -> Estimates:
    """Return the posterior mean, SD and equal-tailed interval."""
    shape, rate = parse_gamma_prior(prior)
    posterior = a, b = LogGamma(shape + data.events[:, None], rate + data.exposure[:, None])
    limits = (
        posterior.compute_quantile(context.tail),
        posterior.compute_upper_quantile(context.tail),
    )
    draws = partial(_sample_margin, posterior, 1, context.draws, context.stream)
    low, high = np.exp(limits)
    result = Estimates(a / b, np.sqrt(a) / b, low, high, draws=draws if context.detail else None)
    if context.has_tests:
        below, above = (compute_gamma_tail(a, np.log(context.null * b), u) for u in (False, True))
        result = replace(result, below=below, above=above)
    return result


def summarize_ratio(data: Events, context: Context, prior: Any) -> Estimates:
    """Return the posterior median, SD and equal-tailed interval of a scaled Beta's odds."""
    (a1, a2), (b1, b2) = (array.T[..., None] for array in _update_priors(data, prior))
    posterior, factor = LogitBeta(a1, a2), b2 / b1
    logits = (
        posterior.compute_quantile(0.5),
        posterior.compute_quantile(context.tail),
        posterior.compute_upper_quantile(context.tail),
    )
    median, low, high = factor * np.exp(logits)
    sd = np.where(a2 > 2, factor * np.sqrt(a1 * (a1 + a2 - 1) / (a2 - 2)) / (a2 - 1), np.inf)
    draws = partial(_sample_margin, posterior, factor[0, 0], context.draws, context.stream)
    result = Estimates(median, sd, low, high, draws=draws if context.detail else None)
    if context.has_tests:
        t = np.log(context.null / factor)
        below, above = posterior.compute_cdf(t), LogitBeta(a2, a1).compute_cdf(-t)
        result = replace(result, below=below, above=above)
    return result


def summarize_difference(data: Events, context: Context, prior: Any) -> Estimates:
    """Return the posterior mean, SD and equal-tailed interval."""
    return summarize_contrast(GammaDifference(*_update_priors(data, prior)), data.kind, context)
