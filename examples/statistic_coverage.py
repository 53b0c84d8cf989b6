"""The coverage of 95% intervals for four statistics, in samples where the usual intervals fail.

python examples/statistic_coverage.py [replicates]
"""

import sys

import numpy as np
import pandas as pd

import bothways as bw


def generate_exponentials(rng):
    return {"x": rng.exponential(size=20)}


def generate_revenue(rng):
    visits = 1 + rng.poisson(3, 50)
    return {"revenue": visits * rng.exponential(size=50), "visits": visits}


def generate_lognormal_revenue(rng):
    visits = 1 + rng.poisson(3, 50)
    return {"revenue": visits * rng.lognormal(-0.5, size=50), "visits": visits}


def generate_lognormal_groups(rng):
    return {"x": rng.lognormal(size=50), "arm": np.repeat(["A", "B"], 25)}


def generate_unequal_variances(rng):
    x = rng.normal(size=40)
    return {"x": x, "y": np.abs(x) * rng.normal(size=40)}


RATIO = {"statistic": "sum(revenue) / sum(visits)", "truth": 1}
CASES = {
    "the mean of 20 exponentials": (generate_exponentials, {"statistic": "mean(x)", "truth": 1}),
    "a ratio of sums, 50 rows, exponential revenue a visit": (generate_revenue, RATIO),
    "the same, lognormal revenue": (generate_lognormal_revenue, RATIO),
    "a difference of medians, 25 lognormals a group": (
        generate_lognormal_groups,
        {"statistic": "median(x)", "by": "arm", "truth": {"A": 1, "B": 1, "B vs A": 0}},
    ),
    "a correlation of 0 with error SD ∝ abs(x), 40 rows": (
        generate_unequal_variances,
        {"statistic": "cor(x, y)", "truth": 0},
    ),
}


def measure_coverage(scenario, keywords, reps):
    """Return each method's coverage of the last term, in percent."""
    primary = "expanded" if "by" in keywords else "bootstrap_t"
    methods = {"primary": primary} | {
        name: name for name in ("pairs", "pairs_bca", "bayes_bootstrap")
    }
    rows = (
        bw.Study(scenario, methods, **keywords).run(reps).summary().query("measure == 'coverage'")
    )
    return 100 * rows[rows["term"] == rows["term"].iloc[-1]].set_index("method")["value"]


if __name__ == "__main__":
    reps = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
    coverage = {name: measure_coverage(*case, reps) for name, case in CASES.items()}
    print(pd.DataFrame(coverage).T.round(1).to_string())
