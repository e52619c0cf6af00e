"""spconv or spconv-triton on the card, in a worker. They share one API."""

import functools
import importlib
import os
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.gpu.tasks import LOSS_SCALE, Outcome, Task
from benchmarks.inputs import normal
from benchmarks.peers import unet
from benchmarks.timing import Case

REHEARSAL = bool(os.environ.get("JAXSPARSE_REHEARSAL"))
DEVICE, DTYPE = ("cpu", torch.float32) if REHEARSAL else ("cuda", torch.float16)
sp: Any = None


def load(package: str) -> str:
    """Returns its version."""
    global sp
    if package == "spconv_triton":
        import triton.testing

        # Its tuner times some 2,000 kernels, by default for 125 ms each.
        triton.testing.do_bench = functools.partial(triton.testing.do_bench, warmup=2, rep=10)
        if REHEARSAL:  # Triton's interpreter cannot time candidates
            tune = triton.autotune
            triton.autotune = lambda configs, **kwargs: tune(configs[:1], **kwargs)
            # The peer reaches its kernels only if the CPU passes for a card.
            card = types.SimpleNamespace(multi_processor_count=1)
            torch.Tensor.is_cuda = property(lambda _: True)
            torch.cpu.get_device_properties = lambda _: card
    sp = importlib.import_module(f"{package}.pytorch")
    if REHEARSAL:  # spconv's backward pass asks for a stream even on the CPU
        sp.ops.get_current_stream = lambda: 0
    return f"{importlib.import_module(package).__version__} on torch {torch.__version__}"


