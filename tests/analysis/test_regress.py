"""Degenerate data, the verdict and the stress test of a regression."""

import numpy as np
import pandas as pd
import pytest
from helpers import (
    EXAMPLES_DIRECTORY,
    generate_linear_data,
    get_limits,
    load_expected_values,
    select_measure,
    select_method_rows,
)
from scipy import stats

import bothways as bw


def fit_modified_data(formula, columns, **options):
    """Fit 30 rows with y = 2x + noise, after assigning `columns`."""
    return bw.regress(formula, create_data().assign(**columns), rng=0, draws=1999, **options)


def create_data():
    x, noise = np.random.default_rng(0).normal(size=(2, 30))
    return pd.DataFrame({"x": x, "y": 2 * x + noise, "g": np.arange(30) // 6})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (create_data().assign(z=lambda frame: 2 * frame["x"]), "z is a linear combination of x,"),
        (create_data().assign(z=np.arange(30), y=5.1), "y is constant"),
        (create_data().assign(z=np.arange(30)).head(3), "3 rows cannot estimate 3 coefficients"),
    ],
)
def test_unidentified_model_error_names_the_cause(data, message):
    with pytest.raises(bw.InputError, match=message):
        bw.regress("y ~ x + z", data)


def test_collinearity_is_detected_with_offsets_and_dummies():
    data = generate_linear_data().assign(
        t=lambda d: 1.7e9 + d["x"], u=lambda d: 3 * d["t"] - 1, even=lambda d: d["g"] % 2
    )
    for formula, message in {
        "y ~ t + u": "u is a linear",
        "y ~ C(g) + even": "even is a linear",
        "y ~ I(0 * x)": "constant",
    }.items():
        with pytest.raises(bw.InputError, match=message):
            bw.regress(formula, data)


def test_large_offset_does_not_change_slope():
    result = fit_modified_data("y ~ t", {"t": 1.7e9 + np.arange(30)}, methods="ols")
    slope, fit = result.table.iloc[1], stats.linregress(np.arange(30), create_data()["y"])
    assert (slope.estimate, slope.std_error) == pytest.approx((fit.slope, fit.stderr))


@pytest.mark.parametrize("cluster", [None, "g"])
def test_missing_rows_are_dropped_for_every_method_and_reported(cluster):
    data = create_data()
    data.loc[3, "y"] = data.loc[11, "x"] = np.nan
    result, complete = fit_modified_data("y ~ x", data, cluster=cluster), data.dropna()
    pd.testing.assert_frame_equal(
        result.table, bw.regress("y ~ x", complete, cluster=cluster, rng=0, draws=1999).table
    )
    assert "Dropped 2 of 30 rows" in result.notes[0]


def test_row_with_leverage_one_flags_only_its_term():
    result = fit_modified_data("y ~ x + d", {"d": 1 * (np.arange(30) == 0)})
    ok = result.table.assign(ok=result.table["status"] == "ok").pivot(
        index="method", columns="term", values="ok"
    )
    x, y = create_data()[["x", "y"]].to_numpy().T
    fit = stats.linregress(x[1:] - x[0], y[1:])
    residual_variance = fit.stderr**2 * 29 * x[1:].var()
    prediction_se = np.sqrt(residual_variance + fit.intercept_stderr**2)
    assert select_method_rows(result, "ols").at["d", "std_error"] == pytest.approx(prediction_se)
    assert ok["x"].all()
    assert not ok.loc[["robust", "pairs", "wild", "bayes_bootstrap"], "d"].any()
    assert result.verdict["outcome"].tolist() == ["holds", "undetermined"]


def test_resamples_without_rare_level_are_nan_and_reported():
    is_rare = np.arange(30) < 2
    columns = {"d": 1 * is_rare, "y": create_data()["y"] + 10 * is_rare}
    result = fit_modified_data("y ~ x + d", columns, methods="pairs")
    draws = result.draws("pairs")["d"]
    assert draws.isna().mean() == pytest.approx((28 / 30) ** 30, abs=0.025)
    assert draws.min() > 5
    assert any(f"d in {draws.isna().mean():.1%}" in note for note in result.notes)
    assert select_method_rows(result, "pairs")["status"].str[:7].tolist() == ["ok", "ok", "caution"]


