"""Woodruff's standard error of a quantile of independent rows, in the data and in resamples."""

from typing import NamedTuple

import numpy as np

from bothways.core.data import Array
from bothways.core.streams import Stream
from bothways.models.statistics.fit import Resamples
from bothways.models.statistics.row_fit import RankFit
from bothways.numerics.order_statistics import resample_quantiles

_BANDWIDTH = 1.96  # in standard errors of the empirical distribution function


class StudentizedResamples(NamedTuple):
    """`resamples`, with the contrasts' `variances` in them, (B, K, D), and in the data, (B, K)."""

    resamples: Resamples
    variances: Array
    std_error: Array


def resample_quantile_errors(fit: RankFit, draw_count: int, stream: Stream) -> StudentizedResamples:
    """The error is that of the distribution function, times the quantile function's slope."""
    data, level = fit.data, min(fit.data.statistic.quantile_levels)
    values, errors = [], []  # by group, (B, 1 + D), with the data's value first
    for index, (group, count) in enumerate(zip(fit.groups, data.row_counts)):
        level_error = np.sqrt(level * (1 - level) / count)
        levels = np.clip(level + _BANDWIDTH * level_error * np.array([-1, 0, 1]), 0, 1)
        rows, rng = group.sorted_values[0], stream.derive_child(index).create_generator()
        draws = resample_quantiles(rows, levels.tolist(), "multinomial", draw_count, rng)
        low, middle, high = np.concatenate([np.quantile(rows, levels, 1)[..., None], draws], -1)
        values.append(middle)
        errors.append((high - low) / np.ptp(levels) * level_error)
    jacobians = (data.compute_jacobian(weights, values) for weights in fit.contrasts)
    variances = np.stack(
        [sum((slope * errors[g]) ** 2 for g, slope in each.items()) for each in jacobians], axis=1
    )
    resamples = Resamples("multinomial", np.array(values)[..., 1:])
    return StudentizedResamples(resamples, variances[..., 1:], np.sqrt(variances[..., 0]))
