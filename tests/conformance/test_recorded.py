"""Single layers against the outputs and gradients recorded from spconv and MinkowskiEngine."""

import functools
import json

import jax
import numpy as np

import jaxsparse as js
from tests.support import assert_close


def layer(spec, record, features, kernel):
    op, strides = spec["op"], spec["strides"]
    make = functools.partial(js.SparseTensor.from_coords, batch_size=2)
    common = {"padding": spec["padding"], "kernel_dilation": spec["kernel_dilation"]}
    common["precision"] = "highest"
    grid = {"spatial_shape": spec["spatial_shape"], "scale": strides if op == "inverse" else 1}
    x = make(record["coords"], features, batch=record["batch"], **grid)
    if op == "submanifold":
        y = js.submanifold_conv(x, kernel, **common)
    elif op == "strided":
        y = js.strided_conv(x, kernel, strides, rule=spec["rule"], **common)
    elif op == "transposed":
        y = js.conv_transpose(x, kernel, strides, **common)
    else:
        where = {"batch": record["out_batch"], "spatial_shape": spec["out_spatial_shape"]}
        onto = make(record["out_coords"], record["out_features"], **where)
        y = js.inverse_conv(x, kernel, onto, strides, **common)
    return y.features[: len(record["out_coords"])], y


def with_gradients(spec, record):
    function = functools.partial(layer, spec, record)
    _, back, y = jax.vjp(function, record["features"], record["kernel"], has_aux=True)
    return y, back(record["cotangent"]) if "cotangent" in record else None


def test_reproduces_the_peers(backend, data, subtests):
    paths = sorted((data / "golden" / "ops").glob("*.npz"))
    assert paths
    for path in paths:
        with subtests.test(path.stem):
            record = dict(np.load(path))
            spec = json.loads(str(record.pop("spec")))
            y, gradients = jax.jit(functools.partial(with_gradients, spec))(record)
            count = int(y.count)
            assert y.spatial_shape == (
                spec["out_spatial_shape"] and tuple(spec["out_spatial_shape"])
            )
            np.testing.assert_array_equal(np.asarray(y.coords)[:count], record["out_coords"])
            np.testing.assert_array_equal(np.asarray(y.batch)[:count], record["out_batch"])
            assert_close(np.asarray(y.features)[:count], record["out_features"])
            if gradients:
                assert_close(gradients, (record["features_grad"], record["kernel_grad"]))
