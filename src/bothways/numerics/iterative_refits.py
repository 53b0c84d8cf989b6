"""Reweighted least-squares refits by conjugate gradients, for many terms and many more rows.

q W qᵀ is within about √(p/n) of the identity, so each iteration reduces the error by that factor.
An iteration costs 2p multiplications for each weight, and forming the matrix costs p²/2.
"""

import numpy as np

from bothways.core.data import Array
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.numerics.draws import FLOAT32_TOLERANCE
from bothways.numerics.units import Units
from bothways.numerics.weights import WEIGHT_COST, Weights

# A singular resample omits rows whose leverages sum to 1, and would go undetected. Below this
# leverage, it omits a given set of such rows with a probability under 1e-5.
_MAX_LEVERAGE = 0.087
_MAX_ROWS = 2**14
_MAX_ITERATIONS = 16
_WEIGHTS_PER_TILE = 2**18
_MIN_DRAWS_PER_TILE = 64


def is_iteration_faster(units: Units, weights: Weights) -> bool:
    """Return whether `refit_iteratively` applies to `units`, and is faster than `weights`' sums."""
    p, n = units.q.shape[1:]
    if units.starts is not None or units.frequencies is not None or not 10 * p < n <= _MAX_ROWS:
        return False
    iteration_count = 1 + np.log(FLOAT32_TOLERANCE) / np.log(np.sqrt(p / n))
    iterative_cost = iteration_count * (2 * p + 16) + WEIGHT_COST
    # Large sums and their Cholesky factors are limited by memory bandwidth.
    direct_cost = 2 * weights.sum_cost / weights.draw_count + 3 * p**3 / n
    return bool(iterative_cost < direct_cost and units.leverage.max() < _MAX_LEVERAGE)


def refit_iteratively(
    q: Array, residuals: Array, weights: Weights, smallest_se: float
) -> Array | None:
    """Return one data set's changes in θ, (p, draws), or None if a resample does not converge.

    `q` is (p, n). The error in any direction is a negligible fraction of `smallest_se`.
    """
    q, scores = q.astype(np.float32), (q * (residuals / smallest_se)).astype(np.float32)
    tolerance = len(q) * (3 * FLOAT32_TOLERANCE) ** 2

    def solve_tile(tile: slice) -> Array | None:
        w = weights.sample_rows(tile)
        remainder = w @ scores.T
        theta, direction = np.zeros_like(remainder), remainder.copy()
        squares, eta = np.vecdot(remainder, remainder)[:, None], np.empty_like(w)
        for _ in range(_MAX_ITERATIONS):
            np.matmul(direction, q, out=eta)
            product = np.multiply(eta, w, out=eta) @ q.T
            step_size = squares / np.vecdot(direction, product)[:, None]
            theta += step_size * direction
            remainder -= step_size * product
            previous, squares = squares, np.vecdot(remainder, remainder)[:, None]
            if squares.max() < tolerance:  # adding the remainder is one more iteration
                return np.asarray(theta + remainder)
            direction = remainder + squares / previous * direction
        return None

    tile_size = max(_WEIGHTS_PER_TILE // weights.unit_count, _MIN_DRAWS_PER_TILE)
    tiles = []
    for theta in map_in_parallel(solve_tile, split_into_tiles(weights.draw_count, tile_size)):
        if theta is None:
            return None
        tiles.append(theta)
    return np.asarray(np.vstack(tiles).T * np.float32(smallest_se))
