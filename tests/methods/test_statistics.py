"""The methods of any statistic, against SciPy, closed forms and brute force."""

import numpy as np
import pandas as pd
import pytest
from helpers import get_limits
from scipy import integrate, special, stats

import bothways as bw

# 3.5 SEs of the difference between two runs, for a limit that has all of the Monte Carlo error.
MC_TOLERANCE = 3.5 * 2
ORACLES = {
    "mean(x)": lambda x, y, axis: x.mean(axis),
    "sum(x) / sum(y)": lambda x, y, axis: x.sum(axis) / y.sum(axis),
    "sum(x - y)": lambda x, y, axis: (x - y).sum(axis),
    "sd(x) / mean(x)": lambda x, y, axis: x.std(axis, ddof=1) / x.mean(axis),
    "log(var(y))": lambda x, y, axis: np.log(y.var(axis, ddof=1)),
    "cor(x, y)": lambda x, y, axis: stats.pearsonr(x, y, axis=axis).statistic,
    "median(x)": lambda x, y, axis: np.median(x, axis),
    "quantile(x, 0.75) - quantile(x, 1/4)": lambda x, y, axis: stats.iqr(x, axis),
    "mean(x) - median(y)": lambda x, y, axis: x.mean(axis) - np.median(y, axis),
    "trimmed_mean(x, 0.1)": lambda x, y, axis: stats.trim_mean(x, 0.1, axis),
    "spearman(round(x), y)": lambda x, y, axis: (
        stats.pearsonr(*stats.rankdata([x.round(), y], axis=-1), axis=-1).statistic
    ),
}


