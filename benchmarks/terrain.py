"""A surface of any size, for benchmarks of scale."""

import math

import numpy as np


def terrain(voxels: int) -> np.ndarray:
    """About ``voxels`` unique cells ``[n, 3]`` of rolling ground, in no order."""
    side = math.isqrt(voxels)
    x, y = np.divmod(np.random.default_rng(0).permutation(side * side).astype(np.int32), side)
    height = 12 * np.sin(x / 31) * np.cos(y / 23)
    return np.stack([x, y, np.floor(height).astype(np.int32)], axis=1)
