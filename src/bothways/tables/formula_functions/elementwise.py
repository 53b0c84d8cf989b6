"""Operators and functions whose value in a row depends on that row alone."""

import operator
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.tables.formula_functions.values import (
    MAX_LABEL_COUNT,
    MAX_VECTOR_LENGTH,
    Factor,
    Function,
    Text,
    build_logical,
    build_text,
    convert_to_flag,
    convert_to_labels,
    convert_to_list,
    convert_to_numbers,
    convert_to_scalar,
    detect_missing,
    find_level_indices,
    format_categories,
    format_label,
    has_labels,
    is_column,
    is_logical,
    map_codes,
    resolve_level,
)


def convert_operands(*values: Any) -> list[Array]:
    """Return `values` as numbers. R would recycle a vector along a column, which is refused."""
    has_vector = any(isinstance(value, list) and len(value) != 1 for value in values)
    if has_vector and any(map(is_column, values)):
        raise InputError("a column cannot be combined with a vector. For membership, use %in%")
    return list(map(convert_to_numbers, values))


def apply_function(function: Function, *values: Any) -> Any:
    """Apply a NumPy `function` to `values`. The result for a constant vector is a list."""
    result = np.asarray(function(*convert_operands(*values)))
    return result if not result.ndim or any(map(is_column, values)) else result.tolist()


def round_numbers(x: Array, digits: Array) -> Array:
    """As in R, return the nearer of the two candidates, and the even one in a tie."""
    scale = 10.0 ** np.abs(np.rint(digits))
    scaled = np.where(digits < 0, x / scale, x * scale)
    low, high = (
        np.where(digits < 0, each * scale, each / scale)
        for each in (np.floor(scaled), np.ceil(scaled))
    )
    is_low = (x - low < high - x) | ((x - low == high - x) & (np.floor(scaled) % 2 == 0))
    return np.where(np.abs(scaled) >= 2**52, x, np.where(is_low, low, high))


def round_significant(x: Array, digits: Array) -> Array:
    exponent = np.maximum(np.rint(digits), 1) - 1 - np.floor(np.log10(np.abs(x) + (x == 0)))
    scale = 10.0 ** np.abs(exponent)
    rounded = np.where(exponent < 0, np.rint(x / scale) * scale, np.rint(x * scale) / scale)
    return np.asarray(rounded)


def wrap_reduction(propagating: Function, ignoring: Function) -> Function:
    """Return `pmin()` or `pmax()`, from the ufuncs that propagate and that ignore NaN."""

    def reduce_values(x: Any, *others: Any, na_rm: Any = False) -> Any:
        function = ignoring if convert_to_flag("na.rm", na_rm) else propagating
        return apply_function(lambda *values: reduce(function, values), x, *others)

    return reduce_values


def compute_and(x: Any, y: Any) -> Any:
    """Use three-valued logic: FALSE & NA is FALSE."""
    x, y = convert_operands(x, y)
    is_true = (x != 0) & (y != 0)
    return build_logical(is_true, is_true & (np.isnan(x) | np.isnan(y)))


def compute_or(x: Any, y: Any) -> Any:
    return compute_not(compute_and(compute_not(x), compute_not(y)))


def compute_not(x: Any) -> Any:
    return compare_values(operator.eq, convert_to_numbers(x) if has_labels(x) else x, 0)


def convert_to_logical(x: Any) -> Any:
    return compute_not(compute_not(x))


def compare_values(comparison: Function, x: Any, y: Any) -> Any:
    if isinstance(x, Factor | pd.Categorical):
        return _compare_labels(comparison, convert_to_labels(x), y)
    if isinstance(y, Factor | pd.Categorical):
        return _compare_labels(lambda a, b: comparison(b, a), convert_to_labels(y), x)
    x, y = convert_operands(_parse_number(x), _parse_number(y))
    return build_logical(comparison(x, y), np.isnan(x) | np.isnan(y))


def _parse_number(value: Any) -> Any:
    """Convert text such as "1" or "TRUE", which R would compare equal to that value."""
    if not isinstance(value, str):
        return value
    number = {"TRUE": 1, "FALSE": 0}.get(value.upper(), pd.to_numeric(value, errors="coerce"))
    if pd.isna(number):
        raise InputError(f'numbers cannot be compared with the label "{value}"')
    return number


