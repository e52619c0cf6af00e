"""Raw float32 sweeps, as KITTI and nuScenes store them, and their ``.label`` files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxsparse.io._cloud import PointCloud, from_columns

_KITTI = ("x", "y", "z", "intensity")
_NUSCENES = (*_KITTI, "ring")


def read(path: Path, columns: Sequence[str] | None) -> PointCloud:
    size = path.stat().st_size
    values = np.fromfile(path, "<f4", size // 4)
    label_path = _label_path(path)
    names = columns or _layout(path, values, label_path)
    if size % (4 * len(names)):
        raise ValueError(
            f"{size:,} bytes are not a whole number of points with float32 {', '.join(names)}: "
            "the file is truncated, or has other columns (name them with columns=)"
        )
    table = values.reshape(-1, len(names))
    labels = _labels(label_path, len(table)) if label_path else []
    return from_columns([*zip(names, table.T, strict=True), *labels])


def _label_path(path: Path) -> Path | None:
    """Beside the sweep, or in SemanticKITTI's ``labels`` folder beside ``velodyne``."""
    for folder in (path.parent, path.absolute().parent.parent / "labels"):
        for suffix in (".label", ".LABEL"):
            if (candidate := folder / (path.stem + suffix)).is_file():
                return candidate
    return None


def _labels(path: Path, rows: int) -> list[tuple[str, np.ndarray]]:
    size = path.stat().st_size
    if size == 4 * rows:
        words = np.fromfile(path, "<u4")
        label, instance = (words & 0xFFFF).astype(np.int32), (words >> 16).astype(np.int32)
        return [("label", label), ("instance", instance)]
    raise ValueError(
        f"it holds {rows:,} points, but {path.name} holds {size / 4:,.10g} uint32 labels: "
        "one of them is truncated, or they do not belong together"
    )


def _layout(path: Path, values: np.ndarray, label_path: Path | None) -> Sequence[str]:
    """The file has no header, and its size fits several widths, so this asks for evidence."""
    fitting = [names for names in (_KITTI, _NUSCENES) if _looks_like(values, names)]
    if len(fitting) == 1:
        return fitting[0]
    if path.name.lower().endswith(".pcd.bin"):
        return _NUSCENES
    for names in (_KITTI, _NUSCENES):
        if label_path and label_path.stat().st_size * len(names) == values.nbytes:
            return names
    raise ValueError(
        "a raw .bin does not record its width, and its values look neither like KITTI's "
        "(x, y, z, remission from 0 to 1) nor like nuScenes' (x, y, z, intensity, ring). "
        "Name its float32 columns, for example columns='x,y,z,intensity'"
    )


def _looks_like(values: np.ndarray, names: Sequence[str]) -> bool:
    """At a wrong width, coordinates rotate through the columns that have a narrow range."""
    table = values[: len(values) // len(names) * len(names)].reshape(-1, len(names))
    table = table[np.isfinite(table).all(1)]
    if len(table) == 0:
        return False
    brightest = 1 if names == _KITTI else 255
    intensity, ring = table[:, 3], table[:, 4:]
    if not ((intensity >= 0) & (intensity <= brightest)).all():
        return False
    if not ((ring >= 0) & (ring < 256) & (ring == np.floor(ring))).all():
        return False
    # The coordinates must not pass for those columns too; in a file twice as wide, every other
    # row would.
    halves = (table[half::2, :3] for half in range(min(2, len(table))))
    return all(((xyz < 0) | (xyz > brightest)).any() for xyz in halves)
