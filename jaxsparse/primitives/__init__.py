"""The kernels as JAX primitives, with their derivative, batching and sharding rules."""

from jaxsparse.primitives.base import Kernel
from jaxsparse.primitives.conv import conv
from jaxsparse.primitives.faults import enforce, share
from jaxsparse.primitives.norm import affine, moments, normalize
from jaxsparse.primitives.rows import concat, segment_sum, take_rows

# These give only integers, so they need no derivatives.
locate = Kernel("locate")
unique_sites = Kernel("unique_sites")
hard_voxelize = Kernel("hard_voxelize")
window_sites = Kernel("window_sites")
kernel_map = Kernel("kernel_map")

__all__ = [
    "affine",
    "concat",
    "conv",
    "enforce",
    "hard_voxelize",
    "kernel_map",
    "locate",
    "moments",
    "normalize",
    "segment_sum",
    "share",
    "take_rows",
    "unique_sites",
    "window_sites",
]
