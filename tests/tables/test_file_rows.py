"""Header rows, summary rows and limits: which rows of a file are data."""

import gzip
import re

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from odf.opendocument import OpenDocumentSpreadsheet
from odf.table import Table, TableCell, TableRow
from odf.text import P

import bothways as bw
from bothways.core import checks
from bothways.tables.source import open_table

FRAME = pd.DataFrame(
    {
        "id": [f"p{index}" for index in range(12)],
        "y": [63, 64, 57, 58, 71, 74, 71, 75, 68, 79, 71, 62],
        "x": [1.76, 1.61, 1.52, 1.51, 1.83, 1.87, 1.74, 1.79, 1.72, 1.87, 1.83, 1.5],
    }
)
HEADER, BODY = FRAME.to_csv(index=False, lineterminator="\n").split("\n", 1)


def read_rows(tmp_path, text, columns=("y", "x"), **options):
    (path := tmp_path / "data.csv").write_text(text, encoding="utf-8")
    return open_table(path, columns, **options)


def assert_clean_rows(table):
    for name in ("y", "x"):
        assert table.parse_numbers(name).tolist() == FRAME[name].tolist()


QUALTRICS = 'Response ID,"Your\nweight?",Height\n'
IMPORT_IDS = ",".join(['"{""ImportId"":""QID1""}"'] * 3) + "\n"
EXPORTS = {
    "Qualtrics": f"{HEADER}\n{QUALTRICS}{IMPORT_IDS}{BODY}",
    "Qualtrics with two rows": f"{HEADER}\n{QUALTRICS}{BODY}",
    "SurveyMonkey": f"{HEADER}\n,Open-Ended Response,Response\n{BODY}",
    "SurveyMonkey matrix": f"Respondent ID,Your measures,\n,y,x\n{BODY}",
    "REDCap": "\ufeffrecord_id,y,x,redcap_repeat_instance,arm___1\n" + BODY.replace("\n", ",,0\n"),
    "write.table": '"id" "y" "x"\n'
    + "".join(f'"{3 * i + 1}" "a \\"b c\\"" {y} {x}\n' for i, _, y, x in FRAME.itertuples()),
    "describe": f"{HEADER}\n{BODY}" + FRAME.describe().round(2).to_csv(header=False),
    "stale footer after a blank row": f"{HEADER}\n{BODY}\nMean,66.1,1.6\nSD,7,0.2\nMax,79,1.8\n",
    "total and a source": f"{HEADER}\n{BODY}Total (n=12),813,20.55\nSource: the lab\n",
    "average": f"{HEADER}\n{BODY}Average,67.8,1.71\n",
    "line break in the first column": f"{HEADER}\n" + BODY.replace("p3", '"two\nlines"'),
    "unescaped quotes in a multi-line cell": f"{HEADER},note\n"
    + BODY.replace("\n", ',"one\nsaid "two" times"\n'),
    "methods named mean": f"{HEADER}\n" + re.sub(r"p\d", "ols", re.sub(r"p1\d", "mean", BODY)),
    "a person named Max": f"{HEADER}\n{BODY.replace('p11', 'Max')}",
    "one rating of Average": HEADER
    + "\n"
    + re.sub(r"p\d+", "Good", BODY.replace("p11", "Average")),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_only_observations_are_data(name, tmp_path):
    assert_clean_rows(read_rows(tmp_path, EXPORTS[name]))


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (f"{HEADER}\n{BODY}Mean,60,1.2\n", "14"),
        (f"{HEADER}\n{BODY}Mean,64.5,1.68\nMean,71,1.74\n", "14-15"),
        (f"{HEADER}\n{BODY}Keskiarvo,67.75,1.7125\nHajonta,7.1,0.14\n", "14-15"),
        (f"{HEADER}\nTotal,813,20.55\n{BODY}", "2"),
        (f"{HEADER}\n,kg,m\n{BODY}", "2"),
        (f"{HEADER}\n{BODY}{HEADER}\n", "14"),
        (f"{HEADER}\n{BODY}made by a, b, c, d and e\n", "14"),
    ],
)
def test_doubtful_row_is_refused_with_the_option_that_skips_it(text, rows, tmp_path):
    with pytest.raises(bw.InputError, match=f'skip_rows="{rows}"'):
        assert_clean_rows(read_rows(tmp_path, text))
    assert_clean_rows(read_rows(tmp_path, text, skip_rows=rows))


def test_skipped_rows_are_not_searched_for_the_header(tmp_path):
    text = f"y,x\n1,2\n\n{HEADER}\n{BODY}"
    assert_clean_rows(read_rows(tmp_path, text, skip_rows=range(1, 3)))


@pytest.mark.parametrize(
    "text", ['"y"\n"1" 173\n"4" 172\n', "y\n1 173\n2 172\n", "y\na\t173\nb\t172\n"]
)
def test_row_names_of_a_single_column_are_not_thousands(text, tmp_path):
    assert read_rows(tmp_path, text, ["y"]).parse_numbers("y").tolist() == [173, 172]


