"""Intervals for many proportions, and exact studies."""

import math
from functools import partial

import numpy as np
from harness import compare_with_peers, get_limits, make_absolute_check, make_r_peer
from scipy import integrate, optimize, special, stats
from statsmodels.stats.proportion import confint_proportions_2indep, proportion_confint

import bothways as bw

PROBABILITY_GRID = np.arange(1, 1000) / 1000


def generate_counts(size, max_trials, seed=0):
    """Return successes and trials with no zero cell, because some peers reject zero cells."""
    rng = np.random.default_rng(seed)
    n = rng.integers(2, max_trials + 1, size)
    return rng.integers(1, n), n


def compute_exact_coverage(n, method):
    summary = (
        bw.Study(bw.scenarios.Binomial(n), [method], grid={"p": PROBABILITY_GRID}).exact().summary()
    )
    return summary.loc[summary["measure"] == "coverage", "value"].to_numpy()


def compute_dense_coverage(n):
    """Sum every outcome's probability at every p, with the log-gamma terms computed once."""
    y = np.arange(n + 1.0)
    low, high = proportion_confint(y, n, method="wilson")
    log_binomials = special.gammaln(n + 1) - special.gammaln(y + 1) - special.gammaln(n - y + 1)
    return np.array(
        [
            np.exp(log_binomials + y * special.logit(p) + n * np.log1p(-p))
            @ ((low <= p) & (p <= high))
            for p in PROBABILITY_GRID
        ]
    )


def compute_scipy_coverage(n):
    y = np.arange(n + 1.0)
    low, high = proportion_confint(y, n, method="wilson")
    return np.array(
        [stats.binom.pmf(y, n, p) @ ((low <= p) & (p <= high)) for p in PROBABILITY_GRID]
    )


def bench_exact_studies():
    description = "exact `wilson` study, 999 values of p, n = {:,}"
    yield compare_with_peers(
        description.format(1000),
        partial(compute_exact_coverage, 1000, "wilson"),
        {"R binom": make_r_peer("coverage", 1000, "wilson")},
        100,
        make_absolute_check(1e-9),
    )
    dense_peers = {
        "a dense sum of `binom.pmf`": compute_scipy_coverage,
        "a tuned dense NumPy sum, coverage only": compute_dense_coverage,
    }
    for name, peer in dense_peers.items():
        yield compare_with_peers(
            description.format(100_000),
            partial(compute_exact_coverage, 100_000, "wilson"),
            {name: partial(peer, 100_000)},
            30,
            make_absolute_check(1e-8),
        )


def bench_one_proportion():
    y, n = generate_counts(10**6, 1000)
    peer_methods = {
        "clopper_pearson": "beta",
        "jeffreys": "jeffreys",
        "wilson": "wilson",
        "wald": "normal",
        "agresti_coull": "agresti_coull",
    }
    for method, peer_method in peer_methods.items():
        peer = {
            "statsmodels": lambda peer_method=peer_method: np.column_stack(
                proportion_confint(y, n, method=peer_method)
            )
        }
        target = 2 if peer_method in ("beta", "jeffreys") else None
        yield compare_with_peers(
            f"`{method}`, a million counts",
            lambda m=method: get_limits(bw.proportion(y, n, methods=m)),
            peer,
            target,
        )


def _find_roots(function, y, n):
    return [optimize.brentq(function, bound, y / n, xtol=1e-13) for bound in (1e-12, 1 - 1e-12)]


def _compute_mid_p_limits(y, n):
    def compute_residual(p):
        lower_tail = (special.bdtr(y - 1, n, p) + special.bdtr(y, n, p)) / 2
        return min(lower_tail, 1 - lower_tail) - 0.025

    return _find_roots(compute_residual, y, n)


def _compute_likelihood_ratio_limits(y, n):
    return _find_roots(
        lambda p: (
            2 * (y * np.log(y / n / p) + (n - y) * np.log((1 - y / n) / (1 - p)))
            - 3.841458820694124
        ),
        y,
        n,
    )


def _compute_hpd_limits(y, n):
    def compute_limits(tail):
        return special.betaincinv(y + 1, n - y + 1, [tail, tail + 0.95])

    return compute_limits(
        optimize.minimize_scalar(
            lambda tail: np.diff(compute_limits(tail))[0], bounds=(0, 0.05), options={"xatol": 1e-9}
        ).x
    )


def _compute_blaker_limits(y, n):
    """Find roots of the acceptability. They can be inside the hull if the accepted set has gaps."""
    k = np.arange(n + 1)
    log_binomials = special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)

    def compute_residual(p):
        mass = np.exp(log_binomials + k * np.log(p) + (n - k) * np.log1p(-p))
        tails = np.minimum(mass.cumsum(), mass[::-1].cumsum()[::-1])
        return mass[tails <= tails[y] * (1 + 1e-10)].sum() - 0.05

    return _find_roots(compute_residual, y, n)


