import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import jaxsparse as js
from jaxsparse import models
from tests.models.reference import conv, norm, randomized, table
from tests.support import assert_close, keys, tensor

pytestmark = pytest.mark.usefixtures("full_precision")


def abstract(network, *args, **kwargs):
    return nnx.eval_shape(lambda: network(*args, **kwargs, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "count"),
    [
        ("SparseResNet21D", (4,), {}, 2_693_920),
        ("SparseResUNet42", (4,), {}, 21_721_472),
        ("MinkUNet14", (3, 20), {}, 11_580_852),
        ("MinkUNet18", (3, 20), {}, 21_704_244),
        ("MinkUNet18", (3, 20), {"stem_kernel_size": 1}, 21_692_340),
        ("MinkUNet34C", (3, 20), {}, 37_856_052),
        ("MinkUNet14A", (3, 20), {}, 8_024_500),
        ("MinkUNet18A", (3, 20), {}, 15_493_172),
        ("VoxelBackBone8x", (4,), {}, 711_872),
        ("VoxelResBackBone8x", (5,), {}, 2_695_312),
        ("VoxelResBackBone8x", (5,), {"use_bias": False}, 2_694_352),
        ("PillarVFE", (4,), {}, 768),
        ("PillarVFE", (5,), {}, 832),
        ("PillarVFE", (5,), {"widths": (64, 64), "centre_axes": 2}, 4_608),
        ("LargeKernel3D", (5,), {}, 11_727_056),
        ("LargeKernel3D", (5,), {"kernel_sizes": (7, 7, 7, 3), "grouped_stages": 3}, 10_322_512),
        ("FocalVoxelBackBone8x", (4,), {}, 938_896),
        ("FocalVoxelBackBone8x", (4,), {"focal": {"hidden_features": 64}}, 1_191_136),
    ],
)
def test_has_as_many_parameters_as_the_original(name, args, kwargs, count):
    model = abstract(getattr(models, name), *args, **kwargs)
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == count


def test_resnet_matches_numpy_and_its_default_capacities_hold_scattered_points():
    model = randomized(abstract(models.SparseResNet21D, 4, width_multiplier=0.125))
    x = js.shift(tensor(0, 30, (60, 60, 60), 4, samples=2), -30)
    stages = nnx.jit(lambda model, x: model(x))(model, x)

    def unit(layer, cells, strides=None, skip=None):
        size, sites = layer.conv.kernel.shape[:3], cells
        if strides:  # no padding: every cell whose window, from strides * cell on, holds an input
            taps = np.array(list(itertools.product(*map(range, size))))
            reached = ((key[0], divmod(key[1:] - tap, strides)) for key in cells for tap in taps)
            sites = sorted({(b, *cell.tolist()) for b, (cell, rest) in reached if not rest.any()})
        out = conv(cells, layer.conv.kernel[...], sites, strides or 1, 0 if strides else 1)
        out = norm(layer.norm, out) + (0 if skip is None else np.array([*skip.values()]))
        return dict(zip(sites, np.maximum(out, 0), strict=True))

    cells = table(x)
    for found, stage, strides in zip(stages, model.stages, [0, 2, 2, 2, (1, 2, 1)], strict=True):
        cells = unit(stage.layers[0], cells, strides)
        for block in stage.layers[1:]:
            cells = unit(block.second, unit(block.first, cells), skip=cells)
        assert keys(found) == list(cells)
        assert_close(np.asarray(found.features)[: len(cells)], np.array([*cells.values()]))
        assert found.capacity <= 8 * x.capacity
    assert stages[3].count > 4 * x.count


def test_a_backbone_exports_with_its_named_outputs():
    model = randomized(abstract(models.VoxelBackBone8x, widths=(2, 2, 2, 2), out_features=2))
    x = jax.eval_shape(lambda: tensor(0, 8, (8, 8, 40), 4, spatial_shape=(8, 8, 40)))
    saved = jax.export.deserialize(js.export(model, x).serialize())
    assert saved.out_tree.unflatten(saved.out_avals).out.spatial_shape == (1, 1, 2)


def shape_of(model, shape):
    def run(model):
        x = js.SparseTensor.from_coords([[0, 0, 0]], np.ones((1, 4), "f"), spatial_shape=shape)
        return model(x).out

    return nnx.eval_shape(run, model).spatial_shape


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({}, (41, 1600, 1408), "may be reversed.*axes='zyx'"),
        ({}, (80, 1024, 512), "may be reversed"),
        ({"axes": "zyx"}, (1408, 1600, 40), "may be reversed.*axes='xyz'"),
        ({"spatial_shape": (64, 48, 40)}, (41, 48, 64), "may be reversed"),
        ({"spatial_shape": (1408, 1600, 40)}, (704, 1600, 80), "Check bounds and voxel_size"),
    ],
)
def test_backbone_names_swapped_axes(options, shape, message):
    with pytest.raises(ValueError, match=message):
        shape_of(abstract(models.VoxelBackBone8x, **options), shape)


@pytest.mark.parametrize(
    ("options", "shape", "out"),
    [
        ({}, (8, 1600, 40), (1, 200, 2)),
        ({}, (40, 40, 400), (5, 5, 24)),
        ({"spatial_shape": (40, 400, 400)}, (40, 400, 400), (5, 50, 24)),
    ],
)
def test_backbone_takes_narrow_and_tall_crops(options, shape, out):
    assert shape_of(abstract(models.VoxelBackBone8x, **options), shape) == out


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (models.SparseResNet21D, {"width_multiplier": 0.01}, "at least 1/16"),
        (models.VoxelBackBone8x, {"widths": (8, 8)}, "4 stages"),
        (models.VoxelBackBone8x, {"axes": "yxz"}, "axes must be one of"),
        (models.LargeKernel3D, {"kernel_sizes": (7,)}, "4 stages"),
        (models.LargeKernel3D, {"kernel_sizes": (4, 3, 3, 3)}, "odd kernel_size"),
        (models.PillarVFE, {"widths": (5, 8)}, "all even but the last"),
        (models.FocalVoxelBackBone8x, {"focal": {"threshold": 2}}, "from 0 to 1"),
    ],
)
def test_bad_options_are_named(network, options, message):
    with pytest.raises(ValueError, match=message):
        abstract(network, **options)
