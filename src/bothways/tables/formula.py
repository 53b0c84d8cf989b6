"""A formula's response, terms, offsets and grouping factors."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from bothways.core import checks
from bothways.core.errors import InputError
from bothways.tables.expressions import Expression
from bothways.tables.parsing import MAX_DEPTH, Token, tokenize_expression
from bothways.tables.term_algebra import Symbol, expand_symbols

type Term = tuple[Expression, ...]  # the factors of an interaction; () is the intercept

_FORMULA_OPERATORS = ("+", "-", "*", "/", ":", "**", "%in%", "~", "|", ",", ".")
# Parentheses that hold one of these are an expression, as they are in R.
_VALUE_OPERATORS = ("<", "<=", ">", ">=", "==", "!=", "!", "&", "%%", "%/%")
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_QUOTED_TEXT = r"`[^`]*`|\"[^\"]*\"|'[^']*'"
# A second ~ after a bar, as in fixest, or inside brackets, as in linearmodels.
_BRACKETED_INSTRUMENTS = re.compile(r"\[[^~\[\]]*~")  # as in y ~ [x ~ z]
_INSTRUMENTS_MESSAGE = "instrumental variables are out of scope: use pyfixest."
_MAX_LENGTH = 100_000


class _Part(NamedTuple):
    """The source of one complete expression, or else of a formula operator or a number."""

    source: str
    is_expression: bool = False


class Formula:
    """A parsed formula.

    `response` has one expression, or two if `allows_counts` allows counts. `count_type` then says
    whether the second is "failures" or "trials"; otherwise it is None. `offsets` are the arguments
    of offset(), `absorbed` the terms after "|", and `random_group` the g of (1 | g), or ().
    A name such as T or pi is a constant unless it is among `column_names`.
    """

    def __init__(self, text: str, allows_counts: bool, column_names: Collection[str] = ()) -> None:
        if not isinstance(text, str) or len(text) > _MAX_LENGTH:
            raise InputError(
                'the formula comes first, and is a string such as "y ~ x" of at most '
                f"{_MAX_LENGTH:,} characters."
            )
        self.text = " ".join(text.split())
        self._source, self._allows_counts = text, allows_counts
        if _BRACKETED_INSTRUMENTS.search(re.sub(_QUOTED_TEXT, "", text)):
            raise InputError(_INSTRUMENTS_MESSAGE)
        parts, tilde = _split_formula(text), _Part("~")
        if parts.count(tilde) > 1 and {_Part("|"), _Part("(")} & set(parts):
            raise InputError(_INSTRUMENTS_MESSAGE)
        if parts and re.match(r"Surv\s*\(", parts[0].source):
            raise InputError("survival models are out of scope: use lifelines.")
        if parts.count(tilde) != 1 or tilde in (parts[0], parts[-1]):
            raise InputError(
                f'the formula "{text}" needs one ~ between a response and terms, as in "y ~ x".'
            )
        self.count_type, sources = _split_response(parts[: parts.index(tilde)], allows_counts)
        right_side, random_group = _extract_random_intercept(parts[parts.index(tilde) + 1 :])
        right_side, absorbed = _extract_absorbed_factors(right_side)
        right_side, offsets = _extract_offsets(right_side)
        parse_source = partial(Expression.from_source, column_names=column_names)
        self.response, self.offsets = [*map(parse_source, sources)], [*map(parse_source, offsets)]
        self.random_group: Term = tuple(map(parse_source, random_group))
        self.absorbed: list[Term] = [tuple(map(parse_source, term)) for term in absorbed]
        self._right_side: list[Expression | str] = [
            parse_source(source) if is_expression else source
            for source, is_expression in _join_comparison(right_side)
        ]

    @property
    def constant_names(self) -> set[str]:
        """The names, such as T or pi, that a column of the same name would replace."""
        return set[str]().union(*(expression.constant_names for expression in self.expressions))

    def resolve_constants(self, column_names: Collection[str]) -> Formula:
        """Return the formula as it reads on data with `column_names`."""
        names = self.constant_names.intersection(column_names)
        return Formula(self._source, self._allows_counts, names) if names else self

    @property
    def grouping_factors(self) -> list[Expression]:
        """The expressions in the absorbed factors and in the random intercept's group."""
        return [factor for term in (*self.absorbed, self.random_group) for factor in term]

    @property
    def expressions(self) -> list[Expression]:
        parts = (*self.response, *self._right_side, *self.offsets, *self.grouping_factors)
        return [part for part in parts if isinstance(part, Expression)]

    @property
    def columns(self) -> list[str]:
        """The columns that are named explicitly, not through "."."""
        return list(dict.fromkeys(name for part in self.expressions for name in part.columns))

    @property
    def has_dot(self) -> bool:
        return "." in self._right_side

    def expand_terms(self, dot_columns: Sequence[str]) -> list[Term]:
        """Return the terms in R's order, with `dot_columns` substituted for "."."""
        if self.has_dot and not dot_columns:
            raise InputError('the data have no other column for "." in the formula to stand for.')
        registry: dict[str, tuple[int, Expression]] = {}

        def assign_index(expression: Expression) -> int:
            return registry.setdefault(expression.text, (len(registry), expression))[0]

        dot = tuple(assign_index(Expression.from_column(name)) for name in dot_columns)
        symbols: list[Symbol] = [
            assign_index(part) if isinstance(part, Expression) else dot if part == "." else part
            for part in self._right_side
        ]
        if (terms := expand_symbols(symbols, list(registry))) is None:
            raise InputError(
                f'the formula "{self.text}" is not valid. Join terms with + - * : or /, put names '
                "with spaces in backticks, and put arithmetic in I(), as in I(2 * x)."
            )
        checks.validate_integer("the number of terms", len(terms), 0, checks.MAX_TERMS)
        expressions = [expression for _, expression in registry.values()]
        return [tuple(expressions[index] for index in term) for term in terms]


