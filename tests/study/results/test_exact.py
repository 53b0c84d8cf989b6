import numpy as np
import pandas as pd
import pytest
from helpers import get_limits, get_reference_path, select_measure
from scipy import stats

import bothways as bw
from bothways.scenarios import Binomial, Linear, TwoBinomials


def test_the_published_binomial_experiment_is_reproduced():
    published = pd.read_csv(get_reference_path("proportions/published_experiment.csv")).rename(
        columns={"estimator": "method"}
    )
    study = bw.Study(
        Binomial(n=10), {"y/n": "wald", "(y+1)/(n+2)": "bayes"}, grid={"p": np.arange(1, 10) / 10}
    )
    exact, simulated = (
        published.merge(results.summary()) for results in (study.exact(), study.run(2000))
    )
    assert len(exact) == len(simulated) == 72
    np.testing.assert_allclose(exact["value"], exact["exact"], atol=1e-14)
    assert (exact["mcse"] == 0).all()
    assert (abs(simulated["value"] - simulated["exact"]) < 4 * simulated["mc_se"]).all()
    np.testing.assert_allclose(simulated["mcse"], simulated["mc_se"], rtol=0.2)


@pytest.mark.parametrize(
    ("method", "peer_method"), [("wilson", "wilson"), ("clopper_pearson", "exact")]
)
def test_coverage_and_width_match_scipy_intervals(method, peer_method):
    intervals = [stats.binomtest(y, 12).proportion_ci(method=peer_method) for y in range(13)]
    (low, high), weights = np.transpose(intervals), stats.binom.pmf(range(13), 12, 0.2)
    actual = bw.Study(Binomial(12, 0.2), [method]).exact().summary().set_index("measure")["value"]
    expected = [weights @ ((low <= 0.2) & (high >= 0.2)), weights @ (high - low)]
    assert [actual["coverage"], actual["width"]] == pytest.approx(expected, rel=1e-7)


def test_coverage_and_width_match_the_reference():
    for row in (
        pd.read_csv(get_reference_path("proportions/coverage.csv"))
        .query("kind == 'point'")
        .itertuples()
    ):
        actual = (
            bw.Study(Binomial(row.n, row.p), [row.method])
            .exact()
            .summary()
            .set_index("measure")["value"]
        )
        assert [actual["coverage"], actual["width"]] == pytest.approx(
            [row.coverage, row.width], rel=1e-7
        )


def test_large_grids_match_a_dense_sum():
    n, p = 3000, np.random.default_rng(0).permutation(np.linspace(0, 1, 201))
    low, high = get_limits(bw.proportion(np.arange(n + 1), n, methods="wilson").table).T
    weights = stats.binom.pmf(np.arange(n + 1), n, p[:, None])
    summary = bw.Study(Binomial(n), ["wilson"], grid={"p": p}, null=0.3).exact().summary()
    expected_by_measure = {
        "coverage": (weights * ((low <= p[:, None]) & (p[:, None] <= high))).sum(axis=1),
        "width": weights @ (high - low),
        "power": weights @ ((low > 0.3) | (high < 0.3)),
        "mse": p * (1 - p) / n,
    }
    for name, values in expected_by_measure.items():
        np.testing.assert_allclose(select_measure(summary, name)["value"], values, atol=1e-12)


def test_every_measure_agrees_between_enumeration_and_simulation():
    study = bw.Study(TwoBinomials(30, 20, 0.4, 0.2), ["wald", "bayes"])
    exact, simulated = study.exact(), study.run(20_000)
    for table in ("summary", "differences"):
        merged = getattr(simulated, table)().merge(
            getattr(exact, table)(), on=["method", "measure"], how="outer"
        )
        assert (
            abs(merged["value_x"] - merged["value_y"])
            <= 4 * merged["mcse_x"] + 1e-3 * abs(merged["value_y"])
        ).all()
    assert exact.summary()["measure"].nunique() == 15
    assert exact.estimates.groupby("method")["probability"].sum().tolist() == pytest.approx([1, 1])


def test_an_undefined_interval_counts_as_noncoverage_and_failure():
    results = bw.Study(TwoBinomials(10, 10, 0.1, 0.1, "risk_ratio"), ["katz"]).exact()
    values, undefined_probability = (
        results.summary().set_index("measure")["value"],
        1 - (1 - 0.9**10) ** 2,
    )
    assert (
        values["failure_rate"]
        == pytest.approx(undefined_probability)
        == results.failures["probability"].sum()
    )
    assert values["coverage"] <= 1 - undefined_probability


def test_a_users_method_can_be_enumerated():
    def shrink_estimate(data):
        return (data.successes + 2) / (data.trials + 4)

    summary = bw.Study(Binomial(10, 0.2), [shrink_estimate]).exact().summary().set_index("measure")
    assert summary.at["bias", "value"] == pytest.approx(4 / 14 - 0.2)
    assert "coverage" not in summary.index


@pytest.mark.parametrize(
    ("scenario", "method"),
    [
        (TwoBinomials(10**6, 10**6), "wald"),
        (bw.scenarios.PairedBinomials(5000), "newcombe"),
        (Linear(), "ols"),
    ],
)
def test_an_infeasible_enumeration_suggests_simulation(scenario, method):
    with pytest.raises(bw.InputError, match="simulation"):
        bw.Study(scenario, [method]).exact()


def test_solve_returns_the_first_and_the_stable_sample_size():
    n = np.arange(10, 301)
    power = stats.binom.sf(stats.binom.isf(0.025, n, 0.3), n, 0.45) + stats.binom.cdf(
        stats.binom.ppf(0.025, n, 0.3) - 1, n, 0.45
    )
    study = bw.Study(Binomial(p=0.45), ["clopper_pearson"], null=0.3)
    for high in (300, 100_000):
        actual = study.solve("n", between=(10, high)).iloc[0]
        assert (actual["first"], actual["stable"]) == (n[power >= 0.8][0], n[power < 0.8][-1] + 1)
    with pytest.raises(bw.InputError, match="does not reach"):
        study.solve("n", between=(10, 20))


def test_solve_agrees_with_normal_theory_for_two_groups_and_by_simulation():
    actual = bw.Study(TwoBinomials(p1=0.5, p2=0.3), ["newcombe"]).solve(("n1", "n2")).iloc[0]
    assert actual["first"] <= actual["stable"] == pytest.approx(93, abs=5)
    actual = bw.Study(Linear(coefficients=(0, 0.1)), ["ols"]).solve("n", term="x1").iloc[0]
    assert actual["first"] == pytest.approx((2.8 / 0.3) ** 2 + 3, rel=0.1)


def test_complete_case_summary_conditions_on_no_failure():
    results = bw.Study(
        Binomial(10, 0.1), {"wilson": "wilson", "own": lambda d: 1 / d.successes}
    ).exact()
    expected_coverage = stats.binom.pmf([1, 2], 10, 0.1).sum() / (1 - 0.9**10)
    assert select_measure(results.summary(complete=True), "coverage", method="wilson")[
        "value"
    ].item() == pytest.approx(expected_coverage)
