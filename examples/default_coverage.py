"""Measure the coverage of every family's default methods, for the table in docs/coverage.md.

Usage: python default_coverage.py [REPLICATES]
"""

import sys
from functools import partial

import numpy as np

import bothways as bw
from bothways.scenarios import Clustered, Linear, Logistic, Poisson

SKEWED = {"predictors": "lognormal", "errors": "hetero"}
COMMON = ["jackknife", "robust", "pairs", "bayes", "bayes_bootstrap"]


def generate_from_prior(rng, prior_sd):
    """Draw the slope from its prior, with a lognormal x and an error SD equal to x."""
    slope, x = rng.normal(0, prior_sd), rng.lognormal(size=60)
    return bw.Sample({"x1": x, "y": x * (slope + rng.normal(size=60))}, truth={"x1": slope})


def generate_overdispersed_counts(rng):
    x = rng.normal(size=100)
    return {"x1": x, "y": rng.poisson(rng.exponential(np.exp(0.5 + 0.3 * x)))}


# By title: the methods, the keywords of `Study`, and the scenarios by their descriptions.
TABLES = {
    "Linear": (
        [*COMMON, "ols", "wild", "huber", "bayes_t"],
        {},
        {
            "100 rows, normal errors": Linear(),
            "30 rows, skewed design": Linear(30, **SKEWED),
            "12 equal clusters": Clustered(12),
            "30 unequal clusters": Clustered(30, sizes="unequal"),
            "30 unequal clusters, skewed design": Clustered(30, sizes="unequal", **SKEWED),
            "12 unequal clusters, skewed design": Clustered(12, sizes="unequal", **SKEWED),
        },
    ),
    "Linear, with the truth drawn from the prior": (
        ["jackknife", "bayes", "bayes_robust"],
        {"formula": "y ~ x1"},
        {
            f"60 rows, skewed design, prior SD {sd}": partial(generate_from_prior, prior_sd=sd)
            for sd in (0.25, 0.5, 1, 2)
        },
    ),
    "Random intercept": (
        [*COMMON, "reml", "kenward_roger"],
        {},
        {
            "12 unequal groups": Clustered(12, sizes="unequal", model="random_intercept"),
            "30 groups, skewed design": Clustered(30, model="random_intercept", **SKEWED),
        },
    ),
    "Logistic": (
        ["firth", "mle", "pairs", "bayes", "bayes_bootstrap"],
        {},
        {"50 rows": Logistic(50), "200 rows": Logistic(200)},
    ),
    "Poisson": (
        [*COMMON, "mle", "quasi"],
        {},
        {"100 rows": Poisson(), "500 rows, θ = 1": Poisson(500, theta=1)},
    ),
    "Negative binomial": (
        [*COMMON, "mle"],
        {"formula": "y ~ x1", "family": "negative_binomial", "truth": {"x1": 0.3}},
        {"100 rows, θ = 1": generate_overdispersed_counts},
    ),
}


def measure_coverage(scenario, methods, keywords, replicate_count):
    """Return each method's coverage of the coefficient of x1, in percent."""
    if isinstance(scenario, partial):
        keywords = keywords | {"prior": {"x1": (0, scenario.keywords["prior_sd"])}}
    if scenario is generate_overdispersed_counts:  # each resample re-estimates θ
        replicate_count //= 5
    results = bw.Study(scenario, methods, draws=499, **keywords).run(replicate_count)
    rows = results.summary().query("term == 'x1' and measure == 'coverage'")
    return 100 * rows.set_index("method").loc[methods, "value"]


def print_tables(replicate_count):
    for title, (methods, keywords, scenarios) in TABLES.items():
        print(f"\n## {title}\n\n| design | {' | '.join(f'`{name}`' for name in methods)} |")
        print("|---|" + "--:|" * len(methods))
        for description, scenario in scenarios.items():
            coverage = measure_coverage(scenario, methods, keywords, replicate_count)
            print(f"| {description} | {' | '.join(f'{value:.1f}' for value in coverage)} |")


if __name__ == "__main__":
    print_tables(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000)