def _split_formula(text: str) -> list[_Part]:
    """Split `text` at formula operators. A call, {...} or (x > 0) stays one part."""
    parts: list[_Part] = []
    brackets: list[tuple[str, int, int]] = []  # the closing bracket, offset and part index
    expression_depths, offset = set[int](), 0  # `offset` is that of the latest bracket's part
    for previous, token in pairwise([Token(None, "", (0, 0)), *tokenize_expression(text)]):
        operator, (start, stop) = None if token.kind else token.text, token.span
        if operator in _CLOSING_BRACKETS:
            is_index = operator == "[" and previous.text == ")" and parts[-1].is_expression
            is_call = is_index or (previous.kind == "name" and operator != "{")
            offset = offset if is_index else previous.span[0] if is_call else start
            brackets.append((_CLOSING_BRACKETS[operator], offset, len(parts) - is_call))
            checks.validate_integer("the depth of the brackets", len(brackets), 1, MAX_DEPTH)
            if is_call or operator != "(":
                expression_depths.add(len(brackets))
        elif operator in _CLOSING_BRACKETS.values():
            if not brackets or brackets[-1][0] != operator:
                raise InputError(f'the formula "{text}" has a "{operator}" that closes no bracket.')
            depth, (_, offset, index) = len(brackets), brackets.pop()
            if depth in expression_depths:
                expression_depths.remove(depth)
                source = text[offset + 1 : start] if operator == "}" else text[offset:stop]
                parts[index:] = [_Part("I" * (text[offset] == "(") + source, is_expression=True)]
                continue
        elif operator in _VALUE_OPERATORS:
            expression_depths.add(len(brackets))
        elif operator and operator not in _FORMULA_OPERATORS and not brackets:
            raise InputError(
                f"the formula cannot contain {operator!r} there. Name a column alone, in backticks "
                "if needed, as in `dose (mg)`, and put arithmetic in I(), as in I(x / 2)."
            )
        parts.append(_Part(token.text, is_expression=token.kind == "name"))
    if brackets:
        raise InputError(f'the formula "{text}" has a bracket that is never closed.')
    return parts


def _join_comparison(parts: list[_Part]) -> list[_Part]:
    """Make one part of !flag or k %% 2 as a summand, and of x > 5 as the whole right side."""
    sources = [part.source for part in parts]
    if set(sources).isdisjoint(_VALUE_OPERATORS):
        return parts
    summands = _split_summands(parts)
    for index, summand in enumerate(summands):
        sources = [part.source for part in summand]
        if operators := [source for source in sources if source in _VALUE_OPERATORS]:
            # In R, a + x > 5 is (a + x) > 5, and !flag + x is !(flag + x).
            is_last_negation = operators == ["!"] and index == len(summands) - 1
            is_whole = len(summands) == 1 or is_last_negation or {*operators} <= {"%%", "%/%"}
            if not (is_whole and set(sources).isdisjoint(_FORMULA_OPERATORS)):
                raise InputError(
                    f'the formula has "{operators[0]}" among its terms, and R would apply it to '
                    "several of them. Put the condition in I(), as in I(x > 2)."
                )
            summands[index] = [_Part(f"I({' '.join(sources)})", is_expression=True)]
    return _join_summands(summands)


