"""Buckets and the quantile shortcut, against the resampling that they replace."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from bothways.core.streams import Stream
from bothways.numerics import order_statistics
from bothways.numerics.buckets import BucketedWeights, is_bucketed
from bothways.numerics.sorted_blocks import SortedBlocks
from bothways.numerics.weighted_ranks import compute_rank_correlation, count_tie_ranges
from bothways.numerics.weights import Weights


def generate_features(n):
    """Return a constant, a normal with an offset, sparse revenue, and dummies of 18 and 600."""
    rng = np.random.default_rng(0)
    revenue = rng.lognormal(0, 1.5, n) * (rng.random(n) < 0.03)
    dummies = np.arange(n) < [[18], [600]]
    return np.vstack([np.ones(n), rng.normal(5, 1, n), revenue, dummies])


def sample_bucketed_sums(features, scheme, feature_count, draw_count=4000):
    weights = Weights(scheme, features.shape[1], draw_count, Stream(1), feature_count)
    assert is_bucketed(weights)
    bucketed = BucketedWeights(weights, (stats.zscore(features[1:], axis=1) ** 2).sum(axis=0))
    tiles = bucketed.map_sums(lambda tile, dtype: features[:, tile], lambda sums: sums(np.float64))
    return np.hstack(list(tiles))


@pytest.mark.parametrize("feature_count", [5, 100, 300])
@pytest.mark.parametrize("scheme", ["multinomial", "exponential", "rademacher"])
def test_bucketed_sums_have_the_cumulants_of_the_full_resampling(scheme, feature_count):
    features = generate_features(20_000)
    sums = sample_bucketed_sums(features, scheme, feature_count)
    if scheme == "multinomial":
        assert sums[0] == pytest.approx(20_000)
        features, sums = features[1:], sums[1:]
    mean = features.sum(axis=1) * (scheme != "rademacher")
    centered = features - features.mean(axis=1, keepdims=True) * (scheme == "multinomial")
    sd = np.linalg.norm(centered, axis=1)
    weight_skewness = {"multinomial": 1, "exponential": 2, "rademacher": 0}[scheme]
    assert (sums.mean(axis=1) - mean) / sd == pytest.approx(0, abs=0.06)
    assert np.cov(sums) / np.outer(sd, sd) == pytest.approx(
        centered @ centered.T / np.outer(sd, sd), abs=0.08
    )
    expected_skewness = weight_skewness * (centered**3).sum(axis=1) / sd**3
    assert stats.skew(sums, axis=1) == pytest.approx(expected_skewness, abs=0.2)


def test_first_order_features_have_their_exact_covariance_among_many():
    features = np.random.default_rng(0).exponential(size=(300, 5000))
    weights = Weights("multinomial", 5000, 100, Stream(1), 300)
    bucketed = BucketedWeights(weights, features[0], first_order=np.array([3, 299]))
    (block,) = bucketed.generate_blocks(lambda tile, dtype: features[:, tile])
    selected, is_kept = features[[3, 299]], bucketed.is_kept
    deviations = selected - selected[:, ~is_kept].mean(axis=1, keepdims=True)
    reduced = block.features[[3, 299]]
    assert reduced @ reduced.T == pytest.approx(deviations @ deviations.T)


def test_a_rare_dummy_keeps_its_discrete_distribution():
    counts = sample_bucketed_sums(generate_features(20_000), "multinomial", 5)[3]
    assert (counts == counts.round()).all()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 120), st.integers(1, 40), st.integers(1, 30), st.integers(0, 2**32))
def test_integer_unit_weights_equal_repeated_values(n, unit_count, block_count, seed):
    rng = np.random.default_rng(seed)
    values, units = np.sort(rng.normal(size=n).round(1)), rng.integers(unit_count, size=n)
    weights = rng.poisson(1, (6, unit_count)).astype(float)
    weights[:, units[n // 2]] += 1
    repeated = [values.repeat(row[units].astype(int)) for row in weights]
    blocks = SortedBlocks(values, units, unit_count, block_count)
    for level in (0.001, 0.3, 0.5, 0.99):
        expected = [np.quantile(x, level) for x in repeated]
        assert blocks.compute_quantile(weights, level) == pytest.approx(expected)
    for fraction in (0, 0.2, 0.45):
        expected = [stats.trim_mean(x, fraction) for x in repeated]
        assert blocks.compute_trimmed_mean(weights, fraction) == pytest.approx(expected)


@pytest.mark.parametrize("block_count", [1, 3, 7])
def test_trimmed_outliers_add_no_rounding_error(block_count):
    values, weights = np.r_[-1e200, np.arange(98.0), 1e200], np.ones((2, 100))
    blocks = SortedBlocks(values, np.arange(100), 100, block_count)
    assert (blocks.compute_trimmed_mean(weights, 0.05) == 48.5).all()


@pytest.mark.parametrize("n", [15, 16, 33, 700])
def test_rank_correlation_under_integer_weights_equals_that_of_repeated_rows(n):
    rng = np.random.default_rng(n)
    columns, counts = rng.normal(size=(2, n)).cumsum(axis=0).round(1), rng.poisson(1, n)
    orders = columns.argsort()
    tie_ranges = count_tie_ranges(np.sort(columns), orders)
    actual = compute_rank_correlation(counts[:, None].astype(float), orders, tie_ranges)
    assert actual == pytest.approx(stats.spearmanr(*columns.repeat(counts, axis=1)).statistic)


@pytest.mark.parametrize("n", [1, 2, 9, 12])
@pytest.mark.parametrize("scheme", ["multinomial", "exponential"])
def test_quantile_shortcut_has_the_joint_distribution_of_weighted_quantiles(scheme, n):
    rng, levels = np.random.default_rng(2), (0.25, 0.5)
    values = np.sort(rng.exponential(size=n))
    weights = Weights(scheme, n, 10_000, Stream(2), 1).generate_matrix()
    weights = weights / weights.mean(axis=1, keepdims=True, dtype=float)
    blocks = SortedBlocks(values, np.arange(n), n, 1)
    expected = [blocks.compute_quantile(weights, level) for level in levels]
    actual = order_statistics.resample_quantiles(values[None], levels, scheme, 10_000, rng)[:, 0]
    for contrast in ([1, 0], [0, 1], [-1, 1]):
        samples = (np.dot(contrast, each).round(9) for each in (actual, expected))
        assert stats.ks_2samp(*samples, method="asymp").statistic < 0.03
