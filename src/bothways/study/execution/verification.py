"""Decide by recomputation which stored results are still valid, and quarantine the others."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bothways.core.errors import InputError, format_count, format_list
from bothways.study.definition.cells import Cell
from bothways.study.definition.specification import parse_term_values
from bothways.study.execution.migration import Migration, remove_transient_failures
from bothways.study.execution.probes import ProbeScheduler
from bothways.study.execution.reproduction import Reproducer
from bothways.study.execution.runner import Runner
from bothways.study.execution.task_data import Task
from bothways.study.storage.chunks import TRUE_VALUE_INDEX, ResultChunk
from bothways.study.storage.manifest import Manifest
from bothways.study.storage.store import DataChangedError, Store

# Optional checks take this fraction of the store's recorded run time, or this many seconds. With
# the required checks and the last task's overrun, the total is about 5%, or a second.
_BUDGET_FRACTION, _MIN_BUDGET_SECONDS = 0.045, 0.8


def _is_close(expected: Any, actual: Any) -> bool:
    """Compare true values, which are None, numbers, arrays or dicts, allowing for rounding."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        return expected.keys() == actual.keys() and all(
            _is_close(value, actual[term]) for term, value in expected.items()
        )
    if any(value is None or isinstance(value, dict) for value in (expected, actual)):
        return expected is actual
    return bool(np.allclose(expected, actual, rtol=1e-12, atol=0, equal_nan=True))


