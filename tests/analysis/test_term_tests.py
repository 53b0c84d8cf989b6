"""Type II tests, against nested fits and against the definitions with n × n matrices."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import linalg, optimize, special, stats

import bothways as bw


def generate_data(n=90, seed=0):
    rng = np.random.default_rng(seed)
    a, x = rng.choice(list("pqr"), n, p=[0.5, 0.3, 0.2]), rng.normal(size=n)
    return pd.DataFrame(
        {
            "a": a,
            "b": rng.choice(list("uv"), n),
            "x": x,
            "g": rng.integers(15, size=n),
            "h": rng.integers(9, size=n),
            "w": rng.integers(1, 4, n),
            "y": x + (a == "q") + rng.normal(size=n) * (1 + (a == "r")),
            "event": rng.binomial(1, special.expit(x)),
        }
    )


DATA = generate_data()


def compute_tests(formula, data=DATA, methods="jackknife", **keywords):
    return bw.regress(formula, data, methods=methods, **keywords).tests


def select_test(tests, term, method):
    return tests.set_index(["term", "method"]).loc[term, method]


def raise_matrix(matrix, power):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values**power @ vectors.T


def test_least_squares_gives_the_type_two_analysis_of_variance():
    expected = sm.stats.anova_lm(smf.ols("y ~ a * b + a * x", DATA).fit(), typ=2)[:-1]
    actual = compute_tests("y ~ a * b + a * x").query("method == 'ols'").set_index("term")
    np.testing.assert_allclose(
        actual.loc[expected.index, ["statistic", "df", "p_value"]], expected[["F", "df", "PR(>F)"]]
    )


@pytest.mark.parametrize("cluster", [None, "g"])
@pytest.mark.parametrize(("method", "power"), [("jackknife", 1), ("robust", 0.5)])
def test_sandwich_test_is_hotellings_approximation(method, power, cluster):
    x, y = smf.ols("y ~ a + x", DATA).exog, DATA["y"].to_numpy()
    weights = np.linalg.pinv(x)[1:3].T
    annihilator = np.eye(len(x)) - x @ np.linalg.pinv(x)
    units = np.arange(len(x)) if cluster is None else DATA[cluster].to_numpy()
    b = np.array(
        [
            annihilator[:, i] @ raise_matrix(annihilator[i][:, i], -power) @ weights[i]
            for i in (units == unit for unit in np.unique(units))
        ]
    )
    mean = np.einsum("gns,gnt->st", b, b)
    covariance = (
        (y @ b).T @ (y @ b) / np.linalg.eigvals(mean @ linalg.inv(weights.T @ weights)).real.mean()
    )
    scaled = b @ raise_matrix(mean, -0.5)
    products = np.einsum("gns,hnt->ghst", scaled, scaled)
    df = 6 / (
        np.einsum("ghst,ghts", products, products) + np.einsum("ghss,ghtt", products, products)
    )
    statistic = y @ weights @ linalg.solve(covariance, y @ weights) * (df - 1) / (2 * df)
    actual = select_test(compute_tests("y ~ a + x", primary=method, cluster=cluster), "a", method)
    expected = [statistic, 2, df - 1, stats.f.sf(statistic, 2, df - 1)]
    np.testing.assert_allclose(actual.drop("status").astype(float), expected)


def test_firth_test_is_the_penalized_likelihood_ratio():
    data = DATA.assign(event=DATA["event"] * (DATA["a"] != "r"))  # separated
    x, y = smf.ols("y ~ a + x", data).exog, data["event"].to_numpy()

    def maximize_objective(columns):
        def compute_loss(coefficients):
            mean = special.expit(x[:, columns] @ coefficients)
            penalty = np.linalg.slogdet(x.T * mean * (1 - mean) @ x)[1] / 2
            return -np.log(np.where(y, mean, 1 - mean)).sum() - penalty

        return -optimize.minimize(compute_loss, np.zeros(len(columns))).fun

    tests = compute_tests("event ~ a * x", data, family="binomial")
    expected = 2 * (maximize_objective([0, 1, 2, 3]) - maximize_objective([0, 3]))
    assert select_test(tests, "a", "firth")["statistic"] == pytest.approx(expected, rel=1e-6)
    assert np.isnan(select_test(tests, "a", "mle")["p_value"])


@pytest.mark.parametrize(
    ("formula", "keywords"),
    [
        ("y ~ a * b + a * x", {}),
        ("y ~ a * x", {"cluster": ["g", "h"]}),
        ("y ~ a * x + (1 | w)", {}),
        ("event ~ a * x", {"family": "binomial"}),
        ("w ~ a * x", {"family": "poisson", "cluster": "g"}),
    ],
)
def test_tests_are_independent_of_reference_levels_and_origins(formula, keywords):
    data = DATA.assign(y=DATA["y"] + DATA["w"])
    recoded = data.replace({"p": "z", "u": "z"}).assign(x=3 * DATA["x"] + 50)
    expected = compute_tests(formula, data, **keywords)
    assert expected["p_value"].notna().any()
    pd.testing.assert_frame_equal(compute_tests(formula, recoded, **keywords), expected, rtol=1e-5)


@pytest.mark.parametrize("cluster", [None, "g", "h"])
def test_absorbed_effects_equal_dummies(cluster):
    expected = compute_tests("y ~ a + C(g) + C(w)", terms="a", cluster=cluster)
    pd.testing.assert_frame_equal(compute_tests("y ~ a | g + w", cluster=cluster), expected)


def test_frequency_weights_equal_the_expanded_rows():
    expected = compute_tests("y ~ a * x", DATA.loc[DATA.index.repeat(DATA["w"])])
    actual = compute_tests("y ~ a * x", weights="w", weight_type="frequency")
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("event", "binomial")])
def test_one_coefficient_has_the_p_value_of_the_table(response, family):
    result = bw.regress(f"{response} ~ a + x", DATA, family=family, terms="x", draws=99)
    expected = result.table.set_index("method")["p_value"][result.tests["method"]]
    np.testing.assert_allclose(result.tests["p_value"], expected, rtol=1e-5)


def test_a_term_that_rests_on_one_cluster_has_no_sandwich_test():
    tests = compute_tests("y ~ x + C(g)", cluster="g")
    assert np.isnan(select_test(tests, "C(g)", "jackknife")["p_value"])
    assert compute_tests("y ~ 1").empty
    with pytest.raises(bw.InputError, match="needs a regression"):
        _ = bw.proportion(3, 25).tests


@pytest.mark.parametrize(
    ("formula", "keywords", "method", "caution"),
    [
        ("y ~ a", {"cluster": "g"}, "ols", "ignores the clusters"),
        ("y ~ a", {"weights": "w"}, "ols", "sampling weights"),
        ("I(g^2) ~ a", {"family": "poisson"}, "mle", "overdispers"),
        ("event ~ a", {"family": "binomial", "cluster": "g", "primary": "firth"}, "firth", "clust"),
    ],
)
def test_a_test_has_the_caution_of_its_method(formula, keywords, method, caution):
    status = select_test(compute_tests(formula, **keywords), "a", method)["status"]
    assert status.startswith("caution") and caution in status
    assert (compute_tests("y ~ a")["status"] == "ok").all()


def test_a_test_that_ignores_the_clusters_decides_no_verdict():
    result = bw.regress("y ~ a", DATA, cluster="g", methods="ols", primary="ols")
    assert "y differs by a: undetermined" in str(result)
