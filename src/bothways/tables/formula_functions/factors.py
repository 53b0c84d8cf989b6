"""Functions that return a factor. Each `fit_` function returns one that keeps the fitted levels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
lazy from formulaic.transforms import TRANSFORMS

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import DegenerateDataError, InputError, format_count
from bothways.tables.formula_functions.summaries import select_finite
from bothways.tables.formula_functions.values import (
    MAX_VECTOR_LENGTH,
    Factor,
    Function,
    Text,
    convert_to_column,
    convert_to_flag,
    convert_to_labels,
    convert_to_list,
    convert_to_numbers,
    convert_to_scalar,
    drop_unused_categories,
    find_level_indices,
    format_categories,
    format_label,
    map_codes,
    resolve_level,
)
from bothways.tables.value_labels import convert_to_codes

_MAX_COMBINATIONS = 100_000


@dataclass(frozen=True)
class Coding:
    """The contrast coding `name` of formulaic. A call returns it with the given arguments.

    With `counts_levels`, as in R, the first argument is the number of levels, and an integer
    `base` is then a position.
    """

    name: str
    counts_levels: bool = False
    n: Any = None
    base: Any = None
    options: frozendict[str, Any] = frozendict()

    def __call__(
        self,
        n: Any = None,
        base: Any = None,
        *,
        reference: Any = None,
        reverse: Any = None,
        scale: Any = None,
        backward: Any = None,
        scores: Any = None,
    ) -> Coding:
        flags = {"reverse": reverse, "scale": scale, "backward": backward}
        options: dict[str, Any] = {
            k: convert_to_flag(k, v) for k, v in flags.items() if v is not None
        }
        if scores is not None:
            options["scores"] = convert_to_numbers(convert_to_list(scores)).tolist()
        base = base if reference is None else reference
        return replace(self, n=n, base=base, options=frozendict(options))

    def build_contrasts(self, values: pd.Categorical) -> Any:
        base, options = self.base, dict(self.options)
        if self.counts_levels and convert_to_list(self.n) == [len(values.categories)]:
            base = None if base is None else _find_reference(base, values)
        elif self.n is not None and base is None and self.name in ("treatment", "SAS"):
            base = self.n
        elif self.n is not None:
            raise InputError(f"the factor has {format_count(len(values.categories), 'level')}")
        if base is not None:
            options["base"] = resolve_level(base, values)
        try:
            return getattr(TRANSFORMS["contr"], self.name)(**options)
        except TypeError:
            raise InputError(f"{self.name} coding does not take {' or '.join(options)}") from None


def build_factor(x: Any) -> Factor:
    """Return the column `x` as a factor of the levels that occur."""
    return (x if isinstance(x, Factor) else Factor(convert_to_labels(x))).drop_unused_levels()


def recode_values(x: Any, factor: Factor) -> Factor:
    """Return `x` with the levels and the coding of `factor`. Any other value is missing."""
    levels = factor.values.categories
    return _bind_levels(levels, np.arange(len(levels)), factor)(x)


def _bind_levels(levels: pd.Index, codes: Any, template: Factor) -> Callable[..., Factor]:
    """Return the function that maps `levels` to `codes` of `template`, and all else to NA."""
    dtype, template = template.values.dtype, template[:0]

    def encode_values(x: Any, *_: Any) -> Factor:
        labels = convert_to_labels(x)
        if labels.dtype is dtype:
            return replace(template, values=labels)
        mapping = map_codes(codes, levels.get_indexer(labels.categories))
        values = pd.Categorical.from_codes(map_codes(mapping, labels.codes), dtype=dtype)
        return replace(template, values=values)

    return encode_values


def _build_empty_values(levels: pd.Index, is_ordered: bool = False) -> pd.Categorical:
    return pd.Categorical.from_codes(np.zeros(0, np.intp), levels, is_ordered)


def _build_template(labels: Any, is_ordered: bool = False) -> Factor:
    """Return an empty factor. As in R, an ordered one has polynomial contrasts."""
    values = _build_empty_values(labels, is_ordered)
    return Factor(values, TRANSFORMS["contr"].poly() if is_ordered else None)


def _bind_order(order: pd.Index, template: Factor) -> Function:
    values = _build_empty_values(order, template.values.ordered)
    template = replace(template, values=values, declared_levels=None)
    return _bind_levels(order, np.arange(len(order)), template)


def _find_reference(ref: Any, values: pd.Categorical) -> Any:
    """As in R, an integer is the position of a factor's level, counted from 1."""
    if type(ref) is int and 1 <= ref <= len(values.categories):
        return values.categories.tolist()[ref - 1]
    return resolve_level(ref, values)


def _move_to_front(levels: list[Any], categories: pd.Index) -> pd.Index:
    indices = categories.get_indexer(levels)
    return categories[np.append(indices, np.delete(np.arange(len(categories)), indices))]


