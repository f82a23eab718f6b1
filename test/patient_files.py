"""Shapes whose volume and centre are known, and files of them written by libraries other than ours."""

import numpy as np
from vtkmodules.util.numpy_support import numpy_to_vtk, numpy_to_vtkIdTypeArray, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkPoints, vtkStringArray
from vtkmodules.vtkCommonDataModel import vtkCellArray, vtkPolyData
from vtkmodules.vtkFiltersSources import vtkSphereSource
from vtkmodules.vtkIOGeometry import vtkOBJWriter, vtkSTLWriter
from vtkmodules.vtkIOLegacy import vtkPolyDataWriter
from vtkmodules.vtkIOPLY import vtkPLYWriter
from vtkmodules.vtkIOXML import vtkXMLPolyDataWriter

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import random_rigid

T_SCAN_PREOP = random_rigid(np.random.default_rng(0))
CENTRE, RADII = np.array([-70.0, -120.0, -300.0]), np.array([90.0, 65.0, 55.0])
VOLUME_ML = 4 / 3 * np.pi * RADII.prod() / 1000
TURN = np.array([-1, -1, 1])


def ellipsoid(centre=CENTRE, radii=RADII, resolution=48):
    sphere = vtkSphereSource()
    sphere.SetRadius(1)
    sphere.SetThetaResolution(resolution)
    sphere.SetPhiResolution(resolution)
    sphere.Update()
    vertices = vtk_to_numpy(sphere.GetOutput().GetPoints().GetData()).astype(float)
    faces = vtk_to_numpy(sphere.GetOutput().GetPolys().GetConnectivityArray()).reshape(-1, 3)
    return Surface(centre + vertices * radii, faces.astype(np.int64))


def together(*surfaces):
    offsets = np.cumsum([0, *(len(surface.vertices) for surface in surfaces)])
    faces = [surface.faces + offset for surface, offset in zip(surfaces, offsets, strict=False)]
    return Surface(np.vstack([surface.vertices for surface in surfaces]), np.vstack(faces))


def strings(name, values):
    array = vtkStringArray()
    array.SetName(name)
    for value in values:
        array.InsertNextValue(value)
    return array


def poly_data(surface):
    data, points, cells = vtkPolyData(), vtkPoints(), vtkCellArray()
    points.SetData(numpy_to_vtk(surface.vertices.astype(np.float32), deep=True))
    data.SetPoints(points)
    if len(surface.faces):
        cells.SetData(surface.faces.shape[1], numpy_to_vtkIdTypeArray(surface.faces.ravel().copy(), deep=True))
        data.SetPolys(cells)
    return data


def write_mesh(path, surface, binary=True, space=None, point_names=()):
    """The tag goes where Slicer puts it."""
    suffix, data, tag = path.suffix.lower(), poly_data(surface), f"3D Slicer output. SPACE={space}" if space else "mesh"
    writers = {".stl": vtkSTLWriter, ".ply": vtkPLYWriter, ".obj": vtkOBJWriter, ".vtk": vtkPolyDataWriter}
    writer = writers.get(suffix, vtkXMLPolyDataWriter)()
    if suffix == ".vtp":
        writer.SetDataMode(2 if binary else 0)
        if space:
            data.GetFieldData().AddArray(strings("SPACE", [space]))
    elif suffix != ".obj":
        writer.SetFileType(2 if binary else 1)
        (writer.AddComment if suffix == ".ply" else writer.SetHeader)(tag)
    if point_names:
        data.GetPointData().AddArray(strings("labels", point_names))
    writer.SetInputData(data)
    writer.SetFileName(str(path.with_suffix(suffix)))
    writer.Write()
    path.with_suffix(suffix).rename(path)
    if suffix == ".obj":
        path.write_text(f"# {tag}\n{path.read_text()}")
    return path