def test_few_clusters_add_note_and_flag_asymptotic_methods():
    data = create_data()
    columns = {"t": 1 * (data["g"] < 2), "y": data["y"] + np.array([5, 4, 1, -1, 0])[data["g"]]}
    result = fit_modified_data("y ~ x + t", columns, cluster="g")
    assert any("only 5 clusters" in note for note in result.notes)
    assert result.table.query("term == 't' and status == 'ok'")["p_value"].min() > 1e-4


@pytest.mark.parametrize(
    ("formula", "columns", "terms"),
    [
        ("y ~ x", {"y": create_data()["x"] > 0}, ["x"]),
        (
            "y ~ x + d",
            {"d": np.arange(30) < 5, "y": (np.arange(30) < 5) | (np.arange(30) % 2 == 0)},
            ["d"],
        ),
    ],
)
def test_under_separation_only_firth_and_bayes_are_ok(formula, columns, terms):
    methods = ["firth", "bayes", "mle", "profile", "robust", "pairs", "bayes_bootstrap"]
    table = fit_modified_data(formula, columns, family="binomial", methods=methods).table.query(
        "term != 'Intercept'"
    )
    ok = table[table["status"] == "ok"]
    assert set(ok.loc[ok["term"].isin(terms), "method"]) == {"firth", "bayes"}
    assert np.isfinite(get_limits(ok)).all()
    others = table[~table["term"].isin(terms)]
    assert ((others["status"] == "ok") == np.isfinite(others["std_error"])).all()


def test_engel_verdict_names_variance_and_influential_row():
    verdict = bw.regress(
        "foodexp ~ income", pd.read_csv(EXAMPLES_DIRECTORY / "engel.csv"), rng=0
    ).verdict.iloc[0]
    assert (verdict["outcome"], verdict["cause"]) == ("holds", "variance")
    assert "row 137" in verdict["explanation"]


def test_clusters_are_suggested_if_omitted_and_are_the_cause_if_given():
    values, path = load_expected_values("ChickWeight")
    assert any(
        'cluster="Chick"' in note
        for note in bw.regress(values["formula"], path, methods="ols").notes
    )
    verdict = bw.regress(values["formula"], path, cluster="Chick", rng=0).verdict.set_index("term")
    assert verdict.loc["Diet[T.d2]", ["outcome", "cause"]].tolist() == ["not_shown", "clusters"]
    assert not any(
        "unused" in note
        for note in bw.regress("y ~ x + z", generate_linear_data(), methods="ols").notes
    )


def test_each_outcome_follows_from_the_intervals():
    data = generate_linear_data()
    low, high = get_limits(bw.regress("y ~ x + z", data, methods="robust").table)[1]
    claims = {
        "x > -1": "holds",
        "x < 0": "contradicted",
        f"x > {(low + high) / 2}": "not_shown",
        f"x > {low - 0.01}": "depends",
        "x > z": "holds",
    }
    options = {"methods": ["hc0", "pairs", "bayes"], "prior": {"x": (0, 0.1)}, "rng": 0}
    verdict = bw.regress("y ~ x + z", data, claims=list(claims), **options).verdict
    assert dict(zip(verdict["claim"], verdict["outcome"])) == claims
    assert verdict["cause"][0] == "prior"
    pairs = bw.regress("y ~ x + z", data, methods="pairs", draws=99, rng=3).table.iloc[1]
    borderline = bw.regress(
        "y ~ x + z",
        data,
        methods="pairs",
        draws=99,
        rng=3,
        claims=f"x > {pairs.conf_low - 1.9 * pairs.mc_error}",
    )
    assert borderline.verdict["outcome"][0] == "borderline"


