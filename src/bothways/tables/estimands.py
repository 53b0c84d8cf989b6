"""The keywords `terms`, `effect`, `contrast`, `by` and `pairs`, and the functional they define."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, product
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError, build_unknown_name_error, format_list
from bothways.models.batches import Regression
from bothways.models.effects import EFFECT_CONTRASTS, AverageDerivative, AverageEffect, EffectLabel
from bothways.models.family import Family
from bothways.models.functionals import TermSelection
from bothways.models.links import IDENTITY, LOGIT
from bothways.models.registry import FAMILIES
from bothways.tables.counterfactuals import CounterfactualDesign
from bothways.tables.design_matrix import FormulaTerm
from bothways.tables.expressions import Expression
from bothways.tables.formula import Formula
from bothways.tables.formula_functions.values import Factor

_MAX_GROUPS = 100


@dataclass(frozen=True)
class EstimandOptions:
    """The fields are the parameters of `bothways.regress`."""

    terms: str | Sequence[str] | None = None
    effect: str | None = None
    contrast: str | None = None
    by: str | None = None
    pairs: str | None = None

    @property
    def term_names(self) -> list[Any]:
        if self.terms is None:
            return []
        is_single = isinstance(self.terms, str) or not np.iterable(self.terms)
        return [self.terms] if is_single else list(self.terms)

    def validate_keywords(self, formula: Formula, family: Family) -> None:
        """Raise InputError for what is invalid whatever the data."""
        names = self.term_names
        if self.terms is not None and not (names and all(isinstance(n, str) for n in names)):
            raise InputError(f"terms must be a name or a list of names; got {self.terms!r}.")
        for name in ("effect", "by"):
            if not isinstance(value := getattr(self, name), str | None):
                raise InputError(f"{name} must be the name of one column; got {value!r}.")
        if self.effect is None:
            for name in ("contrast", "by", "pairs"):
                if (value := getattr(self, name)) is not None:
                    raise InputError(f"{name}={value!r} needs effect, the name of a column.")
            return
        if self.by == self.effect:
            raise InputError(f"by and effect must be different columns; got {self.by!r} for both.")
        if names:
            raise InputError(
                f"terms selects coefficients, and effect={self.effect!r} replaces them. Give one."
            )
        contrast = checks.validate_choice(
            "contrast", self.contrast or "difference", EFFECT_CONTRASTS
        )
        checks.validate_choice("pairs", self.pairs or "reference", ("reference", "all"))
        if EFFECT_CONTRASTS[contrast].link == LOGIT != family.link:
            raise InputError(
                f'contrast="{contrast}" needs family="binomial". Use contrast="ratio".'
            )
        if contrast == "mean" and self.pairs is not None:
            raise InputError(f'contrast="mean" compares no levels, so omit pairs={self.pairs!r}.')
        if any(self.effect in e.columns for e in (*formula.offsets, *formula.grouping_factors)):
            raise InputError(
                f"effect={self.effect!r} is in an offset, an absorbed factor or a random "
                "intercept, which are held fixed. Write it only among the formula's terms."
            )


def _normalize_term(name: str) -> frozenset[str]:
    """Ignore spaces, backticks, the quote style, ^ for ** and the order in an interaction."""
    for old, new in (" ", ""), ("`", ""), ('"', "'"), ("^", "**"):
        name = name.replace(old, new)
    return frozenset(name.split(":"))


def select_terms(
    names: Sequence[str], formula_terms: Sequence[FormulaTerm], data: Regression
) -> TermSelection:
    """A name is that of a formula term, of a coefficient, or of the column in C(g) or bs(x)."""
    selected = set[str]()
    for name in names:
        key = _normalize_term(name)
        candidates = (
            [c for t in formula_terms if _normalize_term(t.name) == key for c in t.coefficients],
            [term for term in data.terms if _normalize_term(term) == key],
            [c for term in formula_terms if term.columns == {name} for c in term.coefficients],
        )
        if not (matches := set(next(filter(None, candidates), [])) & set(data.terms)):
            choices = [term.name for term in formula_terms if term.coefficients[0] in data.terms]
            raise build_unknown_name_error("name in terms", name, choices)
        selected |= matches
    indices = [index for index, term in enumerate(data.terms) if term in selected]
    return TermSelection(
        terms=tuple(data.terms[index] for index in indices),
        estimand=FAMILIES[data.kind].estimand,
        matrix=np.eye(len(data.terms))[indices],
        indices=tuple(indices),
    )


def _find_levels(design: CounterfactualDesign) -> dict[str, int] | None:
    """Return the index of one row at each level, reference first, or None for a measurement."""
    values, is_numeric = design.observed_values, isinstance(design.observed_values, np.ndarray)
    _, rows = np.unique(values if is_numeric else values.codes, return_index=True)
    values = values.astype(bool) if design.is_boolean and is_numeric else values
    for expression in design.expressions:
        factor = design.values[expression.text]
        if not isinstance(factor, Factor) or len(expression.columns) > 1:
            continue
        if len(set(factor.values.codes[rows])) == len(rows):  # its order is the formula's
            base = getattr(factor.contrasts, "base", None)
            order = sorted(rows, key=lambda i: (factor.values[i] != base, factor.values.codes[i]))
            return {format_level(values[row]): int(row) for row in order}
    if is_numeric and len(rows) > 2:
        return None
    return {format_level(values[row]): int(row) for row in rows}


def format_level(level: Any) -> str:
    return f"{level:.15g}" if isinstance(level, float) else str(level)


def _differentiate_design(design: CounterfactualDesign) -> Array:
    """Return the design's derivative in the column, by central differences within its range."""
    values = design.observed_values
    transforms = [each for each in design.expressions if each.text.strip("`") != design.column]
    if not transforms:
        return np.asarray(design.build_matrix(np.ones_like) - design.build_matrix(np.zeros_like))

    def compute_differences(steps: Array) -> Array:
        high, low = (np.clip(values + s * steps, values.min(), values.max()) for s in (1, -1))
        upper, lower = design.build_matrix(lambda _: high), design.build_matrix(lambda _: low)
        return np.asarray((upper - lower) / (high - low)[design.kept, None])

    magnitudes = np.abs(values)  # a step is relative, since log(x) can span many magnitudes
    scales = np.minimum(values.std(), magnitudes) if values.min() > 0 else values.std()
    steps = np.maximum(1e-5 * scales, 1e-15 * magnitudes)
    derivative, coarse = compute_differences(steps), compute_differences(4 * steps)
    is_smooth = np.abs(coarse - derivative).mean(axis=0) <= 0.01 * np.abs(derivative).mean(axis=0)
    if not is_smooth.all() or any(_has_jump(design, each) for each in transforms):
        raise InputError(
            f'effect="{design.column}" needs a derivative, but '
            f"{format_list(each.text for each in transforms)} has steps or an infinite slope. For "
            "the effect of a category, compute the category as a column first."
        )
    return derivative


