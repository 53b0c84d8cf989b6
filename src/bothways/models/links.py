"""Link functions, of a family's mean and of an effect's scale."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import special

from bothways.core.data import Array


class Link(ABC):
    """An increasing map from a mean μ to a linear predictor η."""

    @abstractmethod
    def transform_mean(self, mean: Array) -> Array:
        """Return η."""

    @abstractmethod
    def compute_mean(self, eta: Array) -> Array:
        """Return μ."""

    @abstractmethod
    def compute_slope(self, mean: Array) -> Array:
        """Return dμ/dη."""

    @abstractmethod
    def compute_curvature(self, mean: Array) -> Array:
        """Return d²μ/dη²."""


@dataclass(frozen=True)
class IdentityLink(Link):
    def transform_mean(self, mean: Array) -> Array:
        return mean

    def compute_mean(self, eta: Array) -> Array:
        return eta

    def compute_slope(self, mean: Array) -> Array:
        return np.ones_like(mean)

    def compute_curvature(self, mean: Array) -> Array:
        return np.zeros_like(mean)


@dataclass(frozen=True)
class LogLink(Link):
    def transform_mean(self, mean: Array) -> Array:
        return np.asarray(np.log(mean))

    def compute_mean(self, eta: Array) -> Array:
        return np.asarray(np.exp(eta))

    def compute_slope(self, mean: Array) -> Array:
        return mean

    def compute_curvature(self, mean: Array) -> Array:
        return mean


@dataclass(frozen=True)
class LogitLink(Link):
    def transform_mean(self, mean: Array) -> Array:
        return np.asarray(special.logit(mean))

    def compute_mean(self, eta: Array) -> Array:
        values = np.exp(-eta)  # several times faster than `special.expit`
        values += 1
        return np.asarray(np.reciprocal(values, out=values))

    def compute_slope(self, mean: Array) -> Array:
        return np.asarray(mean * (1 - mean))

    def compute_curvature(self, mean: Array) -> Array:
        return np.asarray(mean * (1 - mean) * (1 - 2 * mean))


IDENTITY, LOG, LOGIT = IdentityLink(), LogLink(), LogitLink()
