"""Parse a statistic: arithmetic on aggregates of formula expressions. No text is run as code."""

import ast
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError, format_list, format_suggestion
from bothways.core.signatures import get_signature
from bothways.models.statistic_definition import (
    AGGREGATE_SIGNATURES,
    Aggregate,
    ExpressionStatistic,
    FunctionStatistic,
    Statistic,
)
from bothways.tables.expressions import Expression
from bothways.tables.functions import ELEMENTWISE_FUNCTIONS, FUNCTIONS
from bothways.tables.parsing import format_tree, parse_tokens, tokenize_expression

MAX_AGGREGATES = 12
_SMOOTH_FUNCTIONS = "I exp expm1 log log1p log2 log10 sqrt cbrt square power tanh arctan"
_SMOOTH_NODES = (
    ast.Name, ast.Load, ast.Constant, ast.Call, ast.BinOp, ast.UnaryOp,
    ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.USub, ast.UAdd,
)  # fmt: skip
_FUNCTION_HINT = "For any other statistic, pass a Python function of the data."


@dataclass(frozen=True)
class _Arithmetic:
    """An `expression` whose columns, with the `names`, hold the aggregates' values."""

    expression: Expression
    names: tuple[str, ...]

    def __call__(self, values: Sequence[Array]) -> Array:
        columns: Any = {(name, "inferred"): value for name, value in zip(self.names, values)}
        return np.asarray(self.expression.compute_values(columns), float)


def _format_usage(name: str) -> str:
    column_count, parameter = AGGREGATE_SIGNATURES[name]
    return f"{name}({', '.join(filter(None, [*'xy'[:column_count], parameter]))})"


