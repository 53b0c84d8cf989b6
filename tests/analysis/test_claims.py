"""Claims about ranges and smooth functions."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import special, stats

import bothways as bw

RNG = np.random.default_rng(0)
X, Z = RNG.uniform(20, 60, 80), RNG.normal(size=80)
DATA = pd.DataFrame(
    {
        "x": X,
        "z": Z,
        "arm": np.tile(["A", "B"], 40),
        "dose": np.arange(80) % 3,
        "y": 0.8 * X - 0.01 * X**2 + 0.1 * Z + RNG.normal(size=80),
        "event": RNG.binomial(1, special.expit(Z)),
    }
)
QUADRATIC = "y ~ x + I(x^2) + z"
TURNING_POINT = "-x / (2 * I(x^2))"


def judge_claims(claims, formula=QUADRATIC, **keywords):
    return bw.regress(formula, DATA, claims=claims, **{"draws": 499, "rng": 0} | keywords)


def test_range_is_two_one_sided_tests_with_the_posterior_probability():
    fit = smf.ols("y ~ x + I(x**2) + z", DATA).fit()
    posterior = stats.t(fit.df_resid, fit.params["z"], fit.bse["z"])
    result = judge_claims("-0.1 < z < 0.3", methods=["ols", "bayes"], primary="ols")
    assert result.verdict["claim"].tolist() == ["-0.1 < z < 0.3"]
    assert result.claims["p_value"][0] == pytest.approx(max(posterior.cdf(-0.1), posterior.sf(0.3)))
    assert result.claims["probability"][1] == pytest.approx(np.diff(posterior.cdf([-0.1, 0.3]))[0])
    assert "90% CI" in str(result)
    assert "90% intervals" in str(result)
    table = result.table.query("term == 'z'")
    np.testing.assert_allclose(table["conf_low"], posterior.ppf(0.025))


@pytest.mark.parametrize("alternative", ["two-sided", "less"])
@pytest.mark.parametrize("method", ["jackknife", "pairs", "wild", "bayes_bootstrap"])
def test_range_holds_if_it_contains_the_ninety_percent_interval(method, alternative):
    keywords = {"methods": method, "primary": method, "terms": "z"}
    low, high = judge_claims(None, level=0.9, **keywords).table[["conf_low", "conf_high"]].iloc[0]
    margins = [(1e-3, 1e-3), (-1e-3, 1), (1, -1e-3)]
    claims = [f"{low - below} < z < {high + above}" for below, above in margins]
    table = judge_claims(claims, alternative=alternative, **keywords).claims
    assert table["supported"].tolist() == [True, False, False]
    if method != "bayes_bootstrap":
        assert (table["p_value"] <= 0.05).tolist() == [True, False, False]


def test_range_outcomes_and_spellings():
    claims = ["-1 < z < 1", "1 > z > -1", "abs(z) < 1", "0.1 < z < 0.11", "1 < z < 2"]
    result = judge_claims(claims, methods=["jackknife", "ols"])
    assert result.verdict["outcome"].tolist() == [*["holds"] * 3, "not_shown", "contradicted"]
    assert judge_claims("-1 < z - x < 0", methods="ols").verdict["term"].tolist() == ["z - x"]
    assert len(judge_claims("0 < z < x", methods="ols").verdict) == 2
    with pytest.raises(bw.InputError, match="is empty"):
        judge_claims("1 < z < -1")
    with pytest.raises(bw.InputError, match="needs a level above"):
        judge_claims("-1 < z < 1", level=0.5)


def test_range_for_proportions_has_the_exact_posterior_probability():
    claims = bw.proportion([12, 0], [40, 5], claims="0.2 < p < 0.4", methods="bayes").claims
    expected = [np.diff(stats.beta(*shape).cdf([0.2, 0.4]))[0] for shape in ((13, 29), (1, 6))]
    np.testing.assert_allclose(claims["probability"], expected)
    verdict = bw.two_proportions(500, 1000, 505, 1000, claims="p2 - 0.1 < p1 < p2 + 0.1").verdict
    assert verdict["outcome"].tolist() == ["holds"]


def test_range_on_a_ratio_equals_that_on_its_logarithm():
    keywords = {"formula": "event ~ z", "family": "binomial", "methods": ["firth", "bayes"]}
    table = judge_claims(["2 < exp(z) < 8", "log(2) < z < log(8)"], **keywords).claims
    values = table[["supported", "probability", "p_value"]].to_numpy(float)
    np.testing.assert_allclose(values[:2], values[2:])


def test_function_has_the_delta_method_and_transformed_draws():
    fit = smf.ols("y ~ x + I(x**2) + z", DATA).fit()
    b, c = fit.params.iloc[1:3]
    gradient = np.array([0, -1 / (2 * c), b / (2 * c**2), 0])
    t = (-b / (2 * c) - 39) / np.sqrt(gradient @ fit.cov_params() @ gradient)
    result = judge_claims(f"{TURNING_POINT} > 39")
    table = result.claims.set_index("method")
    assert table["p_value"]["ols"] == pytest.approx(2 * stats.t.sf(abs(t), fit.df_resid))
    draws = result.draws("bayes_bootstrap")
    expected = np.mean(-draws["x"] / (2 * draws["I(x ** 2)"]) > 39)
    assert table["probability"]["bayes_bootstrap"] == pytest.approx(expected, abs=0.003)
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_function_combines_with_terms_ranges_and_one_sided_bounds():
    claims = [f"35 < {TURNING_POINT} < 45", f"30 < {TURNING_POINT}", f"{TURNING_POINT} > 50"]
    result = judge_claims(claims, terms="z", alternative="greater")
    assert result.verdict["outcome"].tolist() == ["holds", "holds", "not_shown"]
    assert result.table["term"].unique().tolist() == ["z"]


def test_function_that_has_no_valid_interval_is_undetermined():
    verdict = judge_claims(["x / z > 1", "log(I(x^2)) < 1"], methods="jackknife").verdict
    assert verdict["outcome"].tolist() == ["undetermined"] * 2
    assert "denominator may be 0" in verdict["explanation"][0]


def test_percentage_change_equals_the_claim_on_the_odds_ratio():
    keywords = {"formula": "event ~ z", "family": "binomial", "methods": "firth"}
    p_values = judge_claims(["100 * (exp(z) - 1) > 50", "exp(z) > 1.5"], **keywords).claims[
        "p_value"
    ]
    assert p_values[0] == pytest.approx(p_values[1])


def test_claims_on_effects_use_the_reported_scale():
    keywords = {"family": "binomial", "methods": ["jackknife", "pairs"], "contrast": "ratio"}
    claims = ["effect < 0.8", "B vs A < 0.8", "log(effect) < log(0.8)"]
    table = judge_claims(claims, "event ~ arm + z", effect="arm", **keywords).claims
    np.testing.assert_allclose(table["p_value"], np.tile(table["p_value"][:2], 3), rtol=1e-3)
    formula, keywords = "event ~ C(dose) + z", keywords | {"effect": "dose"}
    divided = judge_claims("log(2 vs 0) > log(1 vs 0)", formula, **keywords).claims
    direct = judge_claims(None, formula.replace("dose", "dose, ref=1"), **keywords).claims
    assert divided["p_value"][0] == pytest.approx(direct["p_value"][2])
    simultaneous = judge_claims("0.1 < 2 vs 1 < 9", formula, pairs="all", **keywords)
    assert simultaneous.claims["supported"].all()


def test_intercept_only_model_claims_that_the_mean_differs_from_zero():
    result = judge_claims(None, "z ~ 1", methods="ols")
    assert result.claims["p_value"].item() == pytest.approx(stats.ttest_1samp(Z, 0).pvalue)


@pytest.mark.parametrize(
    ("claim", "equivalent"),
    [
        ("log(ratio) < 2", f"ratio < {np.exp(2)}"),
        ("0 != log(rate1 / rate2)", "ratio != 1"),
        ("abs(log(ratio)) < 1.5", f"{np.exp(-1.5)} < ratio < {np.exp(1.5)}"),
        ("100 * (1 - 1 / ratio) > 20", "ratio > 1.25"),
        ("3 - sqrt(ratio) / 2 > 2", "ratio < 4"),
        ("ratio^-2 < 4", "ratio > 0.5"),
    ],
)
def test_monotone_function_of_a_rate_ratio_equals_the_claim_on_the_ratio(claim, equivalent):
    actual, expected = (
        bw.compare_rates(11, 800, 23, 3011, claims=text).claims.drop(columns="claim")
        for text in (claim, equivalent)
    )
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    "claim", ["difference^2 < 1", "log(difference) < 0", "exp(difference) > -1"]
)
def test_function_of_counts_without_an_inverse_is_refused(claim):
    with pytest.raises(bw.InputError, match="monotone function"):
        bw.compare_rates(11, 800, 23, 3011, contrast="difference", claims=claim)


def test_function_of_a_statistic_has_the_delta_method_and_transformed_draws():
    a, b = np.random.default_rng(0).normal(5, 1, (2, 40))
    data = {"y": np.append(a, b), "arm": np.repeat(["A", "B"], 40)}
    options = {"by": "arm", "draws": 499, "rng": 0}
    result = bw.estimate_statistic("mean(y)", data, claims="A * B > 24", **options)
    rows, draws = result.claims.set_index("method"), result.draws("bayes_bootstrap")
    expected = (draws["A"] * draws["B"] > 24).mean()
    assert rows.loc["bayes_bootstrap", "probability"] == pytest.approx(expected, abs=0.005)
    welch = stats.ttest_ind(a * b.mean(), 24 + a.mean() * (b.mean() - b), equal_var=False)
    assert rows.loc["t", "p_value"] == pytest.approx(welch.pvalue)


def test_logarithm_of_a_median_keeps_its_exact_test_where_it_is_defined():
    y = np.random.default_rng(0).lognormal(size=40)
    options = {"methods": "order_statistics", "claims": "log(statistic) < 0.3"}
    result = bw.estimate_statistic("median(y)", {"y": y}, **options)
    sign_test = stats.binomtest(int((np.log(y) < 0.3).sum()), 40)
    assert result.claims["p_value"].item() == pytest.approx(sign_test.pvalue)
    undefined = bw.estimate_statistic("median(y)", {"y": -y}, **options)
    assert undefined.verdict["outcome"].item() == "undetermined"
