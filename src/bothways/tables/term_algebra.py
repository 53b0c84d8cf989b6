"""The expansion of a formula's operators into terms, by the rules of R."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from bothways.core import checks
from bothways.core.errors import InputError

# A factor's index, the indices that "." stands for, or else an operator or a number.
type Symbol = int | tuple[int, ...] | str
# Each term's factors in the order written, keyed by the bit mask of those factors.
type _Terms = dict[int, tuple[int, ...]]

_PRECEDENCES = {"+": 1, "-": 1, "*": 2, "/": 2, "%in%": 3, ":": 4, "**": 5}
_MAX_OPERATIONS = 5_000_000  # terms visited, which bounds the time at about a second


def expand_symbols(symbols: Sequence[Symbol], names: Sequence[str]) -> list[tuple[int, ...]] | None:
    """Return the terms by degree, with () as the intercept, or None if `symbols` are invalid.

    `names` has the text of each factor. Raise InputError as soon as there are too many terms.

    >>> expand_symbols(["(", 0, "+", 1, ")", "**", "2", "-", "1"], "ab")
    [(0,), (1,), (0, 1)]
    """
    expander = _Expander(symbols, names)
    try:
        terms = expander.expand_operation(1, is_negated=False)
    except SyntaxError, RecursionError:
        return None
    if expander.stack != [""]:
        return None
    return [()] * expander.has_intercept + sorted(terms.values(), key=len)


class _Expander:
    """A precedence-climbing parser that computes the terms as it reads."""

    def __init__(self, symbols: Sequence[Symbol], names: Sequence[str]) -> None:
        self.stack: list[Symbol] = ["", *reversed(symbols)]  # "" marks the end
        self.has_intercept = True
        self._names = names
        self._operation_count = 0

    def expand_operation(self, min_precedence: int, is_negated: bool) -> _Terms:
        is_dot = isinstance(self.stack[-1], tuple)
        terms = self._expand_operand(is_negated)
        while (precedence := _PRECEDENCES.get(str(self.stack[-1]), 0)) >= min_precedence:
            if (operator := self.stack.pop()) == "**":
                terms = self._raise_terms(terms, self.stack.pop(), is_dot)
                continue
            right = self.expand_operation(precedence + 1, is_negated != (operator == "-"))
            if operator == "+":
                self._add_terms(terms, right)
            elif operator == "-":
                self._count_operations(len(right))
                for key in right:
                    terms.pop(key, None)
            elif not (terms and right):  # as in 1 / x, which R would silently reduce to nothing
                raise SyntaxError(operator)
            elif operator == "*":
                self._add_terms(
                    terms, self._add_terms(dict(right), self._multiply_terms(terms, right))
                )
            elif operator == "/":
                self._add_terms(terms, self._multiply_terms(_merge_terms(terms), right))
            else:
                terms = self._multiply_terms(
                    terms, right if operator == ":" else _merge_terms(right)
                )
        return terms

    def _expand_operand(self, is_negated: bool) -> _Terms:
        signs = []
        while self.stack[-1] in ("+", "-"):
            signs.append(self.stack.pop())
        if signs.count("-") % 2:
            self.expand_operation(_PRECEDENCES["*"], not is_negated)
            return {}
        match self.stack.pop():
            case int(index):
                return {1 << index: (index,)}
            case tuple(indices):
                return self._add_terms({}, {1 << index: (index,) for index in indices})
            case "0" | "1" as number:
                self.has_intercept = (number == "1") != is_negated
                return {}
            case "(":
                terms = self.expand_operation(1, is_negated)
                if self.stack.pop() == ")":
                    return terms
        raise SyntaxError

    def _count_operations(self, count: int) -> None:
        self._operation_count += count
        if self._operation_count > _MAX_OPERATIONS:
            raise InputError(
                f"expanding the formula visits more than {_MAX_OPERATIONS:,} terms, which is the "
                "limit. Remove repeated parts."
            )

    def _add_terms(self, terms: _Terms, others: _Terms) -> _Terms:
        """Extend `terms` in place."""
        self._count_operations(len(others))
        for key, factors in others.items():
            terms.setdefault(key, factors)
        return _validate_count(terms)

    def _multiply_terms(self, left: _Terms, right: _Terms) -> _Terms:
        products: _Terms = {}
        for left_key, left_factors in left.items():
            self._count_operations(len(right))
            for right_key, right_factors in right.items():
                if (key := left_key | right_key) not in products:
                    self._count_operations(len(left_factors))
                    products[key] = tuple(dict.fromkeys(left_factors + right_factors))
            _validate_count(products)
        return products

    def _raise_terms(self, terms: _Terms, power: Symbol, is_dot: bool) -> _Terms:
        if len(terms) == 1 and not is_dot and isinstance(power, str) and power[-1:].isdecimal():
            name = ":".join(self._names[index] for index in next(iter(terms.values())))
            raise InputError(
                f"in a formula, {name}^{power} crosses {name} with itself and adds nothing. "
                f"For the power, write I({name}^{power})."
            )
        if not (terms and isinstance(power, str) and power.isdecimal() and float(power) >= 1):
            raise SyntaxError(power)
        result = terms
        for _ in range(int(min(float(power), len(terms))) - 1):
            count, result = len(result), self._multiply_terms(result, terms)
            if len(result) == count:
                break
        return result


def _merge_terms(terms: _Terms) -> _Terms:
    """Return the one interaction of all the factors in `terms`."""
    factors = dict.fromkeys(index for term in terms.values() for index in term)
    return {reduce(or_, terms): tuple(factors)}


def _validate_count(terms: _Terms) -> _Terms:
    if len(terms) > 2 * checks.MAX_TERMS:  # a later "-" may remove some
        raise InputError(
            f"the formula has more than {checks.MAX_TERMS:,} terms, which is the limit."
        )
    return terms
