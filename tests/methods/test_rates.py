"""Rates and paired proportions, against definitions that are solved independently."""

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import bothways as bw
from bothways.numerics.gamma import compute_gamma_quantile, compute_gamma_tail

Z = special.ndtri(0.975)
LIMITS = ["conf_low", "conf_high"]


def compute_limits(function, *counts, method, **options):
    return function(*counts, methods=method, **options).table.loc[0, LIMITS].to_numpy(float)


def maximize_likelihood(log_likelihood, low, high):
    options = {"xatol": 1e-13}
    return optimize.minimize_scalar(
        lambda x: -log_likelihood(x), bounds=(low, high), options=options
    ).x


@pytest.mark.parametrize("events", [1, 7, 450, 300_000])
def test_one_rate_limits_solve_their_definitions(events):
    table = bw.estimate_rate(
        events, 2.5, methods=["garwood", "mid_p", "score", "wald", "bayes"]
    ).table
    garwood, mid_p, score, wald, bayes = table[LIMITS].to_numpy() * 2.5
    assert stats.poisson.cdf([events - 1, events], garwood) == pytest.approx([0.975, 0.025])
    mid_cdf = stats.poisson.cdf([[events - 1], [events]], mid_p).mean(axis=0)
    assert mid_cdf == pytest.approx([0.975, 0.025])
    assert (events - score) / np.sqrt(score) == pytest.approx([Z, -Z])
    assert wald == pytest.approx(np.maximum(events + np.array([-Z, Z]) * np.sqrt(events), 0))
    assert bayes == pytest.approx(stats.gamma(events + 0.5).interval(0.95), rel=1e-10)


def test_zero_events_give_the_closed_forms():
    table = bw.estimate_rate(0, 4).table.set_index("method")
    expected = np.array([-np.log(0.025), -np.log(0.05), Z**2]) / 4
    assert table["conf_high"][:3].tolist() == pytest.approx(expected)
    assert table["conf_low"][:3].tolist() == [0, 0, 0]


@pytest.mark.parametrize("shape", [100_001, 10**8])
def test_gamma_tails_match_poisson_sums_where_scipy_truncates(shape):
    for z in (-7, -5, 0, 2, 6):
        mean = shape + z * np.sqrt(shape)
        counts = np.arange(shape - 15 * int(shape**0.5), shape + 15 * int(shape**0.5))
        weights = special.softmax(np.cumsum(np.log(mean / counts)))
        for is_upper, tail in enumerate([weights[counts >= shape], weights[counts < shape]]):
            with np.errstate(all="ignore"):
                actual = compute_gamma_tail(shape, np.log(mean), is_upper)
                quantile = compute_gamma_quantile(shape, tail.sum(), is_upper)
            assert actual == pytest.approx(tail.sum(), rel=1e-7, abs=0)
            assert tail.sum() > 0.6 or quantile == pytest.approx(np.log(mean), rel=1e-11)


@pytest.mark.parametrize(
    ("method", "binomial_method"),
    [
        ("conditional_exact", "clopper_pearson"),
        ("mid_p", "mid_p"),
        ("score", "wilson"),
        ("wald", "logit"),
        ("bayes", "jeffreys"),
    ],
)
def test_ratio_limits_are_the_odds_of_the_conditional_proportion(method, binomial_method):
    p = compute_limits(bw.proportion, 11, 34, method=binomial_method)
    actual = compute_limits(bw.compare_rates, 11, 800, 23, 3011, method=method)
    assert actual == pytest.approx(p / (1 - p) * 3011 / 800, rel=1e-9)


def test_ratio_with_zero_events_is_unbounded():
    table = bw.compare_rates([0, 3, 0], 10, [4, 0, 0], 20, methods="conditional_exact").table
    assert table["conf_low"].tolist() == pytest.approx([0, 2 / (0.025 ** (-1 / 3) - 1), 0])
    assert table["conf_high"].tolist() == pytest.approx([2 * (0.025**-0.25 - 1), np.inf, np.inf])
    assert table["p_value"][2] == 1
    assert bw.compare_rates(0, 10, 4, 20, methods="wald").table["status"][0].startswith("failed")


RATE_PAIRS = [(11, 800, 23, 3011), (0, 2, 5, 0.1), (0, 3, 0, 700), (900, 1, 1, 50)]


@pytest.mark.parametrize(("y1", "t1", "y2", "t2"), RATE_PAIRS)
def test_difference_score_limits_use_the_constrained_mle(y1, t1, y2, t2):
    limits = compute_limits(bw.compare_rates, y1, t1, y2, t2, method="score", contrast="difference")
    for limit, expected in zip(limits, (Z, -Z)):
        rate2 = maximize_likelihood(
            lambda r, d=limit: stats.poisson.logpmf([y1, y2], [(r + d) * t1, r * t2]).sum(),
            max(0, -limit),
            max(0, -limit) + 20,
        )
        se = np.sqrt((rate2 + limit) / t1 + rate2 / t2)
        assert (y1 / t1 - y2 / t2 - limit) / se == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("prior", [(0.5, 0), (3, 2)])
