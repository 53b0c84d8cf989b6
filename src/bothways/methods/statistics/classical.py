"""The intervals for a statistic that need no draws."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.base import BuiltIn, t_interval
from bothways.models.observations import Observations
from bothways.models.statistic_definition import SMOOTH_KINDS
from bothways.models.statistics.fit import StatisticFit
from bothways.models.statistics.moment_fit import MomentFit
from bothways.models.statistics.registry import get_statistic_fit
from bothways.models.statistics.row_fit import RankFit
from bothways.models.statistics.scales import find_single_terms
from bothways.numerics.order_statistics import compute_binomial_cdf, find_limit_rank


def compute_delta_interval(fit: StatisticFit, se: Array, df: Array, context: Context) -> Estimates:
    """Return the t interval on each contrast's working scale, converted to its own."""
    scales = fit.scales
    center, slope = scales.convert_to_working(fit.estimate), scales.compute_slope(fit.estimate)
    context = replace(context, null=scales.convert_to_working(context.null))
    result = scales.convert_estimates(t_interval(center, se * slope, df, context))
    if fit.is_quotient.any():
        reference = np.eye(1, len(fit.data.terms))
        root = fit.compute_covariance_root(reference, context.draws, context.stream)
        t = np.abs(fit.group_estimates[0]) / np.linalg.norm(root, axis=-1)
        rate = special.stdtr(fit.data.unit_counts[0] - 1, -t)
        result = fit.flag_unbounded_quotients(result, rate, context.tail)
    return replace(result, estimate=fit.estimate)


@dataclass(frozen=True)
class T(BuiltIn):
    """Student's or Welch's t interval; for a function of means, with the delta method's SE.

    The interval of a correlation is on the atanh scale, and that of a ratio on the log scale.
    """

    name = "t"
    plain_name = "the t interval"
    kinds = SMOOTH_KINDS
    handles_clusters = True

    def __call__(self, data: Observations, context: Context) -> Estimates:
        fit = cast(MomentFit, get_statistic_fit(data, context))
        return compute_delta_interval(fit, fit.std_error, fit.df, context)


@dataclass(frozen=True)
class OrderStatistics(BuiltIn):
    """The interval between two order statistics that inverts the sign test.

    It is conservative for any distribution. The standard error is its width over 2z.
    """

    name = "order_statistics"
    kinds = ("quantile",)

    def __call__(self, data: Observations, context: Context) -> Estimates:
        fit = cast(RankFit, get_statistic_fit(data, context))
        level, terms = min(data.statistic.quantile_levels), find_single_terms(context.contrasts)
        is_group = (terms >= 0) & (terms < data.group_count)
        columns = np.full((4, *fit.estimate.shape), np.nan)
        for index in np.flatnonzero(is_group):
            values, null = fit.groups[terms[index]].sorted_values[0], context.null[index]
            columns[..., index] = _invert_sign_test(values, level, null, context.tail)
        low, high, below, above = columns
        result = Estimates(
            fit.estimate, (high - low) / (2 * context.z), low, high, below, above, df=fit.df
        ).flag(~is_group[None], "failed: it applies to one group's quantile, not to a contrast")
        status = f"caution: too few rows lie beyond the quantile at {level:g}"
        return result.flag(detect_infinite_limits(result, context), status)


def _invert_sign_test(values: Array, level: float, null: float, tail: float) -> list[Array]:
    """Return the limits, and the p-values of "at most" and "at least" `null`, each (B,)."""
    n, padded = values.shape[1], np.pad(values, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    is_tested = np.where(np.isnan(null), np.nan, 1)
    return [
        padded[:, find_limit_rank(n, level, tail)],
        padded[:, n + 1 - find_limit_rank(n, 1 - level, tail)],
        compute_binomial_cdf((values <= null).sum(axis=1), n, level) * is_tested,
        compute_binomial_cdf((values >= null).sum(axis=1), n, 1 - level) * is_tested,
    ]


def detect_infinite_limits(result: Estimates, context: Context) -> Array:
    """Return a mask of the results with an infinite limit on a side that is reported."""
    is_unbounded = np.isinf(result.conf_low) & (context.alternative != "less")
    return np.asarray(
        is_unbounded | np.isinf(result.conf_high) & (context.alternative != "greater")
    )
