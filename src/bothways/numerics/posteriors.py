"""Batches of B posteriors for a proportion, on the logit scale t. The batch axis is first."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.numerics.beta import compute_beta_cdf, compute_beta_quantile, compute_log_kernel
from bothways.numerics.roots import find_root


class Posterior(Protocol):
    """The interface of conjugate and tabulated posteriors. Quantiles are logits."""

    def __len__(self) -> int: ...

    def select_datasets(self, indices: Array) -> Self: ...

    def swap_outcomes(self) -> Self:
        """Return the posterior of 1 − p."""

    def compute_cdf(self, t: Array) -> Array: ...

    def compute_quantile(self, probability: Any) -> Array: ...

    def compute_log_density(self, t: Array) -> Array:
        """Return the log density of p (not of t) at p = expit(t)."""

    def compute_moments(self) -> tuple[Array, Array]:
        """Return the mean and SD of p."""

    @property
    def log_evidence(self) -> Array:
        """log ∫ pʸ(1 − p)ⁿ⁻ʸ prior(p) dp, up to a constant of the prior."""


@dataclass(frozen=True)
class BetaPosterior:
    """Mixtures of M Betas. The arrays are (B, M), and `log_weights` need not be normalised."""

    a: Array
    b: Array
    log_weights: Array

    def __len__(self) -> int:
        return len(self.a)

    def select_datasets(self, indices: Array) -> BetaPosterior:
        return BetaPosterior(self.a[indices], self.b[indices], self.log_weights[indices])

    def swap_outcomes(self) -> BetaPosterior:
        return BetaPosterior(self.b, self.a, self.log_weights)

    @property
    def log_evidence(self) -> Array:
        return np.asarray(np.logaddexp.reduce(self.log_weights, axis=1))

    @property
    def _weights(self) -> Array:
        weights = np.exp(self.log_weights - self.log_weights.max(axis=1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def compute_cdf(self, t: Array) -> Array:
        return np.asarray(
            (self._weights * compute_beta_cdf(self.a, self.b, t[:, None])).sum(axis=1)
        )

    def compute_quantile(self, probability: Any) -> Array:
        component_quantiles = compute_beta_quantile(
            self.a, self.b, np.asarray(probability)[..., None]
        )
        if component_quantiles.shape[1] == 1:
            return component_quantiles[:, 0]

        def compute_residual(t: Array, indices: Array, probability: Array) -> Array:
            return np.asarray(self.select_datasets(indices).compute_cdf(t) - probability)

        return find_root(
            compute_residual,
            component_quantiles.min(axis=1),
            component_quantiles.max(axis=1),
            np.arange(len(self)),
            probability,
        )

    def compute_log_density(self, t: Array) -> Array:
        component_log_densities = compute_log_kernel(
            self.a - 1, self.b - 1, t[:, None]
        ) - special.betaln(self.a, self.b)
        return np.asarray(
            np.logaddexp.reduce(component_log_densities + np.log(self._weights), axis=1)
        )

    def compute_moments(self) -> tuple[Array, Array]:
        total, weights = self.a + self.b, self._weights
        means = self.a / total
        mean = (weights * means).sum(axis=1)
        second_moments = means * self.b / total / (total + 1) + (means - mean[:, None]) ** 2
        return mean, np.sqrt((weights * second_moments).sum(axis=1))


def find_shortest_interval(posterior: Posterior, alpha: float) -> tuple[Array, Array]:
    """Return the logit limits of the shortest interval with probability 1 − `alpha`.

    The lower tail has probability `alpha`·expit(s). A grid search over s allows for several
    modes; root finding then equates the densities at the two limits.
    """

    def compute_limits(s: Array, indices: Array) -> tuple[Array, Array]:
        subset = posterior.select_datasets(indices)
        low = subset.compute_quantile(alpha * special.expit(s))
        return low, -subset.swap_outcomes().compute_quantile(alpha * special.expit(-s))

    def compare_densities(s: Array, indices: Array) -> Array:
        low, high = compute_limits(s, indices)
        subset = posterior.select_datasets(indices)
        return np.asarray(
            np.tanh(subset.compute_log_density(low) - subset.compute_log_density(high))
        )

    def compute_width(low: Array, high: Array) -> Array:
        return np.asarray(special.expit(high) * special.expit(-low) * -np.expm1(low - high))

    indices = np.arange(len(posterior))
    grid = np.array([-60, -8, -3, -1.5, 0, 1.5, 3, 8, 60])
    best_indices = np.argmin(
        [compute_width(*compute_limits(np.full(len(indices), s), indices)) for s in grid], axis=0
    )
    bracket = (
        grid[np.maximum(best_indices - 1, 0)],
        grid[np.minimum(best_indices + 1, len(grid) - 1)],
    )
    low, high = compute_limits(
        find_root(compare_densities, *bracket, indices, tolerance=1e-10), indices
    )
    for extreme in (-np.inf, np.inf):  # the mode may be on the boundary of the support
        candidate = compute_limits(np.full(len(indices), extreme), indices)
        is_shorter = compute_width(*candidate) <= compute_width(low, high) * (1 + 1e-12)
        low, high = (
            np.where(is_shorter, candidate[0], low),
            np.where(is_shorter, candidate[1], high),
        )
    return low, high