def _split_response(parts: list[_Part], allows_counts: bool) -> tuple[str | None, list[str]]:
    """Return the count type and the response's sources. Counts follow R, statsmodels or brms."""
    sources = [part.source for part in parts]
    if len(parts) == 1 and (match := re.fullmatch(r"cbind\s*\((.*)\)", sources[0], re.DOTALL)):
        if not allows_counts:
            raise InputError(
                'cbind(events, failures) needs family="binomial". For several responses, fit one '
                "model for each."
            )
        arguments = _split_summands(_split_formula(match[1]), ",")
        if len(arguments) != 2:
            raise InputError("cbind takes two counts, as in cbind(events, failures).")
        return "failures", [" ".join(part.source for part in each) for each in arguments]
    if allows_counts and len(parts) == 3 and sources[1] in ("+", "/", "|"):
        count_type = "failures" if sources[1] == "+" else "trials"
        return count_type, [sources[0], re.sub(r"^trials\s*\(", "(", sources[2])]
    if "|" in sources and set(sources).isdisjoint(_VALUE_OPERATORS):
        raise InputError('events | trials(n) needs family="binomial".')
    return None, [" ".join(sources)]


def _split_summands(parts: list[_Part], separator: str = "+") -> list[list[_Part]]:
    """Split `parts` at each `separator` outside parentheses. "-" also starts a summand."""
    summands, depth = [list[_Part]()], 0
    for part in parts:
        depth += (part.source == "(") - (part.source == ")")
        if not depth and part.source in (separator, "-" if separator == "+" else None):
            summands.append([])
        if depth or part.source != separator:
            summands[-1].append(part)
    return summands


def _join_summands(summands: list[list[_Part]]) -> list[_Part]:
    """Invert `_split_summands`. Without summands, only the intercept remains."""
    parts = [
        part
        for summand in summands
        for part in (summand if summand[:1] == [_Part("-")] else [_Part("+"), *summand])
    ]
    return parts[parts[0].source == "+" :] if parts else [_Part("1")]


def _parse_grouping_term(parts: list[_Part], correction: str) -> list[str]:
    """Return the sources in `a`, `a:b` or `a^b`. `correction` ends the error for anything else."""
    is_valid = len(parts) % 2 and all(part.is_expression for part in parts[::2])
    if not (is_valid and all(part.source in (":", "**") for part in parts[1::2])):
        raise InputError(
            f'after "|", expected a column or a combination such as a:b, got '
            f'"{" ".join(part.source for part in parts)}". {correction}'
        )
    return [part.source for part in parts[::2]]


def _extract_random_intercept(parts: list[_Part]) -> tuple[list[_Part], list[str]]:
    """Remove a summand (1 | g), as in lme4, and return g."""
    summands, bar = _split_summands(parts), _Part("|")
    random = [
        each
        for each in summands
        if each[:1] == [_Part("(")] and each[-1].source == ")" and bar in each
    ]
    if not random:
        return parts, []
    if any(each[1:3] != [_Part("1"), bar] for each in random):
        raise InputError(
            "random slopes are out of scope: use lme4 or bambi. The supported random effect is "
            "one intercept, (1 | g)."
        )
    if len(random) > 1:
        raise InputError("several random intercepts are out of scope: use lme4 or bambi.")
    summands.remove(random[0])
    correction = "Nested or crossed random effects are out of scope: use lme4 or bambi."
    return _join_summands(summands), _parse_grouping_term(random[0][3:-1], correction)


def _extract_absorbed_factors(parts: list[_Part]) -> tuple[list[_Part], list[list[str]]]:
    """Remove "| a + b", as in fixest, and return its terms."""
    predictors, *sections = _split_summands(parts, "|")
    if len(sections) > 1 or _Part("|") in predictors or not predictors:
        raise InputError(
            'the formula takes one "|", between the terms and the absorbed factors, as in '
            '"y ~ x | a + b". It cannot be combined with a random intercept. Instrumental '
            "variables are out of scope: use pyfixest."
        )
    summands = _split_summands(sections[0]) if sections else []
    correction = "Join absorbed factors with +. Varying slopes are out of scope: use pyfixest."
    return predictors, [_parse_grouping_term(summand, correction) for summand in summands]


def _extract_offsets(parts: list[_Part]) -> tuple[list[_Part], list[str]]:
    """Remove each summand offset(...), and return the arguments."""
    summands, offsets = [], []
    for summand in _split_summands(parts):
        matches = [re.fullmatch(r"offset\s*\((.*)\)", part.source, re.DOTALL) for part in summand]
        if not any(matches):
            summands.append(summand)
        elif len(matches) == 1 and matches[0]:
            offsets.append(matches[0][1])
        else:
            raise InputError('offset() is added as a term of its own, as in "y ~ x + offset(z)".')
    return _join_summands(summands) if offsets else parts, offsets
