"""Each variant of a file gives the result of the clean data, or an error that names the cause."""

import bz2
import gzip
import lzma
import re

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import bothways as bw

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "y": (RNG.normal(size=24) * 2000).round(2),
        "dose": RNG.integers(500, 9000, 24),
        "site": ["Zürich", "None", "Genève"] * 8,
        "remark": "fine",
    }
)
CLEAN_CSV = FRAME.to_csv(index=False, lineterminator="\n")
SEMICOLON_CSV = FRAME.to_csv(index=False, sep=";", decimal=",", lineterminator="\n")


def fit_ols(path, formula="y ~ dose + site", **options):
    return bw.regress(formula, path, methods="ols", **options).table


def write_file(tmp_path, content):
    path = tmp_path / "data.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def format_grouped_csv(thousands, decimal, sep):
    def format_number(value):
        return f"{value:,}".translate({ord(","): thousands, ord("."): decimal})

    return FRAME.assign(
        y=FRAME["y"].map(format_number), dose=FRAME["dose"].map(format_number)
    ).to_csv(index=False, sep=sep)


VARIANTS = {
    **{f"separator {sep!r}": CLEAN_CSV.replace(",", sep) for sep in (";", "\t", "|", ", ", "   ")},
    **{
        encoding: CLEAN_CSV.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")
    },
    "decimal commas": SEMICOLON_CSV,
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "English thousands": format_grouped_csv(",", ".", ","),
    "German thousands": format_grouped_csv(".", ",", ";"),
    "French thousands": format_grouped_csv("\u202f", ",", ";"),
    "title": "The effect of dose on y\n\nmade, today\n" + CLEAN_CSV,
    "Excel's hint": "sep=;\n" + SEMICOLON_CSV,
    "header case": CLEAN_CSV.replace("y,dose,site", " Y , DOSE,Site "),
    "blank rows": CLEAN_CSV.replace("fine\n", "fine\n\n,,,\n", 3) + "\n  \n",
    "footnote": CLEAN_CSV + "\nSource: the lab\n",
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "typographic minus": CLEAN_CSV.replace("-", "−"),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "line break in a cell": CLEAN_CSV.replace("fine", '"two\nlines, here"', 1),
    "trailing separator": CLEAN_CSV.replace("fine\n", "fine,\n"),
    "short rows": CLEAN_CSV.replace(",fine", "", 2),
    "row numbers": FRAME.to_csv(),
    "R's write.table": FRAME.set_axis(range(1, 25)).to_csv(sep=" ", index_label=False, quoting=2),
    "padded levels": CLEAN_CSV.replace("None", " None ", 2),
    "bzip2": bz2.compress(CLEAN_CSV.encode()),
    "xz": lzma.compress(CLEAN_CSV.encode()),
    "JSON metadata above the header": '{"version": 1}\n' + CLEAN_CSV,
    "gzip": gzip.compress(CLEAN_CSV.encode()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_file_variant_matches_clean_data(name, tmp_path):
    path = write_file(tmp_path, VARIANTS[name])
    assert_frame_equal(fit_ols(path), fit_ols(FRAME))
    assert fit_ols(path, "y ~ . - remark")["estimate"].tolist() == pytest.approx(
        fit_ols(FRAME)["estimate"].tolist()
    )


def test_commas_in_a_single_column_are_decimal_marks(tmp_path):
    assert fit_ols(write_file(tmp_path, "y\n1,5\n2,25\n\n4\n"), "y ~ 1")["estimate"][
        0
    ] == pytest.approx(7.75 / 3)


def replace_cell(column, value, row=12):
    frame = FRAME.astype(object)
    frame.loc[row, column] = value
    return frame.to_csv(index=False)


INVALID_FILES = {
    'column "dose", row 14: "about 3" is not a number': replace_cell("dose", "about 3"),
    'column "y", row 14: "1,5" does not use the decimal mark': replace_cell("y", "1,5"),
    'column "y", row 14: "12,34.5" is not a number': replace_cell("y", "12,34.5"),
    'column "y", row 14: "inf" is not finite': replace_cell("y", "inf"),
    'column "site", row 14: "zürich" differs from "Zürich" only by case': replace_cell(
        "site", "zürich"
    ),
    'column "site", row 26: "Total" marks a row of totals': CLEAN_CSV + "1,2,Total,\n",
    "is the total of the rows above": CLEAN_CSV + f"{FRAME['y'].sum()},{FRAME['dose'].sum()},,\n",
    'the column "dose" more than once': CLEAN_CSV.replace("remark", "dose"),
    'column "dose", row 2: "2024-01-01" is a date': FRAME.assign(
        dose=pd.date_range("2024", periods=24)
    ).to_csv(index=False),
    'column "dose", row 2: "1 mg" is not a number': FRAME.assign(
        dose=[f"{i + 1} mg" for i in range(24)]
    ).to_csv(index=False),
    '"1.234" is ambiguous': "y;dose;site\n1.234;5;a\n987;6;b\n2.500;8;a\n12;1;b\n",
    "row 14: ": replace_cell("y", "1@5").replace("@", ","),
    "is opened and not closed": replace_cell("site", "@open").replace("@", '"'),
    'Did you mean "dosis"': CLEAN_CSV.replace("dose", "dosis"),
    "no rows": "y,dose,site\n",
    "is empty": "",
    "is not a CSV": bytes(range(256)) * 9,
    "is damaged": lzma.compress(b"y")[:20] + bytes(40),
    "it is JSON": FRAME.to_json(orient="records"),
    "it is HTML": FRAME.to_html(),
    "it is an R data file": gzip.compress(b"X\n\0\0\0\3\0\4\5\0"),
    "damaged": b"PAR1 and no more",
    "workbook": b"PK\x03\x04 and no more",
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_file_raises_error_with_cause(message, tmp_path):
    with pytest.raises(bw.InputError, match=re.escape(message)):
        fit_ols(write_file(tmp_path, INVALID_FILES[message]))


@pytest.mark.parametrize(("suffix", "message"), [("zip", "ZIP archive"), ("tar.gz", "tar archive")])
def test_archive_is_refused_by_name(suffix, message, tmp_path):
    FRAME.to_csv(path := tmp_path / f"data.csv.{suffix}")
    with pytest.raises(bw.InputError, match=message):
        fit_ols(path)


@pytest.mark.parametrize(
    ("formula", "family", "package"),
    [
        ("y ~ s(dose)", "gaussian", "mgcv"),
        ("y ~ dose", "tobit", "AER"),
        ("y ~ dose", "zinb", "statsmodels"),
    ],
)
def test_unsupported_model_names_a_package(formula, family, package):
    with pytest.raises(bw.InputError, match=package):
        bw.regress(formula, FRAME, family=family)


def test_options_resolve_ambiguous_decimal_encoding_and_levels(tmp_path):
    path = write_file(tmp_path, "y;g\n1.234;a\n987;A\n2.500;a\n13;A\n".encode("cp500"))
    table = fit_ols(path, "y ~ C(g, levels=['a', 'A'])", decimal=",", encoding="cp500")
    assert table["estimate"].tolist() == pytest.approx([1867, 500 - 1867])


@pytest.mark.parametrize("suffix", ["xlsx", "ods"])
def test_workbook_is_searched_for_required_columns(suffix, tmp_path):
    path = tmp_path / f"data.{suffix}"
    mixed_types = FRAME.assign(
        dose=FRAME["dose"].astype(object).where(FRAME.index > 3, FRAME["dose"].astype(str))
    )
    with pd.ExcelWriter(path, engine={"xlsx": "openpyxl", "ods": "odf"}[suffix]) as writer:
        pd.DataFrame({"About": ["notes"]}).to_excel(writer, sheet_name="Read me")
        mixed_types.rename(columns=str.upper).to_excel(
            writer, sheet_name="Data", startrow=3, startcol=2, index=False
        )
        FRAME.head(12).to_excel(writer, sheet_name="Pilot", index=False)
    assert_frame_equal(fit_ols(path), fit_ols(FRAME))
    assert_frame_equal(fit_ols(path, sheet="Pilot"), fit_ols(FRAME.head(12)))
    assert '"Pilot"' in bw.regress("y ~ dose", path, methods="ols").notes[0]
    with pytest.raises(bw.InputError, match='Did you mean "Pilot"'):
        fit_ols(path, sheet="pilots")


def test_parquet_and_stata_files_are_read(tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet")
    FRAME.to_stata(tmp_path / "new.dta", version=118)
    FRAME.to_stata(tmp_path / "old.dta", version=114)
    for path in tmp_path.iterdir():
        assert_frame_equal(fit_ols(path), fit_ols(FRAME))


def test_missing_file_error_suggests_a_similar_name(tmp_path):
    with pytest.raises(bw.InputError, match=r'does not exist. Did you mean "data\.csv"'):
        fit_ols(write_file(tmp_path, CLEAN_CSV).with_name("dta.csv"))


@pytest.mark.parametrize("version", [114, 117, 118, 119])
def test_stata_column_is_a_factor_only_if_every_value_is_labelled(version, tmp_path):
    frame = FRAME[["y"]].assign(
        score=np.arange(24) % 5, arm=np.arange(24) % 2, duplicated=np.arange(24) % 3
    )
    labels = {
        "score": {0: "none", 99: "refused"},
        "arm": {0: "placebo", 1: "drug"},
        "duplicated": {0: "no", 1: "no", 2: "yes"},
    }
    frame.to_stata(tmp_path / "a.dta", write_index=False, value_labels=labels, version=version)
    result = bw.regress("y ~ score + arm", tmp_path / "a.dta", methods="ols")
    assert result.table["term"].tolist() == ["Intercept", "score", "arm[T.drug]"]
    assert 'score is read as numbers, with 0 for "none".' in result.notes


ROWS_WITH_SUBTOTAL = "a,1,5\nb,2,7\nc,4,6\n{},7,6\nd,3,1\ne,5,2\nf,1,4\ng,2,4\nh,8,3\n"


@pytest.mark.parametrize(
    "rows",
    [
        ROWS_WITH_SUBTOTAL.format("Subtotal"),
        ROWS_WITH_SUBTOTAL.format("Total") + "Total,19,2.8\n",
        ROWS_WITH_SUBTOTAL.format("East total") + "West total,19,2.8\n",
        *(
            ROWS_WITH_SUBTOTAL.format("z") + f"{footer},21,9\n"
            for footer in ("Total (n=9)", "All", "Median")
        ),
    ],
)
def test_subtotals_and_summaries_are_rejected(rows, tmp_path):
    with pytest.raises(bw.InputError, match="marks a row of totals"):
        bw.regress("y ~ x", write_file(tmp_path, f"id,y,x\n{rows}"), methods="ols")


@pytest.mark.parametrize(
    ("label", "footer"),
    [("Total", ""), ("#9", ""), ("#9", "Source: a survey"), ("Subtotal", "# by Smith, 2020, p. 3")],
)
def test_observations_that_resemble_totals_or_comments_are_kept(label, footer, tmp_path):
    path = write_file(tmp_path, f"id,y,x\n{ROWS_WITH_SUBTOTAL.format(label)}{label},3,3\n{footer}")
    table = bw.regress("y ~ 1", path, methods="ols").table
    assert table["estimate"][0] == pytest.approx(3.6)


def test_summary_words_in_inner_rows_are_levels(tmp_path):
    text = "y,x,op\n3,1,part\n2,2,part\n4,3,total knee\n9,4,part\n1,5,All\n5,6,part\n"
    assert len(bw.regress("y ~ x", write_file(tmp_path, text), methods="ols").table) == 2
