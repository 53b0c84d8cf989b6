"""What changes the fingerprint of users' code, and what does not."""

import importlib
import itertools
import linecache
import subprocess
import sys
from dataclasses import field, make_dataclass

import numpy as np
import pandas as pd
import pytest

from bothways.scenarios import Binomial, Logistic
from bothways.study.definition.cells import build_cells
from bothways.study.definition.fingerprint import compute_fingerprint

CELL_NUMBERS = itertools.count()
PARAMETRIZED_SOURCES = [
    "def f(d): return d + {}",
    "K = {}\ndef f(d): return [x + K for x in d]",
    "def g(d): return d * {}\ndef f(d): return g(d)",
    "def f(d, k={}): return k",
    "g, f = lambda d: d, lambda d: d + {}",
    "f = (lambda k: lambda d: d + k)({})",
    "def f(d): return {} if d else g(d)\ndef g(d): return f(d) in S\nS = set([f, g])",
    "A = np.zeros(5000); A[2500] = {}\ndef f(d): return A",
    "T = pd.DataFrame(dict(a=['x', '{}']))\ndef f(d): return T",
    "import functools\nf = functools.partial(np.quantile, q={} / 4)",
    "import functools\n@functools.cache\ndef g(): return {}\ndef f(d): return g()",
    "class M:\n def __call__(self, d): return {}\nf = M()",
    "class M:\n k: float = {}\ndef f(d): return M.k",
    "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass f:\n k: int = {}",
    "import enum\nclass E(enum.Enum):\n A = {}\nf = E.A",
    "import argparse\nS = argparse.Namespace(cache_size={})\ndef f(d): return S.cache_size",
    "from scipy import stats\nD = stats.t({})\ndef f(d): return D.cdf(d)",
    "import types\nm = types.ModuleType('mine'); m.k = {}\ndef f(d): return m.k",
    "from scipy import stats\nD = stats.multivariate_normal([0], [[{}]])\ndef f(d): return D",
    "from scipy import stats\nD = stats.wishart({}, 1)\ndef f(d): return D",
    "from scipy import stats\nD = stats.Normal(mu={})\ndef f(d): return D",
    "def f(d): return f.k\nf.k = {}",
    "import functools\nclass W: pass\nf = functools.update_wrapper(W(), len); f.k = {}",
    "S = pd.Series(pd.Categorical([0], [0, {}]))\ndef f(d): return S",
    "K = {}\ndef f(d): return fit('y ~ I(x > K)', d)",
    "K, F = {}, frozendict(main='y ~ I(x > K)')\ndef f(d): return fit(F, d)",
    "K = [{}]\ndef f(d): return [fit(t, d) for t in ['y ~ x', 'y ~ bs(x, knots=K)']]",
    "K = {}\ndef f(d): return d.query('x > @K')",
    "import typing\nclass C(typing.NamedTuple):\n def k(self): return {}\nf = C().k",
    "g = np.vectorize(lambda x: x + {})\ndef f(d): return g(d)",
]


def define_function(source, has_source=True):
    """Execute `source` as a notebook cell, and return its `f`."""
    filename = f"<cell {next(CELL_NUMBERS)}>"
    if has_source:
        linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    namespace = {"__name__": "__main__", "np": np, "pd": pd}
    exec(compile(source, filename, "exec"), namespace)
    return namespace["f"]


def fingerprint_source(source, has_source=True):
    return compute_fingerprint(define_function(source, has_source))


@pytest.fixture
def module_directory(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize("source", PARAMETRIZED_SOURCES)
def test_code_and_captured_values_change_the_fingerprint(source, has_source):
    expected = fingerprint_source(source.format(1), has_source)
    np.random.seed(1)  # noqa: NPY002
    assert fingerprint_source("# a comment\n\n" + source.format(1), has_source) == expected
    assert fingerprint_source(source.format(2), has_source) != expected


def test_layout_docstrings_and_annotations_do_not_change_the_fingerprint():
    compact = "def f(d, k=1):\n try: return [g(x, 'a') for x in d] if d else 0\n finally: d = 0"
    expanded = '''def f(
        d: Undefined,
        k: int = 1,
    ) -> list:
        """A docstring."""
        try:  # a comment
            return (
                [g(x, "a")
                 for x in d]
                if d
                else 0
            )
        finally:
            d = 0
    '''
    assert fingerprint_source(compact) == fingerprint_source(expanded)


def test_code_from_the_command_line_is_identified_by_its_source():
    source = "def f(d): return d + 1"
    script = (
        "from bothways.study.definition.fingerprint import compute_fingerprint\n"
        f"{source}\nprint(compute_fingerprint(f))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == fingerprint_source(source)


def test_globals_that_share_the_name_of_a_column_or_attribute_are_ignored():
    source = "x = n = np.zeros({})\ndef f(d):\n n = d.n\n return fit('y ~ I(x**2)', d.x, n)"
    assert fingerprint_source(source.format(1)) == fingerprint_source(source.format(2))


@pytest.mark.parametrize(
    "source",
    [
        "def f(d):\n from own_package import config\n return config.K",
        "def f(d):\n import own_package.config\n return own_package.config.K",
        "lazy from own_package import config\ndef f(d): return config.K",
    ],
)
def test_deferred_imports_count_by_source_and_are_not_executed(source, module_directory):
    (module_directory / "own_package").mkdir()
    (module_directory / "own_package/config.py").write_text("from .values import K")
    (module_directory / "own_main.py").write_text(source)
    function, digests = importlib.import_module("own_main").f, []
    for text in ("K = 1", "K = (  # a comment\n 1)", "K = 2"):
        (module_directory / "own_package/values.py").write_text(text)
        digests.append(compute_fingerprint(function))
    assert digests[0] == digests[1] != digests[2]
    assert "own_package" not in sys.modules
    assert function(None) == 2
    assert compute_fingerprint(function) == digests[2]


def test_a_file_edited_after_its_import_does_not_identify_the_loaded_code(module_directory):
    path = module_directory / "own_module.py"
    path.write_text("def f(d): return d + 17\ndef g(d): return d * 17")
    module = importlib.import_module("own_module")
    path.write_text("# a comment\ndef f(d): return d - 17\ndef g(d): return d * 17")
    assert compute_fingerprint(module.f) != fingerprint_source("def f(d): return d - 17")
    assert compute_fingerprint(module.g) == fingerprint_source("def f(d): return d * 17")


def test_built_in_scenarios_keep_their_format_1_fingerprint():
    """The expected digest is from a manifest that version 0.1.0 wrote."""
    assert compute_fingerprint([Logistic(n=60), None]) == "59ed8b934465034234ce4eb6"


def test_moving_a_built_in_or_adding_a_default_field_keeps_its_fingerprint():
    fields = [("n", int), ("p", float), ("added", float, field(default=0.0))]
    moved = make_dataclass("Binomial", fields, module="bothways.moved")
    assert (
        compute_fingerprint(moved(10, 0.5))
        == compute_fingerprint(Binomial())
        != compute_fingerprint(moved(10, 0.5, 1))
    )


def test_cell_keys_are_pinned():
    """They seed the draws, so neither a refactoring nor a Python version may change them."""
    function = define_function("def f(rng, n=2): return rng.normal(size=n)[1:]")
    (cell,) = build_cells([{"n": 5.0, "errors": "t4", "f": function}])
    assert cell.key == "errors='t4', f=('object', '9b9526d8198223bb2d149e2b'), n=5"
