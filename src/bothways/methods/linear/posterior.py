"""The normal linear model's posterior, with p(σ) ∝ 1/σ. Its summaries need no sampling."""

from dataclasses import replace
from functools import partial

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.core.streams import Stream
from bothways.methods.base import t_interval
from bothways.models.gaussian_fit import GaussianFit
from bothways.models.priors import Priors, build_gaussian_prior
from bothways.numerics.scale_mixture import ScaleMixture, build_scale_mixture


def _draw_flat_posterior(
    estimate: Array, directions: Array, sigma: Array, df: int, stream: Stream, draw_count: int
) -> Array:
    rng = stream.create_generator()
    sigmas = sigma * np.sqrt(df / rng.chisquare(df, (draw_count, 1)))
    deviations = rng.standard_normal((draw_count, directions.shape[1])) @ directions.T
    return np.asarray(estimate + sigmas * deviations)


def _draw_informed_posterior(
    estimate: Array, directions: Array, mixture: ScaleMixture, stream: Stream, draw_count: int
) -> Array:
    return np.asarray(
        estimate + mixture.sample_coordinates(stream.create_generator(), draw_count) @ directions.T
    )


def _summarize_flat_posterior(fit: GaussianFit, context: Context) -> Estimates:
    """Under a flat prior each contrast is t(n − p), so the interval is that of least squares."""
    estimate, sigma, df = fit.estimate, fit.solution.sigma, fit.solution.df
    directions, scale = fit.directions[0], sigma * fit.unscaled_std_error
    draws = partial(
        _draw_flat_posterior, estimate[0], directions, sigma[0], df, context.stream, context.draws
    )
    sd = scale * np.sqrt(df / (df - 2)) if df > 2 else np.array(np.inf)
    return replace(t_interval(estimate, scale, df, context), std_error=sd, draws=draws)


def summarize_gaussian_posterior(
    fit: GaussianFit, context: Context, priors: Priors | None
) -> Estimates:
    if not priors:
        return _summarize_flat_posterior(fit, context)
    prior = build_gaussian_prior(priors, fit)
    mixture = build_scale_mixture(
        np.nan_to_num(prior.rows), np.nan_to_num(prior.offsets), fit.solution.df
    )
    estimate, directions = fit.estimate, fit.directions * fit.solution.sigma[..., None]
    deviation = mixture.compute_marginals(directions)
    mean, sd = deviation.compute_moments()
    draws = partial(
        _draw_informed_posterior, estimate[0], directions[0], mixture, context.stream, context.draws
    )
    return Estimates(
        estimate + mean,
        sd,
        estimate + deviation.compute_quantile(context.tail),
        estimate - deviation.negate_values().compute_quantile(context.tail),
        deviation.compute_cdf(context.null - estimate),
        deviation.negate_values().compute_cdf(estimate - context.null),
        draws=draws,
    )
