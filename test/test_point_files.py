import json
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import open3d as o3d
import pytest
from patient_files import TURN, ellipsoid, write_mesh
from scipy.spatial import KDTree

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, random_rigid
from liver_completion_ros.io.landmarks import read_landmarks
from liver_completion_ros.io.meshes import NO_FACES
from liver_completion_ros.io.scans import open_scan

POINTS = np.array([[-65.5, 20.25, -1382.75], [17.0, -8.5, 3.0]])
UNNAMED, NAMED = ("landmark 1", "landmark 2"), ("Tumör 1", "b")
FCSV = (
    "# Markups fiducial file version = 4.10\n# CoordinateSystem = {}\n"
    "# columns = id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID\n"
    "n_0,65.5,-20.25,-1382.75,0,0,0,1,1,1,0,Tumör 1,,\nn_1,-17,8.5,3,0,0,0,1,1,1,0,b,,\n"
)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("-65.5,20.25,-1382.75\n17,-8.5,3", UNNAMED),
        ("\n -65.5, 20.25, -1382.75,\r\n,,\r\n17, -8.5, 3,\r\n\r\n", UNNAMED),
        ("# x y z\n-65.5 20.25 -1.38275e3\n# 1 2 3\n+17  \N{MINUS SIGN}8.5 3\n", UNNAMED),
        ("-65,5;20,25;-1.382,75\n17;-8,5;3\n", UNNAMED),
        ('"-65,5","20,25","-1382,75"\n17,"-8,5",3\n', UNNAMED),
        ("1,-65.5,20.25,-1382.75\n2,17,-8.5,3\n", ("1", "2")),
        (",x,y,z\n0,-65.5,20.25,-1382.75\n1,17,-8.5,3\n", ("0", "1")),
        ("Tumör 1,-65.5,20.25,-1382.75\nb,17,-8.5,3\n", NAMED),
        ("Tumör 1 -65.5 20.25 -1382.75\nb 17 -8.5 3\n", NAMED),
        ("-65.5\t20.25\t-1382.75\tTumör 1\n17\t-8.5\t3\tb\n", NAMED),
        ("sep=;\nTargets, 2024;;;\n;;;\nName;Z;Y;X\nTumör 1;-1382,75;20,25;-65,5\nb;3;-8,5;17\nchecked;;;\n", NAMED),
        ('id,Label,X (mm),Y (mm),Z (mm),size\n7,Tumör 1,-65.5,20.25,"-1,382.75",4\n9,b,17 mm,-8.5,3,\n', NAMED),
        ("name,x_cm,y_cm,z_cm\nTumör 1,-6.55,2.025,-138.275\nb,1.7,-.85,.3\n", NAMED),
        ('name,x,y,z\n,cm,cm,cm\n"Tumör\n1",-6.55,2.025,-138.275\nb,1.7,-.85,.3\nTotal,-4.85,1.175,-137.975', NAMED),
        ("label,r,a,s,defined\nTumör 1,65.5,-20.25,-1382.75,1\nb,-17,8.5,3,1\n", NAMED),
        ("label,l,p,s,defined\nTumör 1,-65.5,20.25,-1382.75,1\nb,17,-8.5,3,1\n", NAMED),
        (FCSV.format("0"), NAMED),
        (FCSV.format("RAS").replace(",,\n", ",,,2,0\n") + "n_2,,,,0,0,0,1,1,1,0,c,,,3,0\n", NAMED),
        ("label,l,p,s,defined\nTumör 1,-65.5,20.25,-1382.75,1\nc,0,0,0,0.0\nb,17,-8.5,3,1\n", NAMED),
        ("#1 lesion,-65.5,20.25,-1382.75\nTotal,17,-8.5,3\n", ("#1 lesion", "Total")),
        ('name,x,y,z\n"#a",-65.5,20.25,-1382.75\n# b,1,2,3\nRAS,17,-8.5,3\n', ("#a", "RAS")),
        ("# from ras_pi_01, for RAS case 3\n-65.5,20.25,-1382.75\n17,-8.5,3", UNNAMED),
        ("# frame: camera_link, in mm (LPS)\n-65.5,20.25,-1382.75\n17,-8.5,3", UNNAMED),
        ("# space: RAS\n# units: cm\n6.55,-2.025,-138.275\n-1.7,.85,.3", UNNAMED),
        ("x,y,z,Frame,Unit\n6.55,-2.025,-138.275,ras,cm\n-1.7,.85,.3,ras,cm", UNNAMED),
        ("x in centimeters,y in centimeters,z in centimeters\n-6.55,2.025,-138.275\n1.7,-.85,.3", UNNAMED),
        ("x_RAS,y_RAS,z_RAS\n65.5,-20.25,-1382.75\n-17,8.5,3", UNNAMED),
        (FCSV.format("RAS"), NAMED),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_landmarks_as_people_and_spreadsheets_save_them(tmp_path, text, names, encoding):
    text = text.replace("\N{MINUS SIGN}", "-") if encoding == "cp1252" else text
    (tmp_path / "a.CSV").write_bytes(text.encode(encoding))
    landmarks = read_landmarks(tmp_path / "a.CSV")
    assert landmarks.points == pytest.approx(POINTS)
    assert landmarks.names == names


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2,3\n4,5\n", "line 2 has no number for z"),
        ("1,2,3\n4", "line 2 has no number for y"),
        ("1,2,x3\n4,5,6\n", "line 1 has no number for z"),
        ("#REF!,2,3\n4,5,6\n", "line 1 has no number for x"),
        ("a,1,2,3\nb,4,,6\n", "line 2 has no number for y"),
        ("1,2,3\n4;5;6\n7,8,9\n", "line 2"),
        ("1,2,nan\n", "landmark 1 is not a finite point"),
        ("10,20,30,5\n40,50,60,5\n", "add a header"),
        ("1,5,2,5,3,5\n", "add a header"),
        ("10,20,30\n1,5,2,5,3\n", "line 2"),
        ("10,20,30\n1,5,20,30\n", "line 2"),
        ("x,y,z\n1,5,2,5,3,5\n", "line 2"),
        ("1.5;2.5;1,382\n", "decimal mark"),
        ("x1,y1,z1,x2,y2,z2\n1,2,3,4,5,6\n", "several sets"),
        ("x,y,z\n", "no landmarks"),
        ("x (ft),y (ft),z (ft)\n1,2,3\n", "'ft' is not known"),
        ("x_px,y_px,z_px\n1,2,3\n", "'px' is not known"),
        ("x,y,z\ndm,dm,dm\n1,2,3\n", "'dm' is not known"),
        ("x (mm),y (cm),z (mm)\n1,2,3\n", "different units"),
        ("x,y,z,space\n1,2,3,LAS\n", "'LAS' is not known"),
        ("x,y,z,space\n1,2,3,LPS\n1,2,3,RAS\n", "both LPS and RAS"),
        ("Targets in cm\n1,2,3\n", "mentions 'cm'"),
        ("# converted from RAS coordinates\n1,2,3\n", "mentions RAS"),
        ("a,1,2,3,RAS\n", "mentions RAS"),
        ("a,1,2,3\n#b,4,5,6\n", "line 2 may be a point or a comment"),
        ("Dear colleague\n", "no line of three numbers"),
        (FCSV.format("2"), "LPS or RAS"),
        ("PK\x03\x04\0\0\0", "not a text file"),
    ],
)
def test_an_ambiguous_or_broken_table_names_its_cause(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text, "utf-8")
    with pytest.raises(InputError, match=f"a.csv: .*{cause}"):
        read_landmarks(tmp_path / "a.csv")


