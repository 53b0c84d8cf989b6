"""Credible intervals are calibrated over the prior that generates the truth, and not over others.

Run it with `python calibration.py [REPS]`, or with `bothways study`.
"""

import sys

import bothways as bw


def generate(rng):
    p = rng.beta(2, 8)
    return bw.Sample({"successes": rng.binomial(20, p), "trials": 20}, truth=p)


study = bw.Study(
    generate,
    {
        "right prior: Beta(2, 8)": bw.methods.Bayes(prior=(2, 8)),
        "wrong prior: Beta(5, 5)": bw.methods.Bayes(prior=(5, 5)),
    },
    level=[0.1, 0.3, 0.5, 0.7, 0.9],
)

if __name__ == "__main__":
    results = study.run(int(sys.argv[1]) if len(sys.argv) > 1 else 5000)
    print("Coverage (%) of credible intervals, with Monte Carlo SEs")
    print(results.build_table("coverage", rows="level", percent=True, digits=1).to_string())
    results.plot("rank").savefig("calibration.png")
