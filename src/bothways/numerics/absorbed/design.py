"""Sandwich variances whose hat matrix H includes absorbed effects.

H = UUᵀ + QQᵀ, where U is sparse and Q holds the other factors' basis and the terms' basis. The
scores of a vector v are each unit's sums of vU and of vQ. No block of H is ever formed.
"""

from collections.abc import Sequence
from copy import copy
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from bothways.core.data import Array
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.numerics.absorbed.lanczos import SpectralFunction, apply_matrix_functions
from bothways.numerics.absorbed.projection import MAX_TILE_ELEMENTS, Projection, is_nested_in
from bothways.numerics.units import compute_inverse_power, rank_clusters

_ROWS_PER_TILE = 2**16
# A unit whose scores are this many times the trace would cancel in the trace of the square.
_MAX_CANCELLATION = 1e3

compute_inverse_root = partial(compute_inverse_power, power=0.5)
_is_zero = partial(np.greater_equal, 1e-10)


class Partition:
    """The independent units: clusters sorted by size, or rows with optional `frequencies`.

    `order` sorts the rows by unit and then by level of the largest factor, and `boundaries` holds
    each unit's first index in `order`, followed by n.
    """

    def __init__(self, levels: Array, cluster: Array | None, frequencies: Array | None) -> None:
        self.has_clusters = cluster is not None
        self.frequencies = None if self.has_clusters else frequencies
        ranks = np.arange(len(levels)) if cluster is None else rank_clusters(cluster)
        self.unit_indices = ranks.astype(np.intp, copy=False)
        self.order = np.argsort(self.unit_indices * (levels.max() + 1) + levels, kind="stable")
        self.boundaries = np.append(0, np.bincount(self.unit_indices).cumsum())
        self.unit_count = len(self.boundaries) - 1

    def sum_within_units(self, values: Array) -> Array:
        """Sum the last axis of `values` within units."""
        if not self.has_clusters:
            return values
        ordered = values.take(self.order, axis=-1)
        return np.asarray(np.add.reduceat(ordered, self.boundaries[:-1], axis=-1))


