"""The sample size at which a measure reaches a target."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from bothways.core import checks
from bothways.core.errors import InputError, build_unknown_name_error, format_list
from bothways.core.signatures import get_signature
from bothways.methods.base import BuiltIn
from bothways.models.batches import list_slope_terms
from bothways.study.definition.cells import Cell, build_cells
from bothways.study.definition.specification import StudySpecification
from bothways.study.execution.preflight import BrokenMethodError
from bothways.study.results.custom_measures import Measure
from bothways.study.results.supports import NotEnumerableError, build_supports, estimate_seconds
from bothways.study.size_search import SizeSearch

_LOWER_BOUNDED_MEASURES = ("power", "coverage", "bias_eliminated_coverage")
_UPPER_BOUNDED_MEASURES = (
    "width", "mse", "rmse", "variance", "empirical_se", "model_se", "failure_rate", "mae",
    "interval_score", "miss_low", "miss_high",
)  # fmt: skip
_SIZE_COLUMNS = ("first", "stable", "checked_to")
_SCAN_SECONDS = 10  # estimated from the method's `cost`


def _resolve_size_names(size: Any, specification: StudySpecification) -> list[str]:
    """Return the fields that `size` names. "n" stands for n1 and n2 where there is no n."""
    scenario = specification.scenario
    fields = (
        vars(scenario)
        if specification.has_built_in_scenario
        else get_signature(scenario).parameters
    )
    names: list[str] = []
    for name in checks.convert_to_list(size):
        pair = [f"{name}1", f"{name}2"]
        names += pair if name not in fields and all(item in fields for item in pair) else [name]
    return names


def _get_size_step(study: Any, size_name: str) -> int:
    """Return the increment of the size, which a scenario can set with `get_size_step`."""
    if not hasattr(study.specification.scenario, "get_size_step"):
        return 1
    return int(study.specification.get_scenario(study.cells[0]).get_size_step(size_name))


def _select_variants(
    specification: StudySpecification, method: str | None
) -> tuple[list[str], str | None]:
    """Return the labels to search, and `method` if it can only be one that a function returns."""
    variants = specification.variants
    if labels := [label for label, variant in variants.items() if method in (None, variant.name)]:
        return labels, None
    return [k for k, variant in variants.items() if not isinstance(variant.base, BuiltIn)], method


def solve_sample_size(
    build_study: Callable[[str, list[dict[str, Any]]], Any],
    specification: StudySpecification,
    cells: Sequence[Cell],
    size: str | Sequence[str],
    method: str | None,
    term: str | None,
    measure: str | Measure,
    target: float,
    between: Any,
    reps: int,
) -> pd.DataFrame:
    """Return the table of `Study.solve`. `build_study(label, grid)` makes a one-method study."""
    size_names, variants = _resolve_size_names(size, specification), specification.variants
    labels, member = _select_variants(specification, method)
    if not isinstance(measure, Measure):
        choices = _LOWER_BOUNDED_MEASURES + _UPPER_BOUNDED_MEASURES
        checks.validate_choice("measure for solve", measure, choices)
    validate_target = (
        checks.validate_probability
        if measure in _LOWER_BOUNDED_MEASURES
        else checks.validate_number
    )
    target = validate_target("target", target)
    if not size_names:
        raise InputError('name the size to solve for, as in "n" or ("n1", "n2").')
    if np.shape(between) != (2,):
        raise InputError(f"between must be a pair of sizes, such as (10, 5000), not {between!r}.")
    low = checks.validate_integer("the first size of between", between[0], 1, checks.MAX_TRIALS)
    high = checks.validate_integer("the last size of between", between[1], low, checks.MAX_TRIALS)
    for key in _SIZE_COLUMNS:  # no grid can use the names of the other result columns
        if key not in size_names and any(key in cell.values for cell in cells):
            raise InputError(
                f'the grid key "{key}" is also a column of the result of solve. Rename the key.'
            )
    fixed_cells = (
        Cell.from_values({k: v for k, v in cell.values.items() if k not in size_names})
        for cell in cells
    )
    variant_keys = dict.fromkeys(key for label in labels for key in variants[label].columns)
    rows, names = list[dict[str, Any]](), list[str]()
    for cell in build_cells({cell.key: cell.values for cell in fixed_cells}.values()):
        for label in labels:

            def build_sized_study(sizes: list[int], cell: Cell = cell, label: str = label) -> Any:
                return build_study(
                    label, [cell.values | dict.fromkeys(size_names, size) for size in sizes]
                )

            arguments = build_sized_study, size_names[0], member, term, measure, target, low, high
            try:
                solutions = list(_solve_cell(*arguments, reps=None))
            except NotEnumerableError:
                solutions = list(_solve_cell(*arguments, reps=reps))
            columns = cell.labels | {key: variants[label].columns.get(key) for key in variant_keys}
            rows += [columns | solution for solution in solutions]
            names += [variants[label].name] * len(solutions)
    if not rows:
        raise build_unknown_name_error("method", method, {v.name: None for v in variants.values()})
    table = pd.DataFrame(rows).astype(dict.fromkeys(_SIZE_COLUMNS, "Int64"))
    owners = pd.Series(names)  # as in results, a name that two functions return gets their labels
    is_ambiguous = owners.groupby(table["method"]).transform("nunique") > 1
    table["method"] = table["method"].mask(
        is_ambiguous & (owners != table["method"]), owners + "." + table["method"]
    )
    if table["first"].isna().all():
        raise InputError(
            f"{table['measure'].iat[0]} does not reach {target:g} for any size from {low:,} to "
            f"{high:,} (at {high:,}: {format_list((f'{v:.3g}' for v in table['value']), 5)}). "
            "Widen between."
        )
    return table


def _solve_cell(
    build_sized_study: Callable[[list[int]], Any],
    size_name: str,
    member: str | None,
    term: str | None,
    measure: str | Measure,
    target: float,
    low: int,
    high: int,
    reps: int | None,
) -> Iterable[dict[str, Any]]:
    """Yield one row per term and returned method, or for `member`. Without `reps`, enumerate."""
    measure_name = measure.name if isinstance(measure, Measure) else measure
    # The search counts steps. A step above 1 is a cluster, of which a group needs two.
    if (step := _get_size_step(build_sized_study([high]), size_name)) > 1:
        low = max(2, -(-low // step))
        high = checks.validate_integer("the last size of between", high, low * step, high) // step

    def evaluate_sizes(sizes: list[int]) -> pd.DataFrame:
        study = build_sized_study([size * step for size in sizes])
        try:
            summary = (study.exact() if reps is None else study.run(reps)).summary(measure)
        except BrokenMethodError:
            if high in sizes:
                raise
            # The method fails on every replicate at these sizes.
            return pd.DataFrame(columns=[size_name, "term", "method", "value", "mcse"])
        return summary.assign(**{size_name: summary[size_name] // step})

    if (series := evaluate_sizes([low])).empty:
        series = evaluate_sizes([high])
    if member is not None and (series := series[series["method"] == member]).empty:
        return
    if not (terms := list(series["term"].unique())):
        raise InputError(
            f'measure "{measure_name}" cannot be computed from the results of this method. '
            "Check that truth is set and that the method returns the required values."
        )
    slopes = list_slope_terms(terms) or terms
    selected_terms = slopes if term is None else [checks.validate_choice("term", term, terms)]
    for keys in series.loc[series["term"].isin(selected_terms), ["term", "method"]].to_numpy():

        def evaluate_term(sizes: list[int], keys: Any = keys) -> pd.DataFrame:
            rows = evaluate_sizes(sizes)
            is_selected = (rows["term"] == keys[0]) & (rows["method"] == keys[1])
            return rows.loc[is_selected, [size_name, "value", "mcse"]]

        search = SizeSearch(evaluate_term, target, measure in _LOWER_BOUNDED_MEASURES)
        if isinstance(measure, Measure):  # its direction follows from the ends of the range
            search.compute_margins([low, high])
            low_value, high_value = search.cache[low][0], search.cache[high][0]
            search.is_increasing = high_value > (target if np.isnan(low_value) else low_value) or (
                high_value == low_value > target
            )
        sizes = []
        if reps is None:
            with suppress(NotEnumerableError):  # single sizes may still be within the limits
                sizes = search.scan_sizes(
                    low, _find_max_scan_size(build_sized_study, low, high), high
                )
        first, stable = (
            search.find_thresholds(sizes) if sizes else (search.find_crossing(low, high), None)
        )
        search.compute_margins([first or high])
        value, mcse = search.cache[first or high]
        size_columns = {
            "first": first and first * step,
            "stable": stable,
            "checked_to": max(sizes, default=None),
        }
        yield {
            "term": keys[0],
            "method": keys[1],
            "measure": measure_name,
            **size_columns,
            "value": value,
            "mcse": mcse,
        }


def _find_max_scan_size(build_sized_study: Callable[[list[int]], Any], low: int, high: int) -> int:
    """Return the largest size such that enumerating all from `low` fits in `_SCAN_SECONDS`."""
    while high > low:
        study = build_sized_study([high])
        scenario = study.specification.get_scenario(study.cells[0])
        methods, seconds = list(study.specification.methods.values()), np.inf
        with suppress(NotEnumerableError):
            seconds = 1e-3 + estimate_seconds(methods, build_supports(methods, [scenario], [0]))
        if (high - low) * seconds < _SCAN_SECONDS:
            break
        high = low + int(0.8 * (high - low))
    return high