def bench_root_finding():
    y, n = generate_counts(500, 300)
    for method, peer in {
        "mid_p": _compute_mid_p_limits,
        "likelihood_ratio": _compute_likelihood_ratio_limits,
        "bayes_hpd": _compute_hpd_limits,
        "blaker": _compute_blaker_limits,
    }.items():
        peers_by_name = {
            "a SciPy loop": lambda peer=peer: np.array(list(map(peer, y.tolist(), n.tolist())))
        }
        check_agreement = make_absolute_check(0.02 if peer is _compute_blaker_limits else 1e-6)
        yield compare_with_peers(
            f"`{method}`, 500 counts",
            lambda m=method: get_limits(bw.proportion(y, n, methods=m)),
            peers_by_name,
            2,
            check_agreement,
        )


def _compute_score_limits(y1, n1, y2, n2):
    """Solve Miettinen and Nurminen's cubic; statsmodels fails on some of these tables."""
    total, observed = n1 + n2, y1 / n1 - y2 / n2

    def compute_residual(d):
        b = ((n1 + 2 * n2) * d - total - y1 - y2) / total
        c = ((n2 * d - total - 2 * y2) * d + y1 + y2) / total
        q = b**3 / 27 - b * c / 6 + y2 * d * (1 - d) / total / 2
        r = math.copysign(math.sqrt(b * b / 9 - c / 3), q)
        p2 = 2 * r * math.cos((math.pi + math.acos(min(q / r**3, 1))) / 3) - b / 3
        variance = ((p2 + d) * (1 - p2 - d) / n1 + p2 * (1 - p2) / n2) * total / (total - 1)
        return (observed - d) ** 2 - 3.841458820694124 * variance

    return [optimize.brentq(compute_residual, observed, bound) for bound in (-0.99999, 0.99999)]


def _compute_conditional_limits(y1, n1, y2, n2):
    return stats.contingency.odds_ratio([[y1, n1 - y1], [y2, n2 - y2]]).confidence_interval()


def _compute_posterior_limits(y1, n1, y2, n2):
    def compute_residual(c, quantile_level):
        def evaluate_integrand(u):
            p2 = special.betaincinv(y2 + 1, n2 - y2 + 1, u)
            return special.betainc(y1 + 1, n1 - y1 + 1, min(max(p2 + c, 0), 1))

        return integrate.quad(evaluate_integrand, 0, 1, epsabs=1e-6)[0] - quantile_level

    return [
        optimize.brentq(compute_residual, -1, 1, (quantile_level,), xtol=1e-7)
        for quantile_level in (0.025, 0.975)
    ]


def bench_two_proportions():
    for size in (10, 400):
        yield from _compare_two_proportions(size)


def _compare_two_proportions(size):
    tables = (*generate_counts(size, 300), *generate_counts(size, 300, seed=1))
    cases = {
        "miettinen_nurminen": (
            "difference",
            "a SciPy loop",
            _compute_score_limits,
        ),
        "koopman": (
            "risk_ratio",
            "statsmodels",
            partial(confint_proportions_2indep, method="score", compare="ratio", correction=False),
        ),
        "conditional_exact": ("odds_ratio", "SciPy", _compute_conditional_limits),
        "bayes": ("difference", "a SciPy loop", _compute_posterior_limits),
    }
    for method, (contrast, name, peer) in cases.items():

        def run_bothways(method=method, contrast=contrast):
            return get_limits(bw.two_proportions(*tables, contrast=contrast, methods=method))

        check_agreement = partial(np.allclose, atol=1e-3)
        yield compare_with_peers(
            f"two-sample `{method}`, {size} tables",
            run_bothways,
            {name: lambda peer=peer: np.array(list(map(peer, *tables)))},
            2,
            check_agreement,
        )


def _sum_coverage_over_tables(n1, n2, grid):
    """Analyse every table, and weight each method's hits by the probabilities at each p1 and p2."""
    y1, y2 = np.indices((n1 + 1, n2 + 1)).reshape(2, -1)
    methods = ["miettinen_nurminen", "newcombe", "bayes"]
    limits = get_limits(bw.two_proportions(y1, n1, y2, n2, methods=methods))
    low, high = limits.T.reshape(2, n1 + 1, n2 + 1, -1).transpose(0, 3, 1, 2)
    weights1, weights2 = (stats.binom.pmf(np.arange(n + 1), n, np.c_[grid]) for n in (n1, n2))
    return np.ravel(
        [
            w1 @ ((low <= p1 - p2) & (p1 - p2 <= high)) @ w2
            for p1, w1 in zip(grid, weights1)
            for p2, w2 in zip(grid, weights2)
        ]
    )


def bench_count_stress():
    def run_bothways():
        summary = bw.two_proportions(31, 405, 18, 412).stress().summary()
        return summary.loc[summary["measure"] == "coverage", "value"].to_numpy()

    grid = [0.01, *np.arange(1, 20) / 20, 0.99]
    yield compare_with_peers(
        "`stress()` of 31/405 against 18/412",
        run_bothways,
        {"an analysis of every table": partial(_sum_coverage_over_tables, 405, 412, grid)},
        check_agreement=make_absolute_check(1e-9),
    )
