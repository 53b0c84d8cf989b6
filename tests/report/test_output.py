"""Figures, HTML reports and exports, with names that contain markup and must be escaped."""

import io
import json
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from helpers import generate_linear_data
from matplotlib import rc_context

import bothways as bw
from bothways.report import exports

MARKUP_NAMES = ["<script>", "=1+1", "$x_1$", "[red]", "50%", r"$\nope{$", "a|b\x1b[2J"]


@pytest.fixture(scope="module")
def comparison():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 8)), columns=["y", *MARKUP_NAMES])
    return bw.regress("y ~ .", data, methods=["robust", "pairs", "bayes"], draws=199, rng=0)


@pytest.fixture(scope="module")
def results():
    def generate(rng, n, shape):
        return rng.normal(size=n)

    methods = {
        name: lambda data: {"estimate": data.mean(), "std_error": len(data) ** -0.5}
        for name in MARKUP_NAMES[4:6]
    }
    return bw.Study(
        generate, methods, grid={"n": [5, 10, 20], "shape": MARKUP_NAMES[:3:2]}, truth=0
    ).run(60)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = set(), "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def extract_figure_text(figure):
    with rc_context({"svg.fonttype": "none"}):
        return " ".join(re.findall(r">([^<]*)</text>", figure.render_image("svg", 72).decode()))


def test_text_output_fits_80_columns_without_control_characters(comparison, results):
    tiny_scale_comparison = bw.regress(
        "event ~ x",
        generate_linear_data().eval("x = x * 1e-9"),
        family="binomial",
        draws=199,
        rng=0,
    )
    for result in (
        comparison,
        results,
        tiny_scale_comparison,
        comparison.stress(50, draws=99),
        bw.proportion([3, 0], [10**12, 5]),
    ):
        assert max(map(len, str(result).splitlines())) <= 80
        assert "\x1b" not in str(result)
    assert all(name in str(comparison) for name in MARKUP_NAMES[:6])
    assert str(comparison).index("outcome") < str(comparison).index("by method")


@pytest.mark.parametrize("kind", ["intervals", "distributions"])
def test_comparison_figures_escape_names(comparison, kind):
    figure = comparison.plot(kind, terms=MARKUP_NAMES[2:6])
    assert all(name in extract_figure_text(figure) for name in MARKUP_NAMES[2:6])
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("kind", ["curve", "lollipop", "zip", "nested_loop", "heatmap"])
def test_study_figures_escape_names(results, kind):
    text = extract_figure_text(results.plot(kind))
    assert "$x_1$" in text
    assert "50%" in text


def test_curve_plots_the_summary_values():
    results = bw.Study(bw.scenarios.Binomial(10), ["wald"], grid={"p": [0.3, 0.1, 0.2]}).exact()
    line = results.plot(measure="mse").axes[0].lines[0]
    assert line.get_xydata() == pytest.approx(np.array([[0.1, 0.009], [0.2, 0.016], [0.3, 0.021]]))


def test_reports_are_self_contained_and_in_order(comparison, results, tmp_path):
    comparison.stress(20, draws=99)
    cases = [
        (
            comparison,
            [
                "Verdict",
                "Estimates",
                "Figures",
                "Stress test",
                "What was not tested",
                "Methods paragraph",
                "Seed 0",
            ],
        ),
        (results, ["Aims", "Data", "Estimands", "Methods", "Performance", "Seed 0"]),
        (
            bw.proportion(3, 25, prior=(1, 19)),
            ["Beta(1, 19)", "How far the prior", "Nothing was sampled"],
        ),
    ]
    for result, headings in cases:
        page = ParsedPage(result.report(tmp_path / "report.html"))
        assert "script" not in page.tags
        assert "img" in page.tags
        assert all(link.startswith("data:") for link in page.links)
        assert re.search(".*".join(map(re.escape, headings)), page.text, re.DOTALL)
        assert "<script>" not in result._repr_html_()


def test_exports_escape_text_and_csv_keeps_full_precision(comparison):
    table = comparison.table
    parsed = pd.read_csv(io.StringIO(exports.format_csv(table)))
    assert "'=1+1" in set(parsed["term"])
    assert parsed["conf_low"].tolist() == pytest.approx(table["conf_low"].tolist(), rel=1e-15)
    assert r"\textless{}script\textgreater{}" in exports.format_latex(table)
    assert all(text in exports.format_latex(table) for text in (r"\$x\_1\$", r"50\%", "{[}red{]}"))
    assert "&lt;script>" in exports.format_markdown(table)
    assert {
        len(re.findall(r"(?<!\\)\|", line)) for line in exports.format_markdown(table).splitlines()
    } == {12}


def test_json_is_strict_and_keeps_infinity():
    table = bw.two_proportions(
        5, 56, 0, 29, contrast="risk_ratio", methods=["koopman", "katz"]
    ).table
    records = json.loads(exports.format_json(table), parse_constant=pytest.fail)
    assert [record["conf_high"] for record in records] == [np.inf, None]
    assert records[0]["primary"] is True


def test_markdown_rounds_to_the_monte_carlo_error():
    summary = pd.DataFrame(
        {"measure": ["coverage", "mean"], "value": [0.943217, 1234.56], "mcse": [0.00733, 21.0]}
    )
    assert exports.format_markdown(summary).splitlines()[2:] == [
        "| coverage | 0.943 | 0.007 |",
        "| mean | 1230 | 20 |",
    ]


def test_curves_handle_infinite_widths_and_grid_values():
    grid = {"n": [10, 100, 1000]}
    one_sided_results = bw.Study(bw.scenarios.Linear(), ["ols"], grid=grid, alternative="less").run(
        3
    )
    assert one_sided_results.plot(measure="width")._repr_png_().startswith(b"\x89PNG")
    study = bw.Study(lambda rng, df: rng.random(), [float], grid={"df": [3, np.inf]}, truth=0.5)
    assert [x.get_text() for x in study.run(3).plot("curve").axes[0].get_xticklabels()] == [
        "3",
        "inf",
    ]


@pytest.mark.parametrize(
    "grid",
    [
        [{"a": 1, "b": np.nan}, {"a": 1}, {"a": 2, "b": 3}],
        [{"a": 1, "b": None}, {"a": 1, "b": np.nan}, {"a": 1}, {"a": 2, "b": "x"}],
        [{"a": 1 / 3, "b": 1}, {"a": 1 / 3 + 1e-9, "b": 1}, {"a": 1 / 3, "b": "1"}],
        [{"a": 1, "b": True}, {"a": 1, "b": 1}, {"a": 2, "b": 0}],
    ],
)
def test_similar_cells_stay_distinct_in_tables_and_figures(grid):
    study = bw.Study(lambda rng, a, b=0: rng.random(), [float], grid=grid, truth=0.5)
    results = study.run(3)
    expected = sorted(results.summary().query("measure == 'mse'")["value"])
    assert len(expected) == str(results).count(" float ") == len(grid)
    for options in ({}, {"x": "a", "y": "b"}):
        pixels = results.plot("heatmap", **options).axes[0].images[0].get_array()
        assert sorted(pixels.compressed()) == expected
    assert sorted(results.plot("nested_loop").axes[0].lines[0].get_ydata()[:-1]) == expected
