"""Class names in pictures: in an installed font that has their letters, or else as numbers with a key."""

import functools
import logging
import string
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from fastdet.engine.files import replacing

KEY_FILE = "class_numbers.txt"
_UPRIGHT_STYLES = ("Regular", "Book", "Normal", "Roman", "Medium", "W3")


def legible_names(names: Sequence[str], folder: Path) -> list[str]:
    """Give what to draw for each class. The key to any numbers is written into the folder."""
    plain = [_on_one_line(name) for name in names]
    numbered = {label: name for label, name in enumerate(plain) if not name.isascii() and font_for(name) is None}
    key = folder / KEY_FILE
    if numbered:
        lines = [f"#{label} {name}" for label, name in numbered.items()]
        with replacing(key) as draft:
            draft.write_text("".join(f"{line}\n" for line in lines), "utf-8")
        _say_once(key, len(lines), ", ".join(lines[:5]))
    else:
        key.unlink(missing_ok=True)  # of an earlier run
    return [f"#{label}" if label in numbered else name for label, name in enumerate(plain)]


def font_for(text: str) -> str | None:
    """Give the file of a font with every letter, and with the digits of a score."""
    return _font_with(frozenset(text + string.digits + ". "))


def _on_one_line(name: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in unicodedata.normalize("NFC", name))


@functools.cache
def _say_once(key: Path, count: int, examples: str) -> None:
    logging.getLogger("fastdet").warning(
        "no installed font can draw %d class names, so pictures show numbers, such as %.200s; %s has the key",
        count,
        examples,
        key,
    )


@functools.lru_cache(maxsize=4096)
def _font_with(letters: frozenset[str]) -> str | None:
    if any(map(_needs_shaping, letters)):
        return None
    codes = set(map(ord, letters))
    return next((file for file in _font_files() if codes <= _codes_in(file)), None)


def _needs_shaping(letter: str) -> bool:
    """Only some builds of Pillow and matplotlib join and reorder letters, as Arabic and Hindi need."""
    return unicodedata.bidirectional(letter) in ("R", "AL") or unicodedata.category(letter).startswith("M")


@functools.cache
def _font_files() -> list[str]:
    """Not matplotlib's stored list, which lacks a font that was installed since."""
    from matplotlib import font_manager, get_data_path  # matplotlib is slow to import

    installed = sorted(font_manager.findSystemFonts(), key=lambda file: ("sans" not in file.lower(), file))
    return [str(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")), *installed]


@functools.cache
def _codes_in(file: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(file)
    except (OSError, RuntimeError):  # a damaged font is no reason to stop
        return frozenset()
    has_only_placeholders = "lastresort" in font.family_name.lower().replace(" ", "")
    is_usable = font.scalable and font.style_name in _UPRIGHT_STYLES and not has_only_placeholders
    return frozenset(font.get_charmap() if is_usable else ())