def test_utf_16_that_is_cut_within_a_letter_is_bad_input(tmp_path):
    (tmp_path / "a.csv").write_bytes("1,2,3\n4,5,6\n".encode("utf-16")[:-3])
    with pytest.raises(InputError, match="truncated"):
        read_landmarks(tmp_path / "a.csv")


@pytest.mark.parametrize(("space", "unit", "scale"), [("LPS", "mm", 1), ("RAS", ["um", "UCUM", "micron"], 1000 * TURN)])
def test_slicer_markups(tmp_path, space, unit, scale):
    points = [{"label": name, "position": point} for name, point in zip(NAMED, (POINTS * scale).tolist(), strict=True)]
    points.insert(1, {"label": "not placed", "position": [0, 0, 0], "positionStatus": "undefined"})
    text = json.dumps({"markups": [{"coordinateSystem": space, "coordinateUnits": unit, "controlPoints": points}]})
    (path := tmp_path / "a.mrk.json").write_text(text)
    assert read_landmarks(path).names == NAMED
    assert read_landmarks(path).points == pytest.approx(POINTS)
    path.write_text(text[:-9])
    with pytest.raises(InputError, match="truncated"):
        read_landmarks(path)


@pytest.mark.parametrize("suffix", [".vtk", ".vtp"])
def test_vtk_points_keep_their_names(tmp_path, suffix):
    path = write_mesh(tmp_path / f"a{suffix}", Surface(POINTS * TURN, NO_FACES), space="RAS", point_names=NAMED)
    assert read_landmarks(path).names == NAMED
    assert read_landmarks(path).points == pytest.approx(POINTS)


