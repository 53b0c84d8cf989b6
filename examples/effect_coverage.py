"""Measure the coverage of average effects, and the size of the joint test, for docs/effects.md.

Usage: python effect_coverage.py [REPLICATES]
"""

import sys
from functools import partial

import numpy as np
from scipy import special, stats

import bothways as bw

# By family: the mean response, in which the effect of arm varies strongly with x.
MEANS = {
    "gaussian": lambda arm, x: x + arm * (1 + 4 * x),
    "binomial": lambda arm, x: special.expit(-0.5 - x + arm * (0.5 + 2.5 * x)),
    "poisson": lambda arm, x: np.exp(0.3 + 0.2 * x + arm * (0.3 + 0.4 * x)),
}
EFFECTS = [
    ("gaussian", "difference"),
    ("binomial", "difference"),
    ("binomial", "ratio"),
    ("poisson", "difference"),
    ("poisson", "ratio"),
]
GROUP_DESIGNS = [((30, 30, 30), (1, 2, 4)), ((10, 20, 40), (3, 2, 1))]  # sizes and error SDs


def generate_trial(rng, family, n=200):
    x, arm = rng.normal(size=n), (rng.random(n) < 0.5) * 1.0
    mean = MEANS[family](arm, x)
    if family == "gaussian":
        y = rng.normal(mean, 1 + arm)
    elif family == "binomial":
        y = rng.binomial(1, mean)
    else:
        y = rng.poisson(mean * rng.gamma(2, 0.5, n))
    return {"x": x, "arm": arm, "y": y}


def measure_coverage(family, contrast, replicate_count):
    population = stats.norm.ppf((np.arange(10**6) + 0.5) / 10**6)
    treated, control = (MEANS[family](arm, population).mean() for arm in (1, 0))
    study = bw.Study(
        partial(generate_trial, family=family),
        ["jackknife"],
        formula="y ~ arm * x",
        family=family,
        effect="arm",
        contrast=contrast,
        truth=treated / control if contrast == "ratio" else treated - control,
    )
    return study.run(replicate_count).summary().query("measure == 'coverage'")["value"].item()


def measure_rejection_rates(sizes, sds, replicate_count):
    rng, group, rejections = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes), 0
    for _ in range(replicate_count):
        data = {
            "g": group,
            "x": rng.normal(size=len(group)),
            "y": rng.normal(0, np.take(sds, group)),
        }
        tests = bw.regress("y ~ C(g) + x", data, terms="g", methods="ols").tests
        rejections += tests.set_index("method")["p_value"] < 0.05
    return (rejections / replicate_count).to_dict()


if __name__ == "__main__":
    replicate_count = int(sys.argv[1]) if len(sys.argv) > 1 else 3000
    for family, contrast in EFFECTS:
        print(f"{family} {contrast}: {measure_coverage(family, contrast, replicate_count):.1%}")
    for sizes, sds in GROUP_DESIGNS:
        print(f"sizes {sizes}, SDs {sds}: {measure_rejection_rates(sizes, sds, replicate_count)}")
