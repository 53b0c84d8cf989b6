"""The model frame: a regression's arrays, built from a formula and the complete rows of a table."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import DegenerateDataError, InputError, format_count, format_list
from bothways.models.absorbed.validation import validate_level_counts
from bothways.models.batches import Regression
from bothways.tables.complete_rows import CompleteRows, format_term, get_grouping_keys
from bothways.tables.counterfactuals import CounterfactualDesign
from bothways.tables.design_matrix import (
    FormulaTerm,
    build_design_matrix,
    describe_terms,
    find_omitted_margins,
    validate_design,
)
from bothways.tables.estimands import build_average_effect, select_terms
from bothways.tables.exposure import describe_exposure, validate_exposures, validate_offset_range
from bothways.tables.expressions import Expression
from bothways.tables.formula import Term
from bothways.tables.formula_functions.factors import build_factor
from bothways.tables.model_specification import ModelSpecification
from bothways.tables.response import Response
from bothways.tables.table import Table

_UNNAMED_HEADERS = ("", "Unnamed: 0")


@dataclass(frozen=True)
class ModelFrame:
    """A regression's `data`, with what is needed to describe it in terms of the source `table`."""

    data: Regression
    table: Table
    row_indices: Array  # the index in `table` of each row of `data`
    used_columns: list[str]  # the columns that the model reads
    outcome_description: str  # a description of what is modelled
    cluster_column: str | None  # the name of the first cluster column, or of the random group
    cluster_labels: list[Any]  # the label of each cluster code
    notes: list[str]
    specification: ModelSpecification
    formula_terms: list[Term]
    predictors: dict[str, Any]  # by `Expression.text`
    predictor_rows: Any  # the index that selects the rows of `data` from a predictor
    term_columns: list[FormulaTerm]  # the columns of x for each of `formula_terms`

    @property
    def absorbed_names(self) -> list[str]:
        return list(map(format_term, self.specification.formula.absorbed))


def build_model_frame(specification: ModelSpecification, table: Table) -> ModelFrame:
    """Evaluate the formula on the rows of `table` that have no missing value or zero weight."""
    checks.validate_integer("the number of rows", len(table), 1, checks.MAX_ROWS)
    specification = specification.resolve_constants(table.column_names)
    formula, notes = specification.formula, list(table.notes)
    terms = formula.expand_terms(_select_dot_columns(specification, table, notes))
    predictors = {expression.text: expression for term in terms for expression in term}
    factor_names = {
        each.text for term in (*formula.absorbed, formula.random_group) for each in term
    }
    for expression in formula.response:
        if expression.text in predictors or expression.text in factor_names:
            raise InputError(
                f'"{expression.text}" is on both sides of the formula. Remove it from one.'
            )
    if formula.absorbed and not any(terms):
        raise InputError(
            f'the formula "{formula.text}" has no terms before the "|", and absorbed effects are '
            "not reported. Add a term, or write the factors as terms, as in ~ C(g)."
        )
    if formula.absorbed and all(terms):  # the effects span the intercept
        terms = [(), *terms]
    if not terms:
        raise InputError(f'the formula "{formula.text}" has no terms. For the mean alone, use ~ 1.')
    checks.validate_integer(
        "the number of rows times the formula's variables",
        len(table) * (len(predictors) + len(formula.offsets) + len(formula.grouping_factors)),
        0,
        checks.MAX_DESIGN_ELEMENTS,
    )
    expressions = [*formula.response, *predictors.values(), *formula.offsets]
    expressions += [factor for factor in formula.grouping_factors if not factor.is_column]
    cluster_terms: list[Term] = [
        (Expression.from_column(name),) for name in specification.cluster_columns
    ]
    keys = get_grouping_keys([*formula.grouping_factors, *(term[0] for term in cluster_terms)])
    weight_column, options = specification.weight_column, specification.estimands
    keys += [(name, "inferred") for name in [weight_column] if name is not None]
    keys += [(name, "labels") for name in [options.by] if name is not None]
    frequency_column = weight_column if specification.weight_type == "frequency" else None
    rows = CompleteRows(table, expressions, keys, notes, formula.columns, frequency_column)
    weights = None if weight_column is None else _drop_zero_weights(specification, rows, notes)
    row_indices, columns = rows.indices, rows.columns
    full_rank_factors = _find_full_rank_factors(terms)

    def evaluate_expression(expression: Expression) -> Any:
        value = rows.get_values(expression)
        if expression.text in full_rank_factors and rows.is_boolean(expression):
            return build_factor(np.asarray(value, bool))
        return value

    response = Response(formula, [*map(evaluate_expression, formula.response)], table, row_indices)
    y, trials, description = response.encode_values(specification.family)
    if specification.family.has_exposure:
        description += f" per {describe_exposure(formula.offsets)}"
        validate_exposures(formula.offsets, columns, table, row_indices)
    values = {text: evaluate_expression(expression) for text, expression in predictors.items()}
    full_x, names_by_term = build_design_matrix(terms, values, len(row_indices))
    x = full_x
    validate_design(x, names_by_term)
    if margins := format_list(map(format_term, find_omitted_margins(terms, values))):
        notes.append(
            f"As in R, an interaction is coded as if the formula had {margins}, so it has no "
            f"coefficient at the reference level. To estimate one, add {margins} to the formula."
        )
    formula_terms = describe_terms(terms, names_by_term)
    term_names = tuple(name for names in names_by_term for name in names)
    if formula.absorbed:
        x, term_names = x[:, 1:], term_names[1:]
    if trials is not None and not trials.all():
        notes.append(f"Dropped {format_count((trials == 0).sum(), 'row')} with no trials.")
    kept: Any = slice(None) if trials is None else trials > 0

    @cache
    def encode_term(term: Term) -> tuple[Array, list[Any]]:
        return rows.encode_groups(term, kept)

    def evaluate_offset(expression: Expression) -> Any:
        if not isinstance(value := rows.get_values(expression), np.ndarray):
            raise InputError(f"the offset {expression.text} must be one column of numbers.")
        return value[kept]

    cluster_terms = cluster_terms or [term for term in [formula.random_group] if term]
    clusters = [*map(encode_term, cluster_terms), (None, []), (None, [])]
    data = Regression(
        x[None, kept],
        y[None, kept],
        term_names,
        specification.family.kind,
        cluster=clusters[0][0],
        trials=None if trials is None else trials[kept],
        offset=np.asarray(sum(map(evaluate_offset, formula.offsets))) if formula.offsets else None,
        weights=None if weights is None else weights[kept],
        weight_type=specification.weight_type,
        second_cluster=clusters[1][0],
        absorbed=tuple(encode_term(term)[0] for term in formula.absorbed),
        groups=encode_term(formula.random_group)[0] if formula.random_group else None,
    )
    if data.absorbed:
        validate_level_counts(list(map(format_term, formula.absorbed)), data.absorbed)
    if specification.family.has_exposure and data.offset is not None:
        validate_offset_range(data.offset, table, row_indices)
    if options.effect is not None:
        is_boolean = (options.effect, "inferred") in columns and table.is_boolean(options.effect)
        design = CounterfactualDesign(
            terms, values, columns, full_x, rows.calls, kept, options.effect, is_boolean
        )
        groups = build_factor(columns[options.by, "labels"][kept]).values if options.by else None
        effect = build_average_effect(options, design, formula_terms, data, groups)
        data = replace(data, functional=effect)
    elif options.terms is not None:
        data = replace(data, functional=select_terms(options.term_names, formula_terms, data))
    return ModelFrame(
        data,
        table,
        row_indices[kept],
        [name for name, _ in columns],
        description,
        format_term(cluster_terms[0]) if cluster_terms else None,
        clusters[0][1],
        notes,
        specification,
        terms,
        values,
        kept,
        formula_terms,
    )


