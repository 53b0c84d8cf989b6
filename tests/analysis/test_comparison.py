"""Pickling, printing, and groups without trials."""

import pickle

import numpy as np
import pytest
from helpers import generate_linear_data, get_limits
from pandas.testing import assert_frame_equal

import bothways as bw
from bothways.methods.catalogue import BUILT_INS


@pytest.mark.parametrize(
    "analyze",
    [
        lambda: bw.regress("y ~ x", generate_linear_data(), prior=frozendict(x=(0, 1)), draws=199),
        lambda: bw.regress("event ~ x", generate_linear_data(), family="binomial", draws=199),
        lambda: bw.proportion(3, 25, methods=["bayes", lambda data: 0.5], prior=lambda p: 1 - p),
        lambda: bw.two_proportions(3, 25, 9, 25),
    ],
)
def test_comparison_survives_pickling(analyze):
    result = analyze()
    restored = pickle.loads(pickle.dumps(result))
    assert str(restored) == str(result)
    assert_frame_equal(restored.draws("bayes"), result.draws("bayes"))


def test_group_without_trials_fails_alone():
    methods = ["wald", "bayes", lambda data: {"estimate": 1 / data.trials, "std_error": 1}]
    options = {"methods": methods, "prior": (2, 3), "claims": "p < 0.5"}
    result = bw.proportion([0, 3, 0, 1], [0, 25, 0, 12], **options)
    is_empty = result.table["group"].isin([0, 2])
    assert set(result.table.loc[is_empty, "status"]) == {"failed: there are no trials"}
    assert result.table.loc[is_empty, ["estimate", "conf_low"]].isna().all(axis=None)
    expected = bw.proportion([3, 1], [25, 12], **options)
    np.testing.assert_array_equal(get_limits(result.table[~is_empty]), get_limits(expected.table))
    assert result.verdict["outcome"].tolist()[::2] == ["undetermined"] * 2
    assert result.sensitivity.groupby("group")["estimate"].count().tolist() == [0, 5, 0, 5]
    assert "no trials" in str(result)
    assert len(result.plot().axes) == 1


def test_pair_without_trials_fails_alone_and_is_not_stressed():
    result = bw.two_proportions([1, 2], [4, 5], [0, 1], [0, 3], methods="newcombe")
    assert result.table["status"].tolist() == ["failed: there are no trials", "ok"]
    expected = bw.two_proportions(2, 5, 1, 3, methods="newcombe").stress().worst
    assert_frame_equal(result.stress().worst, expected)


@pytest.mark.parametrize(
    "analyze",
    [
        lambda: bw.regress("y ~ x", generate_linear_data(), cluster="g", draws=99),
        lambda: bw.regress("y ~ x", generate_linear_data(), prior={"x": (0, 1)}, draws=99),
        lambda: bw.regress("event ~ x", generate_linear_data(), family="binomial", draws=99),
        lambda: bw.proportion(3, 25, prior=(1, 9), claims="p < 0.3"),
        lambda: bw.two_proportions(np.arange(40), 50, 9, 50),
    ],
)
def test_printing_a_default_analysis_evaluates_no_method(analyze, monkeypatch):
    result = analyze()
    for method_class in BUILT_INS.values():
        monkeypatch.setattr(method_class, "__call__", lambda *_: pytest.fail("a method ran"))
    assert "Frequentist" in str(result)
    assert "Frequentist" in result._repr_html_()


def test_table_of_requested_methods_evaluates_no_other_method(monkeypatch):
    for method_class in set(BUILT_INS.values()) - {bw.methods.OLS}:
        monkeypatch.setattr(method_class, "__call__", lambda *_: pytest.fail("a method ran"))
    table = bw.regress("y ~ x", generate_linear_data(), methods="ols").table
    assert table["status"].tolist() == ["ok", "ok"]


def test_verdict_is_independent_of_group_position():
    successes, trials = np.arange(70) % 35, np.where(np.arange(70) % 35 == 4, 0, 40)
    verdict = bw.proportion(
        successes * (trials > 0), trials, methods="wald", claims="p < 0.5"
    ).verdict
    assert verdict["explanation"][:35].tolist() == verdict["explanation"][35:].tolist()


def test_pickle_omits_unused_columns():
    result = bw.regress(
        "y ~ x", generate_linear_data().assign(patient="Confidential"), methods="ols"
    )
    assert b"Confidential" not in pickle.dumps(result)
