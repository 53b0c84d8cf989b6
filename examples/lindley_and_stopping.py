"""Two cases in which the schools disagree: Lindley's paradox, and optional stopping.

The data are normal with SD 1. The null is a mean of 0, and the Bayes factor's prior is N(0, 1).
Run it with `python`, or the stopping study alone: `bothways study lindley_and_stopping.py`.
"""

import numpy as np
from scipy import special

import bothways as bw

ALPHA = 0.05
LOOK_INTERVAL = 10  # observations between looks at the data


def compute_p_value(z):
    return 2 * special.ndtr(-np.abs(z))


def compute_bayes_factor(z, n):
    """Return BF10 for a mean that is `z` standard errors from 0."""
    return np.exp(z**2 / 2 * n / (n + 1)) / np.sqrt(n + 1)


def generate_small_effect(rng, n):
    """Return a sample mean whose true value is 2.5 standard errors, so power is constant in n."""
    return rng.normal(2.5, 1) / np.sqrt(n)


def compare_schools(mean, n):
    z = mean * np.sqrt(n)
    return {"estimate": mean, "std_error": n**-0.5, "bayes_factor": compute_bayes_factor(z, n)}


lindley_study = bw.Study(
    generate_small_effect,
    [compare_schools],
    grid={"n": [10, 100, 1000, 10_000, 1_000_000]},
    truth=lambda n: 2.5 / np.sqrt(n),
)


def generate_looks(rng, looks):
    """Return n and z at each look at data that have no effect."""
    n = LOOK_INTERVAL * np.arange(1, looks + 1)
    return n, rng.normal(0, np.sqrt(LOOK_INTERVAL), looks).cumsum() / np.sqrt(n)


def build_stopping_method(compute_statistic):
    """Return a method that stops and rejects at the first look whose statistic is below ALPHA."""

    def stop_early(data):
        n, z = data
        statistics = np.minimum(compute_statistic(z, n), 1)
        index = np.argmax(statistics < ALPHA) if (statistics < ALPHA).any() else -1
        return {"estimate": z[index] / np.sqrt(n[index]), "p_value": statistics[index]}

    return stop_early


STOPPING_RULES = {
    "p < 0.05": lambda z, n: compute_p_value(z),
    "95% posterior excludes 0": lambda z, n: compute_p_value(z * np.sqrt(n / (n + 1))),
    "Bayes factor > 20": lambda z, n: 1 / compute_bayes_factor(z, n),
}
study = bw.Study(
    generate_looks,
    {name: build_stopping_method(rule) for name, rule in STOPPING_RULES.items()},
    grid={"looks": [1, 3, 10, 30, 100]},
    truth=0,
)


def main():
    significant = lindley_study.run(2000).estimates.eval("is_significant = p_value < @ALPHA")
    significant["favours_null"] = (
        significant["bayes_factor"].lt(1).where(significant["is_significant"])
    )
    shares = significant.groupby("n")[["is_significant", "favours_null"]].mean().astype(float)
    shares.columns = ["p < 0.05", "of those, BF10 < 1"]
    print(f"Lindley's paradox: an effect of 2.5 standard errors\n{shares.round(2)}\n")

    results = study.run(2000)
    rates = results.summary().query("measure == 'power'")
    table = rates.pivot(index="looks", columns="method", values="value")[list(STOPPING_RULES)]
    print(f"Optional stopping: the share of false findings\n{table.round(3)}\n")
    print("A posterior interval is as exposed as p is. A Bayes factor of 20 errs at most 1 in 20.")
    results.plot("curve", measure="power").savefig("optional_stopping.png", dpi=150)
    print("Saved optional_stopping.png")


if __name__ == "__main__":
    main()
