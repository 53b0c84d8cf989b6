"""The base class of the models that compare two groups of counts.

A contrast's working scale is the difference itself, or the log of a ratio. Swapping the groups
negates it.
"""

from abc import ABC, abstractmethod
from math import inf
from typing import Any, ClassVar

import numpy as np

from bothways.core.data import Array
from bothways.models.base import Estimand, Model

type CountTable = tuple[Array, Array, Array, Array]  # each (B, 1)

RATIO = Estimand(null=1.0, bounds=(0, inf), is_ratio=True)


def divide_values(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else numerator * inf  # 0 · ∞ is NaN


class GroupContrast(Model, ABC):
    """A claim can write the contrast as a sum of `group_terms`, or as `group_expression`."""

    group_terms: ClassVar[tuple[str, str]] = ("p1", "p2")
    group_expression: ClassVar[str] = ""

    def convert_group_weights(self, a: float, b: float, c: float) -> tuple[float, float] | None:
        """Return (u, v) such that u·contrast + v has the sign of a·first + b·second + c, if any."""
        if self.estimand.is_ratio:
            return (a, b) if c == 0 and a * b < 0 else None
        return (a, c) if a == -b else None

    def build_tables(self, data: Any) -> tuple[CountTable, CountTable]:
        """Return each group's count and size, and the same with the groups swapped."""
        (y1, y2), (n1, n2) = (array.T[..., None] for array in data.arrays.values())
        return (y1, n1, y2, n2), (y2, n2, y1, n1)

    @abstractmethod
    def compute_sample_value(
        self, y1: Array, n1: Array, y2: Array, n2: Array, /
    ) -> tuple[Array, Array]:
        """Return the sample contrast of a table and its SE, on the working scale."""

    def compute_estimate(self, table: CountTable) -> tuple[Array, Array]:
        """Return the sample contrast and its SE, on the natural scale."""
        value, std_error = self.compute_sample_value(*table)
        estimate = self.convert_to_natural_scale(value)
        return estimate, estimate * std_error if self.estimand.is_ratio else std_error

    def compute_true_value(self, first: float, second: float, /) -> float:
        """Return the contrast of two parameters on its natural scale; by default the difference."""
        return first - second

    def convert_to_natural_scale(self, value: Array) -> Array:
        if self.estimand.is_ratio:
            return np.asarray(np.exp(value))
        return np.asarray(np.clip(value, *self.estimand.bounds) + 0.0)

    def convert_to_working_scale(self, value: Array) -> Array:
        return np.clip(np.log(value), -200, 200) if self.estimand.is_ratio else value
