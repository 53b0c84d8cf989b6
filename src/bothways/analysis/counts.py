"""Convert counts given as numbers, arrays or Series to validated, labelled arrays."""

from collections.abc import Iterable
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError, format_list
from bothways.models.validation import (
    InvalidValue,
    find_invalid_cell,
    find_invalid_count,
    find_invalid_events,
)

type LabelledArrays = tuple[list[Array], pd.Index | None]


def parse_counts(counts: dict[str, Any], groups: Any) -> LabelledArrays:
    """Parse `counts`, which maps parameter names to successes and trials in turn."""
    arrays, labels = _align_arrays(counts, groups)
    for successes, trials in batched(arrays, 2, strict=True):
        _reject_invalid(find_invalid_count(successes, trials), [successes, trials], labels)
    if not np.all(arrays[1::2], axis=0).any():
        raise InputError(
            f"0/0 has no estimate: {format_list(list(counts)[1::2])} must count at least one trial."
        )
    return arrays, labels


def parse_events(values: dict[str, Any], groups: Any) -> LabelledArrays:
    """Parse `values`, which maps parameter names to events and exposures in turn."""
    arrays, labels = _align_arrays(values, groups)
    for events, exposure in batched(arrays, 2, strict=True):
        _reject_invalid(find_invalid_events(events, exposure), [events, exposure], labels)
    if not (np.min(arrays[1::2], axis=0)[_find_complete(values, arrays)] > 0).any():
        raise InputError(
            f"there is no exposure, and so no rate: {format_list(list(values)[1::2])} must be "
            "positive."
        )
    return arrays, labels


def parse_pairs(counts: dict[str, Any], groups: Any) -> LabelledArrays:
    """Parse the four cells of a paired table."""
    arrays, labels = _align_arrays(counts, groups)
    for name, cell in zip(counts, arrays):
        _reject_invalid(find_invalid_cell(cell), [cell], labels, f"{name}=")
    if not np.sum(arrays, axis=0)[_find_complete(counts, arrays)].any():
        raise InputError(f"there are no pairs: one of {format_list(counts)} must be positive.")
    return arrays, labels


def _reject_invalid(
    invalid: InvalidValue, arrays: list[Array], labels: pd.Index | None, prefix: str = ""
) -> None:
    if invalid:
        index, reason = invalid
        location = "" if labels is None else f"group {labels[index]}: "
        values = "/".join(f"{array[index]:.15g}" for array in arrays)
        raise InputError(f"{location}{prefix}{values} is impossible: {reason}.")


def _find_complete(names: Iterable[str], arrays: list[Array]) -> Array:
    """Return a mask of the groups without missing values. Raise InputError if there is none."""
    is_missing = np.isnan(np.asarray(arrays))
    if is_missing.any(axis=0).all():
        missing = [name for name, mask in zip(names, is_missing) if mask.any()]
        raise InputError(f"a value of {format_list(missing)} is missing, so there is no estimate.")
    return np.asarray(~is_missing.any(axis=0))


def _align_arrays(counts: dict[str, Any], groups: Any) -> LabelledArrays:
    """Return `counts` as arrays of equal length, and the group labels, or None for scalars."""
    indexes = [value.index for value in counts.values() if isinstance(value, pd.Series)]
    if any(not index.equals(indexes[0]) for index in indexes):
        if not all(index.is_unique and set(index) == set(indexes[0]) for index in indexes):
            raise InputError(
                f"{format_list(counts)} are Series with different labels. Align them first."
            )
        counts = {
            name: value.reindex(indexes[0]) if isinstance(value, pd.Series) else value
            for name, value in counts.items()
        }
    arrays = [_convert_to_array(name, value) for name, value in counts.items()]
    lengths = {name: array.size for name, array in zip(counts, arrays) if array.ndim}
    if len(set(lengths.values())) > 1:
        description = format_list(f"{name} has {length}" for name, length in lengths.items())
        raise InputError(f"the counts differ in length: {description}.")
    labels = None
    if lengths:
        group_count = checks.validate_integer(
            "the number of groups", max(lengths.values()), 1, checks.MAX_ROWS
        )
        labels = indexes[0] if indexes else pd.RangeIndex(group_count)
        labels = (labels if groups is None else _align_labels(groups, indexes)).to_flat_index()
        if len(labels) != group_count:
            raise InputError(
                f"there are {len(labels):,} labels in groups for {group_count:,} counts."
            )
    return [np.atleast_1d(array) for array in np.broadcast_arrays(*arrays)], labels


def _align_labels(groups: Any, indexes: list[pd.Index]) -> pd.Index:
    """Return `groups` as an Index. A Series is first reordered by the counts' index."""
    if indexes and isinstance(groups, pd.Series) and groups.index.is_unique:
        index = indexes[0]
        groups = groups.loc[index] if index.is_unique and index.isin(groups.index).all() else groups
    return pd.Index([groups] if np.isscalar(groups) else groups)


def _convert_to_array(name: str, value: Any) -> Array:
    try:
        if isinstance(value, str | bytes | bool):
            raise TypeError
        array = np.array(
            value.to_numpy(float, na_value=np.nan) if isinstance(value, pd.Series) else value, float
        )
    except TypeError, ValueError, OverflowError:
        raise InputError(
            f"{name} must be a count or an array of counts, not {value!r:.60}."
        ) from None
    if array.ndim > 1:
        raise InputError(f"{name} must be one-dimensional, but its shape is {array.shape}.")
    return array
