"""Run built-in methods on the data of a user's scenario, stacked into batches.

The last bits of a result, and the bootstrap's weights, depend on the rest of its batch. So batches
are formed within blocks of replicates that depend only on the cell, and are computed whole.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from bothways.core.data import Sample
from bothways.core.errors import DegenerateDataError, InputError
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.base import BuiltIn
from bothways.methods.evaluate import evaluate_method
from bothways.models.batches import Batch, get_reported_terms
from bothways.models.registry import MODELS
from bothways.study.definition.factor_levels import MISSING_LEVEL_ERROR, FactorCoding
from bothways.study.definition.generated_data import (
    copy_data,
)
from bothways.study.definition.readers import stack_datasets
from bothways.study.definition.specification import (
    StudySpecification,
    parse_term_values,
)
from bothways.study.execution.task_data import DataSource, Task
from bothways.study.execution.watchdog import Watchdog
from bothways.study.storage.chunks import (
    ResultChunk,
    collect_terms,
    join_chunks,
)

MAX_BLOCK_SIZE = 256
_MIN_BLOCK_SIZE = 16
_MAX_BLOCK_VALUES = 2**19
_EMPTY_SAMPLE = Sample(None)


def find_block(replicate: int, max_size: int) -> range:
    """Return the block of `replicate`. `max_size` is a power of 2.

    Blocks grow with the replicate's index, so that a run generates at most 50% more data sets
    than it needs, and a crash loses at most a third of them.
    """
    size = min(max(1 << replicate.bit_length() >> 2, _MIN_BLOCK_SIZE), max_size)
    return range(replicate // size * size, (replicate // size + 1) * size)


def evaluate_batch(
    specification: StudySpecification, method: BuiltIn, data: Batch, context: Context
) -> Estimates:
    """Evaluate `method`, omitting the tail probabilities that no table of a study uses."""
    if method.school == "bayesian" or not (
        MODELS[data.kind].estimand.has_default_test or specification.null is not None
    ):
        context = replace(context, null=np.full(len(context.null), np.nan))
    return evaluate_method(method, data, context)


class StackedEvaluator:
    """Evaluates the built-in methods `labels` on the consecutive replicates of `task`.

    `block_seconds` is the time spent on work that each task within one block would repeat.
    """

    def __init__(
        self,
        specification: StudySpecification,
        task: Task,
        labels: Sequence[str],
        source: DataSource,
        watchdog: Watchdog,
    ) -> None:
        self._specification, self._task, self._labels = specification, task, labels
        self._source, self._watchdog = source, watchdog
        self._keeps_data = len(labels) < len(task.labels)
        self.reader, self.block, self.block_seconds = specification.create_reader(), range(0), 0.0
        self._samples: dict[int, Sample] = {}
        self._snapshots: dict[int, Any] = {}
        self._pending_batches: dict[int, tuple[list[int], Batch | InputError]] = {}
        self._evaluated_replicates: list[int] = []  # in the order of the chunks' columns
        self._chunks_by_label: dict[str, list[ResultChunk]] = {label: [] for label in labels}
        cache, cache_key = specification.cell_cache, ("value count", task.cell.key)
        if cache_key not in cache:
            self._read_replicate(0)
            if isinstance(snapshot := self._snapshots[0], InputError):
                raise self._locate_error(snapshot, 0)
            cache[cache_key] = self.reader.count_values(snapshot)
        self._needs_whole_blocks = cache[cache_key] > 0
        max_size = np.clip(_MAX_BLOCK_VALUES // max(cache[cache_key], 1), 1, MAX_BLOCK_SIZE)
        self.max_block_size = 1 << int(max_size).bit_length() - 1 if self._needs_whole_blocks else 1

    def _locate_error(self, error: InputError, replicate: int) -> InputError:
        location = f" of the cell {self._task.cell}" if self._task.cell.values else ""
        return InputError(f"in the data of replicate {replicate}{location}, {error}")

    def _read_replicate(self, replicate: int) -> None:
        self._watchdog.current_call = None, replicate
        sample = self._source.generate_sample(replicate)
        try:
            self._snapshots[replicate] = self.reader.copy_dataset(sample.data)
        except InputError as error:
            self._snapshots[replicate] = error
        if replicate in self._task.replicates and (self._keeps_data or sample.truth is not None):
            data = copy_data(sample.data) if self._keeps_data else None
            self._samples[replicate] = Sample(
                data, parse_term_values("a Sample's truth", sample.truth)
            )

    def _read_block(self, first_replicate: int, deadline: float) -> None:
        start_time, replicates = perf_counter(), self._task.replicates
        self.block = find_block(first_replicate, self.max_block_size)
        if not self._needs_whole_blocks:
            self.block = range(first_replicate, replicates.stop)[:MAX_BLOCK_SIZE]
        for replicate in self.block:
            try:
                if replicate not in self._snapshots:
                    self._read_replicate(replicate)
            except InputError:
                if replicate in replicates:  # other replicates may never be requested
                    raise
            if not self._needs_whole_blocks and perf_counter() > deadline:
                self.block = range(first_replicate, replicate + 1)
                break
        datasets = {k: self._snapshots.pop(k) for k in self.block if k in self._snapshots}
        readable = {k: v for k, v in datasets.items() if not isinstance(v, InputError)}
        datasets |= zip(readable, self.reader.parse_datasets(list(readable.values())))
        if any(coding.levels for coding in self.reader.codings):
            codings = dict(zip(readable, self.reader.codings))
            expected = self._resolve_coding(FactorCoding.merge_codings(codings.values()))
            for replicate, coding in codings.items():
                if coding != expected and not isinstance(datasets[replicate], InputError):
                    datasets[replicate] = MISSING_LEVEL_ERROR
        self._pending_batches = {k: group for group in stack_datasets(datasets) for k in group[0]}
        self.block_seconds += perf_counter() - start_time

    def _resolve_coding(self, block_coding: FactorCoding) -> FactorCoding:
        """Return the coding of the cell's first valid block, and validate this block against it."""
        specification, cell = self._specification, self._task.cell
        cache, cache_key = specification.cell_cache, ("factor coding", cell.key)
        if cache_key not in cache:
            block, coding = range(0), FactorCoding()
            while not coding.levels:
                block = find_block(block.stop, self.max_block_size)
                coding = block_coding if block == self.block else self._read_coding(block)
            cache[cache_key] = coding
        expected: FactorCoding = cache[cache_key]
        truth = specification.compute_truth(cell, None)
        try:
            block_coding.validate_subset(expected, self.block)
            expected.validate_truth(truth)
        except InputError as error:
            raise InputError(
                f"in the cell {cell}, {error}" if cell.values else str(error)
            ) from None
        return expected

    def _read_coding(self, block: range) -> FactorCoding:
        reader, snapshots = self._specification.create_reader(), []
        for replicate in block:
            self._watchdog.current_call = None, replicate
            with suppress(InputError):  # the task that has the replicate reports it
                snapshots.append(reader.copy_dataset(self._source.generate_sample(replicate).data))
        reader.parse_datasets(snapshots)
        return FactorCoding.merge_codings(reader.codings)

    def evaluate_replicate(self, replicate: int, deadline: float) -> Sample:
        """Evaluate the batch of `replicate` if that is pending, and return the sample.

        The sample has data only if the task also runs users' functions.
        """
        if replicate not in self.block:
            self._read_block(replicate, deadline)
        if replicate in self._pending_batches:
            start_time, (replicates, data) = perf_counter(), self._pending_batches[replicate]
            self._evaluate_methods(replicates, data)
            for member in replicates:
                del self._pending_batches[member]
            self.block_seconds += (perf_counter() - start_time) * (len(replicates) > 1)
        return self._samples.pop(replicate, _EMPTY_SAMPLE)

    def _evaluate_methods(self, replicates: list[int], data: Batch | InputError) -> None:
        specification, start = self._specification, len(self._evaluated_replicates)
        columns = range(start, start + len(replicates))
        self._evaluated_replicates += replicates
        if isinstance(data, DegenerateDataError):
            for chunks in self._chunks_by_label.values():
                chunks.append(ResultChunk.from_failure(f"failed: {data}", columns))
            return
        if isinstance(data, InputError):
            raise self._locate_error(data, replicates[0])
        shared: dict[Any, Any] = {}
        terms = get_reported_terms(data)
        for label, chunks in self._chunks_by_label.items():
            self._watchdog.current_call = label, replicates[0]
            start_time, method = perf_counter(), specification.methods[label]
            assert isinstance(method, BuiltIn)
            stream = specification.derive_stream(self._task.cell, label).derive_child(replicates[0])
            context = specification.create_context(label, terms, data.kind)
            context = replace(context, stream=stream, shared=shared)
            estimates = evaluate_batch(specification, method, data, context)
            seconds, truth = perf_counter() - start_time, np.array(np.nan)
            chunks.append(
                ResultChunk.from_estimates(estimates, terms, truth, context.null, columns, seconds)
            )

    def build_chunks(self, completed: range) -> Iterator[tuple[str, ResultChunk]]:
        """Yield each method's results for the replicates `completed`, without true values."""
        replicates = np.array(self._evaluated_replicates)
        order = np.argsort(replicates)
        columns = order[
            (replicates[order] >= completed.start) & (replicates[order] < completed.stop)
        ]
        for label, chunks in self._chunks_by_label.items():
            joined = join_chunks(chunks, collect_terms(chunks), range(len(replicates)))
            yield label, joined.take_replicates(columns, completed.start)
