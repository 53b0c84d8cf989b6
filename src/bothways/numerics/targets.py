"""The interface between posteriors and samplers, normal priors, and a tiled sum over rows."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Protocol, Self

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.core.threads import map_in_parallel, split_into_tiles

MAX_FLOAT32_EVENTS = 2**13  # in a float32 log density of counts, whose error is then below 0.003
_GROUP_SIZE = 20  # a float32 product overflows if its factors average above 84


class Target(Protocol):
    """B posteriors in d dimensions. `points` is (B, D, d)."""

    def compute_log_density(self, points: Array) -> Array:
        """Return the log density, (B, D), up to a constant for each data set."""

    def compute_gradient(self, points: Array) -> Array: ...

    def select_datasets(self, index: Array) -> Self: ...


class RowTarget(Target, Protocol):
    """A `Target` whose log density is a log prior plus a sum over `design_rows` rows."""

    @property
    def design_rows(self) -> int: ...

    def select_rows(self, rows: Array, multipliers: Array) -> Self:
        """Return the target for `rows`, (m,), with their weights times `multipliers`, (1, m)."""

    def measure_rows(self, center: Array, covariance: Array) -> Array:
        """Return each row's typical cubic term, (n,), in one data set's log density."""


@dataclass(frozen=True)
class NormalPrior:
    """rows·θ ~ N(offsets, I), with `rows` (B, J, p) and `offsets` (B, J)."""

    rows: Array
    offsets: Array

    def _standardize_points(self, points: Array) -> Array:
        return np.asarray(self.rows @ points.mT - self.offsets[..., None]).mT

    def compute_log_density(self, points: Array) -> Array:
        z = self._standardize_points(points)
        return np.asarray(-0.5 * np.einsum("bdj,bdj->bd", z, z))

    def compute_gradient(self, points: Array) -> Array:
        return np.asarray(-self._standardize_points(points) @ self.rows)

    @property
    def precision(self) -> Array:
        return np.asarray(self.rows.mT @ self.rows)

    def select_datasets(self, index: Array | slice) -> NormalPrior:
        return NormalPrior(select_datasets(self.rows, index), select_datasets(self.offsets, index))


def sum_logarithms(values: Array, weights: Array | None) -> Array:
    """Return Σ weights·log(values) over the rows of `values`, (B, n, D), which are at least 1.

    A logarithm costs as much as ten multiplications, so unweighted rows are multiplied in groups.
    """
    count, n, draw_count = values.shape
    if weights is None:
        stop = n - n % _GROUP_SIZE
        products = (
            values[:, :stop].reshape(count, _GROUP_SIZE, n // _GROUP_SIZE, draw_count).prod(axis=1)
        )
        total = np.log(products, out=products).sum(axis=1) + np.log(values[:, stop:].prod(axis=1))
        if np.isfinite(total).all():
            return np.asarray(total)
        weights = np.ones(n)
    return np.asarray(weights.astype(values.dtype) @ np.log(values, out=values))


def sum_over_rows(
    points: Array, matrix: Array, reduce_tile: Callable[[Array, slice], Array]
) -> Array:
    """Sum `reduce_tile((points @ matrix)ᵀ, rows)` over cache-sized tiles, and return (B, D).

    `points` is (B, D, k) and `matrix` is (B, k, n). `reduce_tile` may overwrite its tile. Tiles
    have the dtype of `matrix`, and sums are float64.
    """
    dataset_count, draw_count, n = *points.shape[:2], matrix.shape[-1]
    points = points.mT.astype(matrix.dtype, "C")
    row_tiles = split_into_tiles(n, 1024)
    points_per_tile = 2**17 // row_tiles[-1].stop if len(row_tiles) == 1 else 128
    sums = np.zeros((dataset_count, draw_count))

    def accumulate_blocks(batch: list[tuple[slice, slice]]) -> None:
        for (datasets, draws), rows in product(batch, row_tiles):
            tile = select_datasets(matrix, datasets)[..., rows].mT @ points[datasets, :, draws]
            sums[datasets, draws] += reduce_tile(tile, rows)

    dataset_tiles = split_into_tiles(dataset_count, points_per_tile // draw_count)
    blocks = list(product(dataset_tiles, split_into_tiles(draw_count, points_per_tile)))
    batches = [blocks[batch] for batch in split_into_tiles(len(blocks), 8 // len(row_tiles))]
    list(map_in_parallel(accumulate_blocks, batches))
    return sums
