"""How the terms beyond an expansion's first ones are summed: by tensors, and by a sample of rows.

A unit's weight multiplies those terms only if they are large. In the other, pooled, units the
weights average out, and are replaced by their expected values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.numerics.row_samples import (
    MIN_EXPANDED_ROWS,
    MIN_SAMPLE_SIZE,
    TOLERANCES,
    RowSample,
    compute_inclusion_probabilities,
    sample_rows,
)
from bothways.numerics.weights import Weights

_MIN_DRAWS = 100  # with fewer draws, the check costs about as much as it saves
_POOLING_TOLERANCES = 0.007, 0.007, 0.003  # in standard errors, for each of `TOLERANCES`
_ROW_COST = 2  # of a sampled row, relative to a row of an exact refit
_MAX_POOLED_SHARE = 0.1  # a resample can omit all clusters that inform some contrast
_MAX_TENSOR_SIZE = {3: 2**18, 4: 2**16}  # by degree; each element costs a pass over the rows
_MAX_TOTAL_SIZE = 2**21  # of all clusters' tensors


@dataclass(frozen=True)
class Resampling:
    """The `weights` of the units of `row_count` rows: the rows, or their `cluster` codes."""

    weights: Weights
    cluster: Array | None
    row_count: int

    @property
    def is_large(self) -> bool:
        return self.row_count >= MIN_EXPANDED_ROWS and self.weights.draw_count >= _MIN_DRAWS

    @cached_property
    def copies(self) -> Array:
        frequencies = self.weights.frequencies
        return np.ones(self.row_count) if frequencies is None else frequencies

    def sum_by_unit(self, values: Array) -> Array:
        """Sum the last axis of `values`, (k, n), within units."""
        if self.cluster is None:
            return values
        return np.stack([np.bincount(self.cluster, row) for row in values])

    def get_unit_indices(self, rows: Array) -> Array:
        return rows if self.cluster is None else np.asarray(self.cluster[rows])

    @cached_property
    def _cluster_rows(self) -> tuple[Array, Array]:
        """The rows in the order of their clusters, and each cluster's start, (clusters + 1,)."""
        assert self.cluster is not None
        return self.cluster.argsort(kind="stable"), np.r_[0, np.bincount(self.cluster).cumsum()]

    def sum_features(self, compute: Callable[[Any], Array], size: int, units: slice) -> Array:
        """Return the (size, units) sums of the features that `compute(rows)` returns."""
        if self.cluster is None:
            return compute(units)
        order, starts = self._cluster_rows
        rows = order[starts[units.start] : starts[units.stop]]
        sums = np.zeros((size, units.stop - units.start))
        for tile in split_into_tiles(len(rows), max(2**18 // size, 256)):
            codes, firsts = np.unique(self.cluster[rows[tile]], return_index=True)
            sums[:, codes - units.start] += np.add.reduceat(compute(rows[tile]), firsts, axis=1)
        return sums


@dataclass(frozen=True)
class RemainderPlan:
    """The log likelihood's terms up to `degree` are summed over all rows, the rest over `sample`.

    `is_weighted`, (units,), marks the units that are not pooled.
    """

    resampling: Resampling
    sample: RowSample
    degree: int
    is_weighted: Array

    @cached_property
    def sample_units(self) -> Array:
        return self.resampling.get_unit_indices(self.sample.rows)

    @cached_property
    def has_own_weight(self) -> Array:
        """An (m,) mask of the sampled rows whose remainder is multiplied by their unit's weight."""
        is_exact = self.sample.is_exact[self.sample.rows]
        return np.asarray(is_exact | self.is_weighted[self.sample_units])

    @cached_property
    def tensor_units(self) -> Array:
        """The indices of the clusters that have their own tensors. A weighted row is exact."""
        has_tensors = self.degree > 2 and self.resampling.cluster is not None
        return np.flatnonzero(self.is_weighted & has_tensors)

    def sum_tensors(self, compute_factors: Callable[[Array], tuple[Array, Array]]) -> Array:
        """Return the sum over all rows of an outer product, less the sample's estimate of it.

        `compute_factors(rows)` returns (a, rows) and (b, rows). The result is (1 + `tensor_units`,
        a, b), with the pooled units first.
        """
        resampling, group_count = self.resampling, 1 + len(self.tensor_units)
        deficits = resampling.copies.astype(float)
        deficits[self.sample.rows] *= 1 - self.sample.factors
        unit_groups = np.zeros(len(self.is_weighted), np.min_scalar_type(group_count))
        unit_groups[self.tensor_units] = np.arange(1, group_count)
        groups = unit_groups[resampling.get_unit_indices(np.arange(resampling.row_count))]
        order = groups.argsort(kind="stable")

        def sum_tile(tile: slice) -> tuple[Array, list[Array]]:
            rows = order[tile]
            left, right = compute_factors(rows)
            left = left * deficits[rows]
            codes, starts = np.unique(groups[rows], return_index=True)
            parts = map(slice, starts, [*starts[1:], None])
            return codes, [left[:, part] @ right[:, part].T for part in parts]

        shape = [len(factor) for factor in compute_factors(order[:1])]
        tensors = np.zeros((group_count, *shape))
        tiles = split_into_tiles(len(order), max(2**17 // sum(shape), 1024))
        for codes, sums in map_in_parallel(sum_tile, tiles):
            tensors[codes] += sums
        return tensors


def weight_tensors(tensors: Array, weights: Array) -> Array:
    """Combine `sum_tensors` under `weights`, (D, `tensor_units`), as (D or 1, a, b)."""
    if len(tensors) == 1:
        return tensors
    return np.tensordot(np.insert(weights, 0, 1, axis=1), tensors, 1)


def _count_tensor_elements(p: int, degree: int) -> int:
    """Return the size of the tensor of a log likelihood's terms from the cubic to `degree`."""
    pair_count = p * (p + 1) // 2
    return pair_count * (p + pair_count * (degree > 3))


def _select_weighted_units(effects: Array, tolerance: float) -> Array:
    """Return a mask of the fewest units such that the others' `effects` have a small norm."""
    ordered = np.sort(effects)
    pooled_count = np.searchsorted(np.cumsum(ordered**2), tolerance**2)
    return np.asarray(~(effects < np.append(ordered, np.inf)[pooled_count]))


def _select_degree(magnitudes: Array, tolerance: float, p: int, tensor_count: int) -> int:
    """Return the lowest degree that the smallest sample serves, or else the highest affordable."""
    for degree, values in enumerate(magnitudes[:-1], 2):
        max_size = min(_MAX_TENSOR_SIZE[degree + 1], _MAX_TOTAL_SIZE // tensor_count)
        sampling_error = values[values < 1].sum() / np.sqrt(MIN_SAMPLE_SIZE)
        if sampling_error < tolerance or _count_tensor_elements(p, degree + 1) > max_size:
            return degree
    return len(magnitudes) + 1


def generate_plans(
    resampling: Resampling, magnitudes: Array, shares: Array, p: int
) -> Iterator[RemainderPlan]:
    """Yield ever more accurate plans for `p` coefficients, while they save work.

    `magnitudes`, (3, n), are those of `generate_row_samples` for the degrees 2, 3 and 4. `shares`,
    (units,), bounds each unit's share of any contrast's variance or information.
    """
    has_clusters, stream = resampling.cluster is not None, resampling.weights.stream
    # The root mean square error, in standard errors, that pooling each unit adds to a draw.
    effects = np.where(np.isfinite(magnitudes[0]), magnitudes[0], 0)
    effects = resampling.sum_by_unit(effects[None] / np.sqrt(np.maximum(resampling.copies, 1)))[0]
    for attempt, (tolerance, pooling_tolerance) in enumerate(zip(TOLERANCES, _POOLING_TOLERANCES)):
        is_weighted = _select_weighted_units(effects, pooling_tolerance)
        is_weighted |= has_clusters & (shares > _MAX_POOLED_SHARE)
        degree = _select_degree(magnitudes, tolerance, p, 1 + has_clusters * int(is_weighted.sum()))
        probabilities = compute_inclusion_probabilities(magnitudes[degree - 2], attempt)
        probabilities += 0 if has_clusters else is_weighted
        if (
            sample := sample_rows(np.minimum(probabilities, 1), attempt, stream, _ROW_COST)
        ) is None:
            return
        yield RemainderPlan(resampling, sample, degree, is_weighted)
