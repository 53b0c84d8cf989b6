"""Users' measures, the measures that are computed on request, and filters."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from scipy import stats

import bothways as bw
from bothways.study.results import series


def generate_normal(rng, n=10):
    return rng.normal(1.0, 1.0, n)


def estimate_mean(data, shift=0):
    return {"estimate": data.mean() + shift, "std_error": len(data) ** -0.5, "largest": data.max()}


def estimate_median(data):
    if data[0] > 2:
        raise ValueError("outlier")
    return np.median(data)


@pytest.fixture(scope="module")
def results():
    methods = {"mean": estimate_mean, "median": estimate_median}
    options = {"grid": {"n": [5, 20]}, "method_grid": {"shift": [0, 0.3]}, "level": [0.5, 0.9]}
    return bw.Study(generate_normal, methods, truth=1.0, **options).run(300)


def get_numbers(table):
    return table[["value", "mcse", "reps"]].to_numpy()


@pytest.mark.parametrize("complete", [False, True])
def test_measures_reproduce_the_built_in_ones(results, complete):
    functions = {
        "mse": lambda e: (e.estimate - e.true_value) ** 2,
        "coverage": "conf_low <= true_value <= conf_high",
    }
    measures = [bw.Measure(*item) for item in functions.items()]
    assert_frame_equal(
        results.summary(measures, complete=complete),
        results.summary(list(functions), complete=complete),
    )
    assert get_numbers(results.differences(measures=measures[0])) == pytest.approx(
        get_numbers(results.differences(measures="mse"))
    )


def test_named_measures_match_their_definitions(results):
    rows = results.estimates.query("method == 'mean'")
    low, high, error = rows["conf_low"], rows["conf_high"], rows["estimate"] - 1
    distance = (low - 1).clip(lower=0) + (1 - high).clip(lower=0)
    groups = rows.assign(
        mae=error.abs(),
        interval_score=high - low + 2 / (1 - rows["level"]) * distance,
        miss_low=high < 1,
        miss_high=low > 1,
        median_bias=error,
    ).groupby(["n", "shift", "level"])
    for name in ("mae", "interval_score", "miss_low", "miss_high", "median_bias"):
        expected = groups[name].agg("median" if name == "median_bias" else "mean")
        actual = results.summary(name).query("method == 'mean'")["value"]
        assert actual.tolist() == pytest.approx(expected.tolist())
    assert set(results.summary("interval_score")["method"]) == {"mean"}


@pytest.mark.parametrize("reps", [2000, 50_000])
def test_a_single_number_gets_the_mcse_of_normal_theory(reps, monkeypatch):
    monkeypatch.setattr(series, "_MAX_ROWS_IN_MEMORY", 10_000)
    results = bw.Study(bw.scenarios.TwoMeans(2, 2), ["ols"]).run(reps)  # the estimates are N(0, 1)
    measures = [bw.Measure("sd", lambda e: e.estimate.std()), "median_bias"]
    table = results.summary(measures).query("term == 'difference'")
    expected = np.sqrt(np.array([0.5, np.pi / 2]) / reps)
    assert table["mcse"].to_numpy() == pytest.approx(expected, rel=0.25)
    assert table["value"].iat[0] == pytest.approx(results.summary("empirical_se")["value"].iat[1])


def test_measures_read_extra_outputs_grid_columns_and_subsets(results):
    measure = bw.Measure("scaled", lambda e: (e.largest / e.n)[e.estimate > 1])
    rows = results.estimates.query("method == 'mean' and estimate > 1")
    expected = rows.eval("largest / n").groupby([rows[k] for k in ("n", "shift", "level")])
    actual = get_numbers(results.summary(measure))
    assert actual == pytest.approx(expected.agg(["mean", "sem", "size"]).to_numpy())


@settings(max_examples=5)
@given(st.integers(1, 30), st.floats(0.05, 0.95))
def test_exact_measures_are_weighted_and_have_p_values(n, p):
    study = bw.Study(bw.scenarios.Binomial(n, p), ["wilson"], null=0.3)
    counts = np.arange(n + 1)
    z = (counts / n - 0.3) / np.sqrt(0.21 / n)
    values = [2 * stats.norm.sf(abs(z)) < 0.01, abs(counts / n - p)]
    table = study.exact().summary([bw.Measure("selected", "p_value < 0.01"), "mae"])
    assert table["value"].to_numpy() == pytest.approx(values @ stats.binom.pmf(counts, n, p))


def test_exact_measures_must_use_the_probabilities():
    results = bw.Study(bw.scenarios.Binomial(10, 0.22), ["wald"]).exact()
    assert results.summary("median_bias")["value"].item() == pytest.approx(-0.02)
    weighted = bw.Measure("weighted", lambda e: e.estimate @ e.probability)
    assert results.summary(weighted)["value"].item() == pytest.approx(0.22)
    for function in (lambda e: e.estimate.mean(), lambda e: e.estimate - e.estimate.median()):
        with pytest.raises(bw.InputError, match="not equally likely"):
            results.summary(bw.Measure("unweighted", function))


def test_until_and_solve_take_a_measure():
    study = bw.Study(bw.scenarios.Binomial(p=0.45), ["wilson"], null=0.3)
    rejection = bw.Measure("rejection", "p_value < 0.05")
    counts = [len(study.run(9000, until={m: 0.015}).estimates) for m in (rejection, "power")]
    assert 200 < counts[0] == counts[1] < 9000
    never = bw.Measure("never", "estimate > 2")
    assert len(study.run(9000, until={never: 0.002}).estimates) > 500
    width = bw.Measure("length", "conf_high - conf_low")
    for measure, name, target in ((rejection, "power", 0.4), (width, "width", 0.35)):
        own, built_in = (
            study.solve(measure=m, target=target, between=(20, 32)) for m in (measure, name)
        )
        assert own[["first", "stable"]].equals(built_in[["first", "stable"]])


def test_filter_keeps_the_rows_of_a_query(results):
    filtered = results.filter_replicates("estimate < 1.5").filter_replicates(lambda e: e.rep > 9)
    expected = results.estimates.query("estimate < 1.5 and rep > 9").reset_index(drop=True)
    filtered = pickle.loads(pickle.dumps(filtered))
    assert_frame_equal(filtered.estimates, expected)
    means = expected.groupby(["n", "shift", "level", "method"])["estimate"]
    for measure in ("mean", bw.Measure("mean", "estimate")):
        assert get_numbers(filtered.summary(measure)) == pytest.approx(
            means.agg(["mean", "sem", "size"]).to_numpy()
        )
    assert "do not meet" in filtered.notes[0]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda r: r.summary("coverge"), 'Did you mean "coverage"'),
        (lambda r: r.summary(["mae", "mae"]), "twice"),
        (lambda r: r.summary(np.mean), "needs a name"),
        (lambda r: r.summary(bw.Measure("a", lambda e: e.estimat)), 'Did you mean "estimate"'),
        (lambda r: r.summary(bw.Measure("a", lambda e: e["estimat"])), 'column "estimat"'),
        (
            lambda r: r.summary(bw.Measure("a", lambda e: e.status.value_counts()["key"])),
            "KeyError",
        ),
        (lambda r: r.summary(bw.Measure("a", lambda e: [1, 2])), "one for each of the 300"),
        (lambda r: r.summary(bw.Measure("a", lambda e: None)), "must return one number"),
        (lambda r: r.differences(measures="rmsd"), "rmse"),
        (lambda r: r.filter_replicates("std_eror < 1"), 'Did you mean "std_error"'),
        (lambda r: r.filter_replicates("estimate"), "true or false"),
        (lambda r: r.filter_replicates("estimate > 99"), "none of the"),
    ],
)
def test_invalid_measures_and_conditions_raise_input_error(results, action, message):
    with pytest.raises(bw.InputError, match=message):
        action(results)
