"""Linear methods on data with extreme values, against 100-digit decimal arithmetic."""

import decimal
from decimal import Decimal

import numpy as np
import pytest
from scipy import special, stats

import bothways as bw
from bothways.core.protocols import Context
from bothways.core.streams import Stream
from bothways.methods.evaluate import evaluate_method
from bothways.models.batches import Regression
from bothways.numerics.units import rank_clusters
from bothways.numerics.weights import Weights

ROW_COUNT = 24
TERMS = ("Intercept", "group", "x", "group:x")
CLUSTERS = np.arange(ROW_COUNT) // 2
PATTERNS = ["y", "x", "two_x", "row", "x_and_y", "error_sd", "singleton"]
BOOTSTRAP_CASES = [(1e4, None), (1e10, None), (1e10, CLUSTERS), (1e16, None)]
to_decimal = np.vectorize(Decimal, otypes=[object])


@pytest.fixture(autouse=True)
def set_decimal_precision():
    with decimal.localcontext(prec=100):
        yield


def generate_data(pattern, magnitude):
    """Two groups with separate lines, so values in group 1 cannot affect Intercept and x."""
    rng = np.random.default_rng([PATTERNS.index(pattern), int(np.log10(magnitude))])
    group, x, errors = np.arange(ROW_COUNT) % 2, *rng.normal(size=(2, ROW_COUNT))
    y = 1 + 2 * x + errors * np.where(group & (pattern == "error_sd"), magnitude, 1)
    y[{"y": [3], "row": [3], "x_and_y": [6], "singleton": [3]}.get(pattern, [])] = magnitude
    x[{"x": [3], "two_x": [3, 9], "row": [3], "x_and_y": [3]}.get(pattern, [])] = magnitude
    last = np.arange(ROW_COUNT) == 3 if pattern == "singleton" else group * x
    design = np.column_stack([np.ones(ROW_COUNT), group, x, last])
    return design * 2.0 ** rng.integers(-20, 20, 4) ** [0, 1, 1, 1], y


def run_method(method, x, y, cluster=None, draws=79):
    """Return the method's estimates, and each term's status."""
    data = Regression(x[None], y[None], TERMS[: x.shape[1]], cluster=cluster)
    context = Context(np.eye(x.shape[1]), np.zeros(x.shape[1]), draws=draws, detail=True)
    result = evaluate_method(method, data, context)
    codes, messages = result.encode_statuses((1, x.shape[1]))
    return result, np.array(messages)[codes[0]]


def select_answered(statuses, pattern, magnitude):
    """Return the mask of terms that did not fail. Only a dynamic range above 1e10 may fail."""
    is_answered = ~np.strings.startswith(statuses, "failed")
    assert is_answered.all() or magnitude ** (2 if pattern == "x_and_y" else 1) > 1e10, statuses
    return is_answered


def solve_exactly(matrix, right):
    """Gauss–Jordan elimination of a positive definite `matrix`; None if it is singular."""
    table = np.column_stack([matrix, right])
    for index in range(len(matrix)):
        if table[index, index] <= matrix[index, index] * Decimal("1e-70"):
            return None
        pivot_row = table[index] / table[index, index]
        table -= np.outer(table[:, index], pivot_row)
        table[index] = pivot_row
    return table[:, len(matrix) :]


def compute_inverse_root(block):
    """Return the pseudo-inverse square root of a 1 × 1 or 2 × 2 positive semi-definite block."""
    trace, identity = np.trace(block), np.eye(len(block), dtype=int)
    determinant = (trace**2 - (block**2).sum()) / 2
    if determinant < Decimal("1e-70"):
        return block / (trace * trace.sqrt()) if trace > Decimal("1e-70") else 0 * block
    root = (block + determinant.sqrt() * identity) / (trace + 2 * determinant.sqrt()).sqrt()
    return solve_exactly(root, identity)


def compute_projection(x, cluster):
    """Return (XᵀX)⁻¹Xᵀ, I − H, the block-diagonal (I − H)^−½ and the units' indicator matrix."""
    influence = solve_exactly(x.T @ x, x.T)
    annihilator = np.eye(len(x), dtype=int) - x @ influence
    codes = np.arange(len(x)) if cluster is None else cluster
    membership = np.unique(codes)[:, None] == codes
    adjustment = 0 * annihilator
    for rows in membership:
        adjustment[np.ix_(rows, rows)] = compute_inverse_root(annihilator[np.ix_(rows, rows)])
    return influence, annihilator, adjustment, membership.astype(int)


