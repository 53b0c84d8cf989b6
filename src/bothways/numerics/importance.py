"""Adaptive importance sampling, with a fallback to HMC when the effective sample size is low."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.streams import Stream
from bothways.numerics.hamiltonian import sample_hmc
from bothways.numerics.targets import Target

_TARGET_EFFICIENCY = 0.5  # effective sample size per requested draw
_PROBE_COUNT = 3  # data sets that show whether a batch's proposals need adapting
_MIN_EFFICIENCY = 0.08  # below this efficiency, more draws cost more than HMC


@dataclass(frozen=True)
class Proposal:
    """An equal mixture of M multivariate t distributions.

    `centers` is (B, M, d) and `scale_matrices` is (B, M, d, d).
    """

    centers: Array
    scale_matrices: Array

    def select_datasets(self, active: Array) -> Proposal:
        return Proposal(self.centers[active], self.scale_matrices[active])


@dataclass(frozen=True)
class _WeightedSample:
    points: Array  # (B, D, d)
    weights: Array  # (B, D), summing to 1
    responsibilities: Array  # (B, M, D or 1): the probability of each component, given the point

    @property
    def efficiency(self) -> Array:
        return np.asarray(1 / np.vecdot(self.weights, self.weights) / self.weights.shape[1])


def _sample_by_importance(
    target: Target, proposal: Proposal, draw_count: int, stream: Stream
) -> tuple[Array, Array]:
    """Return equally weighted draws, (B, draw_count, d), and a (B,) mask of reliable samples.

    Duplicated draws are adjacent, so consecutive batches are nearly independent.
    """
    dataset_count, mode_count, d = proposal.centers.shape
    rng = stream.create_generator()
    pilot_size, pilot_count = mode_count * min(max(300, 40 * d, draw_count // 12), 4000), 2
    if dataset_count > 2 * _PROBE_COUNT:  # a study's data sets are alike, and rare ones are retried
        index = np.arange(_PROBE_COUNT)
        probes = target.select_datasets(index), proposal.select_datasets(index)
        pilot_count *= bool(_draw_weighted_sample(*probes, pilot_size, rng).efficiency.min() < 0.8)
    for _ in range(pilot_count):
        pilot = _draw_weighted_sample(target, proposal, pilot_size, rng)
        proposal = _adapt_proposal(proposal, pilot)
        if np.median(pilot.efficiency) > 0.7:
            break
    min_size = max(draw_count, 500)

    def sample_points(
        target: Target, proposal: Proposal, sample_size: int, retry_count: int
    ) -> tuple[Array, Array]:
        weighted = _draw_weighted_sample(target, proposal, sample_size, rng)
        points, efficiency = (
            _resample_systematically(weighted, draw_count, rng),
            weighted.efficiency,
        )
        required_sizes = _TARGET_EFFICIENCY * min_size / efficiency
        is_reliable = required_sizes <= sample_size
        needs_retry = ~is_reliable & (efficiency >= _MIN_EFFICIENCY)
        if retry_count and needs_retry.any():
            proposal = _adapt_proposal(proposal, weighted)
            octaves = np.floor(np.log2(required_sizes / min_size))
            for octave in np.unique(octaves[needs_retry]):  # similar sizes share a call
                index = np.flatnonzero(needs_retry & (octaves == octave))
                points[index], is_reliable[index] = sample_points(
                    target.select_datasets(index),
                    proposal.select_datasets(index),
                    int(1.3 * required_sizes[index].max()),
                    retry_count - 1,
                )
        return points, is_reliable

    return sample_points(target, proposal, min_size, 2)


def sample_posterior(
    target: Target, proposal: Proposal, draw_count: int, stream: Stream
) -> tuple[Array, Array]:
    """Return draws and a reliability mask, using HMC where importance sampling is unreliable."""
    points, is_reliable = _sample_by_importance(target, proposal, draw_count, stream)
    for i in np.flatnonzero(~is_reliable):
        rng = stream.derive_child("hmc", int(i)).create_generator()
        points[i], is_reliable[i] = sample_hmc(
            target.select_datasets(np.array([i])),
            proposal.centers[i],
            proposal.scale_matrices[i, 0],
            draw_count,
            rng,
        )
    return points, is_reliable


def _compute_proposal_df(d: int) -> int:
    """Return the proposal's df. Heavy tails bound the weights but are inefficient at large `d`."""
    return 4 + d


