"""Row derivatives for negative binomial refits, with one Newton step in θ at each call.

The step is in v = log(1 + m/θ), with m the largest count, so that θ = ∞ is v = 0. The score in θ
is that at fixed reference means, which is a Chebyshev series in v for each resample, plus a sum
over the covariate patterns for the change from those means.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.polynomial import chebyshev

from bothways.core.data import Array

_NODE_COUNT = 24  # the scores are analytic for |Im v| < π, so the relative error is below 1e-5
_MAX_DECREASE, _MAX_INCREASE = 7, 4  # of v from its start
_MIN_POSITION = 0.01  # float32 cannot resolve the curvature at a lower v
_TOLERANCE = 5e-3
_NODES = chebyshev.chebpts1(_NODE_COUNT)
TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, _NODE_COUNT - 1))
_TO_DERIVATIVE = np.vstack([chebyshev.chebder(np.eye(_NODE_COUNT)), np.zeros(_NODE_COUNT)])


def build_size_grid(start_size: Array, max_count: Array) -> tuple[Array, Array, Array]:
    """Return the scorer's `state`, (4, B), and θ and dθ/dv at the series' nodes, (B, nodes)."""
    start = np.log1p(max_count / start_size)
    low, high = np.maximum(start - _MAX_DECREASE, 0), start + _MAX_INCREASE
    center, radius = (low + high) / 2, (high - low) / 2
    sizes = max_count[:, None] / np.expm1(center[:, None] + radius[:, None] * _NODES)
    slopes = -sizes * (1 + sizes / max_count[:, None])
    return np.stack([start, center, radius, max_count]), sizes, slopes


@dataclass
class NegativeBinomialScorer:
    """A `RowScorer` whose arrays have the N resamples on their last axis.

    `response`, `weights` and the `reference` means are those of the patterns. `surplus` is
    response − weights·reference, or None if that is 0. The patterns outside `is_retained` have
    a mean of 0. `series` is the score in v at `reference`. `state` holds v, which is updated, the
    center and the radius of the series, and m.
    """

    response: Array
    weights: Array
    reference: Array
    surplus: Array | None
    is_retained: Array | None
    series: Array
    state: Array

    def select_resamples(self, index: Array) -> Self:
        arrays = (getattr(self, each.name) for each in fields(self))
        selected: list[Any] = [a if a is None else a.take(index, axis=1) for a in arrays]
        return type(self)(*selected)

    def _evaluate_series(self, x: Array) -> tuple[Array, Array]:
        """Return the series and its derivative at `x`, (N,), which is in [−1, 1]."""
        basis, twice_x = np.empty_like(self.series), 2 * x
        basis[0], basis[1] = 1, x
        for k in range(2, _NODE_COUNT):
            np.multiply(twice_x, basis[k - 1], out=basis[k])
            basis[k] -= basis[k - 2]
        derivatives = _TO_DERIVATIVE.T.astype(x.dtype) @ basis
        return _sum_products(self.series, basis), _sum_products(self.series, derivatives)

    def _update_size(self, mean: Array) -> Array:
        """Take the step, and return where it is small and within the series' range."""
        previous, center, radius, max_count = self.state
        v = np.clip(previous, np.maximum(center - radius, _MIN_POSITION), center + radius)
        size = max_count / (np.exp(v) - 1)
        total, ratio = self.reference + size, mean + size
        excess = np.divide(total, ratio, out=ratio) - 1
        logs = np.subtract(np.log(ratio, out=ratio), excess, out=ratio)
        score = _sum_products(self.weights, logs)
        scaled = np.divide(excess, total, out=logs)
        curvature = np.einsum("mn,mn,mn->n", self.weights, scaled, excess)
        if self.surplus is not None:
            score -= _sum_products(self.surplus, scaled)
            excess += 2
            excess /= total
            curvature += np.einsum("mn,mn,mn->n", self.surplus, scaled, excess)
        slope = -size * (1 + size / max_count)  # dθ/dv
        gradient, hessian = self._evaluate_series((v - center) / radius)
        gradient += score * slope
        slope_derivative = -1 - 2 * size / max_count  # in θ
        change = curvature * slope + score * slope_derivative
        hessian = hessian / radius + slope * change
        step = np.where(hessian < 0, -gradient / hessian, np.sign(gradient)).clip(-1, 1)
        updated = np.maximum(v + step, 0)
        is_settled = (np.abs(updated - previous) < _TOLERANCE) & (np.abs(updated - v) < 0.04)
        self.state[0] = updated
        return np.asarray(is_settled)

    def score_rows(self, eta: Array) -> tuple[Array, Array, Array]:
        mean = np.exp(eta, out=eta)
        if (draw_count := self.weights.shape[1] // mean.shape[1]) > 1:
            mean = mean.repeat(draw_count, axis=1)
        if self.is_retained is not None:
            mean *= self.is_retained
        is_settled = self._update_size(mean)
        dispersion = (np.exp(self.state[0]) - 1) / self.state[3]
        denominator = mean * dispersion
        denominator += 1
        hessian = self.response * dispersion
        hessian += self.weights
        hessian *= mean
        hessian /= denominator
        gradient = np.subtract(self.response, np.multiply(mean, self.weights, out=mean), out=mean)
        gradient /= denominator
        return gradient, np.divide(hessian, denominator, out=hessian), is_settled


def _sum_products(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("mn,mn->n", a, b))
