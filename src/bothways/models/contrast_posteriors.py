"""The conjugate posteriors of the contrasts of counts, on their working scales."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.models.proportions import Contrast
from bothways.numerics.contrasts import ContrastDistribution
from bothways.numerics.margins import LogGamma, LogitBeta


@dataclass(frozen=True)
class BetaContrast(ContrastDistribution):
    """A contrast of two independent Betas, whose shapes `a` and `b` are (B, 2)."""

    contrast: Contrast
    a: Array
    b: Array

    @property
    def margins(self) -> tuple[LogitBeta, LogitBeta]:
        return LogitBeta(self.a[:, 0], self.b[:, 0]), LogitBeta(self.a[:, 1], self.b[:, 1])

    @property
    def coordinates(self) -> Array:
        return np.asarray(np.log(self.a / self.b))

    @property
    def totals(self) -> Array:
        return np.asarray(self.a + self.b)

    def build_from_coordinates(self, coordinates: Array, totals: Array) -> BetaContrast:
        a, b = (totals * special.expit(sign * coordinates) for sign in (1, -1))
        return BetaContrast(self.contrast, a, b)

    def select_datasets(self, index: Array | slice) -> BetaContrast:
        return BetaContrast(self.contrast, self.a[index], self.b[index])

    def swap_groups(self) -> BetaContrast:
        return BetaContrast(self.contrast, self.a[:, ::-1], self.b[:, ::-1])

    def approximate_moments(self) -> tuple[Array, Array]:
        (a1, a2), (n1, n2) = self.a.T, self.totals.T
        return self.contrast.compute_sample_value(a1, n1, a2, n2)

    def compute_value(self, t1: Array, t2: Array) -> Array:
        return self.contrast.compute_from_logits(t1, t2)

    def solve_first(self, t2: Array, value: Array) -> Array:
        return self.contrast.solve_first_logit(t2, value)


@dataclass(frozen=True)
class GammaDifference(ContrastDistribution):
    """The difference of two independent gamma variables, whose `shape` and `rate` are (B, 2)."""

    shape: Array
    rate: Array

    @property
    def margins(self) -> tuple[LogGamma, LogGamma]:
        first, second = map(LogGamma, self.shape.T, self.rate.T)
        return first, second

    @property
    def coordinates(self) -> Array:
        return np.asarray(np.log(self.shape))

    @property
    def totals(self) -> Array:
        return self.rate

    def build_from_coordinates(self, coordinates: Array, totals: Array) -> GammaDifference:
        return GammaDifference(np.exp(coordinates), np.broadcast_to(totals, coordinates.shape))

    def select_datasets(self, index: Array | slice) -> GammaDifference:
        return GammaDifference(self.shape[index], self.rate[index])

    def swap_groups(self) -> GammaDifference:
        return GammaDifference(self.shape[:, ::-1], self.rate[:, ::-1])

    def approximate_moments(self) -> tuple[Array, Array]:
        """Return the exact mean and SD."""
        means = self.shape / self.rate
        return means[:, 0] - means[:, 1], np.sqrt((means / self.rate).sum(axis=1))

    def compute_value(self, t1: Array, t2: Array) -> Array:
        return np.asarray(np.exp(t1) - np.exp(t2))

    def solve_first(self, t2: Array, value: Array) -> Array:
        return np.where(value == 0, t2, np.log(np.maximum(np.exp(t2) + value, 0)))


@dataclass(frozen=True)
class DirichletDifference(ContrastDistribution):
    """p₁ − p₂ for (p₁, p₂, p₃) ~ Dirichlet(`shapes`), which is (B, 3).

    u = p₁ and v = p₂/(1 − p₁) are independent Betas, and the difference is u − (1 − u)v.
    """

    shapes: Array

    @property
    def margins(self) -> tuple[LogitBeta, LogitBeta]:
        a1, a2, a3 = self.shapes.T
        return LogitBeta(a1, a2 + a3), LogitBeta(a2, a3)

    @property
    def coordinates(self) -> Array:
        return np.asarray(np.log(self.shapes[:, :2] / self.shapes[:, 2:]))

    @property
    def totals(self) -> Array:
        return np.asarray(self.shapes.sum(axis=1, keepdims=True))

    def build_from_coordinates(self, coordinates: Array, totals: Array) -> DirichletDifference:
        logits = np.column_stack([coordinates, np.zeros(len(coordinates))])
        return DirichletDifference(totals * special.softmax(logits, axis=1))

    def select_datasets(self, index: Array | slice) -> DirichletDifference:
        return DirichletDifference(self.shapes[index])

    def swap_groups(self) -> DirichletDifference:
        return DirichletDifference(self.shapes[:, [1, 0, 2]])

    def approximate_moments(self) -> tuple[Array, Array]:
        """Return the exact mean and SD."""
        (a1, a2, a3), total = self.shapes.T, self.totals[:, 0]
        return (a1 - a2) / total, np.sqrt((4 * a1 * a2 + (a1 + a2) * a3) / (total + 1)) / total

    def compute_value(self, t1: Array, t2: Array) -> Array:
        return np.asarray(special.expit(t1) - special.expit(-t1) * special.expit(t2))

    def solve_first(self, t2: Array, value: Array) -> Array:
        logit = np.log(np.maximum(value + special.expit(t2), 0)) - np.log1p(-value)
        return np.asarray(np.where(value == 0, special.log_expit(t2), logit))

    def solve_second(self, t1: Array, value: Array) -> Array:
        log_v = np.log(np.maximum(special.expit(t1) - value, 0))
        log_v = np.where(value == 0, special.log_expit(t1), log_v)
        return np.asarray(log_v - np.log(np.maximum(2 * special.expit(-t1) - (1 - value), 0)))
