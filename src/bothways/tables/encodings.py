"""Conversion of a text file's bytes to UTF-8."""

import re
import sys
from contextlib import suppress
from typing import Any

import chardet

from bothways.core.errors import InputError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# In Windows-1252, a word that ends in É or ß before punctuation is also a valid UTF-8 sequence.
_AMBIGUOUS_SEQUENCE = re.compile(rb"[\xc9\xd3-\xdf](?<=[A-Za-z].)[\x85\x91-\x94\xa0\xab\xbb]")
_ESCAPED_BYTES = re.compile("[\udc80-\udcff]+")


def convert_to_utf8(content: bytes, source_name: str, encoding: str | None) -> tuple[bytes, str]:
    """Return the content, and the name of its encoding if that is only an assumption.

    An invalid byte becomes U+FFFD, which no cell in use may contain.
    """
    # Only the start of 7-bit content is informative: there, UTF-16 shows its zero bytes.
    window = content[: 2**16] if (is_ascii := content.isascii()) else content
    options: Any = {"include_encodings": _ENCODINGS, "compat_names": False}
    codec = encoding or chardet.detect(window, max_bytes=sys.maxsize, **options)["encoding"]
    if codec in ("utf-8", "cp1252") and is_ascii:
        return content, ""
    if codec in ("utf-8", "cp1252") and not encoding:
        return _convert_utf8_or_cp1252(content)
    if codec is None:
        if b"\0" not in content and not content.decode(errors="ignore").isascii():
            return content.decode(errors="replace").encode(), ""
        raise InputError(
            f"{source_name} is not a CSV, TSV, Excel, ODS, Parquet, Stata, SPSS or SAS file."
        )
    try:
        return content.decode(codec, "replace").encode(), ""
    except UnicodeError, LookupError:
        raise InputError(f'unknown encoding "{codec}". Give one such as cp1251 or gbk.') from None


def _convert_utf8_or_cp1252(content: bytes) -> tuple[bytes, str]:
    """Keep valid UTF-8 sequences, and decode all other bytes as Windows-1252."""
    with suppress(UnicodeDecodeError):
        content.decode()
        return content, ""
    if _AMBIGUOUS_SEQUENCE.sub(b"", content).decode(errors="ignore").isascii():
        return content.decode("cp1252", "replace").encode(), "Windows-1252"
    text = _ESCAPED_BYTES.sub(
        lambda match: match[0].encode(errors="surrogateescape").decode("cp1252", "replace"),
        content.decode(errors="surrogateescape"),
    )
    return text.encode(), "UTF-8 mixed with Windows-1252"
