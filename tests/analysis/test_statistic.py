"""`estimate_statistic`: its inputs, degenerate data, users' functions and output."""

import pickle
import threading

import numpy as np
import pandas as pd
import pytest
from helpers import get_limits
from scipy import stats

import bothways as bw
from bothways.cli import main


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    arm = np.tile(["A", "B"], 30)
    visits = 1 + rng.poisson(3, 60)
    revenue = rng.gamma(visits, np.where(arm == "B", 2.0, 1.0))
    return pd.DataFrame(
        {"revenue": revenue, "visits": visits, "arm": arm, "user": np.arange(60) // 4}
    )


def analyse(statistic, data, **options):
    return bw.estimate_statistic(statistic, data, **{"draws": 999, "rng": 0} | options)


def get_statuses(result, term=None):
    table = result.table
    return table.loc[table["term"] == (term or table["term"].iloc[-1])].set_index("method")[
        "status"
    ]


@pytest.mark.parametrize(
    ("statistic", "options", "expected"),
    [
        ("mean(revenue)", {}, "bootstrap_t"),
        ("sum(revenue) / sum(visits)", {"by": "arm", "cluster": "user"}, "bootstrap_t"),
        ("cor(revenue, visits)", {}, "bootstrap_t"),
        ("median(revenue)", {}, "order_statistics"),
        ("median(revenue)", {"cluster": "user"}, "expanded"),
        ("median(revenue)", {"by": "arm"}, "expanded"),
        ("abs(mean(revenue))", {}, "expanded"),
        ("mean(revenue)", {"primary": "t"}, "t"),
    ],
)
def test_primary_depends_on_the_statistic_and_the_design(data, statistic, options, expected):
    table = analyse(statistic, data, **options).table
    assert set(table.loc[table["primary"], "method"]) == {expected}
    assert set(table["school"]) == {"frequentist", "bayesian"}


@pytest.mark.parametrize(("contrast", "null"), [("difference", 0), ("ratio", 1), ("lift", 0)])
def test_contrasts_compare_each_level_with_the_first(data, contrast, null):
    result = analyse("mean(revenue)", data, by="arm", contrast=contrast)
    a, b = data.groupby("arm")["revenue"].mean()
    expected = {"difference": b - a, "ratio": b / a, "lift": b / a - 1}[contrast]
    primary = result.table.query("primary").set_index("term")
    assert primary["estimate"].to_dict() == pytest.approx({"A": a, "B": b, "B vs A": expected})
    assert primary["p_value"].isna().tolist() == [True, True, False]
    assert result.verdict[["claim", "outcome"]].to_numpy().tolist() == [
        [f"B vs A differs from {null}", "holds"]
    ]


def test_claims_can_name_levels_contrasts_and_aliases(data):
    claims = ["B > A", "B vs A > 0", "statistic > 0", "difference > 0", "A < 1"]
    verdict = analyse("median(revenue)", data, by="arm", claims=claims).verdict
    assert verdict["outcome"].tolist() == ["holds"] * 4 + ["contradicted"]
    coded = data.assign(arm=(data["arm"] == "B") * 1.0)
    verdict = analyse("mean(revenue)", coded, by="arm", claims=["1 vs 0 > 1", "`0` > 1"]).verdict
    assert verdict[["term", "outcome"]].to_numpy().tolist() == [["1 vs 0", "holds"], ["0", "holds"]]
    reversed_terms = analyse("mean(revenue)", data, by="C(arm, ref='B')", methods="t").table["term"]
    assert reversed_terms.tolist() == ["B", "A", "A vs B"]


def test_a_range_claim_uses_the_interval_at_twice_alpha(data):
    low, high = get_limits(analyse("mean(revenue)", data, by="arm", level=0.9).table)[-7]
    claims = [f"{low + step} < B vs A < {high + 1}" for step in (-0.01, 0.01)]
    table = analyse("mean(revenue)", data, by="arm", claims=claims).claims
    assert table.query("method == 'bootstrap_t'")["supported"].tolist() == [True, False]


def test_results_do_not_depend_on_the_other_methods(data):
    alone = analyse("sd(revenue)", data, methods="pairs").table
    together = analyse("sd(revenue)", data).table.query("method == 'pairs'")
    assert (get_limits(alone) == get_limits(together)).all()


@pytest.mark.parametrize(
    ("statistic", "options", "message"),
    [
        ("__import__('os').getcwd()", {}, "not a valid expression|unknown function"),
        ("mean(eval('1') + revenue)", {}, 'unknown function "eval"'),
        ("mean([x for x in revenue])", {}, "not a valid expression"),
        ("meen(revenue)", {}, 'Did you mean "mean"'),
        ("revenue", {}, "must be inside an aggregate"),
        ("1 + 2", {}, "uses no column"),
        ("mean(revenu)", {}, 'unknown column "revenu"'),
        ("mean(arm)", {}, "holds labels"),
        ("mean(revenue - median(revenue))", {}, "cannot be inside an aggregate"),
        ("mean(scale(revenue))", {}, "cannot be inside an aggregate"),
        ("mean(log(visits - visits))", {}, "row 0: .* is not finite"),
        ("quantile(revenue)", {}, r"as quantile\(x, q\)"),
        ("quantile(revenue, 90)", {}, "strictly between 0 and 1, not 90"),
        ("quantile(revenue, visits)", {}, "must be a finite number"),
        ("trimmed_mean(revenue, 0.5)", {}, "below 0.5"),
        ("mean(revenue, na.rm=TRUE)", {}, r"as mean\(x\)"),
        ("mean(revenue)", {"contrast": "lift"}, "Name their column in by"),
        ("mean(revenue)", {"by": "arm", "contrast": "odds"}, 'unknown contrast "odds"'),
        ("mean(revenue)", {"cluster": ["user", "arm"]}, "one column"),
        ("mean(revenue)", {"by": "user", "prior": (0, 1)}, "must name its terms"),
        ("median(revenue)", {"methods": "t"}, "not for one quantile"),
        ("cor(revenue, visits)", {"claims": "statistic > 3"}, "out of range"),
        (3, {}, "must be text"),
        (lambda: 1, {}, r"must take \(data\)"),
        (lambda data: data["revenue"], {}, "must return one number"),
        (lambda data: data["cost"].mean(), {}, "fails on the data: .* raised KeyError"),
    ],
)
def test_invalid_input_is_refused_by_name(data, statistic, options, message):
    with pytest.raises(bw.InputError, match=message):
        analyse(statistic, data, **options)


def test_rows_with_a_missing_value_are_dropped_with_a_note(data):
    data.loc[3, "revenue"], data.loc[5, "arm"], data.loc[7, "visits"] = np.nan, None, np.nan
    result = analyse("median(revenue)", data, by="arm")
    expected = analyse("median(revenue)", data.drop(index=[3, 5]), by="arm")
    pd.testing.assert_frame_equal(result.table, expected.table)
    assert "Dropped 2 of 60 rows" in result.notes[0]


@pytest.mark.parametrize(
    ("statistic", "message"),
    [
        ("mean(constant)", "caution: the statistic does not vary"),
        ("sum(zero) / sum(visits)", "caution: the statistic does not vary"),
        ("sum(0.1 * visits) / sum(visits)", "caution: the statistic does not vary"),
        ("trimmed_mean(constant, 0.1)", "caution: the statistic does not vary"),
        ("sum(revenue) / sum(zero)", "failed: the statistic is undefined"),
        ("cor(revenue, constant)", "failed: the statistic is undefined"),
        ("spearman(revenue, constant)", "failed: the statistic is undefined"),
    ],
)
def test_degenerate_data_give_every_method_a_status(data, statistic, message):
    result = analyse(statistic, data.assign(constant=0.1, zero=0))
    assert get_statuses(result).str.startswith(message).all()
    assert result.verdict["outcome"].item() == "undetermined"
    assert message in " ".join(str(result).split())


@pytest.mark.parametrize("statistic", ["mean(revenue)", "median(revenue)", "cor(revenue, visits)"])
def test_a_group_of_one_fails_only_its_own_terms(data, statistic):
    data.loc[0, "arm"] = "C"
    result = analyse(statistic, data, by="arm")
    assert get_statuses(result, "C vs A").str.startswith("failed: one row").all()
    assert (get_statuses(result, "B vs A") == "ok").all()


def test_a_zero_or_nearly_zero_denominator_gets_a_status(data):
    zeroed = data.assign(revenue=data["revenue"] * (data["arm"] == "B"))
    statuses = get_statuses(analyse("mean(revenue)", zeroed, by="arm", contrast="lift"))
    assert (statuses == "failed: the reference group's statistic is 0").all()
    statuses = get_statuses(analyse("mean(visits - 4.1)", data, by="arm", contrast="ratio"))
    assert statuses.str.contains("may be 0").all()
    statuses = get_statuses(analyse("sum(revenue) / sum(n)", data.assign(n=np.arange(60) < 2)))
    assert statuses["pairs"].startswith("caution") and statuses["bootstrap_t"].startswith("caution")


@pytest.mark.parametrize(
    ("denominator", "is_flagged"),
    [
        ("sum(visits - 4.1)", True),
        ("(mean(visits) - 4.1)", True),
        ("trimmed_mean(visits - 4.1, 0.1)", True),
        ("sum(visits - 40)", False),
        ("sum(exp(2 * visits))", False),
    ],
)
def test_a_denominator_of_uncertain_sign_gets_a_caution(data, denominator, is_flagged):
    statuses = get_statuses(analyse(f"mean(revenue) / {denominator}", data, methods="pairs"))
    assert ("a denominator may be 0" in statuses["pairs"]) == is_flagged


def test_tied_medians_do_not_reject_equality(data):
    result = analyse("median(x)", data.assign(x=[1, 2, 2, 2, 2, 2, 2, 2, 2, 3] * 6), by="arm")
    rows = result.table.query("term == 'B vs A' and school == 'frequentist'")
    assert (rows["p_value"] > 0.9).all() and rows["status"].str.startswith("caution").all()
    assert "rows tie at the quantile 2" in result.notes[0]


def test_functions_with_and_without_weights_match_the_expression(data):
    def compute_mean(data):
        return data["revenue"].to_numpy().mean()

    def compute_weighted_mean(data, weights):
        return np.average(data["revenue"].to_numpy(), weights=weights)

    options = {"methods": ["pairs_bca", "bayes_bootstrap"], "cluster": "user", "draws": 399}
    expected = get_limits(analyse("trimmed_mean(revenue, 0)", data, **options).table)
    for function, tolerance in ((compute_weighted_mean, 1e-9), (compute_mean, 0.03)):
        actual = get_limits(analyse(function, data, **options).table)
        assert actual == pytest.approx(expected, abs=tolerance)


def test_a_total_without_weights_has_no_bayesian_bootstrap(data):
    statuses = get_statuses(analyse(np.sum, data["revenue"]))
    assert statuses["expanded"] == "ok"
    assert "must take weights" in statuses["bayes_bootstrap"]


def test_failures_of_a_function_are_counted_and_shown(data):
    values, failures = data["revenue"].to_numpy(), []

    def compute_mean(x):
        if x.max() < values.max():
            failures.append(x.max())
            raise ValueError(f"the maximum is {x.max():.2f}")
        mean, x[:] = x.mean(), 0  # later calls get their own copy
        return mean

    result = analyse(compute_mean, values, methods="expanded")
    assert result.table["estimate"].item() == pytest.approx(values.mean())
    assert get_statuses(result)["expanded"] == "caution: many resamples cannot estimate it"
    assert f"failed in {len(failures)} of 999 bootstrap resamples" in result.notes[0]
    assert "ValueError: the maximum is" in " ".join(str(result).split())


def test_bayes_factor_of_a_mean_is_that_of_the_one_sample_t_test(data):
    change = data["revenue"] - 5
    t, g = stats.ttest_1samp(change, 0).statistic, stats.invgamma(0.5, scale=0.25)
    expected = g.expect(lambda g: stats.t.pdf(t, 59, scale=np.sqrt(1 + 60 * g))) / stats.t.pdf(
        t, 59
    )
    evidence = analyse("mean(revenue - 5)", data).evidence
    assert evidence["method"].tolist() == ["bootstrap_t", "t"]
    assert evidence["bayes_factor"].tolist() == pytest.approx([expected] * 2, rel=1e-4)


def test_a_median_needs_a_prior_for_its_bayes_factor(data):
    evidence = analyse("median(revenue)", data, by="arm").evidence
    assert evidence["bayes_factor"].isna().all() and "no default prior" in evidence["prior"].item()
    result = analyse("median(revenue)", data, by="arm", prior=(-5, 0.3))
    assert result.evidence["bayes_factor"].item() < 1
    assert result.verdict[["outcome", "cause"]].iloc[0].tolist() == ["depends", "prior"]
    assert result.sensitivity["prior"].iloc[0] == "yours"
    assert "conflicts with the data" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("statistic", "options"),
    [
        ("sum(revenue)", {"by": "arm", "contrast": "ratio"}),
        ("sum(revenue) / sum(visits)", {"by": "arm", "cluster": "user"}),
        ("var(revenue)", {}),
        ("median(revenue)", {"by": "arm"}),
    ],
)
def test_estimates_in_each_stress_world_center_on_its_true_value(data, statistic, options):
    stress = analyse(statistic, data, methods="expanded", **options).stress(32, draws=19)
    bias = stress.summary().query("measure == 'bias'")
    assert set(bias["world"]) == {"observed", "normal", "skewed", "heavy_tailed"}
    assert (bias["value"].abs() < 4 * bias["mcse"]).all()


