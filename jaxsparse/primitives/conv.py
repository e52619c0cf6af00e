"""The three bilinear primitives of every convolution. Their derivatives are these three again.

Each gives one of the output, the features' cotangent and the kernel's from the other two. They take
*links* after their two linear operands: the table and count of the rows that they go through, then
those of the other side's rows. The second pair is read only by derivatives.
"""

from typing import Any

from jax import Array

from jaxsparse.primitives.base import Function, Kernel, def_multilinear


class _Linked(Kernel):
    def function(self, backend: str, platform: str, exporting: bool = False) -> Function:
        run = super().function(backend, platform, exporting)
        return lambda *operands, **static: run(*operands[:4], **static)


_conv = _Linked("conv")
_conv_back = _Linked("conv_back")
_kernel_grad = _Linked("kernel_grad")


def conv(features: Array, kernel: Array, *links: Array, exact: bool) -> Array:
    """Gathers ``features`` by the links, and multiplies by ``kernel[taps, in // groups, out]``."""
    return _conv(features, kernel, *links, exact=exact)[0]


def _reversed(links: Any) -> tuple[Any, ...]:
    return (*links[2:], *links[:2])


def _conv_to_features(
    cotangent: Array, features: Any, kernel: Array, *links: Any, **params: Any
) -> Array:
    groups = features.aval.shape[1] // kernel.shape[1]
    return _conv_back(cotangent, kernel, *_reversed(links), groups=groups, **params)[0]


def _conv_to_kernel(
    cotangent: Array, features: Array, kernel: Any, *links: Any, **params: Any
) -> Array:
    taps, group_in, _ = kernel.aval.shape
    groups = features.shape[1] // group_in
    return _kernel_grad(features, cotangent, *links, taps=taps, groups=groups, **params)[0]


def _back_to_output(
    features: Array, _: Any, kernel: Array, *links: Any, groups: int, **params: Any
) -> Array:
    return _conv(features, kernel, *_reversed(links), **params)[0]


def _back_to_kernel(features: Array, out: Array, kernel: Any, *links: Any, **params: Any) -> Array:
    return _kernel_grad(features, out, *_reversed(links), taps=kernel.aval.shape[0], **params)[0]


def _grad_to_features(
    kernel: Array, _: Any, out: Array, *links: Any, taps: int, groups: int, **params: Any
) -> Array:
    return _conv_back(out, kernel, *_reversed(links), groups=groups, **params)[0]


def _grad_to_output(
    kernel: Array, features: Array, _: Any, *links: Any, taps: int, groups: int, **params: Any
) -> Array:
    return _conv(features, kernel, *links, **params)[0]


def_multilinear(_conv, _conv_to_features, _conv_to_kernel)
def_multilinear(_conv_back, _back_to_output, _back_to_kernel)
def_multilinear(_kernel_grad, _grad_to_features, _grad_to_output)
