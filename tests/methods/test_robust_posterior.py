"""`bayes_robust` against quadrature of its definition."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from helpers import generate_linear_data, get_limits
from scipy import optimize, special, stats

import bothways as bw

DATA = generate_linear_data()


def fit_table(method, **options):
    return bw.regress("y ~ x + z", DATA, methods=method, cluster="g", rng=0, **options).table


def get_t_likelihood():
    row = fit_table("jackknife").iloc[1]
    critical_value = (row.conf_high - row.estimate) / row.std_error
    df = optimize.brentq(lambda df: stats.t.ppf(0.975, df) - critical_value, 1, 1e3)
    return stats.t(df, row.estimate, row.std_error)


def test_flat_prior_equals_the_jackknife():
    np.testing.assert_array_equal(
        get_limits(fit_table("bayes_robust")), get_limits(fit_table("jackknife"))
    )


@pytest.mark.parametrize(
    "build_prior",
    [
        lambda center, se: stats.norm(center - 2 * se, se),
        lambda center, se: stats.norm(center - 12 * se, 3 * se),
        lambda center, se: stats.cauchy(center + 3 * se, se / 5),
        lambda center, se: stats.halfnorm(center + se, 4 * se),
        lambda center, se: stats.Uniform(a=center - se, b=center + 9 * se),
    ],
)
def test_posterior_of_the_term_is_prior_times_t(build_prior):
    likelihood = get_t_likelihood()
    center, se = likelihood.args[1:]
    prior, grid = build_prior(center, se), center + se * np.linspace(-60, 60, 600_001)
    mass = prior.pdf(grid) * likelihood.pdf(grid)
    mass /= mass.sum()
    row = fit_table("bayes_robust", prior={"x": prior}).iloc[1]
    expected = [mass @ grid, *np.interp([0.025, 0.975], mass.cumsum(), grid)]
    np.testing.assert_allclose(
        [row.estimate, row.conf_low, row.conf_high], expected, atol=1e-3 * se
    )


@pytest.mark.parametrize("terms", [["x"], ["x", "z"]])
def test_nearly_normal_priors_agree_with_normal_ones_for_every_term(terms):
    flat = fit_table("jackknife").set_index("term")
    normal = {
        term: (flat.estimate[term] - 2 * flat.std_error[term], flat.std_error[term])
        for term in terms
    }
    expected = fit_table("bayes_robust", prior=normal)
    actual = fit_table("bayes_robust", prior={k: stats.t(1e6, *v) for k, v in normal.items()})
    tolerance = (1e-3 * expected["std_error"] + 4 * actual["mc_error"]).to_numpy()[:, None]
    assert (np.abs(get_limits(actual) - get_limits(expected)) < tolerance).all()


def test_prior_votes_with_clusters():
    prior = {"x": stats.laplace(0, 1e-3)}
    result = bw.regress("y ~ x", DATA, cluster="g", prior=prior, draws=199, rng=0)
    assert result.verdict["outcome"].item() == "depends"
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


@pytest.mark.parametrize(
    ("method", "prior", "message"),
    [
        ("bayes", stats.t(3), "only the method bayes_robust"),
        ("bayes_robust", stats.poisson(3), "continuous SciPy distribution"),
        ("bayes_robust", stats.norm(0, -1), "valid parameters"),
    ],
)
def test_unusable_prior_is_refused(method, prior, message):
    with pytest.raises(bw.InputError, match=message):
        fit_table(method, prior={"x": prior})


def generate_trial(n=200):
    rng = np.random.default_rng(0)
    arm, x = np.arange(n) % 2, rng.normal(size=n)
    return {"arm": arm, "x": x, "y": 1 * (rng.random(n) < special.expit(2.5 * arm + x - 2))}


def fit_risk_difference(prior):
    options = {"family": "binomial", "effect": "arm", "prior": prior, "rng": 0}
    return bw.regress(
        "y ~ arm + x", generate_trial(), methods="bayes_robust", **options
    ).table.iloc[0]


def sample_risk_difference(index, prior, draw_count=10_000):
    """Sample the definition directly, with n × n matrices and a grid for the term `index`."""
    data, rng = generate_trial(), np.random.default_rng(1)
    x = np.column_stack([np.ones(200), data["arm"], data["x"]])
    fit = sm.GLM(data["y"], x, sm.families.Binomial()).fit()

    def compute_effect(b, weights):
        eta = b[:, :1] + b[:, 2:] * data["x"]
        return np.average(special.expit(eta + b[:, 1:2]) - special.expit(eta), 1, weights)

    jacobian = optimize.approx_fprime(fit.params, lambda b: compute_effect(b[None], None)[0])
    whitened = x * np.sqrt(fit.mu * (1 - fit.mu))[:, None]
    annihilator = np.eye(200) - whitened @ np.linalg.pinv(whitened)
    deletions = np.linalg.pinv(whitened) / annihilator.diagonal()
    gram = annihilator * np.outer(jacobian @ deletions, jacobian @ deletions)
    df = gram.trace() ** 2 / np.sum(gram**2)
    influence = deletions * fit.resid_pearson
    scale = influence @ influence.T * (jacobian @ fit.cov_params() @ jacobian) / gram.trace()
    grid, variance = np.linspace(-10, 10, 200_001), scale[index, index]
    mass = prior.pdf(grid) * stats.t.pdf(grid, df, fit.params[index], variance**0.5)
    shift = rng.choice(grid, draw_count, p=mass / mass.sum()) - fit.params[index]
    precision = rng.gamma((df + 1) / 2, 2 / (df + shift**2 / variance))
    residual_scale = scale - np.outer(scale[index], scale[index]) / variance
    noise = rng.multivariate_normal(np.zeros(3), residual_scale, draw_count)
    b = fit.params + np.outer(shift, scale[index] / variance) + noise / precision[:, None] ** 0.5
    return compute_effect(b, rng.exponential(size=(draw_count, 200)))


@pytest.mark.parametrize(
    ("term", "prior"),
    [("arm", stats.norm(0, 0.01)), ("arm", stats.laplace(-1, 0.05)), ("x", stats.norm(3, 0.1))],
)
def test_a_nonlinear_effect_follows_a_conflicting_prior_on_a_coefficient(term, prior):
    draws = sample_risk_difference(1 + (term == "x"), prior)
    row = fit_risk_difference({term: prior})
    np.testing.assert_allclose(
        [row.estimate, row.conf_low, row.conf_high],
        [draws.mean(), *np.quantile(draws, [0.025, 0.975])],
        atol=0.15 * draws.std(),  # about 4 Monte Carlo SEs of a limit
    )


def test_priors_on_a_coefficient_and_on_the_effect_both_apply():
    draws, effect_prior = sample_risk_difference(2, stats.norm(3, 0.1)), stats.norm(0.25, 0.03)
    expected = np.average(draws, weights=effect_prior.pdf(draws))
    row = fit_risk_difference({"x": (3, 0.1), "effect": effect_prior})
    assert row.estimate == pytest.approx(expected, abs=0.15 * row.std_error)


@pytest.mark.parametrize("cluster", ["g", ["h", "g"]])
def test_a_vague_prior_keeps_the_clustered_error_of_the_average(cluster):
    rng, g, h = np.random.default_rng(0), np.arange(240) // 20, np.arange(240) % 10
    arm, x = rng.integers(2, size=240), rng.normal(size=12)[g]
    data = {"y": 3 * arm * x + rng.normal(size=240), "arm": arm, "x": x, "g": g, "h": h}
    options = {"effect": "arm", "cluster": cluster, "prior": {"x": (0, 100)}, "rng": 0}
    table = bw.regress("y ~ arm * x", data, methods=["jackknife", "bayes_robust"], **options).table
    expected, actual = table["conf_high"] - table["conf_low"]
    assert actual == pytest.approx(expected, rel=0.1)
