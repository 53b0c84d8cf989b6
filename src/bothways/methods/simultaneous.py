"""Simultaneous intervals and p-values for all terms of a functional, by max-t."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import special

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.base import BuiltIn
from bothways.models.fit import Fit
from bothways.models.two_way import compute_jackknife_influence
from bothways.numerics.max_t import MaxT


def _compute_covariance(method: BuiltIn, fit: Fit, context: Context) -> Array:
    """Return the terms' covariance up to scale, (B or 1, T, T): the sandwich's, or the model's."""
    if method.handles_clusters and fit.data.second_cluster is not None:
        values = compute_jackknife_influence(fit)
    elif method.handles_clusters:
        values = fit.compute_influence(getattr(method, "leverage_power", 0))
    else:
        values = fit.directions
    values = values[:, : context.contrasts.shape[1]]
    values = values / np.linalg.norm(values, axis=-1, keepdims=True)
    return np.asarray(values @ values.mT)


def adjust_for_multiplicity(
    method: BuiltIn, fit: Fit, context: Context, estimate_terms: Callable[[Context], Estimates]
) -> Estimates:
    """Return the simultaneous version of `estimate_terms`. The first contrasts are the terms.

    A t interval is widened to the max-t critical value at its own df. Any other is recomputed at
    the level of the normal critical value. Posterior probabilities are not adjusted.
    """
    covariance, sample_size = (
        _compute_covariance(method, fit, context),
        2**18 if context.detail else 2**12,
    )
    result = estimate_terms(replace(context, draws=checks.MIN_DRAWS))
    shape = len(fit.data), len(context.null)
    if not np.isfinite(result.df).any():
        df = np.full(shape, np.inf)
        mean_covariance = np.nanmean([*covariance, covariance[0] * 0], axis=0)
        maxima = [MaxT.from_covariance(mean_covariance, context.two_sided, sample_size)]
        tail = special.ndtr(-maxima[0].compute_critical_value(context.tail, df[0, :1]).item())
        result = estimate_terms(replace(context, level=1 - tail * (1 + context.two_sided)))
    else:
        result = result if result.draws is None else estimate_terms(context)
        df = np.broadcast_to(np.nan_to_num(result.df, nan=1, posinf=np.inf), shape)
        maxima = [MaxT.from_covariance(each, context.two_sided, sample_size) for each in covariance]
        critical = _apply_by_dataset(
            maxima, lambda m, rows: m.compute_critical_value(context.tail, df[rows])
        )
        half_width = (result.conf_high - result.conf_low) / 2
        margin = half_width * (critical / -special.stdtrit(df, context.tail) - 1)
        result = replace(
            result, conf_low=result.conf_low - margin, conf_high=result.conf_high + margin
        )
    if method.school == "bayesian" or not context.has_tests:
        return result

    def adjust_tail(tail: Array) -> Array:
        t = np.where(tail == 0, np.inf, -special.stdtrit(df, tail))
        return _apply_by_dataset(maxima, lambda m, rows: m.compute_tail(t[rows], df[rows]))

    return replace(result, below=adjust_tail(result.below), above=adjust_tail(result.above))


def _apply_by_dataset(maxima: list[MaxT], compute: Callable[[MaxT, slice], Array]) -> Array:
    """Call `compute` with each data set's distribution and slice, or once if they share one."""
    if len(maxima) == 1:
        return compute(maxima[0], slice(None))
    return np.vstack([compute(each, slice(i, i + 1)) for i, each in enumerate(maxima)])
