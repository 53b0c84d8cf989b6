"""Validation and evaluation of a formula's expressions. They are interpreted, never executed."""

import ast
import operator
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from bothways.core.errors import InputError
from bothways.tables.formula_functions import elementwise
from bothways.tables.formula_functions.values import (
    MAX_VECTOR_LENGTH,
    Function,
    LabelError,
    convert_to_list,
    convert_to_numbers,
    detect_missing,
    has_labels,
    is_column,
)
from bothways.tables.functions import (
    ARITHMETIC_FUNCTIONS,
    CODINGS,
    COLUMN_FUNCTIONS,
    CONSTANTS,
    DEFAULT_CONSTANTS,
    FACTOR_FUNCTIONS,
    FUNCTIONS,
    MODEL_ROW_FUNCTIONS,
    TEXT_FUNCTIONS,
    format_usage,
    match_arguments,
)
from bothways.tables.parsing import R_OPERATORS, format_tree, parse_tokens, tokenize_expression
from bothways.tables.value_labels import convert_to_codes

# How a column is read: with its inferred type, as labels, or as labels that `levels=` lists.
type ReadMode = Literal["inferred", "labels", "listed_labels"]
type Columns = Mapping[tuple[str, ReadMode], Any]
# The row-wise function of each fitted call, such as scale(x) or factor(g).
type FittedCalls = dict[ast.AST, Function]

_ARITHMETIC: dict[type, Function] = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide,
    ast.Pow: np.power, ast.Mod: np.mod, ast.FloorDiv: np.floor_divide,
    ast.USub: np.negative, ast.UAdd: np.positive,
}  # fmt: skip
_COMPARISONS: dict[type, Function] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_OPERATORS: dict[type, Function] = {
    **{key: partial(elementwise.apply_function, each) for key, each in _ARITHMETIC.items()},
    **{key: partial(elementwise.compare_values, each) for key, each in _COMPARISONS.items()},
    ast.BitAnd: elementwise.compute_and,
    ast.BitOr: elementwise.compute_or,
    ast.Invert: elementwise.compute_not,
}
_SYNTAX_HINTS = {
    "$": " Name the column alone, without $.",
    "[": " Indexing with [ ] is not supported: use ifelse(), or select the rows first.",
    "&&": " Use &, not &&.",
    "|>": " The pipe |> is not supported.",
    **{name: f" The operator {name} is not supported." for name in ("%*%", "%o%", "%x%")},
}
_FLAG_PARAMETERS = ("raw", "na_rm", "center", "scale", "intercept", "right", "include_lowest")
_MAX_TREE_DEPTH = 200


