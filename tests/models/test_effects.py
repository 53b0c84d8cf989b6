"""Average effects, against predictions and influence functions that are computed from scratch."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import get_limits, select_measure, select_method_rows
from scipy import special, stats

import bothways as bw
from bothways.cli import main

FAMILIES = {
    "gaussian": ("y", sm.families.Gaussian()),
    "binomial": ("event", sm.families.Binomial()),
    "poisson": ("count", sm.families.Poisson()),
}
CONTRASTS = {
    "difference": lambda b, a: b - a,
    "ratio": lambda b, a: b / a,
    "lift": lambda b, a: b / a - 1,
    "odds_ratio": lambda b, a: b * (1 - a) / (a * (1 - b)),
}


def generate_trial(n=120, seed=0):
    rng = np.random.default_rng(seed)
    arm, x = rng.choice(["A", "B", "C"], n), rng.normal(size=n)
    eta = 0.3 * x + (arm == "B") * (0.5 + 0.7 * x)
    return pd.DataFrame(
        {
            "arm": arm,
            "x": x,
            "sex": rng.choice(["F", "M"], n),
            "site": rng.integers(15, size=n),
            "w": rng.integers(1, 4, n),
            "t": rng.uniform(1, 3, n),
            "y": 5 + 2 * eta + rng.normal(size=n),
            "event": rng.binomial(1, special.expit(eta)),
            "count": rng.poisson(2 * np.exp(eta / 2)),
        }
    )


DATA = generate_trial()


def predict_means(terms, family, data=DATA, weights=None):
    """Return the adjusted means of arms B and A by statsmodels."""
    response, distribution = FAMILIES[family]
    weights = np.ones(len(data)) if weights is None else weights
    model = smf.glm(f"{response} ~ {terms}", data, family=distribution, var_weights=weights)
    fit = model.fit(tol=1e-13)
    return [np.average(fit.predict(data.assign(arm=arm)), weights=weights) for arm in "BA"]


def estimate_effect(right_side, family="gaussian", data=DATA, methods="jackknife", **keywords):
    keywords = {"effect": "arm", "draws": 999, "rng": 0} | keywords
    response = FAMILIES.get(family, ("count",))[0]
    return bw.regress(
        f"{response} ~ {right_side}", data, family=family, methods=methods, **keywords
    )


@pytest.mark.parametrize(
    ("family", "contrast"),
    [
        ("gaussian", "difference"),
        ("gaussian", "lift"),
        ("binomial", "odds_ratio"),
        ("poisson", "difference"),
        ("poisson", "ratio"),
    ],
)
def test_hc0_is_the_infinitesimal_jackknife_of_the_whole_estimator(family, contrast):
    def compute_effect(weights):
        return CONTRASTS[contrast](*predict_means("arm * x", family, weights=weights))

    cluster = DATA["site"] % 4
    derivatives = [
        (compute_effect(1 + 1e-6 * (cluster == code)) - compute_effect(None)) / 1e-6
        for code in range(4)
    ]
    data = DATA.assign(g=cluster)
    row = estimate_effect("arm * x", family, data, "hc0", contrast=contrast, cluster="g").table
    assert row["term"].tolist() == ["B vs A", "C vs A"]
    assert row["estimate"][0] == pytest.approx(compute_effect(None), rel=1e-7)
    assert row["std_error"][0] == pytest.approx(np.linalg.norm(derivatives), rel=1e-4)


def test_jackknife_adds_the_average_to_the_scaled_deletions():
    fit = smf.ols("y ~ arm * x", DATA).fit()
    x, n = fit.model.exog, len(DATA)
    rows = np.zeros_like(x)
    rows[:, 1], rows[:, 4] = 1, DATA["x"]
    r, inverse = rows.mean(axis=0), np.linalg.inv(x.T @ x)
    annihilator = np.eye(n) - x @ inverse @ x.T
    b = annihilator * (x @ inverse @ r / annihilator.diagonal())
    gram = b.T @ b
    a = np.sqrt(gram.trace() / (r @ inverse @ r))
    se = np.linalg.norm(b.T @ DATA["y"] / a + (rows - r) @ fit.params / n)
    limits = stats.t.interval(0.95, gram.trace() ** 2 / (gram**2).sum(), r @ fit.params, se)
    np.testing.assert_allclose(get_limits(estimate_effect("arm * x").table)[0], limits)


@pytest.mark.parametrize("family", [*FAMILIES, "negative_binomial"])
def test_every_default_method_includes_the_variance_of_the_average(family):
    data = generate_trial(300, 1).assign(y=lambda d: d["y"] + 4 * d["x"] * (d["arm"] == "B"))
    result = estimate_effect("arm * x", family, data, None, draws=499)
    table = result.table[result.table["term"] == "B vs A"]
    primary = table[table["primary"]].iloc[0]
    assert primary["method"] == "jackknife"
    assert {"pairs", "bayes", "bayes_bootstrap"} <= set(table["method"])
    assert not {"wild", "firth"} & set(table["method"])
    np.testing.assert_allclose(table["std_error"], primary["std_error"], rtol=0.15)
    np.testing.assert_allclose(
        table["estimate"], primary["estimate"], atol=primary["std_error"] / 3
    )
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


@pytest.mark.parametrize("terms", ["bs(x, df=4) + arm", "center(x) * arm + I(x**2)", "exp(x)"])
def test_average_slope_is_the_derivative_of_the_mean_prediction(terms):
    fit = smf.logit(f"event ~ {terms.replace('exp', 'np.exp')}", DATA).fit(disp=0)
    high, low = (np.clip(DATA["x"] + h, DATA["x"].min(), DATA["x"].max()) for h in (1e-6, -1e-6))
    slopes = (fit.predict(DATA.assign(x=high)) - fit.predict(DATA.assign(x=low))) / (high - low)
    table = estimate_effect(terms, "binomial", effect="x").table
    assert table["term"].item() == "x"
    assert table["estimate"].item() == pytest.approx(slopes.mean(), rel=1e-5)


@pytest.mark.parametrize(
    "terms", ["arm * scale(x)", "C(arm, Sum) * poly(x, 1)", "0 + arm + arm:x", "arm / x"]
)
def test_effect_is_independent_of_the_parameterization(terms):
    expected = estimate_effect("arm * x", "binomial").table
    pd.testing.assert_frame_equal(estimate_effect(terms, "binomial").table, expected, rtol=1e-5)


def test_a_boolean_column_has_the_same_effect_under_either_coding():
    data = DATA.assign(treated=DATA["arm"] == "B")
    expected = estimate_effect("treated * x", data=data, effect="treated").table
    actual = estimate_effect("0 + treated + treated:x", data=data, effect="treated").table
    assert expected["term"].item() == "True vs False"
    pd.testing.assert_frame_equal(actual, expected)


def test_by_averages_within_each_group():
    table = estimate_effect("arm * x", "binomial", by="sex", contrast="mean").table
    fit = smf.logit("event ~ arm * x", DATA).fit(disp=0)
    expected = {
        f"{arm} | sex={sex}": fit.predict(rows.assign(arm=arm)).mean()
        for sex, rows in DATA.groupby("sex")
        for arm in "ABC"
    }
    assert dict(zip(table["term"], table["estimate"])) == pytest.approx(expected)
    assert table["p_value"].isna().all()


@pytest.mark.parametrize("family", FAMILIES)
def test_frequency_weights_equal_the_expanded_rows(family):
    methods = ["jackknife", "hc1", "ols" if family == "gaussian" else "mle", "bayes_bootstrap"]
    keywords = {"weights": "w", "weight_type": "frequency"}
    actual = estimate_effect("arm * scale(x)", family, DATA, methods, **keywords).table
    expanded = DATA.loc[DATA.index.repeat(DATA["w"])]
    expected = estimate_effect("arm * scale(x)", family, expanded, methods).table
    is_exact = expected["method"] != "bayes_bootstrap"
    pd.testing.assert_frame_equal(actual[is_exact], expected[is_exact], rtol=1e-6)
    np.testing.assert_allclose(actual["std_error"], expected["std_error"], rtol=0.12)


def test_grouped_trials_equal_binary_rows():
    data = DATA.assign(x=DATA["x"].round())
    cells = data.groupby(["arm", "x"])["event"].agg(["sum", "size"]).reset_index()
    keywords = {"family": "binomial", "effect": "arm", "methods": ["jackknife", "hc0", "mle"]}
    grouped = bw.regress("sum / size ~ arm * x", cells, **keywords)
    binary = bw.regress("event ~ arm * x", data, **keywords)
    pd.testing.assert_frame_equal(grouped.table, binary.table, rtol=1e-6)


def test_sampling_weights_enter_the_average_and_counts_are_per_exposure():
    b, a = predict_means("arm * x", "binomial", weights=DATA["w"])
    table = estimate_effect("arm * x", "binomial", weights="w").table
    assert table["estimate"][0] == pytest.approx(b - a)
    rates = estimate_effect("arm + offset(log(t))", "poisson", contrast="mean").table
    totals = DATA.groupby("arm")[["count", "t"]].sum()
    np.testing.assert_allclose(rates["estimate"], totals["count"] / totals["t"])


@pytest.mark.parametrize("cluster", [None, "site"])
def test_absorbed_effects_equal_dummies(cluster):
    keywords = {"methods": ["jackknife", "ols", "bayes_bootstrap", "bayes"], "cluster": cluster}
    actual = estimate_effect("arm * x | site", **keywords).table
    expected = estimate_effect("arm * x + C(site)", **keywords).table
    is_exact = expected["mc_error"] == 0
    pd.testing.assert_frame_equal(actual[is_exact], expected[is_exact], rtol=1e-6)
    np.testing.assert_allclose(actual["std_error"], expected["std_error"], rtol=0.1)


def test_a_constant_effect_is_a_coefficient_for_every_method():
    methods = ["wild", "pairs", "bayes", "huber"]
    effect = estimate_effect("arm + x", methods=methods).table
    selected = estimate_effect("arm + x", methods=methods, effect=None, terms="arm").table
    assert selected["term"].unique().tolist() == ["arm[T.B]", "arm[T.C]"]
    pd.testing.assert_frame_equal(effect.drop(columns="term"), selected.drop(columns="term"))
    ratio = estimate_effect("arm + x", "poisson", methods="profile", contrast="ratio").table
    logs = estimate_effect("arm + x", "poisson", methods="profile", effect=None, terms="arm").table
    np.testing.assert_allclose(get_limits(ratio), np.exp(get_limits(logs)))
    np.testing.assert_allclose(ratio["p_value"], logs["p_value"])


def test_terms_limit_the_table_but_claims_may_name_other_coefficients():
    full = estimate_effect("arm + x", effect=None, claims="arm[T.B] > 0")
    result = estimate_effect("arm + x", effect=None, claims="arm[T.B] > 0", terms="x")
    pd.testing.assert_frame_equal(result.table, full.table.tail(1).reset_index(drop=True))
    pd.testing.assert_frame_equal(result.claims, full.claims)
    assert estimate_effect("arm + x", effect=None, terms="x").verdict["term"].tolist() == ["x"]


def test_all_pairs_by_least_squares_are_tukeys():
    data = DATA.assign(arm=DATA["site"] % 5)
    tukey = stats.tukey_hsd(*(rows for _, rows in data.groupby("arm")["y"]))
    table = estimate_effect("C(arm)", data=data, methods="ols", pairs="all").table
    first, second = np.triu_indices(5, 1)
    assert table["term"].tolist() == [f"{b} vs {a}" for a, b in zip(first, second)]
    limits = np.transpose([each[second, first] for each in tukey.confidence_interval()])
    np.testing.assert_allclose(get_limits(table), limits, atol=1e-3)
    np.testing.assert_allclose(table["p_value"], tukey.pvalue[second, first], atol=1e-3)


def test_all_pairs_widen_every_interval_and_agree_with_the_p_values():
    single = estimate_effect("arm + x", "binomial", methods=None, contrast="ratio").table
    table = estimate_effect(
        "arm + x", "binomial", methods=None, contrast="ratio", pairs="all"
    ).table
    widths = [np.diff(np.log(get_limits(each[: len(single)]))) for each in (table, single)]
    np.testing.assert_allclose(widths[0] / widths[1], 2.344 / 1.96, rtol=0.08)
    for method in ("jackknife", "pairs"):
        level = 1 - table[table["method"] == method]["p_value"].iloc[0]
        keywords = {"contrast": "ratio", "pairs": "all", "level": level}
        row = estimate_effect("arm + x", "binomial", methods=method, **keywords).table
        assert row["conf_high"][0] == pytest.approx(1, abs=2e-3)


def test_a_prior_on_the_effect_multiplies_the_jackknife_likelihood():
    data = DATA[DATA["arm"] != "C"]
    result = estimate_effect("arm * x", "binomial", data, None, prior={"effect": (0, 0.05)})
    flat, informed = (select_method_rows(result, m).iloc[0] for m in ("jackknife", "bayes_robust"))
    shrinkage = 0.05**2 / (0.05**2 + flat["std_error"] ** 2)
    assert informed["estimate"] == pytest.approx(shrinkage * flat["estimate"], rel=0.05)


@pytest.mark.parametrize("extreme_value", [1, 1e9])
def test_separation_in_a_covariate_leaves_the_effect_estimable(extreme_value):
    data = DATA.assign(rare=np.pad([extreme_value, *[1] * 7], (0, len(DATA) - 8)))
    data.loc[data["rare"] > 0, "event"] = 0
    table = estimate_effect("arm + rare", "binomial", data, ["jackknife", "pairs"]).table
    b, a = predict_means("arm", "binomial", data[8:])
    assert table["estimate"][0] == pytest.approx((b - a) * (1 - 8 / len(data)), rel=1e-5)
    assert (table["status"] == "ok").all()


def test_the_command_takes_the_keywords(tmp_path, capsys):
    DATA.to_csv(path := tmp_path / "trial.csv", index=False)
    options = "--effect arm --contrast lift --by sex --pairs all --methods hc0 --format csv"
    assert main(["regress", str(path), "y ~ arm * x", *options.split()]) == 0
    expected = estimate_effect("arm * x", methods="hc0", contrast="lift", by="sex", pairs="all")
    actual = pd.read_csv(io.StringIO(capsys.readouterr().out))
    np.testing.assert_allclose(get_limits(actual), get_limits(expected.table))


def test_an_arm_without_events_has_no_sound_interval():
    data = DATA.assign(event=DATA["event"] * (DATA["arm"] != "B"))
    for contrast, status in ("difference", "caution"), ("ratio", "failed"):
        table = estimate_effect("arm + x", "binomial", data, contrast=contrast).table
        assert table["status"].str.partition(":")[0].tolist() == [status, "ok"]


def test_stress_test_resamples_x_and_targets_the_population_average():
    data = DATA.assign(y=DATA["y"] + 5 * DATA["x"] * (DATA["arm"] == "B"))
    result = estimate_effect("arm * x", data=data, contrast="difference")
    stress = result.stress(40, workers=1)
    estimates = stress.estimates.query("term == 'B vs A' and world == 'normal'")
    bias = select_measure(stress.summary(), "bias", term="B vs A", world="normal")["value"].item()
    assert estimates["estimate"].mean() - bias == pytest.approx(result.table["estimate"][0])
    assert estimates["estimate"].std() == pytest.approx(estimates["std_error"].mean(), rel=0.25)


@pytest.mark.parametrize(
    ("terms", "keywords", "message"),
    [
        ("arm * x", {"methods": "wild"}, '"wild" needs a linear contrast'),
        ("arm + x", {"effect": "sex"}, "sex"),
        ("arm + x", {"effect": None, "by": "sex"}, "by='sex' needs effect"),
        ("arm + x", {"effect": None, "terms": "ram"}, "ram"),
        ("arm + x", {"terms": "x"}, "Give one"),
        ("arm + x", {"contrast": "odds_ratio"}, 'needs family="binomial"'),
        ("arm + x", {"effect": "x", "contrast": "ratio"}, "needs levels"),
        ("arm + x", {"pairs": "every"}, "every"),
        ("arm + x + I(x > 0)", {"effect": "x"}, "has steps"),
        ("arm + floor(x)", {"effect": "x"}, "has steps"),
        ("I(arm == 'B') + x", {}, "treats them alike"),
        ("arm * x", {"methods": "bayes", "prior": {"B vs A": (0, 1)}}, "Use bayes_robust"),
        ("arm + x | site", {"contrast": "ratio"}, "with absorbed effects"),
        ("arm + t + offset(t)", {"effect": "t"}, "in an offset"),
    ],
)
def test_invalid_keywords_are_refused(terms, keywords, message):
    with pytest.raises(bw.InputError, match=message):
        estimate_effect(terms, **keywords)


@pytest.mark.parametrize(
    "keywords",
    [
        {"formula": "event ~ arm * x", "family": "binomial", "effect": "arm", "contrast": "ratio"},
        {"formula": "y ~ arm + center(x)", "effect": "arm", "pairs": "all"},
        {"formula": "y ~ arm + x", "effect": "arm", "pairs": "all", "cluster": "site"},
        {"formula": "count ~ arm * x", "family": "poisson", "effect": "x", "by": "sex"},
        {"formula": "y ~ arm + x", "terms": "x"},
    ],
)
def test_a_study_estimates_what_the_analysis_does(keywords):
    study = bw.Study(lambda rng: generate_trial(seed=rng), ["jackknife"], **keywords)
    actual = study.run(3, workers=1).estimates.query("rep == 2").reset_index()
    expected = bw.regress(data=study.replay(2), methods="jackknife", **keywords).table
    assert actual["term"].tolist() == expected["term"].tolist()
    columns = ["estimate", "std_error", "conf_low", "conf_high", "p_value"]
    np.testing.assert_allclose(
        actual[columns], expected[columns], atol=5e-3 if "pairs" in keywords else 1e-7
    )


def test_two_way_jackknife_of_an_average_effect_equals_deleting_each_cluster():
    rng = np.random.default_rng(0)
    firm, year = np.divmod(np.arange(200), 5)
    arm, x = rng.integers(0, 2, 200), rng.normal(size=200) + 2 * rng.normal(size=5)[year]
    y = 3 * arm * x + rng.normal(size=200) / 10
    design = np.column_stack([np.ones(200), x, arm, arm * x])

    def estimate_effect(rows):
        return np.linalg.lstsq(design[rows], y[rows])[0][2:] @ [1, x[rows].mean()]

    def compute_variance(codes):
        refits = np.array([estimate_effect(codes != code) for code in np.unique(codes)])
        return (len(refits) - 1) * np.mean((refits - estimate_effect(codes >= 0)) ** 2)

    first, second, both = map(compute_variance, (firm, year, np.arange(200)))
    data = {"y": y, "x": x, "arm": arm, "firm": firm, "year": year}
    keywords = {"effect": "arm", "cluster": ["firm", "year"], "methods": "jackknife"}
    expected = np.sqrt(max(first + second - both, first, second))
    actual = bw.regress("y ~ x * arm", data, **keywords).table["std_error"].item()
    assert actual == pytest.approx(expected, rel=0.01)  # the average is linearized
