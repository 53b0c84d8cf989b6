"""Run a task replicate by replicate, because its scenario or a method is a user's function."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from bothways.core.errors import InputError, format_list
from bothways.methods.base import BuiltIn
from bothways.methods.function_method import FunctionMethod, ResultCollector, warning_capture
from bothways.models.batches import get_reported_terms
from bothways.study.definition.cells import Cell
from bothways.study.definition.generated_data import (
    copy_data,
    copy_mutable_values,
    describe_data,
)
from bothways.study.definition.specification import (
    StudySpecification,
    parse_term_values,
)
from bothways.study.definition.variants import get_columns_key
from bothways.study.execution.stacking import StackedEvaluator
from bothways.study.execution.task_data import DataSource, Task, TaskResult
from bothways.study.execution.watchdog import Watchdog
from bothways.study.storage.chunks import (
    ResultChunk,
)

# A task that ends within a block makes the next task repeat that block's work. It does so only if
# the work is below this fraction of its time.
_MAX_REPEATED_FRACTION = 0.2


def _describe_data(
    specification: StudySpecification, cell: Cell, data: Any
) -> tuple[list[str], str | None]:
    """Return the terms and the kind of a cell's data, if a built-in method could read them."""
    if not specification.model_keywords:
        return describe_data(data, specification.built_ins)
    cache, cache_key = specification.cell_cache, ("terms", cell.key)
    if cache_key not in cache:  # a factor's terms can vary, so every task uses replicate 0
        cache[cache_key], reader = ([], None), specification.create_reader()
        data = specification.create_sample_generator(cell)(0).data
        (batch,) = reader.parse_datasets([reader.copy_dataset(data)])
        if not isinstance(batch, InputError):
            cache[cache_key] = list(get_reported_terms(batch)), batch.kind
    terms, kind = cache[cache_key]
    return terms, kind


def build_function_chunk(
    specification: StudySpecification,
    label: str,
    collector: ResultCollector,
    kind: str | None,
    replicates: range,
) -> ResultChunk:
    """Return the results in `collector` at the level of the variant `label`, with no truth."""
    variant, method = specification.variants[label], specification.methods[label]
    assert isinstance(method, FunctionMethod)
    ignores_levels = len(specification.levels) > 1 and "level" not in method.settings
    if ignores_levels and collector.reports_limits:
        raise InputError(
            f'method "{variant.name}" returns its own limits but does not take level, so '
            f"they would be the same at the levels {format_list(specification.levels)}. Add a "
            "parameter level."
        )
    get_nulls = partial(specification.get_null_values, kind=kind)
    terms, estimates = collector.build_estimates(get_nulls, variant.level)
    seconds = collector.seconds
    chunk = ResultChunk.from_estimates(
        estimates, terms, np.array(np.nan), get_nulls(terms), replicates, seconds
    )
    return replace(chunk, extras=collector.build_extras(terms), tracebacks=collector.tracebacks)


