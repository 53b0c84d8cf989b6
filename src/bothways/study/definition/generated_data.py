"""Data from a user's scenario: copies for user methods, and validated batches for built-ins."""

import copy
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
lazy import pandas as pd

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError, format_list, format_suggestion
from bothways.methods.base import BuiltIn
from bothways.models.batches import Batch, Counts, Regression
from bothways.models.count_batches import CountBatch, Events, PairedCounts
from bothways.models.proportions import CONTRASTS
from bothways.models.rates import RATE_CONTRASTS
from bothways.models.registry import FAMILIES, MODELS
from bothways.models.validation import (
    InvalidValue,
    find_invalid_cell,
    find_invalid_count,
    find_invalid_events,
)

_PAIRED_FIELDS = ("both", "first_only", "second_only", "neither")
_LAYOUT_HINT = (
    "A built-in method needs the scenario to return a dict or an object with successes and "
    "trials; with events and exposure; with both, first_only, second_only and neither; or "
    "with x (rows by terms, with the intercept's column) and y. For a data frame, pass formula."
)


def copy_data(data: Any) -> Any:
    """Return a deep copy of `data` that user code may mutate."""
    if type(data) is np.ndarray and not data.dtype.hasobject:
        return data.copy(order="K")
    if isinstance(data, int | float):
        return data
    if hasattr(type(data), "iloc") and object in list(np.ravel(data.dtypes)):
        return pickle.loads(pickle.dumps(data))  # pandas does not copy object elements
    try:
        return copy.deepcopy(data)
    except TypeError as error:
        raise InputError(
            f"each method gets its own copy of the data, but these cannot be copied: {error}. "
            "Return arrays, lists, dicts or data frames from the scenario."
        ) from None


def is_mutable(value: Any) -> bool:
    """Return whether `value` is a container or an array, which user code could modify."""
    return isinstance(value, (list, dict, frozendict, set)) or hasattr(value, "shape")


