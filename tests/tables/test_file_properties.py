"""A result depends neither on unused columns nor on the format of the file."""

import csv
import gzip
import pickle

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from pandas.testing import assert_frame_equal

import bothways as bw
from bothways.tables import numeric_csv, sheets
from bothways.tables.source import open_table

ROW_COUNT = 20
FORMULAS = ["y ~ x + site", "y ~ x + C(plot)", "y ~ count + C(choices)", "x ~ 1", "y ~ I(x > 1.7)"]
UNUSED_CELLS = [
    ["1,4", "2,5", "3"],
    ["1.5", "2.25", "1.000"],
    ["1.234,5", "3.000"],
    ["", "NA", "."],
    [""],
    ["Good", "Poor", "Good", "Poor", "Average", "Max"],
    ["two\nlines", "12, High St, Leeds\nUK", 'a "quote"', '"', "5'11\""],
    ["a;b;c", "a|b", "a\tb", " padded ", "C:\\data\\"],
    ["#12", "#DIV/0!", "<5", "12%", "0x10"],
    ["Total hip", "Response", "y", "x", "Zürich", "北京"],
    ["2024-01-31", "01.2021", "12345678901234567890123"],
]


def generate_frame(rng):
    return pd.DataFrame(
        {
            "y": rng.normal(0, 2000, ROW_COUNT).round(rng.integers(3)),
            "x": (10 * rng.integers(150, 190, ROW_COUNT) + 1) / 1000,
            "count": rng.integers(1, 5000, ROW_COUNT),
            "site": rng.permutation(["Genève", "None", "New York", "a, b"] * 5),
            "plot": rng.permutation(["1.1", "1.10", "007", "7"] * 5),
            "choices": rng.permutation(["1,4", "2,5"] * 10),
        }
    )


def fit_ols(formula, source, **options):
    return bw.regress(formula, source, methods="ols", **options).table


@pytest.mark.parametrize("seed", range(20))
def test_unused_columns_never_change_the_result(seed, tmp_path):
    rng = np.random.default_rng(seed)
    frame, formula = generate_frame(rng), FORMULAS[seed % len(FORMULAS)]
    frame.loc[rng.integers(ROW_COUNT), "y"] = np.nan
    expected = fit_ols(formula, frame)
    for index in rng.choice(len(UNUSED_CELLS), rng.integers(5), replace=False):
        frame[f"unused {index}"] = rng.choice(UNUSED_CELLS[index], ROW_COUNT)
    names = [name for name in frame if name in formula or rng.random() < 0.7]
    sep, decimal = [(",", "."), (";", ","), ("\t", "."), ("|", ".")][rng.integers(4)]
    frame[rng.permutation(names)].to_csv(tmp_path / "a.csv", index=False, sep=sep, decimal=decimal)
    if len(names) > 1 or decimal == ".":  # 1,701 alone on each line is ambiguous
        assert_frame_equal(fit_ols(formula, tmp_path / "a.csv"), expected)


def write_gzip(frame, path):
    path.write_bytes(gzip.compress(frame.to_csv(index=False).encode()))


def write_r_table(frame, path):
    named = frame.set_axis([str(2 * index + 1) for index in frame.index])
    named.to_csv(path, sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC, na_rep="NA")


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path),
    "semicolons": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", encoding="cp1252"),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "gz": write_gzip,
    "txt": write_r_table,
    "xlsx": lambda frame, path: frame.to_excel(path, index=False, engine="openpyxl"),
    "ods": lambda frame, path: frame.to_excel(path, index=False, engine="odf"),
    "parquet": lambda frame, path: frame.astype({"x": "float32"}).to_parquet(path),
    "dta": lambda frame, path: frame.astype({"x": "float32"}).to_stata(path, version=118),
    "old.dta": lambda frame, path: frame.to_stata(path, version=114),
    "sav": pyreadstat.write_sav,
    "zsav": lambda frame, path: pyreadstat.write_sav(frame, path, compress=True),
    "xpt": pyreadstat.write_xport,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_gives_one_result(suffix, tmp_path):
    rng = np.random.default_rng(list(suffix.encode()))
    frame, path = generate_frame(rng), tmp_path / f"data.{suffix}"
    frame.loc[rng.integers(ROW_COUNT), "y"] = np.nan
    WRITERS[suffix](frame, path)
    formula = "y ~ x + I(x >= 1.701) + count + site + C(plot) + C(choices)"
    assert_frame_equal(fit_ols(formula, path), fit_ols(formula, frame), rtol=1e-9)


@pytest.mark.parametrize(
    ("last_row", "uses_fast_path"),
    [("1.5,NA,1.10,NA", True), ("1.5,2,1.1,", True), ("1.5,2", False), ("1.5,−2,1.1,a", False)],
)
def test_fast_path_for_large_files_changes_nothing(last_row, uses_fast_path, tmp_path, monkeypatch):
    rng, path = np.random.default_rng(0), tmp_path / "data.csv"
    plots, levels = ["1.1", "1.10", "9.9"], ["a", "b", "8"]
    rows = [
        f"{rng.normal()},{rng.normal():.2f},{rng.choice(plots)},{rng.choice(levels)}"
        for _ in range(sheets.HEADER_SEARCH_ROWS)
    ]
    path.write_text("\n".join(["y,x,plot,g", *rows, last_row]), encoding="utf-8")
    formula = "y ~ x + C(plot) + g"
    expected = bw.regress(formula, path, methods="ols", missing={"plot": 9.9, "g": 8})
    monkeypatch.setattr(numeric_csv, "_MIN_BYTES", 0)
    actual = bw.regress(formula, path, methods="ols", missing={"plot": 9.9, "g": 8})
    assert (open_table(path, ["y"]).read_text is not None) == uses_fast_path
    assert_frame_equal(actual.table, expected.table, check_exact=True)
    assert pickle.loads(pickle.dumps(actual)).notes == expected.notes
