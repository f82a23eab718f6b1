"""Points in text tables, as people, scanners, spreadsheets and 3D Slicer write them."""

import csv
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.files import first_bytes, reading
from liver_completion_ros.io.declarations import Declarations, heading_words, is_unit
from liver_completion_ros.io.limits import check_limit, check_occurrences

_SEPARATORS = ("\t", ";", ",", "|", None)  # None is any white space.
_NAME_HEADINGS = ("label", "name", "landmark", "target", "fiducial", "marker", "point", "id")
_SAMPLE_ROWS = 200
# Slicer 5 writes the last two of these without heading them. Only a point of status 2 has been placed.
_FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID,status,auto".split(",")  # noqa: SIM905


@dataclass(frozen=True, eq=False)
class PointList:
    points: np.ndarray  # as written
    names: tuple[str, ...]  # empty if there is no column of names
    declared: Declarations
    notes: list[str]  # of rows that were left out
    colours: np.ndarray | None = None  # of a scan, as written


@dataclass(frozen=True)
class _Layout:
    first_line: int
    axes: tuple[int, ...]
    name: int | None
    headings: list[str]  # one for each column that may hold a number; "" if it has no heading


def read_text(path: Path) -> str:
    """UTF-8, or as Excel saves text: in Windows' Western encoding, or UTF-16."""
    import ftfy  # A binary scan need not wait for it.

    first_bytes(path)
    check_limit(path, path.stat().st_size, "bytes")
    for line_end in b"\n", b"\r":
        check_occurrences(path, line_end, "points", spare=_SAMPLE_ROWS)
    with reading(path, "text"):
        text = ftfy.guess_bytes(path.read_bytes())[0]
    if "\0" in text:
        raise InputError(f"{path}: not a text file; save it as CSV or plain text")
    return text.removeprefix("\N{BYTE ORDER MARK}")


def read_point_list(path: Path, of_landmarks: bool) -> PointList:
    """Rows of three coordinates. A scan's come first in each row; landmarks may have names or numbers before them."""
    text = read_text(path).replace("\N{MINUS SIGN}", "-")
    if '"' in text:  # A quoted cell may hold a line break.
        text = re.sub(r'(?<![^,;\t\n])"[^"]*"', lambda cell: " ".join(cell[0].splitlines()), text)
    lines = text.splitlines()
    sample = dict(islice(((at, line) for at, line in enumerate(lines) if line.strip(' \t,;"')), _SAMPLE_ROWS))
    separator = max(_SEPARATORS, key=lambda mark: sum(_fits(_cells(line, mark)) for line in sample.values()))
    rows = {at: _cells(line, separator) for at, line in sample.items()}
    data = {at: cells for at, cells in rows.items() if not _is_remark(lines[at], cells) and _numeric(cells)}
    declared = Declarations(path, is_ras_by_default=path.suffix.lower() == ".fcsv")
    layout = _layout_from_header(rows, data, declared) or _layout_from_numbers(data, path, of_landmarks)
    for at in range(min((at for at in data if at >= layout.first_line), default=layout.first_line)):
        if at not in rows or not _axis_columns(rows[at]):
            declared.read_remark(lines[at])

    if not of_landmarks and data and layout.name is None and not {"defined", "status"} & set(layout.headings):
        with suppress(ValueError):  # A scan is long and nearly always plain. If not, its rows say what is wrong.
            points = np.loadtxt(lines[layout.first_line :], delimiter=separator, usecols=layout.axes, ndmin=2)
            for cells in data.values():
                _read_declaring_cells(cells, layout, declared)
            return PointList(points, (), declared, [], _colours(path, lines[layout.first_line :], separator, layout))
    return _read_rows(lines, separator, layout, declared, of_landmarks)


def _colours(path: Path, lines: list[str], separator: str | None, layout: _Layout) -> np.ndarray | None:
    """Three further columns may as well be normals, so they need headings, or a format that ends in colours."""
    named = [names for names in (["red", "green", "blue"], ["r", "g", "b"]) if set(names) <= set(layout.headings)]
    if named or (path.suffix.lower() in (".xyzrgb", ".pts") and len(layout.headings) >= 6):
        columns = list(map(layout.headings.index, named[0])) if named else [-3, -2, -1]
        with suppress(ValueError):  # A scan is of use without them.
            return np.loadtxt(lines, delimiter=separator, usecols=columns, ndmin=2)
    return None


