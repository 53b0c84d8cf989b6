"""With several levels, coverage is shown against each level's own nominal value."""

import numpy as np
import pytest

import bothways as bw


def compute_results(sizes):
    scenario = bw.scenarios.Binomial(p=0.4)
    return bw.Study(scenario, ["wilson"], grid={"n": sizes}, level=[0.5, 0.99]).exact()


def test_the_heatmap_colours_the_difference_from_each_level():
    results = compute_results([20, 30])
    coverage = results.summary("coverage")
    (image,) = results.plot("heatmap").axes[0].images
    assert np.ravel(image.get_array()).tolist() == pytest.approx(
        list(coverage.value - coverage.level)
    )
    assert sum(image.get_clim()) == 0


@pytest.mark.parametrize("kind", ["curve", "nested_loop", "lollipop"])
def test_each_level_has_a_nominal_line(kind):
    lines = [line for axes in compute_results([20, 30]).plot(kind).axes for line in axes.lines]
    coordinates = {tuple(values) for line in lines for values in line.get_data()}
    assert {(0.5, 0.5), (0.99, 0.99)} <= coordinates


def test_printed_ranges_are_by_level():
    results = compute_results(list(range(20, 60)))
    lowest = results.summary("coverage").query("level == 0.99").value.min()
    lines = [line for line in str(results).splitlines() if line.split()[:2] == ["0.99", "wilson"]]
    assert any(f"{lowest:.3f} to" in line for line in lines)
