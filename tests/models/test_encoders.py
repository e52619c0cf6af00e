import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsparse as js
from jaxsparse import models
from tests.models.reference import norm, randomized
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("full_precision")

LOW, HIGH, SIZE = np.array([0, -2, -3]), np.array([3, 2, 1]), np.array([0.5, 1, 4])


def voxelized(size=SIZE, bounds=(LOW, HIGH), **options):
    rng = np.random.default_rng(0)
    points = rng.uniform([*LOW, 0], [*HIGH, 1], (70, 4)).astype(np.float32)
    options |= {"batch": np.arange(70) % 2, "batch_size": 2, "max_points": 3, "max_voxels": 24}
    return js.hard_voxelize(points, size, bounds, **options)


@pytest.fixture(scope="module")
def voxels():
    found = jax.jit(voxelized)()
    empty = np.arange(3) >= np.asarray(found.num_points)[:, None]
    return dataclasses.replace(found, points=jnp.where(empty[..., None], jnp.nan, found.points))


def kept(voxels):
    count, points = int(voxels.sites.count), np.asarray(voxels.points, np.float64)
    return [slots[:size] for slots, size in zip(points, voxels.num_points[:count], strict=False)]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float16", 1e-3)])
def test_mean_encoder_averages_the_filled_slots(voxels, dtype, tolerance):
    x = jax.jit(lambda: models.MeanVFE()(voxelized(dtype=dtype)))()
    wanted = np.array([points.mean(axis=0) for points in kept(voxels)])
    assert x.features.dtype == dtype
    assert_close(x.features, np.pad(wanted, ((0, 48 - len(wanted)), (0, 0))), tolerance)


@pytest.mark.parametrize(
    ("widths", "centre_axes", "training"), [((6,), 3, False), ((4, 6), 2, True)]
)
def test_pillar_encoder_and_scatter_match_numpy(voxels, widths, centre_axes, training):
    options = {"widths": widths, "centre_axes": centre_axes}
    model = randomized(nnx.eval_shape(lambda: models.PillarVFE(4, **options, rngs=nnx.Rngs(0))))
    if training:
        model.train()
    pillars = kept(voxels)
    coords, batch = (
        np.asarray(a)[: len(pillars)] for a in (voxels.sites.coords, voxels.sites.batch)
    )
    slots = np.zeros((len(pillars), 3, 7 + centre_axes))
    for row, points in enumerate(pillars):
        xyz, centre = points[:, :3], (coords[row] + 0.5) * SIZE + LOW
        parts = [points, xyz - xyz.mean(axis=0), (xyz - centre)[:, :centre_axes]]
        slots[row, : len(points)] = np.hstack(parts)
    for layer in model.layers:
        slots = np.maximum(
            norm(layer.norm, slots @ np.asarray(layer.linear.kernel[...]), training), 0
        )
        top = slots.max(axis=1)
        slots = np.dstack([slots, top[:, None].repeat(3, axis=1)])
    wanted = np.zeros((2, 6, 4, 6))
    wanted[batch, :, coords[:, 1], coords[:, 0]] = top
    view = nnx.jit(lambda model: models.birds_eye_view(model(voxels), layout="bcyx"))(model)
    assert_close(view, wanted)
    assert len(pillars) < voxels.sites.capacity


@pytest.mark.parametrize(
    ("size", "bounds", "message"),
    [
        (SIZE[::-1], (LOW[::-1], HIGH[::-1]), "axes may be reversed"),
        (SIZE[::-1], ((0, -2, -3), (40, 2, 1)), "axes may be reversed"),
        (1, (LOW, HIGH), "as high as bounds"),
    ],
)
def test_pillar_encoder_names_a_grid_that_is_not_of_pillars(size, bounds, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: models.PillarVFE(4, rngs=nnx.Rngs(0))(voxelized(size, bounds)))
