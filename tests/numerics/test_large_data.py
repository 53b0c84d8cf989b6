"""Buckets and expansions in a regression, against the full computation that they replace."""

import numpy as np
import pandas as pd
import pytest

import bothways as bw
from bothways.core import threads
from bothways.methods.glm import likelihood
from bothways.numerics import buckets, glm_refits, refits, student, units, wild_buckets
from bothways.numerics.expansions import plans, posterior, resampling
from bothways.report import progress

ROW_COUNT = 6500
LOGISTIC, POISSON = {"family": "binomial"}, {"family": "poisson"}


@pytest.fixture(scope="module")
def frame():
    rng, n = np.random.default_rng(0), ROW_COUNT
    x, arm, skewed_x = rng.normal(size=n), rng.integers(2, size=n), rng.lognormal(0, 1.5, n)
    is_rare = np.arange(n) < 18
    binary = rng.random(n) < 1 / (1 + np.exp(1 - x - 0.3 * arm))
    columns = {
        "x": x,
        "arm": arm,
        "skewed_x": skewed_x,
        "rare": 1 * is_rare,
        "site": rng.integers(40, size=n),
        "copies": rng.integers(1, 4, n),
        "revenue": rng.lognormal(0, 1.5, n) * (rng.random(n) < 0.03),
        "y": 10 + x * (1 + arm) + rng.normal(size=n) * (1 + skewed_x**0.5),
        "binary": 1 * np.where(is_rare, np.arange(n) < 6, binary),
        "separated": 1 * (binary & ~is_rare),
        "steep": 1 * (rng.random(n) < 1 / (1 + np.exp(-8 * x))),
        "count": rng.poisson(np.exp(0.4 * x + 0.2 * arm) * rng.gamma(2, 0.5, n)),
        "event": 1 * (rng.random(n) < 0.03 * np.exp(x / 2)),
        "size": rng.lognormal(0, 3, n),
    }
    return pd.DataFrame(columns)


@pytest.mark.parametrize(
    ("formula", "method", "options"),
    [
        ("revenue ~ arm + x", "pairs", {}),
        ("revenue ~ arm + x", "bayes_bootstrap", {}),
        ("revenue ~ arm + x", "wild", {}),
        ("y ~ rare + skewed_x", "pairs", {}),
        ("y ~ rare + skewed_x", "wild", {}),
        ("y ~ rare + skewed_x", "bayes_t", {}),
        ("y ~ x", "bayes_bootstrap", {"weights": "copies", "weight_type": "frequency"}),
        ("y ~ arm * x", "pairs", {"effect": "arm", "contrast": "ratio"}),
        ("binary ~ x + rare", "bayes_bootstrap", LOGISTIC),
        ("binary ~ x + rare", "bayes", LOGISTIC),
        ("event ~ x + arm", "pairs", LOGISTIC | {"effect": "arm"}),
        ("steep ~ x", "pairs", LOGISTIC),
        ("steep ~ x", "bayes", LOGISTIC),
        ("binary ~ arm * x", "bayes", LOGISTIC | {"effect": "arm"}),
        ("count ~ x + arm", "pairs", POISSON | {"effect": "x", "cluster": "site"}),
        ("count ~ x", "pairs", {"family": "negative_binomial"}),
    ],
)
def test_limits_agree_with_the_full_computation(frame, monkeypatch, formula, method, options):
    monkeypatch.setattr(refits, "_MAX_PERMUTED_UNITS", 0)  # so few draws would not need buckets
    shortcut = bw.regress(formula, frame, methods=[method], draws=1500, rng=0, **options).table
    monkeypatch.setattr(buckets, "_MIN_REDUCTION", np.inf)
    for module in plans, posterior:
        monkeypatch.setattr(module, "MIN_EXPANDED_ROWS", np.inf)
    full = bw.regress(formula, frame, methods=[method], draws=1500, rng=0, **options).table
    assert shortcut["status"].tolist() == full["status"].tolist()
    error = np.hypot(shortcut["mc_error"], full["mc_error"])
    for limit in "conf_low", "conf_high":
        assert (shortcut[limit] != full[limit]).all()
        assert (np.abs(shortcut[limit] - full[limit]) < 4 * error).all()


