"""The verdict's wording, its length and its cause."""

import numpy as np
import pandas as pd
import pytest
from helpers import generate_linear_data, get_reference_path

import bothways as bw
from bothways.report.exports import EXPORTS


def generate_trial(covariate_count=1, levels=("control", "drug")):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(50, 10, (240, covariate_count))).add_prefix("baseline_")
    data["arm"], data["site"] = np.resize(levels, 240), np.arange(240) // 20
    data["score"] = data["baseline_0"] / 5 - 2 * (data["arm"] == "drug") + rng.standard_t(3, 240)
    return data


def get_text(result):
    return " ".join(str(result).split())


def simulate_cause(cause, rng, n=200):
    x, errors, g = *rng.normal(size=(2, n)), np.arange(n) % 25
    options = {"methods": ["jackknife", "ols"]}
    match cause:
        case "variance":
            errors *= np.abs(x)
        case "tails":
            errors = rng.standard_t(3, n)
        case "clusters":
            x, errors = rng.normal(size=25)[g], errors + rng.normal(size=25)[g]
            options["cluster"] = "g"
        case "prior":
            options = {"methods": "bayes_robust", "prior": {"x": (0, 0.07)}}
        case "light_tails":
            errors = rng.uniform(-1, 1, n)
    y = 0.4 * x + errors
    if cause == "overdispersion":
        y = rng.poisson(np.exp(1 + 0.3 * x) * rng.gamma(2, 0.5, n))
        options = {"methods": "mle", "family": "poisson"}
    result = bw.regress("y ~ x", {"x": x, "y": y, "g": g}, claims="x > 0", **options)
    return result.verdict["cause"].item()


@pytest.mark.parametrize(
    "cause", ["none", "variance", "tails", "clusters", "prior", "overdispersion"]
)
def test_verdict_names_the_simulated_cause(cause):
    rng = np.random.default_rng(0)
    assert [simulate_cause(cause, rng) for _ in range(50)].count(cause) >= 45


def test_unequal_variance_is_named_with_a_skewed_predictor():
    rng, causes = np.random.default_rng(0), []
    for _ in range(50):
        x = rng.lognormal(size=96)
        data = {"x": x, "y": rng.normal(x, np.sqrt(x))}
        causes.append(bw.regress("y ~ x", data, methods="ols").verdict["cause"].item())
    assert causes.count("variance") >= 45


def test_variance_of_a_correct_negative_binomial_model_is_rarely_blamed():
    rng, causes = np.random.default_rng(0), []
    for _ in range(40):
        x = rng.normal(size=100)
        data = {"x": x, "y": rng.poisson(np.exp(1 + 0.3 * x) * rng.exponential(size=100))}
        result = bw.regress("y ~ x", data, family="negative_binomial", methods="mle")
        causes.append(result.verdict["cause"].item())
    assert causes.count("variance") <= 2


def test_correlation_of_normal_data_is_rarely_blamed_on_their_distribution():
    rng, causes = np.random.default_rng(0), []
    for _ in range(30):
        x, errors = rng.normal(size=(2, 30))
        result = bw.estimate_statistic("cor(x, y)", {"x": x, "y": x + errors}, draws=999, rng=0)
        causes.append(result.verdict["cause"].item())
    assert causes.count("tails") + causes.count("variance") <= 2


def test_light_tails_are_never_blamed():
    rng = np.random.default_rng(0)
    assert "tails" not in {simulate_cause("light_tails", rng, n=30) for _ in range(30)}


def test_cause_is_the_largest_shift_on_real_data():
    directory = get_reference_path("models") / "data"
    options = {"cluster": "state", "terms": "beertax", "methods": "ols"}
    panel = bw.regress("rate ~ beertax + state + C(year)", directory / "Fatalities.csv", **options)
    assert panel.verdict["cause"].item() == "clusters"
    assert "p = 0.025" in get_text(panel)
    trial = pd.read_csv(directory / "anorexia.csv").query("Treat != 'CBT'")
    assert "tails" not in set(
        bw.regress("Postwt ~ Treat + Prewt", trial, methods="ols").verdict["cause"]
    )


