"""Resample an expansion of one data set, after checking it against exact values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from bothways.core.data import Array
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.numerics.buckets import (
    MAX_BUCKETED_SHARE,
    BucketedWeights,
    ReducedWeights,
    compute_score_shares,
    is_bucketed,
)
from bothways.numerics.expansions.averages import Average, ExpandedAverage, expand_average
from bothways.numerics.expansions.plans import (
    RemainderPlan,
    Resampling,
    generate_plans,
    weight_tensors,
)
from bothways.numerics.expansions.refits import QuadraticRefits
from bothways.numerics.weights import Weights

_CHECKED_DRAWS = 12
_PROBE_COUNT = 12
_MAX_ERROR = 0.012  # the largest root mean square error that passes the check, in standard errors
_MAX_FEATURE_VALUES = 2**26  # the size of the largest matrix of reduced features

# Maps the units' weights, (D, units), and the indices of those draws to exact (D, K) values.
type ExactValues = Callable[[Array, Array], Array]


class Refits(NamedTuple):
    """(K, D) `values`, and the `relative_error` of `Draws` that is due to shortcuts, (K,)."""

    values: Array
    relative_error: Array

    @classmethod
    def from_exact(cls, values: Array) -> Refits:
        return cls(values, np.zeros(values.shape[:-1]))

    @classmethod
    def stack_refits(cls, refits: list[Refits]) -> Refits:
        """Add a first axis for the data sets."""
        return cls(*map(np.stack, zip(*refits)))


@dataclass(frozen=True)
class _Expansion:
    """The contrasts of `refits`, or else `average` at those refits or at the draws `deltas`."""

    refits: QuadraticRefits | None
    average: ExpandedAverage | None
    deltas: Array | None
    plan: RemainderPlan

    @cached_property
    def parts(self) -> list[QuadraticRefits | ExpandedAverage]:
        return [part for part in (self.refits, self.average) if part is not None]

    @cached_property
    def feature_count(self) -> int:
        return sum(part.feature_count for part in self.parts)

    @cached_property
    def tensors(self) -> list[Array | None]:
        return [part.sum_tensors(self.plan) for part in self.parts]

    def compute_features(self, rows: Array | slice) -> Array:
        is_exact = self.plan.sample.is_exact[rows]
        features = [part.compute_features(rows, is_exact) for part in self.parts]
        return np.vstack(features) if len(features) > 1 else features[0]

    def compute_values(
        self, sums: Array, unit_weights: Array, columns: Array, draws: Array
    ) -> tuple[Array, Array]:
        """Return the (D, K) values, and a (D,) mask of the draws that need exact ones.

        `columns`, (units,), is the index in `unit_weights` of each unit that is not pooled.
        """
        plan, sample = self.plan, self.plan.sample
        weights = unit_weights.take(columns[plan.sample_units], axis=1)
        weights = np.where(plan.has_own_weight, weights, plan.resampling.copies[sample.rows])
        cluster_weights = unit_weights.take(columns[plan.tensor_units], axis=1)
        tensors = [t if t is None else weight_tensors(t, cluster_weights) for t in self.tensors]
        if self.refits is None:
            assert self.deltas is not None
            delta, is_unresolved = self.deltas[draws], np.zeros(len(draws), bool)
        else:
            sums, other_sums = np.split(sums, [self.refits.feature_count])[::-1]
            steps = self.refits.solve(other_sums, sample, weights, tensors[0])
            delta, is_unresolved = steps.delta, ~steps.is_resolved
            if self.average is None:
                return steps.contrasts, is_unresolved
            is_unresolved |= self.average.detect_unresolved(steps, self.refits.limits)
        assert self.average is not None
        values = self.average.compute_values(sums, delta, sample, weights, tensors[-1])
        return values, is_unresolved | np.isnan(values).any(axis=1)


def resample_refits(
    refits: QuadraticRefits,
    average: Average | None,
    resampling: Resampling,
    compute_exact: ExactValues,
) -> Refits | None:
    """Return the contrasts of the refits, or `average` at them; None if no expansion is accurate.

    With `average`, the contrasts of `refits` must be the coefficients.
    """
    copies, inverse = resampling.copies, refits.inverse_information
    scores = resampling.sum_by_unit(refits.q * (refits.gradient * np.sqrt(copies)))
    covariance = inverse @ (scores @ scores.T) @ inverse
    magnitudes, expanded = refits.compute_magnitudes(covariance), None
    tiles = split_into_tiles(scores.shape[1], 2**13)
    shares = compute_score_shares(lambda tile: scores[:, tile], tiles)
    shares += resampling.sum_by_unit(refits.leverage[None])[0]
    if average is not None:
        rng = resampling.weights.stream.derive_child("probes").create_generator()
        probes = rng.multivariate_normal(
            np.zeros(len(inverse)), covariance, _PROBE_COUNT, check_valid="ignore"
        )
        expanded = expand_average(average, resampling, refits.estimate, refits.contrasts, probes)
    return _resample_expansion(
        refits, expanded, None, magnitudes, shares, resampling, compute_exact
    )


def resample_average(
    average: Average,
    coefficients: Array,
    to_coefficients: Array,
    resampling: Resampling,
    compute_exact: ExactValues,
) -> Refits | None:
    """Return `average` at each of `coefficients`, (D, p), under that draw's weights, or None.

    `to_coefficients`, (p, p), maps well-conditioned coordinates to coefficients.
    """
    center = coefficients.mean(axis=0)
    deltas = np.linalg.solve(to_coefficients, (coefficients - center).T).T
    probes = deltas[:: len(deltas) // _PROBE_COUNT][:_PROBE_COUNT]
    expanded = expand_average(average, resampling, center, to_coefficients, probes)
    return _resample_expansion(None, expanded, deltas, 0.0, 0.0, resampling, compute_exact)


def _resample_expansion(
    refits: QuadraticRefits | None,
    average: ExpandedAverage | None,
    deltas: Array | None,
    magnitudes: Any,
    shares: Any,
    resampling: Resampling,
    compute_exact: ExactValues,
) -> Refits | None:
    source = resampling.weights
    feature_count = sum(part.feature_count for part in (refits, average) if part is not None)
    if feature_count * min(source.unit_count, 2**15) > _MAX_FEATURE_VALUES:
        return None
    if average is not None:
        average_magnitudes, influence = average.measure_rows(resampling.copies)
        magnitudes = magnitudes + average_magnitudes
        influence = resampling.sum_by_unit(influence / np.sqrt(np.maximum(resampling.copies, 1)))
        squares = influence**2  # in standard errors, so a constant effect's noise is negligible
        shares = shares + (squares / (1e-6 + squares.sum(axis=1, keepdims=True))).max(axis=0)
    draws = np.linspace(0, source.draw_count - 1, _CHECKED_DRAWS + 2).astype(int)[1:-1]
    checked = replace(source, stream=source.stream.derive_child("check"))
    weights, exact = checked.sample_rows(slice(0, _CHECKED_DRAWS)), None
    p = len(refits.q) if refits else len(cast(ExpandedAverage, average).center)
    for plan in generate_plans(resampling, magnitudes, shares, p):
        expansion = _Expansion(refits, average, deltas, plan)
        if exact is None:
            exact = _compute_in_tiles(compute_exact, weights, draws, resampling.row_count)
        errors = _measure_errors(expansion, resampling, weights, draws, exact)
        if errors.max() <= _MAX_ERROR:
            values, bucket_error = _sample_values(expansion, resampling, shares, compute_exact)
            return Refits(values, np.hypot(errors, bucket_error))
    return None


def _compute_in_tiles(compute: ExactValues, weights: Array, draws: Array, row_count: int) -> Array:
    tiles = split_into_tiles(len(draws), 2**19 // row_count)
    values = map_in_parallel(lambda tile: compute(weights[tile].astype(float), draws[tile]), tiles)
    return np.vstack(list(values))


def _measure_errors(
    expansion: _Expansion, resampling: Resampling, weights: Array, draws: Array, exact: Array
) -> Array:
    """Return each value's root mean square error over the SD of `exact`, (D, K), or ∞."""

    def multiply_tile(rows: slice) -> Array:
        unit_indices = resampling.get_unit_indices(np.arange(rows.start, rows.stop))
        return np.asarray(expansion.compute_features(rows) @ weights[:, unit_indices].T)

    tiles = split_into_tiles(resampling.row_count, max(2**18 // expansion.feature_count, 256))
    sums = np.asarray(sum(map_in_parallel(multiply_tile, tiles)))
    columns = np.arange(weights.shape[1])
    values, is_unresolved = expansion.compute_values(sums, weights.astype(float), columns, draws)
    values[is_unresolved] = exact[is_unresolved]
    is_equal = (values == exact) | (np.isnan(values) & np.isnan(exact))
    errors = np.sqrt(np.mean(np.where(is_equal, 0, values - exact) ** 2, axis=0))
    spread = np.ma.masked_invalid(exact).std(axis=0, ddof=1).filled(0)
    ratios = np.nan_to_num(np.where(errors == 0, 0, errors / spread), nan=np.inf)
    return np.asarray(np.where(is_unresolved.mean() > 0.7, np.inf, ratios))


def _sample_values(
    expansion: _Expansion, resampling: Resampling, shares: Array, compute_exact: ExactValues
) -> tuple[Array, float]:
    """Return the (K, D) values, and the relative error that is due to buckets."""
    plan, size = expansion.plan, expansion.feature_count
    source = replace(resampling.weights, feature_count=size)

    def compute_features(units: slice, _: Any = None) -> Array:
        return resampling.sum_features(expansion.compute_features, size, units)

    shares = np.where(plan.is_weighted, np.inf, shares)
    shares[plan.sample_units[plan.has_own_weight]] = np.inf
    first_order = np.flatnonzero(np.hstack([part.is_first_order for part in expansion.parts]))
    buckets = BucketedWeights(source, shares, MAX_BUCKETED_SHARE, first_order=first_order)
    blocks: Iterator[tuple[Weights, Array, Any]]
    if is_bucketed(source, first_order=first_order) and buckets.is_reducing:
        blocks, is_kept = buckets.generate_blocks(compute_features), buckets.is_kept
        relative_error = buckets.relative_error
    else:
        features = np.hstack([*map_in_parallel(compute_features, source.unit_tiles)])
        blocks, is_kept = iter([(source, features, 0.0)]), np.ones(source.unit_count, bool)
        relative_error = 0.0
    columns = is_kept.cumsum() - 1

    def sample_tile(job: tuple[Weights, Array, Any, int, slice]) -> Array:
        weights, features, offset, start, tile = job
        w, draws = weights.sample_rows(tile).astype(float), start + np.arange(tile.start, tile.stop)
        values, mask = expansion.compute_values(features @ w.T + offset, w, columns, draws)
        unresolved = np.flatnonzero(mask)
        for part in split_into_tiles(len(unresolved), 2**19 // resampling.row_count):
            index = unresolved[part]
            rows = w[index]
            if isinstance(weights, ReducedWeights):
                rows = weights.complete_rows(rows, int(draws[index[0]]))
            values[index] = compute_exact(rows, draws[index])
        return values

    jobs, start = list[Any](), 0
    for block in blocks:
        weights = block[0]
        tile_size = min(2**17 // max(len(plan.sample.rows), 256), 2**20 // weights.unit_count)
        if len(plan.tensor_units):
            tensor_size = sum(each[0].size for each in expansion.tensors if each is not None)
            tile_size = min(tile_size, 2**20 // max(tensor_size, 1))
        tiles = split_into_tiles(weights.draw_count, max(tile_size, 32))
        jobs += [(*block, start, tile) for tile in tiles]
        start += weights.draw_count
    return np.vstack(list(map_in_parallel(sample_tile, jobs))).T, relative_error
