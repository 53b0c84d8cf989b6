"""One data set's reweighted refits, from weighted sums of the rows' first two derivatives."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.numerics.buckets import MAX_BUCKETED_SHARE
from bothways.numerics.cholesky import Cholesky, compute_packed_products, unpack_triangle
from bothways.numerics.expansions.plans import RemainderPlan
from bothways.numerics.glm import GeneralizedLinearModel, Nuisance
from bothways.numerics.least_squares import combine_basis_vectors
from bothways.numerics.newton import Evaluation, maximize_objective
from bothways.numerics.row_samples import (
    RowSample,
    bound_cubic_remainder,
    compute_row_variances,
)
from bothways.numerics.separation import (
    certify_finite_maximum,
    compute_null_basis,
    detect_undefined_contrasts,
    find_inestimable_contrasts,
)

# A draw is refitted exactly if it moves a sampled row's η further than the first of these, and that
# row's estimate of the remainder could exceed the second, in standard errors.
_MAX_ETA_CHANGE, _MAX_ROW_EFFECT = 3, 0.05
_MAX_SEPARATED_GRADIENT = 1e-6
_ETA_STEP = 0.01  # of the central differences for the third and fourth derivatives


class Steps(NamedTuple):
    """D refits: the changes in θ, (D, p), the contrasts, (D, K), and a mask of the usable ones.

    A contrast is ±∞ under separation, and NaN if it is not estimable.
    """

    delta: Array
    contrasts: Array
    is_resolved: Array


@dataclass(frozen=True)
class QuadraticRefits:
    """Least squares, for which the expansion is exact.

    `q` is (p, n). `gradient` and `hessian`, (n,), are the derivatives in η of one of a row's
    `copies`. `contrasts` is (K, p), and `estimate`, (K,), is their finite value at the fit.
    `limits` is the same, with ±∞ for the contrasts that the data separate.
    """

    q: Array
    gradient: Array
    hessian: Array
    copies: Array
    contrasts: Array
    estimate: Array
    limits: Array

    @property
    def feature_count(self) -> int:
        return len(self.q) * (len(self.q) + 3) // 2

    @property
    def is_first_order(self) -> Array:
        """A mask of the features other than the information."""
        return np.arange(self.feature_count) >= len(self.q) * (len(self.q) + 1) // 2

    def _invert_information(self, copies: Array) -> Array:
        """Its eigenvalues are bounded, since separation makes the information singular."""
        values, axes = np.linalg.eigh(self.q * (self.hessian * copies) @ self.q.T)
        return np.asarray(axes / np.maximum(values, 1e-6 * values[-1]) @ axes.T)

    @cached_property
    def inverse_information(self) -> Array:
        return self._invert_information(self.copies)

    @cached_property
    def leverage(self) -> Array:
        variances = compute_row_variances(self.q, self.inverse_information)
        return np.asarray(self.hessian * self.copies * variances)

    def compute_magnitudes(self, covariance: Array) -> Array:
        """Return the `magnitudes` of `generate_plans`, if the refits have `covariance`."""
        return np.zeros((3, self.q.shape[1]))

    def sum_tensors(self, plan: RemainderPlan) -> Array | None:
        """Return the terms beyond the quadratic, as `plan.sum_tensors` does, if there are any."""
        return None

    def compute_features(self, rows: Array | slice, is_exact: Array) -> Array:
        """Return (F, rows) features, whose weighted sums `solve` takes."""
        q = self.q[:, rows]
        return np.vstack(
            [compute_packed_products(q * np.sqrt(self.hessian[rows])), q * self.gradient[rows]]
        )

    def solve(self, sums: Array, sample: RowSample, weights: Array, tensors: Array | None) -> Steps:
        """Refit from `sums`, (F, D), the sampled rows' `weights`, (D, m), and `tensors`."""
        p = len(self.q)
        factors = Cholesky(unpack_triangle(sums, p))
        delta = factors.solve(sums[-p:]).T
        is_unknown = find_inestimable_contrasts(factors, self.contrasts[None])
        values = np.where(is_unknown, np.nan, self.estimate + delta @ self.contrasts.T)
        return Steps(delta, values, np.ones(len(delta), bool))


