import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsparse as js
from tests.models.reference import conv, randomized, table
from tests.support import assert_close, tensor, with_nan_padding

pytestmark = pytest.mark.usefixtures("full_precision")

GROUPS = list(itertools.product([slice(0, 3), slice(3, 4), slice(4, 7)], repeat=3))


@pytest.fixture(scope="module")
def x():
    return with_nan_padding(tensor(0, 60, (6, 7, 8), 2, samples=2, capacity=64))


def layer_of(kind):
    return randomized(nnx.eval_shape(lambda: kind(2, 3, 7, rngs=nnx.Rngs(0))))


def group_means(kernel):
    out = np.array(kernel, np.float64)
    for group in GROUPS:
        out[group] = out[group].mean(axis=(0, 1, 2))
    return out


@pytest.mark.parametrize("training", [True, False])
def test_group_conv_averages_its_taps_only_in_training(x, training):
    layer, cells = layer_of(js.nn.SpatialGroupConv), table(x)
    if training:
        layer.train()

    def total(layer):
        features = layer(x).features
        return features.sum(), features

    grads, found = nnx.jit(nnx.grad(total, has_aux=True))(layer)
    used = group_means if training else np.asarray
    wanted = conv(cells, used(layer.block.kernel[...]), cells, padding=3)
    wanted += conv(cells, layer.branch.kernel[...], cells, padding=2, dilation=2)
    wanted += np.asarray(layer.block.bias[...] + layer.branch.bias[...])
    assert_close(found, np.pad(wanted, ((0, 4), (0, 0))))
    read = conv(cells, np.eye(686).reshape(7, 7, 7, 2, 686), cells, padding=3).sum(axis=0)
    assert_close(grads["block"]["kernel"][...], used(read.reshape(7, 7, 7, 2, 1).repeat(3, -1)))


def test_group_conv_starts_with_equal_taps_in_each_group():
    kernel = js.nn.SpatialGroupConv(2, 3, 7, rngs=nnx.Rngs(0)).block.kernel[...]
    assert_close(kernel, group_means(kernel))
    assert len(np.unique(kernel)) == 27 * 6


def test_group_conv_v2_sums_embedded_neighbours_by_group(x):
    layer, cells = layer_of(js.nn.SpatialGroupConvV2), table(x)
    kernel, embedding = np.asarray(layer.kernel[...]), np.asarray(layer.position_embedding[...])
    wanted = np.zeros((64, 3))
    wanted[:60] = layer.bias[...]
    for (row, site), other in itertools.product(enumerate(cells), cells):
        step = np.subtract(other[1:], site[1:])
        if other[0] == site[0] and abs(step).max() <= 3:
            embedded = cells[other] + (embedding[*step + 3] if step.any() else 0)
            wanted[row] += embedded @ kernel[*np.sign(step) + 1]
    assert_close(nnx.jit(lambda layer: layer(x).features)(layer), wanted)


def test_a_computed_kernel_of_17_cubed_and_its_gradient(backend):
    coords = np.array([[0, 0, 0], [8, -8, 3], [0, 0, 9]])
    stored = np.random.default_rng(0).standard_normal((19, 19, 19), "f")

    @jax.jit
    @jax.value_and_grad
    def total(stored):
        x = js.SparseTensor.from_coords(coords, jnp.array([[1.0], [10.0], [100.0]]))
        return js.submanifold_conv(x, stored[1:-1, 1:-1, 1:-1].T[..., None, None]).features.sum()

    wanted = np.zeros_like(stored)
    for site, (other, value) in itertools.product(coords, zip(coords, (1, 10, 100), strict=True)):
        if abs(other - site).max() <= 8:
            wanted[*(other - site)[::-1] + 9] += value
    assert_close(total(stored), ((wanted * stored).sum(), wanted))


def test_the_k7_map_takes_under_400_bytes_a_voxel():
    def pairs(coords):
        return js.kernel_map(js.SparseTensor.from_coords(coords, coords), 7)

    assert jax.eval_shape(pairs, np.zeros((135_000, 3), np.int32)).nbytes < 400 * 135_000
