"""A statistic's posterior from priors on its terms and a t likelihood on the working scales."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.statistics.classical import compute_delta_interval
from bothways.models.observations import Observations
from bothways.models.statistic_definition import SMOOTH_KINDS
from bothways.models.statistics.fit import NO_VARIATION_STATUS
from bothways.models.statistics.priors import convert_prior, parse_statistic_priors
from bothways.models.statistics.registry import get_statistic_fit
from bothways.models.statistics.scales import Scales, select_scales

type Summarize = Callable[[list[Any], Array, Array, Array, Estimates, Context], Estimates]


def summarize_robust_posterior(
    data: Observations, context: Context, prior: Any, summarize: Summarize
) -> Estimates:
    """Return `summarize(priors, estimates, roots, df, flat, context)` on the terms' own scales.

    The covariance is the influence function's for a smooth statistic, and else the bootstrap's.
    """
    fit, priors = get_statistic_fit(data, context), parse_statistic_priors(prior, data)
    prior_count = len(priors)
    contrasts = np.vstack([np.eye(len(data.terms))[list(priors)], context.contrasts])
    roots = fit.compute_covariance_root(contrasts, context.draws, context.stream)
    se = np.linalg.norm(roots[:, prior_count:], axis=-1)
    flat = compute_delta_interval(fit, se, fit.df, context).flag(se == 0, NO_VARIATION_STATUS)
    # A bootstrap SE has this relative error, and the limits depend on it at most proportionally.
    relative_error = 0 if data.kind in SMOOTH_KINDS else (2 * context.draws) ** -0.5
    if not priors:
        return _add_mc_error(flat, relative_error)
    estimates = fit.combine_groups(fit.group_estimates, contrasts)[..., 0]
    scales = select_scales(data, contrasts, estimates)
    is_defined = np.isfinite(estimates)
    is_atanh, is_log = (  # a prior has one scale for the whole batch
        mask.any(axis=0) & (mask | ~is_defined).all(axis=0)
        for mask in (scales.is_atanh, scales.is_log)
    )
    scales = Scales(is_atanh, is_log, scales.shift)
    roots = np.nan_to_num(roots * scales.compute_slope(estimates)[..., None], posinf=0, neginf=0)
    indices = np.array([[*range(prior_count), k] for k in range(prior_count, len(contrasts))])
    padded = np.pad(roots[:, indices], (*[(0, 0)] * 3, (0, prior_count + 1)))
    own_scales = scales.select_element(slice(prior_count, None))
    result = summarize(
        [convert_prior(each, scales.select_element(j)) for j, each in enumerate(priors.values())],
        scales.convert_to_working(estimates)[:, indices],
        np.linalg.qr(padded.mT, mode="r").mT,
        fit.df,
        replace(flat, estimate=own_scales.convert_to_working(flat.estimate)),
        replace(context, null=own_scales.convert_to_working(context.null)),
    )
    return _add_mc_error(own_scales.convert_estimates(result), relative_error)


def _add_mc_error(result: Estimates, relative_error: float) -> Estimates:
    error = relative_error and relative_error * (result.conf_high - result.conf_low) / 2
    return replace(result, mc_error=np.hypot(result.mc_error, error))
