import highdicom
import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from patient_files import CENTRE, RADII, VOLUME_ML
from pydicom.sr.coding import Code
from scipy.spatial.transform import Rotation

from liver_completion_ros.errors import InputError
from liver_completion_ros.io.models import load_anatomy

OBLIQUE = Rotation.from_euler("xyz", [20, -15, 30], degrees=True).as_matrix()
TUMOUR = CENTRE + np.array([30, 10, 0])


class Grid:
    """Voxels around the liver, indexed as ITK's arrays are: slice, row, column."""

    def __init__(self, spacing=(2.4, 2.6, 5.0), direction=OBLIQUE, size=(101, 83, 42)):
        self.spacing, self.direction, self.steps = spacing, direction, direction * spacing
        self.origin = CENTRE - self.steps @ (np.array(size) / 2)
        self.points = self.origin + np.indices(size[::-1])[::-1].transpose(1, 2, 3, 0) @ self.steps.T
        self.liver = self.ball(CENTRE, RADII)

    def ball(self, centre, radii):
        return np.linalg.norm((self.points - centre) / radii, axis=-1) < 1

    def write(self, path, labels, **tags):
        image = sitk.GetImageFromArray(labels.astype(np.uint8) if labels.dtype == bool else labels, labels.ndim == 4)
        image.SetSpacing(self.spacing)
        image.SetDirection(self.direction.ravel().tolist())
        image.SetOrigin(self.origin.tolist())
        for key, value in tags.items():
            image.SetMetaData(key, str(value))
        sitk.WriteImage(image, path, useCompression=True)
        return path

    def write_dicom(self, path, segments, kind="BINARY", **options):
        """As a PACS has it: empty frames left out, and the patient's name in it."""
        slices, series = [], [pydicom.uid.generate_uid() for _ in range(3)]
        for position in self.points[:, 0, 0]:
            ct = pydicom.Dataset()
            ct.SOPClassUID, ct.SOPInstanceUID, ct.Modality = (
                pydicom.uid.CTImageStorage,
                pydicom.uid.generate_uid(),
                "CT",
            )
            ct.StudyInstanceUID, ct.SeriesInstanceUID, ct.FrameOfReferenceUID = series
            ct.PatientName, ct.PatientID = "Doe^Jane", "4711"
            for keyword in ("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"):
                setattr(ct, keyword, "")
            ct.Rows, ct.Columns = self.liver.shape[1:]
            ct.PixelSpacing, ct.SliceThickness = list(self.spacing[1::-1]), self.spacing[2]
            ct.ImagePositionPatient = position.round(5).tolist()
            ct.ImageOrientationPatient = self.direction.T[:2].ravel().round(9).tolist()
            slices.append(ct)
        tissue = Code("85756007", "SCT", "Tissue")
        descriptions = [
            highdicom.seg.SegmentDescription(number, name, tissue, tissue, "MANUAL")
            for number, name in enumerate(segments, 1)
        ]
        masks, new_uid = np.stack(list(segments.values()), axis=-1), pydicom.uid.generate_uid
        highdicom.seg.Segmentation(
            slices, masks, kind, descriptions, new_uid(), 1, new_uid(), 1, *"abcd", **options
        ).save_as(path)
        return path


@pytest.fixture(scope="module")
def grid():
    return Grid()


def assert_is_the_liver(inspection, volume_ml=VOLUME_ML):
    assert inspection.anatomy.liver.volume_ml == pytest.approx(volume_ml, rel=0.005)
    assert inspection.anatomy.liver.centroid == pytest.approx(CENTRE, abs=0.4)
    assert not inspection.warnings


@pytest.mark.parametrize("name", ["a.nii", "a.NII.GZ", "a.nrrd", "IM0001"])
@pytest.mark.parametrize("direction", [OBLIQUE, np.diag([1.0, -1.0, 1.0])])
def test_oblique_mirrored_and_thick_slices_give_the_same_liver_in_every_form(tmp_path, name, direction):
    grid, path = Grid(direction=direction), tmp_path / name.lower()
    grid.write(path, grid.liver) if path.suffix else grid.write_dicom(path, {"Segment 1": grid.liver})
    inspection = load_anatomy(path.rename(tmp_path / name))
    assert_is_the_liver(inspection)
    off_surface_mm = (np.linalg.norm((inspection.anatomy.liver.vertices - CENTRE) / RADII, axis=1) - 1) * RADII.mean()
    assert np.sqrt(np.mean(off_surface_mm**2)) < 0.8
    assert "Doe" not in repr(inspection)


