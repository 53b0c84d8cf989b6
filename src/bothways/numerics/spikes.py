"""Locate spikes in a density on (0, 1) that adaptive quadrature would not sample.

The results are panel edges on the logit scale t.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.core.threads import split_into_tiles

_MAX_SPIKE_COUNT = 5_000
_MIN_LOG_DENSITY = -700  # subnormal densities have too few significant digits
_GRID_OFFSETS = np.array([-32, -16, -8, -4, -3, -2, -1, 0, 1, 2, 3, 4, 8, 16, 32])
_LOGIT_OFFSETS = np.outer([-1, 1], np.geomspace(1e-14, 1e-4, 18)).ravel()


def find_spike_edges(log_density: Callable[[Array], Array], point_count: int) -> Array:
    """Return panel edges around the spikes and jumps of `log_density(t)` that a grid scan detects.

    The grid is t = sinh(u) for `point_count` equally spaced u in [−4, 4], so its spacing in p is
    at most 2.1 / `point_count`. A spike is a local maximum of the absolute fourth difference.
    """
    grid = np.sinh(np.linspace(-4, 4, point_count))
    values = np.concatenate(
        [log_density(grid[tile]) for tile in split_into_tiles(point_count, 2**14)]
    )
    np.maximum(values, _MIN_LOG_DENSITY, out=values)
    edges = []
    for stride in (1, 16, 256):
        roughness = np.abs(np.convolve(values[::stride], [1, -4, 6, -4, 1], "valid"))
        indices = np.flatnonzero(roughness > 1e-5)
        neighbors = sliding_window_view(np.pad(roughness, 4, constant_values=np.inf), 9)[indices]
        indices = indices[neighbors.argmax(axis=1) == 4]
        indices = indices[_select_spikes(roughness[indices])]
        edges.append(grid.take((indices[:, None] + 2 + _GRID_OFFSETS) * stride, mode="clip"))
    return np.unique(np.concatenate(edges))


def probe_round_numbers(log_density: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
    """Test `log_density(p)` for spikes of any width at short decimals and simple fractions.

    Return panel edges around the spikes, then the locations p and the log densities of spikes
    that are only a few floats wide, which no quadrature can integrate.
    """
    p = _list_round_numbers()
    near, far = 8 * np.spacing(p), 1e-4 * p * (1 - p)
    points = np.array([p, p - near, p + near, p - far, p + far])
    points = np.where(points < 1, points, p - near)
    values = np.maximum(log_density(points.ravel()), _MIN_LOG_DENSITY).reshape(points.shape)
    near_maximum = values[1:3].max(axis=0)
    heights = near_maximum - values[3:].max(axis=0)
    indices = np.flatnonzero((heights > 1e-5) & (far > near))
    centers = special.logit(p[indices[_select_spikes(heights[indices])]])
    is_unresolved = values[0] > near_maximum + 3
    return np.add.outer(centers, _LOGIT_OFFSETS).ravel(), p[is_unresolved], values[0, is_unresolved]


@cache
def _list_round_numbers() -> Array:
    """Return four-digit decimals, fractions with denominators up to 50, and values near 0 and 1."""
    decimals = np.arange(1, 10_000) / 10_000
    fractions = [k / n for n in range(3, 51) for k in range(1, n)]
    small = [m / 10**k for k in range(5, 100) for m in range(1, 100 if k < 16 else 10)]
    p = np.unique(np.concatenate([decimals, fractions, small, np.subtract(1, small)]))
    return np.asarray(p[p < 1])


def _select_spikes(heights: Array) -> Array:
    """Return the indices of all `heights` above 0.01, and of at least the 300 largest.

    Smaller heights can be rounding noise in the density, so their number is limited.
    """
    spike_count = np.count_nonzero(heights > 0.01)
    if spike_count > _MAX_SPIKE_COUNT:
        raise InputError(
            f"the prior's density has {spike_count:,} spikes or jumps, which is above the limit "
            f"of {_MAX_SPIKE_COUNT:,}. Smooth it, or give a mixture of Betas."
        )
    return np.argsort(-heights)[: max(spike_count, 300)]
