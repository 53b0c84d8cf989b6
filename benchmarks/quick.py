"""Time bothways alone, through its public interfaces, to compare two source trees.

    PYTHONPATH=old/src python benchmarks/quick.py old.json
    PYTHONPATH=new/src python benchmarks/quick.py new.json --baseline old.json

The JSON file maps each case to its minimum wall and CPU seconds. CPU time includes all threads and
finished child processes, and is the steadier figure on a busy machine.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import BENCHMARK_DIRECTORY, generate_regression

import bothways as bw

MIN_CALLS = 3
MIN_SECONDS_PER_CASE = 0.4
ENGEL_PATH = BENCHMARK_DIRECTORY.parent / "examples" / "engel.csv"
METHODS_BY_FAMILY = {
    "gaussian": "ols robust hc3 bayes pairs pairs_bca residual wild bayes_bootstrap huber bayes_t",
    "binomial": "mle robust profile firth bayes pairs bayes_bootstrap",
}


def build_regression_cases():
    def make_runner(formula, frame, **options):
        return lambda: bw.regress(formula, frame, rng=0, **options).table

    for family, methods in METHODS_BY_FAMILY.items():
        for row_count, term_count, draws in [(100, 3, 9999), (5000, 10, 999)]:
            frame, formula, _, _ = generate_regression(row_count, term_count, family)
            for method in methods.split():
                call = make_runner(formula, frame, methods=method, family=family, draws=draws)
                yield f"{family} {method} ({row_count}, {term_count}, {draws})", call
    frame, formula, _, _ = generate_regression(2000, 60)
    yield "gaussian pairs (2000, 60, 999)", make_runner(formula, frame, methods="pairs", draws=999)
    frame, formula, _, _ = generate_regression(200_000, 10)
    for method in ("ols", "robust", "pairs"):
        yield (
            f"gaussian {method} (200000, 10, 199)",
            make_runner(formula, frame, methods=method, draws=199),
        )
    frame, formula, _, _ = generate_regression(5000, 5)
    frame["g"] = np.arange(5000) % 50
    for method in ("robust", "wild", "pairs"):
        yield f"clustered {method}", make_runner(formula, frame, methods=method, cluster="g")
    yield (
        "gaussian bayes with a prior",
        make_runner(formula, frame, methods="bayes", prior={"x1": (0, 1)}),
    )
    yield "default regression, printed", lambda: str(bw.regress(formula, frame, draws=999, rng=0))


def build_proportion_cases():
    def make_runner(function, *counts, **options):
        return lambda: function(*counts, **options).table

    trials = np.random.default_rng(0).integers(2, 300, (2, 200_000))
    successes = np.random.default_rng(1).integers(1, trials)
    for count, methods in [(200_000, "wilson clopper_pearson"), (500, "mid_p bayes_hpd blaker")]:
        for method in methods.split():
            call = make_runner(
                bw.proportion, successes[0, :count], trials[0, :count], methods=method
            )
            yield f"{method}, {count} counts", call
    tables = [values[group, :200] for group in (0, 1) for values in (successes, trials)]
    for method, contrast in {
        "miettinen_nurminen": "difference",
        "bayes": "difference",
        "koopman": "risk_ratio",
        "conditional_exact": "odds_ratio",
    }.items():
        call = make_runner(bw.two_proportions, *tables, contrast=contrast, methods=method)
        yield f"two-sample {method}, 200 tables", call
    yield "default proportion, printed", lambda: str(bw.proportion(3, 25, prior=(1, 19)))


def generate_normal(rng, n):
    return rng.normal(1, 1, n)


def compute_mean(data):
    return data.mean()


def build_study_cases(directory):
    def make_runner(study, reps, **options):
        return lambda: study.run(reps, workers=1, **options).summary()

    binomial, linear = bw.scenarios.Binomial, bw.scenarios.Linear
    exact_study = bw.Study(binomial(1000), ["wilson"], grid={"p": np.arange(1, 1000) / 1000})
    yield "exact study, 999 cells", lambda: exact_study.exact().summary()
    yield "pairs study, 2000 x 999", make_runner(bw.Study(linear(), ["pairs"]), 2000)
    yield "closed-form study, 20000", make_runner(bw.Study(linear(n=30), ["ols", "robust"]), 20_000)
    yield (
        "logistic study, 500",
        make_runner(bw.Study(bw.scenarios.Logistic(), ["mle", "firth"]), 500),
    )
    grid = {"n": range(10, 30), "p": np.arange(1, 11) / 11}
    yield "wilson study, 200 cells", make_runner(bw.Study(binomial, ["wilson"], grid=grid), 2000)
    user_study = bw.Study(generate_normal, [compute_mean], grid={"n": [10, 100]}, truth=1)
    yield "user functions, 2 x 10000", make_runner(user_study, 10_000)
    study = bw.Study(binomial(50), ["wald", "wilson"], grid={"p": [0.1, 0.3, 0.5]})
    yield (
        "store, write",
        lambda: make_runner(study, 100_000, store=tempfile.mkdtemp(dir=directory))(),
    )
    yield "store, resume", make_runner(study, 100_000, store=directory / "store")
    yield "study report", lambda: study.run(200).report(directory / "report.html")
    yield "stress test", lambda: bw.regress("foodexp ~ income", ENGEL_PATH, rng=0).stress(50)
    frame, formula, _, _ = generate_regression(200, 15, "binomial", dummies=True)
    analysis = partial(bw.regress, formula, frame, family="binomial", draws=99, rng=0)
    yield "logistic stress test, 15 levels", lambda: analysis().stress(4)


def build_command_cases(directory):
    frame, formula, _, _ = generate_regression(300_000, 4)
    frame.to_csv(csv_path := directory / "data.csv", index=False)
    yield "CSV file, 300000 rows", lambda: bw.regress(formula, csv_path, methods="ols").table
    for arguments in (
        ["--help"],
        ["proportion", "3/25"],
        ["regress", ENGEL_PATH, "foodexp ~ income"],
    ):
        command = [sys.executable, "-m", "bothways", *arguments]
        call = partial(subprocess.run, command, capture_output=True, check=True)
        yield f"bothways {arguments[0]}", call


def read_clocks():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_time = time.process_time() + children.ru_utime + children.ru_stime
    return np.array([time.perf_counter(), cpu_time])


def measure_case(call):
    durations, deadline = [], time.perf_counter() + MIN_SECONDS_PER_CASE
    while len(durations) < MIN_CALLS or time.perf_counter() < deadline:
        start_times = read_clocks()
        call()
        durations.append(read_clocks() - start_times)
    return dict(zip(("wall_seconds", "cpu_seconds"), np.min(durations, axis=0).tolist()))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--baseline", type=Path, help="an earlier output, to print time ratios")
    parser.add_argument("--match", default="", help="run only cases whose name contains this text")
    options = parser.parse_args()
    baseline = json.loads(options.baseline.read_text()) if options.baseline else {}
    timings = {}
    print(f"{Path(bw.__file__).parent}\n{'case':48}{'wall ms':>10}{'CPU ms':>10}")
    with tempfile.TemporaryDirectory() as directory:
        for name, call in (
            *build_regression_cases(),
            *build_proportion_cases(),
            *build_study_cases(Path(directory)),
            *build_command_cases(Path(directory)),
        ):
            if options.match in name:
                timing = timings[name] = measure_case(call)
                columns = [f"{1000 * seconds:10.1f}" for seconds in timing.values()]
                columns += [f"{timing[k] / old:8.2f}x" for k, old in baseline.get(name, {}).items()]
                print(f"{name:48}{''.join(columns)}", flush=True)
    options.output.write_text(json.dumps(timings, indent=2) + "\n")


if __name__ == "__main__":
    main()