class Expression:
    """`text` is the name shown in results. `columns` maps each input column to its `ReadMode`.

    A name in `DEFAULT_CONSTANTS`, such as T or pi, is a column if it is among `column_names`.
    `constant_names` holds those that were taken as constants.
    """

    def __init__(self, tree: ast.expr, column_names: Collection[str] = ()) -> None:
        self._tree = tree
        self.columns: dict[str, ReadMode] = {}
        self.constant_names: set[str] = set()
        self.uses_other_rows = self.uses_model_rows = False
        self._leaves: dict[ast.AST, tuple[bool, str]] = {}  # whether it is a column, and its name
        self._arguments: dict[ast.AST, dict[int | str, ast.expr]] = {}
        self._validate_node(tree, "inferred", column_names, 0)
        self.text = self._leaves[tree][1] if isinstance(tree, ast.Name) else format_tree(tree)

    @classmethod
    def from_source(cls, source: str, column_names: Collection[str] = ()) -> Expression:
        tokens = tokenize_expression(source)
        with suppress(RecursionError):
            if tree := parse_tokens(tokens):
                return cls(tree, column_names)
        hint = next((_SYNTAX_HINTS[t.text] for t in tokens if t.text in _SYNTAX_HINTS), "")
        raise InputError(f'"{source.strip():.200}" in the formula is not a valid expression.{hint}')

    @classmethod
    def from_column(cls, name: str) -> Expression:
        """Return the expression for one column, whatever characters `name` contains."""
        return cls(ast.Name(f"`{name}`"))

    def resolve_constants(self, column_names: Collection[str]) -> Expression:
        """Return the expression as it reads on data with `column_names`."""
        if self.constant_names.isdisjoint(column_names):
            return self
        return Expression(self._tree, column_names)

    @property
    def is_column(self) -> bool:
        return self._tree in self._leaves

    @property
    def log_argument(self) -> Expression | None:
        """The x of log(x), or None for any other expression."""
        match self._tree:
            case ast.Call(ast.Name("log"), [argument], []):
                return Expression(argument, self.columns)
        return None

    def _validate_node(
        self, node: ast.expr, mode: ReadMode, column_names: Collection[str], depth: int
    ) -> None:
        """Raise InputError for an unsupported call, and record the input columns."""
        if depth > _MAX_TREE_DEPTH:
            raise InputError(
                f"an expression has more than {_MAX_TREE_DEPTH} nested operations, which is the "
                "limit. Compute it as a column first."
            )
        match node:
            # A constant's name alone, as in y ~ Sum, is a column.
            case ast.Name(name) if (
                depth
                and name in CONSTANTS
                and not (name in DEFAULT_CONSTANTS and name in column_names)
            ):
                self._leaves[node] = False, name
                self.constant_names |= {name} & DEFAULT_CONSTANTS.keys()
            case ast.Name(name):
                self._add_column(node, name[1:-1] if name[0] == "`" else name, mode)
            case ast.Call(ast.Name("Q"), [ast.Constant(name)], []):
                self._add_column(node, str(name), mode)
            case ast.Call(ast.Name(name)):
                for child, child_mode in self._match_call(name, node):
                    self._validate_node(child, child_mode, column_names, depth + 1)
            case _:
                for child in _list_operands(node):
                    self._validate_node(child, "inferred", column_names, depth + 1)

    def _add_column(self, node: ast.AST, name: str, mode: ReadMode) -> None:
        self._leaves[node] = True, name
        self.columns[name] = "inferred" if self.columns.get(name) == "inferred" else mode

    def _match_call(self, name: str, node: ast.Call) -> list[tuple[ast.expr, ReadMode]]:
        """Record the call's arguments, and return those that may read a column, with the mode."""
        keywords = [(str(keyword.arg), keyword.value) for keyword in node.keywords]
        arguments = self._arguments[node] = match_arguments(name, node.args, keywords)
        self.uses_model_rows |= name in MODEL_ROW_FUNCTIONS
        self.uses_other_rows |= _uses_other_rows(name, arguments)
        children: list[tuple[ast.expr, ReadMode]] = []
        for key, child in arguments.items():
            text = child.id if isinstance(child, ast.Name) else ""
            if key == "contrasts" and f"contr.{text}" in CODINGS:  # as in C(g, sum)
                self._leaves[child] = False, f"contr.{text}"
            elif key == "fun" and text:  # as in ave(x, g, FUN=median)
                arguments[key] = ast.Constant(text)
            elif key in _FLAG_PARAMETERS and text in ("T", "F"):
                self._leaves[child] = False, text
            elif isinstance(key, int) and (name in FACTOR_FUNCTIONS or name in TEXT_FUNCTIONS):
                children.append((child, "listed_labels" if "levels" in arguments else "labels"))
            else:
                children.append((child, "inferred"))
        return children

    def select_data_calls(self, calls: FittedCalls) -> FittedCalls:
        """Return the `calls` that do not depend on one of `MODEL_ROW_FUNCTIONS`."""
        return {
            node: function
            for node, function in calls.items()
            if not any(_get_function_name(each) in MODEL_ROW_FUNCTIONS for each in ast.walk(node))
        }

    def compute_values(
        self, columns: Columns, calls: FittedCalls | None = None, replaces_invalid: bool = False
    ) -> Any:
        """Evaluate the expression on `columns`, which is keyed by name and `ReadMode`.

        A call that is in `calls` keeps its fitted state. Any other is fitted, and added to them.
        With `replaces_invalid`, an undefined result such as log(-1) is 1, so that only a missing
        value gives NaN.
        """
        evaluation = _Evaluation(columns, {} if calls is None else calls, replaces_invalid)
        try:
            with np.errstate(all="ignore"):
                return self._evaluate_node(self._tree, evaluation)
        except InputError as error:
            cause = str(error).rstrip(".")
            for name, mode in self.columns.items() if isinstance(error, LabelError) else ():
                if mode == "inferred" and isinstance(columns[name, mode], pd.Categorical):
                    cause = f'column "{name}" holds labels, not numbers'
                    break
            error_type = InputError if isinstance(error, LabelError) else type(error)
            ending = "" if cause.endswith("?") else "."
            raise error_type(f'"{self.text:.200}" cannot be computed: {cause}{ending}') from None

    def _evaluate_node(self, node: Any, evaluation: _Evaluation) -> Any:
        if node in self._leaves:
            is_input, name = self._leaves[node]
            return evaluation.columns[name, self.columns[name]] if is_input else CONSTANTS[name]
        if isinstance(node, ast.Constant):
            return node.value
        children = self._arguments.get(node) or dict(enumerate(_list_operands(node)))
        values = {key: self._evaluate_node(child, evaluation) for key, child in children.items()}
        arguments = [value for key, value in values.items() if isinstance(key, int)]
        options = {key: value for key, value in values.items() if isinstance(key, str)}
        name = _get_function_name(node)
        if not _reads_labels(node, arguments):
            arguments = list(map(convert_to_codes, arguments))
            options = {key: convert_to_codes(value) for key, value in options.items()}
        try:
            return evaluation.apply_node(node, arguments, options)
        except InputError:
            raise
        except TypeError, ValueError, ArithmeticError, LookupError, AttributeError:
            is_function = name and name not in R_OPERATORS
            subject = f"arguments of {format_usage(name)}" if is_function else "operands"
            raise InputError(f"the {subject} have the wrong type, length or range") from None


