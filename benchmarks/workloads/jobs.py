"""Each job's model, data and loss. The tests train the same jobs at a reduced size."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxsparse as js
from jaxsparse import models, nn
from jaxsparse.demo import synthetic_street


@dataclasses.dataclass(frozen=True)
class Size:
    """Full size, unless the rows of the input and the channels of each layer are capped."""

    most_rows: int = 2**31
    most_channels: int = 2**31

    def rows(self, full: int) -> int:
        return min(full, self.most_rows)

    def widths(self, *full: int) -> list[int]:
        return [min(width, self.most_channels) for width in full]


class Job(NamedTuple):
    model: nnx.Module
    batch: Any
    loss: Callable[[Any, Any], jax.Array]
    note: Callable[[], str]  # what else there is to measure
    calibrated: bool = True


class Config(NamedTuple):
    """A sweep, and the settings with which OpenPCDet trains on it."""

    file: str
    columns: int
    bounds: Any
    voxel_size: tuple[float, ...]
    max_points: int
    max_voxels: int


_KITTI, _NUSCENES = ("kitti_004139.bin", 4), ("nuscenes_lidar_top.pcd.bin", 5)
_AROUND = (-51.2, -51.2, -5), (51.2, 51.2, 3)
KITTI = Config(*_KITTI, ((0, -40, -3), (70.4, 40, 1)), (0.05, 0.05, 0.1), 5, 16_000)
KITTI_PILLARS = Config(*_KITTI, ((0, -39.68, -3), (69.12, 39.68, 1)), (0.16, 0.16, 4), 32, 16_000)
NUSCENES = Config(*_NUSCENES, ((-54, -54, -5), (54, 54, 3)), (0.075, 0.075, 0.2), 10, 120_000)
NUSCENES_PILLARS = Config(*_NUSCENES, _AROUND, (0.2, 0.2, 8), 20, 30_000)


def misfit(x: js.SparseTensor) -> js.SparseTensor:
    """How far ``x`` is from a fixed pattern over its cells and channels."""
    return x - jnp.sin(x.coords.sum(axis=1, keepdims=True) + jnp.arange(x.channels))


def squared_error(x: js.SparseTensor) -> jax.Array:
    return jnp.square(misfit(x).features).sum() / (x.count * x.channels)


def trainer(job: Job, rate: float = 1e-3) -> tuple[Any, Any]:
    """The compiled Adam step ``state, loss = step(state, job.batch)``, and its first state."""
    graph, params = nnx.graphdef(job.model), nnx.state(job.model, nnx.Param)
    rest = nnx.state(job.model, nnx.BatchStat)
    adam = optax.adam(rate)

    def loss(params: Any, rest: Any, batch: Any) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, params, rest, copy=True)
        return job.loss(model, batch), nnx.state(model, nnx.BatchStat)

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        params, rest, moments = state
        (value, rest), grads = jax.value_and_grad(loss, has_aux=True)(params, rest, batch)
        updates, moments = adam.update(grads, moments)
        return (optax.apply_updates(params, updates), rest, moments), value

    state = params, rest, adam.init(params)
    return jax.jit(step).lower(state, job.batch).compile(), state


def exported(size: Size) -> Job:
    side, (width,) = size.rows(2000) // 10, size.widths(128)

    def cloud(seed: int, rows: int) -> js.SparseTensor:
        rng = np.random.default_rng(seed)
        coords, features = rng.integers(0, side, (100, 3)), rng.standard_normal((100, 3), "f")
        kept = np.arange(100) < rows
        return js.SparseTensor.from_coords(coords, features, mask=kept, spatial_shape=(side,) * 3)

    def mean(model: Any, x: js.SparseTensor) -> jax.Array:
        return model(x).to_dense().mean()

    def note() -> str:
        saved = js.export(functools.partial(mean, model), cloud(0, 100)).serialize()
        other = cloud(1, 60)
        sparse = np.asarray(model(other).features).sum(dtype=float) / (side**3 * width)
        np.testing.assert_allclose(jax.export.deserialize(saved).call(other), sparse, rtol=1e-3)
        return "its export reloads, and is right on other sites"

    model = models.InverseNet(3, width, rngs=nnx.Rngs(0))
    return Job(model, cloud(0, 100), mean, note)


class ComputedKernel(nnx.Module):
    """A convolution whose kernel is cut from a larger one, transposed and averaged by group."""

    def __init__(self, size: int, width: int, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(rngs.normal((width, width, *[size + 2] * 3)) / size)

    def __call__(self, x: js.SparseTensor) -> js.SparseTensor:
        kernel = self.kernel[:, :, 1:-1, 1:-1, 1:-1].transpose(2, 3, 4, 1, 0)
        group = np.sign(np.arange(len(kernel)) - len(kernel) // 2)
        mean = (same := group[:, None] == group) / same.sum(axis=1)
        return js.submanifold_conv(x, jnp.einsum("ai,bj,ck,ijkmn->abcmn", *[mean] * 3, kernel))


def large_kernel(size: Size, taps: int) -> Job:
    rows, (width,) = size.rows(135_000), size.widths(16)
    points = synthetic_street(rays=4 * rows).points
    coords = np.unique(np.floor(points / 0.05).astype(np.int32), axis=0)[:rows]
    features = np.random.default_rng(0).standard_normal((len(coords), width), "f")
    x = js.SparseTensor.from_coords(coords, features)

    def note() -> str:
        return f"{int(x.count):,} voxels; map of {js.kernel_map(x, taps).nbytes // rows} B a voxel"

    return Job(ComputedKernel(taps, width, nnx.Rngs(0)), x, lambda m, x: squared_error(m(x)), note)


def on_points(size: Size, network: Any = models.MinkUNet18) -> Job:
    points = np.random.default_rng(0).standard_normal((size.rows(131_072), 3), "f")
    halves = [0, len(points) // 2, len(points)]
    clouds = js.collate(points, points, offsets=halves, buckets=[len(points)])
    stem, classes, *planes = size.widths(32, 64, 32, 64, 128, 256, 256, 128, 96, 96)
    unet = network(3, classes, planes=planes, stem_features=stem, rngs=nnx.Rngs(0))
    model = nn.OnPoints(unet, 0.02)

    def loss(model: Any, clouds: Any) -> jax.Array:
        octant = (clouds.points > 0) @ np.array([1, 2, 4]) % classes
        return optax.softmax_cross_entropy_with_integer_labels(model(clouds), octant).mean()

    return Job(model, clouds, loss, lambda: f"{int(model.voxelize(clouds)[0].count):,} voxels")


class Detector(nnx.Module):
    """From a sweep's points to the output of ``network``, which takes voxels."""

    def __init__(self, config: Config, network: Any) -> None:
        self.config, self.network = config, network

    def voxels(self, points: Any) -> js.Voxels:
        _, _, bounds, voxel_size, max_points, max_voxels = self.config
        return js.hard_voxelize(
            points, voxel_size, bounds, max_points=max_points, max_voxels=max_voxels
        )

    def __call__(self, points: Any) -> Any:
        return self.network(self.voxels(points))


