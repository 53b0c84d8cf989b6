"""The fit of a nonlinear functional, whose Jacobian turns the sandwich into the delta method."""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, Self, cast

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.core.estimates import Estimates
from bothways.core.streams import Stream
from bothways.models.effects import AverageEffect
from bothways.models.fit import Fit
from bothways.models.functionals import Functional
from bothways.models.glm_fit import GlmFit
from bothways.numerics.draws import Draws
from bothways.numerics.expansions.plans import Resampling
from bothways.numerics.expansions.resampling import Refits
from bothways.numerics.functional_refits import average_over_draws
from bothways.numerics.units import rank_clusters
from bothways.numerics.weights import Scheme, Weights

UNDEFINED_RATIO = "failed: a ratio needs positive means"
# Under separation, a log ratio beyond this depends only on where the iteration stopped.
_MAX_LOG_RATIO = 12
_MIN_EXPECTED_EVENTS = 1e-3  # in all rows; a separated mean that implies fewer is 0


def combine_terms(contrasts: Array, values: Array) -> Array:
    """Return `contrasts`, (K, T), of `values`, (N, T, m). An unused term may be infinite or NaN."""
    if np.array_equal(contrasts, np.eye(values.shape[1])):
        return values
    return np.stack([row[row != 0] @ values[:, row != 0] for row in contrasts], axis=1)


def _delegate_attribute(path: str) -> Any:
    return property(attrgetter(path))


@dataclass(frozen=True)
class AverageContrasts:
    """K `contrasts` of the terms of `effect`, as the `Average` that the resampling kernels take.

    Under separation, a mean within `min_mean` of a bound is at that bound.
    """

    effect: AverageEffect
    contrasts: Array
    min_mean: float

    weights = _delegate_attribute("effect.weights")
    column_indices = _delegate_attribute("effect.column_indices")
    predict_rows = _delegate_attribute("effect.predict_rows")

    def combine_means(self, means: Array) -> Array:
        return combine_terms(self.contrasts, self.effect.compare_means(means)[..., None])[..., 0]

    def __call__(
        self,
        coefficients: Array,
        multipliers: Array | None = None,
        is_unknown: Array | None = None,
        is_separated: Array | None = None,
    ) -> Array:
        """Return the (N, K) contrasts for the arguments of `Functional.compute_values`."""
        values = self.effect.compute_values(coefficients, multipliers, is_unknown)
        if self.effect.is_logarithmic and is_separated is not None and is_separated.any():
            is_at_bound = self.effect.detect_equal_bounds(coefficients, multipliers, self.min_mean)
            values[is_at_bound & (is_separated @ self.effect.find_inputs().T)] = np.nan
        return combine_terms(self.contrasts, values[..., None])[..., 0]


