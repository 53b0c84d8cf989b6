"""End-to-end time of each command, and of reading a CSV file."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import (
    BENCHMARK_DIRECTORY,
    BenchmarkRow,
    compare_with_peers,
    format_duration,
    generate_regression,
    time_function,
    time_functions,
)

import bothways as bw

EXAMPLES_DIRECTORY = BENCHMARK_DIRECTORY.parent / "examples"
EXECUTABLE_PATH = Path(sys.executable).with_name("bothways")


def make_command_runner(*command):
    return lambda: subprocess.run(command, capture_output=True, text=True, check=True).stdout


def bench_whole_processes():
    engel_path = EXAMPLES_DIRECTORY / "engel.csv"
    script = (
        "import pandas, statsmodels.formula.api as smf\n"
        f"print(smf.ols('foodexp ~ income', pandas.read_csv({str(engel_path)!r})).fit().summary())"
    )
    yield compare_with_peers(
        "`bothways regress` on Engel, 9 methods, whole process",
        make_command_runner(EXECUTABLE_PATH, "regress", engel_path, "foodexp ~ income"),
        {"a statsmodels script, OLS only": make_command_runner(sys.executable, "-c", script)},
        1.25,
        lambda *outputs: all("0.4852" in output for output in outputs),
    )
    script = (
        "from statsmodels.stats.proportion import proportion_confint as ci; print(ci(3, 25, "
        "method='beta'))"
    )
    yield compare_with_peers(
        "`bothways proportion 3/25`, whole process",
        make_command_runner(EXECUTABLE_PATH, "proportion", "3/25"),
        {"a statsmodels script": make_command_runner(sys.executable, "-c", script)},
        check_agreement=lambda actual, expected: "0.3122" in actual and "0.31219" in expected,
    )
    arguments_by_name = {
        "--help": ["--help"],
        "two-proportions": ["two-proportions", "31/405", "18/412"],
        "study, the binomial example": [
            "study",
            EXAMPLES_DIRECTORY / "binomial_proportion.py",
            "--reps",
            "2000",
        ],
        "summarize": ["summarize", engel_path, "--estimate", "income", "--truth", "1000"],
        "regress --stress on Engel": ["regress", engel_path, "foodexp ~ income", "--stress"],
    }
    for name, arguments in arguments_by_name.items():
        yield BenchmarkRow(
            f"`bothways` {name}",
            format_duration(time_function(make_command_runner(EXECUTABLE_PATH, *arguments))),
        )


def bench_reading():
    """Time reading as a fit to the file minus a fit to the frame: there is no public reader."""
    frame, formula, _, _ = generate_regression(10**6, 4)
    for name, data in {"full-precision": frame, "two-decimal": frame.round(2)}.items():

        def fit_ols(source):
            return bw.regress(formula, source, methods="ols").table["estimate"].to_numpy()

        with tempfile.TemporaryDirectory() as directory:
            data.to_csv(path := Path(directory, "data.csv"), index=False)
            calls = {"file": partial(fit_ols, path), "frame": partial(fit_ols, data)}
            times, results = time_functions(calls | {"pandas": partial(pd.read_csv, path)})
        assert np.allclose(results["file"], results["frame"])
        total_seconds, fit_seconds, pandas_seconds = times.values()
        ratio = pandas_seconds / (total_seconds - fit_seconds)
        description = f"reading a million {name} rows"
        yield BenchmarkRow(
            description,
            format_duration(total_seconds - fit_seconds),
            "`pandas.read_csv`",
            format_duration(pandas_seconds),
            ratio,
            "0.67×",
            ratio >= 1 / 1.5,
        )
