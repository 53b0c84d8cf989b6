"""Bayes factors, tipping priors, prior sensitivity and prior–data conflict."""

import pickle

import numpy as np
import pytest
from helpers import generate_linear_data
from scipy import integrate, special, stats

import bothways as bw
from bothways.numerics import bayes_factors

# The differences in Student's sleep data.
SLEEP = {"gain": [1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4]}


def get_row(table, method, term="x"):
    return table.set_index(["term", "method"]).loc[term, method]


def integrate_factor(density, row, df, breakpoints):
    """Return ∫ density(θ) f((estimate − θ)/SE) dθ / f(t), by adaptive quadrature."""
    likelihood = stats.t(df, row.estimate, row.std_error)
    edges = [-np.inf, *sorted([*breakpoints, row.estimate]), np.inf]
    areas = integrate.tanhsinh(lambda x: density(x) * likelihood.pdf(x), edges[:-1], edges[1:])
    return areas.integral.sum() / likelihood.pdf(0)


def test_one_sample_factor_matches_r_bayesfactor():
    evidence = bw.regress("gain ~ 1", SLEEP, methods="ols").evidence
    assert evidence["method"].tolist() == ["jackknife", "ols"]
    assert evidence["bayes_factor"].iloc[1] == pytest.approx(17.25888, rel=1e-5)  # ttestBF


@pytest.mark.parametrize(("t", "df", "scale"), [(0, 3, 0.1), (2.5, 8, 2), (-6, 40, 30)])
def test_default_factor_matches_the_noncentral_t_integral(t, df, scale):
    marginal = integrate.quad(
        lambda mean: stats.nct.pdf(t, df, mean) * stats.cauchy.pdf(mean, 0, scale),
        -15,
        15,
        points=[0],
    )[0]
    actual = np.exp(bayes_factors.compute_cauchy_log_factor(t, df, np.array([scale])))
    assert actual == pytest.approx(marginal / stats.t.pdf(t, df), rel=1e-5)


@pytest.mark.parametrize("family", ["binomial", "poisson", "negative_binomial"])
def test_link_scale_factor_has_a_cauchy_prior_on_two_sds(family):
    data = generate_linear_data()
    result = bw.regress("event ~ x", data, family=family, methods="mle")
    scale = np.sqrt(0.5) / (2 * np.std(data["x"]))
    expected = [
        integrate_factor(stats.cauchy(0, k * scale).pdf, get_row(result.table, "mle"), np.inf, [0])
        for k in (1, 0.5, 2)
    ]
    actual = get_row(result.evidence, "mle")[
        ["bayes_factor", "bayes_factor_low", "bayes_factor_high"]
    ]
    assert actual.tolist() == pytest.approx([expected[0], min(expected), max(expected)], rel=1e-5)


@pytest.mark.parametrize("prior", [stats.norm(1, 0.4), stats.t(3, 0, 2), stats.halfnorm(0, 1)])
def test_user_prior_replaces_the_default(prior):
    options = {"methods": ["ols", "bayes_robust"], "prior": {"x": prior}}
    result = bw.regress("y ~ x", generate_linear_data(), **options)
    expected = integrate_factor(prior.pdf, get_row(result.table, "ols"), 58, [0])
    assert get_row(result.evidence, "ols").bayes_factor == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_factor_is_invariant_to_units_and_to_frequency_weights(seed):
    rng, data = np.random.default_rng(seed), generate_linear_data()
    data["copies"] = rng.integers(1, 4, len(data))
    a, b = 10.0 ** rng.uniform(-4, 4, 2)
    rescaled = data.loc[data.index.repeat(data["copies"])].eval(f"x = 3 - {a} * x\ny = {b} * y")
    weights = {"weights": "copies", "weight_type": "frequency"}
    weighted = bw.regress("y ~ x + z", data, methods="ols", **weights).evidence
    expanded = bw.regress("y ~ x + z", rescaled, methods="ols").evidence
    np.testing.assert_allclose(weighted["bayes_factor"], expanded["bayes_factor"], rtol=1e-6)