class _Tile:
    """Consecutive `units` and their `rows`. A cell is a unit's rows in one level of U."""

    def __init__(self, design: AbsorbedDesign, units: slice) -> None:
        projection, partition = design.projection, design.partition
        boundaries = partition.boundaries[units.start : units.stop + 1]
        self.projection, self.units = projection, units
        self.rows = rows = partition.order[boundaries[0] : boundaries[-1]]
        self.starts, self.sizes = boundaries[:-1] - boundaries[0], np.diff(boundaries)
        self.q, self.level_values = design.q[:, rows], projection.level_values[rows]
        self.dummy_values = projection.dummy_values[rows]
        unit_indices = partition.unit_indices[rows] - units.start
        factors = projection.factors
        self.dummy_indices = unit_indices[:, None] * factors.column_count + factors.columns[rows]
        levels = factors.levels[rows]
        is_first = np.diff(unit_indices * factors.level_count + levels, prepend=-1) != 0
        self.cell_starts = np.flatnonzero(is_first)
        self.cell_sizes = np.diff(self.cell_starts, append=len(rows))
        self.cell_units, self.cell_levels = unit_indices[is_first], levels[is_first]
        first_cells = np.searchsorted(self.cell_units, np.arange(len(boundaries)))
        self._cell_pattern = sparse.csr_array(
            (np.ones(len(self.cell_levels)), self.cell_levels, first_cells),
            (len(self.starts), factors.level_count),
        )

    def compute_scores(self, vector: Array) -> tuple[sparse.csr_array, Array]:
        """Return the scores in U, (units, levels), and in Q, (units, rank)."""
        projection, unit_count = self.projection, len(self.starts)
        factors = projection.factors
        level_scores = copy(self._cell_pattern)  # much faster than the validating constructor
        level_scores.data = np.add.reduceat(vector * self.level_values, self.cell_starts)
        values, indices = (self.dummy_values * vector[:, None]).ravel(), self.dummy_indices.ravel()
        shape = unit_count, factors.column_count
        dummy_sums: Any
        if sparse.issparse(projection.cross_products):  # a unit then involves few of the columns
            dummy_sums = sparse.csr_array((values, np.divmod(indices, shape[1])), shape)
        else:
            dummy_sums = np.bincount(indices, values, shape[0] * shape[1]).reshape(shape)
        scores = (dummy_sums - level_scores @ projection.cross_products) @ projection.whitening
        term_scores = np.add.reduceat(self.q * vector, self.starts, axis=1).T
        return level_scores, np.hstack([scores, term_scores])

    def multiply_complement(self, vector: Array, restriction: Array | None = None) -> Array:
        """Return (I − H_gg + a_g a_gᵀ) v_g for each unit g, where a is `restriction` or 0."""
        level_scores, scores = self.compute_scores(vector)
        whitening, cross_products = self.projection.whitening, self.projection.cross_products
        effects = scores[:, : -len(self.q)] @ whitening.T
        cell_effects = level_scores.data
        for cells in split_into_tiles(len(cell_effects), MAX_TILE_ELEMENTS // (len(whitening) + 1)):
            products = cross_products[self.cell_levels[cells]] * effects[self.cell_units[cells]]
            cell_effects[cells] -= products.sum(axis=1)
        result = vector - cell_effects.repeat(self.cell_sizes) * self.level_values
        result -= np.einsum("nf,nf->n", effects.take(self.dummy_indices), self.dummy_values)
        term_scores = scores[:, -len(self.q) :].T.repeat(self.sizes, axis=1)
        result -= np.einsum("pn,pn->n", term_scores, self.q)
        if restriction is not None:
            sums = np.add.reduceat(restriction * vector, self.starts)
            result += sums.repeat(self.sizes) * restriction
        return np.asarray(result)


class AdjustedInfluence(NamedTuple):
    """Each unit's (I − H_gg)^−power a_g for the influence a of K contrasts: `by_power` is (K, n).

    `singular_share` and `nearly_singular_share`, (K, units), are the shares of ‖a‖² on
    eigenvalues of I − H_gg that are 0 and below 1e-6.
    """

    by_power: dict[float, Array]
    singular_share: Array
    nearly_singular_share: Array


class AbsorbedDesign:
    """One whitened design: the effects' `projection`, and the terms' orthonormal `q`, (p, n)."""

    def __init__(self, projection: Projection, q: Array, partition: Partition) -> None:
        self.projection, self.q, self.partition = projection, q, partition

    @cached_property
    def is_nested(self) -> bool:
        """Whether each level of U lies in one unit, so that residuals have no scores in U."""
        partition, levels = self.partition, self.projection.factors.levels
        return partition.has_clusters and is_nested_in(levels, partition.unit_indices)

    @cached_property
    def leverage(self) -> Array:
        return np.asarray(self.projection.leverage + np.einsum("pn,pn->n", self.q, self.q))

    @cached_property
    def _frequencies(self) -> Array:
        frequencies = self.partition.frequencies
        return np.ones(self.partition.unit_count) if frequencies is None else frequencies

    @cached_property
    def _tiles(self) -> list[_Tile]:
        unit_count, column_count = self.partition.unit_count, self.projection.factors.column_count
        tile_size = min(
            MAX_TILE_ELEMENTS // (column_count + len(self.q)),
            _ROWS_PER_TILE * unit_count // self.q.shape[1],
        )
        return [_Tile(self, units) for units in split_into_tiles(unit_count, tile_size)]

    def apply_functions(
        self, vector: Array, functions: Sequence[SpectralFunction], restriction: Array | None = None
    ) -> Array:
        """Return f(I − H_gg + a_g a_gᵀ) v_g for each of `functions`; a is `restriction` or 0."""
        if not self.partition.has_clusters:
            leverage = self.leverage if restriction is None else self.leverage - restriction**2
            return np.array([f(1 - leverage / self._frequencies) * vector for f in functions])
        result = np.empty((len(functions), len(vector)))

        def fill_tile(tile: _Tile) -> None:
            selected = None if restriction is None else restriction[tile.rows]
            multiply = partial(tile.multiply_complement, restriction=selected)
            result[:, tile.rows] = apply_matrix_functions(
                multiply, vector[tile.rows], tile.starts, functions
            )

        list(map_in_parallel(fill_tile, self._tiles))
        return result

    def adjust_influence(self, influence: Array) -> AdjustedInfluence:
        functions: list[SpectralFunction] = [
            compute_inverse_root,
            partial(compute_inverse_power, power=1),
            _is_zero,
            partial(np.greater_equal, 1e-6),
        ]
        adjusted = np.empty((2, *influence.shape))
        shares = np.empty((2, len(influence), self.partition.unit_count))
        for index, vector in enumerate(influence):
            results = self.apply_functions(vector, functions)
            adjusted[:, index] = results[:2]
            shares[:, index] = self.partition.sum_within_units(results[2:] * vector)
            shares[:, index] /= vector @ vector
        return AdjustedInfluence({0: influence, 0.5: adjusted[0], 1: adjusted[1]}, *shares)

    def is_determined_by(self, influence: Array, row_mask: Array) -> bool:
        """Return whether most of ‖`influence`‖² is in fitted values that are 0 outside `row_mask`.

        Those span the null space of the block of I − H for `row_mask`.
        """
        selected, threshold = influence * row_mask, (0.5 + 1e-6) * influence @ influence
        if not selected @ selected > threshold:
            return False
        partition = Partition(self.projection.factors.levels, 1 * (row_mask != row_mask[0]), None)
        design = AbsorbedDesign(self.projection, self.q, partition)
        return bool(design.apply_functions(selected, [_is_zero])[0] @ selected > threshold)

    def compute_scores(self, vector: Array) -> tuple[sparse.csr_array, Array]:
        """Return the scores of `vector`, (n,), in U and in Q, with one row for each unit."""
        level_scores, scores = zip(*(t.compute_scores(vector[t.rows]) for t in self._tiles))
        return _stack_rows(level_scores), np.vstack(scores)

    def compute_moments(self, adjusted: Array) -> tuple[float, float]:
        """Return tr L and tr L² for L_gh = adjusted_gᵀ (I − H)_gh adjusted_h.

        With V the scores, L = diag(w) − VVᵀ, and ‖VVᵀ‖ = ‖VᵀV‖ needs no units × units matrix.
        The difference cancels for a unit with leverage near 1, so its row is computed directly.
        """
        partition, frequencies = self.partition, self._frequencies
        explained, gram_norm = self._summarize_scores(adjusted)
        diagonal = partition.sum_within_units(adjusted**2) - explained
        is_direct = explained > _MAX_CANCELLATION * max(diagonal.sum(), 0)
        off_diagonal = 0.0
        if is_direct.any() and diagonal.sum() > 0:
            for unit in np.flatnonzero(is_direct):
                projected = self._remove_projection(adjusted * (partition.unit_indices == unit))
                row = partition.sum_within_units(projected * adjusted)
                diagonal[unit], row[unit] = projected @ projected, 0
                off_diagonal += row**2 @ ((2 - is_direct) / frequencies)
            explained, gram_norm = self._summarize_scores(
                adjusted * ~is_direct[partition.unit_indices]
            )
        off_diagonal += gram_norm - (explained**2 / frequencies).sum()
        return diagonal.sum(), (diagonal**2 / frequencies).sum() + off_diagonal

    def _remove_projection(self, vector: Array) -> Array:
        for _ in range(2):
            effects = self.projection.fit_effects(vector[None])[0]
            vector = vector - effects * self.projection.roots - self.q @ vector @ self.q
        return vector

    def _summarize_scores(self, vector: Array) -> tuple[Array, float]:
        """Return the squared norms of the rows of the scores V, and that of VᵀV."""
        if self.partition.frequencies is not None:
            vector = vector / np.sqrt(self.partition.frequencies)
        squared_norms, level_parts = np.empty(self.partition.unit_count), []
        gram: Any = 0.0
        cross_gram: Any = 0.0
        for tile in self._tiles:
            level_scores, scores = tile.compute_scores(vector[tile.rows])
            squared_norms[tile.units] = np.einsum("gr,gr->g", scores, scores)
            gram += scores.T @ scores
            if not self.is_nested:
                level_parts.append(level_scores)
                cross_gram += level_scores.T @ scores
        gram_norm = np.sum(gram**2) + 2 * np.sum(cross_gram**2)
        if level_parts:
            level_scores = _stack_rows(level_parts)
            squared_norms += level_scores.power(2).sum(axis=1)
            gram_norm += _compute_gram_norm(level_scores)
        return squared_norms, float(gram_norm)


def _stack_rows(blocks: Sequence[sparse.csr_array]) -> sparse.csr_array:
    return blocks[0] if len(blocks) == 1 else sparse.vstack(blocks, format="csr")


def _compute_gram_norm(matrix: sparse.csr_array) -> float:
    """Return ‖MMᵀ‖² = ‖MᵀM‖², from the product with fewer operations, in tiles of rows."""
    transposed = matrix.T.tocsr()
    costs = [np.sum(np.diff(each.indptr).astype(float) ** 2) for each in (transposed, matrix)]
    left, right = (matrix, transposed) if costs[0] < costs[1] else (transposed, matrix)
    tile_size = int(4 * MAX_TILE_ELEMENTS * left.shape[0] / (min(costs) + 1))
    tiles = split_into_tiles(left.shape[0], tile_size)
    return float(sum(np.sum((left[rows] @ right).data ** 2) for rows in tiles))
