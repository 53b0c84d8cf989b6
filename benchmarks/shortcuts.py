"""Compare each large-data shortcut with the full computation that it replaces.

    python benchmarks/shortcuts.py           every shortcut, in about three CPU minutes
    python benchmarks/shortcuts.py wild      those whose name contains an argument

Each design is hard for a shortcut in one way. The limits are compared at the default 9,999 draws,
in units of the two reported `mc_error`s combined. Coverage and width are compared on more data
sets, with fewer draws. A data set counts only if the shortcut was used, so that its limits differ.
"""

import sys
from contextlib import ExitStack
from functools import partial
from unittest import mock

import numpy as np
import pandas as pd
from scipy import special

import bothways as bw
from bothways.models.statistics import row_fit
from bothways.numerics import buckets, refits
from bothways.numerics.expansions import plans, posterior

ROW_COUNT = 8000
LIMIT_DATASETS, COVERAGE_DATASETS, COVERAGE_DRAWS = 2, 25, 399
FULL_COMPUTATION = [
    (buckets, "_MIN_REDUCTION"),
    (plans, "MIN_EXPANDED_ROWS"),
    (posterior, "MIN_EXPANDED_ROWS"),
    (row_fit, "MIN_LINEARIZED_UNITS"),
]


def generate_regression(rng, design, family):
    """Return the data, and the true slopes. `arm` has no effect, on any scale."""
    n, slope = ROW_COUNT, {"near separation": 8, "high leverage": 0.02}.get(design, 0.4)
    x = rng.lognormal(0, 1.5, n) if design == "high leverage" else rng.normal(size=n)
    arm = np.arange(n) < (25 if design == "rare level" else n // 2)
    site = rng.integers(20, size=n)
    eta = slope * x + (0.5 * rng.normal(size=20)[site] if design == "20 clusters" else 0)
    if family == "binomial":
        y = rng.binomial(1, special.expit(eta - (3.5 if design == "sparse outcome" else 0.5)))
    elif family != "gaussian":
        mean = np.exp(eta - 3 * (design == "sparse outcome"))
        is_mixed = family == "negative_binomial" or design == "sparse outcome"
        y = rng.poisson(mean * (rng.gamma(1, 1, n) if is_mixed else 1))
    elif design == "sparse outcome":
        y, slope = rng.lognormal(0, 1.5, n) * (rng.random(n) < 0.03), 0
    else:
        y = eta + rng.standard_t(4, n) * (np.sqrt(1 + x) if design == "high leverage" else 1)
    return pd.DataFrame({"y": y, "x": x, "arm": 1 * arm, "site": site}), {"x": slope, "arm": 0}


def prepare_regression(rng, design, family="gaussian", **options):
    """Return a function that runs the analysis, and the true values of its reported terms."""
    frame, truth = generate_regression(rng, design, family)
    options |= {"cluster": "site"} if design == "20 clusters" else {}
    options |= {} if "effect" in options else {"terms": list(truth)}
    analyze = partial(bw.regress, "y ~ x + arm", frame, family=family, **options)
    return analyze, [0] if "effect" in options else list(truth.values())


def prepare_statistic(rng, statistic):
    """Both groups have one distribution, so the true difference is 0."""
    n = 24_000
    frame = pd.DataFrame({"x": rng.lognormal(0, 1.5, n), "arm": np.arange(n) % 2})
    frame["y"] = frame["x"] * (rng.random(n) < 0.03)
    return partial(bw.estimate_statistic, statistic, frame, by="arm"), [0]


def list_cases(method, designs, **options):
    return [(method, partial(prepare_regression, design=each, **options)) for each in designs]


LINEAR = ["sparse outcome", "rare level", "high leverage"]
LOGISTIC = [*LINEAR, "near separation"]
SHORTCUTS = {
    "linear `pairs`, `bayes_bootstrap`": [
        *list_cases("pairs", LINEAR),
        *list_cases("bayes_bootstrap", LINEAR),
    ],
    "`wild`": list_cases("wild", LINEAR),
    "`bayes_t`": list_cases("bayes_t", LINEAR[1:]),
    "logistic refits": [
        *list_cases("pairs", LOGISTIC, family="binomial"),
        *list_cases("bayes_bootstrap", LOGISTIC[1:2], family="binomial"),
    ],
    "count refits": [
        *list_cases("pairs", ["sparse outcome", "20 clusters"], family="poisson"),
        *list_cases("bayes_bootstrap", ["rare level"], family="negative_binomial"),
    ],
    "logistic and count `bayes`": [
        *list_cases("bayes", LOGISTIC, family="binomial"),
        *list_cases("bayes", ["high leverage"], family="poisson"),
    ],
    "`effect=`": [
        *list_cases("pairs", LOGISTIC[::3], family="binomial", effect="arm"),
        *list_cases("bayes", LOGISTIC[:2], family="binomial", effect="arm"),
    ],
    "`estimate_statistic`": [
        ("pairs", partial(prepare_statistic, statistic=statistic))
        for statistic in ("mean(y)", "median(x) / mean(x)")
    ],
}


def compare_dataset(method, prepare, seed, draws):
    """Return a row for each term with finite limits that the shortcut changes."""
    analyze, truth = prepare(np.random.default_rng(seed))
    run_analysis = partial(analyze, methods=[method], draws=draws, rng=seed)
    shortcut = run_analysis().table.tail(len(truth))
    with ExitStack() as stack:
        for module, name in FULL_COMPUTATION:
            stack.enter_context(mock.patch.object(module, name, np.inf))
        full = run_analysis().table.tail(len(truth))
    low, high = (np.stack([shortcut[name], full[name]]) for name in ("conf_low", "conf_high"))
    error, covers = (
        np.hypot(shortcut["mc_error"], full["mc_error"]),
        (low <= truth) & (truth <= high),
    )
    columns = {
        "low_z": (low[0] - low[1]) / error,
        "high_z": (high[0] - high[1]) / error,
        "width_change": np.log((high[0] - low[0]) / (high[1] - low[1])),
        "covers": covers[0],
        "full_covers": covers[1],
    }
    return pd.DataFrame(columns)[np.isfinite(low + high).all(axis=0) & (low[0] != low[1])]


def compare_cases(cases, seeds, draws):
    return pd.concat(
        compare_dataset(method, prepare, 1000 * index + seed, draws)
        for index, (method, prepare) in enumerate(cases)
        for seed in seeds
    )


def main(filters):
    print("| shortcut | limits | RMS z | max z | intervals | width, % | coverage, % | full, % |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    refits._MAX_PERMUTED_UNITS = 0  # so few rows would not need buckets
    for name, cases in SHORTCUTS.items():
        if filters and not any(text in name for text in filters):
            continue
        limits = compare_cases(cases, range(LIMIT_DATASETS), 9999)
        z = limits[["low_z", "high_z"]].to_numpy()
        seeds = range(LIMIT_DATASETS, LIMIT_DATASETS + COVERAGE_DATASETS)
        intervals = 100 * compare_cases(cases, seeds, COVERAGE_DRAWS)
        means, width_se = intervals.mean(), intervals["width_change"].sem()
        print(
            f"| {name} | {z.size} | {np.sqrt(np.mean(z**2)):.2f} | {np.abs(z).max():.1f} "
            f"| {len(intervals)} | {means['width_change']:+.1f} ± {width_se:.1f} "
            f"| {means['covers']:.1f} | {means['full_covers']:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    with np.errstate(invalid="ignore"):  # a separated resample can make a limit infinite
        main(sys.argv[1:])
