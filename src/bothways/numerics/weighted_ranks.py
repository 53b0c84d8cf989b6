"""Spearman's correlation under D sets of row weights, (n, D).

With integer weights, it equals that of the repeated rows.
"""

from collections.abc import Sequence

import numpy as np

from bothways.core.data import Array

_BLOCK_SIZE = 16


def count_tie_ranges(sorted_values: Array, order: Array) -> Array:
    """Return the count of values below each row's and up to it, (..., 2, n), in the rows' order."""
    ranges = np.empty((*order.shape[:-1], 2, order.shape[-1]), np.intp)
    for index in np.ndindex(order.shape[:-1]):
        values = sorted_values[index]
        ranges[index][0, order[index]] = values.searchsorted(values, "left")
        ranges[index][1, order[index]] = values.searchsorted(values, "right")
    return ranges


def _accumulate_weights(weights: Array, order: Array) -> Array:
    """Return 0 and the cumulative sums of `weights[order]`, (n + 1, D).

    `np.cumsum` is not vectorized, so it runs only over the totals of blocks of rows.
    """
    n, draw_count = weights.shape
    blocks = np.empty((n // _BLOCK_SIZE + 1, _BLOCK_SIZE, draw_count))
    rows = blocks.reshape(-1, draw_count)
    rows[0] = rows[n + 1 :] = 0
    weights.take(order, axis=0, out=rows[1 : n + 1], mode="clip")
    for index in range(1, _BLOCK_SIZE):
        blocks[:, index] += blocks[:, index - 1]
    blocks[1:] += blocks[:-1, -1:].cumsum(axis=0)
    return rows[: n + 1]


def _compute_centered_ranks(weights: Array, order: Array, tie_ranges: Array) -> Array:
    """Return twice each row's midrank, less the weighted mean of those, (n, D)."""
    cumulative = _accumulate_weights(weights, order)
    ranks = cumulative.take(tie_ranges[0], axis=0)
    ranks += cumulative.take(tie_ranges[1], axis=0)
    ranks -= cumulative[-1]
    return np.asarray(ranks)


def compute_rank_correlation(
    weights: Array, orders: Sequence[Array], tie_ranges: Sequence[Array]
) -> Array:
    """Return the correlation, (D,), of two columns with the sort `orders` and `tie_ranges`."""
    x, y = (_compute_centered_ranks(weights, *each) for each in zip(orders, tie_ranges))
    xy, xx, yy = (np.einsum("nd,nd,nd->d", weights, a, b) for a, b in ((x, y), (x, x), (y, y)))
    return np.asarray(np.clip(xy / np.sqrt(xx * yy), -1, 1))
