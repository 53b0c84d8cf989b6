"""Reweighted least-squares refits: the kernel of the pairs, cluster and Bayesian bootstraps.

With x = qᵀR factored once, weights w change the coordinates by (q W qᵀ)⁻¹ q W e. Both factors
are linear in w, so all refits together are one matrix product and many small solves.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bothways.core.data import Array, select_datasets
from bothways.core.streams import Stream
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.numerics.buckets import MAX_BUCKETED_SHARE, BucketedWeights, is_bucketed
from bothways.numerics.cholesky import (
    MAX_IN_PLACE_SIZE,
    Cholesky,
    compute_packed_products,
    solve_packed_systems,
    unpack_triangle,
)
from bothways.numerics.draws import FLOAT32_TOLERANCE, FLOAT64_TOLERANCE, Draws
from bothways.numerics.exact_refits import RefitProblem
from bothways.numerics.iterative_refits import is_iteration_faster, refit_iteratively
from bothways.numerics.multinomial import sample_uniform_indices
from bothways.numerics.permuted_weights import PermutedWeights, limit_order_count, permute_weights
from bothways.numerics.rounding import detect_dominant_residuals
from bothways.numerics.sandwich import sum_squared_influence
from bothways.numerics.units import Units
from bothways.numerics.weights import DATASETS_PER_GROUP, MAX_FLOAT32_FREQUENCY, Scheme, Weights

# q W qᵀ is near the identity, so float32 keeps five digits where Monte Carlo error leaves two.
# A draw tile with a smaller pivot than this is recomputed in float64.
_MIN_FLOAT32_PIVOT = 0.01
# A resample with a smaller pivot is refitted from the original rows, unless it is exactly singular.
_MIN_FLOAT64_PIVOT = 1e-6
# Smaller pivots in over 1% of resamples indicate an extreme row of x and narrow modes in the draws.
_EXTREME_ROW_PIVOT = 1e-3
# The largest ratio of the summed terms' magnitude to a contrast's SE that float32 may handle.
_MAX_CANCELLATION = 300
_MAX_RESIDUAL_ORDERS = 8  # `take` copies rows of up to 32 bytes at the cost of one value
# Within both limits, permuted weights are faster than buckets.
_MAX_PERMUTED_UNITS = 2**19
_MAX_PERMUTED_WEIGHTS_PER_FEATURE = 2**22


def refit_weighted(
    units: Units,
    directions: Array,
    problem: RefitProblem,
    scheme: Scheme,
    draw_count: int,
    stream: Stream,
) -> Draws:
    """Return each refit's deviation from the estimate, NaN where a contrast is not estimable."""
    dataset_count, p = len(units.residuals), units.q.shape[1]
    source, groups, uses_buckets = select_weights(units, scheme, draw_count, stream)
    shares, caches = (units.shares, units.bucket_caches) if uses_buckets else (None, [])
    scale, lengths = _compute_scale(units.residuals), np.linalg.norm(directions, axis=-1)
    units = replace(units, residuals=units.residuals / scale)
    directions, draw_scale = directions / lengths[..., None], scale * lengths
    magnitude = np.sqrt(np.vecdot(units.leverage, units.residuals**2))
    smallest_se = _compute_smallest_se(units, directions)
    needs_float64 = (magnitude > _MAX_CANCELLATION * smallest_se) | detect_dominant_residuals(units)
    can_iterate = dataset_count == 1 and not needs_float64[0] and not uses_buckets
    if can_iterate and is_iteration_faster(units, source):
        row_weights = Weights(scheme, units.unit_count, draw_count, stream.derive_child(0), p)
        theta = refit_iteratively(units.q[0], units.residuals[0], row_weights, smallest_se[0])
        if theta is not None:
            return Draws(directions.astype(np.float32) @ theta, draw_scale)
    if units.frequencies is not None:  # a weight is its frequency f plus a signal of only √f
        needs_float64 |= units.frequencies.max() > MAX_FLOAT32_FREQUENCY
        units = replace(units, q=units.single_q)
    out = np.empty((dataset_count, directions.shape[1], draw_count), np.float32)
    relative_error = 0.0
    if isinstance(source, PermutedWeights):
        order = source.sample_order()
        units, problem = units.reorder_units(order), problem.reorder_units(order)
    for group, full in source.assign_groups(groups):
        weights: Weights | BucketedWeights = full
        if shares is not None:
            bucketed = BucketedWeights(
                full, shares[group.start], MAX_BUCKETED_SHARE, caches[group.start], _index_scores(p)
            )
            if bucketed.is_reducing:
                weights, relative_error = bucketed, bucketed.relative_error
        arguments = (
            units.select_datasets(group),
            select_datasets(directions, group),
            weights,
            problem,
            group,
        )
        if not needs_float64[group].any():
            pivots = _refit_group(*arguments, out[group], tries_float32=True)
            if pivots.min() >= _EXTREME_ROW_PIVOT:
                continue
            needs_float64[group] = (pivots < _EXTREME_ROW_PIVOT).mean(axis=1) > 0.01
        if needs_float64[group].any():
            out = out.astype(np.float64, copy=False)
            pivots = _refit_group(*arguments, out[group], tries_float32=False)
        parts = weights.split_stack() if isinstance(weights, PermutedWeights) else [weights]
        for part, tile in zip(parts, split_into_tiles(len(pivots), len(pivots) // len(parts))):
            is_inexact = pivots[tile] < _MIN_FLOAT64_PIVOT
            for indices, rows in part.generate_rows(np.flatnonzero(is_inexact.any(axis=0))):
                for dataset, mask in enumerate(is_inexact[:, indices], group.start + tile.start):
                    if mask.any():
                        deviations = problem.compute_deviations(dataset, rows[mask])
                        out[dataset][:, indices[mask]] = deviations / draw_scale[dataset, :, None]
    return Draws(out, draw_scale, _select_tolerance(needs_float64), relative_error)


def _index_scores(p: int) -> Array:
    """Return the indices of the scores among the features, after the packed information."""
    return p * (p + 1) // 2 + np.arange(p)


def select_weights(
    units: Units, scheme: Scheme, draw_count: int, stream: Stream
) -> tuple[Weights, list[slice], bool]:
    """Return the weights, the groups of data sets that share a matrix, and whether to bucket."""
    dataset_count, p, unit_count = len(units.residuals), units.q.shape[1], units.unit_count
    feature_count = p * (p + 3) // 2
    weights = Weights(scheme, unit_count, draw_count, stream, feature_count, units.frequencies)
    prefers_permutation = (
        units.frequencies is None
        and unit_count <= _MAX_PERMUTED_UNITS
        and unit_count * draw_count <= _MAX_PERMUTED_WEIGHTS_PER_FEATURE * min(feature_count, 65)
    )
    if is_bucketed(weights, dataset_count, _index_scores(p)) and not prefers_permutation:
        return weights, split_into_tiles(dataset_count, 1), True
    max_size = min(DATASETS_PER_GROUP, 2**13 // feature_count)
    groups = split_into_tiles(dataset_count, max_size)
    group_size = -(-dataset_count // len(groups))
    weights = replace(weights, feature_count=feature_count * group_size)
    return permute_weights(weights, group_size), groups, False


def _compute_smallest_se(units: Units, directions: Array) -> Array:
    return np.asarray(np.sqrt(sum_squared_influence(units, directions, 0).min(axis=-1)))


def _select_tolerance(is_float64: Array) -> Array:
    return np.where(is_float64[:, None], FLOAT64_TOLERANCE, FLOAT32_TOLERANCE)


def _compute_scale(values: Array) -> Array:
    max_abs = np.abs(values).max(axis=-1, keepdims=True)
    return np.where(max_abs > 0, max_abs, 1)


def _refit_group(
    units: Units,
    directions: Array,
    weights: Weights | BucketedWeights,
    problem: RefitProblem,
    group: slice,
    out: Array,
    tries_float32: bool,
) -> Array:
    """Fill `out`, (B, K, D), and return each draw's smallest nonzero pivot, (B, D).

    Pivots of well-conditioned draw tiles are given as 1, and as (B, 1) if there are no others.
    """
    dataset_count, p = len(units.residuals), units.q.shape[1]
    # Counts have a fixed total, so an intercept's diagonal entry is 1 in every resample.
    has_unit_pivot = (
        isinstance(weights, PermutedWeights)
        and weights.scheme == "multinomial"
        and units.starts is None
        and p <= MAX_IN_PLACE_SIZE
        and np.ptp(units.q[:, 0]) < 1e-12
    )

    def compute_row_features(selected: Units, dtype: Any) -> Array:
        q = selected.q.swapaxes(0, 1).astype(dtype)
        values = np.empty((p * (p + 3) // 2, dataset_count, q.shape[-1]), dtype)
        compute_packed_products(q, out=values[:-p])
        np.multiply(q, selected.residuals.astype(dtype), out=values[-p:])
        return selected.sum_within_units(values[int(has_unit_pivot and dtype is np.float32) :])

    def compute_features(unit_tile: slice, dtype: Any) -> Array:
        selected = units.select_units(unit_tile)
        if selected.starts is None:
            return compute_row_features(selected, dtype)
        # A cluster has up to p rotated rows.
        subtiles = split_into_tiles(
            selected.unit_count, 2**22 // (p * (p + 3) // 2 * dataset_count * p)
        )
        return np.concatenate(
            [compute_row_features(selected.select_units(subtile), dtype) for subtile in subtiles],
            axis=-1,
        )

    def solve_normal_equations(
        compute_sums: Callable[[Any], Array],
    ) -> tuple[Array, tuple[Array, Array] | None]:
        """Return θ, (p, B·D), and unless all pivots are large, the smallest and the NaN mask."""
        if tries_float32:
            sums = compute_sums(np.float32)
            packed = sums.reshape(len(sums), -1)
            if (theta := solve_packed_systems(packed, p, _MIN_FLOAT32_PIVOT)) is not None:
                return theta, None
        packed = compute_sums(np.float64).reshape(p * (p + 3) // 2, -1)
        factors = Cholesky(unpack_triangle(packed, p))
        theta = factors.solve(packed[-p:])
        if factors.pivots.min() > _MIN_FLOAT32_PIVOT:
            return theta, None
        null_vectors = factors.compute_null_vectors()
        is_inestimable = factors.detect_inestimable(
            np.broadcast_to(directions, (*out.shape[:2], p)), null_vectors
        )
        pivots = np.where(factors.pivots > 1e-9, factors.pivots, 1).min(axis=0)
        pivots = pivots.reshape(dataset_count, -1)
        pivots[
            problem.detect_false_singularity(group, null_vectors.T.reshape(dataset_count, -1, p))
        ] = 0
        return theta, (pivots, is_inestimable)

    pivots, start = np.ones((dataset_count, 1), np.float32), 0
    for theta, checks in weights.map_sums(compute_features, solve_normal_equations):
        # `weights` can have extra draws.
        steps = theta.reshape(p, dataset_count, -1).swapaxes(0, 1)[..., : out.shape[-1] - start]
        count = steps.shape[-1]
        draw_tile = slice(start, start := start + count)
        np.matmul(directions.astype(steps.dtype), steps, out=out[..., draw_tile])
        if checks is not None:
            if pivots.shape[1] == 1:
                pivots = pivots.repeat(out.shape[-1], axis=1)
            pivots[:, draw_tile], is_inestimable = (array[..., :count] for array in checks)
            out[..., draw_tile][is_inestimable] = np.nan
    return pivots


def refit_residuals(
    influence: Array, residuals: Array, draw_count: int, stream: Stream, needs_float64: Array
) -> Draws:
    """Return the contrasts' deviations when `residuals`, (B, n), are drawn with replacement.

    Each vector of indices selects from r shifts of a random order of the residuals. As with
    `PermutedWeights`, those r draws have the exact distribution and are nearly independent.
    """
    dtype = np.float64 if needs_float64.any() else np.float32
    dataset_count, n = residuals.shape
    scale, lengths = _compute_scale(residuals), _compute_scale(influence)
    influence, groups = (
        (influence / lengths).astype(dtype),
        split_into_tiles(dataset_count, DATASETS_PER_GROUP),
    )
    counts = Weights("multinomial", n, draw_count, stream, 1)
    max_count = min(limit_order_count(counts, groups[0].stop), _MAX_RESIDUAL_ORDERS)
    order_count = 1 << max_count.bit_length() - 1
    order = stream.derive_child("order").create_generator().permutation(n)
    shuffled = (residuals / scale).astype(dtype)[:, np.resize(order, n + order_count - 1)]
    tables = np.ascontiguousarray(sliding_window_view(shuffled, order_count, axis=1))
    vector_count = -(-draw_count // order_count)
    out = np.zeros((dataset_count, influence.shape[1], vector_count * order_count), dtype)

    def resample_tile(job: tuple[slice, slice]) -> None:
        group, vectors = job
        rng = stream.derive_child(group.start, vectors.start).create_generator()
        size = vectors.stop - vectors.start
        draws = slice(vectors.start * order_count, vectors.stop * order_count)
        for rows in split_into_tiles(n, 2**18 // (size * order_count)):
            indices = sample_uniform_indices(rng, (rows.stop - rows.start) * size, n).astype(
                np.intp
            )
            for i in range(group.start, group.stop):
                resampled = (
                    tables[i].take(indices, axis=0, mode="wrap").reshape(-1, size * order_count)
                )
                out[i, :, draws] += influence[i % len(influence), :, rows] @ resampled

    vector_tiles = split_into_tiles(vector_count, max(128, 2**18 // n) // order_count)
    list(map_in_parallel(resample_tile, list(product(groups, vector_tiles))))
    return Draws(out[..., :draw_count], scale * lengths[..., 0], _select_tolerance(needs_float64))
