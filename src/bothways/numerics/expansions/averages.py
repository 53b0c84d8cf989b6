"""Reweighted averages of the rows' predictions, from weighted sums of their values and slopes.

Shapes: N coefficient vectors, G groups of rows, S predictions for each row, and K results.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from bothways.core.data import Array
from bothways.core.threads import split_into_tiles
from bothways.numerics.cholesky import compute_packed_products
from bothways.numerics.expansions.plans import RemainderPlan, Resampling
from bothways.numerics.expansions.refits import Steps
from bothways.numerics.least_squares import combine_basis_vectors
from bothways.numerics.row_samples import RowSample


class Average(Protocol):
    """K functions of weighted means of the rows' predictions."""

    @property
    def weights(self) -> Array:
        """The rows' weights in each group, (G, n)."""

    @property
    def column_indices(self) -> Array:
        """The indices of the coefficients that are set to the same value in every row."""

    def predict_rows(self, coefficients: Array, rows: Array | slice) -> Array:
        """Return the predictions at `coefficients`, (N, p), as (N, S, rows)."""

    def combine_means(self, means: Array) -> Array:
        """Return the (N, K) results for `means`, (N, G, S)."""

    def __call__(
        self,
        coefficients: Array,
        multipliers: Array,
        is_unknown: Array | None = None,
        is_separated: Array | None = None,
    ) -> Array:
        """Return the (N, K) results without an expansion, as a `Transform` does.

        `is_separated`, (N, p), marks the coefficients that are finite substitutes for ±∞.
        """


