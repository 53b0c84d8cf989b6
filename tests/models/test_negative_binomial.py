"""Negative binomial regression, against statsmodels, direct refits and quadrature."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import get_limits
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import bothways as bw
from bothways.models.batches import Regression
from bothways.models.families.negative_binomial import NegativeBinomialWorlds

FORMULA = "y ~ x + offset(log(t))"


def generate_counts(row_count=120, seed=0, theta=1.0):
    rng = np.random.default_rng(seed)
    x, t = rng.normal(size=row_count), rng.uniform(1, 5, row_count)
    y = rng.poisson(rng.gamma(theta, t * np.exp(0.4 * x) / theta))
    return pd.DataFrame({"x": x, "t": t, "y": y, "w": rng.integers(1, 4, row_count)})


def fit_model(data, methods, formula=FORMULA, family="negative_binomial", **options):
    return bw.regress(formula, data, family=family, methods=methods, rng=1, **options)


def compute_log_likelihood(y, mean, theta):
    return stats.nbinom.logpmf(y, theta, theta / (theta + mean)).sum(axis=-1)


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.floats(0.2, 2))
def test_fit_maximizes_the_likelihood_and_errors_fix_theta(seed, true_theta):
    data = generate_counts(seed=seed, theta=true_theta)
    result = fit_model(data, ["mle", "hc0"])
    theta, x = result.nuisance_parameters["theta"], sm.add_constant(data["x"]).to_numpy()
    family = sm.families.NegativeBinomial(alpha=1 / theta)
    expected = sm.GLM(data["y"], x, family, exposure=data["t"]).fit(tol=1e-13)
    mean, y = np.asarray(expected.mu), data["y"].to_numpy()
    optimum = optimize.minimize_scalar(lambda u: -compute_log_likelihood(y, mean, np.exp(u)))
    assert theta == pytest.approx(np.exp(optimum.x), rel=1e-5)
    mle, hc0 = (result.table.query(f"method == '{name}'") for name in ("mle", "hc0"))
    np.testing.assert_allclose(mle["estimate"], expected.params, atol=1e-6)
    np.testing.assert_allclose(mle["std_error"], expected.bse, rtol=1e-5)
    influence = expected.cov_params().to_numpy() @ x.T * ((y - mean) / (1 + mean / theta))
    np.testing.assert_allclose(hc0["std_error"], np.linalg.norm(influence, axis=1), rtol=1e-5)


def test_underdispersed_counts_give_the_poisson_fit():
    data = generate_counts().assign(y=np.random.default_rng(0).binomial(4, 0.5, 120))
    result = pickle.loads(pickle.dumps(fit_model(data, ["mle", "jackknife"], "y ~ x")))
    expected = fit_model(data, ["mle", "jackknife"], "y ~ x", "poisson")
    np.testing.assert_allclose(get_limits(result.table), get_limits(expected.table), rtol=1e-6)
    assert result.nuisance_parameters == {"theta": np.inf}
    assert any("theta = infinity" in note for note in result.notes)


def test_posterior_matches_quadrature():
    y = np.array([0, 1, 0, 7, 2, 0, 0, 1, 12, 0, 3, 4])
    table = fit_model({"y": y}, "bayes", "y ~ 1", prior={"Intercept": (0, 2)}).table
    eta, roots = np.linspace(-3, 6, 400), np.linspace(0.01, 6, 150)  # roots are 1/√θ
    log_density = compute_log_likelihood(y, np.exp(eta)[:, None, None], roots[:, None] ** -2)
    density = special.softmax(log_density - roots - eta[:, None] ** 2 / 8).sum(axis=1)
    expected = np.interp([0.025, 0.975], density.cumsum() - density / 2, eta)
    np.testing.assert_allclose(get_limits(table)[0], expected, atol=4 * table["mc_error"][0])


def test_bootstraps_of_a_log_mean_match_direct_resampling():
    y, rng = generate_counts(40)["y"].to_numpy(), np.random.default_rng(2)
    draws = {
        "pairs": rng.choice(y, (40_000, len(y))).mean(axis=1),
        "bayes_bootstrap": rng.dirichlet(np.ones(len(y)), 40_000) @ y,
    }
    for method, means in draws.items():
        table = fit_model({"y": y}, method, "y ~ 1", draws=1999).table
        expected = np.quantile(np.log(means), [0.025, 0.975])
        np.testing.assert_allclose(get_limits(table)[0], expected, atol=4 * table["mc_error"][0])


@pytest.mark.parametrize("weight_type", ["frequency", "precision", "sampling"])
def test_weighted_fit_equals_that_of_the_expanded_rows(weight_type):
    data = generate_counts()
    expected = fit_model(data.loc[data.index.repeat(data["w"])], ["mle", "jackknife"])
    actual = fit_model(data, ["mle", "jackknife"], weights="w", weight_type=weight_type)
    assert actual.nuisance_parameters == pytest.approx(expected.nuisance_parameters)
    np.testing.assert_allclose(actual.table["estimate"], expected.table["estimate"], rtol=1e-6)
    is_equal = np.isclose(actual.table["std_error"], expected.table["std_error"], rtol=1e-6)
    expected_equal = [weight_type != "sampling", weight_type == "frequency"]
    assert is_equal.tolist() == expected_equal * 2


def test_likelihood_of_averaged_counts_is_flagged():
    options = {"weights": "w", "weight_type": "precision"}
    table = fit_model(generate_counts(), ["jackknife", "mle"], "I(y / w) ~ x", **options).table
    assert table["status"].str.contains("averaged counts").tolist() == [False, True] * 2


@pytest.mark.parametrize(
    ("world", "variance"),
    [("fitted", 3 + 9 / 2), ("poisson", 3), ("linear_variance", 7.5), ("zero_inflated", 66 / 7)],
)
@pytest.mark.parametrize("weight", [1, 4])
def test_worlds_have_their_stated_moments(world, variance, weight):
    ones, rng = np.ones(20_000), np.random.default_rng(0)
    options = {"weights": weight * ones, "weight_type": "precision"}
    data = Regression(ones[None, :, None], ones[None], ("a",), "negative_binomial", **options)
    worlds = NegativeBinomialWorlds(data, np.log([3]), ones, ones, None, world)
    vars(worlds)["size"] = 2.0
    y = worlds.draw(rng).y
    zero_variance = 27 / 7 * (world == "zero_inflated")  # of the structural zeros
    assert y.mean() == pytest.approx(3, rel=0.03)
    assert y.var() == pytest.approx((variance + zero_variance * weight) / weight, rel=0.06)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_primary_covers_overdispersed_counts(family):
    scenario = bw.scenarios.Poisson(n=500, theta=1, family=family)
    estimates = bw.Study(scenario, ["jackknife"]).run(1000).estimates
    truth = estimates["term"].map(scenario.truth).astype(float)
    assert truth.between(estimates["conf_low"], estimates["conf_high"]).mean() >= 0.93
