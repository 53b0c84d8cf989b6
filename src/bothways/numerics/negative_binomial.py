"""The negative binomial log likelihood, with mean μ and variance μ + μ²/θ.

With S the remainder of Stirling's series for log Γ, a row's log likelihood is a function of y plus

    y·η − (y + θ)·log(1 + (μ − y)/(y + θ))  +  S(y + θ) − S(θ) − ½·log(1 + y/θ)

No terms cancel as θ → ∞. The second group is evaluated once for each distinct count.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from bothways.core.data import Array, select_datasets
from bothways.core.threads import split_into_tiles
from bothways.numerics.glm import (
    GeneralizedLinearModel,
    Nuisance,
    RowDerivatives,
    RowScorer,
    RowWeights,
    ScorerFactory,
)
from bothways.numerics.negative_binomial_scoring import (
    TO_SERIES,
    NegativeBinomialScorer,
    build_size_grid,
)
from bothways.numerics.patterns import Patterns

POISSON_SIZE = 1e50  # represents θ = ∞
_MIN_SIZE = 1e-8
_MAX_SIZE_RATIO = 1e5  # a θ above this multiple of the largest count is indistinguishable from ∞
MAX_ETA = 200
_MIN_SERIES_ARGUMENT = 20  # from here, four terms of Stirling's series have an error below 1e-14
_STIRLING_COEFFICIENTS = (  # of the series and its first two derivatives
    (1 / 12, -1 / 360, 1 / 1260, -1 / 1680),
    (-1 / 12, 1 / 120, -1 / 252, 1 / 240),
    (1 / 6, -1 / 30, 1 / 42, -1 / 30),
)


def _compute_stirling_remainder(z: Array, order: int) -> Array:
    """Return the derivative of `order` 0, 1 or 2 of log Γ(z) − (z − ½)·log z + z − ½·log 2π."""
    (c1, c3, c5, c7), w = _STIRLING_COEFFICIENTS[order], 1 / (z * z)
    values = (c1 + w * (c3 + w * (c5 + w * c7))) * (1 / z, w, w / z)[order]
    z = z[is_small := z < _MIN_SERIES_ARGUMENT]
    if order == 0:
        values[is_small] = special.gammaln(z) - (z - 0.5) * np.log(z) + z - np.log(2 * np.pi) / 2
    elif order == 1:
        values[is_small] = special.digamma(z) - np.log(z) + 0.5 / z
    else:
        # Ten steps of the recurrence give an error of 1e-12, five times as fast as `special.zeta`.
        far = z + 10
        w = 1 / (far * far)
        trigamma = (1 + 0.5 / far + w * (c1 + w * (c3 + w * (c5 + w * c7)))) / far
        trigamma += (1 / (z + np.arange(10)[:, None]) ** 2).sum(axis=0)
        values[is_small] = trigamma - 1 / z - 0.5 / z**2
    return np.asarray(values)


def _compute_count_terms(y: Array, size: Array, order: int) -> Array:
    """Return the derivative of `order` in θ of S(y + θ) − S(θ) − ½·log(1 + y/θ)."""
    total = y + size
    remainders = _compute_stirling_remainder(np.concatenate([size, total], axis=-1), order)
    difference = remainders[..., 1:] - remainders[..., :1]
    if order == 0:
        return np.asarray(difference - np.log1p(y / size) / 2)
    slope = y / (2 * size * total)
    return np.asarray(difference + (slope if order == 1 else -slope * (1 / size + 1 / total)))


def _compute_log_ratio(a: Array, b: Array, size: Array) -> tuple[Array, Array]:
    """Return log((a + θ)/(b + θ)) to full relative precision, and that ratio minus 1."""
    excess = (a - b) / (b + size)
    if excess.min() > -0.999:
        return np.log1p(excess), excess
    return np.where(excess > -0.999, np.log1p(excess), np.log((a + size) / (b + size))), excess


def compute_mean(eta: Array) -> Array:
    return np.asarray(np.exp(np.clip(eta, -3 * MAX_ETA, MAX_ETA)))


@dataclass(frozen=True)
class CountSample:
    """The counts of N data sets: `y` and `weights` are (N or 1, n).

    `frequencies`, (N, V), is the total weight of each of the distinct `values`, (N or 1, V). The
    methods take θ as `size`, (N, D, 1), and the rows' linear predictors or means as (N, D or 1, n).
    """

    y: Array
    weights: Array
    values: Array
    frequencies: Array

    def select_datasets(self, index: Array) -> CountSample:
        y, weights, values = (
            select_datasets(a, index) for a in (self.y, self.weights, self.values)
        )
        return CountSample(y, weights, values, self.frequencies[index])

    def _sum_terms(self, row_terms: Array, size: Array, order: int) -> Array:
        count_terms = _compute_count_terms(self.values[:, None], size, order)
        return np.asarray(
            np.matvec(row_terms, self.weights) + np.matvec(count_terms, self.frequencies)
        )

    def compute_log_likelihood(self, eta: Array, mean: Array, size: Array) -> Array:
        """Return (N, D). Above `MAX_ETA`, where `mean` is clipped, it is linear in η."""
        y = self.y[:, None]
        logs = _compute_log_ratio(mean, y, size)[0]
        if eta.max() > MAX_ETA:
            logs += np.maximum(eta - MAX_ETA, 0)
        logs *= y + size
        return self._sum_terms(np.subtract(y * eta, logs, out=logs), size, 0)

    def compute_size_score(self, mean: Array, size: Array) -> Array:
        """Return the first derivative in θ, (N, D)."""
        logs, excess = _compute_log_ratio(self.y[:, None], mean, size)
        return self._sum_terms(logs - excess, size, 1)

    def compute_size_curvature(self, mean: Array, size: Array) -> Array:
        """Return the second derivative in θ, (N, D)."""
        d = (self.y[:, None] - mean) / (size + mean)
        return self._sum_terms(d * d / (size + self.y[:, None]), size, 2)

    def evaluate_grid(self, eta: Array, sizes: Array) -> Array:
        """Return the log likelihood, (N, D), of `eta`, (N, n), at each of `sizes`, (N, D)."""
        eta = eta[:, None]
        mean, tiles = compute_mean(eta), split_into_tiles(sizes.shape[1], 2**17 // eta.size)
        return np.hstack(
            [self.compute_log_likelihood(eta, mean, sizes[:, tile, None]) for tile in tiles]
        )


def maximize_size(sample: CountSample, eta: Array, start: Array | None) -> Array:
    """Return the θ, (N,), that maximizes the likelihood of `eta`, (N, n), or `POISSON_SIZE`.

    The likelihood can have several modes, so the iteration begins at the best point of a grid,
    unless `start` is given. It is a bracketed Newton iteration in u = log(1/θ + 1/m), with m the
    largest count, in which θ = ∞ is a finite point.
    """
    count, mean = len(eta), compute_mean(eta)[:, None]
    shift = 1 / np.maximum(np.where(sample.frequencies > 0, sample.values, 0).max(axis=1), 1)
    min_u, max_u = np.log(shift * (1 + 1 / _MAX_SIZE_RATIO)), -np.log(_MIN_SIZE)
    if start is None:
        grid = np.linspace(min_u, np.log(100), 12, axis=1)
        values = sample.evaluate_grid(eta, 1 / (np.exp(grid) - shift[:, None]))
        u, tolerance = grid[np.arange(count), values.argmax(axis=1)], 1e-6
    else:
        u, tolerance = np.maximum(np.log(1 / start + shift), min_u), 1e-2
    has_events = np.vecdot(sample.frequencies, sample.values) > 0
    index, low, high = np.arange(count), np.full(count, -np.inf), np.full(count, np.inf)
    for _ in range(100):
        point = u[index]
        scale = np.exp(point)
        size = 1 / (scale - shift[index])
        score = sample.compute_size_score(mean, size[:, None, None])[:, 0]
        curvature = sample.compute_size_curvature(mean, size[:, None, None])[:, 0]
        slope = -scale * size**2  # dθ/du
        gradient = score * slope
        hessian = curvature * slope**2 + gradient * (1 - 2 * scale * size)
        low, high = np.where(gradient > 0, point, low), np.where(gradient > 0, high, point)
        step = np.where(hessian < 0, -gradient / hessian, np.sign(gradient)).clip(-2, 2)
        proposal = np.clip(point + step, min_u[index], max_u)
        u[index] = np.where((proposal < low) | (proposal > high), (low + high) / 2, proposal)
        active = np.flatnonzero(np.abs(u[index] - point) > tolerance)
        if not len(active):
            break
        if len(active) < len(index):
            index, low, high, mean = index[active], low[active], high[active], mean[active]
            sample = sample.select_datasets(active)
    return np.asarray(np.where((u > min_u) & has_events, 1 / (np.exp(u) - shift), POISSON_SIZE))


@dataclass(frozen=True)
class NegativeBinomialRows(RowDerivatives):
    """`size`, (N,), is θ. `hessian` is the observed information; `mean` is not weighted."""

    size: Array
    mean: Array


def differentiate_in_eta(
    mean: Array, size: Array | float, response: Array, weights: Array
) -> tuple[Array, Array]:
    """Return each row's gradient and negative Hessian."""
    ratio = size / (size + mean)
    return (response - weights * mean) * ratio, mean * ratio * ratio * (weights + response / size)


