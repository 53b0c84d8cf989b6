"""Every feature as a case with default settings, on skewed and unbalanced data.

A case's `prepare(size, directory)` returns a function that does the job in the library, and the
arguments of the command that does the same, or None.
"""

import runpy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

import bothways as bw

ADJUSTMENT = "arm + age + sex + log(income) + region"


@dataclass(frozen=True)
class FeatureCase:
    description: str
    size: int
    unit: str
    prepare: Callable
    replicate_fractions: tuple[float, float] = (1, 1)  # of a stress test, at the two sizes


def generate_trial(row_count):
    """Return a three-arm trial with unequal sites, a rare region and several kinds of outcome."""
    rng = np.random.default_rng(row_count)
    site_shares = rng.gamma(2, size=row_count // 25)
    site = rng.choice(len(site_shares), row_count, p=site_shares / site_shares.sum())
    arm, age = rng.integers(3, size=row_count), rng.normal(55, 12, row_count).round()
    income, years = rng.lognormal(10, 0.8, row_count), rng.uniform(0.2, 5, row_count)
    eta = 0.25 * arm + 0.02 * (age - 55) + rng.normal(0, 0.3, len(site_shares))[site]
    trials = rng.integers(5, 200, row_count)
    return pd.DataFrame(
        {
            "arm": np.array(["placebo", "low", "high"])[arm],
            "age": age,
            "sex": rng.choice(["F", "M"], row_count),
            "income": income.round(),
            "region": rng.choice(list("NESWX"), row_count, p=[0.4, 0.3, 0.17, 0.1, 0.03]),
            "site": site,
            "year": rng.integers(2010, 2022, row_count),
            "weight": rng.lognormal(0, 0.6, row_count).round(3),
            "years": years.round(2),
            "score": (50 + 8 * eta + (4 + 2 * arm) * rng.standard_t(5, row_count)).round(1),
            "relapse": rng.binomial(1, 1 / (1 + np.exp(2 - eta))),
            "visits": rng.poisson(years * np.exp(eta - 0.5) * rng.gamma(2, 0.5, row_count)),
            "cost": (rng.lognormal(4 + eta, 1.2) * (rng.random(row_count) < 0.7)).round(2),
            "ward": np.strings.add("ward ", (site % 40).astype(str)),
            "trials": trials,
            "events": rng.binomial(trials, 1 / (1 + np.exp(2 - eta))),
        }
    )


def compute_gini(data):
    costs = np.sort(data["cost"].to_numpy())
    return (2 * np.arange(len(costs)) + 1 - len(costs)) @ costs / (len(costs) * costs.sum())


def _convert_options(options):
    """Return the command's arguments for keyword `options`."""
    return [
        f"--{name.replace('_', '-')}={value}"
        for name, values in options.items()
        for value in (values if isinstance(values, list) else [values])
    ]


def _make_table_case(function, description, model, size=1000, output="print", **options):
    def prepare(row_count, directory, **stress_options):
        frame = generate_trial(row_count)
        frame.to_csv(path := directory / "trial.csv", index=False)
        report_path = directory / "report.html"
        finish, flags = {
            "print": (str, []),
            "stress": (lambda result: str(result.stress(**stress_options)), ["--stress"]),
            "report": (lambda result: result.report(report_path), ["--report", report_path]),
            "tests": (lambda result: result.tests, ["--show=tests"]),
            "sensitivity": (lambda result: result.sensitivity, ["--show=sensitivity"]),
        }[output]
        command_options = options | {
            "prior": [f"{term}={a},{b}" for term, (a, b) in options.get("prior", {}).items()]
        }
        command = [function.__name__.replace("_", "-"), path, model, *flags]
        return (
            lambda: finish(function(model, frame, **options)),
            None if callable(model) else command + _convert_options(command_options),
        )

    stress_fractions = (0.008, 0.004) if callable(model) else (0.064, 0.016)
    fractions = stress_fractions if output == "stress" else (1, 1)
    return FeatureCase(description, size, "rows", prepare, fractions)


def _list_regression_cases():
    make_case = partial(_make_table_case, bw.regress)
    score, relapse = f"score ~ {ADJUSTMENT}", f"relapse ~ {ADJUSTMENT}"
    visits = f"visits ~ {ADJUSTMENT} + offset(log(years))"
    models = {
        "linear": (score, {}),
        "logistic": (relapse, {"family": "binomial"}),
        "Poisson": (visits, {"family": "poisson"}),
        "negative binomial": (visits, {"family": "negative_binomial"}),
        "linear, clusters": (score, {"cluster": "site"}),
        "linear, sampling weights": (score, {"weights": "weight"}),
        "linear, absorbed effects": ("score ~ arm + age | site + year", {"cluster": "site"}),
        "linear, a random intercept": (f"{score} + (1 | site)", {}),
        "risk ratios": (relapse, {"family": "binomial", "effect": "arm", "contrast": "ratio"}),
    }
    for name, (formula, options) in models.items():
        yield make_case(name, formula, **options)
    yield make_case("logistic, clusters", relapse, family="binomial", cluster="site")
    yield make_case("linear, two-way clusters", score, cluster=["site", "year"])
    absorbed = "visits ~ arm + age | site + year"
    yield make_case("Poisson, absorbed effects", absorbed, family="poisson", cluster="site")
    yield make_case("linear, splines and interactions", "score ~ arm * bs(age, df=5) + region")
    frequencies = {"weights": "trials", "weight_type": "frequency"}
    yield make_case("linear, frequency weights", score, **frequencies)
    grouped = f"cbind(events, trials - events) ~ {ADJUSTMENT}"
    yield make_case("logistic, grouped trials", grouped, family="binomial")
    yield make_case("linear, 40 levels", "score ~ arm + ward")
    yield make_case("linear, a prior", score, prior={"age": (0, 0.1)})
    yield make_case("logistic, a prior", relapse, family="binomial", prior={"age": (0, 0.01)})
    yield make_case("effects by subgroup", "score ~ arm * sex * age", effect="arm", by="sex")
    yield make_case("all pairs", score, effect="region", pairs="all")
    yield make_case("all pairs, logistic", relapse, family="binomial", effect="region", pairs="all")
    options = {"family": "binomial", "effect": "arm", "prior": {"age": (0, 0.01)}}
    yield make_case("risk differences, a prior", relapse, **options)
    yield make_case("an average slope", visits, family="poisson", effect="age")
    yield make_case("a nonlinear claim", score, claims="exp(10 * age) > 2")
    yield make_case("joint tests, logistic", relapse, output="tests", family="binomial")
    yield make_case("prior sensitivity", score, output="sensitivity")
    yield make_case("HTML report", score, output="report")
    for name, (formula, options) in models.items():
        yield make_case(f"stress test: {name}", formula, 200, "stress", **options)


def _list_statistic_cases():
    statistics = {
        "difference of means": ("mean(cost)", {"by": "arm"}),
        "ratio of sums, clusters": ("sum(cost) / sum(years)", {"by": "arm", "cluster": "site"}),
        "lift of medians": ("median(cost)", {"by": "arm", "contrast": "lift"}),
        "median, clusters": ("median(cost)", {"cluster": "site"}),
        "trimmed means": ("trimmed_mean(cost, 0.1)", {"by": "arm"}),
        "correlation": ("cor(score, age)", {}),
        "rank correlation": ("spearman(score, cost)", {}),
        "a user's function": (compute_gini, {}),
    }
    for name, (statistic, options) in statistics.items():
        yield _make_table_case(bw.estimate_statistic, name, statistic, **options)
    for name, (statistic, options) in statistics.items():
        description = f"stress test: {name}"
        yield _make_table_case(
            bw.estimate_statistic, description, statistic, 200, "stress", **options
        )


def _list_count_cases():
    """Yield each analysis of bare counts: for one table, for many, and with its stress test."""
    analyses = {  # each function's arguments, as fractions of the size
        bw.proportion: ("one proportion", (0.13, 1)),
        bw.two_proportions: ("two proportions", (0.13, 1, 0.09, 0.97)),
        bw.compare_paired_proportions: ("paired proportions", (0.4, 0.06, 0.11, 0.43)),
        bw.estimate_rate: ("one rate", (0.13, 1)),
        bw.compare_rates: ("two rates", (0.13, 1, 0.09, 0.97)),
    }

    def prepare_table(function, fractions, has_stress, size, directory):
        counts = [round(size * fraction) for fraction in fractions]
        texts = [f"{a}/{b}" for a, b in zip(counts[::2], counts[1::2])]
        texts = counts if function is bw.compare_paired_proportions else texts
        return (
            lambda: str(function(*counts).stress() if has_stress else function(*counts)),
            [function.__name__.replace("_", "-"), *texts, *["--stress"] * has_stress],
        )

    def prepare_tables(function, fractions, size, directory):
        rng = np.random.default_rng(size)
        totals = rng.integers(50, 2000, size)
        counts = [rng.binomial(totals, fraction) for fraction in fractions]
        return lambda: str(function(*counts)), None

    for function, (name, fractions) in analyses.items():
        yield FeatureCase(name, 300, "units", partial(prepare_table, function, fractions, False))
        yield FeatureCase(name, 100, "tables", partial(prepare_tables, function, fractions))
        prepare = partial(prepare_table, function, fractions, True)
        yield FeatureCase(f"stress test: {name}", 300, "units", prepare)


STUDY_PREAMBLE = """
import numpy as np
import pandas as pd
import bothways as bw
from bothways.scenarios import *

def generate(rng, n):
    x, site = rng.normal(size=n), np.arange(n) % 10
    return pd.DataFrame({"x": x, "site": site, "y": x + rng.exponential(size=n) - 1})

def trimmed(data, trim):
    values = np.sort(data["y"].to_numpy())
    values = values[int(trim * len(values)) :][: int((1 - 2 * trim) * len(values))]
    return {"estimate": values.mean(), "std_error": values.std() / len(values) ** 0.5}

grid = {"n": [40, 80, 160]}
"""
STUDIES = {
    "linear": 'Linear(errors="skewed"), ["ols", "jackknife", "wild", "pairs"], grid=grid',
    "logistic": 'Logistic(), ["mle", "firth", "profile", "bayes"], grid=grid',
    "Poisson": 'Poisson(theta=2), ["mle", "quasi", "jackknife", "pairs"], grid=grid',
    "random intercept": 'Clustered(model="random_intercept", sizes="unequal"), '
    '["reml", "kenward_roger", "jackknife", "bayes"]',
    "two proportions": 'TwoBinomials(p1=0.2), ["newcombe", "miettinen_nurminen", "bayes"]',
    "data frames, a formula": 'generate, ["ols", "jackknife"], grid=grid, formula="y ~ x", '
    'cluster="site", truth={"x": 1}',
    "data frames, a statistic": 'generate, ["bootstrap_t", "pairs"], grid=grid, '
    'statistic="mean(y)", truth=0',
    "a user's method, tuned": 'generate, [trimmed], grid=grid, method_grid={"trim": [0, 0.2]}, '
    "level=[0.8, 0.95], truth=0",
}


def _prepare_study(arguments, has_store, reps, directory):
    (path := directory / "study.py").write_text(f"{STUDY_PREAMBLE}study = bw.Study({arguments})\n")
    study = runpy.run_path(str(path))["study"]
    if has_store:
        return lambda: str(study.run(reps, store=tempfile.mkdtemp(dir=directory))), None
    return lambda: str(study.run(reps)), ["study", path, f"--reps={reps}"]


def _prepare_results(finish, flags, reps, directory):
    grid = {"n": [20, 40, 80, 160], "errors": ["normal", "skewed", "hetero"]}
    study = bw.Study(bw.scenarios.Linear(), ["ols", "robust", "jackknife"], grid=grid)
    study.run(reps, store=(store := directory / "store"))
    return (
        lambda: finish(study.run(reps, store=store), directory),
        None if flags is None else ["summarize", store, *flags],
    )


def _list_study_cases():
    for name, arguments in STUDIES.items():
        reps = 200 if name in ("logistic", "Poisson") else 1000
        yield FeatureCase(f"study: {name}", reps, "reps", partial(_prepare_study, arguments, False))
    prepare = partial(_prepare_study, STUDIES["a user's method, tuned"], True)
    yield FeatureCase("study: a user's method, stored", 1000, "reps", prepare)
    spread = bw.Measure("iqr", lambda e: e.estimate.quantile(0.75) - e.estimate.quantile(0.25))
    operations = {
        "resume and print": (lambda results, _: str(results), []),
        "a LaTeX table of four measures": (
            lambda results, _: results.build_table(
                ["coverage", "mae", "median_bias", "interval_score"]
            ).to_latex(),
            ["--measure=coverage,mae,median_bias,interval_score", "--format=latex"],
        ),
        "a user's measure, one number": (lambda results, _: results.summary(measures=spread), None),
        "paired differences": (lambda results, _: results.differences(), None),
        "a filter": (
            lambda results, _: results.filter_replicates("std_error < 1").summary(),
            ["--filter=std_error < 1"],
        ),
        "HTML report": (
            lambda results, directory: results.report(directory / "study.html"),
            ["--report=study.html"],
        ),
    }
    for name, (finish, flags) in operations.items():
        prepare = partial(_prepare_results, finish, flags)
        yield FeatureCase(f"12 stored cells: {name}", 2000, "reps", prepare)

    def prepare_exact(size, directory):
        scenario = bw.scenarios.TwoBinomials(n1=size, n2=size)
        grid = {"p1": [0.05, 0.2, 0.5], "p2": [0.05, 0.2, 0.5]}
        study = bw.Study(scenario, ["newcombe", "miettinen_nurminen", "bayes"], grid=grid)
        return lambda: str(study.exact()), None

    def prepare_solve(make_scenario, method, size, directory):
        study = bw.Study(make_scenario(2.8 * (2 / size) ** 0.5), [method])
        return lambda: study.solve("n", between=(10, 5 * size)), None

    yield FeatureCase("exact study: two proportions", 100, "units", prepare_exact)
    for name, method, make_scenario in (
        ("two means", "jackknife", lambda d: bw.scenarios.TwoMeans(difference=d)),
        ("two proportions", "newcombe", lambda d: bw.scenarios.TwoBinomials(p1=0.5 + d / 2)),
    ):
        prepare = partial(prepare_solve, make_scenario, method)
        yield FeatureCase(f"sample size: {name}", 100, "units", prepare)


def _list_file_cases():
    writers = {
        "csv": partial(pd.DataFrame.to_csv, index=False, sep=";", decimal=","),
        "xlsx": partial(pd.DataFrame.to_excel, index=False),
        "dta": partial(pd.DataFrame.to_stata, write_index=False),
        "parquet": pd.DataFrame.to_parquet,
    }

    def prepare(extension, row_count, directory):
        writers[extension](generate_trial(row_count), path := directory / f"trial.{extension}")
        formula = f"score ~ {ADJUSTMENT}"
        return lambda: str(bw.regress(formula, path)), ["regress", path, formula]

    for extension in writers:
        yield FeatureCase(f"linear, from .{extension}", 5000, "rows", partial(prepare, extension))


FEATURE_CASES = [
    *_list_regression_cases(),
    *_list_statistic_cases(),
    *_list_count_cases(),
    *_list_study_cases(),
    *_list_file_cases(),
]
