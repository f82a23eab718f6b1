import struct

import numpy as np
import pytest
from patient_files import CENTRE, TURN, ellipsoid, poly_data, write_mesh
from vtkmodules.vtkFiltersCore import vtkDelaunay3D, vtkStripper
from vtkmodules.vtkIOLegacy import vtkDataSetWriter

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.io.meshes import read_mesh
from liver_completion_ros.io.models import load_anatomy

LIVER = ellipsoid(resolution=24)
FORMS = [(suffix, binary) for suffix in (".stl", ".PLY", ".Vtk", ".vtp") for binary in (True, False)]
FORMS.append((".OBJ", False))


def assert_is_the_liver(inspection):
    assert inspection.anatomy.liver.volume_ml == pytest.approx(LIVER.volume_ml, rel=1e-3)
    assert inspection.anatomy.liver.centroid == pytest.approx(CENTRE, abs=0.05)
    assert not inspection.warnings


@pytest.fixture
def liver_file(tmp_path):
    return write_mesh(tmp_path / "Jane Doe.stl", LIVER)


@pytest.mark.parametrize(("suffix", "binary"), FORMS)
@pytest.mark.parametrize("space", [None, "LPS", "RAS"])
def test_every_form_gives_the_same_liver(tmp_path, suffix, binary, space):
    saved = LIVER.with_vertices(LIVER.vertices * TURN) if space == "RAS" else LIVER
    assert_is_the_liver(load_anatomy(write_mesh(tmp_path / f"lëver{suffix}", saved, binary, space)))


