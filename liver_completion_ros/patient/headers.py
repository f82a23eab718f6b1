"""What a mesh's or a cloud's header promises, held against the limits and against the file's length.

The libraries that read these formats allocate whatever a header asks for, and take a file that ends early for a
smaller or a zero-filled one, or crash on it. So these checks come first.
"""

import mmap
import re
import struct
from collections.abc import Callable
from functools import cache
from itertools import chain, islice, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.patient.files import count_in_file, first_bytes, last_bytes
from liver_completion_ros.patient.limits import check_limit

_PLY_TYPES = {  # as `struct` knows them, unsigned so that a negative index is out of range
    **dict.fromkeys([b"char", b"uchar", b"int8", b"uint8"], "B"),
    **dict.fromkeys([b"short", b"ushort", b"int16", b"uint16"], "H"),
    **dict.fromkeys([b"int", b"uint", b"int32", b"uint32", b"float", b"float32"], "I"),
    **dict.fromkeys([b"double", b"float64"], "Q"),
    b"": "",
}
_NOT_IN_A_NUMBER = re.compile(rb"[^-+.\d\senaifd()]", re.I)  # The letters are those of 1e3, inf and nan(ind).


class _PlyElement(NamedTuple):
    name: bytes
    rows: int
    properties: list[
        tuple[str, str, bool]
    ]  # the type of a list's length, or ""; of its items; whether they are indices


def checked_header(path: Path) -> bytes:
    """The part of the file that may hold comments, once the file is known to be whole and within the limits."""
    start = first_bytes(path, 1 << 16)
    check_limit(path, path.stat().st_size, "bytes")
    return _CHECKS[path.suffix.lower()](path, start)


def _require(condition: object, path: Path, cause: str) -> None:
    if not condition:
        raise InputError(f"{path}: {cause}")


def _require_whole(path: Path, found: int, promised: int, what: str) -> None:
    _require(found >= promised, path, f"truncated: its header promises {promised:,} {what}, and it has {found:,}")


def _check_rows(path: Path, header: bytes, promised: int) -> None:
    """Of a text body. A last line with no end counts if it is as long as the one before, or is a whole face."""
    *_, before, last = (line.split() for line in (b"\n" + last_bytes(path, 4096)).split(b"\n"))
    is_whole = bool(last) and (len(last) >= len(before) or last[0] == b"%d" % (len(last) - 1))
    _require_whole(path, count_in_file(path, b"\n") + is_whole - header.count(b"\n") - 1, promised, "lines")
    with _mapped(path) as content:
        is_numeric = not _NOT_IN_A_NUMBER.search(content, len(header))
    _require(is_numeric, path, "damaged: it has text where its numbers should be")


def _stl(path: Path, start: bytes) -> bytes:
    # Binary files may start with "solid" too, but their triangle count has a zero byte.
    if b"\0" not in start[:512]:
        _require(start.lstrip(b"\xef\xbb\xbf \t\r\n")[:5].lower() == b"solid", path, "not an STL file")
        check_limit(path, count_in_file(path, b"endfacet"), "triangles")
        _require(b"endsolid" in last_bytes(path, 1024).lower(), path, "truncated: it does not end in `endsolid`")
        return start.lstrip().partition(b"\n")[0]
    promised, found = int.from_bytes(start[80:84], "little"), (path.stat().st_size - 84) // 50
    _require(found >= 0, path, "truncated, or not an STL file")
    try:
        check_limit(path, max(promised, found), "triangles")
        _require_whole(path, found, promised, "triangles")
    except InputError as error:
        # The format has no signature, so any other binary file reads as a wrong count.
        raise error if promised == found else InputError(f"{error} (or it is not an STL file)") from None
    return start[:80]


def _ply(path: Path, start: bytes) -> bytes:
    _require(start.startswith(b"ply"), path, "not a PLY file")
    header, end, _ = start.partition(b"end_header")
    _require(end, path, "truncated within its header")
    elements = []
    for name, count, lines in re.findall(rb"^element +(\w+) +(\d+)(.*?)(?=^element|\Z)", header, re.M | re.S):
        check_limit(path, int(count), "triangles" if name == b"face" else "points")
        found = re.findall(rb"^property +(?:list +(\w+) +)?(\w+) +(\w+)", lines, re.M)
        _require(all({length, item} <= set(_PLY_TYPES) for length, item, _ in found), path, "uses an unknown PLY type")
        properties = [
            (_PLY_TYPES[length], _PLY_TYPES[item], key.startswith(b"vertex_ind")) for length, item, key in found
        ]
        elements.append(_PlyElement(name, int(count), properties))
    vertex_count = sum(element.rows for element in elements if element.name == b"vertex")
    with _mapped(path) as content:
        content.seek(start.find(b"\n", len(header)) + 1)
        try:
            if re.search(rb"^format +ascii", header, re.M):
                _check_rows(path, header + end, sum(element.rows for element in elements))
                is_sound = _walk_text_ply(content, elements, vertex_count)
            else:
                is_sound = _walk_binary_ply(content, elements, vertex_count, ">" if b"big_endian" in header else "<")
        except InputError:
            raise
        except (struct.error, ValueError, IndexError):
            raise InputError(f"{path}: truncated or damaged: it holds less than its header promises") from None
    _require(is_sound, path, "damaged: a face uses a vertex that the file does not have")
    return header


