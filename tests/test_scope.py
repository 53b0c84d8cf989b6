"""A keyword that is out of scope is refused with a package that supports it."""

from functools import partial

import pytest

import bothways as bw
from bothways.cli import main


@pytest.mark.parametrize(("keyword", "package"), [("strata", "survey"), ("iv", "pyfixest")])
@pytest.mark.parametrize(
    "function",
    [
        partial(bw.regress, "y ~ x", {}),
        partial(bw.estimate_statistic, "mean(y)", {}),
        partial(bw.Study, bw.scenarios.Linear(), ["ols"]),
    ],
)
def test_the_error_names_a_package(function, keyword, package):
    with pytest.raises(bw.InputError, match=f"{keyword} is not supported.*{package}"):
        function(**{keyword: "g"})


@pytest.mark.parametrize("options", [["--strata", "g"], ["--strata=g"]])
def test_the_command_names_a_package(options, capsys):
    assert main(["regress", "data.csv", "y ~ x", *options]) == 2
    assert "R's survey package" in capsys.readouterr().err