def _compare_labels(comparison: Function, x: pd.Categorical, y: Any) -> Any:
    is_equality = comparison(0, 1) == comparison(1, 0)
    if not (is_equality or x.ordered):
        raise InputError(
            "labels have no order. Use %in%, or give the order in ordered(x, levels=c(...))"
        )
    if is_column(y):
        y = convert_to_labels(y)
        indices = find_level_indices(y.categories.tolist(), x)
        if not is_equality and -1 in indices:
            raise InputError("the two factors must have the same levels")
        return build_logical(comparison(x.codes, map_codes(indices, y.codes)), x.isna() | y.isna())
    return build_logical(comparison(x.codes, x.categories.get_loc(resolve_level(y, x))), x.isna())


def detect_members(x: Any, table: Any) -> Any:
    """Implement %in%, which is never missing. A table of labels must match at least one."""
    items = convert_to_list(table)
    present = [item for item in items if not pd.isna(item)]
    if isinstance(x, Factor | pd.Categorical):
        x = convert_to_labels(x)
        indices = [index for index in find_level_indices(present, x) if index >= 0]
        if present and not indices:
            resolve_level(present[0], x)
        is_member = np.isin(x.codes, indices)
    else:
        is_member = np.isin(convert_to_numbers(x), list(map(_parse_number, present)))
    return is_member | (detect_missing(x) & (len(present) < len(items)))


def detect_between(x: Any, left: Any, right: Any) -> Any:
    return compute_and(compare_values(operator.ge, x, left), compare_values(operator.le, x, right))


def select_values(test: Any, yes: Any, no: Any) -> Any:
    """Implement `ifelse()`. A row is missing if `test` or the selected value is."""
    if has_labels(yes) or has_labels(no):
        return _select_labels(convert_operands(test)[0], yes, no)
    result = apply_function(
        lambda test, yes, no: np.where(np.isnan(test), np.nan, np.where(test, yes, no)),
        test,
        yes,
        no,
    )
    is_boolean = all(is_logical(each) or detect_missing(each).all() for each in (yes, no))
    return convert_to_logical(result) if is_boolean else result


def _select_labels(test: Array, yes: Any, no: Any) -> Text:
    labels, codes = list[str](), []
    for branch in (yes, no):
        if not is_column(branch) and len(branch := convert_to_list(branch)) != 1:
            raise InputError("expected one label or a column of labels, got a vector")
        values = convert_to_labels(branch) if is_column(branch) else Text(branch)
        codes.append(np.where(values.isna(), -1, values.codes.astype(np.intp) + len(labels)))
        labels += format_categories(values)
    return build_text(labels, np.where(np.isnan(test), -1, np.where(test, *codes)))


def select_first_case(case: Any, *others: Any, default: Any = np.nan) -> Any:
    """Implement dplyr's `case_when()`, in which a missing condition is false."""
    for each in reversed((case, *others)):
        if not (isinstance(each, tuple) and len(each) == 2):
            raise InputError('expected cases such as x > 0 ~ "high"')
        default = select_values(convert_to_numbers(each[0]) == 1, each[1], default)
    return default


def concatenate_values(*values: Any) -> Any:
    """Implement `c()`, which returns a single column unchanged."""
    return values[0] if len(values) == 1 and is_column(values[0]) else convert_to_list(*values)


def coalesce_values(x: Any, *others: Any) -> Any:
    return reduce(lambda a, b: select_values(detect_missing(a), b, a), others, x)


def replace_values(x: Any, condition: Any, values: Any) -> Any:
    if not (is_logical(condition) and is_column(condition)) or is_column(values):
        raise InputError("expected a condition and one value, as in replace(x, x == 99, NA)")
    return select_values(convert_to_numbers(condition) == 1, values, x)


def mask_value(x: Any, y: Any) -> Any:
    """Implement dplyr's `na_if()`."""
    return replace_values(x, compare_values(operator.eq, x, y), np.nan)


def convert_to_numeric(x: Any) -> Any:
    """Implement `as.numeric()`: a factor gives its codes from 1, and text gives what it spells."""
    if not isinstance(x, Factor | pd.Categorical):
        return apply_function(np.positive, _parse_number(x))
    labels = convert_to_labels(x)
    numbers = np.arange(1.0, len(labels.categories) + 1)
    if isinstance(x, Text):
        numbers = np.asarray(pd.to_numeric(x.categories, errors="coerce"), float)
        for label in x.categories[np.isnan(numbers)]:
            raise InputError(
                f'"{label}" is not a number. For the codes of the levels, write '
                "as.numeric(factor(x, levels=c(...)))"
            )
    return np.append(numbers, [np.nan])[labels.codes]


