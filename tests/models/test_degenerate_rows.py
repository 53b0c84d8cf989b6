"""Rows with extreme predictor values, and rows that fit exactly."""

import numpy as np
import pytest
from helpers import get_limits
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import bothways as bw
from bothways.numerics.outliers import compute_resistant_scaling


def generate_data(family, extreme_values=()):
    rng = np.random.default_rng(1)
    x = rng.normal(size=60)
    is_binomial = family == "binomial"
    y = rng.random(60) < special.expit(1.2 * x) if is_binomial else rng.poisson(2 * np.exp(x / 2))
    return {"x": np.append(x, extreme_values), "y": np.append(y, np.zeros(len(extreme_values)))}


def fit_slope(data, family, method):
    return bw.regress("y ~ x", data, family=family, methods=method, rng=1).table.iloc[1:]


@pytest.mark.parametrize("extreme_values", [[-9999], [-999] * 5])
@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_uninformative_extreme_rows_do_not_change_the_posterior(family, extreme_values):
    expected = fit_slope(generate_data(family), family, "bayes")
    actual = fit_slope(generate_data(family, extreme_values), family, "bayes")
    tolerance = 0.25 * expected["std_error"].item()
    np.testing.assert_allclose(get_limits(actual), get_limits(expected), atol=tolerance)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.floats(3, 12))
def test_scaling_equals_that_of_the_ordinary_rows(seed, log10_outlier):
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.normal(size=50), rng.exponential(size=50), np.arange(50) % 2])
    expected = [x.mean(axis=0), [*x.std(axis=0, ddof=1)[:2], 1]]
    for rows in x, np.vstack([x, np.full(3, -(10**log10_outlier))]):
        actual = compute_resistant_scaling(rows[None], np.ones(len(rows)))
        np.testing.assert_allclose(np.vstack(actual), expected)


@pytest.mark.parametrize("extreme_values", [[], [-30], [-999], [-999] * 3, [-9999], [-1e7] * 2])
def test_firth_is_flagged_exactly_when_extreme_rows_change_its_interval(extreme_values):
    expected = get_limits(fit_slope(generate_data("binomial"), "binomial", "firth"))
    actual = fit_slope(generate_data("binomial", extreme_values), "binomial", "firth")
    is_changed = not np.allclose(get_limits(actual), expected, atol=0.1)
    assert ("extreme x" in actual["status"].item()) == is_changed


@pytest.mark.parametrize("family", ["gaussian", "poisson", "negative_binomial"])
@pytest.mark.parametrize(("group_counts", "is_exact"), [([1, 1], True), ([1, 2, 3], False)])
def test_tied_group_flags_only_its_own_term(family, group_counts, is_exact):
    y = np.append(np.random.default_rng(0).poisson(3, 30), group_counts)
    methods = ["jackknife", "robust", "bayes_bootstrap"]
    data = {"y": y, "g": np.arange(len(y)) >= 30}
    table = bw.regress("y ~ g", data, family=family, methods=methods, draws=199, rng=1).table
    assert table["status"].str.contains("fit exactly").tolist() == [False] * 3 + [is_exact] * 3


def test_firth_is_rarely_flagged_for_a_lognormal_predictor():
    rng, statuses = np.random.default_rng(0), []
    for x in rng.lognormal(size=(40, 30)):
        data = {"x": x, "y": rng.logistic(size=30) < 0.3 * x - 0.5}
        statuses.append(fit_slope(data, "binomial", "firth")["status"].item())
    assert statuses.count("ok") >= 39


def test_weighted_scaling_equals_that_of_the_expanded_rows():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_cauchy((8, 40, 3)), rng.integers(1, 5, 40)
    expected = compute_resistant_scaling(x.repeat(weights, axis=1), np.ones(weights.sum()))
    np.testing.assert_allclose(compute_resistant_scaling(x, 1.0 * weights), expected)
