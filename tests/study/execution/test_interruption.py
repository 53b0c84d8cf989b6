import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import bothways as bw
from bothways.cli import main
from bothways.study.execution import watchdog


def generate_scalar(rng, n):
    return rng.normal()


def test_error_message_does_not_cause_a_rerun():
    calls = []

    def reject_negative(data):
        calls.append(data)
        if data < 0:
            raise ValueError("the logarithm is not defined")
        return data

    with ThreadPoolExecutor(1) as executor:
        bw.Study(generate_scalar, [reject_negative], grid={"n": 1}).run(100, executor=executor)
    assert len(calls) == 100


def test_unresponsive_method_is_named(monkeypatch, capsys):
    monkeypatch.setattr(watchdog, "NOTICE_SECONDS", 0.01)
    methods = {"fast": float, "blocked": lambda data: time.sleep(0.8) or data}
    bw.Study(generate_scalar, methods, grid={"n": 1}).run(1, workers=1)
    expected = 'Method "blocked", in replicate 0 of the cell n=1, has not returned'
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize(
    ("has_store", "expected"), [(True, "holds 50 results. Run the study"), (False, "Nothing was")]
)
def test_keyboard_interrupt_reports_what_was_kept(has_store, expected, tmp_path, capsys):
    calls = iter(range(50))

    def interrupt_after_calls(data):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return data

    study = bw.Study(generate_scalar, {"slow": interrupt_after_calls}, grid={"n": 1})
    with pytest.raises(KeyboardInterrupt):
        study.run(100, store=tmp_path if has_store else None, workers=1)
    stderr = capsys.readouterr().err
    assert 'Method "slow", in replicate 50 of the cell n=1, was running' in stderr
    assert expected in stderr


def test_command_reports_an_interruption_once(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "interrupted_study.py").write_text(
        "import bothways as bw\n"
        "def stop(data): raise KeyboardInterrupt\n"
        "study = bw.Study(bw.scenarios.Binomial(), [stop])\n"
    )
    assert main(["study", str(tmp_path / "interrupted_study.py"), "--workers", "1"]) == 130
    assert capsys.readouterr().err.lower().count("interrupted") == 1
