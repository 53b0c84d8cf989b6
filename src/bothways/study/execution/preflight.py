"""Stop a run early if a method fails in every replicate."""

from collections.abc import Iterable, Mapping, Sequence

from bothways.core.errors import InputError
from bothways.methods.base import BuiltIn
from bothways.study.definition.cells import Cell
from bothways.study.definition.specification import StudySpecification
from bothways.study.execution.runner import Runner
from bothways.study.execution.task_data import Task
from bothways.study.storage.chunks import ResultChunk

# A method is broken if it fails in the first _REPLICATE_COUNT of every checked cell.
_REPLICATE_COUNT, _CELL_COUNT = 50, 10


class BrokenMethodError(InputError):
    """A method failed in every replicate."""


def _list_failing(
    specification: StudySpecification, chunks_by_label: Mapping[str, Iterable[ResultChunk]]
) -> list[str]:
    """Return the labels without any result. Built-in methods are broken only if all of them are."""
    failing = [k for k, chunks in chunks_by_label.items() if all(c.failed.all() for c in chunks)]
    built_ins = {k for k in chunks_by_label if isinstance(specification.methods[k], BuiltIn)}
    return [label for label in failing if label not in built_ins or built_ins <= set(failing)]


def _list_failing_in_store(runner: Runner, labels: Sequence[str]) -> list[str]:
    def load_chunks(label: str) -> Iterable[ResultChunk]:
        groups = (spans for (_, k), spans in runner.store.spans.items() if k == label)
        return (span.load_chunk() for spans in groups for span in spans)

    return _list_failing(runner.specification, {label: load_chunks(label) for label in labels})


def run_preflight_check(
    runner: Runner, cells: Sequence[Cell], reps: int, shard_target: tuple[Cell, range] | None = None
) -> None:
    """Raise BrokenMethodError, with a traceback, if a user's method never returns a result.

    So it does if no built-in method can fit the model that the study's keywords define. A shard
    starts with its own `shard_target`. Since that can be short, it confirms a failure on the
    replicates that an ordinary run checks, without storing them.
    """
    specification, count = runner.specification, min(reps, _REPLICATE_COUNT)
    failing = [
        label
        for label, method in specification.methods.items()
        if specification.model_keywords or not isinstance(method, BuiltIn)
    ]
    if failing and shard_target:
        cell, replicates = shard_target
        runner.compute_missing([(cell, replicates[:count].stop)], include_vectorized=False)
        failing = _list_failing_in_store(runner, failing)
    if not failing:
        return
    for cell in [cells[0], *cells[1:][-1:], *runner.shuffle_cells(cells[1:-1])][:_CELL_COUNT]:
        if shard_target:
            results = [r for _, r in runner.run_tasks([Task(cell, tuple(failing), range(count))])]
            chunks = {k: [r.chunks[k] for r in results if k in r.chunks] for k in failing}
            failing = _list_failing(specification, chunks)
        else:
            runner.compute_missing([(cell, count)], include_vectorized=False)
            failing = _list_failing_in_store(runner, failing)
        if not failing:
            return
    first_cell = shard_target[0] if shard_target else cells[0]
    cause = runner.store.spans[first_cell.key, failing[0]][0].load_chunk().describe_first_status()
    for label in failing:  # the failures must not be served after their cause is corrected
        runner.store.discard_method(label)
    raise BrokenMethodError(
        f'method "{failing[0]}" failed in all of its first {count} replicates.\n{cause}'
    )