def generate_data(n=60, seed=0):
    rng = np.random.default_rng(seed)
    x, arm = rng.gamma(3, size=n), np.where(np.arange(n) % 3, "B", "A")
    y = x / 2 + rng.gamma(4, size=n) * np.where(arm == "A", 2, 1)
    return pd.DataFrame({"x": x, "y": y, "arm": arm, "user": np.arange(n) // 3})


def estimate(statistic, data, method, **options):
    return bw.estimate_statistic(statistic, data, methods=method, rng=1, **options).table


def test_t_equals_students_paired_and_welchs_tests():
    data = generate_data()
    first, second = (group["y"] for _, group in data.groupby("arm"))
    for expected, statistic, by in (
        (stats.ttest_rel(data["y"], data["x"]), "mean(y - x)", None),
        (stats.ttest_rel(data["y"], data["x"]), "mean(y) - mean(x)", None),
        (stats.ttest_ind(second, first, equal_var=False), "mean(y)", "arm"),
    ):
        row = estimate(statistic, data, "t", by=by).iloc[-1]
        assert [row.conf_low, row.conf_high] == pytest.approx(expected.confidence_interval())
        assert row.p_value == pytest.approx(expected.pvalue, rel=1e-7)


@pytest.mark.parametrize("statistic", ORACLES)
def test_percentile_and_bca_intervals_match_scipy(statistic):
    data, oracle = generate_data(), ORACLES[statistic]
    arrays = data["x"].to_numpy(), data["y"].to_numpy()
    table, expected = estimate(statistic, data, ["pairs", "pairs_bca"], draws=1999), None
    for row, method in zip(table.itertuples(), ("percentile", "bca")):
        options = {"bootstrap_result": expected, "n_resamples": 0 if expected else 1999}
        expected = stats.bootstrap(arrays, oracle, paired=True, method=method, rng=0, **options)
        assert row.estimate == pytest.approx(oracle(*arrays, -1))
        assert row.std_error == pytest.approx(expected.standard_error, rel=0.08)
        assert [row.conf_low, row.conf_high] == pytest.approx(
            list(expected.confidence_interval), abs=MC_TOLERANCE * row.mc_error
        )


@pytest.mark.parametrize("statistic", list(ORACLES)[:6])
def test_standard_error_is_that_of_the_numerical_influence_function(statistic):
    data, copies = generate_data(20), 500
    x, y = (data[name].to_numpy().repeat(copies) for name in "xy")
    changes = [
        ORACLES[statistic](np.append(x, a), np.append(y, b), -1) for a, b in zip(data.x, data.y)
    ]
    expected = np.std(changes, ddof=1) * np.sqrt(20) * (1 if statistic == "sum(x - y)" else copies)
    expected *= np.sqrt(20 / 19) if "sd" in statistic else 1
    assert estimate(statistic, data, "t")["std_error"].item() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("n", [25, 5000])
def test_bootstrap_t_of_a_ratio_matches_brute_force(n):
    rng = np.random.default_rng(3)
    x, y = rng.lognormal(0, 1 + n / 5000, n), rng.gamma(4, size=n)

    def studentize(x, y):
        ratio = x.sum(-1) / y.sum(-1)
        return ratio, (x - ratio[..., None] * y).std(-1, ddof=1) * np.sqrt(n) / y.sum(-1)

    indices = rng.integers(n, size=(1000 if n > 100 else 20_000, n))
    (ratio, se), (ratios, errors) = studentize(x, y), studentize(x[indices], y[indices])
    expected = ratio - se * np.quantile((ratios - ratio) / errors, [0.975, 0.025])
    table = estimate("sum(x) / sum(y)", {"x": x, "y": y}, "bootstrap_t", draws=len(indices))
    assert get_limits(table)[0] == pytest.approx(
        expected, abs=MC_TOLERANCE * table["mc_error"].item()
    )


def test_bootstrap_t_of_a_correlation_matches_brute_force_on_the_atanh_scale():
    data = generate_data(30)[["x", "y"]]

    def studentize(values):
        x, y = stats.zscore(values, axis=-1)
        r = (x * y).mean(-1, keepdims=True)
        se = (x * y - r * (x**2 + y**2) / 2).std(-1, ddof=1) / np.sqrt(30)
        return np.arctanh(r[..., 0]), se / (1 - r[..., 0] ** 2)

    values, indices = data.to_numpy().T, np.random.default_rng(0).integers(30, size=(20_000, 30))
    (z, se), (draws, errors) = studentize(values), studentize(values[:, indices])
    expected = np.tanh(z - se * np.quantile((draws - z) / errors, [0.975, 0.025]))
    table = estimate("cor(x, y)", data, "bootstrap_t", draws=len(indices))
    assert get_limits(table)[0] == pytest.approx(
        expected, abs=MC_TOLERANCE * table["mc_error"].item()
    )


def test_expanded_is_the_percentile_interval_at_the_smallest_groups_level():
    data, n = generate_data(), 20
    tail = stats.norm.cdf(np.sqrt(n / (n - 1)) * stats.t.ppf(0.025, n - 1))
    result = bw.estimate_statistic("trimmed_mean(y, 0.1)", data, by="arm", methods="expanded")
    expected = result.draws("expanded")["B vs A"].quantile([tail, 1 - tail])
    assert get_limits(result.table)[-1] == pytest.approx(expected.to_numpy())


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
@pytest.mark.parametrize(("level", "decimals"), [(0.5, 9), (0.2, 9), (0.7, 0)])
def test_order_statistics_match_scipys_quantile_test(level, decimals, alternative):
    x = (generate_data()["x"] - 3).round(decimals)
    row = estimate(f"quantile(x, {level})", {"x": x}, "order_statistics", alternative=alternative)
    expected = stats.quantile_test(x, q=0, p=level, alternative=alternative)
    assert get_limits(row)[0].tolist() == list(expected.confidence_interval())
    assert row["p_value"].item() == pytest.approx(expected.pvalue)


def test_order_statistics_apply_to_each_group_but_not_to_a_contrast():
    data = generate_data()
    table = estimate("median(x)", data, "order_statistics", by="arm")
    expected = [stats.quantile_test(x).confidence_interval() for _, x in data.groupby("arm")["x"]]
    assert get_limits(table)[:2].tolist() == list(map(list, expected))
    assert table["status"].iloc[-1].startswith("failed: it applies to one group")


@pytest.mark.parametrize("n", [6, 60])
def test_bayes_for_two_means_is_behrens_fisher(n):
    data = generate_data(n)
    first, second = (stats.t(len(y) - 1, y.mean(), y.sem()) for _, y in data.groupby("arm")["y"])
    limits = get_limits(estimate("mean(y)", data, "bayes", by="arm"))
    assert limits[0] == pytest.approx(first.interval(0.95))
    for limit, expected in zip(limits[2], (0.025, 0.975)):
        integral = integrate.quad(
            lambda u, limit=limit: first.sf(second.ppf(u) - limit), 0, 1, epsabs=1e-6
        )
        assert integral[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("n", [8, 60])
def test_correlation_posterior_and_bayes_factor_match_the_exact_likelihood(n):
    data, rho = generate_data(n), np.linspace(-1, 1, 20_001)
    r = data["x"].corr(data["y"])
    likelihood = (1 - rho**2) ** ((n - 1) / 2) * (1 - rho * r) ** (1.5 - n)
    likelihood *= special.hyp2f1(0.5, 0.5, n - 0.5, (1 + rho * r) / 2)
    for prior, density in ((None, 1), ((0, 0.2), stats.norm.pdf(rho, 0, 0.2))):
        cdf = integrate.cumulative_trapezoid(likelihood * density, rho, initial=0)
        actual = get_limits(estimate("cor(x, y)", data, "bayes", prior=prior))[0]
        assert actual == pytest.approx(np.interp([0.025, 0.975], cdf / cdf[-1], rho), abs=1e-4)
    expected = np.trapezoid(likelihood, rho) / 2 / likelihood[10_000]
    actual = bw.estimate_statistic("cor(x, y)", data, draws=999, rng=0).evidence["bayes_factor"]
    assert actual.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("contrast", ["difference", "lift"])
def test_bayes_robust_is_the_prior_times_the_t_likelihood(contrast):
    data, options = generate_data(), {"by": "arm", "contrast": contrast}
    flat = estimate("mean(y)", data, "t", **options).iloc[-1]
    convert = np.log1p if contrast == "lift" else np.positive
    se = flat.std_error / (1 + flat.estimate if contrast == "lift" else 1)
    quantile = (convert(flat.conf_high) - convert(flat.estimate)) / se
    df = special.stdtridf(0.975, quantile)
    grid = np.linspace(-0.999 if contrast == "lift" else -3, 1, 20_001)
    density = stats.norm.pdf(grid, 0, 0.2) * stats.t.pdf(
        convert(grid), df, convert(flat.estimate), se
    )
    cdf = integrate.cumulative_trapezoid(density, grid, initial=0)
    actual = get_limits(estimate("mean(y)", data, "bayes_robust", prior=(0, 0.2), **options))[-1]
    assert actual == pytest.approx(np.interp([0.025, 0.975], cdf / cdf[-1], grid), abs=1e-3)


def test_bayesian_bootstrap_has_the_dirichlet_variance_of_a_mean():
    data = generate_data()
    actual = estimate("mean(x)", data, "bayes_bootstrap")["std_error"].item()
    assert actual == pytest.approx(data["x"].std(ddof=0) / np.sqrt(61), rel=0.03)


@pytest.mark.parametrize("method", ["t", "bootstrap_t", "pairs_bca", "bayes_bootstrap"])
def test_a_clustered_ratio_equals_that_of_the_cluster_totals(method):
    data = generate_data().assign(arm=lambda data: data["user"] % 2).drop(index=[0, 7, 8])
    totals = data.groupby(["arm", "user"], as_index=False).sum()
    clustered = estimate("sum(x) / sum(y)", data, method, by="arm", cluster="user")
    expected = estimate("sum(x) / sum(y)", totals, method, by="arm")
    difference = np.abs(get_limits(clustered) - get_limits(expected)).max(axis=1)
    assert (difference < 1e-7 + 5 * expected["mc_error"]).all()


@pytest.mark.parametrize(
    ("aggregate", "method"), [("mean", "t"), ("mean", "bootstrap_t"), ("median", "expanded")]
)
def test_clusters_that_span_groups_are_resampled_together(aggregate, method):
    wide = generate_data(30).assign(user=range(30))
    long = wide.melt("user", ["x", "y"])
    options = {"by": "variable", "cluster": "user"}
    spanning = estimate(f"{aggregate}(value)", long, method, **options).iloc[[-1]]
    paired = estimate(f"{aggregate}(y) - {aggregate}(x)", wide, method)
    tolerance = 1e-7 + MC_TOLERANCE * paired["mc_error"].item()
    assert get_limits(spanning) == pytest.approx(get_limits(paired), abs=tolerance)


@pytest.mark.parametrize("statistic", ["mean(x)", "sd(x)", "cor(x, y)", "trimmed_mean(x, 0.2)"])
def test_widths_do_not_depend_on_the_origin_or_the_unit(statistic):
    data = generate_data().round(2).assign(x=lambda data: (data["x"] * 100).round())
    widths = [
        np.diff(get_limits(estimate(statistic, data.assign(x=x), None, draws=999))) / unit
        for x, unit in ((data["x"], 1), (data["x"] + 1e12, 1), (data["x"] * 1e-40, 1e-40))
    ]
    if statistic.startswith("cor"):
        widths[2] *= 1e-40
    assert widths[1] == pytest.approx(widths[0], rel=1e-4)
    assert widths[2] == pytest.approx(widths[0], rel=1e-6)