def map_labels(function: Function, x: Any) -> Text:
    """Apply `function` to the text of each distinct label."""
    x = convert_to_labels(x)
    return build_text(list(map(function, format_categories(x))), x.codes)


def extract_substring(x: Any, start: Any, stop: Any = 1e6) -> Text:
    first, last = (max(int(convert_to_scalar("a position", each)), 0) for each in (start, stop))
    return map_labels(lambda label: label[max(first - 1, 0) : last], x)


def match_pattern(pattern: Any, x: Any, ignore_case: Any = False, *, fixed: Any = False) -> Any:
    """Implement `grepl()` with RE2, whose time is linear in the length of the text."""
    x, is_fixed = map_labels(str, x), convert_to_flag("fixed", fixed)
    try:
        matches = (pc.match_substring if is_fixed else pc.match_substring_regex)(
            pa.array(x.categories.tolist(), pa.string()),
            format_label(*convert_to_list(pattern)),
            ignore_case=convert_to_flag("ignore.case", ignore_case),
        )
    except pa.ArrowInvalid:
        raise InputError(f'"{pattern}" is not a supported regular expression') from None
    return np.array([*matches.to_pylist(), False])[x.codes]


def paste_labels(*values: Any, sep: Any = " ") -> Text:
    """Implement `paste()`. As in R, a missing value becomes the text "NA"."""
    if not any(map(is_column, values)) or not isinstance(sep, str):
        raise InputError("expected at least one column, and text as sep")
    codes, labels = np.zeros(1, np.intp), np.array([""], object)
    for index, value in enumerate(values):
        if not is_column(value) and len(value := convert_to_list(value)) != 1:
            raise InputError("expected one label or a column of labels, got a vector")
        part = convert_to_labels(value) if is_column(value) else Text(value)
        texts = np.array(
            [sep * (index > 0) + text for text in ["NA", *format_categories(part)]], object
        )
        codes, pairs = pd.factorize(codes * len(texts) + part.codes + 1)
        size = len(pairs) * (max(map(len, labels)) + max(map(len, texts)))
        checks.validate_integer("the total length of the labels", size, 0, 10 * MAX_LABEL_COUNT)
        labels = labels[pairs // len(texts)] + texts[pairs % len(texts)]
    return build_text(labels, codes)


def find_intervals(x: Any, vec: Any) -> Any:
    """Implement `findInterval()`."""
    x, edges = convert_to_numbers(x), convert_to_numbers(convert_to_list(vec))
    if not (np.diff(edges) >= 0).all():
        raise InputError("vec must be sorted in increasing order")
    return np.where(np.isnan(x), np.nan, edges.searchsorted(x, side="right"))


def wrap_row_summary(is_mean: bool) -> Function:
    """Return `rowMeans()` or `rowSums()`, whose argument is the tuple that `cbind()` returns."""

    def summarize_rows(x: Any, na_rm: Any = False) -> Any:
        if not isinstance(x, tuple):
            raise InputError("expected columns in cbind(), as in rowSums(cbind(a, b))")
        columns = convert_operands(*x)
        ignores_missing = convert_to_flag("na.rm", na_rm)
        total = sum(np.where(np.isnan(c), 0, c) if ignores_missing else c for c in columns)
        return np.divide(total, sum(~np.isnan(c) for c in columns)) if is_mean else total

    return summarize_rows


def build_sequence(from_: Any, to: Any, by: Any = None, length_out: Any = None) -> list[Any]:
    """Implement `seq()` and the colon."""
    if is_column(from_) or is_column(to):
        raise InputError("a sequence needs two numbers. To combine factors, use interaction(a, b)")
    start, stop = convert_to_scalar("from", from_), convert_to_scalar("to", to)
    if length_out is not None:
        if by is not None:
            raise InputError("give by or length.out, not both")
        count = convert_to_scalar("length.out", length_out)
        step = (stop - start) / max(count - 1, 1)
    else:
        step = np.copysign(1, stop - start) if by is None else convert_to_scalar("by", by)
        count = np.floor(np.divide(stop - start, step) + 1e-10) + 1
    count = checks.validate_integer("the length of the sequence", count, 1, MAX_VECTOR_LENGTH)
    values = np.clip(start + step * np.arange(count), min(start, stop), max(start, stop))
    if length_out is not None and count > 1:
        values[-1] = stop
    return [int(value) if value.is_integer() else value for value in values.tolist()]
