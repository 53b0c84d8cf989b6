"""The posterior of a random-intercept model, by quadrature over s = log(1 + n̄λ).

Box and Tiao's prior is flat in s ≥ 0 and in log σ. Given λ the model is a normal linear model, so
a contrast is t(n − p) under a flat prior, and a mixture over σ under normal priors.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.numerics.random_intercept import ConditionalFit, GroupedProblem
from bothways.numerics.roots import find_root
from bothways.numerics.scale_mixture import ScaleMixture, build_scale_mixture

NODE_COUNT = 64
_SIGMA_NODE_COUNT = 65
_compute_legendre_rule = cache(special.roots_legendre)


class CoefficientPriors(NamedTuple):
    """Independent normal priors on the coefficients at `indices`."""

    indices: list[int]
    means: Array
    sds: Array


@dataclass(frozen=True)
class StudentMixture:
    """Mixtures of t(`df`) distributions, whose arrays are (..., components)."""

    weights: Array
    centers: Array
    scales: Array
    df: float

    def stack_with_negation(self) -> StudentMixture:
        """Return the mixtures of x and of −x on a new first axis, to compute both tails at once."""
        weights, scales = np.stack([self.weights] * 2), np.stack([self.scales] * 2)
        return StudentMixture(weights, np.stack([self.centers, -self.centers]), scales, self.df)

    def compute_cdf(self, x: Array, index: Array | slice = slice(None)) -> Array:
        """Return the probability below `x`, for the mixtures at `index` of the flattened batch."""
        weights, centers, scales = (
            array.reshape(-1, array.shape[-1])[index]
            for array in (self.weights, self.centers, self.scales)
        )
        z = (x.reshape(-1, 1) - centers) / scales
        cdf = special.ndtr(z) if self.df == np.inf else special.stdtr(self.df, z)
        return np.asarray(np.vecdot(weights, cdf)).reshape(x.shape)

    def compute_quantile(self, level: float) -> Array:
        """Search on an asinh scale, since the components' scales span many orders of magnitude."""
        center = np.vecdot(self.weights, self.centers)
        scale = np.exp(np.vecdot(self.weights, np.log(self.scales)))
        quantiles = self.centers + special.stdtrit(self.df, level) * self.scales
        bounds = np.arcsinh((quantiles - center[..., None]) / scale[..., None])

        def compute_error(u: Array, index: Array, center: Array, scale: Array) -> Array:
            probability = self.compute_cdf(center + scale * np.sinh(u), index).clip(
                1e-300, 1 - 1e-16
            )
            return np.asarray(special.ndtri(probability) - special.ndtri(level))

        indices = np.arange(center.size).reshape(center.shape)
        low, high = bounds.min(axis=-1) - 1e-6, bounds.max(axis=-1) + 1e-6
        root = find_root(compute_error, low, high, indices, center, scale, tolerance=1e-10)
        return np.asarray(center + scale * np.sinh(root))


@dataclass(frozen=True)
class RatioPosterior:
    """Quadrature nodes of s and their `weights`, each (B, L). `spacing` is each node's width."""

    problem: GroupedProblem
    priors: CoefficientPriors
    log_inflation: Array
    spacing: Array
    weights: Array

    @property
    def ratio(self) -> Array:
        return self.problem.convert_to_ratio(self.log_inflation)

    def _compute_components(self, contrasts: Array, ratio: Array) -> Array:
        """Return the conditional weights, centers and scales, (3, B, K, L, nodes of σ)."""
        problem, fit = self.problem, self.problem.fit_conditional(ratio)
        centers, directions = _transform_contrasts(problem, fit, contrasts)
        if not self.priors.indices:
            scales = np.linalg.norm(directions, axis=-1)
            return np.stack([np.ones_like(centers), centers, scales]).mT[..., None]
        mixture = condition_on_priors(problem, fit, self.priors)
        marginals = mixture.compute_marginals(directions.reshape(-1, *directions.shape[2:]))
        arrays = [marginals.weights, centers.reshape(-1, len(contrasts), 1) + marginals.means]
        return np.stack([*arrays, marginals.sds]).reshape(3, *centers.shape, -1).swapaxes(2, 3)

    def compute_marginals(self, contrasts: Array) -> tuple[StudentMixture, Array, Array]:
        """Return the posteriors of `contrasts`, (K, p), and their means and SDs, (B, K)."""
        tiles = self.problem.split_ratios(self.ratio)
        parts = [self._compute_components(contrasts, ratio) for ratio in tiles]
        weights, centers, scales = np.concatenate(parts, axis=3)
        weights *= self.weights[:, None, :, None]
        df = np.inf if self.priors.indices else self.problem.df
        mean = (weights * centers).sum(axis=(2, 3))
        variances = scales**2 / (1 - 2 / df) if df > 2 else np.inf
        terms = (weights * (variances + (centers - mean[..., None, None]) ** 2)).sum(axis=3)
        variance = terms.sum(axis=2)
        # With one or two df between groups, the integrand of a variance does not decay in s.
        is_divergent = terms[..., -1] / self.spacing[:, -1:] > 2e-3 * variance
        is_divergent &= self.problem.between_df[:, None] <= 2
        arrays = (array.reshape(*mean.shape, -1) for array in (weights, centers, scales))
        sd = np.where(is_divergent, np.inf, np.sqrt(variance))
        return StudentMixture(next(arrays), next(arrays), next(arrays), df), mean, sd

    def sample_contrasts(self, contrasts: Array, rng: np.random.Generator, count: int) -> Array:
        """Return (`count`, K) draws for the first data set: λ, then σ, then the coefficients."""
        problem, sizes = (
            self.problem.select_datasets(slice(1)),
            rng.multinomial(count, self.weights[0]),
        )
        tiles, draws = problem.split_ratios(self.ratio[:1, sizes > 0]), []
        ends = np.cumsum([tile.shape[1] for tile in tiles])
        for ratio, tile_sizes in zip(tiles, np.split(sizes[sizes > 0], ends)):
            fit = problem.fit_conditional(ratio)
            centers, directions = _transform_contrasts(problem, fit, contrasts)
            blocks = self._sample_coordinates(problem, fit, tile_sizes, rng)
            draws += [c + block @ d.T for c, d, block in zip(centers[0], directions[0], blocks)]
        return np.concatenate(draws).take(rng.permutation(count), axis=0)

    def _sample_coordinates(
        self, problem: GroupedProblem, fit: ConditionalFit, sizes: Array, rng: np.random.Generator
    ) -> list[Array]:
        """Return `sizes[l]` standardized draws, (sizes[l], p), for each value l of λ in `fit`."""
        if self.priors.indices:
            return [
                condition_on_priors(problem, each, self.priors).sample_coordinates(rng, size)
                for each, size in zip(fit.split_by_ratio(), sizes)
            ]
        coordinates = rng.standard_normal((sizes.sum(), problem.x.shape[2]))
        coordinates *= np.sqrt(problem.df / rng.chisquare(problem.df, (len(coordinates), 1)))
        return np.split(coordinates, sizes.cumsum()[:-1])


