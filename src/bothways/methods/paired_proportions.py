"""Methods for the difference of two paired proportions: the first minus the second.

A table is a, b, c, d: the pairs with both, only the first, only the second and neither.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.contrasts import ContrastInterval, NormalContrast, summarize_contrast
from bothways.models.contrast_posteriors import DirichletDifference
from bothways.models.count_batches import PairedCounts
from bothways.models.group_contrast import CountTable
from bothways.numerics.roots import find_root


@dataclass(frozen=True)
class Tango(ContrastInterval):
    """The score interval for a paired difference. At 0, its test is McNemar's."""

    name = "tango"
    kinds = ("paired_difference",)
    cost = 3
    reads_nuisance_counts = False

    @staticmethod
    def _compute_statistic(null: Array, b: Array, c: Array, n: Array) -> Array:
        # The constrained MLE of the smaller discordant probability is a quadratic's root.
        gap, larger, smaller = np.abs(null), np.where(null < 0, c, b), np.where(null < 0, b, c)
        slope = (2 * n - larger + smaller) * gap - b - c
        constant = smaller * gap * (1 - gap)
        root = np.sqrt(slope**2 + 8 * n * constant)
        q = np.where(slope > 0, 2 * constant / (root + slope), (root - slope) / (4 * n))
        score = b - c - n * null
        return np.asarray(np.where(score == 0, 0, score / np.sqrt(n * (2 * q + gap * (1 - gap)))))

    def compute_lower_limit(self, table: CountTable, context: Context) -> Array:
        def compute_residual(x: Array, estimate: Array, scale: Array, *counts: Array) -> Array:
            statistic = self._compute_statistic(np.maximum(estimate - x * scale, -1), *counts)
            return np.asarray(np.minimum(statistic, 4 * context.z) - context.z)

        a, b, c, d = table
        n = a + b + c + d
        # The limit is at most `scale` below the estimate, which keeps the tolerance relative.
        scale = 2 * context.z * (np.sqrt((4 * b * c + (b + c) * (a + d)) / n) + 2 * context.z) / n
        x = find_root(compute_residual, 0, 1, (b - c) / n, scale, b, c, n)
        return np.asarray((b - c) / n - x * scale)

    def compute_p_value(self, table: CountTable, null: Array) -> Array:
        a, b, c, d = table
        return np.asarray(special.ndtr(-self._compute_statistic(null, b, c, a + b + c + d)))


@dataclass(frozen=True)
class BonettPrice(NormalContrast):
    """Wald's interval after adding one pair to each discordant cell."""

    name = "bonett_price"
    kinds = ("paired_difference",)
    reads_nuisance_counts = False

    def estimate_contrast(self, table: CountTable) -> tuple[Array, Array]:
        a, b, c, d = table
        return super().estimate_contrast((a, b + 1, c + 1, d))


def parse_dirichlet_prior(prior: Any) -> tuple[float, ...]:
    """Return the four shapes of `prior`; None gives the uniform prior."""
    shapes = (1, 1, 1, 1) if prior is None else getattr(prior, "alpha", prior)
    if not isinstance(shapes, list | tuple | np.ndarray) or len(shapes) != 4:
        raise InputError(
            f"paired proportions take a Dirichlet prior, not {prior!r:.80}. Give its four shapes, "
            "as in prior=(1, 1, 1, 1) for both, first_only, second_only and neither."
        )
    numbers = tuple(checks.validate_number("each number in the prior", each) for each in shapes)
    if not 0 < min(numbers) <= max(numbers) <= checks.MAX_TRIALS:
        raise InputError(
            f"each shape of the Dirichlet prior must be positive and at most "
            f"{checks.MAX_TRIALS:.0e}; got {numbers}."
        )
    return numbers


def summarize_paired_posterior(data: PairedCounts, context: Context, prior: Any) -> Estimates:
    """Return the posterior mean, SD and equal-tailed interval under a Dirichlet `prior`."""
    a, b, c, d = parse_dirichlet_prior(prior)
    shapes = [data.first_only + b, data.second_only + c, data.both + data.neither + (a + d)]
    return summarize_contrast(DirichletDifference(np.column_stack(shapes)), data.kind, context)
