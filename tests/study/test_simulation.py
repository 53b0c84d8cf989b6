import os
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
from helpers import select_measure
from pandas.testing import assert_frame_equal
from scipy import stats

import bothways as bw
from bothways.scenarios import Binomial, Linear


def generate_normal(rng, n=10):
    return rng.normal(1, 2, n)


def compute_mean(data):
    return {"estimate": data.mean(), "std_error": data.std(ddof=1) / len(data) ** 0.5}


def assert_same_rows(actual, expected):
    keys = [name for name in actual.columns if name in ("n", "p", "rep", "term", "method")]
    tables = (table.sort_values(keys, ignore_index=True) for table in (actual, expected))
    assert_frame_equal(*tables, check_exact=True)


def create_mixed_study(sizes=(20, 30), extra_methods=()):
    methods = {"pairs": "pairs", "wild": "wild", "bayes_t": "bayes_t"}
    methods["jitter"] = lambda data, rng: pd.Series({"x1": data.y.mean() + rng.normal()})
    return bw.Study(Linear(), dict(extra_methods) | methods, grid={"n": sizes}, draws=99, seed=3)


@pytest.fixture(scope="module")
def serial_estimates():
    return create_mixed_study().run(200, workers=1).estimates


EXPECTED_COVERAGE_PERCENT = {
    ("normal", 100, "normal"): [95.0, 93.6, 92.7, 94.8, 94.5],
    ("t4", 100, "normal"): [94.9, 93.5, 92.1, 95.1, 95.8],
    ("hetero", 100, "normal"): [74.8, 92.8, 90.7, 94.2, 95.4],
    ("hetero", 15, "normal"): [78.1, 90.0, 77.4, 93.4, 94.3],
    ("hetero", 100, "lognormal"): [40.0, 90.2, 79.4, 91.9, 94.4],
}


@pytest.mark.parametrize("cell", EXPECTED_COVERAGE_PERCENT)
def test_reference_coverage_table_is_reproduced(cell):
    scenario = Linear(**dict(zip(("errors", "n", "predictors"), cell)))
    summary = (
        bw.Study(scenario, ["bayes", "pairs", "bayes_bootstrap", "robust", "wild"])
        .run(2000)
        .summary()
    )
    actual = select_measure(summary, "coverage", term="x1")
    assert (
        abs(actual["value"] - np.array(EXPECTED_COVERAGE_PERCENT[cell]) / 100)
        < 4 * np.sqrt(2) * actual["mcse"]
    ).all()
    assert actual["value"].iloc[-1] >= 0.925


def test_estimates_do_not_depend_on_the_workers(serial_estimates):
    assert_same_rows(create_mixed_study().run(200, workers=2).estimates, serial_estimates)
    for executor in (ThreadPoolExecutor(3), ProcessPoolExecutor(1, get_context("spawn"))):
        with executor:
            assert_same_rows(
                create_mixed_study().run(200, executor=executor).estimates, serial_estimates
            )


def test_estimates_are_the_same_on_a_dask_cluster(serial_estimates):
    distributed = pytest.importorskip("distributed")
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        assert_same_rows(create_mixed_study().run(200, executor=client).estimates, serial_estimates)


def test_estimates_are_invariant_to_order_and_to_added_work(serial_estimates):
    extended = (
        create_mixed_study((30.0, 25, 20), {"bayes_bootstrap": "bayes_bootstrap"})
        .run(300)
        .estimates
    )
    assert_same_rows(
        extended.query("n != 25 and rep < 200 and method != 'bayes_bootstrap'").astype({"n": int}),
        serial_estimates,
    )


