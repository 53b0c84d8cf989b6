"""The expression parser of formulas, claims and statistics. It builds trees and runs no code.

The grammar is R's, with Python's spellings added. The trees consist of `ast` nodes. An operator
that only R has, such as %in%, is a call of the function of that name, as it is in R.
"""

import ast
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

STRING = r"""'[^']*'|"[^"]*\""""
NAME = r"`[^`]+`|(?:[^\W\d]|\.(?=[^\W\d]))[\w.]*"
NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"

MAX_DEPTH = 60  # of brackets and right operands
R_OPERATORS = ("%in%", "%%", "%/%", ":", "!", "~")

_FORMULA_TOKEN = (
    rf"(?P<literal>{STRING}|{NUMBER}L?)|(?:(?:base|stats|splines|dplyr)::)?(?P<name>{NAME})"
    r"|%(?:in|[/*ox])?%|\*\*|//|&&|\|>|[<>=!]=|\S"
)
_CLAIM_TOKEN = (
    rf"(?P<relation>[<>!]=|[<>≥≤≠]|differs from)|(?P<number>{NUMBER}%?)|\*\*|[-−+*/()^]"
    r"|(?P<name>(?:exp|log|sqrt|expit|plogis|abs)(?= ?\())|(?P<unknown>[^\s<>!=+*/-]+|\S)"
)
_PYTHON_OPERATORS = {"^": "**", "−": "-", "≥": ">=", "≤": "<=", "≠": "!=", "differs from": "!="}
_EQUIVALENT_SPELLINGS = {"**": r"(?:\*\*|\^)", "'": "['\"]"}
# The precedence of each operator, and its node type unless it is one of `R_OPERATORS`.
_PREFIX_OPERATORS: dict[str, tuple[int, Any]] = {
    "!": (3, None), "+": (9, ast.UAdd), "-": (9, ast.USub), "~": (9, ast.Invert),
}  # fmt: skip
_INFIX_OPERATORS: dict[str, tuple[int, Any]] = {
    "~": (0, None), "|": (1, ast.BitOr), "&": (2, ast.BitAnd),
    "==": (4, ast.Eq), "!=": (4, ast.NotEq), "<": (4, ast.Lt), "<=": (4, ast.LtE),
    ">": (4, ast.Gt), ">=": (4, ast.GtE),
    "+": (5, ast.Add), "-": (5, ast.Sub),
    "*": (6, ast.Mult), "/": (6, ast.Div), "%": (6, ast.Mod), "//": (6, ast.FloorDiv),
    "%in%": (7, None), "%%": (7, None), "%/%": (7, None), ":": (8, None), "**": (10, ast.Pow),
}  # fmt: skip


class Token(NamedTuple):
    """`span` indexes the source.

    `kind` is "name", "literal" or None, and in a claim also "number", "relation" or "unknown".
    """

    kind: str | None
    text: str
    span: tuple[int, int]


def build_name_pattern(name: str) -> str:
    """Return a regex for `name` that ignores spaces, backticks, the quote style and ^ for **."""
    parts = re.findall(r"\*\*|\w+|\S", name)
    body = r"\s*".join(_EQUIVALENT_SPELLINGS.get(part) or re.escape(part) for part in parts)
    return rf"`{body}`|{body}(?![\w\[(])"


def tokenize_expression(source: str, known_names: Sequence[str] = ()) -> list[Token]:
    """Split `source` into tokens, with operators in Python's spelling.

    Without `known_names`, any identifier or text in backticks is a name. With them, the notation
    is that of claims: each known name is one token whatever characters it contains, a number may
    end in %, and words other than a few functions' names are "unknown".

    >>> [token.text for token in tokenize_expression("rx[T.Obs] ≥ 5%", ["rx[T.Obs]"])]
    ['rx[T.Obs]', '>=', '5%']
    """
    longest_first = sorted(known_names, key=len, reverse=True)
    groups = {f"known{index}": name for index, name in enumerate(longest_first)}
    patterns = [f"(?P<{group}>{build_name_pattern(name)})" for group, name in groups.items()]
    return [
        Token("name", groups[match.lastgroup], match.span())
        if match.lastgroup in groups
        else Token(match.lastgroup, _PYTHON_OPERATORS.get(text, text), match.span())
        for match in re.finditer(
            "|".join([*patterns, _CLAIM_TOKEN]) if groups else _FORMULA_TOKEN, source
        )
        for text in [match[match.lastgroup or 0]]
    ]


def parse_tokens(tokens: Sequence[Token]) -> ast.expr | None:
    """Return the syntax tree of `tokens`, or None if they are not one valid expression.

    `ast.Name.id` is the name's own text, which need not be a Python identifier. A known name
    directly after a number is multiplied by it.

    >>> ast.unparse(parse_tokens(tokenize_expression("2 a:b > 5%", ["a", "a:b"])))
    '2.0 * a:b > 0.05'
    """
    parser = _Parser(tokens)
    try:
        tree = parser.parse_expression()
        parser.expect_operator("")
    except SyntaxError:
        return None
    return tree