def test_landmarks_in_metres_are_converted(tmp_path):
    (tmp_path / "a.csv").write_text("-0.065,0.02,-1.38\n0.017,-0.008,-1.3\n")
    assert read_landmarks(tmp_path / "a.csv").points == pytest.approx(np.array([[-65, 20, -1380], [17, -8, -1300]]))


def test_an_fcsv_of_slicer_5_has_more_columns_than_it_heads(tmp_path):
    (tmp_path / "a.fcsv").write_text(FCSV.format("LPS").replace(",,\n", ",,,2,0\n"), "utf-8")
    assert read_landmarks(tmp_path / "a.fcsv").points == pytest.approx(POINTS * TURN)


def test_the_real_fiducials_are_the_same_in_both_forms(outside_data):
    published = read_landmarks(outside_data / "phantom/InitialConfigurationMarkerPositions.vtk")
    assert published.points == pytest.approx(
        read_landmarks(outside_data / "phantom/fiducials_preop.csv").points, abs=1e-3
    )


CLOUD = ellipsoid(resolution=12).vertices
CLOUD_FORMS = [(".ply", {}), (".pcd", {}), (".pcd", {"compressed": True}), (".xyz", {}), (".pts", {})]
CLOUD_FORMS += [(suffix, {"write_ascii": True}) for suffix in (".ply", ".pcd")]


def write_cloud(path, points, options):
    o3d.io.write_point_cloud(str(path), o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points)), **options)
    return path


@pytest.mark.parametrize(("suffix", "options"), CLOUD_FORMS)
@pytest.mark.parametrize(("mm_per_unit", "units"), [(1, None), (1, "mm"), (1000, "m"), (1000, None)])
def test_a_cloud_gives_its_valid_points_in_mm(tmp_path, capfd, suffix, options, mm_per_unit, units):
    points = np.vstack([np.full((2, 3), np.nan), CLOUD / mm_per_unit, np.zeros((3, 3)), [1, np.inf, 1]])
    path = write_cloud(tmp_path / f"a{suffix}", points[: -1 if suffix == ".ply" else None], options)
    scan = open_scan(path.rename(path.with_suffix(suffix.upper())), units)
    assert scan.points == pytest.approx(CLOUD, abs=2e-3)
    assert scan.scale.tolist() == [mm_per_unit] * 3
    assert bool(scan.notes) == (mm_per_unit == 1000 and units is None)
    assert capfd.readouterr() == ("", "")


