"""The analyses of rates and paired proportions: input, claims, evidence and output."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import bothways as bw
from bothways.cli import main


def test_unusable_groups_fail_without_affecting_the_others():
    events = pd.Series([3, 0, None, 7], index=list("abcd"), dtype="Int64")
    result = bw.estimate_rate(events, [410, 0, 5, 20], methods="bayes", prior=(2, 100))
    assert result.table["group"].tolist() == list("abcd")
    assert result.table["status"].tolist() == [
        "ok",
        "failed: there is no exposure",
        "failed: a value is missing",
        "ok",
    ]
    expected = stats.gamma.ppf(0.975, [5, 9]) / [510, 120]
    assert result.table["conf_high"][[0, 3]].tolist() == pytest.approx(expected)
    assert "conflicts with the data (d)" in " ".join(result.notes)


def test_paired_groups_without_pairs_or_discordant_pairs():
    result = bw.compare_paired_proportions([0, 5, 69], [0, 0, 6], [0, 0, 16], [0, 9, 70])
    assert result.verdict["outcome"].tolist() == ["undetermined", "not_shown", "holds"]
    mid_p = 2 * stats.binom.cdf(6, 22, 0.5) - stats.binom.pmf(6, 22, 0.5)
    assert result.mcnemar["p_value"].tolist() == pytest.approx([np.nan, 1, mid_p], nan_ok=True)
    assert "McNemar's mid-p is 1.000 for 1 and 0.035 for 2." in result.notes
    assert result.evidence["prior"][0] == "none: there are no pairs"


@pytest.mark.parametrize(
    ("function", "counts", "options", "message"),
    [
        (bw.estimate_rate, (3, 0), {}, "events need a positive exposure"),
        (bw.estimate_rate, (0, 0), {}, "there is no exposure"),
        (bw.estimate_rate, (np.nan, 4), {}, "a value of events is missing"),
        (bw.estimate_rate, (2.5, 4), {}, "whole numbers"),
        (bw.estimate_rate, (2, np.inf), {}, "an exposure must lie between"),
        (bw.estimate_rate, (1e14, 4), {}, "above the limit"),
        (bw.estimate_rate, (2, 4), {"prior": stats.lognorm(1)}, "gamma prior, not lognorm"),
        (bw.estimate_rate, (2, 4), {"prior": (0, 1)}, "shape must be positive"),
        (bw.estimate_rate, (2, 4), {"claims": "rate > -1"}, "out of range"),
        (bw.compare_rates, (2, 4, 1, -3), {}, "exposure cannot be negative"),
        (bw.compare_rates, (2, 4, 1, 3), {"contrast": "risk_ratio"}, 'Did you mean "ratio"'),
        (bw.compare_rates, (2, 4, 1, 3), {"claims": "rate1 > rate2 + 1"}, "about the ratio alone"),
        (bw.compare_rates, (2, 4, 1, 3), {"methods": "tango"}, "not for a ratio of rates"),
        (bw.compare_paired_proportions, (0, 0, 0, 0), {}, "there are no pairs"),
        (bw.compare_paired_proportions, (1, -2, 0, 0), {}, "first_only=-2 is impossible"),
        (bw.compare_paired_proportions, (1, 2, 3, 4), {"prior": (1, 1)}, "four shapes"),
    ],
)
def test_invalid_input_names_its_cause(function, counts, options, message):
    with pytest.raises(bw.InputError, match=message):
        function(*counts, **options)


@pytest.mark.parametrize(
    ("contrast", "claims"),
    [
        ("ratio", ["ratio > 0.8", "rate1 > 0.8 * rate2", "rate1 / rate2 > 0.8"]),
        ("difference", ["difference < 0.01", "rate1 < rate2 + 0.01"]),
    ],
)
def test_claims_about_the_groups_equal_claims_about_the_contrast(contrast, claims):
    result = bw.compare_rates(11, 800, 23, 3011, contrast=contrast, claims=claims, methods="score")
    assert result.claims["p_value"].nunique() == 1


def test_default_bayes_factors_are_conditional_binomial():
    rates = bw.compare_rates(11, 800, 23, 3011, claims=["ratio != 1", "ratio != 2"]).evidence
    expected = 1 / 35 / stats.binom.pmf(11, 34, [800 / 3811, 1600 / 4611])
    assert rates["bayes_factor"].tolist() == pytest.approx(expected)
    difference = bw.compare_rates(11, 800, 23, 3011, contrast="difference").evidence
    assert difference["bayes_factor"].item() == pytest.approx(expected[0])
    paired = bw.compare_paired_proportions(69, 6, 16, 70).evidence
    assert paired["bayes_factor"].item() == pytest.approx(1 / 23 / stats.binom.pmf(6, 22, 0.5))


def test_one_rate_has_a_bayes_factor_only_under_a_proper_prior():
    default, proper = (
        bw.estimate_rate(3, 410, claims="rate != 0.02", prior=prior).evidence.iloc[0]
        for prior in (None, stats.gamma(2, scale=0.01))
    )
    assert np.isnan(default["bayes_factor"])
    assert "improper" in default["prior"]
    expected = stats.nbinom.pmf(3, 2, 100 / 510) / stats.poisson.pmf(3, 8.2)
    assert proper["bayes_factor"] == pytest.approx(expected)


@pytest.mark.parametrize(("y1", "y2"), [(11, 23), (0, 2)])
def test_two_rates_take_their_bayes_factor_from_proper_priors(y1, y2):
    def integrand(log_ratio):
        density = stats.betaprime.pdf(np.exp(log_ratio), 2, 0.5, scale=40 / 100) * np.exp(log_ratio)
        return density * stats.binom.pmf(y1, y1 + y2, special.expit(log_ratio + np.log(800 / 3011)))

    expected = integrate.quad(integrand, -20, 20)[0] / stats.binom.pmf(y1, y1 + y2, 800 / 3811)
    evidence = bw.compare_rates(y1, 800, y2, 3011, prior=((2, 100), (0.5, 40))).evidence
    assert evidence["bayes_factor"].item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("function", "counts", "options"),
    [
        (bw.estimate_rate, (3, 410), {"prior": (2, 100)}),
        (bw.compare_rates, (11, 800, 23, 3011), {"prior": (2, 100)}),
        (bw.compare_rates, (11, 800, 0, 3011), {"prior": (2, 100), "contrast": "difference"}),
        (bw.compare_paired_proportions, (6, 1, 7, 7), {"prior": (1, 2, 3, 4)}),
    ],
)
def test_draws_and_sensitivity_match_the_posterior_after_pickling(function, counts, options):
    result = pickle.loads(pickle.dumps(function(*counts, **options)))
    low, high = result.table[["conf_low", "conf_high"]].iloc[-1]
    draws = result.draws("bayes").iloc[:, 0]
    assert [(draws < low).mean(), (draws > high).mean()] == pytest.approx([0.025] * 2, abs=0.006)
    assert result.sensitivity.set_index("prior").loc["yours", "conf_low"] == pytest.approx(low)


def test_report_has_the_prior_figure_and_the_stress_test(tmp_path):
    result = bw.estimate_rate(3, 410, prior=(2, 100), methods=["garwood", "bayes"])
    assert result.plot().axes[0].get_xlabel() == "rate"
    assert result.stress().worst["coverage"][0] >= 0.95
    assert "100 expected events" in result.report(tmp_path / "rate.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("command", "arguments", "columns"),
    [
        ("estimate-rate", "3/12.5", "events,exposure"),
        ("compare-rates", "11/800 23/3011", "events1,exposure1,events2,exposure2"),
        ("compare-paired-proportions", "69 6 16 70", "both,first_only,second_only,neither"),
    ],
)
def test_commands_read_arguments_or_a_file(command, arguments, columns, tmp_path, capsys):
    values = arguments.replace("/", " ").split()
    path = tmp_path / "counts.csv"
    path.write_text(f"{columns}\n{','.join(values)}\n")
    expected = getattr(bw, command.replace("-", "_"))(*map(float, values)).table["conf_high"]
    for source in (arguments.split(), [str(path)]):
        assert main([command, *source, "--format", "csv"]) == 0
        actual = pd.read_csv(io.StringIO(capsys.readouterr().out))["conf_high"]
        assert actual.tolist() == pytest.approx(expected.tolist())
    assert main([command, "3/4/5"]) == 2
    assert "as in" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("function", "counts", "prior", "expected"),
    [
        (bw.compare_rates, (11, 800, 23, 3011), (2, 200), stats.gamma(13, scale=1 / 1000)),
        (bw.compare_rates, (0, 800, 23, 3011), None, stats.gamma(0.5, scale=1 / 800)),
        (bw.compare_paired_proportions, (69, 6, 16, 70), (1, 2, 3, 1), stats.beta(8, 19)),
        (bw.compare_paired_proportions, (5, 0, 0, 5), None, stats.beta(1, 1)),
    ],
)
def test_prior_figure_of_a_contrast_has_the_conjugate_posterior(function, counts, prior, expected):
    x, density = function(*counts, prior=prior).plot("prior").axes[0].lines[-1].get_data()
    np.testing.assert_allclose(density, expected.pdf(x), rtol=1e-6)
