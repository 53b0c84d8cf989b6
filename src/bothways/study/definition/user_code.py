"""Find and normalise the source of users' code, without importing or executing any of it."""

import ast
import inspect
import linecache
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

type FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
type ImportNode = ast.Import | ast.ImportFrom

_LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# AST fields that do not affect what the code computes. `str` is a t-string's raw source text.
_IGNORED_FIELDS = {"annotation", "returns", "type_params", "type_comment", "type_ignores"}
_IGNORED_FIELDS |= {"ctx", "kind", "simple", "str", "is_lazy"}
_SOURCE_CACHE: dict[tuple[CodeType, str], Source] = {}


@dataclass(frozen=True)
class Source:
    """Normalised code: its `tokens`, and the globals, attributes and imports that it names."""

    tokens: str
    global_names: frozenset[str]
    attribute_names: frozenset[str]
    imports: tuple[ImportNode, ...] = ()


@cache
def _is_library_path(path: str) -> bool:
    return path.startswith(_LIBRARY_PATHS) or "site-packages" in path or "dist-packages" in path


def _is_library_name(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package == "bothways" or package in sys.stdlib_module_names


def is_user_module(name: str | None) -> bool:
    """Return whether the loaded module `name` is the user's own, and not a library."""
    if name in (None, "__main__"):
        return True
    path = getattr(sys.modules.get(str(name)), "__file__", None)
    return not _is_library_name(str(name)) and not (path and _is_library_path(path))


def _is_no_op(node: Any) -> bool:
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant or isinstance(node, ast.Pass)


def _normalize_nodes(nodes: list[Any]) -> Source:
    """Serialise `nodes` without docstrings, annotations and positions.

    Empty fields are omitted, so a field that a later Python version adds changes no token.
    """
    tokens, names, attributes, imports = [], set(), set(), []
    stack: list[Any] = [nodes]
    while stack:
        node = stack.pop()
        if isinstance(node, list):
            children = [child for child in node if not _is_no_op(child)]
            tokens.append(str(len(children)))
            stack += reversed(children)
        elif isinstance(node, ast.AST) and not isinstance(node, ast.Constant):
            fields = {
                name: value
                for name, value in sorted(ast.iter_fields(node))
                if value and name not in _IGNORED_FIELDS
            }
            tokens.append(f"{type(node).__name__}({','.join(fields)})")
            stack += reversed(fields.values())
        else:
            tokens.append(ascii(node.value if isinstance(node, ast.Constant) else node))
        match node:
            case ast.Name():
                names.add(node.id)
            case ast.Attribute():
                attributes.add(node.attr)
            case ast.Import() | ast.ImportFrom():
                imports.append(node)
    return Source(" ".join(tokens), frozenset(names), frozenset(attributes), tuple(imports))


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and every code object nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def _describe_compiled(value: Any) -> str:
    """Return text that is equal for two code objects that differ only in their positions."""
    if isinstance(value, CodeType):
        variables = value.co_names, value.co_varnames, value.co_freevars
        constants = map(_describe_compiled, value.co_consts)
        return ascii([value.co_code, value.co_exceptiontable, variables, *constants])
    return str(sorted(map(ascii, value))) if isinstance(value, frozenset) else ascii(value)


def _is_definition(node: FunctionNode, code: CodeType) -> bool:
    """Return whether `node` could define `code`, which was compiled from the same tree."""
    if not isinstance(node, ast.Lambda):
        first_line = min(part.lineno for part in (node, *node.decorator_list))
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    body: Any = node.body
    return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno) and all(
        (body.lineno, body.col_offset) <= (line, column) <= (body.end_lineno, body.end_col_offset)
        for line, _, column, end_column in code.co_positions()
        if end_column
    )


@lru_cache(maxsize=64)
def _parse_text(text: str | bytes) -> ast.Module:
    """Return the tree of `text`, or an empty tree if it has a syntax error."""
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, ValueError):
        return ast.parse(text)
    return ast.Module([], [])


@lru_cache(maxsize=64)
def _index_functions(text: str, by_statement: bool) -> dict[tuple[str, str], FunctionNode]:
    """Compile `text`, and return its function nodes by qualified name and compiled form."""
    tree, index = _parse_text(text), dict[tuple[str, str], FunctionNode]()
    for unit in [ast.Module([node], []) for node in tree.body] if by_statement else [tree]:
        types = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
        nodes = [node for node in ast.walk(unit) if isinstance(node, types)]
        with warnings.catch_warnings(action="ignore"), suppress(SyntaxError):
            for code in walk_code(compile(unit, "<source>", "exec", dont_inherit=True)):
                if matches := [node for node in nodes if _is_definition(node, code)]:
                    # `ast.walk` is breadth-first, so the last of nested lambdas is the innermost.
                    index.setdefault((code.co_qualname, _describe_compiled(code)), matches[-1])
    return index


