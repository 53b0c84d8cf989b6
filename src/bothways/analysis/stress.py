"""Stress tests: a study of the chosen methods on the user's own design."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bothways.analysis.evaluator import MethodEvaluator
from bothways.core.checks import MAX_REPS, validate_integer
from bothways.core.errors import format_count, format_list
from bothways.methods.catalogue import BUILT_INS
from bothways.methods.evaluate import evaluate_method
from bothways.methods.function_method import FunctionMethod
from bothways.models.batches import Regression
from bothways.models.observations import Observations
from bothways.models.population_worlds import PopulationWorlds, needs_population
from bothways.models.registry import get_family, get_fit
from bothways.models.weighting import expand_frequencies
from bothways.report import study_view
from bothways.study.results.results import Results
from bothways.study.results.tables import build_worst_coverage_table
from bothways.study.study import Study

_MAX_USUAL_COPIES = 8  # of one unit in a resample


class StressResults(Results):
    """Results that are displayed by world, with each method's lowest coverage."""

    def __init__(
        self, results: Results, worst: pd.DataFrame, description: str, notes: list[str]
    ) -> None:
        vars(self).update(vars(results))
        self.metadata, self.notes, self.worst = (
            replace(results.metadata, scenario=description),
            notes,
            worst,
        )

    def _build_view(self, measure: Any = None) -> study_view.StudyView:
        return replace(super()._build_view(measure), is_stress_test=True)


def build_stress_study(
    evaluator: MethodEvaluator,
    scenario: Any,
    grid: Any,
    draws: int = 999,
    omitted: Collection[str] = (),
) -> Study:
    level, alternative = evaluator.context.level, evaluator.context.alternative
    has_own_null = evaluator.effect or isinstance(evaluator.data, Observations)
    return Study(
        scenario,
        {  # the grid is internal, so its keys must not be passed to user functions
            label: FunctionMethod(method.function, receives_cell=False)
            if isinstance(method, FunctionMethod)
            else method
            for label, method in evaluator.methods.items()
            if label not in omitted
        },
        grid=grid,
        null=evaluator.estimand.null if has_own_null else None,
        level=level,
        alternative=alternative,
        draws=draws,
        seed=evaluator.seed,
    )


def describe_coverage_error(level: float, reps: int) -> str:
    return (
        f"At {100 * level:g}% coverage the Monte Carlo SE is "
        f"{100 * np.sqrt(level * (1 - level) / reps):.1f} points."
    )


def run_regression_stress_test(
    evaluator: MethodEvaluator, reps: int, draws: int = 999, **options: Any
) -> Results:
    data = evaluator.data
    assert isinstance(data, Regression)
    context, family = evaluator.context, get_family(data)
    worlds_type, p = family.worlds_type, len(data.terms)
    name = worlds_type.reference_method
    if evaluator.functional is None:
        reference = evaluator.evaluate_auxiliary_method(name, BUILT_INS[name]())
    else:
        context = replace(context, contrasts=np.eye(p), null=np.full(p, np.nan), shared={})
        reference = evaluate_method(BUILT_INS[name](), data.drop_functional(), context)
    data, coefficients = replace(data, functional=evaluator.functional), reference.estimate[0, :p]
    if data.frequencies is not None:
        data, context = expand_frequencies(data, family.has_trials), replace(context, shared={})
    fit = get_fit(data.drop_functional(), context)
    with np.errstate(all="ignore"):
        worlds = worlds_type(
            data, coefficients, fit.residuals[0], fit.basis.leverage[0], fit.basis.intercept_index
        )
    if needs_population(data):
        scenario: Any = PopulationWorlds(replace(worlds, reps=_MAX_USUAL_COPIES))
    else:
        scenario = worlds = replace(worlds, reps=validate_integer("reps", reps, 1, MAX_REPS))
    results = build_stress_study(evaluator, scenario, {"world": worlds.names}, draws).run(
        reps, **options
    )
    summary, level = results.summary(), evaluator.context.level
    notes = [f"{world}: {worlds.descriptions[world]}." for world in worlds.names]
    notes += worlds.describe_design()
    if labels := [k for k, method in evaluator.methods.items() if getattr(method, "prior", None)]:
        notes.append(
            "The true coefficients are fixed, not drawn from your prior. A prior that is far from "
            f"them lowers the coverage of {format_list(labels)}."
        )
    notes.append(describe_coverage_error(level, reps))
    if scale := evaluator.estimand.scale:
        notes.append(f"Estimates, their errors and the widths of intervals are in {scale}.")
    notes += [
        f"{world} is fitted to the outcome and can wrongly flag a correct method, so it is left "
        "out of the worst case."
        for world in worlds.data_dependent
    ]
    worst = build_worst_coverage_table(
        summary[~summary["world"].isin(worlds.data_dependent)], ["world"]
    )
    x_source = "kept" if scenario is worlds else "resampled"
    description = f"with x {x_source} and y simulated {format_count(reps, 'time')} in each world"
    return StressResults(results, worst, description, notes + results.notes)
