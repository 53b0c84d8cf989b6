"""Render document parts as HTML. Jinja escapes all text, and pages load no external resource."""

from base64 import b64encode
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from bothways.report.document import BulletList, Heading, Image, Paragraph, Part, Statement, Table
from bothways.report.text import escape_control_characters

# From Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = {"frequentist": "#0072B2", "bayesian": "#D55E00", "user": "#009E73"}
_PART_TYPES = {
    Heading: "heading",
    Paragraph: "paragraph",
    Statement: "statement",
    BulletList: "list",
    Table: "table",
    Image: "image",
}


def _estimate_width_em(table: Table) -> float:
    """Estimate the minimum width of `table` without word breaks, to scale its font on a phone."""
    columns = (" ".join(column).split() for column in zip(table.header, *table.rows))
    return round(sum(0.58 * max(map(len, words), default=0) + 0.7 for words in columns), 1)


_ENVIRONMENT = Environment(
    loader=PackageLoader("bothways.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=escape_control_characters,
)
_ENVIRONMENT.filters |= {
    "width_em": _estimate_width_em,
    "part_type": lambda part: _PART_TYPES[type(part)],
    "base64": lambda content: b64encode(content).decode(),
}


def render_fragment(parts: Sequence[Part]) -> str:
    """Render `parts` as a <div> with its own styles, for a notebook."""
    return _ENVIRONMENT.get_template("parts.html").render(parts=parts, colours=COLOURS)


def render_page(title: str, parts: Sequence[Part]) -> str:
    """Render `parts` as a complete HTML document."""
    return _ENVIRONMENT.get_template("page.html").render(title=title, parts=parts, colours=COLOURS)
