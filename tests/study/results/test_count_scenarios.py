"""Exact and simulated studies of rates and paired proportions, and the stress tests of counts."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from helpers import select_measure
from scipy import stats

import bothways as bw
from bothways.scenarios import PairedBinomials, Rate, TwoBinomials, TwoRates


def get_values(results, measure):
    return select_measure(results.summary(), measure)["value"].to_numpy()


def sum_coverage(table, probabilities, truth):
    is_covered = (table["conf_low"] <= truth) & (truth <= table["conf_high"])
    return probabilities @ is_covered.to_numpy().reshape(len(probabilities), -1)


def test_exact_rate_studies_equal_poisson_sums():
    y1, y2 = np.indices((45, 45)).reshape(2, -1)
    table = bw.compare_rates(y1, 2, y2, 7, methods="mid_p").table
    expected = sum_coverage(table, stats.poisson.pmf(y1, 6) * stats.poisson.pmf(y2, 3.5), 6)
    results = bw.Study(TwoRates(3, 0.5, 2, 7), ["mid_p"]).exact()
    assert get_values(results, "coverage") == pytest.approx(expected, abs=1e-12)
    results = bw.Study(Rate(exposure=4), ["wald"], grid={"rate": [0, 0.3, 2e4]}).exact()
    assert get_values(results, "variance") == pytest.approx([0, 0.075, 5000])


@pytest.mark.parametrize("methods", [["tango", "newcombe"], ["tango"]])
def test_exact_paired_study_equals_a_multinomial_sum(methods):
    cells = np.array([(*c, 12 - sum(c)) for c in product(range(13), repeat=3) if sum(c) <= 12])
    both = 0.7 * 0.4 + 0.3 * np.sqrt(0.21 * 0.24)
    probabilities = stats.multinomial.pmf(cells, 12, [both, 0.7 - both, 0.4 - both, both - 0.1])
    table = bw.compare_paired_proportions(*cells.T, methods=methods).table
    results = bw.Study(PairedBinomials(12, 0.7, 0.4, 0.3), methods).exact()
    assert get_values(results, "coverage") == pytest.approx(sum_coverage(table, probabilities, 0.3))
    rows = results.estimates.query("method == 'tango'")
    assert rows["probability"] @ rows["first_only"] == pytest.approx(12 * (0.7 - both))


def test_paired_probabilities_may_lie_on_the_boundary():
    grid = [{"p1": 1, "p2": 0}, {"p1": 0, "p2": 0.3}, {"p1": 0.3, "p2": 0.3, "correlation": 1}]
    study = bw.Study(PairedBinomials(30), ["newcombe"], grid=grid)
    assert get_values(study.exact(), "mean") == pytest.approx([1, -0.3, 0])
    assert get_values(study.run(500), "mean") == pytest.approx([1, -0.3, 0], abs=0.02)
    with pytest.raises(bw.InputError, match="correlation must lie between"):
        PairedBinomials(p1=0.1, p2=0.9, correlation=0.5)


@pytest.mark.parametrize(
    ("scenario", "generate"),
    [
        (Rate(2, 3), lambda rng: {"events": rng.poisson(6), "exposure": 3}),
        (TwoRates(2, 1, 3, 5), lambda rng: {"events": rng.poisson([6, 5]), "exposure": [3, 5]}),
        (
            PairedBinomials(20, 0.5, 0.2),
            lambda rng: dict(
                zip(
                    ["both", "first_only", "second_only", "neither"],
                    rng.multinomial(20, [0.1, 0.4, 0.1, 0.4]),
                )
            ),
        ),
    ],
)
def test_simulations_agree_with_enumeration(scenario, generate):
    exact = bw.Study(scenario, ["bayes"]).exact()
    for source in (scenario, generate):
        summary = bw.Study(source, ["bayes"], truth=scenario.truth).run(400, workers=1).summary()
        for measure in ("coverage", "power"):
            row = select_measure(summary, measure).iloc[0]
            assert row["value"] == pytest.approx(
                get_values(exact, measure), abs=4 * row["mcse"] + 1e-9
            )


def test_power_for_a_ratio_is_against_one():
    assert get_values(bw.Study(TwoRates(), ["conditional_exact"]).exact(), "power") < 0.05


@pytest.mark.parametrize(
    ("scenario", "analyse"),
    [
        (TwoBinomials(400, 300, 0.3, 0.5), lambda y1, y2: (bw.two_proportions, y1, 400, y2, 300)),
        (
            TwoRates(9, 40, 10, 3, "difference"),
            lambda y1, y2: (partial(bw.compare_rates, contrast="difference"), y1, 10, y2, 3),
        ),
        (
            PairedBinomials(300, 0.5, 0.3),
            lambda b, c: (bw.compare_paired_proportions, 0, b, c, 300 - b - c),
        ),
    ],
)
def test_interpolated_posterior_limits_equal_those_of_an_analysis(scenario, analyse):
    rows = bw.Study(scenario, ["bayes"]).exact().estimates.sample(40, random_state=0)
    function, *counts = analyse(*(rows[name].to_numpy() for name in scenario.count_names[:2]))
    table = function(*counts, methods="bayes").table
    for column in ("conf_low", "conf_high"):
        assert (abs(table[column] - rows[column].to_numpy()) < 1e-6 * table["std_error"]).all()


def test_large_stress_tests_take_a_coarser_grid_and_then_simulate(monkeypatch):
    monkeypatch.setattr("bothways.analysis.count_stress._TARGET_SECONDS", 0.5)
    coarse = bw.two_proportions(300, 5000, 250, 5000, methods="wald").stress()
    assert {0.01, 0.0601, 0.99} <= set(coarse.summary()["p1"])
    assert coarse.metadata.scenario.startswith("exact")
    huge = bw.two_proportions(3e7, 1e9, 3e7, 1e9, methods="wald").stress(reps=2000)
    assert huge.metadata.scenario.startswith("simulated")
    assert huge.worst["coverage"].item() == pytest.approx(0.95, abs=0.02)


def test_a_large_paired_stress_test_names_the_methods_that_it_omits(monkeypatch):
    monkeypatch.setattr("bothways.analysis.count_stress._TARGET_SECONDS", 0.5)
    results = bw.compare_paired_proportions(99, 20, 30, 99, methods=["wald", "newcombe"]).stress()
    assert results.worst["method"].tolist() == ["wald"]
    assert any(note.startswith("newcombe: left out") for note in results.notes)