def test_stress_test_of_a_function_simulates_its_measurements(data):
    result = analyse(lambda data: data["revenue"].mean(), data, by="arm", methods="pairs", draws=39)
    estimates = result.stress(2, draws=19).estimates.query("term == 'B vs A'")
    assert estimates["estimate"].nunique() == 8
    assert estimates["estimate"].mean() == pytest.approx(result.table["estimate"].iloc[-1], abs=1.5)


def test_copies_of_a_cluster_are_distinct_to_a_function_that_groups_by_it():
    rng = np.random.default_rng(3)
    users = rng.integers(40, size=150)
    frame = pd.DataFrame({"user": [f"u{x:02}" for x in users], "y": rng.exponential(size=150)})
    options = {"methods": ["pairs", "bayes_bootstrap"], "draws": 199}
    totals = frame.groupby("user", as_index=False).sum()
    expected = analyse("trimmed_mean(y, 0)", totals, **options).table

    def compute_user_mean(data):
        return data["y"].to_numpy().sum() / data["user"].nunique()

    result = analyse(compute_user_mean, frame, cluster="user", **options)
    assert get_limits(result.table)[0] == pytest.approx(get_limits(expected)[0])
    assert get_limits(result.table)[1] == pytest.approx(get_limits(expected)[1], rel=0.01)
    observed = result.stress(6, draws=19).summary().query("world == 'observed' & measure == 'bias'")
    assert (observed["value"].abs() < 4 * observed["mcse"]).all()
    unclustered = analyse(lambda data: data["y"].nunique(), frame, methods="pairs", draws=99)
    assert "excludes the estimate" in unclustered.table["status"].item()


