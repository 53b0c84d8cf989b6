"""`estimate_statistic` against `scipy.stats.bootstrap`, vectorized and batched."""

import time

import numpy as np
import pandas as pd
from harness import TimedResult, compare_with_peers, get_limits, make_limits_check
from scipy import stats

import bothways as bw

DRAWS = 9999


def bootstrap_with_scipy(arrays, statistic, draws=DRAWS):
    batch = max(2**18 // len(arrays[0]), 1)
    return stats.bootstrap(
        arrays, statistic, n_resamples=draws, batch=batch, paired=True, method="percentile", rng=0
    )


def bench_one_sample():
    data = {"x": np.random.default_rng(0).lognormal(size=20_000)}
    for statistic, method, target in ((np.mean, "bootstrap_t", 20), (np.median, "pairs", 200)):
        text = f"{statistic.__name__}(x)"
        yield compare_with_peers(
            f"`{method}` for `{text}` (20,000, {DRAWS:,})",
            lambda text=text, method=method: get_limits(
                bw.estimate_statistic(text, data, methods=method, rng=0)
            ),
            {
                "SciPy": lambda statistic=statistic: np.array(
                    [bootstrap_with_scipy([data["x"]], statistic).confidence_interval]
                )
            },
            target,
            make_limits_check(DRAWS),
        )


def bench_ratio_of_sums():
    """SciPy's time is linear in the draws, so it is measured for a 33rd of them."""
    rng, n, peer_draws = np.random.default_rng(0), 1_000_000, DRAWS // 33
    sessions = 1 + rng.poisson(2, n)
    revenue = rng.lognormal(size=n) * rng.binomial(sessions, 0.1)
    data = pd.DataFrame(
        {"revenue": revenue, "sessions": sessions, "arm": rng.choice(["A", "B"], n)}
    )
    groups = [
        group[["revenue", "sessions"]].to_numpy().T.copy() for _, group in data.groupby("arm")
    ]

    def run_scipy():
        start_time = time.perf_counter()
        first, second = (
            bootstrap_with_scipy(
                list(arrays), lambda x, y, axis: x.sum(axis) / y.sum(axis), peer_draws
            ).bootstrap_distribution
            for arrays in groups
        )
        limits = np.quantile(second - rng.permutation(first), [[0.025, 0.975]])
        return TimedResult((time.perf_counter() - start_time) * DRAWS / peer_draws, limits)

    yield compare_with_peers(
        f"default analysis of a ratio of sums in two groups (1,000,000, {DRAWS:,})",
        lambda: get_limits(
            bw.estimate_statistic("sum(revenue) / sum(sessions)", data, by="arm", rng=0)
        )[-1:],
        {"SciPy, one interval": run_scipy},
        100,
        make_limits_check(peer_draws),
    )
