"""The two bilinear primitives of every convolution. Their derivatives are these two again.

Both take *links* after their two linear operands: the table and count of the output's rows, then
those of the input's rows. The second pair is read only by derivatives.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsparse.primitives.base import Function, Kernel, def_multilinear


class _Linked(Kernel):
    def function(self, backend: str, platform: str, exporting: bool = False) -> Function:
        run = super().function(backend, platform, exporting)
        return lambda *operands, **static: run(*operands[:4], **static)


_conv = _Linked("conv")
_kernel_grad = _Linked("kernel_grad")


def conv(features: Array, kernel: Array, *links: Array, exact: bool) -> Array:
    """Gathers ``features`` by the links, and multiplies by ``kernel[taps, in // groups, out]``."""
    return _conv(features, kernel, *links, exact=exact)[0]


def _conv_back(cotangent: Array, kernel: Array, links: Any, groups: int, **params: Any) -> Array:
    """The convolution from the output's rows back to the input's."""
    taps, group_in, _ = kernel.shape
    by_group = kernel[::-1].reshape(taps, group_in, groups, -1)
    transposed = jnp.transpose(by_group, (0, 3, 2, 1)).reshape(taps, -1, groups * group_in)
    return _conv(cotangent, transposed, *links[2:], *links[:2], **params)[0]


def _conv_to_features(
    cotangent: Array, features: Any, kernel: Array, *links: Any, **params: Any
) -> Array:
    return _conv_back(cotangent, kernel, links, features.aval.shape[1] // kernel.shape[1], **params)


def _conv_to_kernel(
    cotangent: Array, features: Array, kernel: Any, *links: Any, **params: Any
) -> Array:
    taps, group_in, _ = kernel.aval.shape
    groups = features.shape[1] // group_in
    return _kernel_grad(features, cotangent, *links, taps=taps, groups=groups, **params)[0]


def _grad_to_features(
    kernel: Array, _: Any, out: Array, *links: Any, taps: int, groups: int, **params: Any
) -> Array:
    return _conv_back(out, kernel, links, groups, **params)


def _grad_to_output(
    kernel: Array, features: Array, _: Any, *links: Any, taps: int, groups: int, **params: Any
) -> Array:
    return _conv(features, kernel, *links, **params)[0]


def_multilinear(_conv, _conv_to_features, _conv_to_kernel)
def_multilinear(_kernel_grad, _grad_to_features, _grad_to_output)
