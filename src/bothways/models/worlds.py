"""Scenarios (worlds) for a regression's stress test: the observed x, with y simulated."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from bothways.core.data import Array
from bothways.models.batches import Regression, get_reported_terms
from bothways.models.weighting import compute_selection_scores
from bothways.numerics.weights import DATASETS_PER_GROUP

_MAX_BLOCK_TERMS = 256  # with more, the draws of a block exceed the cache
AUTOCORRELATION = 0.7
INFORMATIVE = "rows with larger weights have larger outcomes; the truth is the population's"


@dataclass(frozen=True, eq=False)
class Worlds(ABC):
    """A scenario whose grid key `world` selects one of the family's `descriptions`.

    `coefficients`, (p,), is the estimate of the method `reference_method`. `residuals` and
    `leverage`, (n,), are observed, and `intercept` is the index of the intercept column.
    Worlds in `data_dependent` are fitted to the outcome, so they can flag a correct method.
    `reps` is the number of replicates in each world, which bounds `block`.
    """

    data: Regression
    coefficients: Array
    residuals: Array
    leverage: Array
    intercept: int | None
    world: str = ""
    reps: int = 2**10

    reference_method: ClassVar[str]
    descriptions: ClassVar[Mapping[str, str]]
    data_dependent: ClassVar[tuple[str, ...]] = ()
    max_block_size: ClassVar[int] = 32

    @abstractmethod
    def sample_response(self, rng: np.random.Generator, eta: Array) -> Array:
        """Return (`block`, n) responses for the linear predictor `eta`, (n,)."""

    @property
    def kind(self) -> str:
        return self.data.kind

    @property
    def names(self) -> list[str]:
        """The worlds that apply to `data`."""
        is_excluded = {"clustered": self.data.cluster is None, "rare": self.intercept is None}
        is_excluded["informative"] = not self._has_informative_world
        return [name for name in self.descriptions if not is_excluded.get(name)]

    @property
    def _has_informative_world(self) -> bool:
        data = self.data
        is_supported = data.has_sampling_weights and data.groups is None
        return is_supported and bool(compute_selection_scores(data).any())

    def describe_design(self) -> list[str]:
        """Return notes on how the worlds treat the weights and two-way clusters."""
        notes = []
        if self.data.second_cluster is not None:
            notes.append("In clustered, each cluster column has half of the shared variance.")
        if self.data.has_sampling_weights:
            notes.append("The sampling weights are kept, and do not affect a row's variance.")
        return notes

    @cached_property
    def true_coefficients(self) -> Array:
        """Rescale the slopes as `world` requires, and keep the mean of the linear predictor."""
        coefficients = self.coefficients * {"no_effect": 0, "strong": 2}.get(self.world, 1)
        if self.intercept is not None:
            column_means = self.data.x[0].mean(axis=0)
            mean_eta = column_means @ self.coefficients
            shift = np.copysign(np.log(4), mean_eta) * (self.world == "rare")
            coefficients[self.intercept] += mean_eta + shift - column_means @ coefficients
        return coefficients

    @property
    def truth(self) -> dict[str, float]:
        values, functional = self.true_coefficients, self.data.functional
        if functional is not None:
            with np.errstate(all="ignore"):
                working = functional.compute_values(values[None])[0]
            values = functional.scale.convert_to_reported(working)
        return dict(zip(get_reported_terms(self.data), values.tolist()))

    @property
    def block(self) -> int:
        """The data sets share x and the resampling weights, so large blocks save work."""
        size = compute_block_size(max(self.data.x[0].size // 16, 1), self.max_block_size)
        size = min(size, max(_MAX_BLOCK_TERMS // len(self.data.terms), DATASETS_PER_GROUP))
        return -(-self.reps // -(-self.reps // size))  # equal blocks waste no replicates

    def sample_cluster_effects(self, rng: np.random.Generator) -> Array:
        """Return (`block`, n) standard normal values that are constant within each cluster.

        Under two-way clusters they are the scaled sum of one effect for each dimension.
        """
        effects = [
            rng.standard_normal((self.block, codes.max() + 1))[:, codes]
            for codes in (self.data.cluster, self.data.second_cluster)
            if codes is not None
        ]
        return np.asarray(sum(effects) / np.sqrt(len(effects)))

    def compute_linear_predictor(self) -> Array:
        eta = self.data.x[0] @ self.true_coefficients
        return np.asarray(eta if self.data.offset is None else eta + self.data.offset)

    def draw(self, rng: np.random.Generator) -> Regression:
        y = self.sample_response(rng, self.compute_linear_predictor())
        return replace(self.data, y=y.astype(float, copy=False))


def correlate_serially(errors: Array, codes: Array, order: Array) -> Array:
    """Filter `errors`, (B, n), into a stationary AR(1) series in each group of `codes`.

    `order` sorts the rows by group, and then by time.
    """
    rho, starts = AUTOCORRELATION, np.searchsorted(codes[order], codes[order])
    lags = np.arange(len(codes)) - starts
    series = errors[:, order] * np.where(lags, np.sqrt(1 - rho**2), 1)
    for lag in 2 ** np.arange(int(lags.max()).bit_length()):  # each pass doubles the summed lags
        has_predecessor, correlation = lags[lag:] >= lag, rho**lag
        weights = np.where(has_predecessor, correlation, 0)
        increments = series[:, :-lag] * weights
        series[:, lag:] += increments
    return np.asarray(series[:, np.argsort(order)])


def compute_block_size(design_size: int, max_size: int) -> int:
    """Return the data sets per block: a balance of NumPy overhead and checkpoint frequency."""
    return int(np.clip(2 ** np.floor(np.log2(max_size * 400 / design_size)), 1, max_size))
