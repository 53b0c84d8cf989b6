"""Permuted weights keep their distribution and Monte Carlo error; iterative refits are exact."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import bothways as bw
from bothways.core.protocols import Context
from bothways.core.streams import Stream
from bothways.core.threads import single_blas_thread
from bothways.methods.evaluate import evaluate_method
from bothways.models.batches import Regression
from bothways.numerics.cholesky import (
    MAX_IN_PLACE_SIZE,
    compute_packed_products,
    solve_packed_systems,
)
from bothways.numerics.draws import Draws
from bothways.numerics.iterative_refits import refit_iteratively
from bothways.numerics.permuted_weights import PermutedWeights
from bothways.numerics.targets import sum_logarithms
from bothways.numerics.weights import Weights


@pytest.fixture(autouse=True)
def limit_blas_threads():
    with single_blas_thread:
        yield


@pytest.mark.parametrize("unit_count", [100, 2500])
def test_permuted_counts_are_multinomial(unit_count):
    counts = Weights("multinomial", unit_count, 999, Stream(1), 9).generate_matrix()
    assert (counts.sum(axis=1) == unit_count).all()
    frequencies = np.bincount(counts.astype(int).ravel())[:4] / counts.size
    expected = stats.binom.pmf(np.arange(4), unit_count, 1 / unit_count)
    np.testing.assert_allclose(frequencies, expected, atol=0.012)
    half_totals = counts[:, : unit_count // 2].sum(axis=1)
    assert half_totals.var() == pytest.approx(unit_count / 4, rel=0.15)


def test_permuted_draws_are_as_precise_as_independent_draws():
    """Sorted values would expose any dependence on the order of the units."""
    values = stats.norm.ppf((np.arange(128) + 0.5) / 128)
    fractions = np.array(
        [
            Weights("multinomial", 128, 600, Stream(seed), 9).generate_matrix() @ values > 20
            for seed in range(400)
        ]
    ).mean(axis=1)
    binomial_variance = fractions.mean() * (1 - fractions.mean()) / 600
    assert fractions.var() == pytest.approx(binomial_variance, rel=0.25)


@pytest.mark.parametrize("scheme", ["multinomial", "exponential"])
@pytest.mark.parametrize(
    ("unit_count", "draw_count", "block_size", "feature_count"),
    [(100, 40, 4, 3), (101, 40, 4, 3), (1655, 608, 8, 2**12), (1000, 64, 32, 3)],
)
def test_transformed_sums_equal_dense_products(
    scheme, unit_count, draw_count, block_size, feature_count
):
    arguments = scheme, unit_count, draw_count, Stream(0), feature_count
    weights = PermutedWeights(*arguments, block_size=block_size)
    features = np.random.default_rng(0).normal(size=(3, 2, unit_count))
    tiles = weights.map_sums(lambda tile, _: features[..., tile], lambda sums: sums(np.float64))
    matrix = weights.generate_matrix()
    np.testing.assert_allclose(np.concatenate([*tiles], axis=-1), features @ matrix.T, atol=1e-10)
    assert scheme == "exponential" or (matrix.sum(axis=1) == unit_count).all()


@pytest.mark.parametrize("size", [1, 2, 3, 8, 9])
def test_packed_systems_are_solved_unless_a_pivot_is_small(size):
    rng = np.random.default_rng(size)
    q, right = rng.normal(size=(size, 30, 20)), rng.normal(size=(size, 30))
    expected = np.linalg.solve(np.einsum("ink,jnk->nij", q, q), right.T[..., None])[..., 0]
    packed = np.vstack([compute_packed_products(q).sum(axis=-1), right])
    np.testing.assert_allclose(solve_packed_systems(packed, size, 0.01).T, expected, atol=1e-12)
    packed = np.vstack([compute_packed_products(q).sum(axis=-1), right])
    if size <= MAX_IN_PLACE_SIZE:
        actual = solve_packed_systems(packed[1:] / packed[0], size, 1e-4)
        np.testing.assert_allclose(actual.T, expected, atol=1e-12)
    q[-1, 7] = q[:-1, 7].sum(axis=0)
    packed = np.vstack([compute_packed_products(q).sum(axis=-1), right])
    assert solve_packed_systems(packed, size, 0.01) is None


@pytest.mark.parametrize("draw_count", [2, 19, 99, 100, 120])
def test_ranks_invert_quantiles(draw_count):
    values = np.random.default_rng(0).normal(size=(1, 2, draw_count + 3))
    values[0, 1, :3] = np.nan
    draws, levels = Draws(values), np.linspace(0.001, 0.999, 300)[:, None, None]
    quantiles = draws.compute_quantile(levels)
    np.testing.assert_allclose(quantiles, np.nanquantile(values, levels.ravel(), axis=-1))
    np.testing.assert_allclose(draws.compute_rank(quantiles), levels.repeat(2, axis=-1))


def test_every_unit_gets_distinct_elements_of_a_permuted_vector():
    weights = PermutedWeights("exponential", 203, 8, Stream(0), 1, block_size=8).generate_matrix()
    assert (np.sort(weights, axis=1) == np.sort(weights[0])).all()
    assert (np.diff(np.sort(weights, axis=0), axis=0) > 0).all()


@pytest.mark.parametrize(
    "method", [bw.methods.Pairs(), bw.methods.BayesBootstrap(), bw.methods.Residual()], ids=repr
)
def test_mc_error_is_the_spread_over_seeds_for_sorted_rows(method):
    y = np.sort(np.random.default_rng(0).exponential(size=(1, 401)))
    data, results = Regression(np.ones((1, 401, 1)), y, ("Intercept",)), []
    context = Context(np.eye(1), np.zeros(1), draws=1999, detail=True)
    for seed in range(150):
        result = evaluate_method(method, data, replace(context, stream=Stream(seed)))
        results.append(np.ravel([result.conf_low, result.conf_high, result.mc_error]))
    low, high, error = np.transpose(results)
    assert (low.var() + high.var()) / 2 == pytest.approx(np.mean(error**2), rel=0.25)


@pytest.mark.parametrize("scheme", ["multinomial", "exponential"])
def test_iterative_refits_solve_the_normal_equations(scheme):
    rng = np.random.default_rng(0)
    q = np.linalg.qr(rng.normal(size=(1500, 40))).Q.T
    residuals, weights = rng.standard_t(5, 1500), Weights(scheme, 1500, 20, Stream(0), 1)
    w = weights.sample_rows(slice(0, 20)).astype(float)
    expected = np.linalg.solve(q * w[:, None] @ q.T, (w * residuals @ q.T)[..., None])[..., 0]
    np.testing.assert_allclose(refit_iteratively(q, residuals, weights, 1).T, expected, atol=5e-5)


def test_pairs_with_many_terms_has_the_sandwich_standard_errors():
    rng = np.random.default_rng(0)
    data = {f"x{j}": rng.normal(size=2000) for j in range(50)}
    data["y"] = 1e-9 * data["x0"] * rng.normal(size=2000)
    table = bw.regress("y ~ .", data, methods=["pairs", "hc2"], draws=999, rng=0).table
    actual, expected = (table["std_error"][table["method"] == name] for name in ("pairs", "hc2"))
    np.testing.assert_allclose(actual, expected, rtol=0.1)


@pytest.mark.parametrize("row_count", [5, 24, 31])
@pytest.mark.parametrize("scale", [1, 1e20])
def test_grouped_logarithms_survive_overflow(row_count, scale):
    values = (1 + scale * np.random.default_rng(0).random((2, row_count, 7))).astype(np.float32)
    expected = np.log(values.astype(float)).sum(axis=1)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(sum_logarithms(values, None), expected, rtol=1e-6)