@pytest.mark.parametrize("n", [12, 3000])
def test_simulated_counts_match_the_analysis_at_any_run_length(n):
    methods = ["wald", "clopper_pearson", "blaker"]
    study = bw.Study(Binomial(n), methods, grid={"p": [0.1, 0.6]})
    long_run = study.run(12_000).estimates
    assert_same_rows(long_run[long_run["rep"] < 2500], study.run(2500, workers=1).estimates)
    for rep in (0, 2048, 11_999):
        data, replicate_rows = (
            study.replay(rep, p=0.6),
            long_run.query(f"p == 0.6 and rep == {rep}"),
        )
        table = bw.proportion(data.successes, n, methods=methods).table
        assert replicate_rows["conf_low"].tolist() == table["conf_low"].tolist()


def test_mutated_prior_applies_to_the_next_run():
    prior = [1, 1]
    study = bw.Study(Binomial(10, 0), [bw.methods.Bayes(prior)])
    study.run(5)
    prior[0] = 9
    assert study.run(5).estimates["estimate"].to_numpy() == pytest.approx(9 / 20)


def test_a_cells_summary_does_not_depend_on_the_other_cells():
    def compute_summary(sizes):
        study = bw.Study(Binomial(p=0.1), ["wald", "logit"], grid={"n": sizes})
        return study.run(300).summary().query("n == 7").reset_index(drop=True)

    assert_frame_equal(compute_summary([5, 7, 40]), compute_summary([7]), check_exact=True)


def test_a_failing_method_leaves_the_others_unchanged():
    def compute_proportion_from_odds(data):
        return 1 / (1 + (data.trials - data.successes) / data.successes)

    wald_only, with_failures = (
        bw.Study(Binomial(10, 0.1), ["wald", *extra]).run(3000)
        for extra in ([], [compute_proportion_from_odds])
    )
    assert_frame_equal(
        with_failures.summary().query("method == 'wald'"), wald_only.summary(), check_exact=True
    )
    zero_count = (wald_only.estimates["estimate"] == 0).sum()
    assert with_failures.failures[["method", "count"]].to_numpy().tolist() == [
        ["compute_proportion_from_odds", zero_count]
    ]
    assert "ZeroDivisionError" in str(with_failures)
    restricted = select_measure(with_failures.summary(complete=True), "mean")
    assert restricted["reps"].tolist() == [3000 - zero_count] * 2
    assert restricted["value"].tolist() == pytest.approx([0.1 / (1 - 0.9**10)] * 2, abs=0.006)


def test_statuses_are_recorded_by_replicate_and_data_are_copied():
    def overwrite_data(data):
        first_value = data[0]
        data[:] = 0
        if first_value > 2:
            warnings.warn("large", stacklevel=1)
        return np.nan if first_value < 0 else first_value

    study = bw.Study(generate_normal, [overwrite_data, compute_mean], truth=1)
    with ThreadPoolExecutor(3) as executor:
        estimates = study.run(300, executor=executor).estimates
    data = np.array([study.replay(rep) for rep in range(300)])
    assert (
        estimates.query("method == 'compute_mean'")["estimate"].tolist()
        == data.mean(axis=1).tolist()
    )
    statuses = np.select(
        [data[:, 0] < 0, data[:, 0] > 2],
        ["failed: the estimate is NaN", "caution: UserWarning: large"],
        "ok",
    )
    assert estimates.query("method == 'overwrite_data'")["status"].tolist() == statuses.tolist()


def test_a_method_that_always_fails_stops_the_run_with_its_traceback():
    calls = []

    def raise_attribute_error(data):
        calls.append(1)
        return data.maen()

    with pytest.raises(bw.InputError, match=r"(?s)first 50 replicates.*Traceback.*data\.maen"):
        bw.Study(generate_normal, [compute_mean, raise_attribute_error]).run(100_000, workers=1)
    assert len(calls) == 50
    partially_failing = bw.Study(
        generate_normal, {"sixth": lambda data: data[5]}, grid={"n": [3, 10]}, truth=1
    ).run(100)
    assert select_measure(partially_failing.summary(), "failure_rate")["value"].tolist() == [1, 0]


