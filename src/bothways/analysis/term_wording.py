"""State a regression's estimate in the words of its data: columns, levels and units."""

import re
from typing import Any

import numpy as np

from bothways.analysis.statements import Wording, describe_estimate
from bothways.analysis.verdict import ClaimEvidence
from bothways.core.errors import format_list
from bothways.tables.complete_rows import format_term
from bothways.tables.estimands import format_level
from bothways.tables.expressions import Expression
from bothways.tables.formula_functions.values import Factor
from bothways.tables.model_frame import ModelFrame

_MAX_LISTED_COVARIATES = 4
_RECODING = re.compile(r"[\w.]+\(([^,()]+)[,)]")


def describe_regression_estimate(evidence: ClaimEvidence, model: ModelFrame) -> Wording:
    claim, terms = evidence.claim, model.data.terms
    if claim.term not in terms or not np.isfinite(evidence.primary.estimate):
        return describe_estimate(evidence, claim.term)
    if claim.is_exponentiated and not evidence.estimand.scale:
        return describe_estimate(evidence, claim.term)
    if not model.predictors and not model.data.absorbed:
        name = f"The {evidence.scale_name or 'mean'} of {get_outcome_name(model)}"
        return Wording(f"{name} is {evidence.format_number(evidence.primary.estimate)}")
    for expression in _list_main_effects(model):
        if comparison := _find_comparison(model, expression, claim.term):
            suffix = _describe_moderators(model, expression)
            suffix += _describe_covariates(model, set(expression.columns), excludes_moderators=True)
            return _describe_comparison(evidence, get_outcome_name(model), *comparison, suffix)
    name = claim.term if evidence.scale_name else f"The coefficient of {claim.term}"
    return describe_estimate(evidence, name)


def describe_effect_estimate(evidence: ClaimEvidence, model: ModelFrame) -> Wording:
    effect, term = evidence.evaluator.effect, evidence.claim.term
    if effect is None or term not in effect.terms or not np.isfinite(evidence.primary.estimate):
        return describe_estimate(evidence, term)
    label, outcome = effect.labels[effect.terms.index(term)], get_outcome_name(model)
    suffix = f", where {label.group}" if label.group else ""
    columns = {effect.column, model.specification.estimands.by or effect.column}
    suffix += _describe_covariates(model, columns, excludes_moderators=False)
    setting = f"{effect.column} = {label.level}" if label.level else f"each unit of {effect.column}"
    if effect.contrast.is_difference:
        if not effect.has_constant_jacobian:
            outcome = f"The {effect.mean_name} of {outcome}"
        average = "" if label.level or effect.matrix is not None else " on average"
        return _describe_comparison(evidence, outcome, setting, label.reference, average + suffix)
    number = evidence.format_number(evidence.primary.estimate)
    against = f" against {label.reference}" if label.reference else ""
    return Wording(f"The {effect.quantity} of {outcome} is {number} for {setting}{against}{suffix}")


def get_outcome_name(model: ModelFrame) -> str:
    if model.data.trials is not None:
        return model.specification.formula.response[0].text
    return model.outcome_description.partition(", against ")[0].removesuffix(" per row")


def get_factor_name(expression: Expression, value: Any) -> str:
    """Return the column's name for a recoding such as C(g), and otherwise the expression."""
    match = (
        _RECODING.match(expression.text)
        if isinstance(value, Factor) and len(expression.columns) == 1
        else None
    )
    return (
        match[1] if match and match[1].strip("`") in expression.columns else expression.text
    ).strip("`")


def _list_main_effects(model: ModelFrame) -> list[Expression]:
    """Return the main effects whose columns enter no other expression, as x does in I(x^2)."""
    expressions = {each.text: each for term in model.formula_terms for each in term}.values()
    return [
        term[0]
        for term in model.formula_terms
        if len(term) == 1
        and all(
            other.text == term[0].text or not set(other.columns) & set(term[0].columns)
            for other in expressions
        )
    ]


def _find_reference_level(model: ModelFrame, expression: Expression) -> Any:
    """Return the one level that has no coefficient under treatment coding, or else None."""
    levels, terms = model.predictors[expression.text].values.categories, set(model.data.terms)
    omitted = [level for level in levels if f"{expression.text}[T.{level}]" not in terms]
    return omitted[0] if len(omitted) == 1 else None


def _find_comparison(
    model: ModelFrame, expression: Expression, term: str
) -> tuple[str, str | None] | None:
    """Return the two settings that `term` compares, or a unit and None for a slope."""
    value = model.predictors[expression.text]
    name = get_factor_name(expression, value)
    if isinstance(value, Factor):
        levels = [k for k in value.values.categories if term == f"{expression.text}[T.{k}]"]
        reference = _find_reference_level(model, expression) if levels else None
        if reference is None:
            return None
        return f"{name} = {format_level(levels[0])}", format_level(reference)
    if term != expression.text:
        return None
    low, high = value.min(), value.max()
    if high - low == 1 and ((value == low) | (value == high)).all():
        return f"{name} = {high:g}", f"{low:g}"
    return f"each unit of {name}", None


def _describe_comparison(
    evidence: ClaimEvidence, outcome: str, setting: str, reference: str | None, suffix: str
) -> Wording:
    estimate = evidence.primary.estimate
    number = evidence.format_number(estimate)
    if evidence.scale_name:
        against = f" against {reference}" if reference else ""
        return Wording(
            f"The {evidence.scale_name} of {outcome} is {number} for {setting}{against}{suffix}"
        )
    change = f"{number.lstrip('-')} {'lower' if estimate < 0 else 'higher'}"
    condition = f"with {setting} than with {reference}" if reference else f"for {setting}"
    return Wording(f"{outcome} is {change} {condition}{suffix}", is_comparative=True)


def _list_moderators(model: ModelFrame, columns: set[str]) -> list[Expression]:
    """Return the other factors of the interactions that involve `columns`."""
    moderators = {
        each.text: each
        for term in model.formula_terms
        if any(columns & set(factor.columns) for factor in term)
        for each in term
        if not columns & set(each.columns)
    }
    return list(moderators.values())


def _describe_moderators(model: ModelFrame, expression: Expression) -> str:
    """Name the values of the interacting variables at which a main effect is estimated."""
    settings = []
    for moderator in _list_moderators(model, set(expression.columns)):
        value = model.predictors[moderator.text]
        name = get_factor_name(moderator, value)
        if isinstance(value, Factor):
            level = _find_reference_level(model, moderator)
            settings.append(
                f"the baseline of {name}" if level is None else f"{name} = {format_level(level)}"
            )
        else:
            is_outside = type(value) is np.ndarray and not value.min() <= 0 <= value.max()
            settings.append(f"{name} = 0{' (outside the data)' * is_outside}")
    return f", at {format_list(settings, _MAX_LISTED_COVARIATES)}" if settings else ""


def _describe_covariates(model: ModelFrame, columns: set[str], excludes_moderators: bool) -> str:
    if excludes_moderators:
        columns = columns.union(*(each.columns for each in _list_moderators(model, columns)))
    names = [name for term in model.formula_terms for each in term for name in each.columns]
    names += map(format_term, model.specification.formula.absorbed)
    others = [name for name in dict.fromkeys(names) if name not in columns]
    return f", adjusted for {format_list(others, _MAX_LISTED_COVARIATES)}" if others else ""
