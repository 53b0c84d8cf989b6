"""The rows that Qualtrics and SurveyMonkey write between the header and the responses."""

from collections.abc import Sequence

from bothways.tables.number_formats import detect_numbers

type Row = Sequence[str]

_QUALTRICS_LABELS = {"responseid", "response id", "start date", "startdate"}
_SURVEYMONKEY_LABELS = {"response", "open-ended response"}
_SURVEYMONKEY_NAMES = {"respondent id", "respondentid", "respondent_id"}


def count_survey_header_rows(header: Row, rows: Sequence[Row]) -> int:
    """Return how many of the `rows` under `header` are further header rows of a survey export."""
    for index, row in enumerate(rows[:2]):
        if any(cell.startswith(('{"ImportId"', "{'ImportId'")) for cell in row):
            return index + 1
    if len(rows) < 2:
        return 0
    cells = [cell.strip().casefold() for cell in rows[0]]
    columns = [[row[i].strip() for row in rows[1:] if i < len(row)] for i in range(len(cells))]
    # A marker is absent from the responses below it.
    markers = {cell for cell, raw, column in zip(cells, rows[0], columns) if raw not in column}
    has_no_respondent = any(
        name.strip().casefold() in _SURVEYMONKEY_NAMES and not cell and all(column)
        for name, cell, column in zip(header, cells, columns)
    )
    has_subheadings = "" in cells and bool(markers & _SURVEYMONKEY_LABELS)
    has_marker = has_subheadings or bool(markers & _QUALTRICS_LABELS)
    return int(
        (has_no_respondent and (has_subheadings or "" in header))
        or (has_marker and not detect_numbers(cells).any())
    )
