"""The distribution of a contrast of two independent variables, by quadrature.

The contrast increases with t₁ and decreases with t₂. P(contrast ≤ c) is the mean over t₂ of
P(t₁ ≤ h(t₂, c)). The panels end at quantiles of t₂ and at the images of quantiles of t₁, so both
factors are smooth in each, however large the counts. A ratio is on the log scale.
"""

from abc import ABC, abstractmethod
from functools import cached_property, partial
from itertools import chain
from typing import Self

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.numerics.interpolation import evaluate_by_interpolation
from bothways.numerics.margins import Margin
from bothways.numerics.roots import find_root

_TAIL_PROBABILITIES = special.ndtr(-np.array([7.6, 6, 4.7, 3.6, 2.6, 1.7, 0.85]))[:, None]
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(6)
_MAX_SECANT_STEPS = 4
_INTERPOLATION_TOLERANCE = 1e-7  # in SDs
_MIN_INTERPOLATED_COUNT = 500
_MIN_SMOOTH_SHAPE = 10


def _compute_panel_edges(margin: Margin) -> Array:
    """Return (B, 15) quantiles. Data sets often share a margin, which is then evaluated once."""
    parameters, inverse = np.unique(np.column_stack(margin), axis=0, return_inverse=True)
    distinct = type(margin)(*parameters.T)
    lower = distinct.compute_quantile(np.vstack([_TAIL_PROBABILITIES, 0.5]))
    upper = distinct.compute_upper_quantile(_TAIL_PROBABILITIES[::-1])
    return np.asarray(np.vstack([lower, upper]).T[inverse])


