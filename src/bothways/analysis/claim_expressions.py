"""The sides of a claim: linear combinations of terms, their exponentials, and smooth functions."""

import ast
import copy
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.core.protocols import Context
from bothways.core.threads import single_blas_thread
from bothways.models.batches import Regression, get_reported_terms
from bothways.models.observations import Observations
from bothways.models.registry import get_fit
from bothways.models.statistics.registry import get_statistic_fit

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    **dict.fromkeys(["expit", "plogis"], lambda x: 1 / (1 + np.exp(-x))),
}
_INVERSES: dict[str, Callable[[float], float]] = {
    "exp": np.log,
    "log": np.exp,
    "sqrt": lambda x: x * x if x >= 0 else math.nan,
    **dict.fromkeys(["expit", "plogis"], lambda x: np.log(x) - np.log1p(-x)),
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: np.divide,
    ast.Pow: np.power, ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip


class SignTest(Protocol):
    def __call__(self, tree: ast.expr, *, at_estimates: bool) -> bool:
        """Whether `tree` is never negative or, if `at_estimates` is set, is positive there."""


@dataclass(frozen=True)
class TermFunction:
    """A smooth function, `tree`, of the terms at `indices`, which have `names`.

    `denominators` are the weights of the linear combinations that it divides by.
    """

    tree: ast.expr
    names: tuple[str, ...]
    indices: tuple[int, ...]
    denominators: tuple[Array, ...]

    @classmethod
    def from_tree(cls, text: str, tree: ast.expr, terms: Sequence[str]) -> Self | None:
        """Return None unless `tree` is arithmetic on some of `terms`, numbers and `_FUNCTIONS`."""
        nodes = list(ast.walk(tree))
        called = {node.func for node in nodes if isinstance(node, ast.Call)}
        used = {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}
        indices = tuple(index for index, term in enumerate(terms) if term in used)
        divisions = (n for n in nodes if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Div))
        weights = (compute_weights(text, node.right, terms) for node in divisions)
        linear = [each for each in weights if each is not None]
        denominators = tuple(each for each in linear if each[:-1].any())
        function = cls(tree, tuple(terms[index] for index in indices), indices, denominators)
        try:
            function.compute_values(np.ones(len(indices)))
        except KeyError:
            return None
        return function if indices and all(each.any() for each in linear) else None

    @np.errstate(all="ignore")
    def compute_values(self, arguments: Array) -> Array:
        """Evaluate at `arguments`, whose first axis follows `names`."""
        values: dict[ast.AST, Any] = {}
        for node in reversed(list(ast.walk(self.tree))):
            match node:
                case ast.Name(name) if name in self.names:
                    values[node] = arguments[self.names.index(name)]
                case ast.Constant(float(number)):
                    values[node] = number
                case ast.Call(ast.Name(name), [argument]):
                    values[node] = _FUNCTIONS[name](values[argument])
                case ast.UnaryOp(sign, operand):
                    values[node] = _OPERATORS[type(sign)](values[operand])
                case ast.BinOp(left, op, right):
                    values[node] = _OPERATORS[type(op)](values[left], values[right])
        return np.asarray(values[self.tree])

    def compute_gradient(self, arguments: Array) -> Array:
        """Differentiate at one point by a complex step, which has no cancellation error."""
        steps = 1e-20 * np.where(arguments == 0, 1, np.abs(arguments))
        return np.asarray(
            self.compute_values(arguments[:, None] + 1j * np.diag(steps)).imag / steps
        )


def estimate_terms(data: Regression | Observations, indices: Sequence[int]) -> Array:
    """Return the point estimates of the terms at `indices`, on their working scale."""
    context = Context(np.eye(len(get_reported_terms(data)))[list(indices)], np.zeros(len(indices)))
    with single_blas_thread, np.errstate(all="ignore"):
        if isinstance(data, Observations):
            return np.asarray(get_statistic_fit(data, context).estimate[0])
        return np.asarray(get_fit(data, context).estimate[0])


def compute_log_bound(text: str, bound: float) -> float:
    if not 0 < bound < math.inf:
        raise InputError(
            f'in the claim "{text}": a bound on exp(), or the argument of log(), must be positive '
            f"and finite; got {bound:g}."
        )
    return math.log(bound)


def get_exponent(tree: ast.AST | None) -> ast.expr | None:
    """Return the argument if `tree` is a call of exp(), and otherwise None."""
    match tree:
        case ast.Call(ast.Name("exp"), [exponent]):
            return exponent
    return None


def compute_log_weights(text: str, tree: ast.expr | None, terms: Sequence[str]) -> Array | None:
    """Return the weights of the logarithm of exp(sum) or of a number, or None for other trees."""
    if exponent := get_exponent(tree):
        return compute_weights(text, exponent, terms)
    weights = compute_weights(text, tree, terms)
    if weights is None or weights[:-1].any():
        return None
    return np.append(weights[:-1], compute_log_bound(text, weights[-1]))