class FunctionEvaluator:
    """Calls the users' functions `labels` on consecutive samples of `cell`.

    `first_data` and `truth` give the terms that a result without labels refers to. A function that
    does not take `level` is called once for all levels.
    """

    def __init__(
        self,
        specification: StudySpecification,
        cell: Cell,
        labels: Sequence[str],
        first_data: Any,
        truth: Any,
    ) -> None:
        self._specification, self._cell = specification, cell
        terms, self._kind = _describe_data(specification, cell, first_data)
        truth = specification.truth if isinstance(specification.truth, Mapping) else truth
        terms = (list(truth) if isinstance(truth, Mapping) else []) or terms
        self._collectors: dict[str, tuple[ResultCollector, Any]] = {}
        self._called_labels: dict[str, str] = {}  # the label whose call each label uses
        labels_by_call: dict[tuple[str, str], str] = {}
        for label in labels:
            method, variant = specification.methods[label], specification.variants[label]
            assert isinstance(method, FunctionMethod)
            columns = {
                k: v for k, v in variant.columns.items() if k != "level" or k in method.settings
            }
            called_label = labels_by_call.setdefault(
                (variant.name, get_columns_key(columns)), label
            )
            self._called_labels[label] = called_label
            if called_label == label:
                context = specification.create_context(label, terms, self._kind)
                stream = specification.derive_stream(cell, label)
                self._collectors[label] = (
                    ResultCollector(method, context, terms),
                    stream.create_generator_factory() if method.takes_rng else None,
                )

    def _build_arguments(self, label: str, truth: Any) -> dict[str, Any]:
        return copy_mutable_values(
            self._specification.get_method_arguments(label, self._cell, truth)
        )

    def evaluate_sample(self, replicate: int, data: Any, truth: Any, watchdog: Watchdog) -> None:
        for label, (collector, get_rng) in self._collectors.items():
            watchdog.current_call = label, replicate
            arguments = self._build_arguments(label, truth) if collector.takes_arguments else {}
            collector.evaluate_dataset(copy_data(data), get_rng and get_rng(replicate), arguments)

    def call_function(self, label: str, replicate: int, data: Any, truth: Any) -> Any:
        """Make the call that `evaluate_sample` makes. Return its result, or raise its exception."""
        collector, get_rng = self._collectors[label]
        arguments = self._build_arguments(label, truth)
        return collector.call_function(copy_data(data), get_rng and get_rng(replicate), arguments)

    def add_results(self, result: TaskResult, completed: range) -> None:
        """Add chunks without true values, the exceptions and any notes to `result`."""
        specification = self._specification
        for label, called_label in self._called_labels.items():
            collector = self._collectors[called_label][0]
            result.chunks[label] = build_function_chunk(
                specification, label, collector, self._kind, completed
            )
            result.record_exceptions(label, collector)
            result.notes.update(
                f'The output "{name}" of method "{specification.variants[label].name}" is not '
                "kept: a column takes a number, a boolean or a string, or one for each term."
                for name in collector.omitted_outputs
            )


def run_replicates(
    specification: StudySpecification,
    task: Task,
    source: DataSource,
    watchdog: Watchdog,
    deadline: float,
) -> TaskResult:
    """Run `task` until `deadline`, and for at least one replicate."""
    cell, start, start_time = task.cell, task.replicates.start, perf_counter()
    scenario = specification.get_scenario(cell) if specification.has_built_in_scenario else None
    cell_truth = specification.compute_truth(cell, scenario)
    built_in_labels = [k for k in task.labels if isinstance(specification.methods[k], BuiltIn)]
    function_labels = [k for k in task.labels if k not in built_in_labels]
    stacked, functions, truths = None, None, list[Any]()
    result, initial_rng_state = TaskResult(start), _get_global_rng_state()

    def is_repetition_cheap(evaluator: StackedEvaluator) -> bool:
        return evaluator.block_seconds < _MAX_REPEATED_FRACTION * (perf_counter() - start_time)

    with warning_capture:
        if built_in_labels:
            stacked = StackedEvaluator(specification, task, built_in_labels, source, watchdog)
        for replicate in task.replicates:
            watchdog.current_call = None, replicate
            sample = (
                stacked.evaluate_replicate(replicate, deadline)
                if stacked
                else source.generate_sample(replicate)
            )
            truths.append(
                cell_truth
                if sample.truth is None
                else parse_term_values("a Sample's truth", sample.truth)
            )
            if function_labels:
                data = sample.data
                if not functions:
                    data, truth = copy_data(data), scenario.truth if scenario else truths[0]
                    functions = FunctionEvaluator(specification, cell, function_labels, data, truth)
                functions.evaluate_sample(replicate, data, truths[-1], watchdog)
            if perf_counter() > deadline and (
                not stacked or replicate + 1 == stacked.block.stop or is_repetition_cheap(stacked)
            ):
                break
    result.uses_global_rng = _get_global_rng_state() != initial_rng_state
    result.stop = start + len(truths)
    if functions:
        functions.add_results(result, range(start, result.stop))
    if stacked:
        result.chunks.update(stacked.build_chunks(range(start, result.stop)))
        result.notes |= stacked.reader.notes
        result.max_block_size = 1 if is_repetition_cheap(stacked) else stacked.max_block_size
    truths = [cell_truth] if all(truth is cell_truth for truth in truths) else truths
    result.chunks = {label: chunk.replace_truths(truths) for label, chunk in result.chunks.items()}
    return result


def _get_global_rng_state() -> tuple[bytes, Any]:
    state: Any = np.random.get_state(legacy=False)["state"]  # noqa: NPY002
    return np.asarray(state.get("key", 0)).tobytes(), state.get("pos")
