"""VTK's readers, with exceptions in place of its complaints and arrays in place of its data sets."""

from pathlib import Path
from typing import Any

import numpy as np
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkCommand, vtkLogger, vtkOutputWindow
from vtkmodules.vtkFiltersCore import vtkTriangleFilter
from vtkmodules.vtkFiltersGeometry import vtkDataSetSurfaceFilter
from vtkmodules.vtkIOCore import vtkMemoryResourceStream
from vtkmodules.vtkIOGeometry import vtkOBJReader
from vtkmodules.vtkIOLegacy import vtkDataSetReader
from vtkmodules.vtkIOXML import vtkXMLPolyDataReader, vtkXMLUnstructuredGridReader

_READERS = {".vtk": vtkDataSetReader, ".vtp": vtkXMLPolyDataReader, ".vtu": vtkXMLUnstructuredGridReader}


def read_file(path: Path) -> Any:
    reader: Any = _READERS[path.suffix.lower()]()
    reader.SetFileName(str(path))
    return _output(reader)


def read_obj(text: bytes) -> Any:
    reader, stream = vtkOBJReader(), vtkMemoryResourceStream()
    stream.SetBuffer(text, len(text))
    reader.SetStream(stream)
    return _output(reader)


def polygons(data: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The points; the polygons' corners, one after another; and their sizes. Volume cells give their boundary."""
    if not data.GetNumberOfPoints():
        return np.empty((0, 3)), np.empty(0, int), np.empty(0, int)
    is_grid = data.IsA("vtkUnstructuredGrid")
    for cells in filter(None, [data.GetCells()] if is_grid else [data.GetPolys(), data.GetStrips()]):
        corners = vtk_to_numpy(cells.GetConnectivityArray())
        if not cells.IsValid() or not np.all((corners >= 0) & (corners < data.GetNumberOfPoints())):
            raise ValueError("its cells are inconsistent, and would crash VTK's filters")
    faces = _filtered(vtkDataSetSurfaceFilter(), data) if is_grid else data
    faces = _filtered(vtkTriangleFilter(), faces) if faces.GetNumberOfStrips() else faces
    points, cells = (faces if faces.GetNumberOfPolys() else data).GetPoints(), faces.GetPolys()
    corners, offsets = vtk_to_numpy(cells.GetConnectivityArray()), vtk_to_numpy(cells.GetOffsetsArray())
    return vtk_to_numpy(points.GetData()), corners, np.diff(offsets)


def strings(arrays: Any, name: str | None = None) -> tuple[str, ...]:
    """The values of the first array of strings, or of the one with this name."""
    for array in map(arrays.GetAbstractArray, range(arrays.GetNumberOfArrays())):
        if array.IsA("vtkStringArray") and name in (None, array.GetName()):
            return tuple(str(array.GetValue(index)) for index in range(array.GetNumberOfValues()))
    return ()


def colours(data: Any) -> np.ndarray | None:
    """The points' first array of three or four bytes each. A grid's boundary has other points than the grid."""
    arrays = data.GetPointData()
    for array in filter(None, map(arrays.GetArray, range(arrays.GetNumberOfArrays()))):
        if data.IsA("vtkPolyData") and array.IsA("vtkUnsignedCharArray") and array.GetNumberOfComponents() in (3, 4):
            return vtk_to_numpy(array)
    return None


def _filtered(step: Any, data: Any) -> Any:
    step.SetInputData(data)
    return _output(step)


def _output(algorithm: Any) -> Any:
    """VTK reports a damaged file by an event, and carries on with what it has."""
    usual, window, events = vtkOutputWindow.GetInstance(), vtkOutputWindow(), []
    window.SetDisplayModeToNever()
    for kind in vtkCommand.ErrorEvent, vtkCommand.WarningEvent:
        window.AddObserver(kind, lambda _, event: events.append(event))
    vtkLogger.SetStderrVerbosity(vtkLogger.VERBOSITY_OFF)
    vtkOutputWindow.SetInstance(window)
    try:
        algorithm.Update()
    finally:
        vtkOutputWindow.SetInstance(usual)
    if events:
        raise ValueError("VTK could not read all of it")
    return algorithm.GetOutput()