def _walk_binary_ply(content: mmap.mmap, elements: list[_PlyElement], vertex_count: int, byte_order: str) -> bool:
    """Whether every face's vertices exist. It raises if the rows run past the end."""
    layout, at = cache(lambda count, kind: struct.Struct(f"{byte_order}{count}{kind}")), content.tell()
    for _, rows, properties in elements:
        if not any(length for length, _, _ in properties):
            at += rows * sum(layout(1, item).size for _, item, _ in properties)
            continue
        if (triangles := _plain_triangles(content, at, rows, properties, byte_order)) is not None:
            if triangles["corners"].max(initial=0) >= vertex_count:
                return False
            at += triangles.nbytes
            continue
        for length, item, is_indices in chain.from_iterable(repeat(properties, rows)):
            count = 1
            if length:
                (count,), at = layout(1, length).unpack_from(content, at), at + layout(1, length).size
            items = layout(count, item)
            if is_indices and count and max(items.unpack_from(content, at)) >= vertex_count:
                return False
            at += items.size
    content.seek(at)
    return True


def _plain_triangles(content: mmap.mmap, at: int, rows: int, properties: list, byte_order: str) -> np.ndarray | None:
    """The rows as one array, if they hold three corners each and nothing else, as nearly all files' do."""
    length, item, is_indices = properties[0]
    if len(properties) > 1 or not is_indices or not rows:
        return None
    row = np.dtype([("count", byte_order + length), ("corners", byte_order + item, 3)])
    table = np.frombuffer(content[at : at + rows * row.itemsize], row, min(rows, (len(content) - at) // row.itemsize))
    return table if len(table) == rows and (table["count"] == 3).all() else None


def _walk_text_ply(content: mmap.mmap, elements: list[_PlyElement], vertex_count: int) -> bool:
    lines = filter(bytes.strip, iter(content.readline, b""))
    for _, rows, properties in elements:
        starts_with_indices = bool(properties) and properties[0][2]
        for line in islice(lines, rows):
            if starts_with_indices:
                count, *words = line.split()
                if not all(0 <= int(words[corner]) < vertex_count for corner in range(int(count))):
                    return False
    return True


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _obj(path: Path, start: bytes) -> bytes:
    _require(b"\0" not in start, path, "not an OBJ file")
    check_limit(path, count_in_file(path, b"\nf "), "triangles")
    check_limit(path, count_in_file(path, b"\nv "), "points")
    return start[:4096]


def _legacy_vtk(path: Path, start: bytes) -> bytes:
    _require(start.lower().startswith(b"# vtk datafile"), path, "not a VTK file")
    with _mapped(path) as content:
        for section, count in re.findall(rb"\n(POINTS|POLYGONS|CELLS) +(\d+) ", content):
            # Since version 5 the count is of offsets, which is one more than of cells.
            check_limit(path, int(count) - (section != b"POINTS"), "points" if section == b"POINTS" else "triangles")
    return b"".join(start.split(b"\n", 2)[:2])


def _xml_vtk(path: Path, start: bytes) -> bytes:
    _require(b"<VTKFile" in start, path, "not a VTK XML file")
    for kind, count in re.findall(rb'NumberOf(Points|Polys|Cells)="(\d+) *"', start):
        check_limit(path, int(count), "points" if kind == b"Points" else "triangles")
    _require(b"</VTKFile>" in last_bytes(path, 1024), path, "truncated: it does not end in `</VTKFile>`")
    return b""


def _pcd(path: Path, start: bytes) -> bytes:
    count, data = re.search(rb"^POINTS +(\d+)", start, re.M), re.search(rb"^DATA +(\w+)", start, re.M)
    if count is None or data is None:
        raise InputError(f"{path}: not a PCD file, or truncated within its header")
    check_limit(path, int(count[1]), "points")
    header = start[: data.end()]
    if data[1] == b"ascii":
        _check_rows(path, header, int(count[1]))
    return header


_CHECKS: dict[str, Callable[[Path, bytes], bytes]] = {
    ".stl": _stl,
    ".ply": _ply,
    ".obj": _obj,
    ".vtk": _legacy_vtk,
    ".vtp": _xml_vtk,
    ".vtu": _xml_vtk,
    ".pcd": _pcd,
}
