"""Verify results that have no data digests: those of format 1, or those whose digests were lost.

Only recomputed estimates can show that their data are unchanged. A sample of them suffices to
resume. Before another method runs on the same replicates, one stored method is recomputed in full.
"""

import builtins
from collections import defaultdict
from collections.abc import Collection, Mapping
from time import perf_counter

from bothways.core.errors import format_count
from bothways.study.definition.cells import Cell
from bothways.study.execution.reproduction import Reproducer
from bothways.study.storage.chunks import TRANSIENT_ERRORS, ResultChunk
from bothways.study.storage.store import Store

_FULL_CHECK_SECONDS = 0.6  # a format 1 store that takes less is recomputed in full
_TRANSIENT_PREFIXES = tuple(
    f"failed: {name}:"
    for name, value in (vars(builtins) | {"_ArrayMemoryError": MemoryError}).items()
    if isinstance(value, type) and issubclass(value, TRANSIENT_ERRORS)
)


def remove_transient_failures(store: Store, label: str) -> None:
    """Quarantine the failures by TRANSIENT_ERRORS that format 1 stored as results."""

    def filter_chunk(_: str, chunk: ResultChunk) -> list[ResultChunk] | None:
        statuses = [status for status in chunk.statuses if status.startswith(_TRANSIENT_PREFIXES)]
        parts = chunk.split_by_status(statuses)
        return [part for part, is_transient in parts if not is_transient] if statuses else None

    store.rewrite_chunks(label, store.manifest["cells"], filter_chunk, "failed")


class Migration:
    """Verifies the results that the manifest lists as `unverified`.

    `cells` are those that can be recomputed, and `reps` the replicate count requested, by cell key.
    """

    def __init__(
        self, reproducer: Reproducer, cells: Mapping[str, Cell], reps: Mapping[str, int]
    ) -> None:
        self._reproducer, self._store = reproducer, reproducer.store
        self._cells, self._reps, self._labels = cells, reps, reproducer.specification.methods
        self._seconds_by_label: defaultdict[str, float] = defaultdict(float)
        self._confirmed_keys: set[str] = set()  # cells in which a method was reproduced in full

    def _list_unverified(self, labels: Collection[str]) -> list[tuple[Cell, str]]:
        """Return the (cell, label) pairs that can still be checked, fastest method first."""
        return [
            (self._cells[key], label)
            for label in sorted(labels, key=self._seconds_by_label.__getitem__)
            if label not in self._reproducer.uncheckable_labels
            for key in self._store.manifest["unverified"].get(label, ())
            if key in self._cells
            and self._store.spans[key, label]
            and (key, label) not in self._reproducer.mismatches
        ]

    def _mark_reproduced(self, cell: Cell, label: str) -> None:
        is_mismatch = (cell.key, label) in self._reproducer.mismatches
        if not is_mismatch and label not in self._reproducer.uncheckable_labels:
            self._store.mark_verified(label, [cell.key])
            self._confirmed_keys.add(cell.key)

    def sample_results(self, labels: Collection[str]) -> None:
        """Recompute one replicate or block of each cell, and the rest as time allows."""
        reproducer, start_time = self._reproducer, perf_counter()
        durations = {}
        for cell, label in self._list_unverified(labels):
            spans = self._store.spans[cell.key, label]
            replicate = reproducer.find_probe_replicate(cell, label, failed=False)
            probe = reproducer.plan_probe(cell, [label], replicate or spans[0].start)
            durations[cell.key, label] = reproducer.check_task(probe).seconds
            self._seconds_by_label[label] += durations[cell.key, label]
            if all(s.start in probe.replicates and s.stop - 1 in probe.replicates for s in spans):
                self._mark_reproduced(cell, label)
        for cell, label in self._list_unverified(labels):
            for task in reproducer.plan_method_tasks(cell, label):
                time_slice = start_time + _FULL_CHECK_SECONDS - perf_counter()
                if time_slice < durations[cell.key, label]:
                    break
                if reproducer.check_task(task, time_slice).stop < task.replicates.stop:
                    break
            else:
                self._mark_reproduced(cell, label)

    def _needs_pairing(self, cell: Cell, label: str) -> bool:
        """Return whether another method is about to run on replicates that `label` holds."""
        stop = max(span.stop for span in self._store.spans[cell.key, label])
        stop = min(stop, self._reps.get(cell.key, 0))
        return any(
            (cell.key, other) in self._reproducer.mismatches
            or self._store.find_gaps(cell.key, other, stop)
            for other in self._labels
            if other != label
        )

    def _is_confirmed(self, cell: Cell, label: str) -> bool:
        return cell.key in self._confirmed_keys and self._reproducer.has_digests(cell, label)

    def verify_results(self, suspect_labels: set[str], suspect_keys: Collection[str]) -> None:
        """Recompute in full wherever a sample is not enough, and quarantine what differs.

        The methods `suspect_labels`, and the data of the cells `suspect_keys`, may have changed.
        """
        mismatches, mismatch_count = self._reproducer.mismatches, -1
        while mismatch_count < len(mismatches):  # each mismatch makes other results suspect
            mismatch_count = len(mismatches)
            suspect_labels = suspect_labels | {label for _, label in mismatches}
            for cell, label in self._list_unverified(self._labels):
                needs_data = cell.key in suspect_keys or self._needs_pairing(cell, label)
                if label not in self._reproducer.uncheckable_labels and (
                    label in suspect_labels or (needs_data and not self._is_confirmed(cell, label))
                ):
                    self._reproducer.check_tasks(self._reproducer.plan_method_tasks(cell, label))
                    self._mark_reproduced(cell, label)
        self._quarantine_mismatches()
        for cell, label in self._list_unverified(self._store.manifest["methods"]):
            if self._is_confirmed(cell, label):
                self._store.mark_verified(label, [cell.key])

    def _quarantine_mismatches(self) -> None:
        store, mismatches = self._store, self._reproducer.mismatches
        # Where no method is reproduced, the data may have changed for the other methods too.
        changed_keys = {key for key, _ in mismatches} - self._confirmed_keys
        for label in store.manifest["methods"]:
            keys = {key for key, mismatched in mismatches if mismatched == label}
            if keys:  # its results in cells that cannot be recomputed are suspect too
                keys |= store.manifest["cells"].keys() - self._cells.keys()
            elif label not in self._labels:
                keys = changed_keys & set(store.manifest["unverified"].get(label, ()))
            if keys := {key for key in keys if store.spans[key, label]}:
                store.quarantine_results(label, keys)
                store.add_note(
                    f'The stored results of method "{label}" are not reproduced in '
                    f"{format_count(len(keys), 'cell')}: the data or the method have changed. They "
                    f'were moved to "{store.get_quarantine_directory("changed")}", and are rerun '
                    "if the study includes them."
                )
        mismatches.clear()
