"""Removal of long empty ranges from workbooks, since calamine allocates a sheet's bounding box."""

import io
import re
import zipfile
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate, pairwise
from typing import IO

from bothways.core import checks
from bothways.core.errors import InputError

_MAX_ROW_GAP = 200  # the row numbers in messages are exact above the first longer gap
_MAX_COLUMN_GAP = 20
_MAX_SPARSE_CELLS = 10**6  # a smaller bounding box is not worth compacting
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})(\d{1,9})"[^>]*(?<!/)>')
_REFERENCE = re.compile(rb'(?:(?<=\br=")|(?<=\bref=")|(?<=\d:))([A-Z]{1,3})(\d{1,9})(?=[":])')
_REFERRING_TAG = re.compile(rb"<(?:\w+:)?(?:c|mergeCell|dimension) [^>]*>")
_ODS_EMPTY_ROWS = re.compile(
    rb'(<table:table-row [^>]*?number-rows-repeated=")\d{4,}'
    rb'(?="[^>]*/>|"[^>]*>(?:\s*<table:table-cell(?![^>]*value)[^>]*/>)*\s*</table:table-row>'
    rb"\s*<table:table-row)"
)


def compact_workbook(stream: IO[bytes]) -> IO[bytes]:
    """Return the workbook with each long run of empty rows or columns shortened."""
    if zipfile.is_zipfile(stream):
        archive = zipfile.ZipFile(stream)
        size = sum(member.file_size for member in archive.infolist())
        checks.validate_integer("the workbook's unzipped size", size, 0, checks.MAX_WORKBOOK_BYTES)
        replacements = {
            name: xml
            for name in archive.namelist()
            if re.fullmatch(r"xl/worksheets/[^/]+\.xml|content\.xml", name)
            and (xml := _compact_member(name, archive.read(name)))
        }
        if replacements:
            with zipfile.ZipFile(stream := io.BytesIO(), "w") as copy:
                for name in archive.namelist():
                    copy.writestr(name, replacements.get(name) or archive.read(name))
    stream.seek(0)
    return stream


def _compact_member(name: str, xml: bytes) -> bytes | None:
    """Return the compacted `xml` of the archive's member `name`, or None if it needs no change."""
    if name == "content.xml":
        xml, count = _ODS_EMPTY_ROWS.subn(rb"\g<1>%d" % _MAX_ROW_GAP, xml)
        return xml if count else None
    if _has_small_references(xml):
        return None
    letters, digits = set[bytes](), set[bytes]()
    for offset in range(0, len(xml), 2**24):  # overlapping blocks bound the list of matches
        if matches := _FILLED_CELL.findall(xml, offset, offset + 2**24 + 2**10):
            for references, found in zip((letters, digits), zip(*matches)):
                references.update(found)
    columns, rows = list(map(_parse_column, letters)), list(map(int, digits))
    if not rows or max(rows) * max(columns) <= max(_MAX_SPARSE_CELLS, len(xml) // 8):
        return None
    map_column, map_row = _build_map(columns, _MAX_COLUMN_GAP), _build_map(rows, _MAX_ROW_GAP)
    if (area := map_column(max(columns)) * map_row(max(rows))) > checks.MAX_SHEET_CELLS:
        raise InputError(
            f"a sheet spans {area:,} cells, which is above the limit of "
            f"{checks.MAX_SHEET_CELLS:,}. Delete the cells outside its table, or save it as CSV."
        )

    def map_reference(match: re.Match[bytes]) -> bytes:
        column, row = map_column(_parse_column(match[1])), map_row(int(match[2]))
        return b"%b%d" % (_format_column(column), row)

    return _REFERRING_TAG.sub(lambda tag: _REFERENCE.sub(map_reference, tag[0]), xml)


def _has_small_references(xml: bytes) -> bool:
    """Fast path: return whether the lengths of the cells' references bound the sheet's area."""
    if not (last := _FILLED_CELL.findall(xml, max(len(xml) - 2**16, 0))[-1:]):
        return False
    letter_count, digit_count = map(len, last[0])
    area = _parse_column(b"Z" * letter_count) * 10**digit_count
    longer = rb'r="[A-Z](?:[A-Z]{%d}|[A-Z]*\d{%d})' % (letter_count, digit_count + 1)
    is_small = area <= min(max(_MAX_SPARSE_CELLS, len(xml)), checks.MAX_SHEET_CELLS)
    return is_small and not re.search(longer, xml)


def _build_map(filled: Iterable[int], max_gap: int) -> Callable[[int], int]:
    """Return the non-decreasing map that limits each gap between `filled` indices to `max_gap`."""
    old = [0, *sorted(filled)]
    new = [0, *accumulate(min(high - low, max_gap) for low, high in pairwise(old))]

    def map_index(index: int) -> int:
        position = bisect_right(old, index) - 1
        return new[position] + min(index - old[position], max_gap - 1)

    return map_index


def _parse_column(letters: bytes) -> int:
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters)))


def _format_column(number: int) -> bytes:
    return _format_column((number - 1) // 26) + bytes([65 + (number - 1) % 26]) if number else b""
