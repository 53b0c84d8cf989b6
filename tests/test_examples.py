"""Each example prints its table and saves its figure."""

import runpy
import sys

import pytest
from helpers import EXAMPLES_DIRECTORY

EXPECTED_TEXTS = {
    "bayes_vs_bootstrap": "lognormal",
    "binomial_proportion": "from 0.138 to 0.862",
    "calibration": "wrong prior",
    "few_clusters": "unequal",
    "lindley_and_stopping": "of those, BF10 < 1",
}


@pytest.mark.parametrize("name", EXPECTED_TEXTS)
def test_example_prints_its_table_and_saves_its_figure(name, tmp_path, monkeypatch, capsys):
    path = EXAMPLES_DIRECTORY / f"{name}.py"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(path), "10", "39"])
    runpy.run_path(str(path), run_name="__main__")
    assert EXPECTED_TEXTS[name] in capsys.readouterr().out
    (figure_path,) = tmp_path.glob("*.png")
    assert figure_path.read_bytes().startswith(b"\x89PNG")
