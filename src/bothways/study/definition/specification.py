"""A study's scenario, methods and settings, and the data and true values that they define."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from bothways.core.data import Array, Sample
from bothways.core.errors import InputError, build_unknown_name_error
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.core.signatures import get_signature
from bothways.core.streams import Stream
from bothways.methods.base import BuiltIn
from bothways.methods.catalogue import format_setting
from bothways.methods.function_method import FunctionMethod, format_user_traceback
from bothways.methods.function_results import split_qualified_term
from bothways.models.batches import Batch
from bothways.models.effects import EFFECT_CONTRASTS
from bothways.models.registry import get_default_null
from bothways.scenarios.base import Scenario
from bothways.study.definition.cells import Cell
from bothways.study.definition.generated_data import copy_mutable_values, is_mutable
from bothways.study.definition.readers import DataReader, create_reader
from bothways.study.definition.user_code import is_user_module
from bothways.study.definition.variants import Method, MethodCell, MethodVariant


@dataclass(frozen=True)
class StudySpecification:
    """The part of a study that workers receive. `scenario` is a built-in or a user function."""

    scenario: Any
    variants: dict[str, MethodVariant]
    method_cells: Sequence[MethodCell]
    truth: Any = None
    null: Any = None
    alternative: str = "two-sided"
    draws: int = 999
    seed: int = 0
    model_keywords: Mapping[str, Any] = frozendict()  # `formula` and the like, where they are given

    @cached_property
    def methods(self) -> dict[str, Method]:
        """Each variant's method, by label."""
        return {label: variant.build_method() for label, variant in self.variants.items()}

    @cached_property
    def levels(self) -> list[float]:
        return list(dict.fromkeys(variant.level for variant in self.variants.values()))

    def select_variant(self, label: str) -> StudySpecification:
        """Return the study of the variant `label` alone, under its method's name."""
        variant = dataclasses.replace(self.variants[label], columns={})
        return dataclasses.replace(self, variants={variant.name: variant}, method_cells=[{}])

    def bind_null(self, cell: Cell) -> StudySpecification:
        """Return the specification with the null value of `cell` in place of a function."""
        if not callable(self.null):
            return self
        if (cache_key := ("null", cell.key)) not in self.cell_cache:
            scenario = self.get_scenario(cell) if self.has_built_in_scenario else None
            null = _evaluate_term_values("null", self.null, cell, scenario)
            self.cell_cache[cache_key] = dataclasses.replace(self, null=null)
        specification: StudySpecification = self.cell_cache[cache_key]
        return specification

    @property
    def has_built_in_scenario(self) -> bool:
        return not callable(self.scenario)

    @property
    def has_library_scenario(self) -> bool:
        """Whether the scenario is this package's, and so reads no file or other hidden input."""
        return self.has_built_in_scenario and not is_user_module(type(self.scenario).__module__)

    def get_scenario(self, cell: Cell) -> Scenario:
        if cell.key not in self._scenarios:
            for name in cell.values.keys() - self._fields.keys():
                raise build_unknown_name_error("grid key", name, self._fields)
            self._scenarios[cell.key] = type(self.scenario)(**self._fields | cell.values)
        return self._scenarios[cell.key]

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return {f.name: getattr(self.scenario, f.name) for f in dataclasses.fields(self.scenario)}

    @cached_property
    def _scenarios(self) -> dict[str, Scenario]:
        return {}

    @cached_property
    def estimate_cache(self) -> dict[tuple[str, int], Estimates]:
        """Estimates for every success count, cached by method label and number of trials."""
        return {}

    @cached_property
    def cell_cache(self) -> dict[tuple[str, str], Any]:
        """Values that are derived from a user's code, by their name and the cell's key."""
        return {}

    def clear_caches(self) -> None:
        """Forget what depends on settings or inputs that can change between two runs."""
        self.estimate_cache.clear()
        self.cell_cache.clear()

    @property
    def built_ins(self) -> list[BuiltIn]:
        return [method for method in self.methods.values() if isinstance(method, BuiltIn)]

    def describe_model(self) -> str:
        return ", ".join(
            f"{name}={format_setting(value)}" for name, value in self.model_keywords.items()
        )

    def create_reader(self) -> DataReader:
        built_ins = self.built_ins
        return create_reader(self.model_keywords, built_ins, len(built_ins) < len(self.methods))

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields without the caches, which workers rebuild."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}

    def derive_stream(self, cell: Cell, label: str | None = None) -> Stream:
        """Return the random stream of the method `label`, or of the data if `label` is None.

        The variants of a method share their stream, so that they differ only by their settings.
        """
        return Stream(self.seed).derive_child(
            cell.key, "data" if label is None else f"method {self.variants[label].name}"
        )

    def generate_block(self, cell: Cell, scenario: Scenario, index: int) -> Batch:
        return scenario.draw(self.derive_stream(cell).derive_child(index).create_generator())

    def create_sample_generator(self, cell: Cell) -> Callable[[int], Sample]:
        """Return a function from a replicate index to a sample of the user's scenario."""
        get_rng, function, values = (
            self.derive_stream(cell).create_generator_factory(),
            self.scenario,
            cell.values,
        )
        has_rng = "rng" in get_signature(function).parameters
        needs_copy = any(map(is_mutable, values.values()))

        def generate_sample(rep: int) -> Sample:
            arguments, rng = copy_mutable_values(values) if needs_copy else values, get_rng(rep)
            try:
                data = function(rng=rng, **arguments) if has_rng else function(rng, **arguments)
            except Exception as error:
                location = f" of the cell {cell}" if values else ""
                raise InputError(
                    f"the scenario failed in replicate {rep}{location}, and data are never redrawn."
                    f"\n{format_user_traceback(error)}"
                ) from error
            return data if isinstance(data, Sample) else Sample(data)

        return generate_sample

    def compute_truth(self, cell: Cell, scenario: Scenario | None) -> Any:
        """Return a number, a mapping by term, or None. `self.truth` overrides `scenario.truth`."""
        scenario_truth = None if scenario is None else scenario.truth
        truth = _evaluate_term_values("truth", self.truth, cell, scenario)
        if isinstance(truth, dict) and scenario_truth is not None:
            return {**scenario_truth, **truth}
        return scenario_truth if truth is None else truth

    def get_method_arguments(self, label: str, cell: Cell, truth: Any) -> dict[str, Any]:
        """Return the cell values and `truth` that the method `label` declares as parameters."""
        method = self.methods[label]
        if not isinstance(method, FunctionMethod):
            return {}
        if self.has_built_in_scenario and self.truth is None and len(truth) == 1:
            (truth,) = truth.values()
        passes_truth = "truth" in method.parameters and (truth is not None or method.requires_truth)
        arguments = {"truth": truth} if passes_truth else {}
        arguments |= {k: value for k, value in cell.values.items() if method.accepts_keyword(k)}
        return arguments | method.tuning_values

    def get_null_values(self, terms: Sequence[str], kind: str | None) -> Array:
        if self.model_keywords.keys() & {"effect", "statistic"}:
            contrast = EFFECT_CONTRASTS[self.model_keywords.get("contrast", "difference")]
            nulls = select_term_values(self.null, terms)
            return np.where(np.isnan(nulls), contrast.estimand.null, nulls)
        return resolve_null_values(self.null, terms, kind)

    def create_context(self, label: str, terms: Sequence[str], kind: str | None) -> Context:
        null, level = self.get_null_values(terms, kind), self.variants[label].level
        return Context(np.eye(len(terms)), null, level, self.alternative, self.draws)


