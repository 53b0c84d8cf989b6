"""Regression methods other than the posterior samplers."""

from functools import partial

import numpy as np
import numpy_peers as peers
import pandas as pd
import statsmodels.api as sm
from harness import (
    BenchmarkRow,
    compare_with_peers,
    generate_grouped_regression,
    generate_regression,
    get_limits,
    make_absolute_check,
    make_limits_check,
    make_r_peer,
)
from peer_environment import call_isolated_peer
lazy from arch.bootstrap import IIDBootstrap

import bothways as bw

PAIRS_SHAPES = [
    (100, 3, 99_999),
    (1000, 10, 9999),
    (10_000, 20, 999),
    (200_000, 10, 200),
    (2000, 60, 999),
]
SHAPES = [(100, 3, 9999), (20_000, 15, 999)]


def make_bothways_runner(formula, frame, method, draws=9999, **options):
    return lambda: get_limits(
        bw.regress(formula, frame, methods=[method], draws=draws, rng=0, **options)
    )


def _compare_pairs(row_count, term_count, draws, target, dummies=False):
    frame, formula, x, y = generate_regression(row_count, term_count, dummies=dummies)
    peers_by_name = {
        "NumPy": partial(peers.compute_pairs_limits, x, y, draws),
        "SciPy": partial(peers.compute_scipy_pairs_limits, x, y, draws),
    }
    description = f"`pairs` ({row_count:,}, {term_count}{' dummies' * dummies}, {draws:,})"
    return compare_with_peers(
        description,
        make_bothways_runner(formula, frame, "pairs", draws),
        peers_by_name,
        target,
        make_limits_check(draws),
    )


def bench_pairs():
    ratios = []
    for shape in PAIRS_SHAPES:
        yield (row := _compare_pairs(*shape, target=3))
        ratios.append(row.ratio)
    geometric_mean = np.exp(np.log(ratios).mean())
    yield BenchmarkRow(
        "`pairs`, geometric mean of those five",
        "",
        ratio=geometric_mean,
        target="12×",
        meets_target=geometric_mean >= 12,
    )


def bench_untuned_shapes():
    yield _compare_pairs(3000, 200, 499, target=2)
    yield _compare_pairs(3000, 80, 999, target=2, dummies=True)
    frame, formula, x, y = generate_regression(1000, 10)

    def run_arch():
        def fit_ols(x, y):
            return np.linalg.solve(x.T @ x, x.T @ y)

        return IIDBootstrap(x, y, seed=0).conf_int(fit_ols, 9999, "percentile").T

    for name, peer in {"arch": run_arch, "R boot": make_r_peer("boot", 9999, frame=frame)}.items():
        yield compare_with_peers(
            "`pairs` (1,000, 10, 9,999)",
            make_bothways_runner(formula, frame, "pairs"),
            {name: peer},
            check_agreement=lambda a, b: make_limits_check(9999)(a, b.reshape(-1, 2)),
        )


def bench_other_bootstraps():
    for row_count, term_count, draws in SHAPES:
        frame, formula, x, y = generate_regression(row_count, term_count)
        for method, function in {
            "pairs_basic": peers.compute_basic_limits,
            "pairs_bca": peers.compute_bca_limits,
            "bayes_bootstrap": peers.compute_bayes_bootstrap_limits,
            "residual": peers.compute_residual_limits,
        }.items():
            peer = {"NumPy": partial(function, x, y, draws)}
            description = f"`{method}` ({row_count:,}, {term_count}, {draws:,})"
            yield compare_with_peers(
                description,
                make_bothways_runner(formula, frame, method, draws),
                peer,
                2,
                make_limits_check(draws),
            )