def _select_dot_columns(
    specification: ModelSpecification, table: Table, notes: list[str]
) -> list[str]:
    """Return the columns that "." stands for: all named ones without another role."""
    formula = specification.formula
    if not formula.has_dot:
        return []
    response_columns = {name for expression in formula.response for name in expression.columns}
    names = [name for name in table.column_names if name not in response_columns]
    unnamed = table.frame.loc[:, [name in _UNNAMED_HEADERS for name in table.column_names]]
    if unnamed.replace("", None).notna().any(axis=None):
        notes.append('"." leaves out the columns that have no name, such as row numbers.')
    expressions = (*formula.offsets, *formula.grouping_factors)
    reserved = [*specification.design_columns, *(n for e in expressions for n in e.columns)]
    if omitted := [name for name in names if name in reserved]:
        notes.append(
            f'"." leaves out {format_list(omitted)}, which the model uses in another role.'
        )
    return [name for name in names if name not in (*_UNNAMED_HEADERS, *omitted)]


def _drop_zero_weights(
    specification: ModelSpecification, rows: CompleteRows, notes: list[str]
) -> Array:
    """Return the remaining weights. Raise InputError, naming the row, for an invalid one."""
    name, table, row_indices = str(specification.weight_column), rows.table, rows.indices
    weights = table.parse_numbers(name)[row_indices]
    is_count = specification.weight_type == "frequency"
    for index in np.flatnonzero((weights < 0) | (is_count & (weights % 1 != 0))):
        reason = "cannot be negative" if weights[index] < 0 else "must be an integer"
        raise InputError(
            f"{table.format_row(int(row_indices[index]))}: {name} is {weights[index]:g}, but a "
            f"{specification.weight_type} weight {reason}."
        )
    if not weights.any():
        raise DegenerateDataError(f"every weight in {name} is 0.")
    if weights.all():
        return weights
    notes.append(f"Dropped {format_count((weights == 0).sum(), 'row')} with weight 0.")
    rows.select_rows(weights > 0)
    return np.asarray(weights[weights > 0])


def _find_full_rank_factors(terms: list[Term]) -> set[str]:
    """Return the factors of terms whose margin is absent, such as b in x:b without x.

    Such a factor is coded with all of its levels, so a boolean cannot be one 0/1 column.
    """
    factor_sets = {frozenset(expression.text for expression in term) for term in terms}
    return {text for term in factor_sets for text in term if term - {text} not in factor_sets}
