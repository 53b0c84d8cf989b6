"""Reweighted least-squares refits that return a function of the coefficients and the weights."""

from collections.abc import Callable

import numpy as np

from bothways.core.data import Array
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.numerics.cholesky import (
    Cholesky,
    compute_packed_products,
    extract_lower_triangle,
    unpack_triangle,
)
from bothways.numerics.expansions.averages import Average
from bothways.numerics.expansions.plans import Resampling
from bothways.numerics.expansions.refits import QuadraticRefits
from bothways.numerics.expansions.resampling import (
    ExactValues,
    Refits,
    resample_average,
    resample_refits,
)
from bothways.numerics.weights import Weights

# Maps coefficients, (D, p), row multipliers, (D, n), and a (D, p) mask of the coefficients that
# are not identified to (D, K) values.
type Transform = Callable[[Array, Array, Array], Array]


def _compute_row_multipliers(resampling: Resampling, weights: Array) -> Array:
    """Return the (draws, n) factors on the rows' own weights, which include any frequencies."""
    frequencies, cluster = resampling.weights.frequencies, resampling.cluster
    values = weights if frequencies is None else weights / frequencies
    return values if cluster is None else np.asarray(values[:, cluster])


def _resample_exactly(weights: Weights, compute_exact: ExactValues, tile_size: int) -> Refits:
    def compute_tile(tile: slice) -> Array:
        draws = np.arange(tile.start, tile.stop)
        return compute_exact(weights.sample_rows(tile).astype(float), draws).T

    tiles = split_into_tiles(weights.draw_count, tile_size)
    return Refits.from_exact(np.hstack(list(map_in_parallel(compute_tile, tiles))))


def average_over_draws(
    average: Average, coefficients: Array, to_coefficients: Array, resampling: Resampling
) -> Refits:
    """Return `average` at each of `coefficients`, (D, p), under that draw's weights."""

    def average_exactly(weights: Array, draws: Array) -> Array:
        with np.errstate(all="ignore"):
            return average(coefficients[draws], _compute_row_multipliers(resampling, weights))

    if resampling.is_large and np.isfinite(coefficients).all():
        arguments = average, coefficients, to_coefficients, resampling, average_exactly
        if (result := resample_average(*arguments)) is not None:
            return result
    tile_size = max(2**17 // resampling.row_count, 8)
    return _resample_exactly(resampling.weights, average_exactly, tile_size)


def refit_linear_functional(
    transform: Average,
    coefficients: Array,
    to_coefficients: Array,
    q: Array,
    residuals: Array,
    weights: Weights,
    cluster: Array | None,
) -> Refits:
    """Return one data set's (K, draws) values. `q`, (p, n), is its orthonormal basis."""
    p, n = q.shape
    products = compute_packed_products(q) if p * p * n <= 2**26 else None
    scores, resampling = q * residuals, Resampling(weights, cluster, n)

    def refit_exactly(unit_weights: Array, _: Array) -> Array:
        multipliers = _compute_row_multipliers(resampling, unit_weights)
        if products is None:
            gram = extract_lower_triangle(np.stack([q * row @ q.T for row in multipliers]))
        else:
            gram = unpack_triangle(products @ multipliers.T, p)
        factor = Cholesky(gram)
        refits = coefficients + (to_coefficients @ factor.solve(scores @ multipliers.T)).T
        return transform(refits, multipliers, factor.detect_inestimable(to_coefficients[None])[0].T)

    if resampling.is_large:
        copies = resampling.copies
        expansion = QuadraticRefits(
            q, residuals / copies, 1 / copies, copies, to_coefficients, coefficients, coefficients
        )
        if (result := resample_refits(expansion, transform, resampling, refit_exactly)) is not None:
            return result
    tile_size = min(max(2**18 // n, min(4 * p, 2**21 // n)), 2**22 // p**2)
    return _resample_exactly(weights, refit_exactly, tile_size)
