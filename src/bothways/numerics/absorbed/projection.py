"""The projection onto the dummies of several factors.

The largest factor's whitened dummies U are orthonormal after scaling. With D the other factors'
whitened dummies and C = UᵀD, the columns of (D − UC)T complete the basis, where T whitens the
small matrix DᵀD − CᵀC. Its null space holds the redundant and disconnected levels.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
lazy from scipy import sparse

from bothways.core.data import Array
from bothways.core.threads import split_into_tiles

MAX_TILE_ELEMENTS = 2**21
MAX_DENSE_RATIO = 8  # of the elements of C to its nonzeros, for C to be stored densely
_RANK_TOLERANCE = 1e-11  # for the eigenvalues of DᵀD − CᵀC, which are at most the factor count


class Factors:
    """`levels`, (n,), holds the largest factor's codes, and `columns`, (n, F), the others' dummies.

    `level_count` and `column_count` are their numbers of levels.
    """

    def __init__(self, codes: Sequence[Array]) -> None:
        self.levels, *others = sorted(codes, key=lambda factor: -factor.max())
        self.level_count, self.column_count = int(self.levels.max()) + 1, 0
        self.columns = np.empty((len(self.levels), len(others)), np.intp)
        for index, factor in enumerate(others):
            self.columns[:, index] = factor + self.column_count
            self.column_count += int(factor.max()) + 1


def is_nested_in(levels: Array, groups: Array) -> bool:
    """Return whether each of `levels` lies within one of `groups`. Both are (n,) codes from 0."""
    group_by_level = np.empty(levels.max() + 1, groups.dtype)
    group_by_level[levels] = groups
    return bool((group_by_level[levels] == groups).all())


def build_row_matrix(values: Array, columns: Array, column_count: int) -> sparse.csr_array:
    """Return the sparse matrix whose row i has `values[i]` in `columns[i]`."""
    starts = np.arange(len(values) + 1) * values[0].size
    return sparse.csr_array((values.ravel(), columns.ravel(), starts), (len(values), column_count))


def invert_roots(squares: Array) -> Array:
    """Return 1/√`squares`, and 0 where `squares` is 0."""
    return np.asarray(1 / np.sqrt(np.where(squares > 0, squares, np.inf)))


class Projection:
    """The weighted least-squares fit of `factors`. A row with a weight of 0 is ignored.

    `level_values`, (n,), and `dummy_values`, (n, F), are the nonzero entries of U and D.
    `cross_products` is C, and `whitening` is T.
    """

    def __init__(self, factors: Factors, weights: Array) -> None:
        self.factors, self.roots = factors, np.sqrt(weights)
        levels, columns, column_count = factors.levels, factors.columns, factors.column_count
        self._level_scales = invert_roots(np.bincount(levels, weights))
        column_totals = np.bincount(columns.ravel(), weights.repeat(columns.shape[1]), column_count)
        self._column_scales = invert_roots(column_totals)
        self.level_values = self.roots * self._level_scales[levels]
        self.dummy_values = self.roots[:, None] * self._column_scales[columns]
        self._level_matrix = build_row_matrix(self.level_values, levels, factors.level_count)
        self._dummy_matrix = build_row_matrix(self.dummy_values, columns, column_count)
        cross_products = self._level_matrix.T.tocsr() @ self._dummy_matrix
        if factors.level_count * column_count <= MAX_DENSE_RATIO * max(cross_products.nnz, 2**15):
            cross_products = cross_products.toarray()
        self.cross_products = cross_products
        gram = (
            np.diag(np.sign(column_totals))
            if columns.shape[1] < 2
            else (self._dummy_matrix.T @ self._dummy_matrix).toarray()
        )
        eigenvalues, vectors = np.linalg.eigh(gram - cross_products.T @ cross_products)
        is_kept = eigenvalues > _RANK_TOLERANCE
        self.whitening = vectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self._level_scales) + self.whitening.shape[1])

    def fit_effects(self, whitened: Array) -> Array:
        """Return each row's sum of fitted effects, not whitened, for `whitened`, (k, n)."""
        level_sums = self._level_matrix.T @ whitened.T
        sums = self._dummy_matrix.T @ whitened.T - self.cross_products.T @ level_sums
        effects = self.whitening @ (self.whitening.T @ sums)
        level_effects = (level_sums - self.cross_products @ effects).T * self._level_scales
        fitted = level_effects.take(self.factors.levels, axis=1)
        for columns in self.factors.columns.T:
            fitted += (effects.T * self._column_scales).take(columns, axis=1)
        return np.asarray(fitted)

    def remove_effects(self, values: Array) -> Array:
        """Return the residuals of `values`, (k, n). Neither is whitened.

        The second pass removes the error that the first leaves in the span of the dummies.
        """
        for _ in range(2):
            values = values - self.fit_effects(values * self.roots)
        return values

    def build_basis(self, rows: slice = slice(None)) -> Array:
        """Return `rows` of (D − UC)T."""
        level_part = self._level_matrix[rows] @ self._whitened_cross_products
        return np.asarray(self._dummy_matrix[rows] @ self.whitening - level_part)

    @cached_property
    def _whitened_cross_products(self) -> Array:
        return np.asarray(self.cross_products @ self.whitening)

    @cached_property
    def leverage(self) -> Array:
        """The diagonal of the projection, (n,)."""
        tile_size = MAX_TILE_ELEMENTS // max(self.factors.column_count, 1)
        tiles = map(self.build_basis, split_into_tiles(len(self.roots), tile_size))
        return np.asarray(self.level_values**2 + np.hstack([np.vecdot(q, q) for q in tiles]))
