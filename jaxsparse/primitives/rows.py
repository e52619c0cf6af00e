"""Joining rows, gathering them and summing into them. The last two are each other's transpose.

XLA's own transpose of a gather adds with float atomics on a GPU, whose order changes between runs.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jaxsparse._arguments import is_float
from jaxsparse.backends import xla
from jaxsparse.primitives.base import Kernel, def_multilinear

_sum = Kernel("segment_sum")
_take = Kernel(
    "take_rows",
    lambda values, rows: (xla.take(values, rows),),
    lambda values, rows: (jax.ShapeDtypeStruct((*rows.shape, values.shape[1]), values.dtype),),
)
_concat = Kernel("concat")
_concat.differentiate_definition()


def take_rows(values: Array, rows: Array) -> Array:
    """``values[rows]`` for ``values[capacity, channels]``, with zeros for rows outside it."""
    if not is_float(values.dtype):
        return xla.take(values, rows)
    return _take(values, rows.ravel())[0].reshape(*rows.shape, values.shape[1])


def segment_sum(values: Array, rows: Array, capacity: int) -> Array:
    """Adds float ``values[n, channels]`` into ``rows[n]``, in input order."""
    return _sum(values, rows, capacity=capacity)[0]


def concat(parts: Sequence[Array], count: Array) -> Array:
    """Float ``parts[capacity, channels]`` side by side; all NaN if ``count`` is negative."""
    return _concat(count, *parts)[0]


def _take_transpose(cotangent: Array, values: Any, rows: Array, *, backend: str) -> Array:
    return _sum(cotangent, rows, capacity=values.aval.shape[0], backend=backend)[0]


def _sum_transpose(cotangent: Array, _: Any, rows: Array, *, capacity: int, backend: str) -> Array:
    return _take(cotangent, rows, backend=backend)[0]


def_multilinear(_take, _take_transpose)
def_multilinear(_sum, _sum_transpose)
