"""A resumed study equals a fresh one after changes that its code does not reveal."""

import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import bothways as bw
from bothways.scenarios import Linear
from bothways.study.execution import verification


def read_setting(name, default=0.0):
    return float(os.getenv(f"STUDY_{name}", default))


def generate_normal(rng, n):
    data = rng.normal(read_setting(f"MEAN_{n}"), 1, n) * read_setting("SCALE", 1)
    return np.minimum(data, read_setting("CAP", np.inf))


def compute_mean(data):
    return data.mean() + read_setting("SHIFT")


def compute_error(data, truth):
    return data.mean() - truth


@pytest.fixture
def run_study(tmp_path):
    """Run a study with a store, and assert that the results equal those of a run without one."""

    def run(methods=(compute_mean,), reps=60, scenario=generate_normal, n=(5, 8), **options):
        executor = options.pop("executor", None)
        study = bw.Study(scenario, list(methods), grid={"n": n}, **{"truth": 0.0} | options)
        results = study.run(reps, store=tmp_path, workers=1, executor=executor)
        expected = study.run(reps, workers=1)
        assert_frame_equal(results.estimates, expected.estimates, rtol=1e-9)
        assert_frame_equal(results.summary(), expected.summary(), rtol=1e-9)
        return results

    return run


def count_quarantined(store):
    rows = pd.read_parquet(store / "set-aside" / "changed")
    return Counter(zip(rows["method"], rows["n"]))


def test_hidden_change_in_a_method_reruns_only_that_method(run_study, monkeypatch, tmp_path):
    run_study([compute_mean, np.median])
    monkeypatch.setenv("STUDY_SHIFT", "1e-4")
    with ThreadPoolExecutor(1) as executor:
        (note,) = run_study([compute_mean, np.median], executor=executor).notes
    assert '"compute_mean" has changed' in note
    assert count_quarantined(tmp_path) == {("compute_mean", 5): 60, ("compute_mean", 8): 60}


@pytest.mark.parametrize("reps", [60, 90])
def test_hidden_change_in_data_reruns_only_that_cell(run_study, monkeypatch, tmp_path, reps):
    run_study([compute_mean, np.median])
    monkeypatch.setenv("STUDY_MEAN_8", "1")
    assert "data have changed in 1 cell: (n=8)" in run_study(reps=reps).notes[0]
    assert count_quarantined(tmp_path) == {("compute_mean", 8): 60, ("median", 8): 60}
    assert not pd.read_parquet(tmp_path / "estimates").duplicated(["n", "rep", "method"]).any()
    assert run_study([compute_mean, np.median], reps).notes == []


@pytest.mark.parametrize("setting", ["STUDY_SCALE", "STUDY_SHIFT"])
def test_hidden_change_is_detected_when_only_new_cells_run(
    run_study, monkeypatch, tmp_path, setting
):
    run_study(n=(5, 8))
    monkeypatch.setenv(setting, "2")
    run_study(n=(9,))
    assert set(bw.load(tmp_path).estimates["n"]) == {9}


def test_rare_data_change_is_detected_when_a_method_is_added(run_study, monkeypatch):
    largest = run_study([np.max]).estimates["estimate"].max()
    monkeypatch.setenv("STUDY_CAP", str(largest - 1e-3))
    monkeypatch.setattr(verification, "_MIN_BUDGET_SECONDS", 0)
    assert "data have changed in 1 cell" in run_study([np.max, np.min]).notes[0]


def test_edited_scenario_keeps_the_cells_whose_data_are_unchanged(run_study, tmp_path):
    def generate_shifted(rng, n):
        return generate_normal(rng, n) + (n > 5)

    run_study(n=(4, 5, 8, 9))
    run_study(scenario=generate_shifted)
    assert count_quarantined(tmp_path) == {("compute_mean", 8): 60, ("compute_mean", 9): 60}
    results = bw.load(tmp_path)
    assert (set(results.estimates["n"]), results.notes) == ({4, 5, 8}, [])


def test_edited_built_in_scenario_is_rerun(run_study):
    run_study(["ols"], scenario=Linear(), truth=None)
    assert run_study(["ols", "hc3"], 300, Linear(), truth=None).notes == []
    results = run_study(["ols"], scenario=Linear(errors="t4"), truth=None)
    assert "data have changed in 2 cells" in results.notes[0]


def test_rounding_differences_invalidate_nothing(run_study, monkeypatch):
    run_study()
    monkeypatch.setenv("STUDY_SCALE", str(1 + 1e-14))
    assert run_study([compute_mean, np.median], reps=90).notes == []


