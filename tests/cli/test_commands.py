import io
import json
import os
import subprocess
import sys

import pandas as pd
import pytest
from helpers import EXAMPLES_DIRECTORY
from pandas.testing import assert_frame_equal

import bothways as bw
from bothways.cli import main

ENGEL_ARGUMENTS = [str(EXAMPLES_DIRECTORY / "engel.csv"), "foodexp ~ income"]
COMMAND = [sys.executable, "-m", "bothways"]


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call_main(*arguments, exit_code=0):
        assert main([str(argument) for argument in arguments]) == exit_code
        stdout, stderr = capsys.readouterr()
        return stderr if exit_code else stdout

    return call_main


def parse_csv(text):
    return pd.read_csv(io.StringIO(text))


def test_regress_output_is_reproducible(run_command):
    stdout = run_command("regress", *ENGEL_ARGUMENTS)
    assert stdout == run_command("regress", *ENGEL_ARGUMENTS)
    assert all(number in stdout for number in ("0.4852", "0.0144", "0.0585"))


def test_show_variance_components_needs_a_random_intercept(run_command):
    data = pd.DataFrame({"g": list("aaabbbcc"), "y": [1, 2, 4, 7, 9, 8, 3, 5]})
    data.to_csv("data.csv", index=False)
    options = ["--methods", "reml", "--show", "variance_components", "--format", "csv"]
    assert_frame_equal(
        parse_csv(run_command("regress", "data.csv", "y ~ (1 | g)", *options)),
        bw.regress("y ~ (1 | g)", data, methods="reml").variance_components,
    )
    stderr = run_command("regress", "data.csv", "y ~ 1", *options[2:], exit_code=2)
    assert "needs a regression with a random intercept" in stderr


def test_commands_match_library_functions(run_command):
    cases = [
        (
            [
                "regress",
                *ENGEL_ARGUMENTS,
                "--prior",
                "income=0.5,0.1",
                "--methods",
                "bayes,pairs",
                "--seed",
                4,
                "--level",
                0.9,
            ],
            bw.regress(
                *ENGEL_ARGUMENTS[::-1],
                prior={"income": (0.5, 0.1)},
                methods=["bayes", "pairs"],
                rng=4,
                level=0.9,
            ).table,
        ),
        (
            [
                "proportion",
                "3/25",
                "0/1,200",
                "--prior",
                "1,19",
                "--claim",
                "p < 0.1",
                "--show",
                "claims",
            ],
            bw.proportion(
                [3, 0], [25, 1200], prior=(1, 19), claims="p < 0.1", groups=["3/25", "0/1,200"]
            ).claims,
        ),
        (
            [
                "two-proportions",
                "31/405",
                "18/412",
                "--contrast",
                "risk_ratio",
                "--show",
                "verdict",
            ],
            bw.two_proportions(31, 405, 18, 412, contrast="risk_ratio").verdict,
        ),
        (["proportion", "3/25", "--show", "stress"], bw.proportion(3, 25).stress().summary()),
    ]
    for arguments, expected in cases:
        assert_frame_equal(
            parse_csv(run_command(*arguments, "--format", "csv")), expected, check_dtype=False
        )
        assert len(json.loads(run_command(*arguments, "--format", "json"))) == len(expected)
        assert all(
            run_command(*arguments, "--format", format_name)
            for format_name in ("table", "markdown", "latex")
        )


def test_counts_are_read_from_named_columns(run_command, tmp_path):
    (tmp_path / "ae.csv").write_text("Event;Cases;N\nrash;3;25\nfever;0;12\n")
    table = parse_csv(
        run_command(
            "proportion",
            "ae.csv",
            "--successes",
            "cases",
            "--trials",
            "n",
            "--group",
            "event",
            "--format",
            "csv",
        )
    )
    assert_frame_equal(
        table, bw.proportion([3, 0], [25, 12], groups=["rash", "fever"]).table, check_dtype=False
    )


def test_study_file_is_run_stored_and_summarized(run_command):
    example = EXAMPLES_DIRECTORY / "binomial_proportion.py"
    assert (
        parse_csv(run_command("study", example, "--exact", "--format", "csv"))["mcse"] == 0
    ).all()
    stdout = run_command(
        "study", example, "--reps", 50, "--store", "out", "--format", "csv", "--plot", "a.pdf"
    )
    assert run_command("summarize", "out", "--format", "csv") == stdout
    bw.load("out").estimates.to_csv("raw.csv", index=False)
    recomputed = run_command(
        "summarize",
        "raw.csv",
        "--estimate",
        "estimate",
        "--truth",
        "p",
        "--by",
        "p",
        "--reference",
        "y/n",
        "--format",
        "csv",
    )
    merged = parse_csv(stdout).merge(
        parse_csv(recomputed), on=["p", "method", "measure"], how="left"
    )
    assert merged["value_y"].tolist() == pytest.approx(merged["value_x"].tolist())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["proportion", "11/10"], "cannot exceed"),
        (["proportion", "-1/10"], "negative"),
        (["proportion", "3"], "not a fraction"),
        (["proportion", "3/25", "--prior", "1"], "--prior 1,19"),
        (["proportion", "3/25", "--level", "1.5"], "between 0 and 1"),
        (["proportion", "3/25", "--methods", "wilsn"], 'Did you mean "wilson"'),
        (["proportion", "3/25", "--levle", "0.9"], "levle"),
        (["two-proportions", "3/25"], "pairs of fractions"),
        (["regress", "nowhere.csv", "y ~ x"], "does not exist"),
        (["regress", ENGEL_ARGUMENTS[0], "foodexp ~ incom"], 'Did you mean "income"'),
        (["regress", *ENGEL_ARGUMENTS, "--plot", "a.txt"], ".png"),
        (["regress", *ENGEL_ARGUMENTS, "--report", "no/a.html"], "does not exist"),
        (["regress", *ENGEL_ARGUMENTS, "--family", "binomal"], 'Did you mean "binomial"'),
        (["regres"], "regress"),
        (["study", ENGEL_ARGUMENTS[0]], "failed"),
        (
            ["study", EXAMPLES_DIRECTORY / "bayes_vs_bootstrap.py", "--exact"],
            "a scenario of counts",
        ),
    ],
)
def test_invalid_input_exits_with_code_2_and_cause(run_command, arguments, message):
    assert message in run_command(*arguments, exit_code=2)


def test_failed_run_preserves_existing_output_file(run_command, tmp_path, monkeypatch):
    (tmp_path / "a.svg").write_text("original")
    run_command("proportion", "11/10", "--plot", "a.svg", exit_code=2)

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert "No space" in run_command("proportion", "1/10", "--plot", "a.svg", exit_code=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]


def test_help_imports_no_numerical_library():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"],
        capture_output=True,
        text=True,
    )
    assert "two-proportions" in process.stdout
    assert not {"numpy", "pandas", "matplotlib"} & set(process.stderr.split())


def test_stdin_ascii_locale_and_closed_pipe_cause_no_error():
    ascii_environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    content = "y,größe\n1,1\n2,3\n4,4\n3,6\n".encode()
    process = subprocess.run(
        [*COMMAND, "regress", "-", "y ~ ."],
        input=content,
        capture_output=True,
        env=ascii_environment,
    )
    assert (process.returncode, process.stderr) == (0, b"")
    assert rb"gr\xf6\xdfe" in process.stdout
    with subprocess.Popen(
        [*COMMAND, "proportion", "3/25"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
