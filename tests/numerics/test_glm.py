"""Logistic and Poisson fits are right under extreme values, rescaling and separation."""

import mpmath
import numpy as np
import pytest
from scipy import optimize, special, stats

import bothways as bw
from bothways.numerics.conditioning import standardize_columns
from bothways.numerics.glm import GeneralizedLinearModel, RowDerivatives
from bothways.numerics.mle import fit_regular, fit_stiff

CRITICAL_DEVIANCE = stats.chi2.ppf(0.95, 1)


def fit_logistic(x, y, method, **options):
    data = {f"x{j}": column for j, column in enumerate(x.T)} | {"y": y}
    return bw.regress("y ~ .", data, family="binomial", methods=[method], rng=0, **options).table


def add_intercept(x):
    return np.column_stack([np.ones(len(x)), x])


def generate_logistic_data(rng, row_count=40, slope=1):
    x = rng.normal(size=(row_count, 2))
    return x, (rng.random(row_count) < special.expit(slope * (x[:, 0] - x[:, 1] / 2))) * 1.0


@mpmath.workdps(80)
def evaluate_exactly(design, y, beta):
    """Return the Newton step, standard errors and HC2 standard errors."""
    to_mpf = np.vectorize(mpmath.mpf, otypes=[object])
    design, signs = to_mpf(design), 2 * y - 1
    margins = signs * (design @ to_mpf(beta))
    errors = np.array([1 / (1 + mpmath.exp(margin)) for margin in margins])
    weights = errors * (1 - errors)
    covariance = np.array((mpmath.matrix(((design.T * weights) @ design).tolist()) ** -1).tolist())
    influence = covariance @ design.T * signs * errors
    leverage = (design @ covariance * design).sum(axis=1) * weights
    variances = np.array([covariance.diagonal(), influence**2 @ (1 / (1 - leverage))], float)
    return influence.sum(axis=1).astype(float), *np.sqrt(variances)


