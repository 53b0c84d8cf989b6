"""A digest of a value, and of the user's code and data that the value refers to.

User code counts by its normalised source, and library code by its name. Nothing is imported.
"""

import copyreg
import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping, MappingView
from functools import cache, cached_property
from hashlib import blake2b
from types import FunctionType, LazyImportType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from bothways.study.definition.user_code import (
    find_names_in_strings,
    get_closure_values,
    get_function_source,
    get_lazy_imports,
    is_user_module,
    list_imported_names,
    read_module_sources,
)

_CachedFunction: Any = type(cache(len))
_GLOBAL_RANDOM_STATE = np.random.random.__self__  # type: ignore[attr-defined]
_MAX_DEPTH = 60
_GENERATED_MEMBERS = {"_abc_impl", "_make", "_replace", "_asdict"}
# Format 1 stores digest these fields. Any other field of a built-in is omitted while it has its
# default value, so that adding a field changes no fingerprint.
_FORMAT_1_FIELDS = frozendict(
    Binomial=("n", "p"),
    TwoBinomials=("n1", "n2", "p1", "p2", "contrast"),
    Linear=("n", "coefficients", "predictors", "errors"),
    Logistic=("n", "coefficients", "predictors"),
)


def compute_fingerprint(value: Any) -> str:
    """Return 24 hexadecimal digits that change when the code or data of `value` change."""
    return _compute_digest(value, (), {})


def _compute_digest(value: Any, ancestors: tuple[int, ...], visited: dict[int, int]) -> str:
    digest = blake2b(digest_size=12)
    for token in _generate_tokens(value, ancestors, visited):
        digest.update(token.encode(errors="replace") + b"\0" if isinstance(token, str) else token)
    return digest.hexdigest()