@pytest.mark.parametrize(("y1", "t1", "y2", "t2"), RATE_PAIRS)
def test_difference_posterior_matches_adaptive_quadrature(y1, t1, y2, t2, prior):
    options = {"method": "bayes", "contrast": "difference", "prior": prior}
    (a1, a2), (b1, b2) = np.add([y1, y2], prior[0]), np.add([t1, t2], prior[1])

    def compute_cdf(c):
        def integrand(u):
            return special.gammainc(a1, b1 * max(special.gammaincinv(a2, u) / b2 + c, 0))

        return integrate.quad(integrand, special.gammainc(a2, b2 * max(-c, 0)), 1)[0]

    limits = compute_limits(bw.compare_rates, y1, t1, y2, t2, **options)
    assert list(map(compute_cdf, limits)) == pytest.approx([0.025, 0.975], abs=2e-6)


PAIRED_TABLES = [(69, 6, 16, 70), (5, 0, 0, 9), (0, 12, 0, 3), (1, 40, 55, 0)]


@pytest.mark.parametrize(("a", "b", "c", "d"), PAIRED_TABLES)
def test_tango_limits_use_the_constrained_mle(a, b, c, d):
    n, limits = (
        a + b + c + d,
        compute_limits(bw.compare_paired_proportions, a, b, c, d, method="tango"),
    )
    for limit, expected in zip(limits, (Z, -Z)):
        q = maximize_likelihood(
            lambda q, x=limit: special.xlogy([b, c, a + d], [q + x, q, 1 - 2 * q - x]).sum(),
            max(0, -limit),
            (1 - limit) / 2,
        )
        statistic = (b - c - n * limit) / np.sqrt(n * (2 * q + limit * (1 - limit)))
        assert statistic == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("a", "b", "c", "d"), PAIRED_TABLES)
def test_paired_posterior_matches_another_factorization(a, b, c, d):
    """The difference is s(2θ − 1), for the discordant share s and the first's share θ of that."""

    def compute_cdf(limit):
        def integrand(u):
            s = special.betaincinv(b + c + 2.5, a + d + 4, u)
            return special.betainc(b + 2, c + 0.5, np.clip((1 + limit / s) / 2, 0, 1))

        kink = special.betainc(b + c + 2.5, a + d + 4, abs(limit))
        return integrate.quad(integrand, kink, 1)[0] + kink * (limit > 0)

    options = {"method": "bayes", "prior": (1, 2, 0.5, 3)}
    limits = compute_limits(bw.compare_paired_proportions, a, b, c, d, **options)
    assert list(map(compute_cdf, limits)) == pytest.approx([0.025, 0.975], abs=2e-6)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("wald", (-0.520, -0.052)),
        ("bonett_price", (-0.508, -0.013)),
        ("newcombe", (-0.507, -0.026)),
    ],
)
def test_paired_closed_forms_match_the_published_example(method, expected):
    """Airway hyper-responsiveness in 21 children, as in Fagerland, Lydersen and Laake (2014)."""
    actual = compute_limits(bw.compare_paired_proportions, 1, 1, 7, 12, method=method)
    assert actual == pytest.approx(expected, abs=6e-4)


@pytest.mark.parametrize(
    ("function", "counts", "options"),
    [
        (bw.estimate_rate, (10**12, 3.5), {}),
        (bw.compare_rates, (10**12, 3.5, 4 * 10**11, 1e-3), {}),
        (bw.compare_rates, (10**12, 3.5, 4 * 10**11, 2), {"contrast": "difference"}),
        (bw.compare_paired_proportions, (10**12, 10**11, 3 * 10**11, 10**12), {}),
        (bw.two_proportions, (4e12, 1e13, 3e12, 1e13), {"contrast": "odds_ratio"}),
    ],
)
def test_every_method_is_normal_at_the_largest_counts(function, counts, options):
    table = function(*counts, **options).table
    z = table[LIMITS].sub(table["estimate"], axis=0).div(table["std_error"], axis=0)
    assert z.to_numpy() == pytest.approx(np.tile([-Z, Z], (len(table), 1)), abs=1e-4)


def test_integrated_hypergeometric_tails_match_their_sums(monkeypatch):
    def compute_results():
        options = {"contrast": "odds_ratio", "methods": "conditional_exact"}
        table = bw.two_proportions(2e6, 9e9, 2.004e6, 9e9, **options).table
        return np.append(np.log(table.loc[0, LIMITS].to_numpy(float)), table["p_value"])

    summed = compute_results()
    monkeypatch.setattr("bothways.numerics.hypergeometric._MAX_SUMMED_WINDOW", 0)
    assert compute_results() == pytest.approx(summed, rel=1e-5)


def test_random_counts_respect_swapping_and_units():
    rng = np.random.default_rng(0)
    y1, y2, both, neither = np.floor(10 ** rng.uniform(-1, rng.choice([2, 9], 40), (4, 40)))
    t1, t2 = 10 ** rng.uniform(-3, 3, (2, 40))

    def get_limits(result):
        assert (result.table["status"] == "ok").all()
        return result.table[LIMITS].to_numpy()

    options = {"methods": ["score", "bayes"], "contrast": "difference"}
    pairs = [
        (
            get_limits(bw.compare_rates(y1, t1, y2, t2, **options)),
            -1e9 * get_limits(bw.compare_rates(y2, 1e9 * t2, y1, 1e9 * t1, **options)),
        ),
        (
            get_limits(bw.compare_paired_proportions(both, y1, y2, neither + 1)),
            -get_limits(bw.compare_paired_proportions(neither + 1, y2, y1, both)),
        ),
    ]
    for original, swapped in pairs:
        assert (np.abs(original - swapped[:, ::-1]) < 1e-6 * np.diff(original)).all()
