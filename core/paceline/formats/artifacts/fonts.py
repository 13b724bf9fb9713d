"""Finds fonts on this machine for the letters that matplotlib's own lacks, such as Chinese, Japanese and Korean."""

from contextlib import suppress
from functools import cache

from matplotlib.figure import Figure as Canvas
from matplotlib.font_manager import FontProperties, findfont, findSystemFonts, fontManager, get_font
from matplotlib.text import Text


def choose_fonts(canvas: Canvas) -> bool:
    """Give its texts further fonts to fall back on, and say whether they now have every letter."""
    cells = (cell.get_text() for axes in canvas.axes for table in axes.tables for cell in table.get_celld().values())
    texts = [*canvas.findobj(Text), *cells]
    own = get_font(findfont(FontProperties()))
    missing = {ord(each) for text in texts for each in text.get_text() if each != "\n"} - own.get_charmap().keys()
    for family, letters in _installed().items() if missing else ():
        if not missing.isdisjoint(letters):
            missing -= letters
            for text in texts:
                text.set_fontfamily([*text.get_fontfamily(), family])
    return not missing


@cache
def _installed() -> dict[str, frozenset[int]]:
    """The letters of each family, the fullest first. matplotlib's list lacks fonts that came after its first run."""
    found: dict[str, frozenset[int]] = {}
    for path in sorted(findSystemFonts()):
        with suppress(RuntimeError, OSError):  # a broken font, or one of bitmaps
            fontManager.addfont(path)
            if (font := get_font(path)).family_name not in found:
                found[font.family_name] = frozenset(font.get_charmap())
    return dict(sorted(found.items(), key=lambda each: -len(each[1])))
