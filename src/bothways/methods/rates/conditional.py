"""Intervals for a ratio of rates, from those for one proportion.

Given the total count, the first is binomial, with odds equal to the ratio × exposure1/exposure2.
"""

from dataclasses import replace

import numpy as np

from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.proportion.base import ProportionInterval
from bothways.models.count_batches import Events
from bothways.models.registry import GROUP_CONTRASTS


def compute_conditional_interval(
    method: ProportionInterval, data: Events, context: Context
) -> Estimates:
    """Return the interval of `method` for the ratio. Without any events, it is 0 to ∞."""
    contrast = GROUP_CONTRASTS[data.kind]
    y1, t1, y2, t2 = table = contrast.build_tables(data)[0]
    has_events, n = y1 + y2 > 0, np.maximum(y1 + y2, 1)
    # The odds are a limit over the other group's opposite limit, since 1 − p would cancel.
    (low1, high1), (low2, high2) = (method.compute_limits(y, n, context) for y in (y1, y2))
    low, high = low1 / high2 * t2 / t1, high1 / low2 * t2 / t1
    result = Estimates(*contrast.compute_estimate(table), low, high)
    if context.has_tests:
        t = contrast.convert_to_working_scale(context.null) + np.log(t1 / t2)
        below, above = (
            np.where(has_events, method.compute_p_value(y, n, logit, context), 1)
            for y, logit in ((y1, t), (y2, -t))
        )
        result = replace(result, below=below, above=above)
    return result
