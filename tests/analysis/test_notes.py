"""Cluster suggestions and notes on leverage."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import generate_linear_data

import bothways as bw


def find_suggested_clusters(data, formula="y ~ x"):
    notes = " ".join(bw.regress(formula, data, methods="ols", claims=[]).notes)
    assert "formula" not in notes
    return re.findall(r'cluster="(.*?)"', notes)


@pytest.mark.parametrize("seed", range(10))
def test_measurement_is_never_suggested_as_cluster(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=600), "age": rng.integers(18, 65, 600)})
    data["dose"], data["visits"] = np.arange(600) % 12, rng.poisson(8, 600)
    data["weight"], data["mediator"] = rng.integers(1, 20, 600) / 8, rng.choice(list("abcd"), 600)
    data["y"] = rng.normal(size=600) + np.log(data["age"]) * 2 + np.sin(data["dose"] / 2)
    data["y"] += data["weight"] + data["visits"] / 3 + (data["mediator"] == "a")
    data["dose_text"] = data["dose"].astype(str) + " mg"
    assert find_suggested_clusters(data) == []


@pytest.mark.parametrize("label_format", [int, "site {}".format])
@pytest.mark.parametrize("seed", range(5))
def test_identifier_is_suggested_and_its_measurements_are_not(seed, label_format):
    rng = np.random.default_rng(seed)
    site = rng.integers(40, size=400)
    data = {
        "age": rng.integers(20, 60, 40)[site],
        "site": [label_format(300 + 3 * code) for code in site],
        "x": rng.normal(size=400),
        "y": rng.normal(size=40)[site] + rng.normal(size=400),
    }
    assert find_suggested_clusters(data) == ["site"]


@pytest.mark.parametrize(
    ("formula", "options", "expected"),
    [
        ("y ~ x + single", {}, "row 17"),
        ("event ~ x + single", {"family": "binomial"}, "row 17"),
        ("y ~ x + I(g == 3)", {"cluster": "g"}, "g 3"),
    ],
)
def test_units_with_leverage_one_are_named(formula, options, expected):
    data = generate_linear_data().assign(single=np.arange(60) == 17)
    data.loc[2, "x"] = np.nan
    notes = bw.regress(formula, data, methods="robust", **options).notes
    assert [note.split(" is 1")[0] for note in notes if "leverage" in note] == [
        f"The leverage of {expected}"
    ]


def test_note_on_few_clusters_names_only_the_printed_methods():
    data = {**generate_linear_data(), "g": np.arange(len(generate_linear_data()["y"])) % 8}
    result = bw.regress("y ~ x", data, cluster="g", methods="hc1")
    expected = "There are only 8 clusters. jackknife allows for that; hc1 can be far too narrow."
    assert expected in result.notes
