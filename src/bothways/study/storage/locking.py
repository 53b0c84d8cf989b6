"""Open a store's directory for writing, under locks that exclude conflicting runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path

lazy from filelock import FileLock, Timeout

from bothways.core.errors import InputError
from bothways.core.files import sync_directory
from bothways.study.storage.manifest import MANIFEST_NAME, Manifest, read_manifest
from bothways.study.storage.reconciliation import reconcile_manifest
from bothways.study.storage.shared_store import SharedStore
from bothways.study.storage.store import Store, translate_os_errors

_SETUP_LOCK, _RUN_LOCK = ".setup-lock", ".lock"


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


def _validate_directory(directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise InputError(f'store must be a directory, but "{directory}" is a file.')
    if any(directory.glob("estimates/*.parquet")) and not (directory / MANIFEST_NAME).exists():
        raise InputError(
            f'"{directory}" holds estimates but no {MANIFEST_NAME}. Restore it or use a new '
            "directory."
        )


@contextmanager
def open_store(
    directory: Path, manifest: Manifest, shard: tuple[int, int] | None = None
) -> Iterator[Store]:
    """Open a store as its only writer, or as the only writer of `shard`.

    Each writer holds its own lock while it runs, and tests the others' under the setup lock. The
    operating system releases the locks after a crash.
    """
    _validate_directory(directory)
    own_path = directory / (_RUN_LOCK if shard is None else f".shard-{shard[0]}-{shard[1]}.lock")
    with ExitStack() as stack:
        with translate_os_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            sync_directory(directory.parent)
            setup_lock = FileLock(directory / _SETUP_LOCK)
            setup_lock.acquire()
            stack.callback(setup_lock.release, force=True)
            has_shards = any(map(_is_locked, directory.glob(".shard-*.lock")))
            if _is_locked(directory / _RUN_LOCK) or (_is_locked(own_path) if shard else has_shards):
                raise InputError(
                    f'another run is writing to "{directory}". Wait for it to end, or use another '
                    "directory. Only runs of different shards can share one."
                )
            stack.enter_context(FileLock(own_path))
            has_manifest = (directory / MANIFEST_NAME).exists()
            stored = read_manifest(directory) if has_manifest else deepcopy(manifest)
            if shard is None or has_shards:
                setup_lock.release()
            store = Store(directory, stored)
            if shard:
                store = SharedStore(directory, stored, setup_lock, is_exclusive=not has_shards)
                if any(stored.get(k) != manifest[k] for k in ("scenario", "truth_definition")):
                    store.require_exclusive_access("scenarios, truths or library versions")
            reconcile_manifest(store, manifest)
        yield store