def _transform_contrasts(
    problem: GroupedProblem, fit: ConditionalFit, contrasts: Array
) -> tuple[Array, Array]:
    """Return the estimates, (B, L, K), and the factors of their covariance, (B, L, K, p)."""
    loadings = contrasts @ problem.to_coefficients
    estimates = (problem.origin @ contrasts.T)[:, None] + fit.coordinates @ loadings.mT
    sigma = np.sqrt(fit.sum_of_squares / problem.df)
    return estimates, loadings[:, None] @ fit.factor * sigma[..., None, None]


def _standardize_priors(
    problem: GroupedProblem, fit: ConditionalFit, priors: CoefficientPriors
) -> tuple[Array, Array]:
    """Return the rows and offsets of `build_scale_mixture`, with (B, L) flattened."""
    contrasts = np.eye(problem.x.shape[2])[priors.indices] / priors.sds[:, None]
    estimates, rows = _transform_contrasts(problem, fit, contrasts)
    offsets, count = priors.means / priors.sds - estimates, fit.sum_of_squares.size
    return rows.reshape(count, *contrasts.shape), offsets.reshape(count, len(contrasts))


def condition_on_priors(
    problem: GroupedProblem,
    fit: ConditionalFit,
    priors: CoefficientPriors,
    node_count: int = _SIGMA_NODE_COUNT,
) -> ScaleMixture:
    """Return the posterior given each λ, with (B, L) flattened."""
    rows, offsets = _standardize_priors(problem, fit, priors)
    return build_scale_mixture(rows, offsets, problem.df, node_count)


def _compute_log_density(problem: GroupedProblem, priors: CoefficientPriors, ratio: Array) -> Array:
    fit = problem.fit_conditional(ratio)
    log_density = -problem.get_deviance(fit) / 2
    if priors.indices:
        log_density += condition_on_priors(problem, fit, priors).log_mass.reshape(ratio.shape)
    return log_density


def build_ratio_posterior(
    problem: GroupedProblem, ratio: Array, priors: CoefficientPriors, node_count: int = NODE_COUNT
) -> RatioPosterior:
    """Integrate by Gauss–Legendre in asinh((s − center)/width), around the REML `ratio`, (B,).

    The density of s decays as exp(−s·df/2), with the df between groups.
    """
    between_df = np.maximum(problem.between_df, 1)
    min_width = np.sqrt(2 / between_df + 2 / np.maximum(problem.df - between_df, 1))
    center, width = np.log1p(problem.mean_size * ratio), min_width
    low, high = np.zeros(len(problem)), problem.max_log_inflation + 40 / between_df

    def integrate_density(count: int) -> RatioPosterior:
        nodes, weights = _compute_legendre_rule(count)
        start, stop = np.arcsinh((np.stack([low, high]) - center) / width)[..., None]
        u = start + (stop - start) * (nodes + 1) / 2
        s = np.maximum(center[:, None] + width[:, None] * np.sinh(u), 0)
        spacing = weights * (stop - start) / 2 * width[:, None] * np.cosh(u)
        tiles = problem.split_ratios(problem.convert_to_ratio(s))
        log_density = np.hstack([_compute_log_density(problem, priors, tile) for tile in tiles])
        weights = special.softmax(log_density + np.log(spacing), axis=1)
        return RatioPosterior(problem, priors, s, spacing, weights)

    if not priors.indices:
        return integrate_density(node_count)
    # A prior that conflicts with the data moves the mass, to where τ explains the conflict.
    rows, offsets = _standardize_priors(problem, problem.fit_conditional(ratio[:, None]), priors)
    conflict = (np.abs(offsets) / np.linalg.norm(rows, axis=-1)).max(axis=1)
    high += 2 * np.log1p(conflict)
    for _ in range(3):
        posterior = integrate_density(NODE_COUNT // 2)
        s, weights = posterior.log_inflation, posterior.weights
        center = np.vecdot(weights, s)
        spread = np.vecdot(weights, (s - center[:, None]) ** 2 + posterior.spacing**2 / 12)
        width = np.maximum(np.sqrt(spread), min_width)
    return integrate_density(node_count + NODE_COUNT // 2)
