"""Rewrite the tables in methods.md from the catalogue. Run it after adding a method."""

import re
from pathlib import Path

from bothways.methods.catalogue import (
    BUILT_INS,
    describe_method,
    list_method_names,
)
from bothways.models.registry import MODELS

PAGE_PATH = Path(__file__).with_name("methods.md")


def format_model_row(model):
    primary, *defaults = model.default_methods
    optional = [name for name in list_method_names(model.kind) if name not in model.default_methods]
    cells = [", ".join(f"`{name}`" for name in names) for names in ([primary], defaults, optional)]
    return f"| {model.subject} | {' | '.join(cells)} |"


def format_method_tables():
    lines = ["| for | primary | other defaults | on request |", "|---|---|---|---|"]
    lines += map(format_model_row, MODELS.values())
    lines += ["", "## Definitions", "", "α is 1 − level.", ""]
    lines += ["| name | class | definition |", "|---|---|---|"]
    for name, method_class in sorted(BUILT_INS.items()):
        definition = describe_method(method_class())
        lines.append(f"| `{name}` | `{method_class.__name__}` | {definition} |")
    return "\n".join(lines) + "\n"


def render_page():
    text = PAGE_PATH.read_text(encoding="utf-8")
    return re.sub(
        r"(?s)(?<=<!-- catalogue -->\n).*(?=<!-- end -->)", lambda _: format_method_tables(), text
    )


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
