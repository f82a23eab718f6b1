"""Text in a picture."""

from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont


@cache
def _font(size: int, bold: bool) -> ImageFont.FreeTypeFont:
    """matplotlib's, as Pillow's own has only the Latin alphabet. It is found with no import, which a node is spared."""
    matplotlib = find_spec("matplotlib")
    assert matplotlib and matplotlib.origin
    path = Path(matplotlib.origin).parent / f"mpl-data/fonts/ttf/DejaVuSans{'-Bold' * bold}.ttf"
    if not path.exists():  # Debian's package keeps its data elsewhere.
        from matplotlib import get_data_path

        path = Path(get_data_path(), "fonts", "ttf", path.name)
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


@lru_cache(maxsize=512)
def lettering(text: str, size: int, bold: bool = False) -> Image.Image:
    """One line as a mask. Setting type is slow and holds the GIL, and most of a picture's text is the last one's."""
    font, text = _font(size, bold), " ".join(text.split())
    mask = Image.new("L", (int(font.getlength(text)) + 1, round(1.25 * size)))
    ImageDraw.Draw(mask).text((0, 0), text, 255, font)
    return mask


def write(
    image: Image.Image, x: float, y: float, text: str, size: int = 14, colour: str = "white", bold: bool = False
) -> int:
    """From its top left corner. Returns where it ends."""
    mask = lettering(text, size, bold)
    image.paste(colour, (round(x), round(y)), mask)
    return round(x) + mask.width


def shortened(text: str, size: int, width: int) -> str:
    shown = text = text[:width]  # No letter is under a pixel wide.
    while (wide := lettering(shown, size).width) > width:
        text = text[: min(len(text) - 1, len(text) * width // wide)]
        shown = text + "…"
    return shown


def paragraph(image: Image.Image, x: int, y: int, text: str, size: int, width: int, lines: int) -> None:
    """Wrapped to `width`, and cut short after so many lines."""
    left, space = x, round(0.3 * size)
    for word in text.split():
        word = shortened(word, size, width - 2 * size)
        if x + lettering(word, size).width > left + width - size:
            if (lines := lines - 1) == 0:
                write(image, x, y, "…", size)
                return
            x, y = left, y + round(1.25 * size)
        x = write(image, x, y, word, size) + space
