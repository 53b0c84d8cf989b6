"""Submit tasks to a thread pool, a process pool or the user's executor."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

lazy import loky

from bothways.core.errors import InputError
from bothways.core.threads import count_cores
from bothways.report.progress import print_notice
from bothways.study.definition.specification import StudySpecification
from bothways.study.execution.task_data import Task, TaskResult
from bothways.study.execution.tasks import run_task
lazy from bothways.study.execution.serialization import serialize_value

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
)

_load_specification = lru_cache(maxsize=1)(pickle.loads)


def _run_serialized_task(
    specification_pickle: bytes, task_pickle: bytes, time_slice: float
) -> TaskResult:
    return run_task(
        _load_specification(specification_pickle), pickle.loads(task_pickle), time_slice
    )


def _preload_specification(specification_pickle: bytes) -> None:
    _load_specification(specification_pickle)


def _exit_with_parent(parent_pid: int) -> None:
    # Windows keeps reporting a dead parent's id, and loky provides a parent handle only there.
    if os.name == "nt" and (parent := multiprocessing.parent_process()):
        parent.join()
    else:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
    os._exit(1)


def _initialize_worker(parent_pid: int) -> None:
    """Ignore Ctrl-C, which the parent handles, and exit when the parent exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


class Pool:
    """An executor and its `worker_count`. `specification_pickle` is None for threads."""

    def __init__(
        self,
        executor: Executor,
        size: int,
        specification: StudySpecification,
        specification_pickle: bytes | None = None,
        close: Callable[[], Any] = lambda: None,
    ) -> None:
        self.worker_count, self.close = size, close
        self._dask_client: Any = None
        self._is_size_known, self._futures = True, list[Future[TaskResult]]()
        self._executor, self._specification, self._specification_pickle = (
            executor,
            specification,
            specification_pickle,
        )

    @classmethod
    def start_threads(cls, specification: StudySpecification, size: int) -> Pool:
        executor = ThreadPoolExecutor(size)
        return cls(
            executor, size, specification, close=lambda: executor.shutdown(cancel_futures=True)
        )

    @classmethod
    def start_processes(cls, specification: StudySpecification, size: int) -> Pool:
        """Start new processes, since reused ones could hold an old version of the user's code."""
        specification_pickle = serialize_value(specification)
        executor = loky.ProcessPoolExecutor(
            size,
            initializer=_initialize_worker,
            initargs=(os.getpid(),),
            env=_SINGLE_THREAD_ENVIRONMENT,
        )
        return cls(
            executor,
            size,
            specification,
            specification_pickle,
            lambda: executor.shutdown(kill_workers=True),
        )

    @classmethod
    def wrap_executor(
        cls, specification: StudySpecification, executor: Any, size: int | None
    ) -> Pool:
        """Wrap the user's executor or Dask client, which `close` leaves running."""
        client = executor if hasattr(executor, "get_executor") else None
        if client:
            size = size or max(sum(executor.nthreads().values()), count_cores())
            executor = executor.get_executor(pure=False)
        if not isinstance(executor, Executor):
            raise InputError(
                "executor must be a Dask Client or a concurrent.futures executor; "
                f"got {executor!r}."
            )
        specification_pickle = (
            None if isinstance(executor, ThreadPoolExecutor) else serialize_value(specification)
        )
        pool = cls(executor, size or count_cores(), specification, specification_pickle)
        pool._dask_client, pool._is_size_known = client, size is not None
        return pool

    def notify_if_no_workers(self) -> None:
        """Print one notice if Dask has no workers. It waits indefinitely, as job queues require."""
        if self._dask_client and not self._dask_client.nthreads():
            print_notice("The Dask cluster has no workers. Waiting for some; Ctrl-C stops the run.")
            self._dask_client = None

    def preload_specification(self) -> Future[None]:
        assert self._specification_pickle is not None
        return self._executor.submit(_preload_specification, self._specification_pickle)

    def submit_task(self, task: Task, time_slice: float) -> Future[TaskResult]:
        if self._specification_pickle is None:
            future = self._executor.submit(run_task, self._specification, task, time_slice)
        else:
            is_plain_data = all(isinstance(v, str | int | float) for v in task.cell.values.values())
            task_pickle = pickle.dumps(task) if is_plain_data else serialize_value(task)
            future = self._executor.submit(
                _run_serialized_task, self._specification_pickle, task_pickle, time_slice
            )
        if not self._is_size_known:
            # An executor does not publish its worker count, so double it until tasks queue.
            self._futures = [other for other in (*self._futures, future) if not other.done()]
            if sum(other.running() for other in self._futures) >= self.worker_count:
                self.worker_count *= 2
        return future
