"""Adaptive Chebyshev interpolation of an expensive smooth function of two variables."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from bothways.core.data import Array
from bothways.core.threads import split_into_tiles

_DEGREES = (6, 12, 24, 48)  # the nodes of each degree include those of the one before


def evaluate_by_interpolation(
    function: Callable[[Array], Array], points: Array, tolerance: float
) -> Array:
    """Return `function(points)`, (N,), for the (N, 2) `points`, to about `tolerance`.

    The degree along an axis of the bounding box is doubled until its last coefficients are below
    `tolerance`. If that needs too many nodes, the points are split or evaluated directly.
    """
    low, high = points.min(axis=0), points.max(axis=0)
    center, radius = (low + high) / 2, np.maximum((high - low) / 2, 1e-300)
    levels, values, errors = np.zeros(2, int), np.full((_DEGREES[-1] + 1,) * 2, np.nan), radius
    nodes = np.cos(np.linspace(0, np.pi, _DEGREES[-1] + 1))
    while levels.max() < len(_DEGREES):
        degrees = [_DEGREES[level] for level in levels]
        if (degrees[0] + 1) * (degrees[1] + 1) > len(points):
            return function(points)
        strides = tuple(slice(None, None, _DEGREES[-1] // degree) for degree in degrees)
        grid, axes = values[strides], [nodes[stride] for stride in strides]
        rows, columns = np.nonzero(np.isnan(grid))
        new_points = center + radius * np.column_stack([axes[0][rows], axes[1][columns]])
        grid[rows, columns] = function(new_points)
        if not np.isfinite(grid).all():
            break
        coefficients = chebyshev.chebfit(
            axes[1], chebyshev.chebfit(axes[0], grid, degrees[0]).T, degrees[1]
        ).T
        errors = np.array([np.abs(coefficients[-2:]).max(), np.abs(coefficients[:, -2:]).max()])
        if errors.max() < tolerance:
            return _evaluate_series(coefficients, (points - center) / radius)
        levels += errors >= tolerance
    axis = errors.argmax()
    is_low = points[:, axis] < center[axis]
    if is_low.all() or not is_low.any():
        return function(points)
    result = np.empty(len(points))
    for mask in (is_low, ~is_low):
        result[mask] = evaluate_by_interpolation(function, points[mask], tolerance)
    return result


def _evaluate_series(coefficients: Array, points: Array) -> Array:
    """Equal `chebval2d`, but use one matrix product for each tile of `points`."""

    def evaluate_tile(tile: slice) -> Array:
        first, second = (
            chebyshev.chebvander(x, size - 1).T
            for x, size in zip(points[tile].T, coefficients.shape)
        )
        return np.asarray(np.einsum("in,in->n", first, coefficients @ second))

    return np.concatenate(list(map(evaluate_tile, split_into_tiles(len(points), 2048))))
