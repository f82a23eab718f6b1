"""Points' colours as (n, 3) bytes, from files and from messages. One colour throughout is a default, and so is none."""

import numpy as np


def as_rgb(packed: np.ndarray) -> np.ndarray | None:
    """From PCL's 0x..RRGGBB."""
    return as_bytes((packed[:, None] >> np.array([16, 8, 0], np.uint32)).astype(np.uint8), len(packed))


def as_bytes(colours: np.ndarray | None, count: int) -> np.ndarray | None:
    """Files hold colours from 0 to 1, to 255 or to 65,535."""
    if colours is None or colours.ndim != 2 or len(colours) != count or colours.shape[1] < 3:
        return None
    colours = colours[:, :3]
    if colours.dtype != np.uint8:
        colours = np.nan_to_num(colours.astype(np.float32), posinf=0).clip(0, 65_535)
        brightest = colours.max(initial=0)
        colours = (colours * (255 if brightest <= 1 else 1 if brightest <= 255 else 1 / 257)).round().astype(np.uint8)
    return colours if (colours != colours[:1]).any() else None