class StoreVerifier:
    """Verifies `store` against the study that has the manifest `current` and the given `cells`."""

    def __init__(
        self, runner: Runner, store: Store, current: Manifest, cells: Sequence[Cell], reps: int
    ) -> None:
        self._runner, self._specification, self._store = runner, runner.specification, store
        self._current, self._states = current, store.manifest["cell_states"]
        self._reproducer = Reproducer(runner, store)
        self._reps = dict.fromkeys((cell.key for cell in cells), reps)
        # The study's cells, and those of the store's other cells that had to be reconstructed.
        self._cells = {cell.key: cell for cell in cells}
        self._scanned_keys: set[str] = set()
        shard_count = current["shards"]["count"] if current["shards"] else 1
        self._budget_seconds = max(
            _MIN_BUDGET_SECONDS, _BUDGET_FRACTION * store.manifest["seconds"] / shard_count
        )

    def _list_stored_labels(self, cell_key: str) -> list[str]:
        return [k for k in self._store.manifest["methods"] if self._store.spans.get((cell_key, k))]

    def _list_other_keys(self) -> list[str]:
        """Return the cells that have stored results but cannot be recomputed."""
        keys = self._store.manifest["cells"]
        return [key for key in keys if key not in self._cells and self._list_stored_labels(key)]

    def _is_outdated(self, cell_key: str, name: str) -> bool:
        return bool(self._states.get(cell_key, {}).get(name) != self._current[name])

    def verify_store(self, versioned_labels: Collection[str]) -> None:
        """Quarantine every result that the study does not reproduce, and update the manifest.

        `versioned_labels` are the methods that were given a `version`.
        """
        store, methods = self._store, self._store.manifest["methods"]
        self._quarantine_superseded_cells()
        other_keys = self._list_other_keys()
        keys = [
            key
            for key in other_keys
            if self._is_outdated(key, "scenario") or self._is_outdated(key, "truth_definition")
        ]
        if not any(map(self._list_stored_labels, self._cells)):  # the probes need a stored cell
            keys += other_keys[:1]
        self._reconstruct_cells(dict.fromkeys(keys))
        legacy_labels = [k for k in self._specification.methods if "fingerprint" not in methods[k]]
        self._mark_unverified(legacy_labels)
        for label in legacy_labels:
            remove_transient_failures(store, label)
        if self._scan_data([k for k in self._cells if self._is_outdated(k, "scenario")]):
            self._scan_all_data()
        self._update_truth()
        try:
            self.retry_on_change(
                partial(self._verify_methods, legacy_labels, versioned_labels), True
            )
        except DataChangedError:
            store.add_note(
                "The scenario gives different data when it is run twice, so the stored results "
                "cannot be verified. They are kept until its code changes or a method is added."
            )
        for label, method in self._current["methods"].items():
            methods[label] = method | {"id": methods[label]["id"]}
        fingerprints = {name: self._current[name] for name in ("scenario", "truth_definition")}
        store.manifest |= fingerprints | {"about": self._current["about"]}
        for key, cell in self._cells.items():
            self._states[key] = fingerprints | {"truth": self._get_truth(cell)}
        store.save_manifest()
        store.finish_verification()

    def retry_on_change[T](self, action: Callable[[], T], is_probe: bool = False) -> T:
        """Return `action()`, quarantining and retrying whenever it finds that data have changed.

        With `is_probe`, DataChangedError propagates if the scenario's own noise explains it.
        """
        while True:
            try:
                return action()
            except DataChangedError as error:
                cell = self._cells[error.cell_key]
                is_changed = self._reproducer.confirm_data_change(cell)
                if is_probe and not is_changed:
                    raise
                self._scanned_keys.add(cell.key)
                self._quarantine_cells([cell.key], "The data have changed")
                if is_changed:
                    self._scan_all_data()
                    self._update_truth()

    def _quarantine_cells(self, keys: Collection[str], reason: str) -> None:
        store = self._store
        stored_keys = [key for key in keys if self._list_stored_labels(key)]
        if keys:
            store.quarantine_cells(set(keys))
        if stored_keys:
            labels = (store.manifest["cells"][key].items() for key in stored_keys)
            names = [f"({', '.join(f'{k}={v}' for k, v in items)})" for items in labels if items]
            store.add_note(
                f"{reason} in {format_count(len(stored_keys), 'cell')}{': ' * bool(names)}"
                f"{format_list(names, 3)}. The old results are in "
                f'"{store.get_quarantine_directory("changed")}", and the study\'s cells are rerun.'
            )

    def _quarantine_superseded_cells(self) -> None:
        """Quarantine the stored cells whose labels now denote other objects."""
        format_labels = partial(json.dumps, sort_keys=True)
        current_labels = set(map(format_labels, self._current["cells"].values()))
        cells = self._store.manifest["cells"]
        keys = [k for k in self._list_other_keys() if format_labels(cells[k]) in current_labels]
        self._quarantine_cells(keys, "A value of the grid has changed")

    def _reconstruct_cells(self, keys: Collection[str]) -> None:
        """Rebuild the cells `keys`, which are not in the study, if their values are plain data."""
        invalid_keys = []
        for key in keys:
            try:
                if (cell := Cell.from_values(self._store.manifest["cells"][key])).key == key:
                    self._runner.run_single_task(Task(cell, (), range(1)))
                    self._cells[key] = cell
            except InputError:
                if self._is_outdated(key, "scenario"):
                    invalid_keys.append(key)
        self._quarantine_cells(invalid_keys, "The scenario no longer runs")

    def _mark_unverified(self, legacy_labels: Collection[str]) -> None:
        """List the results that have no fingerprint or no digests as unverified."""
        unverified = self._store.manifest["unverified"]
        previous = dict(unverified)
        for label in self._store.manifest["methods"]:
            keys = [
                key
                for key, cell in self._cells.items()
                if self._store.spans.get((key, label))
                and (label in legacy_labels or not self._reproducer.has_digests(cell, label))
            ]
            if keys:
                unverified[label] = list(dict.fromkeys([*unverified.get(label, ()), *keys]))
        if unverified != previous:
            self._store.save_manifest()

    def _scan_data(self, keys: Collection[str]) -> bool:
        """Regenerate all data of the cells `keys`, and return whether any were quarantined."""
        cells = [self._cells[key] for key in keys if key not in self._scanned_keys]
        self._scanned_keys.update(keys)
        changed_keys, digests = set[str](), self._store.digests
        tasks = [task for cell in cells for task in self._reproducer.plan_data_tasks(cell)]
        # The first replicate of each task identifies most changed cells at little cost.
        for length in (1, None):
            parts = [replace(t, replicates=t.replicates[:length]) for t in tasks]
            for task, result in self._runner.run_tasks(parts):
                if not digests.matches_digests(task.cell.key, *result.digests):
                    changed_keys.add(task.cell.key)
            tasks = [task for task in tasks if task.cell.key not in changed_keys]
        self._quarantine_cells(sorted(changed_keys), "The data have changed")
        return bool(changed_keys)

    def _scan_all_data(self) -> None:
        """After a change in one cell's data, keep only the cells that are shown to be unchanged."""
        self._reconstruct_cells(self._list_other_keys())
        self._scan_data(list(self._cells))
        self._quarantine_cells(self._list_other_keys(), "The data may have changed")

    def _get_truth(self, cell: Cell) -> Any:
        scenario = (
            self._specification.get_scenario(cell)
            if self._specification.has_built_in_scenario
            else None
        )
        return parse_term_values("truth", self._specification.compute_truth(cell, scenario))

    def _update_truth(self) -> None:
        """Rewrite `true_value` where the truth has changed, and rerun the methods that take it."""
        store, states = self._store, self._states
        truths = {
            k: self._get_truth(c) for k, c in self._cells.items() if self._list_stored_labels(k)
        }
        known_keys = {key for key in truths if "truth" in states.get(key, ())}
        changed_keys = {
            key for key in known_keys if not _is_close(states[key]["truth"], truths[key])
        }
        if changed_keys:
            store.add_note(
                f"The truth has changed in {format_count(len(changed_keys), 'cell')}. The stored "
                "true values are updated, and only the methods that take truth are rerun."
            )
            self._quarantine_cells(self._list_other_keys(), "The truth may have changed")
            for label, method in store.manifest["methods"].items():
                if method.get("takes_truth"):
                    store.quarantine_results(label, changed_keys)
            for key in changed_keys:  # after a crash, the stored values could be either truth
                del states[key]["truth"]
            store.save_manifest()
        # A format 1 cell with none of the study's methods is not known to have this scenario.
        keys = {
            key
            for key in truths.keys() - (known_keys - changed_keys)
            if key in states or self._specification.methods.keys() & self._list_stored_labels(key)
        }

        def replace_truth(key: str, chunk: ResultChunk) -> list[ResultChunk] | None:
            updated = chunk.replace_truths([truths[key]])
            stored, expected = (each.values[TRUE_VALUE_INDEX] for each in (chunk, updated))
            is_compared = ~chunk.failed | ~np.isnan(stored)  # format 1 has none for some failures
            is_current = _is_close(expected[is_compared], stored[is_compared])
            if chunk.truths is not None:
                is_current = all(_is_close(truth, truths[key]) for truth in chunk.truths)
            if is_current or np.all(has_sample_truth := self._has_sample_truth(key, chunk)):
                return None
            np.copyto(expected, stored, where=has_sample_truth)
            if _is_close(expected, stored) and chunk.truths is None:
                return None
            if chunk.truths is not None and updated.truths is not None:
                np.copyto(updated.truths, chunk.truths, where=has_sample_truth)
            return [updated]

        for label in store.manifest["methods"]:
            store.rewrite_chunks(label, keys, replace_truth, "truth")
        for key in keys & states.keys():
            states[key]["truth"] = truths[key]

    def _has_sample_truth(self, cell_key: str, chunk: ResultChunk) -> Any:
        """Return a mask of the replicates of `chunk` whose truth came with their data."""
        if self._specification.has_built_in_scenario:
            return False
        flags = self._store.digests.get_digests(cell_key, np.arange(chunk.start, chunk.stop))[:, -1]
        if np.isnan(flags).any():
            task = self._reproducer.plan_probe(self._cells[cell_key], (), chunk.start)
            flags = np.nan_to_num(flags, nan=self._runner.run_single_task(task).digests[1][0, -1])
        return flags == 1

    def _verify_methods(self, legacy_labels: list[str], versioned_labels: Collection[str]) -> None:
        store, reproducer = self._store, self._reproducer
        scheduler = ProbeScheduler(reproducer, list(self._cells.values()), self._budget_seconds)
        labels = [k for k in self._specification.methods if k not in legacy_labels]
        scheduler.run_probes(labels)
        scheduler.recompute_results(labels, self._list_cells_to_regenerate())
        for label in dict.fromkeys(label for _, label in sorted(reproducer.mismatches)):
            store.discard_changed_method(label)
        reproducer.mismatches.clear()
        migration = Migration(reproducer, self._cells, self._reps)
        migration.sample_results(legacy_labels)
        has_other_scenario = (
            store.manifest["about"]["scenario"] != self._current["about"]["scenario"]
        )
        migration.verify_results(
            set(legacy_labels) & set(versioned_labels),
            [k for k in self._scanned_keys if k in self._states or has_other_scenario],
        )

    def _list_cells_to_regenerate(self) -> list[Cell]:
        """Return the unscanned cells whose data come from a user's code, or that gain results."""
        is_user_code = not self._specification.has_library_scenario
        return [
            cell
            for key, cell in self._cells.items()
            if key not in self._scanned_keys
            and (is_user_code or self._runner.count_missing([(cell, self._reps.get(key, 0))]))
        ]
