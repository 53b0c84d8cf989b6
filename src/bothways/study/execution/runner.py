"""Split work into short tasks, and run them on as many workers as justify their startup cost.

Vectorized tasks, which run built-in methods on whole blocks, use threads. They hold the GIL part of
the time, so a long run moves to processes. Other tasks use only processes.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import replace
from itertools import pairwise
from math import inf
from typing import Any

from bothways.core.errors import InputError, RunError, format_list
from bothways.core.threads import count_cores
from bothways.report.progress import Progress
from bothways.study.definition.cells import Cell
from bothways.study.definition.specification import StudySpecification
from bothways.study.execution.pools import Pool
from bothways.study.execution.stacking import find_block
from bothways.study.execution.task_data import Task, TaskResult
from bothways.study.execution.tasks import is_vectorized, run_task
from bothways.study.execution.watchdog import reset_thresholds
from bothways.study.storage.chunks import MemoryStore

_TASK_SECONDS = 0.5
_MAX_TASK_RESULTS = 2**18
_MIN_SECONDS_FOR_THREADS, _MIN_SECONDS_FOR_PROCESSES = 0.02, 1.5  # of remaining work
# Vectorized tasks must have run for the first of these, so that the second is well estimated.
_MIN_TIMED_SECONDS, _MIN_VECTORIZED_SECONDS_FOR_PROCESSES = 3, 20
# A method that takes less than this on a block mostly holds the GIL, so threads slow it down.
_MIN_THREADED_BLOCK_SECONDS = 0.002
_MAX_RESTARTS = 2
_GLOBAL_RNG_NOTE = (
    "Your code draws from NumPy's global generator, so these results cannot be reproduced, "
    "replayed or resumed on the same data. Draw from the rng argument instead."
)

type Target = tuple[Cell, int]  # a cell and its required replicate count


def _count_results(task: Task) -> int:
    return len(task.replicates) * max(len(task.labels), 1)


class Runner:
    """Runs the tasks of `specification`, and adds their results to `store`.

    A shard sets `first_replicates`, by cell key, to leave the earlier ones to other shards.
    """

    def __init__(
        self,
        specification: StudySpecification,
        store: MemoryStore,
        progress: Progress,
        workers: int | None,
        executor: Any,
    ) -> None:
        self.specification, self.store, self.progress = specification, store, progress
        self.notes: set[str] = set()
        self.first_replicates: dict[str, int] = {}
        self._has_explicit_workers, self._worker_count = (
            workers is not None,
            workers or count_cores(),
        )
        self._external_pool = (
            None if executor is None else Pool.wrap_executor(specification, executor, workers)
        )
        # "threads" and "processes". A pool is None if it could not be started.
        self._pools: dict[str, Pool | None] = {}
        self._seconds_per_result: dict[bool, float] = {}  # keyed by `vectorized`
        self._vectorized_totals = 0.0, 0  # seconds and results
        self._pool_startup: Future[None] | None = None
        # The excess of recent blocks' durations over _MIN_THREADED_BLOCK_SECONDS.
        self._excess_block_seconds = -_MIN_THREADED_BLOCK_SECONDS
        self._queue: deque[Task] = deque()
        self._remaining_count, self._restart_count = 0, 0
        self._max_block_sizes: dict[str, int] = {}  # by cell key, for stacked data
        self._latest_max_block_size = 1
        reset_thresholds()

    def close(self) -> None:
        try:
            self.store.write_checkpoint(force=True)
        finally:
            for pool in filter(None, self._pools.values()):
                pool.close()

    def shuffle_cells(self, cells: Iterable[Cell]) -> list[Cell]:
        """Order `cells` by their random streams; a regular stride could alias with the grid."""
        return sorted(cells, key=lambda cell: self.specification.derive_stream(cell).key)

    def _find_gaps(self, cell: Cell, label: str, reps: int) -> list[range]:
        return self.store.find_gaps(cell.key, label, reps, self.first_replicates.get(cell.key, 0))

    def count_missing(self, targets: Iterable[Target]) -> int:
        return sum(
            len(gap)
            for cell, reps in targets
            for label in self.specification.methods
            for gap in self._find_gaps(cell, label, reps)
        )

    def compute_missing(self, targets: Sequence[Target], include_vectorized: bool = True) -> None:
        """Compute and store the results that each target lacks."""
        for vectorized in (False, True)[: 1 + include_vectorized]:
            labels = [
                k
                for k in self.specification.methods
                if is_vectorized(self.specification, [k]) == vectorized
            ]
            tasks = [task for target in targets for task in self._plan_tasks(*target, labels)]
            for task, result in self._run_queue(tasks, vectorized):
                self.store.add_digests(task.cell.key, *result.digests)
                for label, chunk in result.chunks.items():
                    self.store.add_chunk(task.cell.key, label, chunk, result.transient_statuses)

    def run_tasks(self, tasks: Sequence[Task]) -> Generator[tuple[Task, TaskResult]]:
        """Yield parts of `tasks`, which have equal labels, and their results. Nothing is stored."""
        self.progress.add_total(sum(map(_count_results, tasks)))
        try:
            if tasks:
                yield from self._run_queue(
                    tasks, is_vectorized(self.specification, tasks[0].labels)
                )
        finally:
            self._seconds_per_result.clear()

    def run_single_task(self, task: Task, time_slice: float = inf) -> TaskResult:
        """Return the result of `task` without storing it or starting a pool."""
        if not self._external_pool:
            return self._check_result(run_task(self.specification, task, time_slice))
        self._queue, running = deque(), {self._external_pool.submit_task(task, time_slice): task}
        while not (completed := list(self._poll_pool(False, self._external_pool, running))):
            pass
        return self._check_result(completed[0][1])

    def _plan_tasks(self, cell: Cell, reps: int, labels: list[str]) -> Iterator[Task]:
        gaps = {label: self._find_gaps(cell, label, reps) for label in labels}
        edges = {
            edge for ranges in gaps.values() for gap in ranges for edge in (gap.start, gap.stop)
        }
        for start, stop in pairwise(sorted(edges)):
            if missing_labels := tuple(k for k in labels if any(start in gap for gap in gaps[k])):
                yield Task(cell, missing_labels, range(start, stop), self.store.records_digests)

    def _run_queue(
        self, tasks: Sequence[Task], vectorized: bool
    ) -> Iterator[tuple[Task, TaskResult]]:
        self._queue, self._remaining_count = deque(tasks), sum(map(_count_results, tasks))
        running: dict[Future[TaskResult], Task] = {}
        try:
            while self._queue or running:
                pool = self._select_pool(vectorized)
                completed: Iterable[tuple[Task, TaskResult]]
                if pool is None and not running:
                    task = self._pop_task(vectorized, 1)
                    time_slice = self._compute_time_slice(vectorized)
                    completed = [(task, run_task(self.specification, task, time_slice))]
                else:
                    completed = self._poll_pool(vectorized, pool, running)
                for task, result in completed:
                    self._record_progress(vectorized, task, self._check_result(result))
                    yield task, result
                self.store.write_checkpoint()
        except KeyboardInterrupt as error:
            if labels := {f'"{k}"': None for task in running.values() for k in task.labels}:
                error.add_note(f"The workers were running {format_list(labels)}.")
            raise
        finally:
            for future in running:
                future.cancel()

    def _compute_time_slice(self, vectorized: bool) -> float:
        """Return the seconds to work in this thread before reconsidering a pool."""
        if self._worker_count == 1:
            return _TASK_SECONDS
        has_timing = vectorized in self._seconds_per_result
        if vectorized:
            return 0.05 if has_timing else 0
        return _TASK_SECONDS if has_timing and self._pool_startup is None else 0.05

    def _poll_pool(
        self, vectorized: bool, pool: Pool | None, running: dict[Future[TaskResult], Task]
    ) -> Iterator[tuple[Task, TaskResult]]:
        """Submit tasks to `pool`, and yield those that complete. Restart a broken process pool."""
        try:
            while pool and self._queue and len(running) <= pool.worker_count:
                task = self._pop_task(vectorized, pool.worker_count)
                self._queue.appendleft(task)  # stays queued if `submit_task` raises
                running[pool.submit_task(task, 2 * _TASK_SECONDS)] = task
                self._queue.popleft()
            completed = wait(running, 0.25, FIRST_COMPLETED).done
            if pool and not completed:
                pool.notify_if_no_workers()
            for future in sorted(completed, key=lambda f: f.cancelled() or bool(f.exception())):
                result, task = future.result(), running.pop(future)
                if result.has_name_error:  # the global may exist only in this process
                    retry = replace(task, replicates=range(task.replicates.start, result.stop))
                    result = run_task(self.specification, retry, inf)
                yield task, result
        except InputError, RunError:
            raise
        except Exception as error:
            self._restart_count += 1
            is_restartable = isinstance(error, BrokenExecutor) and not self._external_pool
            if not is_restartable or self._restart_count > _MAX_RESTARTS:
                raise RunError(
                    f"a worker died or could not run its task: {type(error).__name__}: {error}\n"
                    "Check the workers' memory and libraries. A store keeps the completed work."
                ) from error
            self._queue.extendleft(running.values())
            running.clear()
            if pool:
                pool.close()
            self._pools["processes"] = Pool.start_processes(self.specification, self._worker_count)

    def _select_pool(self, vectorized: bool) -> Pool | None:
        """Return the pool to use now, or None to work in this thread."""
        if self._external_pool or self._worker_count == 1:
            return self._external_pool
        seconds_per_result = self._seconds_per_result.get(vectorized, 0)
        if not vectorized:
            is_long = seconds_per_result * self.progress.remaining > _MIN_SECONDS_FOR_PROCESSES
            return self._get_process_pool(self._has_explicit_workers or is_long, False)
        seconds = seconds_per_result * self._remaining_count
        timed_seconds, timed_count = self._vectorized_totals
        is_very_long = timed_seconds > _MIN_TIMED_SECONDS and (
            timed_seconds / timed_count * self._remaining_count
            > _MIN_VECTORIZED_SECONDS_FOR_PROCESSES
        )
        if pool := self._get_process_pool(is_very_long, True):
            return pool
        if not getattr(self.specification.scenario, "is_thread_safe", True):
            return None
        if seconds_per_result:
            is_long, is_threaded = (
                seconds > _MIN_SECONDS_FOR_THREADS,
                self._excess_block_seconds > 0,
            )
        else:  # timing one of a few blocks alone would leave the other cores idle
            is_long = is_threaded = self._has_queued_blocks()
        if "threads" not in self._pools and is_long:
            self._pools["threads"] = Pool.start_threads(self.specification, self._worker_count)
        return self._pools.get("threads") if is_threaded else None

    def _has_queued_blocks(self) -> bool:
        """Return whether the queue of vectorized tasks holds more than one block."""
        if len(self._queue) != 1:
            return bool(self._queue)
        task = self._queue[0]
        return len(task.replicates) > self.specification.get_scenario(task.cell).block

    def _get_process_pool(self, should_start: bool, vectorized: bool) -> Pool | None:
        """Return the process pool once it is ready.

        Code that cannot be pickled runs locally, unless only processes can provide its `workers`.
        """
        is_required = self._has_explicit_workers and not vectorized
        if should_start and "processes" not in self._pools:
            try:
                started = Pool.start_processes(self.specification, self._worker_count)
                self._pool_startup = None if is_required else started.preload_specification()
                self._pools["processes"] = started
            except InputError:
                if is_required:
                    raise
                self._pools["processes"] = None
        if self._pool_startup:
            if not self._pool_startup.done():
                return None
            startup_error, self._pool_startup = self._pool_startup.exception(), None
            if startup_error and (pool := self._pools["processes"]):
                pool.close()
                self._pools["processes"] = None
        return self._pools.get("processes")

    def _pop_task(self, vectorized: bool, worker_count: int) -> Task:
        """Split a task of about _TASK_SECONDS off the queue, or a shorter one near its end."""
        task = self._queue.popleft()
        result_count = self._remaining_count / (2 * worker_count if worker_count > 1 else 1)
        if seconds := self._seconds_per_result.get(vectorized):
            result_count = min(max(result_count, 0.005 / seconds), _TASK_SECONDS / seconds)
        elif worker_count > 1:
            result_count = 1
        size = max(1, int(min(result_count, _MAX_TASK_RESULTS) / max(len(task.labels), 1)))
        start, stop = task.replicates.start, task.replicates.stop
        if vectorized:
            block_size = self.specification.get_scenario(task.cell).block
            split = -(-(start + size) // block_size) * block_size
        else:
            max_size = self._max_block_sizes.get(task.cell.key, self._latest_max_block_size)
            split = find_block(start + size - 1, max_size).stop
        if split < stop:
            self._queue.appendleft(replace(task, replicates=range(split, stop)))
        return replace(task, replicates=range(start, min(split, stop)))

    def _check_result(self, result: TaskResult) -> TaskResult:
        """Collect the notes of `result`, and reject a failure that a worker's setup caused."""
        for label, status in result.import_errors.items() if self._external_pool else ():
            raise RunError(
                f'on a worker, method "{label}" {status}. Install that module there or, if it is '
                "your own, import it at the top of the file."
            )
        self.notes |= result.notes | ({_GLOBAL_RNG_NOTE} if result.uses_global_rng else set())
        return result

    def _record_progress(self, vectorized: bool, task: Task, result: TaskResult) -> None:
        """Requeue the unfinished part of `task`, and update the timing estimates."""
        start, stop = task.replicates.start, task.replicates.stop
        stops = [result.chunks[k].stop if k in result.chunks else start for k in task.labels]
        stops = stops or [result.stop]
        for next_start in sorted(set(stops) - {stop}):
            labels = tuple(k for k, reached in zip(task.labels, stops) if reached == next_start)
            self._queue.appendleft(replace(task, labels=labels, replicates=range(next_start, stop)))
        result_count = sum(stops) - len(stops) * start
        self._remaining_count -= result_count
        self._latest_max_block_size = self._max_block_sizes[task.cell.key] = result.max_block_size
        self._seconds_per_result[vectorized] = max(result.seconds, 1e-6) / result_count
        if vectorized:
            timed_seconds, timed_count = self._vectorized_totals
            self._vectorized_totals = timed_seconds + result.seconds, timed_count + result_count
            block_size = self.specification.get_scenario(task.cell).block
            block_count = max(result_count / block_size, len(result.chunks))
            excess = result.seconds - block_count * _MIN_THREADED_BLOCK_SECONDS
            self._excess_block_seconds = min(max(self._excess_block_seconds + excess, -0.01), 0.01)
        self.progress.add_completed(result_count)
