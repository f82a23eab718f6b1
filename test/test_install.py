"""The committed package, installed away from the checkout and run with no ROS."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """pip installs from a git URL by building a wheel, so this takes both routes."""
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([*PIP, "wheel", *OFFLINE, f"git+{ROOT.as_uri()}"], cwd=folder, check=True)
    subprocess.run([*PIP, "install", *OFFLINE, "--target", "site", *folder.glob("*.whl")], cwd=folder, check=True)
    (folder / "site/sitecustomize.py").write_text("import sys; sys.modules['rclpy'] = None")
    return folder / "site"


def run(site, *command):
    environment = os.environ | {"PYTHONPATH": str(site)}
    return subprocess.run(command, cwd=site.parent, env=environment, capture_output=True, text=True)


def test_the_command_line_finds_the_demo_bundle(installed):
    script = "from liver_completion_ros.patient.bundle import demo_bundle_path; print(demo_bundle_path())"
    bundle = run(installed, sys.executable, "-c", script).stdout.strip()
    assert Path(bundle).is_relative_to(installed)
    result = run(installed, installed / "bin/liver-completion", "inspect", bundle, "--json")
    assert result.returncode == 0 and "volume_ml" in result.stdout


def test_every_committed_file_of_the_package_is_installed(installed):
    def committed(*folders):
        return run(installed, "git", "-C", ROOT, "ls-tree", "-r", "--name-only", "HEAD", *folders).stdout.split()

    shared = [f"share/liver_completion_ros/{name}" for name in committed("config", "launch", "models", "package.xml")]
    expected = committed("liver_completion_ros") + shared
    assert shared and [name for name in expected if not (installed / name).is_file()] == []


@pytest.mark.parametrize("node", ["completion_node", "registration_node", "igtl_node", "recorded_tf"])
def test_a_node_says_that_it_needs_ros(installed, node):
    result = run(installed, installed / "bin" / node)
    assert (result.returncode, result.stderr) == (2, f"{node}: rclpy is missing: source ROS 2 first\n")


@pytest.mark.parametrize("has_a_home", [True, False])
def test_kernels_compile_in_an_install_that_cannot_be_written_and_say_so(installed, tmp_path, monkeypatch, has_a_home):
    """Root may write to any folder, so a file stands where the cache's folder would."""
    site = shutil.copytree(installed, tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__", "share"))
    for folder in site.glob("liver_completion_ros/**/"):
        (folder / "__pycache__").touch()
    monkeypatch.setenv("HOME", str(tmp_path) if has_a_home else os.devnull)
    for name in "XDG_CACHE_HOME", "NUMBA_CACHE_DIR":
        monkeypatch.delenv(name, raising=False)
    script = "import numpy; from liver_completion_ros.geometry.clouds import spread_evenly as spread\n"
    script += "print(spread(numpy.diag([1, 2, 9]), 2))"
    first, second = (run(site, sys.executable, "-c", script) for _ in range(2))
    assert first.stdout == second.stdout == "[0 2]\n"
    assert first.stderr.count("Compiling") == 1 and ("Compiling" in second.stderr) != has_a_home


def test_package_xml_names_no_python_package_that_setup_py_lacks():
    keys = re.findall(r"<exec_depend>python3-(.*?)(?:-pip)?<", (ROOT / "package.xml").read_text())
    names = {"pil": "pillow", "pytorch": "torch", "skimage": "scikit-image", "yaml": "pyyaml"}
    required = re.findall(r'^ +"([\w-]+)>=', (ROOT / "setup.py").read_text().lower(), re.M)
    assert keys and {names.get(key, key) for key in keys} <= set(required)
