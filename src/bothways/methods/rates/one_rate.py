"""Frequentist intervals for one rate. They are computed for the mean count, rate × exposure."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.base import BuiltIn, compute_t_tails
from bothways.models.count_batches import Events
from bothways.numerics.gamma import compute_gamma_quantile, compute_gamma_tail
from bothways.numerics.roots import find_root


class RateInterval(BuiltIn, ABC):
    """Subclasses define limits for the mean of the events `y`, (B, 1), and the inverted test."""

    kinds = ("rate",)

    @abstractmethod
    def compute_limits(self, y: Array, context: Context) -> tuple[Array, Array]: ...

    @abstractmethod
    def compute_tails(self, y: Array, mean: Array) -> tuple[Array, Array]:
        """Return the p-values of the hypotheses that the mean is at most and at least `mean`."""

    def __call__(self, data: Events, context: Context) -> Estimates:
        y, exposure = data.events[:, None], data.exposure[:, None]
        low, high = self.compute_limits(y, context)
        tails = self.compute_tails(y, context.null * exposure) if context.has_tests else ()
        estimate, std_error = y / exposure, np.sqrt(y) / exposure
        low, high = np.maximum(low, 0) / exposure, high / exposure
        return Estimates(estimate, std_error, low, high, *tails)


@dataclass(frozen=True)
class Garwood(RateInterval):
    """Each Poisson tail equals α/2. It never covers less than the level."""

    name = "garwood"
    cost = 2

    def compute_limits(self, y: Array, context: Context) -> tuple[Array, Array]:
        high = compute_gamma_quantile(y + 1, context.tail, is_upper=True)
        return np.exp(compute_gamma_quantile(y, context.tail)), np.exp(high)

    def compute_tails(self, y: Array, mean: Array) -> tuple[Array, Array]:
        t = np.log(mean)
        return compute_gamma_tail(y, t), compute_gamma_tail(y + 1, t, is_upper=True)


def _compute_mid_p(y: Array, t: Array, is_upper: bool) -> Array:
    return np.asarray(sum(compute_gamma_tail(y + k, t, is_upper) for k in (0, 1)) / 2)


class PoissonMidP(RateInterval):
    def compute_limits(self, y: Array, context: Context) -> tuple[Array, Array]:
        def solve_limit(y: Array, is_upper: bool) -> Array:
            def compute_residual(t: Array, y: Array) -> Array:
                return _compute_mid_p(y, t, is_upper) - context.tail

            # The mid-p is between half of the exact tail and the whole of it.
            outer, inner = (
                compute_gamma_quantile(y + is_upper, k * context.tail, is_upper) for k in (1, 2)
            )
            return np.asarray(np.exp(find_root(compute_residual, outer, inner, y, tolerance=1e-15)))

        return np.where(y > 0, solve_limit(np.maximum(y, 1), False), 0), solve_limit(y, True)

    def compute_tails(self, y: Array, mean: Array) -> tuple[Array, Array]:
        return _compute_mid_p(y, np.log(mean), False), _compute_mid_p(y, np.log(mean), True)


class PoissonScore(RateInterval):
    def compute_limits(self, y: Array, context: Context) -> tuple[Array, Array]:
        high = y + context.z**2 / 2 + context.z * np.sqrt(y + context.z**2 / 4)
        return y**2 / high, high  # the product of the roots is y²

    def compute_tails(self, y: Array, mean: Array) -> tuple[Array, Array]:
        return compute_t_tails(np.where(y == mean, 0, (y - mean) / np.sqrt(mean)))


class PoissonWald(RateInterval):
    def compute_limits(self, y: Array, context: Context) -> tuple[Array, Array]:
        return y - context.z * np.sqrt(y), y + context.z * np.sqrt(y)

    def compute_tails(self, y: Array, mean: Array) -> tuple[Array, Array]:
        return compute_t_tails(np.where(y == mean, 0, (y - mean) / np.sqrt(y)))
