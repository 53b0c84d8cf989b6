"""Intervals, tests and Monte Carlo errors from bootstrap or posterior draws."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.numerics.draws import Draws

TOO_FEW_DRAWS = "caution: too few draws for this level"
INFINITE_DRAW_STATUSES = (
    "caution: many resamples are separated",
    "caution: some resamples are separated, so the SE is infinite",
)


def rescale_draws(center: Array, scale: Array, standardized: Array) -> Array:
    """Return (draws, K) `standardized` draws in the units of the estimates."""
    return np.asarray(center + scale * standardized)


def compute_percentile_interval(
    center: Array,
    deviations: Draws,
    context: Context,
    quantile_levels: tuple[Any, Any] | None = None,
    slopes: tuple[Any, Any] = (0.0, 0.0),
) -> Estimates:
    """Return quantiles of `center` + `deviations`, by default those with equal tails.

    `slopes` are the derivatives of `quantile_levels` in the fraction of negative deviations.
    """
    count = deviations.valid_count

    def stack_limits(values: tuple[Any, Any]) -> Array:
        return np.stack([np.full(count.shape, value, float) for value in values])

    levels = stack_limits(quantile_levels or (context.tail, 1 - context.tail))
    quantiles = deviations.compute_quantile(levels)
    # With discrete data, many refits equal the null or true value up to rounding error. That error
    # must not decide their side, so such a value lies within the interval.
    tie = deviations.tolerance * np.where(np.isfinite(quantiles), np.abs(quantiles), 0).max(axis=0)
    tie = np.maximum(tie, np.finfo(float).tiny)  # both limits can equal the estimate
    null_deviation, margins = context.null - center, np.stack([-tie, tie])
    draw_count, min_probability = deviations.values.shape[-1], 1 / (count + 1)
    low_rank, high_rank = deviations.compute_rank(null_deviation + margins)
    below, above = np.clip([high_rank, 1 - low_rank], min_probability, 1 - min_probability)
    (low, high), mc_error, draws = center + quantiles + margins, np.array(0.0), None
    if context.detail:
        is_tied = np.abs(quantiles - null_deviation) <= tie
        low, high = np.where(is_tied, context.null, center + quantiles)
        limit_errors = deviations.compute_mc_error(levels, stack_limits(slopes))
        mc_error = combine_limit_errors(context, *limit_errors)
        draws = partial(rescale_draws, center[0], deviations.scale[0], deviations.values[0].T)
    lost = 1 - count / draw_count
    return (
        Estimates(
            center,
            deviations.sd,
            low,
            high,
            below,
            above,
            mc_error=mc_error,
            lost=lost,
            draws=draws,
        )
        .flag(count < 2, "failed: no resample could estimate this term")
        .flag(lost > (1 - context.level) / 2, "caution: many resamples cannot estimate it")
        .flag(np.isinf(quantiles).any(axis=0), INFINITE_DRAW_STATUSES[0])
        .flag(np.isinf(deviations.sd), INFINITE_DRAW_STATUSES[1])
        .flag((draw_count + 1) * context.tail < 1 - 1e-9, TOO_FEW_DRAWS)
    )


def combine_limit_errors(context: Context, low_error: Array, high_error: Array) -> Array:
    """Return the root mean square of the reported limits' Monte Carlo SEs."""
    if context.two_sided:
        return np.asarray(np.hypot(low_error, high_error) / np.sqrt(2))
    return low_error if context.alternative == "greater" else high_error


def summarize_posterior_draws(
    center: Array,
    deviations: Array,
    is_reliable: Array,
    context: Context,
    relative_error: Array | float = 0.0,
) -> Estimates:
    """Return the mean and the equal-tailed interval of the draws `center` + `deviations`."""
    mean = deviations.mean(axis=-1)
    result = compute_percentile_interval(
        center + mean, Draws(deviations - mean[..., None], relative_error=relative_error), context
    )
    draws_error = float(np.ravel(relative_error)[0])
    return replace(result, lost=np.array(0.0), draws_error=draws_error).flag(
        ~is_reliable, "caution: the sampler did not converge"
    )
