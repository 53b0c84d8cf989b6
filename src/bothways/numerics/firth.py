"""Firth's penalized logistic likelihood: the log likelihood plus ½·log det of the information."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.numerics.cholesky import Cholesky, extract_lower_triangle
from bothways.numerics.conditioning import InverseFactor
from bothways.numerics.factor_design import FactorDesign, RotatedFactors
from bothways.numerics.least_squares import (
    combine_basis_vectors,
    compute_gram_matrix,
    project_onto_basis,
)
from bothways.numerics.logistic import LogisticModel, LogisticRows
from bothways.numerics.newton import (
    Evaluation,
    maximize_from_starts,
    maximize_objective,
    whiten_vectors,
)
from bothways.numerics.profile import Modes

FEW_RESTARTS = 5
MIN_FACTOR_LEVELS = 3  # a `FactorDesign` also shows when a separated level needs no restarts


@dataclass(frozen=True)
class _PreconditionedFactor:
    """A `Factorization` of L M Lᵀ, from L⁻¹ and the factors of M."""

    outer: InverseFactor
    inner: Cholesky

    def solve_forward(self, right: Array) -> Array:
        return self.inner.solve_forward(self.outer.solve_forward(right))

    def solve(self, right: Array) -> Array:
        return InverseFactor(self.outer.inverse.mT).solve_forward(
            self.inner.solve(self.outer.solve_forward(right))
        )


@dataclass(frozen=True)
class FirthObjective:
    """The penalty is not concave: separation or high leverage can give several local maxima.

    `design` is that of a regular `model` whose data sets share one design. A `surrogate` of one
    data set's objective screens the starts of a search for other maxima.
    """

    model: LogisticModel
    design: FactorDesign | None = None
    surrogate: FirthObjective | None = None

    def __len__(self) -> int:
        return len(self.model)

    @property
    def is_stiff(self) -> bool:
        return self.model.is_stiff

    @property
    def design_size(self) -> int:
        if self.design is None:
            return self.model.design_size
        return self.design.covariates.size + len(self.design.codes)

    def select_datasets(self, index: Array) -> Self:
        return type(self)(self.model.select_datasets(index), self.design, self.surrogate)

    def measure_step(self, theta: Array, step: Array) -> tuple[Array, Array]:
        return self.model.measure_step(theta, step)

    def generate_starts(self, theta: Array, count: int, constraint: Array | None = None) -> Array:
        """Return `count` starts of each of two kinds. Each finds maxima that the other misses."""
        generators = self._perturb_points, self._maximize_components
        return np.hstack([generate(theta, count, constraint) for generate in generators])

    def screen_starts(self, starts: Array, constraint: Array) -> Array:
        """Return the surrogate's distinct maxima from `starts`, (N, M, p), padded with NaN."""
        if self.surrogate is None:
            return starts
        surrogate = self.surrogate.select_datasets(np.zeros(len(starts), np.intp))
        points, values = maximize_from_starts(
            surrogate, starts, constraint, tolerance=1e-7, min_gain=1e-9, max_iterations=150
        )
        has_failed = np.isinf(values)
        points[has_failed] = starts[has_failed]
        is_equal = np.abs(values[:, :, None] - values[:, None]) < 1e-5
        points[np.triu(is_equal, 1).any(axis=1)] = np.nan
        return points

    def _perturb_points(self, theta: Array, count: int, constraint: Array | None) -> Array:
        """Return quasi-random points, (N, count, p), 3 to 12 standard errors from `theta`."""
        p, curvature = theta.shape[1], self.evaluate(theta).curvature
        uniforms = _generate_quasi_random(count, p + 1)
        offsets = special.ndtri(uniforms[:, 1:])
        offsets *= (3 + 9 * uniforms[:, :1]) / np.linalg.norm(offsets, axis=1, keepdims=True)
        offsets = offsets @ whiten_vectors(curvature, np.eye(p)[None], len(theta)).mT
        if constraint is not None:
            tangent = curvature.solve(constraint.T).T
            tangent /= np.vecdot(constraint, tangent)[:, None]
            offsets -= np.matvec(offsets, constraint)[..., None] * tangent[:, None]
        return np.asarray(theta[:, None] + offsets)

    def _maximize_components(self, theta: Array, count: int, constraint: Array | None) -> Array:
        """Maximize `count` log-concave components of the objective, and return (N, count, p).

        By the Cauchy-Binet formula, exp(2·objective) is a sum over sets of p rows. Each term is
        the squared likelihood with half an event and half a non-event added to those rows. The
        leverages under widely dispersed weights select such a set, and it has full rank.
        """
        n, index = self.model.q.shape[2], np.repeat(np.arange(len(theta)), count)
        ranks = np.abs(combine_basis_vectors(self.model.q, theta)).argsort().argsort()
        exponentials = -np.log(_generate_quasi_random(count, n))[:, ranks].swapaxes(0, 1)
        # Rows with small |η| cost the least likelihood, so they get the largest weights.
        priority = (1 + ranks[:, None] / theta.shape[1]) ** -1.5 / exponentials
        model = self.model.select_datasets(index)
        weights = np.clip(priority.reshape(-1, n) ** 3, 1e-7, 1e3) * (model.weights > 0)
        weights /= np.maximum(np.vecdot(model.q, model.q, axis=1), 1e-300)
        leverage = _compute_leverage(model, weights)[-1]
        model = replace(
            model, response=model.response + leverage / 2, weights=model.weights + leverage
        )
        constraint = None if constraint is None else constraint[index]
        optimum = maximize_objective(
            model, theta[index], constraint, tolerance=0.3, max_iterations=12
        )
        return optimum.theta.reshape(len(theta), count, -1)

    def evaluate(self, theta: Array, exact: bool = False) -> Evaluation:
        """Differentiate in coordinates z = L⁻¹q, in which the information L Lᵀ is the identity."""
        p, n = self.model.q.shape[1:]
        rows = self.model.compute_derivatives(theta)
        if self.design is not None and not (exact and n * p * p <= 2**14):
            return _evaluate_by_levels(self.model, self.design, rows)
        inverse, rcond, z, leverage = _compute_leverage(self.model, rows.hessian)
        penalty = -np.log(np.abs(np.diagonal(inverse, axis1=1, axis2=2))).sum(axis=1)
        value = np.where(np.isfinite(penalty), rows.log_likelihood + penalty, -np.inf)
        gradient = project_onto_basis(self.model.q, rows.gradient + leverage * (0.5 - rows.mean))
        hessian = np.eye(p) + compute_gram_matrix(z, leverage * rows.variance)
        if exact and n * p * p <= 2**23:
            corrected = hessian + _compute_hessian_correction(z, rows, leverage)
            is_concave = Cholesky(extract_lower_triangle(corrected), 1e-300).pivots.min(axis=0) > 0
            hessian = np.where(is_concave[:, None, None], corrected, hessian)
        curvature = _PreconditionedFactor(
            InverseFactor(inverse), Cholesky(extract_lower_triangle(hessian), 1e-22, 1e-12)
        )
        return Evaluation(value, gradient, curvature, rcond)