def test_labels_before_empty_cells_are_not_footnotes(tmp_path):
    table = read_rows(tmp_path, "y,comment\nyes,fine\nno,\nnot sure,\n", ["y"])
    assert table.parse_labels("y").tolist() == ["yes", "no", "not sure"]


@pytest.mark.parametrize("row", ['{},{},"\n', '",{},{}\n', '{},",{}\n'])
def test_ditto_marks_do_not_join_rows(row, tmp_path):
    rows = [row.format(y, x) for y, x in zip(FRAME["y"], FRAME["x"])]
    text = row.format("y", "x").replace('"', "note") + rows[0].replace('"', "a") + "".join(rows)
    table = read_rows(tmp_path, text)
    assert table.parse_numbers("y").tolist() == [FRAME["y"][0], *FRAME["y"]]
    with pytest.raises(bw.InputError, match=r"row 3: .* is a ditto mark"):
        table.parse_labels("note")


@pytest.mark.parametrize("seed", range(24))
def test_unclosed_quotes_in_unused_columns_do_not_change_rows(seed, tmp_path):
    rng = np.random.default_rng(seed)
    cells = ["a", "b", '"c, d"', '"two\nlines"', '"' if seed % 2 else '"open']
    frame = FRAME.astype(str).assign(id=rng.choice(cells, 12), note=rng.choice(cells[::4], 12))
    frame.loc[frame["id"].str.contains("\n"), "note"] = "a"
    frame = frame[rng.permutation(frame.columns)]
    text = "".join(",".join(row) + "\n" for row in [frame.columns, *frame.to_numpy()])
    assert_clean_rows(read_rows(tmp_path, text))


def test_unclosed_quote_in_a_used_column_is_refused(tmp_path):
    table = read_rows(tmp_path, f"{HEADER}\n" + BODY.replace("p11", '"p11'))
    assert_clean_rows(table)
    with pytest.raises(bw.InputError, match=r"row 13: .* not closed"):
        table.parse_labels("id")


def test_unclosed_quote_above_the_field_size_limit_is_text(tmp_path):
    assert len(read_rows(tmp_path, f'{HEADER}\n"{BODY * 1000}')) == 12_000


def test_valid_quoted_cell_that_contains_rows_is_refused(tmp_path):
    with pytest.raises(bw.InputError, match="row 3: a quote"):
        read_rows(tmp_path, 'y,x,note\n1,2,a\n3,4,"b\n5,6,c\n7,8,d"\n')


def test_stray_cell_in_a_workbook_is_not_allocated(tmp_path):
    book = openpyxl.Workbook()
    for row in [list(FRAME), *FRAME.to_numpy().tolist()]:
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.active["XFD1048576"] = " "
    book.save(tmp_path / "data.xlsx")
    assert_clean_rows(table := open_table(tmp_path / "data.xlsx", ["y", "x"]))
    assert table.frame["id"][3] == "p0"


def test_stray_cell_in_an_ods_file_is_not_allocated(tmp_path):
    sheet, document = Table(name="Data"), OpenDocumentSpreadsheet()
    for values in [list(FRAME), *FRAME.to_numpy().tolist(), None, [None, " "]]:
        sheet.addElement(row := TableRow(numberrowsrepeated=1 if values else 10**6))
        for value in values or [None]:
            cell = TableCell(valuetype="string") if value else TableCell(numbercolumnsrepeated=999)
            if value:
                cell.addElement(P(text=str(value)))
            row.addElement(cell)
    document.spreadsheet.addElement(sheet)
    document.save(tmp_path / "data.ods")
    assert_clean_rows(open_table(tmp_path / "data.ods", ["y", "x"]))


@pytest.mark.parametrize("suffix", ["csv", "gz", "parquet", "dta", "xpt"])
def test_too_many_rows_are_refused(suffix, tmp_path, monkeypatch):
    frame, path = pd.DataFrame({"y": np.arange(500.0)}), tmp_path / f"data.{suffix}"
    writers = {"parquet": frame.to_parquet, "dta": frame.to_stata}
    writers["xpt"] = lambda path: pyreadstat.write_xport(frame, path)
    writers.get(suffix, frame.to_csv)(path)
    monkeypatch.setattr(checks, "MAX_ROWS", 100)
    with pytest.raises(bw.InputError, match="above the limit of 100"):
        open_table(path, ["y"])


def test_oversized_text_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "data.gz").write_bytes(gzip.compress(b"y\n" + b"1" * 2000))
    monkeypatch.setattr(checks, "MAX_FILE_BYTES", 1000)
    with pytest.raises(bw.InputError, match="above the limit of 1,000 bytes"):
        open_table(path, ["y"])
