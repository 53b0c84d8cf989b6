"""The posterior of a linear model with Student-t errors, and its modes.

A point is the deviation θ from least squares, followed by log σ. With p(σ) ∝ 1/σ, the prior
on log σ is flat.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg

from bothways.core.data import Array, select_datasets
from bothways.core.streams import Stream
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.numerics.expansions.posterior import PosteriorSample, sample_row_posterior
from bothways.numerics.huber import compute_mad_scale
from bothways.numerics.importance import Proposal
from bothways.numerics.least_squares import (
    combine_basis_vectors,
    compute_gram_matrix,
    project_onto_basis,
    solve_weighted_step,
)
from bothways.numerics.row_samples import MIN_ROWS, compute_row_variances
from bothways.numerics.targets import NormalPrior, sum_logarithms, sum_over_rows

_MAX_MODES = 4
_MAX_CACHED_ROWS = 2**17
_MAX_FLOAT32_ROWS = 200_000  # the rounding error of σ changes the log density by about n·ε
_MIN_VARIANCE = 1e-28  # relative to least squares; rounding error dominates below it


@dataclass(frozen=True)
class StudentModel:
    """Each row is repeated `frequencies`, (n,), times. `q` is orthonormal over all copies."""

    q: Array
    residuals: Array
    prior: NormalPrior
    df: float
    dtype: Any = np.float32
    frequencies: Array | None = None

    @cached_property
    def copies(self) -> Array:
        return np.ones(self.q.shape[2]) if self.frequencies is None else self.frequencies

    @cached_property
    def row_count(self) -> float:
        return float(self.copies.sum())

    def select_datasets(self, index: Array) -> StudentModel:
        q, prior = select_datasets(self.q, index), self.prior.select_datasets(index)
        return replace(self, q=q, residuals=self.residuals[index], prior=prior)

    @property
    def design_rows(self) -> int:
        return int(self.q.shape[2])

    def select_rows(self, rows: Array, multipliers: Array) -> StudentModel:
        q, residuals = self.q.take(rows, axis=2), self.residuals[:, rows]
        frequencies = self.copies[rows] * multipliers[0]
        return replace(self, q=q, residuals=residuals, dtype=np.float64, frequencies=frequencies)

    def measure_rows(self, center: Array, covariance: Array) -> Array:
        variances = compute_row_variances(self.q[0], covariance[:-1, :-1]) * np.exp(-2 * center[-1])
        return np.asarray(self.copies * (variances + covariance[-1, -1]) ** 1.5)

    def shift_origin(self, theta: Array) -> StudentModel:
        """Return the same posterior with its origin at `theta`."""
        offsets = self.prior.offsets - project_onto_basis(self.prior.rows, theta)
        residuals = self.residuals - combine_basis_vectors(self.q, theta)
        return replace(self, residuals=residuals, prior=NormalPrior(self.prior.rows, offsets))

    def _build_matrix(self, rows: slice) -> Array:
        q, residuals = self.q[..., rows], self.residuals[:, rows]
        matrix = np.empty((len(residuals), q.shape[1] + 1, q.shape[2]), self.dtype)
        np.negative(q, out=matrix[:, :-1])
        matrix[:, -1] = residuals
        return matrix

    @cached_property
    def _matrix(self) -> Array:
        return self._build_matrix(slice(None))

    def _sum_blocks(self, compute: Callable[[Array, Array | None], Array]) -> Array:
        """Sum `compute(matrix, frequencies)` over blocks of rows, so as not to copy a large `q`."""
        frequencies = self.frequencies
        if self.design_rows <= _MAX_CACHED_ROWS:
            return compute(self._matrix, frequencies)

        def compute_block(rows: slice) -> Array:
            return compute(
                self._build_matrix(rows), None if frequencies is None else frequencies[rows]
            )

        blocks = split_into_tiles(self.design_rows, 2**14)
        return np.asarray(sum(map_in_parallel(compute_block, blocks)))

    def _scale_points(self, points: Array) -> Array:
        """Return [θ, 1]/(σ√ν), whose product with `_matrix` is the standardized residuals."""
        scale = np.exp(-points[..., -1:]) / np.sqrt(self.df)
        scaled = points * scale
        scaled[..., -1:] = scale
        return np.asarray(scaled)

    def compute_log_density(self, points: Array) -> Array:
        scaled = self._scale_points(points)

        def sum_block(matrix: Array, frequencies: Array | None) -> Array:
            def sum_log_terms(z: Array, rows: slice) -> Array:
                z *= z
                z += 1
                return sum_logarithms(z, None if frequencies is None else frequencies[rows])

            return sum_over_rows(scaled, matrix, sum_log_terms)

        loss = (self.df + 1) / 2 * self._sum_blocks(sum_block)
        loss += self.row_count * points[..., -1]
        return np.asarray(self.prior.compute_log_density(points[..., :-1]) - loss)

    def compute_gradient(self, points: Array) -> Array:
        scaled = self._scale_points(points)

        def sum_block(matrix: Array, frequencies: Array | None) -> Array:
            sums = np.zeros(points.shape)
            for rows in split_into_tiles(matrix.shape[2], 1024):
                z = scaled.astype(self.dtype) @ matrix[..., rows]
                scores = z / (1 + z * z)
                if frequencies is not None:
                    scores *= frequencies[rows]
                sums += scores @ matrix[..., rows].mT
            return sums

        score_sums = (self.df + 1) * self._sum_blocks(sum_block)
        theta_gradient = (
            self.prior.compute_gradient(points[..., :-1]) - score_sums[..., :-1] * scaled[..., -1:]
        )
        scale_gradient = np.vecdot(score_sums, scaled) - self.row_count
        return np.concatenate([theta_gradient, scale_gradient[..., None]], axis=-1)

    def find_mode(self, theta: Array, leaders: Array) -> Array:
        """Run EM from `theta` to a mode, (B, p + 1). The divisor n − p allows for estimating θ.

        Run b joins the run `leaders[b]` of the same data set once it is within about 2 SEs of it.
        """
        p, n = self.q.shape[1], self.row_count
        theta, index = theta.copy(), np.arange(len(theta))
        residuals = self.residuals - combine_basis_vectors(self.q, theta)
        variance = np.maximum(compute_mad_scale(residuals, self.frequencies) ** 2, 1e-20)
        model, sources = self, index.copy()
        gram = compute_gram_matrix(self.q, self.copies[None])
        for _ in range(1000):
            active_variance, weights = variance[index], np.square(residuals)
            weights += self.df * active_variance
            np.divide((self.df + 1) * active_variance, weights, out=weights)
            if self.frequencies is not None:
                weights *= self.frequencies
            weighted_residuals = weights * residuals
            score = project_onto_basis(model.q, weighted_residuals)
            score += active_variance * model.prior.compute_gradient(theta[index, None])[:, 0]
            normal_matrix = (
                compute_gram_matrix(model.q, weights)
                + active_variance[..., None] * model.prior.precision
            )
            step = np.linalg.solve(normal_matrix + 1e-14 * np.eye(p), score[..., None])[..., 0]
            theta[index] += step
            variance[index] = np.vecdot(weighted_residuals, residuals)[:, None] / (n - p)
            change = (
                np.vecdot(step, step)[:, None] / active_variance
                + n * np.log(variance[index] / active_variance) ** 2
            )
            is_active = (change[:, 0] > 2e-3) & (variance[index, 0] > _MIN_VARIANCE)
            gaps, leader_variance = (
                theta[index] - theta[leaders[index]],
                variance[leaders[index], 0],
            )
            precision = select_datasets(gram, index) / leader_variance[:, None, None]
            distances = np.vecdot(gaps, np.matvec(precision + model.prior.precision, gaps))
            distances += n / 4 * np.log(variance[index, 0] / leader_variance) ** 2
            has_joined = (distances < 4) & (leaders[index] != index)
            sources[index[has_joined]] = leaders[index[has_joined]]
            active = np.flatnonzero(is_active & ~has_joined)
            if not len(active):
                break
            if len(active) < len(index):
                index, model = index[active], model.select_datasets(active)
            residuals = combine_basis_vectors(model.q, theta[index])
            np.subtract(model.residuals, residuals, out=residuals)
        return np.hstack([theta, 0.5 * np.log(np.maximum(variance, _MIN_VARIANCE))])[sources]

    def approximate_covariance(self, points: Array) -> Array:
        """Return an approximate covariance at the modes `points`, (B, p + 1, p + 1)."""
        p, n = self.q.shape[1], self.row_count
        variance = np.exp(2 * points[:, -1:])
        squares = (self.residuals - combine_basis_vectors(self.q, points[:, :-1])) ** 2 / variance
        # A compromise between the observed curvature, negative at outliers, and the expected one.
        curvature = (self.df + 1) * self.df / (self.df + squares) ** 2
        curvature *= (self.df + 2) / (self.df + 3) * (1 - p / n / 2)
        curvature += 1e-12 / np.maximum(np.einsum("bpn,bpn->bn", self.q, self.q), 1)
        curvature *= self.copies
        information = (
            compute_gram_matrix(self.q, curvature) / variance[..., None] + self.prior.precision
        )
        scale = np.sqrt(np.diagonal(information, axis1=1, axis2=2))
        scale = scale[:, None] * scale[..., None]
        covariance = np.zeros((len(points), p + 1, p + 1))
        covariance[:, :p, :p] = np.linalg.inv(information / scale + 1e-12 * np.eye(p)) / scale
        covariance[:, p, p] = (self.df + 3) / (2 * self.df * (n - p))
        return covariance


def _generate_starts(model: StudentModel, rng: np.random.Generator) -> Array:
    """Return (B, S, p) starts: least squares, and weighted fits that may exclude outliers."""
    p, n = model.q.shape[1:]
    leverage = np.einsum("bpn,bpn->bn", model.q, model.q)
    if n >= MIN_ROWS and leverage.max() < 0.005:  # no few rows can hold a mode of their own
        return np.zeros((len(model.residuals), 1, p))
    weights = [1 / (leverage * model.row_count / p + 0.01) ** 4]
    weights += list(rng.exponential(size=(int(np.clip(3e4 / (n * p), 0, 6)), 1, n)) ** 8)
    weights = [w * model.copies for w in weights]
    shifts = [
        solve_weighted_step(
            model.q, w / w.mean(axis=1)[:, None] * (model.row_count / n), model.residuals
        )
        for w in weights
    ]
    return np.stack([np.zeros_like(shifts[0]), *shifts], axis=1)


def _align_basis(q: Array) -> tuple[Array, Array]:
    """Return a change of basis for `q`, (p, n), and (S, n) weights that omit its extreme rows.

    A mode that treats an extreme row of x as an outlier has almost no curvature along that row.
    With an axis along each such row, the ill-conditioning is only a scale, which is divided out.
    """
    is_high = np.vecdot(q.T, q.T) > 0.1
    axes = linalg.qr(q[:, is_high], pivoting=True)[0].T
    rotated = axes @ q
    is_extreme = is_high & (np.abs(rotated) > 0.1)
    norms = np.linalg.norm(rotated * ~is_extreme, axis=1)
    is_scaled = (norms > 1e-13) & (norms < 0.01)
    omitted = is_extreme[is_scaled]
    if len(omitted) > 1:
        omitted = np.vstack([omitted, omitted.any(axis=0)])
    return axes / np.where(is_scaled, norms, 1)[:, None], 1.0 * ~omitted


def sample_student_posterior(
    model: StudentModel, draw_count: int, stream: Stream
) -> tuple[PosteriorSample, Array]:
    """Return draws of θ, (B, draw_count, p), and a (B,) mask of proper posteriors.

    A posterior is improper if σ converges to 0.
    """
    starts = _generate_starts(model, stream.derive_child("starts").create_generator())
    (theta, is_reliable, errors), is_proper = _sample_from_starts(model, starts, draw_count, stream)
    is_low = np.einsum("bpn,bpn->bn", model.q, model.q) <= 0.1
    min_eigenvalue = np.linalg.eigvalsh(compute_gram_matrix(model.q, model.copies * is_low))[:, 0]
    for index in np.flatnonzero(np.broadcast_to(min_eigenvalue < 1e-4, len(theta))):
        dataset_model = model.select_datasets(np.array([index]))
        transform, weights = _align_basis(dataset_model.q[0])
        if len(weights):
            prior = NormalPrior(dataset_model.prior.rows @ transform.T, dataset_model.prior.offsets)
            dataset_model = replace(
                dataset_model, q=transform @ dataset_model.q, prior=prior, dtype=np.float64
            )
            weights = weights * model.copies
            extra_starts = solve_weighted_step(dataset_model.q, weights, dataset_model.residuals)
            points = np.vstack([starts[index] @ np.linalg.inv(transform), extra_starts])[None]
            sample, (is_proper[index],) = _sample_from_starts(
                dataset_model, points, draw_count, stream.derive_child("aligned", int(index))
            )
            theta[index] = sample.points[0] @ transform
            is_reliable[index], errors[index] = sample.is_reliable[0], sample.relative_error[0]
    return PosteriorSample(theta, is_reliable, errors), is_proper


def _sample_from_starts(
    model: StudentModel, starts: Array, draw_count: int, stream: Stream
) -> tuple[PosteriorSample, Array]:
    dataset_count, p = len(model.residuals), model.q.shape[1]
    datasets = np.arange(dataset_count).repeat(starts.shape[1])
    modes = model.select_datasets(datasets).find_mode(
        starts.reshape(-1, p), datasets * starts.shape[1]
    )
    modes = modes.reshape(dataset_count, -1, p + 1)
    # Move the copies of the first mode to the end, and omit as many as all data sets have.
    is_copy = (modes == modes[:, :1]).all(axis=2) & (np.arange(modes.shape[1]) > 0)
    order = is_copy.argsort(axis=1, kind="stable")[:, : (~is_copy).sum(axis=1).max()]
    modes = np.take_along_axis(modes, order[..., None], axis=1)
    flat_modes, datasets = modes.reshape(-1, p + 1), np.arange(dataset_count).repeat(order.shape[1])
    covariances = model.select_datasets(datasets).approximate_covariance(flat_modes)
    covariances = covariances.reshape(dataset_count, -1, p + 1, p + 1)
    # A residual is a difference of terms of order 1, so float32 cannot resolve a much smaller σ.
    if flat_modes[:, -1].min() < -7 or model.row_count > _MAX_FLOAT32_ROWS:
        model = replace(model, dtype=np.float64)
    log_mass = (
        np.nan_to_num(model.compute_log_density(modes), nan=-np.inf)
        + np.linalg.slogdet(covariances)[1] / 2
    )
    order = np.argsort(-log_mass, axis=1, kind="stable")
    modes, covariances, log_mass = (
        array[np.arange(dataset_count)[:, None], order] for array in (modes, covariances, log_mass)
    )
    differences = modes[:, :, None] - modes[:, None]
    is_duplicate = np.vecdot(differences @ np.linalg.inv(covariances), differences) < 4
    is_distinct = ~np.triu(is_duplicate, 1).any(axis=1) & (log_mass > log_mass[:, :1] - 9)
    is_distinct[:, 0] = True
    is_distinct &= is_distinct.cumsum(axis=1) <= _MAX_MODES
    is_proper = modes[:, 0, -1] > -29

    origin = modes[:, 0, :-1].copy()  # centering preserves float32 precision
    modes[..., :-1] -= origin[:, None]
    model = model.shift_origin(origin)
    theta = np.full((dataset_count, draw_count, p), np.nan)
    is_reliable, errors = np.zeros(dataset_count, bool), np.zeros(dataset_count)
    for mode_count in np.unique(is_distinct[is_proper].sum(axis=1)):
        index = np.flatnonzero(is_proper & (is_distinct.sum(axis=1) == mode_count))
        centers, mode_covariances = (
            array[index][is_distinct[index]].reshape(len(index), mode_count, *array.shape[2:])
            for array in (modes, covariances)
        )
        points, is_reliable[index], errors[index] = sample_row_posterior(
            model.select_datasets(index),
            Proposal(centers, mode_covariances),
            draw_count,
            stream.derive_child(int(mode_count)),
        )
        theta[index] = points[..., :-1] + origin[index, None]
    return PosteriorSample(theta, is_reliable, errors), is_proper
