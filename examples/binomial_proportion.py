"""Is y/n or the posterior mean (y + 1)/(n + 2) the better estimate of a proportion?

This repeats the experiment of Olubusoye and Osowole, and adds the exact values.
Run it with `python binomial_proportion.py [REPS]`, or with `bothways study`.
"""

import sys

import numpy as np
from scipy.optimize import brentq

import bothways as bw


def build_study(p):
    methods = {"y/n": "wald", "(y+1)/(n+2)": "bayes"}
    return bw.Study(bw.scenarios.Binomial(n=10), methods, grid={"p": p})


def compute_mse_difference(p):
    """Return the exact MSE of the posterior mean minus that of y/n, at proportion `p`."""
    return build_study([p]).exact().differences(measures="mse")["value"].item()


study = build_study(np.arange(1, 10) / 10)

if __name__ == "__main__":
    reps = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    simulated, exact = study.run(reps), study.exact()
    for measures in (["mean", "bias"], ["variance", "mse"]):
        print(f"n = 10, {reps:,} samples, with Monte Carlo SEs")
        print(simulated.build_table(measures, digits=4).to_string(), end="\n\n")
    print("n = 10, exact")
    print(exact.build_table(["bias", "variance", "mse"], digits=4).to_string())

    low, high = (brentq(compute_mse_difference, *bounds) for bounds in ((0, 0.5), (0.5, 1)))
    conclusion = f"The posterior mean has the lower MSE for p from {low:.3f} to {high:.3f}"
    print(f"\n{conclusion}.")
    figure = simulated.plot("curve", measure="mse")
    figure.axes[0].axvspan(low, high, color="0.94", zorder=0)
    figure.axes[0].set_title(f"{conclusion} (shaded)", size=10)
    figure.savefig("binomial_proportion.png")