@dataclass(frozen=True)
class GlmRefits(QuadraticRefits):
    """`model` is that of one copy of each row, with the origin of θ at the fit.

    With extreme values, an ill-conditioned draw need not be separated, so it is left unresolved.
    """

    model: GeneralizedLinearModel[Any]
    nuisance: Nuisance
    has_extreme_values: bool

    @property
    def feature_count(self) -> int:
        return super().feature_count + 1

    def compute_magnitudes(self, covariance: Array) -> Array:
        p, inverse = len(self.q), self.inverse_information
        dispersion = np.median(np.abs(np.linalg.eigvals(np.linalg.solve(inverse, covariance))))
        is_high = self.leverage > MAX_BUCKETED_SHARE * np.maximum(self.copies, 1)
        if is_high.any():  # a resample that omits such rows moves the others much further
            covariance = covariance + dispersion * (
                self._invert_information(self.copies * ~is_high) - inverse
            )
        variances = compute_row_variances(self.q, covariance + dispersion * inverse / 10)
        lengths = np.sqrt(compute_row_variances(self.q, inverse) / (dispersion * p))
        magnitudes = bound_cubic_remainder(self.hessian * self.copies, variances) * lengths
        # The ratio of consecutive terms Δᵏ/k! in root mean square, for a normal Δ.
        magnitudes = magnitudes * (0.7 * np.sqrt(variances)) ** np.arange(3)[:, None]
        return np.asarray(np.where(self.leverage > MAX_BUCKETED_SHARE, np.inf, magnitudes))

    def sum_tensors(self, plan: RemainderPlan) -> Array | None:
        """A tensor maps θ, then its packed products, to terms of the packed negative Hessian."""
        if plan.degree == 2:
            return None
        model, p = self.model, len(self.q)
        assert model.offset is not None
        eta = model.offset + np.array([[-_ETA_STEP], [_ETA_STEP]])
        below, above = model.differentiate_rows(eta, model.response, model.weights).hessian
        slopes = (above - below) / (2 * _ETA_STEP)
        curvatures = (above + below - 2 * self.hessian) / _ETA_STEP**2

        def compute_factors(rows: Array) -> tuple[Array, Array]:
            q = self.q.take(rows, axis=1)
            products, cubic = compute_packed_products(q), q * slopes[rows]
            if plan.degree == 3:
                return cubic, products
            return np.vstack([cubic, products * curvatures[rows]]), products

        tensors = plan.sum_tensors(compute_factors)
        if plan.degree == 4:  # Δ²/2 counts a square half as often as a product of two coordinates
            tensors[:, p:][:, np.equal(*np.triu_indices(p))] /= 2
        return tensors

    def compute_features(self, rows: Array | slice, is_exact: Array) -> Array:
        """The exact rows are not a part of the polynomial."""
        features = super().compute_features(rows, is_exact)
        features[:, is_exact] = 0
        return np.vstack([features, self.nuisance.scores[rows]])

    def solve(self, sums: Array, sample: RowSample, weights: Array, tensors: Array | None) -> Steps:
        p, rows, cross = len(self.q), sample.rows, self.nuisance.cross_information
        model = self.model.select_rows(rows, weights * sample.factors)
        q, is_sampled = model.q[0], ~sample.is_exact[rows]
        products = compute_packed_products(q)
        factors = weights * (sample.factors * is_sampled)
        objective = _ExpandedLikelihood(
            replace(model, products=products),
            sums[-p - 1 : -1].T - factors @ (q * self.gradient[rows]).T - np.outer(sums[-1], cross),
            sums[: -p - 1]
            - (products * self.hessian[rows]) @ factors.T
            - compute_packed_products(cross[:, None]),
            tensors,
        )
        optimum = maximize_objective(
            objective, np.zeros((1, p)), tolerance=5e-3, min_gain=1e-7, max_iterations=60
        )
        delta = optimum.theta
        values = self.estimate + delta @ self.contrasts.T
        is_resolved = optimum.converged & ~self._detect_large_remainders(
            model, rows, factors, delta
        )
        is_finite = certify_finite_maximum(optimum) & np.isfinite(self.limits).all()
        if self.has_extreme_values:
            return Steps(delta, values, is_resolved & is_finite)
        if len(index := np.flatnonzero(~is_finite)):
            subset = model.select_datasets(index)
            derivatives = subset.compute_derivatives(delta[index])
            is_retained = (
                derivatives.hessian + np.abs(derivatives.gradient) > _MAX_SEPARATED_GRADIENT
            )
            signs = np.where(np.isinf(self.limits), self.limits, values[index] - self.estimate)
            information = sums[: -p - 1, index] / np.average(self.hessian, weights=self.copies)
            retained, sampled = (
                information + products @ (mask & ~is_sampled).T
                for mask in (is_retained, subset.weights > 0)
            )
            for design, limits in (retained, np.copysign(np.inf, signs)), (sampled, np.nan):
                is_free = find_inestimable_contrasts(
                    Cholesky(unpack_triangle(design, p)), self.contrasts[None]
                )
                values[index] = np.where(is_free, limits, values[index])
            is_separated = (subset.weights > 0) & ~is_retained & ~is_sampled
            row_signs, gram = subset.compute_recession_signs() * is_separated, np.zeros((p, p))
            for i, packed, each in zip(index, retained.T, row_signs):
                gram.T[np.triu_indices(p)] = packed
                null_basis = compute_null_basis(gram, 1e-9)
                is_undefined = detect_undefined_contrasts(null_basis, q, each, self.contrasts)
                values[i, is_undefined] = np.nan
        return Steps(delta, values, is_resolved)

    def _detect_large_remainders(
        self, model: GeneralizedLinearModel[Any], rows: Array, factors: Array, delta: Array
    ) -> Array:
        """Return a (D,) mask of the draws `delta` in which a row with `factors` > 0 dominates."""
        changes = np.abs(delta @ model.q[0]) * (factors > 0)
        is_large = changes.max(axis=1, initial=0) > _MAX_ETA_CHANGE
        if len(index := np.flatnonzero(is_large)):
            changes, factors = changes[index], factors[index]
            gradient = model.select_datasets(index).compute_derivatives(delta[index]).gradient
            # The second term bounds the polynomial where the gradient itself hardly changes.
            effects = np.abs(gradient - factors * self.gradient[rows])
            effects += factors * self.hessian[rows] * changes**3 / 2
            effects *= np.sqrt(compute_row_variances(model.q[0], self.inverse_information))
            is_large[index] = ((effects > _MAX_ROW_EFFECT) & (changes > _MAX_ETA_CHANGE)).any(
                axis=1
            )
        return np.asarray(is_large)


