"""Formulas as typed in R give the coefficients of `lm`. r_formulas/fit_formulas.R made them."""

from pathlib import Path

import pandas as pd
import pytest

import bothways as bw

DIRECTORY = Path(__file__).with_name("r_formulas")
DATA = pd.read_csv(DIRECTORY / "data.csv")
COEFFICIENTS = dict(
    line.split("\t") for line in (DIRECTORY / "coefficients.tsv").read_text().splitlines()
)


@pytest.mark.parametrize(("index", "formula"), list(enumerate(COEFFICIENTS)))
def test_coefficients_match_lm(index, formula):
    expected = list(map(float, COEFFICIENTS[formula].split()))
    for source in (DATA, DIRECTORY / "data.csv")[: 1 + (index % 10 == 0)]:
        actual = bw.regress(formula, source, methods="ols").table["estimate"].tolist()
        assert actual == pytest.approx(expected, rel=1e-7)
