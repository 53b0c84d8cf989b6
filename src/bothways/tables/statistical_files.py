"""Stata, SPSS and SAS files, with their labels. Their declared missing codes become NaN."""

import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
lazy import pyreadstat

from bothways.core import checks
from bothways.core.errors import InputError
from bothways.tables.column_types import validate_row_count
from bothways.tables.reader_options import ReaderOptions
from bothways.tables.sheets import resolve_column_names
from bothways.tables.table import Table

_SAS_SIGNATURE = bytes(12) + bytes.fromhex("c2ea8160b31411cf")
# Before format 117, a Stata file starts with the format number, the byte order and the file type.
_STATA_SIGNATURES = (
    b"<stata_dta>",
    *(bytes([version, order, 1]) for version in range(102, 116) for order in (1, 2)),
)


def select_statistical_reader(prefix: bytes, path: Path) -> Callable[..., Any] | None:
    """Return pyreadstat's reader for the file at `path` that starts with `prefix`, if any."""
    if prefix.startswith(_STATA_SIGNATURES):
        return pyreadstat.read_dta
    if prefix.startswith((b"$FL2@(#)", b"$FL3@(#)")):
        return pyreadstat.read_sav
    if prefix.startswith(b"HEADER RECORD*******LIB"):
        return pyreadstat.read_xport
    if prefix.startswith(_SAS_SIGNATURE):  # SAS keeps value labels in a separate catalog
        catalogs = (path.parent / f"{stem}.sas7bcat" for stem in (path.stem, "formats"))
        return partial(_read_sas, next(filter(Path.is_file, catalogs), None))
    return None


def read_statistical_file(
    read_file: Callable[..., Any],
    stream: IO[bytes],
    source_name: str,
    required_columns: Sequence[str],
    options: ReaderOptions,
) -> Table:
    """Read `required_columns`. The others are read on first use, since pyreadstat is slow."""
    # Latin-1 decodes any bytes, so that a label of an unused column cannot fail this read.
    encoding = options.encoding or "latin1"
    metadata = _call_reader(read_file, stream, source_name, metadataonly=True, encoding=encoding)[1]
    validate_row_count(max(metadata.number_rows or 0, 0), metadata.number_columns)
    stream.seek(0)
    read_columns = partial(_read_columns, read_file, stream.read(), source_name, options)
    names = resolve_column_names(metadata.column_names, required_columns)
    stored_names = [k for k, name in zip(metadata.column_names, names) if name in required_columns]
    if not stored_names or not "".join(names).isascii() or len(set(names)) < len(names):
        return read_columns(None, required_columns)
    table = read_columns(stored_names, required_columns)
    return replace(
        table,
        frame=table.frame.reindex(columns=names),
        deferred_columns=[name for name in names if name not in required_columns],
        read_columns=read_columns,
    )


def _read_columns(
    read_file: Callable[..., Any],
    content: bytes,
    source_name: str,
    options: ReaderOptions,
    stored_names: list[str] | None,
    required_columns: Sequence[str] = (),
) -> Table:
    # A transport file does not declare its number of rows.
    limit = checks.MAX_ROWS + 1 if read_file is pyreadstat.read_xport else 0
    keywords = {"usecols": stored_names, "encoding": options.encoding, "row_limit": limit}
    frame, metadata = _call_reader(read_file, io.BytesIO(content), source_name, **keywords)
    float32_names = [k for k, kind in metadata.readstat_variable_types.items() if kind == "float"]
    frame = frame.astype({k: np.float32 for k in float32_names if frame[k].dtype.kind == "f"})
    names = dict(zip(frame.columns, resolve_column_names(frame.columns, required_columns)))
    return Table(
        frame.rename(columns=names).set_axis(pd.RangeIndex(1, len(frame) + 1)),
        source_name,
        options,
        required_columns,
        variable_labels={names[k]: text for k, text in metadata.column_names_to_labels.items()},
        value_labels={names[k]: labels for k, labels in metadata.variable_value_labels.items()},
    )


def _call_reader(
    read_file: Callable[..., Any], stream: IO[bytes], source_name: str, **keywords: Any
) -> Any:
    errors = (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, OverflowError)
    try:
        return read_file(stream, **keywords)
    except errors as error:
        raise InputError(
            f"{source_name} is damaged, or needs another --encoding: {str(error).rstrip('.')}."
        ) from None


def _read_sas(catalog_path: Path | None, stream: io.BytesIO, **options: Any) -> Any:
    frame, metadata = pyreadstat.read_sas7bdat(stream, **options)
    if catalog_path:
        formats = pyreadstat.read_sas7bcat(catalog_path, options["encoding"])[1].value_labels
        metadata.variable_value_labels = {
            name: formats[key] for name, key in metadata.variable_to_label.items() if key in formats
        }
    return frame, metadata
