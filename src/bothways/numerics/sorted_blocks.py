"""Exact weighted quantiles and trimmed means, without a pass over all rows for each draw.

The sorted rows are split into K blocks. One matrix product gives each block's total weight under D
sets of unit weights, (D, U). A draw then needs only the blocks that hold its cut points.
With integer weights, each result equals that of the repeated values.
"""

from functools import cached_property
from math import isqrt

import numpy as np

from bothways.core.data import Array

_GATHER_COST = 320  # of one row's weight, in multiplications of a matrix product
_MAX_TABLE_SIZE = 2**23


def count_blocks(row_count: int, unit_count: int) -> int:
    """Return the K that balances the matrix product against the work within a block."""
    count = isqrt(_GATHER_COST * row_count // (unit_count + _GATHER_COST // 8))
    return max(min(count, row_count, _MAX_TABLE_SIZE // unit_count), 1)


class SortedBlocks:
    """Sorted `values`, (n,), whose rows belong to the `units`, (n,), numbered from 0."""

    def __init__(self, values: Array, units: Array, unit_count: int, block_count: int) -> None:
        self._values, self._units, self._unit_count = values, units, unit_count
        self._block_size = -(-len(values) // block_count)
        self._block_count = -(-len(values) // self._block_size)
        self._center = values[len(values) // 2]

    def _sum_by_block(self, values: Array | None) -> Array:
        """Return the sums of `values`, or the row counts, by block and unit, (K, U)."""
        cells = np.arange(len(self._units)) // self._block_size * self._unit_count + self._units
        sums = np.bincount(cells, values, self._block_count * self._unit_count)
        return sums.reshape(self._block_count, -1).astype(float, copy=False)

    @cached_property
    def _cumulative_counts(self) -> Array:
        """Each unit's rows before each block, and in all, (K + 1, U)."""
        return np.vstack([np.zeros(self._unit_count), self._sum_by_block(None).cumsum(axis=0)])

    @cached_property
    def _deviation_sums(self) -> Array:
        return self._sum_by_block(self._values - self._center)

    def _select_block(self, weights: Array, edges: Array, position: Array) -> tuple[Array, ...]:
        """Return each draw's block that holds the cumulative weight `position`, (D,).

        Its rows' indices, (m, D), and their cumulative weights, (m + 1, D), follow. `edges`,
        (K + 1, D), is the cumulative weight before each block.
        """
        draws = np.arange(len(weights))
        block = (edges[1:-1] <= position).sum(axis=0)
        rows = np.arange(self._block_size)[:, None] + block * self._block_size
        cumulative = np.empty((self._block_size + 1, len(weights)))
        cumulative[0] = edges[block, draws]
        cells = self._units.take(rows, mode="clip")
        cells += draws * self._unit_count
        weights.take(cells, out=cumulative[1:], mode="clip")
        cumulative.cumsum(axis=0, out=cumulative)
        return block, rows, cumulative

    def compute_quantile(self, weights: Array, level: float) -> Array:
        """Return the quantile of NumPy and R, which interpolates between order statistics, (D,)."""
        edges = self._cumulative_counts @ weights.T
        total, neighbours = edges[-1], []
        fraction, rank = np.modf(np.maximum(total - 1, 0) * level)
        for step in 0.5, 1.5:
            position = np.minimum(rank + step, total - np.minimum(total / 2, 0.5))
            _, rows, cumulative = self._select_block(weights, edges, position)
            index = rows[0] + (cumulative[1:-1] <= position).sum(axis=0)
            neighbours.append(self._values.take(index, mode="clip"))
        low, high = neighbours
        return np.asarray(np.where(total > 0, low + fraction * (high - low), np.nan))

    def compute_trimmed_mean(self, weights: Array, fraction: float) -> Array:
        """Return the mean without floor(`fraction` × the total weight) at each end, (D,).

        A trimmed value gets a weight of exactly 0, so an outlier adds no rounding error.
        """
        edges = self._cumulative_counts @ weights.T
        lower = np.floor(fraction * (1 + 1e-12) * edges[-1])
        upper = edges[-1] - lower
        blocks, partial_sums = [], []
        for position in lower, upper:
            block, rows, cumulative = self._select_block(weights, edges, position)
            retained = np.diff(np.minimum(np.maximum(cumulative, lower), upper), axis=0)
            deviations = self._values.take(rows, mode="clip") - self._center
            blocks.append(block)
            partial_sums.append(np.einsum("md,md->d", retained, deviations))
        indices = np.arange(self._block_count)[:, None]
        is_inner = (indices > blocks[0]) & (indices < blocks[1])
        total = np.where(is_inner, self._deviation_sums @ weights.T, 0).sum(axis=0)
        total += partial_sums[0] + np.where(blocks[1] > blocks[0], partial_sums[1], 0)
        return np.asarray(self._center + total / (upper - lower))
