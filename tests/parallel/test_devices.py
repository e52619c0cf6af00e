import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P, lax

import jaxsparse as js
from tests.parallel import training
from tests.parallel.training import COORDS, FEATURES, mesh, sharded
from tests.support import assert_close, ones


def on_devices(function, out_specs=P("d")):  # noqa: B008
    return jax.jit(jax.shard_map(function, mesh=mesh(), in_specs=P("d"), out_specs=out_specs))


def test_data_parallel_training_equals_one_device():
    training.check_data_parallel()


def test_training_on_a_split_scene_equals_one_device():
    training.check_split_scene()


def test_two_processes_agree_with_one_device():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = os.environ["XLA_FLAGS"].replace("device_count=4", "device_count=2")
    plain = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.parallel.training", address, str(rank)],
            cwd=Path(__file__).parents[2],
            env={**plain, "XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=400)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all("agreed" in output for output in outputs), "\n".join(outputs)


@pytest.mark.parametrize("backend", ["native", "xla"], indirect=True)
def test_windows_that_cross_the_cuts(backend):
    rng = np.random.default_rng(1)
    kernels = [rng.normal(size=(k, 1, 2, 3, 3)).astype(np.float32) / 3 for k in (4, 3, 3)]

    def layers(x, rows):
        x = js.submanifold_conv(x, kernels[0], kernel_dilation=(2, 1, 1))
        low = js.strided_conv(x, kernels[1], 2)
        return js.devoxelize(js.inverse_conv(low, kernels[2], x, 2), rows), low.count[None]

    scene = js.parallel.split_scene(COORDS, FEATURES, devices=4, align=4)
    found, counts = on_devices(lambda scene: layers(*scene.local("d")))(scene)
    wanted, count = jax.jit(lambda f: layers(*js.voxelize(COORDS, f, 1)))(FEATURES)
    assert counts.sum() == count[0]
    assert_close(scene.join(found), wanted)


def test_the_default_halo_holds_a_level_that_padding_has_shifted():
    # Diagonal pairs, which share a cell of scale 2 unless the window is shifted.
    coords = np.array([(i, 4 * j + i % 2) for i in range(16) for j in range(4)])
    features = np.ones((len(coords), 1), np.float32)

    def layers(x):
        y = js.submanifold_conv(js.strided_conv(x, ones(2, 2), 2, padding=1), ones(3, 3))
        return y.features.sum()[None]

    scene = js.parallel.split_scene(coords, features, devices=4, align=4)
    found = on_devices(lambda scene: layers(scene.local("d")[0]))(scene)
    assert found.sum() == jax.jit(layers)(js.SparseTensor.from_coords(coords, features))[0]


@pytest.mark.parametrize(
    ("split", "layer", "message"),
    [
        (
            {"halo_capacity": 2},
            lambda x: js.submanifold_conv(x, ones(3, 1, 1)),
            "halo_capacity is 2",
        ),
        (
            {},
            lambda x: js.submanifold_conv(x, ones(3, 1, 1), kernel_dilation=30),
            "past a slab.*align=",
        ),
        ({"align": 3}, lambda x: js.strided_conv(x, ones(2, 2, 2), 2), "multiple of 2"),
        ({}, lambda x: js.max_pool(x, 2, 2), "max_pool needs a whole tensor"),
        ({}, lambda x: js.add(x, x, join="union"), "needs a whole tensor"),
        ({"capacity": 9}, None, "split_scene needs .* capacity is 9"),
    ],
)
def test_a_split_scene_is_never_silently_wrong(split, layer, message):
    def run():
        scene = js.parallel.split_scene(COORDS, FEATURES[:, :1], devices=4, **{"align": 4, **split})
        on_devices(lambda scene: layer(scene.local("d")[0]).features)(scene).block_until_ready()

    with pytest.raises(Exception, match=message):
        run()


@pytest.mark.parametrize("rows", [0, 3])
def test_a_scene_with_fewer_rows_than_devices(rows):
    scene = js.parallel.split_scene(
        np.arange(rows)[:, None], np.ones((rows, 1)), devices=4, align=1
    )

    def run(scene):
        x, places = scene.local("d")
        return js.devoxelize(js.submanifold_conv(x, ones(3)), places)

    assert scene.join(on_devices(run)(scene)).ravel().tolist() == [2, 3, 2][:rows]
    assert scene.join(scene.split(np.arange(rows))).tolist() == list(range(rows))


def test_batch_norm_weights_each_device_by_its_count():
    def run(values):
        norm = js.nn.BatchNorm(1, momentum=0, axis_name="d", rngs=nnx.Rngs(0))
        norm(js.SparseTensor.from_coords([[0], [1], [2]], values, mask=values[:, 0] >= 0))
        return lax.pcast(jnp.stack([norm.mean[...], norm.var[...]], axis=1), "d", to="varying")

    values = np.array([0, -1, -1, 4, 4, 4] + [-1] * 6, np.float32)[:, None]
    assert on_devices(run)(values).tolist() == [[3, 3]] * 4


@pytest.mark.parametrize("axis_name", ["samples", ("samples", "d")])
def test_batch_norm_pools_a_split_scene_beside_its_own_axis(axis_name):
    def run(scene):
        norm = js.nn.BatchNorm(1, epsilon=0, axis_name=axis_name, rngs=nnx.Rngs(0))
        return norm(scene.local("d")[0]).features

    values = np.arange(8, dtype=np.float32)[:, None]
    scene = js.parallel.split_scene(values.astype(int), values, devices=4, align=2)
    grid = jax.sharding.Mesh(mesh().devices[None], ("samples", "d"))
    both = P(("samples", "d"))
    found = jax.jit(jax.shard_map(run, mesh=grid, in_specs=both, out_specs=both))(scene)
    assert_close(found, (values - values.mean()) / values.std())


def test_a_fault_on_one_device_reaches_all():
    def run(coords):
        x = js.SparseTensor.from_coords(coords, jnp.ones((2, 1)), capacity=1)
        return lax.psum(x.features.sum(), "d"), js.parallel.share_status(x.status, "d")

    coords = np.array([[0], [0], [0], [0], [0], [1], [0], [0]])
    with pytest.raises(Exception, match="needs 2 rows"):
        on_devices(run, P())(coords)[0].block_until_ready()
    with js.options(on_fault="flag"):
        total, status = on_devices(run, P())(coords)
    assert np.isnan(total)
    assert not any(js.Status(shard.data).ok for shard in status.record.addressable_shards)


def test_sharded_arrays_under_a_plain_jit():
    @jax.jit
    def run(coords, features):
        def conv(features):
            x = js.SparseTensor.from_coords(coords, features)
            return js.strided_conv(x, jnp.ones((3, 3, 3, 3, 2)), 2)

        return jax.value_and_grad(lambda f: jnp.square(conv(f).features).sum())(features)

    wanted = run(COORDS, FEATURES)
    assert_close(run(*sharded((COORDS, FEATURES))), wanted)
    explicit = jax.NamedSharding(jax.make_mesh((4,), ("d",), devices=mesh().devices), P("d"))
    assert_close(run(*jax.device_put((COORDS, FEATURES), explicit)), wanted)


def test_pack_evens_out_the_rows():
    sizes = [30, 30, 20, 20, 20]  # which largest-first alone deals as 70 and 50
    clouds = [np.full((size, 1), index) for index, size in enumerate(sizes)]
    batch, places = js.parallel.pack(
        clouds, labels=[c[:, 0] for c in clouds], devices=2, buckets=[64]
    )
    assert batch.mask.reshape(2, 64).sum(axis=1).tolist() == [60, 60]
    for device, place in enumerate(places):
        own = jax.tree.map(lambda a, d=device: a[64 * d : 64 * (d + 1)], batch)
        assert [set(labels) for labels in own.split(own.labels)[: len(place)]] == [
            {i} for i in place
        ]