@dataclass
class _Evaluation:
    """The fields are the parameters of `Expression.compute_values`."""

    columns: Columns
    calls: FittedCalls
    replaces_invalid: bool
    vector_value_count: int = 0

    def apply_node(self, node: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
        """Apply the function or operator of `node` to its evaluated children."""
        name = _get_function_name(node)
        operator_type = type(
            node.ops[0] if isinstance(node, ast.Compare) else getattr(node, "op", 0)
        )
        if name in COLUMN_FUNCTIONS or name in FACTOR_FUNCTIONS:
            if node not in self.calls:
                self.calls[node] = FUNCTIONS[name](*arguments, **options)
            value = self.calls[node](*arguments)
        else:
            function = FUNCTIONS[name] if name else _OPERATORS.get(operator_type, convert_to_list)
            value = function(*arguments, **options)
        has_column = any(is_column(each) or type(each) is tuple for each in arguments)
        if is_column(value) and not has_column and not has_labels(value):
            value = convert_to_numbers(value).tolist()  # the result for a constant vector
        if isinstance(value, list):
            self.vector_value_count += len(value)
            if self.vector_value_count > 100 * MAX_VECTOR_LENGTH:
                raise InputError(f"its vectors have over {100 * MAX_VECTOR_LENGTH:,} values in all")
        elif self.replaces_invalid and (
            name in ARITHMETIC_FUNCTIONS or operator_type in _ARITHMETIC
        ):
            is_missing = sum(map(detect_missing, [*arguments, *options.values()]))
            value = np.where(np.isnan(value) & (is_missing == 0), 1.0, value)
        return value


def _get_function_name(node: ast.AST) -> str:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""


def _list_operands(node: ast.AST) -> list[ast.expr]:
    """Return the operands of an operator, or the items of a list."""
    children = () if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    return [child for child in children if isinstance(child, ast.expr)]


def _reads_labels(node: ast.AST, arguments: list[Any]) -> bool:
    """Return whether a column with value labels gives `node` its labels, and not its codes."""
    name = _get_function_name(node)
    if isinstance(node, ast.Compare) or name in ("%in%", "is.element"):
        items = (item for each in arguments for item in (each if type(each) is list else [each]))
        return any(isinstance(item, str) for item in items)
    return name in FACTOR_FUNCTIONS or name in TEXT_FUNCTIONS


def _uses_other_rows(name: str, arguments: Mapping[int | str, ast.expr]) -> bool:
    match name, arguments.get(1):
        case "cut", ast.Call(ast.Name("c"), [_, _, *_]) | ast.List([_, _, *_]):
            return False  # the breaks are listed
    if name in ("as.numeric", "as.double", "as.integer"):  # a level's code depends on the others
        return any(_get_function_name(each) in FACTOR_FUNCTIONS for each in ast.walk(arguments[0]))
    return name in COLUMN_FUNCTIONS
