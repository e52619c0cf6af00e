"""Cutting scans into pieces of one static size, for training and for prediction."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from jaxsparse.demo._recipe import Recipe, cell_keys, distinct
from jaxsparse.demo._scans import Scan

CROPS = 4
_CROP_POINTS = 6144
_WINDOW_POINTS = 131_072


class Batch(NamedTuple):
    """``n`` points. Padding has a false ``mask``, and the target that stands for no class."""

    points: np.ndarray  # float32 [n, 3], in voxels
    features: np.ndarray  # float32 [n, channels]
    sample: np.ndarray  # int32 [n]
    mask: np.ndarray  # bool [n]
    targets: np.ndarray  # int32 [n]

    def cells(self, size: int) -> int:
        """How many cells of ``size`` voxels hold a point."""
        keys = cell_keys(self.points, size) * CROPS + self.sample
        return distinct(keys[self.mask])


def _padded(values: np.ndarray, rows: int, fill: int = 0) -> np.ndarray:
    padding = [(0, rows - len(values))] + [(0, 0)] * (values.ndim - 1)
    return np.pad(values, padding, constant_values=fill)


def _within_reach(points: np.ndarray) -> np.ndarray:
    """Leaves out of the voxels a stray that float32 cannot place, such as a survey's (0, 0, 0)."""
    return np.asarray((abs(points) < 2**16).all(1))


class _Source:
    """A training scan, thinned to a point in each eighth of a voxel: dense patches add little."""

    def __init__(self, scan: Scan, recipe: Recipe, rng: np.random.Generator) -> None:
        points, features = recipe.inputs(scan.cloud, scan.name)
        order = rng.permutation(len(points))
        kept = order[np.unique(cell_keys(points[order], 0.5), return_index=True)[1]]
        self.points, self.features = points[kept], features[kept]
        self.targets = recipe.targets(scan.labels[kept])
        self.tree = KDTree(self.points[:, :2], balanced_tree=False)


class Crops:
    """``crops[step]`` depends on nothing but the seed and the step, so a run can resume exactly."""

    def __init__(self, scans: Sequence[Scan], recipe: Recipe, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.seed, self._no_class = seed, len(recipe.labels)
        self._sources = [_Source(scan, recipe, rng) for scan in scans]
        sizes = [len(source.points) for source in self._sources]
        self._starts = np.cumsum([0, *sizes])
        self._size = min(_CROP_POINTS, max(sizes))
        targets = np.concatenate([source.targets for source in self._sources])
        counts = np.bincount(targets, minlength=self._no_class + 1)[:-1]
        # Rare classes count for more, in the loss and as centres of crops, but not equally much.
        shares = np.maximum(counts / max(1, counts.sum()), 0.005)
        self.class_weights = (shares**-0.5 / (shares**0.5).sum()).astype(np.float32)
        self._odds = np.cumsum(np.append(self.class_weights, 1e-9)[targets], dtype=np.float64)

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.seed, step, 1])
        crops = [self._crop(rng, sample) for sample in range(CROPS)]
        return Batch(*map(np.concatenate, zip(*crops, strict=True)))

    def _crop(self, rng: np.random.Generator, sample: int) -> Batch:
        """The points nearest to a random one, turned, mirrored, stretched and shifted."""
        chosen = np.searchsorted(self._odds, rng.random() * self._odds[-1])
        which = np.searchsorted(self._starts, chosen, side="right") - 1
        source = self._sources[which]
        centre = source.points[chosen - self._starts[which]]
        rows = np.atleast_1d(source.tree.query(centre[:2], min(self._size, len(source.points)))[1])
        angle, mirror = rng.uniform(0, 2 * np.pi), rng.choice([-1, 1])
        cos, sin = np.array([np.cos(angle), np.sin(angle)]) * rng.uniform(0.9, 1.1)
        turn = np.array([[cos * mirror, sin * mirror, 0], [-sin, cos, 0], [0, 0, 1]])
        points = (source.points[rows] - centre) @ turn + rng.uniform(0, 16, 3)
        return Batch(
            _padded(points.astype(np.float32), self._size),
            _padded(source.features[rows], self._size),
            np.full(self._size, sample, np.int32),
            _padded(_within_reach(points), self._size),
            _padded(source.targets[rows], self._size, self._no_class),
        )


def windows(
    points: np.ndarray, features: np.ndarray, size: int = _WINDOW_POINTS
) -> Iterator[tuple[np.ndarray, Batch]]:
    """Covers a scan once: each batch starts with the rows that come with it, then their context."""
    size = min(size, len(points))
    tree = KDTree(points[:, :2], balanced_tree=False) if size < len(points) else None
    pending = [np.arange(len(points))]
    while pending:
        rows = seen = pending.pop()
        low, high = points[rows].min(0), points[rows].max(0)
        if tree and len(rows) > max(1, size // 2):
            along = points[rows, (high - low)[:2].argmax()]
            pending += np.array_split(rows[np.argsort(along, kind="stable")], 2)
            continue
        if tree:
            near = np.atleast_1d(tree.query((low + high)[:2] / 2, size, p=np.inf)[1])
            seen = np.concatenate([rows, near[~np.isin(near, rows)]])[:size]
        # Whole cells of the coarsest level, so that every window has the same grid.
        origin = np.median(points[rows], axis=0) // 64 * 64
        local, zeros = (points[seen] - origin).astype(np.float32), np.zeros(size, np.int32)
        yield rows, Batch(local, features[seen], zeros, _within_reach(local), zeros)
