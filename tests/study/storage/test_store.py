import errno
import json
import os
import pickle
import shutil
import signal
import stat
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import bothways as bw
from bothways.scenarios import Binomial
from bothways.study.execution import verification
from bothways.study.storage import store as store_module

MAX_PROBE_COUNT = 4


def generate_normal(rng, n):
    return rng.normal(size=int(n))


def create_logging_method(log_path, label, shift):
    def compute_mean(data):
        with open(log_path, "a") as log_file:
            log_file.write(label)
        return data.mean() + shift

    return compute_mean


@pytest.fixture
def run_study(tmp_path, monkeypatch):
    """Run a study into one store, and assert how many new replicates each method computes."""
    log_path = tmp_path / "log"
    monkeypatch.setattr(verification, "_MIN_BUDGET_SECONDS", 0)
    monkeypatch.setattr(verification, "_BUDGET_FRACTION", 0)

    def run(reps, shifts, expected_counts=None, n=(5,), **options):
        log_path.write_text("")
        methods = {k: create_logging_method(str(log_path), k, shift) for k, shift in shifts.items()}
        study = bw.Study(generate_normal, methods, grid={"n": n}, truth=0, **options)
        results = study.run(reps, store=tmp_path / "store", workers=1)
        for label, count in (expected_counts or {}).items():
            assert count <= log_path.read_text().count(label) <= count + MAX_PROBE_COUNT
        expected = study.run(reps, workers=1).estimates
        assert_frame_equal(results.estimates, expected, check_exact=True)
        return results

    return run


def test_rerun_computes_only_missing_results(run_study, tmp_path):
    run_study(100, {"a": 0}, {"a": 100})
    run_study(60, {"a": 0}, {"a": 0})
    results = run_study(150, {"a": 0, "b": 1}, {"a": 200, "b": 300}, n=(5.0, 6))
    loaded = bw.load(tmp_path / "store")
    assert_frame_equal(loaded.summary(), results.summary(), check_exact=True)
    rows = pd.read_parquet(tmp_path / "store" / "estimates")
    rows = rows.sort_values(["n", "rep", "method"], ignore_index=True)
    assert_frame_equal(rows[results.estimates.columns], results.estimates)


def test_changed_method_is_rerun_and_its_old_results_are_quarantined(run_study, tmp_path, capsys):
    earlier_results = run_study(80, {"a": 0, "b": 1})
    results = run_study(80, {"a": 0, "b": 2}, {"a": 0, "b": 80})
    assert '"b" has changed' in results.notes[0]
    assert results.notes[0] in capsys.readouterr().err
    assert len(pd.read_parquet(tmp_path / "store" / "set-aside" / "changed")) == 80
    assert len(earlier_results.failures) == 0
    run_study(80, {"a": 0, "b": 2}, {"a": 80, "b": 0}, version={"a": 2})
    run_study(80, {"a": 0, "b": 2}, {"a": 80, "b": 80}, version={"a": 2}, level=0.9)


def test_different_seed_is_rejected(run_study):
    run_study(60, {"a": 0})
    with pytest.raises(bw.InputError, match="seed 0"):
        run_study(60, {"a": 0}, seed=1)


def test_method_that_fills_a_cache_resumes(tmp_path):
    cache = {}

    def compute_scaled_mean(data):
        return data.mean() * cache.setdefault(len(data), 2)

    study = bw.Study(generate_normal, [compute_scaled_mean], grid={"n": 5})
    study.run(60, store=tmp_path)
    assert study.run(120, store=tmp_path).notes == []


def test_failures_in_one_cell_keep_the_results_of_other_cells(tmp_path):
    for n in (10, 2):
        study = bw.Study(generate_normal, {"sixth": lambda data: data[5]}, grid={"n": n})
        study.run(60, store=tmp_path)
    assert bw.load(tmp_path).estimates.groupby("n")["estimate"].count().to_dict() == {2: 0, 10: 60}


@pytest.mark.parametrize(
    "corrupt", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:400] + bytes(300) + b[700:]]
)
def test_corrupt_file_is_reported_and_recomputed(run_study, tmp_path, corrupt):
    run_study(100, {"a": 0, "b": 1})
    manifest = json.loads((tmp_path / "store" / "manifest.json").read_text())
    (path,) = (tmp_path / "store" / "estimates").glob(f"{manifest['methods']['b']['id']}*")
    path.write_bytes(corrupt(path.read_bytes()))
    assert "damaged" in bw.load(tmp_path / "store").notes[0]
    run_study(100, {"a": 0, "b": 1}, {"a": 0, "b": 100})


