"""The log densities of count models agree with SciPy's, and their gradients with differences."""

import numpy as np
import pytest
from scipy import stats

from bothways.models.families.poisson import PoissonModel
from bothways.numerics.funnel import Funnel, FunnelTarget
from bothways.numerics.negative_binomial import NegativeBinomialModel
from bothways.numerics.negative_binomial_posterior import JointPosterior
from bothways.numerics.patterns import find_patterns
from bothways.numerics.targets import NormalPrior


def build_model(model_type, mean, pattern_count):
    """Return a model of two data sets under a flat prior, its patterns and 200 points for each."""
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(60), np.cos(np.arange(60) % pattern_count)])
    y, offset = 1.0 * rng.poisson(rng.gamma(2, mean / 2, (2, 60))), 0.1 * x[:, 1] ** 2
    prior = NormalPrior(np.zeros((1, 1, 2)), np.zeros((1, 1)))
    model = model_type(x.T[None], y, np.ones((1, 60)), np.ones(1), offset[None], prior)
    points = rng.normal([np.log(mean), 0], 0.2, (2, 200, 2))
    return model, find_patterns(x, offset), points


def compute_means(model, points):
    return np.exp(points[..., :2] @ model.q + model.offset)


@pytest.mark.parametrize("mean", [0.5, 50, 5000])
@pytest.mark.parametrize("pattern_count", [5, 60])
def test_log_densities_match_scipy_up_to_a_constant(mean, pattern_count):
    model, patterns, points = build_model(PoissonModel, mean, pattern_count)
    assert len(patterns) == pattern_count
    y, means = model.response[:, None], compute_means(model, points)
    errors = model.merge_rows(patterns).compute_log_density(points)
    errors -= stats.poisson.logpmf(y, means).sum(axis=2)
    assert np.ptp(errors, axis=1).max() < 0.005

    model = build_model(NegativeBinomialModel, mean, pattern_count)[0].attach_counts(y[:, 0])
    s = np.broadcast_to(np.linspace(-9, 2, 200)[:, None], (2, 200, 1))
    size = np.exp(-2 * s)
    expected = stats.nbinom.logpmf(y, size, size / (size + means)).sum(axis=2)
    actual = JointPosterior(model, patterns).compute_log_density(np.concatenate([points, s], 2))
    assert np.ptp(actual - expected - (s - np.exp(s))[..., 0], axis=1).max() < 0.005


def test_the_funnel_has_the_jacobian_and_the_gradient_of_its_map():
    model, patterns, points = build_model(NegativeBinomialModel, 5000, 5)
    rng, steps = np.random.default_rng(1), 1e-2 * np.eye(3)
    roots = 0.1 * rng.normal(size=(2, 2, 2, 2))
    funnel = Funnel.from_covariances(points[:, 0], roots, np.tile([-1.5, -0.4, 0], (2, 1)))
    target = FunnelTarget(JointPosterior(model.attach_counts(model.response), patterns), funnel)
    z = rng.normal(size=(2, 1, 3))
    jacobians = (
        funnel.transform_points(z + steps)[0] - funnel.transform_points(z - steps)[0]
    ) / 0.02
    expected = np.linalg.slogdet(jacobians)[1] - np.linalg.slogdet(funnel.basis)[1]
    np.testing.assert_allclose(funnel.transform_points(z)[1][:, 0], expected, atol=1e-3)
    differences = target.compute_log_density(z + steps) - target.compute_log_density(z - steps)
    np.testing.assert_allclose(target.compute_gradient(z)[:, 0], differences / 0.02, rtol=1e-3)
