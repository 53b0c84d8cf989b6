"""Batches of data sets. B counts the data sets, n the rows and p the terms.

A user's function receives one data set: the same class without the batch axis.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.models.count_batches import CountBatch
from bothways.models.count_batches import Counts as Counts
from bothways.models.functionals import Functional
from bothways.models.observations import Observations


class Feature(StrEnum):
    """An optional part of a regression, which a family or a method may not support."""

    OFFSET = "an offset"
    WEIGHTS = "weights"
    ABSORBED = "absorbed effects"
    TWO_WAY = "two-way clusters"
    RANDOM_INTERCEPT = "a random intercept"


ROW_FEATURES = frozenset({Feature.OFFSET, Feature.WEIGHTS})
WEIGHT_TYPES = ("sampling", "precision", "frequency")


def list_slope_terms(terms: Iterable[str]) -> list[str]:
    return [term for term in terms if term != "Intercept"]


@dataclass(frozen=True)
class Regression:
    """Regression data; `kind` is the name of its family.

    x is (B, n, p), or (1, n, p) where the data sets share it, with the intercept's column.
    y is (B, n). `cluster` is (n,) codes from 0. With `trials`, (n,), y counts events.
    `offset` and the positive `weights` are (n,), and `weight_type` is one of WEIGHT_TYPES.
    `second_cluster`, each of the `absorbed` factors and the random intercept's `groups` are (n,)
    codes from 0. With `groups`, `cluster` holds the same codes, or those of larger clusters.
    With a `functional`, methods estimate its terms instead of the coefficients.
    """

    x: Array
    y: Array
    terms: tuple[str, ...]
    kind: str = "gaussian"
    cluster: Array | None = None
    trials: Array | None = None
    offset: Array | None = None
    weights: Array | None = None
    weight_type: str = "sampling"
    second_cluster: Array | None = None
    absorbed: tuple[Array, ...] = ()
    groups: Array | None = None
    functional: Functional | None = None

    def drop_functional(self) -> Regression:
        return replace(self, functional=None)

    def select_rows(self, rows: Array, multipliers: Array | float = 1) -> Regression:
        """Index the rows. `multipliers` scale their weights in the functional's average."""
        columns: Any = {
            name: value[rows]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray) and value.ndim == 1
        }
        return replace(
            self,
            x=self.x[:, rows],
            y=self.y[:, rows],
            absorbed=tuple(codes[rows] for codes in self.absorbed),
            functional=self.functional and self.functional.select_rows(rows, multipliers),
            **columns,
        )

    def select_datasets(self, index: slice) -> Regression:
        return replace(self, x=select_datasets(self.x, index), y=self.y[index])

    @property
    def features(self) -> frozenset[Feature]:
        values = {
            Feature.OFFSET: self.offset,
            Feature.WEIGHTS: self.weights,
            Feature.ABSORBED: self.absorbed or None,
            Feature.TWO_WAY: self.second_cluster,
            Feature.RANDOM_INTERCEPT: self.groups,
        }
        return frozenset(feature for feature, value in values.items() if value is not None)

    @property
    def observation_count(self) -> float:
        """The number of expanded rows, or of trials if there are any."""
        counts = self.observations_per_row
        return self.y.shape[-1] if counts is None else float(counts.sum())

    @property
    def frequencies(self) -> Array | None:
        """The number of identical rows that each row represents, under frequency weights."""
        return self.weights if self.weight_type == "frequency" else None

    @property
    def precision_weights(self) -> Array | None:
        return self.weights if self.weight_type == "precision" else None

    @property
    def observations_per_row(self) -> Array | None:
        """The product of `frequencies` and `trials`, or None if there is neither."""
        if self.frequencies is None or self.trials is None:
            return self.trials if self.frequencies is None else self.frequencies
        return np.asarray(self.frequencies * self.trials)

    @property
    def has_sampling_weights(self) -> bool:
        return self.weights is not None and self.weight_type == "sampling"

    @property
    def likelihood_weights(self) -> Array | None:
        """`weights`, with sampling weights scaled to a mean of 1 over the observations."""
        if self.weights is None or not self.has_sampling_weights:
            return self.weights
        weights = self.weights / self.weights.max()
        return np.asarray(weights / np.average(weights, weights=self.trials))

    @property
    def multiplicity_roots(self) -> Array:
        """√weight, (n,), where a weight counts the units that a row represents, and otherwise 1.

        A whitened residual over this is that of one unit.
        """
        weights = self.likelihood_weights if self.has_sampling_weights else self.frequencies
        return np.ones(self.y.shape[-1]) if weights is None else np.sqrt(weights)

    @property
    def design_effect(self) -> float:
        """Kish's ratio of the observations to the effective sample size of sampling weights."""
        if (weights := self.likelihood_weights) is None or not self.has_sampling_weights:
            return 1.0
        return float(np.average(weights**2, weights=self.trials))

    @property
    def has_unmodelled_clusters(self) -> bool:
        """Whether there are clusters other than the groups of a random intercept."""
        if self.cluster is None or self.groups is None:
            return self.cluster is not None
        return bool(self.cluster.max() < self.groups.max())

    def __len__(self) -> int:
        return len(self.y)

    def get_dataset(self, index: int) -> Regression:
        x = select_datasets(self.x, index).reshape(self.x.shape[1:])
        fields = vars(self) | {"x": x, "y": self.y[index]}
        copies: Any = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in fields.items()}
        return Regression(**copies | {"absorbed": tuple(map(np.copy, self.absorbed))})


type Batch = CountBatch | Regression | Observations


def get_functional(data: Batch) -> Functional | None:
    return data.functional if isinstance(data, Regression) else None


def get_reported_terms(data: Batch) -> tuple[str, ...]:
    """Return the terms that a context's contrasts combine."""
    return (get_functional(data) or data).terms
