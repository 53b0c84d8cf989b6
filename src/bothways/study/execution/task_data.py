"""A task, its result and the source of its data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bothways.core.data import Array, Sample
from bothways.methods.function_method import ResultCollector
from bothways.models.batches import Batch
from bothways.models.count_batches import CountBatch
from bothways.scenarios.base import Scenario
from bothways.study.definition.cells import Cell
from bothways.study.definition.specification import (
    StudySpecification,
)
from bothways.study.storage.chunks import (
    TRANSIENT_ERRORS,
    ResultChunk,
)
from bothways.study.storage.digests import DIGEST_FIELDS, Digest, compute_digest


@dataclass(frozen=True)
class Task:
    """Run the methods `labels` on `replicates` of `cell`. With no labels, only generate data."""

    cell: Cell
    labels: tuple[str, ...]
    replicates: range
    compute_digests: bool = False


@dataclass
class TaskResult:
    """The result of a task, whose data were generated up to the replicate `stop`.

    `chunks` holds, for each method that started, a chunk that begins where the task does.
    `digests` holds indices, (N,), and their digests. `transient_statuses` are those of
    TRANSIENT_ERRORS, and `import_errors` has a ModuleNotFoundError's status by label. Tasks of this
    cell should end at the boundaries of blocks with `max_block_size`, or else they repeat work.
    """

    stop: int
    chunks: dict[str, ResultChunk] = field(default_factory=dict)
    digests: tuple[Array, Array] = (np.empty(0, int), np.empty((0, len(DIGEST_FIELDS))))
    transient_statuses: set[str] = field(default_factory=set)
    import_errors: dict[str, str] = field(default_factory=dict)
    has_name_error: bool = False
    uses_global_rng: bool = False
    notes: set[str] = field(default_factory=set)
    seconds: float = 0
    max_block_size: int = 1

    def record_exceptions(self, label: str, collector: ResultCollector) -> None:
        self.has_name_error |= collector.has_name_error
        for status, exception_type in collector.exception_types.items():
            if issubclass(exception_type, TRANSIENT_ERRORS):
                self.transient_statuses.add(status)
            elif issubclass(exception_type, ModuleNotFoundError):
                self.import_errors[label] = status


class DataSource:
    """Generates a task's data, and collects their `digests` by replicate or block index."""

    def __init__(self, specification: StudySpecification, task: Task) -> None:
        self._specification, self._task = specification, task
        self.digests: dict[int, Digest] = {}
        self._block: Batch | None = None

    def _generate_block(self, scenario: Scenario, block_index: int) -> Batch:
        data = self._specification.generate_block(self._task.cell, scenario, block_index)
        if self._task.compute_digests:
            self.digests[block_index] = compute_digest(data)
        return data

    def generate_batches(self) -> Iterator[tuple[range, Batch]]:
        """Yield the task's blocks, with their replicates.

        Results for counts do not depend on the rest of the batch, so those batches double in
        length, and each distinct outcome in one is evaluated once.
        """
        scenario, replicates = (
            self._specification.get_scenario(self._task.cell),
            self._task.replicates,
        )
        indices = range(replicates.start // scenario.block, -(-replicates.stop // scenario.block))
        block_count = 1
        while indices:
            start = indices.start * scenario.block
            blocks: list[Any] = [self._generate_block(scenario, i) for i in indices[:block_count]]
            data, indices = blocks[0], indices[block_count:]
            if isinstance(data, CountBatch):
                data = CountBatch.concatenate_batches(blocks).select_datasets(
                    slice(replicates.stop - start)
                )
                block_count *= 2
            yield range(start, start + len(data)), data

    @cached_property
    def _generate_user_sample(self) -> Callable[[int], Sample]:
        return self._specification.create_sample_generator(self._task.cell)

    def generate_sample(self, replicate: int) -> Sample:
        """Return one replicate's data. A user's scenario can be asked for any `replicate`."""
        specification, task = self._specification, self._task
        if not specification.has_built_in_scenario:
            sample = self._generate_user_sample(replicate)
            if task.compute_digests and replicate in task.replicates:
                self.digests[replicate] = compute_digest(sample.data, sample.truth)
            return sample
        scenario = specification.get_scenario(task.cell)
        block_index, offset = divmod(replicate, scenario.block)
        if self._block is None or offset == 0:
            self._block = self._generate_block(scenario, block_index)
        return Sample(self._block.get_dataset(offset))
