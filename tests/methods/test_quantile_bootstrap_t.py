"""The bootstrap-t for a quantile, against a plain loop over resamples."""

import numpy as np
import pytest

import bothways as bw


def estimate_median(values):
    """Return the median along the last axis, and Woodruff's standard error."""
    step = 1.96 * 0.5 / np.sqrt(values.shape[-1])
    low, median, high = np.quantile(values, [0.5 - step, 0.5, 0.5 + step], axis=-1)
    return median, (high - low) / (2 * 1.96)


def generate_arms(rng):
    return {"arm": np.repeat(["a", "b"], 60), "y": rng.exponential(size=120)}


def test_a_difference_of_medians_matches_resampled_rows():
    options = {"statistic": "median(y)", "by": "arm", "truth": {"b vs a": 0}, "draws": 19_999}
    study = bw.Study(generate_arms, ["bootstrap_t", "pairs"], **options)
    row = study.debug_replicate(0, "bootstrap_t").iloc[-1]
    groups, rng = study.replay(0)["y"].reshape(2, 60), np.random.default_rng(0)
    medians, errors = estimate_median(groups)
    draws, draw_errors = estimate_median(np.array([rng.choice(g, (20_000, 60)) for g in groups]))
    estimate, std_error = medians[1] - medians[0], np.hypot(*errors)
    t = (draws[1] - draws[0] - estimate) / np.hypot(*draw_errors)
    assert [row.estimate, row.std_error] == pytest.approx([estimate, std_error])
    expected = estimate - std_error * np.quantile(t, [0.975, 0.025])
    assert [row.conf_low, row.conf_high] == pytest.approx(expected, abs=0.15 * std_error)


def test_it_fails_with_clusters():
    data = {"y": np.arange(40.0), "site": np.arange(40) % 10}
    study = bw.Study(lambda rng: data, ["bootstrap_t"], statistic="median(y)", cluster="site")
    assert "needs independent rows" in study.debug_replicate(0, "bootstrap_t").status.item()
