"""Regenerate one replicate of a study, and repeat one method's call on it."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

import pandas as pd

from bothways.core import checks
from bothways.core.data import Sample
from bothways.core.errors import InputError, build_unknown_name_error, format_count, format_list
from bothways.core.estimates import ESTIMATE_COLUMNS
from bothways.core.threads import single_blas_thread
from bothways.methods.base import BuiltIn
from bothways.study.definition.cells import Cell
from bothways.study.definition.specification import StudySpecification, parse_term_values
from bothways.study.execution.replicates import FunctionEvaluator
from bothways.study.execution.task_data import DataSource, Task
from bothways.study.execution.tasks import run_task


def select_cell(cells: Sequence[Cell], query: Mapping[str, Any]) -> Cell:
    """Return the one cell that has the values in `query`, or raise InputError."""
    for name in query:
        checks.validate_choice("grid key", name, {key for cell in cells for key in cell.values})
    matches = [cell for cell in cells if cell.matches_query(query)]
    matches = [cell for cell in matches if cell.values.keys() == query.keys()] or matches
    if len(matches) != 1:
        raise InputError(
            f"{format_count(len(matches), 'cell')} of the grid match {query}. Name one of "
            f"{format_list((f'({cell})' for cell in matches or cells), 5)}."
        )
    return matches[0]


def generate_sample(specification: StudySpecification, cell: Cell, replicate: int) -> Sample:
    task = Task(cell, (), range(replicate, replicate + 1))
    with single_blas_thread:
        return DataSource(specification, task).generate_sample(replicate)


def _select_variant(specification: StudySpecification, name: str, query: Mapping[str, Any]) -> str:
    """Return the label of the variant of the method `name` that has the values in `query`."""
    variants = specification.variants.values()
    if name not in (names := list(dict.fromkeys(variant.name for variant in variants))):
        raise InputError(
            f"{build_unknown_name_error('method', name, names)} For one of several methods that a "
            "function returns, give the function's label."
        )
    cells = [
        Cell({**v.columns, **v.tuning_values}, dict(v.columns), v.label)
        for v in variants
        if v.name == name and ("level" in query or v.level == specification.levels[0])
    ]
    return select_cell(
        cells, {k: v for k, v in query.items() if any(k in c.values for c in cells)}
    ).key


def debug_method(
    specification: StudySpecification,
    cells: Sequence[Cell],
    replicate: int,
    name: str,
    query: Mapping[str, Any],
) -> Any:
    """Return the result of `Study.debug_replicate`."""
    method_keys = {key for method_cell in specification.method_cells for key in method_cell}
    label = _select_variant(specification, name, {k: query[k] for k in query if k in method_keys})
    cell = select_cell(cells, {k: v for k, v in query.items() if k not in method_keys})
    if isinstance(specification.methods[label], BuiltIn):
        task = Task(cell, (label,), range(replicate, replicate + 1))
        chunk = run_task(specification, task, inf).chunks[label]
        columns = dict(zip(ESTIMATE_COLUMNS, chunk.values[..., 0]))
        statuses = [chunk.statuses[code] for code in chunk.status_codes[:, 0]]
        return pd.DataFrame({"term": chunk.terms, **columns, "status": statuses})
    specification, sample = (
        specification.bind_null(cell),
        generate_sample(specification, cell, replicate),
    )
    scenario = specification.get_scenario(cell) if specification.has_built_in_scenario else None
    truth = parse_term_values("a Sample's truth", sample.truth)
    truth = specification.compute_truth(cell, scenario) if truth is None else truth
    evaluator = FunctionEvaluator(specification, cell, [label], sample.data, truth)
    with single_blas_thread:
        return evaluator.call_function(label, replicate, sample.data, truth)