def test_stress_test_detects_ols_undercoverage_on_duncan():
    stress = bw.regress(
        "prestige ~ income + education",
        load_expected_values("Duncan")[1],
        methods=["ols", "robust"],
        rng=0,
    ).stress(3000)
    coverage = select_measure(stress.summary(), "coverage", term="income").set_index(
        ["method", "world"]
    )["value"]
    worst = stress.worst.query("term == 'income'").set_index("method")
    assert coverage["ols", "normal"] == pytest.approx(0.95, abs=0.015)
    assert worst.at["ols", "coverage"] < 0.9
    assert (coverage["robust"] > 0.9).all()
    assert "own_residuals" not in set(stress.worst["where"])


@pytest.mark.parametrize(
    ("formula", "family", "unclustered_method"),
    [("y ~ w", "gaussian", "ols"), ("event ~ w", "binomial", "mle")],
)
def test_clustered_world_detects_undercoverage_of_unclustered_methods(
    formula, family, unclustered_method
):
    data = generate_linear_data(300, group_count=30).assign(w=lambda d: d["g"] % 2)
    stress = bw.regress(
        formula, data, family=family, cluster="g", methods=[unclustered_method, "robust"], rng=0
    ).stress(400)
    worst = stress.worst.query("term == 'w'").set_index("method")
    assert worst.at[unclustered_method, "where"] == "clustered"
    assert worst.at[unclustered_method, "coverage"] < 0.8 < 0.91 < worst.at["robust", "coverage"]


def test_user_methods_are_tabulated_with_built_in_methods():
    def fit_least_squares(data):
        fit = np.linalg.lstsq(data.x, data.y)[0]
        return pd.DataFrame({"estimate": fit, "std_error": 0.1}, index=data.terms).iloc[::-1]

    def raise_error(data):
        raise ZeroDivisionError("no")

    result = bw.regress(
        "y ~ x + z",
        generate_linear_data(),
        methods=["ols", fit_least_squares, raise_error],
        claims=["x > 0", "x > z"],
    )
    assert select_method_rows(result, "fit_least_squares")["estimate"].tolist() == pytest.approx(
        select_method_rows(result, "ols")["estimate"].tolist()
    )
    assert (
        select_method_rows(result, "raise_error")["status"].tolist()
        == ["failed: ZeroDivisionError: no"] * 3
    )
    assert result.claims.query("method == 'fit_least_squares'")["supported"].tolist() == [
        True,
        False,
    ]
    assert "ZeroDivisionError" in str(result)


def test_recorded_seed_reproduces_draws_with_other_methods_added():
    data = generate_linear_data()
    first = bw.regress("y ~ x", data, methods=["pairs"], draws=199)
    second = bw.regress("y ~ x", data, methods=["wild", "pairs"], draws=199, rng=first.seed)
    pd.testing.assert_frame_equal(first.draws("pairs"), second.draws("pairs"), check_exact=True)
    assert first.seed != bw.regress("y ~ x", data, methods="ols").seed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 95}, "write 0.95"),
        ({"methods": ["robus"]}, 'Did you mean "robust"'),
        ({"methods": ["wilson"]}, "not for a linear regression"),
        ({"methods": ["ols", "ols"]}, "two methods"),
        ({"cluster": "gg"}, 'Did you mean "g"'),
        ({"prior": {"xx": (0, 1)}}, 'Did you mean "x"'),
        ({"prior": {"x": (0, 0)}}, "must be positive"),
        ({"prior": {"x": (0, 1)}, "methods": "ols"}, "takes the prior"),
        ({"claims": "x = 0"}, "cannot be shown"),
        ({"claims": "xx > 0"}, 'Did you mean "x"'),
        ({"claims": "abs(x) > 1"}, "not understood"),
        ({"draws": 10**9}, "above the limit"),
        ({"family": "binomial"}, "has two outcomes"),
        ({"rng": -1}, "seed"),
    ],
)
def test_invalid_option_error_names_the_cause(options, message):
    with pytest.raises(bw.InputError, match=message):
        bw.regress("y ~ x", generate_linear_data(), **options)


