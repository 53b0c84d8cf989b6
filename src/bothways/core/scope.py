"""Refuse the keywords of designs that are out of scope, and name a package that supports them."""

from collections.abc import Callable
from functools import wraps

from bothways.core.errors import InputError

_SURVEY_MESSAGE = (
    "survey strata, finite-population corrections and replicate weights are out of scope: use R's "
    "survey package. Primary sampling units are supported as cluster."
)
_UNSUPPORTED_KEYWORDS = frozendict(
    dict.fromkeys(["strata", "stratum", "fpc", "repweights", "replicate_weights"], _SURVEY_MESSAGE)
    | dict.fromkeys(
        ["iv", "instrument", "instruments"],
        "instrumental variables are out of scope: use pyfixest.",
    )
    | dict.fromkeys(
        ["random", "re_formula", "vc_formula"],
        "random slopes are out of scope: use lme4 or bambi. For a random intercept, add (1 | g) "
        "to the formula.",
    )
    | dict.fromkeys(
        ["duration_col", "event_col"], "survival models are out of scope: use lifelines."
    )
)


def describe_unsupported_keyword(name: str) -> str | None:
    """Return the error message for the keyword or option `name`, if it is out of scope."""
    message = _UNSUPPORTED_KEYWORDS.get(name.removeprefix("--").replace("-", "_"))
    return message and f"{name} is not supported; {message}"


def reject_unsupported_keywords[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` raise InputError, not TypeError, for a keyword that is out of scope."""

    @wraps(function)
    def call_function(*arguments: P.args, **keywords: P.kwargs) -> R:
        for message in filter(None, map(describe_unsupported_keyword, keywords)):
            raise InputError(message)
        return function(*arguments, **keywords)

    return call_function
