"""A design as the G indicators of its largest factor plus d covariates, with p = G + d.

The indicators' block of a weighted Gram matrix is diagonal, so a factorization costs n·d² and
not n·p². Coordinates φ list the levels' intercepts and then the covariates' slopes.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
lazy from scipy import sparse

from bothways.core.data import Array
from bothways.numerics.cholesky import Cholesky, compute_packed_products, unpack_triangle
from bothways.numerics.patterns import Patterns

_MAX_FEATURES = 2**26
_MAX_DENSE_LEVELS = 20  # with more levels, a sparse product is faster than a GEMM


@dataclass(frozen=True)
class BlockFactors:
    """A `Factorization` in φ of N Gram matrices. A level without weight gets the solution 0.

    `totals`, (G, N), are the levels' weights, and `means`, (d, G, N), the covariates' weighted
    means. `within` factors the covariates' Gram matrix about those means, and is None if d = 0.
    """

    totals: Array
    inverse_totals: Array
    means: Array
    within: Cholesky | None

    @property
    def pivots(self) -> Array:
        return self.totals if self.within is None else np.vstack([self.totals, self.within.pivots])

    def _center_right_side(self, right: Array) -> tuple[Array, Array]:
        levels, covariates = right[: len(self.totals)], right[len(self.totals) :]
        return levels, covariates - np.einsum("dgn,g...n->d...n", self.means, levels)

    def solve_forward(self, right: Array) -> Array:
        levels, covariates = self._center_right_side(right)
        levels = np.einsum("gn,g...n->g...n", np.sqrt(self.inverse_totals), levels)
        slopes = covariates if self.within is None else self.within.solve_forward(covariates)
        return np.concatenate([levels, slopes])

    def solve(self, right: Array) -> Array:
        levels, covariates = self._center_right_side(right)
        slopes = covariates if self.within is None else self.within.solve(covariates)
        levels = np.einsum("gn,g...n->g...n", self.inverse_totals, levels)
        levels -= np.einsum("dgn,d...n->g...n", self.means, slopes)
        return np.concatenate([levels, slopes])


@dataclass(frozen=True)
class RotatedFactors:
    """The `Factorization` of `factors` in the coordinates θ = φ @ `to_basis`."""

    factors: BlockFactors
    to_basis: Array

    def solve_forward(self, right: Array) -> Array:
        return self.factors.solve_forward(_multiply_first_axis(self.to_basis, right))

    def solve(self, right: Array) -> Array:
        solution = self.factors.solve(_multiply_first_axis(self.to_basis, right))
        return _multiply_first_axis(self.to_basis.T, solution)


def _multiply_first_axis(matrix: Array, values: Array) -> Array:
    return np.asarray(matrix @ values.reshape(len(values), -1)).reshape(values.shape)


@dataclass(frozen=True)
class FactorDesign:
    """`columns`, (p, n), are the indicators, then orthonormal covariates centered in each level.

    `codes`, (n,), is each row's level. An intercept alone is one level, and a design without one
    has none. θ = φ @ `to_basis` and φ = θ @ `from_basis`, for θ in the orthonormal basis.
    `level_features`, ((1 + d)·G, n), and `products` give a Gram matrix from the weights.
    `all_indicators`, (H, n), are the indicators, then those of the other factors' levels. They
    equal `level_directions` @ `columns`.
    """

    level_count: int
    codes: Array
    columns: Array
    to_basis: Array
    from_basis: Array
    level_features: Any
    products: Array
    all_indicators: Array
    level_directions: Array

    @property
    def indicators(self) -> Array:
        return self.columns[: self.level_count]

    @property
    def covariates(self) -> Array:
        return self.columns[self.level_count :]

    def convert_dtype(self, dtype: Any) -> Self:
        names = "columns", "level_features", "products", "all_indicators"
        return replace(self, **{n: getattr(self, n).astype(dtype, copy=False) for n in names})

    def factor_gram(self, weights: Array, penalty: Array | None = None) -> BlockFactors:
        """Factor columns diag(weights) columnsᵀ for `weights`, (N, n).

        `penalty` is added to the covariates' block, and is packed as `products` is.
        """
        d = len(self.covariates)
        sums = (self.level_features @ weights.T).reshape(1 + d, self.level_count, len(weights))
        inverse_totals = (sums[0] > 0) / (sums[0] + np.finfo(sums.dtype).tiny)
        means = sums[1:] * inverse_totals
        packed = self.products @ weights.T
        triangle = unpack_triangle(packed if penalty is None else packed + penalty, d)
        for j, column in enumerate(triangle):
            column -= np.einsum("dgn,gn->dn", means[j:], sums[1 + j])
        within = Cholesky(triangle, 1e-22, 1e-12) if d else None
        return BlockFactors(sums[0], inverse_totals, means, within)

    def compute_slope_variances(self, factors: BlockFactors) -> Array:
        """Return the variance of each row's η about its level's weighted mean, (n, N)."""
        if factors.within is None:
            return np.zeros((len(self.codes), factors.totals.shape[1]))
        centered = self.covariates[..., None] - factors.means.take(self.codes, axis=1)
        whitened = factors.within.solve_forward(centered)
        return np.asarray(np.einsum("dnb,dnb->nb", whitened, whitened))


def _find_factors(x: Array) -> list[Array]:
    """Return each run of consecutive, disjoint 0/1 columns of `x`, (n, p), as (levels, n).

    The longest run is first, and there is at least one. The rows that a run omits are its first
    level.
    """
    is_one = x.T == 1
    runs, is_covered = [list[int]()], np.zeros(len(x), bool)
    for j in np.flatnonzero((is_one | (x.T == 0)).all(axis=1) & ~is_one.all(axis=1)):
        if (is_covered & is_one[j]).any():
            runs, is_covered = [*runs, []], np.zeros(len(x), bool)
        runs[-1].append(int(j))
        is_covered |= is_one[j]
    factors = [
        np.vstack([~is_one[run].any(axis=0), is_one[run]])
        for run in sorted(runs, key=len, reverse=True)
    ]
    return [levels[levels.any(axis=1)] for levels in factors]


def build_factor_design(
    x: Array, q: Array, min_levels: int = 0, patterns: Patterns | None = None
) -> FactorDesign | None:
    """Split the design `x`, (n, p), whose orthonormal basis is `q`, (p, n).

    Return None if it has fewer than `min_levels` levels, or if its features would be too large.
    With `patterns`, the result has one row for each.
    """
    factors = _find_factors(x)
    if len(factors[0]) < min_levels:
        return None
    indicators = np.vstack(factors, dtype=float)
    directions, level_count = indicators @ q.T, len(factors[0])
    if patterns is not None:
        q, indicators = patterns.select_columns(q), patterns.select_columns(indicators)
    codes = indicators[:level_count].argmax(axis=0)
    if np.abs(directions[:level_count] @ q - indicators[:level_count]).max() > 1e-10:
        indicators, directions, level_count = indicators[:0], directions[:0], 0  # no intercept
    (p, n), coordinates, all_indicators = q.shape, directions[:level_count], indicators
    indicators, d = indicators[:level_count], p - level_count
    feature_count = (1 + d) * (d // 2 + min(level_count, _MAX_DENSE_LEVELS))
    if level_count < min_levels or feature_count * n > _MAX_FEATURES:
        return None
    complement = np.linalg.qr(coordinates.T, mode="complete").Q[:, level_count:].T
    covariates, to_basis = complement @ q, np.vstack([coordinates, complement])
    from_basis = to_basis.T / np.vecdot(to_basis, to_basis)  # its rows are orthogonal
    values = np.vstack([np.ones(n), covariates])
    if level_count <= _MAX_DENSE_LEVELS:
        level_features = (values[:, None] * indicators).reshape(-1, n)
    else:
        rows = codes + level_count * np.arange(1 + d)[:, None]
        level_features = sparse.csr_array(
            (values.ravel(), (rows.ravel(), np.tile(np.arange(n), 1 + d)))
        )
    return FactorDesign(
        level_count,
        codes,
        np.vstack([indicators, covariates]),
        to_basis,
        from_basis,
        level_features,
        compute_packed_products(covariates),
        all_indicators,
        directions @ from_basis,
    )
