"""The package's top-level names load lazily, and behave like ordinary attributes."""

import subprocess
import sys


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


def test_help_imports_no_numpy():
    process = run_python("-X", "importtime", "-m", "bothways", "--help")
    imported_modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "regress" in process.stdout
    assert "bothways.cli" in imported_modules
    assert "numpy" not in imported_modules


def test_public_names_are_listed_before_import_and_resolve_on_first_use():
    script = (
        "import pickle, sys, bothways as bw\n"
        "print(set(bw.__all__) <= set(dir(bw)), 'numpy' in sys.modules)\n"
        "values = [bw.methods.Wald(), bw.scenarios.Binomial(10), bw.Sample]\n"
        "print(pickle.loads(pickle.dumps(values)) == values, 'pandas' in sys.modules)"
    )
    assert run_python("-c", script).stdout.split() == ["True", "False", "True", "False"]
