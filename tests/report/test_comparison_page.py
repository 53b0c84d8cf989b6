"""The content of a comparison's report, and its figures."""

import html
import pickle
import re

import numpy as np
import pytest
from helpers import generate_linear_data
from scipy import stats

import bothways as bw
from bothways.cli import main
from bothways.methods.catalogue import BUILT_INS
from bothways.report.references import METHOD_PHRASES, REFERENCES

COUNTS = {"arm": ["a", "a", "b", "c"], "events": [20, 30, 75, 0], "trials": [40, 60, 100, 0]}


@pytest.fixture(scope="module")
def trial():
    options = {"methods": ["firth", "bayes"], "prior": {"dose": (0, 2)}, "draws": 199, "rng": 0}
    data = COUNTS | {"dose": [0, 0, 1, 1]}
    return bw.regress("events / trials ~ dose", data, family="binomial", **options)


def test_report_of_a_pickled_result_has_what_a_reviewer_needs(trial, tmp_path):
    path = pickle.loads(pickle.dumps(trial)).report(tmp_path / "a.html", title="Trial <7>")
    source = path.read_text(encoding="utf-8")
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", source)).split())
    assert "<h1>Trial &lt;7&gt;</h1>" in source
    assert "dose = 0 100 50 50.0% dose = 1 100 75 75.0%" in text
    assert "The prior of bayes was normal(mean 0, SD 2) on dose." in text
    assert "(Firth 1993; Heinze and Schemper 2002)" in text
    assert REFERENCES["Firth 1993"] in text
    assert "Hansen" not in text
    assert source.count("<img") == 5


def test_two_way_report_cites_the_two_way_estimators(tmp_path):
    data = generate_linear_data().assign(a=lambda d: d.index % 5, b=lambda d: d.index % 7)
    path = bw.regress("y ~ x", data, cluster=["a", "b"]).report(tmp_path / "a.html")
    text = html.unescape(path.read_text(encoding="utf-8"))
    assert REFERENCES["MacKinnon et al. 2024"] in text
    assert REFERENCES["Cameron et al. 2011"] in text
    assert "Hansen 2026" not in text


def test_every_citation_has_a_reference():
    citations = re.findall(r"[(;] ?([^();]+ \d{4})", " ".join(METHOD_PHRASES.values()))
    assert set(citations) <= set(REFERENCES)
    assert {"jackknife", "firth"} <= set(METHOD_PHRASES) & set(BUILT_INS)


def test_unknown_extension_is_refused(trial, tmp_path):
    results = bw.Study(bw.scenarios.Binomial(5, 0.3), ["wald"]).exact()
    for result in (trial, results):
        with pytest.raises(bw.InputError, match=r"x\.docx.*\.html"):
            result.report(tmp_path / "x.docx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["intervals", "prior"])
def test_ratio_ticks_are_at_their_logarithms(trial, kind):
    axes = trial.plot(kind, terms="dose").axes[0]
    labels = [float(label.get_text()) for label in axes.get_xticklabels()]
    assert axes.get_xlabel() == "odds ratio"
    assert len(labels) > 1
    assert np.log(labels) == pytest.approx(axes.get_xticks())


def test_evidence_figure_passes_through_the_table(trial):
    curve = dict(trial.plot("evidence").axes[0].lines[0].get_xydata())
    row, values = trial.evidence.iloc[0], [curve[0.5], curve[1], curve[2]]
    expected = [row.bayes_factor_low, row.bayes_factor, row.bayes_factor_high]
    assert [min(values), values[1], max(values)] == pytest.approx(expected)


def test_prior_figure_of_two_proportions_has_each_beta_posterior():
    axes = bw.two_proportions(3, 20, 9, 25, prior=(2, 5)).plot("prior").axes[1]
    points, densities = axes.lines[2].get_data()
    assert densities == pytest.approx(stats.beta.pdf(points, 11, 21))
    assert axes.get_xlabel() == "proportion"


def test_residual_figure_shows_the_least_squares_residuals():
    data = generate_linear_data()
    fitted, residuals = (
        bw.regress("y ~ x", data, methods="ols").plot("residuals").axes[0].lines[0].get_data()
    )
    line = np.polyval(np.polyfit(data["x"], data["y"], 1), data["x"])
    errors = data["y"].to_numpy() - line
    assert fitted == pytest.approx(line[errors.argsort()])
    assert residuals == pytest.approx(np.sort(errors) / errors.std())


def test_residual_figure_shows_log_rates_without_the_exposure():
    data = {"y": [3, 5, 20, 10], "g": list("aabb"), "t": [100, 300, 200, 100]}
    result = bw.regress("y ~ g + offset(log(t))", data, family="poisson", methods="mle")
    axes = result.plot("residuals").axes[0]
    assert axes.get_xlabel() == "fitted log rate"
    assert np.sort(axes.lines[0].get_xdata()) == pytest.approx(np.log([0.02, 0.02, 0.1, 0.1]))


def test_residual_figure_does_not_scale_by_sampling_weights():
    data = {"y": [1.0, 2, 4, 9], "w": [1, 9, 4, 2]}
    line = bw.regress("y ~ 1", data, weights="w", methods="ols").plot("residuals").axes[0].lines[0]
    errors = data["y"] - np.average(data["y"], weights=data["w"])
    assert line.get_ydata() == pytest.approx(errors / errors.std())


def test_command_shows_evidence_and_refuses_an_unused_title(capsys):
    assert main(["two-proportions", "31/405", "18/412", "--show", "evidence"]) == 0
    assert "tipping SD" in capsys.readouterr().out
    assert main(["proportion", "3/25", "--title", "Trial"]) == 2
    assert "--report" in capsys.readouterr().err
