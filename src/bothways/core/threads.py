"""Parallel maps with single-threaded BLAS, so that results do not depend on the core count."""

import ctypes
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController
lazy from loky import cpu_count

_thread_state = threading.local()

# Freeing this block raises glibc's mmap threshold. Otherwise each tile's memory is unmapped when
# freed, and its page faults cost as much as the arithmetic. The block is never written.
np.empty(31 * 2**20, np.uint8)


class SharedContext:
    """A reference-counted context: the first thread enters `factory()` and the last exits it."""

    def __init__(self, factory: Callable[[], AbstractContextManager[Any]]) -> None:
        self._factory, self._stack = factory, ExitStack()
        self._lock, self._entry_count = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._stack.enter_context(self._factory())
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._stack.close()


class _AccelerateController:
    """Apple's Accelerate, which threadpoolctl omits. macOS 15 added this per-thread switch."""

    internal_api = "accelerate"

    def __init__(self) -> None:
        library = ctypes.CDLL("/System/Library/Frameworks/Accelerate.framework/Accelerate")
        # Both functions use 1 for single-threaded and 0 for multi-threaded.
        self.get_num_threads = library.BLASGetThreading
        self.set_num_threads = library.BLASSetThreading


@lru_cache(maxsize=1)
def _find_libraries(module_count: int) -> list[Any]:
    """Return the thread pool controllers. The scan is slow, so it is cached by `module_count`."""
    libraries = list(ThreadpoolController().lib_controllers)
    if sys.platform == "darwin":
        with suppress(OSError, AttributeError):
            libraries.append(_AccelerateController())
    return libraries


def _has_per_thread_limit(library: Any) -> bool:
    is_openmp = getattr(library, "threading_layer", None) == "openmp"
    return is_openmp or library.internal_api in ("openmp", "mkl", "accelerate")


def _set_thread_count(library: Any, count: int) -> None:
    # threadpoolctl ignores calls for OpenBLAS from every thread but the first that made one.
    release = getattr(library, "clear_controlling_thread", lambda force: None)
    release(force=True)
    library.set_num_threads(count)
    release(force=True)


class _BlasLimit:
    """Limits BLAS and OpenMP to one thread, re-entrantly and from any thread.

    A per-thread limit is restored when its thread exits the context, and a process-wide limit
    when the last thread does.
    """

    def __init__(self) -> None:
        self._lock, self._thread_count, self._process_limits = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        depth = getattr(_thread_state, "depth", 0)
        if not depth:
            with self._lock:
                _thread_state.limits = ExitStack()
                for library in _find_libraries(len(sys.modules)):
                    if (count := library.get_num_threads()) not in (1, None):
                        is_local = _has_per_thread_limit(library)
                        limits = _thread_state.limits if is_local else self._process_limits
                        limits.callback(_set_thread_count, library, count)
                        _set_thread_count(library, 1)
                self._thread_count += 1
        _thread_state.depth = depth + 1

    def __exit__(self, *_: object) -> None:
        _thread_state.depth -= 1
        if _thread_state.depth:
            return
        with self._lock:
            self._thread_count -= 1
            _thread_state.limits.close()
            if not self._thread_count:
                self._process_limits.close()


single_blas_thread = _BlasLimit()


@cache
def count_cores() -> int:
    """Return the number of cores available under the affinity mask and container limits."""
    return int(cpu_count())


@contextmanager
def disable_parallelism() -> Iterator[None]:
    """Make `map_in_parallel` run in the calling thread, for callers that are already parallel."""
    was_serial = getattr(_thread_state, "serial", False)
    _thread_state.serial = True
    try:
        yield
    finally:
        _thread_state.serial = was_serial


@contextmanager
def observe_maps(observer: Callable[[int, int], None] | None) -> Iterator[None]:
    """Call `observer(completed, total)` during this thread's outermost `map_in_parallel` calls."""
    previous, _thread_state.observer = getattr(_thread_state, "observer", None), observer
    try:
        yield
    finally:
        _thread_state.observer = previous


def map_in_parallel[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Map on all cores, in order, with a bounded result queue. Nested calls run serially."""
    results, observer = _map_on_threads(function, items), getattr(_thread_state, "observer", None)
    if observer is None or len(items) < 2:
        yield from results
        return
    with closing(results):
        for index in range(len(items)):
            observer(index, len(items))
            with observe_maps(None):
                result = next(results)
            yield result


def _map_on_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> Generator[R]:
    if len(items) < 2 or getattr(_thread_state, "serial", False) or count_cores() == 1:
        yield from map(function, items)
        return

    def call_serially(item: T) -> R:
        with single_blas_thread, disable_parallelism(), np.errstate(all="ignore"):
            return function(item)

    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(count_cores())
    try:
        for item in items:
            pending.append(pool.submit(call_serially, item))
            if len(pending) > 2 * count_cores():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def split_into_tiles(count: int, max_size: int) -> list[slice]:
    """Split range(count) into the fewest nearly equal slices of at most `max_size` elements.

    >>> split_into_tiles(5, 3)
    [slice(0, 2, None), slice(2, 5, None)]
    """
    tile_count = -(-count // max(1, max_size))
    return [
        slice(count * i // tile_count, count * (i + 1) // tile_count) for i in range(tile_count)
    ]
