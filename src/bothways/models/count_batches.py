"""Batches of counts. Arrays are float64, because products of counts overflow int64."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from bothways.core.data import Array

_TERM_BY_KIND = {
    "rate_ratio": "ratio",
    "rate_difference": "difference",
    "paired_difference": "difference",
}


def get_term(kind: str) -> str:
    """Return the name of the only term of a model of counts. Several models may share it."""
    return _TERM_BY_KIND.get(kind, kind)


class CountBatch(ABC):
    """A dataclass of arrays whose first axis is the B data sets, and the `kind` of their model."""

    kind: str
    empty_status: ClassVar[str]

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if name != "kind"}

    @property
    def terms(self) -> tuple[str, ...]:
        return (get_term(self.kind),)

    @property
    @abstractmethod
    def sizes(self) -> Array:
        """The trials, exposure or pairs, which the design fixes: (B,) or (B, groups)."""

    @abstractmethod
    def list_key_columns(self, include_nuisance: bool) -> list[Array]:
        """Return integer-valued (B,) columns that together identify each outcome."""

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def _map_arrays(self, transform: Callable[[Array], Any]) -> Self:
        fields = {name: transform(array) for name, array in self.arrays.items()}
        return type(self)(**vars(self) | fields)

    @staticmethod
    def concatenate_batches[T: CountBatch](batches: Sequence[T]) -> T:
        first = batches[0]
        fields = {k: np.concatenate([vars(each)[k] for each in batches]) for k in first.arrays}
        return type(first)(**vars(first) | fields)

    def select_datasets(self, index: Array | slice) -> Self:
        return self._map_arrays(lambda array: array[index])

    def get_dataset(self, index: int) -> Self:
        """Single counts become Python ints, which cannot overflow and which SciPy's tests need."""
        return self._map_arrays(lambda a: a[index].copy() if a.ndim > 1 else int(a[index]))

    @property
    def is_usable(self) -> Array:
        """A (B,) mask of the data sets that are neither empty nor missing a value."""
        masks = [mask[:, 0] for mask, _ in self.flag_unusable()]
        return np.asarray(~np.any([np.zeros(len(self), bool), *masks], axis=0))

    def flag_unusable(self) -> list[tuple[Array, str]]:
        """Return a (B, 1) mask and a status for each reason that some data sets have no result."""
        masks = {
            "failed: a value is missing": np.isnan(sum(self.arrays.values())),
            self.empty_status: self.sizes == 0,
        }
        return [
            (mask.reshape(len(self), -1).any(axis=1, keepdims=True), status)
            for status, mask in masks.items()
            if mask.any()
        ]


@dataclass(frozen=True)
class Counts(CountBatch):
    """Binomial counts: (B,) for one proportion, whose `kind` is "p", and (B, 2) for a contrast."""

    successes: Array
    trials: Array
    kind: str = "p"

    empty_status = "failed: there are no trials"

    @property
    def sizes(self) -> Array:
        return self.trials

    @property
    def group_count(self) -> int:
        return self.successes.ndim

    def list_key_columns(self, include_nuisance: bool) -> list[Array]:
        return [*np.atleast_2d(self.trials.T), *np.atleast_2d(self.successes.T)]


@dataclass(frozen=True)
class Events(CountBatch):
    """Poisson counts and their exposures: (B,) for one rate, and (B, 2) for a contrast."""

    events: Array
    exposure: Array
    kind: str = "rate"

    empty_status = "failed: there is no exposure"

    @property
    def sizes(self) -> Array:
        return self.exposure

    def list_key_columns(self, include_nuisance: bool) -> list[Array]:
        codes = [np.unique_inverse(each).inverse_indices for each in np.atleast_2d(self.exposure.T)]
        return [*codes, *np.atleast_2d(self.events.T)]

    def get_dataset(self, index: int) -> Self:
        exposure: Any = self.exposure[index]
        exposure = exposure.copy() if exposure.ndim else float(exposure)
        return replace(super().get_dataset(index), exposure=exposure)


@dataclass(frozen=True)
class PairedCounts(CountBatch):
    """The pairs in which both, one or neither of two binary outcomes is a success, each (B,).

    The division of the concordant pairs into `both` and `neither` is a nuisance count.
    """

    both: Array
    first_only: Array
    second_only: Array
    neither: Array
    kind: str = "paired_difference"

    empty_status = "failed: there are no pairs"

    @property
    def sizes(self) -> Array:
        return np.asarray(self.both + self.first_only + self.second_only + self.neither)

    def list_key_columns(self, include_nuisance: bool) -> list[Array]:
        return [self.sizes, self.first_only, self.second_only, *[self.both] * include_nuisance]