def _generate_tokens(
    value: Any, ancestors: tuple[int, ...], visited: dict[int, int]
) -> Iterator[str | bytes]:
    """Serialise `value`. `visited` numbers the functions and classes already serialised, by id."""
    if _is_built_in(type(value)) and dataclasses.is_dataclass(value):
        value = [type(value).__name__, _get_built_in_fields(value)]
    yield type(value).__name__
    if value is None or isinstance(value, str | bytes | int | float | complex | np.generic):
        yield repr(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from (f"{value.dtype}{value.shape}", value.tobytes())
    elif id(value) in visited:
        yield f"reference {visited[id(value)]}"
    elif id(value) not in ancestors and len(ancestors) < _MAX_DEPTH:
        ancestors = (*ancestors, id(value))
        if isinstance(value, set | frozenset):  # the iteration order varies between processes
            yield from sorted(_compute_digest(item, ancestors, dict(visited)) for item in value)
            return
        if isinstance(value, FunctionType | type):
            visited[id(value)] = len(visited)
        components = _list_components(value)
        for component in components:
            yield from _generate_tokens(component, ancestors, visited)
        yield str(len(components))


def _is_built_in(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] == "bothways"


def _get_built_in_fields(instance: Any) -> dict[str, Any]:
    required = _FORMAT_1_FIELDS.get(type(instance).__name__, ())
    return {
        field.name: getattr(instance, field.name)
        for field in dataclasses.fields(instance)
        if field.name in required
        or compute_fingerprint(getattr(instance, field.name))
        != compute_fingerprint(_get_default(field))
    }


def _get_default(field: dataclasses.Field[Any]) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


def _list_components(value: Any) -> list[Any]:
    """Return the values that determine the behaviour of `value`."""
    if type(value) in (list, tuple) or isinstance(value, MappingView):  # subclasses have code too
        return list(value)
    if type(value) in (dict, frozendict, MappingProxyType):
        return [part for item in value.items() for part in item]
    match value:
        case np.ndarray():
            return [value.shape, *value.ravel().tolist()]
        case ModuleType():  # passed as a value, so any attribute may be used
            is_own = is_user_module(value.__name__) and "__file__" in vars(value)
            names = [name for name in vars(value) if is_own and not name.startswith("__")]
            return [value.__name__, _select_globals(vars(value), names)]
        case FunctionType() | type() if _is_built_in(value) and not hasattr(value, "__wrapped__"):
            return [value.__name__]
        case FunctionType():
            return _describe_function(value)
        case type():
            return _describe_class(value)
        case MethodType():
            return [value.__func__, value.__self__]
        case property():
            return [value.fget, value.fset]
        case cached_property():
            return [value.func]
    if isinstance(value, staticmethod | classmethod | _CachedFunction):
        return [value.__wrapped__]
    return _describe_instance(value)


def _select_globals(namespace: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return the values of `names`. A lazy import is described by source, resolved or not."""
    lazy_imports, values = get_lazy_imports(namespace), {}
    for name in sorted(namespace.keys() & names):
        values[name] = value = namespace[name]
        targets = list_imported_names(lazy_imports.get(name, ()), namespace.get("__package__"))
        if isinstance(value, LazyImportType) and not targets:  # a notebook has no file to parse
            targets = repr(value).split("'")[1:2]
        if targets:
            values[name] = [targets, read_module_sources(targets)]
    return values


def _describe_function(function: FunctionType) -> list[Any]:
    namespace, variables = function.__globals__, get_closure_values(function)
    if not is_user_module(namespace.get("__name__")):
        # A library's decorator or factory can hold the user's function and settings.
        is_wrapper = hasattr(function, "__wrapped__") and is_user_module(function.__module__)
        has_settings = is_wrapper or "<locals>" in function.__qualname__
        return [function.__qualname__, variables if has_settings else function.__module__]
    source = get_function_source(function)
    names, formula_words = find_names_in_strings(function)
    # Most words of a formula are columns, so a global array of the same name does not count.
    setting_types = str | int | float | np.generic | ModuleType | LazyImportType
    names |= {
        word
        for word in formula_words
        if isinstance(namespace[word], setting_types) or callable(namespace[word])
    }
    variables |= _select_globals(namespace, names | source.global_names)
    # Of a module that the source names, only the attributes that it also names count.
    modules = [value for value in variables.values() if isinstance(value, ModuleType)]
    for module in modules:  # submodules are appended during the iteration
        if is_user_module(module.__name__):
            attributes = _select_globals(vars(module), source.attribute_names)
            variables |= {f"{module.__name__}.{name}": v for name, v in attributes.items()}
            modules += [
                v for v in attributes.values() if isinstance(v, ModuleType) and v not in modules
            ]
    return [
        source.tokens,
        function.__defaults__,
        function.__kwdefaults__,
        vars(function),
        {name: v.__name__ if isinstance(v, ModuleType) else v for name, v in variables.items()},
        read_module_sources(list_imported_names(source.imports, namespace.get("__package__"))),
    ]


def _is_user_member(owner: type, name: str, member: Any) -> bool:
    """Return whether the user wrote `member`. Generated members vary with the Python version."""
    if not (name.startswith("_") and name.endswith("_")):
        return name not in _GENERATED_MEMBERS
    function = inspect.unwrap(member) if callable(member) else getattr(member, "__func__", None)
    return (
        isinstance(function, FunctionType)
        and function.__globals__.get("__name__") == owner.__module__
        and not any(mark in function.__code__.co_qualname for mark in ("__create_fn", "__annotate"))
    )


def _describe_class(cls: type) -> list[Any]:
    if not is_user_module(cls.__module__):
        return [cls.__module__, cls.__qualname__]
    members = {name: v for name, v in sorted(vars(cls).items()) if _is_user_member(cls, name, v)}
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    defaults = {
        field.name: [
            v for v in (field.default, field.default_factory) if v is not dataclasses.MISSING
        ]
        for field in fields
    }
    return [cls.__name__, cls.__bases__, members, defaults]


def _describe_instance(value: Any) -> list[Any]:
    """Return the class and the pickled state of `value`, without cached attributes."""
    cls = type(value)
    if value is _GLOBAL_RANDOM_STATE:  # every SciPy distribution holds it
        return []
    if cls.__module__.startswith("scipy.stats") and {"dist", "kwds"} <= set(dir(value)):
        distribution = value.dist  # a named distribution's internals vary with the SciPy version
        if type(distribution).__name__ == f"{distribution.name}_gen" and not is_user_module(
            type(distribution).__module__
        ):
            return [distribution.name, value.args, dict(sorted(value.kwds.items()))]
    if hasattr(cls, "to_numpy") and hasattr(cls, "axes"):  # pandas objects hold caches
        dtypes = value.dtypes if value.ndim > 1 else [value.dtype]
        categories = [list(getattr(dtype, "categories", ())) for dtype in dtypes]
        return [[np.asarray(axis) for axis in value.axes], categories, value.to_numpy()]
    try:
        reducer = copyreg.dispatch_table.get(cls)
        reduction = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # a file, a lock or a connection is identified by its class alone
        return [cls]
    if isinstance(reduction, str):
        module_name = getattr(value, "__module__", None)  # a script's name depends on its launcher
        return [None if is_user_module(module_name) else module_name, reduction]
    components: list[Any] = [cls]
    for part in reduction:
        if isinstance(part, dict):
            components.append({k: v for k, v in part.items() if not _is_cache(cls, str(k))})
        else:
            components.append(list(part) if isinstance(part, Iterator) else part)
    return components


def _is_cache(owner: type, name: str) -> bool:
    """Return whether the attribute `name` is derived from the other attributes."""
    if name == "__doc__" or isinstance(inspect.getattr_static(owner, name, None), cached_property):
        return True
    return name.startswith("_") and "cache" in name and not is_user_module(owner.__module__)
