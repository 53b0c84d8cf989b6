"""Stress tests of counts: exact studies at the user's sizes, over a grid of true values."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from bothways.analysis.evaluator import MethodEvaluator
from bothways.analysis.stress import StressResults, build_stress_study
from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError, format_count, format_list
from bothways.models.count_batches import CountBatch, Counts, Events, PairedCounts
from bothways.numerics.coverage import compute_infimum_coverage
from bothways.report.progress import Progress
from bothways.scenarios import Binomial, PairedBinomials, Rate, TwoBinomials, TwoRates
from bothways.scenarios.paired import compute_correlation_range
from bothways.study.results.enumeration import evaluate_outcomes
from bothways.study.results.results import Results
from bothways.study.results.supports import (
    NotEnumerableError,
    build_supports,
    estimate_outcome_cost,
    estimate_seconds,
    reads_nuisance_counts,
)
from bothways.study.study import Study

_MAX_ENUMERATED_TRIALS = 2_000_000  # the infimum needs the interval for every count
_MAX_EXPECTED_EVENTS = 1e6
_MAX_DESIGNS = 200
_TARGET_SECONDS = 20  # for each design, by the methods' stated costs, so never by the clock
_P_GRID = np.arange(1, 1000) / 1000
_PAIR_GRIDS = (
    [0.01, *(step / 20 for step in range(1, 20)), 0.99],
    [0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 0.99],
    [0.01, 0.05, 0.5, 0.95, 0.99],
    [0.01, 0.5, 0.99],
    [0.01, 0.99],
)
_EXPECTED_EVENTS = (0.5, 1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 100)


@dataclass(frozen=True)
class _Plan:
    """A scenario and a grid. `description` names the true values; `omitted` labels methods."""

    scenario: Any
    grid: list[dict[str, Any]]
    description: str
    omitted: tuple[str, ...] = ()


def _find_designs(data: CountBatch) -> tuple[Array, Array]:
    """Return the distinct usable sizes, (designs, groups), and the first data set with each."""
    indices = np.flatnonzero(data.is_usable)
    sizes, first = np.unique(data.sizes[indices], axis=0, return_index=True)
    max_count = _MAX_DESIGNS // (3 - sizes.ndim)
    if len(sizes) > max_count:
        raise InputError(
            f"a stress test takes up to {max_count} different sizes, and these groups have "
            f"{len(sizes):,}. Test a few, such as the smallest and the largest."
        )
    return sizes.reshape(len(sizes), -1), indices[first]


def _build_plan(
    scenario_type: Callable[..., Any],
    designs: list[dict[str, Any]],
    cells_by_design: Sequence[Sequence[dict[str, Any]]],
    description: str,
) -> _Plan:
    """Make the sizes columns of the grid only if there are several `designs`."""
    grid = [
        (design if len(designs) > 1 else {}) | cell
        for design, cells in zip(designs, cells_by_design)
        for cell in cells
    ]
    return _Plan(scenario_type(**designs[0] | grid[0]), grid, description)


def _format_values(values: Sequence[float]) -> str:
    texts = [f"{value:g}" for value in values]
    return format_list(texts if len(texts) < 13 else [*texts[:3], "...", *texts[-2:]])


def _round_values(values: Any) -> list[float]:
    return [float(f"{value:.3g}") for value in values]


def _round_probability(p: float) -> float:
    """Round the smaller of `p` and 1 − `p` to three significant digits."""
    return round(p, 2 - math.floor(math.log10(min(p, 1 - p))))


def _plan_two_proportions(data: Counts) -> Iterator[_Plan]:
    sizes, indices = _find_designs(data)
    designs = [{"n1": int(n1), "n2": int(n2)} for n1, n2 in sizes]

    def build_scenario(**fields: Any) -> TwoBinomials:
        return TwoBinomials(**fields, contrast=data.kind)

    def build_plan(values: Sequence[float], observed: Array, description: str) -> _Plan:
        cells = [
            [{"p1": p1, "p2": p2} for p1, p2 in product(*(sorted({*values, p}) for p in pair))]
            for pair in observed.tolist()
        ]
        return _build_plan(build_scenario, designs, cells, description)

    observed = np.vectorize(_round_probability)((data.successes[indices] + 0.5) / (sizes + 1))
    for index, values in enumerate(_PAIR_GRIDS):
        description = f"p1 and p2 each at {_format_values(values)}"
        if index:
            yield build_plan(values, observed, f"{description}, and as observed")
        else:
            yield build_plan(values, np.full_like(observed, values[0]), description)
    yield build_plan((), observed, "p1 and p2 as observed")


def _plan_paired_proportions(data: PairedCounts) -> Iterator[_Plan]:
    sizes, indices = _find_designs(data)
    designs = [{"n": int(n)} for (n,) in sizes]
    correlations = (0.0, 0.4, 0.8)
    for values in _PAIR_GRIDS[1:-1]:
        cells = [
            {"p1": p1, "p2": p2, "correlation": correlation}
            for p1, p2, correlation in product(values, values, correlations)
            if correlation <= compute_correlation_range(p1, p2)[1]
        ]
        description = (
            f"p1 and p2 each at {_format_values(values)}, and the correlation at "
            f"{_format_values(correlations)} where possible"
        )
        yield _build_plan(PairedBinomials, designs, [cells] * len(designs), description)
    a, b, c, d = ((array[indices] + 0.5) / (sizes[:, 0] + 2) for array in data.arrays.values())
    phi = (a * d - b * c) / np.sqrt((a + b) * (c + d) * (a + c) * (b + d))
    observed_cells = [
        [{"p1": p1, "p2": p2, "correlation": np.clip(r, *compute_correlation_range(p1, p2)).item()}]
        for p1, p2, r in np.column_stack([a + b, a + c, phi]).tolist()
    ]
    yield _build_plan(PairedBinomials, designs, observed_cells, "the cells as observed")


def _plan_one_rate(data: Events) -> Iterator[_Plan]:
    sizes, _ = _find_designs(data)
    largest = float(np.clip(4 * np.nanmax(data.events), 100, _MAX_EXPECTED_EVENTS))
    for point_count in (900, 90, 20):
        expected = np.geomspace(0.1, largest, point_count)
        cells = [[{"rate": rate} for rate in (expected / t).tolist()] for (t,) in sizes]
        description = f"{point_count} rates, from 0.1 to {largest:,.0f} expected events"
        yield _build_plan(Rate, [{"exposure": t} for (t,) in sizes.tolist()], cells, description)


def _plan_two_rates(data: Events) -> Iterator[_Plan]:
    sizes, indices = _find_designs(data)
    designs = [{"exposure1": t1, "exposure2": t2} for t1, t2 in sizes.tolist()]
    observed = np.maximum(data.events[indices], 0.5)

    def build_scenario(**fields: Any) -> TwoRates:
        return TwoRates(**fields, contrast=data.terms[0])

    def build_cells(expected: Any, exposures: Array) -> list[dict[str, float]]:
        rates = (sorted(set(_round_values(np.divide(e, t)))) for e, t in zip(expected, exposures))
        return [{"rate1": rate1, "rate2": rate2} for rate1, rate2 in product(*rates)]

    description = f"each group's expected events at {_format_values(_EXPECTED_EVENTS)}"
    cells = [
        build_cells([[*_EXPECTED_EVENTS, y] for y in counts], exposures)
        for counts, exposures in zip(observed, sizes)
    ]
    yield _build_plan(build_scenario, designs, cells, f"{description}, and as observed")
    cells = [build_cells([_EXPECTED_EVENTS] * 2, exposures) for exposures in sizes]
    yield _build_plan(build_scenario, designs, cells, description)


def _estimate_study_seconds(study: Study) -> float:
    specification = study.specification
    methods = list(specification.methods.values())
    scenarios: list[Any] = [specification.get_scenario(cell) for cell in study.cells]
    with suppress(NotEnumerableError):
        return estimate_seconds(methods, build_supports(methods, scenarios, [0] * len(scenarios)))
    return np.inf


def _run_first_feasible_plan(
    evaluator: MethodEvaluator, plans: list[_Plan], reps: int, **options: Any
) -> Results:
    """Enumerate the finest plan within the target time, or else the last; simulate if it fails."""
    data, notes = evaluator.data, ["Coverage can be lower between these points."]
    assert isinstance(data, CountBatch)
    max_seconds = _TARGET_SECONDS * len(_find_designs(data)[0])
    for plan in (each for each in plans if len(each.grid) <= checks.MAX_CELLS):
        study = build_stress_study(evaluator, plan.scenario, plan.grid, omitted=plan.omitted)
        if (seconds := _estimate_study_seconds(study)) <= max_seconds:
            break
    if seconds <= 8 * max_seconds:
        results, description = study.exact(), f"exact, with {plan.description}"
        if plan.omitted:
            notes.append(
                f"{format_list(plan.omitted)}: left out, because tables that differ only in their "
                "concordant cells are too many to enumerate. Simulate it in a Study with "
                "PairedBinomials."
            )
        if plan.description != plans[0].description:
            notes.append("A finer grid would have too many outcomes to enumerate.")
    else:
        results = study.run(reps, **options)
        description = f"simulated {format_count(reps, 'time')}, with {plan.description}"
        notes = ["The outcomes are too many to enumerate, so the results have Monte Carlo error."]
    return StressResults(results, results.worst, description, notes)


def run_rate_stress_test(evaluator: MethodEvaluator, reps: int, **options: Any) -> Results:
    data = evaluator.data
    assert isinstance(data, Events)
    plans = _plan_one_rate(data) if data.events.ndim == 1 else _plan_two_rates(data)
    return _run_first_feasible_plan(evaluator, list(plans), reps, **options)


def run_paired_stress_test(evaluator: MethodEvaluator, reps: int, **options: Any) -> Results:
    assert isinstance(evaluator.data, PairedCounts)
    *plans, observed_plan = _plan_paired_proportions(evaluator.data)
    omitted = tuple(k for k, method in evaluator.methods.items() if reads_nuisance_counts(method))
    if 0 < len(omitted) < len(evaluator.methods) and evaluator.primary_label not in omitted:
        plans += [replace(plan, omitted=omitted) for plan in plans]
    return _run_first_feasible_plan(evaluator, [*plans, observed_plan], reps, **options)


def run_proportion_stress_test(evaluator: MethodEvaluator, reps: int, **options: Any) -> Results:
    data = evaluator.data
    assert isinstance(data, Counts)
    if data.group_count != 1:
        return _run_first_feasible_plan(
            evaluator, list(_plan_two_proportions(data)), reps, **options
        )
    sizes = _find_designs(data)[0][:, 0].astype(int).tolist()
    if sum(sizes) > _MAX_ENUMERATED_TRIALS:
        raise InputError(
            f"a stress test over all p enumerates every count, and {sum(sizes):,} trials are "
            f"above its limit of {_MAX_ENUMERATED_TRIALS:,}. Run a Study on a grid of p, exactly "
            "or by simulation."
        )
    study = build_stress_study(
        evaluator,
        Binomial(sizes[0]),
        {"p": _P_GRID} if len(sizes) == 1 else {"n": sizes, "p": _P_GRID},
    )
    results, rows = study.exact(), []
    with Progress("Finding the lowest coverage") as progress, np.errstate(all="ignore"):
        progress.add_total(
            sum(sizes) * estimate_outcome_cost(list(evaluator.methods.values()), "p")
        )
        for n in sizes:
            for label in evaluator.methods:
                chunk = evaluate_outcomes(
                    study.specification, label, Binomial(n).outcomes, progress
                )
                low, high = np.where(chunk.failed[0], np.nan, chunk.values[2:4, 0])
                if not np.isnan(low).all():
                    rows.append((n, "p", label, *compute_infimum_coverage(low, high)))
    worst = pd.DataFrame(rows, columns=["n", "term", "method", "coverage", "where"])
    notes = [
        "Means are over p = 0.001, 0.002, ..., 0.999. The worst case is the true infimum over "
        "all p."
    ]
    description = f"exact, over all p at n = {format_list(f'{n:,}' for n in sizes)}"
    return StressResults(
        results, worst.drop(columns="n") if len(sizes) == 1 else worst, description, notes
    )
