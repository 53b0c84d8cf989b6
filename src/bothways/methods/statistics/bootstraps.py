"""The bootstrap-t, the expanded percentile interval, and the steps of any statistic's bootstrap."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.core.streams import Stream
from bothways.methods.base import Sampled
from bothways.methods.percentiles import (
    INFINITE_DRAW_STATUSES,
    compute_percentile_interval,
    rescale_draws,
)
from bothways.methods.statistics.classical import detect_infinite_limits
from bothways.models.observations import Observations
from bothways.models.statistic_definition import SMOOTH_KINDS, STATISTIC_KINDS
from bothways.models.statistics.fit import StatisticFit
from bothways.models.statistics.moment_fit import MomentFit
from bothways.models.statistics.quantile_errors import (
    StudentizedResamples,
    resample_quantile_errors,
)
from bothways.models.statistics.registry import get_statistic_fit
from bothways.models.statistics.row_fit import RankFit
from bothways.numerics.draws import Draws
from bothways.numerics.weights import Scheme

_MIN_ADJUSTED_UNITS = 5  # for the intervals that allow for a small sample
EXTREME_LIMIT_STATUS = "caution: a limit is the most extreme draw"


def bootstrap_statistic(
    compute_interval: Callable[[StatisticFit, Draws, Context], Estimates],
    scheme: Scheme,
    min_units: int,
    data: Observations,
    context: Context,
) -> Estimates:
    """Return `compute_interval` of the deviations under `scheme`, with a bootstrap's cautions."""
    fit = get_statistic_fit(data, context)
    resamples = fit.resample_groups(scheme, context.draws, context.stream)
    deviations = fit.build_deviations(resamples)
    result = replace(compute_interval(fit, deviations, context), estimate=fit.estimate, df=fit.df)
    status = "caution: the statistic is infinite in some resamples, which divide by 0"
    result = result.flag(np.isinf(deviations.sd), status, first=True)
    return fit.flag_resamples(result, resamples, context.tail, min_units)


@dataclass(frozen=True)
class Expanded(Sampled):
    """The percentile interval with the tails Φ(√(n/(n − 1)) t), for the smallest group's size n.

    This is Hesterberg's correction of the bootstrap's narrowness in small samples.
    """

    name = "expanded"
    kinds = STATISTIC_KINDS
    handles_clusters = True

    @staticmethod
    def compute_interval(fit: StatisticFit, deviations: Draws, context: Context) -> Estimates:
        df = np.maximum(fit.unit_counts - 1, 1)
        factor = np.sqrt((df + 1) / df)
        tail = special.ndtr(factor * special.stdtrit(df, context.tail))
        result = compute_percentile_interval(fit.center, deviations, context, (tail, 1 - tail))
        below, above = special.stdtr(df, special.ndtri([result.below, result.above]) / factor)
        # Few units have few distinct resamples, so more draws would not move the limits.
        is_extreme = (tail * (deviations.valid_count + 1) < 1) & (df >= 9)
        return replace(result, below=below, above=above).flag(is_extreme, EXTREME_LIMIT_STATUS)

    def __call__(self, data: Observations, context: Context) -> Estimates:
        context = replace(context, draws=self.draws or context.draws)
        return bootstrap_statistic(
            self.compute_interval, "multinomial", _MIN_ADJUSTED_UNITS + 1, data, context
        )


def _studentize_deviations(deviations: Array, std_errors: Array, reference_se: Array) -> Array:
    """Return t statistics: infinite for a resample without variance, or 0 if it also ties."""
    is_tied = np.abs(deviations) <= 1e-9 * reference_se[..., None]
    statistics = np.where(np.isinf(deviations), deviations, deviations / std_errors)
    return np.where(is_tied, 0, statistics)


def _compute_pivotal_interval(center: Array, deviations: Draws, context: Context) -> Estimates:
    """Return the limits at the rank (D + 1) × tail of D draws, which is exact for a pivot."""
    count = deviations.valid_count
    level = np.maximum((count + 1) * context.tail - 1, 0) / (count - 1)
    result = compute_percentile_interval(center, deviations, context, (level, 1 - level))
    levels = np.array([result.below, result.above])
    is_beyond_draws = levels <= 1 / (count + 1)
    below, above = np.where(is_beyond_draws, levels, (levels * (count - 1) + 1) / (count + 1))
    return replace(result, below=below, above=above)


def _resample_with_errors(
    fit: StatisticFit, draw_count: int, stream: Stream
) -> StudentizedResamples:
    if isinstance(fit, RankFit):
        return resample_quantile_errors(fit, draw_count, stream)
    fit = cast(MomentFit, fit)
    resamples = fit.resample_with_covariances(draw_count, stream)
    variances = fit.compute_variances(resamples.values, resamples.covariances)
    return StudentizedResamples(resamples, variances, fit.std_error)


@dataclass(frozen=True)
class BootstrapT(Sampled):
    """The bootstrap-t, with each resample's standard error from the influence function.

    A correlation is studentized on the atanh scale, and a ratio of groups on the log scale. A
    quantile has Woodruff's standard error, which needs independent rows.
    """

    name = "bootstrap_t"
    kinds = (*SMOOTH_KINDS, "quantile")
    handles_clusters = True

    def __call__(self, data: Observations, context: Context) -> Estimates:
        fit, draw_count = get_statistic_fit(data, context), self.draws or context.draws
        resamples, variances, std_error = _resample_with_errors(fit, draw_count, context.stream)
        scales, values = fit.scales, fit.combine_groups(resamples.values)
        center = scales.convert_to_working(fit.center)
        se = std_error * scales.compute_slope(fit.center)
        statistics = _studentize_deviations(
            scales.add_axis().convert_to_working(values) - center[..., None],
            np.sqrt(variances) * scales.add_axis().compute_slope(values),
            se,
        )
        # The limits are quantiles of center − se × t. The SE is exact, so buckets add no error.
        deviations = Draws(
            np.where(se[..., None] > 0, -statistics, 0), np.where(se > 0, se, 1), 1e-9
        )
        working_context = replace(context, null=scales.convert_to_working(context.null))
        result = _compute_pivotal_interval(center, deviations, working_context)
        is_unbounded = detect_infinite_limits(result, context)
        result = replace(
            scales.convert_estimates(result),
            estimate=fit.estimate,
            std_error=std_error,
            df=fit.df,
            flags=tuple(flag for flag in result.flags if flag[1] not in INFINITE_DRAW_STATUSES),
            draws=partial(rescale_draws, np.zeros(()), np.ones(()), values[0].T)
            if context.detail
            else None,
        ).flag(is_unbounded, "caution: many resamples have no variance, so a limit is unbounded")
        if isinstance(fit, RankFit) and data.cluster is not None:
            status = "failed: for a quantile it needs independent rows; with clusters use expanded"
            result = result.flag(np.ones(se.shape, bool), status, first=True)
        return fit.flag_resamples(result, resamples, context.tail, _MIN_ADJUSTED_UNITS)