@pytest.mark.parametrize("cluster", [None, CLUSTERS], ids=["rows", "clusters"])
@pytest.mark.parametrize("magnitude", [1e3, 1e6, 1e9, 1e12, 1e18])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_sandwiches_are_exact_or_fail(pattern, magnitude, cluster):
    x, y = generate_data(pattern, magnitude)
    influence, annihilator, adjustment, membership = compute_projection(to_decimal(x), cluster)
    estimate, residuals = (influence @ to_decimal(y)).astype(float), annihilator @ to_decimal(y)
    for power, method in enumerate([bw.methods.HC0(), bw.methods.Robust(), bw.methods.HC3()]):
        scores = ((influence * residuals) @ membership.T).astype(float)
        expected = np.linalg.norm(scores, axis=1)
        expected *= np.sqrt(11 / 12) if power == 2 and cluster is not None else 1
        result, statuses = run_method(method, x, y, cluster)
        for term in np.flatnonzero(select_answered(statuses, pattern, magnitude)):
            if "fits exactly" in statuses[term] and (pattern, term) == ("singleton", 3):
                continue  # the residuals are below the rounding error of this coefficient
            assert result.std_error[0, term] == pytest.approx(expected[term], rel=0.01, abs=0)
            assert abs(result.estimate[0, term] - estimate[term]) < 0.01 * expected[term]
            if power == 1:
                projected = membership * influence[term] @ annihilator
                gram = projected @ projected.T
                quantile = stats.t.ppf(0.975, float(np.trace(gram) ** 2 / (gram**2).sum()))
                half_width = result.conf_high[0, term] - result.estimate[0, term]
                assert half_width == pytest.approx(quantile * expected[term], rel=0.01, abs=0)
        influence = influence @ adjustment


@pytest.mark.parametrize(("magnitude", "cluster"), BOOTSTRAP_CASES)
@pytest.mark.parametrize("pattern", PATTERNS[:-1])
@pytest.mark.parametrize("method", [bw.methods.Pairs(), bw.methods.BayesBootstrap()], ids=repr)
def test_each_bootstrap_refit_is_exact_or_the_term_fails(method, pattern, magnitude, cluster):
    x, y = generate_data(pattern, magnitude)
    result, statuses = run_method(method, x, y, cluster, draws=39)
    indices = np.arange(ROW_COUNT) if cluster is None else rank_clusters(cluster)
    weights = Weights(
        method.scheme, len(set(indices)), 39, Stream(0).derive_child(0), 14
    ).generate_matrix()
    x, y = to_decimal(x), to_decimal(y)
    refits = [solve_exactly(x.T * w @ x, x.T * w @ y) for w in to_decimal(weights[:, indices])]
    expected = np.hstack(refits).astype(float).T
    # The narrowest mode of the draws sets the tolerance, since an outlier inflates their SD.
    ordered = np.sort(expected, axis=0)
    tolerance = 0.02 * (ordered[8:] - ordered[:-8]).min(axis=0)
    is_answered = select_answered(statuses, pattern, magnitude)
    assert (np.abs(result.draws() - expected) < tolerance + 1e-5 * abs(expected))[
        :, is_answered
    ].all()
    limits = np.vstack([result.conf_low, result.conf_high])
    expected_limits = np.quantile(expected, [0.025, 0.975], axis=0)
    errors = np.abs(limits - expected_limits) - 1e-5 * abs(expected_limits)
    assert (errors < tolerance)[:, is_answered].all()


@pytest.mark.parametrize(("magnitude", "cluster"), BOOTSTRAP_CASES)
@pytest.mark.parametrize("pattern", PATTERNS[:-1])
def test_wild_limits_are_where_the_exact_test_starts_to_reject(pattern, magnitude, cluster):
    x, y = generate_data(pattern, magnitude)
    result, statuses = run_method(bw.methods.Wild(), x, y, cluster, draws=39)
    x, y = to_decimal(x), to_decimal(y)
    influence, annihilator, adjustment, membership = compute_projection(x, cluster)
    signs = Weights(
        "rademacher", len(membership), 39, Stream(0).derive_child(0), 64
    ).generate_matrix()
    signs = np.vstack([np.ones(len(membership)), signs]).astype(int) @ membership
    for term in np.flatnonzero(select_answered(statuses, pattern, magnitude)):
        _, restricted, restricted_adjustment, _ = compute_projection(np.delete(x, term, 1), cluster)
        score_matrix = membership * (influence[term] @ adjustment) @ annihilator
        low, high = result.conf_low[0, term], result.conf_high[0, term]
        step, counts = 1e-3 * result.std_error[0, term], []
        for null in (low - step, low + step, high - step, high + step):
            residuals = restricted @ (y - Decimal(null) * x[:, term])
            errors = signs * (restricted_adjustment @ residuals)
            errors[0] = residuals
            squares = (errors @ influence[term]) ** 2 / ((errors @ score_matrix.T) ** 2).sum(axis=1)
            counts.append((squares[1:] >= squares[0]).sum())
        assert [count >= 2 for count in counts] == [False, True, True, False]


