"""Where the network runs."""

import warnings

import numpy as np
import torch

from liver_completion_ros.errors import InputError


def choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"device {name!r}: choose auto, cpu or cuda")
    if name == "cpu":
        return torch.device("cpu")
    obstacle = _obstacle_to_cuda()
    if obstacle and name == "cuda":
        raise InputError(f"device cuda: {obstacle}; choose auto or cpu")
    return torch.device("cpu" if obstacle else "cuda")


def sent_to(device: torch.device, array: np.ndarray) -> torch.Tensor:
    """Doubles become floats. A blocking copy would make the host wait for all that a GPU has queued."""
    return torch.from_numpy(array.astype(np.float32) if array.dtype == float else array).to(device, non_blocking=True)


def _obstacle_to_cuda() -> str:
    """torch calls a GPU available even if it has no kernels for it, so one is run."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not torch.cuda.is_available():
            return "torch finds no CUDA device here"
        try:
            ones = torch.ones(2, 2, device="cuda")
            (ones @ ones).sum().item()
        except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
            return f"torch {torch.__version__} cannot run on this GPU ({str(error).partition(chr(10))[0]})"
    return ""
