"""The steps that are the same for all methods of a statistic."""

from dataclasses import replace

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.core.streams import Stream
from bothways.methods.base import BuiltIn
from bothways.models.observations import Observations
from bothways.models.statistic_definition import ExpressionStatistic
from bothways.models.statistics.registry import get_statistic_fit, select_fit_type
from bothways.models.statistics.scales import get_contrast_bounds

_SIGN_CHECK_DRAWS = 499


def evaluate_statistic(method: BuiltIn, data: Observations, context: Context) -> Estimates:
    """Call `method`, keep its limits within the possible values, and flag the data's problems."""
    result, bounds = method(data, context), get_contrast_bounds(data, context.contrasts)
    low, high = (np.clip(limit, *bounds) for limit in (result.conf_low, result.conf_high))
    result = replace(result, conf_low=low, conf_high=high).flag(
        data.cluster is not None and not method.handles_clusters,
        "caution: assumes independent rows, and ignores the clusters",
    )
    fit = get_statistic_fit(data, context)
    rates = context.share("sign changes", lambda: _measure_sign_changes(data))
    status = "caution: a denominator may be 0, so the statistic is unbounded"
    result = result.flag(fit.propagate_to_contrasts(rates > context.tail), status, first=True)
    return fit.flag_failures(result)


def _measure_sign_changes(data: Observations) -> Array:
    """Return the highest fraction of resamples in which a denominator changes sign, (G, B)."""
    rates = np.zeros((data.group_count, len(data)))
    if not (isinstance(data.statistic, ExpressionStatistic) and data.statistic.denominators):
        return rates
    for denominator in data.statistic.list_signed_denominators(data.values.min(axis=(0, 2)) < 0):
        batch = replace(data, statistic=denominator, stream=None)
        fit = select_fit_type(batch)(batch, np.eye(len(data.terms)))
        draws = fit.resample_groups("multinomial", _SIGN_CHECK_DRAWS, Stream(0)).values
        rates = np.maximum(rates, (draws * np.sign(fit.group_estimates) < 0).mean(axis=-1))
    return rates
