"""Least squares in an orthonormal basis, which all regression methods share."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bothways.core.data import Array
from bothways.core.threads import map_in_parallel, split_into_tiles

# A column is dependent if its basis vector magnifies the columns' rounding error by this factor.
# NIST's Filip data set, which has full rank, reaches about 5e9.
_MAX_MAGNIFICATION = 1e13


@dataclass(frozen=True)
class Basis:
    """An orthonormal basis `q`, (B, p, n), of the design, with x @ to_coefficients = qᵀ.

    `to_coefficients`, (B, p, p), maps coordinates θ to coefficients. `is_dependent`, (B, p), marks
    columns that are linear combinations of earlier ones. `intercept_index` is the index of the
    column of ones. `column_scales`, (B, p), bounds each column's absolute values. `amplification`,
    (B, p, p), maps θ to the coefficients of the centered columns scaled to unit norm.
    """

    q: Array
    to_coefficients: Array
    is_dependent: Array
    intercept_index: int | None
    column_scales: Array
    amplification: Array

    @cached_property
    def leverage(self) -> Array:
        """Each row's leverage, (B, n)."""
        return np.asarray(np.einsum("bpn,bpn->bn", self.q, self.q))


def build_orthonormal_basis(x: Array) -> Basis:
    """Return the basis of `x`, (B, n, p). Centering and scaling first preserves precision."""
    dataset_count, n, p = x.shape
    columns = np.empty((dataset_count, p, n))
    tiles = split_into_tiles(n, max(2**18 // p, 4096))

    def copy_tile(rows: slice) -> tuple[Array, Array, Array]:
        tile = columns[..., rows]
        tile[...] = x[:, rows].mT
        return tile.min(axis=-1), tile.max(axis=-1), tile.sum(axis=-1)

    minima, maxima, sums = np.stack([*map_in_parallel(copy_tile, tiles)], axis=1)
    minimum, maximum = minima.min(axis=0), maxima.max(axis=0)
    constant_columns = np.flatnonzero(((minimum == 1) & (maximum == 1)).all(axis=0))
    intercept = int(constant_columns[0]) if len(constant_columns) else None
    # Powers of two divide without rounding.
    scale = np.exp2(np.frexp(np.maximum(maximum, -minimum))[1].astype(float))
    centering, means = np.tile(np.eye(p), (dataset_count, 1, 1)), np.zeros((dataset_count, p))
    if intercept is not None:
        means = sums.sum(axis=0) / scale / n
        means[:, intercept] = 0
        centering[:, intercept] -= means * scale[:, intercept, None]

    def standardize_tile(rows: slice) -> Array:
        tile = columns[..., rows] / scale[..., None]  # np.dot needs a contiguous tile
        tile -= means[..., None]
        columns[..., rows] = tile
        return _compute_cross_products(tile)

    cross_products = np.sum([*map_in_parallel(standardize_tile, tiles)], axis=0)
    norms = np.sqrt(np.diagonal(cross_products, axis1=1, axis2=2) + n * means**2)
    r = _orthonormalize_columns(columns, cross_products, tiles)
    pivots = np.diagonal(r, axis1=1, axis2=2)
    is_zero_pivot = pivots <= norms / _MAX_MAGNIFICATION
    r[:, range(p), range(p)] = np.where(is_zero_pivot, 1, pivots)
    r_inverse = np.linalg.inv(r)
    inverse = centering @ r_inverse
    magnification = (norms[:, None] @ np.abs(inverse))[:, 0]
    dependent = is_zero_pivot | ~(magnification < _MAX_MAGNIFICATION)
    amplification = np.linalg.norm(r, axis=1)[..., None] * r_inverse
    return Basis(columns, inverse / scale[..., None], dependent, intercept, scale, amplification)


def _compute_cross_products(values: Array) -> Array:
    """Return `values` @ `values`ᵀ. Unlike @, np.dot releases the GIL even for a small result."""
    return np.asarray(
        np.dot(values[0], values[0].T)[None] if len(values) == 1 else values @ values.mT
    )


def _orthonormalize_columns(columns: Array, cross_products: Array, tiles: list[slice]) -> Array:
    """Overwrite `columns` with q, and return r with a positive diagonal: `columns` was rᵀq.

    Cholesky QR is ten times faster than Householder QR but squares the condition number, so it is
    used only for well-conditioned columns.
    """
    norms = np.sqrt(np.diagonal(cross_products, axis1=1, axis2=2))
    with suppress(np.linalg.LinAlgError):
        lower = np.linalg.cholesky(cross_products)
        inverse = np.linalg.inv(lower)
        if np.linalg.norm(inverse * norms[:, None], axis=-1).max() < 20:

            def transform_tile(rows: slice) -> None:
                columns[..., rows] = inverse @ columns[..., rows]

            list(map_in_parallel(transform_tile, tiles))
            return lower.mT
    q, r = np.linalg.qr(columns.mT)
    signs = np.where(np.diagonal(r, axis1=1, axis2=2) < 0, -1.0, 1.0)[..., None]
    np.multiply(q.mT, signs, out=columns)
    return np.asarray(r * signs)


@dataclass(frozen=True)
class LinearFit:
    """A least-squares fit.

    `coefficients` is (B, p), in the data's units, and `residuals` is (B, n). `coordinates`, (B,
    p), is the fit of the centered response in `basis`. `df` is the residual degrees of freedom.
    """

    basis: Basis
    coefficients: Array
    residuals: Array
    coordinates: Array
    df: int

    @cached_property
    def sigma(self) -> Array:
        """The residual standard deviation, (B, 1)."""
        return np.asarray(np.sqrt(np.vecdot(self.residuals, self.residuals) / self.df))[:, None]


def fit_least_squares(basis: Basis, y: Array, row_count: float | None = None) -> LinearFit:
    """Fit `y`, (B, n), which represents `row_count` rows, by default n.

    Residuals are set to 0 if all of them are within rounding error.
    """
    mean = y.mean(axis=1, keepdims=True) * (basis.intercept_index is not None)
    centered = y - mean
    theta = project_onto_basis(basis.q, centered)
    residuals = np.subtract(centered, combine_basis_vectors(basis.q, theta), out=centered)
    coefficients = project_onto_basis(basis.to_coefficients, theta)
    if basis.intercept_index is not None:
        coefficients[:, basis.intercept_index] += mean[:, 0]
    y_magnitude = np.abs(y).max(axis=1)
    cancellation_error = np.minimum(
        1e-15 * np.vecdot(np.abs(coefficients), basis.column_scales), 1e-10 * y_magnitude
    )
    residuals[
        np.abs(residuals).max(axis=1) <= np.maximum(1e-14 * y_magnitude, cancellation_error)
    ] = 0
    df = int(row_count or y.shape[1]) - basis.q.shape[1]
    return LinearFit(basis, coefficients, residuals, theta, df)


def project_onto_basis(q: Array, values: Array) -> Array:
    """Return q @ values for each data set: (B, p, n) and (B, n) give (B, p)."""
    return np.asarray(np.dot(values, q[0].T) if len(q) == 1 else (q @ values[..., None])[..., 0])


def combine_basis_vectors(q: Array, theta: Array) -> Array:
    """Return θ @ q for each data set: (B, p, n) and (B, p) give (B, n)."""
    return project_onto_basis(q.mT, theta)


def compute_gram_matrix(q: Array, weights: Array) -> Array:
    """Return q diag(weights) qᵀ, (B, p, p), for `weights` ≥ 0, in cache-sized tiles of rows."""
    p, n = q.shape[1:]
    if len(q) == 1 and len(weights) > p and p * p * n <= 2**20:
        return np.asarray(weights @ (q[0, :, None] * q).reshape(-1, n).T).reshape(-1, p, p)
    total = np.zeros((max(len(q), len(weights)), p, p))
    for rows in split_into_tiles(n, max(1024, 2**16 // p)):
        total += _compute_cross_products(q[..., rows] * np.sqrt(weights[:, None, rows]))
    return total


def solve_weighted_step(q: Array, weights: Array, residuals: Array) -> Array:
    """Return the change in θ that minimizes Σ weights·residuals², with a ridge of 1e-14."""
    normal_matrix = compute_gram_matrix(q, weights) + 1e-14 * np.eye(q.shape[1])
    return np.linalg.solve(normal_matrix, project_onto_basis(q, weights * residuals)[..., None])[
        ..., 0
    ]
