"""Closed-form intervals for two proportions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.contrasts import ContrastInterval, NormalContrast
from bothways.methods.inversion import invert_interval
from bothways.methods.proportion.normal import compute_wilson_limits
from bothways.models.count_batches import CountBatch, PairedCounts
from bothways.models.group_contrast import CountTable


@dataclass(frozen=True)
class AgrestiCaffo(NormalContrast):
    """Wald's interval after adding a success and a failure to each group."""

    name = "agresti_caffo"
    kinds = ("difference",)

    def estimate_contrast(self, table: CountTable) -> tuple[Array, Array]:
        y1, n1, y2, n2 = table
        return super().estimate_contrast((y1 + 1, n1 + 2, y2 + 1, n2 + 2))


@dataclass(frozen=True)
class Katz(NormalContrast):
    """Wald's interval for the log risk ratio. A group with no successes leaves it undefined."""

    name = "katz"
    kinds = ("risk_ratio",)


@dataclass(frozen=True)
class Woolf(NormalContrast):
    """Wald's interval for the log odds ratio. Any zero cell leaves it undefined."""

    name = "woolf"
    kinds = ("odds_ratio",)


def _combine_wilson_limits(
    z: Any, y1: Array, n1: Array, y2: Array, n2: Array, correlation: Any = 0
) -> Array:
    """Return Newcombe's limit for p1 − p2: the lower at positive `z`, and the upper at negative."""
    (low1, high1), (low2, high2) = (
        compute_wilson_limits(y1, n1, abs(z)),
        compute_wilson_limits(y2, n2, abs(z)),
    )
    p1, p2 = y1 / n1, y2 / n2
    d1, d2 = np.where(z > 0, p1 - low1, high1 - p1), np.where(z > 0, high2 - p2, p2 - low2)
    distance = np.sqrt((d1 - d2) ** 2 + 2 * (1 - correlation) * d1 * d2)
    return np.asarray(p1 - p2 - np.sign(z) * distance)


@dataclass(frozen=True)
class Newcombe(ContrastInterval):
    """The two Wilson intervals, combined by adding the squared distances to their limits. For
    pairs, the sum allows for the table's correlation φ, with a continuity correction if φ > 0."""

    name = "newcombe"
    kinds = ("difference", "paired_difference")

    def convert_table(self, table: CountTable) -> tuple[Array, ...]:
        """Return the arguments of `_combine_wilson_limits`."""
        return table

    def compute_lower_limit(self, table: CountTable, context: Context) -> Array:
        return _combine_wilson_limits(context.z, *self.convert_table(table))

    def compute_p_value(self, table: CountTable, null: Array) -> Array:
        return invert_interval(_combine_wilson_limits, null, *self.convert_table(table))

    def __call__(self, data: CountBatch, context: Context) -> Estimates:
        interval = _PairedNewcombe() if isinstance(data, PairedCounts) else self
        return ContrastInterval.__call__(interval, data, context)


class _PairedNewcombe(Newcombe):
    def convert_table(self, table: CountTable) -> tuple[Array, ...]:
        a, b, c, d = table
        n, determinant = a + b + c + d, a * d - b * c
        corrected = np.where(determinant > 0, np.maximum(determinant - n / 2, 0), determinant)
        correlation = corrected / np.sqrt(np.maximum((a + b) * (c + d) * (a + c) * (b + d), 1))
        return a + b, n, a + c, n, correlation