def _evaluate_by_levels(
    model: LogisticModel, design: FactorDesign, rows: LogisticRows
) -> Evaluation:
    """Return the result of `FirthObjective.evaluate`, with its approximate Hessian."""
    information = design.factor_gram(rows.hessian)
    variances = design.compute_slope_variances(information)
    variances += information.inverse_totals.take(design.codes, axis=0)
    leverage, pivots = rows.hessian * variances.T, information.pivots
    penalty = np.log(pivots).sum(axis=0) / 2 - np.log(np.linalg.norm(design.to_basis, axis=1)).sum()
    value = np.where(np.isfinite(penalty), rows.log_likelihood + penalty, -np.inf)
    gradient = project_onto_basis(model.q, rows.gradient + leverage * (0.5 - rows.mean))
    hessian = design.factor_gram(rows.hessian + leverage * rows.variance)
    rcond = pivots.min(axis=0) / pivots.max(axis=0)
    return Evaluation(value, gradient, RotatedFactors(hessian, design.to_basis), rcond)


def detect_moderate_slopes(objective: FirthObjective, theta: Array) -> Array:
    """Return where, within two SEs of the fits `theta`, every η is near its level's intercept.

    Without covariates the objective is concave, so separated levels alone add no local maximum.
    """
    if (design := objective.design) is None:
        return np.zeros(len(theta), bool)
    information = design.factor_gram(objective.model.compute_derivatives(theta).hessian)
    deviations = (theta @ design.from_basis)[:, design.level_count :] @ design.covariates
    bounds = np.abs(deviations.T) + 2 * np.sqrt(design.compute_slope_variances(information))
    is_identified = (information.pivots[design.level_count :] > 1e-6).all(axis=0)
    return np.asarray(is_identified & (bounds.max(axis=0) < 4))


