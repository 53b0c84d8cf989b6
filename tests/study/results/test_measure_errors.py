"""Monte Carlo SEs for non-normal estimates, missing intervals, and settings that cannot apply."""

import numpy as np
import pandas as pd
import pytest
from helpers import select_measure
from scipy import stats

import bothways as bw
from bothways.study.results import measures


def test_mcses_match_the_sampling_sd_for_skewed_estimates():
    """Each cell is an independent repetition of the same study."""
    samples = np.random.default_rng(0).exponential(size=(400, 2000, 2))
    estimate = np.stack([samples[..., 0], samples.mean(axis=-1)])
    std_error = np.stack([samples[..., 0], samples.std(axis=-1)])
    std_error[:, :, ::5] = np.nan
    failed = np.zeros(estimate.shape, bool)
    block = measures.ResultBlock(
        estimate, std_error, estimate - 1, estimate + 1, 0 * estimate, np.ones(estimate.shape),
        (failed, ~failed), np.array([0, 0]),
    )  # fmt: skip
    with np.errstate(all="ignore"):
        table = measures.compute_measures(measures.compute_moments(lambda: [block]), exact=False)
    for name in ("variance", "empirical_se", "model_se_error", "relative_precision"):
        value, mcse, _ = table[name]
        actual = np.sqrt(np.mean(mcse**2, axis=1))
        np.testing.assert_allclose(actual, value.std(axis=1), rtol=0.12, err_msg=name)


def test_empirical_se_mcse_follows_from_variance_except_in_summarize():
    results = bw.Study(lambda rng: rng.lognormal(), {"x": float}, truth=1.0).run(300, workers=1)
    table = results.summary().set_index("measure")
    sd, mcse = table.loc["empirical_se", ["value", "mcse"]]
    assert mcse == pytest.approx(table.loc["variance", "mcse"] / (2 * sd))
    external = select_measure(bw.summarize(results.estimates, truth=1.0), "empirical_se")
    assert external["mcse"].item() == pytest.approx(sd / np.sqrt(2 * 299))


@pytest.mark.parametrize("variant", ["std_error", "warning", "limits", "omitted"])
def test_missing_interval_counts_as_failure_and_its_estimate_counts_for_bias(variant):
    def estimate_mean(x):
        if abs(x) < 1.3:
            return {"estimate": x, "std_error": 1.0}
        if variant == "limits":
            return {"estimate": x, "conf_low": np.nan, "conf_high": np.nan}
        if variant == "omitted":
            return x
        return {"estimate": x, "std_error": np.sqrt(-1.0) if variant == "warning" else np.nan}

    results = bw.Study(lambda rng: rng.normal(), [estimate_mean], truth=0.0).run(200, workers=1)
    estimates = results.estimates["estimate"]
    for summary in (results.summary(), bw.summarize(results.estimates, truth=0.0)):
        table = summary.set_index("measure")
        assert table.loc["failure_rate", "value"] == (estimates.abs() >= 1.3).mean() > 0
        assert table.loc["bias", "value"] == pytest.approx(estimates.mean())
        assert table.loc["bias", "reps"] == 200
    assert "failure_rate" in str(results)


def test_method_without_intervals_has_no_failures():
    results = bw.Study(lambda rng: rng.normal(), {"x": float}, truth=0.0).run(20, workers=1)
    assert select_measure(results.summary(), "failure_rate")["value"].item() == 0


def test_level_recomputes_stored_limits_or_raises():
    x = np.random.default_rng(0).normal(size=200)
    frame = pd.DataFrame({"estimate": x, "std_error": 1.0, "conf_low": x - 2, "conf_high": x + 2})
    for columns in ({}, {"conf_low": "conf_low", "conf_high": "conf_high"}):
        with pytest.raises(bw.InputError, match=r"level=0\.5 cannot change"):
            bw.summarize(frame, truth=0.0, level=0.5, **columns)
    for options, half_width in (({"level": 0.5}, stats.norm.ppf(0.75)), ({}, 2)):
        summary = bw.summarize(frame, truth=0.0, std_error="std_error", **options)
        assert select_measure(summary, "coverage")["value"].item() == np.mean(abs(x) <= half_width)


@pytest.mark.parametrize("key", ["first", "stable", "checked_to"])
def test_solve_rejects_a_grid_key_named_like_a_result_column(key):
    study = bw.Study(lambda rng, **cell: rng.normal(size=cell["n"]), [np.mean], grid={key: [1, 2]})
    with pytest.raises(bw.InputError, match=f'grid key "{key}"'):
        study.solve("n", measure="variance", target=0.1)
