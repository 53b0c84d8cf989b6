"""Properties that every registered method must satisfy for every `kind` that it supports."""

import numpy as np
import pytest
from helpers import generate_linear_data, get_limits

import bothways as bw
from bothways.methods.catalogue import BUILT_INS
from bothways.models.batches import Feature
from bothways.models.registry import FAMILIES

CASES = [(name, kind) for name, method in BUILT_INS.items() for kind in method.kinds]
REGRESSION_CASES = [case for case in CASES if case[1] in FAMILIES]
RATE_CONTRASTS = {"rate_ratio": "ratio", "rate_difference": "difference"}
STATISTICS = {
    "mean": "mean(y)",
    "correlation": "cor(x, y)",
    "smooth": "sd(y) / sd(x)",
    "quantile": "median(y)",
    "statistic": "trimmed_mean(y, 0.1)",
}


def run_analysis(name, kind, data=None, **options):
    options["methods"] = [name]
    if kind == "p":
        return bw.proportion(7, 40, **options)
    if kind == "rate":
        return bw.estimate_rate(7, 40, **options)
    if kind in RATE_CONTRASTS:
        return bw.compare_rates(19, 40, 8, 35, contrast=RATE_CONTRASTS[kind], **options)
    if kind == "paired_difference":
        return bw.compare_paired_proportions(20, 14, 5, 11, **options)
    if kind in STATISTICS:
        data = generate_linear_data()
        return bw.estimate_statistic(STATISTICS[kind], data, draws=999, rng=1, **options)
    if kind not in FAMILIES:
        return bw.two_proportions(19, 40, 8, 35, contrast=kind, **options)
    formula = f"{'y' if kind == 'gaussian' else 'event'} ~ x + z"
    if Feature.RANDOM_INTERCEPT in BUILT_INS[name].required_features:
        formula += " + (1 | subject)"
    data = generate_linear_data() if data is None else data
    data = data.assign(subject=2 * data["g"].factorize()[0] + data.groupby("g").cumcount() % 2)
    return bw.regress(formula, data, family=kind, draws=999, rng=1, **options)


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_intervals_contain_the_estimate_and_are_nested_by_level(name, kind):
    wide, narrow = (run_analysis(name, kind, level=level).table for level in (0.95, 0.6))
    assert (wide["status"] == "ok").all()
    assert (wide["conf_low"] < narrow["conf_low"]).all()
    assert (narrow["conf_low"] < narrow["estimate"]).all()
    assert (narrow["estimate"] < narrow["conf_high"]).all()
    assert (narrow["conf_high"] < wide["conf_high"]).all()


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
@pytest.mark.parametrize(("name", "kind"), CASES)
def test_claim_decisions_change_at_the_interval_limit(name, kind, alternative):
    row = run_analysis(name, kind, alternative=alternative).table.iloc[-1]
    limit, relation = (row.conf_high, "<") if alternative == "less" else (row.conf_low, ">")
    offset = row.std_error * (0.03 if row.mc_error else 1e-4) * (1 if relation == "<" else -1)
    claims = [f"{row.term} {relation} {limit + step:.12f}" for step in (offset, -offset)]
    claim_table = run_analysis(name, kind, alternative=alternative, claims=claims).claims
    assert claim_table["supported"].tolist() == [True, False]
    if row.school == "frequentist":
        assert claim_table["p_value"][0] <= 0.05 < claim_table["p_value"][1]
    elif name != "bayes_hpd":
        level = 0.975 if alternative == "two-sided" else 0.95
        assert claim_table["probability"][0] >= level >= claim_table["probability"][1]


@pytest.mark.parametrize(
    ("name", "kind"), [case for case in CASES if case[0] not in ("blaker", "bayes_hpd")]
)
def test_one_sided_bound_equals_the_two_sided_limit_at_twice_alpha(name, kind):
    one_sided, two_sided = (
        run_analysis(name, kind, alternative="greater").table,
        run_analysis(name, kind, level=0.9).table,
    )
    assert one_sided["conf_low"].tolist() == pytest.approx(two_sided["conf_low"].tolist())
    assert one_sided["conf_high"].isin([1, np.inf]).all()


@pytest.mark.parametrize(("name", "kind"), REGRESSION_CASES)
def test_changing_units_rescales_limits_and_preserves_p_values(name, kind):
    data = generate_linear_data()
    original = run_analysis(name, kind, data).table
    rescaled = run_analysis(name, kind, data.assign(x=data["x"] * 3e7, y=data["y"] * 1e-9)).table
    factor = np.array([1, 1 / 3e7, 1])[:, None] * (1e-9 if kind == "gaussian" else 1)
    assert get_limits(rescaled) / factor == pytest.approx(get_limits(original), rel=1e-6)
    assert rescaled["p_value"].tolist() == pytest.approx(
        original["p_value"].tolist(), rel=1e-6, nan_ok=True
    )


