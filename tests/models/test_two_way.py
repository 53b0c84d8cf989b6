"""Two-way clusters, against R's sandwich package and against deletion refits."""

import numpy as np
import pytest
from helpers import build_weighted_data, get_limits, select_method_rows
from scipy import stats

import bothways as bw
from bothways.models.batches import Regression
from bothways.models.families.gaussian import LinearWorlds
from bothways.models.registry import FAMILIES


@pytest.mark.parametrize(
    ("response", "family", "expected"),
    [  # vcovCL(fit, ~a + b, type = "HC1"), and with type = "HC0", cadjust = FALSE
        ("y", "gaussian", [0.2937156385, 0.2503996050]),
        ("count", "poisson", [0.2163172900, 0.1856863036]),
        ("events / m", "binomial", [0.5343262316, 0.4500438133]),  # one row a trial
    ],
)
def test_sandwiches_match_r(response, family, expected):
    result = bw.regress(
        f"{response} ~ x + offset(log(m))",
        build_weighted_data(),
        family=family,
        weights="w",
        cluster=["a", "b"],
        methods=["hc1", "hc0"],
    )
    np.testing.assert_allclose(result.table.query("term == 'x'")["std_error"], expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_jackknife_matches_deletion_refits(seed):
    rng, data = np.random.default_rng(seed), build_weighted_data()
    data["y"], data["b"] = rng.normal(size=36), rng.permutation(36) % (3 + seed)

    def fit_rows(rows):
        return np.polyfit(rows["x"], rows["y"], 1, w=np.sqrt(rows["w"]))[::-1]

    def compute_variance(keys):
        shifts = [
            fit_rows(data.drop(rows.index)) - fit_rows(data) for _, rows in data.groupby(keys)
        ]
        return np.square(shifts).sum(axis=0) * (1 - 1 / len(shifts))

    first, second, both = map(compute_variance, ["a", "b", ["a", "b"]])
    se = np.sqrt(np.max([first + second - both, first, second], axis=0))
    expected = np.transpose(stats.t.interval(0.95, min(6, 3 + seed) - 1, fit_rows(data), se))
    for cluster in (["a", "b"], ["b", "a"]):
        result = bw.regress("y ~ x", data, weights="w", cluster=cluster, methods="jackknife")
        np.testing.assert_allclose(get_limits(result.table), expected, rtol=1e-8)


@pytest.mark.parametrize("family", FAMILIES)
def test_default_methods_honour_both_dimensions(family):
    result = bw.regress(
        "I(count > 2) ~ x", build_weighted_data(), family=family, cluster=["a", "b"]
    )
    assert set(result.table["method"]) == {"jackknife", "hc1"}
    assert any("only 6 clusters of a and 5 clusters of b" in note for note in result.notes)


def test_other_methods_are_refused_or_flagged():
    data = build_weighted_data()
    with pytest.raises(bw.InputError, match='"wild" does not support two-way clusters'):
        bw.regress("y ~ x", data, cluster=["a", "b"], methods="wild")
    result = bw.regress("y ~ x", data, cluster=["a", "b"], methods="ols")
    assert result.table["status"].str.contains("ignores the clusters").all()


def test_one_treated_cluster_in_the_second_dimension_is_flagged():
    result = bw.regress("y ~ I(b == 1)", build_weighted_data(), cluster=["a", "b"])
    assert "leverage 1" in select_method_rows(result, "jackknife")["status"].iloc[1]


def test_a_diffuse_prior_gives_the_two_way_jackknife():
    result = bw.regress("y ~ x", build_weighted_data(), cluster=["a", "b"], prior={"x": (0, 1e5)})
    actual, expected = (select_method_rows(result, each) for each in ("bayes_robust", "jackknife"))
    np.testing.assert_allclose(get_limits(actual), get_limits(expected), rtol=1e-4)


def test_the_clustered_world_correlates_rows_in_both_dimensions():
    first, second = np.divmod(np.arange(4), 2)
    data = Regression(
        np.ones((1, 4, 1)), np.ones((1, 4)), ("a",), cluster=first, second_cluster=second
    )
    worlds = LinearWorlds(data, np.zeros(1), np.ones(4), np.ones(4), 0, "clustered")
    rng = np.random.default_rng(0)
    correlations = np.corrcoef(np.vstack([worlds.draw(rng).y for _ in range(40)]).T)
    np.testing.assert_allclose(correlations[0], [1, 0.25, 0.25, 0], atol=0.04)
