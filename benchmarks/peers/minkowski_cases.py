"""MinkowskiEngine's CPU build, the peer that can train."""

import warnings
from typing import Any

import numpy as np
import torch

from benchmarks.peers import unet
from benchmarks.timing import Case

with warnings.catch_warnings(action="ignore"):  # that it was built without CUDA
    import MinkowskiEngine as me


def version() -> str:
    return f"{me.__version__} on torch {torch.__version__}"


def _conv(kind: str, kernel: np.ndarray, level: int) -> torch.nn.Module:
    size, *_, width_in, width = kernel.shape
    make = me.MinkowskiConvolutionTranspose if kind == "inverse" else me.MinkowskiConvolution
    conv = make(width_in, width, size, stride=1 if kind == "submanifold" else 2, dimension=3)
    # Its taps count the first axis fastest.
    conv.kernel = unet.parameter(kernel.transpose(2, 1, 0, 3, 4).reshape(-1, width_in, width))
    return conv


def network(state: Any, coords: Any, features: Any, shape: Any, train: bool) -> Case:
    library = unet.Library(
        tensor=lambda indices, values: me.SparseTensor(values, indices),
        conv=_conv,
        features=lambda x: x.F,
        replace=lambda x, values: me.SparseTensor(
            values, coordinate_map_key=x.coordinate_map_key, coordinate_manager=x.coordinate_manager
        ),
        coords=lambda x: x.C,
    )
    return unet.case(library, state, coords, features, train)
