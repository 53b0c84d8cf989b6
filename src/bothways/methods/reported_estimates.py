"""Validate and complete the estimates that a user's function or another program reported."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.base import t_interval


def complete_estimates(
    reported: Estimates, is_expected: Mapping[str, Array], df: Array, context: Context
) -> Estimates:
    """Flag invalid values, and fill in missing limits and p-values from the standard error.

    The reference distribution is t with `df`, or normal where `df` is NaN. `is_expected` has a
    mask for each of estimate, std_error, conf_low and df, of the results whose method reports that
    field. There, NaN means that its computation failed, and no default replaces it.
    """
    has_estimate, has_limits = is_expected["estimate"], is_expected["conf_low"]
    low, high, se = reported.conf_low, reported.conf_high, reported.std_error
    lacks_limits = np.isnan(low) & np.isnan(high)
    needs_t_interval = lacks_limits & ~np.isnan(se)
    has_invalid_df = needs_t_interval & is_expected["df"] & ~(df > 0)
    se = np.where(lacks_limits & (has_limits | has_invalid_df), np.nan, se)
    with np.errstate(all="ignore"):
        df = np.array(np.inf) if np.isnan(df).all() else np.where(np.isnan(df), np.inf, df)
        t_result = t_interval(reported.estimate, se, df, context)
    p_value = np.where(
        lacks_limits & np.isnan(reported.p_value),
        context.compute_p_value(t_result),
        reported.p_value,
    )
    uses_reported_test = lacks_limits & ~np.isnan(reported.p_value)
    open_limit = np.where(np.isnan(t_result.conf_low), np.nan, np.inf)
    result = replace(
        reported,
        df=df,
        conf_low=np.where(
            lacks_limits, -open_limit if context.alternative == "less" else t_result.conf_low, low
        ),
        conf_high=np.where(
            lacks_limits,
            open_limit if context.alternative == "greater" else t_result.conf_high,
            high,
        ),
        below=np.where(lacks_limits, t_result.below, np.nan),
        above=np.where(lacks_limits, t_result.above, np.nan),
        p_value=p_value,
        rejected=np.where(uses_reported_test, p_value <= round(1 - context.level, 15), np.nan),
    )
    return (
        result.flag(has_estimate & np.isnan(reported.estimate), "failed: the estimate is NaN")
        .flag(needs_t_interval & has_limits, "failed: the limits are NaN")
        .flag(has_invalid_df, "failed: df is NaN or not positive")
        .flag(~has_estimate & lacks_limits & np.isnan(p_value), "failed: the answer is NaN")
        .flag(
            np.isnan(low) != np.isnan(high),
            "failed: one limit is missing; use infinity for an open side",
        )
        .flag(low > high, "failed: conf_low is above conf_high")
        .flag(se < 0, "failed: std_error is negative")
        .flag((p_value < 0) | (p_value > 1), "failed: p_value is outside [0, 1]")
        .flag(
            (has_limits | is_expected["std_error"]) & lacks_limits & np.isnan(se),
            "caution: no interval, since its SE or limits are NaN",
        )
    )