def test_claim_stops_holding_at_the_tipping_sd():
    data = generate_linear_data()
    evidence = bw.regress("y ~ x + z", data, methods="ols", claims=["x != 0", "x != 1.3"]).evidence
    assert evidence["tipping_sd"].isna().tolist() == [False, False, True, True]
    prior = {"x": (0, evidence["tipping_sd"][0])}
    row = get_row(
        bw.regress("y ~ x + z", data, methods="bayes_robust", prior=prior).table, "bayes_robust"
    )
    assert row.conf_low == pytest.approx(0, abs=1e-4 * row.std_error)


def test_counts_use_exact_marginal_likelihoods():
    one = bw.proportion(3, 25, prior=(2, 5), claims="p != 0.3").evidence
    expected = stats.betabinom.pmf(3, 25, 2, 5) / stats.binom.pmf(3, 25, 0.3)
    assert one["bayes_factor"].item() == pytest.approx(expected)
    two = bw.two_proportions([31, 5], 405, 18, 412).evidence
    log_factor = special.betaln(32, 375) + special.betaln(19, 395) - special.betaln(50, 769)
    assert two["bayes_factor"][0] == pytest.approx(np.exp(log_factor))
    assert two["group"].tolist() == [0, 1]


def test_ratio_of_zero_keeps_its_exact_factor():
    ratio, difference = (
        bw.two_proportions(0, 10, 5, 10, contrast=name).evidence
        for name in ("odds_ratio", "difference")
    )
    assert ratio["bayes_factor"].item() == difference["bayes_factor"].item()
    assert np.isnan(ratio["tipping_sd"].item())


def test_quantity_without_a_default_prior_has_a_reason_and_no_factor():
    options = {"family": "binomial", "effect": "x", "methods": "jackknife"}
    evidence = bw.regress("event ~ x", generate_linear_data(), **options).evidence
    assert evidence["bayes_factor"].isna().all()
    assert evidence["prior"].str.contains("no default prior").all()


@pytest.mark.parametrize(
    ("t", "n", "expected"),
    [(2.1, 20_000, "schools disagree"), (0.2, 2000, "speak against"), (0.9, 10, "too little data")],
)
def test_verdict_interprets_the_bayes_factor(t, n, expected):
    y = stats.zscore(stats.norm.ppf((np.arange(n) + 0.5) / n), ddof=1) + t / np.sqrt(n)
    assert expected in bw.regress("y ~ 1", {"y": y}, methods="ols").verdict["explanation"].item()


def test_sensitivity_matches_conjugate_normal_posteriors():
    result = bw.regress(
        "event ~ x", generate_linear_data(), family="binomial", methods="mle", primary="mle"
    )
    table = pickle.loads(pickle.dumps(result)).sensitivity
    sds = table["prior"].str.extract(r", ([\d.]+)\)", expand=False).astype(float).fillna(np.inf)
    fit = get_row(result.table, "mle")
    variances = 1 / (fit.std_error**-2 + sds**-2)
    low = variances * fit.estimate / fit.std_error**2 + stats.norm.ppf(0.025) * np.sqrt(variances)
    assert len(table) == 4
    np.testing.assert_allclose(table["conf_low"], low, atol=1e-3)
    np.testing.assert_allclose(table["odds_ratio_low"], np.exp(low), rtol=1e-3)


@pytest.mark.parametrize("cluster", [None, "g"])
@pytest.mark.parametrize(
    ("prior", "has_conflict"), [((1, 0.5), False), ((-2, 0.1), True), (stats.expon(4), True)]
)
def test_conflicting_prior_gets_a_note_and_a_vote(prior, has_conflict, cluster):
    options = {"methods": ["jackknife", "bayes_robust"], "prior": {"x": prior}, "cluster": cluster}
    result = bw.regress("y ~ x", generate_linear_data(), **options)
    assert any("conflicts" in note for note in result.notes) == has_conflict
    assert "your prior, bayes_robust" in result.verdict["explanation"].item()
    yours = result.sensitivity.set_index("prior").loc["yours", ["conf_low", "conf_high"]]
    assert yours.tolist() == get_row(result.table, "bayes_robust")[yours.index].tolist()
