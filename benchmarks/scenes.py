"""The point clouds that are measured."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxsparse.demo import synthetic_street
from jaxsparse.io import read_points

# Files under $JAXSPARSE_DATA/clouds, and their voxel size.
_KNOWN = {
    "street": ("semantickitti_00_000000.bin", 0.05),
    "table": ("tabletop.npy", 0.002),
    "town": ("ign_*.laz", 0.5),
}
_ALIGNMENT = 16  # of the grid's corners, so that four halvings mean the same in every library


@dataclasses.dataclass(frozen=True)
class Scene:
    """Points ``[n, 3]`` and their voxel size."""

    name: str
    points: np.ndarray
    voxel_size: float

    @functools.cached_property
    def coords(self) -> np.ndarray:
        """The sorted cells, moved to be positive, since spconv takes no others."""
        cells = np.unique(np.floor(self.points / self.voxel_size).astype(np.int64), axis=0)
        return (cells - (cells.min(0) // _ALIGNMENT - 1) * _ALIGNMENT).astype(np.int32)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(((self.coords.max(0) // _ALIGNMENT + 2) * _ALIGNMENT).tolist())


def load(scans: Sequence[str], voxel_size: float | None) -> list[Scene]:
    """Each of ``scans`` is a file or a known scene. By default all known, or a generated one."""
    clouds = Path(os.environ.get("JAXSPARSE_DATA", "../shared")) / "clouds"
    found = {name: sorted(clouds.glob(pattern)) for name, (pattern, _) in _KNOWN.items()}
    scenes = []
    for scan in scans or [name for name, files in found.items() if files]:
        if scan in _KNOWN and not found[scan]:
            raise SystemExit(f"{scan} needs {clouds / _KNOWN[scan][0]}. Set JAXSPARSE_DATA.")
        points = np.concatenate([read_points(file).points for file in found.get(scan, [scan])])
        size = voxel_size or (_KNOWN[scan][1] if scan in _KNOWN else 0.05)
        scenes.append(Scene(Path(scan).stem, points[np.isfinite(points).all(1)], size))
    return scenes or [Scene("synthetic street", synthetic_street().points, voxel_size or 0.05)]
