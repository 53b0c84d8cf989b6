"""The summed resampling weights of units that each represent several identical units.

The sum is a multinomial count, a gamma variable, or a sum of signs. NumPy takes 50 to 300 ns for
one, so many units get theirs from tables of quantiles instead.
"""

from functools import cache

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.numerics.multinomial import sample_random_bits

# From this count, Poisson counts replace the multinomial. A refit depends only on the weights'
# ratios, so the random total changes its variance by a fraction of about 1/total.
_MIN_TABULATED_UNITS = 256
_TABLE_BITS = 12
# A larger frequency shifts and scales the table below it, whose skewness is at most 0.03 higher.
_TABULATED_FREQUENCIES = np.r_[np.arange(16), np.rint(16 * 1.25 ** np.arange(25))]


@cache
def _build_quantile_table(scheme: str, frequency: int) -> Array:
    """Return the quantiles of the sum of `frequency` weights, at the middles of equal bins."""
    levels = (np.arange(2**_TABLE_BITS) + 0.5) / 2**_TABLE_BITS
    if not frequency:
        return np.zeros(len(levels))
    if scheme == "exponential":
        return np.asarray(special.gammaincinv(frequency, levels))
    if scheme == "multinomial":
        cdf = special.pdtr(np.arange(2 * frequency + 20), frequency)
        return np.asarray(cdf.searchsorted(levels), float)
    cdf = special.bdtr(np.arange(frequency + 1), frequency, 0.5)
    return np.asarray(2.0 * cdf.searchsorted(levels) - frequency)


def _sample_from_tables(
    rng: np.random.Generator, scheme: str, frequencies: Array, draw_count: int
) -> Array:
    nearest = _TABULATED_FREQUENCIES[_TABULATED_FREQUENCIES.searchsorted(frequencies, "right") - 1]
    distinct, codes = np.unique(nearest, return_inverse=True)
    tables = np.concatenate([_build_quantile_table(scheme, int(each)) for each in distinct])
    bits = sample_random_bits(rng, draw_count * len(frequencies), np.uint16) >> 16 - _TABLE_BITS
    weights = tables.take(bits.reshape(draw_count, -1) + (codes << _TABLE_BITS), mode="wrap")
    if (nearest < frequencies).any():
        scales = np.sqrt(frequencies / np.maximum(nearest, 1))
        weights *= scales
        weights += 0 if scheme == "rademacher" else frequencies - scales * nearest
    return np.asarray(weights)


def sample_frequency_weights(
    rng: np.random.Generator, scheme: str, frequencies: Array, totals: Array
) -> Array:
    """Return (draws, units) weights. `totals` counts each multinomial draw's resampled units."""
    shape = len(totals), len(frequencies)
    if np.count_nonzero(frequencies) >= _MIN_TABULATED_UNITS:
        return _sample_from_tables(rng, scheme, frequencies, len(totals))
    if scheme == "exponential":
        return rng.standard_gamma(frequencies, shape)
    if scheme == "rademacher":
        return np.asarray(2 * rng.binomial(frequencies.astype(np.int64), 0.5, shape) - frequencies)
    return rng.multinomial(totals, frequencies / max(frequencies.sum(), 1)).astype(float)
