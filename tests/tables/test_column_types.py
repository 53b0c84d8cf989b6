"""Types, identifiers, labels and missing codes reach the model as the source states them."""

import pickle
import re
import unicodedata
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pyreadstat
import pytest
from pandas.testing import assert_frame_equal

import bothways as bw
from bothways.cli import main
from bothways.tables.source import open_table

Y = np.random.default_rng(0).normal(size=24).round(2)
X = np.arange(24) % 8 + 10


def fit_ols(formula, data, **options):
    return bw.regress(formula, data, methods="ols", **options)


def get_slope(data, formula="y ~ x", **options):
    return fit_ols(formula, data, **options).table["estimate"].iloc[-1]


def write_csv(tmp_path, sep=",", **columns):
    pd.DataFrame({"y": Y, **columns}).to_csv(path := tmp_path / "data.csv", index=False, sep=sep)
    return path


def test_text_in_a_data_frame_is_a_factor():
    result = fit_ols("y ~ x", {"y": np.r_[Y, Y + 1], "x": [f"{i % 16}.5" for i in range(48)]})
    assert len(result.table) == 16
    assert "x is stored as text" in result.notes[0]


@pytest.mark.parametrize(
    "labels", [["1.1", "1.10"], ["007", "7"], ["1e3", "1000"], [str(10**19 + i) for i in (1, 2)]]
)
def test_identifiers_in_text_stay_distinct(labels, tmp_path):
    table = open_table(write_csv(tmp_path, id=labels * 12), ["id"])
    assert table.parse_labels("id").tolist() == labels * 12


def test_large_integers_with_a_null_keep_every_digit(tmp_path):
    identifiers = [10**18 + 1, 10**18 + 2, None]
    arrow_table = pa.table({"id": identifiers})
    pyarrow.parquet.write_table(arrow_table, tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text(f"id,y\n{identifiers[0]},1\n{identifiers[1]},2\n,3\n")
    decimals = pa.table({"id": pa.array(identifiers, pa.decimal128(20, 0))})
    records = [{"id": value} for value in identifiers]
    for source in (arrow_table, decimals, {"id": identifiers}, records, *tmp_path.iterdir()):
        assert open_table(source, ["id"]).parse_labels("id").dropna().tolist() == identifiers[:2]


def test_arrow_decimals_are_numbers():
    table = pa.table({"y": Y, "x": [Decimal(int(value)) / 4 for value in X]})
    for source in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert get_slope(source) == pytest.approx(np.polyfit(X / 4, Y, 1)[0])


def test_unicode_forms_are_one_level(tmp_path):
    sites = [*(unicodedata.normalize(form, "Genève") for form in ("NFC", "NFD")), "Bern"] * 8
    for source in ({"y": Y, "site": sites}, write_csv(tmp_path, site=sites)):
        assert fit_ols("y ~ site", source).table["term"].tolist()[1:] == ["site[T.Genève]"]


def test_percentages_are_percentage_points(tmp_path):
    result = fit_ols("y ~ x", write_csv(tmp_path, x=["5%", "10 %"] * 12))
    assert result.table["estimate"][1] == pytest.approx(np.polyfit([5, 10] * 12, Y, 1)[0])
    assert "percentage points" in result.notes[0]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["5%", "0.1", "7%"] * 8, 'row 3: "0.1" is in a column where only some'),
        (["**", "**", "0.5", "**", "**", "0.7"] * 4, 'row 2: "**" is not a number'),
        *[
            ([form.format(index) for index in range(24)], "is not a number")
            for form in ("'{}.5", '="{}.5"', "{}.5D+01", "<={}")
        ],
        (["0x10", "3", "4"] * 8, '"0x10" is not a number'),
        (["$3,058", "$4,120"] * 12, '"$3,058" is ambiguous'),
        (["a", "b", "#REF!"] * 8, '"#REF!" is a spreadsheet'),
        (["a", "b", '"'] * 8, "is a ditto mark"),
    ],
)
def test_doubtful_cell_is_named(cells, message, tmp_path):
    with pytest.raises(bw.InputError, match=re.escape(message)):
        fit_ols("y ~ x", write_csv(tmp_path, ";", y=X, x=cells))


