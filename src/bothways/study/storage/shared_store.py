"""A store that several shards write at once.

Shards only add files, and merge their manifests under the setup lock. Quarantining needs the
directory to itself, so only a shard that starts while no other is running may do it, and the
others wait at the setup lock until it has verified the store.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from bothways.core.errors import InputError
from bothways.study.storage.chunks import MemoryStore
from bothways.study.storage.manifest import Manifest, has_method_changed, read_manifest
from bothways.study.storage.reconciliation import merge_method_cells
from bothways.study.storage.store import Store


class SharedStore(Store):
    """A shard's view of `directory`. With `is_exclusive`, the caller holds `setup_lock`."""

    def __init__(
        self, directory: Path, manifest: Manifest, setup_lock: Any, is_exclusive: bool
    ) -> None:
        super().__init__(directory, manifest)
        self._setup_lock, self._is_exclusive = setup_lock, is_exclusive
        self._saved_seconds = manifest["seconds"]
        self._own_paths: list[Path] = []

    def require_exclusive_access(self, subject: str = "stored results") -> None:
        """Raise InputError if other shards may be writing. `subject` is what differs."""
        if not self._is_exclusive:
            raise InputError(
                f'the {subject} in "{self.directory}" and in this study differ, and other shards '
                "may be writing there. Use a new directory, or let them end and run the study once "
                "without shard, with any reps, to set the old results aside."
            )

    def finish_verification(self) -> None:
        if self._is_exclusive:
            self._is_exclusive = False
            self._setup_lock.release()

    def index_files(self) -> None:
        if self._is_exclusive:
            super().index_files()
        else:  # corrupt files count as gaps, and temporary files may be in use
            self.index_methods(self.manifest["methods"], load=False)
            self._index_digests()

    def save_manifest(self) -> None:
        with self._setup_lock:
            if not self._is_exclusive:
                self._merge_manifest(read_manifest(self.directory))
            super().save_manifest()
        self._saved_seconds = self.manifest["seconds"]

    def _merge_manifest(self, latest: Manifest) -> None:
        """Add the entries that other shards have saved."""
        manifest, methods = self.manifest, self.manifest["methods"]
        labels_by_id = {method["id"]: label for label, method in methods.items()}
        for label, method in latest["methods"].items():
            is_changed = label in methods and has_method_changed(method, methods[label])
            if is_changed or labels_by_id.get(method["id"], label) != label:
                self.require_exclusive_access(f'definitions of method "{label}"')
        for name in ("methods", "cells", "cell_states"):
            for key, entry in latest[name].items():
                manifest[name].setdefault(key, entry)
        manifest["method_cells"] = merge_method_cells(
            latest["method_cells"], manifest["method_cells"]
        )
        manifest["seconds"] += latest["seconds"] - self._saved_seconds

    def _create_path(self, label: str) -> Path:
        self._own_paths.append(path := super()._create_path(label))
        return path

    def _create_quarantine_path(self, name: str, reason: str) -> Path:
        if not any(path.name == name for path in self._own_paths) or reason != "failed":
            self.require_exclusive_access()
        return super()._create_quarantine_path(name, reason)

    def discard_method(self, label: str, reason: str = "failed") -> None:
        if self._is_exclusive:
            super().discard_method(label, reason)
            return
        self.write_checkpoint(force=True)
        MemoryStore.discard_method(self, label)
        paths = [path for path in self._list_method_files(label) if path in self._own_paths]
        self._quarantine_files(paths, reason)

    def discard_variant(self, label: str) -> None:
        self.require_exclusive_access(f'results of method "{label}"')
        super().discard_variant(label)

    def quarantine_cells(self, cell_keys: Collection[str]) -> None:
        self.require_exclusive_access("data")
        super().quarantine_cells(cell_keys)
