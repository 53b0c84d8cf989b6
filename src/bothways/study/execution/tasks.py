"""One task of a study, as a worker runs it. The deadline limits its length, not its values."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.core.threads import disable_parallelism, single_blas_thread
from bothways.methods.base import BuiltIn
from bothways.methods.evaluate import estimate_method_cost
from bothways.models.batches import Batch, Counts
from bothways.scenarios import Binomial
from bothways.scenarios.base import Scenario
from bothways.study.definition.specification import (
    StudySpecification,
    select_term_values,
)
from bothways.study.execution.replicates import run_replicates
from bothways.study.execution.stacking import evaluate_batch
from bothways.study.execution.task_data import DataSource, Task, TaskResult
from bothways.study.execution.watchdog import Watchdog
from bothways.study.storage.chunks import (
    ResultChunk,
    join_chunks,
)


def is_vectorized(specification: StudySpecification, labels: Sequence[str]) -> bool:
    """Return whether methods run on whole blocks, and so gain from threads, not processes."""
    return specification.has_built_in_scenario and all(
        isinstance(specification.methods[k], BuiltIn) for k in labels
    )


def run_task(specification: StudySpecification, task: Task, time_slice: float) -> TaskResult:
    """Run `task` for about `time_slice` seconds, and for at least one replicate or block."""
    start_time, specification = perf_counter(), specification.bind_null(task.cell)
    source = DataSource(specification, task)
    run = _run_blocks if is_vectorized(specification, task.labels) else run_replicates
    with (
        single_blas_thread,
        disable_parallelism(),
        Watchdog(task.cell, task.replicates.start) as watchdog,
    ):
        result = run(specification, task, source, watchdog, start_time + time_slice)
    if source.digests:
        result.digests = np.array(list(source.digests)), np.array(list(source.digests.values()))
    result.seconds = perf_counter() - start_time
    return result


def _evaluate_block(
    specification: StudySpecification, label: str, scenario: Scenario, data: Batch, context: Context
) -> Estimates:
    """Evaluate a block. For a binomial with few trials, use a lookup table that cells share."""
    method = specification.methods[label]
    assert isinstance(method, BuiltIn)
    if (
        not isinstance(scenario, Binomial)
        or scenario.n * max(estimate_method_cost(method, "p"), 2) > 1000
    ):
        return evaluate_batch(specification, method, data, context)
    if (cache_key := (label, scenario.n)) not in specification.estimate_cache:
        context = replace(context, shared={})
        table, omitted = (
            evaluate_batch(specification, method, scenario.outcomes, context),
            np.array(np.nan),
        )
        specification.estimate_cache[cache_key] = replace(table, below=omitted, above=omitted)
    assert isinstance(data, Counts)
    counts = data.successes.astype(np.intp)
    return specification.estimate_cache[cache_key].map_arrays(
        lambda array: array.take(counts, axis=0)
    )


def _run_blocks(
    specification: StudySpecification,
    task: Task,
    source: DataSource,
    watchdog: Watchdog,
    deadline: float,
) -> TaskResult:
    scenario, replicates = specification.get_scenario(task.cell), task.replicates
    terms = tuple(scenario.truth)
    truth = select_term_values(specification.compute_truth(task.cell, scenario), terms)
    contexts = {k: specification.create_context(k, terms, scenario.kind) for k in task.labels}
    chunks_by_label: defaultdict[str, list[ResultChunk]] = defaultdict(list)
    for batch_replicates, data in source.generate_batches():
        shared: dict[Any, Any] = {}
        for label in task.labels:
            watchdog.current_call = label, batch_replicates.start
            stream = specification.derive_stream(task.cell, label).derive_child(
                batch_replicates.start // scenario.block
            )
            start_time, context = (
                perf_counter(),
                replace(contexts[label], stream=stream, shared=shared),
            )
            estimates = _evaluate_block(specification, label, scenario, data, context)
            chunk = ResultChunk.from_estimates(
                estimates, terms, truth, context.null, batch_replicates, perf_counter() - start_time
            )
            chunks_by_label[label].append(chunk.slice_replicates(replicates.start, replicates.stop))
            # The methods of a block share their fit, so they get a second's grace period.
            if perf_counter() > deadline + 1:
                break
        if perf_counter() > deadline:
            break
    result = TaskResult(min(batch_replicates.stop, replicates.stop))
    for label, chunks in chunks_by_label.items():
        result.chunks[label] = join_chunks(chunks, terms, range(replicates.start, chunks[-1].stop))
    return result
