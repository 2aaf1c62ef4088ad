"""Users' names in a picture: as plain text, wrapped, and in whichever installed fonts have their letters."""

from matplotlib import font_manager
from rich.cells import cell_len, chop_cells

_OWN_FONT = "DejaVu Sans"  # comes with matplotlib


def wrapped(text: str, width: int, most_lines: int) -> list[str]:
    """Lines of `width` Latin letters, where a Chinese one counts as two. A text that is too long ends in "…"."""
    words = "".join(letter if letter.isprintable() or letter in "\u200c\u200d" else " " for letter in text).split()
    lines: list[str] = []
    for piece in (piece for word in words for piece in chop_cells(word, width)):
        if lines and cell_len(f"{lines[-1]} {piece}") <= width:
            lines[-1] += f" {piece}"
        else:
            lines.append(piece)
    return lines if len(lines) <= most_lines else [*lines[: most_lines - 1], f"{lines[most_lines - 1]}…"]


def fonts_for(text: str) -> tuple[list[str], set[str]]:
    """Font families to try in turn, and the letters that no installed font has."""
    families, missing = [], {letter for letter in text if letter.isprintable()}
    regular = {font.name for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400)}
    # Last Resort has a box for every letter.
    for family in [_OWN_FONT, *sorted(name for name in regular if not name.startswith("Last Resort"))]:
        try:
            font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        except (OSError, RuntimeError):  # removed since matplotlib listed it, or of a kind that it cannot draw
            continue
        if found := {letter for letter in missing if font.get_char_index(ord(letter))}:
            families.append(family)
            missing -= found
        if not missing:
            break
    return families, missing