def _detection(size: Size, config: Config, network: Any, loss: Callable[..., jax.Array]) -> Job:
    path = Path(os.environ.get("JAXSPARSE_DATA", "../shared")) / "clouds" / config.file
    if path.exists():
        source, points = config.file, np.fromfile(path, np.float32).reshape(-1, config.columns)
    else:
        source, points = "synthetic street", synthetic_street(rays=size.rows(131_072)).points
        points = np.pad(points, ((0, 0), (0, config.columns - 3)), constant_values=0.5)
    model = Detector(config._replace(max_voxels=size.rows(config.max_voxels)), network)

    def note() -> str:
        voxels = model.voxels(points)
        kept, dropped = int(voxels.sites.count), int(voxels.dropped_voxels)
        return f"{source}: {kept:,} voxels kept, {dropped:,} dropped"

    return Job(model, points, lambda model, points: loss(model(points)), note)


def _map_error(x: js.SparseTensor) -> jax.Array:
    return jnp.square(models.birds_eye_view(misfit(x))).sum() / (x.count * x.channels)


def backbone(size: Size, network: Any, config: Config) -> Job:
    *widths, out = size.widths(*network.default_widths, 128)
    net = network(config.columns, widths=widths, out_features=out, rngs=nnx.Rngs(0))

    def loss(output: Any) -> jax.Array:
        if not isinstance(output, models.FocalOutput):
            return _map_error(output.out)
        cars = [[[x, y, -1, 4.5, 2, 1.6, 0.3] for x in range(5, 45, 8) for y in (-4, 0, 4)]]
        return _map_error(output.out) + net.loss(output, cars, config.voxel_size, config.bounds)

    return _detection(size, config, nnx.Sequential(models.MeanVFE(), net), loss)


def pillars(size: Size, config: Config, layers: int, centre_axes: int) -> Job:
    widths, rngs = size.widths(64) * layers, nnx.Rngs(0)
    encoder = models.PillarVFE(config.columns, widths=widths, centre_axes=centre_axes, rngs=rngs)
    return _detection(size, config, encoder, _map_error)


def scattered(size: Size, network: Any) -> Job:
    rng = np.random.default_rng(0)
    points = rng.uniform(-100, 100, (size.rows(1000), 3)).astype(np.float32)
    x, _ = js.voxelize(points, rng.standard_normal((len(points), 4), "f"), 0.2)
    model = network(4, width_multiplier=size.widths(32)[0] / 32, rngs=nnx.Rngs(0))

    def note() -> str:
        stages = nnx.jit(lambda model: model(x))(model)[:5]
        counts = ", ".join(f"{int(stage.count):,}" for stage in stages)
        return f"sites {counts}; default capacity {max(s.capacity for s in stages):,} at most"

    return Job(model, x, lambda model, x: squared_error(model(x)[-1]), note, calibrated=False)


JOBS: dict[str, Callable[[Size], Job]] = {
    "InverseNet": exported,
    "computed k7": lambda size: large_kernel(size, 7),
    "computed k17": lambda size: large_kernel(size, 17),
    "LargeKernel3D": lambda size: backbone(size, models.LargeKernel3D, NUSCENES),
    "FocalVoxelBackBone8x": lambda size: backbone(size, models.FocalVoxelBackBone8x, KITTI),
    "MinkUNet18": on_points,
    "VoxelBackBone8x": lambda size: backbone(size, models.VoxelBackBone8x, KITTI),
    "VoxelResBackBone8x": lambda size: backbone(size, models.VoxelResBackBone8x, NUSCENES),
    "PillarVFE, KITTI": lambda size: pillars(size, KITTI_PILLARS, 1, 3),
    "PillarVFE, nuScenes": lambda size: pillars(size, NUSCENES_PILLARS, 2, 2),
    "SparseResNet21D": lambda size: scattered(size, models.SparseResNet21D),
    "SparseResUNet42": lambda size: scattered(size, models.SparseResUNet42),
}
