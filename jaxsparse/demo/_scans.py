"""Finding the labelled scans, and holding one out."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxsparse.demo import _classes
from jaxsparse.demo._street import synthetic_street
from jaxsparse.io import PointCloud, read_points

_LABEL_FIELDS = ("label", "labels", "classification", "class", "semantic", "segment")
_STREETS = 4
_HELD_OUT_SHARE = 0.25


@dataclasses.dataclass(frozen=True)
class Scan:
    """Finite points, each with a label."""

    name: str
    cloud: PointCloud
    labels: np.ndarray

    def part(self, name: str, rows: np.ndarray) -> "Scan":
        return Scan(name, self.cloud[rows], self.labels[rows])


@dataclasses.dataclass(frozen=True)
class Split:
    training: list[Scan]
    held_out: Scan
    label_field: str
    names: dict[int, str]  # of the labels, where the kind of file tells


def streets() -> Split:
    clouds = [synthetic_street(seed) for seed in range(_STREETS + 1)]
    scans = [Scan(f"synthetic street {i}", c, c.fields["label"]) for i, c in enumerate(clouds)]
    return Split(scans[:-1], scans[-1], "label", _classes.STREET)


def from_files(paths: Sequence[Path], label: str | None, **reading: Any) -> Split:
    """Holds out the last file or, of a single one, the quarter at the far end of its long side."""
    if any(path.exists() and path.samefile(paths[-1]) for path in paths[:-1] if paths[-1].exists()):
        raise ValueError(f"{paths[-1]} is held out, so it cannot be a training scan too.")
    field = ""
    scans: list[Scan] = []
    words: dict[str, int] = {}
    for path in paths:
        cloud = read_points(path, **reading)
        field = _label_field(path, cloud, label)
        cloud = cloud[np.isfinite(cloud.points).all(1)]
        if not len(cloud):
            raise ValueError(f"{path} holds no finite points.")
        labels = cloud.fields[field]
        are_words = labels.dtype.kind in "SU"
        if scans and are_words != bool(words):
            raise ValueError(
                f"Of {paths[0]} and {path}, only one has words as labels. Use one kind."
            )
        if are_words:
            labels = cloud.fields[field] = _numbered(labels, words)  # so that it can be written
        scans.append(Scan(path.name, cloud, _whole_numbers(path, field, labels)))
    if len(scans) == 1:
        scans = _cut(scans[0])
    is_kitti = paths[-1].suffix.lower() == ".bin" and "instance" in scans[-1].cloud.fields
    names = _classes.SEMANTIC_KITTI if is_kitti and field == "label" else {}
    names = _classes.LAS if "classification" in field else names
    return Split(scans[:-1], scans[-1], field, {n: word for word, n in words.items()} or names)


def _numbered(labels: np.ndarray, words: dict[str, int]) -> np.ndarray:
    """Each label's number in ``words``, which gains those that it lacks."""
    present, which = np.unique(labels.astype(str), return_inverse=True)
    numbers = [words.setdefault(word or "unlabelled", len(words)) for word in present.tolist()]
    return np.array(numbers)[which]


def _label_field(path: Path, cloud: PointCloud, asked: str | None) -> str:
    # CloudCompare prefixes the fields that it saves.
    usual = [prefix + name for name in _LABEL_FIELDS for prefix in ("", "scalar_")]
    for name in [asked.lower()] if asked else usual:
        if name in cloud.fields:
            return name
    fields = f"its fields are {', '.join(cloud.fields)}" if cloud.fields else "it has only x, y, z"
    fix = "Name the field that holds them with --label."
    if path.suffix.lower() == ".bin":
        fix = f"Put {path.stem}.label beside it."
    raise ValueError(f"{path} has no {f'field {asked!r}' if asked else 'labels'}: {fields}. {fix}")


def _whole_numbers(path: Path, field: str, values: np.ndarray) -> np.ndarray:
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.ndim == 1 and values.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            labels = values.astype(np.int32)
        if (labels == values).all():
            return labels
    raise ValueError(
        f"The field {field!r} of {path} does not hold one whole number for each point, so it is "
        "not labels. Number the classes, or name another field with --label."
    )


def _cut(scan: Scan) -> list[Scan]:
    plane = scan.cloud.points[:, :2]
    axis = int(np.ptp(plane, axis=0).argmax())
    edge = np.quantile(plane[:, axis], 1 - _HELD_OUT_SHARE)
    beyond = plane[:, axis] > edge
    if not beyond.any():
        raise ValueError(f"{scan.name} is too small to hold a part of it out. Give a second scan.")
    return [
        scan.part(f"{scan.name}, {'xy'[axis]} <= {edge:.2f}", ~beyond),
        scan.part(f"{scan.name}, {'xy'[axis]} > {edge:.2f}", beyond),
    ]
