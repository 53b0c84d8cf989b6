"""The design matrix of a formula's terms, from the values of their expressions."""

import math
from itertools import combinations, compress, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy import formulaic
lazy from formulaic.parser import types as formulaic_types
lazy from formulaic.transforms import C

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import DegenerateDataError, InputError, format_count, format_list
from bothways.tables.formula import Term
from bothways.tables.formula_functions.values import Basis, Factor


class FormulaTerm(NamedTuple):
    """A term's `factors` as text, the `columns` that they read, and its `coefficients`."""

    name: str
    factors: frozenset[str]
    columns: frozenset[str]
    coefficients: tuple[str, ...]


def describe_terms(terms: list[Term], names_by_term: list[tuple[str, ...]]) -> list[FormulaTerm]:
    return [
        FormulaTerm(
            ":".join(factor.text for factor in term) or "Intercept",
            frozenset(factor.text for factor in term),
            frozenset(column for factor in term for column in factor.columns),
            names,
        )
        for term, names in zip(terms, names_by_term, strict=True)
        if names
    ]


@np.errstate(all="ignore")  # `validate_design` reports an overflow
def build_design_matrix(
    terms: list[Term], values: dict[str, Any], row_count: int
) -> tuple[Array, list[tuple[str, ...]]]:
    """Return the matrix and each term's column names. `values` is keyed by `Expression.text`."""
    margins = find_omitted_margins(terms, values)
    terms = sorted([*terms, *margins], key=len)  # their columns are removed after the coding
    min_column_count = _validate_size(terms, values, row_count)
    if all(type(value) is np.ndarray and value.ndim == 1 for value in values.values()):
        # Numeric columns need no contrast coding, and formulaic would take longer than the fit.
        names_by_term: list[tuple[str, ...]] = [
            (":".join(factor.text for factor in term) or "Intercept",) for term in terms
        ]
        x = np.empty((len(terms), row_count)).T
        for column, term in zip(x.T, terms):
            column[:] = values[term[0].text] if term else 1
            for expression in term[1:]:
                column *= values[expression.text]
    else:
        x, names_by_term = _encode_terms(terms, values, row_count)
    names = [name for each in names_by_term for name in each]
    if len(set(names)) < len(names) or len(names) != x.shape[1] or len(names) < min_column_count:
        raise InputError(
            f"two terms have the same name among {format_list(names)}. Rename a column."
        )
    if not margins:
        return x, names_by_term
    is_kept = [term not in margins for term in terms]
    is_kept_column = np.repeat(is_kept, list(map(len, names_by_term)))
    return x[:, is_kept_column], list(compress(names_by_term, is_kept))


def find_omitted_margins(terms: list[Term], values: dict[str, Any]) -> list[Term]:
    """Return the margins that R's coding assumes, although no term spans them.

    R codes the factor g in x:g by contrasts if x is part of any earlier term, even of x:z.
    """
    factors = {text for text, value in values.items() if isinstance(value, Factor)}
    indices = {frozenset(each.text for each in term): i for i, term in enumerate(terms)}
    margins: dict[frozenset[str], Term] = {}
    is_first_factor = all(terms)  # without an intercept, it keeps all of its levels
    for texts, index in indices.items():
        for margin in (texts - {each.text} for each in terms[index] if each.text in factors):
            if is_first_factor:
                is_first_factor = False
                continue
            if margin and margin not in indices and margin not in margins:
                extras = [other - margin for other in islice(indices, index) if margin < other]
                if extras and not any(extra <= factors for extra in extras):
                    margins[margin] = tuple(each for each in terms[index] if each.text in margin)
    return list(margins.values())


