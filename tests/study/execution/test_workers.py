"""Users' code on workers, and the thread limits that workers run under."""

import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import bothways as bw
from bothways.core import threads
from bothways.study.execution import runner

STUDY_FILE = """
lazy import own_helper
lazy import xml.dom.minidom
lazy from statistics import fmean
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple
import numpy as np
import pandas as pd
import bothways as bw
if TYPE_CHECKING:
    from absent_module import Array

type Vector = list[float]
type Tree = list[Tree] | Array
MISSING = sentinel("MISSING")
SHIFT = 100

class Pair(NamedTuple):
    first: Array

@dataclass
class Settings:
    scale: Array = 1

@cache
def get_settings() -> Array:
    return Settings()

def generate_data(rng: Array, option) -> Tree:
    return frozendict(values=[1.0, 3.0], is_missing=option is MISSING)

def estimate(data: Vector, default=MISSING) -> Vector:
    assert data["is_missing"] and default is MISSING and Tree.__name__ == "Tree"
    assert Vector.__value__ == list[float] and xml.dom.minidom.parseString("<a/>")
    total = Pair(fmean(data["values"])).first * get_settings().scale + own_helper.get_offset()
    return pd.DataFrame({"x": [total]}).eval("x + @SHIFT").item()

study = bw.Study(generate_data, [estimate], grid={"option": [MISSING]})
"""
HELPER_FILE = "lazy import absent_module\ndef get_offset(): return 10"
# The second interpreter has no access to the study's directory, like a remote worker.
SENDER = """
import pathlib, sys
from bothways.cli.study_file import open_study_file
from bothways.study.execution.serialization import serialize_value
with open_study_file(pathlib.Path("source/study.py")) as study:
    pathlib.Path("design").write_bytes(serialize_value(study.specification))
    pathlib.Path("cell").write_bytes(serialize_value(study.cells[0].values))
"""
RECEIVER = """
import pathlib, pickle
design, cell = (pickle.loads(pathlib.Path(name).read_bytes()) for name in ("design", "cell"))
print(design.methods["estimate"].function(design.scenario(None, **cell)))
"""


def test_python_3_15_constructs_reach_a_worker_without_shared_files(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/study.py").write_text(STUDY_FILE)
    (tmp_path / "source/own_helper.py").write_text(HELPER_FILE)
    for script in (SENDER, RECEIVER):
        process = subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
    assert float(process.stdout) == 112


def get_thread_counts():
    return [library["num_threads"] for library in threadpool_info()]


def test_methods_run_on_one_blas_thread_and_the_callers_limit_is_restored():
    study = bw.Study(lambda rng: 0.0, [lambda data: float(max(get_thread_counts(), default=1))])
    with threadpool_limits(2), ThreadPoolExecutor(3) as executor:
        expected = get_thread_counts()
        assert (study.run(8, executor=executor).estimates["estimate"] == 1).all()
        assert get_thread_counts() == expected


def test_the_last_thread_to_exit_restores_a_limit_that_another_thread_set():
    with threadpool_limits(2), ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        expected = get_thread_counts()
        for executor in (first, second):
            executor.submit(threads.single_blas_thread.__enter__).result()
        first.submit(threads.single_blas_thread.__exit__).result()
        counts_in_second = second.submit(get_thread_counts).result()
        second.submit(threads.single_blas_thread.__exit__).result()
        assert set(counts_in_second) <= {1}
        assert get_thread_counts() == expected


def test_a_per_thread_limit_is_set_in_every_thread(monkeypatch):
    state = threading.local()
    accelerate = SimpleNamespace(
        internal_api="accelerate",
        get_num_threads=lambda: getattr(state, "mode", 0),
        set_num_threads=lambda mode: setattr(state, "mode", mode),
    )
    monkeypatch.setattr(threads, "_find_libraries", lambda module_count: [accelerate])
    with threads.single_blas_thread:
        modes = list(threads.map_in_parallel(lambda _: accelerate.get_num_threads(), range(4)))
    assert (modes, accelerate.get_num_threads()) == ([1] * 4, 0)


@pytest.mark.parametrize("key", ["level", "alternative"])
def test_a_grid_key_that_names_an_interval_setting_is_rejected(key):
    with pytest.raises(bw.InputError, match=f'grid key "{key}"'):
        bw.Study(lambda rng, **cell: 0.0, [np.mean], grid={key: [0.8, 0.9]})


def test_long_study_of_built_ins_moves_to_processes_with_equal_results(monkeypatch):
    study = bw.Study(bw.scenarios.Linear(n=20), ["pairs"], draws=99)
    expected, submitted_pools = study.run(6000, workers=1).estimates, []
    submit_task = runner.Pool.submit_task

    def record_task(pool, *arguments):
        submitted_pools.append(pool)
        return submit_task(pool, *arguments)

    def preload_specification(pool):
        (future := Future()).set_result(None)
        return future

    monkeypatch.setattr(runner, "_MIN_TIMED_SECONDS", 0)
    monkeypatch.setattr(runner, "_MIN_VECTORIZED_SECONDS_FOR_PROCESSES", 0)
    monkeypatch.setattr(runner.Pool, "submit_task", record_task)
    monkeypatch.setattr(runner.Pool, "preload_specification", preload_specification)
    assert study.run(6000, workers=2).estimates.equals(expected)
    assert not isinstance(submitted_pools[-1]._executor, ThreadPoolExecutor)
