"""Escape text for LaTeX, and lay out a `tabular`. The output needs no LaTeX package."""

# ruff: noqa: RUF001

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby

_MATH_COMMANDS = {
    "αβγδεζηθικλμν": "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu",
    "ξπρςστυφχψω": "xi pi rho varsigma sigma tau upsilon varphi chi psi omega",
    "ΓΔΘΛΞΠΣΥΦΨΩ": "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega",
    "ϵϑϕϱµℓ∆": "epsilon vartheta phi varrho mu ell Delta",
    "≤≥≠≈∼∝±×·": "leq geq neq approx sim propto pm times cdot",
    "∞√∑∈∂→←⊥": "infty surd Sigma in partial to gets perp",
}
_MATH_SYMBOLS = {
    **{
        character: f"\\{name}"
        for characters, names in _MATH_COMMANDS.items()
        for character, name in zip(characters, names.split(), strict=True)
    },
    # TeX has no command for a Greek letter with the shape of a Latin one.
    **{greek: rf"\mathrm{{{latin}}}" for greek, latin in zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo")},
    **{character: f"^{{{plain}}}" for character, plain in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ", "0123456789+-n")},
    **{character: f"_{{{plain}}}" for character, plain in zip("₀₁₂₃₄₅₆₇₈₉₊₋ᵢⱼ", "0123456789+-ij")},
    "−": "-",
    "′": "'",
}
_MATH_ACCENTS = {
    "\u0301": "acute",
    "\u0302": "hat",
    "\u0303": "tilde",
    "\u0304": "bar",
    "\u0305": "bar",
    "\u0307": "dot",
}
_TEXT_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # else parsed as options of \\
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",  # the default text font has no straight double quote
    "‘": "{`}",
    "’": "{'}",
    "“": "{``}",
    "”": "{''}",
}
# The characters beyond ASCII that pdfLaTeX typesets in its default font encoding.
_SUPPORTED_PATTERN = re.compile("(?![«»ÐÞðþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲųſ])[\xa0-ſ–—…†‡•‰€]")
_NUMBER_PATTERN = re.compile(r"-?(\d[\d.e+-]*|inf)( \([^()]*\))?( \[\d+\])?")


def _escape_character(match: re.Match[str]) -> str:
    """Escape one character and its combining marks."""
    character, marks = match[0][0], match[0][1:]
    is_symbol = character in _MATH_SYMBOLS or (
        marks and character.isascii() and character.isalpha()
    )
    if is_symbol and all(mark in _MATH_ACCENTS for mark in marks):
        symbol = _MATH_SYMBOLS.get(character, character)
        for mark in marks:
            symbol = rf"\{_MATH_ACCENTS[mark]}{{{symbol}}}"
        return f"${symbol}$"
    if not marks and character in _TEXT_ESCAPES:
        return _TEXT_ESCAPES[character]
    if not marks and (character.isascii() or _SUPPORTED_PATTERN.match(character)):
        return character
    # XeLaTeX and LuaLaTeX define \Umathchar. pdfLaTeX would stop, so it prints the code points.
    code_points = " ".join(f"U+{ord(item):04X}" for item in match[0])
    literal = _TEXT_ESCAPES.get(character, character) + marks
    return rf"{{\ifdefined\Umathchar{{}}{literal}\else[{code_points}]\fi}}"


def escape_latex(text: str) -> str:
    r"""Return LaTeX source that typesets `text` literally.

    >>> print(escape_latex("σ² = 5%"), escape_latex("-0.25 (0.01)"))
    $\sigma$$^{2}$ = 5\% $-$0.25 (0.01)
    """
    composed = unicodedata.normalize("NFC", text)
    escaped = re.sub(r"(?s).[\u0300-\u036f]*", _escape_character, composed)
    if _NUMBER_PATTERN.fullmatch(text):
        return re.sub(r"(?<!\()-", "$-$", escaped).replace("inf", r"$\infty$")
    return escaped.replace("--", "-{}-").replace("--", "-{}-")  # twice, for overlapping pairs


def format_tabular(
    header_rows: Sequence[Sequence[str]],
    rows: Sequence[Sequence[str]],
    alignments: str,
    booktabs: bool = False,
) -> str:
    """Lay out escaped cells. Above the last header row, equal neighbours span their columns."""
    top, middle, bottom = (
        (r"\toprule", r"\midrule", r"\bottomrule") if booktabs else [r"\hline"] * 3
    )

    def format_row(cells: Sequence[str]) -> str:
        return f"{' & '.join(cells)} \\\\"

    lines = [top]
    for depth in range(1, len(header_rows)):
        cells, rules, stop = [], [], 0
        for (*_, label), members in groupby(zip(*header_rows[:depth])):
            start, stop = stop, stop + len(list(members))
            cells.append(rf"\multicolumn{{{stop - start}}}{{c}}{{{label}}}")
            rules += [rf"\cmidrule(lr){{{start + 1}-{stop}}}"] if label and booktabs else []
        lines.append(format_row(cells) + "".join(rules))
    body = "\n".join([*lines, format_row(header_rows[-1]), middle, *map(format_row, rows), bottom])
    return f"\\begin{{tabular}}{{{alignments}}}\n{body}\n\\end{{tabular}}\n"