def test_output_starts_with_the_answer_and_prints_the_primary():
    result = bw.regress("score ~ arm + baseline_0", generate_trial(), terms="arm", methods="ols")
    assert get_text(result).startswith(
        f"score is {-result.table['estimate'].item():.3f} lower with arm = drug than with control, "
        "adjusted for baseline_0: holds. Frequentist 95% CI"
    )
    assert "jackknife *" in str(result)
    assert "huber" not in str(result)
    assert result.table["method"].tolist() == ["ols"]


@pytest.mark.parametrize(
    ("levels", "options"),
    [
        (2, {"claims": "arm[T.drug] != 0", "cluster": "site", "prior": {"arm[T.drug]": (3, 0.1)}}),
        (2, {"effect": "arm"}),
        (3, {"effect": "arm", "cluster": "site"}),
        (5, {"effect": "arm"}),
    ],
)
def test_one_question_prints_at_most_40_lines(levels, options):
    data = generate_trial(12, ["control", "drug", "x", "y", "z"][:levels])
    data.loc[:5, "baseline_1"] = np.nan
    formula = f"score ~ arm + {' + '.join(data.columns[:12])}"
    output = str(bw.regress(formula, data, draws=199, rng=0, **options))
    assert len(output.splitlines()) <= 40
    assert "Dropped 6" in output


def test_reason_that_claims_share_is_printed_once():
    data = generate_linear_data().eval("count = (y - y.min()) ** 2 // 1")
    result = bw.regress("count ~ x + z", data, family="poisson", methods="mle")
    assert result.verdict["explanation"].str.contains("as much as the model").all()
    assert get_text(result).count("as much as the model") == 1


def test_equal_rows_are_no_separate_check():
    result = bw.regress("y ~ x", generate_linear_data(), methods=["ols", "bayes"], primary="ols")
    assert "No other method gives a separate check." in get_text(result)
    assert "bayes = ols" in str(result)


def test_term_in_an_interaction_names_the_other_value():
    result = bw.regress("score ~ arm * baseline_0", generate_trial(), methods="ols")
    explanations = result.verdict["explanation"]
    assert "than with control, at baseline_0 = 0 (outside the data)" in explanations[0]
    assert "for each unit of baseline_0, at arm = control" in explanations[1]


def test_verdict_on_a_factor_starts_with_a_test_that_ignores_the_reference():
    data = generate_trial(levels=["control", "drug", "sham"])
    first, second = (
        bw.regress(f'score ~ relevel(arm, ref="{level}") * baseline_0', data, methods="ols")
        for level in ("control", "drug")
    )
    opening = str(first).split("\n\n")[0]
    assert opening == str(second).split("\n\n")[0]
    assert opening.startswith("- score differs by arm: holds")
    assert (
        f"interact: not shown (type II test, p = {first.tests['p_value'].iloc[-2]:.3f}" in opening
    )


