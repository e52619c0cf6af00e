"""Layers in float64 NumPy, on a dict from (sample, *cell) to features."""

import jax
import numpy as np
from flax import nnx

from tests.support import keys


def randomized(model):
    """``model`` in evaluation mode, with random weights and statistics."""
    rng = np.random.default_rng(1)
    for path, variable in nnx.to_flat_state(nnx.state(model, (nnx.Param, nnx.BatchStat))):
        shape = variable.get_value().shape
        values = rng.uniform(0.5, 2, shape) if path[-1] == "var" else rng.normal(0.1, 0.5, shape)
        variable.set_value(jax.device_put(values.astype(np.float32)))
    model.eval()
    return model


def table(x):
    return dict(zip(keys(x), np.asarray(x.features, np.float64), strict=False))


def conv(cells, kernel, sites, strides=1, padding=1, dilation=1):
    """The features at ``sites``, a row each."""
    kernel = np.asarray(kernel, np.float64)
    taps = list(np.ndindex(kernel.shape[:-2]))
    out = np.zeros((len(sites), kernel.shape[-1]))
    for row, (sample, *cell) in enumerate(sites):
        read = np.multiply(cell, strides) - padding + np.multiply(taps, dilation)
        for tap, at in zip(taps, read.tolist(), strict=True):
            if (sample, *at) in cells:
                out[row] += cells[sample, *at] @ kernel[tap]
    return out


def norm(layer, values, training=False):
    mean, var, scale, bias = (
        np.asarray(variable[...], np.float64)
        for variable in (layer.mean, layer.var, layer.scale, layer.bias)
    )
    if training:
        rows = values.reshape(-1, len(mean))
        mean, var = rows.mean(axis=0), rows.var(axis=0)
    return (values - mean) / np.sqrt(var + layer.epsilon) * scale + bias
