"""The base class of the scenarios of counts, whose outcomes an exact study can enumerate."""

from abc import ABC, abstractmethod
from functools import reduce
from typing import ClassVar

import numpy as np

from bothways.core.data import Array
from bothways.models.count_batches import CountBatch
from bothways.numerics.beta import compute_binomial_probabilities, compute_binomial_window


class DiscreteScenario(ABC):
    """An outcome has one count for each margin. By default they are independent binomials.

    `count_names` names the counts. Only the first `sufficient_margin_count` of them are enumerated
    if no method reads nuisance counts; None means all.
    """

    block = 2048
    count_names: ClassVar[tuple[str, ...]]
    sufficient_margin_count: ClassVar[int | None] = None

    @property
    @abstractmethod
    def kind(self) -> str: ...

    @property
    @abstractmethod
    def margins(self) -> tuple[tuple[float, float], ...]:
        """Each count's size and parameter, whose product is its mean."""

    @property
    def max_total(self) -> int | None:
        """The largest possible sum of the counts, if they are dependent."""
        return None

    @abstractmethod
    def build_counts(self, counts: Array) -> CountBatch:
        """Return a batch for `counts`, which is (B, margins)."""

    def draw(self, rng: np.random.Generator) -> CountBatch:
        counts = [rng.binomial(int(n), p, self.block) for n, p in self.margins]
        return self.build_counts(np.column_stack(counts))

    @staticmethod
    def compute_window(sizes: Array, parameters: Array, tail: float) -> tuple[Array, Array]:
        """Return each margin's lowest and highest count, omitting at most `tail` on each side."""
        return compute_binomial_window(sizes, parameters, tail)

    @staticmethod
    def compute_margin_probabilities(
        size: float, parameters: Array, first_count: int, last_count: int
    ) -> Array:
        """Return the probabilities of a range of counts, with one row for each of `parameters`."""
        return compute_binomial_probabilities(size, parameters, first_count, last_count)

    def compute_probabilities(self, parameters: Array, low: Array, high: Array) -> Array:
        """Return (cells, outcomes) probabilities of the box of counts from `low` to `high`.

        `parameters` is (cells, margins); the sizes are this scenario's. The last count varies
        fastest.
        """
        factors = [
            self.compute_margin_probabilities(size, *arguments)
            for (size, _), *arguments in zip(self.margins, parameters.T, low, high)
        ]
        return reduce(lambda a, b: (a[..., None] * b[:, None]).reshape(len(a), -1), factors)

    def build_margin_arrays(self, counts: Array) -> tuple[Array, Array]:
        """Return `counts` and their sizes as floats, without the last axis for one margin."""
        sizes = np.broadcast_to([float(size) for size, _ in self.margins], counts.shape)
        index = 0 if len(self.margins) == 1 else slice(None)
        return counts.astype(float)[:, index], sizes[:, index]
