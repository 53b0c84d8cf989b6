"""The part of a fit with absorbed effects that is the same for every family."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.core.errors import InputError
from bothways.core.estimates import Estimates
from bothways.core.streams import Stream
from bothways.models.fit import Fit
from bothways.numerics.absorbed.design import AbsorbedDesign, AdjustedInfluence, Partition
from bothways.numerics.absorbed.projection import Factors, Projection
from bothways.numerics.draws import Draws
from bothways.numerics.least_squares import Basis, build_orthonormal_basis
from bothways.numerics.sandwich import SandwichMoments
from bothways.numerics.units import Units
from bothways.numerics.weights import Scheme, Weights

# A term is absorbed if demeaning shrinks it, or a combination of terms, by this factor.
MAX_SHRINKAGE = 1e12
_MAX_RESAMPLED_ELEMENTS = 50_000_000


@dataclass(frozen=True)
class AbsorbedBasis(Basis):
    """The basis of the demeaned terms. Its `leverage` includes that of `projection`."""

    projection: Projection

    @cached_property
    def leverage(self) -> Array:
        return np.asarray(super().leverage + self.projection.leverage)


class AbsorbedFit(Fit):
    """`basis` and `directions` cover only the terms, and `designs` adds the effects to them.

    The rotated rows of `units` would be as large as the dummies, so they are not available.
    """

    contrast_free_properties: ClassVar[tuple[str, ...]] = (
        *("projection", "partition", "demeaned_x", "basis", "designs"),
        *("solution", "solutions"),
    )

    @cached_property
    @abstractmethod
    def designs(self) -> list[AbsorbedDesign]:
        """The whitened design of each data set, or one that all of them share."""

    @abstractmethod
    def refit_datasets(self, group: slice, weights: Weights) -> Array:
        """Return the (B, K, draws) deviations of `group`, in unscaled standard errors."""

    @cached_property
    def projection(self) -> Projection:
        """The projection onto the effects under the data's own weights."""
        weights, row_count = self.data.likelihood_weights, self.data.y.shape[1]
        return Projection(
            Factors(self.data.absorbed), np.ones(row_count) if weights is None else weights
        )

    @cached_property
    def partition(self) -> Partition:
        return Partition(self.projection.factors.levels, self.data.cluster, self.data.frequencies)

    @cached_property
    def demeaned_x(self) -> Array:
        """The residuals of x on the effects, (B, n, p), not whitened."""
        columns = self.data.x.mT
        demeaned = self.projection.remove_effects(columns.reshape(-1, columns.shape[-1]))
        return demeaned.reshape(columns.shape).mT

    @cached_property
    def basis(self) -> Basis:
        roots = self.projection.roots
        basis = build_orthonormal_basis(self.demeaned_x * roots[:, None])
        norms = np.sqrt(roots**2 @ self.data.x**2)
        is_absorbed = ~(np.vecmat(norms, np.abs(basis.to_coefficients)) < MAX_SHRINKAGE)
        basis = replace(basis, is_dependent=basis.is_dependent | is_absorbed)
        return AbsorbedBasis(**vars(basis), projection=self.projection)

    @cached_property
    def units(self) -> Units:
        raise NotImplementedError("a fit with absorbed effects has designs in place of units")

    @property
    def parameter_count(self) -> int:
        return int(self.data.x.shape[2] + self.projection.rank)

    @property
    def unit_count(self) -> int:
        return self.partition.unit_count

    @property
    def unit_frequencies(self) -> Array | None:
        return self.partition.frequencies

    def get_design(self, index: int) -> tuple[AbsorbedDesign, Array]:
        """Return the design and the (K, p) directions of the data set `index`."""
        return self.designs[index % len(self.designs)], select_datasets(self.directions, [index])[0]

    @cached_property
    def adjusted_influence(self) -> list[AdjustedInfluence]:
        """One item for each of `designs`."""
        pairs = zip(self.designs, self.directions, strict=True)
        return [design.adjust_influence(directions @ design.q) for design, directions in pairs]

    def _stack_influence(self, select: Callable[[AdjustedInfluence], Array]) -> Array:
        return np.stack([select(each) for each in self.adjusted_influence])

    def compute_sandwich_moments(self, leverage_power: float) -> SandwichMoments:
        moments = [
            [design.compute_moments(vector) for vector in influence.by_power[leverage_power]]
            for design, influence in zip(self.designs, self.adjusted_influence)
        ]
        trace, trace_of_square = np.moveaxis(np.array(moments), -1, 0)
        return SandwichMoments(trace, (trace**2 / trace_of_square).clip(1))

    @cached_property
    def _unit_residuals(self) -> Array:
        """The whitened residual of one copy of each row, (B, n)."""
        frequencies = self.unit_frequencies
        return self.residuals if frequencies is None else self.residuals / np.sqrt(frequencies)

    def compute_influence(self, leverage_power: float) -> Array:
        adjusted = (
            self._stack_influence(lambda each: each.by_power[leverage_power])
            if leverage_power
            else self.directions @ np.stack([design.q for design in self.designs])
        )
        return self.partition.sum_within_units(adjusted * self._unit_residuals[:, None])

    def compute_sandwich_se(self, leverage_power: float, divisor: Array | float = 1) -> Array:
        influence = self.compute_influence(leverage_power)
        return np.asarray(np.sqrt(np.vecdot(influence, influence)) / divisor)

    def compute_contrast_influence(self, contrast_index: int, leverage_power: float) -> Array:
        adjusted = self.adjusted_influence[0].by_power[leverage_power][contrast_index]
        return self.partition.sum_within_units(adjusted * self._unit_residuals[0])

    def detect_full_leverage_contrasts(self, omits_units: bool) -> Array:
        shares = self._stack_influence(
            lambda each: each.singular_share if omits_units else each.nearly_singular_share
        )
        return np.asarray(shares.sum(axis=-1) > 1e-6)

    def detect_full_leverage_units(self) -> Array:
        """Leave out the units that determine only effects, as singletons and nested levels do."""
        shares = self.adjusted_influence[0].nearly_singular_share
        return np.asarray((shares[shares.sum(axis=1) > 1e-6] > 1e-6).any(axis=0))

    def flag_residual_variance(
        self, result: Estimates, leverage_power: float = 0, omits_units: bool = False
    ) -> Estimates:
        """Skip a family's bounds on rounding error, which need `units`."""
        return Fit.flag_residual_variance(self, result, leverage_power, omits_units)

    @cached_property
    def depends_on_exact_rows(self) -> Array:
        magnitudes, mask = np.abs(self._unit_residuals), np.zeros(self.estimate.shape, bool)
        thresholds = np.maximum(1e-9 * magnitudes.mean(axis=1), self.residual_tolerance)
        for index, is_exact in enumerate(magnitudes <= thresholds[:, None]):
            if is_exact.any():
                design, directions = self.get_design(index)
                mask[index] = [design.is_determined_by(a, is_exact) for a in directions @ design.q]
        return mask

    def group_datasets(self) -> list[slice]:
        """Return the groups of data sets that share a design and resampling weights."""
        return [slice(index, index + 1) for index in range(len(self.data))]

    def resample_contrasts(self, scheme: Scheme, draw_count: int, stream: Stream) -> Draws:
        self.validate_resampling_size("pairs and bayes_bootstrap", self.data.y.shape[1], "rows")
        deviations = [
            self.refit_datasets(group, self.build_weights(scheme, draw_count, stream, group.start))
            for group in self.group_datasets()
        ]
        return Draws(np.concatenate(deviations), self.unscaled_std_error)

    def validate_resampling_size(self, methods: str, count: int, noun: str) -> None:
        """Raise InputError if `count` rows or units of dense columns would not fit in memory."""
        column_count = self.projection.factors.column_count + len(self.data.terms)
        if count * column_count > _MAX_RESAMPLED_ELEMENTS:
            raise InputError(
                f"{count:,} {noun} times {column_count:,} terms and levels of the smaller absorbed "
                f"factors exceed the limit of {_MAX_RESAMPLED_ELEMENTS:,} for {methods}. Use "
                "jackknife or robust."
            )

    def build_weights(self, scheme: Scheme, draw_count: int, stream: Stream, index: int) -> Weights:
        """Return the resampling weights of the data set `index`."""
        child = stream.derive_child(index)
        return Weights(scheme, self.unit_count, draw_count, child, 1, self.unit_frequencies)
