"""Format 1 stores, written by version 0.1.0. Each CSV file holds the estimates it returned."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import stats

import bothways as bw
from bothways.scenarios import Binomial, Logistic, TwoBinomials
from bothways.study.execution import migration

STORES = Path(__file__).parent / "stores"


def generate_normal(rng, n, spread):
    return rng.normal(1.0, spread, n)


def generate_from_distribution(rng, dist):
    return dist.rvs(10, random_state=rng)


def compute_mean(data):
    return {"estimate": data.mean(), "std_error": data.std(ddof=1) / len(data) ** 0.5}


def create_normal_study(methods=(), scenario=generate_normal, truth=1.0, **options):
    methods = {"sample_mean": compute_mean, "median": np.median, **dict(methods)}
    return bw.Study(
        scenario, methods, grid={"n": [10, 100], "spread": [1, 5]}, truth=truth, **options
    )


STUDIES = {
    "two-binomials": bw.Study(TwoBinomials(n1=200, n2=300), ["newcombe"], grid={"p1": [0.02, 0.4]}),
    "logistic": bw.Study(Logistic(n=60), ["firth", "bayes", "pairs"], draws=99),
    "builtin-own-method": bw.Study(
        Binomial(), {"wilson": "wilson", "share": lambda data: data.successes / data.trials}
    ),
    "builtin-truth-function": bw.Study(
        Binomial(), ["wilson"], grid={"p": [0.1, 0.5]}, truth=lambda p: p
    ),
    "own-scenario": create_normal_study(),
    "own-scenario-scipy-grid": bw.Study(
        generate_from_distribution,
        [np.mean, np.median],
        grid={"dist": [stats.norm(0, 1), stats.t(4)]},
        truth=0.0,
    ),
}


@pytest.fixture
def copy_store(tmp_path):
    return lambda name: shutil.copytree(STORES / name, tmp_path / name)


@pytest.fixture
def sample_only(monkeypatch):
    """Treat every store as too slow to recompute in full."""
    monkeypatch.setattr(migration, "_FULL_CHECK_SECONDS", 0)


def assert_matches_fresh_run(study, reps, store):
    results = study.run(reps, store=store, workers=1)
    expected = study.run(reps, workers=1)
    assert_frame_equal(results.estimates, expected.estimates, rtol=1e-5, atol=1e-6)
    assert_frame_equal(results.summary(), expected.summary(), rtol=1e-4, atol=1e-5)
    return results


@pytest.mark.parametrize("name", STUDIES)
def test_store_loads_completely(name):
    expected, actual = pd.read_csv(STORES / f"{name}.csv"), bw.load(STORES / name).estimates
    assert_frame_equal(actual.drop(columns="true_value"), expected, check_dtype=False, rtol=1e-14)


def test_stored_failures_load():
    results = bw.load(STORES / "version-1")
    assert len(results.estimates) == 2 * 2 * 20
    assert results.failures[["n", "method", "count"]].to_numpy().tolist() == [[5, "sixth", 20]]


@pytest.mark.parametrize("name", STUDIES)
def test_extended_store_matches_fresh_run_and_loses_no_estimate(name, copy_store):
    store = copy_store(name)
    original = pd.read_parquet(store / "estimates")["estimate"]
    assert_matches_fresh_run(STUDIES[name], 20, store)
    paths = [*store.glob("estimates/*.parquet"), *store.glob("set-aside/changed/*.parquet")]
    assert original.isin(pd.concat(map(pd.read_parquet, paths))["estimate"]).all()
    assert len(bw.load(store).estimates) == len(original) * 20 // 12
    assert STUDIES[name].run(20, store=store).notes == []
    assert json.loads((store / "manifest.json").read_text())["format_version"] == 2


@pytest.mark.parametrize("name", ["own-scenario", "builtin-own-method", "builtin-truth-function"])
def test_reproduced_results_are_kept(name, copy_store, sample_only):
    store = copy_store(name)
    original_paths = set(store.glob("estimates/*"))
    assert STUDIES[name].run(12, store=store).notes == []
    assert set(store.glob("estimates/*")) == original_paths


def test_added_method_sees_the_same_data_after_a_stream_change(copy_store, sample_only):
    """NumPy 2.4 wrote this store, and NumPy 2.5 changed the binomial stream."""
    store = copy_store("binomial-stream")
    study = bw.Study(Binomial(n=1000), ["wilson", "wald"], grid={"p": [0.1, 0.2, 0.3, 0.5]})
    assert "not reproduced" in assert_matches_fresh_run(study, 2000, store).notes[0]


def test_method_that_cannot_be_verified_is_not_paired(copy_store):
    store = copy_store("binomial-stream")
    bw.Study(Binomial(n=1000), ["wald"], grid={"p": [0.1, 0.2, 0.3, 0.5]}).run(2000, store=store)
    results = bw.load(store)
    assert "not known to have seen the same data" in results.notes[0]
    assert results.differences().empty


def test_rare_data_change_is_detected_before_a_method_is_added(copy_store, sample_only):
    first_values = {create_normal_study().replay(3, n=10, spread=1)[0]}

    def generate_with_one_change(rng, n, spread):
        data = generate_normal(rng, n, spread)
        return data + (data[0] in first_values)

    study = create_normal_study({"maximum": np.max}, generate_with_one_change)
    notes = assert_matches_fresh_run(study, 12, copy_store("own-scenario")).notes
    assert len(notes) == 2
    assert all("not reproduced in 1 cell" in note for note in notes)


def test_changed_method_alone_is_rerun(copy_store, sample_only):
    study = create_normal_study({"median": np.max})
    (note,) = assert_matches_fresh_run(study, 12, copy_store("own-scenario")).notes
    assert '"median" are not reproduced in 4 cells' in note


def test_stored_memory_errors_are_retried(copy_store):
    study = bw.Study(generate_normal, {"mean": np.mean}, grid={"n": 5, "spread": 1}, truth=1.0)
    store = copy_store("memory-error")
    assert bw.load(store).failures["message"].str.contains("MemoryError").any()
    assert assert_matches_fresh_run(study, 12, store).notes == []


def test_changed_truth_updates_true_values(copy_store):
    store = copy_store("own-scenario")
    assert_matches_fresh_run(create_normal_study(truth=2.0), 12, store)
    assert set(pd.read_parquet(store / "estimates")["true_value"]) == {2.0}
    assert not (store / "set-aside" / "changed").exists()