@dataclass(frozen=True)
class ExpandedAverage:
    """`average` at the coefficients `center` + `to_coefficients` @ δ.

    `probes`, (N, p), are typical values of δ. `source_rows` maps the resampled rows to those of
    `average`, and `weights`, (G, resampled rows), is for one copy of each.
    """

    average: Average
    center: Array
    to_coefficients: Array
    probes: Array
    source_rows: Array
    weights: Array

    def _predict_rows(self, delta: Array, rows: Array | slice) -> Array:
        coefficients = self.center + delta @ self.to_coefficients.T
        return self.average.predict_rows(coefficients, self.source_rows[rows])

    @cached_property
    def _typical_change(self) -> float:
        return float(np.median(np.abs(self.probes))) or 1e-2

    def _expand_rows(self, rows: Array | slice) -> Array:
        """Return the predictions and their forward differences in δ, (1 + p, S, rows)."""
        step, p = 1e-3 * self._typical_change, len(self.center)
        values = self._predict_rows(step * np.eye(p + 1, p, -1), rows)
        values[1:] = (values[1:] - values[0]) / step
        return values

    def _compute_remainders(self, delta: Array, rows: Array | slice, terms: Array) -> Array:
        values = self._predict_rows(delta, rows)
        return np.asarray(values - np.tensordot(np.insert(delta, 0, 1, axis=1), terms, 1))

    @cached_property
    def feature_count(self) -> int:
        return len(self.weights) * (1 + self._expand_rows(slice(1)).size)

    @property
    def is_first_order(self) -> Array:
        """A mask of the features other than the slopes."""
        count = len(self.weights) * (1 + self._expand_rows(slice(1)).shape[1])
        return np.asarray(np.arange(self.feature_count) < count)

    def measure_rows(self, copies: Array) -> tuple[Array, Array]:
        """Return the `magnitudes` of `generate_plans`, and the rows' (K, n) influence."""
        weights = self.weights * copies
        tiles = split_into_tiles(len(copies), 2**17 // self.feature_count)
        sums = sum(self._expand_rows(rows) @ weights[:, rows].T for rows in tiles)
        means, slopes = np.split(np.asarray(sums).mT, [1])
        # The Jacobian of the results in the means, by forward differences.
        steps = 1e-6 * (np.abs(means) + np.abs(np.tensordot(self.probes, slopes, 1)).max(axis=0))
        shifts = np.eye(means.size).reshape(-1, *means.shape[1:]) * steps
        changes = self.average.combine_means(means + shifts) - self.average.combine_means(means)
        jacobian = np.nan_to_num(changes.T / steps.ravel(), posinf=0, neginf=0)
        jacobian = jacobian.reshape(-1, *means.shape[1:])
        errors = np.einsum("np,pgs,kgs->nk", self.probes, slopes, jacobian, optimize=True)
        scale = np.sqrt(np.mean(errors**2, axis=0))
        jacobian /= np.where(scale > 0, scale, np.inf)[:, None, None]

        probes = np.vstack([self.probes, -self.probes])

        def measure_tile(rows: slice) -> Array:
            terms = self._expand_rows(rows)
            row_jacobian = jacobian.mT @ weights[:, rows]
            remainders = self._compute_remainders(probes, rows, terms)
            effects, mirrored = np.split(np.einsum("nsm,ksm->nkm", remainders, row_jacobian), 2)
            # The odd part is the cubic term, which remains when the tensors hold the quadratic.
            squares = [np.mean(each**2, axis=0) for each in (effects, (effects - mirrored) / 2)]
            influence = np.einsum("sm,ksm->km", terms[0], row_jacobian)
            influence -= np.vecdot(jacobian, means) @ weights[:, rows]
            return np.vstack([np.sqrt(np.max(squares, axis=1)), influence])

        measures = np.hstack([*map(measure_tile, tiles)])
        return measures[[0, 1, 1]], measures[2:]

    def sum_tensors(self, plan: RemainderPlan) -> Array | None:
        """A tensor maps the packed products of δ to the quadratic term of the G·S totals."""
        if plan.degree == 2:
            return None
        p, step = len(self.center), 1e-2 * self._typical_change
        (first, second), shifts = np.triu_indices(p), step * np.eye(p + 1, p, -1)
        points = np.vstack([shifts, shifts[1 + first] + shifts[1 + second]])

        def compute_factors(rows: Array) -> tuple[Array, Array]:
            return self.weights[:, rows], self._predict_rows(points, rows).reshape(-1, len(rows))

        sums = plan.sum_tensors(compute_factors)
        sums = np.moveaxis(sums.reshape(*sums.shape[:2], len(points), -1), 2, 0)
        differences = sums[p + 1 :] - sums[1 + first] - sums[1 + second] + sums[0]
        differences[first == second] /= 2
        return np.asarray(
            differences.swapaxes(0, 1).reshape(-1, len(first), sums[0, 0].size) / step**2
        )

    def compute_features(self, rows: Array | slice, is_exact: Array) -> Array:
        """Return (F, rows) features. The exact rows count only in the groups' total weights."""
        terms, weights = self._expand_rows(rows) * ~is_exact, self.weights[:, rows]
        products = terms[:, None] * weights[:, None]
        return np.vstack([weights, products.reshape(-1, weights.shape[1])])

    def compute_values(
        self, sums: Array, delta: Array, sample: RowSample, weights: Array, tensors: Array | None
    ) -> Array:
        """Return (D, K) results at `delta`. The other arguments are those of `solve`."""
        rows, group_count = sample.rows, len(self.weights)
        moments = sums[group_count:].reshape(delta.shape[1] + 1, group_count, -1, len(delta))
        totals = np.einsum("dj,jgsd->dgs", np.insert(delta, 0, 1, axis=1), moments)
        if tensors is not None:
            products = compute_packed_products(delta.T).T
            totals += combine_basis_vectors(tensors, products).reshape(totals.shape)
        if len(rows):
            terms = self._expand_rows(rows) * ~sample.is_exact[rows]
            remainders = self._compute_remainders(delta, rows, terms) * weights[:, None]
            totals += np.tensordot(remainders, (self.weights[:, rows] * sample.factors).T, 1).mT
        return self.average.combine_means(totals / sums[:group_count].T[..., None])

    def detect_unresolved(self, steps: Steps, limits: Array) -> Array:
        """Return a (D,) mask of refits in which a coefficient of every row has a new limit."""
        values, limits = (a[..., self.average.column_indices] for a in (steps.contrasts, limits))
        return np.asarray((~np.isfinite(values) & (values != limits)).any(axis=1))


def expand_average(
    average: Average, resampling: Resampling, center: Array, to_coefficients: Array, probes: Array
) -> ExpandedAverage:
    """Resampled rows beyond those of `average` repeat them, and share their weight by `copies`."""
    n = average.weights.shape[1]
    rows = np.arange(resampling.row_count) % n
    weights = (average.weights / resampling.copies.reshape(-1, n).sum(axis=0))[:, rows]
    return ExpandedAverage(average, center, to_coefficients, probes, rows, weights)
