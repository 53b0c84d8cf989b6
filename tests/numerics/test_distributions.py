import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from bothways.core.streams import Stream
from bothways.numerics.beta import (
    compute_beta_quantile,
    compute_binomial_probabilities,
    compute_binomial_window,
)
from bothways.numerics.draws import Draws
from bothways.numerics.hamiltonian import sample_hmc
from bothways.numerics.importance import Proposal, sample_posterior

SHAPES = st.floats(-1.5, 2.7).map(lambda exponent: 10**exponent)


@given(SHAPES, SHAPES, st.floats(-12, -0.01).map(lambda exponent: 10**exponent))
def test_beta_quantiles_invert_the_cdf_of_mpmath(a, b, probability):
    with np.errstate(all="ignore"):
        t = float(compute_beta_quantile(a, b, probability))
    with mpmath.workdps(80):
        actual_probability = mpmath.betainc(a, b, 0, 1 / (1 + mpmath.exp(-t)), regularized=True)
    assert float(actual_probability) == pytest.approx(probability, rel=1e-8)


@given(st.integers(1, 10**7), st.floats(0, 1))
def test_binomial_window_probabilities_match_scipy(n, p):
    first_count, last_count = (int(bound) for bound in compute_binomial_window(n, p, 1e-16))
    with np.errstate(all="ignore"):
        actual = compute_binomial_probabilities(n, np.array([p]), first_count, last_count)[0]
    expected = np.exp(stats.binom.logpmf(np.arange(first_count, last_count + 1), n, p))
    assert actual == pytest.approx(expected, rel=1e-6, abs=1e-15)


def test_quantiles_ignore_nan_retain_infinity_and_invert_ranks():
    values = np.random.default_rng(0).normal(size=(1, 2, 200))
    values[0, 0, :30], values[0, 1, :30] = np.nan, np.inf
    with np.errstate(all="ignore"):
        draws = Draws(values)
        assert draws.compute_quantile(0.3)[0] == pytest.approx(
            np.nanquantile(values[0], 0.3, axis=1)
        )
        assert draws.compute_quantile(0.9)[0, 1] == np.inf
        assert draws.compute_rank(draws.compute_quantile(0.3))[0] == pytest.approx([0.3, 0.3])


class LogGammas:
    """Independent logs of Gamma(2) variables: skewed, with known moments."""

    def compute_log_density(self, points):
        return (2 * points - np.exp(points)).sum(axis=-1)

    def compute_gradient(self, points):
        return 2 - np.exp(points)

    def select_datasets(self, index):
        return self


@pytest.mark.parametrize("dimension", [2, 80])
def test_sampler_recovers_a_skewed_target_in_low_and_high_dimensions(dimension):
    proposal = Proposal(np.full((1, 1, dimension), np.log(2)), np.eye(dimension)[None, None] / 2)
    with np.errstate(all="ignore"):
        points, converged = sample_posterior(LogGammas(), proposal, 8000, Stream(0))
    assert converged.all()
    assert points[0].mean(axis=0) == pytest.approx(np.full(dimension, special.digamma(2)), abs=0.06)
    limits = np.quantile(points[0], [0.025, 0.975])
    assert limits == pytest.approx(np.log(stats.gamma(2).ppf([0.025, 0.975])), abs=0.08)


def test_chains_in_separate_modes_are_reported_as_not_converged():
    class SeparatedModes(LogGammas):
        def compute_log_density(self, points):
            return -0.5 * ((np.abs(points) - 500) ** 2).sum(axis=-1)

        def compute_gradient(self, points):
            return np.sign(points) * 500 - points

    modes = np.array([[500.0, 500], [-500, -500]])
    with np.errstate(all="ignore"):
        assert not sample_hmc(SeparatedModes(), modes, np.eye(2), 1000, np.random.default_rng(0))[1]
