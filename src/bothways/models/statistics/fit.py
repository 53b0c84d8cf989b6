"""What the methods need from a statistic, however it is computed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.streams import Stream
from bothways.models.observations import Observations
from bothways.models.statistics.scales import Scales, select_scales
from bothways.numerics.draws import Draws
from bothways.numerics.weights import Scheme

_TIE_TOLERANCE = 1e-9
NO_VARIATION_STATUS = "caution: the statistic does not vary in these data, so its error is unknown"


@dataclass(frozen=True)
class Resamples:
    """The groups' `values`, (G, B, D), and their `covariances` if those were computed.

    `relative_error` is the relative error in an SD that is due to buckets.
    """

    scheme: Scheme
    values: Array
    covariances: dict[tuple[int, int], Array] = field(default_factory=dict)
    relative_error: float = 0.0


@dataclass(frozen=True)
class StatisticFit(ABC):
    """The estimates of K linear `contrasts` of the terms, (K, T), in B data sets."""

    data: Observations
    contrasts: Array

    @cached_property
    @abstractmethod
    def group_estimates(self) -> Array:
        """The statistic in each group, (G, B, 1): NaN where it is undefined."""

    @abstractmethod
    def _sample_groups(self, scheme: Scheme, draw_count: int, stream: Stream) -> Resamples:
        """Return the groups' statistics under random unit weights."""

    @abstractmethod
    def _delete_units(self, stratum_index: int) -> dict[int, Array]:
        """Return, by group, the statistic without each unit or each random set of units, (B, m)."""

    def resample_groups(self, scheme: Scheme, draw_count: int, stream: Stream) -> Resamples:
        if self.data.stream is None:
            return self._sample_groups(scheme, draw_count, stream)
        cache: dict[Any, Resamples] = self.data.shared_resamples
        if (key := (scheme, draw_count)) not in cache:
            shared_stream = self.data.stream.derive_child(scheme)
            cache[key] = self._sample_groups(scheme, draw_count, shared_stream)
        return cache[key]

    def combine_groups(self, values: Any, contrasts: Array | None = None) -> Array:
        """Return the contrasts, (B, K, D), from the groups' `values`, each (B, D) or (B, 1)."""
        rows = self.contrasts if contrasts is None else contrasts
        combined = [self.data.combine_groups(weights, values) for weights in rows]
        return np.stack(np.broadcast_arrays(*combined), axis=1)

    @cached_property
    def estimate(self) -> Array:
        estimate = self.combine_groups(self.group_estimates)[..., 0]
        return np.where(np.isfinite(estimate), estimate, np.nan)

    @cached_property
    def center(self) -> Array:
        return np.nan_to_num(self.estimate)

    @cached_property
    def scales(self) -> Scales:
        return select_scales(self.data, self.contrasts, self.estimate)

    @cached_property
    def unit_counts(self) -> Array:
        """The number of units in the smallest group of each contrast, (K,)."""
        return self._count_units(self.contrasts)

    def _count_units(self, contrasts: Array) -> Array:
        groups = map(self.data.find_groups, contrasts)
        return np.array([self.data.unit_counts[each].min() for each in groups])

    def build_deviations(self, resamples: Resamples) -> Draws:
        """Return the resampled contrasts' deviations from `center`."""
        deviations = self.combine_groups(resamples.values) - self.center[..., None]
        deviations[np.abs(deviations) < 1e-15 * np.abs(self.center[..., None])] = 0
        magnitudes = np.where(np.isfinite(deviations), np.abs(deviations), 0).max(axis=-1)
        scale = np.ldexp(1.0, np.frexp(magnitudes)[1])  # so that squares stay in range
        deviations /= scale[..., None]
        return Draws(deviations, scale, _TIE_TOLERANCE, resamples.relative_error)

    @cached_property
    def acceleration(self) -> Array:
        """BCa's acceleration, (B, K), from a jackknife within each stratum."""
        influence_values = []
        for index in range(len(self.data.strata)):
            deleted = self._delete_units(index)
            values = self.combine_groups(dict(enumerate(self.group_estimates)) | deleted)
            values -= self.center[..., None]
            values[~np.isfinite(values)] = 0
            values -= values.mean(axis=-1, keepdims=True)
            influence_values.append(values * (1 / values.shape[-1] - 1))
        values = np.concatenate(influence_values, axis=-1)
        values /= np.abs(values).max(axis=-1, keepdims=True)
        squares = values * values
        skewness = np.vecdot(squares, values) / squares.sum(axis=-1) ** 1.5
        return np.asarray(np.nan_to_num(skewness / 6))

    @cached_property
    def df(self) -> Array:
        """The degrees of freedom of each contrast's standard error, (B, K)."""
        return np.broadcast_to(np.maximum(self.unit_counts - 1.0, 1), self.estimate.shape)

    def compute_covariance_root(self, contrasts: Array, draw_count: int, stream: Stream) -> Array:
        """Return a square root of the covariance of any J `contrasts`, (B, J, R)."""
        resamples = self.resample_groups("multinomial", draw_count, stream)
        values = self.combine_groups(resamples.values, contrasts)
        values -= self.combine_groups(self.group_estimates, contrasts)
        is_valid = np.isfinite(values)
        counts = is_valid.sum(axis=-1, keepdims=True)
        values -= values.sum(axis=-1, keepdims=True, where=is_valid) / counts
        n = self._count_units(contrasts)[:, None]
        return np.asarray(np.where(is_valid, values, 0) * np.sqrt(n / (n - 1) / (counts - 1)))

    def detect_constant_groups(self) -> Array:
        """Return a (G, B) mask of the groups whose statistic is known to have no variance."""
        return np.zeros(self.group_estimates.shape[:2], bool)

    def propagate_to_contrasts(self, mask: Array) -> Array:
        """Return the (B, K) mask of contrasts that involve a group in the (G, B) `mask`."""
        groups = map(self.data.find_groups, self.contrasts)
        return np.column_stack([mask[each].any(axis=0) for each in groups])

    def describe_undefined_estimate(self) -> str:
        return "it divides by 0, or needs a column that varies"

    def flag_failures(self, result: Estimates) -> Estimates:
        """Flag what invalidates every method: undefined values, single units and no variance."""
        unit = "row" if self.data.cluster is None else "cluster"
        is_undefined = self.propagate_to_contrasts(~np.isfinite(self.group_estimates[..., 0]))
        reason = self.describe_undefined_estimate()
        for mask, status in (
            (self.propagate_to_contrasts(self.detect_constant_groups()), NO_VARIATION_STATUS),
            (np.isnan(self.estimate), "failed: the reference group's statistic is 0"),
            (is_undefined, f"failed: the statistic is undefined, because {reason}"),
            (self.unit_counts[None] < 2, f"failed: one {unit} gives no estimate of the error"),
        ):
            result = result.flag(mask, status, first=True)
        return result

    @cached_property
    def is_quotient(self) -> Array:
        """A (K,) mask of the contrasts that divide by the reference group's statistic."""
        return np.array([self.data.has_quotient(weights) for weights in self.contrasts])

    def compute_sign_change_rate(self, reference: Array) -> Array:
        """Return the fraction of the reference group's draws, (B, D), at or across 0, (B, 1)."""
        is_across = reference * np.sign(self.group_estimates[0]) <= 0
        return np.asarray(is_across.mean(axis=-1, keepdims=True))

    def flag_unbounded_quotients(self, result: Estimates, rate: Array, tail: float) -> Estimates:
        """Flag quotients whose denominator changes its sign at a `rate`, (B, 1), above `tail`."""
        status = "caution: the reference group's statistic may be 0, so the ratio is unbounded"
        return result.flag(self.is_quotient & (rate > tail), status, first=True)

    def flag_resamples(
        self, result: Estimates, resamples: Resamples, tail: float, min_units: int
    ) -> Estimates:
        """Flag a bootstrap that the data cannot support."""
        unit = "rows" if self.data.cluster is None else "clusters"
        result = result.flag(result.conf_low == result.conf_high, NO_VARIATION_STATUS)
        result = result.flag(
            self.unit_counts[None] < min_units,
            f"caution: unreliable with fewer than {min_units} {unit}",
        )
        for level in self.data.statistic.quantile_levels:
            is_beyond_data = max(level, 1 - level) ** self.data.row_counts[:, None] > tail
            status = f"caution: too few rows lie beyond the quantile at {level:g}"
            result = result.flag(self.propagate_to_contrasts(is_beyond_data), status)
        rate = self.compute_sign_change_rate(resamples.values[0])
        return self.flag_unbounded_quotients(result, rate, tail)
