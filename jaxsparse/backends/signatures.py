"""The results of each kernel, from its operands' shapes and its static keywords."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct as Spec

from jaxsparse.backends.xla import accumulator

Specs = tuple[Spec, ...]


def _ints(*shapes: tuple[int, ...]) -> Specs:
    return tuple(Spec(shape, np.int32) for shape in shapes)


def _unique_sites(coords: Any, *_: Any, capacity: int) -> Specs:
    size, ndim = coords.shape
    return _ints((capacity, ndim), (capacity,), (size,), (capacity,), (capacity,), (2,))


def _hard_voxelize(coords: Any, *_: Any, capacity: int, max_points: int, **__: Any) -> Specs:
    ndim = coords.shape[1]
    return _ints((capacity, ndim), (capacity,), (capacity, max_points), (capacity,), (4,))


def _window_sites(coords: Any, *_: Any, capacity: int, **__: Any) -> Specs:
    return _ints((capacity, coords.shape[1]), (capacity,), (2,))


def _kernel_map(*sites: Any, offsets: tuple[int, ...], reverse: bool, **_: Any) -> Specs:
    (rows, ndim), (fine_rows, _ndim) = sites[0].shape, sites[3].shape
    runs = len(offsets) // ndim
    return _ints((runs, rows, 2), (runs, fine_rows if reverse else 0, 2))


def _conv(features: Any, kernel: Any, table: Any, *_: Any, **__: Any) -> Specs:
    return (Spec((table.shape[1], kernel.shape[2]), features.dtype),)


def _conv_back(cotangent: Any, kernel: Any, table: Any, *_: Any, groups: int, **__: Any) -> Specs:
    return (Spec((table.shape[1], groups * kernel.shape[1]), cotangent.dtype),)


def _kernel_grad(x: Any, cotangent: Any, *_: Any, taps: int, groups: int, **__: Any) -> Specs:
    return (Spec((taps, x.shape[1] // groups, cotangent.shape[1]), x.dtype),)


def _segment_sum(values: Any, *_: Any, capacity: int) -> Specs:
    return (Spec((capacity, values.shape[1]), values.dtype),)


def _concat(_: Any, *parts: Any) -> Specs:
    return (Spec((parts[0].shape[0], sum(part.shape[1] for part in parts)), parts[0].dtype),)


def _channel_pair(x: Any, *_: Any) -> Specs:
    return (Spec((2, x.shape[1]), accumulator(x.dtype)),)


def _affine(x: Any, *_: Any, **__: Any) -> Specs:
    return (Spec(x.shape, x.dtype),)


def _affine_grad(x: Any, *_: Any, residual: bool) -> Specs:
    return Spec(x.shape, x.dtype), Spec(x.shape if residual else (0, x.shape[1]), x.dtype)


RESULTS: dict[str, Callable[..., Specs]] = {
    "locate": lambda points, _: _ints(points.shape),
    "unique_sites": _unique_sites,
    "hard_voxelize": _hard_voxelize,
    "window_sites": _window_sites,
    "kernel_map": _kernel_map,
    "conv": _conv,
    "conv_back": _conv_back,
    "kernel_grad": _kernel_grad,
    "segment_sum": _segment_sum,
    "concat": _concat,
    "moments": _channel_pair,
    "affine": _affine,
    "affine_sums": _channel_pair,
    "affine_grad": _affine_grad,
    "raise_fault": lambda *_, **__: _ints(()),
}
