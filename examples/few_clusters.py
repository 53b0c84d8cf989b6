"""Which test of a cluster-level effect holds its size when clusters are few and unequal?

Run it with `python few_clusters.py [REPS [DRAWS]]`, or with `bothways study`.
"""

import sys

import bothways as bw


def build_study(draws=999):
    # x1 is constant in each cluster, and has no effect.
    return bw.Study(
        bw.scenarios.Clustered(coefficients=(0, 0, 1)),
        ["hc1", "pairs", "robust", "wild", "jackknife"],
        grid={"sizes": ["equal", "unequal"], "cluster_count": [6, 12, 40]},
        draws=draws,
    )


study = build_study()

if __name__ == "__main__":
    reps, *draws = map(int, sys.argv[1:] or [1000])
    results = build_study(*draws).run(reps)
    print("Type I error (%) of 5% tests of x1, with Monte Carlo SEs")
    print(results.build_table("power", term="x1", percent=True, digits=1).to_string())
    results.plot("curve", measure="power", term="x1", facets="sizes").savefig("few_clusters.png")
