"""The printed default analysis of large data, against one robust statsmodels fit."""

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import BenchmarkRow, format_duration, measure_process, time_functions

import bothways as bw

COLUMNS = [f"x{index}" for index in range(9)]
FORMULA = f"y ~ {' + '.join(COLUMNS)}"
PEER_FAMILIES = {"binomial": sm.families.Binomial(), "poisson": sm.families.Poisson()}
VARIANTS = {"": {}, ", `effect=`": {"effect": "x0"}, ", 1,000 clusters": {"cluster": "site"}}


def generate_frame(row_count, family="gaussian"):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, len(COLUMNS)))
    x[:, 0] = x[:, 0] > 0
    eta = x @ np.linspace(0.3, -0.3, len(COLUMNS))
    samplers = {
        "gaussian": rng.normal,
        "binomial": lambda eta: rng.binomial(1, 1 / (1 + np.exp(1 - eta))),
        "poisson": lambda eta: rng.poisson(np.exp(eta)),
    }
    frame = pd.DataFrame(x, columns=COLUMNS)
    return frame.assign(y=samplers[family](eta), site=rng.integers(1000, size=row_count))


def _compare_times(description, run_analysis, peer_name, run_peer, max_ratio):
    seconds, peer_seconds = time_functions({"": run_analysis, "peer": run_peer})[0].values()
    return BenchmarkRow(
        description,
        format_duration(seconds),
        peer_name,
        format_duration(peer_seconds),
        peer_seconds / seconds,
        f"at most {max_ratio}× its time",
        seconds <= max_ratio * peer_seconds,
    )


def _compare_with_statsmodels(row_count, family, variant, max_ratio):
    frame = generate_frame(row_count, family)

    def fit_statsmodels():
        if family == "gaussian":
            return smf.ols(FORMULA, frame).fit(cov_type="HC3").bse
        return smf.glm(FORMULA, frame, family=PEER_FAMILIES[family]).fit(cov_type="HC3").bse

    return _compare_times(
        f"default analysis, {family}, {row_count:,} rows × 10 terms{variant}",
        lambda: str(bw.regress(FORMULA, frame, family=family, **VARIANTS[variant])),
        "one statsmodels fit with HC3",
        fit_statsmodels,
        max_ratio,
    )


def bench_default_analysis():
    for family in "gaussian", *PEER_FAMILIES:
        for variant in VARIANTS:
            yield _compare_with_statsmodels(100_000, family, variant, 25)


def bench_million_rows():
    yield _compare_with_statsmodels(10**6, "gaussian", "", 8)
    seconds, peak_bytes = measure_process(
        "import bothways as bw, harness\n"
        "frame, formula = harness.generate_regression(10**6, 10)[:2]\n"
        "str(bw.regress(formula, frame))"
    )
    yield BenchmarkRow(
        "a million rows × 10 terms, default analysis in a new process",
        f"{format_duration(seconds)}, {peak_bytes / 1e9:.2f} GB",
        target="1.5 GB",
        meets_target=peak_bytes <= 1.5e9,
    )


def bench_ten_million_rows():
    large, small = generate_frame(10**7), generate_frame(10**6)
    yield _compare_times(
        "default analysis, gaussian, 10,000,000 rows × 10 terms",
        lambda: str(bw.regress(FORMULA, large)),
        "1,000,000 rows",
        lambda: str(bw.regress(FORMULA, small)),
        12,
    )