@np.errstate(all="ignore")
def compute_weights(text: str, tree: ast.expr | None, terms: Sequence[str]) -> Array | None:
    """Return the weight of each of `terms`, then the constant; None unless `tree` is linear."""
    zeros, weights = np.zeros(len(terms)), dict[ast.AST, Array]()
    # Children precede their parents. A sum of 1,000 terms is too deep for recursion.
    for node in reversed(list(ast.walk(tree))) if tree else ():
        match node:
            case ast.Name(name) if name in terms:
                weights[node] = np.eye(1, len(terms) + 1, terms.index(name))[0]
            case ast.Constant(float(number)):
                weights[node] = np.append(zeros, number)
            case ast.Call(ast.Name("log"), [ast.Constant(float(number))]):
                weights[node] = np.append(zeros, compute_log_bound(text, number))
            case ast.UnaryOp(sign, operand):
                weights[node] = weights[operand] * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
                weights[node] = weights[left] + weights[right] * (
                    -1 if isinstance(op, ast.Sub) else 1
                )
            case ast.BinOp(left, ast.Div(), right) if not weights[right][:-1].any():
                weights[node] = weights[left] / weights[right][-1]
            case ast.BinOp(factor, ast.Mult(), operand) if not weights[factor][:-1].any():
                weights[node] = weights[factor][-1] * weights[operand]
            case ast.BinOp(operand, ast.Mult(), factor) if not weights[factor][:-1].any():
                weights[node] = weights[operand] * weights[factor][-1]
            case _:
                weights[node] = np.full(len(terms) + 1, np.nan)
    return weights[tree] if tree and np.isfinite(weights[tree]).all() else None


@np.errstate(all="ignore")
def invert_monotone_function(
    text: str, tree: ast.expr, bound: float, terms: Sequence[str], is_positive: SignTest
) -> tuple[ast.expr, float, int] | None:
    """Undo the strictly monotone operations that `tree` applies to a linear combination.

    Return that combination, the value at which `tree` equals `bound`, and 1 if `tree` increases
    or −1 if it decreases. Return None if `tree` has another form, or never equals `bound`.
    """

    def get_constant(node: ast.expr) -> float | None:
        weights = compute_weights(text, node, [])
        return None if weights is None else weights[0]

    direction = 1.0
    while compute_weights(text, tree, terms) is None:
        match tree:
            case ast.Call(ast.Name(name), [inner]) if name in _INVERSES:
                if name in ("log", "sqrt") and not is_positive(inner, at_estimates=True):
                    return None
                bound = _INVERSES[name](bound)
            case ast.UnaryOp(sign, inner):
                slope = _OPERATORS[type(sign)](1)
                bound, direction = bound * slope, direction * slope
            case ast.BinOp(left, op, right):
                is_first = (constant := get_constant(right)) is not None
                inner, constant = (left, constant) if is_first else (right, get_constant(left))
                if constant is None:
                    return None
                needs_sign = isinstance(op, ast.Pow) or (isinstance(op, ast.Div) and not is_first)
                if needs_sign and not is_positive(inner, at_estimates=False):
                    return None
                bound, slope = _invert_operation(op, constant, is_first, np.float64(bound))
                direction *= np.sign(slope)
            case _:
                return None
        if not (np.isfinite(bound) and abs(direction) == 1):
            return None
        tree = inner
    return tree, float(bound), int(direction)


def _invert_operation(
    op: ast.operator, constant: float, is_first: bool, value: float
) -> tuple[float, float]:
    """Solve `x op constant = value`, or `constant op x = value` unless `is_first`.

    Return x, or NaN, and a number with the sign of the slope. A base or a divisor x is positive.
    """
    match op, is_first:
        case ast.Add(), _:
            return value - constant, 1
        case ast.Sub(), _:
            return (value + constant, 1) if is_first else (constant - value, -1)
        case ast.Mult(), _:
            return value / constant, constant
        case ast.Div(), True:
            return value * constant, constant
        case ast.Div(), False if constant / value > 0:
            return constant / value, -constant
        case ast.Pow(), True if value > 0:
            return value ** (1 / constant), constant
    return math.nan, 0


def isolate_exponential(
    text: str, trees: Sequence[ast.expr], terms: Sequence[str]
) -> tuple[Array, float, float] | None:
    """Write the difference of two `trees` as slope·exp(sum) + constant, if that is possible.

    Return the weights of the sum, the slope and the constant.
    """
    difference = copy.deepcopy(ast.BinOp(trees[0], ast.Sub(), trees[1]))
    calls = [node for node in ast.walk(difference) if get_exponent(node)]
    if len(calls) != 1 or (weights := compute_weights(text, get_exponent(calls[0]), terms)) is None:
        return None

    class ReplaceCall(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.expr:
            return ast.Name("") if node is calls[0] else node

    outer = compute_weights(text, ReplaceCall().visit(difference), [""])
    is_valid = outer is not None and outer[0] != 0 and weights[:-1].any()
    return (weights, outer[0], outer[1]) if outer is not None and is_valid else None
