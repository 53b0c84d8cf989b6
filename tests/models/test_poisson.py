"""Poisson regression through the shared solver, sandwich, resampling driver and sampler."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import get_limits
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bothways as bw


def generate_counts(row_count=120, seed=0, rate=2.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    return pd.DataFrame(
        {"x": x, "y": rng.poisson(rate * np.exp(0.4 * x)), "g": np.arange(row_count) % 20}
    )


def fit_poisson(formula, data, method, **options):
    return bw.regress(formula, data, family="poisson", methods=method, rng=1, **options).table


@pytest.mark.parametrize("rate", [0.2, 2, 1e5, 1e10])
def test_estimates_and_standard_errors_match_their_formulas(rate):
    data = generate_counts(rate=rate)
    x = sm.add_constant(data["x"]).to_numpy()
    expected = sm.GLM(data["y"], x, sm.families.Poisson()).fit(tol=1e-13)
    table = fit_poisson("y ~ x", data, "mle")
    np.testing.assert_allclose(table["estimate"], expected.params, rtol=1e-8)
    np.testing.assert_allclose(table["std_error"], expected.bse, rtol=1e-6)
    mean = expected.mu
    bread = np.linalg.inv(x.T * mean @ x)
    leverage = mean * np.einsum("ij,jk,ik->i", x, bread, x)
    for method, power, factor in [
        ("hc0", 0, 1),
        ("hc1", 0, 120 / 118),
        ("hc2", 0.5, 1),
        ("robust", 0.5, 1),
        ("hc3", 1, 1),
    ]:
        influence_values = bread @ x.T * ((data["y"].to_numpy() - mean) / (1 - leverage) ** power)
        std_error = np.sqrt(factor * (influence_values**2).sum(axis=1))
        np.testing.assert_allclose(
            fit_poisson("y ~ x", data, method)["std_error"], std_error, rtol=1e-6
        )


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.floats(-12, 12))
def test_group_means_are_reproduced_at_any_scale(seed, log10_scale):
    y = np.random.default_rng(seed).exponential(10**log10_scale, 20)
    table = fit_poisson("y ~ d", {"y": y, "d": np.arange(20) >= 8}, "robust")
    expected = np.log([y[:8].mean(), y[8:].mean() / y[:8].mean()])
    np.testing.assert_allclose(table["estimate"], expected, atol=1e-7)
    assert (table["status"] == "ok").all()


def test_bootstraps_of_a_log_mean_match_direct_resampling():
    y, rng = generate_counts()["y"].to_numpy(), np.random.default_rng(2)
    draws = {
        "pairs": rng.choice(y, (40_000, len(y))).mean(axis=1),
        "bayes_bootstrap": rng.dirichlet(np.ones(len(y)), 40_000) @ y,
    }
    for method, means in draws.items():
        expected = np.quantile(np.log(means), [0.025, 0.975])
        np.testing.assert_allclose(
            get_limits(fit_poisson("y ~ 1", {"y": y}, method))[0], expected, atol=0.008
        )


def test_posterior_under_a_diffuse_prior_is_gamma():
    y = np.array([0, 1, 0, 2, 1, 0, 0, 1, 3, 0])
    table = fit_poisson("y ~ 1", {"y": y}, "bayes", prior={"Intercept": (0, 1e3)})
    expected = np.log(stats.gamma(y.sum(), scale=1 / len(y)).interval(0.95))
    np.testing.assert_allclose(get_limits(table)[0], expected, atol=4 * table["mc_error"][0])


def test_level_without_events_fails_only_its_own_term():
    data = generate_counts().assign(d=lambda frame: frame["g"] == 0)
    data.loc[data["d"], "y"] = 0
    table = fit_poisson("y ~ x + d", data, ["mle", "bayes"])
    assert table["status"].str.startswith("failed: separation").tolist() == [False] * 4 + [
        True,
        False,
    ]
    expected = fit_poisson("y ~ x", data[~data["d"]], "mle")
    np.testing.assert_allclose(table["estimate"][[0, 2]], expected["estimate"], rtol=1e-7)


def test_likelihood_methods_are_flagged_for_overdispersed_or_fractional_counts():
    data = generate_counts()
    statuses = fit_poisson("I(5 * y) ~ x", data, ["robust", "mle", "bayes"])["status"][:3]
    assert statuses.str.contains("overdispersed").tolist() == [False, True, True]
    statuses = fit_poisson("I(y / 7) ~ x", data, ["robust", "mle"])["status"][:2]
    assert statuses.tolist() == ["ok", "failed: needs integer counts"]


def test_negative_count_is_refused_with_its_row():
    with pytest.raises(bw.InputError, match=r"row 1.*y = -2.*negative"):
        fit_poisson("y ~ 1", {"y": [1, -2, 3]}, "mle")


def test_stress_test_shows_that_overdispersion_invalidates_the_likelihood():
    result = bw.regress(
        "y ~ x", generate_counts(), family="poisson", methods=["robust", "mle"], rng=1
    )
    coverage = result.stress(400).worst.query("term == 'x'").set_index("method")["coverage"]
    assert coverage["mle"] < 0.8 < 0.88 < coverage["robust"]


@pytest.mark.parametrize(
    ("offset", "exposure", "message"),
    [
        ("log(t)", 0, "row 2: the exposure t is 0"),
        ("log(t)", -1, "row 2: the exposure t is -1"),
        ("t", 5000, r"5000 in row 2.*offset\(log\(t\)\)"),
    ],
)
def test_invalid_exposure_is_refused_with_its_row(offset, exposure, message):
    with pytest.raises(bw.InputError, match=message):
        fit_poisson(f"y ~ offset({offset})", {"y": [1, 2, 3], "t": [1, 2, exposure]}, "mle")


@pytest.mark.parametrize(("terms", "unit"), [("1", "row"), ("offset(log(t))", "unit of t")])
def test_output_names_the_denominator_of_the_rate(terms, unit):
    data = {"y": [1, 2, 6], "t": [1, 2, 4]}
    result = bw.regress(f"y ~ {terms}", data, family="poisson", methods="mle")
    assert f"log rate of y per {unit}." in " ".join(str(result).split())


def test_constant_count_with_varying_exposure_is_fitted():
    table = fit_poisson("y ~ offset(log(t))", {"y": [1, 1, 1], "t": [1, 2, 4]}, "mle")
    assert table["estimate"][0] == pytest.approx(np.log(3 / 7))


def test_quasi_matches_statsmodels():
    data = generate_counts().assign(y=lambda frame: frame["y"] ** 2)
    model = sm.GLM(data["y"], sm.add_constant(data["x"]), sm.families.Poisson())
    expected = model.fit(scale="X2", use_t=True, tol=1e-13).conf_int()
    np.testing.assert_allclose(get_limits(fit_poisson("y ~ x", data, "quasi")), expected, rtol=1e-6)


@pytest.mark.parametrize("count", [1e7, 1e9])
def test_clustered_jackknife_with_dummies_survives_one_extreme_count(count):
    data = generate_counts(60, rate=4).assign(a=np.arange(60) // 6, b=np.arange(60) % 6)
    data.loc[7, "y"] = count
    absorbed, dummies = (
        fit_poisson(formula, data, "jackknife", cluster="a").set_index("term")["std_error"]["x"]
        for formula in ("y ~ x | a + b", "y ~ x + C(a) + C(b)")
    )
    assert dummies == pytest.approx(absorbed, rel=1e-4)
