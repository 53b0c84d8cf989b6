import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import generate_linear_data
from pandas.testing import assert_frame_equal

import bothways as bw


@pytest.fixture
def data():
    frame = generate_linear_data()
    return frame.assign(
        f=np.array(["b", "a", "None"])[frame["g"] % 3],
        big=np.arange(60) * 1000 + 5,
        **{"my x": frame["x"] ** 2, "Sepal.Length": frame["z"]},
    )


def fit_ols(formula, data, **options):
    return bw.regress(formula, data, methods="ols", **options).table.set_index("term")["estimate"]


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ 1",
        "y ~ x * f",
        "y ~ 0 + f + x:z",
        "y ~ f / x - 1",
        "y ~ (x + z + f)**2",
        "y ~ C(g)",
        "y ~ C(f, Treatment('b'))",
        "y ~ C(f, contr.treatment(base='a'))",
        "y ~ C(f, Sum)",
        "np.log(z) ~ I(x**2) + {x + 1}",
        "y ~ poly(x, 2) + scale(z)",
        "y ~ bs(x, df=4)",
        "y ~ bs(x, df=5, include_intercept=True)",
        "y ~ cr(x, df=4, constraints='center') + cc(z, df=3, constraints='center')",
        "y ~ `my x` + log(`my x`)",
        "y ~ I(x > 0)",
        "y ~ Q('my x') + center(x)",
        "y ~ C(f, levels=['b', 'a', 'None'])",
    ],
)
def test_terms_and_columns_match_formulaic(formula, data):
    y, x = formulaic.model_matrix(formula, data)
    expected = np.linalg.lstsq(np.asarray(x, float), np.asarray(y)[:, 0])[0]
    assert fit_ols(formula, data).to_dict() == pytest.approx(dict(zip(x.columns, expected)))


@pytest.mark.parametrize(
    ("formula", "equivalent"),
    [
        ("y ~ x + I(x^2)", "y ~ x + `my x`"),
        ("y ~ log(Sepal.Length) + sqrt(z)", "y ~ np.log(z) + I(z**0.5)"),
        ("y ~ relevel(factor(f), ref = 'b')", "y ~ C(f, Treatment(reference='b'))"),
        ("y ~ as.factor(g)", "y ~ C(g)"),
        ("y ~ I(big**5)", "y ~ I((big * 1.0)**5)"),
        ("y ~ . - g - event - f - big - `my x` - Sepal.Length", "y ~ x + z"),
        ("y - x ~ ifelse(f == 'a', 1, 0)", "I(y - x) ~ I(f == 'a')"),
    ],
)
def test_r_syntax_matches_equivalent_formula(formula, equivalent, data):
    assert sorted(fit_ols(formula, data)) == pytest.approx(sorted(fit_ols(equivalent, data)))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + x^2", r"write I\(x\^2\)"),
        ("y ~ log(g)", r"row \d+: log\(g\) is not finite, since g is 0"),
        ("y ~ xx", 'Did you mean "x"'),
        ("y ~ lg(x)", 'Did you mean "log"'),
        ("y ~ log(f)", "holds labels"),
        ("y ~ C(f, Treatment('c'))", 'unknown level "c"'),
        ("y ~ C(big)", "whether it is an ID"),
        ("y ~ x + (x | g)", "random slopes are out of scope"),
        ("y ~ x + (1 | g) + (1 | z)", "several random intercepts"),
        ("y ~ x + (1 | g/z)", "Nested or crossed"),
        ("y ~ 1 | g | x ~ z", "instrumental variables"),
        ("y ~ g + [x ~ z]", "instrumental variables"),
        ("y ~ g + (x ~ z)", "instrumental variables"),
        ("y ~ x + strata(g)", "R's survey package"),
        ("y ~ x | g * f", r"Join absorbed factors with \+"),
        ("y ~ x | y", "both sides"),
        ("y ~ x + (1 | y)", "both sides"),
        ("Surv(y, z) ~ x", "survival models"),
        ("y ~ x:offset(z)", "a term of its own"),
        ("y ~ my x", "unknown column"),
        ("y ~ x +", "not valid"),
        ("y ~ I(x", "never closed"),
        ("y x", "needs one ~"),
        ("y ~ y + x", "both sides"),
        ("y ~ 0", "no terms"),
        ("f ~ x", "holds labels"),
        ("y ~ .^30", "cannot estimate 384 coefficients"),
        ("y ~ I(9**9**9**9)", "one value for each row"),
    ],
)
def test_invalid_formula_raises_error_with_cause(formula, message, data):
    with pytest.raises(bw.InputError, match=message):
        fit_ols(formula, data)


