"""Users' labels stay text in spreadsheets, terminals and figures."""

import csv
import io
import sys

import pandas as pd
import pytest

import bothways as bw
from bothways.cli import main
from bothways.report.exports import format_csv
from bothways.report.figures.fonts import add_fallback_fonts


@pytest.mark.parametrize("label", ["=1+1", "a;=1+1", "a; @b;-2", "a\t+1", "a\n=1", 'a;"=1'])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_csv_cell_is_a_formula_under_any_delimiter(label, delimiter):
    text = format_csv(pd.DataFrame({"n": [1], label: [label]}))
    cells = [cell for row in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_escape_sequences_are_escaped_only_on_a_terminal(
    is_terminal, tmp_path, capsys, monkeypatch
):
    (path := tmp_path / "data.csv").write_text("group,successes,trials\n\x1b[31mred,1,9\nb,2,9\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert main(["proportion", str(path), "--methods", "wilson", "--format", "csv"]) == 0
    assert ("\\x1b[31mred" if is_terminal else "\x1b[31mred") in capsys.readouterr().out


def plot_label(label):
    return bw.proportion([1, 2], [9, 9], groups=[label, "b"], methods="wilson").plot()


def test_label_uses_another_installed_font():
    figure = plot_label("\U0001d49c")  # a script A: matplotlib ships it in STIX, not in DejaVu
    assert add_fallback_fonts(figure) == ""
    assert b"LastResort" not in figure.render_image("svg", 30)


def test_character_that_no_font_has_is_reported_or_kept_as_text(capsys):
    figure = plot_label(character := "\U00018b00")  # Khitan small script
    if not add_fallback_fonts(figure):
        pytest.skip("an installed font has the character")
    assert f">{character}<" in figure.render_image("svg", 30).decode()
    figure.render_image("png", 30)
    assert f'No installed font has "{character}"' in capsys.readouterr().err
