"""Regression methods against R, statsmodels, PyMC and NIST."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import (
    EXAMPLES_DIRECTORY,
    build_design_matrix,
    generate_linear_data,
    get_limits,
    get_reference_path,
    load_expected_values,
    select_method_rows,
)
from scipy import optimize, special, stats

import bothways as bw


def assert_terms_close(actual, oracle, rel=1e-8):
    assert {term: actual[term] for term in oracle} == pytest.approx(oracle, rel=rel)


def fit_reference_dataset(name, methods, **options):
    values, path = load_expected_values(name)
    return values, bw.regress(
        values["formula"], path, family=values["family"], methods=methods, rng=0, **options
    )


def test_engel_has_the_known_slope_and_errors():
    result = bw.regress(
        "foodexp ~ income", EXAMPLES_DIRECTORY / "engel.csv", methods=["ols", "robust"]
    )
    slope = result.table.query("term == 'income'").round(4)
    assert slope[["estimate", "std_error"]].to_numpy().tolist() == [
        [0.4852, 0.0144],
        [0.4852, 0.0585],
    ]


@pytest.mark.parametrize(
    "name",
    [
        "Norris",
        "Pontius",
        "NoInt1",
        "NoInt2",
        "Filip",
        "Longley",
        *(f"Wampler{i}" for i in range(1, 6)),
    ],
)
def test_nist_datasets_match_to_six_digits(name):
    certified = json.loads(get_reference_path("nist/certified.json").read_text())["datasets"][name]
    ols = select_method_rows(
        bw.regress(certified["formula"], get_reference_path(f"nist/{name}.csv"), draws=199, rng=0),
        "ols",
    )
    assert list(ols.index) == certified["terms"]
    rel = 1e-5 if name == "Wampler5" else 1e-6
    assert ols["estimate"].tolist() == pytest.approx(certified["coef"], rel=rel, abs=0)
    assert ols["std_error"].tolist() == pytest.approx(certified["se"], rel=rel, abs=0)


@pytest.mark.parametrize("name", ["cars", "stackloss", "Duncan", "ChickWeight"])
def test_closed_forms_match_r(name):
    values, result = fit_reference_dataset(
        name, ["ols", "bayes", "robust", "hc0", "hc1", "hc2", "hc3"]
    )
    assert_terms_close(select_method_rows(result, "ols")["estimate"], values["coef"])
    assert_terms_close(select_method_rows(result, "ols")["std_error"], values["se"])
    for method in ("ols", "bayes"):
        assert get_limits(select_method_rows(result, method)) == pytest.approx(
            np.array([*values["ci95"].values()]), rel=1e-8
        )
    for kind, errors in values["hc_se"].items():
        assert_terms_close(select_method_rows(result, kind.lower())["std_error"], errors)
    robust = select_method_rows(result, "robust")
    quantiles = {
        term: stats.t.ppf(0.975, df) for term, df in values["hc2_bell_mccaffrey_df"].items()
    }
    assert_terms_close((robust["conf_high"] - robust["estimate"]) / robust["std_error"], quantiles)


def test_longley_matches_nists_certified_values():
    data = sm.datasets.longley.load_pandas().data
    table = bw.regress("TOTEMP ~ .", data, methods="ols").table
    coefficients = [
        -3482258.635,
        15.06187227,
        -0.03581917929,
        -2.020229804,
        -1.033226867,
        -0.05110410565,
        1829.151465,
    ]
    standard_errors = [
        890420.3836,
        84.91492577,
        0.03349100777,
        0.4883996817,
        0.2142741632,
        0.2260732001,
        455.4784991,
    ]
    assert table["estimate"].tolist() == pytest.approx(coefficients, rel=1e-8)
    assert table["std_error"].tolist() == pytest.approx(standard_errors, rel=1e-8)


def test_stackloss_has_the_reference_hc2_errors_and_bell_mccaffrey_df():
    data = sm.datasets.stackloss.load_pandas().data
    table = bw.regress("STACKLOSS ~ .", data, methods="robust").table
    standard_errors = [7.557599636, 0.1839275174, 0.5118433277, 0.1016439485]
    df = [5.006840688, 10.32374227, 8.539412443, 6.321020335]
    half_widths = (table["conf_high"] - table["estimate"]).to_numpy()
    assert table["std_error"].tolist() == pytest.approx(standard_errors, rel=1e-8)
    assert half_widths == pytest.approx(stats.t.ppf(0.975, df) * standard_errors, rel=1e-8)


def test_cluster_robust_errors_match_r():
    methods = {"CR0": "hc0", "CR1": "hc1", "CR2": "robust", "CR3": "hc3"}
    values, result = fit_reference_dataset("ChickWeight", methods, cluster="Chick")
    values = values["cluster"]["Chick"]
    for label in methods:
        assert_terms_close(select_method_rows(result, label)["std_error"], values[label])
    assert get_limits(select_method_rows(result, "CR2")) == pytest.approx(
        np.array([*values["CR2_ci95"].values()]), rel=1e-8
    )


@pytest.mark.parametrize("name", ["cars", "stackloss"])
def test_pairs_bootstraps_match_a_large_reference_sample(name):
    methods = {"percentile": "pairs", "basic": "pairs_basic", "bca": "pairs_bca"}
    values, result = fit_reference_dataset(name, methods, draws=40_000)
    for term, reference_run in values["pairs_bootstrap"]["terms"].items():
        for label in methods:
            tolerance = (
                4.5 * np.array(reference_run["mc_sd_at_B10000"][label]) * np.sqrt(0.25 + 0.05)
            )
            assert (
                np.abs(
                    get_limits(select_method_rows(result, label).loc[[term]])[0]
                    - reference_run[label]
                )
                < tolerance
            ).all()


@pytest.mark.parametrize(
    ("name", "method"), [("cars", "bayes"), ("stackloss", "bayes_t"), ("sex2", "bayes")]
)
def test_posteriors_match_pymc(name, method):
    values, result = fit_reference_dataset(
        name, [method], prior=load_expected_values(name)[0][method].get("prior")
    )
    assert (result.table["status"] == "ok").all()
    for term, oracle in values[method]["terms"].items():
        actual = select_method_rows(result, method).loc[
            term, ["estimate", "std_error", "conf_low", "conf_high"]
        ]
        assert actual.tolist() == pytest.approx(
            [oracle["mean"], oracle["sd"], *oracle["interval"]], abs=0.15 * oracle["sd"]
        )


def test_firth_matches_logistf_and_maximum_likelihood_detects_separation():
    values, result = fit_reference_dataset("sex2", ["firth", "mle"])
    firth, mle = select_method_rows(result, "firth"), select_method_rows(result, "mle")
    for column, key in {
        "estimate": "coef",
        "std_error": "se_inverse_fisher",
        "p_value": "p_value",
    }.items():
        assert_terms_close(firth[column], values["firth"][key], 1e-5)
    assert get_limits(firth) == pytest.approx(
        np.array([*values["firth"]["penalized_profile_ci95"].values()]), rel=1e-5
    )
    assert_terms_close(mle["estimate"], values["mle"]["limit_of_finite_coef"], 1e-5)
    assert mle.at["dia", "estimate"] == np.inf
    assert (mle["status"] != "ok").tolist() == [False] * 6 + [True]


@pytest.mark.parametrize("skipped_rows", [0, 1])
def test_huber_matches_statsmodels_with_an_even_or_an_odd_number_of_rows(skipped_rows):
    data = generate_linear_data().iloc[skipped_rows:]
    oracle = sm.RLM(data["y"].to_numpy(), build_design_matrix(data)).fit(
        conv="coefs", tol=1e-12, maxiter=500
    )
    assert get_limits(bw.regress("y ~ x + z", data, methods="huber").table) == pytest.approx(
        oracle.conf_int(), rel=1e-6
    )


def test_logistic_fits_match_statsmodels():
    data = generate_linear_data()
    x, y = build_design_matrix(data), data["event"].to_numpy()
    result = bw.regress(
        "event ~ x + z", data, family="binomial", methods=["mle", "profile", "robust"]
    )
    oracle = sm.GLM(y, x, sm.families.Binomial()).fit(tol=1e-13)
    assert get_limits(select_method_rows(result, "mle")) == pytest.approx(
        oracle.conf_int(), rel=1e-6
    )

    def compute_deviance_excess(b):
        constrained = sm.GLM(y, x[:, [0, 2]], sm.families.Binomial(), offset=b * x[:, 1]).fit()
        return constrained.deviance - oracle.deviance - stats.chi2.ppf(0.95, 1)

    expected_limits = [
        optimize.brentq(compute_deviance_excess, oracle.params[1], oracle.params[1] + side)
        for side in (-3, 3)
    ]
    assert get_limits(select_method_rows(result, "profile"))[1] == pytest.approx(
        expected_limits, rel=1e-6
    )
    w = np.sqrt(oracle.mu * (1 - oracle.mu))
    working_fit = sm.OLS((y - oracle.mu) / w, x * w[:, None]).fit()
    assert select_method_rows(result, "robust")["std_error"].tolist() == pytest.approx(
        working_fit.HC2_se, rel=1e-6
    )


def test_logistic_pairs_matches_a_loop_over_statsmodels():
    data, rng = generate_linear_data(120), np.random.default_rng(5)
    x, y = build_design_matrix(data), data["event"].to_numpy()
    oracle = np.array(
        [sm.Logit(y[i], x[i]).fit(disp=0).params for i in rng.integers(0, 120, (600, 120))]
    )
    actual = bw.regress("event ~ x + z", data, family="binomial", methods="pairs", rng=0).draws(
        "pairs"
    )
    assert stats.ks_2samp(actual, oracle).pvalue.min() > 0.001


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("size", [10, 50, 100])
def test_refits_that_equal_the_null_count_against_the_claim(size, sign):
    data = {"y": sign * (np.arange(2 * size) < 3), "g": 1 * (np.arange(2 * size) < size)}
    slope = select_method_rows(bw.regress("y ~ g", data, methods="pairs", rng=0), "pairs").loc["g"]
    assert slope["conf_low" if sign > 0 else "conf_high"] == 0
    assert slope["p_value"] == pytest.approx(2 * (1 - 1.5 / size) ** (2 * size), abs=0.015)


def test_a_limit_that_equals_the_truth_covers_it():
    data = {"x": np.ones((10, 1)), "y": 1.0 * (np.arange(10) < 5)}
    for truth in stats.binom.ppf([0.025, 0.975], 10, 0.5) / 10:
        study = bw.Study(lambda rng: data, ["pairs"], truth=truth, draws=4999)
        assert study.run(20).worst["coverage"].item() == 1


def test_a_separated_resample_counts_as_infinite():
    data = {"d": [1] * 6 + [0] * 40, "y": [0] + [1] * 5 + [0, 1] * 20}
    result = bw.regress("y ~ d", data, family="binomial", methods="pairs", rng=0)
    draws = result.draws("pairs")
    assert (draws["d"] == np.inf).mean() == pytest.approx(
        (45 / 46) ** 46 - (40 / 46) ** 46, abs=0.02
    )
    assert draws["d"].isna().mean() == pytest.approx((40 / 46) ** 46, abs=0.0012)
    assert np.isfinite(draws["Intercept"]).all()
    assert select_method_rows(result, "pairs").at["d", "conf_high"] == np.inf


@pytest.mark.parametrize(
    "formula", ["cbind(s, n - s) ~ x", "s + f ~ x", "s / n ~ x", "s | trials(n) ~ x"]
)
def test_events_out_of_trials_equal_the_expanded_rows(formula):
    grouped = pd.DataFrame({"x": [0, 1, 2, 5], "s": [3, 9, 14, 30], "n": [40, 30, 25, 35]}).eval(
        "f = n - s"
    )
    expanded = {"x": grouped["x"].repeat(grouped["n"]).to_numpy()}
    expanded["y"] = np.concatenate([np.arange(n) < s for s, n in zip(grouped["s"], grouped["n"])])
    options = {
        "family": "binomial",
        "methods": ["firth", "mle", "robust", "pairs", "bayes", "bayes_bootstrap"],
        "draws": 2999,
    }
    grouped_table, expanded_table = (
        bw.regress(formula, grouped, rng=0, **options).table,
        bw.regress("y ~ x", expanded, rng=1, **options).table,
    )
    assert (
        np.abs(get_limits(grouped_table) - get_limits(expanded_table)).max(axis=1)
        < 1e-6 + 7 * expanded_table["mc_error"]
    ).all()


def test_the_bayesian_bootstrap_of_a_mean_has_rubins_variance():
    y = generate_linear_data(20)["y"]
    draws = bw.regress("y ~ 1", {"y": y}, methods="bayes_bootstrap", draws=99_999, rng=0).draws(
        "bayes_bootstrap"
    )
    assert draws["Intercept"].var() == pytest.approx(y.var(ddof=0) / 21, rel=0.02)


def test_residual_and_posterior_draws_have_the_classical_covariance():
    data = generate_linear_data()
    result = bw.regress("y ~ x + z", data, methods=["residual", "bayes"], draws=60_000, rng=0)
    oracle = sm.OLS(data["y"].to_numpy(), build_design_matrix(data)).fit().cov_params()
    for method, factor in {"residual": 1, "bayes": 57 / 55}.items():
        assert result.draws(method).cov().to_numpy() == pytest.approx(
            factor * oracle, abs=0.025 * oracle.max()
        )


@pytest.mark.parametrize("prior", [(1.0, 0.5), (14.0, 1.9), (0.0, 1e-3)])
def test_an_informative_prior_matches_direct_integration_even_in_conflict(prior):
    y = generate_linear_data(12)["y"].to_numpy()
    grid = np.linspace(
        min(-8, prior[0] - 9 * prior[1]), max(10, prior[0] + 9 * prior[1]), 2_000_001
    )
    density = stats.t.pdf(grid, 11, y.mean(), stats.sem(y)) * stats.norm.pdf(grid, *prior)
    oracle = np.interp([0.025, 0.975], (density.cumsum() - density / 2) / density.sum(), grid)
    result = bw.regress("y ~ 1", {"y": y}, methods="bayes", prior={"Intercept": prior}, rng=0)
    assert get_limits(result.table)[0] == pytest.approx(oracle, rel=1e-4)
    assert result.draws("bayes")["Intercept"].mean() == pytest.approx(
        result.table["estimate"][0], abs=0.05 * result.table["std_error"][0]
    )


def test_bayes_t_finds_both_modes_of_a_posterior():
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(size=30), [9, 9.1])
    y = np.append(x[:30] + rng.normal(size=30) * 0.5, [-3, -3.1])
    slope, log_sd = np.linspace(-1, 1.8, 700)[:, None], np.linspace(-2, 1.5, 200)
    z = (y - slope[..., None] * x) / np.exp(log_sd)[:, None]
    mass = special.softmax(-2.5 * np.log1p(z**2 / 4).sum(axis=-1) - 32 * log_sd).sum(axis=1)
    lower_mode_mass = mass[slope[:, 0] < 0.3].sum()
    assert 0.02 < lower_mode_mass < 0.98
    result = bw.regress("y ~ 0 + x", {"x": x, "y": y}, methods="bayes_t", claims="x < 0.3", rng=0)
    assert result.claims["probability"][0] == pytest.approx(lower_mode_mass, abs=0.02)


@pytest.mark.parametrize("method", ["pairs", "pairs_bca", "wild", "bayes_bootstrap", "bayes_t"])
def test_mc_error_matches_the_standard_deviation_over_seeds(method):
    data = generate_linear_data()
    tables = [
        bw.regress("y ~ x + z", data, methods=method, draws=1999, rng=seed).table
        for seed in range(40)
    ]
    empirical_sd = np.sqrt(
        np.var([get_limits(table) for table in tables], axis=0, ddof=1).mean(axis=1)
    )
    reported_error = np.sqrt(np.mean([table["mc_error"] ** 2 for table in tables], axis=0))
    assert reported_error / empirical_sd == pytest.approx(np.ones(3), abs=0.35)


def test_a_contrast_is_the_coefficient_of_the_reparametrised_model():
    data, methods = generate_linear_data(), ["ols", "robust", "hc3", "huber"]
    claims = bw.regress("y ~ x + z", data, methods=methods, claims="x > z").claims
    reparametrized = bw.regress("y ~ x + I(x + z)", data, methods=methods).table.query(
        "term == 'x'"
    )
    assert claims["p_value"].tolist() == pytest.approx(reparametrized["p_value"].tolist(), rel=1e-5)
