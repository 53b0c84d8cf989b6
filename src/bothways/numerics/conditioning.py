"""Scaling and factorization for stiff models: extreme values, large counts or near separation.

An orthonormal basis mixes an extreme row's rounding error into every other row, and a Gram matrix
squares the condition number. Stiff models keep the original columns and use QR factorizations.
"""

from dataclasses import dataclass

import numpy as np

from bothways.core.data import Array

LARGE_COUNT = 1e7  # trials in one row
_MIN_RCOND = 1e-26  # a QR factorization has three correct digits here


def detect_extreme_values(x: Array) -> Array:
    """Return which designs, (B, n, p), have a column whose range is 1e4 times its typical range.

    The typical range is the median gap between distinct values times the number of gaps.
    """
    columns = np.sort(np.ascontiguousarray(x.mT))
    gaps = np.diff(columns)
    gap_count = np.count_nonzero(gaps, axis=2)
    threshold = (columns[..., -1] - columns[..., 0]) / (1e4 * np.maximum(gap_count, 1))
    small_count = np.count_nonzero((gaps > 0) & (gaps < threshold[..., None]), axis=2)
    return np.asarray((2 * small_count >= np.maximum(gap_count, 1)).any(axis=1))


def standardize_columns(x: Array, intercept: int | None) -> tuple[Array, Array]:
    """Center `x`, (B, n, p), on its medians, and scale by the median nonzero absolute deviation.

    Returns the columns, (B, p, n), and the matrices that map their coefficients to those of `x`.
    """
    count, n, p = x.shape
    to_terms, centers = np.tile(np.eye(p), (count, 1, 1)), np.zeros((count, p))
    if intercept is not None:
        centers = np.sort(x, axis=1)[:, (n - 1) // 2] * (np.arange(p) != intercept)
        to_terms[:, intercept] -= centers
    columns = np.ascontiguousarray(x.mT - centers[..., None])
    median_index = n - 1 - np.count_nonzero(columns, axis=2, keepdims=True) // 2
    deviations = np.take_along_axis(np.sort(np.abs(columns)), median_index, axis=2)
    scales = np.ldexp(1.0, np.frexp(deviations)[1])  # powers of two divide without rounding
    return columns / scales, to_terms / scales.mT


@dataclass(frozen=True)
class InverseFactor:
    """A `Factorization` from L⁻¹, (N, p, p)."""

    inverse: Array

    def solve_forward(self, right: Array) -> Array:
        return np.asarray(np.einsum("nij,j...n->i...n", self.inverse, right))

    def solve(self, right: Array) -> Array:
        return np.asarray(np.einsum("nij,i...n->j...n", self.inverse, self.solve_forward(right)))


def factor_by_qr(*blocks: Array) -> tuple[InverseFactor, Array]:
    """Factor AᵀA, where A stacks `blocks`, each (N or 1, m, p), and estimate its `rcond`.

    The factors are NaN where rounding error would dominate them.
    """
    count, p = max(map(len, blocks)), blocks[0].shape[2]
    rows = np.hstack([np.broadcast_to(block, (count, *block.shape[1:])) for block in blocks])
    upper = np.linalg.qr(rows, mode="r")
    pivots = np.diagonal(upper, axis1=1, axis2=2) ** 2
    rcond = (pivots / np.vecdot(upper, upper, axis=1)).min(axis=1)
    is_valid = (rcond > _MIN_RCOND)[:, None, None]
    inverse = np.linalg.inv(np.where(is_valid, upper, np.eye(p))).mT
    return InverseFactor(np.where(is_valid, inverse, np.nan)), rcond
