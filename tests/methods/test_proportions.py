"""Proportion methods against 50-digit reference values, SciPy, and their own symmetries."""

import math

import numpy as np
import pandas as pd
import pytest
from helpers import get_limits, get_reference_path
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import bothways as bw
from bothways.methods.catalogue import list_method_names

COUNTS = st.one_of(st.integers(1, 40), st.integers(1, 10**9)).flatmap(
    lambda n: st.tuples(st.integers(0, n) | st.sampled_from([0, 1, n]), st.just(n))
)
LEVELS = st.sampled_from([0.5, 0.9, 0.95, 0.999])

# Computed with mpmath at 50 digits from each method's definition, at level 0.95.
LIMITS_FOR_3_OF_10 = {
    "wald": (0.015974234911, 0.58402576509),
    "wilson": (0.10779126741, 0.60322185254),
    "wilson_cc": (0.08094782421, 0.64632927649),
    "agresti_coull": (0.10333841792, 0.60767470202),
    "clopper_pearson": (0.066739511178, 0.65245285006),
    "mid_p": (0.082600216979, 0.61991856593),
    "blaker": (0.087264433914, 0.61941065891),
    "likelihood_ratio": (0.084558654982, 0.6065390309),
    "logit": (0.099768315572, 0.62368192735),
    "arcsine": (0.071013184507, 0.60338780229),
    "jeffreys": (0.092694593938, 0.60581831815),
    "bayes": (0.10926344382, 0.60974255957),
    "bayes_hpd": (0.093372332782, 0.58795255891),
}
LIMITS_FOR_56_OF_70_AND_48_OF_80 = {
    ("difference", "wald"): (0.057504899149, 0.34249510085),
    ("difference", "agresti_caffo"): (0.052452926638, 0.33575845548),
    ("difference", "newcombe"): (0.052431472402, 0.33387265404),
    ("difference", "miettinen_nurminen"): (0.052829713246, 0.33817294002),
    ("risk_ratio", "katz"): (1.0766264228, 1.6512485113),
    ("risk_ratio", "koopman"): (1.0798215064, 1.670805578),
    ("odds_ratio", "woolf"): (1.2762178705, 5.5720196961),
    ("odds_ratio", "conditional_exact"): (1.2091154789, 6.0398730131),
    ("difference", "bayes"): (0.051368508221, 0.33278610852),
    ("risk_ratio", "bayes"): (1.076469715, 1.6582133396),
    ("odds_ratio", "bayes"): (1.2764136719, 5.4829987656),
}


@pytest.mark.parametrize(("method", "expected"), LIMITS_FOR_3_OF_10.items())
def test_one_sample_limits_match_mpmath(method, expected):
    actual = get_limits(bw.proportion(3, 10, methods=method).table)[0]
    assert actual == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(("contrast", "method"), LIMITS_FOR_56_OF_70_AND_48_OF_80)
def test_two_sample_limits_match_mpmath(contrast, method):
    table = bw.two_proportions(56, 70, 48, 80, contrast=contrast, methods=method).table
    expected = LIMITS_FOR_56_OF_70_AND_48_OF_80[contrast, method]
    assert get_limits(table)[0] == pytest.approx(expected, rel=1e-7)


def test_one_sample_limits_match_the_reference():
    for (method, level), rows in pd.read_csv(
        get_reference_path("proportions/one_sample.csv")
    ).groupby(["method", "level"]):
        actual = bw.proportion(rows["y"], rows["n"], methods=method, level=level).table
        np.testing.assert_allclose(get_limits(actual), get_limits(rows), rtol=1e-7, err_msg=method)


def test_two_sample_limits_and_probabilities_match_the_reference():
    table = pd.read_csv(get_reference_path("proportions/two_sample.csv"))
    for (contrast, method, level), rows in table.groupby(["contrast", "method", "level"]):
        actual = bw.two_proportions(
            rows.y1, rows.n1, rows.y2, rows.n2, contrast=contrast, methods=method, level=level
        ).table
        np.testing.assert_allclose(get_limits(actual), get_limits(rows), rtol=1e-7, err_msg=method)
        assert ((actual["status"] == "ok") == rows["conf_low"].notna().to_numpy()).all()
    rows = table.dropna(subset="probability")
    actual = bw.two_proportions(
        rows.y1, rows.n1, rows.y2, rows.n2, methods="bayes", claims="p1 > p2"
    ).claims
    np.testing.assert_allclose(actual["probability"], rows["probability"], rtol=1e-6)


def test_rare_events_in_large_samples_retain_precision():
    assert bw.proportion(1000, 1e9).table["conf_low"][0] == pytest.approx(9.38973e-7, rel=1e-6)
    methods = ["miettinen_nurminen", "bayes"]
    table_1e9, table_1e12 = (
        bw.two_proportions(30, n, 11, n, methods=methods).table for n in (1e9, 1e12)
    )
    np.testing.assert_allclose(
        get_limits(table_1e9) * 1e9, get_limits(table_1e12) * 1e12, rtol=1e-6
    )


