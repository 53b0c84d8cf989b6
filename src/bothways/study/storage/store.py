"""A study's directory: manifest.json, estimates/, digests/ and set-aside/.

Data files are immutable, uniquely named, written atomically, and describe their own cells and
replicates, so appending them needs no coordination between writers. Only the manifest and the
quarantining of stale results require the lock. Digests are written before their estimates, and are
removed after them.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from uuid import uuid4

import numpy as np

from bothways.core.data import Array
from bothways.core.errors import InputError, RunError
from bothways.core.files import move_file, sync_directory, write_atomically
from bothways.report.progress import print_notice
from bothways.study.storage import parquet
from bothways.study.storage.chunks import (
    MemoryStore,
    ResultChunk,
    collect_value_types,
    merge_chunks,
)
from bothways.study.storage.digests import DigestTable
from bothways.study.storage.manifest import (
    MANIFEST_NAME,
    Manifest,
    encode_manifest,
)

_CHECKPOINT_SECONDS = 2
_CHECKPOINT_ESTIMATES = 2**20
_MAX_CHUNK_ESTIMATES = 2**17
_MAX_CACHED_ESTIMATES = 2**21  # these stay in memory, and remain readable without the directory


class DataChangedError(RunError):
    """Regenerated data differ from the stored digests of the cell `cell_key`."""

    def __init__(self, cell_key: str) -> None:
        super().__init__(f'the data of the cell "{cell_key}" differ from the stored digests.')
        self.cell_key = cell_key


class Store(MemoryStore):
    """Result chunks and data digests that persist in `directory`."""

    records_digests = True

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        super().__init__()
        self.directory, self.manifest = directory, manifest
        self.notes: list[str] = []
        self.digests = DigestTable()
        self._cells_with_prior_digests: set[str] = set()
        self._unwritten_digests: defaultdict[str, list[Array]] = defaultdict(list)
        self._unwritten_chunks: defaultdict[tuple[str, str], list[ResultChunk]] = defaultdict(list)
        self._extra_types: defaultdict[str, set[type]] = defaultdict(set)
        self._unwritten_count, self.cached_count = 0, 0
        self._checkpoint_time = time.monotonic()

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(print_notice(note))

    def save_manifest(self) -> None:
        with translate_os_errors(self.directory):
            write_atomically(self.directory / MANIFEST_NAME, encode_manifest(self.manifest))

    @contextmanager
    def record_duration(self) -> Iterator[None]:
        """Add the duration of the block to the manifest's `seconds`, if it computed any results."""
        start_time, initial_count = time.monotonic(), self.count_results()
        yield
        self.write_checkpoint(force=True)
        if self.count_results() != initial_count:
            self.manifest["seconds"] += time.monotonic() - start_time
            self.save_manifest()

    def count_results(self) -> int:
        """Return the number of completed replicates, summed over cells and methods."""
        return sum(span.stop - span.start for spans in self.spans.values() for span in spans)

    def _list_files(self, subdirectory: str, pattern: str = "*.parquet") -> list[Path]:
        # Unlike `glob`, `iterdir` raises an error if the directory cannot be read.
        with translate_os_errors(self.directory), suppress(FileNotFoundError):
            return sorted(p for p in (self.directory / subdirectory).iterdir() if p.match(pattern))
        return []

    def _list_method_files(self, label: str) -> list[Path]:
        return self._list_files("estimates", f"{self.manifest['methods'][label]['id']}-*.parquet")

    def _create_path(self, label: str) -> Path:
        name = f"{self.manifest['methods'][label]['id']}-{uuid4().hex[:16]}.parquet"
        return self.directory / "estimates" / name

    def index_methods(self, labels: Iterable[str], load: bool = True) -> list[Path]:
        """Index the files of the methods `labels`, and return those that are corrupt.

        Without `load`, only their footers are read.
        """
        corrupt_paths = []
        for label in labels:
            super().discard_method(label)
            for path in self._list_method_files(label):
                try:
                    self._index_file(label, path, load)
                except parquet.CorruptFileError:
                    corrupt_paths.append(path)
        return corrupt_paths

    def _index_file(self, label: str, path: Path, load: bool) -> None:
        spans = []
        for key, span in parquet.read_spans(path):
            chunk = span.load_chunk() if load else None  # loading verifies the checksums
            spans.append(
                (key, chunk.create_span() if chunk and self._reserve_cache(chunk) else span)
            )
        for key, span in spans:
            self.spans[key, label].append(span)

    def list_digest_files(self) -> list[Path]:
        return self._list_files("digests")

    def _index_digests(self) -> list[Path]:
        corrupt_paths = []
        for path in self.list_digest_files():
            try:
                for key, (indices, digests) in parquet.read_digests(path).items():
                    self.digests.add_digests(key, indices, digests)
                    self._cells_with_prior_digests.add(key)
            except parquet.CorruptFileError:
                corrupt_paths.append(path)
        return corrupt_paths

    def _reserve_cache(self, *chunks: ResultChunk) -> bool:
        self.cached_count += sum(chunk.status_codes.size for chunk in chunks)
        return self.cached_count <= _MAX_CACHED_ESTIMATES

    def check_digests(self, cell_key: str, indices: Array, digests: Array) -> None:
        """Raise DataChangedError if `digests` differ from those of an earlier run."""
        has_prior_digests = cell_key in self._cells_with_prior_digests
        if has_prior_digests and not self.digests.matches_digests(cell_key, indices, digests):
            raise DataChangedError(cell_key)

    def add_digests(self, cell_key: str, indices: Array, digests: Array) -> None:
        self.check_digests(cell_key, indices, digests)
        if len(new_indices := self.digests.add_digests(cell_key, indices, digests)):
            self._unwritten_digests[cell_key].append(new_indices)

    def add_chunk(
        self,
        cell_key: str,
        label: str,
        chunk: ResultChunk,
        transient_statuses: Collection[str] = (),
    ) -> None:
        for part, is_transient in chunk.split_by_status(transient_statuses):
            super().add_chunk(cell_key, label, part)
            if is_transient:
                self.add_note(
                    f'Method "{label}" raised MemoryError or OSError. Those replicates are not '
                    "stored, and the next run retries them."
                )
            else:
                self._unwritten_chunks[cell_key, label].append(part)
                self._unwritten_count += part.status_codes.size

    def _write_digests(self) -> None:
        if not self._unwritten_digests:
            return
        indices = {key: np.concatenate(parts) for key, parts in self._unwritten_digests.items()}
        rows = {key: (new, self.digests.get_digests(key, new)) for key, new in indices.items()}
        path = self.directory / "digests" / f"{uuid4().hex[:16]}.parquet"
        with translate_os_errors(self.directory):
            write_atomically(path, parquet.encode_digests(rows))
        self._unwritten_digests.clear()

    def _write_chunks(self, path: Path, label: str, chunks: list[tuple[str, ResultChunk]]) -> None:
        self._register_extras(chunk for _, chunk in chunks)
        content = parquet.encode_chunks(label, chunks, self.manifest, self._extra_types)
        with translate_os_errors(self.directory):
            write_atomically(path, content)

    def _register_extras(self, chunks: Iterable[ResultChunk]) -> None:
        for chunk in chunks:
            for name, array in chunk.extras.items():
                self._extra_types[name] |= collect_value_types(array)

    def write_checkpoint(self, force: bool = False) -> None:
        is_due = time.monotonic() - self._checkpoint_time > _CHECKPOINT_SECONDS
        if not (force or is_due or self._unwritten_count > _CHECKPOINT_ESTIMATES):
            return
        self._write_digests()
        # Reset first, so that nothing is written twice after an error or KeyboardInterrupt.
        unwritten, self._unwritten_chunks = self._unwritten_chunks, defaultdict(list)
        self._unwritten_count = 0
        chunks_by_label: defaultdict[str, list[tuple[str, ResultChunk]]] = defaultdict(list)
        for (key, label), parts in unwritten.items():
            chunks_by_label[label] += [(key, c) for c in merge_chunks(parts, _MAX_CHUNK_ESTIMATES)]
        self._register_extras(chunk for chunks in chunks_by_label.values() for _, chunk in chunks)
        for label, chunks in chunks_by_label.items():
            self._write_chunks(path := self._create_path(label), label, chunks)
            if not self._reserve_cache(*(chunk for _, chunk in chunks)):
                for key in {key for key, _ in chunks}:
                    starts = {chunk.start for chunk in unwritten[key, label]}
                    spans = self.spans[key, label]
                    spans[:] = [span for span in spans if span.start not in starts]
                self._index_file(label, path, load=False)
        self._checkpoint_time = time.monotonic()

    def discard_method(self, label: str, reason: str = "failed") -> None:
        self.write_checkpoint(force=True)
        super().discard_method(label)
        self._quarantine_files(self._list_method_files(label), reason)
        self.manifest["unverified"].pop(label, None)

    def get_quarantine_directory(self, reason: str) -> Path:
        return self.directory / "set-aside" / reason

    def _create_quarantine_path(self, name: str, reason: str) -> Path:
        directory = self.get_quarantine_directory(reason)
        with translate_os_errors(self.directory):
            directory.mkdir(parents=True, exist_ok=True)
            sync_directory(directory.parent)
            sync_directory(self.directory)
        # A corrupt file loses its suffix, so that a search for Parquet files skips it.
        return directory / (f"{name}.damaged" if reason == "damaged" else name)

    def _quarantine_files(self, paths: list[Path], reason: str) -> None:
        for path in paths:
            with translate_os_errors(self.directory):
                move_file(path, self._create_quarantine_path(path.name, reason))

    def rewrite_chunks(
        self,
        label: str,
        cell_keys: Collection[str],
        transform: Callable[[str, ResultChunk], list[ResultChunk] | None],
        reason: str = "changed",
    ) -> None:
        """Replace each chunk of a method in `cell_keys` by `transform(cell_key, chunk)`.

        None leaves a chunk as it is. Replaced chunks move to set-aside/`reason`.
        """
        self.write_checkpoint(force=True)
        if not any(self.spans[key, label] for key in cell_keys):
            return
        is_modified = False
        for path in self._list_method_files(label):
            spans = parquet.read_spans(path)
            if not any(key in cell_keys for key, _ in spans):
                continue
            retained, replaced = [], []
            for key, span in spans:
                chunk = span.load_chunk()
                replacements = transform(key, chunk) if key in cell_keys else None
                retained += [(key, c) for c in ([chunk] if replacements is None else replacements)]
                replaced += [] if replacements is None else [(key, chunk)]
            is_modified |= bool(replaced)
            if not retained:
                self._quarantine_files([path], reason)
            elif replaced:
                backup_path = self._create_quarantine_path(self._create_path(label).name, reason)
                self._write_chunks(backup_path, label, replaced)
                self._write_chunks(path, label, retained)
                with translate_os_errors(self.directory):  # invalidate other readers' spans
                    move_file(path, self._create_path(label))
        if is_modified:
            self.index_methods([label])

    def quarantine_results(self, label: str, cell_keys: Collection[str]) -> None:
        """Move a method's results in `cell_keys` to set-aside/changed."""
        self.rewrite_chunks(label, cell_keys, lambda *_: [])
        self.mark_verified(label, cell_keys)

    def mark_verified(self, label: str, cell_keys: Collection[str]) -> None:
        unverified = self.manifest["unverified"]
        unverified[label] = [key for key in unverified.get(label, ()) if key not in cell_keys]

    def quarantine_cells(self, cell_keys: Collection[str]) -> None:
        """Move all results and digests of `cell_keys` to set-aside/."""
        for label in self.manifest["methods"]:
            self.quarantine_results(label, cell_keys)
        old_paths = self.list_digest_files()
        for key in cell_keys:
            self.digests.remove_cell(key)
            self._cells_with_prior_digests.discard(key)
        for key in self.digests.cell_keys:
            if len(indices := self.digests.get_indices(key)):
                self._unwritten_digests[key] = [indices]
        self._write_digests()
        self._quarantine_files(old_paths, "digests")

    def index_files(self) -> None:
        """Index the files of all methods and the digests, and quarantine those that are corrupt."""
        for subdirectory in ("estimates", "digests"):
            for temporary_path in self._list_files(subdirectory, ".*.tmp"):
                temporary_path.unlink()
        if corrupt_paths := self.index_methods(self.manifest["methods"]) + self._index_digests():
            self._quarantine_files(corrupt_paths, "damaged")
            self.add_note(
                f'Damaged files were moved to "{self.get_quarantine_directory("damaged")}", and '
                "their replicates are rerun."
            )

    def back_up_manifest(self, reason: str) -> None:
        backup_path = self._create_quarantine_path(MANIFEST_NAME, reason)
        write_atomically(backup_path, (self.directory / MANIFEST_NAME).read_bytes())

    def finish_verification(self) -> None:
        """Declare that the stored results are those of the current study."""

    def discard_variant(self, label: str) -> None:
        if self._list_method_files(label):
            self.add_note(
                f'Method "{self.manifest["methods"][label]["name"]}" has changed, so it is rerun. '
                f'Its old results are in "{self.get_quarantine_directory("changed")}".'
            )
        self.discard_method(label, "changed")

    def discard_changed_method(self, label: str) -> None:
        """Quarantine the results of `label`, and of the other variants of its method."""
        methods = self.manifest["methods"]
        for other in [k for k in methods if methods[k]["name"] == methods[label]["name"]]:
            self.discard_variant(other)


@contextmanager
def translate_os_errors(store_directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f'cannot access the store "{store_directory}": {error.strerror or error}. Its contents '
            "are intact: correct the cause and run the study again."
        ) from error


def resolve_store_directory(store: str | PathLike[str]) -> Path:
    if not isinstance(store, str | PathLike):
        raise InputError(f"store must be the path of a directory, not {store!r}.")
    return Path(store).expanduser().absolute()
