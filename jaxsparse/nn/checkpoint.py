"""Saving a model with Orbax, calibrated capacities included."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxsparse.nn.capacity import get_capacities, set_capacities

_VERSION = 1


def save(path: str | os.PathLike[str], model: nnx.Module) -> None:
    """Writes the variables and calibrated capacities of ``model`` to a new folder, with Orbax.

    The folder gets its name only once it is whole. An existing one is never replaced.
    """
    ocp, folder = _orbax(), Path(path).absolute()
    if folder.exists():
        raise FileExistsError(f"{folder} exists. Save to a new folder, or delete this one first.")
    about = {"version": _VERSION, "capacities": get_capacities(model)}
    items = {"jaxsparse": ocp.args.JsonSave(about)}
    if arrays := {name: _stored(variable) for name, variable in _variables(model).items()}:
        items["variables"] = ocp.args.StandardSave(jax.tree.map(np.asarray, arrays))
    ocp.Checkpointer(ocp.CompositeCheckpointHandler()).save(folder, ocp.args.Composite(**items))


def restore(path: str | os.PathLike[str], model: nnx.Module) -> None:
    """Loads what :func:`save` wrote into ``model``, which is built as the saved one was.

    A checkpoint that does not fit is an error that lists the differences, and changes nothing.
    """
    ocp, folder = _orbax(), Path(path).absolute()
    if not (folder / "jaxsparse").is_dir():
        raise FileNotFoundError(f"{folder} is not a folder that jaxsparse.nn.save wrote.")
    checkpointer = ocp.Checkpointer(ocp.CompositeCheckpointHandler())

    def read(name: str, how: Any) -> Any:
        try:
            return checkpointer.restore(folder, ocp.args.Composite(**{name: how}))[name]
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise ValueError(f"The checkpoint {folder} is damaged: {error}") from error

    about = read("jaxsparse", ocp.args.JsonRestore())
    if about["version"] > _VERSION:
        raise ValueError(
            f"{folder} has format version {about['version']}, and this release reads up to "
            f"{_VERSION}. Upgrade jaxsparse."
        )
    arrays = read("variables", ocp.args.PyTreeRestore()) if (folder / "variables").is_dir() else {}
    variables = _variables(model)
    problems = [f"{name} is missing" for name in variables if name not in arrays]
    problems += [f"{name} is not in the model" for name in arrays if name not in variables]
    for name in sorted(variables.keys() & arrays.keys()):
        found, wanted = np.shape(arrays[name]), np.shape(_stored(variables[name]))
        if found != wanted:
            problems.append(f"{name} has shape {found}, but the model's has {wanted}")
    if problems:
        raise ValueError(
            f"{folder} does not fit this model: {'; '.join(problems)}. Build the model with the "
            "arguments that it was saved with."
        )
    set_capacities(model, about["capacities"])
    for name, variable in variables.items():
        old, new = variable.get_value(), jax.numpy.asarray(arrays[name])
        if _is_key(old):
            variable.set_value(jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)))
        else:
            variable.set_value(new.astype(jax.numpy.result_type(old)))


def _orbax() -> Any:
    try:
        import orbax.checkpoint
    except ImportError as error:
        raise ImportError("Saving models needs Orbax: pip install orbax-checkpoint") from error
    return orbax.checkpoint


def _variables(model: nnx.Module) -> dict[str, nnx.Variable]:
    found = nnx.iter_graph(model)
    return {
        ".".join(map(str, path)): node for path, node in found if isinstance(node, nnx.Variable)
    }


def _is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)


def _stored(variable: nnx.Variable) -> Any:
    value = variable.get_value()
    return jax.random.key_data(value) if _is_key(value) else value
