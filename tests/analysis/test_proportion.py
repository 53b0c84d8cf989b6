"""The analyses of one and two proportions."""

import numpy as np
import pandas as pd
import pytest
from helpers import get_limits, select_measure
from scipy import stats

import bothways as bw


@pytest.mark.parametrize(
    ("successes", "trials", "message"),
    [
        (11, 10, "cannot exceed"),
        (2.5, 10, "whole numbers"),
        (0, 0, "at least one trial"),
        (-1, 10, "negative"),
        (None, 10, "missing"),
        (pd.Series([1, None], index=["a", "b"], dtype="Int64"), 10, "group b: .*missing"),
        ([1, 2], [3, 4, 5], "differ in length"),
        ("3", 10, "must be a count"),
        (1, np.inf, "above the limit"),
    ],
)
def test_invalid_counts_are_rejected(successes, trials, message):
    with pytest.raises(bw.InputError, match=message):
        bw.proportion(successes, trials)


@pytest.mark.parametrize(
    "prior",
    [
        (0, 1),
        (1, np.nan),
        (1, 2, 3),
        "flat",
        [(-1, 1, 1), (2, 1, 1)],
        stats.binom(5, 0.5),
        stats.beta,
        stats.uniform(2, 1),
        lambda p: p - 0.5,
        lambda p: 0,
        lambda p: 1 / p,
        lambda p: 1 / (1 - p) ** 2,
        lambda p: np.nan,
        lambda p: (p - 0.3) ** -2.0,
    ],
)
def test_invalid_prior_is_rejected(prior):
    with pytest.raises(bw.InputError, match="prior"):
        bw.proportion(3, 25, prior=prior)


def test_grouped_results_are_labelled_and_match_single_results():
    successes, trials = pd.Series({"b": 3, "a": 0, "c": 3}), pd.Series({"a": 12, "b": 25, "c": 25})
    result = bw.proportion(successes, trials, claims="p < 0.3")
    assert result.verdict[["group", "outcome"]].to_numpy().tolist() == [
        ["b", "not_shown"],
        ["a", "holds"],
        ["c", "not_shown"],
    ]
    for group, table in result.table.groupby("group"):
        assert (
            get_limits(table) == get_limits(bw.proportion(successes[group], trials[group]).table)
        ).all()


def test_claims_give_posterior_probabilities_and_exact_p_values():
    claims = bw.proportion(
        3, 25, prior=(1, 19), claims="p < 10%", alternative="less"
    ).claims.set_index("method")
    assert claims.at["bayes", "probability"] == pytest.approx(stats.beta.cdf(0.1, 4, 41))
    assert claims.at["clopper_pearson", "p_value"] == pytest.approx(
        stats.binomtest(3, 25, 0.1, "less").pvalue
    )
    assert bw.proportion(3, 25).verdict.empty
    verdict = bw.two_proportions(30, 400, 31, 400, claims="-0.1 < p1 - p2 < 0.01").verdict
    assert verdict["outcome"].tolist() == ["not_shown"]


@pytest.mark.parametrize(
    ("successes", "trials", "prior", "has_conflict"),
    [
        (15, 25, (1, 19), True),
        (3, 25, (1, 19), False),
        (3, 1e9, (1, 1), False),
        (40, 1e6, (10, 1e6), True),
        (500, 1000, (0.5, 0.5), False),
    ],
)
def test_prior_data_conflict_adds_note(successes, trials, prior, has_conflict):
    assert (
        any("conflicts" in note for note in bw.proportion(successes, trials, prior=prior).notes)
        == has_conflict
    )


def test_sensitivity_includes_standard_priors():
    table = bw.proportion(3, 25, prior=(1, 19)).sensitivity
    assert table["estimate"][:3].tolist() == pytest.approx([4 / 45, 4 / 27, 3.5 / 26])