def test_a_tilted_gantry_shears_nothing(tmp_path):
    grid = Grid(direction=np.array([[1, 0, 0], [0, 1, 0.3], [0, 0, 1]]))
    affine = np.diag([-1, -1, 1, 1]) @ np.vstack([np.column_stack([grid.steps, grid.origin]), [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(grid.liver.T[..., None].astype(np.float32), affine), tmp_path / "a.nii")
    assert_is_the_liver(load_anatomy(tmp_path / "a.nii"))
    assert_is_the_liver(load_anatomy(grid.write_dicom(tmp_path / "a.dcm", {"liver": grid.liver})))


@pytest.mark.parametrize("sform_code", [1, 2])
def test_a_nifti_whose_forms_differ_lands_where_itk_puts_it_with_a_warning(tmp_path, grid, sform_code):
    image = nibabel.load(grid.write(tmp_path / "a.nii", grid.liver))
    image.set_sform(image.affine + np.outer([0, 40, 0, 0], [0, 0, 0, 1]), sform_code)
    nibabel.save(image, tmp_path / "b.nii")
    inspection = load_anatomy(tmp_path / "b.nii")
    moved = sitk.ReadImage(tmp_path / "b.nii").GetOrigin() - grid.origin
    assert np.linalg.norm(moved) == pytest.approx(40 * (sform_code == 1), abs=0.01)
    assert inspection.anatomy.liver.centroid == pytest.approx(CENTRE + moved, abs=0.4)
    assert "qform and sform differ" in inspection.warnings[0]


@pytest.mark.parametrize(("space", "signs"), [("right-anterior-superior", [-1, -1, 1]), ("LAS", [1, -1, 1])])
def test_an_nrrd_in_another_space_and_with_an_accent_in_a_name(tmp_path, grid, space, signs):
    header = {"space": space, "space directions": grid.steps.T * signs, "space origin": grid.origin * signs}
    nrrd.write(str(path := tmp_path / "a.nrrd"), grid.liver.T.astype(np.uint8), header | {"Segment0_Name": "H?gado"})
    path.write_bytes(path.read_bytes().replace(b"H?gado", "Hígado".encode()))
    assert_is_the_liver(load_anatomy(path, label="hígado"))


def test_a_dicom_seg_in_jpeg_ls_whose_stated_spacing_is_wrong(tmp_path, grid):
    jpeg_ls = pydicom.uid.JPEGLSLossless
    path = grid.write_dicom(tmp_path / "a.dcm", {"liver": grid.liver}, "LABELMAP", transfer_syntax_uid=jpeg_ls)
    dataset = pydicom.dcmread(path)
    dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = 1
    dataset.save_as(path)
    assert_is_the_liver(load_anatomy(path))


def test_labels_saved_with_a_scale_factor_are_whole_numbers(tmp_path, grid):
    labels = (3.0 * grid.liver + 4 * grid.ball(TUMOUR, 20)).T
    image = nibabel.Nifti1Image(labels, np.diag([*grid.spacing, 1]), dtype=np.int16)
    nibabel.save(image, tmp_path / "a.nii")
    assert load_anatomy(tmp_path / "a.nii", label=3).anatomy.liver.volume_ml == pytest.approx(VOLUME_ML, rel=0.005)


def test_a_fine_image_is_thinned_without_moving_it(tmp_path):
    grid = Grid((0.7, 0.7, 4.0), np.eye(3), (270, 200, 32))
    assert_is_the_liver(load_anatomy(grid.write(tmp_path / "a.nrrd", grid.liver)))


def test_tumours_and_vessels_are_part_of_the_organ_and_its_neighbours_are_not(tmp_path, grid):
    labels = np.zeros(grid.liver.shape, np.uint8)
    labels[grid.ball(CENTRE + np.array([0, 40, -55]), 35)] = 9  # a kidney pressed against it
    labels[grid.liver] = 5
    labels[grid.ball(CENTRE + np.array([68, 0, 0]), 30) & grid.liver] = 2  # a tumour that reaches the surface
    labels[grid.ball(CENTRE - np.array([40, 0, 0]), 22)] = 2
    labels[grid.ball(CENTRE - np.array([20, 0, 0]), np.array([8, 8, 500]))] = 3  # a vessel, in and out again
    path = grid.write(tmp_path / "a.nii.gz", labels)
    assert_is_the_liver(load_anatomy(path, label="5"))
    with pytest.raises(InputError, match=r"--label; its labels are 5 \(1\d\d\d mL\), 2 \(\d+ mL\), 9 "):
        load_anatomy(path)
    with pytest.raises(InputError, match="no voxels labelled '4'; its labels are"):
        load_anatomy(path, label=4)


def test_the_liver_is_evident_when_every_other_label_lies_inside_it(tmp_path, grid):
    path = grid.write(tmp_path / "a.nrrd", grid.liver.astype(np.int16) + grid.ball(TUMOUR, 20))
    inspection = load_anatomy(path, structures={"tumour": f"{path}:2"})
    assert_is_the_liver(inspection)
    assert inspection.anatomy.structures["tumour"].centroid == pytest.approx(TUMOUR, abs=0.3)
    with pytest.raises(InputError, match="tumour=FILE:LABEL"):
        load_anatomy(path, structures={"tumour": path})


def test_lobes_with_a_label_each_are_joined_on_request(tmp_path, grid):
    path = grid.write(tmp_path / "a.nrrd", (grid.liver * (1 + (grid.points[..., 0] > CENTRE[0]))).astype(np.uint8))
    assert_is_the_liver(load_anatomy(path, label="1, 2"))


@pytest.mark.parametrize("form", ["layers", "one layer each", "BINARY", "FRACTIONAL", "LABELMAP"])
def test_segments_are_found_by_name(tmp_path, grid, form):
    tumour = grid.ball(TUMOUR, 20)
    liver = grid.liver & ~tumour if form == "LABELMAP" else grid.liver
    if form.isupper():
        path = grid.write_dicom(tmp_path / "a.dcm", {"Tumor 1": tumour, "Liver": liver}, form)
    else:
        tags = {"Segment0_Name": "Tumor 1", "Segment1_Name": "Liver"}
        if form == "layers":
            tags |= {"Segment0_Layer": 1, "Segment1_Layer": 0, "Segment0_LabelValue": 1, "Segment1_LabelValue": 1}
        layers = np.stack([liver, tumour] if form == "layers" else [tumour, liver], axis=-1)
        path = grid.write(tmp_path / "a.seg.nrrd", layers.astype(np.uint8), **tags)
    inspection = load_anatomy(path, structures={"tumor_1": path})
    assert_is_the_liver(inspection)
    assert inspection.anatomy.structures["tumor_1"].volume_ml == pytest.approx(33.5, rel=0.02)
    assert load_anatomy(path, label="TUMOR 1").anatomy.liver.centroid == pytest.approx(TUMOUR, abs=0.3)


@pytest.mark.parametrize("suffix", [".nrrd", ".dcm"])
def test_an_organ_cut_off_by_the_edge_is_a_warning(tmp_path, suffix):
    grid = Grid(direction=np.eye(3))
    grid.liver, grid.points = grid.liver[:29], grid.points[:29]
    path = tmp_path / f"a{suffix}"
    grid.write(path, grid.liver) if suffix == ".nrrd" else grid.write_dicom(path, {"liver": grid.liver})
    assert load_anatomy(path).warnings == ["liver: the liver is cut off by the image's superior edge"]


def test_cropping_to_the_organ_and_specks_at_the_edge_cut_nothing_off(tmp_path):
    grid = Grid(direction=np.eye(3))
    specked = grid.liver.copy()
    specked[0, 0, 0] = True
    assert_is_the_liver(load_anatomy(grid.write(tmp_path / "a.nrrd", specked)))
    low, high = np.argwhere(grid.liver).min(axis=0), np.argwhere(grid.liver).max(axis=0) + 1
    grid.origin = grid.points[tuple(low)]
    assert_is_the_liver(load_anatomy(grid.write(tmp_path / "a.nrrd", grid.liver[tuple(map(slice, low, high))])))


def test_an_image_with_no_orientation_is_a_warning(tmp_path, grid):
    image = nibabel.Nifti1Image(grid.liver.T.astype(np.uint8), None)
    image.header.set_zooms(grid.spacing)
    nibabel.save(image, tmp_path / "a.nii")
    assert "may be mirrored" in load_anatomy(tmp_path / "a.nii").warnings[0]


@pytest.mark.parametrize(
    ("inside", "outside", "cause"), [(60, -1000, "intensities"), (0.9, 0, "probabilities"), (0, 0, "is empty")]
)
def test_a_ct_or_an_empty_image_is_no_segmentation(tmp_path, grid, inside, outside, cause):
    with pytest.raises(InputError, match=cause):
        load_anatomy(grid.write(tmp_path / "a.nii", np.where(grid.liver, inside, outside).astype(np.float32)))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.dcm"])
def test_a_truncated_image_is_refused_quietly(tmp_path, grid, capfd, name):
    path = tmp_path / name
    grid.write_dicom(path, {"liver": grid.liver}) if name == "a.dcm" else grid.write(path, grid.liver)
    whole = path.read_bytes()
    for share in (0.02, 0.3, 0.6, 0.97):
        path.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(InputError, match="truncated"):
            load_anatomy(path)
    assert capfd.readouterr() == ("", "")


def test_too_many_voxels_are_refused_from_the_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(InputError, match="8,000,000,000 voxels"):
        load_anatomy(tmp_path / "a.nii")