@pytest.mark.parametrize("row_count", [20, 80])
@pytest.mark.parametrize("name", ["wild", "pairs", "huber", "bayes_t"])
def test_the_lower_limit_of_a_mean_converges_as_one_value_grows(name, row_count):
    y = np.random.default_rng(0).normal(5, 1, row_count)
    tables = [
        bw.regress("y ~ 1", {"y": np.append(y, value)}, methods=name, draws=999, rng=0).table
        for value in (1e5, 1e10)
    ]
    assert tables[1]["status"][0] == "ok"
    assert tables[1]["conf_low"][0] == pytest.approx(tables[0]["conf_low"][0], abs=0.03)
    assert tables[1]["p_value"].tolist() == pytest.approx(tables[0]["p_value"], nan_ok=True)


@pytest.mark.parametrize("magnitude", [1e4, 1e8])
@pytest.mark.parametrize("name", ["wild", "pairs", "bayes_bootstrap", "robust", "huber", "bayes_t"])
def test_an_extreme_value_in_a_third_group_does_not_change_a_difference(name, magnitude):
    errors, groups = np.random.default_rng(0).normal(0, 0.01, 89), np.repeat(list("abc"), 30)
    actual, expected = (
        bw.regress("y ~ g", {"g": groups, "y": np.append(errors, value)}, methods=name, rng=0)
        .table.set_index("term")
        .loc["g[T.b]"]
        for value in (magnitude, 1)
    )
    assert actual["status"] == "ok"
    tolerance = 1e-6 + (4 * expected["mc_error"] if name == "bayes_t" else 0)
    for column in ("conf_low", "conf_high"):
        assert actual[column] == pytest.approx(expected[column], abs=tolerance)


def test_residual_resamples_that_omit_an_extreme_value_keep_their_variance():
    y = np.random.default_rng(0).normal(size=50)
    result, _ = run_method(bw.methods.Residual(), np.ones((51, 1)), np.append(y, 1e10), draws=4999)
    draws = result.draws()[:, 0]
    assert draws[draws < 1e7].std() == pytest.approx(y.std() / np.sqrt(50), rel=0.06)


@pytest.mark.parametrize("magnitude", [1e4, 1e10])
@pytest.mark.parametrize("row_count", [40, 300])
def test_bayes_t_weighs_the_modes_that_fit_and_reject_an_extreme_x(row_count, magnitude):
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    y = 2 * x + rng.normal(size=row_count)
    x[0] = magnitude
    slopes = np.sinh(np.linspace(-8, np.arcsinh(0.1 * magnitude), 500)) / magnitude
    slopes = np.append(slopes, np.linspace(0.11, 4, 300))
    log_sd = np.linspace(-0.8, 1.2, 25)
    z = (y - slopes[:, None, None] * x) / np.exp(log_sd)[:, None]
    log_density = -2.5 * np.log1p(z**2 / 4).sum(axis=-1) - row_count * log_sd
    mass = special.softmax(log_density + np.log(np.gradient(slopes))[:, None]).sum(axis=1)
    result, statuses = run_method(bw.methods.BayesT(), x[:, None], y, draws=3999)
    assert statuses[0] == "ok"
    assert (result.draws() > 1).mean() == pytest.approx(mass[slopes > 1].sum(), abs=0.03)
    assert result.estimate[0, 0] == pytest.approx(mass @ slopes, abs=0.06)


@pytest.mark.parametrize("magnitude", [1e4, 1e7, 1e10])
def test_huber_solves_its_estimating_equation_with_an_extreme_y(magnitude):
    x, y = generate_data("y", magnitude)
    result, statuses = run_method(bw.methods.Huber(), x, y)
    residuals = y - x @ result.estimate[0]
    threshold = 1.345 * np.median(np.abs(residuals)) / stats.norm.ppf(0.75)
    gradient = np.clip(residuals, -threshold, threshold) @ (x / np.linalg.norm(x, axis=0))
    assert set(statuses) == {"ok"}
    assert np.abs(gradient).max() < 1e-3


@pytest.mark.parametrize(
    "name", ["pairs", "pairs_basic", "pairs_bca", "bayes_bootstrap", "residual", "wild"]
)
def test_a_bootstrap_of_four_rows_has_a_caution(name):
    table = bw.regress("y ~ 1", {"y": [1.0, 2.5, 2.0, 4.0]}, methods=name, rng=0).table
    assert table["status"][0].startswith("caution")


def test_separated_resamples_never_leave_an_infinite_se_ok():
    x = np.tile([0, 1], 24)
    y = np.where(x, np.arange(48) < 20, np.arange(48) % 4 == 0)
    data = {"x": x, "y": y, "site": np.arange(48) // 4}
    options = {"family": "binomial", "cluster": "site", "methods": "pairs", "rng": 0}
    row = bw.regress("y ~ x", data, **options).table.iloc[1]
    assert np.isfinite([row["conf_low"], row["conf_high"]]).all()
    assert row["std_error"] == np.inf
    assert row["status"] == "caution: some resamples are separated, so the SE is infinite"
