"""The options that commands share, and the parsers of their values."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter, Token

from bothways.core.errors import InputError


def parse_integer(_: type, tokens: Sequence[Token]) -> int:
    """Accept 1000, 1000.0 and 1e3. Refuse a fraction, which the default converter would round."""
    text = tokens[0].value
    with suppress(ValueError):
        if math.isfinite(float(text)) and (value := Decimal(text)) == value.to_integral_value():
            return int(value)
    raise InputError(f'expected an integer, got "{text}".')


INTEGER = Parameter(converter=parse_integer)
RepeatedOption = Annotated[list[str] | None, Parameter(negative_iterable=())]
Flag = Annotated[bool, Parameter(negative=())]
InputPath = Annotated[str, Parameter(allow_leading_hyphen=True)]


@Parameter(name="*", group=Group("Output", sort_key=2))
@dataclass(kw_only=True)
class OutputOptions:
    """
    Parameters
    ----------
    format
        csv and json write the table at full precision, and nothing else.
    plot
        Save a figure as PNG, SVG or PDF.
    kind
        The kind of figure; by default the most useful one. An analysis has intervals,
        distributions, prior, evidence and residuals.
    report
        Save a self-contained HTML report.
    title
        The report's title.
    """

    format: Literal["table", "csv", "json", "markdown", "latex"] = "table"
    plot: Path | None = None
    kind: str | None = None
    report: Path | None = None
    title: str | None = None


@Parameter(name="*", group=Group("Measures and tables", sort_key=1))
@dataclass(kw_only=True)
class TableOptions:
    """
    Parameters
    ----------
    measure
        Measures, separated by commas, or one of your own, as in "selected=p_value < 0.01". May be
        repeated. A figure shows the first.
    filter
        Use only the estimates that meet a condition, such as "std_error < 100".
    rows
        The table's rows: grid keys, term, method or measure, separated by commas.
    columns
        The table's columns; by default the measures and methods.
    terms
        The terms to show, separated by commas.
    methods
        The methods to show, separated by commas.
    where
        The cells to show, as in n=20,50. May be repeated.
    percent
        Show rates as percentages.
    digits
        Decimal places; by default down to the first digit of the Monte Carlo SEs.
    mcse
        Show the Monte Carlo SEs, and the replicate counts where they vary.
    complete
        Use only the replicates that all methods finished.
    """

    measure: Annotated[RepeatedOption, Parameter(name=["--measure", "--measures"])] = None
    filter: str | None = None
    rows: RepeatedOption = None
    columns: RepeatedOption = None
    terms: RepeatedOption = None
    methods: RepeatedOption = None
    where: RepeatedOption = None
    percent: Flag = False
    digits: Annotated[int | None, INTEGER] = None
    mcse: bool = True
    complete: Flag = False


@Parameter(name="*", group=Group("Analysis", sort_key=1))
@dataclass(kw_only=True)
class AnalysisOptions:
    """
    Parameters
    ----------
    methods
        Method names, separated by commas.
    level
        The level of the intervals.
    alternative
        less or greater gives one-sided bounds.
    claim
        A claim to judge, such as "x > 0" or "p < 0.1". May be repeated.
    stress
        Also measure each method's coverage on this design.
    show
        Write this table in place of the main one. evidence has the Bayes factors.
    """

    methods: Annotated[RepeatedOption, Parameter(name=["--methods", "--method"])] = None
    level: float = 0.95
    alternative: Literal["two-sided", "less", "greater"] = "two-sided"
    claim: Annotated[
        RepeatedOption, Parameter(name=["--claim", "--claims"], allow_leading_hyphen=True)
    ] = None
    stress: Flag = False
    show: Literal[
        "table",
        "verdict",
        "claims",
        "tests",
        "evidence",
        "sensitivity",
        "stress",
        "variance_components",
    ] = "table"

    def build_keywords(self) -> dict[str, Any]:
        """Return the keyword arguments that every analysis function takes."""
        return {
            "level": self.level,
            "alternative": self.alternative,
            "methods": split_names(self.methods),
            "claims": self.claim,
        }


@Parameter(name="*", group=Group("Reading a file", sort_key=3))
@dataclass(kw_only=True)
class ReaderOptions:
    """
    Parameters
    ----------
    sheet
        The workbook's sheet; by default the first with the required columns.
    encoding
        The text encoding, if it is not UTF-8, UTF-16 or Windows-1252.
    decimal
        The decimal mark, if the file's numbers are ambiguous.
    missing
        Codes for a missing value, as age=99,-9, or as -99 for all columns. May be repeated.
    skip_rows
        Rows to leave out, numbered as in a spreadsheet, such as 2,3 or 14-17 or 14-.
    """

    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    missing: Annotated[RepeatedOption, Parameter(allow_leading_hyphen=True)] = None
    skip_rows: RepeatedOption = None

    def build_keywords(self) -> dict[str, Any]:
        """Return the keyword arguments of every function that reads a file."""
        missing: dict[str | None, list[str]] = {}
        for text in self.missing or ():
            name, has_name, codes = text.rpartition("=")
            key = name.strip() if has_name else None
            missing.setdefault(key, []).extend(split_names([codes]) or ())
        return vars(self) | {"missing": missing, "skip_rows": split_names(self.skip_rows)}


def split_names(values: list[str] | None) -> list[str] | None:
    """Flatten a repeated option whose values are comma-separated lists."""
    return values and [name.strip() for name in ",".join(values).split(",") if name.strip()]


def parse_numbers(text: str, lengths: tuple[int, ...], example: str) -> tuple[float, ...]:
    """Parse comma-separated numbers, whose count must be one of `lengths`."""
    with suppress(ValueError):
        values = tuple(float(part.replace("−", "-")) for part in text.strip("() ").split(","))
        if len(values) in lengths:
            return values
    raise InputError(f'cannot parse "{text}". Write it as in {example}.')


def parse_number_or_name(text: str | None) -> Any:
    try:
        return text and float(text)
    except ValueError:
        return text
