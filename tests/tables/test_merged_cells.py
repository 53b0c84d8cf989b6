"""A value that is merged down a column belongs to each of its rows."""

import numpy as np
import pandas as pd
import pytest
from odf.opendocument import OpenDocumentSpreadsheet
from odf.table import CoveredTableCell, Table, TableCell, TableHeaderRows, TableRow
from odf.text import P
from pandas.testing import assert_frame_equal

import bothways as bw


def fit_ols(data, **options):
    return bw.regress("y ~ group", data, methods="ols", **options).table


@pytest.mark.parametrize(("suffix", "engine"), [("xlsx", "openpyxl"), ("ods", "odf")])
def test_merged_index_written_by_pandas_is_expanded(suffix, engine, tmp_path):
    rng = np.random.default_rng(0)
    frames = {
        name: pd.DataFrame({"group": list(groups), "id": range(9), "y": rng.normal(size=9)})
        for name, groups in {"First": "aaabbcddd", "Second": "abbbbccdd"}.items()
    }
    path = tmp_path / f"data.{suffix}"
    with pd.ExcelWriter(path, engine=engine) as writer:
        for name, frame in frames.items():
            frame.set_index(["group", "id"]).to_excel(writer, sheet_name=name, startrow=2)
    for name, frame in frames.items():
        assert_frame_equal(fit_ols(path, sheet=name), fit_ols(frame))


def test_ods_merges_are_located_after_repeated_rows_and_columns(tmp_path):
    def create_cell(value, **attributes):
        cell = TableCell(valuetype="string", **attributes)
        cell.addElement(P(text=str(value)))
        return cell

    def create_row(*cells):
        row = TableRow()
        for cell in (TableCell(numbercolumnsrepeated=2), *cells):
            row.addElement(cell)
        return row

    blank_rows, header = TableRow(numberrowsrepeated=3), TableHeaderRows()
    blank_rows.addElement(TableCell())
    header.addElement(create_row(create_cell("group"), create_cell("y")))
    sheet = Table(name="Data")
    for element in (
        blank_rows,
        header,
        create_row(create_cell("a", numberrowsspanned=2), create_cell(1)),
        create_row(CoveredTableCell(), create_cell(2)),
        create_row(TableCell(), create_cell(50)),
        create_row(create_cell("b", numberrowsspanned=2), create_cell(4)),
        create_row(CoveredTableCell(), create_cell(7)),
    ):
        sheet.addElement(element)
    document = OpenDocumentSpreadsheet()
    document.spreadsheet.addElement(sheet)
    document.save(tmp_path / "data.ods")
    assert fit_ols(tmp_path / "data.ods")["estimate"].tolist() == pytest.approx([1.5, 4])
