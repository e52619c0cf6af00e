"""MinkUNet18 in PyTorch, over either peer's convolutions, with the weights of jaxsparse's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from benchmarks.inputs import in_row_order
from benchmarks.timing import Case


class Library(NamedTuple):
    """What the network needs from a peer."""

    tensor: Callable[[torch.Tensor, torch.Tensor], Any]  # from (sample, x, y, z) and features
    conv: Callable[[str, np.ndarray, int], torch.nn.Module]  # from kind, kernel and level
    features: Callable[[Any], torch.Tensor]
    replace: Callable[[Any, torch.Tensor], Any]
    coords: Callable[[Any], torch.Tensor]


class Unit(torch.nn.Module):
    """Convolution, batch norm, residual and ReLU. For inference the norm is folded in."""

    epsilon = 1e-5

    def __init__(self, library: Library, kind: str, level: int, state: Any, train: bool) -> None:
        super().__init__()
        self.library, self.folded = library, not train
        kernel, norm = state["conv"]["kernel"], state["norm"]
        bias = norm["bias"]
        if self.folded:
            gain = norm["scale"] / np.sqrt(norm["var"] + self.epsilon)
            kernel, bias = kernel * gain, bias - norm["mean"] * gain
        self.scale, self.bias = parameter(norm["scale"]), parameter(bias)
        self.mean, self.var = torch.tensor(norm["mean"]), torch.tensor(norm["var"])
        self.matrix = parameter(kernel[0, 0, 0]) if len(kernel) == 1 else None
        self.conv = library.conv(kind, kernel, level) if len(kernel) > 1 else None

    def forward(self, x: Any, residual: Any = None, relu: bool = True) -> Any:
        x = self.conv(x) if self.conv else x
        y = self.library.features(x) if self.conv else self.library.features(x) @ self.matrix
        if self.folded:
            y += self.bias
        else:
            y = functional.batch_norm(
                y, self.mean, self.var, self.scale, self.bias, training=True, eps=self.epsilon
            )
        if residual is not None:
            y += self.library.features(residual)
        return self.library.replace(x, y.relu_() if relu else y)


class UNet(torch.nn.Module):
    """Takes the nested state of a ``jaxsparse.models.MinkUNet``."""

    def __init__(self, library: Library, state: Any, train: bool) -> None:
        super().__init__()
        self.library, levels = library, len(state["down"])

        def stage(kind: str, level: int, entry: Any, blocks: Any) -> torch.nn.ModuleList:
            modules = torch.nn.ModuleList([Unit(library, kind, level, entry, train)])
            level += kind == "strided"
            for _, block in sorted(blocks["layers"].items()):
                units = {n: Unit(library, "submanifold", level, s, train) for n, s in block.items()}
                modules.append(torch.nn.ModuleDict(units))
            return modules

        self.stem = Unit(library, "submanifold", 0, state["stem"], train)
        self.encoder = torch.nn.ModuleList(
            stage("strided", i, state["down"][i], state["encoder"][i]) for i in range(levels)
        )
        self.decoder = torch.nn.ModuleList(
            stage("inverse", levels - 1 - i, state["up"][i], state["decoder"][i])
            for i in range(levels)
        )
        self.head = parameter(state["head"]["kernel"][0, 0, 0])
        self.head_bias = parameter(state["head"]["bias"])

    def forward(self, x: Any) -> Any:
        features, replace = self.library.features, self.library.replace
        x, skips = self.stem(x), []
        for down, *blocks in self.encoder:
            skips.append(x)
            x = residuals(blocks, down(x))
        for up, *blocks in self.decoder:
            x = up(x)
            x = residuals(blocks, replace(x, torch.cat([features(x), features(skips.pop())], 1)))
        return replace(x, torch.addmm(self.head_bias, features(x), self.head))


def residuals(blocks: list[Any], x: Any) -> Any:
    for block in blocks:
        skip = block["shortcut"](x, relu=False) if "shortcut" in block else x
        x = block["second"](block["first"](x), skip)
    return x


def parameter(values: np.ndarray) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.tensor(np.ascontiguousarray(values)))


def with_sample(coords: np.ndarray) -> torch.Tensor:
    return torch.tensor(np.pad(coords, ((0, 0), (1, 0))))


def case(library: Library, state: Any, coords: Any, features: Any, train: bool) -> Case:
    """Gives the sites and logits, or in training the loss and the stem's gradient of its scale."""
    net, inputs = UNet(library, state, train), (with_sample(coords), torch.tensor(features))
    net.train(train)

    def step() -> Any:
        logits = library.features(net(library.tensor(*inputs)))
        loss = (logits.logsumexp(1) - logits[:, 0]).mean()
        loss.backward()
        result = loss.item(), net.stem.scale.grad.numpy()
        net.zero_grad()
        return result

    def read(y: Any) -> Any:
        return in_row_order(library.coords(y)[:, 1:].numpy(), library.features(y).numpy())

    forward = torch.no_grad()(lambda: net(library.tensor(*inputs)))
    return Case(step, tuple) if train else Case(forward, read)
