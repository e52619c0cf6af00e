"""Each convolution against ``lax.conv_general_dilated``, in values and in every derivative.

Each case draws its window and channels from a seed. ``JAXSPARSE_SEEDS=20`` runs that many of each.
"""

import functools
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsparse as js
from tests.support import assert_close, cloud, keys

OPS = ("submanifold", "window", "floor", "inverse", "transposed")
SAMPLES = 2


class Case(NamedTuple):
    op: str
    shape: tuple  # of the fine grid
    size: tuple
    strides: tuple
    dilation: tuple
    padding: tuple
    channels: tuple  # groups, and each one's inputs and outputs

    @property
    def spans(self):
        return [(k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True)]

    @property
    def coarse_shape(self):
        axes = list(zip(self.shape, self.spans, self.strides, self.padding, strict=True))
        if self.op in ("submanifold", "floor"):
            return tuple(-(-n // s) for n, _, s, _ in axes)
        return tuple((n + sum(pad) - span) // s + 1 for n, span, s, pad in axes)

    @property
    def upwards(self):
        return self.op in ("inverse", "transposed")


def make_case(op, ndim, seed):
    rng = np.random.default_rng([OPS.index(op), ndim, seed])
    draw = lambda low, high: tuple(rng.integers(low, high + 1, ndim).tolist())  # noqa: E731
    size, dilation = draw(1, (7, 5, 3, 3)[ndim - 1]), draw(1, 3 if ndim < 4 else 2)
    dilation = dilation if rng.random() < 0.5 else (1,) * ndim
    shape = [(k - 1) * d + n for k, d, n in zip(size, dilation, draw(2, 12 // ndim), strict=True)]
    strides = (1,) * ndim if op == "submanifold" else draw(1, 3)
    padding = tuple(zip(draw(0, 2), draw(0, 2), strict=True))
    channels = (rng.choice([1, 1, 2, 3]), rng.choice([1, 3, 5, 20]), rng.choice([1, 3, 5, 20]))
    return Case(op, tuple(shape), size, strides, dilation, padding, tuple(map(int, channels)))


def dense_conv(case, dense, kernel, groups):
    """The definition. Going up, it convolves the dilated input with the flipped kernel."""
    ndim = len(case.shape)
    axes = list(
        zip(case.shape, case.coarse_shape, case.spans, case.strides, case.padding, strict=True)
    )
    if case.upwards:
        kernel, strides, spread = jnp.flip(kernel, range(ndim)), (1,) * ndim, case.strides
        padding = [(span - 1 - low, n - (m - 1) * s - 1 + low) for n, m, span, s, (low, _) in axes]
    else:
        strides, spread = case.strides, None
        padding = [(low, (m - 1) * s + span - n - low) for n, m, span, s, (low, _) in axes]
    last = (0, ndim + 1, *range(1, ndim + 1))
    layout = lax.ConvDimensionNumbers(last, (ndim + 1, ndim, *range(ndim)), last)
    return lax.conv_general_dilated(
        dense, kernel, strides, padding, spread, case.dilation, layout, groups, precision="highest"
    )


def sparse_conv(case, x, kernel, onto):
    common = {"padding": case.padding, "kernel_dilation": case.dilation, "precision": "highest"}
    common["feature_group_count"] = case.channels[0]
    if case.op == "submanifold":
        return js.submanifold_conv(x, kernel, **common)
    if case.op == "inverse":
        return js.inverse_conv(x, kernel, onto, case.strides, **common)
    if case.op == "transposed":
        return js.conv_transpose(x, kernel, case.strides, output_shape=case.shape, **common)
    return js.strided_conv(x, kernel, case.strides, rule=case.op, **common)


def derivatives(function, primals, tangents):
    """The value, forward mode, gradient, a Hessian product, and both of those last under vmap."""

    def loss(*args):
        return jnp.sin(function(*args) / 4).sum()

    gradient = jax.grad(loss, (0, 1))
    stacked = jax.tree.map(lambda a, b: jnp.stack([a, b]), primals, tangents)
    return {
        "forward": jax.jvp(function, primals, tangents),
        "second": jax.jvp(gradient, primals, tangents),
        "penalty": jax.grad(lambda *a: sum((g**2).sum() for g in gradient(*a)), (0, 1))(*primals),
        "mapped": jax.vmap(jax.value_and_grad(loss, (0, 1)))(*stacked),
    }


@functools.cache
def reference(case):
    """Inputs, and the sites and derivatives that the dense convolution gives. Backends share it."""
    groups, group_in, group_out = case.channels
    shape = case.coarse_shape if case.upwards else case.shape
    rows = lambda shape: int(np.clip(np.prod(shape) * SAMPLES // 3, 1, 40))  # noqa: E731
    coords, features, batch = cloud(0, rows(shape), shape, groups * group_in, samples=SAMPLES)
    onto = cloud(1, rows(case.shape), case.shape, 1, samples=SAMPLES)
    rng = np.random.default_rng(2)
    kernel = rng.normal(size=(*case.size, group_in, groups * group_out)).astype(np.float32)
    primals = (features, kernel)
    tangents = tuple(rng.normal(size=p.shape).astype(np.float32) for p in primals)

    def scatter(values):
        return jnp.zeros((SAMPLES, *shape, values.shape[1])).at[batch, *coords.T].set(values)

    @jax.jit
    def dense(primals, tangents):
        if case.op in ("window", "transposed"):
            marks = scatter(jnp.ones((len(coords), 1)))
            sites = dense_conv(case, marks, jnp.ones((*case.size, 1, 1)), 1)[..., 0] > 0
        else:
            cells = (onto[2], *onto[0].T) if case.upwards else (batch, *(coords // case.strides).T)
            out_shape = case.shape if case.upwards else case.coarse_shape
            sites = jnp.zeros((SAMPLES, *out_shape), bool).at[cells].set(True)

        def function(features, kernel):
            return jnp.where(
                sites[..., None], dense_conv(case, scatter(features), kernel, groups), 0
            )

        return sites, derivatives(function, primals, tangents)

    with jax.default_device(jax.devices("cpu")[0]):  # cuDNN has no fourth spatial axis
        wanted = jax.device_get(dense(primals, tangents))
    return (coords, batch, onto, primals, tangents), *wanted


@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXSPARSE_SEEDS", "1"))))
@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
@pytest.mark.parametrize("op", OPS)
def test_matches_the_dense_convolution(backend, op, ndim, seed):
    case = make_case(op, ndim, seed)
    inputs, sites, wanted = reference(case)

    @jax.jit
    def sparse(coords, batch, onto, primals, tangents):
        make = functools.partial(js.SparseTensor.from_coords, batch_size=SAMPLES)
        onto = make(*onto[:2], batch=onto[2], spatial_shape=case.shape)
        x = make(
            coords,
            jnp.arange(len(coords))[:, None],
            batch=batch,
            spatial_shape=case.coarse_shape if case.upwards else case.shape,
            scale=case.strides if case.upwards else 1,
            capacity=len(coords) + 3,
            reduce="first",
        )

        def convolved(features, kernel):
            rows = jnp.where(x.mask[:, None], features[x.features[:, 0]], jnp.nan)
            return sparse_conv(case, x.with_features(rows), kernel, onto)

        y = convolved(*primals)  # which builds the map that the calls below reuse
        return y, derivatives(lambda *args: convolved(*args).to_dense(), primals, tangents)

    y, found = sparse(*inputs)
    assert keys(y) == list(map(tuple, np.argwhere(sites).tolist())), case
    assert not np.asarray(y.features)[int(y.count) :].any()
    assert_close(found, wanted, 2e-5)