@given(COUNTS, LEVELS)
def test_limits_are_ordered_in_range_and_equivariant(counts, level):
    y, n = counts
    table, reflected = (
        bw.proportion(k, n, methods=list_method_names("p"), level=level).table for k in (y, n - y)
    )
    low, high = get_limits(table).T
    assert ((low >= 0) & (low <= high) & (high <= 1)).all()
    np.testing.assert_allclose(get_limits(table), 1 - get_limits(reflected)[:, ::-1], atol=1e-9)


@pytest.mark.parametrize("contrast", ["difference", "risk_ratio", "odds_ratio"])
@given(COUNTS, COUNTS, LEVELS)
def test_swapping_the_groups_inverts_the_limits(contrast, group1, group2, level):
    options = {"contrast": contrast, "methods": list_method_names(contrast), "level": level}
    table, swapped = (
        bw.two_proportions(*group1, *group2, **options).table,
        bw.two_proportions(*group2, *group1, **options).table,
    )
    assert not (table["conf_low"] > table["conf_high"]).any()
    assert (table["status"] == "ok")[~table["method"].isin(["katz", "woolf"])].all()
    with np.errstate(divide="ignore"):
        inverse = -get_limits(swapped) if contrast == "difference" else 1 / get_limits(swapped)
    np.testing.assert_allclose(get_limits(table), inverse[:, ::-1], rtol=1e-9)


@given(st.integers(1, 150), LEVELS)
def test_exact_intervals_never_cover_less_than_the_level(n, level):
    worst = bw.proportion(0, n, methods=["clopper_pearson", "blaker"], level=level).stress().worst
    assert (worst["coverage"] >= level - 1e-9).all()


@given(st.integers(1, 300).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_the_ideal_bootstrap_is_a_pair_of_binomial_quantiles(counts):
    y, n = counts
    actual = get_limits(bw.proportion(y, n, methods="bootstrap").table)[0]
    assert actual == pytest.approx(stats.binom.ppf([0.025, 0.975], n, y / n).clip(y * (y == n)) / n)


def test_conditional_p_value_matches_fisher_exact():
    result = bw.two_proportions(19, 40, 8, 35, contrast="odds_ratio", alternative="greater")
    assert result.table["p_value"][0] == pytest.approx(
        stats.fisher_exact([[19, 21], [8, 27]], "greater").pvalue
    )


@pytest.mark.parametrize(
    ("y", "n"), [(3, 25), (0, 10), (10, 10), (3, 1e9), (1e9, 1e9), (400_000, 1e6)]
)
@pytest.mark.parametrize(("a", "b"), [(0.5, 0.5), (2, 30), (0.1, 0.2)])
def test_beta_density_function_matches_the_conjugate_posterior(y, n, a, b):
    options = {"methods": ["bayes", "bayes_hpd"], "claims": "p < 0.1"}
    actual = bw.proportion(
        y, n, prior=lambda p: 7 * math.pow(p, a - 1) * math.pow(1 - p, b - 1), **options
    )
    expected = bw.proportion(y, n, prior=(a, b), **options)
    pd.testing.assert_frame_equal(actual.table, expected.table, rtol=1e-6, atol=0)
    pd.testing.assert_frame_equal(actual.claims, expected.claims, rtol=1e-6, atol=1e-20)


MIXTURE = [(0.7, 2, 30), (0.3, 40, 40)]


@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (MIXTURE, lambda p: sum(w * stats.beta.pdf(p, a, b) for w, a, b in MIXTURE)),
        (stats.uniform(0.3, 0.1), stats.uniform(0.3, 0.1).pdf),
        (stats.norm(0.1, 0.2), stats.norm(0.1, 0.2).pdf),
        (stats.beta(3, b=4), stats.beta(3, 4).pdf),
        (lambda p: 1 if p < 0.3 else 5, lambda p: 1 if p < 0.3 else 5),
    ],
)
def test_any_prior_matches_direct_integration(prior, density):
    def integrate_posterior(low, high):
        return integrate.quad(
            lambda p: stats.binom.pmf(7, 25, p) * density(p),
            low,
            high,
            points=[0.3, 0.4],
            epsabs=1e-13,
        )[0]

    (low, high), shortest = get_limits(
        bw.proportion(7, 25, prior=prior, methods=["bayes", "bayes_hpd"]).table
    )
    assert np.array(
        [integrate_posterior(0, low), integrate_posterior(high, 1), integrate_posterior(*shortest)]
    ) / integrate_posterior(0, 1) == pytest.approx([0.025, 0.025, 0.95])
    assert shortest[1] - shortest[0] < high - low


@pytest.mark.parametrize("y", [0, 10])
def test_identical_groups_have_ratio_one_under_a_nearly_improper_prior(y):
    result = bw.two_proportions(
        y, 10, y, 10, contrast="risk_ratio", methods="bayes", prior=(1e-3, 1e-3), claims="p1 > p2"
    )
    assert result.claims["probability"][0] == pytest.approx(0.5, abs=1e-5)
    assert result.table["estimate"][0] == pytest.approx(1, rel=0.01)


def test_prior_underflow_near_the_estimate_gives_a_failed_status():
    result = bw.proportion(9000, 10_000, prior=lambda p: stats.beta.pdf(p, 200, 1800))
    assert "underflows" in result.table["status"].iloc[-1]
    assert "conflicts" in str(result)
