"""Compare a flat-prior posterior with the pairs bootstrap, with and without constant variance.

The figure repeats the experiment of the blog post "Bayesian vs. Frequentist in Practice".
Run it with `python bayes_vs_bootstrap.py [REPS [DRAWS]]`, or with `bothways study`.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import bothways as bw

TRUTH = {"Intercept": 2, "x1": 2, "x2": 4}


def build_study(draws=999):
    return bw.Study(
        bw.scenarios.Linear(),
        ["bayes", "pairs", "bayes_bootstrap", "robust", "wild"],
        grid=[
            {"errors": "normal", "n": 100, "predictors": "normal"},
            {"errors": "t4", "n": 100, "predictors": "normal"},
            {"errors": "hetero", "n": 100, "predictors": "normal"},
            {"errors": "hetero", "n": 15, "predictors": "normal"},
            {"errors": "hetero", "n": 100, "predictors": "lognormal"},
        ],
        draws=draws,
    )


def draw_single_datasets(n=100):
    """Draw each coefficient's posterior over its bootstrap histogram, for both error laws."""
    rng = np.random.default_rng(0)
    x1, x2 = rng.normal(0, 3, n), rng.normal(0, 1, n)
    laws = {"normal": (rng.normal(size=n), "#0072B2"), "t(4)": (rng.standard_t(4, n), "#D55E00")}
    figure = Figure((9, 3.4), layout="constrained")
    panels = dict(zip(TRUTH, figure.subplots(1, 3)))
    for law, (errors, colour) in laws.items():
        data = {"x1": x1, "x2": x2, "y": 2 + 2 * x1 + 4 * x2 + errors}
        result = bw.regress("y ~ x1 + x2", data, methods=["ols", "pairs"], draws=4999, rng=0)
        for row in result.table.query("method == 'ols'").itertuples():
            # The flat-prior posterior is exactly this t distribution.
            posterior = stats.t(n - len(TRUTH), row.estimate, row.std_error)
            x, axes = np.linspace(*posterior.interval(0.9998), 200), panels[row.term]
            axes.plot(x, posterior.pdf(x), color=colour, label=f"posterior, {law} errors")
            histogram = np.histogram(result.draws("pairs")[row.term], 35, density=True)
            axes.stairs(*histogram, fill=True, color=colour, alpha=0.3, label=f"bootstrap, {law}")
    for term, axes in panels.items():
        axes.axvline(TRUTH[term], color="black", label="truth")
        axes.set(xlabel=term, yticks=[])
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, fontsize=9
    )
    return figure


study = build_study()

if __name__ == "__main__":
    reps, *draws = map(int, sys.argv[1:] or [2000])
    results = build_study(*draws).run(reps)
    print("Coverage (%) of the x1 slope's 95% interval, with Monte Carlo SEs")
    print(results.build_table("coverage", term="x1", percent=True, digits=1).to_string())
    draw_single_datasets().savefig("bayes_vs_bootstrap.png")
