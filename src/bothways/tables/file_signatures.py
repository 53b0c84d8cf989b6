"""Compressed and unsupported files, as identified by their first bytes."""

import bz2
import gzip
import lzma
import re
import zipfile
from typing import IO, Any

from bothways.core.errors import InputError

_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_UNSUPPORTED_FORMATS = {
    rb"RD[XAB][23]\n|X\n\x00\x00\x00[\x02\x03]": "an R data file. Save it with write.csv()",
    rb"ARROW1|FEA1": "a Feather file. Save it as Parquet",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive. Extract the data file",
    rb"(?s).{40}ASCII SPSS PORT FILE": "an SPSS portable file. Save it as .sav",
    rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|table|\?xml)\b": "HTML or XML. Save it as CSV or .xlsx",
    # One line of JSON above a table is metadata.
    rb'\s*(\[\s*\{|\{\s*\n\s*"|\{"[^\n]*+\s*+(\Z|\{))': "JSON. Save it as CSV",
}


def open_text_stream(stream: IO[bytes], source_name: str) -> IO[bytes]:
    """Return `stream`, decompressed if needed. Raise InputError for an unsupported format."""
    prefix = _read_prefix(stream)
    for pattern, open_compressed in _DECOMPRESSORS.items():
        if re.match(pattern, prefix):
            stream = open_compressed(stream)
    prefix = _read_prefix(stream)
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, prefix):
            raise InputError(f"{source_name} cannot be read: it is {description}.")
    return stream


def reject_plain_archive(stream: IO[bytes], source_name: str) -> None:
    """Raise InputError for a ZIP archive that is not a workbook."""
    try:
        with zipfile.ZipFile(stream) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        return
    if not any(name.endswith(".xml") for name in names):
        raise InputError(
            f"{source_name} cannot be read: it is a ZIP archive. Extract the data file."
        )


def _read_prefix(stream: IO[bytes]) -> bytes:
    prefix = stream.read(2**16)
    stream.seek(0)
    return prefix
