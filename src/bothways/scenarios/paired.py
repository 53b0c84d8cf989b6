"""Two binary outcomes on the same units."""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.models.count_batches import PairedCounts
from bothways.models.paired_proportions import PAIRED_DIFFERENCE
from bothways.numerics.gamma import compute_poisson_probabilities
from bothways.scenarios.discrete import DiscreteScenario


def compute_correlation_range(p1: float, p2: float) -> tuple[float, float]:
    """Return the lowest and highest correlation of binary variables with these probabilities."""
    if not (sd_product := math.sqrt(p1 * (1 - p1) * p2 * (1 - p2))):
        return -1, 1
    low, high = -min(p1 * p2, (1 - p1) * (1 - p2)), min(p1 * (1 - p2), p2 * (1 - p1))
    return low / sd_product, high / sd_product


@dataclass(frozen=True)
class PairedBinomials(DiscreteScenario):
    """`n` independent pairs of binary outcomes. The estimand is the difference `p1` − `p2`.

    Parameters
    ----------
    n : int
        The number of pairs, at least 1.
    p1, p2 : float
        The success probability of the first and of the second outcome, in [0, 1].
    correlation : float
        The correlation φ of the two outcomes. `p1` and `p2` limit its range.

    Raises
    ------
    InputError
        If a parameter is outside its range.

    Examples
    --------
    >>> PairedBinomials(n=40, p1=0.75, p2=0.5, correlation=0.3).truth
    {'difference': 0.25}
    """

    n: int = 50
    p1: float = 0.5
    p2: float = 0.5
    correlation: float = 0.0

    count_names = ("first_only", "second_only", "both")
    sufficient_margin_count = 2

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", checks.validate_integer("n", self.n, 1, checks.MAX_TRIALS))
        for name in ("p1", "p2"):
            object.__setattr__(self, name, checks.validate_probability(name, getattr(self, name)))
        correlation = checks.validate_number("correlation", self.correlation)
        object.__setattr__(self, "correlation", correlation)
        low, high = compute_correlation_range(self.p1, self.p2)
        if not low - 1e-12 <= correlation <= high + 1e-12:
            raise InputError(
                f"correlation must lie between {low:.4g} and {high:.4g} when p1 is {self.p1:g} and "
                f"p2 is {self.p2:g}, not {correlation:g}."
            )

    @property
    def kind(self) -> str:
        return PAIRED_DIFFERENCE.kind

    @property
    def margins(self) -> tuple[tuple[float, float], ...]:
        p1, p2 = self.p1, self.p2
        covariance = self.correlation * math.sqrt(p1 * (1 - p1) * p2 * (1 - p2))
        cells = p1 * (1 - p2) - covariance, p2 * (1 - p1) - covariance, p1 * p2 + covariance
        return tuple((self.n, max(p, 0)) for p in cells)

    @property
    def max_total(self) -> int:
        return self.n

    @property
    def truth(self) -> dict[str, float]:
        return {"difference": self.p1 - self.p2}

    def build_counts(self, counts: Array) -> PairedCounts:
        """Without a third column in `counts`, all concordant pairs are counted as `neither`."""
        first_only, second_only = counts[:, :2].T.astype(float)
        both = counts[:, 2:].sum(axis=1, dtype=float)
        return PairedCounts(both, first_only, second_only, self.n - first_only - second_only - both)

    def draw(self, rng: np.random.Generator) -> PairedCounts:
        probabilities = [*(p for _, p in self.margins), 0]  # the last receives the remainder
        return self.build_counts(rng.multinomial(self.n, probabilities, self.block)[:, :3])

    @staticmethod
    def compute_margin_probabilities(
        size: float, parameters: Array, first_count: int, last_count: int
    ) -> Array:
        return compute_poisson_probabilities(size * parameters, first_count, last_count)

    def compute_probabilities(self, parameters: Array, low: Array, high: Array) -> Array:
        """A multinomial is the distribution of independent Poisson counts, given their total."""
        totals = reduce(np.add.outer, map(np.arange, low, high + 1)).ravel()
        first_count = max(self.n - int(totals[-1]), 0)
        remainder = compute_poisson_probabilities(
            self.n * np.maximum(1 - parameters.sum(axis=1), 0), first_count, self.n - int(totals[0])
        )
        weights = super().compute_probabilities(parameters, low, high) * (totals <= self.n)
        weights *= remainder[:, np.maximum(self.n - totals - first_count, 0)]
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))
