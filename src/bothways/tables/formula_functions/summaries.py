"""Functions of a whole numeric column.

Each `fit_` function takes a call's arguments, and returns a row-wise function of its positional
arguments that keeps what was fitted.
"""

from typing import Any

import numpy as np
import pandas as pd

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import DegenerateDataError, InputError
from bothways.tables.formula_functions.values import (
    Function,
    convert_to_column,
    convert_to_flag,
    convert_to_labels,
    convert_to_list,
    convert_to_numbers,
    convert_to_scalar,
    detect_missing,
    is_column,
    is_logical,
)


def _make_constant_function(value: Any) -> Function:
    return lambda *_: value.tolist() if np.ndim(value) else value


def _select_present(x: Any, na_rm: Any = True) -> Array:
    """Missing values are ignored by default, where R would make every row missing."""
    values = convert_to_numbers(x).ravel()
    is_missing = np.isnan(values)
    if is_missing.all():
        raise DegenerateDataError("every value is missing")
    if not convert_to_flag("na.rm", na_rm) and is_missing.any():
        raise DegenerateDataError("a value is missing, and na.rm is FALSE")
    return np.asarray(values[~is_missing])


def select_finite(x: Any) -> Array:
    """Return the values to fit to. The check of the term's values reports a non-finite row."""
    values = convert_to_column(x)
    is_finite = np.isfinite(values)
    return values if is_finite.all() else _select_present(np.where(is_finite, values, np.nan))


def wrap_summary(function: Function) -> Function:
    def fit_summary(x: Any, *, na_rm: Any = True) -> Function:
        return _make_constant_function(np.asarray(function(_select_present(x, na_rm))))

    return fit_summary


def wrap_extremum(function: Function, rowwise_name: str) -> Function:
    def fit_extremum(x: Any, *others: Any, na_rm: Any = True) -> Function:
        if others and any(map(is_column, (x, *others))):
            raise InputError(f"it is one number for all rows. For each row's, use {rowwise_name}()")
        values = convert_to_list(x, *others) if others else x
        return _make_constant_function(function(_select_present(values, na_rm)))

    return fit_extremum


def compute_variance(x: Array) -> Any:
    return np.divide(np.square(x - x.mean()).sum(), len(x) - 1)


def fit_mean(x: Any, trim: Any = 0, na_rm: Any = True) -> Function:
    values, fraction = _select_present(x, na_rm), convert_to_scalar("trim", trim)
    if is_logical(trim) or not 0 <= fraction < 0.5:
        raise InputError("trim must be a number of at least 0 and below 0.5")
    count = int(len(values) * fraction)
    return _make_constant_function((np.sort(values)[count:-count] if count else values).mean())


def fit_weighted_mean(x: Any, w: Any, *, na_rm: Any = True) -> Function:
    weights = convert_to_column(w)[~detect_missing(x)]
    total = _select_present(_select_present(x, na_rm) * weights, na_rm).sum()
    return _make_constant_function(total / np.nansum(weights))


def fit_quantile(x: Any, probs: Any = None, na_rm: Any = True, names: Any = True) -> Function:
    levels = convert_to_numbers(
        convert_to_list([0, 0.25, 0.5, 0.75, 1] if probs is None else probs)
    )
    if not ((levels >= 0) & (levels <= 1)).all():
        raise InputError("probs must lie between 0 and 1")
    return _make_constant_function(compute_quantiles(_select_present(x, na_rm), levels).squeeze())


def compute_quantiles(x: Array, levels: Array) -> Array:
    """Return R's type 7 quantiles with R's rounding, which decides the side of a tied value."""
    positions = 1 + (len(x) - 1) * levels
    low, high = np.sort(x)[np.array([np.floor(positions), np.ceil(positions)], np.intp) - 1]
    return np.asarray(np.where(low == high, low, (1 - positions % 1) * low + positions % 1 * high))


def fit_length(x: Any) -> Function:
    return _make_constant_function(detect_missing(x).size)


def fit_scale(x: Any, center: Any = True, scale: Any = True) -> Function:
    """Implement R's `scale()`: `center` and `scale` are each a boolean or the number to use."""
    values = select_finite(x)
    location = values.mean() if center is True else convert_to_scalar("center", center)
    if scale is True:
        values = values - location
        scale = np.sqrt(np.divide(values @ values, len(values) - 1))
    divisor = 1 if scale is False else convert_to_scalar("scale", scale)
    return lambda x, *_: (convert_to_numbers(x) - location) / divisor


def fit_rank(x: Any, *, ties_method: Any = "average", na_last: Any = "keep") -> Function:
    if ties_method not in ("average", "min", "max") or na_last != "keep":
        raise InputError('ties.method must be "average", "min" or "max", and na.last "keep"')
    values = pd.Series(convert_to_column(x))
    ranks = values.rank(method=ties_method).groupby(values).first()
    return lambda x: ranks.reindex(convert_to_numbers(x)).to_numpy(float)


def fit_group_summaries(x: Any, group: Any, *groups: Any, fun: Any = "mean") -> Function:
    """Implement `ave()`. As in R, a row whose group is missing keeps its own value."""
    name = checks.validate_choice("FUN", fun, ("mean", "median", "sum", "sd", "var", "min", "max"))

    def build_keys(factors: Any) -> pd.MultiIndex:
        return pd.MultiIndex.from_arrays([np.asarray(convert_to_labels(each)) for each in factors])

    values = pd.Series(convert_to_column(x), build_keys((group, *groups)))
    by_group = values.groupby(level=list(range(values.index.nlevels)))
    summaries = by_group.agg("std" if name == "sd" else name, skipna=False)

    def get_group_summaries(x: Any, *factors: Any) -> Array:
        keys = build_keys(factors)
        result = summaries.reindex(keys if groups else keys.get_level_values(0)).to_numpy(float)
        return np.where(np.any([*map(detect_missing, factors)], 0), convert_to_numbers(x), result)

    return get_group_summaries
