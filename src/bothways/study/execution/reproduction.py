"""Recompute stored estimates, and compare them with a tolerance for rounding error."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from math import inf
from warnings import catch_warnings

import numpy as np

from bothways.core.data import Array
from bothways.study.definition.cells import Cell
from bothways.study.execution.runner import Runner
from bothways.study.execution.task_data import Task, TaskResult
from bothways.study.execution.tasks import is_vectorized
from bothways.study.storage.chunks import VALUE_COLUMNS, ResultChunk, collect_terms, join_chunks
from bothways.study.storage.digests import compare_digests
from bothways.study.storage.store import Store

# Differences are measured against the estimates' spread over replicates, so that neither their
# units nor an offset matters. The first tolerance allows for float32 kernels and for optimizers.
_SPREAD_TOLERANCE, _RELATIVE_TOLERANCE = 1e-5, 1e-10
_SPREAD_SAMPLE_SIZE = 200
# Code that is not deterministic is rerun twice on this many replicates, to measure its noise.
_MIN_NOISE_REPLICATES, _MAX_NOISE_REPLICATES, _NOISE_SECONDS = 3, 20, 0.1
_IS_UNITLESS = np.isin(VALUE_COLUMNS, ("p_value", "rejected"))


def _compute_spread(chunk: ResultChunk) -> Array:
    """Return each term's largest interquartile range among its estimate, SE and limits: (K, 1)."""
    values = np.sort(chunk.values[:4, :, :_SPREAD_SAMPLE_SIZE])
    last_index = np.maximum((values < inf).sum(axis=-1, keepdims=True) - 1, 0)
    upper, lower = (np.take_along_axis(values, last_index * k // 4, -1) for k in (3, 1))
    return np.asarray(np.nan_to_num(upper - lower, posinf=0).max(axis=0))


def find_mismatches(
    expected: ResultChunk, actual: ResultChunk, ignored_statuses: Collection[str]
) -> Array:
    """Return the replicates, among those of both chunks, whose values or failures differ.

    A replicate is skipped if `actual` has one of `ignored_statuses` there.
    """
    terms = collect_terms([expected, actual])
    overlap = range(max(expected.start, actual.start), min(expected.stop, actual.stop))
    stored = expected
    expected, actual = (join_chunks([chunk], terms, overlap) for chunk in (expected, actual))
    is_identical = (expected.values == actual.values) | (
        np.isnan(expected.values) & np.isnan(actual.values)
    )
    if is_identical.all() and (expected.failed == actual.failed).all():
        return np.arange(0)
    with np.errstate(invalid="ignore", over="ignore"):
        spread = _compute_spread(join_chunks([stored], terms, range(stored.start, stored.stop)))
        magnitude = np.nan_to_num(np.abs(expected.values[:4]), posinf=0).max(axis=0)
        tolerance = np.where(
            _IS_UNITLESS[:, None, None],
            _SPREAD_TOLERANCE,
            _SPREAD_TOLERANCE * spread + _RELATIVE_TOLERANCE * magnitude,
        )
        is_close = np.isclose(
            actual.values, expected.values, _RELATIVE_TOLERANCE, tolerance, equal_nan=True
        )
    is_equal = (expected.failed == actual.failed) & (expected.failed | is_close.all(axis=0))
    is_mismatch = ~is_equal.all(axis=0) & ~actual.match_statuses(ignored_statuses)
    return np.flatnonzero(is_mismatch) + overlap.start


def exceeds_noise(stored: Array, first: Array, second: Array) -> bool:
    """Return whether `stored` is further from two reruns than they are from each other.

    The last axis has N replicates. The median distance of `stored` must exceed the reruns' largest
    by a factor that shrinks with N, so that normal noise does so in under 0.1% of cases for N ≥ 3.
    """
    with catch_warnings(action="ignore"):  # a field may be NaN throughout
        distance = np.nanmedian(np.abs(stored - first), axis=-1)
        noise = np.nanmax(np.abs(first - second), axis=-1)
        noise += _RELATIVE_TOLERANCE * np.nanmax(np.abs(first), axis=-1)
    return bool((distance > (1 + 100 / stored.shape[-1] ** 2) * noise).any())


class Reproducer:
    """Recomputes results that `store` holds.

    Attributes
    ----------
    mismatches : set of (cell key, label)
        Results that were not reproduced.
    uncheckable_labels : set of str
        Methods that are not deterministic, or that raised a transient error.
    """

    def __init__(self, runner: Runner, store: Store) -> None:
        self.runner, self.store, self.specification = runner, store, runner.specification
        self.mismatches: set[tuple[str, str]] = set()
        self.uncheckable_labels: set[str] = set()

    def get_block_size(self, cell: Cell) -> int:
        """Return the number of replicates that one digest describes."""
        return (
            self.specification.get_scenario(cell).block
            if self.specification.has_built_in_scenario
            else 1
        )

    @property
    def probes_first_replicates(self) -> bool:
        """Whether the first replicates are the cheapest to recompute, because blocks grow."""
        return not self.specification.has_built_in_scenario and bool(self.specification.built_ins)

    def find_probe_replicate(self, cell: Cell, label: str, failed: bool) -> int | None:
        return self.store.find_replicate(cell.key, label, failed, self.probes_first_replicates)

    def has_digests(self, cell: Cell, label: str) -> bool:
        """Return whether the data of all of a method's stored replicates have digests."""
        size = self.get_block_size(cell)
        for span in self.store.spans[cell.key, label]:
            indices = np.arange(span.start // size, -(-span.stop // size))
            if np.isnan(self.store.digests.get_digests(cell.key, indices)[:, 0]).any():
                return False
        return True

    def plan_data_tasks(self, cell: Cell) -> Iterator[Task]:
        """Yield tasks that regenerate every data set of `cell` that has a digest."""
        indices, size = self.store.digests.get_indices(cell.key), self.get_block_size(cell)
        edges = [*np.flatnonzero(np.diff(indices, prepend=-2) > 1), len(indices)]
        for first, stop in pairwise(edges):
            replicates = range(indices[first] * size, (indices[stop - 1] + 1) * size)
            yield Task(cell, (), replicates, compute_digests=True)

    def plan_method_tasks(self, cell: Cell, label: str) -> list[Task]:
        """Return tasks that recompute all of a method's stored replicates in `cell`."""
        return [
            Task(cell, (label,), range(span.start, span.stop), compute_digests=True)
            for span in self.store.spans[cell.key, label]
        ]

    def plan_stored_tasks(self, cell: Cell, labels: Sequence[str]) -> Iterator[Task]:
        """Yield tasks that recompute the stored replicates of `labels`, on shared data."""
        spans = {label: self.store.spans[cell.key, label] for label in labels}
        edges = {edge for group in spans.values() for s in group for edge in (s.start, s.stop)}
        for vectorized in (False, True):
            candidates = [k for k in labels if is_vectorized(self.specification, [k]) == vectorized]
            for start, stop in pairwise(sorted(edges)):
                if group := [
                    k for k in candidates if any(s.start <= start < s.stop for s in spans[k])
                ]:
                    yield Task(cell, tuple(group), range(start, stop), compute_digests=True)

    def plan_probe(self, cell: Cell, labels: Sequence[str], replicate: int) -> Task:
        """Return the task for one replicate or, if `labels` are vectorized, for its block."""
        size = self.get_block_size(cell) if is_vectorized(self.specification, labels) else 1
        start = replicate // size * size
        stops = [span.stop for label in labels for span in self.store.spans[cell.key, label]]
        replicates = range(start, min(start + size, max(stops, default=start + 1)))
        return Task(cell, tuple(labels), replicates, compute_digests=True)

    def check_task(self, task: Task, time_slice: float = inf) -> TaskResult:
        result = self.runner.run_single_task(task, time_slice)
        self._compare_result(task, result)
        return result

    def check_tasks(self, tasks: Sequence[Task]) -> None:
        """Run `tasks` on the workers, until one does not reproduce the stored results."""
        with closing(self.runner.run_tasks(tasks)) as results:
            all(self._compare_result(task, result) for task, result in results)

    def _compare_result(self, task: Task, result: TaskResult) -> bool:
        """Return whether `result` reproduces the stored estimates, and record it if not."""
        cell, is_reproduced = task.cell, bool(result.chunks)
        self.store.check_digests(cell.key, *result.digests)
        for label, chunk in result.chunks.items():
            if label in self.uncheckable_labels:
                is_reproduced = False
            elif (replicate := self._find_first_mismatch(cell, label, result)) is not None:
                is_reproduced = False
                repeat = self.runner.run_single_task(
                    replace(task, labels=(label,), replicates=range(replicate, replicate + 1))
                )
                is_noisy = find_mismatches(chunk, repeat.chunks[label], repeat.transient_statuses)
                if len(is_noisy) and not self._has_method_shifted(cell, label):
                    self._mark_uncheckable(label, "gives different results when it is run twice")
                else:
                    self.mismatches.add((cell.key, label))
            elif chunk.match_statuses(result.transient_statuses).all():
                is_reproduced = False
                self._mark_uncheckable(label, "raised MemoryError or OSError")
        if is_reproduced:
            self.store.add_digests(cell.key, *result.digests)
        return is_reproduced

    def _rerun_twice(self, task: Task) -> tuple[TaskResult, TaskResult]:
        """Run the first few replicates of `task` twice: more of them if they are fast."""
        replicates = task.replicates[:_MAX_NOISE_REPLICATES]
        first = self.runner.run_single_task(replace(task, replicates=replicates), _NOISE_SECONDS)
        task = replace(task, replicates=replicates[:_MIN_NOISE_REPLICATES])
        if first.stop < task.replicates.stop:
            first = self.runner.run_single_task(task)
        task = replace(task, replicates=range(replicates.start, first.stop))
        return first, self.runner.run_single_task(task)

    def _has_method_shifted(self, cell: Cell, label: str) -> bool:
        """Return whether a method's stored results differ by more than its run-to-run noise."""
        span = max(self.store.spans[cell.key, label], key=lambda span: span.stop - span.start)
        reruns = self._rerun_twice(Task(cell, (label,), range(span.start, span.stop)))
        chunks = [span.load_chunk(), *(result.chunks[label] for result in reruns)]
        terms, replicates = collect_terms(chunks), range(span.start, reruns[0].stop)
        return exceeds_noise(*(join_chunks([c], terms, replicates).values[:5] for c in chunks))

    def confirm_data_change(self, cell: Cell) -> bool:
        """Return whether the scenario's run-to-run noise cannot explain a mismatch of digests."""
        reruns = self._rerun_twice(next(self.plan_data_tasks(cell)))
        (indices, first), (_, second) = (result.digests for result in reruns)
        if compare_digests(first, second):
            return True
        stored = self.store.digests.get_digests(cell.key, indices)
        return exceeds_noise(*(digests[:, 1:3].T for digests in (stored, first, second)))

    def _find_first_mismatch(self, cell: Cell, label: str, result: TaskResult) -> int | None:
        chunk = result.chunks[label]
        for span in self.store.spans[cell.key, label]:
            if span.start < chunk.stop and chunk.start < span.stop:
                for replicate in find_mismatches(
                    span.load_chunk(), chunk, result.transient_statuses
                ):
                    return int(replicate)
        return None

    def _mark_uncheckable(self, label: str, reason: str) -> None:
        self.uncheckable_labels.add(label)
        self.store.add_note(
            f'Method "{label}" {reason}, so its stored results cannot be verified. They are kept '
            "until its code, settings or version change."
        )
