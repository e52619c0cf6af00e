"""Normalisation, bias, residual and ReLU in one pass, and their gradient in two.

The tangent is one linear primitive, whose transpose runs the native kernels. Forward mode and
higher orders differentiate the plain JAX definitions.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jaxsparse import _options
from jaxsparse.backends import xla
from jaxsparse.primitives.base import Kernel


def _tangent_definition(
    dx: Array,
    dterms: Array,
    dresidual: Array,
    x: Array,
    gate: Array,
    terms: Array,
    count: Array,
) -> tuple[Array]:
    """The tangent of ``affine``, from those of ``x``, (gain, bias) and the residual.

    The last two ``terms`` carry the change in the mean and variance where those are ``x``'s own.
    """
    mean, gain, mean_pull, variance_pull = terms
    centred = xla.masked(xla.masked(x, count).astype(mean.dtype) - mean, count)
    moved = xla.masked(dx, count).astype(mean.dtype)
    moved -= mean_pull * moved.sum(0) + centred * variance_pull * (centred * moved).sum(0)
    out = moved * gain + centred * dterms[0] + dterms[1]
    if len(dresidual):
        out += xla.masked(dresidual, count)
    return (xla.masked(jnp.where(gate > 0, out, 0) if len(gate) else out, count).astype(x.dtype),)


_moments = Kernel("moments")
_affine = Kernel("affine")
_sums = Kernel("affine_sums")
_grad = Kernel("affine_grad")
_tangent = Kernel(
    "affine_tangent",
    _tangent_definition,
    lambda dx, *_: (jax.ShapeDtypeStruct(dx.shape, dx.dtype),),
)
for _kernel in (_moments, _sums, _grad, _tangent):
    _kernel.differentiate_definition()


def _tangent_transpose(cotangents: Any, *operands: Any, backend: str) -> list[Array | None]:
    (g,), (*linear, x, gate, terms, count) = cotangents, operands
    if isinstance(g, ad.Zero):
        return [None] * len(operands)
    mean, gain, mean_pull, variance_pull = terms
    total, weighted = _sums(g, x, gate, mean, count, backend=backend)[0]
    back = jnp.stack([mean, gain, -gain * variance_pull * weighted, -gain * mean_pull * total])
    residual = ad.is_undefined_primal(linear[2]) and linear[2].aval.shape[0] > 0
    dx, dresidual = _grad(g, x, gate, back, count, residual=residual, backend=backend)
    found = zip(linear, (dx, jnp.stack([weighted, total]), dresidual), strict=True)
    return [value if ad.is_undefined_primal(arg) else None for arg, value in found] + [None] * 4


def _affine_jvp(primals: Any, tangents: Any, *, relu: bool, backend: str) -> Any:
    x, (mean, gain, _), _, count = primals
    dx, (dmean, dgain, dbias), dresidual = map(ad.instantiate_zeros, tangents[:3])
    (out,) = _affine(*primals, relu=relu, backend=backend)
    terms = jnp.stack([mean, gain, jnp.zeros_like(mean), jnp.zeros_like(mean)])
    dterms = jnp.stack([dgain, dbias - dmean * gain])
    gate = out if relu else _absent(x)
    return [out], _tangent(dx, dterms, dresidual, x, gate, terms, count, backend=backend)


ad.primitive_transposes[_tangent.primitive] = _tangent_transpose
ad.primitive_jvps[_affine.primitive] = _affine_jvp


def _absent(x: Array) -> Array:
    return jnp.zeros((0, x.shape[1]), x.dtype)


def moments(x: Array, count: Array) -> Array:
    """The mean and biased variance of the live rows, ``[2, channels]``."""
    return _moments(x, count)[0]


def affine(
    x: Array, terms: Array, count: Array, *, residual: Array | None = None, relu: bool = False
) -> Array:
    """``(x - mean) * gain + bias + residual`` for ``terms = (mean, gain, bias)``, then ReLU."""
    return _affine(x, terms, _absent(x) if residual is None else residual, count, relu=relu)[0]


def normalize(
    x: Array,
    scale: Array,
    bias: Array,
    count: Array,
    *,
    epsilon: float,
    residual: Array | None = None,
    relu: bool = False,
) -> tuple[Array, Array]:
    """``affine`` with the moments of ``x`` itself. Also returns those, with no gradient."""
    residual = _absent(x) if residual is None else residual
    backend = _options.current().backend
    return _normalize(epsilon, relu, backend, x, scale, bias, residual, count)


def _normalize_primal(
    epsilon: float, relu: bool, backend: str, *operands: Array
) -> tuple[Array, Array]:
    x, scale, bias, residual, count = operands
    (stats,) = _moments(x, count, backend=backend)
    terms = jnp.stack([stats[0], scale * lax.rsqrt(stats[1] + epsilon), bias])
    return _affine(x, terms, residual, count, relu=relu, backend=backend)[0], stats


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _normalize(epsilon: float, relu: bool, backend: str, *operands: Array) -> tuple[Array, Array]:
    return _normalize_primal(epsilon, relu, backend, *operands)


@_normalize.defjvp
def _normalize_jvp(epsilon: float, relu: bool, backend: str, primals: Any, tangents: Any) -> Any:
    (x, scale, _, _, count), (dx, dscale, dbias, dresidual, _) = primals, tangents
    out, stats = _normalize_primal(epsilon, relu, backend, *primals)
    inverse = lax.rsqrt(stats[1] + epsilon)
    share = jnp.ones_like(inverse) / jnp.maximum(count, 1).astype(inverse.dtype)
    terms = jnp.stack([stats[0], scale * inverse, share, share * inverse * inverse])
    dterms = jnp.stack([dscale * inverse, dbias])
    gate = out if relu else _absent(x)
    (dout,) = _tangent(dx, dterms, dresidual, x, gate, terms, count, backend=backend)
    return (out, lax.stop_gradient(stats)), (dout, jnp.zeros_like(stats))