def test_a_function_that_reads_identifiers_keeps_them(data):
    options = {"cluster": "user", "methods": "pairs", "draws": 99}
    actual = analyse(lambda data: (data["user"].to_numpy() < 5).mean(), data, **options).table
    expected = analyse("trimmed_mean(user < 5, 0)", data, **options).table
    assert get_limits(actual) == pytest.approx(get_limits(expected))


def test_stress_test_calls_a_function_from_one_thread_and_once_for_each_resample(data):
    thread_ids = []

    def compute_mean(data):
        thread_ids.append(threading.get_ident())
        return data["revenue"].to_numpy().mean()

    result = analyse(compute_mean, data, methods=["pairs", "expanded"], draws=39)
    thread_ids.clear()
    result.stress(5, draws=99)
    assert set(thread_ids) == {threading.get_ident()}
    assert 4 * 5 * 99 < len(thread_ids) < 4 * 5 * 110


def test_result_survives_pickling_and_writes_a_report(data, tmp_path):
    result = analyse("sum(revenue) / sum(visits)", data, by="arm", contrast="lift")
    restored = pickle.loads(pickle.dumps(result))
    assert str(restored) == str(result)
    assert "% higher with arm = B than with A" in " ".join(str(result).split())
    assert restored.draws("pairs").columns.tolist() == ["A", "B", "B vs A"]
    assert "<img" in restored.report(tmp_path / "report.html").read_text(encoding="utf-8")