class _AggregateExtractor(ast.NodeTransformer):
    """Replaces each aggregate by a column name, and collects it and its `arguments`."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.arguments: dict[str, Expression] = {}
        self.names: dict[Aggregate, str] = {}

    def _build_error(self, problem: str) -> InputError:
        return InputError(f'in the statistic "{self._text}": {problem}')

    def visit_Name(self, node: ast.Name) -> ast.expr:
        raise self._build_error(f"{node.id} must be inside an aggregate, as in mean({node.id}).")

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if not isinstance(node.value, int | float):
            raise self._build_error(f"{node.value!r} is not a number.")
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = ast.unparse(node.func)
        if name in AGGREGATE_SIGNATURES:
            label = self.names.setdefault(self._parse_aggregate(name, node), format_tree(node))
            return ast.Name(f"`{label}`")
        if name not in ELEMENTWISE_FUNCTIONS:
            raise self._build_error(
                f'unknown function "{name}".{format_suggestion(name, AGGREGATE_SIGNATURES)} The '
                f"aggregates are {format_list(map(_format_usage, AGGREGATE_SIGNATURES))}. "
                f"{_FUNCTION_HINT}"
            )
        keywords: Any = [*map(self.visit, node.keywords)]
        return ast.Call(node.func, [*map(self.visit, node.args)], keywords)

    def _parse_aggregate(self, name: str, node: ast.Call) -> Aggregate:
        column_count, parameter = AGGREGATE_SIGNATURES[name]
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        has_other_keyword = any(not parameter or each.arg != parameter for each in node.keywords)
        if has_other_keyword or len(arguments) != column_count + bool(parameter):
            raise self._build_error(f"write {format_tree(node)} as {_format_usage(name)}.")
        columns = tuple(map(self._add_argument, arguments[:column_count]))
        if parameter is None:
            return (
                Aggregate("quantile", columns, 0.5)
                if name == "median"
                else Aggregate(name, columns)
            )
        expression = Expression(arguments[-1])
        value = expression.text if expression.columns else expression.compute_values({})
        value = checks.validate_number(
            f"{parameter} in {_format_usage(name)}",
            value[()] if isinstance(value, np.ndarray) else value,
        )
        if name == "quantile" and not 0 < value < 1:
            raise self._build_error(f"q must lie strictly between 0 and 1, not {value:g}.")
        if name == "trimmed_mean" and not 0 <= value < 0.5:
            raise self._build_error(
                f"fraction, trimmed from each end, must be at least 0 and below 0.5, not {value:g}."
            )
        return Aggregate(name, columns, value)

    def _add_argument(self, tree: ast.expr) -> int:
        calls = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
        for name in calls:
            if name in (*AGGREGATE_SIGNATURES, *FUNCTIONS) and name not in ELEMENTWISE_FUNCTIONS:
                raise self._build_error(
                    f"{name}() cannot be inside an aggregate, whose argument must depend on one "
                    f"row at a time. {_FUNCTION_HINT}"
                )
        expression = Expression(tree)
        self.arguments.setdefault(expression.text, expression)
        return list(self.arguments).index(expression.text)


def _is_differentiable(tree: ast.expr) -> bool:
    return all(
        ast.unparse(node.func).rpartition(".")[2] in _SMOOTH_FUNCTIONS.split()
        if isinstance(node, ast.Call)
        else isinstance(node, _SMOOTH_NODES)
        for node in ast.walk(tree)
    )


def _list_denominators(tree: ast.expr, names: tuple[str, ...]) -> tuple[_Arithmetic | int, ...]:
    """Return the variable denominators in `tree`. A single aggregate is given by its index."""
    denominators: list[_Arithmetic | int] = []
    for node in ast.walk(tree):
        match node:
            case ast.BinOp(_, ast.Div(), ast.Name(name)):
                denominators.append(names.index(name[1:-1]))
            case ast.BinOp(_, ast.Div(), right) if (expression := Expression(right)).columns:
                denominators.append(_Arithmetic(expression, names))
    return tuple(denominators)


def _parse_text(text: str) -> tuple[Statistic, list[Expression]]:
    extractor, tree = _AggregateExtractor(text), None
    with suppress(RecursionError):
        if source := parse_tokens(tokenize_expression(text)):
            expression = Expression(tree := extractor.visit(source))
            arguments = list(extractor.arguments.values())
            if not any(argument.columns for argument in arguments):
                raise InputError(
                    f'the statistic "{text}" uses no column. Write one such as "mean(x)".'
                )
            checks.validate_integer(
                "the number of aggregates", len(extractor.names), 1, MAX_AGGREGATES
            )
            expression.text, names = text, tuple(extractor.names.values())
            return ExpressionStatistic(
                text,
                tuple(extractor.arguments),
                tuple(extractor.names),
                None if isinstance(tree, ast.Name) else _Arithmetic(expression, names),
                _is_differentiable(tree),
                _list_denominators(tree, names),
            ), arguments
    raise InputError(
        f'the statistic "{text:.200}" is not a valid expression, such as "sum(x) / sum(n)". Put a '
        "column name with spaces or symbols in backticks."
    )


def _parse_function(function: Callable[..., Any]) -> FunctionStatistic:
    """The weights go to a parameter named `weights`, or else to a required second parameter."""
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    try:
        signature = get_signature(function)
    except ValueError:  # a compiled function
        return FunctionStatistic(name, function)
    parameter = signature.parameters.get("weights")
    has_keyword = parameter is not None and parameter.kind is not parameter.POSITIONAL_ONLY
    for candidate in ("weights",) if has_keyword else (None, 1):
        with suppress(TypeError):
            FunctionStatistic(name, signature.bind, candidate).call_function(None, np.ones(1))
            return FunctionStatistic(name, function, candidate)
    raise InputError(f"the statistic {name} must take (data) or (data, weights), not {signature}.")


def parse_statistic(statistic: Any) -> tuple[Statistic, list[Expression]]:
    """Return the definition of `statistic`, and the expressions of its arguments."""
    if isinstance(statistic, str):
        return _parse_text(statistic.strip())
    if callable(statistic):
        return _parse_function(statistic), []
    raise InputError(
        f'statistic must be text such as "median(x)", or a function, not {statistic!r:.60}.'
    )
