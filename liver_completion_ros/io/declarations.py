"""The unit and the frame that a table declares. Prose declares neither, and what is not known is refused."""

import re
from pathlib import Path

from liver_completion_ros.errors import InputError

_UNITS = {
    r"mm|millimet(er|re)s?": 1.0,
    r"cm|centimet(er|re)s?": 10.0,
    r"m|met(er|re)s?": 1000.0,
    r"[uµμ]m|microns?|micromet(er|re)s?": 0.001,
    r"in|inch(es)?": 25.4,
}
_OTHER_UNITS = r"[dkn]m|decimet(er|re)s?|ft|foot|feet|px|pix(els?)?|vox(els?)?|index"
_FRAME_KEY, _UNIT_KEY = r"(?:coord\w* ?_?)?(?:system|frame|space)|coord\w*|axes|orientation", r"(?:\w+[ _])?units?"
_ANATOMICAL = r"(?=.{0,2}[LR])(?=.{0,2}[AP])(?=.{0,2}[SI])[LRAPSI]{3}|IJK"


def mm_per(unit: str) -> float | None:
    return next((mm for pattern, mm in _UNITS.items() if re.fullmatch(pattern, unit, re.I)), None)


def is_unit(word: str) -> bool:
    return mm_per(word) is not None


def heading_words(cell: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", cell).lower())


class Declarations:
    def __init__(self, path: Path, is_ras_by_default: bool = False) -> None:
        self.path, self._default_frame = path, "RAS" if is_ras_by_default else "LPS"
        self._units: set[float] = set()
        self._frames: set[str] = set()
        self._mentioned_unit = self._mentioned_frame = ""

    @property
    def mm_per_unit(self) -> float | None:
        """None if no unit is declared."""
        if len(self._units) > 1:
            raise InputError(f"{self.path}: declares different units; keep one")
        if not self._units and self._mentioned_unit:
            raise InputError(
                f"{self.path}: it mentions {self._mentioned_unit!r}; if that is its unit, "
                f"head the columns `x ({self._mentioned_unit})` and so on, and if not, `x (mm)`"
            )
        return next(iter(self._units), None)

    @property
    def has_frame(self) -> bool:
        return self._default_frame == "RAS" or bool(self._frames)

    @property
    def is_ras(self) -> bool:
        if len(self._frames) > 1:
            raise InputError(f"{self.path}: declares both LPS and RAS; keep one")
        if not self._frames and self._mentioned_frame:
            raise InputError(
                f"{self.path}: it mentions {self._mentioned_frame}; say which frame the points are in "
                "with a first line `# CoordinateSystem = RAS` or `# CoordinateSystem = LPS`"
            )
        return next(iter(self._frames), self._default_frame) == "RAS"

    def read_remark(self, line: str) -> None:
        """A line above the points: `key = value` declares, and anything else can at most raise a question."""
        for value in re.findall(r"CoordinateSystem\s*=\s*(\w+)", line, re.I):
            self._add_frame({"0": "RAS", "1": "LPS"}.get(value, value))  # Slicer 4 wrote numbers.
        for key, value in re.findall(rf"\b({_FRAME_KEY}|{_UNIT_KEY})[\s\"]*[:=][\s\",;]*([^\W\d]+)\b", line, re.I):
            self.read_cell(key, value)
        # A word alone, in brackets, last after "in", or before "coordinates".
        mention = r"(?:^\W*|[(\[])(\w+)\W*(?:$|[)\]])|\bin (\w+)\b(?! \w)|(\w+) (?:coord|frame|space|axes)"
        for word in re.findall(mention, line, re.I):
            self._mention("".join(word))

    def read_axes(self, letters: str, headings: list[str], units_below: list[str]) -> None:
        """The three headings, which name the axes by these letters, and any units in the row under them."""
        if letters != "xyz":
            self._add_frame(letters)
        for unit in units_below:
            self._add_unit(unit.strip("()[] "))
        for heading in headings:
            heading = re.sub(r"\bin (?=\w)", "", heading, flags=re.I)
            bracketed = heading_words(" ".join(re.findall(r"[(\[](.*?)[)\]]", heading)))
            for word in heading_words(heading):
                if re.fullmatch(_ANATOMICAL, word.upper()):
                    self._add_frame(word)
                elif is_unit(word) or re.fullmatch(_OTHER_UNITS, word) or (word in bracketed and word not in letters):
                    self._add_unit(word)

    def read_cell(self, heading: str, cell: str) -> None:
        """A cell beside the coordinates. Only its heading can make it a declaration: RAS is also a liver's sector."""
        if re.fullmatch(_UNIT_KEY, heading, re.I):
            self._add_unit(cell)
        elif re.fullmatch(_FRAME_KEY, heading, re.I) and re.fullmatch(_ANATOMICAL, cell.upper()):
            self._add_frame(cell)  # "frame" may also head a camera's name or a picture's number.
        elif not heading.startswith("desc"):
            self._mention(cell)

    def _mention(self, word: str) -> None:
        if word.upper() in ("RAS", "LPS") and word.upper() != self._default_frame:
            self._mentioned_frame = word.upper()
        elif mm_per(word) not in (None, 1, 1000):  # Metres need no word: they are told by their size.
            self._mentioned_unit = word

    def _add_unit(self, unit: str) -> None:
        if (mm := mm_per(unit)) is None:
            raise InputError(f"{self.path}: the unit {unit!r} is not known; use mm, cm, m, um or in")
        self._units.add(mm)

    def _add_frame(self, frame: str) -> None:
        if frame.upper() not in ("LPS", "RAS"):
            raise InputError(f"{self.path}: the coordinate system {frame!r} is not known; use LPS or RAS")
        self._frames.add(frame.upper())
