"""The segmenter: a small MinkUNet over voxels, and a head that labels each point."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from tqdm import tqdm

import jaxsparse as js
from jaxsparse.demo._crops import Batch, windows
from jaxsparse.demo._recipe import Recipe
from jaxsparse.io import PointCloud

_PLANES = (32, 64, 96, 64, 32, 32)
_WIDTH = 32


class Segmenter(nnx.Module):
    """Points that share a voxel may differ in class, so the head sees each one's own features."""

    def __init__(self, recipe: Recipe, *, rngs: nnx.Rngs) -> None:
        self.capacity: int | None = None  # of the voxels
        channels = recipe.channels + 3
        self.unet = js.models.MinkUNet(
            channels, _WIDTH, planes=_PLANES, stem_features=_WIDTH, stem_kernel_size=3, rngs=rngs
        )
        self.point = nnx.Linear(channels, _WIDTH, rngs=rngs)
        self.head = nnx.Linear(_WIDTH, len(recipe.labels), rngs=rngs)

    def __call__(self, batch: Batch) -> Array:
        """Logits for each point. After an overflow under ``on_fault="flag"`` they are NaN."""
        within_voxel = batch.points - jnp.floor(batch.points)
        features = jnp.concatenate([batch.features, 3 * (within_voxel - 0.5)], axis=1)
        x, rows = js.voxelize(
            batch.points, features, 1.0, batch=batch.sample, mask=batch.mask, capacity=self.capacity
        )
        context = js.devoxelize(self.unet(x), rows)
        return self.head(jax.nn.relu(context + self.point(features)))


def outline(recipe: Recipe) -> Segmenter:
    """The model with shapes in place of weights, and capacities that hold any input."""
    return nnx.eval_shape(lambda: Segmenter(recipe, rngs=nnx.Rngs(0)))


def segment(
    weights: nnx.State, recipe: Recipe, cloud: PointCloud, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """The label of each of a cloud's points, which are finite, and its probability."""
    points, features = recipe.inputs(cloud, name)
    model = outline(recipe)
    model.eval()
    graph = nnx.graphdef(model)

    @jax.jit
    def classify(weights: nnx.State, batch: Batch) -> tuple[Array, Array]:
        odds = jax.nn.softmax(nnx.merge(graph, weights)(batch))
        return odds.argmax(1), odds.max(1)

    best, confidence = np.empty(len(cloud), np.int32), np.empty(len(cloud), np.float32)
    options = {"unit": " points", "unit_scale": True, "leave": False, "disable": None}
    with tqdm(total=len(cloud), desc="Labelling", **options) as bar:
        for rows, batch in windows(points, features):
            found = jax.device_get(classify(weights, batch))
            best[rows], confidence[rows] = (values[: len(rows)] for values in found)
            bar.update(len(rows))
    return np.array(recipe.labels, np.int32)[best], confidence
