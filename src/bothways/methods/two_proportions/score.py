"""Score intervals, whose variances use the constrained MLEs under each null value."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.protocols import Context
from bothways.methods.contrasts import ContrastInterval
from bothways.models.group_contrast import CountTable
from bothways.numerics.roots import find_root


def _maximize_lagrangian(y: Array, n: Array, multiplier: Array) -> tuple[Array, Array]:
    """Return p and 1 − p that maximize log likelihood − `multiplier`·p, without cancellation."""
    discriminant_root = np.sqrt((n - multiplier) ** 2 + 4 * multiplier * (n - y))
    p = 2 * y / (n + multiplier + discriminant_root)
    q = np.where(
        multiplier < n,
        2 * (n - y) / (n - multiplier + discriminant_root),
        (multiplier - n + discriminant_root) / (2 * multiplier),
    )
    return p, q


@dataclass(frozen=True)
class MiettinenNurminen(ContrastInterval):
    """The score interval for a difference, with the factor N/(N − 1).

    The usual cubic equation is ill-conditioned for rare events. This solves for the constraint's
    Lagrange multiplier λ: each group's MLE is a quadratic's root, and the statistic is λ√variance.
    """

    name = "miettinen_nurminen"
    kinds = ("difference",)
    cost = 5

    @staticmethod
    def _evaluate_multiplier(
        log_multiplier: Array, y1: Array, n1: Array, y2: Array, n2: Array
    ) -> tuple[Array, Array]:
        """Return the null difference (below the estimate) and score statistic for a multiplier."""
        multiplier = np.exp(log_multiplier)
        (p1, q1), (q2, p2) = (
            _maximize_lagrangian(y1, n1, multiplier),
            _maximize_lagrangian(n2 - y2, n2, multiplier),
        )
        variance = (p1 * q1 / n1 + p2 * q2 / n2) * (1 - 1 / (n1 + n2))
        return p1 * q2 - p2 * q1, multiplier * np.sqrt(variance)

    def compute_lower_limit(self, table: CountTable, context: Context) -> Array:
        def compute_residual(log_multiplier: Array, *table: Array) -> Array:
            return np.asarray(
                np.log(self._evaluate_multiplier(log_multiplier, *table)[1] / context.z + 1e-300)
            )

        y1, n1, y2, n2 = table
        # The variance is at most (1/n1 + 1/n2)/4, which bounds the multiplier from below.
        min_log_multiplier = np.log(context.z / np.sqrt(1 / n1 + 1 / n2))
        limit = self._evaluate_multiplier(
            find_root(compute_residual, min_log_multiplier, 60, *table, tolerance=1e-15), *table
        )[0]
        return np.where((y1 == 0) & (y2 == n2), -1, limit)

    def compute_p_value(self, table: CountTable, null: Array) -> Array:
        def compute_residual(log_multiplier: Array, null: Array, *table: Array) -> Array:
            return np.asarray(self._evaluate_multiplier(log_multiplier, *table)[0] - null)

        sign = np.sign(table[0] / table[1] - table[2] / table[3] - null)
        oriented_table = [np.where(sign < 0, table[i - 2], table[i]) for i in range(4)]
        z = self._evaluate_multiplier(
            find_root(compute_residual, -30, 60, sign * null, *oriented_table), *oriented_table
        )[1]
        return np.asarray(special.ndtr(-sign * z))


@dataclass(frozen=True)
class Koopman(ContrastInterval):
    """The score interval for a risk ratio."""

    name = "koopman"
    kinds = ("risk_ratio",)
    cost = 5

    @staticmethod
    def _compute_statistic(log_ratio: Array, y1: Array, n1: Array, y2: Array, n2: Array) -> Array:
        ratio = np.exp(log_ratio)
        u, v = ratio * (n1 + y2), y1 + n2
        p2 = 2 * (y1 + y2) / (u + v + np.sqrt((u - v) ** 2 + 4 * ratio * (n1 - y1) * (n2 - y2)))
        variance = (
            ratio * p2 * (np.maximum(1 - ratio * p2, 0) / n1 + ratio * np.maximum(1 - p2, 0) / n2)
        )
        score = y1 / n1 - ratio * y2 / n2
        return np.asarray(np.where(score == 0, 0, score / np.sqrt(variance)))

    def compute_lower_limit(self, table: CountTable, context: Context) -> Array:
        def compute_residual(log_ratio: Array, *table: Array) -> Array:
            return np.asarray(
                np.arcsinh(self._compute_statistic(log_ratio, *table)) - np.arcsinh(context.z)
            )

        y1, n1, y2, n2 = table
        upper_bound = np.clip(np.log(np.maximum(y1, 1) * n2 / (y2 * n1)), -80, 80)
        return np.where(
            y1 > 0, find_root(compute_residual, -80, upper_bound, *table, tolerance=1e-15), -np.inf
        )

    def compute_p_value(self, table: CountTable, null: Array) -> Array:
        return np.asarray(special.ndtr(-self._compute_statistic(null, *table)))