def _validate_size(terms: list[Term], values: dict[str, Any], row_count: int) -> int:
    """Return a lower bound on the number of columns. Check the limits before any allocation."""
    levels = {
        text: value.values.categories for text, value in values.items() if isinstance(value, Factor)
    }
    for text, categories in levels.items():
        if len(categories) == 1:
            raise DegenerateDataError(
                f'"{text}" has only the level "{categories[0]}" in the rows used. Remove it.'
            )
    sizes = {text: value.column_count for text, value in values.items() if isinstance(value, Basis)}
    column_count = _count_columns(terms, {k: len(each) for k, each in levels.items()}, sizes)
    max_levels = max(map(len, levels.values()), default=0)
    if (
        column_count <= checks.MAX_TERMS
        and column_count * row_count <= checks.MAX_DESIGN_ELEMENTS
        and max_levels < max(row_count, 3)
    ):
        return column_count
    hints = (
        f' "{text}" has {max_levels:,} levels, and each takes a coefficient. Check whether it is '
        "an ID that was included by mistake: removing a term changes what the others estimate."
        for text, categories in levels.items()
        if len(categories) == max_levels > 2
    )
    raise InputError(
        f"the model is too large: {format_count(column_count, 'coefficient')} on "
        f"{format_count(row_count, 'row')}. The limits are {checks.MAX_TERMS:,} coefficients, "
        "fewer "
        f"than the rows, and {checks.MAX_DESIGN_ELEMENTS:,} rows times "
        f"coefficients.{next(hints, '')}"
    )


def _count_columns(terms: list[Term], level_counts: dict[str, int], sizes: dict[str, int]) -> int:
    """Return the dimension of the terms' span, or a lower bound once that is above the limit.

    A term spans its numeric columns times the contrasts of each subset of its factors.
    """
    counts: dict[frozenset[str], int] = {}
    for term in terms:
        factors = [each.text for each in term if each.text in level_counts]
        others = [each.text for each in term if each.text not in level_counts]
        size = math.prod(sizes.get(text, 1) for text in others)
        cell_count = size * math.prod(level_counts[text] for text in factors)
        if cell_count > checks.MAX_TERMS:
            return min(cell_count, 10**15)
        for subset in (c for k in range(len(factors) + 1) for c in combinations(factors, k)):
            contrast_count = math.prod(level_counts[text] - 1 for text in subset)
            counts[frozenset([*others, *subset])] = size * contrast_count
    return sum(counts.values())


def validate_design(x: Array, names_by_term: list[tuple[str, ...]]) -> None:
    """Raise InputError if a product or a power of finite values has overflowed."""
    if not np.isfinite(x).all():
        names = np.array([name for each in names_by_term for name in each])
        raise InputError(
            f"{format_list(names[~np.isfinite(x).all(axis=0)], 4)} cannot be computed: the values "
            "are too large. Rescale the columns."
        )


def _encode_terms(
    terms: list[Term], values: dict[str, Any], row_count: int
) -> tuple[Array, list[tuple[str, ...]]]:
    """Apply formulaic's contrast coding. It looks `values` up by name, and evaluates no code."""
    context = {
        text: C(pd.Series(value.values), value.contrasts, levels=list(value.values.categories))
        if isinstance(value, Factor)
        else _compute_basis(text, value)
        if isinstance(value, Basis)
        else value
        for text, value in values.items()
    }
    intercept = [formulaic_types.Factor("1", eval_method="literal")]
    formula = formulaic.SimpleFormula(
        formulaic_types.Term(
            [formulaic_types.Factor(factor.text, eval_method="lookup") for factor in term]
            or intercept
        )
        for term in terms
    )
    spec = formulaic.ModelSpec(formula, output="numpy", na_action="ignore")
    try:
        matrix = spec.get_model_matrix(pd.DataFrame(index=range(row_count)), context=context)
    except ValueError, TypeError, AttributeError:
        coded = [text for text, value in values.items() if getattr(value, "contrasts", None)]
        raise InputError(
            f"the coding of {format_list(coded) or 'the terms'} does not fit the levels in the "
            "rows used."
        ) from None
    names = [tuple(map(str, each.columns)) for each in matrix.model_spec.structure]
    return np.asarray(matrix, float), names


def _compute_basis(text: str, basis: Basis) -> Any:
    try:
        return basis.transform(basis.x)
    except ValueError:
        raise DegenerateDataError(
            f'"{text}" cannot be computed: the column has too few distinct values for its knots.'
        ) from None