def test_a_ply_of_quadrilaterals_is_read_whole_or_not_at_all(tmp_path):
    sides = np.array([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
    path = write_mesh(tmp_path / "cube.ply", Surface(100.0 * np.indices((2, 2, 2)).reshape(3, -1).T, sides))
    assert load_anatomy(path).anatomy.liver.volume_ml == pytest.approx(1000)
    path.write_bytes(path.read_bytes()[:-19])
    with pytest.raises(InputError, match="truncated"):
        load_anatomy(path)


@pytest.mark.parametrize("form", ["obj", "ascii", "binary_big_endian"])
def test_faces_of_mixed_sizes(tmp_path, form):
    outline = [(30, 0), (30, 10), (10, 10), (10, 30), (0, 30), (0, 0)]  # an L, whose fan folds over
    vertices, faces = [(x, y, 0) for x, y in [*outline, (0, -10), (30, -10)]], [range(6), (5, 6, 7, 0), (0, 1, 2)]
    if form != "obj":
        faces[0] = (0, 1, 2, 5)
    if form == "obj":  # with tabs, and indices that count back from the last vertex so far
        lines = [f"v\t{x} {y} {z}" for x, y, z in vertices] + [
            f"f {' '.join(f'{k - 8}/1' for k in face)}" for face in faces
        ]
        (path := tmp_path / "a.obj").write_text("\r".join([*lines, "o next", "v 9 9 9", ""]))
    else:
        axes = "".join(f"property float {axis}\n" for axis in "xyz")
        header = f"ply\nformat {form} 1.0\nelement vertex 8\n{axes}element face 3\n"
        rows = [(">3f", vertex) for vertex in vertices] + [(f">B{len(face)}i", (len(face), *face)) for face in faces]
        body = [
            f"{' '.join(map(str, row))}\n".encode() if form == "ascii" else struct.pack(code, *row)
            for code, row in rows
        ]
        (path := tmp_path / "a.ply").write_bytes(
            f"{header}property list uchar int vertex_indices\nend_header\n".encode() + b"".join(body)
        )
    assert read_mesh(path).surface.area_mm2 == pytest.approx((500 if form == "obj" else 250) + 300 + 100)


@pytest.mark.parametrize(
    ("binary", "change"),
    [
        (True, lambda content: content + b"\r\n"),
        (True, lambda content: content + bytes(512)),
        (True, lambda content: content[:80] + bytes(4) + content[84:]),
        (False, bytes.upper),
        (False, lambda content: b"\xef\xbb\xbf" + content.replace(b"endfacet", b"endfacet\nendsolid\nsolid vertex", 1)),
    ],
)
def test_stl_files_as_other_programs_write_them(tmp_path, binary, change):
    path = write_mesh(tmp_path / "liver.stl", LIVER, binary)
    path.write_bytes(change(path.read_bytes()))
    assert_is_the_liver(load_anatomy(path))


def test_a_binary_stl_may_start_with_the_word_solid(liver_file):
    liver_file.write_bytes(b"solid liver".ljust(80) + liver_file.read_bytes()[80:])
    assert_is_the_liver(load_anatomy(liver_file))


@pytest.mark.parametrize("suffix", [".stl", ".ply", ".obj", ".vtk", ".vtp"])
def test_text_saved_on_windows_is_the_same(tmp_path, suffix):
    path = write_mesh(tmp_path / f"liver{suffix}", LIVER, binary=False)
    path.write_bytes(path.read_bytes().rstrip().replace(b"\n", b"\r\n"))
    assert_is_the_liver(load_anatomy(path))


@pytest.mark.parametrize("conversion", [vtkDelaunay3D, vtkStripper])
def test_tetrahedra_and_strips_give_their_surface(tmp_path, conversion):
    step, writer = conversion(), vtkDataSetWriter()
    step.SetInputData(poly_data(LIVER))
    writer.SetInputConnection(step.GetOutputPort())
    writer.SetFileName(str(tmp_path / "liver.vtk"))
    writer.Write()
    assert load_anatomy(tmp_path / "liver.vtk").anatomy.liver.volume_ml == pytest.approx(LIVER.volume_ml, rel=0.005)


@pytest.mark.parametrize(("suffix", "binary"), FORMS)
def test_a_file_cut_anywhere_is_never_half_read_in_silence(tmp_path, capfd, suffix, binary):
    path = write_mesh(tmp_path / f"liver{suffix}", LIVER, binary)
    whole = path.read_bytes()
    for length in [1, 30, 90, *np.random.default_rng(0).integers(100, len(whole) - 40, 25), len(whole) - 40]:
        path.write_bytes(whole[:length])
        try:
            inspection = load_anatomy(path)
        except InputError as error:
            assert str(error).startswith(str(path)) and "\n" not in str(error)
        else:  # An OBJ that is cut between two faces is a valid file, with a hole.
            assert suffix == ".OBJ"
            assert inspection.warnings or "hole" in " ".join(inspection.repairs)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("suffix", [".stl", ".ply", ".obj", ".vtk", ".vtp", ".nii", ".nii.gz", ".nrrd", ".dcm", ".doc"])
@pytest.mark.parametrize("content", [None, b"", b"Dear colleague,\n" * 40, np.random.default_rng(0).bytes(5000)])
def test_a_missing_empty_or_wrong_file_gives_one_line(tmp_path, capfd, suffix, content):
    path = tmp_path / f"liver{suffix}"
    if content is not None:
        path.write_bytes(content)
    cause = {None: "no such file", b"": "the file is empty"}.get(content, "")
    with pytest.raises(InputError, match=rf"^{path}: {cause}.*\Z"):
        load_anatomy(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("suffix", "binary"), FORMS[2:])
def test_a_face_with_a_vertex_that_is_not_there_is_damage(tmp_path, suffix, binary):
    faces = np.vstack([LIVER.faces, [0, 1, 10**6]])
    with pytest.raises(InputError, match="damaged"):
        load_anatomy(write_mesh(tmp_path / f"liver{suffix}", Surface(LIVER.vertices, faces), binary))


def test_a_damaged_list_of_faces_does_not_crash(tmp_path):
    path = write_mesh(tmp_path / "liver.vtk", LIVER)
    content = bytearray(path.read_bytes())
    content[content.index(b"OFFSETS") + 201] = 57
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        load_anatomy(path)


@pytest.mark.parametrize("suffix", [".stl", ".ply"])
def test_a_vertex_that_is_not_a_number_is_damage(tmp_path, suffix):
    vertices = np.vstack([[np.nan, 0, 0], LIVER.vertices[1:]])
    with pytest.raises(InputError, match="damaged"):
        load_anatomy(write_mesh(tmp_path / f"liver{suffix}", LIVER.with_vertices(vertices)))


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.stl", bytes(80) + (90_000_000).to_bytes(4, "little")),
        (
            "a.ply",
            b"ply\nformat ascii 1.0\nelement face 90000000\nproperty list uchar int vertex_indices\nend_header\n",
        ),
        ("a.vtk", b"# vtk DataFile Version 3.0\n\nASCII\nDATASET POLYDATA\nPOINTS 90000000 float\n"),
        ("a.vtp", b'<VTKFile type="PolyData"><PolyData><Piece NumberOfPoints="3" NumberOfPolys="90000000">'),
        ("a.nrrd", b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2000 2000 2000\nencoding: raw\n\n"),
    ],
)
def test_past_a_limit_the_header_alone_is_refused(tmp_path, name, header):
    (tmp_path / name).write_bytes(header)
    with pytest.raises(InputError, match=r"too large: .* the limit is"):
        load_anatomy(tmp_path / name)


def test_metres_are_converted_and_that_is_said(tmp_path):
    tumour = ellipsoid(CENTRE / 1000, 0.01)
    (tmp_path / "marks.csv").write_text("-0.07,-0.12,-0.3")
    inspection = load_anatomy(
        write_mesh(tmp_path / "liver.obj", LIVER.with_vertices(LIVER.vertices / 1000)),
        structures={"tumour": write_mesh(tmp_path / "tumour.stl", tumour)},
        landmarks=tmp_path / "marks.csv",
    )
    assert_is_the_liver(inspection)
    assert inspection.anatomy.structures["tumour"].centroid == pytest.approx(CENTRE, abs=0.01)
    assert inspection.anatomy.landmarks.points[0] == pytest.approx(CENTRE)
    assert ["from metres" in text for text in inspection.repairs] == [True] * 3


@pytest.mark.parametrize("scale", [0.1, 1 / 25.4, 0.01, 0.5, 2, 10, 1000, 1e-6, 0.0005])
def test_a_size_that_no_liver_has_is_a_warning(tmp_path, scale):
    inspection = load_anatomy(write_mesh(tmp_path / "liver.stl", LIVER.with_vertices(LIVER.vertices * scale)))
    assert "is not that of a whole liver" in inspection.warnings[0]


def test_things_in_ras_beside_a_liver_in_lps_are_warnings_that_name_no_file(liver_file):
    marks = liver_file.with_suffix(".csv")
    marks.write_text("apex,70,120,-300\n")
    tumour = write_mesh(liver_file.with_suffix(".ply"), ellipsoid(CENTRE * TURN, 10))
    warnings = load_anatomy(liver_file, structures={"tumour": tumour}, landmarks=marks).warnings
    assert ["'tumour'" in warnings[0], "'apex'" in warnings[1]] == [True, True]
    assert all("probably RAS" in warning and "Doe" not in warning for warning in warnings)


def test_the_wrong_frame_is_seen_where_it_moves_a_tumour_only_just_outside(tmp_path):
    liver = write_mesh(tmp_path / "liver.stl", ellipsoid(np.array([-50, 0, 0])))
    tumour = write_mesh(tmp_path / "tumour.stl", ellipsoid(np.array([55, 0, 0]), 8))
    assert "probably RAS" in load_anatomy(liver, structures={"tumour": tumour}).warnings[0]


def test_a_vessel_that_runs_far_out_of_the_liver_is_no_warning(liver_file):
    vein = write_mesh(liver_file.with_suffix(".ply"), ellipsoid(CENTRE + np.array([0, 60, -90]), np.array([9, 9, 170])))
    assert not load_anatomy(liver_file, structures={"vena cava": vein}).warnings


def test_the_anterior_axis_is_checked(liver_file):
    assert load_anatomy(liver_file, anterior="+Z").anatomy.anterior.tolist() == [0, 0, 1]
    with pytest.raises(InputError, match="anterior axis"):
        load_anatomy(liver_file, anterior="front")


@pytest.mark.parametrize(
    ("name", "label", "volume_ml", "warning"),
    [
        ("phantom/initial-surface.stl", None, 1843, None),
        ("patient/liver.vtk", None, 2316, None),
        ("liver_h07/liver-H07.ply", None, 1286, None),
        ("segmentations/example_seg_fast_force_split.nii.gz", "5", 1126, "cut off by the image's superior edge"),
        ("segmentations/example_seg_fast_force_split.nii.gz", None, 1126, "cut off"),
        ("segmentations/seg.nrrd", "3", 239, "not that of a whole liver"),
        ("segmentations/liver.dcm", None, 70, "cut off"),
        ("segmentations/liver_seg.nrrd", None, 70, "cut off"),
    ],
)
def test_real_files_have_their_known_volumes(outside_data, name, label, volume_ml, warning):
    inspection = load_anatomy(outside_data / name, label)
    assert inspection.anatomy.liver.volume_ml == pytest.approx(volume_ml, rel=0.025 if warning else 0.001)
    assert warning in inspection.warnings[0] if warning else not inspection.warnings
