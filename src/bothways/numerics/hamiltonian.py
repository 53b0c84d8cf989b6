"""Hamiltonian Monte Carlo with many short parallel chains, for one posterior."""

import numpy as np

from bothways.core.data import Array
from bothways.numerics.draws import BATCH_COUNT
from bothways.numerics.targets import Target

_CHAIN_COUNT = BATCH_COUNT  # each chain is one batch of the batch-means Monte Carlo error
_TARGET_ACCEPTANCE = 0.85


class _Chains:
    """The state of all chains. `cholesky_factor` is that of the inverse mass matrix."""

    def __init__(self, target: Target, points: Array, covariance: Array, rng: np.random.Generator):
        self.target, self.rng, self.points = target, rng, points[None]
        self.cholesky_factor = np.linalg.cholesky(covariance)
        self.step_size = 0.7 / len(covariance) ** 0.25
        self.log_density = target.compute_log_density(self.points)
        self.gradient = target.compute_gradient(self.points)

    def run_transition(self, tune: bool) -> Array:
        """Take one Metropolis step. An integration time near π/2 decorrelates a normal target."""
        rng, points, gradient = self.rng, self.points, self.gradient
        momentum = rng.standard_normal(points.shape)
        initial_energy = 0.5 * np.vecdot(momentum, momentum) - self.log_density
        step_sizes = self.step_size * rng.uniform(0.6, 1.2, (1, _CHAIN_COUNT, 1))
        for _ in range(min(64, int(np.ceil(rng.uniform(1.2, 2.2) / self.step_size)))):
            momentum += step_sizes / 2 * (gradient @ self.cholesky_factor)
            points = points + step_sizes * (momentum @ self.cholesky_factor.T)
            gradient = self.target.compute_gradient(points)
            momentum += step_sizes / 2 * (gradient @ self.cholesky_factor)
        log_density = self.target.compute_log_density(points)
        log_ratio = initial_energy + log_density - 0.5 * np.vecdot(momentum, momentum)
        log_acceptance = np.minimum(log_ratio, 0)
        acceptance = np.nan_to_num(np.exp(log_acceptance))
        accepted = rng.random(acceptance.shape) < acceptance
        self.log_density = np.where(accepted, log_density, self.log_density)
        self.points = np.where(accepted[..., None], points, self.points)
        self.gradient = np.where(accepted[..., None], gradient, self.gradient)
        if tune:
            self.step_size = min(
                1.0, self.step_size * np.exp(acceptance.mean() - _TARGET_ACCEPTANCE)
            )
        return np.asarray(self.points[0])

    def sample_points(self, length: int, *, thin: int = 1, tune: bool = False) -> Array:
        """Return the points after every `thin` transitions, (chains, `length`, d)."""
        return np.stack(
            [[self.run_transition(tune) for _ in range(thin)][-1] for _ in range(length)], axis=1
        )


def sample_hmc(
    target: Target, modes: Array, covariance: Array, draws: int, rng: np.random.Generator
) -> tuple[Array, bool]:
    """Return `draws` points, (draws, d), ordered by chain, and whether the chains have mixed.

    The chains start around all `modes`, (M, d). Warm-up adapts `covariance` and the step size.
    """
    d = len(covariance)
    noise = rng.standard_normal((_CHAIN_COUNT, d)) @ np.linalg.cholesky(covariance).T
    chains = _Chains(target, modes[np.arange(_CHAIN_COUNT) % len(modes)] + noise, covariance, rng)
    for length in (10, 15, 20):
        warmup = chains.sample_points(length, tune=True)[:, length // 2 :].reshape(-1, d)
        sample_weight = len(warmup) / (len(warmup) + 10 * d)
        covariance = sample_weight * np.cov(warmup.T) + (1 - sample_weight) * covariance
        chains.cholesky_factor = np.linalg.cholesky(covariance)
    chains.sample_points(10, tune=True)
    length = max(10, -(-draws // _CHAIN_COUNT))
    for thin in (1, 4):
        samples = chains.sample_points(length, thin=thin)
        effective_size = (
            _CHAIN_COUNT * samples.var(axis=(0, 1)) / samples.mean(axis=1).var(axis=0, ddof=1)
        )
        if has_mixed := bool(effective_size.min() > max(2.5 * _CHAIN_COUNT, 0.15 * draws)):
            break
    indices = np.linspace(0, _CHAIN_COUNT * length - 1, draws).astype(int)
    return samples.reshape(-1, d)[indices], has_mixed
