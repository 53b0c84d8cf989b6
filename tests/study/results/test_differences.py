"""Paired differences of every built-in measure."""

import numpy as np
import pytest

import bothways as bw
from bothways.study.results.measures import MEASURES


def estimate_mean(data):
    return {"estimate": data.mean(), "std_error": data.std(ddof=1) / 3}


def estimate_median(data):
    return {"estimate": np.median(data), "std_error": np.ptp(data) / 8}


def run_study(reps, second_method=estimate_median):
    methods = {"first": estimate_mean, "second": second_method}
    return bw.Study(lambda rng: rng.normal(1, 1, 9), methods, truth=1).run(reps, workers=1)


@pytest.mark.parametrize("is_exact", [False, True])
def test_differences_equal_the_differences_of_the_summary(is_exact):
    binomial = bw.Study(bw.scenarios.Binomial(n=12), ["wald", "bayes"], grid={"p": [0.2, 0.6]})
    results = binomial.exact() if is_exact else run_study(100)
    keys = ["p", "measure"] if is_exact else ["measure"]
    first, second = (
        rows.set_index(keys).value for _, rows in results.summary().groupby("method", sort=False)
    )
    differences = results.differences(measures=list(MEASURES)).set_index(keys).value
    assert set(differences.index.get_level_values("measure")) == set(MEASURES)
    assert differences.to_dict() == pytest.approx((second - first).to_dict(), abs=1e-10)


def test_the_mcse_of_a_nonlinear_measure_matches_the_jackknife():
    def compute_measures(estimate, std_error):
        sd, model_se = estimate.std(ddof=1), np.sqrt(np.mean(std_error**2))
        rmse = np.sqrt(np.mean((estimate - 1) ** 2))
        return np.array([sd**2, sd, rmse, model_se, 100 * (model_se / sd - 1)])

    results, count = run_study(400), 400
    first, second = (
        rows[["estimate", "std_error"]].to_numpy().T
        for _, rows in results.estimates.groupby("method", sort=False)
    )
    deleted = [
        compute_measures(*np.delete(second, i, 1)) - compute_measures(*np.delete(first, i, 1))
        for i in range(count)
    ]
    names = ["variance", "empirical_se", "rmse", "model_se", "model_se_error"]
    expected = np.std(deleted, axis=0) * np.sqrt(count - 1)
    assert results.differences(measures=names).mcse.to_numpy() == pytest.approx(expected, rel=0.03)


def test_the_difference_in_failure_rate_counts_the_failed_replicates():
    results = run_study(100, lambda data: np.nan if data[0] > 1 else data.mean())
    is_failed = results.estimates.query("method == 'second'").estimate.isna()
    row = results.differences(measures="failure_rate").iloc[0]
    assert [row.value, row.mcse, row.reps] == pytest.approx(
        [is_failed.mean(), is_failed.sem(), 100]
    )
