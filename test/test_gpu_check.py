"""The command for a bare GPU server, with the CPU in the GPU's place."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from liver_completion_ros.evaluation import gpu_check

ABSENT = ["open3d", "vtk", "vtkmodules", "rclpy", "typer", "rich", "joblib", "threadpoolctl", "psutil", "trimesh"]


def test_it_checks_times_and_trains_with_only_the_five_libraries(tmp_path):
    script = f"import runpy, sys; sys.modules.update(dict.fromkeys({ABSENT})); "
    script += f"runpy.run_module({gpu_check.__name__!r}, run_name='__main__')"
    arguments = ["--device", "cpu", "--seconds", "0", "--views", "16", "--out", tmp_path]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [row["agrees"] for row in rows if "check" in row] == [True] * 8
    assert len([row for row in rows if row.get("ms", 0) > 0]) == 4
    assert [(row["preset"], row["steps"]) for row in rows if "preset" in row] == [("cpu", 1), ("paper", 1)]
    assert len(list(tmp_path.glob("samples-*.safetensors"))) == 1


def test_a_device_that_computes_something_else_is_found_out(demo_bundle, tmp_path, monkeypatch):
    sound, made = gpu_check.Completer, []

    def completer(bundle, device):
        weights = bundle.weights | {"out.1.bias": bundle.weights["out.1.bias"] + 0.5 * len(made)}
        made.append(device)
        return sound(replace(bundle, weights=weights), device)

    monkeypatch.setattr(gpu_check, "Completer", completer)
    rows = gpu_check.compare(demo_bundle, gpu_check.saved_samples(demo_bundle, tmp_path, 4), torch.device("cpu"))
    assert [next(rows)["agrees"] for _ in range(2)] == [False, False]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_it_does_not_pass_where_there_is_no_gpu(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main(["--out", str(tmp_path)])
    assert "no CUDA device" in capsys.readouterr().err