def _conv(kind: str, kernel: np.ndarray, level: int, padding: Any = None) -> torch.nn.Module:
    """Layers of one level and window share their pairs, by a key."""
    *size, width_in, width = kernel.shape
    shared = {"bias": False, "indice_key": f"{level} {size} {kind == 'submanifold'}"}
    # Their masked kernels, which are the fastest, take up to 128 taps if asked.
    shared |= {"algo": sp.ConvAlgo.Native} if REHEARSAL else {"large_kernel_fast_algo": True}
    if kind == "strided":
        strides, padding = [min(k, 2) for k in size], padding or [(k - 1) // 2 for k in size]
        conv = sp.SparseConv3d(width_in, width, size, strides, padding, **shared)
    else:
        make = sp.SubMConv3d if kind == "submanifold" else sp.SparseInverseConv3d
        conv = make(width_in, width, size, **shared)
    conv.weight = unet.parameter(np.moveaxis(kernel, -1, 0))
    return conv


def _library(task: Task, conv: Callable[..., torch.nn.Module] = _conv) -> unet.Library:
    return unet.Library(
        tensor=lambda cells, x: sp.SparseConvTensor(x, cells, list(task.shape), task.samples),
        conv=conv,
        features=lambda x: x.features,
        replace=lambda x, values: x.replace_feature(values),
        coords=lambda x: x.indices,
    )


class Backbone(torch.nn.Module):
    """Takes the nested state of a ``jaxsparse.models.VoxelResBackBone8x`` with axes z, y, x."""

    def __init__(self, task: Task) -> None:
        super().__init__()

        def unit(kind: str, level: int, state: Any) -> unet.Unit:
            padding = (0, 1, 1) if level == 2 else (0, 0, 0) if level == 3 else None
            library = _library(task, functools.partial(_conv, padding=padding))
            made = unet.Unit(library, kind, level, state, train=True)
            made.epsilon = 1e-3
            return made

        self.stem = unit("submanifold", 0, task.state["stem"])
        self.stages, self.downs = torch.nn.ModuleList(), torch.nn.ModuleList()
        for level, stage in sorted(task.state["stages"].items()):
            self.stages.append(
                torch.nn.ModuleList(
                    torch.nn.ModuleDict({n: unit("submanifold", level, s) for n, s in b.items()})
                    for _, b in sorted(stage["layers"].items())
                )
            )
            down = task.state["down"].get(level, task.state["out"])
            self.downs.append(unit("strided", level, down))

    def forward(self, x: Any) -> Any:
        x = self.stem(x)
        for stage, down in zip(self.stages, self.downs, strict=True):
            x = down(unet.residuals(stage, x))
        return x


def _network_step(task: Task, tensor: Callable[[], Any]) -> Callable[[], Any]:
    """Weights are kept in half precision, which spares the peers a cast that jaxsparse makes."""
    with torch.device(DEVICE):
        is_unet = task.kind == "MinkUNet18"
        net: Any = unet.UNet(_library(task), task.state, True) if is_unet else Backbone(task)
    for name, weights in net.named_parameters():
        if weights.ndim > 1 or name == "head_bias":
            weights.data = weights.data.to(DTYPE)

    def step() -> Any:
        net.zero_grad()
        logits = net(tensor()).features.float()
        loss = LOSS_SCALE * (logits.logsumexp(1) - logits[:, 0]).mean()
        loss.backward()
        return [loss, net.stem.scale.grad]

    return step


def _layer(task: Task, tensor: Callable[[], Any]) -> Callable[[], Any]:
    assert task.layer
    conv = _conv("submanifold", task.layer.kernel(), 0).to(DEVICE, DTYPE)
    if task.kind == "both ways":
        cotangent = torch.tensor(task.cotangent(), device=DEVICE, dtype=DTYPE)

        def both_ways() -> Any:
            x = tensor()
            values = x.features.detach().requires_grad_()
            y = conv(x.replace_feature(values)).features
            dx, dw = torch.autograd.grad(y, (values, conv.weight), cotangent)
            return [y, dx, dw.movedim(0, -1)]

        return both_ways
    conv.eval().requires_grad_(False)
    x = tensor()
    if task.kind == "warm":
        mapped = conv(x).replace_feature(x.features)
        return lambda: [conv(mapped).features]
    window = [[task.layer.size] * 3, [1] * 3, [task.layer.size // 2] * 3, [1] * 3, [0] * 3]
    where = x.indices, x.batch_size, x.spatial_shape, conv.algo, *window
    if REHEARSAL:
        return lambda: sp.ops.get_indice_pairs(*where, subm=True)[2]
    return lambda: sp.ops.get_indice_pairs_implicit_gemm(*where, subm=True, is_train=False)[2]


def _wait() -> None:
    if not REHEARSAL:
        torch.cuda.synchronize()


def _device_seconds(run: Callable[[], Any], calls: int = 3) -> float:
    """The time inside kernels, without the gaps between them."""
    kind = "CPU" if REHEARSAL else "CUDA"
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as p:
        for _ in range(calls):
            run()
    events = [event for event in p.events() if event.device_type.name == kind]
    return sum(event.time_range.elapsed_us() for event in events) / calls / 1e6


def measure(task: Task) -> Outcome:
    cells = torch.tensor(task.cells, device=DEVICE)
    features = torch.tensor(task.features(), device=DEVICE, dtype=DTYPE)
    tensor = functools.partial(_library(task).tensor, cells, features)
    call = (_layer if task.layer else _network_step)(task, tensor)
    values = call()
    if task.kind == "map":  # on the CPU: how many pairs each tap before the centre has
        before = values[: len(values) // 2].sum()
        values = [2 * before + len(cells) if REHEARSAL else (values >= 0).sum()]
    values = [value.detach().double().cpu().numpy() for value in values]

    def run() -> None:
        call()
        _wait()

    run()
    wall = Case(run).seconds(duration=0 if REHEARSAL else 0.2)
    return Outcome(values, {"wall": wall, "device": _device_seconds(run)})


def warm_up(task: Task, kind: str, kernel_shape: tuple[int, ...]) -> None:
    """Has Triton compile and tune one layer's kernels, into its cache on disk."""
    cells = torch.tensor(task.cells, device=DEVICE)
    ends = kernel_shape[-2:]
    with torch.device(DEVICE):
        layers = [_conv(kind, normal(*kernel_shape) / ends[0], 0).to(DTYPE)]
        if kind == "inverse":
            layers.insert(0, _conv("strided", normal(*kernel_shape[:3], *ends[::-1]), 0).to(DTYPE))
        values = torch.ones(len(cells), layers[0].in_channels, dtype=DTYPE, requires_grad=True)
    x = _library(task).tensor(cells, values)
    for layer in layers:
        x = layer(x)
    x.features.sum().backward()
    _wait()
