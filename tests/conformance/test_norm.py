"""Batch norm against the textbook formula on the live rows alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsparse as js
from tests.support import assert_close, line, tensor, with_nan_padding

ROWS, CAPACITY, CHANNELS = 37, 50, 5


def derivatives(function, primals, tangents):
    gradient = jax.grad(lambda *args: jnp.sin(function(*args)).sum(), range(4))
    penalty = jax.grad(lambda *args: jnp.square(gradient(*args)[0]).sum(), range(4))
    return (
        jax.jvp(function, primals, tangents),
        jax.jvp(gradient, primals, tangents),
        penalty(*primals),
    )


@pytest.mark.parametrize(("stored", "fused"), [(False, False), (False, True), (True, True)])
def test_values_and_derivatives(backend, stored, fused):
    x = tensor(0, ROWS, (9, 9), CHANNELS, capacity=CAPACITY)
    rng = np.random.default_rng(1)
    shapes = [(ROWS, CHANNELS), (CHANNELS,), (CHANNELS,), (ROWS, CHANNELS)]
    primals, tangents = (
        tuple(rng.normal(1, 2, s).astype(np.float32) for s in shapes) for _ in "ab"
    )

    def plain(features, scale, bias, residual):
        mean, variance = (0.5, 2.0) if stored else (features.mean(0), features.var(0))
        out = (features - mean) / jnp.sqrt(variance + 1e-5) * scale + bias
        return jnp.pad(
            jax.nn.relu(out + residual) if fused else out, ((0, CAPACITY - ROWS), (0, 0))
        )

    def sparse(features, scale, bias, residual):
        def padded(rows):
            return x.with_features(
                jnp.pad(rows, ((0, CAPACITY - ROWS), (0, 0)), constant_values=jnp.nan)
            )

        norm = js.nn.BatchNorm(CHANNELS, use_running_average=stored, rngs=nnx.Rngs(0))
        norm.scale[...], norm.bias[...] = scale, bias
        norm.mean[...], norm.var[...] = jnp.full(CHANNELS, 0.5), jnp.full(CHANNELS, 2.0)
        return norm(
            padded(features), residual=padded(residual) if fused else None, relu=fused
        ).features

    run = jax.jit(derivatives, static_argnums=0)
    assert_close(run(sparse, primals, tangents), run(plain, primals, tangents), 2e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_running_statistics_are_float32_and_survive_a_large_mean(backend, dtype):
    x = tensor(0, ROWS, (9, 9), CHANNELS, capacity=CAPACITY)
    x = with_nan_padding((x + 1000).astype(dtype))
    norm = js.nn.BatchNorm(CHANNELS, momentum=0.5, dtype=dtype, rngs=nnx.Rngs(0))
    assert norm(x).features.dtype == dtype
    live = np.asarray(x.features, np.float64)[:ROWS]
    assert norm.mean.dtype == norm.var.dtype == jnp.float32
    assert_close((norm.mean[...], norm.var[...]), (live.mean(0) / 2, (live.var(0) + 1) / 2), 1e-4)


def test_no_live_rows(backend):
    x = with_nan_padding(line({1: 2, 3: 4}, mask=[False, False]))
    norm = js.nn.BatchNorm(1, rngs=nnx.Rngs(0))
    gradients = nnx.grad(lambda norm, f: norm(x.with_features(f)).features.sum(), argnums=(0, 1))(
        norm, x.features
    )
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(gradients))
    assert (norm.mean[...].tolist(), norm.var[...].tolist()) == ([0], [1])
