"""Least squares with absorbed effects."""

from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.streams import Stream
from bothways.core.threads import split_into_tiles
from bothways.models.absorbed.fit import AbsorbedFit
from bothways.models.gaussian_fit import IMPRECISE, GaussianFit
from bothways.models.weighting import count_expanded_rows
from bothways.numerics.absorbed.design import AbsorbedDesign
from bothways.numerics.absorbed.huber import fit_absorbed_huber
from bothways.numerics.absorbed.resampling import compute_wild_coefficients, refit_least_squares
from bothways.numerics.expansions.averages import Average
from bothways.numerics.expansions.resampling import Refits
from bothways.numerics.huber import HuberFit
from bothways.numerics.least_squares import LinearFit, fit_least_squares
from bothways.numerics.rounding import detect_extreme_values
from bothways.numerics.weights import Scheme, Weights
from bothways.numerics.wild import WildTests, select_wild_scheme

_GROUP_SIZE = 16  # each data set adds a column to the weighted Gram matrices


class AbsorbedGaussianFit(AbsorbedFit, GaussianFit):
    """By the Frisch–Waugh–Lovell theorem, the terms' fit is that of the demeaned `x` and `y`."""

    @cached_property
    def x(self) -> Array:
        return np.asarray(self.demeaned_x * self.projection.roots[:, None])

    @cached_property
    def _response(self) -> Array:
        return self.data.y if self.data.offset is None else self.data.y - self.data.offset

    @cached_property
    def y(self) -> Array:
        return self._remove_rounding_noise(
            self.projection.remove_effects(self._response) * self.projection.roots
        )

    def _remove_rounding_noise(self, residuals: Array) -> Array:
        """Set a data set's `residuals` to 0 if all are within the response's rounding error."""
        magnitudes = np.abs(self._response * self.projection.roots).max(axis=1)
        residuals[np.abs(residuals).max(axis=1) <= 1e-14 * magnitudes] = 0
        return residuals

    @cached_property
    def solution(self) -> LinearFit:
        solution = fit_least_squares(self.basis, self.y)
        df = int(self.data.observation_count) - self.parameter_count
        return replace(solution, residuals=self._remove_rounding_noise(solution.residuals), df=df)

    @cached_property
    def designs(self) -> list[AbsorbedDesign]:
        return [AbsorbedDesign(self.projection, q, self.partition) for q in self.basis.q]

    @cached_property
    def has_extreme_x(self) -> Array:
        return detect_extreme_values(self.data.x.mT)

    @cached_property
    def has_extreme_y(self) -> Array:
        return detect_extreme_values(self._response[:, None])

    def flag_rounding_error(self, result: Estimates) -> Estimates:
        """Demeaning spreads the rounding error of an extreme value over the other rows."""
        result = result.flag(self.has_extreme_x | self.has_extreme_y, IMPRECISE, first=True)
        return super().flag_rounding_error(result)

    def fit_huber(self, k: float) -> HuberFit:
        fits = [
            fit_absorbed_huber(
                self.get_design(group.start)[0], self.residuals[group], k, self.data.frequencies
            )
            for group in self.group_datasets()
        ]
        return HuberFit(*map(np.vstack, zip(*fits)))

    def group_datasets(self) -> list[slice]:
        size = min(_GROUP_SIZE, 2**16 // self.data.y.shape[1]) if len(self.designs) == 1 else 1
        return split_into_tiles(len(self.data), size)

    def refit_datasets(self, group: slice, weights: Weights) -> Array:
        return refit_least_squares(*self.get_design(group.start), self.residuals[group], weights)

    def resample_functional(
        self, transform: Average, scheme: Scheme, draw_count: int, stream: Stream
    ) -> Refits:
        self.validate_resampling_size("pairs and bayes_bootstrap", self.data.y.shape[1], "rows")
        scales = np.broadcast_to(self.unscaled_std_error, self.estimate.shape)

        def refit_functional(i: int) -> Array:
            return refit_least_squares(
                *self.get_design(i),
                self.residuals[i, None],
                self.build_weights(scheme, draw_count, stream, i),
                lambda z, *rest: transform(self.estimate[i] + z * scales[i], *rest),
            )

        values = np.concatenate([refit_functional(i) for i in range(len(self.data))])
        return Refits.from_exact(values)

    def build_wild_tests(self, se: Array, draw_count: int, stream: Stream) -> WildTests:
        if self.unit_frequencies is not None:  # each copy of a row needs its own sign
            return self._expand_rows(self.unit_frequencies).build_wild_tests(se, draw_count, stream)
        self.validate_resampling_size("wild", self.unit_count, "independent units")
        scheme = select_wild_scheme(self.partition.has_clusters, self.unit_count)
        coefficients = np.empty((5, *se.shape, draw_count))
        lengths = np.broadcast_to(self.unscaled_std_error, se.shape)
        for group, k in product(self.group_datasets(), range(se.shape[1])):
            design_index, length = group.start % len(self.designs), lengths[group.start, k]
            influence = self.adjusted_influence[design_index].by_power
            coefficients[:, group, k] = compute_wild_coefficients(
                self.designs[design_index],
                influence[0][k] / length,
                influence[0.5][k] / length,
                self.residuals[group] * np.nan_to_num(length / se[group, k, None], posinf=0),
                self.build_weights(scheme, draw_count, stream, group.start),
            )
        n0, n1, a, b, c = coefficients.reshape(5, se.size, draw_count)
        return WildTests(n0, n1, a, b, c, np.full((se.size, 1), 1e-6), np.full((se.size, 1), 1e4))

    def _expand_rows(self, frequencies: Array) -> AbsorbedGaussianFit:
        counts = count_expanded_rows(frequencies, "with absorbed effects, wild", "Use pairs.")
        rows = np.arange(len(counts)).repeat(counts)
        data = replace(
            self.data,
            x=self.data.x[:, rows],
            y=self._response[:, rows],
            offset=None,
            weights=None,
            absorbed=tuple(codes[rows] for codes in self.data.absorbed),
        )
        return AbsorbedGaussianFit(data, self.contrasts)