def test_a_varying_truth_gives_bayes_risk_and_calibrated_intervals():
    def generate_data(rng, n):
        p = rng.beta(2, 3)
        return bw.Sample({"successes": rng.binomial(n, p), "trials": n}, truth=p)

    methods = {
        "bayes": bw.methods.Bayes((2, 3)),
        "custom": lambda d: (d["successes"] + 2) / (d["trials"] + 5),
    }
    summary = bw.Study(generate_data, methods, grid={"n": 10}).run(6000).summary()
    assert set(summary["term"]) == {"p"}
    for name, value in {"mse": 0.04 * 5 / 15, "coverage": 0.95, "bias": 0}.items():
        actual = select_measure(summary, name)
        assert (abs(actual["value"] - value) < 4 * actual["mcse"]).all()


def test_built_in_regression_methods_run_on_custom_data():
    def generate_data(rng, n):
        x = np.column_stack([np.ones(n), rng.normal(size=n)])
        return {"x": x, "y": x @ [1, 2] + rng.normal(size=n)}

    methods = {"ols": "ols", "custom": lambda data: np.linalg.lstsq(data["x"], data["y"])[0]}
    estimates = (
        bw.Study(generate_data, methods, grid={"n": [12]}, truth={"Intercept": 1, "x1": 2})
        .run(20)
        .estimates
    )
    estimates_by_method = estimates.pivot(
        index=["rep", "term"], columns="method", values="estimate"
    )
    np.testing.assert_allclose(estimates_by_method["ols"], estimates_by_method["custom"])


def test_available_measures_depend_on_the_returned_fields():
    def compute_limits(data, level):
        return dict(
            zip(("conf_low", "conf_high"), stats.ttest_1samp(data, 0).confidence_interval(level))
        )

    def compute_p_value(data):
        return {"p_value": stats.ttest_1samp(data, 0).pvalue}

    results = bw.Study(generate_normal, [compute_limits, compute_p_value], truth=1, level=0.9).run(
        200
    )
    measures_by_method = results.summary().groupby("method")["measure"].agg(set).to_dict()
    assert measures_by_method == {
        "compute_limits": {"coverage", "width", "power", "failure_rate"},
        "compute_p_value": {"power", "failure_rate"},
    }
    assert select_measure(results.differences(), "power")[
        ["value", "mcse"]
    ].to_numpy().tolist() == [[0, 0]]


def test_reported_mcses_agree_with_the_spread_over_seeds_despite_shared_weights():
    runs = [
        bw.Study(Linear(n=25), ["ols", "pairs", "wild"], draws=99, seed=seed).run(256)
        for seed in range(60)
    ]
    tables = pd.concat(
        [run.summary() for run in runs]
        + [run.differences().assign(measure=lambda d: "paired " + d["measure"]) for run in runs]
    )
    checked_measures = [
        "bias",
        "mse",
        "empirical_se",
        "coverage",
        "width",
        "paired coverage",
        "paired width",
    ]
    groups = tables[tables["measure"].isin(checked_measures)].groupby(["method", "measure", "term"])
    ratios = groups["value"].var() / groups["mcse"].agg(lambda mcse: np.mean(mcse**2))
    assert np.sqrt(ratios.groupby(["method", "measure"]).mean()).between(0.8, 1.25).all()


def test_until_stops_each_cell_at_its_own_count_and_not_after_early_successes():
    study = bw.Study(Binomial(10), ["wald"], grid={"p": [0.0, 0.1, 0.5]})
    actual = select_measure(study.run(50_000, until={"coverage": 0.005}).summary(), "coverage")
    assert (actual["mcse"] <= 0.005).all()
    assert actual["reps"].tolist() == pytest.approx([300, 9100, 3900], rel=0.25)
    capped = study.run(500, until={"coverage": 0.005})
    assert "2 cells reached the cap" in capped.notes[0]
    assert_same_rows(capped.estimates.query("p > 0"), study.run(500).estimates.query("p > 0"))


