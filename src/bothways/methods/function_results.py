"""Parse what a user's function returns for one data set."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import nan
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from bothways.core.errors import InputError, build_unknown_name_error, format_list
from bothways.core.estimates import ESTIMATE_COLUMNS

FIELDS = (*ESTIMATE_COLUMNS, "df")
# Each row of a result has the FIELDS, and then whether the function returned each of these.
PRESENCE_FIELDS = ("estimate", "std_error", "conf_low", "df")
_RESULT_KEYS = frozenset([*FIELDS, "status"])
_SCALAR_ROW_TAIL = (*[nan] * (len(FIELDS) - 1), True, False, False, False)
_SEPARATOR = "\x1f"
_RETURN_HINT = (
    "Return a number, a dict with any of estimate, std_error, conf_low, conf_high and p_value, "
    "or a DataFrame of those indexed by term."
)
_FIELD_SYNONYMS = {
    **dict.fromkeys(["se", "stderr", "std_err", "std.error"], "std_error"),
    **dict.fromkeys(["pvalue", "pval", "p.value"], "p_value"),
    **dict.fromkeys(["lower", "ci_low", "conf.low"], "conf_low"),
    **dict.fromkeys(["upper", "ci_high", "conf.high"], "conf_high"),
}


class ParsedResult(NamedTuple):
    """`rows` and `statuses` are keyed by term; `extras` by output name, and then by term."""

    rows: dict[str, tuple[Any, ...]]
    statuses: Mapping[str, str] = frozendict()
    extras: Mapping[str, dict[str, Any]] = frozendict()


def split_qualified_term(qualified_term: str) -> tuple[str, str]:
    """Return the method's name and the term. The name is "" unless a function returns several."""
    name, _, term = qualified_term.rpartition(_SEPARATOR)
    return name, term


def has_several_methods(result: Any) -> bool:
    """Return whether `result` maps the names of methods to their own results."""
    return (
        isinstance(result, dict | Mapping)
        and _RESULT_KEYS.isdisjoint(result)
        and len(result) > 0
        and all(hasattr(value, "keys") or hasattr(value, "_asdict") for value in result.values())
    )


def parse_several_results(results: Mapping[Any, Any], terms: Sequence[str]) -> ParsedResult:
    """Combine the `results` of several methods, with each term qualified by its method's name."""
    rows, statuses, extras = dict[str, Any](), dict[str, str](), dict[str, dict[str, Any]]()
    for name, result in results.items():
        parsed, prefix = parse_result(result, terms), f"{name}{_SEPARATOR}"
        rows |= {prefix + term: row for term, row in parsed.rows.items()}
        statuses |= {prefix + term: status for term, status in parsed.statuses.items()}
        for output, values in parsed.extras.items():
            extras.setdefault(output, {}).update({prefix + k: v for k, v in values.items()})
    return ParsedResult(rows, statuses, extras)


def parse_result(result: Any, expected_terms: Sequence[str]) -> ParsedResult:
    """Parse one method's `result`. Values without labels refer to `expected_terms`."""
    default_term = expected_terms[0] if len(expected_terms) == 1 else "estimate"
    if isinstance(result, float):
        return ParsedResult({default_term: (result, *_SCALAR_ROW_TAIL)})
    result, terms = _convert_to_mapping(result)
    if has_other_keys := not _RESULT_KEYS.issuperset(result):
        terms = result.get("term", terms)
        _validate_result_keys(result)
    values = [result.get(name, nan) for name in FIELDS]
    presence_flags = [result.get(name) is not None for name in PRESENCE_FIELDS[1:]]
    presence_flags.insert(0, "estimate" in result)
    if terms is None and any(hasattr(value, "keys") for value in values):
        terms, values = _align_by_term(values)
    rows: dict[str, tuple[Any, ...]] = {}
    if terms is None:
        with suppress(TypeError):
            rows = {default_term: (*map(float, values), *presence_flags)}
    if not rows:
        table = np.column_stack(np.broadcast_arrays(*(np.asarray(v, float) for v in values)))
        names = _resolve_terms(terms, len(table), expected_terms, default_term)
        rows = {term: (*row, *presence_flags) for term, row in zip(names, table)}
    statuses = _parse_statuses(result["status"], list(rows)) if "status" in result else {}
    extras = {
        str(name): _parse_extra_output(value, list(rows))
        for name, value in (result.items() if has_other_keys else ())
        if name not in _RESULT_KEYS and name != "term"
    }
    return ParsedResult(rows, statuses, extras)


