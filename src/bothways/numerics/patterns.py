"""Covariate patterns: the distinct rows of a design, whose likelihood needs only their sums."""

from dataclasses import dataclass

import numpy as np
lazy from scipy import sparse

from bothways.core.data import Array

_MAX_PATTERN_FRACTION = 0.75  # of the rows; with more patterns, merging saves too little


@dataclass(frozen=True)
class Patterns:
    """`rows`, (m,), has one row of each pattern, and `codes`, (n,), is each row's pattern.

    If rows are not merged, each is its own pattern, in the original order.
    """

    rows: Array
    codes: Array

    @classmethod
    def from_row_count(cls, row_count: int) -> Patterns:
        return cls(np.arange(row_count), np.arange(row_count))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_merged(self) -> bool:
        return len(self.rows) < len(self.codes)

    def select_columns(self, values: Array) -> Array:
        """Reduce `values`, (..., n), which are constant within patterns, to (..., m)."""
        return values.take(self.rows, axis=-1) if self.is_merged else values

    def sum_rows(self, values: Array) -> Array:
        """Sum `values`, (B, n), within patterns, and return (B, m)."""
        if not self.is_merged:
            return values
        bins = self.codes + len(self) * np.arange(len(values))[:, None]
        return np.bincount(bins.ravel(), values.ravel()).reshape(len(values), -1)

    def sum_products(self, values: Array, weights: Array) -> Array:
        """Sum `values`, (B, n), times `weights`, (n, D), within patterns, and return (m, B·D)."""
        count, values = len(values), values.astype(weights.dtype)
        if not self.is_merged:
            products = np.multiply(values.T[..., None], weights[:, None], order="C")
            return np.asarray(products.reshape(len(self), -1))
        rows, datasets = np.nonzero(values.T)
        starts = np.searchsorted(rows, np.arange(len(weights) + 1))
        matrix = sparse.csc_array(
            (values[datasets, rows], self.codes[rows] * count + datasets, starts),
            (len(self) * count, len(weights)),
        )
        return np.asarray(matrix @ weights).reshape(len(self), -1)


def find_patterns(x: Array, offset: Array | None = None) -> Patterns:
    """Return the patterns of `x`, (n, p), and `offset`, (n,)."""
    columns, n = [*x.T, *([] if offset is None else [offset])], len(x)
    # Equal rows have equal keys. A collision of other rows is detected below.
    keys = np.zeros(n)
    for index, column in enumerate(columns):
        keys += column * np.sin(index + 1.0)
    if np.count_nonzero(np.diff(np.sort(keys))) + 1 <= _MAX_PATTERN_FRACTION * n:
        _, rows, codes = np.unique(keys, return_index=True, return_inverse=True)
        if all(np.array_equal(column[rows][codes], column) for column in columns):
            return Patterns(rows, codes)
    return Patterns.from_row_count(n)
