"""Posteriors for a proportion under any prior density, by adaptive quadrature in the logit t."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.numerics.beta import compute_beta_quantile, compute_log_kernel
from bothways.numerics.roots import find_root

# Lobatto nodes include a panel's endpoints, so a discontinuity next to an endpoint is detected.
_LEGENDRE = np.polynomial.Legendre.basis(8)
_NODES = np.concatenate([[0], (special.roots_jacobi(7, 1, 1)[0] + 1) / 2, [1]])
_WEIGHTS = 1 / (72 * _LEGENDRE(2 * _NODES - 1) ** 2)
_TAIL_EDGES = np.geomspace(40, 1e6, 30)
INITIAL_EDGES = np.concatenate(
    [special.logit(np.arange(1, 128) / 128), np.arange(-39, 40), _TAIL_EDGES, -_TAIL_EDGES]
)
_MAX_ADDED_PANELS = 20_000


def _compute_nodes(left: Array, right: Array) -> Array:
    return np.asarray(left[..., None] + (right - left)[..., None] * _NODES)


def subdivide_panels(
    log_density: Callable[[Array], Array], edges: Array
) -> tuple[Array, Array, Array]:
    """Bisect panels until their integrals converge. Return left edges, right edges, log masses."""

    def compute_log_mass(left: Array, right: Array) -> Array:
        log_values = log_density(_compute_nodes(left, right))
        log_scale = np.maximum(log_values.max(axis=-1), -1e300)
        return np.asarray(
            log_scale + np.log(np.exp(log_values - log_scale[:, None]) @ _WEIGHTS * (right - left))
        )

    edges = np.unique(edges)
    left, right = edges[:-1], edges[1:]
    log_mass, is_pending = compute_log_mass(left, right), np.ones(len(left), bool)
    while is_pending.any() and len(left) < 2 * len(edges) + _MAX_ADDED_PANELS:
        start, stop, parent_log_mass = left[is_pending], right[is_pending], log_mass[is_pending]
        halves = (
            np.concatenate([start, (start + stop) / 2]),
            np.concatenate([(start + stop) / 2, stop]),
        )
        child_log_mass = compute_log_mass(*halves)
        left, right, log_mass = (
            np.concatenate([old[~is_pending], new])
            for old, new in zip((left, right, log_mass), (*halves, child_log_mass))
        )
        log_scale = log_mass.max()
        error = np.abs(
            np.exp(parent_log_mass - log_scale)
            - np.exp(child_log_mass - log_scale).reshape(2, -1).sum(axis=0)
        )
        # Rounding the nodes perturbs a narrow panel's mass, and halving cannot reduce that error.
        rounding_error = 1e-15 * (
            abs(log_scale) + np.exp(parent_log_mass - log_scale) / (stop - start)
        )
        is_inaccurate = (error > 1e-11 + rounding_error) & (
            stop - start > 1e-13 * (1 + np.abs(start))
        )
        is_pending = np.concatenate(
            [np.zeros(len(left) - len(child_log_mass), bool), is_inaccurate, is_inaccurate]
        )
    order = np.argsort(left)
    return left[order], right[order], log_mass[order]


@dataclass(frozen=True)
class TabulatedPosterior:
    """Posteriors as quadrature panels. `left`, `right` and `mass` are (B, panels), zero-padded.

    `log_prior` is the log density of p as a function of t. `sign` is −1 for the posterior of 1 − p.
    """

    log_prior: Callable[[Array], Array]
    successes: Array
    failures: Array
    log_evidence: Array
    left: Array
    right: Array
    mass: Array
    sign: float = 1

    def __len__(self) -> int:
        return len(self.mass)

    def select_datasets(self, indices: Array) -> TabulatedPosterior:
        arrays = self.successes, self.failures, self.log_evidence, self.left, self.right, self.mass
        y, f, log_evidence, left, right, mass = (array[indices] for array in arrays)
        return TabulatedPosterior(self.log_prior, y, f, log_evidence, left, right, mass, self.sign)

    def swap_outcomes(self) -> TabulatedPosterior:
        left, right, mass = -self.right[:, ::-1], -self.left[:, ::-1], self.mass[:, ::-1]
        return replace(self, left=left, right=right, mass=mass, sign=-self.sign)

    def compute_log_density(self, t: Array, jacobian: int = 0) -> Array:
        y, f, log_evidence = (
            array.reshape(-1, *[1] * (t.ndim - 1))
            for array in (self.successes, self.failures, self.log_evidence)
        )
        t = self.sign * t
        return np.asarray(
            compute_log_kernel(y + jacobian, f + jacobian, t) + self.log_prior(t) - log_evidence
        )

    def _compute_weighted_density(self, left: Array, right: Array) -> Array:
        density = np.exp(self.compute_log_density(_compute_nodes(left, right), jacobian=1))
        return np.asarray(density * _WEIGHTS * (right - left)[..., None])

    def compute_cdf(self, t: Array) -> Array:
        rows, is_below = np.arange(len(self)), self.right <= t[:, None]
        panel_indices = np.minimum(is_below.sum(axis=1), is_below.shape[1] - 1)
        left, right = self.left[rows, panel_indices], self.right[rows, panel_indices]
        partial_mass = self._compute_weighted_density(
            left, np.where(t < right, np.maximum(t, left), left)
        ).sum(axis=1)
        # Unlike a pairwise sum, a cumulative sum rounds identically with any amount of padding.
        complete_mass = np.cumsum(self.mass * is_below, axis=1)[:, -1]
        mass = np.minimum(complete_mass + partial_mass, 1)
        return np.asarray(np.where(np.isnan(t), np.nan, mass))

    def compute_quantile(self, probability: Any) -> Array:
        rows, probability = np.arange(len(self)), np.broadcast_to(probability, len(self))
        cumulative_mass = np.cumsum(self.mass, axis=1)
        panel_indices = np.minimum(
            (cumulative_mass <= probability[:, None]).sum(axis=1), cumulative_mass.shape[1] - 1
        )
        left, right = self.left[rows, panel_indices], self.right[rows, panel_indices]

        def compute_residual(t: Array, indices: Array, left: Array, remaining_mass: Array) -> Array:
            return np.asarray(
                self.select_datasets(indices)._compute_weighted_density(left, t).sum(axis=1)
                - remaining_mass
            )

        remaining_mass = probability - np.where(
            panel_indices > 0, cumulative_mass[rows, panel_indices - 1], 0
        )
        t = find_root(compute_residual, left, right, rows, left, remaining_mass)
        # Negligible panels were dropped, so the support may extend beyond the first panel.
        is_in_support = np.isfinite(self.compute_log_density(left - 1e-3, jacobian=1))
        return np.where((probability == 0) & is_in_support, -np.inf, t)

    def compute_moments(self) -> tuple[Array, Array]:
        p = special.expit(_compute_nodes(self.left, self.right))
        weights = self._compute_weighted_density(self.left, self.right)

        def compute_expectation(values: Array) -> Array:
            return np.asarray(np.cumsum((weights * values).sum(axis=2), axis=1)[:, -1])

        mean = compute_expectation(p) / compute_expectation(np.ones(1))
        return mean, np.sqrt(compute_expectation((p - mean[:, None, None]) ** 2))


def tabulate_posterior(
    log_prior: Callable[[Array], Array], edges: Array, successes: Array, failures: Array
) -> TabulatedPosterior:
    """Integrate each posterior, starting from the prior's `edges` and likelihood quantiles."""
    z = np.array([8, 6, 4, 2.5, 1.2, 0])
    a, b = successes[:, None] + 1, failures[:, None] + 1
    likelihood_edges = np.hstack(
        [
            compute_beta_quantile(a, b, special.ndtr(-z)),
            -compute_beta_quantile(b, a, special.ndtr(-z)),
        ]
    )
    tables, log_evidence = [], np.empty(len(a))
    for i in range(len(a)):

        def compute_log_density(t: Array, i: int = i) -> Array:
            return np.asarray(compute_log_kernel(a[i], b[i], t) + log_prior(t))

        left, right, log_mass = subdivide_panels(
            compute_log_density, np.concatenate([edges, likelihood_edges[i]])
        )
        log_evidence[i] = np.logaddexp.reduce(log_mass)
        mass = np.exp(log_mass - log_evidence[i])
        tables.append(np.stack([left, right, mass])[:, ~(mass < 1e-30)])
    padded = np.zeros((3, len(a), max(table.shape[1] for table in tables)))
    for i, table in enumerate(tables):
        padded[:2, i] = table[1, -1]
        padded[:, i, : table.shape[1]] = table
    return TabulatedPosterior(
        log_prior, successes, failures, log_evidence, padded[0], padded[1], padded[2]
    )
