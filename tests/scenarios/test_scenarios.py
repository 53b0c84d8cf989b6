"""TwoMeans, Resample, error laws, and sample sizes against closed forms."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from helpers import generate_linear_data
from scipy import stats

import bothways as bw
from bothways.scenarios import Linear, Resample, TwoBinomials, TwoMeans
from bothways.study.description import build_metadata
from bothways.study.storage.manifest import build_manifest


def compute_t_test_power(effect, unit_count):
    df = 2 * unit_count - 2
    return stats.nct.sf(stats.t.isf(0.025, df), df, effect * np.sqrt(unit_count / 2))


def test_two_means_gives_students_test_and_welchs_standard_error():
    study = bw.Study(TwoMeans(8, 13, 1, sd1=3), ["ols", "robust"])
    first, second = np.split(study.replay(0).y, [8])
    rows = study.run(1).estimates.query("term == 'difference'")
    welch = stats.ttest_ind(first, second, equal_var=False)
    assert rows["p_value"].iat[0] == pytest.approx(stats.ttest_ind(first, second).pvalue)
    assert (rows["estimate"] / rows["std_error"]).iat[1] == pytest.approx(welch.statistic)


@pytest.mark.parametrize(("cluster_size", "icc", "method"), [(1, 0, "ols"), (12, 0.1, "robust")])
def test_sample_size_for_means_matches_the_noncentral_t(cluster_size, icc, method):
    scenario = TwoMeans(difference=0.5, icc=icc, cluster_size=cluster_size)
    size = bw.Study(scenario, [method]).solve("n")["first"].item()
    unit_count, remainder = divmod(size, cluster_size)
    effect = 0.5 / np.sqrt(icc + (1 - icc) / cluster_size)
    tolerance = 3 * np.sqrt(0.8 * 0.2 / 2000)
    assert remainder == 0
    assert compute_t_test_power(effect, unit_count) > 0.8 - tolerance
    assert compute_t_test_power(effect, unit_count - 1) < 0.8 + tolerance


def test_sample_size_for_two_proportions_matches_the_normal_formula():
    study = bw.Study(TwoBinomials(p1=0.6, p2=0.3), ["miettinen_nurminen"])
    spreads = np.sqrt([2 * 0.45 * 0.55, 0.6 * 0.4 + 0.3 * 0.7])
    expected = (stats.norm.ppf([0.975, 0.8]) @ spreads / 0.3) ** 2
    assert study.solve("n", between=(30, 55))["first"].item() == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("errors", [stats.gamma(4), stats.Normal(mu=5, sigma=2)])
def test_a_scipy_distribution_is_centered_and_keeps_its_scale(errors, tmp_path, capsys):
    study = bw.Study(Linear(20_000, errors=errors), ["ols"])
    data = study.replay(0)
    residuals = data.y - data.x @ [2, 2, 4]
    assert (residuals.mean(), residuals.std()) == pytest.approx((0, 2), abs=0.06)
    for _ in range(2):
        results = study.run(1, store=tmp_path)
    assert not results.notes
    assert " at 0x" not in str(results)


def test_an_added_field_keeps_the_identity_in_stores_while_it_has_its_default():
    @dataclass(frozen=True)
    class Extended(Linear):
        added: float = 1.0

    Extended.__name__, Extended.__module__ = "Linear", Linear.__module__

    def get_identity(scenario):
        study = bw.Study(scenario, ["ols"])
        with build_manifest(
            study.specification, study.cells, {}, build_metadata(study.specification, study.cells)
        ) as manifest:
            return manifest["scenario"]

    assert get_identity(Linear()) == get_identity(Extended()) != get_identity(Extended(added=2.0))


def test_resample_takes_the_fit_to_all_rows_as_its_truth():
    data = generate_linear_data()
    study = bw.Study(Resample(data), ["ols"], formula="y ~ x", grid={"n": [30, 90]})
    assert study.replay(0, n=90).merge(data).shape == (90, 5)
    truths = study.run(3).estimates["true_value"].unique()
    assert truths == pytest.approx(np.polyfit(data["x"], data["y"], 1)[::-1])


def test_resample_renumbers_clusters_and_simulates_an_outcome():
    def add_outcome(rng, rows, slope):
        return rows.assign(y=slope * rows["x"])

    scenario = Resample(generate_linear_data(), 30, cluster="g", outcome=add_outcome)
    rows = bw.Study(scenario, [len], grid={"slope": [3]}).replay(0)
    assert rows.groupby("g").size().tolist() == [5] * 30
    assert rows["y"].equals(3 * rows["x"])


@pytest.mark.parametrize("cluster", [None, "g"])
@pytest.mark.parametrize("orient", ["list", "series"])
def test_resample_draws_the_same_rows_from_a_dict_and_a_data_frame(orient, cluster):
    frame = generate_linear_data()
    actual, expected = (
        bw.Study(Resample(data, cluster=cluster), ["ols"], formula="y ~ x").run(2).estimates
        for data in (frame.to_dict(orient), frame)
    )
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: TwoMeans(sd2=0), "sd2 must be positive"),
        (lambda: TwoMeans(errors="hetero"), "sd1 and sd2"),
        (lambda: bw.Study(TwoMeans(cluster_size=50), ["ols"]).run(1), "two clusters"),
        (lambda: Linear(errors=stats.t), "univariate SciPy distribution"),
        (lambda: Linear(errors=stats.t(-1)), "valid parameters"),
        (lambda: Resample("data.csv"), "data frame"),
        (lambda: Resample({"x": [1], "y": [1, 2]}), "equal lengths"),
        (lambda: Resample({"g": ["a", np.nan]}, cluster="g"), "missing values"),
        (lambda: Resample(pd.DataFrame({"g": [1]}), cluster="site"), 'cluster column "site"'),
        (lambda: bw.Study(Resample([1, 2]), [len], grid={"m": [1]}).run(1), 'grid key "m"'),
    ],
)
def test_invalid_scenarios_raise_input_error(action, message):
    with pytest.raises(bw.InputError, match=message):
        action()


@pytest.mark.parametrize("cluster", [None, "g"])
def test_resample_gives_the_same_results_for_a_dict_and_a_data_frame(cluster):
    frame = generate_linear_data()
    frame["arm"] = pd.Categorical(np.resize(["b", "a"], len(frame)), ["b", "a"])
    first, second = (
        bw.Study(Resample(data, cluster=cluster), ["ols"], formula="y ~ x + arm").run(3).estimates
        for data in (frame, dict(frame.items()))
    )
    assert "arm[T.a]" in set(second.term)
    pd.testing.assert_frame_equal(first, second)
