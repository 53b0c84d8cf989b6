"""The shared reference cases, whose values come from R or from brute force."""

import json

import numpy as np
import pytest
from helpers import get_reference_path

import bothways as bw


@pytest.mark.parametrize("index", range(27))
def test_analysis_matches_the_reference(index):
    directory = get_reference_path("models")
    case = json.loads((directory / "cases.json").read_text())[index]
    keywords = case["call"] | ({"data": directory / case["file"], "rng": 0} if case["file"] else {})
    methods = sorted({row["where"]["method"] for row in case["expected"]})
    table = getattr(getattr(bw, case["function"])(**keywords, methods=methods), case["table"])
    for row in case["expected"]:
        is_match = np.all([table[key] == value for key, value in row["where"].items()], axis=0)
        for column, expected in row["values"].items():
            actual = table.loc[is_match, column].item()
            np.testing.assert_allclose(actual, float(expected), rtol=row["rtol"], err_msg=str(row))
