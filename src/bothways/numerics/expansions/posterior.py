"""A posterior's log density as a quadratic plus the remainder of a sample of the rows."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bothways.core.data import Array
from bothways.core.streams import Stream
from bothways.numerics.importance import Proposal, sample_posterior
from bothways.numerics.row_samples import MIN_EXPANDED_ROWS, generate_row_samples
from bothways.numerics.targets import RowTarget, Target

_CHECKED_DRAWS = 32
_MIN_DRAWS = 100
# The largest SD of the exact log importance weights that passes the check, over √dimension.
_MAX_ERROR = 0.01


class PosteriorSample(NamedTuple):
    """`points`, (B, D, d), a (B,) mask of reliable samples, and the `relative_error` of `Draws`."""

    points: Array
    is_reliable: Array
    relative_error: Array

    @classmethod
    def from_exact(cls, points: Array, is_reliable: Array) -> PosteriorSample:
        return cls(points, is_reliable, np.zeros(len(points)))


@dataclass(frozen=True)
class _ExpandedTarget:
    """One data set's `sampled` target, plus `gradient`·z + ½zᵀ`hessian` z.

    z is `whitening` times a point's difference from `center`.
    """

    sampled: Target
    center: Array
    whitening: Array
    gradient: Array
    hessian: Array

    def select_datasets(self, index: Array) -> Self:
        return self

    def compute_log_density(self, points: Array) -> Array:
        z = (points - self.center) @ self.whitening.T
        quadratic = np.vecdot(self.gradient + z @ self.hessian / 2, z)
        return np.asarray(self.sampled.compute_log_density(points) + quadratic)

    def compute_gradient(self, points: Array) -> Array:
        z = (points - self.center) @ self.whitening.T
        slopes = (self.gradient + z @ self.hessian) @ self.whitening
        return np.asarray(self.sampled.compute_gradient(points) + slopes)


def sample_row_posterior(
    target: RowTarget, proposal: Proposal, draw_count: int, stream: Stream
) -> PosteriorSample:
    """As `sample_posterior`, from an expansion if there are many rows and it passes its check."""
    if target.design_rows < MIN_EXPANDED_ROWS or draw_count < _MIN_DRAWS:
        return PosteriorSample.from_exact(*sample_posterior(target, proposal, draw_count, stream))
    results = [
        _sample_dataset(
            target.select_datasets(index),
            proposal.select_datasets(index),
            draw_count,
            stream.derive_child(int(index[0])),
        )
        for index in np.arange(len(proposal.centers))[:, None]
    ]
    return PosteriorSample(*map(np.concatenate, zip(*results)))


def _sample_dataset(
    target: RowTarget, proposal: Proposal, draw_count: int, stream: Stream
) -> PosteriorSample:
    center, covariance = proposal.centers[0, 0], proposal.scale_matrices[0, 0]
    d, root = len(center), np.linalg.cholesky(covariance)
    # The omitted rows' derivatives come from central differences of the gradient, at one SD.
    probes, full_gradients = (center + np.vstack([np.zeros(d), root.T, -root.T]))[None], None
    for sample in generate_row_samples(target.measure_rows(center, covariance) / d**0.5, stream):
        if full_gradients is None:
            full_gradients = target.compute_gradient(probes)
        sampled = target.select_rows(sample.rows, sample.factors[None])
        gradients = (full_gradients - sampled.compute_gradient(probes))[0] @ root
        differences = gradients[1 : d + 1] - gradients[d + 1 :]
        expansion = _ExpandedTarget(
            sampled, center, np.linalg.inv(root), gradients[0], (differences + differences.T) / 4
        )
        points, is_reliable = sample_posterior(expansion, proposal, draw_count, stream)
        checked = points[:, :: draw_count // _CHECKED_DRAWS]
        log_weights = target.compute_log_density(checked) - expansion.compute_log_density(checked)
        # A log weight with the SD s shifts the mean by at most s SDs, in all d directions together.
        error = log_weights.std(axis=1, ddof=1) / d**0.5
        if is_reliable.all() and error[0] <= _MAX_ERROR:
            return PosteriorSample(points, is_reliable, error)
    return PosteriorSample.from_exact(*sample_posterior(target, proposal, draw_count, stream))
