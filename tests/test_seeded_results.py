"""Seeded results of every method and scenario stay as pinned, since stored studies depend on them.

After an intended change, `python tests/test_seeded_results.py CASE...` pins those cases again.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import bothways as bw
from bothways.scenarios import Binomial, Linear, Logistic, TwoBinomials

PINNED_PATH = Path(__file__).with_name("seeded_results.json")
COLUMNS = ["estimate", "std_error", "conf_low", "conf_high", "p_value"]
METHODS = {
    "p": "clopper_pearson wilson jeffreys bayes agresti_coull arcsine bayes_hpd blaker bootstrap "
    "likelihood_ratio logit mid_p wald wilson_cc",
    "difference": "miettinen_nurminen newcombe bayes agresti_caffo wald",
    "risk_ratio": "koopman bayes katz",
    "odds_ratio": "conditional_exact bayes woolf",
    "gaussian": "robust ols bayes pairs wild bayes_bootstrap huber bayes_t hc0 hc1 hc2 hc3 "
    "pairs_basic pairs_bca residual",
    "binomial": "firth mle pairs bayes bayes_bootstrap profile robust",
}
METHODS = {kind: names.split() for kind, names in METHODS.items()}


def analyse_regression(formula, family, **options):
    rng = np.random.Generator(np.random.PCG64(1))
    x, z, noise, uniform = rng.random((4, 120))
    data = {"x": 4 * x, "z": z, "site": np.arange(120) % 17, "trials": np.full(120, 6)}
    data |= {"y": x - z + (noise - 0.5) * (1 + x), "event": uniform < 0.25 + x / 2}
    data |= {"events": np.floor(3 * x + 4 * noise)}
    return bw.regress(
        formula, data, family=family, methods=METHODS[family], draws=499, rng=3, **options
    ).table


def analyse_two_proportions(contrast):
    return bw.two_proportions(31, 405, 18, 412, contrast=contrast, methods=METHODS[contrast]).table


def run_study(scenario, methods):
    return bw.Study(scenario, methods, draws=199, seed=5).run(1, workers=1).estimates


CASES = {
    "proportion": lambda: bw.proportion(3, 25, methods=METHODS["p"]).table,
    "linear": partial(analyse_regression, "y ~ x + z", "gaussian"),
    "linear_clusters": partial(analyse_regression, "y ~ x", "gaussian", cluster="site"),
    "linear_prior": partial(analyse_regression, "y ~ x", "gaussian", prior={"x": (0, 0.1)}),
    "logistic": partial(analyse_regression, "event ~ x + z", "binomial"),
    "logistic_clusters": partial(analyse_regression, "event ~ x", "binomial", cluster="site"),
    "logistic_trials": partial(analyse_regression, "events / trials ~ x", "binomial"),
    "study_binomial": partial(run_study, Binomial(40, 0.3), METHODS["p"]),
    "study_two_binomials": partial(run_study, TwoBinomials(), METHODS["difference"]),
    "study_linear": partial(run_study, Linear(40), METHODS["gaussian"]),
    "study_lognormal": partial(run_study, Linear(40, predictors="lognormal"), ["robust"]),
    "study_logistic": partial(run_study, Logistic(150), METHODS["binomial"]),
}
CASES |= {
    contrast: partial(analyse_two_proportions, contrast)
    for contrast in ("difference", "risk_ratio", "odds_ratio")
}
CASES |= {
    f"study_{errors}": partial(run_study, Linear(40, errors=errors), ["ols"])
    for errors in ("t4", "skewed", "contaminated", "hetero")
}


def compute_rows(case):
    table = CASES[case]()
    return {
        f"{case} {method} {term}": [None if np.isnan(v) else float(f"{v:.8g}") for v in values]
        for method, term, *values in table[["method", "term", *COLUMNS]].itertuples(index=False)
    }


@pytest.mark.parametrize("case", CASES)
def test_seeded_results_match_the_pinned_values(case):
    pinned, actual = json.loads(PINNED_PATH.read_text()), compute_rows(case)
    assert actual.keys() == {name for name in pinned if name.split()[0] == case}
    for name, values in actual.items():
        expected, values = np.array([pinned[name], values], float)
        # The float32 kernels' last digits depend on the CPU.
        tolerance = np.append(np.full(4, 1e-4 * (expected[3] - expected[2])), 1e-4)
        assert np.isclose(values, expected, rtol=0, atol=tolerance, equal_nan=True).all(), name


if __name__ == "__main__":
    rows = json.loads(PINNED_PATH.read_text()) if sys.argv[1:] else {}
    for case_name in sys.argv[1:] or CASES:
        rows |= compute_rows(case_name)
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in rows.items())
    PINNED_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
