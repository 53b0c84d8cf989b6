"""Any formula, claim or statistic gives a result or an InputError that shows no Python.

Set BOTHWAYS_FUZZ_CASES for a longer run.
"""

import os
import random
import re

import numpy as np
import pandas as pd
import pytest

import bothways as bw
from bothways.tables.functions import CONSTANTS, FUNCTIONS, format_usage
from bothways.tables.model_frame import build_model_frame
from bothways.tables.model_specification import ModelSpecification
from bothways.tables.parsing import R_OPERATORS, format_tree, parse_tokens, tokenize_expression
from bothways.tables.source import open_table

CASE_COUNT = int(os.environ.get("BOTHWAYS_FUZZ_CASES", "400"))
RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "y": RNG.normal(size=24),
        "x": RNG.uniform(1, 9, 24),
        "w": np.where(np.arange(24) % 5, RNG.normal(size=24), np.nan),
        "k": np.arange(24) % 4,
        "flag": np.arange(24) % 2 == 0,
        "g": ["a", "b", "c", None] * 6,
        "f": pd.Categorical(["u"] * 12 + ["v"] * 12, ["v", "unused", "u"]),
    }
)
COLUMNS = ["x", "w", "k", "flag", "g", "f"]
LITERALS = ["0", "1", "2", "3", "0.5", "-1", "1e308", "1e999", "9" * 30, "'a'", "''", "'('", "1:3"]
LITERALS += ["c(2, 5)", "c('b', 'a')", "c()", "[1, 'a']", "c(0, 4, NA)", "T", "F", "NA", "NULL"]
OPERATORS = [
    "+",
    "-",
    "*",
    "/",
    "^",
    "%%",
    "%/%",
    "%in%",
    ":",
    "==",
    "<",
    ">=",
    "&",
    "|",
    "%",
    "//",
]
FRAGMENTS = [
    *"()[]{}`'\"~|.,=!$@#;\\%_ \n\0é²٣😀−≥",
    "1L",
    "0x1",
    "1e",
    "::",
    "if",
    "<-",
    "&&",
    "Q(",
]
NAMES = [
    name for name in FUNCTIONS if name not in R_OPERATORS and "p." not in name and "y." not in name
]
PYTHON_WORDS = re.compile(
    r"lambda|<locals>|object|ufunc|dtype|ndarray|NoneType|positional|broadcast|Categorical|"
    r"bothways\.|np\.(float|int|str|True|False)|array\(|Coding\(|Factor\(|Basis\("
)


def generate_expression(rng, depth):
    choice = rng.random()
    if not depth or choice < 0.1:
        return rng.choice(rng.choices([COLUMNS, LITERALS, list(CONSTANTS)], [10, 5, 1])[0])
    first = generate_expression(rng, depth - 1) if rng.random() < 0.5 else rng.choice(COLUMNS)
    if choice < 0.3:
        return f"({first} {rng.choice(OPERATORS)} {generate_expression(rng, depth - 1)})"
    if choice < 0.35:
        return rng.choice("!-~") + first
    name = rng.choice(NAMES)
    parameters = format_usage(name)[len(name) + 1 : -1].split(", ")[1:]
    arguments = [
        (f"{parameter}=" if parameter != "..." and rng.random() < 0.8 else "")
        + (rng.choice(LITERALS) if rng.random() < 0.6 else generate_expression(rng, depth - 1))
        for index, parameter in enumerate(parameters)
        if rng.random() < (0.85 if not index or len(parameters) < 3 else 0.25)
    ]
    return f"{name}({', '.join([first, *arguments])})"


def generate_formula(rng):
    terms = [generate_expression(rng, 2)]
    for _ in range(rng.choice([0, 0, 1, 2])):
        operand = rng.choice([*COLUMNS, "0", "1", "2", ".", "(x + g)", "(1 | k)", "offset(x)"])
        terms += [rng.choice(["+", "+", "-", "*", ":", "/", "^", "%in%", "|"]), operand]
    templates = ["y ~ {}", "y ~ I({})", "{} ~ x", "y ~ x | {}", "y ~ x + offset({})"]
    return rng.choices(templates, [12, 2, 1, 1, 1])[0].format(" ".join(terms))


