import numpy as np
import pandas as pd
import pytest
from helpers import get_reference_path, select_measure
from pandas.testing import assert_frame_equal

import bothways as bw

STUDIES = {
    "MIsim": {"estimate": "b", "truth": 0.5, "method": "method", "reference": "CC"},
    "relhaz": {
        "estimate": "theta",
        "truth": -0.5,
        "method": "model",
        "by": ["n", "baseline"],
        "reference": "Cox",
    },
}


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("name", STUDIES)
def test_summaries_match_rsimsum(name, shuffled):
    path, expected = (
        get_reference_path(f"studies/{name}.csv"),
        pd.read_csv(get_reference_path(f"studies/{name}_expected.csv")),
    )
    frame = pd.read_csv(path).sample(frac=1, random_state=0) if shuffled else path
    actual = bw.summarize(frame, std_error="se", rep="dataset", **STUDIES[name])
    merged = expected.merge(actual, on=list(expected.columns.drop(["value", "mcse"])))
    assert len(merged) == len(expected)
    np.testing.assert_allclose(merged["value_y"], merged["value_x"], rtol=1e-9, atol=1e-12)
    merged = merged.dropna(subset="mcse_x")
    tolerance = np.where(merged["measure"] == "relative_precision", 1e-6, 1e-9)
    assert (abs(merged["mcse_y"] - merged["mcse_x"]) <= tolerance).all()


def test_measures_match_their_closed_forms():
    frame = {"estimate": [0.0, 1, 2, 5], "std_error": [1.0, 1, 1, 1]}
    actual = bw.summarize(frame, truth=1.0).set_index("measure")[["value", "mcse"]]
    variance = 14 / 3
    expected = {
        "bias": (1, np.sqrt(variance / 4)),
        "empirical_se": (np.sqrt(variance), np.sqrt(variance / 6)),
        "mse": (4.5, np.sqrt(np.var([1, 0, 1, 16], ddof=1) / 4)),
        "coverage": (0.75, np.sqrt(0.75 * 0.25 / 4)),
    }
    np.testing.assert_allclose(actual.loc[list(expected)], list(expected.values()))


def test_summarizing_study_estimates_reproduces_the_summary():
    results = bw.Study(bw.scenarios.Linear(), ["ols", "robust"], grid={"n": [10, 20]}).run(100)
    actual, expected = (
        table.query("term == 'x2'").reset_index(drop=True)
        for table in (
            bw.summarize(results.estimates, by="n", truth=bw.scenarios.Linear().truth),
            results.summary(),
        )
    )
    assert_frame_equal(actual.drop(columns="mcse"), expected.drop(columns="mcse"))
    normal_theory = actual["measure"].isin(["empirical_se", "model_se_error", "relative_precision"])
    assert_frame_equal(actual[~normal_theory], expected[~normal_theory])


def test_a_varying_truth_is_subtracted_first_and_missing_estimates_are_failures():
    truth, errors = np.arange(100.0), np.random.default_rng(0).normal(size=100)
    errors[:10] = np.nan
    summary = bw.summarize({"b": truth + errors, "t": truth}, estimate="b", truth="t")
    assert select_measure(summary, "bias")["mcse"].item() == pytest.approx(
        np.nanstd(errors, ddof=1) / np.sqrt(90)
    )
    assert select_measure(summary, "failure_rate")["value"].item() == 0.1


def test_duplicate_replicates_raise_input_error():
    with pytest.raises(bw.InputError, match="row 2 repeats"):
        bw.summarize({"b": [1, 2, 3], "i": [1, 2, 1]}, estimate="b", rep="i")
