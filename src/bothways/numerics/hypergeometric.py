"""Fisher's noncentral hypergeometric distribution of a 2 × 2 table's first cell."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.threads import split_into_tiles

_MAX_SUMMED_WINDOW = 2**16  # counts on each side; beyond it, every cell is above a million
_NODES, _WEIGHTS = special.roots_legendre(200)


def _compute_summed_weights(cells: Array, half_width: int) -> tuple[Array, Array]:
    """Return the offsets from the observed count, and each table's log probability ratios."""
    steps, (y1, f1, y2, f2) = np.arange(half_width), cells[..., None]

    def compute_log_weights(a: Array, b: Array, c: Array, d: Array) -> Array:
        """Return log probability ratios as counts move one by one from b and c to a and d."""
        numerator = np.maximum(b - steps, 0) * np.maximum(c - steps, 0)
        return np.asarray(
            np.cumsum(np.log(numerator / ((a + steps + 1) * (d + steps + 1))), axis=1)
        )

    lower, upper = compute_log_weights(f1, y1, f2, y2), compute_log_weights(y1, f1, y2, f2)
    log_weights = np.hstack([lower[:, ::-1], np.zeros((len(y1), 1)), upper])
    return np.arange(-half_width, half_width + 1.0), log_weights


def _compute_integrated_weights(cells: Array, half_width: int) -> tuple[Array, Array]:
    """Replace each tail's sum by an integral from the offset −½, with Stirling's formula."""
    offsets = np.concatenate([_NODES - 1, _NODES + 1]) * half_width / 2 - 0.5
    x, shifts = cells[..., None] + 0.5, np.array([1, -1, -1, 1])[:, None, None] * offsets
    deviance = ((x + shifts) * np.log1p(shifts / x) - shifts).sum(axis=0)
    log_odds = np.log(x[0] / x[1] * x[3] / x[2])
    return offsets, np.log(np.tile(_WEIGHTS, 2)) - deviance - log_odds * offsets


class HypergeometricTails:
    """Upper tails of B tables, (4, B), over counts within `half_width` of the observed count."""

    def __init__(self, cells: Array, half_width: int) -> None:
        is_summed = half_width <= _MAX_SUMMED_WINDOW
        compute_weights = _compute_summed_weights if is_summed else _compute_integrated_weights
        self._offsets, self._log_weights = compute_weights(cells, half_width)
        self._half_width = len(self._offsets) // 2

    def compute_log_upper_tail(self, log_odds: Array, indices: Array) -> Array:
        """Return log P(first cell ≥ observed) for the tables at `indices`, given `log_odds`."""
        log_weights = self._log_weights[indices] + log_odds[:, None] * self._offsets
        weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
        return np.asarray(np.log(weights[:, self._half_width :].sum(axis=1) / weights.sum(axis=1)))


def group_tables_by_window(
    cells: Array, sd_count: float
) -> Iterator[tuple[Array, HypergeometricTails]]:
    """Yield indices and tails of the tables, (4, B), that share a window of `sd_count` SDs."""
    sd = np.sqrt(1 / (1 / (cells + 1)).sum(axis=0))
    diagonal_min: Array = np.minimum(cells[0], cells[3])
    off_diagonal_min: Array = np.minimum(cells[1], cells[2])
    support = np.maximum(diagonal_min, off_diagonal_min)
    min_half_width = np.clip(support, 4, sd_count * sd + sd_count**2)
    half_width = 2 ** np.ceil(np.log2(min_half_width))
    for window in np.unique(half_width):
        indices = np.flatnonzero(half_width == window)
        for tile in split_into_tiles(len(indices), int(2**16 // window)):
            yield indices[tile], HypergeometricTails(cells[:, indices[tile]], int(window))
