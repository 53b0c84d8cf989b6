"""Load a study file, and connect to a Dask scheduler."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

lazy import distributed

from bothways.core.errors import InputError
from bothways.methods.function_method import format_user_traceback
from bothways.study.study import Study
from bothways.tables.source import read_bytes

_MODULE_NAME = "__study__"


@contextmanager
def _redirect_stdout_descriptor() -> Iterator[None]:
    """Point descriptor 1 at standard error. Worker processes inherit it, unlike `sys.stdout`."""
    saved_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)


@contextmanager
def open_study_file(path: Path) -> Iterator[Study]:
    """Execute `path` and yield its `study`, with standard output redirected to standard error."""
    source = read_bytes(path)
    atexit.unregister(gc.freeze)  # the final garbage collection flushes the user's open files
    loader = SourceFileLoader(_MODULE_NAME, str(path.absolute()))
    sys.modules[_MODULE_NAME] = module = module_from_spec(ModuleSpec(_MODULE_NAME, loader))
    module.__file__ = str(path.absolute())
    sys.path.insert(0, str(path.absolute().parent))
    with redirect_stdout(sys.stderr), _redirect_stdout_descriptor():
        try:
            exec(compile(source, path, "exec"), vars(module))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f'the study file "{path}" failed.\n{format_user_traceback(error)}'
            ) from None
        if not isinstance(getattr(module, "study", None), Study):
            raise InputError(
                f'"{path}" defines no study. Add a line like: study = bothways.Study(...)'
            )
        yield module.study


@contextmanager
def connect_to_scheduler(address: str | None) -> Iterator[Any]:
    """Yield a Dask client for the scheduler at `address`, or None if `address` is None."""
    if address is None:
        yield None
        return
    try:
        client = distributed.Client(address, timeout=10)
    except ImportError:
        raise InputError("--scheduler needs Dask. Install bothways with its dask extra.") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f'cannot reach a Dask scheduler at "{address}": {error}') from None
    with client:
        yield client