def fit_logistic(formula, data, *methods):
    return bw.regress(formula, data, family="binomial", methods=methods, rng=0)


@pytest.mark.parametrize(("extreme_x", "method"), [(99, "firth"), (99, "mle"), (999_999, "mle")])
def test_one_extreme_row_that_fits_does_not_change_the_limits(extreme_x, method):
    data = generate_linear_data(200)[["x", "event"]]
    before, after = (
        fit_logistic("event ~ x", each, method).table
        for each in (data, pd.concat([data, pd.DataFrame({"x": [extreme_x], "event": [1]})]))
    )
    np.testing.assert_allclose(get_limits(after), get_limits(before), atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_complete_separation_flags_every_mle_term(seed):
    x, z = np.random.default_rng(seed).normal(size=(2, 40))
    table = fit_logistic(
        "y ~ x + z", {"x": x, "z": z, "y": x + seed % 2 * z > 0}, "firth", "mle"
    ).table
    assert ((table["status"] == "ok") == (table["method"] == "firth")).all()


def test_small_group_limits_do_not_depend_on_large_group_size():
    small, large = (
        fit_logistic("e / m ~ x", {"x": [0, 1], "e": [m / 2, 3], "m": [m, 10]}, "profile", "pairs")
        for m in (1e5, 1e10)
    )
    assert get_limits(select_method_rows(large, "profile"))[1] == pytest.approx(
        get_limits(select_method_rows(small, "profile"))[1], rel=1e-3
    )
    assert select_method_rows(large, "pairs").at["x", "conf_low"] == -np.inf


def test_rounding_error_between_identical_groups_is_undetermined():
    data = {"f": np.repeat(list("abc"), 10), "y": [3.0] * 20 + [5, 4, 3, 2, 2, 1, 1, 1, 1, 5]}
    assert bw.regress("y ~ f", data, rng=0).verdict["outcome"].tolist() == [
        "undetermined",
        "not_shown",
    ]


def test_misspecification_with_many_events_has_cause_variance():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 1.5, 5000)
    data = {"x": x, "y": rng.random(5000) < x / (1 + x)}
    result = bw.regress("y ~ x", data, family="binomial", methods=["firth", "robust"])
    assert result.verdict["cause"].tolist() == ["variance"]


def test_verdict_explains_alternative_opposite_to_claim():
    result = bw.regress(
        "y ~ x", generate_linear_data(), methods="ols", alternative="less", claims="x > -9"
    )
    assert "no bound can support this claim" in result.verdict["explanation"][0]


def test_exact_fit_is_detected_under_cancellation():
    year = np.arange(1960, 2020.0)
    data = generate_linear_data().assign(year=year, y=(year - 1990) ** 2)
    table = bw.regress("y ~ year + I(year^2) + z", data, methods="robust").table
    assert set(table["status"]) == {"caution: the model fits exactly"}


def test_firth_limits_contain_the_null_value_where_a_second_mode_admits_it():
    rng = np.random.default_rng(1)
    x = rng.normal(size=100)
    z = 0.8 * x + 0.6 * rng.normal(size=100)
    y = rng.random(100) < 1 / (1 + np.exp(-1.5 * x))
    x[0], y[0] = 9999, True
    table = bw.regress(
        "y ~ x + z", {"y": y, "x": x, "z": z}, family="binomial", methods="firth"
    ).table
    assert table["p_value"][1] > 0.05
    assert table["conf_low"][1] < 0 < table["conf_high"][1]


@pytest.mark.parametrize("prior", [None, {"x": (0, 1)}])
def test_stress_test_says_that_the_truth_is_not_drawn_from_the_prior(prior):
    result = bw.regress("y ~ x", generate_linear_data(), methods="bayes", prior=prior, rng=0)
    notes = result.stress(reps=10).notes
    assert any("not drawn from your prior" in note for note in notes) == (prior is not None)
