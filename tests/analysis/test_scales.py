"""Statements about logistic coefficients name their scale, and column names change nothing."""

import re

import numpy as np
import pytest
from helpers import generate_linear_data
from scipy import stats

import bothways as bw
from bothways.report.exports import EXPORTS

# A 2 × 2 table with an odds ratio of 3, and Woolf's standard error.
TABLE = {"arm": ["a", "b"], "events": [50, 75], "trials": [100, 100]}
WOOLF_SE = np.sqrt(1 / 50 + 1 / 50 + 1 / 75 + 1 / 25)


def fit_table(claims=None, formula="events / trials ~ arm", methods=("firth", "mle")):
    return bw.regress(formula, TABLE, family="binomial", methods=methods, claims=claims, rng=0)


@pytest.mark.parametrize(
    ("claim", "bound"),
    [
        ("exp(arm[T.b]) > 1", 1),
        ("exp(arm[T.b]) < 80%", 0.8),
        ("2 < exp( arm[T.b] )", 2),
        ("exp(2 * arm[T.b]) > 4", 2),
        ("exp(-arm[T.b]) < 0.5", 2),
        ("exp(arm[T.b]) < exp(1)", np.e),
        ("arm[T.b] > log(2)", 2),
    ],
)
def test_odds_ratio_claim_matches_woolf_test(claim, bound):
    p_value = fit_table(claim).claims.set_index("method").at["mle", "p_value"]
    assert p_value == pytest.approx(2 * stats.norm.sf(abs(np.log(3 / bound)) / WOOLF_SE))


def test_explanation_uses_the_scale_of_the_claim():
    result = fit_table(
        ["arm[T.b] > 0", "0.8 < exp(arm[T.b])", "exp(arm[T.b]) < 1.25", "exp(Intercept) > 1"]
    )
    low, high = result.table.loc[2, ["conf_low", "conf_high"]]
    odds_ratios = f"{np.exp(low):.2f} to {np.exp(high):.2f}"
    explanations = result.verdict["explanation"]
    assert result.verdict["outcome"].tolist() == ["holds", "holds", "contradicted", "not_shown"]
    assert f"CI {odds_ratios} ({low:.3f} to {high:.3f} in log odds)" in explanations[0]
    assert explanations[1].startswith("The odds ratio of events is 2.96 for arm = b against a.")
    assert f"CI {odds_ratios}, p" in explanations[1]
    assert explanations.iloc[-1].startswith("The odds for Intercept is 1.00.")
    assert "Claim arm[T.b] > 0 (in log odds): holds" in explanations[0]
    assert "log odds" in result.notes[0]


@pytest.mark.parametrize(
    "claim",
    ["arm[T.b] < 1", "1.0 > arm[T.b]", "0 < arm[T.b] < 1", "arm[T.b] < -20%", "arm[T.b] > 5%"],
)
def test_ambiguous_bound_is_rejected_with_valid_alternatives(claim):
    with pytest.raises(bw.InputError, match=r"ambiguous.*exp\(arm\[T.b\]\)") as error:
        fit_table(claim)
    alternatives = re.findall(r'"([^"]*)" for', str(error.value))
    assert len(fit_table(alternatives).verdict) == len(alternatives) >= 2


@pytest.mark.parametrize("claim", ["exp(arm[T.b]) > 0", "exp(arm[T.b]) > -1", "arm[T.b] > log(0)"])
def test_nonpositive_ratio_is_rejected(claim):
    with pytest.raises(bw.InputError, match="must be positive"):
        fit_table(claim)


def test_cell_means_are_labelled_as_odds():
    result = fit_table(formula="events / trials ~ 0 + arm")
    assert "odds ratio" not in str(result)
    contrast = fit_table("exp(arm[b] - arm[a]) > 1", "events / trials ~ 0 + arm")
    assert "odds ratio" in contrast.verdict["explanation"].item()


@pytest.mark.parametrize("kind", ["intervals", "distributions"])
def test_logistic_axes_name_the_scale(kind):
    figure = fit_table(methods=[bw.methods.Bayes(draws=200)]).plot(kind)
    assert {axes.get_xlabel() for axes in figure.axes} == {"odds", "odds ratio"}


@pytest.mark.parametrize("name", ["odds_ratio", "p", "Intercept", "exp"])
def test_column_name_changes_no_result(name):
    data = generate_linear_data().assign(y=lambda frame: 1000 * frame["y"])

    def summarize_fit(column):
        options = {"data": data.rename(columns={"x": column}), "methods": "ols"}
        result = bw.regress(f"y ~ 0 + {column}", **options)
        cells = EXPORTS["markdown"](result.table).splitlines()[-1].split("|")[2:]
        return cells, result.verdict["explanation"].item().replace(f"unit of {column}:", "")

    assert summarize_fit(name) == summarize_fit("x")


def test_exp_is_both_a_column_and_a_function():
    data = generate_linear_data().rename(columns={"x": "exp"})
    claims = bw.regress("y ~ exp", data, methods="ols", claims=["exp(exp) > 1", "exp > 0"]).claims
    assert claims["p_value"].nunique() == 1


def test_exported_ratios_keep_three_digits_of_the_smallest_limit():
    table = bw.two_proportions(1, 900, 3, 9, contrast="odds_ratio", methods="woolf").table
    assert f"| {table['conf_low'].item():.6f} |" in EXPORTS["markdown"](table)
