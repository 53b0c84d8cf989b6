"""Means, sums, variances and correlations, with their gradients, from weighted sums of powers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bothways.core.data import Array
from bothways.models.statistic_definition import MOMENT_AGGREGATES, Aggregate

type Monomial = tuple[int, ...]  # the sorted indices of the columns in a product; () is 1
type Gradient = list[tuple[Monomial, Any]]  # the addends of the derivatives in the sums

CANCELLATION_TOLERANCE = 1e-13  # a difference below this fraction of its operands is 0


def list_monomials(aggregates: Iterable[Aggregate]) -> list[Monomial]:
    """Return the products whose sums the moments among `aggregates` need, starting with ()."""
    monomials: list[Monomial] = [()]
    for aggregate in aggregates:
        columns = sorted(aggregate.columns) if aggregate.name in MOMENT_AGGREGATES else []
        monomials += [(i,) for i in columns]
        if aggregate.name not in ("mean", "sum"):
            monomials += [(i, j) for i in columns for j in columns if i <= j]
    return list(dict.fromkeys(monomials))


def scale_gradient(gradient: Gradient, factor: Any) -> Gradient:
    return [(monomial, value * factor) for monomial, value in gradient]


@dataclass(frozen=True)
class Standardization:
    """The columns' `centers` and `scales`, (C, B, 1), which keep sums of powers from cancelling.

    The center is 0 or an observed value, and the scale is a power of 2. So sums of integers stay
    exact, and a denominator of 0 is detected.
    """

    centers: Array
    scales: Array

    @classmethod
    def from_values(cls, values: Array) -> Self:
        """`values` is (C, B, n)."""
        low, high = values.min(axis=-1, keepdims=True), values.max(axis=-1, keepdims=True)
        centers = np.where(np.minimum(np.abs(low), np.abs(high)) > high - low, values[..., :1], 0)
        return cls(
            centers, np.ldexp(1.0, np.frexp(np.maximum(high - centers, centers - low))[1] - 1)
        )

    def fill_features(self, values: Array, monomials: list[Monomial], out: Array) -> None:
        """Write the `monomials` of the standardized `values`, (C, B, n), to `out`, (m, B, n)."""
        for row, monomial in zip(out, monomials):
            if len(monomial) == 1:
                np.subtract(values[monomial], self.centers[monomial], out=row)
                row /= self.scales[monomial]
            elif monomial:
                np.multiply(*(out[monomials.index((i,))] for i in monomial), out=row)
            else:
                row[...] = 1

    def compute_aggregate(
        self, aggregate: Aggregate, sums: Mapping[Monomial, Array]
    ) -> tuple[Array, Gradient]:
        """Return the value of `aggregate` and its gradient, from `sums`, each (B, D)."""
        count, i = sums[()], aggregate.columns[0]
        center, scale = self.centers[i], self.scales[i]
        if aggregate.name == "sum":
            return center * count + scale * sums[i,], [((), center), ((i,), scale)]
        if aggregate.name == "mean":
            mean = sums[i,] / count
            slope = scale / count
            return center + scale * mean, [((), -slope * mean), ((i,), slope)]
        if aggregate.name == "cor":
            return _compute_correlation(sums, *sorted(aggregate.columns))
        squares, gradient = _compute_cross_product(sums, i, i)
        variance = squares / (count - 1)
        gradient = scale_gradient([*gradient, ((), -variance)], 1 / (count - 1))
        if aggregate.name == "var":
            return scale**2 * variance, scale_gradient(gradient, scale**2)
        sd = np.sqrt(variance)
        return scale * sd, scale_gradient(gradient, np.where(sd > 0, scale / (2 * sd), 0))


def _compute_cross_product(
    sums: Mapping[Monomial, Array], i: int, j: int
) -> tuple[Array, Gradient]:
    """Return the sum of the products of two columns' deviations from their means."""
    first_mean, second_mean = sums[i,] / sums[()], sums[j,] / sums[()]
    value = sums[i, j] - first_mean * sums[j,]
    if i == j:
        value = np.where(value > CANCELLATION_TOLERANCE * sums[i, i], value, 0)
    gradient: Gradient = [((i, j), 1.0), ((i,), -second_mean), ((j,), -first_mean)]
    return value, [*gradient, ((), first_mean * second_mean)]


def _compute_correlation(sums: Mapping[Monomial, Array], i: int, j: int) -> tuple[Array, Gradient]:
    (xy, xy_gradient), (xx, xx_gradient), (yy, yy_gradient) = (
        _compute_cross_product(sums, *pair) for pair in ((i, j), (i, i), (j, j))
    )
    norm = np.sqrt(np.where(xx * yy > 0, xx * yy, np.nan))
    r = xy / norm
    r = np.where(np.abs(r) > 1 - CANCELLATION_TOLERANCE, np.sign(r), r)
    return r, [
        *scale_gradient(xy_gradient, 1 / norm),
        *scale_gradient(xx_gradient, -r / (2 * xx)),
        *scale_gradient(yy_gradient, -r / (2 * yy)),
    ]
