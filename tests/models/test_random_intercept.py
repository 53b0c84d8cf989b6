"""The random intercept, against R's lmerTest and pbkrtest and against dense n × n algebra."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import get_limits
from scipy import optimize, special, stats

import bothways as bw
from bothways.core.protocols import Context
from bothways.methods.catalogue import BUILT_INS
from bothways.methods.evaluate import evaluate_method

FORMULA = "y ~ x + z + (1 | g)"
SIZES = [1, 2, 2, 3, 5, 8, 13]
DETERMINISTIC = ["jackknife", "robust", "hc1", "reml", "kenward_roger", "bayes"]


def generate_data(sizes=SIZES, tau=1):
    """Return data that R can reproduce. x varies by row and z by group."""
    g = np.repeat(np.arange(1.0, len(sizes) + 1), sizes)
    i = np.arange(1.0, len(g) + 1)
    y = 1 + np.sin(i**2) + tau * np.cos(g**3) + np.sin(i**3)
    x, z = np.sin(i**2) + np.cos(3 * g), np.sin(g**2)
    return pd.DataFrame({"g": g.astype(int), "x": x, "z": z, "w": 1 + i % 3, "y": y})


def run_analysis(data, methods=DETERMINISTIC, formula=FORMULA, **options):
    return bw.regress(formula, data, methods=methods, rng=0, draws=999, **options)


def build_dense_arrays(data, ratio):
    """Return X, y and the covariance over σ², with the leading axes of `ratio`."""
    g = data["g"].to_numpy()
    x = np.column_stack([np.ones(len(g)), data["x"], data["z"]])
    return x, data["y"].to_numpy(), np.eye(len(g)) + np.multiply.outer(ratio, g[:, None] == g)


def assert_t_intervals(table, estimate, std_error, df):
    assert table["estimate"].tolist() == pytest.approx(estimate, rel=2e-5)
    assert table["std_error"].tolist() == pytest.approx(std_error, rel=2e-5)
    multiple = (table["conf_high"] - table["estimate"]) / table["std_error"]
    assert multiple.tolist() == pytest.approx(stats.t.ppf(0.975, df), rel=2e-5)


# From lmerTest's summary(lmer(y ~ x + z + (1 | g))): the estimates, SEs and df; the SEs and df with
# ddf = "Kenward-Roger"; and VarCorr's two SDs. The optimizer was bobyqa, with rhoend = 1e-12.
R_CASES = {
    "unbalanced": (
        SIZES, 1, [1.656777, 0.6979627, 1.419155],
        [0.3152473, 0.1780753, 0.4337374], [8.533643, 29.7783, 6.382889],
        [0.3202485, 0.1953174, 0.4549695], [8.182887, 29.70906, 6.096546], [0.496378, 0.7796025],
    ),
    "four groups": (
        [2, 9, 4, 30], 2, [1.342177, 0.8445149, 1.887518],
        [0.5125729, 0.1488088, 0.8687145], [1.726427, 40.77737, 2.09448],
        [0.5134595, 0.1508603, 0.8702438], [1.987262, 40.9405, 2.407596], [0.9712781, 0.7160121],
    ),
    "ICC near 1": (
        [1, 1, 2, 3, 3, 6, 1, 9], 300, [-40.77917, 0.4398095, 49.28792],
        [77.12794, 0.1974202, 105.3145], [5.999959, 17.00009, 5.999976],
        [77.12794, 0.1974204, 105.3145], [5.999997, 17.00006, 6], [215.2696, 0.6298219],
    ),
    "many small groups": (
        [2, 3] * 15, 0.5, [1.229548, 0.5934564, 0.0482131],
        [0.1319545, 0.1043256, 0.1830993], [23.92939, 68.51351, 24.06704],
        [0.132043, 0.1072797, 0.1833226], [27.51947, 69.16796, 27.66589], [0.5521279, 0.6913454],
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", R_CASES)
def test_reml_and_kenward_roger_match_r(case):
    sizes, tau, estimate, se, df, adjusted_se, adjusted_df, sds = R_CASES[case]
    result = run_analysis(generate_data(sizes, tau))
    assert_t_intervals(result.table.query("method == 'reml'"), estimate, se, df)
    table = result.table.query("method == 'kenward_roger'")
    assert_t_intervals(table, estimate, adjusted_se, adjusted_df)
    components = result.variance_components.query("method == 'reml'")
    assert components["estimate"].tolist()[:2] == pytest.approx(sds, rel=2e-5)


def test_precision_weights_match_lmer():
    assert_t_intervals(
        run_analysis(generate_data(), "reml", weights="w", weight_type="precision").table,
        [1.569626, 0.7081841, 1.376297],
        [0.3237035, 0.1808249, 0.4493121],
        [7.694197, 30.0605, 6.137575],
    )


def test_weighted_kenward_roger_matches_the_dense_formulas():
    """pbkrtest is no oracle here, because its adjustment ignores the weights."""
    data = generate_data()
    result = run_analysis(data, "kenward_roger", weights="w", weight_type="precision")
    sds = result.variance_components.query("method == 'reml'")["estimate"].to_numpy()[:2]
    x, y, _ = build_dense_arrays(data, 0)
    parts = np.array([np.equal.outer(*[data["g"].to_numpy()] * 2), np.diag(1 / data["w"])])
    inverse = np.linalg.inv(np.tensordot(sds**2, parts, 1))
    covariance = np.linalg.inv(x.T @ inverse @ x)
    estimator = covariance @ x.T @ inverse
    projection = inverse - inverse @ x @ estimator
    w = np.linalg.inv(np.einsum("iab,jba->ij", projection @ parts, projection @ parts) / 2)
    rows = estimator @ parts
    adjustment = np.einsum("ij,ika,jka->k", w, rows @ projection, rows)
    gradients, variance = np.vecdot(rows, estimator), covariance.diagonal()
    df = 2 * variance**2 / np.einsum("ij,ik,jk->k", w, gradients, gradients)
    assert_t_intervals(result.table, estimator @ y, np.sqrt(variance + 2 * adjustment), df)


def test_zero_group_variance_gives_least_squares():
    data = generate_data([3, 4, 5, 6, 7, 8], 0)
    data["y"] -= (data["y"] - data["x"]).groupby(data["g"]).transform("mean")
    result = run_analysis(data)
    assert (result.table["status"] == "ok").all()
    expected = get_limits(run_analysis(data, "ols", "y ~ x + z").table)
    assert get_limits(run_analysis(data, "reml").table) == pytest.approx(expected)
    assert_t_intervals(  # from pbkrtest
        result.table.query("method == 'kenward_roger'"),
        [-0.06504799, 0.7957266, -0.1870933],
        [0.1533289, 0.1917702, 0.2871822],
        [5.436296, 27.09546, 7.245791],
    )
    row = result.variance_components.iloc[0]
    assert row["estimate"] == row["conf_low"] == 0 < row["conf_high"]
    assert any("group variance is 0" in note for note in result.notes)


def test_hc3_equals_deletion_of_groups_at_the_reml_variances():
    data = generate_data()
    result = run_analysis(data, "hc3")
    tau, sigma, _ = result.variance_components.query("method == 'reml'")["estimate"]

    def fit_dense(rows):
        x, y, covariance = build_dense_arrays(rows, (tau / sigma) ** 2)
        weighted = np.linalg.solve(covariance, x).T
        return np.linalg.solve(weighted @ x, weighted @ y)

    shifts = np.array([fit_dense(data[data["g"] != g]) - fit_dense(data) for g in range(1, 8)])
    assert result.table["std_error"].tolist() == pytest.approx(np.sqrt(6 / 7 * (shifts**2).sum(0)))


@pytest.mark.parametrize("prior", [None, {"x": (0, 0.3), "z": (1, 1)}, {"Intercept": (40, 0.5)}])
def test_posterior_matches_dense_integration(prior):
    data = generate_data()
    root, log_sigma = np.linspace(0, 5, 801)[1::2], np.linspace(-1.5, 1.5, 121)
    ratio, variance = np.expm1(root**2) / np.mean(SIZES), np.exp(2 * log_sigma)[:, None]
    x, y, covariance = build_dense_arrays(data, ratio)
    inverse = np.linalg.inv(covariance)
    terms = ["Intercept", "x", "z"]
    means, sds = np.transpose([(prior or {}).get(term, (0, np.inf)) for term in terms])
    precision = x.T @ inverse @ x / variance[..., None, None] + np.diag(sds**-2)
    score = x.T @ inverse @ y / variance[..., None] + means / sds**2
    posterior_covariance = np.linalg.inv(precision)
    centers = np.matvec(posterior_covariance, score)
    deviance = np.linalg.slogdet(covariance)[1] + len(y) * np.log(variance)
    deviance += np.linalg.slogdet(precision)[1] + y @ inverse @ y / variance
    weights = special.softmax(-(deviance - np.vecdot(centers, score)) / 2 + np.log(root))
    scales = np.sqrt(np.linalg.diagonal(posterior_covariance))

    result = bw.regress(FORMULA, data, methods="bayes", prior=prior, draws=20_000, rng=0)
    draws = result.draws("bayes").to_numpy()
    for limits, level in zip(get_limits(result.table).T, (0.025, 0.975)):
        cdf = np.tensordot(weights, special.ndtr((limits - centers) / scales), 2)
        assert cdf == pytest.approx([level] * 3, abs=2e-5)
        assert (draws < limits).mean(axis=0) == pytest.approx([level] * 3, abs=0.005)
    assert result.table["estimate"].tolist() == pytest.approx(
        np.tensordot(weights, centers, 2), 1e-4
    )
    quantiles = result.variance_components.query("method == 'bayes'").iloc[:, 3:].to_numpy()
    # Each grid point is spread over its cell: the width is 0.025 in log σ and 0.0125 in `root`.
    grids = [
        (np.log(quantiles[0]), log_sigma[:, None] + np.log(ratio) / 2, 0.025),
        (np.log(quantiles[1]), log_sigma[:, None], 0.025),
        (np.log1p(np.mean(SIZES) * quantiles[2] / (1 - quantiles[2])) ** 0.5, root, 0.0125),
    ]
    for values, grid, width in grids:
        cdf = [(weights * np.clip((value - grid) / width + 0.5, 0, 1)).sum() for value in values]
        assert cdf == pytest.approx([0.5, 0.025, 0.975], abs=1e-3)


def test_profile_limits_lie_on_the_restricted_likelihood_contour():
    data = generate_data(tau=3)

    def compute_deviance(tau, sigma):
        x, y, covariance = build_dense_arrays(data, (tau / sigma) ** 2)
        inverse = np.linalg.inv(covariance * sigma**2)
        residuals = y - x @ np.linalg.solve(x.T @ inverse @ x, x.T @ inverse @ y)
        log_determinant = np.linalg.slogdet(x.T @ inverse @ x)[1] - np.linalg.slogdet(inverse)[1]
        return log_determinant + residuals @ inverse @ residuals

    table = run_analysis(data, "reml", level=0.9).variance_components.query("method == 'reml'")
    cutoff = compute_deviance(*table["estimate"][:2]) + stats.chi2.ppf(0.9, 1)
    profiles = (
        lambda sigma, tau: compute_deviance(tau, sigma),
        compute_deviance,
        lambda sigma, icc: compute_deviance(sigma * np.sqrt(icc / (1 - icc)), sigma),
    )
    for profile, limits in zip(profiles, get_limits(table)):
        for limit in limits:
            minimum = optimize.minimize_scalar(profile, bounds=(0.1, 20), args=(limit,)).fun
            assert minimum == pytest.approx(cutoff, abs=1e-3)


def test_posterior_sd_is_infinite_only_for_terms_that_compare_three_groups():
    table = run_analysis(generate_data([6, 6, 6]), "bayes", "y ~ x + (1 | g)").table
    assert np.isinf(table["std_error"]).tolist() == [True, False]


def test_frequency_weights_equal_the_expanded_rows():
    data = generate_data()
    weighted = run_analysis(data, weights="w", weight_type="frequency")
    expanded = run_analysis(data.loc[data.index.repeat(data["w"])])
    for name in ("table", "variance_components"):
        assert get_limits(getattr(weighted, name)) == pytest.approx(
            get_limits(getattr(expanded, name))
        )


@pytest.mark.parametrize("seed", range(5))
def test_results_are_invariant_to_row_order_units_and_offsets(seed):
    rng = np.random.default_rng(seed)
    data = generate_data(rng.integers(1, 9, rng.integers(5, 30)), 10 ** rng.uniform(-1, 6))
    scale, offset = 10 ** rng.uniform(-30, 30), rng.normal(size=len(data))
    changed = data.assign(y=(data["y"] + offset) * scale, o=offset * scale)
    table = run_analysis(
        changed.sample(frac=1, random_state=seed), formula=f"{FORMULA} + offset(o)"
    ).table
    assert (table["status"] == "ok").all()
    assert get_limits(table) / scale == pytest.approx(get_limits(run_analysis(data).table), 1e-6)


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_unidentified_data_set_fails_alone_in_its_batch(name):
    batch = bw.scenarios.Clustered(6, 4, "unequal", model="random_intercept").draw(
        np.random.default_rng(0)
    )
    y = batch.y.copy()
    y[0], y[1] = 0, batch.groups
    expected, actual = (
        evaluate_method(BUILT_INS[name](), data, Context(np.eye(3), np.zeros(3)))
        for data in (batch, replace(batch, y=y))
    )
    assert np.isnan(actual.conf_low[:2]).all()
    assert actual.conf_low[2:] == pytest.approx(expected.conf_low[2:])


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + (1 | row)", {}, "every group has one row"),
        ("y ~ x + C(g) + (1 | g)", {}, "no degrees of freedom between groups"),
        ("y ~ x + (1 | pair)", {}, "no degrees of freedom within groups"),
        ("z ~ x + (1 | g)", {}, "do not vary within groups"),
        ("y ~ x + I(2 * x) + (1 | g)", {}, "is a linear combination of x,"),
        (FORMULA, {"cluster": "w"}, "cluster must nest the groups"),
        (FORMULA, {"weights": "w"}, "sampling weights cannot"),
        (FORMULA, {"cluster": ["g", "w"]}, "two-way clusters"),
        (f"{FORMULA} | w", {}, "absorbed"),
        (FORMULA, {"methods": "ols"}, "does not support a random intercept"),
        ("y ~ x", {"methods": "reml"}, "needs a random intercept"),
    ],
)
def test_invalid_models_are_refused(formula, options, message):
    data = generate_data().assign(row=np.arange(34), pair=np.arange(34).clip(1))
    with pytest.raises(bw.InputError, match=message):
        bw.regress(formula, data, **options)


def test_larger_clusters_set_a_caution_on_model_based_methods():
    data = generate_data([3] * 24).eval("school = (g - 1) // 2")
    table = run_analysis(data, cluster="school").table
    flagged = table.loc[table["status"] != "ok", "method"]
    assert set(flagged) == {"reml", "kenward_roger", "bayes"}
    assert (run_analysis(data, cluster="g").table["status"] == "ok").all()


def test_only_a_dependent_identifier_that_nests_the_groups_is_suggested_as_cluster():
    data = generate_data([4] * 60).eval("y = y + 2 * cos(((g - 1) // 5) ** 3)")
    codes = {"school": (data["g"] - 1) // 5, "alias": data["g"], "unrelated": data["g"] % 10}
    codes["splitting"] = (data.index + 1) // 20
    data = data.assign(**{name: [f"id{code}" for code in each] for name, each in codes.items()})
    [note] = [note for note in run_analysis(data, "reml").notes if "unused column" in note]
    assert 'cluster="school"' in note


def test_one_treated_group_is_not_diagnosed_as_a_misspecified_variance():
    data = generate_data([3] * 12).eval("z = g == 1")
    verdict = run_analysis(data, claims="z > 0").verdict
    assert verdict["outcome"].item() == "undetermined"
    assert verdict["cause"].item() != "variance"


def test_default_analysis_prints_pickles_and_reports_variance_components(tmp_path):
    result = pickle.loads(pickle.dumps(run_analysis(generate_data(), None)))
    assert "ols" not in set(result.table["method"])
    assert "group_sd" in str(result)
    assert result.draws("bayes").shape == (999, 3)
    assert "residual_sd" in result.report(tmp_path / "report.html").read_text()
    with pytest.raises(bw.InputError, match="random intercept"):
        _ = run_analysis(generate_data(), "ols", "y ~ x").variance_components


def test_omitted_slopes_are_diagnosed_and_break_only_model_based_coverage():
    data = generate_data([12] * 30).eval("y = y + x * cos(g**2)")
    result = run_analysis(data, ["jackknife", "reml"], claims="x > 0")
    assert result.verdict["cause"].item() == "variance"
    summary = result.stress(400).summary().query("measure == 'coverage' and term == 'x'")
    coverage = summary.set_index(["method", "world"])["value"]
    assert coverage["reml", "random_slopes"] < 0.8
    assert min(coverage["reml", "fitted"], coverage["jackknife"].min()) > 0.91


@pytest.mark.parametrize("sizes", ["equal", "unequal"])
def test_clustered_scenario_has_the_stated_design_and_icc(sizes):
    batch = bw.scenarios.Clustered(40, 5, sizes, icc=0.3).draw(np.random.default_rng(0))
    counts, errors = np.bincount(batch.cluster), batch.y - batch.x @ [2, 2, 4]
    assert (len(counts), counts.sum(), np.ptp(counts) > 0) == (40, 200, sizes == "unequal")
    is_pair = np.diff(batch.cluster) == 0
    assert ((np.diff(batch.x[..., 1]) == 0) == is_pair).all()
    assert errors.var() == pytest.approx(1, abs=0.05)
    assert (errors[:, 1:] * errors[:, :-1])[:, is_pair].mean() == pytest.approx(0.3, abs=0.05)