def bench_wild():
    """bothways returns each term's interval and p-value; wildboottest only the p-value."""
    for row_count, term_count, cluster_count in [(600, 5, 50), (20_000, 10, 300), (500, 4, None)]:
        frame, formula, x, y = generate_regression(row_count, term_count)
        cluster_codes = None
        if cluster_count:  # with very unequal sizes
            probabilities = np.random.default_rng(0).dirichlet(np.ones(cluster_count))
            cluster_codes = np.append(
                np.arange(cluster_count),
                np.random.default_rng(0).choice(
                    cluster_count, row_count - cluster_count, p=probabilities
                ),
            )
        frame = frame.assign(g=cluster_codes)

        def compute_p_values(frame=frame, formula=formula, cluster_count=cluster_count):
            return (
                bw.regress(formula, frame, methods="wild", cluster=cluster_count and "g", rng=0)
                .table["p_value"]
                .to_numpy()
            )

        run_peer = partial(call_isolated_peer, "wildboottest", x, y, cluster_codes, 9999)
        suffix = f", {cluster_count} uneven clusters" if cluster_count else ""
        description = f"`wild` ({row_count:,}, {term_count}, 9,999){suffix}"
        yield compare_with_peers(
            description,
            compute_p_values,
            {"wildboottest": run_peer},
            2,
            lambda a, b: np.abs(a - b).max() < 0.04,
        )


def bench_logistic_bootstraps():
    for row_count, term_count in [(100, 3), (2000, 10)]:
        frame, formula, x, y = generate_regression(row_count, term_count, "binomial")
        initial_coefficients, rng = sm.Logit(y, x).fit(disp=0).params, np.random.default_rng(0)

        def run_pairs_loop(x=x, y=y, initial_coefficients=initial_coefficients, rng=rng):
            row_indices = rng.integers(0, len(y), (999, len(y)))
            fits = [
                sm.Logit(y[i], x[i], check_rank=False)
                .fit(initial_coefficients, disp=0, skip_hessian=True)
                .params
                for i in row_indices
            ]
            return np.quantile(fits, peers.QUANTILE_LEVELS, axis=0).T

        def run_weighted_loop(x=x, y=y, initial_coefficients=initial_coefficients, rng=rng):
            weights = rng.exponential(size=(999, len(y)))
            fits = [
                sm.GLM(y, x, sm.families.Binomial(), var_weights=w).fit(initial_coefficients).params
                for w in weights
            ]
            return np.quantile(fits, peers.QUANTILE_LEVELS, axis=0).T

        for method, peer in {"pairs": run_pairs_loop, "bayes_bootstrap": run_weighted_loop}.items():
            description = f"logistic `{method}` ({row_count:,}, {term_count}, 999)"
            run_bothways = make_bothways_runner(formula, frame, method, 999, family="binomial")
            yield compare_with_peers(
                description,
                run_bothways,
                {"a statsmodels loop": peer},
                10 if peer is run_pairs_loop else 2,
                make_limits_check(999),
            )


def bench_poisson_pairs():
    frame, formula, x, y = generate_regression(2000, 10, "poisson")
    initial_coefficients, rng = sm.Poisson(y, x).fit(disp=0).params, np.random.default_rng(0)

    def run_pairs_loop():
        fits = [
            sm.Poisson(y[i], x[i], check_rank=False)
            .fit(initial_coefficients, disp=0, skip_hessian=True)
            .params
            for i in rng.integers(0, len(y), (999, len(y)))
        ]
        return np.quantile(fits, peers.QUANTILE_LEVELS, axis=0).T

    yield compare_with_peers(
        "Poisson `pairs` (2,000, 10, 999)",
        make_bothways_runner(formula, frame, "pairs", 999, family="poisson"),
        {"a statsmodels loop": run_pairs_loop},
        10,
        make_limits_check(999),
    )


def bench_iterative():
    for row_count, term_count in [(100, 3), (50_000, 15)]:
        frame, formula, x, y = generate_regression(row_count, term_count)
        peer = {"statsmodels": lambda x=x, y=y: sm.RLM(y, x).fit(conv="coefs").conf_int()}
        yield compare_with_peers(
            f"`huber` ({row_count:,}, {term_count})",
            make_bothways_runner(formula, frame, "huber"),
            peer,
            2,
        )
        frame, formula, x, y = generate_regression(row_count, term_count, "binomial")
        peers_by_name = {
            "mle": {"statsmodels": lambda x=x, y=y: sm.Logit(y, x).fit(disp=0).conf_int()},
            "profile": {"NumPy": partial(peers.compute_profile_limits, x, y, False)},
            "firth": {"NumPy": partial(peers.compute_profile_limits, x, y, True)},
        }
        for method, peer in peers_by_name.items():
            run_bothways = make_bothways_runner(formula, frame, method, family="binomial")
            yield compare_with_peers(
                f"`{method}` ({row_count:,}, {term_count})",
                run_bothways,
                peer,
                2,
                partial(np.allclose, atol=1e-5),
            )


