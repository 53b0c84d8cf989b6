"""Sampling, precision and frequency weights, against R and against the expanded rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import build_weighted_data, generate_linear_data, get_limits, select_method_rows
from scipy import special

import bothways as bw
from bothways.methods.catalogue import BUILT_INS, list_method_names
from bothways.models.batches import Regression
from bothways.models.registry import FAMILIES
from bothways.numerics import wild

MODELS = {
    "gaussian": ("y ~ x + offset(log(m))", "gaussian"),
    "poisson": ("count ~ x + offset(log(m))", "poisson"),
    "trials": ("events / m ~ x + offset(log(m))", "binomial"),
    "binary": ("I(count > 2) ~ x", "binomial"),
    "negative_binomial": ("I(count**2) ~ x", "negative_binomial"),
}
COLUMNS = ["estimate", "std_error", "conf_low", "conf_high"]
FREQUENCY = {"weights": "f", "weight_type": "frequency"}


def fit_model(name, data, **options):
    formula, family = MODELS[name]
    return bw.regress(formula, data, family=family, rng=0, **options)


def expand_rows(data):
    return data.loc[data.index.repeat(data["f"])].reset_index(drop=True)


def add_frequencies(data, seed=0):
    return data.assign(f=np.random.default_rng(seed).choice([0, 1, 1, 2, 3, 9], len(data)))


@pytest.mark.parametrize(
    ("name", "method", "expected"),
    [  # coef and vcov of R's lm and glm with weights = w, then sandwich::vcovCL(~a, type = "HC1")
        ("gaussian", "ols", [1.2665194733, 0.1967291324, 0.2049640631]),
        ("poisson", "mle", [-0.0097655528, 0.0985831107, 0.1690653925]),
        ("trials", "mle", [0.6605595086, 0.1868421112, 0.6015618487]),  # one row a trial
    ],
)
def test_precision_weights_match_r(name, method, expected):
    options = {"weights": "w", "weight_type": "precision", "cluster": "a"}
    result = fit_model(name, build_weighted_data(), methods=[method, "hc1"], **options)
    classical, sandwich = (select_method_rows(result, each).loc["x"] for each in (method, "hc1"))
    actual = [classical["estimate"], classical["std_error"], sandwich["std_error"]]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("cluster", [None, "a"])
@pytest.mark.parametrize("name", MODELS)
def test_frequency_weights_equal_the_expanded_rows(name, cluster):
    data = add_frequencies(build_weighted_data())
    kind = MODELS[name][1]
    methods = [
        each
        for each in list_method_names(kind)
        if not BUILT_INS[each].required_features
        and (cluster is None or not hasattr(BUILT_INS[each], "draws"))
    ]
    options = {"methods": methods, "cluster": cluster, "draws": 1999}
    actual = fit_model(name, data, **FREQUENCY, **options).table
    expected = fit_model(name, expand_rows(data), **options).table
    assert actual["status"].tolist() == expected["status"].tolist()
    difference = (actual[COLUMNS] - expected[COLUMNS]).abs().max(axis=1)
    mc_error = np.hypot(actual["mc_error"], expected["mc_error"]).fillna(0)
    np.testing.assert_array_less(difference, 1e-5 * expected["std_error"] + 4 * mc_error)


def test_wild_signs_sum_over_copies_in_both_kernels(monkeypatch):
    data = add_frequencies(build_weighted_data())
    expected = get_limits(fit_model("gaussian", data, methods="wild", **FREQUENCY).table)
    monkeypatch.setattr(wild, "_MAX_FLOAT64_CANCELLATION", 0)
    actual = get_limits(fit_model("gaussian", data, methods="wild", **FREQUENCY).table)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["gaussian", "poisson", "trials"])
def test_huge_frequencies_are_not_expanded(name):
    data = build_weighted_data().assign(f=lambda d: d["w"] * 2e9)
    table = fit_model(name, data, draws=1999, **FREQUENCY).table.query("term == 'x'")
    widths = (table["conf_high"] - table["conf_low"]).set_axis(table["method"])
    assert not table["status"].str.startswith("failed").any()
    bootstraps = widths.filter(["pairs", "wild", "bayes_bootstrap"])
    np.testing.assert_allclose(bootstraps, widths["jackknife"], rtol=0.08)


def test_expansion_has_a_limit():
    data = build_weighted_data().assign(f=10**6)
    with pytest.raises(bw.InputError, match="sum to 36,000,000, above its limit"):
        fit_model("gaussian", data, methods="residual", **FREQUENCY)
    with pytest.raises(bw.InputError, match="a stress test expands the rows"):
        fit_model("gaussian", data, methods="ols", **FREQUENCY).stress(10)
    with pytest.raises(bw.InputError, match=r"scale\(x\) expands the rows"):
        bw.regress("y ~ scale(x)", data, **FREQUENCY)


@pytest.mark.parametrize("term", ["scale(x)", "bs(x, df=4)", "poly(x, 2)", "C(x > median(x))"])
def test_column_statistics_use_the_expanded_rows(term):
    data = add_frequencies(build_weighted_data())
    actual = bw.regress(f"y ~ {term}", data, methods="ols", **FREQUENCY).table
    expected = bw.regress(f"y ~ {term}", expand_rows(data), methods="ols").table
    np.testing.assert_allclose(actual[COLUMNS], expected[COLUMNS], rtol=1e-8)


@pytest.mark.parametrize("name", MODELS)
def test_the_scale_of_sampling_weights_changes_nothing(name):
    data = build_weighted_data()
    small, large = (
        fit_model(name, data.assign(w=data["w"] * scale), weights="w", draws=199).table
        for scale in (2.0**-400, 2.0**40)
    )
    pd.testing.assert_frame_equal(small, large)
    is_model_based = small["method"].map(lambda each: not BUILT_INS[each].handles_clusters)
    assert small["status"][is_model_based].str.startswith("caution").all()
    assert not small["status"][~is_model_based].str.contains("weights").any()


def test_sampling_weights_apply_to_each_trial():
    data = build_weighted_data()
    trials = data.loc[data.index.repeat(data["m"])]
    trials["event"] = (trials.groupby(level=0).cumcount() < trials["events"]).astype(int)
    options = {"family": "binomial", "weights": "w", "methods": ["jackknife", "hc1", "mle"]}
    actual = bw.regress("events / m ~ x", data, **options).table
    expected = bw.regress("event ~ x", trials, **options).table
    np.testing.assert_allclose(actual[COLUMNS], expected[COLUMNS], rtol=1e-6)


def test_poisson_rates_with_precision_weights_equal_counts_with_an_offset():
    data, options = build_weighted_data(), {"family": "poisson", "methods": ["mle", "jackknife"]}
    rates = bw.regress("I(count / m) ~ x", data, weights="m", weight_type="precision", **options)
    counts = bw.regress("count ~ x + offset(log(m))", data, **options)
    np.testing.assert_allclose(rates.table[COLUMNS], counts.table[COLUMNS], rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "inverse_link"),
    [("gaussian", np.positive), ("poisson", np.exp), ("binomial", special.expit)],
)
def test_the_informative_world_is_true_only_for_the_weighted_population(kind, inverse_link):
    rng, n = np.random.default_rng(0), 200
    x = np.column_stack([np.ones(n), rng.normal(size=n)])
    weights = np.exp(0.5 * x[:, 1] + rng.normal(size=n))
    data = Regression(x[None], np.ones((1, n)), ("a", "b"), kind, weights=weights)
    worlds = FAMILIES[kind].worlds_type(
        data, np.array([0.2, 0.5]), np.ones(n), np.ones(n), 0, "informative"
    )
    y = np.vstack([worlds.draw(rng).y for _ in range(40)])
    errors = y - inverse_link(x @ worlds.true_coefficients)
    weighted, unweighted = (
        scores.mean(axis=0) / scores.std(axis=0) * np.sqrt(len(y))
        for scores in (errors * weights @ x, errors @ x)
    )
    assert np.abs(weighted).max() < 4 < np.abs(unweighted).max()


@pytest.mark.parametrize(
    ("name", "method", "world", "weight_type"),
    [
        ("gaussian", "ols", "normal", "precision"),
        ("gaussian", "ols", "normal", "frequency"),
        ("poisson", "mle", "fitted", "precision"),
        ("poisson", "mle", "fitted", "frequency"),
        ("trials", "mle", "fitted", "frequency"),
    ],
)
def test_classical_intervals_cover_in_their_own_world(name, method, world, weight_type):
    data = add_frequencies(build_weighted_data())
    result = fit_model(name, data, weights="f", weight_type=weight_type, methods=method)
    summary = result.stress(1000).summary()
    coverage = summary[(summary["measure"] == "coverage") & (summary["world"] == world)]
    np.testing.assert_allclose(coverage["value"], 0.95, atol=0.025)


def test_output_names_the_weights():
    data = build_weighted_data()
    result = fit_model("gaussian", data, weights="w", methods="jackknife")
    size = data["w"].sum() ** 2 / (data["w"] ** 2).sum()
    text = " ".join(str(pickle.loads(pickle.dumps(result))).split())
    assert f"sampling weights w (effective sample size {size:.0f})" in text
    result = fit_model("gaussian", data.assign(f=3), methods="jackknife", **FREQUENCY)
    assert "108 observations in 36 rows with frequency weights f" in " ".join(str(result).split())


def test_a_function_receives_the_weights():
    def estimate_mean(data):
        return {"estimate": np.average(data.y, weights=data.weights), "std_error": 1}

    data = build_weighted_data()
    result = bw.regress("y ~ 1", data, weights="w", methods=[estimate_mean, "jackknife"])
    np.testing.assert_allclose(result.table["estimate"], data["y"] @ data["w"] / data["w"].sum())


def test_collinear_terms_are_named_under_weights():
    data = build_weighted_data().assign(double=lambda d: 2 * d["x"])
    with pytest.raises(bw.InputError, match="double is a linear combination of x, so"):
        bw.regress("y ~ x + m + double", data, weights="w")


@pytest.mark.parametrize("weight_type", ["precision", "frequency"])
def test_cluster_suggestions_use_the_weights(weight_type):
    data = generate_linear_data(240, group_count=20)
    rng = np.random.default_rng(1)
    data["w"], data["site"] = rng.integers(1, 4, 240), "site " + data.pop("g").astype(str) + "x"
    effects = rng.normal(size=20)[data["site"].factorize()[0]]
    data["y"] += 2 * effects
    options = {"weight_type": weight_type, "methods": "jackknife"}
    notes = bw.regress("y ~ x + z", data, weights="w", **options).notes
    assert any('cluster="site"' in note for note in notes)
    if weight_type == "frequency":
        expanded = bw.regress("y ~ x + z", expand_rows(data.assign(f=data["w"])), methods="ols")
        assert next(note for note in notes if "site" in note) in expanded.notes
