"""The stress test of a statistic: a study of samples from populations that match its data."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from bothways.analysis.evaluator import MethodEvaluator
from bothways.analysis.stress import StressResults, build_stress_study, describe_coverage_error
from bothways.core.errors import InputError, format_count, format_list
from bothways.models.observations import Observations
from bothways.models.statistics.function_fit import FunctionFit
from bothways.models.statistics.registry import get_statistic_fit
from bothways.models.statistics.worlds import DESCRIPTIONS, StatisticWorlds
from bothways.study.results.results import Results
from bothways.study.results.tables import build_worst_coverage_table


def _select_measurements(rows: Any, design_columns: tuple[str, ...]) -> tuple[Any, ...]:
    """Return a frame's complete numeric columns with more than two values, but not the design's."""
    numbers = rows.loc[:, ~rows.columns.duplicated(keep=False)].select_dtypes("number")
    return tuple(
        name
        for name, column in numbers.items()
        if str(name) not in design_columns
        and column.nunique() > 2
        and np.isfinite(column.to_numpy(float, na_value=np.nan)).all()
    )


def _select_worlds(
    data: Observations, evaluator: MethodEvaluator, design_columns: tuple[str, ...]
) -> tuple[StatisticWorlds, list[str], list[str]]:
    """Return the scenario, the names of the worlds that have true values, and notes."""
    worlds, names, notes = StatisticWorlds(data), list(DESCRIPTIONS), []
    if isinstance(fit := get_statistic_fit(data, evaluator.context), FunctionFit):
        rows = data.values[0]
        if has_values := isinstance(rows, np.ndarray):
            has_values = bool(np.isfinite(rows).all())
        elif columns := _select_measurements(rows, design_columns):
            worlds, has_values = replace(worlds, simulated_columns=columns), True
            notes.append(f"The columns simulated are {format_list(columns, 8)}.")
        ratios = fit.replicated_estimates / fit.group_estimates
        if not has_values or (np.abs(ratios - 1) > 0.5).any():
            names = names[:1]
            reason = "depends on the number of rows" if has_values else "has no numeric column"
            notes = [f"The function {reason}, so only the observed rows are sampled."]
    truths = {name: list(replace(worlds, world=name).truth.values()) for name in names}
    if undefined := [name for name in names if not np.isfinite(truths[name]).all()]:
        notes.append(f"The statistic is undefined in {format_list(undefined)}, left out here.")
    if "observed" in undefined:
        raise InputError("the statistic is undefined in these data, so it has no stress test.")
    return worlds, [name for name in names if name not in undefined], notes


def run_statistic_stress_test(
    evaluator: MethodEvaluator,
    design_columns: tuple[str, ...],
    reps: int,
    draws: int = 999,
    **options: Any,
) -> Results:
    data = cast(Observations, evaluator.data)
    with np.errstate(all="ignore"):
        worlds, names, notes = _select_worlds(data, evaluator, design_columns)
    study = build_stress_study(evaluator, worlds, {"world": names}, draws)
    results = study.run(reps, **options)
    notes = [*(f"{name}: {DESCRIPTIONS[name]}." for name in names), *notes]
    if data.cluster is not None:
        notes.append("Whole clusters are sampled, with the observed sizes and correlation.")
    notes.append(describe_coverage_error(evaluator.context.level, reps))
    worst = build_worst_coverage_table(results.summary(), ["world"])
    description = f"with {format_count(reps, 'sample')} of the observed size from each world"
    return StressResults(results, worst, description, notes + results.notes)