@pytest.mark.parametrize(("name", "kind"), REGRESSION_CASES)
def test_clusters_change_the_limits_or_set_a_caution_status(name, kind):
    unclustered, clustered = (
        run_analysis(name, kind).table,
        run_analysis(name, kind, cluster="g").table,
    )
    if BUILT_INS[name].handles_clusters:
        assert not np.allclose(get_limits(unclustered), get_limits(clustered))
    else:
        assert clustered["status"].str.contains("ignores the clusters").all()


@pytest.mark.parametrize(("name", "kind"), [case for case in CASES if case[1] not in STATISTICS])
def test_study_replicate_matches_an_analysis_of_the_same_data(name, kind):
    scenarios = bw.scenarios
    scenarios_by_kind = {
        "p": scenarios.Binomial(30, 0.3),
        "rate": scenarios.Rate(),
        "paired_difference": scenarios.PairedBinomials(),
        **{key: scenarios.TwoRates(contrast=value) for key, value in RATE_CONTRASTS.items()},
        "gaussian": scenarios.Linear(),
        "binomial": scenarios.Logistic(),
        "poisson": scenarios.Poisson(),
        "negative_binomial": scenarios.Poisson(theta=2, family="negative_binomial"),
    }
    formula = "y ~ x1 + x2"
    if Feature.RANDOM_INTERCEPT in BUILT_INS[name].required_features:
        formula += " + (1 | g)"
        scenarios_by_kind[kind] = scenarios.Clustered(sizes="unequal", model="random_intercept")
    study = bw.Study(
        scenarios_by_kind.get(kind) or scenarios.TwoBinomials(contrast=kind), [name], draws=499
    )
    study_rows, data = study.run(6).estimates.query("rep == 5"), study.replay(5)
    if kind in FAMILIES:
        columns = {"y": data.y, "x1": data.x[:, 1], "x2": data.x[:, 2]}
        columns |= {} if data.groups is None else {"g": data.groups}
        analysis_rows = bw.regress(
            formula, columns, family=kind, methods=name, draws=499, rng=0
        ).table
    elif kind == "p":
        analysis_rows = bw.proportion(data.successes, data.trials, methods=name).table
    elif kind == "rate":
        analysis_rows = bw.estimate_rate(data.events, data.exposure, methods=name).table
    elif kind in RATE_CONTRASTS:
        analysis_rows = bw.compare_rates(
            data.events[0], 10, data.events[1], 10, contrast=RATE_CONTRASTS[kind], methods=name
        ).table
    elif kind == "paired_difference":
        analysis_rows = bw.compare_paired_proportions(
            data.both, data.first_only, data.second_only, data.neither, methods=name
        ).table
    else:
        analysis_rows = bw.two_proportions(
            data.successes[0], 50, data.successes[1], 50, contrast=kind, methods=name
        ).table
    assert (
        np.abs(get_limits(study_rows) - get_limits(analysis_rows)).max(axis=1)
        < 1e-7 + 8 * analysis_rows["mc_error"]
    ).all()


@pytest.mark.parametrize(("name", "kind"), REGRESSION_CASES)
def test_stress_test_handles_resamples_that_omit_a_factor_level(name, kind):
    data = generate_linear_data().assign(x=np.arange(60) < 3)
    summary = run_analysis(name, kind, data).stress(reps=3, draws=99).summary()
    assert (summary.query("measure == 'coverage' and term == 'z'")["reps"] > 0).all()


@pytest.mark.parametrize(("name", "kind"), [case for case in CASES if case[1] in STATISTICS])
def test_study_of_a_statistic_matches_an_analysis_of_the_same_data(name, kind):
    def generate(rng):
        return {"x": rng.normal(size=30), "y": rng.exponential(size=30)}

    study = bw.Study(generate, [name], statistic=STATISTICS[kind], truth=0, draws=499)
    study_rows = study.run(3).estimates.query("rep == 2")
    rows = bw.estimate_statistic(STATISTICS[kind], study.replay(2), methods=name, draws=499, rng=0)
    tolerance = 1e-7 + 8 * rows.table["mc_error"]
    assert (np.abs(get_limits(study_rows) - get_limits(rows.table)).max(axis=1) < tolerance).all()
