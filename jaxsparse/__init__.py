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
from jaxsparse.ops.geometry import collapse, crop, flip, permute_axes, shift
from jaxsparse.ops.hard_voxelize import Voxels, hard_voxelize
from jaxsparse.ops.maps import KernelMap, kernel_map
from jaxsparse.ops.pool import avg_pool, max_pool, subdivide, sum_pool, unpool, upsample
from jaxsparse.ops.prune import prune, top_k, top_k_mask
from jaxsparse.ops.samples import broadcast, global_pool, sample_counts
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
    "avg_pool",
    "broadcast",
    "check",
    "collapse",
    "concat",
    "conv_transpose",
    "convolve",
    "crop",
    "devoxelize",
    "flip",
    "global_pool",
    "hard_voxelize",
    "inverse_conv",
    "kernel_map",
    "max_pool",
    "models",
    "multiply",
    "nn",
    "options",
    "permute_axes",
    "prune",
    "read_points",
    "sample_counts",
    "shift",
    "strided_conv",
    "subdivide",
    "submanifold_conv",
    "sum_pool",
    "top_k",
    "top_k_mask",
    "unpool",
    "upsample",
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