@dataclass(frozen=True)
class _ExpandedLikelihood:
    """An `Objective`: the sampled rows' likelihood, plus `linear`·θ − ½θᵀAθ and higher terms.

    `linear` is (N, p), and `quadratic`, (p(p + 1)/2, N), holds the packed lower triangles of A.
    `tensors`, (N or 1, monomials, p(p + 1)/2), give the higher terms' negative Hessians.
    """

    model: GeneralizedLinearModel[Any]
    linear: Array
    quadratic: Array
    tensors: Array | None

    is_stiff = False

    def __len__(self) -> int:
        return len(self.linear)

    @property
    def design_size(self) -> int:
        return self.model.design_size

    def select_datasets(self, index: Array) -> Self:
        model = self.model.select_datasets(index)
        tensors = None if self.tensors is None else select_datasets(self.tensors, index)
        return type(self)(model, self.linear[index], self.quadratic[:, index], tensors)

    def _compute_hessians(self, theta: Array) -> Array:
        """Return the packed negative Hessians of the terms of each degree from 2, (d, ..., N)."""
        hessians, p = [self.quadratic], theta.shape[1]
        if self.tensors is not None and theta.any():
            hessians.append(combine_basis_vectors(self.tensors[:, :p], theta).T)
            if self.tensors.shape[1] > p:
                products = compute_packed_products(theta.T).T
                hessians.append(combine_basis_vectors(self.tensors[:, p:], products).T)
        return np.stack(hessians)

    def evaluate(self, theta: Array, exact: bool = False) -> Evaluation:
        assert self.model.products is not None
        rows, p = self.model.compute_derivatives(theta), theta.shape[1]
        hessians, coordinates = self._compute_hessians(theta), np.ascontiguousarray(theta.T)
        # By Euler's theorem, a term of degree k has the gradient g = Hθ/(k − 1) and value θ·g/k.
        degrees = 2 + np.arange(len(hessians))[:, None, None]
        gradients = np.zeros((len(hessians), *self.linear.shape[::-1]))
        for j, column in enumerate(unpack_triangle(hessians.swapaxes(0, 1), p)):
            column = column.swapaxes(0, 1)
            gradients[:, j:] += column * coordinates[j]
            gradients[:, j] += (column[:, 1:] * coordinates[j + 1 :]).sum(axis=1)
        gradients /= degrees - 1
        packed = hessians.sum(axis=0) + self.model.products @ rows.hessian.T
        factors = Cholesky(unpack_triangle(packed, p), 1e-22, 1e-10)
        return Evaluation(
            rows.log_likelihood
            + np.vecdot(self.linear - (gradients / degrees).sum(axis=0).T, theta),
            rows.gradient @ self.model.q[0].T + self.linear - gradients.sum(axis=0).T,
            factors,
            factors.pivots.min(axis=0) / factors.pivots.max(axis=0),
        )

    def measure_step(self, theta: Array, step: Array) -> tuple[Array, Array]:
        size = np.abs(step @ self.model.q[0]).max(axis=1)
        return size, size / 5