def test_separated_factor_has_no_joint_test_and_leaves_the_others():
    data = generate_trial(levels=["control", "drug", "sham"])
    data["count"] = (data["score"].abs() // 3).where(data["arm"] != "sham", 0)
    result = bw.regress("count ~ arm + baseline_0", data, family="poisson", methods="mle")
    assert str(result).startswith("count differs by arm: undetermined")
    assert result.tests["p_value"].isna().tolist() == [True, True, False, False]


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_all_formats_round_alike(family):
    options = {
        "family": family,
        "terms": "x",
        "methods": ["jackknife", "pairs"],
        "primary": "jackknife",
    }
    result = bw.regress("event ~ x", generate_linear_data(), draws=199, rng=0, **options)
    header, _, *rows = (
        line.strip("| ").split(" | ") for line in EXPORTS["markdown"](result.table).splitlines()
    )
    prefix = {"gaussian": "conf", "binomial": "odds_ratio", "poisson": "rate_ratio"}[family]
    limits = [[row[header.index(f"{prefix}_{side}")] for side in ("low", "high")] for row in rows]
    assert "CI {} to {}".format(*limits[0]) in get_text(result)
    for low, high in limits:
        assert f" {low} {high} " in get_text(result)
        assert f"<td>{low}</td><td>{high}</td>" in result._repr_html_()
        assert f"{low} & {high}" in EXPORTS["latex"](result.table)


@pytest.mark.parametrize("seed", range(4))
def test_sampling_weights_are_not_diagnosed_as_a_property_of_the_errors(seed):
    x, errors, log_weights = np.random.default_rng(seed).normal(size=(3, 800))
    data = {"x": x, "y": x + errors, "w": np.exp(1.2 * log_weights)}
    result = bw.regress("y ~ x", data, weights="w", methods=["jackknife", "huber"])
    assert "The sampling weights are unequal" in result.verdict["explanation"].item()
    assert not any("skewed" in note for note in result.notes)


@pytest.mark.parametrize("options", [{}, {"pairs": "all"}])
def test_effect_with_many_comparisons_prints_at_most_40_lines(options):
    level_count = 9 if options else 40
    data = {"y": np.random.default_rng(0).normal(size=360), "g": np.arange(360) % level_count}
    result = bw.regress("y ~ C(g)", data, effect="g", draws=99, rng=0, **options)
    assert len(str(result).splitlines()) <= 40
    assert f"of {len(result.verdict)} results (not shown, " in get_text(result)


def test_cause_that_claims_share_is_printed_once_despite_influential_rows():
    ships = pd.read_csv(get_reference_path("models") / "data" / "ships.csv").query("service > 0")
    formula = "incidents ~ type + offset(log(service))"
    result = bw.regress(formula, ships, family="poisson", methods="mle")
    assert get_text(result).count("times as much as the model assumes") == 1


def test_evidence_against_a_nonzero_value_is_not_called_no_effect():
    output = get_text(bw.estimate_rate(10**12, 1e6, claims="rate != 1000001", prior=(1, 1e-6)))
    assert "strong evidence of no difference from 1000001" in output
    assert "effect" not in output


def test_bayesian_primary_keeps_the_bayes_factor():
    options = {"terms": "arm", "methods": "bayes", "primary": "bayes"}
    assert "Bayes factor" in get_text(bw.regress("score ~ arm", generate_trial(), **options))


def test_analysis_without_a_claim_starts_with_its_estimate():
    assert get_text(bw.estimate_rate(3, 410)).startswith(
        "The rate is 0.00732: 95% CI 0.00151 to 0.02138 (garwood); 95% credible interval"
    )


@pytest.mark.parametrize(("operator", "has_note"), [("+", True), ("*", False)])
def test_subgroups_without_an_interaction_get_a_note(operator, has_note):
    data = generate_trial().assign(sex=lambda frame: frame["baseline_0"].rank() % 2)
    result = bw.regress(f"score ~ arm {operator} sex", data, effect="arm", by="sex", methods="ols")
    assert ("cannot show whether sex changes the effect" in get_text(result)) == has_note


def test_prior_on_a_ratio_names_its_scale_and_the_axis_has_ticks():
    rng = np.random.default_rng(0)
    data = {"arm": np.arange(2000) % 2, "y": rng.poisson(1 + 0.2 * (np.arange(2000) % 2))}
    options = {"effect": "arm", "contrast": "ratio", "prior": {"effect": (0, 0.2)}}
    result = bw.regress("y ~ arm", data, family="poisson", methods="bayes_robust", **options)
    assert set(result.evidence["prior"]) == {"normal(mean 0, SD 0.2) on the log scale"}
    axes = result.plot().axes[0]
    low, high = axes.get_xlim()
    assert sum(low <= tick <= high for tick in axes.get_xticks()) >= 3


def test_study_shows_power_by_the_estimand_and_not_by_the_name_of_a_term():
    def generate(rng):
        return {"y": rng.normal(size=20), "rate": rng.normal(size=20)}

    slopes = bw.Study(generate, ["ols"], formula="y ~ rate", terms="rate", truth={"rate": 0})
    assert "power" in str(slopes.run(5))
    assert "power" not in str(bw.Study(bw.scenarios.Rate(), ["garwood"]).run(5))


@pytest.mark.parametrize("level_count", [3, 12])
def test_adjusted_means_are_printed_when_their_methods_do_not_fit(level_count):
    y, g = np.random.default_rng(0).normal(size=120), np.arange(120) % level_count
    result = bw.regress("y ~ C(g)", {"y": y, "g": g}, effect="g", contrast="mean", draws=99, rng=0)
    assert len(str(result).splitlines()) <= 40
    assert all(f"{y[g == level].mean():.3f}" in str(result) for level in range(level_count))
