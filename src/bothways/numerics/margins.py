"""Beta and gamma distributions on unbounded scales, with one interface. Parameters broadcast."""

from typing import Any, NamedTuple

import numpy as np

from bothways.core.data import Array
from bothways.numerics import beta, gamma


class LogitBeta(NamedTuple):
    a: Array
    b: Array

    def compute_cdf(self, t: Array) -> Array:
        return beta.compute_beta_cdf(self.a, self.b, t)

    def compute_quantile(self, probability: Any) -> Array:
        return beta.compute_beta_quantile(self.a, self.b, probability)

    def compute_upper_quantile(self, probability: Any) -> Array:
        return -beta.compute_beta_quantile(self.b, self.a, probability)

    def compute_log_kernel(self, t: Array) -> Array:
        """Return the log density minus its maximum, without cancellation at large shapes."""
        a, b = np.minimum(self.a, self.b), np.maximum(self.a, self.b)
        u = (t - np.log(self.a / self.b)) * np.where(self.a > self.b, -1, 1)
        log_mean = np.log1p(a / (a + b) * np.expm1(np.minimum(u, 700))) + np.maximum(u - 700, 0)
        return np.asarray(a * u - (a + b) * log_mean)


class LogGamma(NamedTuple):
    shape: Array
    rate: Array

    def compute_cdf(self, t: Array) -> Array:
        return gamma.compute_gamma_tail(self.shape, t + np.log(self.rate))

    def compute_quantile(self, probability: Any) -> Array:
        return np.asarray(gamma.compute_gamma_quantile(self.shape, probability) - np.log(self.rate))

    def compute_upper_quantile(self, probability: Any) -> Array:
        t = gamma.compute_gamma_quantile(self.shape, probability, is_upper=True)
        return np.asarray(t - np.log(self.rate))

    def compute_log_kernel(self, t: Array) -> Array:
        """Return the log density minus its maximum."""
        u = t - np.log(self.shape / self.rate)
        return np.asarray(self.shape * (u - np.expm1(u)))


type Margin = LogitBeta | LogGamma
