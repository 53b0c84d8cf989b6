"""The arguments that a user's function receives, and the validation of what it returns."""

import numpy as np
import pandas as pd
import pytest

import bothways as bw


def generate_normal(rng, n=5, sigma=1):
    return rng.normal(0, sigma, n)


def run_method(method, **options):
    return bw.Study(generate_normal, {"m": method}, truth=0, **options).run(3, workers=1).estimates


@pytest.mark.parametrize(
    "fields", [{"conf_low": np.nan, "conf_high": np.nan}, {"df": np.nan}, {"df": 0}]
)
def test_invalid_limits_or_df_fail_and_get_no_default_interval(fields):
    def estimate_mean(data, n):
        return {"estimate": data.mean(), "std_error": 0.2} | (fields if n == 2 else {})

    table = run_method(estimate_mean, grid={"n": [2, 3]})
    assert table["status"].str.startswith("failed").equals(table["n"] == 2)
    assert table[["conf_low", "p_value"]].isna().all(axis=1).equals(table["n"] == 2)


def test_external_limits_are_not_filled_in_for_a_method_that_has_them():
    table = pd.DataFrame({"method": [*"aabb"], "estimate": 0.0, "se": 1.0})
    table = table.assign(low=[-1, np.nan, np.nan, np.nan], high=[1, np.nan, np.nan, np.nan])
    roles = {"estimate": "estimate", "std_error": "se", "conf_low": "low", "conf_high": "high"}
    summary = bw.summarize(table, method="method", truth=0, **roles)
    assert summary.query("measure == 'failure_rate'")["value"].tolist() == [0.5, 0]


def read_sigma(data, sigma=-1):
    return float(sigma)


@pytest.mark.parametrize(
    "method",
    [
        lambda data, unrelated=7, sigma=-1, /: float(sigma) + unrelated - 7,
        lambda data, **options: float(options.get("sigma", -1)),
        lambda data, **options: read_sigma(data, **options),
    ],
)
def test_cell_values_reach_any_kind_of_parameter(method):
    table = run_method(method, grid={"n": 4, "sigma": [2, 3]})
    assert table["estimate"].tolist() == table["sigma"].tolist()


def test_rejected_keywords_change_neither_the_data_nor_the_random_numbers():
    def forward_keywords(data, rng, **options):
        data += rng.normal()
        return np.mean(data, **options)

    grid = {"n": 4, "sigma": [2, 3]}
    expected = run_method(lambda data, rng: np.mean(data + rng.normal()), grid=grid)
    assert run_method(forward_keywords, grid=grid).equals(expected)