def _cells(line: str, separator: str | None) -> list[str]:
    line = re.sub(r"^#\s*columns\s*=", "", line, flags=re.I)  # Slicer's .fcsv
    if separator:
        with suppress(csv.Error):
            return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    words = line.replace('"', "").split()
    if len(words) > 4 and _number(words[0]) is None and len(_numeric(words[-3:])) == 3:
        return [" ".join(words[:-3]), *words[-3:]]  # a name with spaces in it
    return words


def _number(cell: str) -> float | None:
    cell = cell.removesuffix("mm").strip()
    if re.fullmatch(r"[-+]?\d{1,3}(([,.' ])\d{3}(?!\2)[.,]\d+|['\xa0\u202f]\d{3}([.,]\d+)?)", cell):
        cell = re.sub(r"[,.' \xa0\u202f]", "", cell, count=1)  # the thousands' separator
    try:
        return None if "_" in cell else float(cell.replace(",", "."))
    except ValueError:
        return None


def _numeric(cells: list[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if _number(cell) is not None]


def _fits(cells: list[str]) -> bool:
    return len(_numeric(cells)) >= 3 or _axis_columns(cells) is not None


def _is_remark(line: str, cells: list[str]) -> bool:
    """An empty row, a comment or a line of prose. A row of numbers that starts like "#1" or "#REF!" is none."""
    filled = [cell for cell in cells if cell]
    if re.match(r"\s*(#|//)", line):
        return len(_numeric(cells)) < 2 or bool(re.match(r"\s*(#+|//)\s", line))
    is_numeric = any(re.match(r"[-+.]*\d|[-+.]$", c) or len(_numeric(re.split(r"[\s,;]+", c))) >= 3 for c in filled)
    return len(filled) <= 1 and not is_numeric


def _axis_columns(cells: list[str]) -> tuple[str, list[list[int]]] | None:
    """The letters that a header names its axes by, and the columns that could be each axis."""
    headings = [heading_words(cell) for cell in cells]
    for letters in ("xyz", "lps", "ras"):
        columns = [[column for column, words in enumerate(headings) if letter in words] for letter in letters]
        if all(columns) and len({found[0] for found in columns}) == 3 and not _numeric(cells):
            # A bare "x" is the position, where there is also a "normal x".
            bare = [[column for column in found if all(map(is_unit, headings[column][1:]))] for found in columns]
            return letters, [plain or found for plain, found in zip(bare, columns, strict=True)]
    return None


def _layout_from_header(
    rows: dict[int, list[str]], data: dict[int, list[str]], declared: Declarations
) -> _Layout | None:
    widest = max(map(len, data.values()), default=0)
    for at, cells in rows.items():
        if cells[:1] == ["#"] and widest < len(cells):
            cells = cells[1:]  # "# x y z"
        if (found := _axis_columns(cells)) is None:
            continue
        letters, columns = found
        if any(len(candidates) > 1 for candidates in columns):
            raise InputError(f"{declared.path}: line {at + 1} heads several sets of coordinates; keep one")
        axes = tuple(candidates[0] for candidates in columns)
        if cells[0].startswith("#") and widest <= max(axes):
            continue  # prose that mentions x, y and z
        below = [cell for column, cell in enumerate(rows.get(at + 1, [])) if column in axes]
        has_units_row = len(below) == 3 and all(below) and not _numeric(below) and not _axis_columns(below)
        declared.read_axes(letters, [cells[axis] for axis in axes], below if has_units_row else [])

        others = [column for column in range(len(cells)) if column not in axes]
        named = [column for word in _NAME_HEADINGS for column in others if word in heading_words(cells[column])]
        headings = _FCSV_COLUMNS if cells == _FCSV_COLUMNS[:-2] else [" ".join(heading_words(cell)) for cell in cells]
        return _Layout(at + 1 + has_units_row, axes, next(iter(named), 0 if 0 in others else None), headings)
    return None


def _layout_from_numbers(data: dict[int, list[str]], path: Path, of_landmarks: bool) -> _Layout:
    # A row with two numbers is a broken point and not a title, so it must not be skipped.
    data = {at: cells for at, cells in data.items() if len(_numeric(cells)) >= 2}
    whole = [cells for cells in data.values() if _fits(cells)]
    if not whole:
        raise InputError(f"{path}: has no line of three numbers, x, y and z")
    first_line, columns = min(data), min(map(_numeric, whole), key=len)
    name = next((column for column, cell in enumerate(whole[0]) if cell and _number(cell) is None), None)
    if of_landmarks and len(columns) > 3:
        serial = [_number(cells[columns[0]]) for cells in whole]
        if len(columns) > 4 or serial not in (list(range(len(whole))), list(range(1, len(whole) + 1))):
            raise InputError(
                f"{path}: line {first_line + 1} has {len(columns)} numbers; add a header that says which are x, y and z"
            )
        name, columns = columns[0] if name is None else name, columns[1:]
    return _Layout(first_line, tuple(columns[:3]), name if of_landmarks else None, [""] * (columns[-1] + 1))


def _read_declaring_cells(cells: list[str], layout: _Layout, declared: Declarations) -> None:
    for column, cell in enumerate(cells):
        if cell and column not in (*layout.axes, layout.name):
            declared.read_cell(layout.headings[column] if column < len(layout.headings) else "", cell)


def _read_rows(
    lines: list[str], separator: str | None, layout: _Layout, declared: Declarations, of_landmarks: bool
) -> PointList:
    points, names, notes, marks = [], [], [], set()
    for number, line in enumerate(lines[layout.first_line :], layout.first_line + 1):
        cells, where = _cells(line, separator), f"{declared.path}: line {number}"
        if _is_remark(line, cells) or _axis_columns(cells):
            continue
        if not _is_placed(cells, layout):
            notes.append(f"left out the point on line {number}, which was never placed")
            continue
        cells += [""] * (max(*layout.axes, layout.name or 0) + 1 - len(cells))
        if not of_landmarks and re.match(r"\s*(#|//)[-+.\d]", line):
            continue
        point = [_number(cells[axis]) for axis in layout.axes]
        if None in point:
            axis = point.index(None)
            raise InputError(f"{where} has no number for {'xyz'[axis]}: {cells[layout.axes[axis]][:20]!r}")
        if re.match(r"\s*(#(?!\d)|//)", line):
            raise InputError(f"{where} may be a point or a comment: put its name in quotes, or delete the line")
        if of_landmarks and _numeric(cells[len(layout.headings) :]):
            raise InputError(f"{where} has too many numbers; is a comma also the decimal mark?")
        marks |= {mark for axis in layout.axes for mark in re.findall(r"([.,])\d+\D*$", cells[axis])}
        if len(marks) > 1:
            raise InputError(f"{where}: both the point and the comma are used as the decimal mark")
        _read_declaring_cells(cells, layout, declared)
        points.append(point)
        names += [] if layout.name is None else [cells[layout.name]]
        if of_landmarks:
            check_limit(declared.path, len(points), "landmarks")
    array = np.array(points, float).reshape(-1, 3)
    while len(names) > 2 and _is_summary(names[-1], array):
        notes.append(f"left out the row {names.pop()!r}, which sums up the rows above it")
        array = array[:-1]
    return PointList(array, tuple(names), declared, notes)


def _is_placed(cells: list[str], layout: _Layout) -> bool:
    """Slicer saves the points that were never placed too."""
    row = dict(zip(layout.headings, map(str.lower, cells), strict=False))
    if layout.headings is _FCSV_COLUMNS:
        return _number(row.get("status") or "2") == 2
    return row.get("defined") not in ("false", "no") and _number(row.get("defined", "")) != 0


def _is_summary(name: str, points: np.ndarray) -> bool:
    """Whether the last row is a spreadsheet's: named so, and truly the sum or the mean of the others."""
    summaries = points[:-1].sum(axis=0), points[:-1].mean(axis=0)
    is_named_so = re.fullmatch(r"(grand )?(total|sum|mean|average)s?:?", name, re.I)
    return bool(is_named_so) and any(np.allclose(points[-1], each, rtol=0, atol=0.051) for each in summaries)