def copy_mutable_values(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with a deep copy of each container or array."""
    return {name: copy_data(v) if is_mutable(v) else v for name, v in values.items()}


def _get_field(data: Any, name: str) -> Any:
    is_mapping = hasattr(data, "keys") and hasattr(data, "get")
    if is_mapping or not hasattr(data, "columns"):
        return data.get(name) if is_mapping else getattr(data, name, None)
    return data[name] if name in data.columns else None


def _list_fields(data: Any) -> list[Any]:
    """Return the keys, columns or public attributes of `data` that hold a value."""
    if hasattr(data, "keys") or hasattr(data, "columns"):
        names = list(data.keys() if hasattr(data, "keys") else data.columns)
    else:
        slots = getattr(data, "_fields", getattr(data, "__slots__", ()))
        names = [name for name in (*slots, *getattr(data, "__dict__", ())) if name[0] != "_"]
    return [name for name in names if _get_field(data, name) is not None]


def describe_data(data: Any, methods: list[BuiltIn]) -> tuple[list[str], str | None]:
    """Return the terms and the kind of `data`, or `([], None)` if no built-in could read it."""
    with suppress(InputError):
        batch = parse_data(data, methods)[0]
        return list(batch.terms), batch.kind
    return [], None


def parse_data(data: Any, methods: list[BuiltIn]) -> tuple[Batch, str]:
    """Return a batch of one, and a message that lists any unread fields.

    The checks of `validate_regression` are left to the caller, which can stack batches first.
    """
    if methods and isinstance(data, tuple) and len(data) == 2 and not hasattr(data, "_fields"):
        data = dict(zip(("x", "y") if np.size(data[0]) > 2 else ("successes", "trials"), data))
    batch: Batch
    if _get_field(data, "successes") is not None and _get_field(data, "trials") is not None:
        batch = _parse_counts(data, methods)
        read_fields = ["successes", "trials"] + ["contrast"] * (batch.group_count == 2)
    elif _get_field(data, "x") is not None and _get_field(data, "y") is not None:
        batch = _parse_regression(data, methods)
        read_fields = ["x", "y", "terms", "cluster", "family"] + ["trials"] * (
            FAMILIES[batch.kind].has_trials
        )
    elif _get_field(data, "events") is not None and _get_field(data, "exposure") is not None:
        batch = _parse_events(data)
        read_fields = ["events", "exposure"] + ["contrast"] * (batch.events.ndim == 2)
    elif all(_get_field(data, name) is not None for name in _PAIRED_FIELDS):
        batch, read_fields = _parse_pairs(data), list(_PAIRED_FIELDS)
    else:
        raise InputError(f"the scenario returned {type(data).__name__}. {_LAYOUT_HINT}")
    allowed_fields = (
        [*read_fields, "kind"] if isinstance(data, CountBatch | Regression) else read_fields
    )
    if not (unread_fields := [name for name in _list_fields(data) if name not in allowed_fields]):
        return batch, ""
    hint = format_suggestion(unread_fields[0], read_fields) or (
        " Predictors are the columns of x; for named columns, pass formula."
        if "x" in read_fields
        else ""
    )
    return batch, (
        f"""returned {format_list(f'"{name}"' for name in unread_fields)}, which the built-in """
        f"methods do not read: for {MODELS[batch.kind].subject} they read "
        f"{format_list(read_fields)}.{hint}"
    )


def _resolve_kind(data: Any, methods: list[BuiltIn], key: str, options: tuple[str, ...]) -> str:
    """Return the field `key` of `data`, or else the default that all of `methods` share."""
    value = data.kind if isinstance(data, Counts | Regression) else _get_field(data, key)
    if value is not None:
        return checks.validate_choice(f"{key} from the scenario", value, options)
    defaults = {next((k for k in options if k in method.kinds), options[0]) for method in methods}
    if len(defaults) > 1:
        raise InputError(
            f"these methods could mean {' or '.join(sorted(defaults))}. Set {key} in the "
            f'data that the scenario returns, as in {key}="{max(defaults, key=options.index)}".'
        )
    return defaults.pop() if defaults else options[0]


def _parse_numbers(data: Any, name: str) -> Array:
    try:
        array = np.array(_get_field(data, name), dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"the scenario's {name} must be numbers: {error}.") from None
    if not np.isfinite(array).all():
        raise InputError(f"the scenario's {name} has missing or infinite values.")
    return array


def _parse_margins(
    data: Any, names: tuple[str, str], find_invalid: Callable[[Array, Array], InvalidValue]
) -> tuple[Array, Array]:
    """Return the counts and sizes of one group or two, as a batch of one."""
    counts, sizes = (_parse_numbers(data, name) for name in names)
    if counts.shape not in ((), (2,)) or sizes.shape not in ((), counts.shape):
        raise InputError(
            f"the scenario's {format_list(names)} must be one number or two each; got the shapes "
            f"{counts.shape} and {sizes.shape}."
        )
    sizes = np.broadcast_to(sizes, counts.shape)
    if invalid := find_invalid(counts, sizes):
        index, reason = invalid
        raise InputError(
            f"the scenario gave impossible counts, {counts.flat[index]:g} out of "
            f"{sizes.flat[index]:g}: {reason}."
        )
    return counts[None], sizes[None]


def _parse_counts(data: Any, methods: list[BuiltIn]) -> Counts:
    successes, trials = _parse_margins(data, ("successes", "trials"), find_invalid_count)
    if successes.ndim == 1:
        return Counts(successes, trials)
    return Counts(successes, trials, _resolve_kind(data, methods, "contrast", tuple(CONTRASTS)))


def _parse_events(data: Any) -> Events:
    events, exposure = _parse_margins(data, ("events", "exposure"), find_invalid_events)
    if events.ndim == 1:
        return Events(events, exposure)
    contrast = data.terms[0] if isinstance(data, Events) else _get_field(data, "contrast")
    contrast = "ratio" if contrast is None else contrast
    checks.validate_choice("contrast from the scenario", contrast, RATE_CONTRASTS)
    return Events(events, exposure, RATE_CONTRASTS[contrast].kind)


def _parse_pairs(data: Any) -> PairedCounts:
    cells = [_parse_numbers(data, name) for name in _PAIRED_FIELDS]
    for name, cell in zip(_PAIRED_FIELDS, cells):
        if invalid := (0, "it must be one count") if cell.ndim else find_invalid_cell(cell):
            raise InputError(f"the scenario's {name} is invalid: {invalid[1]}.")
    both, first_only, second_only, neither = np.array(cells)[:, None]
    return PairedCounts(both, first_only, second_only, neither)


def _parse_regression(data: Any, methods: list[BuiltIn]) -> Regression:
    x, y, terms = _parse_numbers(data, "x"), _parse_numbers(data, "y"), _get_field(data, "terms")
    if x.ndim == 1:
        x = np.column_stack([np.ones(len(x)), x])
        terms = ["Intercept", *terms] if np.shape(terms) == (1,) else terms
    if x.ndim != 2 or y.shape != x.shape[:1] or not x.size:
        raise InputError(
            f"the scenario gave x of shape {x.shape} and y of shape {y.shape}. {_LAYOUT_HINT}"
        )
    start = 0 if (x[:, 0] == 1).all() else 1
    default_terms = [f"x{j}" if j else "Intercept" for j in range(start, start + x.shape[1])]
    terms = getattr(_get_field(data, "x"), "columns", default_terms) if terms is None else terms
    cluster, kind = (
        _get_field(data, "cluster"),
        _resolve_kind(data, methods, "family", tuple(FAMILIES)),
    )
    has_trials = FAMILIES[kind].has_trials and _get_field(data, "trials") is not None
    trials = _parse_numbers(data, "trials") if has_trials else None
    expected_sizes = {
        "terms": (terms, x.shape[1]),
        "cluster": (cluster, len(y)),
        "trials": (trials, len(y)),
    }
    for name, (values, size) in expected_sizes.items():
        if values is not None and np.shape(values) != (size,):
            raise InputError(f"the scenario's {name} has shape {np.shape(values)}, not ({size},).")
    if invalid := FAMILIES[kind].find_invalid_response(
        y, np.ones(len(y)) if trials is None else trials
    ):
        raise InputError(
            f"the scenario gave an impossible y, {y[invalid[0]]:g}, for {FAMILIES[kind].subject}: "
            f"{invalid[1]}."
        )
    if trials is not None and np.count_nonzero(trials) < x.shape[1]:
        # Zeroing the rows without trials makes x rank-deficient, which fails this replicate only.
        x, trials = x * (trials > 0)[:, None], np.maximum(trials, 1)
    row_mask: Any = slice(None) if trials is None else trials > 0
    cluster_codes = None
    if cluster is not None:
        cluster_codes = pd.factorize(np.asarray(cluster)[row_mask], sort=True)[0]
        if (cluster_codes < 0).any():
            raise InputError("the scenario's cluster has missing values.")
    trials = None if trials is None else trials[row_mask]
    return Regression(
        x[None, row_mask], y[None, row_mask], tuple(map(str, terms)), kind, cluster_codes, trials
    )
