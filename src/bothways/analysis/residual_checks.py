"""Tests of residuals for unequal variance, heavy tails and correlation within clusters.

`frequencies` are the numbers of copies of the rows, or None.
"""

import numpy as np
from scipy import special

from bothways.core.data import Array

_MIN_BIN_SIZE = 15
_MAX_BINS = 10
_MAX_SORTED_ROWS = 20_000
_ALPHA = 0.005
_MIN_VARIANCE_Z = 2.7
_MIN_EXCESS_KURTOSIS = 1


def has_unequal_variance(row_weights: Array, residuals: Array) -> bool:
    """Test whether the spread of `residuals` depends on a contrast's `row_weights`.

    Koenker's and Glejser's statistics are studentized, so heavy tails do not inflate them. They
    have little power if a few `row_weights` are extreme, so the weights' ranks are tested too.
    """
    if len(residuals) < 3:
        return False
    correlations = np.corrcoef([row_weights**2, residuals**2, np.abs(residuals)])[0, 1:]
    if np.nan_to_num(np.abs(correlations)).max() * np.sqrt(len(residuals)) > _MIN_VARIANCE_Z:
        return True
    sample = _select_sample(len(residuals))
    keys, magnitudes = _round_ties(row_weights[sample]), np.abs(residuals[sample])
    correlations = np.corrcoef([magnitudes, *map(_compute_ranks, (keys, np.abs(keys)))])[0, 1:]
    z = np.nan_to_num(np.abs(correlations)).max() * np.sqrt(len(keys))
    return (
        bool(z > _MIN_VARIANCE_Z) or estimate_row_scales(residuals, row_weights, _ALPHA) is not None
    )


def _select_sample(row_count: int) -> slice:
    return slice(None, None, 1 + row_count // _MAX_SORTED_ROWS)


def _round_ties(values: Array) -> Array:
    """Rescale `values` so that those that differ only by rounding error are equal."""
    return np.asarray(np.round(values / (np.abs(values).max() or 1), 9))


def _compute_ranks(values: Array) -> Array:
    """Return midranks. Importing `scipy.stats.rankdata` would slow every command."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - counts / 2)[codes])


def estimate_row_scales(residuals: Array, key: Array, alpha: float) -> Array | None:
    """Return the mean magnitude of `residuals` in each row's quantile bin of `key`.

    Return None unless the bins differ at level `alpha` by Kruskal and Wallis's rank test.
    """
    bin_count = min(len(key) // _MIN_BIN_SIZE, _MAX_BINS)
    if bin_count < 2:
        return None
    sample, key = _select_sample(len(key)), _round_ties(key)
    edges = np.quantile(key[sample], np.arange(1, bin_count) / bin_count, method="lower")
    edges = np.unique([*edges, np.nextafter(key.max(), -np.inf)] if np.ptp(edges) == 0 else edges)
    bins, magnitudes = np.searchsorted(edges, key), np.abs(residuals)
    ranks = magnitudes[sample].argsort().argsort()
    counts = np.bincount(bins[sample])
    sums = np.bincount(bins[sample], (ranks - ranks.mean()) / ranks.std())
    statistic = np.sum(sums[counts > 0] ** 2 / counts[counts > 0])
    if not special.chdtrc(np.count_nonzero(counts) - 1, statistic) < alpha:
        return None
    scales = np.bincount(bins, magnitudes) / np.bincount(bins)
    return np.asarray(np.where(scales > 0, scales, 1)[bins])


def measure_tails(residuals: Array, frequencies: Array | None) -> tuple[float, float]:
    """Return the excess kurtosis, and Geary's ratio over its value for normal errors."""
    deviations = np.abs(residuals - np.average(residuals, weights=frequencies))
    squares = deviations * deviations
    first, second, fourth = (
        np.average(powers, weights=frequencies) for powers in (deviations, squares, squares**2)
    )
    return float(fourth / second**2 - 3), float(first / np.sqrt(2 / np.pi * second))


def has_heavy_tails(residuals: Array, frequencies: Array | None) -> bool:
    """Geary's ratio detects many large errors, and the kurtosis a few."""
    count = len(residuals) if frequencies is None else frequencies.sum()
    kurtosis, geary_ratio = measure_tails(residuals, frequencies)
    kurtosis_z, geary_z = kurtosis / np.sqrt(24 / count), (1 - geary_ratio) * np.sqrt(count) / 0.266
    return bool(kurtosis > _MIN_EXCESS_KURTOSIS and (kurtosis_z > 2.5 or geary_z > 1.8))


def is_skewed(values: Array) -> bool:
    """Test the skewness against its exact standard deviation under normality."""
    n, deviations = len(values), values - values.mean()
    squares = deviations * deviations
    skewness = np.divide(squares @ deviations / n, squares.mean() ** 1.5)
    return bool(n > 2 and abs(skewness) > 2.5 * np.sqrt(6 * (n - 2) / ((n + 1) * (n + 3))))


def has_cluster_correlation(residuals: Array, cluster: Array) -> bool:
    """Run the F test of a one-way ANOVA of `residuals` on the codes `cluster`."""
    centered, sizes = residuals - residuals.mean(), np.bincount(cluster)
    between = np.sum(np.bincount(cluster, centered) ** 2 / sizes)
    between_df, within_df = len(sizes) - 1, len(residuals) - len(sizes)
    f = np.divide(between * within_df, max(centered @ centered - between, 0) * between_df)
    return bool(special.fdtrc(between_df, within_df, f) < _ALPHA)
