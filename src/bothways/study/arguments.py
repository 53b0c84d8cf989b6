"""Validate the arguments of `Study` that depend on each other."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from bothways.core.errors import InputError, format_list
from bothways.methods.catalogue import apply_prior, resolve_methods
from bothways.scenarios.base import Scenario
from bothways.study.definition.cells import Cell


def drop_none_values(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}


def resolve_scenario(scenario: Any, model_keywords: Mapping[str, Any]) -> Any:
    """Return a function or an instance of a built-in scenario."""
    is_class = isinstance(scenario, type) and dataclasses.is_dataclass(scenario)
    if is_class and hasattr(scenario, "draw"):
        scenario = scenario()
    if callable(scenario):
        return scenario
    if not isinstance(scenario, Scenario):
        raise InputError(
            f"scenario must be from bothways.scenarios or a function of rng, not {scenario!r}."
        )
    if model_keywords:
        raise InputError(
            f"{format_list(model_keywords)} cannot be used with {type(scenario).__name__}, "
            "which sets its own model. Pass a function that returns a data frame instead."
        )
    return scenario


def resolve_study_methods(
    methods: Any, prior: Any, scenario: Any, cells: Sequence[Cell]
) -> dict[str, Any]:
    """Return the methods by label, with `prior` set in those that take one."""
    has_fixed_kind = not callable(scenario) and not any(
        cell.values.keys() & {"contrast", "family"} for cell in cells
    )
    labelled = resolve_methods(methods, scenario.kind if has_fixed_kind else None)
    if prior is None:
        return labelled
    updated = apply_prior(labelled, prior)
    if all(updated[label] is method for label, method in labelled.items()):
        raise InputError(
            f"none of the methods ({format_list(labelled)}) takes the prior. Add bayes to methods, "
            "or omit prior."
        )
    return updated
