"""Array helpers, and the `Sample` that a user's scenario can return."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]


@dataclass(frozen=True)
class Sample:
    """One replicate's data with its own truth, for a scenario whose truth varies.

    Examples
    --------
    >>> def generate(rng):
    ...     mean = rng.normal()
    ...     return Sample(rng.normal(mean, 1, 10), truth=mean)
    """

    data: Any
    truth: float | Mapping[str, float] | None = None


def select_datasets(array: Array, index: Any) -> Array:
    """Index the batch axis, unless every data set shares the array."""
    return array if len(array) == 1 else np.asarray(array[index])


def sum_tuples(tuples: Iterable[Sequence[Array]]) -> list[Array]:
    """Return the sum at each position of `tuples`, whose first element is overwritten."""
    iterator = iter(tuples)
    totals = list(next(iterator))
    for terms in iterator:
        for total, term in zip(totals, terms):
            total += term
    return totals
