"""The large-sample shortcut for rank statistics, against their exact values under equal weights."""

import numpy as np
import pytest

import bothways as bw
from bothways.core.streams import Stream
from bothways.models.statistics.linearization import LinearizedStratum
from bothways.models.statistics.row_fit import RankFit
from bothways.numerics.weights import Weights
from bothways.tables.statistic_frame import StatisticSpecification


@pytest.fixture(scope="module")
def columns():
    rng = np.random.default_rng(0)
    user = np.arange(24_000) // 2
    x = np.exp(rng.normal(size=12_000)[user] + rng.normal(size=24_000) / 2)
    gap = 10 * (x > np.quantile(x, 0.8)) + rng.random(24_000)
    return {"x": x, "y": x + rng.normal(size=24_000), "gap": gap, "user": user}


def linearize(statistic, columns, cluster):
    data = StatisticSpecification(statistic, cluster=cluster).read_frame(columns).data
    return data, LinearizedStratum(data, data.statistic, data.strata[0])


@pytest.mark.parametrize(
    "statistic",
    ["quantile(x, 0.8)", "mean(x) - median(x)", "trimmed_mean(gap, 0.2)", "spearman(round(x), y)"],
)
def test_linearized_draws_follow_the_exact_draws(columns, statistic):
    data, stratum = linearize(statistic, columns, "user")
    weights = Weights("multinomial", 12_000, 40, Stream(0), 1).generate_matrix()
    expected = RankFit(data, np.eye(1)).compute_weighted(0, weights, "")
    actual = stratum.compute_values(stratum.features @ weights.T)[0]
    assert stratum.is_accurate
    assert np.sqrt(np.mean((actual - expected) ** 2)) < 0.2 * expected.std()


def test_an_extreme_quantile_or_a_dominant_cluster_is_resampled_exactly(columns):
    assert not linearize("quantile(x, 0.999)", columns, "user")[1].is_accurate
    merged = columns | {"user": np.where(columns["x"] > 20, -1, columns["user"])}
    assert not linearize("median(x)", merged, "user")[1].is_accurate


def test_duplicated_rows_in_clusters_give_the_standard_error_of_one_copy(columns):
    x = columns["x"][::2]
    options = {"methods": ["pairs_bca", "bayes_bootstrap"], "draws": 2999, "rng": 0}
    expected = bw.estimate_statistic("median(x)", {"x": x}, **options).table
    doubled = {"x": x.repeat(2), "user": columns["user"]}
    actual = bw.estimate_statistic("median(x)", doubled, cluster="user", **options).table
    assert actual["std_error"].tolist() == pytest.approx(expected["std_error"].tolist(), rel=0.06)