def _has_jump(design: CounterfactualDesign, expression: Expression) -> bool:
    """Bisect each row's range of the column towards the larger change. A jump never shrinks."""
    observed, values = design.values[expression.text], design.observed_values
    if type(observed) is not np.ndarray or observed.ndim > 1:
        return isinstance(observed, Factor)  # a spline or polynomial basis is continuous

    def evaluate_points(points: Array) -> Array:
        return np.asarray(design.evaluate_expression(expression, lambda _: points))

    edges = np.linspace(values.min(), values.max(), 17)
    low, high = (np.resize(each, len(values)) for each in (edges[:-1], edges[1:]))
    at_low, at_high = evaluate_points(low), evaluate_points(high)
    for _ in range(40):
        at_middle = evaluate_points(middle := (low + high) / 2)
        is_left = np.abs(at_middle - at_low) > np.abs(at_high - at_middle)
        low, at_low = np.where(is_left, [low, at_low], [middle, at_middle])
        high, at_high = np.where(is_left, [middle, at_middle], [high, at_high])
    return bool((np.abs(at_high - at_low) > 1e-3 * np.ptp(observed)).any())


def _compute_settings(design: CounterfactualDesign, indices: list[int], rows: list[int]) -> Array:
    """Return the design's columns at `indices` with the level of each of `rows`, (S, n or 1, c)."""
    own_terms = [term for term in design.terms if any(design.column in e.columns for e in term)]
    if all(set(each.columns) == {design.column} for term in own_terms for each in term):
        return np.asarray(design.x[np.ix_(rows, indices)][:, None])
    size = len(rows) * design.row_count * len(indices)
    name = "the effect's levels times rows times coefficients"
    checks.validate_integer(name, size, 0, checks.MAX_DESIGN_ELEMENTS)
    selectors = (itemgetter(np.full(design.row_count, row)) for row in rows)
    return np.stack([design.build_matrix(selector)[:, indices] for selector in selectors])


def _compute_group_weights(
    data: Regression, by: str | None, groups: pd.Categorical | None
) -> tuple[list[str], Array]:
    """Return the groups' names, and each row's weight in each group's average, (G, n)."""
    counts, weights = data.observations_per_row, np.ones(data.x.shape[1])
    weights = weights if counts is None else counts
    if data.has_sampling_weights:
        weights = weights * np.asarray(data.weights)
    if groups is None:
        return [""], (weights / weights.sum())[None]
    if len(groups.categories) > _MAX_GROUPS:
        raise InputError(
            f"by={by!r} has {len(groups.categories):,} values, above the limit of {_MAX_GROUPS}. "
            "Compute a column of categories first."
        )
    weights = weights * (groups.codes == np.arange(len(groups.categories))[:, None])
    names = [f"{by}={format_level(label)}" for label in groups.categories]
    return names, weights / weights.sum(axis=1, keepdims=True)


def _compute_two_sds(design: CounterfactualDesign, data: Regression) -> float:
    values, weights = (
        design.observed_values[design.kept],
        _compute_group_weights(data, None, None)[1][0],
    )
    return float(2 * np.sqrt(weights @ (values - weights @ values) ** 2))


