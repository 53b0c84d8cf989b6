"""Batched Cholesky solves of N small positive semi-definite systems, along the last axis."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from bothways.core.data import Array

# For a few large systems, one LAPACK call costs less than a NumPy call for each column.
_MIN_LAPACK_SIZE = 6
_MAX_LAPACK_SYSTEMS = 16
_MAX_LAPACK_ELEMENTS = 2**13
# Elimination in place makes p³/3 passes over the systems, and `Cholesky` p³/4 and more of order p².
MAX_IN_PLACE_SIZE = 8


class Cholesky:
    """The factors L Lᵀ of N matrices, from their lower triangles: `columns[j]` is (p − j, N).

    A column is dropped if its pivot is at most `absolute_tolerance` plus `relative_tolerance`
    times its diagonal entry, so `solve` applies a generalized inverse. The defaults assume
    matrices near the identity.
    """

    def __init__(
        self,
        columns: Sequence[Array],
        absolute_tolerance: float = 1e-9,
        relative_tolerance: float = 0,
    ) -> None:
        p, system_count = columns[0].shape
        self._matrices: Array | None = None
        if p >= _MIN_LAPACK_SIZE and system_count <= _MAX_LAPACK_SYSTEMS:
            self._factor_by_lapack(columns, absolute_tolerance, relative_tolerance)
        if self._matrices is None:
            self._factor_by_columns(columns, absolute_tolerance, relative_tolerance)

    def _factor_by_lapack(
        self, columns: Sequence[Array], absolute_tolerance: float, relative_tolerance: float
    ) -> None:
        """Set `_matrices` to L, (N, p, p), unless a column has to be dropped."""
        p, system_count = columns[0].shape
        matrices = np.zeros((p, p, system_count), columns[0].dtype)
        for j, column in enumerate(columns):
            matrices[j, j:] = column
        with suppress(np.linalg.LinAlgError):
            lower = np.linalg.cholesky(matrices.T)
            diagonal = np.diagonal(lower, axis1=1, axis2=2).T
            self.pivots = diagonal**2
            if (
                self.pivots > absolute_tolerance + relative_tolerance * matrices.diagonal().T
            ).all():
                self._matrices, self._inverse_diagonal = lower, 1 / diagonal
                self._lower = lower.transpose(1, 2, 0)

    def _factor_by_columns(
        self, columns: Sequence[Array], absolute_tolerance: float, relative_tolerance: float
    ) -> None:
        p, system_count = columns[0].shape
        self._lower = lower = np.empty((p, p, system_count), columns[0].dtype)
        self.pivots = lower.reshape(p * p, system_count)[:: p + 1]  # stored on L's diagonal
        self._inverse_diagonal = np.empty((p, system_count), lower.dtype)
        for j, column in enumerate(columns):
            schur_column, inverse = column, self._inverse_diagonal[j]
            if j:
                schur_column = _sum_products(
                    lower[j:, :j].swapaxes(0, 1), lower[j, :j], lower[j:, j]
                )
                np.subtract(column, schur_column, out=schur_column)
            else:
                self.pivots[0] = column[0]
            min_pivot = (
                absolute_tolerance + relative_tolerance * np.abs(column[0])
                if relative_tolerance
                else absolute_tolerance
            )
            pivot = schur_column[0]
            if (is_dropped := pivot <= min_pivot).any():
                pivot = np.where(is_dropped, np.inf, pivot)
            np.divide(1, np.sqrt(pivot, out=inverse), out=inverse)
            np.multiply(schur_column[1:], inverse, out=lower[j + 1 :, j])

    def solve_forward(self, right_side: Array) -> Array:
        """Return L⁻¹ `right_side`, which has the shape (p, ..., N)."""
        if self._matrices is not None and right_side.size <= _MAX_LAPACK_ELEMENTS:
            return _solve_upper(self._matrices[:, ::-1, ::-1], right_side[::-1])[::-1]
        x = np.empty(right_side.shape, right_side.dtype)
        for j, row in enumerate(right_side):
            if j:
                products = _sum_products(x[:j], self._lower[j, :j], x[j])
                row = np.subtract(row, products, out=products)
            np.multiply(row, self._inverse_diagonal[j], out=x[j])
        return x

    def solve(self, right_side: Array) -> Array:
        """Return (L Lᵀ)⁻¹ `right_side`, with 0 for dropped columns."""
        return self._solve_backward(self.solve_forward(right_side))

    def compute_null_vectors(self) -> Array:
        """Return a generic vector of each null space, (p, N): unit length, or 0 at full rank."""
        generic_values = (2 + np.sin(np.arange(len(self.pivots)) + 1.0))[:, None]
        null_vectors = self._solve_backward(
            np.zeros(self.pivots.shape), (self._inverse_diagonal == 0) * generic_values
        )
        return np.asarray(null_vectors / np.maximum(np.linalg.norm(null_vectors, axis=0), 1))

    def detect_inestimable(self, directions: Array, null_vectors: Array | None = None) -> Array:
        """Return a (B, K, D) mask of `directions`, (B, K, p), outside the column space; N = B·D.

        A direction is estimable if it is orthogonal to the null space, which one generic null
        vector suffices to test. `null_vectors` reuses the result of `compute_null_vectors`.
        """
        p, system_count = self.pivots.shape
        if self._inverse_diagonal.all():
            return np.zeros((*directions.shape[:2], system_count // len(directions)), bool)
        null_vectors = self.compute_null_vectors() if null_vectors is None else null_vectors
        unit_directions = directions / np.linalg.norm(directions, axis=-1, keepdims=True)
        return np.asarray(
            np.abs(
                unit_directions @ null_vectors.reshape(p, len(unit_directions), -1).swapaxes(0, 1)
            )
            > 1e-6
        )

    def _solve_backward(self, x: Array, free_values: Array | None = None) -> Array:
        if self._matrices is not None and x.size <= _MAX_LAPACK_ELEMENTS and free_values is None:
            return _solve_upper(self._matrices.mT, x)
        for j in reversed(range(len(x))):
            if j + 1 < len(x):
                x[j] -= _sum_products(x[j + 1 :], self._lower[j + 1 :, j])
            x[j] *= self._inverse_diagonal[j]
            if free_values is not None:
                x[j] += free_values[j]
        return x


def solve_packed_systems(packed: Array, p: int, min_pivot: float) -> Array | None:
    """Return the solutions, (p, N), or None unless every pivot exceeds `min_pivot`.

    `packed` holds the lower triangles and then the right sides. It may be overwritten. Up to
    `MAX_IN_PLACE_SIZE`, it may omit its first row, which is then 1.
    """
    x = packed[-p:]
    if p > MAX_IN_PLACE_SIZE:
        factors = Cholesky(unpack_triangle(packed, p))
        return factors.solve(x) if factors.pivots.min() > min_pivot else None
    omitted_count, buffer = p * (p + 3) // 2 - len(packed), np.empty_like(x)
    first_size = p - omitted_count
    columns = [packed[:first_size], *unpack_triangle(packed[first_size:], p - 1)]
    for j, column in enumerate(columns):
        subdiagonal = multipliers = column
        if j >= omitted_count:
            if not column[0].min() > min_pivot:
                return None
            subdiagonal, multipliers = column[1:], column[1:] / column[0]
        for i, multiplier in enumerate(multipliers):
            columns[j + 1 + i] -= np.multiply(subdiagonal[i:], multiplier, out=buffer[j + 1 + i :])
        x[j + 1 :] -= np.multiply(multipliers, x[j], out=buffer[j + 1 :])
    for j in reversed(range(p)):
        if j + 1 < p:
            x[j] -= _sum_products(x[j + 1 :], columns[j][j + 1 - p :], buffer[0])
        if j >= omitted_count:
            x[j] /= columns[j][0]
    return x


def _sum_products(values: Array, factors: Array, out: Array | None = None) -> Array:
    """Return Σ values[k]·factors[k], for `values`, (k, ..., N), and `factors`, (k, N)."""
    if len(factors) == 1:  # einsum would first fill its result with zeros
        return np.asarray(np.multiply(values[0], factors[0], out=out))
    return np.asarray(np.einsum("k...n,kn->...n", values, factors, out=out, casting="same_kind"))


def _solve_upper(upper: Array, right_side: Array) -> Array:
    """Solve triangular systems, (N, p, p), for (p, ..., N). Their LU factors need no pivoting."""
    stacked = right_side.reshape(len(right_side), -1, len(upper)).transpose(2, 0, 1)
    return np.asarray(np.linalg.solve(upper, stacked).transpose(1, 2, 0).reshape(right_side.shape))


def compute_packed_products(q: Array, out: Array | None = None) -> Array:
    """Return q[i]·q[j] for all i ≥ j, in column order: (p, ...) gives (p(p + 1)/2, ...).

    Their weighted sums over the rows are the lower triangle of q diag(weights) qᵀ.
    """
    p = len(q)
    packed = np.empty((p * (p + 1) // 2, *q.shape[1:]), q.dtype) if out is None else out
    for j, column in enumerate(unpack_triangle(packed, p)):
        np.multiply(q[j:], q[j], out=column)
    return packed


def unpack_triangle(packed: Array, p: int) -> list[Array]:
    """Split a lower triangle from `compute_packed_products` into its p columns."""
    starts = [j * p - j * (j - 1) // 2 for j in range(p + 1)]
    return [packed[starts[j] : starts[j + 1]] for j in range(p)]


def extract_lower_triangle(matrices: Array) -> list[Array]:
    """Return the columns of the lower triangles of `matrices`, (N, p, p)."""
    return [matrices[:, j:, j].T for j in range(matrices.shape[1])]
