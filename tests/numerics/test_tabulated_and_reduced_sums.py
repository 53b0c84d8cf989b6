"""The tables of frequency weights, and the wild bootstrap's reduced coordinates."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bothways as bw
from bothways.numerics import wild_sums
from bothways.numerics.frequency_weights import sample_frequency_weights


@pytest.mark.parametrize("scheme", ["multinomial", "exponential", "rademacher"])
def test_tabulated_weights_have_the_moments_of_summed_weights(scheme):
    distinct = np.array([0, 1, 2, 7, 19, 100, 10**6])
    frequencies, rng = distinct.repeat(100).astype(float), np.random.default_rng(0)
    weights = sample_frequency_weights(rng, scheme, frequencies, np.full(1000, frequencies.sum()))
    zeros, *samples = weights.T.reshape(len(distinct), -1)
    assert not zeros.any()
    mean, skewness = {"multinomial": (1, 1), "exponential": (1, 2), "rademacher": (0, 0)}[scheme]
    for frequency, sample in zip(distinct[1:], samples):
        scores = (sample - mean * frequency) / np.sqrt(frequency)
        assert scores.mean() == pytest.approx(0, abs=0.015)
        assert scores.std() == pytest.approx(1, abs=0.02)
        assert stats.skew(scores) == pytest.approx(skewness / np.sqrt(frequency), abs=0.1)
    assert scheme == "rademacher" or weights.min() >= 0


@pytest.mark.parametrize("cluster", [None, "site"])
def test_reduced_wild_coordinates_give_the_limits_of_all_coordinates(monkeypatch, cluster):
    rng = np.random.default_rng(1)
    level = rng.choice(12, 600, p=np.r_[0.01, np.full(11, 0.09)])
    x, site = rng.lognormal(size=600), np.arange(600) % 250
    y = rng.standard_t(3, 600) * x * np.where(level == 5, 100, 1)
    frame = pd.DataFrame({"y": y, "x": x, "level": level, "site": site})

    def compute_limits():
        options = {"methods": "wild", "cluster": cluster, "draws": 1999, "rng": 0}
        table = bw.regress("y ~ x + C(level)", frame, **options).table
        return table[["conf_low", "conf_high"]].to_numpy(), table[["mc_error"]].to_numpy()

    actual, _ = compute_limits()
    monkeypatch.setattr(wild_sums, "_MIN_REDUCED_UNITS", np.inf)
    expected, mc_error = compute_limits()
    assert (actual != expected).any()
    assert (np.abs(actual - expected) < mc_error / 2).all()
