"""What every library is asked to compute on the card. Needs only NumPy."""

import dataclasses
from typing import Any

import numpy as np

from benchmarks.inputs import Layer, normal

NETWORK_FEATURES, CLASSES = 4, 20
LOSS_SCALE = 1024  # keeps float16 gradients from vanishing


@dataclasses.dataclass
class Task:
    """One row of the table."""

    kind: str  # "map", "warm", "both ways", "MinkUNet18" or "VoxelResBackBone8x"
    scene: str
    cells: np.ndarray  # [n, 4]: the sample, then the axes
    shape: tuple[int, ...]
    layer: Layer | None = None
    state: Any = None  # a network's weights, nested as in jaxsparse

    @property
    def samples(self) -> int:
        return int(self.cells[:, 0].max()) + 1

    @property
    def name(self) -> str:
        if self.layer is None:
            return f"{self.kind} step, batch of {self.samples}"
        return {
            "map": f"kernel map, k{self.layer.size}",
            "warm": f"warm {self.layer}",
            "both ways": f"{self.layer}, map, forward and backward",
        }[self.kind]

    @property
    def target(self) -> float:
        return {"map": 3, "warm": 1.2, "both ways": 5}.get(self.kind, 2)

    @property
    def clock(self) -> str:
        """Which time the target is about."""
        return "device" if self.kind in ("map", "warm") else "wall"

    @property
    def tolerance(self) -> float:
        """Rounding to float16 flips ReLUs, which moves a stem's gradient by 5 to 20%."""
        return 0.3 if self.layer is None else 0 if self.kind == "map" else 1e-2

    def features(self) -> np.ndarray:
        return normal(len(self.cells), self.layer.channels if self.layer else NETWORK_FEATURES)

    def cotangent(self) -> np.ndarray:
        """Unlike the features, or their squares would sum past the largest float16."""
        return normal(*self.features().shape, seed=2)


@dataclasses.dataclass
class Outcome:
    """A library's answer to a task, in a form that does not depend on its order of rows."""

    values: list[np.ndarray]
    seconds: dict[str, float]  # "wall" and "device"

    def distance(self, other: "Outcome") -> float:
        """The largest relative error. NaN if anything is not finite."""
        pairs = zip(self.values, other.values, strict=True)
        return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))