def test_workbook_keeps_numbers_and_refuses_errors(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "data.xlsx"
    for row in [("y", "x"), (1.125, 1), ("2,5", 2), (3.375, 4), ("#N/A", 5)]:
        book.active.append(row)
    book.save(path)
    assert get_slope(path) == pytest.approx(np.polyfit([1, 2, 4], [1.125, 2.5, 3.375], 1)[0])
    book.active["A5"] = "#DIV/0!"
    book.save(path)
    with pytest.raises(bw.InputError, match='row 5: "#DIV/0!" is not a number'):
        get_slope(path)


def test_na_is_a_level_when_it_is_asked_for(tmp_path):
    path = write_csv(tmp_path, g=["EU", "NA", "null"] * 8)
    result = fit_ols("y ~ g", path)
    assert result.table["term"].tolist() == ["Intercept", "g[T.null]"]
    assert any('"NA" is read as missing, in 8 rows' in note for note in result.notes)
    assert len(fit_ols("y ~ C(g, levels=['EU', 'NA', 'null'])", path).table) == 3
    assert len(fit_ols("y ~ g", path, missing={"g": []}).table) == 3


@pytest.mark.parametrize("label", ["Contrôle", "Москва", "東京"])
@pytest.mark.parametrize("stray_bytes", [b"caf\xe9", b"\x8d", b"\x96"])
def test_stray_byte_does_not_change_utf8_labels(label, stray_bytes, tmp_path):
    rows = "".join(f"{y},{g},@\n" for y, g in zip(Y, ["A", label] * 12))
    (path := tmp_path / "data.csv").write_bytes(
        f"y,g,note\n{rows}".encode().replace(b"@", stray_bytes, 1)
    )
    assert fit_ols("y ~ g", path).table["term"].tolist() == ["Intercept", f"g[T.{label}]"]


@pytest.mark.parametrize(
    "spellings",
    [
        ["CAFÉ".encode(), "CAFÉ".encode("cp1252")],
        ["CAFÉ".encode("cp1252"), "CAFÉ\u00a0".encode("cp1252")],
        ["CAFÉ\u200b".encode(), "\ufeffCAFÉ".encode()],
    ],
)
def test_encodings_and_invisible_characters_do_not_split_a_level(spellings, tmp_path):
    rows = [b"%f,%s\n" % pair for pair in zip(Y, [b"A", *spellings] * 8)]
    (path := tmp_path / "data.csv").write_bytes(b"y,g\n" + b"".join(rows))
    assert fit_ols("y ~ g", path).table["term"].tolist() == ["Intercept", "g[T.CAFÉ]"]


def test_undecodable_bytes_matter_only_in_a_used_column(tmp_path):
    path = write_csv(tmp_path, x=X, g=["a", "@"] * 12)
    path.write_bytes(path.read_bytes().replace(b"@", b"Fran\x8dais"))
    assert get_slope(path) == pytest.approx(np.polyfit(X, Y, 1)[0])
    with pytest.raises(bw.InputError, match="--encoding"):
        fit_ols("y ~ g", path)
    assert fit_ols("y ~ g", path, encoding="mac_roman").table["term"][1] == "g[T.a]"


CODED = np.r_[X[:-3], 99, -9, 99]
CLEAN_SLOPE = np.polyfit(X[:-3], Y[:-3], 1)[0]


@pytest.mark.parametrize("missing", [{"x": [99, -9]}, {"x": ("99", -9.0)}, [99, -9]])
def test_declared_codes_are_missing(missing, tmp_path):
    for source in ({"y": Y, "x": CODED}, write_csv(tmp_path, x=CODED.astype(float))):
        assert get_slope(source, missing=missing) == pytest.approx(CLEAN_SLOPE)
        assert len(fit_ols("y ~ C(x)", source, missing=missing).table) == 8
        mean = bw.estimate_statistic("mean(x)", source, methods="t", missing=missing)
        assert mean.table["estimate"][0] == pytest.approx(X[:-3].mean())


def test_undeclared_codes_get_a_note():
    assert 'missing={"x": [-9, 99]}' in fit_ols("y ~ x", {"y": Y, "x": CODED}).notes[0]
    assert not any("missing" in note for note in fit_ols("y ~ x", {"y": Y, "x": X + 82}).notes)


def test_command_takes_missing_codes_and_rows(tmp_path, capsys):
    path = write_csv(tmp_path, x=[*X[:-3], "refused", -9, 1000])
    options = ["--missing", "x=refused", "--missing", "-9", "--skip-rows", "25", "--format", "json"]
    assert main(["regress", str(path), "y ~ x", "--methods", "ols", *options]) == 0
    assert f"{CLEAN_SLOPE:.12f}"[:10] in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing": {"xx": 9}}, 'unknown column in missing "xx". Did you mean "x"'),
        ({"missing": [[9]]}, "missing takes numbers or text"),
        ({"skip_rows": 2}, "row numbers from 1, not a count"),
        ({"skip_rows": [0]}, "row numbers from 1, not a count"),
        ({"skip_rows": [26]}, "ends at row 25"),
        ({"encoding": "latin-99"}, 'unknown encoding "latin-99"'),
    ],
)
def test_invalid_option_is_refused(options, message, tmp_path):
    with pytest.raises(bw.InputError, match=re.escape(message)):
        get_slope(write_csv(tmp_path, x=X), **options)


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """The path of an SPSS file, and its data with NaN for the declared code."""
    frame = pd.DataFrame({"y": Y, "x": [*X[:-1], 99], "job": [0, 1] * 12, "rank": [1, 2, 5] * 8})
    pyreadstat.write_sav(
        frame,
        path := tmp_path_factory.mktemp("survey") / "data.sav",
        column_labels={"x": "Years of school"},
        variable_value_labels={"job": {0: "no", 1: "yes"}, "rank": {1: "low", 2: "mid", 5: "high"}},
        missing_ranges={"x": [99]},
    )
    return path, frame.replace({"x": {99: np.nan}})