def _draw_weighted_sample(
    target: Target, proposal: Proposal, sample_size: int, rng: np.random.Generator
) -> _WeightedSample:
    dataset_count, mode_count, d = proposal.centers.shape
    draws_per_mode, df = -(-sample_size // mode_count), _compute_proposal_df(d)
    cholesky_factors = np.linalg.cholesky(proposal.scale_matrices)
    z = rng.standard_normal((dataset_count, mode_count, draws_per_mode, d))
    z = np.ascontiguousarray(z.mT)  # NumPy is slow if the short axis d is the contiguous one
    z *= np.sqrt(df / rng.chisquare(df, (dataset_count, mode_count, 1, draws_per_mode)))
    centers = proposal.centers[..., None]
    columns = np.moveaxis(cholesky_factors @ z + centers, 1, 3).reshape(dataset_count, d, -1)
    if mode_count > 1:
        z = np.linalg.inv(cholesky_factors) @ (columns[:, None] - centers)
    points = columns.mT
    log_scale = np.log(np.diagonal(cholesky_factors, axis1=2, axis2=3)).sum(axis=-1, keepdims=True)
    log_components = -(df + d) / 2 * np.log1p(np.einsum("...dn,...dn->...n", z, z) / df) - log_scale
    log_proposal = (
        special.logsumexp(log_components, axis=1) if mode_count > 1 else log_components[:, 0]
    )
    log_weights = np.nan_to_num(target.compute_log_density(points) - log_proposal, nan=-1e300)
    weights = special.softmax(log_weights, axis=1)
    if mode_count == 1:
        return _WeightedSample(points, weights, np.ones((dataset_count, 1, 1)))
    return _WeightedSample(points, weights, np.exp(log_components - log_proposal[:, None]))


def _adapt_proposal(proposal: Proposal, weighted: _WeightedSample) -> Proposal:
    """Update `proposal` toward the weighted moments, by a step that grows with effective size."""
    d = proposal.centers.shape[-1]
    weights = weighted.weights[:, None] * weighted.responsibilities + 1e-300
    weights /= weights.sum(axis=-1, keepdims=True)
    effective_size = 1 / np.vecdot(weights, weights)[..., None]
    means = weights @ weighted.points
    deviations = weighted.points[:, None] - means[:, :, None]
    covariances = (deviations * weights[..., None]).mT @ deviations
    step_size = (effective_size / (effective_size + 3 * d + d * d / 4))[..., None]
    return Proposal(
        proposal.centers + (effective_size - 1) / (effective_size + d) * (means - proposal.centers),
        proposal.scale_matrices
        + step_size * ((1 - 1 / _compute_proposal_df(d)) * covariances - proposal.scale_matrices),
    )


def _resample_systematically(
    weighted: _WeightedSample, draw_count: int, rng: np.random.Generator
) -> Array:
    """Return `draw_count` equally weighted draws. Systematic resampling adds little variance."""
    dataset_count, _, d = weighted.points.shape
    cumulative_counts = np.floor(
        np.cumsum(weighted.weights, axis=1) * draw_count + rng.random((dataset_count, 1))
    )
    cumulative_counts[:, -1] = draw_count
    repeats = np.diff(np.minimum(cumulative_counts, draw_count), axis=1, prepend=0).astype(np.intp)
    indices = np.repeat(np.arange(repeats.size), repeats.ravel()).reshape(dataset_count, -1)
    return np.moveaxis(
        np.moveaxis(weighted.points, 2, 0).reshape(d, -1).take(indices, axis=1), 0, 2
    )
