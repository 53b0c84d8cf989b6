"""Check that a study can run its cells, and describe it for its results."""

import dataclasses
from collections.abc import Sequence

from bothways.core import checks
from bothways.core.errors import InputError, build_unknown_name_error
from bothways.core.signatures import get_signature
from bothways.methods.base import BuiltIn
from bothways.methods.catalogue import (
    describe_method,
    validate_method_kind,
)
from bothways.models.registry import MODELS
from bothways.report.metadata import Metadata, get_versions
from bothways.scenarios.discrete import DiscreteScenario
from bothways.study.definition.cells import Cell, format_field
from bothways.study.definition.specification import StudySpecification


def validate_cell(specification: StudySpecification, cell: Cell) -> int:
    """Raise InputError if `cell` cannot run. Return its term count, or 1 if that is unknown."""
    if not specification.has_built_in_scenario:
        signature = get_signature(specification.scenario)
        try:
            if "rng" in signature.parameters:  # `solve` may supply a missing argument later
                signature.bind_partial(rng=None, **cell.values)
            else:
                signature.bind_partial(None, **cell.values)
        except TypeError as error:
            for name in cell.values.keys() - signature.parameters.keys():
                raise build_unknown_name_error(
                    "grid key", name, list(signature.parameters)[1:]
                ) from None
            raise InputError(f"the scenario must take rng and the grid's keys: {error}.") from None
        return 1
    scenario = specification.get_scenario(cell)
    built_ins = [method for method in specification.methods.values() if isinstance(method, BuiltIn)]
    for method in built_ins:
        validate_method_kind(method, scenario.kind)
    for values_by_term in (specification.truth, specification.null):
        if isinstance(values_by_term, dict) and len(built_ins) == len(specification.methods):
            for term in values_by_term:
                checks.validate_choice("term", term, scenario.truth)
    return len(scenario.truth)


def build_metadata(
    specification: StudySpecification, cells: Sequence[Cell], is_simulation: bool = False
) -> Metadata:
    scenario = specification.scenario
    name = getattr(scenario, "__name__", type(scenario).__name__)
    has_test = True
    if specification.has_built_in_scenario:
        estimand = MODELS[specification.get_scenario(cells[0]).kind].estimand
        has_test = estimand.has_default_test or specification.null is not None
        fields = [f.name for f in dataclasses.fields(scenario) if f.repr]
        fixed_fields = [
            f"{k}={format_field(getattr(scenario, k))}" for k in fields if k not in cells[0].values
        ]
        name += f"({', '.join(fixed_fields)})"
    if specification.model_keywords:
        name += f", with {specification.describe_model()}"
    is_discrete = isinstance(scenario, DiscreteScenario)
    uses_draws = not is_discrete and any(
        hasattr(method, "draws") for method in specification.methods.values()
    )
    truth = "a function of the cell" if callable(specification.truth) else specification.truth
    null = "a function of the cell" if callable(specification.null) else specification.null
    methods = {variant.name: variant.base for variant in specification.variants.values()}
    return Metadata(
        methods={name: describe_method(method) for name, method in methods.items()},
        schools={name: method.school for name, method in methods.items()},
        level=specification.levels[0],
        levels=specification.levels if len(specification.levels) > 1 else (),
        alternative=specification.alternative,
        draws=specification.draws if uses_draws else None,
        seed=specification.seed if is_simulation else None,
        versions=get_versions(),
        scenario=name,
        truth="set by the scenario" if truth is None else str(truth),
        null="no effect" if null is None else str(null),
        has_test=has_test,
    )
