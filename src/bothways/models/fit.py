"""What the methods need from a fitted regression, whatever its family."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.streams import Stream
from bothways.models.batches import Regression
from bothways.numerics.draws import Draws
from bothways.numerics.expansions.averages import Average
from bothways.numerics.expansions.resampling import Refits
from bothways.numerics.least_squares import Basis, build_orthonormal_basis
from bothways.numerics.sandwich import (
    SandwichMoments,
    compute_influence_values,
    compute_sandwich_moments,
    detect_full_leverage,
    project_onto_exact_rows,
    sum_squared_influence,
)
from bothways.numerics.units import Units
from bothways.numerics.weights import Scheme
from bothways.numerics.wild import WildTests, build_wild_tests

_FULL_LEVERAGE = 1 - 1e-6


@dataclass(frozen=True)
class Fit(ABC):
    """The fits of B data sets, for K linear `contrasts` of the p coefficients, (K, p).

    Every family reduces to a least-squares problem on whitened rows, given by `units` and
    `directions`, so one sandwich serves all. Nothing is computed until it is requested.
    """

    data: Regression
    contrasts: Array

    is_linear: ClassVar[bool] = False  # whether the estimate is linear in y
    # Cached properties that do not depend on the clusters.
    unclustered_properties: ClassVar[tuple[str, ...]] = ("basis", "solution", "fits")
    # Cached properties that do not depend on the contrasts.
    contrast_free_properties: ClassVar[tuple[str, ...]] = ("basis",)
    residual_tolerance: ClassVar[float] = 0  # the absolute error of an iterative fit's residuals

    @cached_property
    def basis(self) -> Basis:
        return build_orthonormal_basis(self.data.x)

    @cached_property
    @abstractmethod
    def estimate(self) -> Array:
        """The contrasts, (B, K): ±∞ where the likelihood has no finite maximum."""

    @cached_property
    @abstractmethod
    def directions(self) -> Array:
        """The contrasts in the orthonormal basis of `units`, (B, K, p)."""

    @cached_property
    @abstractmethod
    def residuals(self) -> Array:
        """Each whitened row's residual, (B, n)."""

    @cached_property
    @abstractmethod
    def units(self) -> Units:
        """The whitened rows, grouped into independent units."""

    @abstractmethod
    def resample_contrasts(self, scheme: Scheme, draw_count: int, stream: Stream) -> Draws:
        """Refit under random unit weights. Return the deviations from `center`."""

    def resample_functional(
        self, transform: Average, scheme: Scheme, draw_count: int, stream: Stream
    ) -> Refits:
        """Return `transform` of each refit's contrasts and row weights, (B, values, draws)."""
        raise NotImplementedError

    @property
    def coefficient_fit(self) -> Fit:
        """The family's own fit: this one, unless it is that of a nonlinear functional."""
        return self

    @property
    def finite_estimate(self) -> Array:
        """`estimate`; under separation, at a point whose fitted means are near their limits."""
        return self.estimate

    def replace_clusters(self, cluster: Array) -> Self:
        """Return the same fit with the one-way clusters `cluster`, (n,) codes from 0."""
        data = replace(self.data, cluster=cluster, second_cluster=None)
        return self.replace_fields(self.unclustered_properties, data=data)

    def replace_contrasts(self, contrasts: Array) -> Self:
        """Return the same fit for other `contrasts`, without repeating the work on the rows."""
        if np.array_equal(contrasts, self.contrasts):
            return self
        return self.replace_fields(self.contrast_free_properties, contrasts=contrasts)

    def replace_fields(self, kept_properties: tuple[str, ...], **changes: Any) -> Self:
        """Return a copy with `changes`, which keeps the cached values of `kept_properties`."""
        fit, cache = replace(self, **changes), vars(self)
        vars(fit).update({key: cache[key] for key in kept_properties if key in cache})
        return fit

    @cached_property
    def _other_partition_fits(self) -> list[Self]:
        first, second = self.data.cluster, self.data.second_cluster
        if first is None or second is None:
            return []
        cells = np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]
        return [self.replace_clusters(second), self.replace_clusters(cells)]

    @property
    def partition_fits(self) -> list[Self]:
        """This fit, then under two-way clusters those for the second and for the intersection."""
        return [self, *self._other_partition_fits]

    @property
    def parameter_count(self) -> int:
        """The number of coefficients, including any that are not terms."""
        return int(self.data.x.shape[2])

    @property
    def unit_count(self) -> int:
        return self.units.unit_count

    @property
    def unit_frequencies(self) -> Array | None:
        """The number of identical units that each unit represents, or None for 1."""
        return self.units.frequencies

    @cached_property
    def is_separated(self) -> Array:
        """A (B, K) mask of contrasts whose likelihood has no finite maximum."""
        return np.asarray(np.isinf(self.estimate))

    @cached_property
    def center(self) -> Array:
        """`estimate`, with 0 in place of infinite values."""
        return np.where(self.is_separated, 0, self.estimate)

    @cached_property
    def unscaled_std_error(self) -> Array:
        """The model-based standard errors at a dispersion of 1, (B, K)."""
        return np.asarray(np.linalg.norm(self.directions, axis=-1))

    @cached_property
    def robust_df(self) -> Array:
        """Bell and McCaffrey's degrees of freedom, (B, K)."""
        return self.compute_sandwich_moments(0.5).df

    @cached_property
    def jackknife_moments(self) -> SandwichMoments:
        return self.compute_sandwich_moments(1)

    def compute_sandwich_moments(self, leverage_power: float) -> SandwichMoments:
        """Return the mean and df of the sandwich variance if the model's variances hold."""
        return compute_sandwich_moments(self.units, self.directions, leverage_power)

    @property
    def residual_sd(self) -> float:
        """The first data set's error SD at the mean weight, or 1 on the scale of a link."""
        return 1.0

    @property
    def event_count(self) -> Array | None:
        """The number of events that limits each data set's information, if it counts events."""
        return None

    @property
    def overdispersion(self) -> Array:
        """Pearson's χ² over its df where that is too high for the family, or else NaN, (B, 1)."""
        return np.full((len(self.data), 1), np.nan)

    @property
    def nuisance_parameters(self) -> dict[str, float]:
        """The first data set's estimates of the family's parameters other than coefficients."""
        return {}

    def describe_nuisance_parameters(self) -> list[str]:
        """Return notes that report `nuisance_parameters`."""
        return []

    def compute_influence(self, leverage_power: float) -> Array:
        """Return each unit's influence on each contrast, (B, K, units)."""
        return compute_influence_values(self.units, self.directions, leverage_power)

    def compute_contrast_influence(self, contrast_index: int, leverage_power: float) -> Array:
        """Return each unit's influence on one contrast of the first data set."""
        directions = self.directions[:, contrast_index, None]
        return np.asarray(compute_influence_values(self.units, directions, leverage_power)[0, 0])

    def detect_full_leverage_contrasts(self, omits_units: bool) -> Array:
        """Return a (B, K) mask of contrasts that rest on a unit with leverage 1, or nearly 1."""
        return detect_full_leverage(self.units, self.directions, 1e-6 * (not omits_units))

    def detect_full_leverage_units(self) -> Array:
        """Return a mask of the first data set's units that alone determine a part of the fit."""
        if self.data.cluster is not None:
            return self.units.sum_within_units(self.units.leverage[0] > _FULL_LEVERAGE) > 0
        copies = self.data.observations_per_row
        return np.asarray(
            self.basis.leverage[0] / (1 if copies is None else copies) > _FULL_LEVERAGE
        )

    def build_wild_tests(self, se: Array, draw_count: int, stream: Stream) -> WildTests:
        """Build a linear fit's wild bootstrap tests, for the HC2 standard errors `se`, (B, K)."""
        return build_wild_tests(self.units, self.directions, se, draw_count, stream)

    def compute_sandwich_se(self, leverage_power: float, divisor: Array | float = 1) -> Array:
        """Return the HC0, HC2 or HC3 standard errors over `divisor`, at a power of 0, ½ or 1."""
        variances = sum_squared_influence(self.units, self.directions, leverage_power)
        return np.asarray(np.sqrt(variances) / divisor)

    def validate_identification(self) -> None:
        """Raise InputError if the data cannot identify a parameter other than the coefficients."""
        return

    def detect_exact_contrasts(self, candidates: Array, directions: Array | None = None) -> Array:
        """Return the subset of `candidates`, (B, K), whose influential rows fit exactly.

        `directions` replaces `self.directions` in defining the influence.
        """
        return candidates

    @cached_property
    def depends_on_exact_rows(self) -> Array:
        """A (B, K) mask of contrasts with most of their model-based variance in exact rows."""
        magnitudes = np.abs(self.units.residuals)
        threshold = 1e-9 * magnitudes.mean(axis=1, keepdims=True)
        if not (is_exact := magnitudes <= np.maximum(threshold, self.residual_tolerance)).any():
            return np.array(False)
        has_no_variance = self.compute_sandwich_se(0) < threshold * self.unscaled_std_error
        exact_part = project_onto_exact_rows(self.units, self.directions, is_exact)
        share = np.vecdot(exact_part, exact_part) / self.unscaled_std_error**2
        return self.detect_exact_contrasts(has_no_variance) | self.detect_exact_contrasts(
            share > 0.5 + 1e-6, exact_part
        )

    def flag_failures(self, result: Estimates) -> Estimates:
        """Flag contrasts without a usable `estimate`, for methods that report it."""
        return result

    def flag_rounding_error(self, result: Estimates) -> Estimates:
        """Flag any method's results where rounding error could be a part of the standard error."""
        return result

    def flag_resampling_precision(self, result: Estimates, dtype: DTypeLike) -> Estimates:
        """Flag resamples, computed in `dtype`, that omit or cancel values too large to resolve."""
        return result

    def flag_residual_variance(
        self, result: Estimates, leverage_power: float = 0, omits_units: bool = False
    ) -> Estimates:
        """Flag contrasts whose variance cannot be estimated from the residuals.

        A method that `omits_units` is valid at any leverage below 1.
        """
        status = "caution: the rows behind this term fit exactly, so its error is unknown"
        result = result.flag(self.depends_on_exact_rows, status, first=True)
        unit = "row" if self.data.cluster is None else "cluster"
        status = f"caution: rests on a {unit} with leverage 1, so the interval is too narrow"
        return result.flag(self.detect_full_leverage_contrasts(omits_units), status, first=True)
