"""`make demo`, and the benchmark through the nodes."""

import pytest

pytest.importorskip("rclpy", reason="needs ROS 2: source it, or run `make setup`")

from matplotlib.image import imread
from PIL import Image

from liver_completion_ros.test_rig.benchmark import Stream, benchmark_nodes
from liver_completion_ros.test_rig.demo import run_demo


def test_the_demo_registers_and_draws(tmp_path):
    figures = run_demo(tmp_path, speed=0.3)
    assert figures["TRE of the deformed targets (mm)"] < 8
    assert figures["Targets within their bounds (%)"] > 80
    assert (tmp_path / "simulated_scans/metadata.yaml").is_file()
    last = imread(tmp_path / "demo.png")
    for view in last[100:, :640], last[40:190, 900:], last[230:380, 900:], last[420:, 900:]:
        assert view.std(axis=(0, 1)).max() > 0.1
    assert Image.open(tmp_path / "demo.gif").n_frames > 10


def test_the_benchmark_follows_a_breathing_liver(demo_bundle_path):
    figures = benchmark_nodes(demo_bundle_path, Stream(240, 180, rate_hz=10, points=5000), seconds=4)
    assert figures["following_error_mm"] < 1.5
    assert figures["jitter_mm"] < 0.5
    assert figures["poses_without_liver"] == 0
