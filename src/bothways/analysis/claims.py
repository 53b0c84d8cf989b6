"""Parse claims such as "x > 0" or "exp(arm) < 0.8" into contrasts or functions, with bounds."""

import ast
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from bothways.analysis.claim_expressions import (
    TermFunction,
    compute_log_bound,
    compute_log_weights,
    compute_weights,
    estimate_terms,
    get_exponent,
    invert_monotone_function,
    isolate_exponential,
)
from bothways.core.data import Array
from bothways.core.errors import InputError, build_unknown_name_error, format_list
from bothways.models.base import Estimand
from bothways.models.batches import Batch, Regression, get_functional, get_reported_terms
from bothways.models.count_batches import CountBatch, get_term
from bothways.models.functionals import Scale
from bothways.models.observations import Observations
from bothways.models.registry import FAMILIES, GROUP_CONTRASTS, get_estimand
from bothways.tables.parsing import NUMBER, build_name_pattern, parse_tokens, tokenize_expression

_SIDE_BY_RELATION = {">=": 1, ">": 1, "<=": -1, "<": -1, "!=": 0}


@dataclass(frozen=True)
class Claim:
    """contrast·coefficients is above (`side` 1), below (−1) or on either side (0) of `null`.

    `is_exponentiated` is set if `text` is about exp(contrast·coefficients). `null` is then the
    logarithm of its bound. A range has `side` 1, and also lies below `upper`. With a `function`,
    the claim is about its value, and `contrast` only marks the terms that it uses.
    """

    text: str
    term: str
    contrast: Array
    null: float
    side: int
    is_exponentiated: bool = False
    upper: float = math.nan
    function: TermFunction | None = None

    @property
    def is_range(self) -> bool:
        return not math.isnan(self.upper)


class _Side(NamedTuple):
    text: str
    tree: ast.expr


@dataclass(frozen=True)
class _Operand:
    """A linear side of a relation: its source, and each term's weight and then the constant."""

    text: str
    weights: Array


def parse_claims(claims: Any, data: Batch, slopes: Sequence[str], alternative: str) -> list[Claim]:
    """Parse one or more strings. If `claims` is None, test each of `slopes` against no effect."""
    terms, estimand = get_reported_terms(data), get_estimand(data)
    if claims is None:
        side = {"greater": 1, "less": -1}.get(alternative, 0)
        relation = {1: ">", -1: "<", 0: "differs from"}[side]
        return [
            Claim(f"{term} {relation} {estimand.null:g}", term, contrast, estimand.null, side)
            for term, contrast in zip(terms, np.eye(len(terms)))
            if term in slopes and estimand.has_default_test
        ]
    texts = [claims] if isinstance(claims, str) or not np.iterable(claims) else list(claims)
    return [claim for text in texts for claim in _parse_claim(text, data)]


def _parse_claim(text: Any, data: Batch) -> list[Claim]:
    """Return one claim for a range, "a < x < b", and otherwise one for each relation."""
    terms, estimand, kind = get_reported_terms(data), get_estimand(data), data.kind
    example = f'such as "{terms[-1]} > {estimand.null if estimand.has_default_test else 0.1:g}"'
    if not isinstance(text, str):
        raise InputError(f"a claim is a string {example}, not {text!r}.")
    text = source = " ".join(text.split())
    model = GROUP_CONTRASTS.get(kind)
    if model and model.group_expression:
        source = re.sub(build_name_pattern(model.group_expression), terms[0], source)
    group_terms = model.group_terms if model else ()
    uses_groups = any(re.search(rf"{name}\b", source) for name in group_terms)
    names = group_terms if uses_groups else terms
    if get_functional(data) and len(terms) == 1 and re.search(r"\beffect\b", source):
        names = ("effect",)
    if isinstance(data, Observations):
        source, names = _resolve_statistic_names(source, data)
    tokens = tokenize_expression(source, names)
    for word in (token.text for token in tokens if token.kind == "unknown"):
        if word == "=":
            raise InputError(f'the claim "{text}" cannot be shown by an interval. Use <, > or !=.')
        word = word if "(" in word else word.rstrip(")")
        raise InputError(f'in the claim "{text}": {build_unknown_name_error("term", word, names)}')
    indices = [index for index, token in enumerate(tokens) if token.kind == "relation"]
    offsets = [0, *(offset for index in indices for offset in tokens[index].span), len(source)]
    sides = [
        _Side(source[start:stop], tree)
        for (i, j), start, stop in zip(
            pairwise([-1, *indices, len(tokens)]), offsets[::2], offsets[1::2]
        )
        if (tree := parse_tokens(tokens[i + 1 : j]))
    ]
    relations = [
        (source[slice(*tokens[i].span)], _SIDE_BY_RELATION[tokens[i].text]) for i in indices
    ]
    claims = []
    if len(sides) == len(relations) + 1:
        sides, relations = _expand_absolute_value(sides, relations)
        parser = _RelationParser(data, names, uses_groups)
        for (relation, side), (left, right) in zip(relations, pairwise(sides)):
            part = text if len(relations) == 1 else f"{left.text}{relation}{right.text}".strip()
            claims.append(parser.parse_relation(part, left, relation, right, side))
    if not claims or None in claims:
        operands = (
            "a term, or a monotone function of it, and a number in its range"
            if isinstance(data, CountBatch)
            else "smooth functions of terms and numbers"
        )
        raise InputError(
            f'the claim "{text}" is not understood. Compare {operands} with <, '
            f"> or !=, {example}. The terms are {format_list(names)}."
        )
    return _merge_range(text, [claim for claim in claims if claim])


