"""The kernels that use a factor's structure agree with dense linear algebra and general solvers."""

import numpy as np
import pytest
from scipy import special

import bothways as bw
from bothways.core.streams import Stream
from bothways.models.batches import Regression
from bothways.models.registry import FAMILIES
from bothways.numerics import factor_design, scoring

STREAM = Stream(0)


def generate_data(family, level_count, seed=0, row_count=120, size=2):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=row_count), np.arange(row_count) % level_count
    eta = 0.5 * x - 0.8 + rng.normal(0, 0.3, level_count)[g]
    if family == "binomial":
        y = rng.random(row_count) < special.expit(eta)
    else:
        y = rng.poisson(np.exp(eta) * rng.gamma(size, 1 / size, row_count))
    return {"y": 1.0 * y, "x": x, "g": g, "t": rng.uniform(1, 2, row_count)}


def regress_without_design(monkeypatch, *arguments, **options):
    with monkeypatch.context() as patch:
        patch.setattr(factor_design, "_MAX_FEATURES", -1)
        return bw.regress(*arguments, **options)


@pytest.mark.parametrize(
    ("level_count", "covariate_count", "has_intercept"),
    [(1, 3, True), (4, 0, True), (7, 2, True), (30, 3, True), (4, 2, False)],
)
def test_block_factors_solve_the_normal_equations(level_count, covariate_count, has_intercept):
    rng = np.random.default_rng(level_count)
    dummies = np.arange(90)[:, None] % level_count == np.arange(1, level_count)
    x = np.hstack(
        [np.ones((90, int(has_intercept))), rng.normal(size=(90, covariate_count)), dummies]
    )
    q, weights = np.linalg.qr(x).Q.T, rng.exponential(size=(3, 90))
    design = factor_design.build_factor_design(x, q)
    assert design.level_count == level_count * has_intercept
    factors = factor_design.RotatedFactors(design.factor_gram(weights), design.to_basis)
    right = rng.normal(size=(len(q), 3))
    expected = np.linalg.solve(q * weights[:, None] @ q.T, right.T[..., None])[..., 0].T
    np.testing.assert_allclose(factors.solve(right), expected, atol=1e-10)
    np.testing.assert_allclose(
        (factors.solve_forward(right) ** 2).sum(axis=0), (right * expected).sum(axis=0)
    )


@pytest.mark.parametrize(
    ("family", "formula", "level_count", "size", "tolerance"),
    [
        ("binomial", "y ~ x + C(g)", 12, 2, 1e-4),
        ("binomial", "y ~ C(g)", 30, 2, 1e-4),
        ("binomial", "y ~ 0 + x + t", 1, 2, 1e-4),
        ("poisson", "y ~ x + C(g) + offset(log(t))", 12, 2, 1e-4),
        ("negative_binomial", "y ~ x + C(g)", 3, 1, 1e-3),
        ("negative_binomial", "y ~ x + offset(log(t))", 1, 1e6, 1e-3),
    ],
)
@pytest.mark.parametrize("method", ["pairs", "bayes_bootstrap"])
def test_refits_match_the_general_solver(
    monkeypatch, family, formula, level_count, size, tolerance, method
):
    data, valid_masks = generate_data(family, level_count, size=size), []
    fit_resamples = scoring.ScoringSolver.fit_resamples

    def record_validity(*arguments):
        valid_masks.append((refits := fit_resamples(*arguments)).is_valid)
        return refits

    monkeypatch.setattr(scoring.ScoringSolver, "fit_resamples", record_validity)
    options = {"family": family, "methods": method, "draws": 99, "rng": 0}
    actual = np.asarray(bw.regress(formula, data, **options).draws(method))
    expected = np.asarray(
        regress_without_design(monkeypatch, formula, data, **options).draws(method)
    )
    assert np.concatenate(valid_masks).mean() > 0.95
    np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize("seed", range(2))
def test_firth_with_separated_levels_matches_the_dense_search(monkeypatch, seed):
    data = generate_data("binomial", 7, seed, row_count=70)
    data["y"][data["g"] == seed] = 0
    options = {"family": "binomial", "methods": "firth"}
    actual = bw.regress("y ~ x + C(g)", data, **options).table
    expected = regress_without_design(monkeypatch, "y ~ x + C(g)", data, **options).table
    columns = ["estimate", "std_error", "conf_low", "conf_high", "p_value"]
    np.testing.assert_allclose(actual[columns], expected[columns], atol=1e-5)


@pytest.mark.parametrize("kind", ["binomial", "poisson", "negative_binomial"])
@pytest.mark.parametrize("has_clusters", [False, True])
def test_a_batch_with_two_sparse_factors_matches_the_general_solver(
    monkeypatch, kind, has_clusters
):
    """Rows repeat their covariate patterns, and resamples separate levels of both factors."""
    rng, rows = np.random.default_rng(0), np.arange(72)
    first, second = rows % 4, np.minimum(rows // 4 % 9, 2)
    x = np.column_stack([rows >= 0, first[:, None] == [1, 2, 3], second[:, None] == [1, 2]])
    y = rng.poisson(rng.gamma(2, 0.4, (3, 72)))
    data = Regression(
        1.0 * x[None],
        1.0 * (y > 0 if kind == "binomial" else y),
        tuple("abcdef"),
        kind=kind,
        cluster=rows // 3 if has_clusters else None,
    )

    def compute_refits():
        fit = FAMILIES[kind].fit_type(data, np.eye(6))
        with np.errstate(all="ignore"):
            return fit.resample_functional(None, "multinomial", 40, STREAM).values

    actual = compute_refits()
    monkeypatch.setattr(factor_design, "_MAX_FEATURES", -1)
    assert np.isinf(actual[:, 4]).any()
    tolerance = 1e-3 if kind == "negative_binomial" else 1e-4
    np.testing.assert_allclose(actual, compute_refits(), atol=tolerance)