@pytest.mark.parametrize("formula", ["binary ~ x + rare", "separated ~ x + rare"])
def test_expanded_refits_equal_exact_refits_under_the_same_weights(frame, monkeypatch, formula):
    """With clusters there are no buckets, and one site holds the whole rare level."""
    data, errors = frame.assign(site=frame["site"] * (1 - frame["rare"])), []
    measure_errors = resampling._measure_errors

    def record_errors(*arguments):
        errors.append(measure_errors(*arguments))
        return errors[-1]

    monkeypatch.setattr(resampling, "_measure_errors", record_errors)
    bw.regress(formula, data, cluster="site", methods=["pairs"], draws=100, rng=0, **LOGISTIC)
    assert errors[-1].max() < 0.012


@pytest.mark.parametrize("options", [{}, {"cluster": "site"}, {"cluster": "site", "effect": "x"}])
def test_each_degree_of_the_expansion_reduces_its_error(frame, monkeypatch, options):
    """The sample is the smallest one, and with clusters each has its own tensor."""
    errors, measure_errors = {}, resampling._measure_errors

    def record_errors(expansion, *arguments):
        errors[expansion.plan.degree] = measure_errors(expansion, *arguments).max()
        return np.zeros(1)

    monkeypatch.setattr(resampling, "_measure_errors", record_errors)
    monkeypatch.setattr(plans, "compute_inclusion_probabilities", lambda m, _: 0.01 + 0 * m)
    monkeypatch.setattr(plans, "_POOLING_TOLERANCES", [0 if options else np.inf])
    for degree in 2, 3, 4:
        monkeypatch.setattr(plans, "_select_degree", lambda *_, degree=degree: degree)
        bw.regress("event ~ x", frame, methods=["pairs"], draws=100, rng=0, **LOGISTIC, **options)
    assert errors[3] < errors[2] / 4
    if list(options) == ["cluster"]:  # otherwise pooling, or the average's degree, is the limit
        assert errors[4] < errors[3] / 4


def test_refits_with_extreme_predictor_values_are_expanded(frame, monkeypatch):
    results, resample_refits = [], glm_refits.resample_refits

    def record_result(expansion, *arguments):
        results.append((expansion.has_extreme_values, resample_refits(expansion, *arguments)))
        return results[-1][1]

    monkeypatch.setattr(glm_refits, "resample_refits", record_result)
    bw.regress("binary ~ x + size", frame, methods=["pairs"], draws=100, rng=0, **LOGISTIC)
    ((has_extreme_values, result),) = results
    assert has_extreme_values
    assert result.relative_error.max() < 0.012


@pytest.mark.parametrize(
    ("formula", "method", "options"),
    [
        ("y ~ x", "wild", {}),
        ("y ~ x", "bayes_t", {}),
        ("binary ~ x", "bayes", LOGISTIC),
        ("binary ~ x", "bayes", LOGISTIC | {"effect": "x"}),
    ],
)
def test_the_error_of_a_shortcut_is_a_part_of_mc_error(
    frame, monkeypatch, formula, method, options
):
    sample_dataset, bound = (
        posterior._sample_dataset,
        wild_buckets.SignedBuckets.bound_relative_error,
    )

    def inflate_error(error):
        assert ((error > 0) & (error <= 0.01)).all()
        return np.ones_like(error)

    def sample_with_inflated_error(*arguments):
        sample = sample_dataset(*arguments)
        return sample._replace(relative_error=inflate_error(sample.relative_error))

    monkeypatch.setattr(posterior, "_sample_dataset", sample_with_inflated_error)
    monkeypatch.setattr(
        wild_buckets.SignedBuckets, "bound_relative_error", lambda *a: inflate_error(bound(*a))
    )
    table = bw.regress(formula, frame, methods=[method], draws=999, rng=0, **options).table
    half_widths = (table["conf_high"] - table["conf_low"]) / 2
    np.testing.assert_allclose(table["mc_error"], half_widths, rtol=0.02)