def test_plain_clouds_and_point_lists_are_read_with_no_heavy_library(tmp_path):
    forms = [form for form in CLOUD_FORMS if form != (".ply", {"write_ascii": True})]  # which trimesh reads
    scans = [str(write_cloud(tmp_path / f"{k}{suffix}", CLOUD, options)) for k, (suffix, options) in enumerate(forms)]
    (tmp_path / "a.csv").write_text("Tumör,1,2,3\n", "utf-8-sig")
    (tmp_path / "a.json").write_text(json.dumps({"markups": [{"controlPoints": [{"position": [1, 2, 3]}]}]}))
    script = (
        "import sys; from liver_completion_ros.io import landmarks, scans;"
        f"[*map(scans.open_scan, {scans}), *map(landmarks.read_landmarks, sys.argv[1:])]; print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, tmp_path / "a.csv", tmp_path / "a.json"]
    loaded = set(subprocess.check_output(command, text=True).split())
    heavy = {"matplotlib", "open3d", "pandas", "PIL", "trimesh", "vtkmodules"}
    assert "pyvista_miniply" in loaded and not heavy & loaded


@pytest.mark.parametrize(("suffix", "options"), [form for form in CLOUD_FORMS if form[0] in (".ply", ".pcd")])
def test_a_truncated_cloud_is_bad_input(tmp_path, capfd, suffix, options):
    path = write_cloud(tmp_path / f"a{suffix}", CLOUD, options)
    whole = path.read_bytes()
    for length in [40, *range(200, len(whole) - 14, 53), len(whole) - 14]:
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated"):
            open_scan(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.xyz", "nan nan nan\n" * 5),
        ("a.csv", "x,y,z\n"),
        ("a.pcd", "VERSION 0.7\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 0\nHEIGHT 1\nPOINTS 0\nDATA ascii\n"),
        (
            "a.ply",
            "ply\nformat ascii 1.0\nelement vertex 0\n"
            + "".join(f"property float {x}\n" for x in "xyz")
            + "end_header\n",
        ),
    ],
)
def test_a_scan_with_no_valid_points_is_readable(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert open_scan(tmp_path / name).points.shape == (0, 3)


@pytest.mark.parametrize(
    ("fields", "row"),
    [
        ("x y z\nSIZE 8 8 8\nTYPE F F F\nCOUNT 1 1 1", "<3d"),
        ("x y z _ rgb _\nSIZE 4 4 4 1 4 1\nTYPE F F F U F U\nCOUNT 1 1 1 4 1 12", "<3f20x"),
    ],
)
def test_a_pcd_may_hold_doubles_or_pcls_padding(tmp_path, fields, row):
    header = f"VERSION .7\nFIELDS {fields}\nWIDTH 2\nHEIGHT 1\nPOINTS 2\nDATA binary\n"
    (tmp_path / "a.pcd").write_bytes(header.encode() + b"".join(struct.pack(row, *point) for point in POINTS))
    assert open_scan(tmp_path / "a.pcd").points == pytest.approx(POINTS)


@pytest.mark.parametrize(("written", "camera"), [("0.1 -0.2 0.3", [100, -200, 300]), ("0 0 0", None)])
def test_a_pcd_says_where_its_camera_was(tmp_path, written, camera):
    rows = "".join(f"7\t{x} {y}  {z} \r\n" for x, y, z in CLOUD / 1000)
    header = f"VERSION .6\nFIELDS i x y z\nVIEWPOINT {written} 1 0 0 0\nPOINTS {len(CLOUD)}\nDATA ascii\n"
    (tmp_path / "a.pcd").write_text(header + rows)
    scan = open_scan(tmp_path / "a.pcd")
    assert scan.points == pytest.approx(CLOUD)
    assert scan.viewpoint is None if camera is None else scan.viewpoint == pytest.approx(camera)


def test_a_scan_with_too_many_lines_is_refused_before_it_is_in_memory(tmp_path):
    (tmp_path / "a.xyz").write_bytes(b"1 2 3\n" * 11_000_000)
    tracemalloc.start()
    with pytest.raises(InputError, match="more points than the limit"):
        open_scan(tmp_path / "a.xyz")
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < (tmp_path / "a.xyz").stat().st_size / 3


def test_a_ply_as_pcl_writes_it_is_read_quietly_unless_it_is_damaged(tmp_path, capfd):
    axes = "".join(f"property float {axis}\n" for axis in "xyz")
    text = f"ply\nformat ascii 1.0\nelement vertex 2\n{axes}element face 0\nend_header\n-65.5 20.25 -1382.75\n17 -8.5 3"
    (tmp_path / "a.ply").write_text(text)
    assert open_scan(tmp_path / "a.ply").points == pytest.approx(POINTS)
    assert capfd.readouterr() == ("", "")
    (tmp_path / "a.ply").write_text(text.replace("20.25", "20,25"))
    with pytest.raises(InputError, match="damaged"):
        open_scan(tmp_path / "a.ply")


def test_a_mesh_is_covered_evenly_however_it_is_meshed_or_posed(tmp_path):
    corners = np.array([[0, 0, 9], [100, 0, 9], [100, 80, 9], [0, 80, 9], [3, 3, 9]], float)
    sheet = Surface(corners, np.array([[0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 0, 4]]))
    points = open_scan(write_mesh(tmp_path / "a.stl", sheet)).points
    counts = np.histogram2d(*points[:, :2].T, bins=(5, 4), range=((0, 100), (0, 80)))[0]
    assert counts == pytest.approx(np.full((5, 4), 400), rel=0.05)
    T = random_rigid(np.random.default_rng(0))
    posed = open_scan(write_mesh(tmp_path / "b.ply", sheet.transformed(T))).points
    assert KDTree(posed).query(apply(T, points))[0].max() < 1e-3


def test_a_scan_marked_as_ras_comes_in_lps(tmp_path):
    scan = open_scan(write_mesh(tmp_path / "a.ply", Surface(CLOUD * TURN, NO_FACES), space="RAS"))
    assert scan.points == pytest.approx(CLOUD, abs=1e-3)
    assert scan.scale.tolist() == TURN.tolist()


@pytest.mark.parametrize("units", [None, "m"])
def test_a_real_depth_scan_of_a_room_is_metres_wide(outside_data, units):
    points = open_scan(outside_data / "not_liver/capture0001.pcd", units).points
    assert len(points) == 249_647
    assert 2000 < np.ptp(points[:, 0]) < 4000