def bench_firth_with_levels():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=500), "g": np.arange(500) % 50})
    has_event = (rng.logistic(size=500) < frame["x"] / 2 - 1.3) | (frame.index < 50)
    frame["y"] = 1 * (has_event & (frame["g"] < 47))
    run_firth = make_bothways_runner("y ~ x + C(g)", frame, "firth", family="binomial")
    yield compare_with_peers(
        "`firth` (500, 51), three levels without events",
        lambda: run_firth().T.ravel(),
        {"R logistf": make_r_peer("logistf", frame=frame)},
        2,
        make_absolute_check(1e-3),
    )


def bench_closed_forms():
    """No target ratio applies. Both sides start from the data frame and the formula."""
    for row_count, term_count in [(100, 3), (500_000, 10)]:
        frame, formula, _, _ = generate_regression(row_count, term_count)
        for method, covariance_type in {
            "ols": "const",
            "hc0": "HC0",
            "hc1": "HC1",
            "robust": "HC2",
            "hc3": "HC3",
        }.items():

            def compute_standard_errors(method=method, frame=frame, formula=formula):
                return bw.regress(formula, frame, methods=method).table["std_error"].to_numpy()

            def run_statsmodels(covariance_type=covariance_type, frame=frame, formula=formula):
                return (
                    sm.OLS.from_formula(formula, frame)
                    .fit(cov_type=covariance_type.replace("const", "nonrobust"))
                    .bse.to_numpy()
                )

            peers_by_name = {"statsmodels": run_statsmodels}
            if covariance_type != "HC0":  # pyfixest has no HC0
                columns = {name: column.to_numpy() for name, column in frame.items()}
                peers_by_name["pyfixest"] = partial(
                    call_isolated_peer,
                    "pyfixest",
                    columns,
                    formula,
                    covariance_type.replace("const", "iid"),
                )
            if method == "robust":
                peers_by_name["R sandwich"] = make_r_peer("sandwich", covariance_type, frame=frame)
            yield compare_with_peers(
                f"`{method}` ({row_count:,}, {term_count})",
                compute_standard_errors,
                peers_by_name,
                check_agreement=partial(np.allclose, rtol=0.02),
            )


def bench_kenward_roger():
    """With 2,000 groups, Kenward and Roger's limits equal Satterthwaite's to five decimals."""
    frame, formula, _, _ = generate_grouped_regression(100_000, 2000, 5)
    yield compare_with_peers(
        "`kenward_roger` (100,000, 5) in 2,000 groups",
        lambda: get_limits(bw.regress(formula, frame, methods="kenward_roger")).T.ravel(),
        {"lmerTest, Satterthwaite": make_r_peer("lmer", formula, frame=frame)},
        30,
        make_absolute_check(1e-5),
    )


def bench_risk_difference():
    """The peer conditions on x, so its interval is slightly narrower."""
    frame, formula, x, _ = generate_regression(50_000, 10)
    rng = np.random.default_rng(0)
    treated = rng.random(len(x)) < 0.5
    frame["arm"] = np.where(treated, "treated", "control")
    frame["y"] = (0.5 * treated + 0.3 * x[:, 1:].sum(axis=1) > rng.logistic(size=len(x))) * 1
    formula += " + arm"
    yield compare_with_peers(
        "logistic risk difference by `jackknife` (50,000, 11)",
        make_bothways_runner(formula, frame, "jackknife", family="binomial", effect="arm"),
        {"R marginaleffects": make_r_peer("risk_difference", formula, frame=frame)},
        20,
        make_absolute_check(1e-4),
    )
