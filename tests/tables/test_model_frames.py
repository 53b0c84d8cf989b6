"""The rows and terms that a formula selects, and the corrections that errors propose."""

import pickle
import re
from collections import ChainMap
from types import MappingProxyType

import numpy as np
import pytest
from helpers import generate_linear_data
from pandas.testing import assert_frame_equal

import bothways as bw
from bothways.tables.formula import Formula
from bothways.tables.model_frame import build_model_frame
from bothways.tables.model_specification import ModelSpecification
from bothways.tables.source import open_table


def fit_ols(formula, data):
    return bw.regress(formula, data, methods="ols")


@pytest.mark.parametrize("formula", ["y ~ . - z", "y ~ x + z - z", "y ~ x - z", "y ~ x - C(z)"])
@pytest.mark.parametrize("has_labels", [False, True])
def test_missing_values_in_a_removed_column_drop_rows(formula, has_labels, tmp_path):
    data = generate_linear_data()[["y", "x", "z"]]
    data = data.assign(z=["a", "A", "b"] * 20) if has_labels else data
    data.loc[:5, "z"] = None
    data.to_csv(tmp_path / "data.csv", index=False, na_rep="NA" if has_labels else "")
    expected = np.polyfit(data["x"][6:], data["y"][6:], 1)[::-1]
    for source in (data, tmp_path / "data.csv"):
        result = fit_ols(formula, source)
        assert result.table["estimate"].tolist() == pytest.approx(expected)
        assert "Dropped 6 of 60 rows for missing values in z (6)" in result.notes[0]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x | g | 0 | event", "Instrumental variables"),
        ("y ~ x + (1 + x || g)", "random slopes"),
        ("y ~ x + C(z)", "60 levels"),
    ],
)
def test_errors_do_not_propose_clusters_for_group_effects(formula, message):
    with pytest.raises(bw.InputError, match=re.escape(message)) as error:
        fit_ols(formula, generate_linear_data())
    assert "cluster" not in str(error.value)


@pytest.mark.parametrize("mapping_type", [frozendict, MappingProxyType, ChainMap])
def test_any_mapping_is_accepted_as_data(mapping_type):
    data = generate_linear_data()
    actual = fit_ols("y ~ x", mapping_type(data.to_dict("list")))
    assert_frame_equal(actual.table, fit_ols("y ~ x", data).table)


def test_model_frame_is_picklable(tmp_path):
    generate_linear_data().to_csv(tmp_path / "data.csv")
    formula = Formula("y ~ bs(x, df=4) + C(event, Sum)", allows_counts=False)
    for source in (generate_linear_data(), tmp_path / "data.csv"):
        model = build_model_frame(
            ModelSpecification(formula.text, cluster="g"), open_table(source, formula.columns)
        )
        restored_formula, restored = pickle.loads(pickle.dumps((formula, model)))
        assert restored_formula.columns == ["y", "x", "event"]
        np.testing.assert_array_equal(restored.data.x, model.data.x)
        assert_frame_equal(restored.table.frame, model.table.frame)
