"""Checkpoints, through Orbax, which gives each its final name only once it is whole.

``OUT/checkpoints/<run>/<step>/`` holds the weights, the optimiser's state and a JSON description.
A run is named for its data and settings, and ``OUT/checkpoints/latest`` names the last one started.
"""

import functools
import hashlib
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxsparse.demo._recipe import Recipe
from jaxsparse.demo._scans import Scan
from jaxsparse.io._files import replacing

VERSION = 1  # of the network, its inputs and this layout


class Run:
    """The checkpoints of one training run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    @classmethod
    def start(
        cls, out: Path, scans: Sequence[Scan], recipe: Recipe, seed: int, restart: bool
    ) -> "Run":
        digest = hashlib.sha256(json.dumps([VERSION, seed, recipe.to_json()]).encode())
        for scan in scans:
            for values in (scan.cloud.points, scan.labels):
                digest.update(values.tobytes())
        run = cls(out / "checkpoints" / digest.hexdigest()[:12])
        if restart and run.folder.exists():
            shutil.rmtree(run.folder)
        run.folder.mkdir(parents=True, exist_ok=True)
        for unfinished in run.folder.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(unfinished)
        with replacing(run.folder.with_name("latest")) as draft:
            draft.write_text(run.folder.name)
        return run

    @classmethod
    def find(cls, folder: Path) -> "Run":
        """The run in the demo's output folder, or in one of its ``checkpoints`` folders."""
        run = cls(folder)
        for latest in (folder / "checkpoints/latest", folder / "latest"):
            if latest.is_file():
                run = cls(latest.with_name(latest.read_text().strip()))
        if not run.step:
            raise ValueError(
                f"{folder} holds no checkpoint. Train with 'python -m jaxsparse demo', and give "
                "its --out folder as --model."
            )
        return run

    @property
    def step(self) -> int:
        """That of the newest whole checkpoint, or 0."""
        return max(self._steps(), default=0)

    def _steps(self) -> list[int]:
        return [int(path.name) for path in self.folder.glob("*") if path.name.isdecimal()]

    def save(self, step: int, description: dict[str, Any], **trees: Any) -> None:
        items = {name: ocp.args.StandardSave(_arrays(tree)) for name, tree in trees.items()}
        about = ocp.args.JsonSave({"version": VERSION, **description})
        older = self._steps()
        _checkpointer().save(self.folder / str(step), ocp.args.Composite(about=about, **items))
        for old in older:
            shutil.rmtree(self.folder / str(old))

    def description(self) -> dict[str, Any]:
        about = self._restore(about=ocp.args.JsonRestore())["about"]
        if about.get("version") != VERSION:
            raise ValueError(
                f"The checkpoint in {self.folder} has version {about.get('version')}, and this "
                f"jaxsparse reads version {VERSION}. Train again, or use the release that wrote it."
            )
        return about

    def restore(self, name: str, like: Any) -> Any:
        """The tree that was saved as ``name``, with the structure and shapes of ``like``."""
        empty = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
        wanted = _arrays(empty)
        found = self._restore(**{name: ocp.args.StandardRestore(wanted)})[name]
        return jax.tree.unflatten(jax.tree.structure(like), [found[key] for key in wanted])

    def _restore(self, **items: Any) -> Any:
        folder = self.folder / str(self.step)
        try:
            return _checkpointer().restore(folder, ocp.args.Composite(**items))
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise ValueError(
                f"The checkpoint {folder} is damaged ({str(error)[:200]}). "
                "Train again with --restart."
            ) from error


def _checkpointer() -> ocp.Checkpointer:
    return ocp.Checkpointer(ocp.CompositeCheckpointHandler())


def _arrays(tree: Any) -> dict[str, np.ndarray]:
    """NumPy leaves by their path, so that a checkpoint is tied to no device and no Flax class."""
    leaves = jax.tree.leaves_with_path(jax.device_get(tree))
    name = functools.partial(jax.tree_util.keystr, simple=True, separator="-")
    return {name(path): np.asarray(leaf) for path, leaf in leaves}
