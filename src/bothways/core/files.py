"""Atomic and durable file operations."""

import errno
import os
import shutil
from pathlib import Path
from uuid import uuid4

from bothways.core.errors import InputError


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, where the platform and file system allow it."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP):
            raise


def move_file(source: Path, destination: Path) -> None:
    """Rename `source` to `destination`, and flush both directories."""
    source.replace(destination)
    for directory in dict.fromkeys([destination.parent, source.parent]):
        sync_directory(directory)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` only after all of `content` is on disk."""
    path = path.resolve()
    temporary_path = path.with_name(f".{uuid4().hex}.tmp")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, temporary_path)
        move_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def validate_report_path[T: str | os.PathLike[str]](path: T) -> T:
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f'the report "{path}" must end in .html. A browser can print it to PDF, and a word '
            "processor can open it."
        )
    return path


def save_output(path: str | os.PathLike[str], content: bytes) -> Path:
    """Write a figure or report to `path`. Raise InputError if it is not writable."""
    output_path = Path(path).expanduser()
    try:
        write_atomically(output_path, content)
    except OSError as error:
        raise InputError(f'cannot write "{path}": {error.strerror}.') from None
    return output_path
