"""Memory on each device when one scene is split: ``python -m benchmarks.devices``.

The figures are the sizes of XLA's buffers for one device's share of a compiled MinkUNet18 training
step, so the machine needs neither many devices nor the memory to run it.
"""

import argparse
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import P, lax

import jaxsparse as js
from benchmarks.terrain import terrain

DEVICES = (1, 2, 4, 8)


def step_bytes(coords: np.ndarray, devices: int) -> tuple[int, int]:
    """The bytes that follow the scene, and those of the weights and their gradients."""
    features = np.ones((len(coords), 3), np.float32)
    scene = js.parallel.split_scene(coords, features, devices=devices)
    model = js.models.MinkUNet18(3, 20, rngs=nnx.Rngs(0))
    counter = js.models.MinkUNet(3, 1, planes=(1,) * 8, stem_features=1, rngs=nnx.Rngs(0))
    js.nn.set_capacities(model, js.nn.calibrate(counter, scene.slabs(), headroom=1.05))
    graph, params, stats = nnx.graphdef(model), *nnx.state(model, nnx.Param, ...)

    def loss(params: Any, stats: Any, scene: js.parallel.Scene) -> jax.Array:
        x, _ = scene.local("d")
        return lax.psum((nnx.merge(graph, params, stats, copy=True)(x).features ** 2).sum(), "d")

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:devices]), ("d",))
    total = jax.shard_map(loss, mesh=mesh, in_specs=(P(), P(), P("d")), out_specs=P())
    scene = jax.device_put(scene, jax.NamedSharding(mesh, P("d")))
    with js.options(on_fault="flag"):
        memory = jax.jit(jax.grad(total)).lower(params, stats, scene).compile().memory_analysis()
    assert memory is not None
    weights = 2 * memory.output_size_in_bytes
    used = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return used - weights, weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--voxels", type=int, default=2_000_000)
    coords = terrain(parser.parse_args().voxels)
    jax.config.update("jax_num_cpu_devices", max(DEVICES))
    print(f"MinkUNet18 training step on {len(coords):,} voxels, for each device\n")
    print(
        "| devices | scene, GiB | share of one device's | weights and gradients, GiB |\n|-|-|-|-|"
    )
    whole = 0
    for devices in DEVICES:
        scene, weights = step_bytes(coords, devices)
        whole = whole or scene
        print(
            f"| {devices} | {scene / 2**30:.2f} | {scene / whole:.3f} | {weights / 2**30:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