def _convert_to_levels(levels: Any) -> list[Any]:
    items = [item for item in convert_to_list(levels) if not pd.isna(item)]
    if not items or len(set(map(format_label, items))) < len(items):
        raise InputError("levels must list each level once")
    return items


def fit_coded_factor(
    x: Any, contrasts: Any = None, levels: Any = None, ref: Any = None, *, base: Any = None
) -> Function:
    """Implement `C()`: `levels` orders all of the categories, and `ref` moves one to the front."""
    factor = x if isinstance(x, Factor) else Factor(convert_to_labels(x))
    values, order = factor.values, factor.values.categories
    if levels is not None:
        listed = [resolve_level(level, values) for level in _convert_to_levels(levels)]
        order = _move_to_front(listed, order)
        factor = replace(factor, unlisted_levels=tuple(order[len(listed) :]))
    if ref is not None:
        order = _move_to_front([resolve_level(ref, values)], order)
    if not isinstance(contrasts, Coding | None):
        raise InputError("the second argument must be a coding, such as Treatment or contr.sum")
    if order is values.categories and contrasts is None and base is None:
        return _bind_levels(order, np.arange(len(order)), factor)
    ordered_values = _build_empty_values(order)
    if base is not None:
        base = _find_reference(base, ordered_values)
        contrasts = replace(contrasts or Coding("treatment"), n=None, base=base)
    if contrasts is not None:
        factor = replace(factor, contrasts=contrasts.build_contrasts(ordered_values))
    return _bind_order(order, factor)


def fit_factor(
    x: Any, levels: Any = None, labels: Any = None, exclude: Any = np.nan, ordered: Any = None
) -> Function:
    """Implement `factor()`. A value that is not among `levels` is missing."""
    values = drop_unused_categories(convert_to_labels(x))
    is_ordered = isinstance(x, Factor) and values.ordered and x.contrasts is not None
    is_ordered = is_ordered if ordered is None else convert_to_flag("ordered", ordered)
    names = values.categories
    if levels is not None:
        indices = find_level_indices(items := _convert_to_levels(levels), values)
        if max(indices) < 0:
            resolve_level(items[0], values)
        names = pd.Index([item if i < 0 else names[i] for item, i in zip(items, indices)])
    omitted = [item for item in convert_to_list(exclude) if not pd.isna(item)]
    excluded = [values.categories[i] for i in find_level_indices(omitted, values) if i >= 0]
    names = names[~names.isin(excluded)] if excluded else names
    if not names.is_unique:
        raise InputError("levels must list each level once")
    codes, distinct = _apply_labels(names, labels)
    template = _build_template(distinct, is_ordered)
    if levels is None and labels is None and not excluded and not isinstance(values, Text):
        template = replace(template, declared_levels=convert_to_labels(x).categories)
    encode_values = _bind_levels(names, codes, template)
    return encode_values if exclude is not None else lambda x, *_: add_na_level(encode_values(x))


def fit_used_levels(x: Any) -> Function:
    """Implement `droplevels()`, after which the unused levels no longer count as declared."""
    encode_values = fit_factor(x)
    return lambda x, *_: replace(encode_values(x), declared_levels=None)


def fit_ordered_factor(x: Any, levels: Any = None, labels: Any = None) -> Function:
    return fit_factor(x, levels, labels, ordered=True)


def fit_as_factor(x: Any) -> Function:
    """Unlike `factor()`, it keeps the unused levels and the coding of a factor."""
    return fit_factor(x) if isinstance(x, Text) else fit_coded_factor(x)


def _apply_labels(names: pd.Index, labels: Any) -> tuple[Array, Any]:
    """Return each level's code, and the distinct labels. Levels with one label are merged."""
    if labels is None:
        return np.arange(len(names)), names
    items = list(map(format_label, convert_to_list(labels)))
    if len(items) == 1 < len(names) <= MAX_VECTOR_LENGTH:
        items = [f"{items[0]}{index}" for index in range(1, len(names) + 1)]
    if len(items) != len(names):
        raise DegenerateDataError(
            f"labels has {format_count(len(items), 'value')} for "
            f"{format_count(len(names), 'level')}"
        )
    codes, distinct = pd.Index(items).factorize()
    return codes, distinct


def add_na_level(x: Any) -> Factor:
    """Implement `addNA()`."""
    values = convert_to_labels(x)
    labels = [*format_categories(values), "<NA>"]
    codes = np.where(values.isna(), np.intp(len(labels) - 1), values.codes)
    return Factor(pd.Categorical.from_codes(codes, labels))


def fit_releveled_factor(x: Any, ref: Any) -> Function:
    values = convert_to_labels(x)
    if isinstance(x, Factor) and values.ordered and x.contrasts is not None:
        raise InputError("an ordered factor has no reference level")
    is_factor = not isinstance(values, Text) and convert_to_codes(x) is x
    reference = (_find_reference if is_factor else resolve_level)(ref, values)
    template = x if isinstance(x, Factor) else Factor(values)
    return _bind_order(_move_to_front([reference], values.categories), template)


