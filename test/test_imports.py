"""The layout: imports point one way, and the core runs on a bare server."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "liver_completion_ros"
LAYERS = [
    "errors",
    "files",
    "processes",
    "geometry",
    "patient",
    "io",
    "simulation",
    "completion",
    "segmentation",
    "registration",
    "pipeline",
    "live",
    "preparation",
    "messages",
    "reports",
    "replay",
    "evaluation",
    "api",
    "nodes",
    "test_rig",
    "cli",
]


def imports():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, layer, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, layer, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_up_the_layers():
    own = [(path, layer, name.split(".")[1]) for path, layer, name in imports() if name.startswith(PACKAGE.name)]
    assert len(own) > 100
    assert [(path, used) for path, layer, used in own if LAYERS.index(used) > LAYERS.index(layer)] == []


def test_only_what_talks_to_a_running_ros_imports_it():
    roots = {(layer, name.split(".")[0]) for _, layer, name in imports()}
    importers = {layer for layer, root in roots if root in ("rclpy", "tf2_ros") or root.endswith("_msgs")}
    assert importers == {"nodes", "test_rig"}


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (["completion.completer", "completion.training"], {"open3d", "vtkmodules", "rclpy"}),
        (["pipeline", "live.follower", "reports.overlay", "cli.main"], {"torch", "open3d", "vtkmodules", "rclpy"}),
    ],
)
def test_the_core_needs_no_heavy_library_that_it_does_not_use(modules, absent):
    script = "".join(f"import {PACKAGE.name}.{module}\n" for module in modules) + "import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "numpy" in loaded and not absent & set(loaded)
