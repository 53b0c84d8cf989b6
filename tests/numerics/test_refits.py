"""The GEMM kernels against a direct fit under each set of the same weights."""

import numpy as np
import pytest
from scipy import stats

from bothways.core import threads
from bothways.core.streams import Stream
from bothways.numerics.exact_refits import RefitProblem
from bothways.numerics.least_squares import build_orthonormal_basis, fit_least_squares
from bothways.numerics.multinomial import sample_multinomial_counts, sample_uniform_indices
from bothways.numerics.permuted_weights import PermutedWeights
from bothways.numerics.refits import refit_residuals, refit_weighted, select_weights
from bothways.numerics.sandwich import compute_influence_values
from bothways.numerics.units import build_units, rank_clusters
from bothways.numerics.weights import Weights
from bothways.numerics.wild import build_wild_tests

pytestmark = pytest.mark.usefixtures("ignore_floating_point_errors")


@pytest.fixture
def ignore_floating_point_errors():
    with np.errstate(all="ignore"):
        yield


def build_problem(n, p, cluster=None, rare_count=0):
    rng = np.random.default_rng(n)
    x = np.column_stack([np.ones(n), rng.exponential(size=(n, p - 1))])
    if rare_count:
        x[:, 1] = np.arange(n) < rare_count
    y = x.sum(axis=1) + rng.normal(size=n)
    fit = fit_least_squares(build_orthonormal_basis(x[None]), y[None])
    return x, y, fit, build_units(fit.basis.q, fit.residuals, cluster)


def run_refit(x, y, fit, units, scheme, draw_count, cluster=None):
    indices = np.arange(len(y)) if cluster is None else rank_clusters(cluster)
    contrasts = np.eye(x.shape[1])
    rows = RefitProblem(x[None], y[None], fit.basis.q, indices, contrasts, fit.coefficients)
    return refit_weighted(units, fit.basis.to_coefficients, rows, scheme, draw_count, Stream(1))


def generate_weights(units, scheme, draw_count):
    """Return the weights of `run_refit`, (draws, units)."""
    source = select_weights(units, scheme, draw_count, Stream(1))[0]
    weights = source.assign_groups([slice(0, 1)])[0][1].generate_matrix()[:draw_count]
    if isinstance(source, PermutedWeights):
        return weights[:, np.argsort(source.sample_order())]
    return weights


def expand_to_rows(weights, cluster):
    """Map unit weights to rows. Units are clusters sorted by size."""
    if cluster is None:
        return weights
    return weights[:, np.argsort(np.argsort(np.bincount(cluster), kind="stable"))[cluster]]


UNEVEN_CLUSTERS = np.repeat(np.arange(14), [9, 1, 2, 30, 3, 3, 1, 5, 2, 7, 4, 4, 6, 3])
MANY_CLUSTERS = np.repeat(np.arange(203), 1 + np.arange(203) % 7)


@pytest.mark.parametrize("scheme", ["multinomial", "exponential"])
@pytest.mark.parametrize(
    ("n", "p", "cluster"),
    [(50, 3, None), (4501, 12, None), (80, 4, UNEVEN_CLUSTERS), (812, 4, MANY_CLUSTERS)],
)
def test_refits_equal_weighted_least_squares(scheme, n, p, cluster):
    x, y, fit, units = build_problem(n, p, cluster)
    draws = run_refit(x, y, fit, units, scheme, 39, cluster)
    deviations = draws.values[0].T * draws.scale
    weights = generate_weights(units, scheme, 39)
    root_weights = np.sqrt(expand_to_rows(weights, cluster))
    expected = (
        np.array([np.linalg.lstsq(x * w[:, None], y * w)[0] for w in root_weights])
        - fit.coefficients
    )
    assert np.abs((deviations - expected) / expected.std(axis=0)).max() < 1e-3


