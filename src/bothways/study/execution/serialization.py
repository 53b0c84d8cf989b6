"""Pickle users' code by value, so that workers need no shared file system."""

import io
import sys
from annotationlib import ForwardRef
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, lru_cache
from importlib import import_module
from types import FunctionType, LazyImportType, ModuleType
from typing import Any, NoReturn, TypeAliasType

import cloudpickle
import numpy as np

from bothways.core.errors import InputError
from bothways.study.definition.user_code import find_names_in_strings, is_user_module, walk_code

_CachedFunction: Any = type(cache(len))


def serialize_value(value: Any) -> bytes:
    """Return a pickle of `value` that includes the user's modules. Raise InputError on failure."""
    # A module that holds a lock or a connection cannot be pickled, but workers may import it.
    with suppress(Exception):
        return _Pickler(include_importable=True).dump_to_bytes(value)
    try:
        return _Pickler(include_importable=False).dump_to_bytes(value)
    except Exception as error:
        raise InputError(
            f"the study cannot be sent to other processes: {error}. Open files and connections "
            "inside the function that uses them, or run with workers=1."
        ) from error


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Adds the objects that cloudpickle rejects, or pickles by a name that workers lack."""

    def __init__(self, include_importable: bool) -> None:
        self._buffer, self._include_importable = io.BytesIO(), include_importable
        self._registrations, self._aliases = ExitStack(), set[TypeAliasType]()
        super().__init__(self._buffer)

    def dump_to_bytes(self, value: Any) -> bytes:
        with self._registrations:
            self.dump(value)
        return self._buffer.getvalue()

    def _register_module(self, name: str | None) -> bool:
        """Return whether the module `name` is pickled by value, and tell cloudpickle if so."""
        if not is_user_module(name):
            return False
        module = sys.modules.get(name or "")
        if module is None or name in cloudpickle.list_registry_pickle_by_value():
            return True
        is_importable = name != "__main__" and getattr(module, "__spec__", None) is not None
        is_python = str(getattr(module, "__file__", "")).endswith(".py")
        if is_importable and not (self._include_importable and is_python):
            return False
        cloudpickle.register_pickle_by_value(module)
        self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)
        return True

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, LazyImportType):
            return _return_argument, (_resolve_import(value),)
        if isinstance(value, ForwardRef):  # it holds the namespace of an undefined annotation
            return ForwardRef, (value.__forward_arg__,)
        if isinstance(value, ModuleType):
            self._register_module(value.__name__)
        named_types = FunctionType | type | _CachedFunction | sentinel | TypeAliasType
        if not isinstance(value, named_types) or not self._register_module(value.__module__):
            return super().reducer_override(value)
        if isinstance(value, _CachedFunction):
            return _create_cached_function, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, sentinel):
            return _get_sentinel, (value.__name__, id(value))
        if isinstance(value, TypeAliasType):
            if value not in self._aliases:
                self._aliases.add(value)
                with suppress(Exception):
                    return TypeAliasType, (value.__name__, value.__value__)
            return TypeAliasType, (value.__name__, Any)  # it is recursive, or has undefined names
        is_function = isinstance(value, FunctionType)
        return self._reduce_function(value) if is_function else super().reducer_override(value)

    def _reduce_function(self, function: FunctionType) -> Any:
        """Add to cloudpickle's reduction the globals named in strings, and lazy submodules."""
        try:
            reduction = super().reducer_override(function)
        except Exception:  # its annotations name something that exists only for type checkers
            reduction = super().reducer_override(_copy_without_annotations(function))
        if reduction is NotImplemented:
            return reduction
        namespace = function.__globals__
        names, formula_words = find_names_in_strings(function)
        names |= {word for word in formula_words if _is_formula_value(namespace[word])}
        extra_globals = {name: namespace[name] for name in sorted(names)}
        constructor, arguments, state, _, _, set_state = reduction
        state = set_state, state, extra_globals, _list_submodules(function)
        return constructor, arguments, state, None, None, _set_function_state


def _is_formula_value(value: Any) -> bool:
    types = (str, int, float, list, tuple, dict, np.generic, ModuleType, LazyImportType)
    return isinstance(value, types) or callable(value) or hasattr(value, "shape")


def _list_submodules(function: FunctionType) -> list[ModuleType]:
    """Import and return the submodules that `function` reaches as attributes of a global."""
    names = {name for code in walk_code(function.__code__) for name in code.co_names}
    values = [_resolve_import(function.__globals__.get(name)) for name in sorted(names)]
    prefixes = tuple(f"{value.__name__}." for value in values if isinstance(value, ModuleType))
    submodules = []
    for name in [*sys.modules, *sys.lazy_modules] if prefixes else ():
        if name.startswith(prefixes) and names.issuperset(name.split(".")[1:]):
            with suppress(ImportError):  # `lazy from a import b` lists "a.b" for any attribute b
                submodules.append(import_module(name))
    return submodules


def _copy_without_annotations(function: FunctionType) -> Any:
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    attributes = ("__module__", "__name__", "__qualname__", "__defaults__", "__kwdefaults__")
    for name in (*attributes, "__doc__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    return copy


class _FailedImport:
    """Replaces a lazy import that cannot be resolved, and raises its error on first use."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.error

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else self.error


def _resolve_import(value: Any) -> Any:
    try:
        return value.resolve() if isinstance(value, LazyImportType) else value
    except Exception as error:
        return _FailedImport(error)


# Workers call the remaining functions when they unpickle.


def _return_argument(value: Any) -> Any:
    return value


def _create_cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


@cache
def _get_sentinel(name: str, original_id: int) -> Any:
    """Return one object for each original sentinel, so that `is` holds across pickles."""
    return sentinel(name)


def _set_function_state(function: FunctionType, state: tuple[Any, ...]) -> None:
    set_state, original_state, extra_globals, _ = state
    set_state(function, original_state)
    function.__globals__.update(extra_globals)