def test_changed_truth_reruns_only_the_methods_that_take_it(run_study, tmp_path):
    run_study([compute_mean, compute_error, np.median], n=(5, 8, 9))
    run_study([compute_mean, compute_error], truth=2.0)
    assert {method for method, _ in count_quarantined(tmp_path)} == {"compute_error"}
    assert set(pd.read_parquet(tmp_path / "estimates")["true_value"]) == {2.0}


def test_truth_of_a_sample_is_part_of_its_data(run_study, monkeypatch):
    def generate_sample(rng, n):
        mean = rng.normal()
        return bw.Sample(rng.normal(mean, 1, n), truth=mean + read_setting("OFFSET"))

    run_study(scenario=generate_sample)
    run_study(scenario=generate_sample, truth=3.0)
    monkeypatch.setenv("STUDY_OFFSET", "1")
    assert run_study(scenario=generate_sample, truth=3.0).notes


def test_lost_digests_are_restored_by_recomputation(run_study, monkeypatch, tmp_path):
    run_study()
    shutil.rmtree(tmp_path / "digests")
    assert run_study([compute_mean, np.median]).notes == []
    monkeypatch.setenv("STUDY_MEAN_5", "1")
    assert "data have changed in 1 cell" in run_study().notes[0]


@pytest.mark.parametrize(
    ("scenario", "method"),
    [
        (generate_normal, lambda data: np.random.default_rng().normal()),
        (lambda rng, n: np.random.default_rng().normal(size=n), np.mean),
    ],
)
def test_nondeterministic_code_is_kept_with_a_notice(scenario, method, tmp_path):
    study = bw.Study(scenario, {"method": method}, grid={"n": 5})
    expected, results = study.run(60, store=tmp_path), study.run(80, store=tmp_path)
    assert "when it is run twice" in results.notes[0]
    assert_frame_equal(results.estimates[:60], expected.estimates)


def test_method_added_to_a_nondeterministic_scenario_sees_the_same_data(tmp_path):
    def generate_unseeded(rng):
        return np.random.default_rng().normal(size=5)

    bw.Study(generate_unseeded, {"a": np.mean}).run(60, store=tmp_path)
    results = bw.Study(generate_unseeded, {"a": np.mean, "b": np.mean}).run(60, store=tmp_path)
    assert (results.estimates.groupby("rep")["estimate"].nunique() == 1).all()


@pytest.mark.parametrize("error_type", [MemoryError, FileNotFoundError])
def test_transient_errors_are_retried(error_type, run_study, monkeypatch, tmp_path):
    def compute_or_raise(data):
        if data[0] > read_setting("LIMIT", np.inf):
            raise error_type
        return data.mean()

    monkeypatch.setenv("STUDY_LIMIT", "0.5")
    assert "the next run retries them" in run_study([compute_or_raise]).notes[0]
    assert bw.load(tmp_path).failures.empty
    monkeypatch.delenv("STUDY_LIMIT")
    assert run_study([compute_or_raise]).failures.empty
    monkeypatch.setenv("STUDY_LIMIT", "-100")
    study = bw.Study(generate_normal, [compute_or_raise], grid={"n": (5, 8)}, truth=0.0)
    assert study.run(60, store=tmp_path).failures.empty


@pytest.mark.parametrize("reader", ["scenario", "method"])
def test_rare_change_in_an_input_file_is_detected(reader, tmp_path):
    path = tmp_path / "population.npy"

    def generate_indices(rng):
        indices = rng.integers(1000, size=10)
        return np.load(path)[indices] if reader == "scenario" else indices

    def compute_mean(data):
        return (np.load(path)[data] if reader == "method" else data).mean()

    study, population = bw.Study(generate_indices, [compute_mean]), np.arange(1000.0)
    np.save(path, np.where(population == 300, 1e6, population))
    assert study.run(300, store=tmp_path / "store", workers=1).estimates["estimate"].max() > 1e4
    np.save(path, population)
    assert study.run(300, store=tmp_path / "store", workers=1).estimates["estimate"].max() < 1e3


@pytest.mark.parametrize("noisy_part", ["scenario", "method"])
def test_unseeded_code_is_rerun_if_it_shifts_beyond_its_noise(noisy_part, tmp_path, monkeypatch):
    def add_shift(data, part):
        noise = float(os.environ["SHIFT"]) + np.random.default_rng().normal(0, 0.01)
        return data + noise * (part == noisy_part)

    study = bw.Study(
        lambda rng: add_shift(rng.normal(size=10), "scenario"),
        {"mean": lambda data: add_shift(data.mean(), "method")},
    )
    monkeypatch.setenv("SHIFT", "0")
    expected = study.run(40, store=tmp_path, workers=1).estimates
    assert study.run(40, store=tmp_path, workers=1).estimates.equals(expected)
    monkeypatch.setenv("SHIFT", "100")
    assert study.run(60, store=tmp_path, workers=1).estimates["estimate"].min() > 90
