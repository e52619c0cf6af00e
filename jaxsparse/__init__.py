"""Sparse convolution on voxels and point clouds for JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxsparse._options import options
from jaxsparse._sites import Sites
from jaxsparse._status import CapacityError, Status, check
from jaxsparse._tensor import SparseTensor
from jaxsparse.io import PointCloud, read_points, write_points
from jaxsparse.ops.combine import add, concat, multiply
from jaxsparse.ops.conv import (
    conv_transpose,
    convolve,
    inverse_conv,
    strided_conv,
    submanifold_conv,
)
from jaxsparse.ops.hard_voxelize import Voxels, hard_voxelize
from jaxsparse.ops.maps import KernelMap, kernel_map
from jaxsparse.ops.voxelize import devoxelize, voxelize

if TYPE_CHECKING:
    from jaxsparse import models, nn

__version__ = "0.1.0"

__all__ = [
    "CapacityError",
    "KernelMap",
    "PointCloud",
    "Sites",
    "SparseTensor",
    "Status",
    "Voxels",
    "add",
    "check",
    "concat",
    "conv_transpose",
    "convolve",
    "devoxelize",
    "hard_voxelize",
    "inverse_conv",
    "kernel_map",
    "models",
    "multiply",
    "nn",
    "options",
    "read_points",
    "strided_conv",
    "submanifold_conv",
    "voxelize",
    "write_points",
]

# These import Flax or other heavy libraries, so they load on first use.
_LAZY = ("models", "nn")


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
