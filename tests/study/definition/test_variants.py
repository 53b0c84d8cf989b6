"""Method grids, several levels, several methods from one function, and extra outputs."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import select_measure
from pandas.testing import assert_frame_equal
from scipy import stats

import bothways as bw
from bothways.scenarios import Binomial, Linear


def generate_normal(rng, n=10):
    return rng.normal(1, 1, n)


def compute_trimmed(data, trim, rng):
    return {"estimate": stats.trim_mean(data, trim), "std_error": 0.3, "noise": rng.random()}


def compute_several(data):
    if data[0] < 0:
        raise ValueError(f"x1 is {data[0]:.6f}, below 0")
    return {
        "mean": {
            "estimate": data.mean(),
            "std_error": 0.3,
            "n": len(data),
            "is_large": data[0] > 1,
        },
        "median": {"estimate": np.median(data), "solver": "sort", "mixed": data[1] > 1 or "no"},
    }


def test_method_grid_values_and_levels_see_the_same_data_and_random_numbers():
    study = bw.Study(
        generate_normal,
        [compute_trimmed, np.mean],
        grid={"n": [10, 20]},
        method_grid={"trim": [0, 0.2]},
        level=[0.8, 0.95],
        truth=1,
    )
    results = study.run(4, workers=1)
    assert list(results.summary())[:5] == ["n", "trim", "level", "term", "method"]
    assert len(results.estimates) == 2 * 2 * 2 * 2 * 4
    assert results.worst["level"].tolist() == [0.8, 0.95]
    assert "80% and 95% intervals" in str(results)
    trimmed = results.estimates.query("method == 'compute_trimmed'")
    assert (trimmed.groupby(["n", "rep"])["noise"].nunique() == 1).all()
    for row in trimmed.itertuples():
        assert row.estimate == stats.trim_mean(study.replay(row.rep, n=row.n), row.trim)
        assert row.conf_high - row.estimate == pytest.approx(
            0.3 * stats.norm.isf((1 - row.level) / 2)
        )
    bias = select_measure(results.differences(), "bias", trim=0)["value"]
    np.testing.assert_allclose(bias, 0, atol=1e-15)
    row = trimmed.iloc[-1]
    assert study.debug_replicate(3, "compute_trimmed", n=20, trim=0.2, level=0.95) == {
        name: row[name] for name in ("estimate", "std_error", "noise")
    }


@pytest.mark.parametrize("is_exact", [False, True])
def test_a_variant_of_a_built_in_equals_its_own_study(is_exact):
    def summarize_study(method, **options):
        study = bw.Study(Binomial, [method, "wald"], grid={"p": [0.2, 0.5]}, **options)
        return (study.exact() if is_exact else study.run(50)).summary()

    summary = summarize_study("bayes", method_grid={"prior": [(1, 1), (2, 9)]}, level=[0.5, 0.9])
    actual = summary.query("prior == '(2, 9)' and level == 0.5").drop(columns=["prior", "level"])
    expected = summarize_study(bw.methods.Bayes(prior=(2, 9)), level=0.5)
    assert_frame_equal(actual.reset_index(drop=True), expected)


def test_debugging_a_built_in_gives_the_estimates_of_the_run():
    study = bw.Study(Linear(20), ["pairs"], level=[0.5, 0.9], draws=99)
    expected = study.run(3).estimates.query("rep == 2 and level == 0.9")["conf_low"]
    assert study.debug_replicate(2, "pairs", level=0.9)["conf_low"].tolist() == expected.tolist()


def test_several_methods_extras_failures_and_timings_survive_a_store(tmp_path):
    study = bw.Study(generate_normal, [compute_several], grid={"n": 5}, truth={"mu": 1})
    fresh = study.run(40, workers=1)
    datasets = np.array([study.replay(rep) for rep in range(40)])
    is_failed = datasets[:, 0] < 0
    medians = fresh.estimates.query("method == 'median' and status == 'ok'")
    assert medians["estimate"].tolist() == np.median(datasets[~is_failed], axis=1).tolist()
    assert set(medians[["term", "true_value", "solver"]].itertuples(index=False)) == {
        ("mu", 1, "sort")
    }
    assert set(fresh.estimates["n_output"].dropna()) == {5}
    assert fresh.estimates["is_large"].sum() == (datasets[:, 0] > 1).sum()
    assert fresh.failures["count"].tolist() == [is_failed.sum()] * 2
    assert set(fresh.failures["message"]) == {"failed: ValueError: x1 is #, below 0"}
    with pytest.raises(ValueError, match="below 0") as error:
        study.debug_replicate(is_failed.argmax(), "compute_several")
    assert str(error.value) in fresh.failures["traceback"][0]
    study.run(15, store=tmp_path, workers=1)
    resumed = study.run(40, store=tmp_path, workers=1)
    for results in (resumed, pickle.loads(pickle.dumps(bw.load(tmp_path)))):
        assert_frame_equal(results.estimates, fresh.estimates)
        assert_frame_equal(results.failures, fresh.failures)
        assert results.timings["method"].tolist() == ["mean", "median"]
        assert (results.timings["seconds"] > 0).all()
    assert set(pd.read_parquet(tmp_path / "estimates")["method"]) >= {"mean", "median"}


def test_a_store_computes_only_new_variants_and_drops_those_of_changed_code(tmp_path):
    def run_study(trims, method=compute_trimmed, **options):
        study = bw.Study(generate_normal, {"m": method}, method_grid={"trim": trims}, **options)
        return study.run(3, store=tmp_path, workers=1)

    run_study([0])
    paths = set(tmp_path.glob("estimates/*"))
    results = run_study([0, 0.1], level=[0.95, 0.5])
    assert not results.notes
    assert len(set(tmp_path.glob("estimates/*")) - paths) == 3
    keys = ["trim", "level", "rep"]
    loaded, expected = (
        r.estimates.sort_values(keys, ignore_index=True) for r in (bw.load(tmp_path), results)
    )
    assert_frame_equal(loaded, expected)
    run_study([0.2], lambda data, trim: data[0] + trim)
    assert set(bw.load(tmp_path).estimates["trim"]) == {0.2}


@pytest.mark.parametrize("is_exact", [False, True])
def test_null_can_depend_on_the_cell(is_exact):
    def compute_power(p, null):
        study = bw.Study(Binomial(30), ["wilson"], grid={"p": p}, null=null)
        results = study.exact() if is_exact else study.run(200)
        return select_measure(results.summary(), "power")["value"].tolist()

    expected = compute_power(0.25, 0.125) + compute_power(0.5, 0.25)
    assert compute_power([0.25, 0.5], lambda p: p / 2) == pytest.approx(expected)


def test_solve_gives_a_row_for_each_level():
    def solve_size(level):
        study = bw.Study(Binomial(p=0.6), ["wilson"], null=0.3, level=level)
        return study.solve("n", between=(5, 40))

    table = solve_size([0.8, 0.95])
    assert table[["level", "method"]].to_numpy().tolist() == [[0.8, "wilson"], [0.95, "wilson"]]
    assert table["first"][0] == solve_size(0.8)["first"][0] < table["first"][1]


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        (compute_trimmed, {"method_grid": {"trimm": [0]}}, 'Did you mean "trim"'),
        (lambda data, n: 0.0, {"method_grid": {"n": [1]}, "grid": {"n": [2]}}, "both grid"),
        (np.mean, {"level": [0.9, 0.9]}, "distinct"),
        (lambda data: {"conf_low": 0, "conf_high": 1}, {"level": [0.8, 0.9]}, "not take level"),
    ],
)
def test_invalid_variants_are_refused(method, options, expected):
    with pytest.raises(bw.InputError, match=expected):
        bw.Study(generate_normal, [method], **options).run(2, workers=1)


@pytest.mark.parametrize("has_sample_truth", [False, True])
def test_a_failed_replicate_has_its_true_value_however_the_run_is_split(has_sample_truth, tmp_path):
    def generate_sample(rng):
        data = rng.normal(size=4)
        return bw.Sample(data, {"mu": data[2]} if has_sample_truth else None)

    for reps in range(1, 6):
        study = bw.Study(generate_sample, [compute_several], truth={"mu": reps})
        if all(study.replay(rep)[0] < 0 for rep in range(reps)):
            continue
        study.run(reps, store=tmp_path, workers=1)
    estimates = bw.load(tmp_path).estimates
    assert estimates["status"].str.startswith("failed").any()
    expected = [study.replay(rep)[2] if has_sample_truth else 5 for rep in estimates["rep"]]
    assert estimates["true_value"].tolist() == expected


def test_debug_replicate_uses_the_first_level_by_default():
    def get_arguments(data, trim, n, truth, level):
        return {"estimate": 0.0, "arguments": f"{trim} {n} {truth} {level}"}

    options = {"grid": {"n": [20, 50]}, "method_grid": {"trim": [0, 0.1]}, "level": [0.8, 0.95]}
    study = bw.Study(generate_normal, {"trimmed": get_arguments}, **options)
    assert study.debug_replicate(7, "trimmed", n=20, trim=0.1)["arguments"] == "0.1 20 None 0.8"
    result = study.debug_replicate(7, "trimmed", n=50, trim=0, level=0.95)
    assert result["arguments"] == "0 50 None 0.95"


def test_a_result_can_hold_dicts_by_term():
    def estimate_terms(data):
        return {
            "estimate": {"a": 1, "b": 2},
            "std_error": {"b": 4, "a": 3},
            "df": pd.Series({"b": 9, "a": 9}),
            "status": {"b": "caution: slow", "a": "ok"},
            "steps": {"b": 6, "a": 5},
        }

    estimates = bw.Study(generate_normal, [estimate_terms]).run(1).estimates
    assert estimates[["term", "estimate", "std_error", "status", "steps"]].values.tolist() == [
        ["a", 1, 3, "ok", 5],
        ["b", 2, 4, "caution: slow", 6],
    ]


def test_solve_gives_a_row_for_each_returned_method():
    def compute_widths(data):
        return {
            name: {"estimate": 0.0, "conf_low": 0.0, "conf_high": scale / len(data)}
            for name, scale in (("narrow", 12), ("wide", 17))
        }

    options = {"measure": "width", "target": 1, "between": (10, 20), "reps": 2}
    study = bw.Study(generate_normal, [compute_widths])
    assert study.solve(**options)[["method", "first"]].values.tolist() == [
        ["narrow", 12],
        ["wide", 17],
    ]
    assert study.solve(method="wide", **options)["first"].tolist() == [17]
    with pytest.raises(bw.InputError, match='unknown method "widest"'):
        study.solve(method="widest", **options)
    twice = bw.Study(generate_normal, {"a": compute_widths, "b": compute_widths})
    assert twice.solve(method="wide", **options)["method"].tolist() == ["a.wide", "b.wide"]