def _resolve_statistic_names(source: str, data: Observations) -> tuple[str, tuple[str, ...]]:
    """Return `source` without aliases, and the terms. A level that is a number needs backticks."""
    for alias, term in data.term_aliases.items():
        source = re.sub(rf"\b{alias}\b", term.replace("\\", r"\\"), source)
    return source, tuple(f"`{x}`" if re.fullmatch(f"-?{NUMBER}%?", x) else x for x in data.terms)


def _expand_absolute_value(
    sides: list[_Side], relations: list[tuple[str, int]]
) -> tuple[list[_Side], list[tuple[str, int]]]:
    """Rewrite abs(x) < a as -a < x < a."""
    if len(relations) == 1 and relations[0][1]:
        smaller, larger = sides[:: -relations[0][1]]
        match smaller.tree:
            case ast.Call(ast.Name("abs"), [argument]):
                negated = _Side(f"-{larger.text.strip()}", ast.UnaryOp(ast.USub(), larger.tree))
                inner = _Side(smaller.text.strip().removeprefix("abs").strip()[1:-1], argument)
                return [negated, inner, larger], [("<", -1)] * 2
    return sides, relations


def _merge_range(text: str, claims: list[Claim]) -> list[Claim]:
    """Join a lower and an upper bound on the same quantity into one claim."""
    if len(claims) != 2:
        return claims
    first, second = claims
    if first.function is None and np.array_equal(first.contrast, -second.contrast):
        first = replace(second, null=0 - first.null, side=-first.side)
    is_same = first.term == second.term and first.is_exponentiated == second.is_exponentiated
    if not is_same or first.side * second.side != -1:
        return claims
    lower, upper = (first, second)[:: first.side]
    if not lower.null < upper.null:
        raise InputError(f'the range in the claim "{text}" is empty. Exchange its bounds.')
    return [replace(lower, text=text, upper=upper.null)]


@dataclass(frozen=True)
class _RelationParser:
    """`names` are the terms of `data` as the claim spells them, or those of its groups."""

    data: Batch
    names: Sequence[str]
    uses_groups: bool

    @np.errstate(over="ignore", invalid="ignore")  # `_build_claim` rejects an overflow
    def parse_relation(
        self, text: str, left: _Side, relation: str, right: _Side, side: int
    ) -> Claim | None:
        """Return the claim that `left` − `right` is on `side` of 0, or None if it is invalid."""
        data, trees = self.data, (left.tree, right.tree)
        terms, estimand = get_reported_terms(data), get_estimand(data)
        # Ratios are estimated as logarithms, so only a multiple of one of them is linear.
        is_ratio = (functional := get_functional(data)) and functional.scale != Scale()
        is_exponentiated = data.kind in FAMILIES and any(map(get_exponent, trees))
        compute = compute_log_weights if is_exponentiated else compute_weights
        first, second = (compute(text, tree, self.names) for tree in trees)
        if first is not None and second is not None:
            if not (count := np.count_nonzero((weights := first - second)[:-1])):
                return None
            if estimand.exp_names and not is_exponentiated:
                operands = _Operand(left.text, first), relation, _Operand(right.text, second)
                _reject_ambiguous_bound(*operands, *estimand.exp_names)
            if self.uses_groups:
                weights = _convert_group_weights(weights, data.kind, text)
            if is_exponentiated and not first[:-1].any():
                weights, side = -weights, -side
            if not (is_ratio and (count > 1 or is_exponentiated)):
                return _build_claim(text, weights, side, terms, estimand, is_exponentiated)
        if not isinstance(data, Regression):
            claim = self._parse_monotone_function(text, left, relation, right, side)
            if claim or not isinstance(data, Observations):
                return claim
            return self._parse_function(text, left, right, side)
        if not is_ratio and (isolated := isolate_exponential(text, trees, self.names)):
            weights, slope, constant = isolated
            weights[-1] -= compute_log_bound(text, -constant / slope)
            return _build_claim(text, weights, side * int(np.sign(slope)), terms, estimand, True)
        return self._parse_function(text, left, right, side)

    def _parse_monotone_function(
        self, text: str, left: _Side, relation: str, right: _Side, side: int
    ) -> Claim | None:
        """Move the function to the bound, so that each method keeps its own exact interval."""
        if _compute_constant(text, left) is not None:
            left, right, side = right, left, -side
        if (bound := _compute_constant(text, right)) is None:
            return None
        inverse = invert_monotone_function(text, left.tree, bound, self.names, self._is_positive)
        if inverse is None:
            return None
        tree, bound, direction = inverse
        left, right = _Side(left.text, tree), _Side(right.text, ast.Constant(bound))
        return self.parse_relation(text, left, relation, right, side * direction)

    def _is_positive(self, tree: ast.expr, *, at_estimates: bool) -> bool:
        if isinstance(data := self.data, Observations):
            function = TermFunction.from_tree("", tree, self.names) if at_estimates else None
            return function is not None and bool(
                function.compute_values(estimate_terms(data, function.indices)) > 0
            )
        weights = compute_weights("", tree, self.names)
        is_bounded = self.uses_groups or get_estimand(data).bounds[0] >= 0
        return is_bounded and weights is not None and bool((weights >= 0).all())

    def _parse_function(self, text: str, left: _Side, right: _Side, side: int) -> Claim | None:
        if _compute_constant(text, left) is not None:
            left, right, side = right, left, -side
        if (null := _compute_constant(text, right)) is None:
            difference = f"{left.text.strip()} - ({right.text.strip()})"
            left, null = _Side(difference, ast.BinOp(left.tree, ast.Sub(), right.tree)), 0.0
        if (function := TermFunction.from_tree(text, left.tree, self.names)) is None:
            return None
        contrast = np.isin(np.arange(len(self.names)), function.indices).astype(float)
        return Claim(text, left.text.strip(), contrast, null, side, function=function)