def generate_arithmetic(rng, leaves, depth):
    if not depth or rng.random() < 0.3:
        return rng.choice([*leaves, *leaves, "0", "1", "2.5", "1e308", "1e999", "5%"])
    first, second = (generate_arithmetic(rng, leaves, depth - 1) for _ in range(2))
    function = rng.choice(["exp", "log", "sqrt", "abs", "expit", "-", ""])
    return rng.choice([f"{function}({first})", f"{first} {rng.choice('+-*/^ ')} {second}"])


def generate_claim(rng):
    sides = [generate_arithmetic(rng, ["x", "g[T.b]", "Intercept"], 2) for _ in range(3)]
    relation = rng.choice([" < ", " > ", " != ", " ≤ ", " differs from "])
    return relation.join(sides[: rng.choice([2, 2, 3])])


def generate_statistic(rng):
    templates = ["mean({})", "sd({})", "median({})", "quantile(x, {})", "cor(y, {})", "sum({})"]
    leaves = [
        rng.choice(templates).format(generate_expression(rng, rng.randrange(3))) for _ in "ab"
    ]
    return generate_arithmetic(rng, leaves, rng.randrange(3))


def mutate_text(rng, text):
    for _ in range(rng.choice([0, 0, 0, 1, 3])):
        index = rng.randrange(len(text) + 1)
        text = (
            text[:index]
            + rng.choice(["", rng.choice(FRAGMENTS)])
            + text[index + rng.randrange(3) :]
        )
    return text


def run_formula(text):
    data = build_model_frame(ModelSpecification(text), open_table(DATA, [])).data
    assert np.isfinite(data.x).all()
    assert np.isfinite(data.y).all()


def run_claim(text):
    assert len(bw.regress("y ~ x + g", DATA, methods="ols", claims=text).claims)


def run_statistic(text):
    assert len(bw.estimate_statistic(text, DATA, methods="pairs", draws=19, rng=0).table) == 1


@pytest.mark.parametrize(
    ("generate_text", "run_text", "case_count"),
    [
        (generate_formula, run_formula, CASE_COUNT),
        (generate_claim, run_claim, CASE_COUNT // 8),
        (generate_statistic, run_statistic, CASE_COUNT // 2),
    ],
)
def test_any_text_gives_a_result_or_an_input_error(generate_text, run_text, case_count):
    rng, result_count, failures = random.Random(0), 0, {}
    for _ in range(case_count):
        text = mutate_text(rng, generate_text(rng))
        try:
            run_text(text)
            result_count += 1
        except bw.InputError as error:
            if PYTHON_WORDS.search(str(error)):
                failures[text] = str(error)
        except Exception as error:
            failures[text] = repr(error)
    assert not failures, "\n".join(f"{text!r}: {error}" for text, error in failures.items())
    assert result_count > case_count / 20


def test_formatting_a_tree_keeps_its_structure():
    def generate_source(depth):
        if not depth:
            return rng.choice(["x", "2", "log(x)"])
        template = rng.choice(["({}) {} ({})"] * 4 + ["!({})", "-({})"])
        operator = rng.choice(OPERATORS)
        return template.format(generate_source(depth - 1), operator, generate_source(depth - 1))

    rng, sources_by_text = random.Random(0), {}
    for _ in range(CASE_COUNT):
        source = generate_source(rng.randrange(1, 4))
        text = format_tree(parse_tokens(tokenize_expression(source)))
        assert sources_by_text.setdefault(text, source) == source  # the text is a term's key


@pytest.mark.parametrize(
    "template", ["({})", "-{}", "!{}", "log({})", "{} + x", "x ^ {}", "{}:x", "{} %% 2", "[{}]"]
)
def test_deep_nesting_gives_a_result_or_an_input_error(template):
    prefix, suffix = template.split("{}")
    text = prefix * 3000 + "x" + suffix * 3000
    for run_text, source in [
        (run_formula, f"y ~ {text}"),
        (run_formula, f"y ~ I({text})"),
        (run_claim, f"{text} > 0"),
        (run_statistic, f"mean({text})"),
        (run_statistic, text.replace("x", "mean(x)")),
    ]:
        try:
            run_text(source)
        except bw.InputError as error:
            assert not PYTHON_WORDS.search(str(error))
