"""The joint posterior of a negative binomial model's coefficients and s = log(1/√θ)."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.polynomial import chebyshev
from scipy import special

from bothways.core.data import Array
from bothways.core.streams import Stream
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.numerics.expansions.posterior import PosteriorSample, sample_row_posterior
from bothways.numerics.funnel import QUANTILE_SCORE, Funnel, FunnelTarget
from bothways.numerics.importance import Proposal, sample_posterior
from bothways.numerics.least_squares import combine_basis_vectors, project_onto_basis
from bothways.numerics.negative_binomial import (
    MAX_ETA,
    NegativeBinomialModel,
    compute_mean,
    differentiate_in_eta,
)
from bothways.numerics.newton import whiten_vectors
from bothways.numerics.patterns import Patterns
from bothways.numerics.row_samples import MIN_ROWS, bound_cubic_remainder, compute_row_variances
from bothways.numerics.targets import MAX_FLOAT32_EVENTS

_MAX_FLOAT32_ETA = 40
_GRID = np.linspace(-1, 1, 41)


@dataclass(frozen=True)
class JointPosterior:
    """A `Target` in the coefficients and s = log(1/√θ), under the prior 1/√θ ~ Exponential(1)."""

    model: NegativeBinomialModel
    patterns: Patterns

    def select_datasets(self, index: Array) -> Self:
        return type(self)(self.model.select_datasets(index), self.patterns)

    @property
    def design_rows(self) -> int:
        return self.model.design_rows

    def select_rows(self, rows: Array, multipliers: Array) -> Self:
        return type(self)(
            self.model.select_rows(rows, multipliers), Patterns.from_row_count(len(rows))
        )

    def measure_rows(self, center: Array, covariance: Array) -> Array:
        """The derivatives in s are of the order of those in η, times the change in the variance."""
        _, mean, size = self._transform_points(center[None, None])
        model, mean, size = self.model, mean[0], size[0]
        hessian = differentiate_in_eta(mean, size, model.response, model.weights)[1][0]
        variances = compute_row_variances(model.q[0], covariance[:-1, :-1])
        size_variances = 4 * covariance[-1, -1] * (mean / (mean + size))[0] ** 2
        cubic = bound_cubic_remainder(hessian, variances) * np.sqrt(variances)
        size_cubic = np.sqrt(size_variances * (size_variances + 4 * hessian * variances))
        return np.asarray(
            cubic + model.weights[0] * size_cubic * np.sqrt(covariance[-1, -1] + variances)
        )

    def _transform_points(self, points: Array) -> tuple[Array, Array, Array]:
        """Return η, μ and θ."""
        eta = points[..., :-1] @ self.model.q
        if self.model.offset is not None:
            eta += self.model.offset[:, None]
        return eta, compute_mean(eta), np.exp(-2 * points[..., -1:].clip(-50, 50))

    def _evaluate_reference(self, means: Array, size: Array) -> Array:
        """Return the log likelihood less y·η, (N, D), at the rows' `means`, (N, n), and θ, (N, D).

        It is analytic in v = log(1 + m/θ) for |Im v| < π, so many values of θ are interpolated.
        """
        sample, max_count = self.model.sample, max(self.model.count_values.max(), 1)
        v = np.log1p(max_count / size)
        center, radius = (v.max() + v.min()) / 2, max(np.ptp(v) / 2, 1e-3)
        degree = int(8 + 5 * np.nan_to_num(radius))  # for a relative error below 1e-8

        def evaluate_sizes(sizes: Array) -> Array:
            tiles = split_into_tiles(sizes.shape[1], 2**17 // means.size)
            return np.hstack(
                [
                    sample.compute_log_likelihood(np.zeros(1), means[:, None], sizes[:, tile, None])
                    for tile in tiles
                ]
            )

        if size.shape[1] <= 2 * degree or not center >= radius:
            return evaluate_sizes(size)
        nodes = chebyshev.chebpts1(degree + 1)
        values = evaluate_sizes(np.tile(max_count / np.expm1(center + radius * nodes), (len(v), 1)))
        series = np.linalg.solve(chebyshev.chebvander(nodes, degree), values.T)
        return np.asarray(chebyshev.chebval((v - center) / radius, series[..., None], False))

    def compute_log_density(self, points: Array) -> Array:
        """Add the change from μ = c, each pattern's mean count, to the likelihood there."""
        model, patterns, s = self.model, self.patterns, points[..., -1]
        assert model.prior is not None
        merged, reference = model.merge_rows(patterns), model.compute_pattern_means(patterns)
        size = np.exp(-2 * s.clip(-20, 20))
        is_small = not model.is_stiff and model.response.sum(axis=1).max() <= MAX_FLOAT32_EVENTS

        def evaluate_tile(tile: slice, dtype: Any = np.float32 if is_small else float) -> Array:
            """Return Σ y·η − (y + θ)·log((μ + θ)/(c + θ))."""
            coordinates, sizes = points[:, tile, :-1], size[:, None, tile].astype(dtype)
            eta = merged.q.mT.astype(dtype) @ coordinates.mT.astype(dtype)
            if merged.offset is not None:
                eta += merged.offset[..., None].astype(dtype)
            if dtype is np.float32 and eta.max() > _MAX_FLOAT32_ETA:
                return evaluate_tile(tile, float)
            tails = None if dtype is np.float32 else np.maximum(eta - MAX_ETA, 0)
            mean = np.exp(eta if tails is None else eta - tails, out=eta)
            counts = reference[..., None].astype(dtype)
            total, ratio = counts + sizes, mean + sizes
            ratio /= total
            # `mean` becomes a correction for the rounding of a ratio near 1, which θ magnifies.
            mean -= counts
            mean -= (ratio - 1) * total
            mean /= np.maximum(ratio, 1)
            logs = np.log(ratio, out=ratio) if tails is None else np.log(ratio) + tails
            logs *= total
            logs += mean
            linear = np.matvec(coordinates, project_onto_basis(merged.q, merged.response))
            return np.asarray(linear - (merged.weights[:, None].astype(dtype) @ logs)[:, 0])

        tiles = split_into_tiles(points.shape[1], max(2**16 // merged.response.size, 16))
        values = np.hstack(list(map_in_parallel(evaluate_tile, tiles)))
        values += self._evaluate_reference(reference[:, patterns.codes], size)
        return np.asarray(
            values + model.prior.compute_log_density(points[..., :-1]) + s - np.exp(s)
        )

    def compute_gradient(self, points: Array) -> Array:
        model, (_, mean, size) = self.model, self._transform_points(points)
        assert model.prior is not None
        rows = (model.response[:, None] - model.weights[:, None] * mean) * (size / (size + mean))
        coefficients = rows @ model.q.mT + model.prior.compute_gradient(points[..., :-1])
        score = model.sample.compute_size_score(mean, size)[..., None]
        return np.concatenate([coefficients, 1 - np.exp(points[..., -1:]) - 2 * size * score], -1)


def _find_quantiles(
    target: JointPosterior, mode: Array, quantiles: Array, funnel: Funnel | None
) -> Array:
    """Refine the `quantiles` of s, (B, 3): at `mode`, or with a `funnel`, marginally."""
    low, median, high = np.split(quantiles, 3, axis=1)
    edges = median + 2.5 * _GRID * np.where(_GRID < 0, median - low, high - median)
    grid = (edges[:, 1:] + edges[:, :-1])[..., None] / 2
    points = np.concatenate([mode[:, None].repeat(grid.shape[1], axis=1), grid], axis=2)
    log_mass = target.compute_log_density(points) + np.log(np.diff(edges))
    if funnel is not None:
        log_mass += np.log(funnel.compute_variances(grid)).sum(axis=2) / 2
    cdfs = special.softmax(np.nan_to_num(log_mass, nan=-1e300), axis=1).cumsum(axis=1)
    levels = special.ndtr([-QUANTILE_SCORE, 0, QUANTILE_SCORE])
    return np.stack([np.interp(levels, np.r_[0, cdf], s) for cdf, s in zip(cdfs, edges)])


def sample_joint_posterior(
    model: NegativeBinomialModel, patterns: Patterns, mode: Array, draw_count: int, stream: Stream
) -> PosteriorSample:
    """Return draws of the coefficients, whose `mode` is (B, p)."""
    target, (count, p) = JointPosterior(model, patterns), mode.shape
    eta = combine_basis_vectors(model.q, mode) + (0 if model.offset is None else model.offset)
    mean = compute_mean(eta)

    def compute_root(s: Array) -> Array:
        """Return R such that the coefficients' covariance given `s`, (B,), is R Rᵀ."""
        size = np.exp(-2 * s)[:, None]
        hessian = differentiate_in_eta(mean, size, model.response, model.weights)[1]
        root = whiten_vectors(model.factor_information(hessian)[0], np.eye(p)[None], count)
        is_valid = np.isfinite(root).all(axis=(1, 2)) & root.any(axis=1).all(axis=1)
        return np.where(is_valid[:, None, None], root, np.eye(p))

    quantiles = np.tile([-12.0, -6, -1], (count, 1))
    for _ in range(2 + (model.weights.sum() > 500)):
        quantiles = _find_quantiles(target, mode, quantiles, None)
    if model.design_rows >= MIN_ROWS:  # s is then nearly fixed, or too low to matter
        root, covariance = compute_root(quantiles[:, 1]), np.zeros((count, 1, p + 1, p + 1))
        covariance[:, 0, :p, :p] = root @ root.mT
        covariance[:, 0, p, p] = (np.ptp(quantiles, axis=1) / (2 * QUANTILE_SCORE)) ** 2
        proposal = Proposal(np.hstack([mode, quantiles[:, 1:2]])[:, None], covariance)
        sample = sample_row_posterior(target, proposal, draw_count, stream)
        return sample._replace(points=sample.points[..., :p])
    for _ in range(2):
        roots = np.stack([compute_root(s) for s in quantiles.T[::2]])
        funnel = Funnel.from_covariances(mode, roots, quantiles)
        quantiles = _find_quantiles(target, mode, quantiles, funnel)
    funnel = replace(funnel, quantiles=quantiles[:, None])
    proposal = Proposal(np.zeros((count, 1, p + 1)), np.tile(np.eye(p + 1), (count, 1, 1, 1)))
    points, is_reliable = sample_posterior(
        FunnelTarget(target, funnel), proposal, draw_count, stream
    )
    return PosteriorSample.from_exact(funnel.transform_points(points)[0][..., :p], is_reliable)