@pytest.mark.parametrize(
    ("method", "trials", "p", "coverage"),
    [
        ("wilson", 10, 0.0178762130950729, 0.834953514776603),
        ("wilson", 100, 0.00176743206414065, 0.837863917335462),
        ("agresti_coull", 10, 0.103338417922425, 0.92394423076037),
        ("agresti_coull", 100, 0.245421410156349, 0.937966179292566),
        ("jeffreys", 10, 0.217196267509211, 0.868057270405053),
        ("jeffreys", 100, 0.0247452700152699, 0.880087473563243),
        ("clopper_pearson", 10, 0.347547149940003, 0.961020510068190),
        ("clopper_pearson", 100, 0.151731611301048, 0.950263750136757),
    ],
)
def test_stress_test_finds_coverage_infimum(method, trials, p, coverage):
    worst = bw.proportion(1, trials, methods=method).stress().worst.iloc[0]
    assert worst["coverage"] == pytest.approx(coverage, rel=1e-7)
    assert min(worst["where"], 1 - worst["where"]) == pytest.approx(p, rel=1e-7)


@pytest.mark.parametrize("method", ["wald", "logit", "arcsine", "bootstrap", "bayes_hpd", "mid_p"])
def test_infimum_matches_direct_sum_near_each_limit(method):
    low, high = get_limits(bw.proportion(np.arange(31), 30, methods=method).table).T
    p = np.concatenate([low - 1e-11, high + 1e-11])[:, None]
    p = p[(p > 0) & (p < 1)][:, None]
    expected = (
        (stats.binom.pmf(np.arange(31), 30, p) * ((low <= p) & (p <= high))).sum(axis=1).min()
    )
    assert bw.proportion(1, 30, methods=method).stress().worst["coverage"][0] == pytest.approx(
        expected, abs=1e-8
    )


def test_two_proportion_stress_test_reports_its_grid():
    stress = bw.two_proportions(
        3, 12, 1, 9, contrast="odds_ratio", methods=["conditional_exact", "woolf"]
    ).stress()
    assert len(select_measure(stress.summary(), "coverage")) == 2 * 21 * 21
    assert stress.worst["coverage"][0] >= 0.95 > 0.01 > stress.worst["coverage"][1]
    assert "0.01, 0.05" in str(stress)


@pytest.mark.parametrize(
    ("contrast", "group_claim", "contrast_claim"),
    [
        ("difference", "p1 > p2 - 0.1", "difference > -0.1"),
        ("difference", "p2 - p1 > 5%", "difference < -0.05"),
        ("risk_ratio", "0.5 * p1 - p2 > 0", "risk_ratio > 2"),
        ("risk_ratio", "p1 / p2 < 3", "risk_ratio < 3"),
        ("odds_ratio", "p2 < p1", "odds_ratio > 1"),
    ],
)
def test_group_claim_equals_contrast_claim(contrast, group_claim, contrast_claim):
    claims = bw.two_proportions(
        60, 200, 30, 200, contrast=contrast, claims=[group_claim, contrast_claim]
    ).claims
    actual, expected = (rows["probability"].dropna().item() for _, rows in claims.groupby("claim"))
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("claim", ["0.5*p1 - p2 > 0", "1 - p1 - p2 > 0.5", "p1 > 0.2"])
def test_group_claim_that_is_not_a_function_of_the_contrast_is_rejected(claim):
    with pytest.raises(bw.InputError, match="not about the difference alone"):
        bw.two_proportions(60, 200, 30, 200, claims=claim)


def test_every_prior_is_checked_against_the_data():
    methods = {
        "central": bw.methods.Bayes((10, 10)),
        "bimodal": bw.methods.Bayes([(1, 20, 80), (1, 80, 20)]),
    }
    conflicts = [
        note for note in bw.proportion(50, 100, methods=methods).notes if "conflicts" in note
    ]
    assert [note.split(" conflicts")[0] for note in conflicts] == ["The prior in bimodal"]


def test_label_series_is_aligned_with_counts():
    counts, labels = pd.Series([1, 9], ["a", "b"]), pd.Series(["many", "few"], ["b", "a"])
    table = bw.proportion(counts, 10, groups=labels, methods="wilson").table
    assert dict(zip(table["group"], table["estimate"])) == {"few": 0.1, "many": 0.9}