def test_formulas_and_column_names_execute_no_code(data, tmp_path):
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w')"
    for part in (
        code,
        f"I({code})",
        f"{{{code}}}",
        "I(x.__class__)",
        "I([a for a in x])",
        "I((lambda: x)())",
        "np.load('a')",
        "marker",
    ):
        with pytest.raises(bw.InputError):
            fit_ols(f"y ~ {part}", data)
    names = [code, f"`+{code}+`", "{x}", "1 2"]
    assert (
        list(
            fit_ols(
                "y ~ .",
                pd.DataFrame(data[["y", "x", "z", "g", "big"]].to_numpy(), columns=["y", *names]),
            ).index[1:]
        )
        == names
    )
    assert not marker.exists()


def test_pandas_polars_arrow_and_dicts_give_the_same_result(data):
    polars, arrow = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    data.loc[3, "x"] = data.loc[5, "f"] = None
    frames = [
        polars.from_pandas(data),
        arrow.table(data),
        data.to_dict("list"),
        data.convert_dtypes(),
    ]
    frames.append(frames[0].with_columns(polars.col("f").cast(polars.Categorical)))
    tables = [
        bw.regress("y ~ x + f", frame, cluster="g", draws=99, rng=0).table
        for frame in (data, *frames)
    ]
    for table in tables[1:]:
        assert_frame_equal(table, tables[0])


def test_binary_response_accepts_numbers_booleans_or_labels(data):
    for response, description in [
        (data["event"] == 1, "= 1"),
        (data["event"] + 1, "= 2"),
        (data["event"].map({0: "no", 1: "yes"}), '= "yes"'),
    ]:
        result = bw.regress("r ~ x", data.assign(r=response), family="binomial", methods="mle")
        assert_frame_equal(
            result.table, bw.regress("event ~ x", data, family="binomial", methods="mle").table
        )
        assert f"r {description}" in str(result)
        assert "odds ratio" in str(result)


@pytest.mark.parametrize(
    "terms", ["x:flag", "x:I(flag)", "flag / x", "0 + flag", "x * flag", "x:I(z > 2)"]
)
def test_boolean_is_coded_as_in_statsmodels(data, terms, tmp_path):
    data = data.assign(flag=data["g"] % 2 == 0, z=data["z"].rank() / 15)
    data.to_csv(tmp_path / "data.csv", index=False)
    expected = smf.ols(f"y ~ {terms}", data).fit().params
    for source in (data, data.astype({"flag": object}), tmp_path / "data.csv"):
        assert sorted(fit_ols(f"y ~ {terms}", source)) == pytest.approx(sorted(expected))


@pytest.mark.parametrize(
    ("terms", "equivalent"),
    [
        ("I(x - 1 > 0 & g)", "I((x > 1) * (g != 0))"),
        ("I(x > 0 & g < 5 | g == 7)", "I(sign((x > 0) * (g < 5) + (g == 7)))"),
        ("I((x > 0) & (g < 5))", "I((x > 0) * (g < 5))"),
        ("x %in% f", "x:f"),
        ("exp(x > 0)", "exp(1 * (x > 0))"),
        ("scale(x, scale=FALSE)", "center(x)"),
        ("scale(x, 1, 2)", "I((x - 1) / 2)"),
    ],
)
def test_operators_follow_r_semantics(data, terms, equivalent):
    assert fit_ols(f"y ~ {terms}", data).tolist() == pytest.approx(
        fit_ols(f"y ~ {equivalent}", data).tolist()
    )


def test_claim_accepts_either_quote_style(data):
    term = 'C(f, Treatment("b"))'
    verdict = bw.regress(f"y ~ {term}", data, methods="ols", claims=f"{term}[T.a] < 0").verdict
    assert verdict["term"].tolist() == ["C(f, Treatment('b'))[T.a]"]


@pytest.mark.parametrize(
    ("family", "message"),
    [("cox", "lifelines"), ("Gamma", "statsmodels"), ("negbin", 'family="negative_binomial"')],
)
def test_unsupported_family_names_an_alternative(family, message):
    with pytest.raises(bw.InputError, match=message):
        bw.regress("y ~ x", {"y": [1, 3, 2], "x": [0, 1, 2]}, family=family)
