"""Names, missing values, fitted state, refusals and limits of the formula functions."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bothways as bw
from bothways.tables.functions import COLUMN_FUNCTIONS

DATA = pd.read_csv(Path(__file__).with_name("r_formulas") / "data.csv")
# One term for each function of a whole column.
COLUMN_TERMS = [
    *(f"{name}(x)" for name in ("center", "scale", "standardize", "rank")),
    *(f"{name}(x, 4)" for name in ("poly", "bs", "ns", "cut")),
    *(f"{name}(x, 4, constraints='center')" for name in ("cr", "cc")),
    *(f"I(x / {name}(x))" for name in ["mean", "median", "sum", "var", "sd", "mad", "IQR"]),
    *(f"I(x / {name}(x))" for name in ["min", "max", "length"]),
    "I(x / weighted.mean(x, k))",
    "I(x / quantile(x, 0.3))",
    "I(x / diff(range(x)))",
    "I(x - ave(x, g))",
    "reorder(g, x)",
]


def fit_ols(formula, data=DATA, **options):
    return bw.regress(formula, data, methods="ols", **options).table.set_index("term")["estimate"]


@pytest.mark.parametrize(
    ("term", "name"),
    [
        ("I(k%%2==0)", "I(k %% 2 == 0)"),
        ('I(!g%in%c("a"))', "I(!(g %in% c('a')))"),
        ("(x>5)", "I(x > 5)"),
        ("factor(k, levels=2:1)", "factor(k, levels=2:1)[T.1]"),
        ("factor(b, labels=c('no','yes'))", "factor(b, labels=c('no', 'yes'))[T.yes]"),
        ("cut(x, c(0,4,Inf))", "cut(x, c(0, 4, Inf))[T.(4,Inf]]"),
        ("cut(x, c(0,4,9), right=F)", "cut(x, c(0, 4, 9), right=F)[T.[4,9)]"),
        ("interaction(g, h)", "interaction(g, h)[T.c.v]"),
        ("splines::ns(x, 2)", "ns(x, 2)[2]"),
    ],
)
def test_term_is_named_as_typed_and_usable_in_a_claim(term, name):
    result = bw.regress(f"y ~ {term}", DATA, methods="ols", claims=f"`{name}` > 0")
    assert result.table["term"].iloc[-1] == result.verdict["term"].iloc[0] == name


@pytest.mark.parametrize(
    ("term", "equivalent"),
    [
        (
            "case_when(w > 6 ~ 'a', x > 4 ~ 'b', TRUE ~ 'c')",
            "ifelse(w %in% 7:9, 'a', ifelse(x > 4, 'b', 'c'))",
        ),
        ("case_when(x > 5 ~ z, x > 3 ~ 1)", "ifelse(x > 5, z, ifelse(x > 3, 1, NA))"),
        ("case_when(x > 5 ~ z, .default = 0)", "if_else(x > 5, z, 0)"),
        ("coalesce(w, x)", "ifelse(is.na(w), x, w)"),
        ("na_if(k, 4)", "ifelse(k == 4, NA, k)"),
        ("between(k, 2, 3)", "I(k >= 2 & k <= 3)"),
    ],
)
def test_dplyr_function_matches_base_r(term, equivalent):
    assert fit_ols(f"y ~ {term}").tolist() == pytest.approx(fit_ols(f"y ~ {equivalent}").tolist())


def test_as_numeric_gives_the_values_of_text_and_the_codes_of_a_factor():
    text = (DATA["k"] ** 2).astype(str)
    for column, equivalent in [
        (text, "I(k^2)"),
        (pd.Categorical(text, ["1", "4", "9", "16"]), "k"),
    ]:
        actual = fit_ols("y ~ as.numeric(v)", DATA.assign(v=column))
        assert actual.tolist() == pytest.approx(fit_ols(f"y ~ {equivalent}").tolist())


@pytest.mark.parametrize("name", ["T", "pi"])
def test_column_takes_precedence_over_a_constant(name):
    data, formula = DATA.rename(columns={"z": name}), f"y ~ I(x * {name}) + poly(k, 1, raw=T)"
    expected = fit_ols("y ~ I(x * z) + k").tolist()
    assert fit_ols(formula, data).tolist() == pytest.approx(expected)
    statistic = bw.estimate_statistic(f"mean(x * {name})", data, methods="t")
    assert statistic.table["estimate"].item() == pytest.approx((DATA["x"] * DATA["z"]).mean())
    study = bw.Study(lambda rng: data, ["ols"], formula=formula, truth={f"I(x * {name})": 0})
    assert study.run(2, workers=1).estimates["estimate"].tolist() == pytest.approx(expected * 2)


@pytest.mark.parametrize(
    ("term", "counts"),
    [
        ("log(w)", "w (8)"),
        ("ifelse(k == 4, NA, k)", f"ifelse(k == 4, NA, k) ({sum(DATA['k'] == 4)})"),
    ],
)
def test_note_names_the_cause_of_dropped_rows(term, counts):
    assert f"values in {counts}:" in bw.regress(f"y ~ {term}", DATA, methods="ols").notes[0]


@pytest.mark.parametrize(
    ("term", "has_note"),
    [("log(v)", True), ("ifelse(v == 99, NA, v)", False), ("na_if(v, 99)", False)],
)
def test_code_that_the_formula_tests_for_is_not_suspected(term, has_note):
    result = bw.regress(f"y ~ {term}", DATA.assign(v=DATA["w"].fillna(99)), methods="ols")
    assert any("code for a missing value" in note for note in result.notes) == has_note


def test_effect_that_creates_an_unobserved_level_is_refused():
    with pytest.raises(bw.InputError, match="a level that the data lack"):
        fit_ols("y ~ paste(g, h)", DATA.query("g != 'a' or h != 'u'"), effect="h")


def test_note_names_a_margin_that_the_coding_assumes():
    result = bw.regress("y ~ x:z + x:h", DATA, methods="ols")
    assert result.table["term"].tolist() == ["Intercept", "x:z", "x:h[T.v]"]
    assert any("add x to the formula" in note for note in result.notes)


@pytest.mark.parametrize("term", ["scale(x)", "poly(x, 2)", "ns(x, 3)", "cut(scale(x), 3)"])
def test_scale_and_bases_use_the_rows_that_remain(term):
    expected = fit_ols(f"y ~ {term} + w", DATA.dropna(subset="w"))
    assert fit_ols(f"y ~ {term} + w").to_dict() == pytest.approx(expected.to_dict())


def test_statistic_and_grouping_factor_drop_the_rows_where_a_term_is_missing():
    data = DATA[DATA["k"] < 4]
    statistic = bw.estimate_statistic("mean(ifelse(k %in% 1:3, x, NA))", DATA, methods="t")
    assert statistic.table["estimate"].item() == pytest.approx(data["x"].mean())
    actual = fit_ols("y ~ x | factor(k, levels=1:3)")["x"]
    assert actual == pytest.approx(fit_ols("y ~ x + C(k)", data)["x"])


def test_every_column_function_has_a_term():
    names = {name.removeprefix("np.").removeprefix("numpy.") for name in COLUMN_FUNCTIONS}
    assert [name for name in names if f"{name}(" not in " ".join(COLUMN_TERMS)] == []


@pytest.mark.parametrize("term", COLUMN_TERMS)
def test_frequency_weights_equal_expanded_rows(term):
    data = DATA.assign(n=DATA["k"] - 1)
    expected = fit_ols(f"y ~ {term} + w", data.loc[data.index.repeat(data["n"])])
    actual = fit_ols(f"y ~ {term} + w", data, weights="n", weight_type="frequency")
    assert actual.to_dict() == pytest.approx(expected.to_dict())


@pytest.mark.parametrize(
    ("terms", "equivalent", "column"),
    [
        ("I((x - min(x)) / diff(range(x))) * z", "x * z", "x"),
        ("I(x - quantile(x, 0.2)) * z", "x * z", "x"),
        ("ns(x, 1) * z", "x * z", "x"),
        ("ns(x, knots=5) * h", "cr(x, knots=[5], constraints='center') * h", "x"),
        ("I(b - mean(b)) * z", "b * z", "b"),
        ("rank(b) * z", "b * z", "b"),
        ("cut(b, 2) * z", "b * z", "b"),
        ("factor(b, labels=c('no', 'yes')) * z", "b * z", "b"),
        ("as.numeric(factor(h)) * z", "h * z", "h"),
        ("interaction(g, h)", "g * h", "g"),
        ("paste(g, h)", "g * h", "g"),
    ],
)
def test_effect_keeps_the_fitted_state(terms, equivalent, column):
    expected = fit_ols(f"y ~ {equivalent}", effect=column).to_dict()
    assert fit_ols(f"y ~ {terms}", effect=column).to_dict() == pytest.approx(expected)


def test_effect_of_a_column_with_replaced_missing_values_is_refused():
    with pytest.raises(bw.InputError, match="missing in 8 of the rows"):
        fit_ols("y ~ coalesce(w, 0)", effect="w")


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("log(z)", r"row \d+: log\(z\) is not finite, since z is -"),
        ("I(log(z) > 0)", "is not finite, since z is -"),
        ("cut(sqrt(z), 2)", "is not finite, since z is -"),
        ("ifelse(k == 4, NA, log(z))", "is not finite, since k is 2 and z is -"),
        ("scale(log(z))", "is not finite, since z is -"),
        ("I(x * 1e200):I(z * 1e200)", "too large"),
        ("s(x)", r'function "s". For a spline, use ns'),
        ("lag(x)", "order of the rows"),
        ("cut(x, 3, size=2)", r'argument "size" of cut\(x, breaks, labels, include.lowest'),
        ("ifelse(x > 1, 2)", r"ifelse\(test, yes, no\) needs no"),
        ("poly(x, z, degree=2)", "takes one column"),
        ("poly(k, 4)", "more than 4 distinct values"),
        ("I(x[1])", "Indexing"),
        ("log(d$x)", r"without \$"),
        ("I(x > 1 && z > 1)", "Use &"),
        ("I(k == c(1, 2))", "use %in%"),
        ("I(x - max(x, 0))", r"use pmax\(\)"),
        ("I(g > 'a')", "labels have no order"),
        ("I(g %in% c('A', 'B'))", 'unknown level "A"'),
        ("as.numeric(g)", '"a" is not a number'),
        ("C(k, levels=1:3)", 'level "4" is in the data but not in levels'),
        ("z + x > 5", r"Put the condition in I\(\)"),
        ("1 / x", r"put arithmetic in I\(\)"),
        ("(x - 1)^2", r"write I\("),
    ],
)
def test_unsupported_term_is_refused_by_name(terms, message):
    with pytest.raises(bw.InputError, match=message):
        fit_ols(f"y ~ {terms}")


def test_power_with_255_terms_matches_the_full_product():
    rng = np.random.default_rng(0)
    data = {name: rng.normal(size=600) for name in "yabcdefgh"}
    actual = fit_ols(f"y ~ ({' + '.join('abcdefgh')})^7", data)
    x = np.column_stack([np.prod([data[k] for k in t.split(":")], 0) for t in actual.index[1:]])
    assert len(actual) == 255
    assert actual.tolist() == pytest.approx(np.linalg.lstsq(np.insert(x, 0, 1, 1), data["y"])[0])


@pytest.mark.parametrize(
    "terms",
    [
        ".^99999999999",
        "*".join("abcdefghijkl"),
        ":".join(f"C({name} > 0)" for name in "abcdefghijkl"),
        "bs(a, df=50):ns(b, df=50):cr(c, df=50)",
        "cut(a, 40):cut(b, 40)",
        "poly(a, 1e9)",
        "I(a %in% 1:1e9)",
        "interaction(a, b)",
    ],
)
def test_oversized_formula_is_refused_before_allocation(terms):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(20_000, 13)), columns=[*"yabcdefghijkl"])
    fit_ols("y ~ ns(a, 2) + C(b > 0)", data[:50])  # the imports are not measured
    tracemalloc.start()
    try:
        with pytest.raises(bw.InputError, match="limit"):
            fit_ols(f"y ~ {terms}", data)
        assert tracemalloc.get_traced_memory()[1] < 3 * data.to_numpy().nbytes
    finally:
        tracemalloc.stop()