@pytest.mark.parametrize(
    ("formula", "equivalent"),
    [
        ("job ~ x", None),
        ("y ~ I(job == 1)", None),
        ("y ~ log(rank) + I(job)", None),
        ("y ~ I(rank > 1)", None),
        ("y ~ C(rank, ref=2)", None),
        ("y ~ C(rank, ref='mid')", "y ~ C(rank, ref=2)"),
        ("y ~ rank", "y ~ C(rank)"),
        ("y ~ I(job == 'yes' & rank > 1)", "y ~ I(job == 1 & rank > 1)"),
    ],
)
def test_labelled_column_serves_as_labels_or_as_codes(formula, equivalent, survey):
    actual, expected = fit_ols(formula, survey[0]), fit_ols(equivalent or formula, survey[1])
    assert_frame_equal(actual.table.drop(columns="term"), expected.table.drop(columns="term"))


def test_labels_are_shown_and_can_be_declared_missing(survey):
    result = fit_ols("y ~ x + rank", survey[0], missing={"rank": "mid"})
    assert result.table["term"].tolist() == ["Intercept", "x", "rank[T.high]"]
    assert 'x is "Years of school"' in str(result).replace("\n  ", " ")
    mean = bw.estimate_statistic("mean(rank)", survey[0], by="job", methods="t").table
    assert mean["term"].tolist() == ["no", "yes", "yes vs no"]
    assert mean["estimate"][0] == pytest.approx(8 / 3)


def test_dot_and_functions_read_every_column_of_a_statistical_file(survey):
    result = pickle.loads(pickle.dumps(fit_ols("y ~ .", survey[0], skip_rows=[2])))
    expected = fit_ols("y ~ x + job + rank", survey[0], skip_rows=[2])
    assert_frame_equal(result.table, expected.table)
    assert result.notes == expected.notes
    options = {"by": "job", "methods": "pairs", "draws": 19}
    means = bw.estimate_statistic(lambda rows: rows["rank"].mean(), survey[0], **options)
    assert means.table["estimate"][0] == pytest.approx(8 / 3)


@pytest.mark.parametrize("version", [114, 118])
def test_undecodable_stata_text_matters_only_in_a_used_column(version, tmp_path):
    frame, path = pd.DataFrame({"y": Y, "x": X, "g": ["a", "@@@@"] * 12}), tmp_path / "data.dta"
    frame.to_stata(path, version=version, variable_labels={"g": "@@@@"})
    path.write_bytes(path.read_bytes().replace(b"@@@@", b"b\x8d\xe9c"))
    assert "x" in str(result := fit_ols("y ~ x", path))
    assert result.table["estimate"][1] == pytest.approx(np.polyfit(X, Y, 1)[0])
    with pytest.raises(bw.InputError, match="--encoding"):
        fit_ols("y ~ g", path)
