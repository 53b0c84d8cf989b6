"""Prior densities with narrow features, and posteriors that can be pickled."""

import pickle

import mpmath
import numpy as np
import pytest
from scipy import special, stats

from bothways import InputError
from bothways.methods.proportion.priors import parse_prior

SUCCESSES, FAILURES = 3, 22


def compute_posterior_mean(prior):
    with np.errstate(all="ignore"):
        posterior = parse_prior(prior).compute_posterior(
            np.array([SUCCESSES]), np.array([FAILURES])
        )
        return posterior.compute_moments()[0][0]


def compute_point_mass_mean(locations, masses):
    """Return the posterior mean under a uniform density plus point masses."""
    weights = masses * locations**SUCCESSES * (1 - locations) ** FAILURES
    numerator = np.sum(weights * locations) + special.beta(SUCCESSES + 2, FAILURES + 1)
    return numerator / (np.sum(weights) + special.beta(SUCCESSES + 1, FAILURES + 1))


def compute_scalar_density(p):
    return 2.0 if p < 0.2 else 1.0


@pytest.mark.parametrize("sd", [1e-4, 3e-5, 1e-5, 1e-6, 1e-7])
def test_normal_spikes_match_point_masses(sd):
    rng = np.random.default_rng(round(1 / sd))
    locations, masses = rng.uniform(0.01, 0.5, 4), 10 ** rng.uniform(-2, 1, 4)

    def compute_density(p):
        kernels = np.exp(-np.minimum(((p - locations[:, None]) / sd) ** 2 / 2, 700))
        return 1 + masses @ kernels / (sd * np.sqrt(2 * np.pi))

    expected = compute_point_mass_mean(locations, masses)
    assert compute_posterior_mean(compute_density) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("location", [1e-9, 1e-4, 0.6180339, 1 - 1e-6])
def test_a_spike_without_background_is_the_posterior(location):
    sd = 1e-6 * min(location, 1 - location) ** 0.8
    actual = compute_posterior_mean(lambda p: np.exp(-(((p - location) / sd) ** 2) / 2))
    assert abs(actual - location) < sd / 10


def test_narrow_boxes_match_point_masses():
    expected = compute_point_mass_mean(np.array([0.2345]), 1)
    vectorized = compute_posterior_mean(lambda p: 1 + (abs(p - 0.2345) < 1e-6) / 2e-6)
    scalar = compute_posterior_mean(lambda p: 1 + (0.234495 < p < 0.234505) / 1e-5)
    assert [vectorized, scalar] == pytest.approx([expected, expected], rel=1e-5)


@pytest.mark.parametrize(
    ("location", "sd"),
    [(0.3, 1e-8), (0.1234, 1e-10), (1 / 3, 1e-10), (1e-6, 1e-13), (2e-30, 1e-34)],
)
def test_spikes_below_the_scan_resolution_are_found_at_round_numbers(location, sd):
    mass = 1e-4 / location**SUCCESSES
    actual = compute_posterior_mean(lambda p: 1 + mass * stats.norm.pdf(p, location, sd))
    assert actual == pytest.approx(compute_point_mass_mean(np.array([location]), mass), rel=1e-5)


def test_an_open_box_that_starts_at_a_round_number_is_found():
    actual = compute_posterior_mean(lambda p: 1 + (0.3 < p < 0.3 + 1e-8) / 1e-8)
    assert actual == pytest.approx(compute_point_mass_mean(np.array([0.3]), 1), rel=1e-5)


def test_hundreds_of_spikes_are_all_integrated():
    locations = (np.arange(700) + 0.5) / 700
    actual = compute_posterior_mean(
        lambda p: 1 + stats.norm.pdf(p * 700 % 1, 0.5, 1e-3) * (p < 0.7)
    )
    assert actual == pytest.approx(compute_point_mass_mean(locations[:490], 1 / 700), rel=1e-6)


def test_a_narrow_component_of_a_scipy_mixture_is_found():
    components = [stats.Normal(mu=np.e / 10, sigma=1e-10), stats.Uniform(a=0.0, b=1.0)]
    actual = compute_posterior_mean(stats.Mixture(components, weights=[0.01, 0.99]))
    assert actual == pytest.approx(compute_point_mass_mean(np.array([np.e / 10]), 1 / 99), rel=1e-6)


@pytest.mark.parametrize(("a", "b"), [(3e6, 7e6), (3e13, 7e13), (0.5, 1e15)])
def test_the_evidence_of_a_concentrated_beta_matches_mpmath(a, b):
    posterior = parse_prior((a, b)).compute_posterior(np.array([SUCCESSES]), np.array([FAILURES]))
    with mpmath.workdps(60):
        ratio = mpmath.rf(a, SUCCESSES) * mpmath.rf(b, FAILURES)
        expected = mpmath.log(ratio / mpmath.rf(mpmath.mpf(a) + b, SUCCESSES + FAILURES))
    assert posterior.log_evidence[0] == pytest.approx(float(expected), abs=1e-9)


@pytest.mark.parametrize(("location", "sd"), [(0.3, 1e-15), (0.3, 1e-20), (1, 1e-16)])
def test_a_spike_at_floating_point_resolution_is_rejected(location, sd):
    with pytest.raises(InputError, match="too narrow to integrate"):
        parse_prior(lambda p: 1 + stats.norm.pdf(p, location, sd))


def test_a_beta_at_floating_point_resolution_is_rejected():
    with pytest.raises(InputError, match="too narrow"):
        parse_prior([(1, 3e17, 7e17), (1, 1, 1)])


@pytest.mark.parametrize("prior", [stats.norm(0.3, 0.1), np.sqrt, compute_scalar_density])
def test_a_density_can_be_pickled(prior):
    restored = pickle.loads(pickle.dumps(parse_prior(prior)))
    assert compute_posterior_mean(restored) == compute_posterior_mean(prior)


def test_the_pdf_of_a_distribution_is_read_with_its_quantiles():
    components = [stats.Normal(mu=np.e / 10, sigma=1e-10), stats.Uniform(a=0.0, b=1.0)]
    actual = compute_posterior_mean(stats.Mixture(components, weights=[0.5, 0.5]).pdf)
    assert actual == pytest.approx(compute_point_mass_mean(np.array([np.e / 10]), 1), rel=1e-6)


def test_a_distribution_with_a_spike_between_its_tested_quantiles_is_rejected():
    edges = [0, np.e / 10, np.e / 10 + 1e-10, 1]
    prior = stats.rv_histogram((np.diff(edges) * 0.99 + [0, 0.01, 0], edges), density=False)
    with pytest.raises(InputError, match=r"the integral of its density is 0\.99"):
        parse_prior(prior)


@pytest.mark.parametrize(
    "prior",
    [
        stats.arcsine(),
        stats.powerlaw(0.01),
        stats.norm(-1, 0.1),
        stats.norm(2, 0.1),
        stats.cauchy(),
    ],
)
def test_poles_and_truncation_are_not_mistaken_for_a_missed_spike(prior):
    assert 0 < compute_posterior_mean(prior) < 1
