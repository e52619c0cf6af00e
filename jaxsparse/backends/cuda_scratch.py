"""How much scratch memory each CUDA kernel needs. The handlers check what they are given.

These are bounds for every card and tile, so they need no driver, and an export runs anywhere.
"""

import math
from collections.abc import Callable
from typing import Any

from jaxsparse.backends.xla import Ints, accumulator

# The small fixed parts of an op, and the alignment of every part.
_SLACK = 32 << 10
# Per sorted key: two copies, the digit counts and the start of its group. Then its first position.
_KEY, _ORDER = 24, 8
# A convolution whose list of pairs might be larger runs in several batches of rows.
_MAX_PLAN = 512 << 20


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _unique_sites(coords: Any, *_: Any, **__: Any) -> int:
    return coords.shape[0] * (_KEY + _ORDER)


def _hard_voxelize(coords: Any, *_: Any, **__: Any) -> int:
    return 2 * _unique_sites(coords) + coords.shape[0]


def _window_sites(
    coords: Any, *_: Any, size: Ints, strides: Ints, dilation: Ints, transposed: bool, **__: Any
) -> int:
    fan = math.prod(
        k if transposed else (k - 1) * math.gcd(s, d) // s + 1
        for k, s, d in zip(size, strides, dilation, strict=True)
    )
    if coords.shape[0] * fan >= 2**31 - 1:
        raise ValueError(
            f"Each of {coords.shape[0]} rows may reach {fan} cells, and a GPU sorts fewer than "
            "2^31 at once. Lower the input's capacity, or use a smaller window."
        )
    return coords.shape[0] * fan * _KEY


def _is_thin(groups: int, group_in: int) -> bool:
    return groups > 1 and group_in < 8


def _padded_copy(rows: Any, groups: int) -> int:
    """Groups that are not whole 16-byte chunks are copied into ones that are."""
    size = rows.shape[1] // groups * rows.dtype.itemsize
    return rows.shape[0] * groups * _round_up(size, 16) if size % 16 else 0


def _conv(features: Any, kernel: Any, table: Any, *_: Any, **__: Any) -> int:
    (taps, group_in, channels), rows = kernel.shape, table.shape[1]
    groups = features.shape[1] // group_in
    if _is_thin(groups, group_in):
        return 0
    weights = taps * (channels + 127 * groups) * _round_up(group_in * kernel.dtype.itemsize, 128)
    sums = rows * channels * accumulator(kernel.dtype).itemsize
    split_sums = min(min(taps, 16) * sums, 264 * (96 << 10)) if taps > 1 else 0
    row_plan = 9 * taps + 1
    plan = max(min((rows + 256) * row_plan, _MAX_PLAN), 256 * row_plan)
    return _padded_copy(features, groups) + weights + split_sums + plan


def _kernel_grad(x: Any, cotangent: Any, *_: Any, taps: int, groups: int, **__: Any) -> int:
    (rows, channels), group_in = cotangent.shape, x.shape[1] // groups
    sums = taps * group_in * channels * accumulator(x.dtype).itemsize
    parts = min(rows // 512, 128, 1056 // taps)
    split_sums = min(parts * sums, 1056 * (64 << 10)) if parts > 1 else 0
    if _is_thin(groups, group_in):
        return split_sums
    return split_sums + _padded_copy(x, groups) + _padded_copy(cotangent, groups)


def _segment_sum(values: Any, *_: Any, capacity: int) -> int:
    return _unique_sites(values) + 4 * capacity


def _column_sums(x: Any, *_: Any) -> int:
    return min(x.shape[0] // 64 + 1, 512) * 2 * x.shape[1] * accumulator(x.dtype).itemsize


_BYTES: dict[str, Callable[..., int]] = {
    "unique_sites": _unique_sites,
    "hard_voxelize": _hard_voxelize,
    "window_sites": _window_sites,
    "conv": _conv,
    "kernel_grad": _kernel_grad,
    "segment_sum": _segment_sum,
    "moments": _column_sums,
    "affine_sums": _column_sums,
}


def scratch_bytes(op: str, *operands: Any, **static: Any) -> int:
    """Bytes of scratch for ``op``, from shapes alone."""
    return _BYTES[op](*operands, **static) + _SLACK if op in _BYTES else 16
