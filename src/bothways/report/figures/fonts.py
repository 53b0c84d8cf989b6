"""Fallback fonts for labels in scripts that the figure's font lacks."""

from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text


def add_fallback_fonts(figure: Figure) -> str:
    """Add installed fonts to each text that needs them. Return the characters that none has."""
    unavailable: set[str] = set()
    for text in figure.findobj(Text):
        if (label := text.get_text()).isascii():
            continue
        font = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
        absent = {
            char for char in label if char.isprintable() and not font.get_char_index(ord(char))
        }
        families = {char: _find_family(char) for char in sorted(absent)}
        unavailable |= {char for char, family in families.items() if family is None}
        if fallbacks := list(filter(None, families.values())):
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *fallbacks])))
    return "".join(sorted(unavailable))


@cache
def _find_family(character: str) -> str | None:
    """Return the first regular font, by name, that has a glyph for `character`."""
    for entry in sorted(font_manager.fontManager.ttflist, key=lambda entry: entry.name):
        # Last Resort has a box for every character.
        is_regular = (entry.style, entry.weight) == ("normal", 400)
        if is_regular and "lastresort" not in entry.name.replace(" ", "").lower():
            with suppress(OSError, RuntimeError):  # a font that was removed, or is damaged
                if font_manager.get_font(entry.fname).get_char_index(ord(character)):
                    return entry.name
    return None