@pytest.mark.parametrize(
    "options", [{}, {"cluster": "pair"}, {"weights": "copies", "weight_type": "frequency"}]
)
def test_results_do_not_depend_on_the_tiles_of_rows(frame, monkeypatch, options):
    data = frame.assign(pair=frame.index // 2, x=frame["x"].where(frame.index != 5000, 1e4))
    methods, columns = ["jackknife", "robust", "bayes_t"], ["estimate", "conf_low", "conf_high"]
    expected = bw.regress("y ~ x + arm", data, methods=methods, draws=100, rng=0, **options).table
    monkeypatch.setattr(units, "_ELEMENTS_PER_TILE", 1)
    monkeypatch.setattr(student, "_MAX_CACHED_ROWS", 0)
    table = bw.regress("y ~ x + arm", data, methods=methods, draws=100, rng=0, **options).table
    np.testing.assert_allclose(table[columns], expected[columns], rtol=1e-9)


def test_firth_finds_the_same_limits_through_a_surrogate(frame, monkeypatch):
    calls, build_surrogate = [], likelihood.build_surrogate

    def record_surrogate(model, theta):
        calls.append((model, build_surrogate(model, theta), theta))
        return calls[-1][1]

    def compute_limits(formula):
        table = bw.regress(formula, frame, methods=["firth"], **LOGISTIC).table
        return table[["conf_low", "conf_high"]].to_numpy()

    expected = compute_limits("separated ~ x + rare")
    monkeypatch.setattr(likelihood, "MIN_SURROGATE_ROWS", 0)
    monkeypatch.setattr(likelihood, "build_surrogate", record_surrogate)
    np.testing.assert_allclose(compute_limits("separated ~ x + rare"), expected, rtol=1e-6)
    compute_limits("separated ~ size")  # extreme rows need the search on all rows
    ((model, surrogate, theta),) = calls
    assert surrogate.design_rows < ROW_COUNT / 3
    gradients = [each.evaluate(theta).gradient for each in (model, surrogate)]
    np.testing.assert_allclose(*gradients, atol=1e-3)


def test_a_failed_check_gives_the_full_computation(frame, monkeypatch):
    def run_analysis():
        methods = ["bayes_bootstrap"]
        return bw.regress("count ~ x", frame, methods=methods, draws=100, rng=0, **POISSON).table

    monkeypatch.setattr(resampling, "_MAX_ERROR", 0)
    fallback = run_analysis()
    monkeypatch.setattr(plans, "MIN_EXPANDED_ROWS", np.inf)
    pd.testing.assert_frame_equal(fallback, run_analysis())


@pytest.mark.parametrize(("response", "options"), [("y", {}), ("count", POISSON | {"effect": "x"})])
def test_results_do_not_depend_on_the_core_count(frame, monkeypatch, response, options):
    tables = []
    for core_count in 1, 3:
        monkeypatch.setattr(threads, "count_cores", lambda count=core_count: count)
        tables.append(bw.regress(f"{response} ~ x + arm", frame, draws=600, rng=0, **options).table)
    pd.testing.assert_frame_equal(*tables, check_exact=True)


def test_firth_restarts_on_many_rows_for_separation_but_not_for_rare_events(frame, monkeypatch):
    counts, plan_restarts = [], likelihood._plan_restarts

    def record_restarts(*arguments):
        rays, restart_counts = plan_restarts(*arguments)
        counts.append(restart_counts[0])
        return rays, 0 * restart_counts

    monkeypatch.setattr(likelihood, "_plan_restarts", record_restarts)
    data = frame.assign(event=1 * (frame.index % 100 == 0))
    for formula in "event ~ x", "separated ~ rare":
        bw.regress(formula, data, methods=["firth"], **LOGISTIC)
    assert counts[0] == 0 < counts[1]


def test_progress_advances_within_a_step_and_gives_the_time_left(monkeypatch):
    monkeypatch.setattr(progress, "_MIN_LOOP_SECONDS", 0)
    tracker = progress.Progress("Running")
    tracker.add_total(1)

    def run_inner_loop(_):
        return list(threads.map_in_parallel(abs, range(5)))

    with tracker.track_step():
        lines = [tracker.describe_status(9) for _ in threads.map_in_parallel(run_inner_loop, "abc")]
    assert lines == [
        "Running: 0% after 9 s",
        "Running: 30% after 9 s, about 21 s left",
        "Running: 60% after 9 s, about 6 s left",
    ]
    assert tracker.remaining == 0
