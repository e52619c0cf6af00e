"""Inputs that every library makes for itself, identically. Needs only NumPy."""

from typing import NamedTuple

import numpy as np


class Layer(NamedTuple):
    """A cubic convolution that keeps its width. Strided and inverse ones have stride 2."""

    kind: str  # "submanifold", "strided" or "inverse"
    size: int
    channels: int

    def __str__(self) -> str:
        return f"{self.kind} k{self.size}, {self.channels}"

    def kernel(self) -> np.ndarray:
        """``[size, size, size, in, out]``."""
        return normal(*[self.size] * 3, self.channels, self.channels, seed=1) / self.channels


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    """Seeded float32 noise."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def in_row_order(coords: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both arrays, sorted as jaxsparse sorts its rows."""
    order = np.lexsort(coords.T[::-1])
    return coords[order], values[order]
