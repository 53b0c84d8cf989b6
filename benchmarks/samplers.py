"""Posterior samplers against nutpie: the time for 10,000 effective draws of the worst term.

Both effective sample sizes are ArviZ's bulk ESS. Compilation is not timed.
"""

import time
from functools import partial

import numpy as np
from harness import (
    BenchmarkRow,
    TimedResult,
    compare_with_peers,
    generate_grouped_regression,
    generate_regression,
    get_limits,
    make_limits_check,
)
from peer_environment import call_isolated_peer, start_peer_process

import bothways as bw


def _scale_by_ess(seconds, chains):
    return seconds * 10_000 / call_isolated_peer("bulk_ess", chains).result


def _sample_with_bothways(formula, frame, options):
    start_time = time.perf_counter()
    result = bw.regress(formula, frame, rng=0, **options)
    limits, draws = get_limits(result), result.draws(options["methods"]).to_numpy()
    return TimedResult(_scale_by_ess(time.perf_counter() - start_time, draws[None]), limits)


def _sample_with_nutpie(x, y, model_name, groups=None):
    response = call_isolated_peer("nutpie", x, y, model_name, groups)
    limits = np.quantile(response.result, [0.025, 0.975], axis=(0, 1)).T
    return TimedResult(_scale_by_ess(response.seconds, response.result), limits)


def bench_posteriors():
    cases = {
        "t": ("`bayes_t`", {"methods": "bayes_t"}),
        "logistic": ("logistic `bayes`", {"methods": "bayes", "family": "binomial"}),
        "normal": ("`bayes` with a prior", {"methods": "bayes", "prior": {"x1": (0, 0.1)}}),
    }
    for model_name, (name, options) in cases.items():
        for row_count, term_count, target in [(100, 3, 5), (1000, 10, 5), (2000, 60, 2)]:
            frame, formula, x, y = generate_regression(
                row_count, term_count, options.get("family", "gaussian")
            )
            description = f"{name} ({row_count:,}, {term_count}), 10,000 effective draws"
            try:
                start_peer_process()
            except ImportError:
                yield BenchmarkRow(description, "", "nutpie: not installed")
                continue
            yield compare_with_peers(
                description,
                partial(_sample_with_bothways, formula, frame, options),
                {"nutpie": partial(_sample_with_nutpie, x, y, model_name)},
                target,
                make_limits_check(5000),
            )


def bench_random_intercept_posterior():
    for row_count, group_count, term_count in [(200, 20, 3), (2000, 100, 5)]:
        frame, formula, x, y = generate_grouped_regression(row_count, group_count, term_count)
        description = (
            f"random-intercept `bayes` ({row_count:,}, {term_count}) in {group_count} groups, "
            "10,000 effective draws"
        )
        try:
            start_peer_process()
        except ImportError:
            yield BenchmarkRow(description, "", "nutpie: not installed")
            continue
        yield compare_with_peers(
            description,
            partial(_sample_with_bothways, formula, frame, {"methods": "bayes"}),
            {
                f"nutpie, {name}": partial(_sample_with_nutpie, x, y, name, frame["g"].to_numpy())
                for name in ("centered", "non-centered")
            },
            50,
            make_limits_check(2000),
        )