def find_modes(objective: FirthObjective, rays: Array, restart_counts: Array) -> Modes:
    """Maximize from the origin, along `rays`, (B, p), and around the best of those maxima.

    Data sets with `restart_counts` of 0 use the origin only. A failed fit has a NaN `theta`.
    """
    index = np.arange(len(rays))
    starts = np.array([0, 1, 0.2, 0.04])[:, None] * rays[:, None]
    starts[restart_counts == 0, 1:] = np.nan
    points, values = maximize_from_starts(objective, starts, tolerance=1e-9, min_gain=1e-17)
    if len(selected := np.flatnonzero(restart_counts > FEW_RESTARTS)):
        count = 2 * restart_counts.max()
        starts = np.full((len(index), 2 * count, rays.shape[1]), np.nan)
        theta = points[selected, values[selected].argmax(axis=1)]
        starts[selected] = objective.select_datasets(selected).generate_starts(theta, count)
        starts[:, :count:2] += rays[:, None] * np.geomspace(0.02, 0.5, count // 2)[:, None]
        more = maximize_from_starts(objective, starts, tolerance=1e-9, min_gain=1e-17)
        points, values = np.hstack([points, more[0]]), np.hstack([values, more[1]])
    best = (values >= values.max(axis=1, keepdims=True) - 1e-6).argmax(axis=1)
    theta = np.where(np.isfinite(values[index, best])[:, None], points[index, best], np.nan)
    return Modes(theta, points, values, rays, restart_counts)


def maximize_in_subspace(objective: FirthObjective, constraints: Array, mode: Array) -> float:
    """Return one data set's maximum where `constraints`, (q, p), are 0, or NaN if none is found.

    The iteration starts from the origin and from the projection of `mode`, (1, p).
    """
    q = len(constraints)
    subspace = _Subspace(objective, np.linalg.qr(constraints.T, mode="complete").Q[:, q:])
    if not subspace.basis.size:
        return float(objective.evaluate(0 * mode).value[0])
    optima = [maximize_objective(subspace, scale * mode @ subspace.basis) for scale in (0, 1)]
    return max((float(each.value[0]) for each in optima if each.converged[0]), default=np.nan)


@dataclass(frozen=True)
class _Subspace:
    """One data set's `objective`, in the coordinates of the orthonormal `basis`, (p, r)."""

    objective: FirthObjective
    basis: Array

    def __len__(self) -> int:
        return 1

    @property
    def is_stiff(self) -> bool:
        return self.objective.is_stiff

    @property
    def design_size(self) -> int:
        return self.objective.design_size

    def select_datasets(self, index: Array) -> Self:
        return self

    def measure_step(self, theta: Array, step: Array) -> tuple[Array, Array]:
        return self.objective.measure_step(theta @ self.basis.T, step @ self.basis.T)

    def evaluate(self, theta: Array, exact: bool = False) -> Evaluation:
        value, gradient, curvature, rcond = self.objective.evaluate(theta @ self.basis.T, exact)
        root = np.linalg.pinv(
            np.nan_to_num(whiten_vectors(curvature, np.eye(len(self.basis))[None], 1))
        )
        hessian = (root @ self.basis).mT @ (root @ self.basis)
        factor = Cholesky(extract_lower_triangle(hessian), 1e-22, 1e-12)
        return Evaluation(value, gradient @ self.basis, factor, rcond)


def _generate_quasi_random(count: int, dimension: int) -> Array:
    """Return a Kronecker sequence in the unit cube, (count, dimension)."""
    increments = np.sqrt(2 + np.pi * np.arange(dimension))
    return np.asarray((0.5 + np.arange(1, count + 1)[:, None] * increments) % 1)


def _compute_leverage(model: LogisticModel, weights: Array) -> tuple[Array, Array, Array, Array]:
    """Return L⁻¹ for L Lᵀ = q diag(weights) qᵀ, its `rcond`, z = L⁻¹q and the leverages."""
    information, rcond = model.factor_information(weights)
    inverse = whiten_vectors(information, np.eye(model.q.shape[1])[None], len(weights)).mT
    z = np.ascontiguousarray(inverse) @ model.q
    return inverse, rcond, z, weights * np.einsum("bpn,bpn->bn", z, z)


def _compute_hessian_correction(z: Array, rows: LogisticRows, leverage: Array) -> Array:
    """Return the exact negative Hessian minus its approximation, at a cost of n·p³.

    With c = 1 − 2μ, the penalty's Hessian is ½Σhᵢ(1 − 6vᵢ)zᵢzᵢᵀ − ½ΣΣcᵢcⱼHᵢⱼ²zᵢzⱼᵀ.
    """
    skewed = z * (rows.hessian * (1 - 2 * rows.mean))[:, None]
    total = -compute_gram_matrix(z, leverage * 2 * (rows.mean - 0.5) ** 2)
    for j in range(z.shape[1]):  # the pairs (j, k) with k > j count twice
        cubic = skewed @ (z[:, j:] * z[:, j, None]).mT
        cubic[..., 0] *= np.sqrt(0.5)
        total += cubic @ cubic.mT
    return total