class ContrastDistribution(ABC):
    """B distributions of a contrast.

    Each has two `coordinates`, which vary with the counts, and `totals`, which the design fixes.
    """

    @property
    @abstractmethod
    def margins(self) -> tuple[Margin, Margin]:
        """The distributions of t₁ and t₂."""

    @property
    @abstractmethod
    def coordinates(self) -> Array:
        """(B, 2) unbounded values in which the quantiles are smooth."""

    @property
    @abstractmethod
    def totals(self) -> Array:
        """The other parameters, with B rows."""

    @abstractmethod
    def build_from_coordinates(self, coordinates: Array, totals: Array) -> Self:
        """Invert `coordinates`, given one row of `totals`."""

    @abstractmethod
    def select_datasets(self, index: Array | slice) -> Self: ...

    @abstractmethod
    def swap_groups(self) -> Self:
        """Return the distribution of the negated contrast."""

    @abstractmethod
    def approximate_moments(self) -> tuple[Array, Array]:
        """Return the approximate mean and SD."""

    @abstractmethod
    def compute_value(self, t1: Array, t2: Array) -> Array: ...

    @abstractmethod
    def solve_first(self, t2: Array, value: Array) -> Array:
        """Invert `compute_value` in t₁. The result is ±∞ outside its support."""

    def solve_second(self, t1: Array, value: Array) -> Array:
        """Invert `compute_value` in t₂. The default is for an antisymmetric contrast."""
        return self.solve_first(t1, -value)

    @cached_property
    def _panel_edges(self) -> list[Array]:
        return [_compute_panel_edges(margin) for margin in self.margins]

    def compute_cdf(self, c: Array, indices: Array) -> Array:
        """Return P(contrast ≤ `c`) for the data sets at `indices`."""
        edges1, edges2 = (margin_edges[indices] for margin_edges in self._panel_edges)
        first, second = self.margins
        mapped_edges = np.clip(self.solve_second(edges1, c[:, None]), edges2[:, :1], edges2[:, -1:])
        edges = np.sort(np.hstack([edges2, mapped_edges]), axis=1)
        half_widths = np.diff(edges, axis=1) / 2
        rows, panels = np.nonzero(half_widths > 0)
        half_widths = half_widths[rows, panels, None]
        t = edges[rows, panels, None] + half_widths * (1 + _NODES)
        log_density = type(second)(*(p[indices[rows], None] for p in second)).compute_log_kernel(t)
        weights = np.exp(log_density) * half_widths * _WEIGHTS
        # The margin's CDF dominates the run time, so skip the values that are 0 or 1.
        limit = self.solve_first(t, c[rows, None])
        conditional_cdf = (limit > edges1[rows, -1:]).astype(float)
        needs_cdf = (conditional_cdf == 0) & (limit > -np.inf)
        datasets = indices[rows[np.nonzero(needs_cdf)[0]]]
        conditional_cdf[needs_cdf] = type(first)(*(p[datasets] for p in first)).compute_cdf(
            limit[needs_cdf]
        )
        mass, total = (
            np.bincount(rows, terms.sum(axis=1), len(c))
            for terms in (weights * conditional_cdf, weights)
        )
        return np.where(np.isnan(c), np.nan, mass / total)

    def compute_quantile(self, probability: float) -> Array:
        """Return the (B,) quantiles at `probability`.

        The CDF's normal score is nearly linear, so secant steps from the normal approximation
        mostly converge after three evaluations. The other quantiles are found within a bracket.
        """
        z, (mean, sd) = special.ndtri(probability), self.approximate_moments()

        def compute_residual(value: Array, indices: Array) -> Array:
            cdf = np.clip(self.compute_cdf(value, indices), 1e-99, 1 - 1e-15)
            return np.asarray(special.ndtri(cdf) - z)

        quantiles, indices = mean + z * sd, np.arange(len(mean))
        residual = compute_residual(quantiles, indices)
        step = -residual * sd
        for _ in range(_MAX_SECANT_STEPS):
            quantiles[indices] += step
            previous, residual = residual, compute_residual(quantiles[indices], indices)
            step = np.where(residual == 0, 0, step * residual / (previous - residual))
            is_converged = np.abs(residual) * np.maximum(np.abs(previous), 1e-3) < 1e-8
            is_converged &= np.isfinite(step)
            quantiles[indices[is_converged]] += step[is_converged]
            indices, step, residual = (array[~is_converged] for array in (indices, step, residual))
            if not len(indices):
                return np.asarray(quantiles)
        # By independence, both variables exceed their marginal quantiles with a known probability.
        first, second = self.select_datasets(indices).margins
        low, high = (
            self.compute_value(first.compute_quantile(p), second.compute_upper_quantile(p))
            for p in (1 - np.sqrt(1 - probability), np.sqrt(probability))
        )
        fraction = find_root(
            lambda x, low, width, indices: compute_residual(low + x * width, indices),
            0, 1, low, high - low, indices, tolerance=1e-9,
        )  # fmt: skip
        quantiles[indices] = low + (high - low) * fraction
        return np.asarray(quantiles)

    def interpolate_quantile(self, probability: float) -> Array:
        """Approximate `compute_quantile`, where many consecutive data sets share their totals.

        Quantiles are less smooth at small shapes, so those regions are interpolated separately.
        """

        def compute_standardized(coordinates: Array, totals: Array) -> Array:
            def evaluate_tile(tile: slice) -> Array:
                distribution = self.build_from_coordinates(coordinates[tile], totals)
                mean, sd = distribution.approximate_moments()
                return np.asarray((distribution.compute_quantile(probability) - mean) / sd)

            tiles = split_into_tiles(len(coordinates), min(len(coordinates) // 2 + 1, 256))
            return np.concatenate(list(map_in_parallel(evaluate_tile, tiles)))

        totals, coordinates, (mean, sd) = self.totals, self.coordinates, self.approximate_moments()
        is_new = (np.abs(totals[1:] / totals[:-1] - 1) > 1e-12).any(axis=1)
        regions = np.append(0, np.cumsum(is_new))
        for parameter in chain(*self.margins):
            regions = 2 * regions + (parameter < _MIN_SMOOTH_SHAPE)
        order, standardized = np.argsort(regions, kind="stable"), np.empty(len(mean))
        is_direct = np.ones(len(mean), bool)
        for indices in np.split(order, 1 + np.flatnonzero(np.diff(regions[order]))):
            if len(indices) >= _MIN_INTERPOLATED_COUNT:
                function = partial(compute_standardized, totals=totals[indices[0]])
                standardized[indices], is_direct[indices] = (
                    evaluate_by_interpolation(
                        function, coordinates[indices], _INTERPOLATION_TOLERANCE
                    ),
                    False,
                )
        quantiles, direct = mean + sd * standardized, np.flatnonzero(is_direct)
        tiles = [direct[tile] for tile in split_into_tiles(len(direct), 256)]
        results = map_in_parallel(
            lambda tile: self.select_datasets(tile).compute_quantile(probability), tiles
        )
        for tile, result in zip(tiles, results, strict=True):
            quantiles[tile] = result
        return np.asarray(quantiles)

    def sample_first_dataset(self, rng: np.random.Generator, draw_count: int) -> Array:
        """Return (draw_count, 1) draws of the contrast."""
        (first, second), u = self.select_datasets(slice(1)).margins, rng.random((draw_count, 2))
        return self.compute_value(
            first.compute_quantile(u[:, :1]), second.compute_quantile(u[:, 1:])
        )
