"""Public exception types, and formatting functions for messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import SupportsFloat


class InputError(ValueError):
    """An argument or input file is invalid. The message names the value and the correction."""


class DegenerateDataError(InputError):
    """Valid values that cannot be analysed. In a study, only that replicate fails."""


class RunError(RuntimeError):
    """A study stopped for a reason other than invalid input. Stored results are kept."""


def format_list(items: Iterable[object], max_items: int = 20) -> str:
    """Join `items` with commas and "and", truncating after `max_items`.

    >>> format_list("abc"), format_list(range(9), max_items=2)
    ('a, b and c', '0, 1 and 7 more')
    """
    words = [str(item) for item in items]
    if len(words) > max_items:
        words[max_items:] = [f"{len(words) - max_items:,} more"]
    return " and ".join([", ".join(words[:-1]), words[-1]] if len(words) > 2 else words)


def format_count(count: SupportsFloat, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`: "1 row", "2,000 rows"."""
    return f"{float(count):,.0f} {noun}{'' if count == 1 else 's'}"


def format_suggestion(name: object, options: Iterable[str]) -> str:
    """Return a "Did you mean" sentence for the closest of `options`, or "" if none is close."""
    options_by_casefold = {option.casefold(): option for option in options}
    matches = get_close_matches(str(name).casefold(), options_by_casefold, n=1)
    return f' Did you mean "{options_by_casefold[matches[0]]}"?' if matches else ""


def build_unknown_name_error(category: str, name: object, options: Iterable[object]) -> InputError:
    """Return an InputError for a `name` that is not among `options`."""
    names = [str(option) for option in options]
    choices = format_list(names) or "none"
    return InputError(
        f'unknown {category} "{name}".{format_suggestion(name, names)} The choices are {choices}.'
    )
