"""Quantiles, ranks and Monte Carlo errors of draws, which lie along the last axis."""

import math
from functools import cached_property

import numpy as np

from bothways.core.data import Array

BATCH_COUNT = 100
# Tie tolerances, relative to an interval's half-width: above the rounding error of each dtype.
FLOAT32_TOLERANCE = 2e-5
FLOAT64_TOLERANCE = 1e-13


def _average_batches(indicators: Array, batch_count: int) -> Array:
    """Return the means of `batch_count` equal, consecutive batches of the last axis."""
    size = indicators.shape[-1] // batch_count
    values = indicators[..., : size * batch_count].astype(np.float32).reshape(-1, size)
    return np.asarray(values @ np.ones(size, np.float32) / size).reshape(*indicators.shape[:-1], -1)


class Draws:
    """(B, K, D) draws, in multiples of `scale`, (B, K), so that float32 can hold any scale.

    NaN marks a failed draw, which is excluded; infinities are included. `tolerance` is the
    relative difference that counts as a tie. It, quantile levels and values broadcast against (B,
    K). `relative_error` is the relative standard error of their spread that is due to shortcuts.
    """

    def __init__(
        self,
        values: Array,
        scale: Array | float = 1.0,
        tolerance: Array | float = FLOAT32_TOLERANCE,
        relative_error: Array | float = 0.0,
    ) -> None:
        self.tolerance, self.relative_error = tolerance, relative_error
        self.values, self.scale = values, np.broadcast_to(scale, values.shape[:-1])
        self.sorted_values = np.sort(values, axis=-1)  # NaN sorts last
        self.valid_count = np.full(values.shape[:-1], values.shape[-1])
        self._extremes = self.sorted_values[..., [0, -1]]
        self._is_finite = bool(np.isfinite(self._extremes).all())
        if not self._is_finite:
            self.valid_count -= np.isnan(values).sum(axis=-1)

    @cached_property
    def sd(self) -> Array:
        """The standard deviation. Draws are deviations, so the raw moments do not cancel."""
        filled = self.values if self._is_finite else np.where(np.isnan(self.values), 0, self.values)
        total = np.vecdot(filled, np.ones(filled.shape[-1], filled.dtype))  # faster than `sum`
        squares = np.vecdot(filled, filled)
        variance = np.maximum(squares - total**2 / self.valid_count, 0) / (self.valid_count - 1)
        return np.asarray(np.where(np.isinf(squares), np.inf, np.sqrt(variance) * self.scale))

    @cached_property
    def _starts(self) -> Array:
        """The flat index of each contrast's first draw, (B, K)."""
        starts = np.arange(0, self.sorted_values.size, self.sorted_values.shape[-1])
        return starts.reshape(self.valid_count.shape)

    def _get_order_statistic(self, position: Array) -> Array:
        index = np.maximum(np.minimum(position, self.valid_count - 1), 0).astype(np.intp)
        return np.asarray(self.sorted_values.take(self._starts + index) * self.scale)

    def compute_quantile(self, level: Array | float) -> Array:
        """Return the quantile at `level`, interpolating linearly between order statistics."""
        position = np.clip(level, 0, 1) * (self.valid_count - 1)
        lower_index = np.fmax(np.floor(position), 0)
        low, high = self._get_order_statistic(np.array([lower_index, lower_index + 1]))
        interpolated = np.where(np.isinf(low), low, low + (position - lower_index) * (high - low))
        return np.asarray(np.where(position == lower_index, low, interpolated))

    def _is_below(self, draws: Array, value: Array) -> Array:
        return np.asarray(draws < (value / self.scale).astype(draws.dtype)[..., None])

    def _count_below(self, value: Array) -> Array:
        """Return the number of draws below `value`, by a search with two levels of √D steps."""
        draw_count = self.sorted_values.shape[-1]
        is_below = self._is_below(self._extremes, value)
        if (is_below[..., 0] == is_below[..., 1]).all() and self._is_finite:  # outside every range
            return np.asarray(draw_count * is_below[..., 0])
        step = math.isqrt(draw_count)
        is_below = self._is_below(self.sorted_values[..., step - 1 :: step], value)
        first = np.minimum(step * is_below.sum(axis=-1), draw_count - step)
        window = self.sorted_values.take((self._starts + first)[..., None] + np.arange(step))
        return np.asarray(first + self._is_below(window, value).sum(axis=-1))

    def compute_rank(self, value: Array) -> Array:
        """Invert `compute_quantile` at `value`, so that a test agrees with its interval."""
        below_count = self._count_below(value)
        low, high = self._get_order_statistic(np.array([below_count - 1, below_count]))
        fraction = np.fmin(np.where(np.isinf(low), 1, (value - low) / (high - low)), 1)
        position = np.where(
            below_count == self.valid_count, below_count, below_count - 1 + fraction
        )
        level = np.where(below_count == 0, 0, position / (self.valid_count - 1))
        return np.asarray(np.where(np.isnan(value), np.nan, np.clip(level, 0, 1)))

    def compute_mc_error(self, level: Array | float, slope: Array | float = 0.0) -> Array:
        """Return the Monte Carlo SE of the quantile at `level`, by batch means.

        Consecutive batches account for dependence within a chain or among resampled copies.
        `slope` is the derivative of `level` with respect to the fraction of draws below 0, as in
        BCa.
        """
        quantile, batch_count = (
            self.compute_quantile(level),
            min(BATCH_COUNT, self.values.shape[-1]),
        )
        batch_means = _average_batches(self._is_below(self.values, quantile), batch_count)
        if np.any(slope):
            negative_means = _average_batches(self.values < 0, batch_count)
            batch_means -= np.asarray(slope)[..., None] * negative_means
        level_se = np.maximum(
            batch_means.std(axis=-1, ddof=1) / np.sqrt(batch_count), 1 / self.valid_count
        )
        low, high = np.maximum(level - 2 * level_se, 0), np.minimum(level + 2 * level_se, 1)
        lower, upper = self.compute_quantile(low), self.compute_quantile(high)
        error = np.where(lower == upper, 0, (upper - lower) * level_se / (high - low))
        if np.any(self.relative_error):
            error = np.hypot(error, self.relative_error * quantile)
        return np.asarray(error)