def fit_reordered_factor(x: Any, by: Any, *, decreasing: Any = False) -> Function:
    """Implement `reorder()`, by the mean of `by`."""
    values = convert_to_labels(x)
    means = pd.Series(convert_to_column(by)).groupby(values, observed=False).mean(skipna=False)
    sign = -1 if convert_to_flag("decreasing", decreasing) else 1
    order = values.categories[np.argsort(sign * means.to_numpy(), kind="stable")]
    return _bind_order(order, Factor(values))


def fit_interaction(
    x: Any, *others: Any, drop: Any = False, sep: Any = ".", lex_order: Any = False
) -> Function:
    """Implement `interaction()`. The first factor varies fastest, unless `lex_order` is set."""
    encoders = [fit_as_factor(each) for each in (x, *others)]
    levels = [encode(each).values.categories for encode, each in zip(encoders, (x, *others))]
    if math.prod(map(len, levels)) > _MAX_COMBINATIONS or len(format_label(sep)) > 100:
        raise InputError(f"the limit is {_MAX_COMBINATIONS:,} combinations and a short sep")
    step = 1 if convert_to_flag("lex.order", lex_order) else -1
    texts = [list(map(format_label, each.tolist())) for each in levels[::step]]
    labels = pd.Index([format_label(sep).join(each[::step]) for each in product(*texts)])
    if not labels.is_unique:
        raise InputError(f'two combinations have one label with sep="{sep}". Use another sep')

    def combine_factors(*factors: Any) -> Factor:
        codes = np.array([f(each).values.codes for f, each in zip(encoders, factors)])[::step]
        combined = np.ravel_multi_index(tuple(codes), tuple(map(len, texts)), mode="clip")
        return Factor(pd.Categorical.from_codes(np.where(codes.min(0) < 0, -1, combined), labels))

    if not convert_to_flag("drop", drop):
        return combine_factors
    drop_levels = fit_factor(combine_factors(x, *others))
    return lambda *factors: drop_levels(combine_factors(*factors))


def fit_intervals(
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: Any = False,
    right: Any = True,
    dig_lab: Any = 3,
    ordered_result: Any = False,
) -> Function:
    """Implement `cut()`. A value outside the breaks is missing."""
    edges = _compute_breaks(x, convert_to_numbers(convert_to_list(breaks)))
    is_right = convert_to_flag("right", right)
    is_closed = convert_to_flag("include.lowest", include_lowest)
    digits = checks.validate_integer("dig.lab", convert_to_scalar("dig.lab", dig_lab), 1, 17)
    names = _format_intervals(edges, digits, is_right, is_closed)
    if labels is not False and labels is not None and len(convert_to_list(labels)) != len(names):
        raise InputError(f"labels must have one value for each of the {len(names)} intervals")
    codes, distinct = _apply_labels(pd.Index(names), None if labels is False else labels)
    template = _build_template(distinct, convert_to_flag("ordered_result", ordered_result))
    mapping = np.concatenate([[-1], codes, [-1]])

    def assign_intervals(x: Any, *_: Any) -> Any:
        x = convert_to_numbers(x)
        indices = edges.searchsorted(x, side="left" if is_right else "right")
        if is_closed:
            indices += (x == edges[0]) if is_right else -1 * (x == edges[-1])
        if labels is False:
            return np.where(mapping[indices] < 0, np.nan, indices)
        values = pd.Categorical.from_codes(mapping[indices], dtype=template.values.dtype)
        return replace(template, values=values)

    return assign_intervals


def _compute_breaks(x: Any, breaks: Array) -> Array:
    """A single number is a count of equal intervals, whose ends R widens by 0.1% of the range."""
    values = select_finite(x)
    if len(breaks) == 1:
        count = checks.validate_integer("the number of intervals", breaks[0], 2, checks.MAX_TERMS)
        breaks = np.linspace(values.min(), values.max(), count + 1)
        breaks[[0, -1]] += np.ptp(values) / 1000 * np.array([-1, 1])
    if len(breaks := np.sort(breaks)) < 2 or not (np.diff(breaks) > 0).all():
        raise DegenerateDataError("the breaks must be at least two distinct numbers, with no ties")
    return breaks


def _format_intervals(edges: Array, digits: int, is_right: bool, is_closed: bool) -> list[str]:
    for precision in range(digits, 18):
        texts = [f"{edge + 0:.{precision}g}".replace("inf", "Inf") for edge in edges]
        if len(set(texts)) == len(texts):
            break
    brackets = [["(", "]"] if is_right else ["[", ")"] for _ in edges[1:]]
    if is_closed:
        brackets[0 if is_right else -1] = ["[", "]"]
    return [f"{a}{low},{high}{b}" for (a, b), low, high in zip(brackets, texts, texts[1:])]
