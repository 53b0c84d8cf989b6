"""Restricted maximum likelihood (REML) for one random intercept, without an n × n matrix.

With λ = τ²/σ², generalized least squares is least squares on the deviations from the group means,
and on each group's mean with the weight n_g·a_g, where a_g = 1/(1 + n_g λ). Only the second part
depends on λ. Both parts are sums of squares, so nothing cancels at any λ.

Shapes: B data sets, n rows, G groups, p coefficients, K contrasts and L values of λ.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bothways.core.data import Array
from bothways.core.threads import split_into_tiles
from bothways.numerics.least_squares import combine_basis_vectors, project_onto_basis
from bothways.numerics.roots import find_root

_MIN_WITHIN_FRACTION = 1e-14  # a direction with less variance within groups is group-level
_SEARCH_GRID = np.linspace(0, 1, 25) ** 2


@dataclass(frozen=True)
class Grouping:
    """The `codes` of the rows' groups, and the rows' `weights` or None, each (n,)."""

    codes: Array
    weights: Array | None

    @cached_property
    def sizes(self) -> Array:
        """Each group's total weight, (G,)."""
        return np.bincount(self.codes, self.weights).astype(float)

    @cached_property
    def _loadings(self) -> Array:
        """Each row's element of its group's unit vector."""
        weights = 1 if self.weights is None else self.weights
        return np.asarray(np.sqrt(weights / self.sizes[self.codes]))

    def project_rows(self, values: Array) -> Array:
        """Return √n_g times the group means, (..., G), of `values`, (..., n), scaled by √weight."""
        count, group_count = values.size // len(self.codes), len(self.sizes)
        indices = self.codes + group_count * np.arange(count)[:, None]
        sums = np.bincount(indices.ravel(), (values * self._loadings).ravel())
        return sums.reshape(*values.shape[:-1], group_count)

    def subtract_projections(self, values: Array, projections: Array) -> Array:
        """Subtract from `values` the rows that `project_rows` maps to `projections`."""
        rows = projections.take(self.codes, axis=-1)
        rows *= self._loadings
        return np.asarray(np.subtract(values, rows, out=rows))


class ConditionalFit(NamedTuple):
    """Generalized least squares at L values of λ. Each array starts with the axes (B, L).

    The estimate `coordinates` has the covariance σ²·factor·factorᵀ. `log_determinant` is that of
    the errors' covariance times the normal matrix. `residuals` are those of the between rows.
    """

    coordinates: Array
    factor: Array
    sum_of_squares: Array
    log_determinant: Array
    residuals: Array

    def split_by_ratio(self) -> list[ConditionalFit]:
        """Return L fits, each at one value of λ."""
        indices = range(self.sum_of_squares.shape[1])
        return [ConditionalFit(*(array[:, index, None] for array in self)) for index in indices]