def _list_comparisons(
    levels: list[str], options: EstimandOptions
) -> tuple[list[tuple[str | None, str | None]], Array]:
    """Return each comparison's level and reference, and its signs on the settings, (C, S)."""
    identity = np.eye(len(levels))
    if options.contrast == "mean":
        return [(level, None) for level in levels], identity
    pairs = [
        (b, a) for a, b in combinations(range(len(levels)), 2) if options.pairs == "all" or not a
    ]
    checks.validate_integer("the number of pairs of levels", len(pairs), 1, checks.MAX_TERMS)
    signs = np.array([identity[b] - identity[a] for b, a in pairs])
    return [(levels[b], levels[a]) for b, a in pairs], signs


def _format_label(label: EffectLabel, column: str) -> str:
    """A number alone would be ambiguous in a claim, so a numeric level's mean is column=level."""
    name = column if label.level is None else label.level
    if label.reference is not None:
        name = f"{name} vs {label.reference}"
    elif label.level is not None and pd.notna(pd.to_numeric(name, errors="coerce")):
        name = f"{column}={name}"
    return f"{name} | {label.group}" if label.group else name


def build_average_effect(
    options: EstimandOptions,
    design: CounterfactualDesign,
    formula_terms: Sequence[FormulaTerm],
    data: Regression,
    groups: pd.Categorical | None,
) -> AverageEffect:
    """`groups` holds the `by` column, in the rows of `data`."""
    family, column, x = FAMILIES[data.kind], design.column, data.x[0]
    link = family.link
    if not design.expressions:
        choices = dict.fromkeys(name for term in formula_terms for name in sorted(term.columns))
        raise build_unknown_name_error("effect (a column among the terms)", column, choices)
    if missing_count := pd.isna(design.observed_values).sum():
        raise InputError(
            f'effect="{column}" is missing in {missing_count:,} of the rows that the formula '
            "keeps. Compute the column with its replacement values first."
        )
    contrast = EFFECT_CONTRASTS[options.contrast or "difference"]
    own_names = {c for term in formula_terms if column in term.columns for c in term.coefficients}
    design_names = [name for term in formula_terms for name in term.coefficients]
    indices = np.flatnonzero(np.isin(design_names, list(own_names))).tolist()
    pairs: list[tuple[str | None, str | None]]
    if (levels := _find_levels(design)) is None:
        if not contrast.is_difference or options.pairs is not None:
            keyword = f"pairs={options.pairs!r}" if options.pairs else f"contrast={contrast.name!r}"
            raise InputError(
                f"{keyword} needs levels, but {column} is a number with more than two values. Omit "
                f"it for the average slope, or write C({column}) in the formula."
            )
        settings = _differentiate_design(design)[None][..., indices]
        pairs, comparisons = [(None, None)], np.ones((1, 1))
    else:
        settings = _compute_settings(design, indices, list(levels.values()))
        pairs, comparisons = _list_comparisons(list(levels), options)
    if not np.isfinite(settings).all():
        raise InputError(
            f'effect="{column}" sets {column} to each level in every row, and a term is then not '
            "finite, or has a level that the data lack. Write the interaction with a colon."
        )
    for (level, reference), signs in zip(pairs, comparisons):
        if (
            reference is not None
            and not np.tensordot(signs[signs != 0], settings[signs != 0], 1).any()
        ):
            raise InputError(
                f'effect="{column}" compares {level} with {reference}, but the formula treats them '
                "alike. Compute the categories that it distinguishes as a column first."
            )
    group_names, weights = _compute_group_weights(data, options.by, groups)
    labels = tuple(EffectLabel(*pair, group) for group, pair in product(group_names, pairs))
    checks.validate_integer("the number of effects", len(labels), 1, checks.MAX_TERMS)
    effect = (AverageEffect if levels else AverageDerivative)(
        terms=tuple(_format_label(label, column) for label in labels),
        estimand=contrast.build_estimand(link) if levels else contrast.estimand,
        scale=contrast.scale,
        is_simultaneous=options.pairs == "all" and len(labels) > 1,
        column=column,
        column_unit=1.0 if levels else _compute_two_sds(design, data),
        contrast=contrast,
        labels=labels,
        link=link,
        mean_name=family.mean_name,
        x=x,
        offset=0.0
        if data.offset is None or family.has_exposure
        else data.offset,  # per unit of exposure
        column_indices=np.flatnonzero(np.isin(data.terms, list(own_names))),
        settings=settings,
        comparisons=comparisons,
        weights=weights,
    ).linearize_if_constant()
    if (
        data.absorbed
        and effect.uses_fixed_columns
        and (effect.matrix is None or contrast.name == "mean")
    ):
        supported = "difference" if link == IDENTITY else "ratio"
        raise InputError(
            f'with absorbed effects, contrast="{contrast.name}" depends on their values. Use '
            f'contrast="{supported}"{"" if link == IDENTITY else " without interactions"}, or '
            "write the factors as terms, as in + C(g)."
        )
    return effect
