"""Small inputs of the kinds that go wrong in other libraries, with results worked out on paper."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js
from tests.support import as_dict, keys, line, ones

pytestmark = pytest.mark.usefixtures("backend")


def taps(*values):
    return jnp.array(values, jnp.float32).reshape(-1, 1, 1)


@pytest.mark.parametrize("rows", [5, 0])
def test_nothing_left(rows):
    def run(features, kernel):
        x, at = js.voxelize(jnp.full((rows, 3), 9.0), features, 1.0, bounds=((0,) * 3, (4,) * 3))
        same = js.submanifold_conv(x, kernel)
        down = js.strided_conv(same, kernel, 2)
        up = js.inverse_conv(down, kernel, same, 2)
        return js.devoxelize(up, at).sum() + up.features.sum(), (x, same, down, up)

    gradients, tensors = jax.jit(jax.grad(run, (0, 1), has_aux=True))(
        jnp.ones((rows, 1)), ones(3, 3, 3)
    )
    assert [(int(x.count), bool(x.ok)) for x in tensors] == [(0, True)] * 4
    assert not any(np.any(gradient) for gradient in gradients)


def test_dilation_at_stride_1():
    x = line({3: 7}, spatial_shape=(8,))
    y = js.strided_conv(x, taps(1, 10, 100), 1, padding=2, kernel_dilation=2)
    assert (as_dict(y), y.spatial_shape) == ({1: 700, 3: 70, 5: 7}, (8,))


def test_dilation_is_not_ignored():
    y = js.submanifold_conv(line({0: 1, 1: 10, 2: 100}), ones(3), kernel_dilation=2)
    assert as_dict(y) == {0: 101, 1: 10, 2: 101}


def test_tap_order():
    assert as_dict(js.submanifold_conv(line({0: 1, 1: 10}), taps(1, 2, 3))) == {0: 32, 1: 21}


def test_swapped_axes_are_named():
    with pytest.raises(ValueError, match=r"150 on axis 0.* is 10\..*may be reversed"):
        js.SparseTensor.from_coords([[150, 20, 3]], [[1.0]], spatial_shape=(10, 200, 200))


def test_axes_are_kept():
    x, _ = js.voxelize(jnp.array([[7.5, 2.5, 0.5]]), [[1.0]], 1, bounds=((0, 0, 0), (8, 4, 1)))
    assert (keys(x), x.spatial_shape) == ([(0, 7, 2, 0)], (8, 4, 1))


@pytest.mark.parametrize("order", [(9, 1, 4), (4, 9, 1)])
def test_order_of_rows(order):
    y = js.strided_conv(line({cell: cell for cell in order}), ones(2), 2)
    assert list(as_dict(y).items()) == [(0, 1), (2, 4), (4, 9)]


def test_duplicates_merge():
    x = line([(2, 1), (2, 5), (3, 10)])
    assert as_dict(x) == {2: 3, 3: 10}
    assert as_dict(js.submanifold_conv(x, ones(3))) == {2: 13, 3: 13}


def test_gradient_of_duplicates():
    def merged(features):
        return js.SparseTensor.from_coords([[-4], [-4], [9]], features, capacity=16)

    features = jnp.array([[2.0], [6.0], [1.0]])
    assert as_dict(merged(features)) == {-4: 4, 9: 1}
    assert merged(features).features.ravel().tolist() == [4, 1] + [0] * 14
    assert jax.grad(lambda f: merged(f).features.sum())(features).ravel().tolist() == [0.5, 0.5, 1]


def test_gradient_of_a_voxel_mean():
    points = jnp.array([[0.1], [0.2], [0.3], [1.5]])
    gradient = jax.grad(lambda p: js.voxelize(p, p, 1.0)[0].features.sum())(points)
    np.testing.assert_allclose(gradient.ravel(), [1 / 3, 1 / 3, 1 / 3, 1], rtol=1e-6)


def test_grid_of_more_than_2_to_the_32_cells():
    grid = {"spatial_shape": (65536, 65536), "batch_size": 8, "batch": [7, 0]}
    x = js.SparseTensor.from_coords([[65535, 65534], [0, 0]], [[4.0], [1.0]], **grid)
    y = js.strided_conv(x, ones(2, 2), 2)
    assert (keys(y), y.features.ravel().tolist()) == ([(0, 0, 0), (7, 32767, 32767)], [1, 4])


def test_axis_shorter_than_the_kernel():
    x = js.SparseTensor.from_coords([[0, 0, 0]], [[1.0]], spatial_shape=(2, 16, 16))
    with pytest.raises(ValueError, match=r"Axis 0 has size 2.*padding \(0, 0\).*kernel.* 3"):
        jax.eval_shape(lambda: js.strided_conv(x, ones(3, 1, 1), (2, 1, 1), padding=0))


@pytest.mark.parametrize(("size", "wanted"), [(9, [11, 11]), (7, [1, 10])])
def test_many_taps(size, wanted):
    x = js.SparseTensor.from_coords([[0, 0, 0], [4, 4, 4]], [[1.0], [10.0]])
    assert js.submanifold_conv(x, ones(size, size, size)).features.ravel().tolist() == wanted


@pytest.mark.parametrize(("shape", "wanted"), [((8,), {3: 1}), (None, {3: 1, 4: 1})])
def test_far_edge(shape, wanted):
    assert as_dict(js.strided_conv(line({7: 1}, spatial_shape=shape), ones(3), 2)) == wanted


@pytest.mark.parametrize("size", [7, 8])
def test_shape_is_restored(size):
    x = line({6: 1}, spatial_shape=(size,))
    y = js.inverse_conv(js.strided_conv(x, ones(3), 2), ones(3), x, 2)
    assert (as_dict(y), y.spatial_shape, y.scale) == ({6: 1}, (size,), (1,))


def test_different_sites():
    x, y = line({0: 1, 2: 2}), line({2: 10, 5: 20})
    with pytest.raises(ValueError, match="join="):
        x + y
    assert as_dict(js.add(x, y, join="union")) == {0: 1, 2: 12, 5: 20}
    assert as_dict(js.add(x, y, join="intersection")) == {2: 12}


def test_strided_residual():
    x = line({2: 1, 5: 10}, spatial_shape=(8,))
    y = js.add(js.strided_conv(x, ones(3), 2), js.strided_conv(x, ones(1), 2), join="union")
    assert as_dict(y) == {1: 2, 2: 10, 3: 10}


def test_equal_sites_built_apart():
    assert as_dict(line({3: 2, 1: 5}) * line({1: 10, 3: 100}, capacity=4)) == {1: 50, 3: 200}


def test_given_output_sites():
    x = line({1: 3, 4: 5})
    y = js.convolve(x, taps(2), js.kernel_map(x, 1, onto=line({4: 0, 6: 0})))
    assert as_dict(y) == {4: 10, 6: 0}


def test_sample_index_after_sharding():
    with pytest.raises(ValueError, match=r"sample index 3.*batch_size is 2"):
        line({0: 1, 1: 1}, batch=[2, 3], batch_size=2)


def test_no_race_in_the_pipeline():
    block = np.array(list(itertools.product(range(10), repeat=3)))
    x = js.SparseTensor.from_coords(block, jnp.ones((1000, 128), jnp.float16))
    for _ in range(3):
        y = js.strided_conv(x, jnp.ones((2, 2, 2, 128, 128), jnp.float16), 2, capacity=125)
        assert int(y.count) == 125
        assert (np.asarray(y.features) == 1024).all()


def test_mixed_dtypes():
    x = js.SparseTensor.from_coords([[0], [1]], jnp.ones((2, 18), jnp.float16))
    y = js.submanifold_conv(x, jnp.ones((3, 18, 7)))
    assert (y.features.dtype, y.features.tolist()) == (jnp.float32, [[36] * 7] * 2)


def test_coordinates_at_the_limit():
    x = line({-(2**30): 1, 2**30 - 1: 10, 2**30: 100})
    assert list(as_dict(js.submanifold_conv(x, ones(3))).values()) == [1, 110, 110]
    assert as_dict(js.strided_conv(x, ones(2), 2)) == {-(2**29): 1, 2**29 - 1: 10, 2**29: 100}
    with pytest.raises(ValueError, match=r"conv_transpose.*2\^30"):
        js.conv_transpose(x, ones(2), 2)


def test_box_at_the_limit():
    corner = -(2**30)
    x = js.SparseTensor.from_coords([[corner, corner], [2**30 - 1, 2**30 - 2]], [[1.0], [2.0]])
    assert js.submanifold_conv(x, ones(5, 5)).features.ravel().tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"too far apart.*2\^62"):
        js.SparseTensor.from_coords([[corner, corner], [2**30 - 1, 2**30 - 1]], [[1.0], [2.0]])


def test_voxelizer_caps():
    points = np.float32([[3.5], [0.5], [3.6], [1.5], [3.7]])
    voxels = js.hard_voxelize(points, 1.0, ([0], [4]), max_points=2, max_voxels=2)
    assert voxels.sites.coords.tolist() == [[0], [3]]
    np.testing.assert_array_equal(voxels.points[..., 0], np.float32([[0.5, 0], [3.5, 3.6]]))
    assert (int(voxels.dropped_voxels), int(voxels.dropped_points)) == (1, 2)
