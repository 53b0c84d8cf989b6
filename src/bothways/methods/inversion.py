"""The test that corresponds to an interval."""

from collections.abc import Callable

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.numerics.roots import find_root


def invert_interval(compute_limit: Callable[..., Array], null: Array, *counts: Array) -> Array:
    """Return `Estimates.below` as Φ(−z), for the z at which a limit equals `null`.

    `compute_limit(z, *counts)` is the lower limit at positive z, and the upper at negative z.
    """

    def compute_residual(z: Array, null: Array, *counts: Array) -> Array:
        return np.asarray(compute_limit(z, *counts) - null)

    # A limit need not be monotone at extreme levels, so bracket the first crossing.
    sign = np.sign(compute_limit(np.array(1e-9), *counts) - null)
    bracket = np.full(sign.shape, 38.0)
    for z in (19, 9, 6, 4, 3, 2):
        bracket = np.where(sign * compute_residual(sign * z, null, *counts) <= 0, z, bracket)
    has_root = sign * compute_residual(sign * bracket, null, *counts) <= 0
    root = find_root(compute_residual, 1e-9 * sign, sign * bracket, null, *counts, tolerance=1e-11)
    root = np.where(has_root, root, 38 * sign)
    return np.asarray(np.where(np.isnan(sign), np.nan, special.ndtr(-root)))
