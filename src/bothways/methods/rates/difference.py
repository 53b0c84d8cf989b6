"""The score interval for a difference of rates."""

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.protocols import Context
from bothways.methods.contrasts import ContrastInterval
from bothways.models.group_contrast import CountTable
from bothways.numerics.roots import find_root


def _compute_statistic(null: Array, y1: Array, t1: Array, y2: Array, t2: Array) -> Array:
    """Return the score statistic. The smaller rate's constrained MLE is a quadratic's root."""
    gap, exposure = np.abs(null), t1 + t2
    slope, constant = exposure * gap - y1 - y2, np.where(null < 0, y1, y2) * gap
    root = np.sqrt(slope**2 + 4 * exposure * constant)
    smaller_rate = np.where(
        slope > 0, 2 * constant / (root + slope), (root - slope) / (2 * exposure)
    )
    variance = smaller_rate * (1 / t1 + 1 / t2) + gap / np.where(null < 0, t2, t1)
    score = y1 / t1 - y2 / t2 - null
    return np.asarray(np.where(score == 0, 0, score / np.sqrt(variance)))


class DifferenceScore(ContrastInterval):
    def compute_lower_limit(self, table: CountTable, context: Context) -> Array:
        def compute_residual(x: Array, estimate: Array, scale: Array, *table: Array) -> Array:
            return _compute_statistic(estimate - x * scale, *table) - context.z

        y1, t1, y2, t2 = table
        estimate = y1 / t1 - y2 / t2
        # The limit is at most `scale` below the estimate, which keeps the tolerance relative.
        scale = 2 * context.z * (np.sqrt(y1 / t1**2 + y2 / t2**2) + context.z / t2)
        x = find_root(compute_residual, 0, 1, estimate, scale, *table)
        return np.asarray(estimate - x * scale)

    def compute_p_value(self, table: CountTable, null: Array) -> Array:
        return np.asarray(special.ndtr(-_compute_statistic(null, *table)))