class _Parser:
    """A precedence-climbing parser. Its methods raise SyntaxError for invalid input."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self._stack = [Token(None, "", (0, 0)), *reversed(tokens)]  # "" marks the end
        self._depth = 0

    def _peek_operator(self, offset: int = 0) -> str | None:
        token = self._stack[-1 - offset]
        return token.text if token.kind in (None, "relation") else None

    def _accept_operator(self, text: str) -> bool:
        return self._peek_operator() == text and bool(self._stack.pop())

    def expect_operator(self, text: str) -> None:
        if not self._accept_operator(text):
            raise SyntaxError(text)

    def parse_expression(self, min_precedence: int = 1) -> ast.expr:
        self._depth += 1
        if self._depth > MAX_DEPTH or self._peek_operator() == "":
            raise SyntaxError
        tree, has_comparison = self._parse_operand(), False
        while (text := self._peek_operator()) in _INFIX_OPERATORS:
            precedence, node_type = _INFIX_OPERATORS[text]
            if precedence < min_precedence:
                break
            self._stack.pop()
            right = self.parse_expression(precedence + (text != "**"))
            if node_type is None:
                tree = ast.Call(ast.Name(text), [tree, right], [])
            elif not issubclass(node_type, ast.cmpop):
                tree = ast.BinOp(tree, node_type(), right)
            elif has_comparison:  # R has no chained comparisons
                raise SyntaxError(text)
            else:
                tree, has_comparison = ast.Compare(tree, [node_type()], [right]), True
        self._depth -= 1
        return tree

    def _parse_operand(self) -> ast.expr:
        kind, text, span = self._stack.pop()
        if kind == "name":
            if not self._accept_operator("("):
                return ast.Name(text)
            call = ast.Call(ast.Name(text), *self._parse_items(")"))
            if text == "scale" and [token.text for token in self._stack[:-5:-1]] == [*"[,1]"]:
                del self._stack[-4:]  # R's scale() returns a matrix, and this selects its column
            return call
        if kind == "literal":
            return ast.Constant(_parse_literal(text))
        if kind == "number":
            if self._stack[-1].kind == "name":
                self._stack.append(Token(None, "*", span))
            return ast.Constant(float(text.rstrip("%")) / (100 if "%" in text else 1))
        if text in _PREFIX_OPERATORS:
            precedence, node_type = _PREFIX_OPERATORS[text]
            operand = self.parse_expression(precedence)
            if node_type is None:
                return ast.Call(ast.Name(text), [operand], [])
            return ast.UnaryOp(node_type(), operand)
        if text in ("(", "["):
            items, keywords = self._parse_items(")" if text == "(" else "]")
            if items and not keywords:
                if text == "[":
                    return ast.List(items)
                return items[0] if len(items) == 1 else ast.Tuple(items)
        raise SyntaxError(text)

    def _parse_items(self, closing: str) -> tuple[list[ast.expr], list[ast.keyword]]:
        """Parse arguments up to `closing`. As in R, a positional one may follow a named one."""
        items, keywords = [], []
        while not self._accept_operator(closing):
            if self._stack[-1].kind == "name" and self._peek_operator(1) == "=":
                name, _ = self._stack.pop(), self._stack.pop()
                keywords.append(ast.keyword(name.text, self.parse_expression()))
            else:
                items.append(self.parse_expression(0))
            if self._peek_operator() != closing:
                self.expect_operator(",")
        return items, keywords


def _parse_literal(text: str) -> str | int | float:
    if text[0] in "'\"":
        return text[1:-1].replace("\\\\", "\\")
    text = text.removesuffix("L")
    return int(text) if text.isdecimal() and len(text) < 100 else float(text)


def format_tree(tree: ast.expr) -> str:
    """Return the canonical source of `tree`.

    >>> format_tree(parse_tokens(tokenize_expression("!k%in%1:2 & (k%%2)^2>0")))
    '!(k %in% 1:2) & ((k %% 2) ** 2 > 0)'
    """
    return ast.unparse(_replace_r_operators(tree, 0))


def _replace_r_operators(node: Any, min_precedence: int) -> Any:
    """Copy `node`, with each call of an R operator replaced by a name that holds its source."""
    match node:
        case ast.Call(ast.Name("!"), [operand]):
            precedence, text = _PREFIX_OPERATORS["!"][0], f"!{_format_operand(operand, 9)}"
        case ast.Call(ast.Name(name), [left, right]) if name in R_OPERATORS:
            precedence = _INFIX_OPERATORS[name][0]
            operands = (_format_operand(each, precedence + 1) for each in (left, right))
            text = (name if name == ":" else f" {name} ").join(operands)
        case list():
            return [_replace_r_operators(item, min_precedence) for item in node]
        case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.Call() | ast.keyword() | ast.List():
            fields = dict(ast.iter_fields(node))
            precedence = _get_precedence(node)
            return type(node)(**{k: _replace_r_operators(v, precedence) for k, v in fields.items()})
        case ast.Tuple(items):
            return ast.Tuple(_replace_r_operators(items, 0))
        case _:
            return node
    return ast.Name(f"({text})" if precedence < min_precedence else text)


def _get_precedence(node: ast.AST) -> int:
    """Return the precedence of the node's Python operator, or 0 if it has none."""
    operator = node.ops[0] if isinstance(node, ast.Compare) else getattr(node, "op", False)
    entries = (*_PREFIX_OPERATORS.values(), *_INFIX_OPERATORS.values())
    return next((precedence for precedence, each in entries if each is type(operator)), 0)


def _format_operand(node: ast.expr, min_precedence: int) -> str:
    text = ast.unparse(_replace_r_operators(node, min_precedence))
    return f"({text})" if 0 < _get_precedence(node) < min_precedence else text