def test_a_dead_worker_is_replaced_or_reported(tmp_path):
    def exit_once(data, marker_path=str(tmp_path / "exited")):
        if data[0] > 5 and not os.path.exists(marker_path):
            open(marker_path, "w").close()
            os._exit(1)
        return data.mean()

    recovered = bw.Study(generate_normal, [exit_once]).run(300, workers=2).estimates
    assert (tmp_path / "exited").exists()
    assert_same_rows(
        recovered, bw.Study(generate_normal, [exit_once]).run(300, workers=1).estimates
    )
    with pytest.raises(bw.RunError, match="worker died"):
        bw.Study(generate_normal, {"fatal": lambda data: os._exit(1)}).run(10, workers=2)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: bw.Study(Linear, ["ols"], grid={"error": ["t4"]}), 'Did you mean "errors"'),
        (lambda: bw.Study(Linear, ["ols"], grid={"errors": ["t5"]}), "Did you mean|choices"),
        (lambda: bw.Study(Binomial, ["wald"], grid={"p": [1.5]}), "between 0 and 1"),
        (lambda: bw.Study(Binomial, ["wald"], grid={"n": [10, 10.0]}), "twice"),
        (lambda: bw.Study(generate_normal, [compute_mean], grid={"nn": [5]}), 'Did you mean "n"'),
        (
            lambda: bw.Study(
                generate_normal, [compute_mean], grid={"n": range(1000), "m": range(1000)}
            ),
            "limit",
        ),
        (
            lambda: bw.Study(generate_normal, [compute_mean], grid={"n": [-1]}).run(5),
            "scenario failed in replicate 0",
        ),
        (lambda: bw.Study(generate_normal, ["ols"]).run(5), "successes and"),
        (lambda: bw.Study(generate_normal, [compute_mean]).run(0), "reps"),
        (
            lambda: bw.Study(generate_normal, {"m": lambda d: {"estimate": 1, "se": 1}}).run(5),
            'mean "std_error"',
        ),
        (
            lambda: bw.Study(generate_normal, [compute_mean]).run(300, until={"coverage": 0.01}),
            "do not give",
        ),
        (
            lambda: bw.Study(generate_normal, [compute_mean], grid={"n": [5, 6]}).replay(0),
            "2 cells",
        ),
    ],
)
def test_invalid_study_raises_input_error(action, message):
    with pytest.raises(bw.InputError, match=message):
        action()


def test_ambiguous_family_must_be_specified():
    def generate_data(rng, **fields):
        return {"x": rng.normal(size=50), "y": rng.integers(0, 2, 50), **fields}

    with pytest.raises(bw.InputError, match='family="binomial"'):
        bw.Study(generate_data, ["robust", "mle"]).run(3)
    estimates = (
        bw.Study(generate_data, ["robust", "mle"], grid={"family": "binomial"}).run(3).estimates
    )
    assert estimates["estimate"][::2].tolist() == estimates["estimate"][1::2].tolist()


def test_grid_values_are_copied_and_equal_names_are_distinguished():
    def create_shift(offset):
        def add_offset(x):
            return x + offset

        return add_offset

    def generate_data(rng, population, transform):
        rng.spawn(1)[0].shuffle(population)
        return transform(population[:5])

    study = bw.Study(
        generate_data,
        [np.mean],
        grid={"population": [np.arange(9.0)], "transform": [create_shift(0), create_shift(50)]},
    )
    estimates = study.run(5).estimates
    assert estimates["transform"].nunique() == 2
    assert (
        estimates["estimate"].iloc[-1]
        == study.replay(4, transform=estimates["transform"].iloc[-1]).mean()
    )
    assert estimates["estimate"].nunique() > 2


def test_a_cached_function_reaches_worker_processes():
    namespace = {"__name__": "__main__"}
    exec(
        "import functools\n@functools.cache\ndef get_one(): return 1.0\n"
        "def method(data): return get_one()",
        namespace,
    )
    assert (
        bw.Study(generate_normal, [namespace["method"]])
        .run(4, workers=2)
        .estimates["estimate"]
        .sum()
        == 4
    )