def _convert_to_mapping(result: Any) -> tuple[Mapping[Any, Any], Any]:
    """Return `result` as a mapping of fields, and its term labels or None."""
    if hasattr(result, "_asdict"):
        return result._asdict(), None
    if hasattr(result, "columns"):
        terms = result["term"] if "term" in result.columns else getattr(result, "index", None)
        return {name: np.asarray(result[name]) for name in result.columns}, terms
    if hasattr(result, "index") and hasattr(result, "to_dict"):  # a Series
        if _RESULT_KEYS.isdisjoint(result.index):
            return {"estimate": np.asarray(result)}, result.index
        return result.to_dict(), None
    if isinstance(result, dict | Mapping):
        return result, None
    if result is None or isinstance(result, str | tuple):
        raise InputError(f"the method returned {result!r}. {_RETURN_HINT}")
    return {"estimate": result}, None


def _resolve_terms(
    labels: Any, count: int, expected_terms: Sequence[str], default_term: str
) -> list[str]:
    names = [] if labels is None else [labels] if isinstance(labels, str) else list(labels)
    if names and names != list(range(count)):
        if len(set(names)) < count:
            raise InputError(f"the method's terms are not distinct: {format_list(names)}.")
        return [str(name) for name in names]
    if count == 1:
        return [default_term]
    if count == len(expected_terms):
        return list(expected_terms)
    if names:
        return [str(name) for name in names]
    raise InputError(f"the method returned {count} values without their terms. {_RETURN_HINT}")


def _broadcast_to_terms(value: Any, terms: list[str]) -> dict[str, Any]:
    """Return `value`, which is one scalar or one for each of `terms`, by term."""
    if hasattr(value, "iloc") and set(terms) <= set(value.index):
        value = value.loc[terms]
    elif isinstance(value, dict) and value.keys() >= set(terms):
        value = [value[term] for term in terms]
    return dict(zip(terms, np.broadcast_to(np.asarray(value, object), len(terms))))


def _parse_statuses(reported_status: Any, terms: list[str]) -> dict[str, str]:
    """Return the statuses other than "ok", by term."""
    statuses = {
        term: status
        for term, status in _broadcast_to_terms(reported_status, terms).items()
        if status is not None and status != "ok"
    }
    for status in statuses.values():
        if not str(status).startswith(("failed", "caution")):
            raise InputError(
                f'the method returned the status {status!r}. Use "ok", "caution: ..." or '
                '"failed: ...".'
            )
    return statuses


def _parse_extra_output(value: Any, terms: list[str]) -> dict[str, Any]:
    """Return a float, bool or str by term. The result is empty if `value` fits no column."""
    if isinstance(value, float | int | str | np.generic) or value is None:
        values = dict.fromkeys(terms, value)
    else:
        try:
            values = _broadcast_to_terms(value, terms)
        except ValueError, TypeError:
            return {}
    scalars: dict[str, Any] = {}
    for term, item in values.items():
        if isinstance(item, bool | np.bool_):
            scalars[term] = bool(item)
        elif isinstance(item, str):
            scalars[term] = item.encode(errors="replace").decode()
        elif isinstance(item, Real):
            scalars[term] = float(item)
        elif item is None:
            scalars[term] = nan
    return scalars


def _align_by_term(values: list[Any]) -> tuple[Any, list[Any]]:
    """Return the common keys of the Series and dicts in `values`, and `values` in that order.

    A Series is used by position if it has the default index, or if it is not the estimate and has
    one element.
    """
    keys_by_index = {
        i: list(value.keys())
        for i, value in enumerate(values)
        if isinstance(value, Mapping)
        or (
            hasattr(value, "iloc")
            and list(value.index) != list(range(len(value)))
            and (i == 0 or len(value) > 1)
        )
    }
    first_index, terms = next(iter(keys_by_index.items()), (0, None))
    aligned = list(values)
    for i, keys in keys_by_index.items():
        if set(keys) != set(terms or ()):
            raise InputError(f"the method's {FIELDS[i]} and {FIELDS[first_index]} differ in terms.")
        if isinstance(values[i], Mapping):
            aligned[i] = [values[i][term] for term in terms or ()]
        elif keys != terms:
            aligned[i] = values[i].loc[terms]
    return terms, aligned


def _validate_result_keys(result: Mapping[str, Any]) -> None:
    """Raise InputError if `result` has no known key, or has a synonym in place of a field."""
    for name in result:
        field_name = _FIELD_SYNONYMS.get(str(name).lower())
        if field_name and field_name not in result:
            raise InputError(f'the method returned "{name}". Did you mean "{field_name}"?')
    if _RESULT_KEYS.isdisjoint(result):
        raise build_unknown_name_error("result", next(iter(result)), ESTIMATE_COLUMNS)