@dataclass(frozen=True)
class FunctionalFit(Fit):
    """K `contrasts` of the T terms of `functional`. `base` is the fit of the p coefficients.

    The terms average over the population, so a unit's influence has two parts: through the
    coefficients, which `linearized` gives, and through its own rows' share of the average.
    """

    base: Fit
    functional: Functional

    unclustered_properties = ("estimate", "_derivatives")

    basis = _delegate_attribute("base.basis")
    residuals = _delegate_attribute("base.residuals")
    event_count = _delegate_attribute("base.event_count")
    overdispersion = _delegate_attribute("base.overdispersion")
    parameter_count = _delegate_attribute("base.parameter_count")
    units = _delegate_attribute("linearized.units")
    unit_count = _delegate_attribute("linearized.unit_count")
    unit_frequencies = _delegate_attribute("linearized.unit_frequencies")
    compute_sandwich_moments = _delegate_attribute("linearized.compute_sandwich_moments")
    detect_full_leverage_contrasts = _delegate_attribute(
        "linearized.detect_full_leverage_contrasts"
    )
    detect_full_leverage_units = _delegate_attribute("linearized.detect_full_leverage_units")
    flag_rounding_error = _delegate_attribute("linearized.flag_rounding_error")
    flag_resampling_precision = _delegate_attribute("linearized.flag_resampling_precision")
    flag_residual_variance = _delegate_attribute("linearized.flag_residual_variance")

    def __getattr__(self, name: str) -> Any:
        """Delegate the attributes that are specific to the family's fit."""
        if name.startswith("_") or name == "base" or hasattr(FunctionalFit, name):
            raise AttributeError(name)
        return getattr(self.linearized, name)

    @property
    def coefficient_fit(self) -> Fit:
        return self.base

    @property
    def average(self) -> AverageContrasts:
        effect, min_mean = cast(AverageEffect, self.functional), 0.0
        if effect.is_logarithmic and isinstance(self.base, GlmFit):
            offset = 0 if self.data.offset is None else self.data.offset
            exposure = self.base.row_weights * np.exp(offset - effect.offset)
            min_mean = _MIN_EXPECTED_EVENTS / exposure.sum()
        return AverageContrasts(effect, self.contrasts, min_mean)

    @cached_property
    def _has_separated_input(self) -> Array:
        inputs = (self.contrasts != 0) @ self.functional.find_inputs()
        return np.asarray(self.base.is_separated @ inputs.T)

    def _restore_limits(self, values: Array, can_separate: Array | bool) -> Array:
        is_limit = self.functional.is_logarithmic & can_separate & (np.abs(values) > _MAX_LOG_RATIO)
        return np.where(is_limit, np.copysign(np.inf, values), values)

    @cached_property
    def estimate(self) -> Array:
        values = self.average(self.base.finite_estimate, is_separated=self.base.is_separated)
        return self._restore_limits(values, self.base.is_separated.any(axis=1, keepdims=True))

    @cached_property
    def _derivatives(self) -> list[Array]:
        derivatives = self.functional.compute_derivatives(self.base.finite_estimate)
        return [combine_terms(self.contrasts, values) for values in derivatives]

    @cached_property
    def jacobian(self) -> Array:
        """The derivatives of the contrasts in the coefficients, (B or 1, K, p)."""
        jacobian = np.nan_to_num(self._derivatives[0], posinf=0, neginf=0)
        return jacobian[:1] if self.functional.has_constant_jacobian else jacobian

    @cached_property
    def directions(self) -> Array:
        return np.asarray(self.jacobian @ self.base.directions)

    @cached_property
    def linearized(self) -> Fit:
        """The family's fit, with each data set's Jacobian as its contrasts."""
        fit = self.base.replace_fields(self.base.unclustered_properties, contrasts=self.jacobian[0])
        vars(fit).update(estimate=self.estimate, directions=self.directions)
        return fit

    def replace_clusters(self, cluster: Array) -> Self:
        base = self.base.replace_clusters(cluster)
        data = replace(base.data, functional=self.functional)
        return self.replace_fields(self.unclustered_properties, data=data, base=base)

    @cached_property
    def average_influence(self) -> Array:
        """Each unit's influence through the average, (B, K, units).

        For a row that represents f units, it is their sum over √f.
        """
        rows, cluster = self._derivatives[1], self.data.cluster
        if cluster is None:
            counts = self.data.observations_per_row
            return rows if counts is None else np.asarray(rows / np.sqrt(counts))
        order = np.argsort(rank_clusters(cluster), kind="stable")
        sizes = np.sort(np.bincount(cluster))
        return np.asarray(np.add.reduceat(rows[..., order], sizes.cumsum() - sizes, axis=-1))

    def compute_influence(self, leverage_power: float) -> Array:
        values = self.linearized.compute_influence(leverage_power)
        return np.asarray(values + self.average_influence)

    def compute_contrast_influence(self, contrast_index: int, leverage_power: float) -> Array:
        values = self.linearized.compute_contrast_influence(contrast_index, leverage_power)
        return np.asarray(values + self.average_influence[0, contrast_index])

    def compute_sandwich_se(self, leverage_power: float, divisor: Array | float = 1) -> Array:
        """Return √Σ(influence through the coefficients / `divisor` + `average_influence`)²."""
        signed = values = self.linearized.compute_influence(leverage_power)
        if self.data.trials is not None and (frequencies := self.units.frequencies) is not None:
            # The trials of a row have residuals of both signs, and `values` is their norm.
            residuals = self.residuals[:, None] * self.units.compute_inflation(leverage_power)
            signed = self.directions @ self.units.q * (residuals / np.sqrt(frequencies))
        average = self.average_influence
        variance = np.vecdot(values, values) / divisor**2 + np.vecdot(average, average)
        return np.asarray(np.sqrt(variance + 2 * np.vecdot(signed, average) / divisor))

    def resample_contrasts(self, scheme: Scheme, draw_count: int, stream: Stream) -> Draws:
        values, error = self.base.resample_functional(self.average, scheme, draw_count, stream)
        deviations = values - self.center[..., None]
        deviations = self._restore_limits(deviations, self.event_count is not None)
        return Draws(deviations, relative_error=error)

    def average_draws(
        self, average: AverageContrasts, index: int, coefficients: Array, stream: Stream
    ) -> Refits:
        """Return `average` at the data set `index`'s (D, p) draws, under Dirichlet unit weights."""
        cluster, n, draw_count = self.data.cluster, self.data.x.shape[1], len(coefficients)
        counts = self.data.observations_per_row if cluster is None else None
        unit_count = n if cluster is None else int(cluster.max()) + 1
        stream = stream.derive_child("average")
        weights = Weights("exponential", unit_count, draw_count, stream, 1, counts)
        to_coefficients = select_datasets(self.basis.to_coefficients, [index])[0]
        resampling = Resampling(weights, cluster, n)
        return average_over_draws(average, coefficients, to_coefficients, resampling)

    def flag_failures(self, result: Estimates) -> Estimates:
        status = "caution: the data are separated, so the interval is too narrow"
        result = self.linearized.flag_failures(
            result.flag(self._has_separated_input, status, first=True)
        )
        return result.flag(np.isnan(self.estimate), UNDEFINED_RATIO)
