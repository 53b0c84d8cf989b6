"""Choose the stored replicates that are recomputed when a study resumes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import perf_counter

from bothways.study.definition.cells import Cell
from bothways.study.definition.user_code import is_user_module
from bothways.study.execution.reproduction import Reproducer
from bothways.study.execution.task_data import Task
from bothways.study.execution.tasks import is_vectorized

# The largest shares of the remaining budget for scattered replicates, and then for data alone.
_PROBE_SHARE, _DATA_SHARE = 0.4, 0.85

type _Probe = tuple[Cell, int, Sequence[str]]  # a cell, a replicate and the methods to run on it


class ProbeScheduler:
    """Recomputes one stored replicate of each method, and more across `cells` as time allows."""

    def __init__(self, reproducer: Reproducer, cells: Sequence[Cell], budget_seconds: float):
        self._reproducer, self._store = reproducer, reproducer.store
        self._cells, self._budget_seconds = reproducer.runner.shuffle_cells(cells), budget_seconds
        self._deadline = perf_counter() + budget_seconds
        self._completed: set[tuple[str, int, str]] = set()
        self._seconds_by_label: dict[str, float] = {}

    def run_probes(self, labels: Sequence[str]) -> None:
        deadline = perf_counter() + _PROBE_SHARE * self._budget_seconds
        labels = [label for label in labels if not self._is_too_slow(label)]
        required: dict[tuple[str, int], _Probe] = {}
        for label in labels:
            if location := self._find_replicate(label, False) or self._find_replicate(label, True):
                cell, replicate = location
                _, _, group = required.get((cell.key, replicate), (cell, replicate, ()))
                required[cell.key, replicate] = cell, replicate, [*group, label]
        for probe in required.values():
            self._run_probe(*probe)
        for cell, replicate, group in self._plan_optional_probes(labels):
            if perf_counter() + sum(self._seconds_by_label.get(k, 0) for k in group) > deadline:
                break
            self._run_probe(cell, replicate, group)

    def recompute_results(self, labels: Sequence[str], data_cells: Sequence[Cell]) -> None:
        """Spend the rest of the budget on the data of `data_cells`, and on users' methods.

        Recomputing a method checks its data too, so data come first only if not everything fits.
        """
        reproducer = self._reproducer
        excluded = reproducer.uncheckable_labels | {label for _, label in reproducer.mismatches}
        labels = [k for k in labels if k not in excluded and self._runs_user_code(k)]
        method_tasks = [
            t for cell in self._cells for t in reproducer.plan_stored_tasks(cell, labels)
        ]
        data_tasks = [task for cell in data_cells for task in reproducer.plan_data_tasks(cell)]
        remaining_seconds = self._deadline - perf_counter()
        if self._store.manifest["seconds"] < remaining_seconds / 2:
            ranges = {(task.cell.key, task.replicates) for task in method_tasks}
            data_tasks = [t for t in data_tasks if (t.cell.key, t.replicates) not in ranges]
        self._run_tasks(data_tasks, remaining_seconds * (_DATA_SHARE if method_tasks else 1))
        self._run_tasks(method_tasks, self._deadline - perf_counter())

    def _run_tasks(self, tasks: list[Task], seconds: float) -> None:
        """Check as much of `tasks` as fits in `seconds`, in equal time slices."""
        deadline = perf_counter() + seconds
        while tasks:
            pending, tasks = tasks, []
            for index, task in enumerate(pending):
                seconds = deadline - perf_counter()
                if seconds <= sum(self._seconds_by_label.get(k, 0) for k in task.labels):
                    return
                stop = self._reproducer.check_task(task, seconds / (len(pending) - index)).stop
                if stop < task.replicates.stop:
                    tasks.append(replace(task, replicates=range(stop, task.replicates.stop)))

    def _runs_user_code(self, label: str) -> bool:
        specification = self._reproducer.specification
        return not is_vectorized(specification, [label]) or is_user_module(
            type(specification.methods[label]).__module__
        )

    def _is_too_slow(self, label: str) -> bool:
        """Return whether `label` is a library method of which one block exceeds the budget."""
        if self._runs_user_code(label):
            return False
        block_count = sum(len(self._store.digests.get_indices(cell.key)) for cell in self._cells)
        return bool(self._store.manifest["seconds"] > self._budget_seconds * max(block_count, 1))

    def _find_replicate(self, label: str, failed: bool) -> tuple[Cell, int] | None:
        for cell in self._cells:
            if (
                replicate := self._reproducer.find_probe_replicate(cell, label, failed)
            ) is not None:
                return cell, replicate
        return None

    def _plan_optional_probes(self, labels: Sequence[str]) -> Iterator[_Probe]:
        """Yield a failure of each user's method, and then each cell's last or first replicate."""
        specification = self._reproducer.specification
        for label in labels:
            if not is_vectorized(specification, [label]) and (
                found := self._find_replicate(label, True)
            ):
                yield *found, [label]
        for cell in self._cells:
            if spans := [span for label in labels for span in self._store.spans[cell.key, label]]:
                first, last = min(s.start for s in spans), max(s.stop for s in spans) - 1
                yield cell, first if self._reproducer.probes_first_replicates else last, labels

    def _run_probe(self, cell: Cell, replicate: int, labels: Sequence[str]) -> None:
        reproducer = self._reproducer
        excluded = reproducer.uncheckable_labels | {label for _, label in reproducer.mismatches}
        for vectorized in (False, True):
            unit = replicate // reproducer.get_block_size(cell) if vectorized else replicate
            group = [
                label
                for label in labels
                if is_vectorized(reproducer.specification, [label]) == vectorized
                and label not in excluded
                and (cell.key, unit, label) not in self._completed
                and any(s.start <= replicate < s.stop for s in self._store.spans[cell.key, label])
            ]
            if group:
                result = reproducer.check_task(reproducer.plan_probe(cell, group, replicate))
                self._completed.update((cell.key, unit, label) for label in group)
                self._seconds_by_label |= dict.fromkeys(group, result.seconds / len(group))