def generate_regression(rng):
    x = rng.uniform(1, 4, 40)
    return pd.DataFrame({"x": x, "y": 1 + 3 * x + rng.normal(size=40)})


def test_globals_named_only_in_text_reach_worker_processes():
    namespace = {"__name__": "__main__", "KNOT": 2, "HIDDEN": 3}
    exec("def query_rows(d): return d.query('x > @KNOT')['y'].mean()", namespace)
    exec("def evaluate_name(d): return eval('HID' + 'DEN') * d['y'].mean()", namespace)
    study = bw.Study(
        generate_regression, [namespace["query_rows"], namespace["evaluate_name"]], truth=1
    )
    results = study.run(6, workers=2)
    assert results.failures.empty
    assert_same_rows(results.estimates, study.run(6, workers=1).estimates)


def test_a_dict_of_series_is_read_by_label_and_an_unused_truth_is_noted():
    def fit_line(data):
        estimate = pd.Series(np.polyfit(data["x"], data["y"], 1), ["x", "Intercept"])
        return {"estimate": estimate, "std_error": pd.Series({"Intercept": 5.0, "x": 7.0})}

    results = bw.Study(
        generate_regression, [fit_line], truth={"Intercept": 1, "x": 3, "X2": 0}
    ).run(20)
    means = results.estimates.groupby("term")[["estimate", "std_error"]].mean()
    assert means.loc["x"].tolist() == pytest.approx([3, 7], abs=0.2)
    assert 'truth is partly unused: unknown term "X2"' in results.notes[0]


def test_custom_method_uses_the_contrast_of_the_built_ins():
    def generate_counts(rng):
        return {"successes": rng.binomial(50, [0.3, 0.2]), "trials": [50, 50]}

    results = bw.Study(
        generate_counts, {"katz": "katz", "custom": lambda data: 1.5}, truth=1.5
    ).run(3)
    assert set(results.estimates["term"]) == {"risk_ratio"}


def test_a_nan_standard_error_is_a_caution():
    def return_nan_std_error(data):
        return {"estimate": data[0], "std_error": np.nan if data[0] > 1 else 1}

    results = bw.Study(generate_normal, [return_nan_std_error], truth=1).run(100)
    assert results.failures["count"].sum() == (results.estimates["estimate"] > 1).sum() > 0


def test_the_mcse_of_relative_precision_allows_for_one_methods_failures():
    methods = {"all": lambda data: data[0], "some": lambda data: data[0] if data[1] > 1 else np.nan}
    summaries = [
        bw.Study(generate_normal, methods, truth=1, seed=k).run(300).summary() for k in range(60)
    ]
    rows = pd.concat(summaries).query("measure == 'relative_precision' and method == 'some'")
    assert rows["mcse"].mean() == pytest.approx(rows["value"].std(), rel=0.3)


def test_solve_simulates_what_it_cannot_enumerate_and_supplies_the_size():
    def compute_proportion(data, rng):
        return data.successes / data.trials + 0 * rng.random()

    options = {"measure": "variance", "target": 0.01, "between": (5, 80), "reps": 1000}
    discrete_solution = bw.Study(Binomial(p=0.5), [compute_proportion]).solve(**options)
    continuous_solution = bw.Study(lambda rng, n: rng.normal(0, 0.5, n), [np.mean], truth=0).solve(
        **options
    )
    assert [discrete_solution["first"][0], continuous_solution["first"][0]] == pytest.approx(
        [25, 25], abs=5
    )


def test_unlabelled_series_align_by_position_and_mismatched_labels_fail():
    def create_method(index):
        estimate = pd.Series([1.0, 3.0], ["Intercept", "x"])
        return lambda data: {"estimate": estimate, "std_error": pd.Series([5.0, 7.0], index)}

    assert bw.Study(generate_regression, [create_method(None)]).run(1).estimates[
        "std_error"
    ].tolist() == [5, 7]
    with pytest.raises(bw.InputError, match="std_error and estimate differ in terms"):
        bw.Study(generate_regression, [create_method(["a", "b"])]).run(1)
