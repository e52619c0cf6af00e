"""Layers as a user's call, from sorted sites, beside spconv and the plain JAX backend."""

import functools
import statistics
from collections.abc import Callable, Iterator

import jaxsparse as js
from benchmarks.harness import Row, Settings, jitted, lead, live_rows, milliseconds, tensor
from benchmarks.inputs import Layer
from benchmarks.scenes import Scene
from benchmarks.timing import Case, Timer, race, require_close

SUITE = [
    *(Layer("submanifold", 3, channels) for channels in (16, 32, 64, 128, 256)),
    Layer("submanifold", 5, 32),
    Layer("submanifold", 7, 16),
    *(Layer(kind, size, 64) for kind in ("strided", "inverse") for size in (3, 2)),
]
_HEADROOM = 1.25  # of a strided layer's capacity, as `calibrate` leaves by default


def coarse_capacity(x: js.SparseTensor, layer: Layer) -> int:
    return int(_HEADROOM * int(js.strided_conv(x, layer.kernel()[..., :1], 2).count))


def _case(layer: Layer, scene: Scene, backend: str) -> Case:
    x, kernel = tensor(scene, layer.channels), layer.kernel()
    call: Callable[..., js.SparseTensor]
    operands: tuple[object, ...]
    if layer.kind == "submanifold":
        call, operands = js.submanifold_conv, (x, kernel)
    elif layer.kind == "strided":
        call = functools.partial(js.strided_conv, strides=2, capacity=coarse_capacity(x, layer))
        operands = (x, kernel)
    else:  # in both libraries, with the strided layer's map
        coarse = js.strided_conv(x, kernel, 2, capacity=coarse_capacity(x, layer))
        pairs = js.kernel_map(x, layer.size, onto=coarse, strides=2).transpose()
        call, operands = js.convolve, (coarse, kernel, pairs)
    with js.options(backend=backend):
        return jitted(call, *operands, read=live_rows)


def _target(layer: Layer) -> float:
    if layer.kind != "submanifold":
        return 2.5
    return {3: 1.3, 5: 1, 7: 12}[layer.size]


def _row(layer: Layer, scene: Scene, settings: Settings) -> Row:
    ours = _case(layer, scene, "native")
    expected = ours.result()
    timers: dict[str, Timer] = {"jaxsparse": ours.seconds}
    if peer := settings.peers.get("spconv"):
        got = peer.prepare("layer", layer, scene.coords, scene.shape)
        require_close(f"spconv, {layer}", got, expected)
        timers["spconv"] = peer.timer()
    seconds = race(timers, settings.rounds)
    if settings.plain_jax:
        plain = _case(layer, scene, "xla")
        require_close(f"plain JAX, {layer}", plain.result(), expected)
        seconds["plain JAX"] = plain.seconds(calls=1)
    figure = lead(seconds, "spconv")
    return Row(scene.name, str(layer), milliseconds(seconds), figure, at_least=_target(layer))


def measure(settings: Settings) -> Iterator[Row]:
    """Cold layers: speed over spconv"""
    layers = [layer for layer in SUITE if settings.wants(str(layer))]
    figures = []
    for scene in settings.scenes:
        for layer in layers:
            yield (row := _row(layer, scene, settings))
            figures.append((layer, row.figure or 0))
    if layers == SUITE and "spconv" in settings.peers:
        mean = statistics.geometric_mean
        chosen = [f for layer, f in figures if layer.kind == "submanifold" and layer.size != 5]
        yield Row("all", "geometric mean, submanifold k3 and k7", {}, mean(chosen), at_least=4)
        yield Row(
            "all", "geometric mean, every layer", {}, mean(f for _, f in figures), at_least=2.5
        )