def _compute_constant(text: str, side: _Side) -> float | None:
    weights = compute_weights(text, side.tree, [])
    return None if weights is None else float(weights[0])


def _reject_ambiguous_bound(
    left: _Operand, relation: str, right: _Operand, level_name: str, ratio_name: str
) -> None:
    """Raise InputError if a log is compared with 1 or a percentage, which suggest a ratio."""
    is_reversed = right.weights[:-1].any()
    operand, bound = (right, left) if is_reversed else (left, right)
    if bound.weights[:-1].any():
        return
    expression, bound_text, value = operand.text.strip(), bound.text.strip("() "), bound.weights[-1]
    ratio = f"exp({expression})"
    if "%" in bound_text:
        spellings = [
            (ratio, f"{1 + value:g}", f"a change of {bound_text} in the {level_name}"),
            (expression, f"{value:g}", f"{value:g} in log {level_name}"),
            *([(ratio, f"{value:g}", f"the {ratio_name} {value:g}")] if value > 0 else []),
        ]
    elif value == 1:
        spellings = [
            (ratio, "1", f"the {ratio_name} 1"),
            (expression, "0", f"the same claim in log {level_name}"),
            (ratio, "exp(1)", f"a bound of 1 in log {level_name}"),
        ]
    else:
        return
    alternatives = ", or ".join(
        f'"{f" {relation} ".join(operands[:: -1 if is_reversed else 1])}" for {meaning}'
        for *operands, meaning in spellings
    )
    raise InputError(
        f'the claim "{left.text.strip()} {relation} {right.text.strip()}" is ambiguous, because '
        f"{expression} is in log {level_name}. Write {alternatives}."
    )


def _convert_group_weights(weights: Array, kind: str, text: str) -> Array:
    """Rewrite a·p1 + b·p2 + c as a multiple of the contrast plus a constant, with the same sign."""
    if converted := GROUP_CONTRASTS[kind].convert_group_weights(*weights):
        return np.array(converted)
    first, second = GROUP_CONTRASTS[kind].group_terms
    raise InputError(
        f'the claim "{text}" is not about the {get_term(kind)} alone. Write "{first} > {second} - '
        f'0.1" for a difference, or "{first} > 0.8 * {second}" for a ratio of the two.'
    )


def _build_claim(
    text: str,
    weights: Array,
    side: int,
    terms: Sequence[str],
    estimand: Estimand,
    is_exponentiated: bool,
) -> Claim:
    """Return the claim that the sum with `weights` is on `side` of 0.

    A single term is rescaled to weight 1, except inside exp(): exp(10 * x) is the ratio for 10
    units of x.
    """
    term_indices = np.flatnonzero(weights[:-1]).tolist()
    if len(term_indices) == 1 and not is_exponentiated:
        weight = weights[term_indices[0]]
        weights, side = weights / weight, side * int(np.sign(weight))
    if not np.isfinite(weights).all():
        raise InputError(f'the numbers in the claim "{text}" are too large. Rescale them.')
    null = float(0 - weights[-1])
    lower_bound, upper_bound = estimand.bounds
    is_term = len(term_indices) == 1 and not is_exponentiated
    if is_term and not lower_bound <= null <= upper_bound:
        raise InputError(
            f'the bound in the claim "{text}" is out of range: {terms[term_indices[0]]} lies '
            f"between {lower_bound:g} and {upper_bound:g}."
        )
    addends = [
        ("- " if weights[index] < 0 else "+ ")
        + ("" if abs(weights[index]) == 1 else f"{abs(weights[index]):g} * ")
        + terms[index]
        for index in sorted(term_indices, key=lambda index: weights[index] < 0)
    ]
    term = " ".join(addends).removeprefix("+ ")
    return Claim(text, term, weights[:-1] + 0.0, null, side, is_exponentiated)
