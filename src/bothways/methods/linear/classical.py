"""Least squares under normal errors with one variance."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.base import BuiltIn, Sampled, t_interval
from bothways.methods.percentiles import compute_percentile_interval
from bothways.methods.resampling import flag_small_sample
from bothways.models.batches import ROW_FEATURES, Feature, Regression
from bothways.models.gaussian_fit import IMPRECISE, GaussianFit
from bothways.models.registry import get_fit
from bothways.models.weighting import count_expanded_rows
from bothways.numerics.refits import refit_residuals
from bothways.numerics.rounding import detect_dominant_residuals
from bothways.numerics.units import Units


@dataclass(frozen=True)
class OLS(BuiltIn):
    """Least squares with classical standard errors and t(n − p)."""

    name = "ols"
    plain_name = "least squares"
    averaging = "delta"
    features = ROW_FEATURES | {Feature.ABSORBED}
    kinds = ("gaussian",)

    def __call__(self, data: Regression, context: Context) -> Estimates:
        fit = cast(GaussianFit, get_fit(data, context))
        se = fit.solution.sigma * fit.unscaled_std_error
        return t_interval(fit.estimate, se, fit.solution.df, context)


@dataclass(frozen=True)
class Residual(Sampled):
    """The percentile bootstrap of residuals, centred and scaled to the unbiased variance."""

    name = "residual"
    is_percentile = True
    features = ROW_FEATURES | {Feature.ABSORBED}
    kinds = ("gaussian",)

    def __call__(self, data: Regression, context: Context) -> Estimates:
        fit = cast(GaussianFit, get_fit(data, context))
        q, residuals = fit.expanded_rows
        influence = fit.directions @ q
        if data.frequencies is not None:
            counts = count_expanded_rows(
                data.frequencies, 'method "residual"', "Use pairs or wild."
            )
            influence, residuals = (
                influence.repeat(counts, axis=-1),
                residuals.repeat(counts, axis=-1),
            )
        residuals = residuals - residuals.mean(axis=1, keepdims=True)
        residuals *= np.sqrt(residuals.shape[1] / fit.solution.df)
        leverage, draw_count = fit.basis.leverage, self.draws or context.draws
        units = Units(fit.basis.q, fit.residuals, leverage, 1 - leverage)
        needs_float64 = detect_dominant_residuals(units)
        deviations = refit_residuals(
            influence, residuals, draw_count, context.stream, needs_float64
        )
        result = compute_percentile_interval(fit.estimate, deviations, context)
        result = result.flag(needs_float64.any() and fit.has_extreme_y, IMPRECISE)
        return flag_small_sample(result, data)