def _evaluate_term_values(name: str, value: Any, cell: Cell, scenario: Scenario | None) -> Any:
    """Return the true or null `value`, which may be a function of the cell's keywords."""
    if callable(value):
        keywords = (vars(scenario) if scenario else {}) | cell.values
        parameters = get_signature(value).parameters
        has_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        try:
            value = value(**{k: v for k, v in keywords.items() if has_kwargs or k in parameters})
        except Exception as error:
            raise InputError(
                f"the {name} function failed in the cell {cell}: {error!r}."
            ) from error
    return parse_term_values(name, value)


def parse_term_values(name: str, value: Any) -> float | dict[str, float] | None:
    """Validate the true or null `value` of the parameter `name`, and convert it to floats."""
    if value is None or isinstance(value, float):
        return value
    if hasattr(value, "items") and all(isinstance(v, Real) for _, v in value.items()):
        return {str(term): float(number) for term, number in value.items()}
    if np.ndim(value) == 0 and np.asarray(value).dtype.kind in "biuf":
        return float(value)
    raise InputError(f"{name} must be a number or a mapping from terms to numbers, not {value!r}.")


def select_term_values(value: Any, terms: Sequence[str]) -> Array:
    """Return the true or null `value` of each term, or NaN for a term that has none."""
    if isinstance(value, Mapping):
        return np.array([value.get(split_qualified_term(term)[1], np.nan) for term in terms], float)
    return np.full(len(terms), np.nan if value is None else value, float)


def resolve_null_values(value: Any, terms: Sequence[str], kind: str | None = None) -> Array:
    """Return each term's null value, which defaults to the value of no effect."""
    nulls = select_term_values(value, terms)
    defaults = [get_default_null(kind, split_qualified_term(term)[1]) for term in terms]
    return np.where(np.isnan(nulls), defaults, nulls)
