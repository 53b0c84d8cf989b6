"""Default stress tests: against release 0.1.0, from this repository's history, and for counts."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
from harness import BENCHMARK_DIRECTORY, BenchmarkRow, format_duration

import bothways as bw

RELEASE_COMMIT = "560773c"
SOURCE_DIRECTORY = Path(bw.__file__).parents[1]
TIMING_SCRIPT = """
import json, time
import bothways as bw
from harness import generate_regression
{setup}
start_time = time.perf_counter()
summary = result.stress({arguments}).summary()
seconds = time.perf_counter() - start_time
print(json.dumps([seconds, sorted(set(summary["method"]))]))
"""
LOGISTIC_SETUP = """
frame, formula, _, _ = generate_regression(200, 15, "binomial", dummies=True)
result = bw.regress(formula, frame, family="binomial", rng=0)
"""


@contextmanager
def extract_release():
    """Yield the source directory of release 0.1.0, or None without Git or that commit."""
    command = ["git", "archive", RELEASE_COMMIT, "src"]
    try:
        process = subprocess.run(
            command, capture_output=True, check=True, cwd=BENCHMARK_DIRECTORY.parent
        )
    except FileNotFoundError, subprocess.CalledProcessError:
        yield None
        return
    with tempfile.TemporaryDirectory() as directory:
        with tarfile.open(fileobj=BytesIO(process.stdout)) as archive:
            archive.extractall(directory)
        run_python(Path(directory, "src"), "-m", "compileall", "-q", directory)
        yield Path(directory, "src")


def run_python(source_directory, *arguments):
    """Run Python with the bothways in `source_directory`, and return its seconds and its output."""
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        check=True,
        cwd=BENCHMARK_DIRECTORY,
        env=os.environ | {"PYTHONPATH": str(source_directory)},
    )
    return time.perf_counter() - start_time, process.stdout


def time_stress_test(source_directory, setup, arguments=""):
    """Return the seconds of `result.stress(arguments)` after `setup`, and the methods it ran."""
    script = TIMING_SCRIPT.format(setup=setup, arguments=arguments)
    return json.loads(run_python(source_directory, "-c", script)[1])


def build_row(description, timing, release_timing, target):
    """Each timing is (seconds, methods). This version must run every method that 0.1.0 runs."""
    (seconds, methods), (release_seconds, release_methods) = timing, release_timing
    assert set(release_methods) <= set(methods), (description, methods, release_methods)
    ratio = release_seconds / seconds
    times = format_duration(seconds), "0.1.0", format_duration(release_seconds)
    return BenchmarkRow(description, *times, ratio, f"{target}×", ratio >= target)


def bench_against_release():
    with extract_release() as release_directory:
        if release_directory is None:
            yield BenchmarkRow("stress tests", "", f"0.1.0: commit {RELEASE_COMMIT} not found")
            return
        directories = SOURCE_DIRECTORY, release_directory

        engel_path = BENCHMARK_DIRECTORY.absolute().parent / "examples" / "engel.csv"
        command = ["-m", "bothways", "regress", engel_path, "foodexp ~ income", "--stress"]
        rounds = [[run_python(each, *command)[0] for each in directories] for _ in range(2)]
        timings = [(seconds, []) for seconds in np.min(rounds, axis=0)]
        yield build_row("`bothways regress --stress` on Engel, whole process", *timings, 3)

        timings = [time_stress_test(each, LOGISTIC_SETUP, "32") for each in directories]
        description = "logistic `stress()`, 200 rows, 15 levels, 32 replicates on both sides"
        yield build_row(description, *timings, 30)

        setup = "result = bw.two_proportions(31, 405, 18, 412)"
        timings = [time_stress_test(each, setup) for each in directories]
        yield build_row("`stress()` of 31/405 against 18/412", *timings, 30)
