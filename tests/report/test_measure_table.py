"""Tables for a paper, from the library and from the command."""

import shutil
import subprocess

import pandas as pd
import pytest

import bothways as bw
from bothways.cli import main
from bothways.report.exports import format_latex
from bothways.report.latex import escape_latex

LABELS = ["θ̂ \"α\" 'β'", "σ² ≤ 5% & $x_1$", "[Größe] \\{#}", "“均值” – ą", "a--b !`"]


@pytest.fixture
def store(tmp_path):
    grid = {"n": [40, 10], "p": [0.1, 0.5]}
    bw.Study(bw.scenarios.Binomial, ["wilson", "wald"], grid=grid).run(400, store=tmp_path / "out")
    return tmp_path / "out"


def test_entries_show_the_summary_with_counts_where_they_vary(store):
    results = bw.load(store)
    for source, suffix in ((results, ""), (results.filter_replicates("estimate > 0"), " [{}]")):
        table = source.build_table("coverage", rows="n", columns="method", percent=True, digits=2)
        assert table.index.tolist() == [(40, 0.1), (40, 0.5), (10, 0.1), (10, 0.5)]
        for row in source.summary("coverage").itertuples():
            expected = f"{100 * row.value:.2f} ({100 * row.mcse:.2f})" + suffix.format(row.reps)
            assert table.at[(row.n, row.p), row.method] == expected


def test_exact_table_has_no_mcse_and_scales_only_rates():
    study = bw.Study(bw.scenarios.Binomial(10), ["wald"], grid={"p": [0.1, 0.5]}, level=[0.9, 0.95])
    table = study.exact().build_table(["mse", "coverage"], where={"level": 0.95}, percent=True)
    assert table.to_markdown().splitlines() == [
        "| p | mse | coverage (%) |",
        "| --- | ---: | ---: |",
        "| 0.1 | 0.00900 | 64.97 |",
        "| 0.5 | 0.02500 | 89.06 |",
    ]


def test_latex_spans_outer_columns_and_omits_repeated_labels(store):
    source = bw.load(store).build_table(["bias", "mse"], columns="method").to_latex()
    lines = source.splitlines()
    assert lines[2].endswith(r"\multicolumn{2}{c}{bias} & \multicolumn{2}{c}{mse} \\")
    assert [line.split(" & ")[0] for line in lines[5:9]] == ["40", "", "10", ""]


def test_latex_is_ascii_for_greek_letters_and_quotes():
    assert escape_latex('θ̂ "a"') == r"$\hat{\theta}$ \texttt{\char34}a\texttt{\char34}"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_with_any_label(tmp_path):
    methods = dict.fromkeys(LABELS, "wald")
    results = bw.Study(bw.scenarios.Binomial, methods, grid={"p": [0.1, 0.5]}).run(20)
    characters = ["".join(map(chr, range(start, start + 16))) for start in range(0, 0x420, 16)]
    tables = [
        results.build_table(["bias", "mse"], rows="method", columns="p").to_latex(
            caption=LABELS[1]
        ),
        format_latex(pd.DataFrame({LABELS[0]: [*characters, "–—…†‡•‰€"]})),
    ]
    document = [r"\documentclass{article}\begin{document}", *tables, r"\end{document}"]
    (tmp_path / "a.tex").write_text("\n".join(document), encoding="utf-8")
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "-draftmode", "a.tex"], cwd=tmp_path, capture_output=True
    )
    assert process.returncode == 0, process.stdout[-1000:]


def test_command_has_the_same_options(store, capsys):
    arguments = ["summarize", str(store), "--measure", "mae,high=estimate > p", "--rows", "p,n"]
    arguments += ["--methods", "wald", "--percent", "--digits", "1", "--filter", "std_error > 0"]
    assert main([*arguments, "--format", "latex"]) == 0
    expected = (
        bw.load(store)
        .filter_replicates("std_error > 0")
        .build_table(
            ["mae", bw.Measure("high", "estimate > p")],
            rows=["p", "n"],
            methods="wald",
            percent=True,
            digits=1,
        )
    )
    assert capsys.readouterr().out == expected.to_latex()
    assert main(["summarize", str(store), "--measure", "mae", "--format", "csv"]) == 0
    assert capsys.readouterr().out == bw.load(store).summary("mae").to_csv(index=False)
    arguments = ["summarize", str(store), "--measure", "mean", "--where", "n=40", "--no-mcse"]
    assert main([*arguments, "--methods", "wald", "--digits", "1", "--format", "csv"]) == 0
    assert capsys.readouterr().out == "p,mean\n0.1,0.1\n0.5,0.5\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": "size"}, 'unknown key in rows "size"'),
        ({"rows": "n", "columns": "n"}, "repeat a key"),
        ({"measures": "mse", "percent": True}, "scales rates"),
        ({"where": {"p": 0.3}}, "no cell has p=0.3"),
        ({"digits": -1}, "digits must be"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(bw.InputError, match=message):
        bw.Study(bw.scenarios.Binomial, ["wald"], grid={"n": [5], "p": [0.1]}).exact().build_table(
            **options
        )
