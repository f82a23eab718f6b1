"""The patient bundle: all that surgery needs, in one file. docs/bundle.md describes the format."""

import hashlib
import json
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from liver_completion_ros.errors import InputError
from liver_completion_ros.files import first_bytes, written_whole
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.patient.anatomy import Anatomy, Landmarks

FORMAT = "liver_completion_ros bundle"
FORMAT_VERSION = 2
MAX_UNPACKED_BYTES = 2 << 30

_MANIFEST, _ARRAYS, _CHECKSUMS = "manifest.json", "arrays.safetensors", "SHA256SUMS"
_PLAIN = "version", "settings", "calibration", "validation"  # what the manifest holds as it is


@dataclass(frozen=True, eq=False)
class Bundle:
    anatomy: Anatomy
    settings: dict[str, Any]  # the preset, the seed and every setting, so that it can be made again
    field: DistanceField
    weights: dict[str, np.ndarray]  # the completion network's
    prior: dict[str, np.ndarray]  # the deformation modes
    calibration: dict[str, Any]  # the verdict's threshold, the bounds' scale, and the settings that they hold for
    validation: dict[str, Any]  # how it did on held-out simulations
    version: int = FORMAT_VERSION  # Format 1 holds the same, but its calibration is for another verdict.

    @cached_property
    def id(self) -> str:
        """A hash of the content: equal only for equal bundles, wherever they are stored."""
        return hashlib.sha256(_checksums(_pack(self))).hexdigest()[:16]


def save_bundle(bundle: Bundle, path: Path | str, overwrite: bool = False) -> None:
    """Write the bundle whole or not at all. An existing file is replaced only with `overwrite`."""
    members = _pack(bundle)
    with written_whole(Path(path), overwrite) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in {**members, _CHECKSUMS: _checksums(members)}.items():
            entry = zipfile.ZipInfo(name)  # Dated 1980, so that equal bundles are equal files.
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)


def is_bundle(path: Path | str) -> bool:
    """Whether the file starts as a bundle does. No model format that we read is a zip archive."""
    return first_bytes(Path(path), 4) == b"PK\x03\x04"


def load_bundle(path: Path | str) -> Bundle:
    if not is_bundle(path):
        raise InputError(f"{path}: not a patient bundle; `liver-completion prepare` makes one")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path}: unpacks to over {MAX_UNPACKED_BYTES >> 30} GB, which no bundle does")
            manifest = _read_manifest(archive, path)
            members = {name: archive.read(name) for name in (_MANIFEST, _ARRAYS)}
            if archive.read(_CHECKSUMS) != _checksums(members):
                raise InputError(f"{path}: the bundle is damaged: its checksums do not match; copy it again")
        return _unpack(manifest, safetensors.numpy.load(members[_ARRAYS]))
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, TypeError, ValueError):
        raise InputError(f"{path}: the bundle is truncated or damaged; copy it again") from None


def demo_bundle_path() -> Path:
    """The synthetic liver's bundle: in the checkout's models/, or where pip or colcon installed that folder."""
    here, name = Path(__file__).absolute(), "models/synthetic_liver.bundle"
    in_checkout = here.resolve().parents[2] / name
    installed = (prefix / "share/liver_completion_ros" / name for prefix in here.parents)
    return next((path for path in (in_checkout, *installed) if path.is_file()), in_checkout)


def _read_manifest(archive: zipfile.ZipFile, path: Path | str) -> dict[str, Any]:
    """The version is read before anything else is, as a later format may keep its checksums another way."""
    manifest = json.loads(archive.read(_MANIFEST)) if _MANIFEST in archive.namelist() else None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"{path}: a zip archive, but not a patient bundle, or a damaged one")
    if manifest["version"] > FORMAT_VERSION:
        raise InputError(
            f"{path}: made by a newer liver_completion_ros (bundle format {manifest['version']}, and this one reads "
            f"up to {FORMAT_VERSION}); upgrade, or run `prepare` again"
        )
    return manifest


def _checksums(members: dict[str, bytes]) -> bytes:
    """In the form that `sha256sum --check` reads."""
    return "".join(f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in members.items()).encode()


def _pack(bundle: Bundle) -> dict[str, bytes]:
    anatomy = bundle.anatomy
    manifest: dict[str, Any] = {"format": FORMAT, "version": bundle.version, "structures": list(anatomy.structures)}
    manifest |= {"landmarks": anatomy.landmarks.names, "field_spacing_mm": float(bundle.field.spacing_mm)}
    manifest |= {key: getattr(bundle, key) for key in _PLAIN}
    arrays = {
        "anterior": anatomy.anterior,
        "landmarks": anatomy.landmarks.points,
        "field/origin": bundle.field.origin,
        "field/values": bundle.field.values,
        **{f"weights/{name}": array for name, array in bundle.weights.items()},
        **{f"prior/{name}": array for name, array in bundle.prior.items()},
    }
    for number, surface in enumerate([anatomy.liver, *anatomy.structures.values()]):
        arrays[f"surface/{number}/vertices"], arrays[f"surface/{number}/faces"] = surface.vertices, surface.faces
    return {
        _MANIFEST: json.dumps(manifest, indent=1, default=lambda numpy_value: numpy_value.tolist()).encode(),
        _ARRAYS: safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()}),
    }


def _unpack(manifest: dict[str, Any], arrays: dict[str, np.ndarray]) -> Bundle:
    def surface(number: int) -> Surface:
        return Surface(arrays[f"surface/{number}/vertices"], arrays[f"surface/{number}/faces"])

    def group(prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): arrays[name] for name in sorted(arrays) if name.startswith(prefix)}

    structures = {name: surface(number) for number, name in enumerate(manifest["structures"], 1)}
    landmarks = Landmarks(tuple(manifest["landmarks"]), arrays["landmarks"])
    return Bundle(
        anatomy=Anatomy(surface(0), structures, landmarks, arrays["anterior"]),
        field=DistanceField(arrays["field/origin"], manifest["field_spacing_mm"], arrays["field/values"]),
        weights=group("weights/"),
        prior=group("prior/"),
        **{key: manifest[key] for key in _PLAIN},
    )