def _find_function_node(function: FunctionType) -> FunctionNode | None:
    """Return the node that compiles to `function`. A file edited since import may have none."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename)
    if not lines:
        with suppress(OSError, TypeError):  # the REPL and `python -c` register source by code
            lines = inspect.findsource(function)[0]
    key = code.co_qualname, _describe_compiled(code)
    # Notebooks compile each statement separately, which changes calls of imported modules.
    nodes = (_index_functions("".join(lines), flag).get(key) for flag in (False, True))
    return next(filter(None, nodes), None)


def _build_function_source(function: FunctionType) -> Source:
    code = function.__code__
    code_objects = list(walk_code(code))
    names = frozenset(name for nested in code_objects for name in nested.co_names)
    if (node := _find_function_node(function)) is None:
        return Source(_describe_compiled(code), names, names)
    body = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
    source = _normalize_nodes([replace(node.args, defaults=[], kw_defaults=[]), body])
    # `co_names` holds globals and attributes. In `x = data.x`, x is a local and an attribute.
    local_names = {name for c in code_objects for name in (*c.co_varnames, *c.co_cellvars)}
    non_globals = source.attribute_names & (local_names | set(code.co_freevars))
    return replace(source, global_names=(source.global_names & names) - non_globals)


def get_function_source(function: FunctionType) -> Source:
    """Return the parameters and body of `function`, or its compiled form if it has no source."""
    key = function.__code__, function.__code__.co_filename  # code equality ignores the file name
    if key not in _SOURCE_CACHE:
        _SOURCE_CACHE[key] = _build_function_source(function)
    return _SOURCE_CACHE[key]


def _parse_file(path: Any) -> ast.Module:
    with suppress(OSError, TypeError):
        return _parse_text(Path(path).read_bytes())
    return ast.Module([], [])


@lru_cache(maxsize=64)
def _index_lazy_imports(tree: ast.Module) -> dict[str, list[ImportNode]]:
    imports: dict[str, list[Any]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and node.is_lazy:
            for alias in node.names:
                name = alias.asname or alias.name.partition(".")[0]
                imports.setdefault(name, []).append(replace(node, names=[alias]))
    return imports


def get_lazy_imports(namespace: Mapping[str, Any]) -> dict[str, list[ImportNode]]:
    """Return the `lazy import` statements of a module's `namespace`, by the name that they bind."""
    return _index_lazy_imports(_parse_file(namespace.get("__file__")))


def list_imported_names(imports: Iterable[ImportNode], package: str | None) -> list[str]:
    """Return the absolute dotted name of each module or attribute in `imports`."""
    names = []
    for node in imports:
        prefix = ""
        if isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (node.module or "")
            with suppress(ImportError):  # a relative import outside a package
                prefix = resolve_name(prefix, package)
        names += [f"{prefix}.{alias.name}".lstrip(".") for alias in node.names]
    return names


def _find_user_specs(dotted_name: str) -> Iterator[tuple[str, Any]]:
    """Yield the name and spec of each user module along `dotted_name`, outermost first."""
    parts, spec = dotted_name.split("."), None
    for depth, part in enumerate([] if _is_library_name(dotted_name) else parts, 1):
        try:
            # `find_spec` would import the parent package of a dotted name.
            if spec is None:
                spec = find_spec(part)
            else:
                spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
        except ImportError, ValueError:
            return
        if spec is None or _is_library_path(spec.origin or ""):
            return
        yield ".".join(parts[:depth]), spec


def read_module_sources(dotted_names: Iterable[str]) -> dict[str, str]:
    """Return the tokens of each user module that importing `dotted_names` could execute."""
    sources: dict[str, str] = {}
    pending = list(dotted_names)
    while pending:
        for name, spec in _find_user_specs(pending.pop()):
            if name not in sources:
                source = _normalize_nodes(_parse_file(spec.origin).body)
                is_package = spec.submodule_search_locations is not None
                package = name if is_package else name.rpartition(".")[0]
                sources[name] = source.tokens
                pending += list_imported_names(source.imports, package)
    return dict(sorted(sources.items()))


def get_closure_values(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # the variable is not assigned yet
            values[name] = cell.cell_contents
    return values


def _list_strings(value: Any, depth: int = 3) -> list[str]:
    if isinstance(value, list | tuple | dict | frozendict) and depth:
        items = value.values() if isinstance(value, dict | frozendict) else value
        return [text for item in items for text in _list_strings(item, depth - 1)]
    return [value] if isinstance(value, str) else []


def find_names_in_strings(function: FunctionType) -> tuple[set[str], set[str]]:
    """Return the globals that `function` names in strings such as "y ~ f(x)" or "x > @k".

    The first set holds definite references. The second holds the other words of formulas, which
    refer to a global only if the data have no such column.
    """
    namespace = function.__globals__
    values = [function.__defaults__, function.__kwdefaults__, get_closure_values(function)]
    values += map(namespace.get, get_function_source(function).global_names)
    for code in walk_code(function.__code__):
        values.append(code.co_consts[bool(code.co_flags & inspect.CO_HAS_DOCSTRING) :])
    strings = [text for value in values for text in _list_strings(value)]
    text = " ".join(strings)
    references, words = set(re.findall(r"@(\w+)", text)), set[str]()
    if "~" in text:
        formulas = " ".join(each for each in strings if re.search("[~+(){}]", each))
        references.update(re.findall(r"[(,] *\w+ *= *(\w+)", formulas))
        words.update(re.findall(r"\w+", formulas))
    return namespace.keys() & references, namespace.keys() & words
