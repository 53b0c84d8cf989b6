"""The least-squares fit, with closed forms and tuned kernels in place of Newton's method."""

from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from bothways.core.data import Array, select_datasets
from bothways.core.estimates import Estimates
from bothways.core.streams import Stream
from bothways.models.fit import Fit
from bothways.numerics.draws import Draws
from bothways.numerics.exact_refits import RefitProblem
from bothways.numerics.expansions.averages import Average
from bothways.numerics.expansions.resampling import Refits
from bothways.numerics.functional_refits import refit_linear_functional
from bothways.numerics.huber import HuberFit, fit_huber
from bothways.numerics.least_squares import (
    Basis,
    LinearFit,
    build_orthonormal_basis,
    fit_least_squares,
)
from bothways.numerics.refits import refit_weighted
from bothways.numerics.rounding import bound_rounding_error, detect_exact_fit, detect_extreme_values
from bothways.numerics.units import SMALL_COMPLEMENT, Units, build_units, rank_clusters
from bothways.numerics.weights import Scheme, Weights

IMPRECISE = "failed: the values span too many orders of magnitude; check for missing-value codes"
MAX_RELATIVE_ERROR = 0.01  # the largest rounding-error bound that is accepted, in standard errors


class GaussianFit(Fit):
    """Least squares on the whitened `x` and `y`."""

    is_linear = True
    contrast_free_properties: ClassVar[tuple[str, ...]] = ("x", "y", "basis", "solution", "units")

    @cached_property
    def x(self) -> Array:
        weights = self.data.likelihood_weights
        return self.data.x if weights is None else self.data.x * np.sqrt(weights)[:, None]

    @cached_property
    def y(self) -> Array:
        y = self.data.y if self.data.offset is None else self.data.y - self.data.offset
        weights = self.data.likelihood_weights
        return y if weights is None else y * np.sqrt(weights)

    @cached_property
    def basis(self) -> Basis:
        return build_orthonormal_basis(self.x)

    @cached_property
    def solution(self) -> LinearFit:
        return fit_least_squares(self.basis, self.y, self.data.observation_count)

    @cached_property
    def estimate(self) -> Array:
        return np.asarray(self.solution.coefficients @ self.contrasts.T)

    @cached_property
    def directions(self) -> Array:
        return np.asarray(self.contrasts @ self.basis.to_coefficients)

    @cached_property
    def residuals(self) -> Array:
        return self.solution.residuals

    @property
    def residual_sd(self) -> float:
        weights = self.data.precision_weights
        return float(
            self.solution.sigma.flat[0] / np.sqrt(1 if weights is None else weights.mean())
        )

    @cached_property
    def units(self) -> Units:
        data, basis = self.data, self.basis
        return build_units(
            basis.q, self.residuals, data.cluster, data.frequencies, basis.amplification
        )

    @cached_property
    def expanded_rows(self) -> tuple[Array, Array]:
        """The basis and the residuals for one copy of each row, under frequency weights."""
        if self.data.frequencies is None:
            return self.basis.q, self.residuals
        roots = np.sqrt(self.data.frequencies)
        return self.basis.q / roots, self.residuals / roots

    def fit_huber(self, k: float) -> HuberFit:
        return fit_huber(*self.expanded_rows, k, self.data.frequencies)

    def resample_contrasts(self, scheme: Scheme, draw_count: int, stream: Stream) -> Draws:
        x, y, cluster = self.x, self.y, self.data.cluster
        unit_indices = np.arange(y.shape[1]) if cluster is None else rank_clusters(cluster)
        q = self.basis.q
        if (frequencies := self.units.frequencies) is not None:
            x, y, q = (
                x / np.sqrt(frequencies)[:, None],
                y / np.sqrt(frequencies),
                self.units.single_q,
            )
        problem = RefitProblem(x, y, q, unit_indices, self.contrasts, self.estimate)
        return refit_weighted(self.units, self.directions, problem, scheme, draw_count, stream)

    def resample_functional(
        self, transform: Average, scheme: Scheme, draw_count: int, stream: Stream
    ) -> Refits:
        units, values = self.units, []
        for i, estimate in enumerate(self.estimate):
            child = stream.derive_child(i)
            weights = Weights(scheme, units.unit_count, draw_count, child, 1, units.frequencies)
            directions, q = (select_datasets(a, [i])[0] for a in (self.directions, self.basis.q))
            arguments = estimate, directions, q, self.residuals[i], weights, self.data.cluster
            values.append(refit_linear_functional(transform, *arguments))
        return Refits.stack_refits(values)

    @cached_property
    def rounding_error(self) -> Array:
        """A bound on the rounding error of each estimate and standard error, (B, K)."""
        return bound_rounding_error(self.solution, self.directions)

    @cached_property
    def has_extreme_x(self) -> Array:
        """A (B, 1) mask of data sets in which a few rows leave no precision for the others' x."""
        if self.basis.leverage.max() < 0.1:
            return np.array(False)
        return detect_extreme_values(self.x.mT)

    @cached_property
    def has_extreme_y(self) -> Array:
        """The same mask for y."""
        return detect_extreme_values(self.y[:, None])

    def detect_exact_contrasts(self, candidates: Array, directions: Array | None = None) -> Array:
        """Refit the influential rows alone, since larger values can hide their residuals."""
        directions = self.directions if directions is None else directions
        is_exact, cache = np.zeros(self.estimate.shape, bool), dict[tuple[int, bytes], bool]()
        for index, term in np.argwhere(np.broadcast_to(candidates, is_exact.shape)):
            x, q, vectors = (
                select_datasets(array, [index])[0] for array in (self.x, self.basis.q, directions)
            )
            influence = np.abs(vectors[term] @ q)
            rows = influence >= 1e-8 * influence.max()
            if rows.any() and (key := (int(index), rows.tobytes())) not in cache:
                cache[key] = detect_exact_fit(x[rows], self.y[index, rows])
            is_exact[index, term] = rows.any() and cache[key]
        return is_exact

    def _flag_imprecise(self, result: Estimates, error: Array) -> Estimates:
        is_imprecise = error > MAX_RELATIVE_ERROR * result.std_error
        if not is_imprecise.any():
            return result
        is_imprecise &= ~self.basis.is_dependent.any(axis=1, keepdims=True)
        return result.flag(is_imprecise & ~self.detect_exact_contrasts(is_imprecise), IMPRECISE)

    def flag_rounding_error(self, result: Estimates) -> Estimates:
        status = "caution: the model fits exactly"
        result = result.flag(self.solution.sigma == 0, status, first=True)
        return self._flag_imprecise(result, self.rounding_error)

    def flag_resampling_precision(self, result: Estimates, dtype: DTypeLike) -> Estimates:
        return result.flag(dtype == np.float64 and self.has_extreme_y, IMPRECISE)

    def flag_residual_variance(
        self, result: Estimates, leverage_power: float = 0, omits_units: bool = False
    ) -> Estimates:
        result = result.flag(self.has_extreme_x, IMPRECISE)
        complement = self.units.complement
        if leverage_power and ((complement > 0) & (complement < SMALL_COMPLEMENT)).any():
            error = bound_rounding_error(self.solution, self.directions, self.units, leverage_power)
            result = self._flag_imprecise(result, error)
        return super().flag_residual_variance(result, leverage_power, omits_units)
