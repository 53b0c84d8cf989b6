"""Simulation studies."""

import numpy as np
import numpy_peers as peers
from harness import (
    BenchmarkRow,
    compare_with_peers,
    format_duration,
    make_absolute_check,
    make_r_peer,
    measure_process,
)
lazy from statsmodels.regression.linear_model import OLS
lazy from statsmodels.stats.proportion import proportion_confint

import bothways as bw


def select_measure(results, measure, **filters):
    summary = results.summary()
    masks = [summary[name] == value for name, value in {"measure": measure, **filters}.items()]
    return summary["value"].to_numpy()[np.all(masks, axis=0)]


def bench_founding_regression():
    def run_bothways():
        return select_measure(
            bw.Study(bw.scenarios.Linear(), ["pairs"]).run(2000), "coverage", term="x1"
        )

    def run_numpy_loop():
        rng, covered_count = np.random.default_rng(0), 0
        for _ in range(2000):
            x = np.column_stack([np.ones(100), rng.normal(0, 3, 100), rng.normal(size=100)])
            low, high = peers.compute_pairs_limits(
                x, x @ [2, 2, 4] + rng.normal(size=100), 999, rng
            )[1]
            covered_count += low <= 2 <= high
        return covered_count / 2000

    description = "the founding regression study, 2,000 × 999"
    yield compare_with_peers(
        description,
        run_bothways,
        {"a vectorized NumPy loop": run_numpy_loop},
        30,
        make_absolute_check(0.03),
    )
    yield compare_with_peers(
        description,
        run_bothways,
        {"SimDesign": make_r_peer("regression_study")},
        150,
        make_absolute_check(0.03),
    )


def bench_founding_binomial():
    def run_bothways():
        study = bw.Study(
            bw.scenarios.Binomial(10), ["wald", "bayes"], grid={"p": np.arange(1, 10) / 10}
        )
        return select_measure(study.run(2000), "mse", method="bayes")

    yield compare_with_peers(
        "the founding binomial study, 9 × 2,000",
        run_bothways,
        {"SimDesign": make_r_peer("binomial_study")},
        100,
        make_absolute_check(0.003),
    )


def bench_large_grid():
    grid = {"n": range(10, 110), "p": np.arange(1, 11) / 11}

    def run_bothways():
        return select_measure(
            bw.Study(bw.scenarios.Binomial, ["wilson"], grid=grid).run(2000), "coverage"
        )

    def run_numpy_loop():
        rng, coverages = np.random.default_rng(0), []
        for n in grid["n"]:
            for p in grid["p"]:
                low, high = proportion_confint(rng.binomial(n, p, 2000), n, method="wilson")
                coverages.append(np.mean((low <= p) & (p <= high)))
        return np.array(coverages)

    yield compare_with_peers(
        "a 1,000-cell `wilson` study × 2,000, all measures",
        run_bothways,
        {"a NumPy loop, coverage only": run_numpy_loop},
        check_agreement=make_absolute_check(0.04),
    )


def generate_normal(rng, n):
    return rng.normal(1, 1, n)


def compute_mean_slowly(data):
    return data.mean() + 0 * sum(i * i for i in range(400_000))


def bench_user_code():
    def run_trivial_study():
        study = bw.Study(
            generate_normal, {"mean": lambda data: data.mean()}, grid={"n": [10, 100]}, truth=1
        )
        return select_measure(study.run(10_000, workers=1), "bias")

    yield compare_with_peers(
        "trivial user functions, 2 × 10,000, one core",
        run_trivial_study,
        {"SimDesign": make_r_peer("trivial_study", 10_000)},
        3,
        make_absolute_check(0.02),
    )
    study = bw.Study(generate_normal, [compute_mean_slowly], grid={"n": 10}, truth=1)
    serial_peer = {"1 worker": lambda: select_measure(study.run(800, workers=1), "bias")}
    yield compare_with_peers(
        "a CPU-bound user method on 2 workers",
        lambda: select_measure(study.run(800, workers=2), "bias"),
        serial_peer,
        1.7,
        make_absolute_check(0),
    )


def generate_regression(rng):
    x1, x2 = rng.normal(size=(2, 50)) * [[3], [1]]
    return {"x1": x1, "x2": x2, "y": 2 + 2 * x1 + 4 * x2 + rng.normal(size=50)}


def bench_user_generator():
    def run_study(methods, measure, scenario=generate_regression):
        keywords = {"formula": "y ~ x1 + x2"} if callable(scenario) else {}
        results = bw.Study(scenario, methods, **keywords).run(4000, workers=1)
        return select_measure(results, measure, term="x1")

    def run_statsmodels_loop():
        rng, std_errors = np.random.default_rng(0), []
        for _ in range(4000):
            data = generate_regression(rng)
            fit = OLS(data["y"], np.column_stack([np.ones(50), data["x1"], data["x2"]])).fit()
            std_errors.append([fit.bse, fit.HC0_se, fit.HC1_se, fit.HC2_se, fit.HC3_se])
        return np.sqrt(np.mean(np.square(std_errors), axis=0))[:, 1]

    yield compare_with_peers(
        "a user's generator (50 rows) with `ols` and `hc0` to `hc3` × 4,000, one core",
        lambda: run_study(["ols", "hc0", "hc1", "hc2", "hc3"], "model_se"),
        {"a statsmodels loop, SEs only": run_statsmodels_loop},
        4,
        make_absolute_check(0.002),
    )
    yield compare_with_peers(
        "the same generator with `pairs`",
        lambda: run_study(["pairs"], "width"),
        {"the built-in scenario": lambda: run_study(["pairs"], "width", bw.scenarios.Linear(50))},
        0.5,
        make_absolute_check(0.005),
    )


def bench_large_store():
    seconds, peak_bytes = measure_process(
        "import tempfile, bothways as bw\n"
        "study = bw.Study(bw.scenarios.Binomial(50), ['wald', 'wilson'], grid={'p': [0.1, 0.2, "
        "0.3, 0.4, 0.5]})\nwith tempfile.TemporaryDirectory() as path:\n    assert "
        "study.run(5_000_000, store=path).summary()['reps'].max() == 5_000_000"
    )
    description = "50 million estimates, stored and summarised"
    yield BenchmarkRow(
        description,
        f"{format_duration(seconds)}, {peak_bytes / 1e9:.2f} GB",
        target="1 GB",
        meets_target=peak_bytes <= 1e9,
    )