def assert_exact_maximum(x, y):
    table = fit_logistic(x, y, "mle")
    assert (table.status == "ok").all()
    step, standard_errors, robust_errors = evaluate_exactly(add_intercept(x), y, table.estimate)
    assert np.abs(step / standard_errors).max() < 1e-5
    np.testing.assert_allclose(table.std_error, standard_errors, rtol=1e-4)
    np.testing.assert_allclose(fit_logistic(x, y, "robust").std_error, robust_errors, rtol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_mle_is_exact_with_an_extreme_value(seed):
    rng = np.random.default_rng(seed)
    x, y = generate_logistic_data(rng)
    x[0, 0], y[0] = 10 ** rng.uniform(3, 14), seed % 2
    assert_exact_maximum(x * 10 ** rng.uniform(-8, 8, 2), y)


@pytest.mark.parametrize("overlap", [1e-2, 1e-5, 1e-8, 1e-11])
def test_mle_is_exact_near_separation(overlap):
    magnitudes = np.random.default_rng(1).uniform(1, 10, 20)
    x = np.r_[-magnitudes[:10], magnitudes[10:], -overlap, overlap]
    assert_exact_maximum(x[:, None], np.r_[np.zeros(10), np.ones(10), 1, 0])


@pytest.mark.parametrize("method", ["mle", "profile", "robust", "pairs", "bayes_bootstrap"])
def test_a_perfectly_predicted_extreme_row_does_not_change_results(method):
    """At x = 1000 the row's likelihood is already 1 to machine precision."""
    x, y = generate_logistic_data(np.random.default_rng(2), 80, 2)
    tables = []
    for x[0, 0], y[0] in ((1e3, 1), (1e12, 1)):
        table = fit_logistic(x, y, method, draws=199)
        tables.append(table[["estimate", "conf_low", "conf_high"]].to_numpy())
    np.testing.assert_allclose(*tables, rtol=1e-3, atol=1e-3)


def test_refits_with_an_extreme_value_do_not_tie_with_the_null_value():
    """Resamples with the misfitting row have a slope just below 0, at either magnitude."""
    x, y = generate_logistic_data(np.random.default_rng(2), 60)
    p_values = []
    for x[0, 0], y[0] in ((1e3, 0), (1e8, 0)):
        p_values.append(fit_logistic(x, y, "pairs", draws=199).p_value[1])
    assert p_values[1] == pytest.approx(p_values[0], abs=1 / 200)  # less than one draw
    assert p_values[1] < 0.9


@pytest.mark.parametrize("seed", range(10))
def test_infinite_estimates_match_a_linear_program(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-1, 2, (14, 3)).astype(float)
    y = (rng.random(14) < special.expit(3 * x[:, 0] + x[:, 1])) * 1.0
    constraints = add_intercept(x) * (1 - 2 * y)[:, None]
    extremes = [
        optimize.linprog(cost, constraints, np.zeros(14), bounds=(-1, 1)).fun
        for cost in np.vstack([np.eye(4), -np.eye(4)])
    ]
    expected = np.reshape(extremes, (2, 4)).min(axis=0) < -1e-6
    table = fit_logistic(x * 10 ** rng.uniform(-6, 6, 3), y, "mle")
    assert table.status.str.contains("separation").tolist() == expected.tolist()


def compute_penalized_log_likelihood(points, design, y):
    eta = points @ design.T
    information = (design.T * (special.expit(eta) * special.expit(-eta))[:, None]) @ design
    return eta @ y - np.logaddexp(0, eta).sum(axis=1) + np.linalg.slogdet(information)[1] / 2


def search_likelihood_region(estimate, design, y, rng, size=150):
    """Return points of Firth's 95% region, from Metropolis chains that are biased outward."""
    threshold = compute_penalized_log_likelihood(estimate[None], design, y) - CRITICAL_DEVIANCE / 2
    points = estimate * rng.uniform(0, 5, (size, 1)) + rng.normal(size=(size, len(estimate)))
    margins, interior = compute_penalized_log_likelihood(points, design, y) - threshold, []
    for penalty in np.linspace(1, 12, 200):
        differences = rng.permutation(points) - rng.permutation(points)
        proposals = points + rng.exponential(0.2, (size, 1)) * differences
        new_margins = compute_penalized_log_likelihood(proposals, design, y) - threshold
        radii = np.linalg.norm([proposals, points] / (np.abs(estimate) + 1), axis=2)
        log_ratio = penalty * (np.minimum(new_margins, 0) - np.minimum(margins, 0))
        accepted = log_ratio + 1.5 * (radii[0] - radii[1]) > np.log(rng.random(size))
        points[accepted], margins[accepted] = proposals[accepted], new_margins[accepted]
        interior.append(proposals[new_margins > 0])
    return np.vstack([estimate, *interior])


@pytest.mark.parametrize("seed", [107, 125, 226])
def test_firth_limits_are_the_hull_of_the_likelihood_region(seed):
    rng = np.random.default_rng(seed)
    n, p = int(rng.integers(12, 40)), int(rng.integers(2, 5))
    x = np.round(rng.normal(size=(n, p)), 2)
    y = (rng.random(n) < special.expit(x @ rng.normal(size=p) * 20)) * 1.0
    table = fit_logistic(x, y, "firth")
    points = search_likelihood_region(table.estimate.to_numpy(), add_intercept(x), y, rng)
    assert (table.status == "ok").all()
    assert (table.conf_low <= points.min(axis=0)).all()
    assert (table.conf_high >= points.max(axis=0)).all()
    assert (table.conf_high - table.conf_low < 1.5 * np.ptp(points, axis=0)).all()


def test_firth_limits_reach_the_mode_that_an_extreme_row_adds():
    """Near a slope of 0, the extreme row adds log(x) to the penalty."""
    x, y = generate_logistic_data(np.random.default_rng(0), 150)
    x, y = np.append(x[:, 0], 999_999)[:, None], np.append(y, 1)
    table = fit_logistic(x, y, "firth")
    points = np.array([table.estimate, [special.logit(y.mean()), 0]])
    maximum, at_zero = compute_penalized_log_likelihood(points, add_intercept(x), y)
    assert 0 < 2 * (maximum - at_zero) < CRITICAL_DEVIANCE
    assert table.conf_low[1] < 0 < 0.5 < table.conf_high[1]


def test_large_counts_match_the_closed_form():
    data = {"events": [1, 5 * 10**11], "trials": [10**12] * 2, "x": [0, 1]}
    result = bw.regress("events / trials ~ x", data, family="binomial", methods=["mle"])
    table = result.table
    np.testing.assert_allclose(table.estimate, np.array([-1, 1]) * np.log(1e12 - 1), rtol=1e-8)
    np.testing.assert_allclose(table.std_error, 1, rtol=1e-6)


class PoissonModel(GeneralizedLinearModel):
    def differentiate_rows(self, eta, response, weights):
        mean = np.exp(np.minimum(eta, 300))
        value = np.vecdot(weights, response * eta - mean)
        return RowDerivatives(value, weights * (response - mean), weights * mean)

    def compute_recession_signs(self):
        return -1.0 * (self.response == 0)


@pytest.mark.parametrize("is_stiff", [False, True])
def test_another_family_needs_only_its_row_derivatives(is_stiff):
    rng = np.random.default_rng(0)
    groups = np.arange(30) % 3
    indicators = np.eye(3)[groups]
    exposure, weights = rng.uniform(1, 50, (2, 4, 30))
    counts = rng.poisson(exposure / 10).astype(float)
    counts[1, groups == 2] = weights[2, groups == 1] = 0
    design = add_intercept(indicators[:, 1:])
    if is_stiff:
        q, to_terms = standardize_columns(design[None], 0)
    else:
        basis, upper = np.linalg.qr(design)
        q, to_terms = basis.T[None], np.linalg.inv(upper)[None]
    model = PoissonModel(q, counts, weights, np.ones(1), np.log(exposure), is_stiff=is_stiff)
    with np.errstate(all="ignore"):
        solution = (fit_stiff if is_stiff else fit_regular)(model, np.zeros((1, 3)), to_terms)
        log_rates = np.log((weights * counts) @ indicators / ((weights * exposure) @ indicators))
    assert solution.is_valid.all()
    expected = log_rates - log_rates[:, :1] * [0, 1, 1]
    np.testing.assert_allclose(solution.estimate, expected, atol=1e-7)


@pytest.mark.parametrize("fit", [fit_regular, fit_stiff])
def test_the_signs_of_infinite_estimates_match_a_linear_program(fit):
    rng = np.random.default_rng(0)
    design = add_intercept(rng.integers(-2, 3, (12, 3)).astype(float))
    counts = rng.poisson(0.25, (20, 12)).astype(float)
    basis, upper = np.linalg.qr(design)
    to_terms, weights = np.linalg.inv(upper)[None], np.ones(counts.shape)
    model = PoissonModel(basis.T[None], counts, weights, np.ones(1), is_stiff=fit is fit_stiff)
    with np.errstate(all="ignore"):
        solution = fit(model, np.zeros((1, 4)), to_terms)
        estimates = solution.mask_undefined_limits(model, to_terms)[solution.is_valid]
    assert np.isnan(estimates).any() and np.isinf(estimates).any()
    for y, estimate in zip(counts[solution.is_valid], estimates):
        constraints = design, np.zeros(12), design[y > 0], 0 * y[y > 0]
        can_fall, can_rise = (
            np.array([optimize.linprog(c, *constraints, bounds=(-1, 1)).fun < -1e-6 for c in costs])
            for costs in (np.eye(4), -np.eye(4))
        )
        expected = np.select([can_rise & can_fall, can_rise, can_fall], [np.nan, np.inf, -np.inf])
        np.testing.assert_array_equal(np.where(np.isfinite(estimate), 0, estimate), expected)