@pytest.mark.parametrize("extreme_x", [1, 1e7])
def test_stacked_groups_are_refitted_under_their_own_weights(extreme_x):
    x, y = np.ones((64, 201, 2)), np.random.default_rng(0).normal(size=(64, 201))
    x[..., 1] = np.random.default_rng(1).normal(size=(64, 201))
    x[40, 7, 1] = extreme_x
    fit = fit_least_squares(build_orthonormal_basis(x), y)
    units = build_units(fit.basis.q, fit.residuals, None)
    problem = RefitProblem(x, y, fit.basis.q, np.arange(201), np.eye(2), fit.coefficients)
    draws = refit_weighted(units, fit.basis.to_coefficients, problem, "multinomial", 199, Stream(1))
    source, groups, _ = select_weights(units, "multinomial", 199, Stream(1))
    ((_, stack),) = source.assign_groups(groups)
    ranks = np.argsort(source.sample_order())
    matrices = [part.generate_matrix()[:199, ranks] for part in stack.split_stack()]
    assert abs(np.corrcoef(matrices[0].ravel(), matrices[1].ravel())[0, 1]) < 0.05
    for index in (0, 31, 32, 40):
        roots = np.sqrt(matrices[index // 32])
        expected = [np.linalg.lstsq(x[index] * w[:, None], y[index] * w)[0] for w in roots]
        actual = fit.coefficients[index] + draws.values[index].T * draws.scale[index]
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("row_count", [20, 101, 3000])
def test_residual_refits_have_the_variance_of_independent_errors(row_count):
    residuals = np.sort(np.random.default_rng(0).exponential(size=(1, row_count)))
    residuals -= residuals.mean()
    influence = np.stack([np.ones(row_count), np.arange(row_count), np.arange(row_count) % 2])
    draws = refit_residuals(influence[None], residuals, 3999, Stream(0), np.array([False]))
    assert draws.values.shape == (1, 3, 3999)
    expected = residuals.std() * np.linalg.norm(influence, axis=1)
    np.testing.assert_allclose(draws.sd[0], expected, rtol=0.05)


@pytest.mark.parametrize("row_count", [30, 301])
def test_a_singular_resample_is_nan_only_for_inestimable_terms(row_count):
    x, y, fit, units = build_problem(row_count, 4, rare_count=2)
    deviations = run_refit(x, y, fit, units, "multinomial", 500).values[0]
    weights = generate_weights(units, "multinomial", 500)
    assert (np.isnan(deviations[1]) == (weights[:, :2].sum(axis=1) == 0)).all()
    assert np.isfinite(deviations[[0, 2, 3]]).all()


def test_resampling_weights_have_the_expected_moments_across_tiles():
    counts = Weights("multinomial", 3000, 300, Stream(2), 9).generate_matrix()
    assert (counts.sum(axis=1) == 3000).all()
    assert counts.var() == pytest.approx(1, abs=0.01)
    assert counts[:, :1500].sum(axis=1).var() == pytest.approx(750, rel=0.3)
    exponential = Weights("exponential", 1000, 300, Stream(2), 9).generate_matrix()
    assert [exponential.mean(), exponential.var()] == pytest.approx([1, 1], abs=0.02)


@pytest.mark.parametrize("unit_count", [2, 5, 100, 2000])
def test_bootstrap_counts_are_multinomial(unit_count):
    totals = np.full(4_000_000 // unit_count, unit_count)
    counts = sample_multinomial_counts(np.random.default_rng(0), totals, unit_count).astype(int)
    assert (counts.sum(axis=1) == unit_count).all()
    observed = np.bincount(counts.ravel(), minlength=9)[:9]
    expected = counts.size * stats.binom.pmf(range(9), unit_count, 1 / unit_count)
    assert (np.abs(observed - expected) <= 5 * np.sqrt(expected)).all()
    adjacent_correlation = np.corrcoef(counts[:, :-1].ravel(), counts[:, 1:].ravel())[0, 1]
    assert adjacent_correlation == pytest.approx(-1 / (unit_count - 1), abs=0.003)
    assert np.abs(counts.mean(axis=0) - 1).max() < 5 / np.sqrt(len(totals))


@pytest.mark.parametrize("unit_count", [2, 7, 1009, 70_000])
def test_sampled_indices_are_uniform(unit_count):
    observed = np.bincount(sample_uniform_indices(np.random.default_rng(0), 3_000_000, unit_count))
    assert len(observed) == unit_count
    assert stats.chisquare(observed).pvalue > 0.001


def test_refits_do_not_depend_on_the_number_of_cores():
    x, y, fit, units = build_problem(40_000, 4)
    with threads.single_blas_thread:  # as in every method call
        parallel_values = run_refit(x, y, fit, units, "multinomial", 300).values
        with threads.disable_parallelism():
            serial_values = run_refit(x, y, fit, units, "multinomial", 300).values
    np.testing.assert_array_equal(serial_values, parallel_values)


def compute_inverse_root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors / np.sqrt(values) @ vectors.T


@pytest.mark.parametrize("cluster", [None, UNEVEN_CLUSTERS, UNEVEN_CLUSTERS // 2])
def test_wild_statistics_equal_those_of_refitting_under_the_null(cluster):
    x, y, fit, units = build_problem(80, 3, cluster)
    groups = np.arange(80) if cluster is None else cluster
    same_cluster = groups[:, None] == groups

    def compute_adjustment(x):
        return compute_inverse_root((np.eye(80) - x @ np.linalg.pinv(x)) * same_cluster)

    def compute_statistic(y, null):
        b = np.linalg.lstsq(x, y)[0]
        influence_values = np.linalg.pinv(x)[2] * (compute_adjustment(x) @ (y - x @ b))
        return (b[2] - null) / np.linalg.norm(np.bincount(groups, influence_values))

    direction = fit.basis.to_coefficients[:, 2:]
    se = np.linalg.norm(compute_influence_values(units, direction, 0.5), axis=-1)
    tests, tau = build_wild_tests(units, direction, se, 25, Stream(3)), 1.7
    null = fit.coefficients[0, 2] - tau * se[0, 0]
    assert compute_statistic(y, null) == pytest.approx(tau)
    fitted = null * x[:, 2] + x[:, :2] @ np.linalg.lstsq(x[:, :2], y - null * x[:, 2])[0]
    scheme = "webb" if units.unit_count < 12 else "rademacher"
    signs = expand_to_rows(
        Weights(scheme, units.unit_count, 25, Stream(3).derive_child(0), 36).generate_matrix(),
        cluster,
    )
    expected = [
        compute_statistic(fitted + v * (compute_adjustment(x[:, :2]) @ (y - fitted)), null)
        for v in signs
    ]
    actual = (tests.n0 + tau * tests.n1) / np.sqrt(tests.a + tau * tests.b + tau**2 * tests.c)
    assert actual[0] == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("n", [8, 12, 25, 200])
def test_the_wild_interval_is_the_hull_of_the_accepted_values(n):
    _, _, fit, units = build_problem(n, 3)
    se = np.linalg.norm(compute_influence_values(units, fit.basis.to_coefficients, 0.5), axis=-1)
    tests = build_wild_tests(units, fit.basis.to_coefficients, se, 999, Stream(3))
    taus = np.sinh(np.linspace(-5, 5, 4001))
    accepted = np.array([tests.count_exceedances(np.full(3, tau)) >= 50 for tau in taus]).T
    hull = [[taus[row].max() for row in accepted], [taus[row].min() for row in accepted]]
    assert np.array(tests.find_acceptance_limits(50)) == pytest.approx(np.array(hull), rel=0.02)
