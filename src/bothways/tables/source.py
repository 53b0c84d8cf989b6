"""The entry point for input data: a path, standard input, a data frame or a mapping of arrays."""

import lzma
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
lazy from pyarrow.parquet import ParquetFile

from bothways.core import checks
from bothways.core.errors import InputError, build_unknown_name_error, format_suggestion
from bothways.tables.column_types import convert_arrow_table, convert_to_frame, validate_row_count
from bothways.tables.file_signatures import open_text_stream
from bothways.tables.numeric_csv import count_bytes
from bothways.tables.reader_options import ReaderOptions
from bothways.tables.sheets import (
    HEADER_SEARCH_ROWS,
    drop_skipped_rows,
    resolve_column_names,
)
from bothways.tables.table import Table
lazy from bothways.tables.delimited import read_delimited
lazy from bothways.tables.statistical_files import read_statistical_file, select_statistical_reader
lazy from bothways.tables.workbook import read_workbook

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # ZIP and OLE containers
_BLOCK_BYTES = 2**27
_READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    lzma.LZMAError,
    zlib.error,
    pa.ArrowException,
)


def open_table(data: Any, required_columns: Sequence[str], **keywords: Any) -> Table:
    """Return the table in `data` that has `required_columns`. The path "-" is standard input.

    `keywords` are the parameters of `ReaderOptions`.
    """
    options = ReaderOptions(**keywords)
    if isinstance(data, str | PathLike):
        names = [name for name in options.missing if name is not None]
        spellings = dict(zip(names, resolve_column_names(names, required_columns)))
        options.missing = {name and spellings[name]: k for name, k in options.missing.items()}
        table = _read_file(data, required_columns, options)
    else:
        options.reject_options("a data frame", "sheet", "encoding", "skip_rows")
        table = Table(convert_to_frame(data), options=options, required_columns=required_columns)
    if len(table) > checks.MAX_ROWS:
        validate_row_count(len(table))
    for name in required_columns:
        table.get_raw_column(name)  # raises InputError if the column is absent or duplicated
    for key in options.missing:
        if key is not None and key not in table.column_names:
            choices = filter(None, table.column_names)
            raise build_unknown_name_error("column in missing", key, choices)
    if not len(table):
        raise InputError(f"{table.source_name} has no rows.")
    return table


def read_bytes(path: str | PathLike[str]) -> bytes:
    """Return the content of the file at `path`, or of standard input if `path` is "-"."""
    with _open_file(path) as stream:
        return stream.read()


@contextmanager
def _open_file(path: str | PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a seekable stream. Standard input and pipes are spooled to a temporary file."""
    file = Path(path).expanduser()
    try:
        with ExitStack() as stack:
            stream: IO[bytes] = (
                sys.stdin.buffer if path == "-" else stack.enter_context(file.open("rb"))
            )
            if path == "-" or not stream.seekable():
                spool = stack.enter_context(tempfile.SpooledTemporaryFile(_BLOCK_BYTES))
                while block := stream.read(2**20):
                    _validate_byte_count(spool.tell() + spool.write(block))
                spool.seek(0)
                stream = spool
            yield stream
    except FileNotFoundError:
        hint = format_suggestion(file.name, (sibling.name for sibling in file.parent.glob("*")))
        raise InputError(f'the file "{path}" does not exist.{hint}') from None
    except OSError as error:
        raise InputError(f'cannot read the file "{path}": {error.strerror or error}.') from None


def _read_file(
    path: str | PathLike[str], required_columns: Sequence[str], options: ReaderOptions
) -> Table:
    """Select the reader by the file's signature, not by its extension."""
    source_name = "standard input" if path == "-" else f'"{path}"'
    with _open_file(path) as stream:
        prefix = stream.read(32)
        stream.seek(0)
        if prefix.startswith(_WORKBOOK_SIGNATURES):
            options.reject_options(f"the workbook {source_name}", "encoding")
            return read_workbook(stream, source_name, required_columns, options)
        options.reject_options(f"{source_name}, which is not a workbook", "sheet")
        if read_file := select_statistical_reader(prefix, Path(path).expanduser()):
            table = read_statistical_file(read_file, stream, source_name, required_columns, options)
            return drop_skipped_rows(table)
        try:
            if prefix.startswith(b"PAR1"):
                options.reject_options(f"the Parquet file {source_name}", "encoding")
                frame = _read_parquet(stream, required_columns)
                return drop_skipped_rows(Table(frame, source_name, options, required_columns))
            content, line_count = _read_text(open_text_stream(stream, source_name))
        except _READ_ERRORS as error:
            if isinstance(error, MemoryError | InputError):
                raise
            raise InputError(f"{source_name} is damaged: {error}") from None
    return read_delimited(content, line_count, source_name, required_columns, options)


def _read_parquet(stream: IO[bytes], required_columns: Sequence[str]) -> pd.DataFrame:
    file = ParquetFile(stream)
    validate_row_count(file.metadata.num_rows, file.metadata.num_columns)
    frame = convert_arrow_table(file.read())
    frame = frame.set_axis(resolve_column_names(frame.columns, required_columns), axis=1)
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _read_text(stream: Any) -> tuple[bytes, int]:
    """Return the content and its number of lines. Only one block is kept until both are checked."""
    block = content = stream.read(_BLOCK_BYTES)
    line_count = 0
    while block:
        line_count += count_bytes(block, "\n" if b"\n" in content else "\r")
        if line_count > checks.MAX_ROWS + HEADER_SEARCH_ROWS:
            raise InputError(f"the number of rows is above the limit of {checks.MAX_ROWS:,}.")
        _validate_byte_count(stream.tell())
        block = stream.read(_BLOCK_BYTES)
    if stream.tell() > len(content):
        stream.seek(0)
        content = stream.read()
    return content, line_count


def _validate_byte_count(byte_count: int) -> None:
    if byte_count > checks.MAX_FILE_BYTES:
        raise InputError(f"the text is above the limit of {checks.MAX_FILE_BYTES:,} bytes.")
