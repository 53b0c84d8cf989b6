"""Intervals for one proportion that use a normal approximation."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.protocols import Context
from bothways.methods.inversion import invert_interval
from bothways.methods.proportion.base import EquivariantInterval, ProportionInterval
from bothways.methods.proportion.exact import ClopperPearson
from bothways.numerics.beta import compute_log_kernel
from bothways.numerics.roots import find_root


def compute_wald_limits(y: Array, n: Array, z: Array | float) -> tuple[Array, Array]:
    """Return y/n ± `z` standard errors, without clipping to [0, 1]."""
    half_width = z * np.sqrt(y * (n - y) / n)
    return (y - half_width) / n, (y + half_width) / n


def compute_wilson_limits(y: Array, n: Array, z: Array | float) -> tuple[Array, Array]:
    """Return the score limits. The lower one uses the roots' product, to avoid cancellation."""
    high = (y + z**2 / 2 + z * np.sqrt(y * (n - y) / n + z**2 / 4)) / (n + z**2)
    return np.where(y > 0, y**2 / (n * (n + z**2) * high), 0), np.where(y < n, high, 1)


def _compute_score_p_value(y: Array, n: Array, t: Array) -> Array:
    p, q = special.expit(t), special.expit(-t)
    return np.asarray(special.ndtr(((n - y) * p - y * q) / np.sqrt(n * p * q)))


@dataclass(frozen=True)
class Wilson(ProportionInterval):
    """Every p that the score test does not reject."""

    name = "wilson"

    def compute_limits(self, y: Array, n: Array, context: Context) -> tuple[Array, Array]:
        return compute_wilson_limits(y, n, context.z)

    def compute_p_value(self, y: Array, n: Array, t: Array, context: Context) -> Array:
        return _compute_score_p_value(y, n, t)


@dataclass(frozen=True)
class WilsonCC(ProportionInterval):
    """The score interval with y moved outward by ½."""

    name = "wilson_cc"

    def compute_limits(self, y: Array, n: Array, context: Context) -> tuple[Array, Array]:
        low = compute_wilson_limits(np.maximum(y - 0.5, 0), n, context.z)[0]
        return low, compute_wilson_limits(np.minimum(y + 0.5, n), n, context.z)[1]

    def compute_p_value(self, y: Array, n: Array, t: Array, context: Context) -> Array:
        return _compute_score_p_value(y - 0.5, n, t)


@dataclass(frozen=True)
class AgrestiCoull(ProportionInterval):
    """Wald's interval after adding z²/2 successes and z²/2 failures."""

    name = "agresti_coull"

    def compute_limits(self, y: Array, n: Array, context: Context) -> tuple[Array, Array]:
        return compute_wald_limits(y + context.z**2 / 2, n + context.z**2, context.z)

    def compute_p_value(self, y: Array, n: Array, t: Array, context: Context) -> Array:
        def compute_limit(z: Array, y: Array, n: Array) -> Array:
            return compute_wald_limits(y + z**2 / 2, n + z**2, z)[0]

        return invert_interval(compute_limit, special.expit(t), y, n)


@dataclass(frozen=True)
class Logit(EquivariantInterval):
    """Wald's interval on the logit scale, and Clopper–Pearson's at y = 0 and y = n."""

    name = "logit"

    def compute_lower_limit(self, y: Array, n: Array, context: Context) -> Array:
        wald = np.log(y / (n - y)) - context.z * np.sqrt(n / (y * (n - y)))
        log_p = np.log(context.tail) / n
        return np.asarray(np.where(y < n, wald, log_p - np.log(-np.expm1(log_p))))

    def compute_p_value(self, y: Array, n: Array, t: Array, context: Context) -> Array:
        wald = special.ndtr((t - np.log(y / (n - y))) * np.sqrt(y * (n - y) / n))
        return np.where((y > 0) & (y < n), wald, ClopperPearson().compute_p_value(y, n, t, context))


@dataclass(frozen=True)
class Arcsine(ProportionInterval):
    """Wald's interval on the scale arcsin √p, where the variance is 1/(4n)."""

    name = "arcsine"

    def compute_limits(self, y: Array, n: Array, context: Context) -> tuple[Array, Array]:
        angle, half_width = np.arctan(np.sqrt(y / (n - y))), context.z / (2 * np.sqrt(n))
        low, high = np.maximum(angle - half_width, 0), np.minimum(angle + half_width, np.pi / 2)
        return np.sin(low) ** 2, np.sin(high) ** 2

    def compute_p_value(self, y: Array, n: Array, t: Array, context: Context) -> Array:
        angle_difference = np.arctan(np.exp(t / 2)) - np.arctan(np.sqrt(y / (n - y)))
        return np.asarray(special.ndtr(2 * np.sqrt(n) * angle_difference))


@dataclass(frozen=True)
class LikelihoodRatio(EquivariantInterval):
    """Every p whose deviance is at most z²."""

    name = "likelihood_ratio"
    cost = 3

    @staticmethod
    def _compute_mle_logit(y: Array, n: Array) -> Array:
        return np.asarray(np.clip(np.log(y / (n - y)), -80, 80))

    def _compute_signed_root(self, t: Array, y: Array, n: Array) -> Array:
        mle_logit = self._compute_mle_logit(y, n)
        deviance = 2 * (compute_log_kernel(y, n - y, mle_logit) - compute_log_kernel(y, n - y, t))
        return np.asarray(np.sign(t - mle_logit) * np.sqrt(np.maximum(deviance, 0)))

    def compute_lower_limit(self, y: Array, n: Array, context: Context) -> Array:
        def compute_residual(t: Array, y: Array, n: Array) -> Array:
            return self._compute_signed_root(t, y, n) + context.z

        return find_root(compute_residual, -80, self._compute_mle_logit(y, n), y, n)

    def compute_p_value(self, y: Array, n: Array, t: Array, context: Context) -> Array:
        return np.asarray(special.ndtr(self._compute_signed_root(t, y, n)))
