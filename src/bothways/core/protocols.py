"""The `Context` that a method receives."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.streams import Stream


@dataclass(frozen=True)
class Context:
    """The settings with which a method is evaluated on one batch.

    Attributes
    ----------
    contrasts : ndarray
        The K linear combinations of the p terms to estimate, (K, p).
    null : ndarray
        Their null values, (K,). NaN disables a test.
    level, alternative, draws
        As for `bothways.regress`.
    stream : Stream
        The method's source of random numbers.
    detail : bool
        Whether to return draws and Monte Carlo errors, which only an analysis needs.
    is_enumeration : bool
        Whether the batch is the outcomes of an exact study, between which a method may interpolate.
    """

    contrasts: Array
    null: Array
    level: float = 0.95
    alternative: str = "two-sided"
    draws: int = 999
    stream: Stream = field(default_factory=lambda: Stream(0))
    detail: bool = False
    shared: dict[Hashable, Any] = field(default_factory=dict)
    is_enumeration: bool = False

    @property
    def two_sided(self) -> bool:
        return self.alternative == "two-sided"

    @property
    def tail(self) -> float:
        """The probability beyond each limit. A one-sided result keeps only one limit."""
        return (1 - self.level) / (2 if self.two_sided else 1)

    @property
    def z(self) -> float:
        return -NormalDist().inv_cdf(self.tail)

    @property
    def has_tests(self) -> bool:
        return not np.isnan(self.null).all()

    def compute_p_value(self, result: Estimates) -> Array:
        if self.two_sided:
            return np.asarray(np.minimum(2 * np.minimum(result.below, result.above), 1))
        return result.below if self.alternative == "greater" else result.above

    def share[T](self, name: Hashable, make: Callable[[], T]) -> T:
        """Return `make()`, cached under `name` for all methods that receive this batch."""
        if name not in self.shared:
            self.shared[name] = make()
        value: T = self.shared[name]
        return value