def test_command_matches_the_library(data, tmp_path, capsys):
    data.to_csv(path := tmp_path / "data.csv", index=False)
    options = ["--by", "arm", "--contrast", "lift", "--prior", "-0.1,2", "--draws", "999"]
    assert (
        main(["estimate-statistic", str(path), "median(revenue)", *options, "--format", "csv"]) == 0
    )
    (tmp_path / "out.csv").write_text(capsys.readouterr().out)
    expected = analyse("median(revenue)", data, by="arm", contrast="lift", prior=(-0.1, 2)).table
    assert get_limits(pd.read_csv(tmp_path / "out.csv")) == pytest.approx(get_limits(expected))


def test_study_stacks_groups_of_random_sizes_and_fails_those_without_a_group():
    def generate(rng):
        return pd.DataFrame(
            {"y": rng.gamma(9, size=6), "arm": rng.choice(["A", "B"], 6, p=[0.7, 0.3])}
        )

    truth = {"A": 9, "B": 9, "B vs A": 1}
    study = bw.Study(generate, "t", statistic="mean(y)", by="arm", contrast="ratio", truth=truth)
    rows = study.run(20).estimates.query("term == 'B vs A'")
    assert "failed: a group has no rows." in set(rows["status"])
    assert (rows["status"] == "ok").sum() > 3
    for row in rows.query("status == 'ok'").itertuples():
        options = {"by": "arm", "contrast": "ratio", "methods": "t"}
        expected = analyse("mean(y)", study.replay(row.rep), **options).table.iloc[-1]
        assert [row.conf_low, row.p_value] == pytest.approx([expected.conf_low, expected.p_value])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"by": "arm"}, "needs formula.* or statistic"),
        ({"statistic": "mean(y)", "formula": "y ~ 1"}, "formula is for"),
    ],
)
def test_study_refuses_keywords_that_do_not_apply(keywords, message):
    with pytest.raises(bw.InputError, match=message):
        bw.Study(lambda rng: {"y": rng.normal(size=9)}, "pairs", **keywords)


def test_undefined_statistic_has_a_report(tmp_path):
    result = analyse("cor(x, y)", {"x": np.arange(30), "y": np.ones(30)})
    assert "has no estimate" in result.report(tmp_path / "report.html").read_text("utf-8")


def test_axes_name_the_statistic_and_the_contrast():
    data = {"y": np.arange(1, 41), "arm": ["A", "B"] * 20}
    figure = analyse("median(y)", data, by="arm", contrast="lift", methods="expanded").plot()
    labels = [axes.get_xlabel() for axes in figure.axes]
    assert labels == ["median(y)", "median(y)", "lift of median(y)"]


def test_wide_prior_agrees_with_the_flat_one_for_a_precise_statistic():
    y = np.random.default_rng(0).lognormal(size=400)
    flat, wide = analyse("sd(y) / mean(y) + 5", {"y": y}).sensitivity.iloc[:2].itertuples()
    limits = [wide.conf_low, wide.conf_high]
    assert limits == pytest.approx([flat.conf_low, flat.conf_high], abs=flat.std_error / 10)