@dataclass(frozen=True)
class FixedSizeModel(GeneralizedLinearModel):
    """The likelihood of the coefficients where θ is `size`."""

    size: float = POISSON_SIZE

    def differentiate_rows(self, eta: Array, response: Array, weights: Array) -> RowDerivatives:
        mean, size = compute_mean(eta), self.size
        value = np.vecdot(response, eta) - np.vecdot(
            response + weights * size, np.log1p(mean / size)
        )
        return RowDerivatives(value, *differentiate_in_eta(mean, size, response, weights))

    def compute_recession_signs(self) -> Array:
        return np.asarray(-1.0 * (self.response == 0))


@dataclass(frozen=True)
class NegativeBinomialModel(GeneralizedLinearModel[NegativeBinomialRows]):
    """The profile likelihood of the coefficients: each evaluation maximizes over θ.

    So every fit, resample and profile limit re-estimates θ. The gradient is exact. The Hessian is
    that at a fixed θ, since the cross derivatives have mean 0. Each data set's distinct counts
    are `count_values`, (N or 1, V), in increasing order and padded with the largest. Its rows'
    `count_codes`, (N or 1, n), index them. `start_size`, (N or 1,), starts `maximize_size`.
    """

    count_values: Array = field(default_factory=lambda: np.empty((1, 0)))
    count_codes: Array = field(default_factory=lambda: np.empty((1, 0), np.intp))
    start_size: Array | None = None

    def select_datasets(self, index: Array) -> Self:
        values, codes = (select_datasets(a, index) for a in (self.count_values, self.count_codes))
        size = None if self.start_size is None else select_datasets(self.start_size, index)
        return replace(
            super().select_datasets(index), count_values=values, count_codes=codes, start_size=size
        )

    def attach_counts(self, y: Array) -> Self:
        """Set `count_values` and `count_codes` from the unweighted counts `y`, (N, n)."""
        values, codes = zip(*(np.unique(row, return_inverse=True) for row in y))
        positions = np.arange(max(map(len, values)))
        padded = np.stack([row.take(positions, mode="clip") for row in values])
        return replace(self, count_values=padded, count_codes=np.stack(codes))

    def select_rows(self, rows: Array, multipliers: Array) -> Self:
        return replace(
            super().select_rows(rows, multipliers), count_codes=self.count_codes[:, rows]
        )

    def fix_nuisance(self, theta: Array) -> tuple[FixedSizeModel, Nuisance]:
        rows, sample = self.compute_derivatives(theta), self.sample
        size, mean = rows.size[:, None], rows.mean
        arrays = self.q, self.response, self.weights, self.max_row_norm, self.offset
        model = FixedSizeModel(*arrays, size=size.item())
        information = -sample.compute_size_curvature(mean[:, None], size[:, None]).item()
        if model.size == POISSON_SIZE or not information > 0:
            return model, super().fix_nuisance(theta)[1]
        scores = self.weights * self._compute_size_scores(mean, size)[0]
        cross = -self.q[0] @ (rows.gradient * mean / (size * (size + mean)))[0]
        return model, Nuisance(scores[0] / information**0.5, cross / information**0.5)

    @cached_property
    def sample(self) -> CountSample:
        value_count = self.count_values.shape[1]
        bins = self.count_codes + value_count * np.arange(len(self))[:, None]
        weights = np.broadcast_to(self.weights, bins.shape).ravel()
        frequencies = np.bincount(bins.ravel(), weights, len(self) * value_count)
        y = np.take_along_axis(self.count_values, self.count_codes, axis=1)
        return CountSample(y, self.weights, self.count_values, frequencies.reshape(len(self), -1))

    def differentiate_rows(
        self, eta: Array, response: Array, weights: Array
    ) -> NegativeBinomialRows:
        eta = np.broadcast_to(eta, response.shape)
        size, mean = maximize_size(self.sample, eta, self.start_size)[:, None], compute_mean(eta)
        value = self.sample.compute_log_likelihood(eta[:, None], mean[:, None], size[:, None])
        gradient, hessian = differentiate_in_eta(mean, size, response, weights)
        return NegativeBinomialRows(value[:, 0], gradient, hessian, size[:, 0], mean)

    def _compute_size_scores(self, mean: Array, sizes: Array) -> Array:
        """Return the unweighted rows' scores in θ, (N, D, n), at `mean` and `sizes`, (N, D)."""
        codes, sizes = self.count_codes[:, None], sizes[..., None]
        logs, excess = _compute_log_ratio(self.sample.y[:, None], mean[:, None], sizes)
        count_terms = _compute_count_terms(self.count_values[:, None], sizes, 1)
        return np.asarray(logs - excess + np.take_along_axis(count_terms, codes, axis=2))

    def compute_pattern_means(self, patterns: Patterns) -> Array:
        """Return the mean count of each pattern, (N, m)."""
        if not patterns.is_merged:
            return self.sample.y
        return np.asarray(patterns.sum_rows(self.response) / patterns.sum_rows(self.weights))

    def prepare_scoring(self, patterns: Patterns) -> ScorerFactory:
        assert self.start_size is not None
        max_counts = np.maximum(self.count_values[:, -1], 1)
        state, sizes, slopes = build_size_grid(self.start_size, max_counts)
        means = self.compute_pattern_means(patterns)
        scores = self._compute_size_scores(means[:, patterns.codes], sizes)
        row_series = (TO_SERIES * slopes[:, None] @ scores).swapaxes(0, 1)

        def create_scorer(
            datasets: Array,
            response: Array,
            weights: Array,
            is_retained: Array | None,
            rows: RowWeights,
        ) -> RowScorer:
            dtype, (n, draw_count) = weights.dtype, rows.trial_weights.shape
            features = (row_series[:, datasets] * rows.trials).astype(dtype).reshape(-1, n)
            series = (features @ rows.trial_weights).reshape(len(row_series), -1)
            reference, start = (
                array[:, datasets].astype(dtype).repeat(draw_count, axis=1)
                for array in (means.T, state)
            )
            surplus = response - weights * reference if patterns.is_merged else None
            return NegativeBinomialScorer(
                response, weights, reference, surplus, is_retained, series, start
            )

        return create_scorer

    def compute_recession_signs(self) -> Array:
        return np.asarray(-1.0 * (self.response == 0))
