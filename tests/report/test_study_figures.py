"""The options of study figures, the estimates' distribution and the rank histogram."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import bothways as bw


@pytest.fixture(scope="module")
def results():
    grid = {"n2": [10, 20, 30], "difference": [0, 1]}
    return bw.Study(bw.scenarios.TwoMeans(10), ["ols", "hc1", "hc3"], grid=grid).run(200)


def get_colours(axes):
    return [line.get_color() for line in axes.lines if line.get_marker() not in ("", "None")]


def test_methods_keep_distinct_colours_in_the_given_axes(results):
    panels = Figure().subplots(1, 2)
    options = {"term": "difference", "where": {"difference": 1}}
    assert results.plot("curve", ax=panels[0], **options) is panels[0].figure
    results.plot("curve", ax=panels[1], methods="hc3", **options)
    assert len(set(get_colours(panels[0]))) == 3
    assert get_colours(panels[1]) == get_colours(panels[0])[2:]
    with pytest.raises(bw.InputError, match="2 axes, but this figure has 4 panels"):
        results.plot("curve", ax=panels)


def test_keys_outside_facets_become_dash_patterns(results):
    figure = results.plot("curve", measure="mae", term="difference", facets="method")
    assert [axes.get_title() for axes in figure.axes] == ["ols", "hc1", "hc3"]
    assert [line.get_linestyle() for line in figure.axes[0].lines] == ["-", "--"]
    expected = results.summary("mae").query("term == 'difference' and method == 'ols'")
    assert figure.axes[0].lines[1].get_ydata() == pytest.approx(expected["value"].to_numpy()[1::2])


def test_power_is_the_type_i_error_where_the_truth_is_the_null(results):
    at_null, elsewhere = results.plot("curve", measure="power", term="difference").axes
    assert (at_null.get_ylabel(), elsewhere.get_ylabel()) == ("Type I error", "Power")
    assert at_null.lines[-1].get_ydata() == pytest.approx([0.05, 0.05])
    assert len(elsewhere.lines) == 3


@pytest.mark.parametrize(
    ("scenario", "null", "is_null"),
    [
        (bw.scenarios.Binomial(10, 0.3), 0.3, True),
        (bw.scenarios.Binomial(10, 0.301), 0.3, False),
        (bw.scenarios.Binomial(10, 0.3), lambda p: p, True),
        (bw.scenarios.TwoRates(), None, True),
        (bw.scenarios.TwoRates(2, 1, contrast="difference"), None, False),
    ],
)
def test_the_null_is_recognized_on_any_scale(scenario, null, is_null):
    axes = Figure().subplots()
    bw.Study(scenario, ["bayes"], null=null).run(100).plot(measure="power", ax=axes)
    assert axes.get_xlabel() == ("Type I error" if is_null else "Power")


def test_distribution_shows_a_density_or_exact_probabilities(results):
    options = {"term": "difference", "methods": "ols", "where": {"n2": 10, "difference": 1}}
    x, density = results.plot("distribution", **options).axes[0].lines[0].get_data()
    assert np.trapezoid([density, x * density], x) == pytest.approx([1, 1], abs=0.1)
    exact = bw.Study(bw.scenarios.Binomial(4, 0.3), ["wald"]).exact().plot("distribution")
    assert exact.axes[0].lines[0].get_ydata() == pytest.approx(stats.binom.pmf(range(5), 4, 0.3))


def generate_from_prior(rng):
    mean = rng.normal()
    return bw.Sample(rng.normal(mean), truth=mean)


def fit_too_narrow(data):
    return {"estimate": data / 2, "std_error": 0.5**0.5 / 2}


def return_uniform_rank(data, rng):
    return {"estimate": data / 2, "rank": rng.integers(7)}


def test_rank_histogram_has_the_bins_of_the_levels_or_of_returned_ranks():
    methods = {"narrow": fit_too_narrow, "own": return_uniform_rank}
    results = bw.Study(generate_from_prior, methods, level=[0.2, 0.6]).run(1500)
    narrow, own = ([bar.get_height() for bar in a.containers[0]] for a in results.plot("rank").axes)
    expected = np.diff(stats.norm.cdf(stats.norm.ppf(np.arange(6) / 5) / 2)) * 5
    assert narrow == pytest.approx(expected, abs=0.2)
    assert own == pytest.approx(np.ones(20), abs=0.2)
