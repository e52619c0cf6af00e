"""Size, endurance and threads: ``python -m benchmarks.scaling [CHECK ...]``.

Each check prints what it measured, and the command fails if one does not hold.
"""

import argparse
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxsparse as js
from benchmarks.terrain import terrain


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@jax.jit
@jax.grad
def _down_and_up(kernel: jax.Array, coords: Any, features: Any) -> jax.Array:
    x = js.submanifold_conv(js.SparseTensor.from_coords(coords, features), kernel)
    low = js.strided_conv(x, kernel[:2, :2, :2], 2, capacity_ratio=0.5)
    return jnp.square(js.inverse_conv(low, kernel[:2, :2, :2], x, 2).features).sum()


def _inputs(voxels: int, seed: int = 0) -> tuple[jax.Array, ...]:
    rng, coords = np.random.default_rng(seed), terrain(voxels)
    kernel = rng.standard_normal((3, 3, 3, 16, 16), np.float32) / 20
    return jax.device_put((kernel, coords, rng.standard_normal((len(coords), 16), np.float32)))


def _cost(voxels: int) -> tuple[float, float]:
    """Nanoseconds and peak bytes for each voxel, in a process of its own."""
    inputs = _inputs(voxels)
    step = _down_and_up.lower(*inputs).compile()
    before, seconds = _resident(), []
    for _ in range(max(2, 10**6 // voxels)):
        start = time.perf_counter()
        step(*inputs).block_until_ready()
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return min(seconds) * 1e9 / len(inputs[1]), peak / len(inputs[1])


def linear() -> bool:
    """Time and memory for each voxel stay within a factor of two, from 10^5 to 10^7 voxels."""
    print("| voxels | ns a voxel | bytes a voxel |\n|-|-|-|")
    costs = []
    for voxels in (10**5, 10**6, 10**7):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            costs.append(pool.submit(_cost, voxels).result())
        print(f"| {voxels:,} | {costs[-1][0]:.0f} | {costs[-1][1]:.0f} |")
    return bool((np.array(costs) < 2 * np.array(costs[0])).all())


def leaks() -> bool:
    """10,000 training steps, on changing sites, do not grow the process."""
    model = js.models.MinkUNet(
        3, 4, planes=(8, 8), stem_features=8, stem_kernel_size=3, rngs=nnx.Rngs(0)
    )
    graph, params, stats = nnx.graphdef(model), *nnx.state(model, nnx.Param, ...)

    @jax.jit
    def step(params: Any, points: Any) -> Any:
        x, _ = js.voxelize(points, points, 0.3)

        def loss(params: Any) -> jax.Array:
            return jnp.square(nnx.merge(graph, params, stats, copy=True)(x).features - 1).mean()

        return jax.tree.map(lambda p, g: p - 0.01 * g, params, jax.grad(loss)(params))

    rng, sizes = np.random.default_rng(0), []
    for steps in (1000, 10_000):
        for _ in range(steps):
            points = rng.standard_normal((200, 3), np.float32)
            params = jax.block_until_ready(step(params, points))
            js.kernel_map(js.voxelize(points, points, 0.3)[0], 3)  # eager maps must be freed too
        sizes.append(_resident())
    print(f"The process grew by {(sizes[1] - sizes[0]) / 2**20:.2f} MiB over 10,000 steps.")
    return sizes[1] - sizes[0] < 4 * 2**20


def threads() -> bool:
    """Calls from eight Python threads give the bits of serial ones, jitted and eager."""
    cases = [_inputs(20_000, seed) for seed in range(32)]
    shared = js.SparseTensor.from_coords(*cases[0][1:])

    def call(inputs: tuple[jax.Array, ...]) -> bytes:
        eager = js.strided_conv(shared, inputs[0], 2).features
        return np.asarray(_down_and_up(*inputs)).tobytes() + np.asarray(eager).tobytes()

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(call, cases))
    equal = sum(found == call(inputs) for found, inputs in zip(together, cases, strict=True))
    print(f"{equal} of {len(cases)} threaded calls gave the bits of serial ones.")
    return equal == len(cases)


def large() -> bool:
    """A convolution and its gradients are right past 2 GiB, and past 2^31 elements."""
    right = True
    for rows, dtype in ((2_200_000, jnp.float32), (8_500_000, jnp.bfloat16)):
        sites = js.SparseTensor.from_coords(np.arange(rows)[:, None], np.zeros((rows, 0))).sites

        def conv(features: jax.Array, kernel: jax.Array, sites: js.Sites = sites) -> jax.Array:
            return js.submanifold_conv(js.SparseTensor(sites, features), kernel).features

        # The last row differs, so that an index that wraps round cannot give the right answer.
        features = jax.jit(lambda n=rows, t=dtype: jnp.ones((n, 256), t).at[-1].set(2))()
        out, back = jax.vjp(conv, features, jnp.ones((3, 256, 1), dtype))
        to_features, to_kernel = back(jnp.ones_like(out))
        wanted = np.r_[512, np.full(rows - 3, 768), 1024, 768]
        taps = np.array([rows - 1, rows + 1, rows], np.float32).astype(dtype)
        slopes = np.r_[2, np.full(rows - 2, 3), 2]
        holds = (
            np.array_equal(np.asarray(out, np.float32)[:, 0], wanted)
            and all(
                np.array_equal(np.asarray(ends(to_features, axis=1), np.float32), slopes)
                for ends in (jnp.min, jnp.max)
            )
            and bool((np.asarray(to_kernel) == taps[:, None, None]).all())
        )
        print(
            f"{rows:,} x 256 {np.dtype(dtype).name}, {features.nbytes / 2**30:.1f} GiB:",
            "right" if holds else "WRONG",
        )
        right &= holds
        del features, back, to_features
    return right


def importing() -> bool:
    """Importing jaxsparse adds under 0.3 s to importing JAX."""
    script = "import jax, time; t = time.time(); import jaxsparse; print(time.time() - t)"
    seconds = min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3))
    print(f"Importing jaxsparse after JAX took {seconds:.2f} s.")
    return seconds < 0.3


CHECKS: dict[str, Callable[[], bool]] = {
    check.__name__: check for check in (linear, leaks, threads, large, importing)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    names = parser.parse_args().checks or list(CHECKS)
    if unknown := set(names) - set(CHECKS):
        parser.error(f"no such check: {', '.join(unknown)}")
    failed = []
    for name in names:
        print(f"\n{CHECKS[name].__doc__}", flush=True)
        if not CHECKS[name]():
            failed.append(name)
    sys.exit(f"These did not hold: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