@pytest.mark.parametrize(
    ("module", "name", "code"),
    [
        (os, "fsync", errno.ENOSPC),
        (pq, "read_metadata", errno.EMFILE),
        (pq, "ParquetFile", errno.EMFILE),
    ],
)
def test_system_error_keeps_stored_results(run_study, monkeypatch, module, name, code):
    def raise_os_error(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    run_study(100, {"a": 0})
    with monkeypatch.context() as patch, pytest.raises(bw.RunError, match=os.strerror(code)):
        patch.setattr(module, name, raise_os_error)
        run_study(200, {"a": 0})
    run_study(200, {"a": 0}, {"a": 100})


@pytest.mark.parametrize("failing_call", range(1, 26, 2))
def test_full_disk_during_quarantine_never_mixes_populations(tmp_path, monkeypatch, failing_call):
    def create_study(shift):
        def generate_shifted(rng, n):
            return rng.normal(shift * (n == 5), 1, n)

        return bw.Study(generate_shifted, [np.mean, np.max], grid={"n": [5, 6]}, truth=shift)

    calls = iter(range(failing_call - 1))

    def fail_after_calls(descriptor):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    create_study(0).run(3, store=tmp_path, workers=1)
    with monkeypatch.context() as patch, pytest.raises(bw.RunError):
        patch.setattr(os, "fsync", fail_after_calls)
        create_study(1).run(3, store=tmp_path, workers=1)
    study = create_study(failing_call // 2 % 2)
    actual = study.run(3, store=tmp_path, workers=1)
    assert_frame_equal(actual.summary(), study.run(3, workers=1).summary())


@pytest.mark.skipif(os.name != "posix", reason="only POSIX can flush a directory")
def test_directory_is_flushed_after_a_rename(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(os.fstat(descriptor)))
    bw.Study(Binomial, ["wald"]).run(5, store=tmp_path)
    inodes = {status.st_ino for status in flushed if stat.S_ISDIR(status.st_mode)}
    assert {path.stat().st_ino for path in (tmp_path, tmp_path / "estimates")} <= inodes


def test_manifest_with_infinite_values_is_strict_json(tmp_path):
    study = bw.Study(lambda rng, df: 1.0, [np.mean], grid={"df": [3, np.inf]}, truth=np.inf)
    study.run(5, store=tmp_path)
    json.loads((tmp_path / "manifest.json").read_text(), parse_constant=pytest.fail)
    assert study.run(5, store=tmp_path).notes == []
    assert set(bw.load(tmp_path).estimates["df"]) == {3, np.inf}


def test_uncached_store_gives_the_same_summary_and_pickles(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_MAX_CACHED_ESTIMATES", 0)
    monkeypatch.setattr(store_module, "_MAX_CHUNK_ESTIMATES", 3000)
    study = bw.Study(Binomial, ["wald", "bayes"], grid={"p": [0.1, 0.4]})
    expected, store = study.run(20_000).summary(), tmp_path / "store"
    for results in (study.run(20_000, store=store), bw.load(store)):
        pickled = pickle.dumps(results)
        assert_frame_equal(results.summary(), expected, check_exact=True)
    shutil.rmtree(store)
    assert_frame_equal(pickle.loads(pickled).summary(), expected, check_exact=True)


def test_newer_or_invalid_manifest_is_rejected(tmp_path):
    with pytest.raises(bw.InputError, match="not a stored study"):
        bw.load(tmp_path)
    for text, message in {
        '{"format": "bothways-study", "format_version": 99}': "newer",
        '{"a"': "damaged",
    }.items():
        (tmp_path / "manifest.json").write_text(text)
        with pytest.raises(bw.InputError, match=message):
            bw.Study(Binomial, ["wald"]).run(5, store=tmp_path)
        assert (tmp_path / "manifest.json").read_text() == text


SLOW_STUDY = """
import os, time, bothways as bw
def generate_normal(rng):
    return rng.normal(size=5)
def compute_mean(data):
    time.sleep(float(os.getenv("DELAY_SECONDS")))
    return data.mean()
study = bw.Study(generate_normal, [compute_mean], truth=0)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
def test_killed_run_holds_the_lock_and_resumes_to_the_same_result(tmp_path, signal_name):
    (tmp_path / "s.py").write_text(SLOW_STUDY)
    command = [sys.executable, "-m", "bothways", "study", "s.py", "--reps=3000", "--format=csv"]

    def start_process(delay_seconds, *options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = os.environ | {"DELAY_SECONDS": delay_seconds}
        return subprocess.Popen([*command, *options], cwd=tmp_path, env=environment, **pipes)

    process = start_process("0.02", "--store", "out", "--workers", "2")
    while not list(tmp_path.glob("out/estimates/*.parquet")) and process.poll() is None:
        time.sleep(0.05)
    with pytest.raises(bw.InputError, match="another run is writing"):
        bw.Study(Binomial, ["wald"]).run(5, store=tmp_path / "out")
    process.send_signal(getattr(signal, signal_name))
    stderr = process.communicate()[1]
    assert "Traceback" not in stderr
    assert ("the same store to resume" in stderr) == (signal_name == "SIGINT")
    assert 0 < len(bw.load(tmp_path / "out").estimates) < 3000
    resumed, uninterrupted = start_process("0", "--store", "out"), start_process("0")
    output, stderr = resumed.communicate()
    assert output == uninterrupted.communicate()[0] != ""
    assert "changed" not in stderr


def test_load_notes_methods_with_different_null_values(tmp_path):
    for method, null in [("wald", 0.3), ("wilson", 0.5)]:
        bw.Study(Binomial(), [method], null=null).run(5, store=tmp_path)
    assert "a different null: wald 0.3 and wilson 0.5" in bw.load(tmp_path).notes[0]
