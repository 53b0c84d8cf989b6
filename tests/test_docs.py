"""The documentation's code samples run, and its sample output matches the real output."""

import re
import runpy
import shlex
import shutil

import pytest
from helpers import EXAMPLES_DIRECTORY, PROJECT_DIRECTORY

from bothways.cli import main

PAGE_PATHS = [PROJECT_DIRECTORY / "README.md", *sorted((PROJECT_DIRECTORY / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", PAGE_PATHS, ids=lambda page: page.name)
def test_page_code_runs_and_links_resolve(page, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES_DIRECTORY, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "page.py").write_text(
        "\n".join(extract_code_blocks(page, "python")), encoding="utf-8"
    )
    runpy.run_path("page.py")
    for command in "".join(extract_code_blocks(page, "console")).splitlines():
        assert main(shlex.split(command)[2:]) == 0
    for link in re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text(encoding="utf-8")):
        assert (page.parent / link.partition("#")[0]).exists()


def test_readme_output_matches_the_command(capsys):
    main(["regress", str(EXAMPLES_DIRECTORY / "engel.csv"), "foodexp ~ income"])
    output = capsys.readouterr().out
    for line in extract_code_blocks(PROJECT_DIRECTORY / "README.md", "text")[0].splitlines():
        is_sampled = line.startswith(
            ("  pairs", "  wild", "  bayes_")
        )  # last digits vary with BLAS
        assert (line[:17] if is_sampled else line) in output


def test_trial_output_matches_its_code(tmp_path, monkeypatch, capsys):
    page = PROJECT_DIRECTORY / "docs" / "comparing.md"
    monkeypatch.chdir(tmp_path)
    exec("\n".join(extract_code_blocks(page, "python")[:2]), {})
    assert extract_code_blocks(page, "text")[0] in capsys.readouterr().out


def test_method_table_matches_the_catalogue():
    script = runpy.run_path(str(PROJECT_DIRECTORY / "docs" / "method_table.py"))
    assert script["render_page"]() == script["PAGE_PATH"].read_text(encoding="utf-8")