@dataclass(frozen=True)
class GroupedProblem:
    """The sufficient statistics of a batch, in coordinates that diagonalize the within part.

    The sum of squares at θ is `within_sum_of_squares` + Σ `within`·θ² + Σ a·(y − x·θ)². `x`,
    (B, m, p), and `y`, (B, m), are the between rows, whose group sizes are `row_sizes`, (m,).
    The coefficients are `origin` + `to_coefficients`·θ. `df` is n − p.
    """

    within: Array
    within_sum_of_squares: Array
    x: Array
    y: Array
    origin: Array
    to_coefficients: Array
    row_sizes: Array
    sizes: Array  # the distinct group sizes
    size_counts: Array
    df: float

    def __len__(self) -> int:
        return len(self.y)

    def select_datasets(self, index: Array | slice) -> GroupedProblem:
        names = ("within", "within_sum_of_squares", "x", "y", "origin", "to_coefficients")
        arrays: Any = {name: getattr(self, name)[index] for name in names}
        return replace(self, **arrays)

    @property
    def mean_size(self) -> float:
        return float(self.sizes @ self.size_counts / self.size_counts.sum())

    @property
    def between_df(self) -> Array:
        """The number of groups minus that of the group-level terms, (B,)."""
        return np.asarray(self.size_counts.sum() - (self.within == 0).sum(axis=1))

    @property
    def max_log_inflation(self) -> Array:
        """An upper bound on the REML estimate of log(1 + n̄λ), (B,)."""
        ratio = np.vecdot(self.y, self.y) / self.sizes[0] * self.df / self.within_sum_of_squares
        return np.asarray(np.log1p(self.mean_size * ratio) + 1)

    def convert_to_ratio(self, log_inflation: Array) -> Array:
        """Return λ for s = log(1 + n̄λ), the scale of the search and of the flat prior."""
        return np.asarray(np.expm1(log_inflation) / self.mean_size)

    def fit_conditional(self, ratio: Array) -> ConditionalFit:
        """Fit at the variance ratios λ in `ratio`, (B, L)."""
        weights = 1 / (1 + ratio[..., None] * self.row_sizes)
        x, y, p = self.x[:, None], self.y[:, None], self.x.shape[2]
        weighted = x.mT * weights[:, :, None]
        normal_matrix = weighted @ x
        normal_matrix[..., range(p), range(p)] += self.within[:, None]
        upper = np.linalg.cholesky(normal_matrix, upper=True)
        factor = np.linalg.inv(upper)
        theta = np.matvec(factor, np.vecmat(np.matvec(weighted, y), factor))
        residuals = y - theta @ self.x.mT
        sum_of_squares = np.vecdot(weights, residuals**2) + np.matvec(theta**2, self.within)
        log_determinant = np.log1p(ratio[..., None] * self.sizes) @ self.size_counts
        log_determinant += 2 * np.log(np.linalg.diagonal(upper)).sum(axis=-1)
        sum_of_squares += self.within_sum_of_squares[:, None]
        return ConditionalFit(theta, factor, sum_of_squares, log_determinant, residuals)

    def split_ratios(self, ratio: Array) -> list[Array]:
        """Split the columns of `ratio` so that each `fit_conditional` needs bounded memory."""
        tiles = split_into_tiles(ratio.shape[1], max(1, 2**20 // self.x.size))
        return [ratio[:, tile] for tile in tiles]

    def get_deviance(self, fit: ConditionalFit) -> Array:
        """Return −2 log restricted likelihood, maximized over σ, up to a constant."""
        return np.asarray(fit.log_determinant + self.df * np.log(fit.sum_of_squares))

    def compute_profile(self, ratio: Array) -> tuple[Array, Array]:
        """Return the deviance and the REML estimate of σ at `ratio`, each (B, L)."""
        fits = map(self.fit_conditional, self.split_ratios(ratio))
        parts = [(self.get_deviance(fit), fit.sum_of_squares) for fit in fits]
        deviance, sum_of_squares = np.concatenate(parts, axis=-1)
        return deviance, np.sqrt(sum_of_squares / self.df)


def build_grouped_problem(
    grouping: Grouping, q: Array, residuals: Array, origin: Array, to_coefficients: Array, df: float
) -> GroupedProblem:
    """Reduce a least-squares fit with the basis `q`, `residuals` and the coefficients `origin`."""
    x, y = grouping.project_rows(q), grouping.project_rows(residuals)
    within_x = grouping.subtract_projections(q, x)
    within_y = grouping.subtract_projections(residuals, y)
    within, axes = np.linalg.eigh(within_x @ within_x.mT)
    within[within < _MIN_WITHIN_FRACTION] = 0
    moments = np.vecmat(project_onto_basis(within_x, within_y), axes)
    theta = np.matvec(axes, moments / np.where(within > 0, within, np.inf))
    within_y -= combine_basis_vectors(within_x, theta)
    y -= combine_basis_vectors(x, theta)

    def broadcast_batch(array: Array) -> Array:
        return np.broadcast_to(array, (len(y), *array.shape[1:]))

    rows = np.concatenate([broadcast_batch(x.mT @ axes), y[..., None]], axis=2)
    sizes, size_counts = np.unique(grouping.sizes, return_counts=True)
    rows, row_sizes = _compress_rows(rows, grouping.sizes, sizes[size_counts > 2 * rows.shape[2]])
    return GroupedProblem(
        broadcast_batch(within),
        np.vecdot(within_y, within_y),
        np.ascontiguousarray(rows[..., :-1]),
        np.ascontiguousarray(rows[..., -1]),
        origin + np.matvec(to_coefficients, theta),
        broadcast_batch(to_coefficients @ axes),
        row_sizes,
        sizes,
        size_counts.astype(float),
        df,
    )


def _compress_rows(rows: Array, sizes: Array, common_sizes: Array) -> tuple[Array, Array]:
    """Replace the rows of each of `common_sizes` by p + 1 rows with the same cross products."""
    is_kept = ~np.isin(sizes, common_sizes)
    blocks = [np.linalg.qr(rows[:, sizes == size], mode="r") for size in common_sizes]
    row_sizes = np.concatenate([sizes[is_kept], common_sizes.repeat(rows.shape[2])])
    return np.concatenate([rows[:, is_kept], *blocks], axis=1), row_sizes


class RemlFit:
    """The restricted likelihood's derivatives at one `ratio` λ for each data set, (B,).

    In whitened coordinates the normal matrix is I. With b = n·a and the whitened between rows u,
    its derivatives in λ are −T₁ and 2T₂, where T_k = Σ bᵏ·uuᵀ.
    """

    def __init__(self, problem: GroupedProblem, ratio: Array) -> None:
        fit = problem.fit_conditional(ratio[:, None])
        self.problem, self.ratio, self.factor = problem, ratio, fit.factor[:, 0]
        self.sigma = np.sqrt(fit.sum_of_squares[:, 0] / problem.df)
        weights = 1 / (1 + ratio[:, None] * problem.row_sizes)
        self._b = weights * problem.row_sizes
        self._group_b = problem.sizes / (1 + ratio[:, None] * problem.sizes)
        self._u = np.sqrt(weights)[..., None] * problem.x @ self.factor
        self._e = fit.residuals[:, 0] * np.sqrt(weights / fit.sum_of_squares)
        leverage = np.vecdot(self._u, self._u)
        self._trace = self._group_b @ problem.size_counts - np.vecdot(self._b, leverage)
        self._decay = np.vecdot(self._b, self._e**2)  # −∂ log(sum of squares)/∂λ
        self.deviance_gradient = self._trace - problem.df * self._decay

    @cached_property
    def _moments(self) -> tuple[Array, Array, Array]:
        """T₁, T₂ and tr (PZZᵀ)², where P is REML's projection and Z the groups' indicators."""
        scaled = self._b[..., None] * self._u
        t1, t2 = scaled.mT @ self._u, scaled.mT @ scaled
        trace = self._group_b**2 @ self.problem.size_counts - 2 * np.linalg.trace(t2)
        return t1, t2, trace + (t1**2).sum(axis=(1, 2))

    def _whiten_contrasts(self, contrasts: Array) -> tuple[Array, Array]:
        """Return the unit directions, (B, K, p), and ∂ log(variance)/∂λ at a fixed σ, (B, K)."""
        directions = contrasts @ self.problem.to_coefficients @ self.factor
        directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
        return directions, np.vecdot(directions @ self._moments[0], directions)

    def compute_satterthwaite_df(self, contrasts: Array) -> Array:
        """Return 2/Var(log variance), (B, K), from the observed Hessian; n − p where λ = 0."""
        df, scores = self.problem.df, self._b * self._e
        explained = np.vecmat(scores, self._u)
        curvature = 2 * (np.vecdot(scores, scores) - np.vecdot(explained, explained))
        hessian = df * (curvature - self._decay**2) - self._moments[2]
        slopes = self._whiten_contrasts(contrasts)[1] - self._decay[:, None]
        return np.asarray(
            1 / (1 / df + slopes**2 / np.where(self.ratio > 0, hessian, np.inf)[:, None])
        )

    def compute_kenward_roger(self, contrasts: Array) -> tuple[Array, Array]:
        """Return the factor on each variance, and the df, (B, K), from the expected Hessian."""
        df, (t1, t2, trace_of_square) = self.problem.df, self._moments
        hessian = (trace_of_square - self._trace**2 / df)[:, None]
        directions, slopes = self._whiten_contrasts(contrasts)
        inflation = 1 + 4 * np.vecdot(directions @ (t2 - t1 @ t1), directions) / hessian
        return inflation, 1 / (1 / df + (slopes - self._trace[:, None] / df) ** 2 / hessian)


def fit_reml(problem: GroupedProblem) -> RemlFit:
    """Minimize the deviance over λ ≥ 0. A grid comes first, since it can have several minima."""
    grid = problem.max_log_inflation[:, None] * _SEARCH_GRID
    deviance = problem.compute_profile(problem.convert_to_ratio(grid))[0]
    indices, best = np.arange(len(problem)), deviance.argmin(axis=1)

    def compute_gradient(log_inflation: Array, index: Array) -> Array:
        fit = RemlFit(problem.select_datasets(index), problem.convert_to_ratio(log_inflation))
        return np.asarray(fit.deviance_gradient * np.exp(log_inflation))

    start = grid[indices, best]
    step = np.where(compute_gradient(start, indices) < 0, 1, -1)
    neighbor = grid[indices, np.clip(best + step, 0, len(_SEARCH_GRID) - 1)]
    with np.errstate(divide="ignore"):  # at λ = 0 the bracket is one point
        root = find_root(compute_gradient, start, neighbor, indices, tolerance=1e-11)
    return RemlFit(problem, problem.convert_to_ratio(root))
