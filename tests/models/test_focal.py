import collections
import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import jaxsparse as js
from jaxsparse import models, nn
from tests.models.reference import conv, norm, randomized, table
from tests.support import assert_close, keys, tensor, with_nan_padding

pytestmark = pytest.mark.usefixtures("full_precision")

SHAPE = (5, 6, 7)
STEPS = [step for step in itertools.product((-1, 0, 1), repeat=3) if any(step)]


@pytest.fixture(scope="module")
def x():
    return with_nan_padding(tensor(3, 41, SHAPE, 2, samples=3, capacity=44, spatial_shape=SHAPE))


def layer_of(**options):
    return randomized(nnx.eval_shape(lambda: nn.FocalConv(2, 3, **options, rngs=nnx.Rngs(0))))


def by_the_paper(layer, cells, nudge=0):
    """The output sites, their features, and each input's own score."""
    scores = 1 / (1 + np.exp(-conv(cells, np.asarray(layer.score.kernel[...]) + nudge, cells)))
    scores = dict(zip(cells, scores, strict=True))
    foreground = [key for key in cells if scores[key][26] > layer.threshold]
    if layer.top_k:
        foreground = []
        for _, sample in itertools.groupby(cells, lambda key: key[0]):
            ranked = sorted(sample, key=lambda key: -scores[key][26])
            foreground += ranked[: int(len(ranked) * layer.threshold)]
    landed = collections.defaultdict(list)
    for key, (j, step) in itertools.product(foreground, enumerate(STEPS)):
        cell = np.add(key[1:], step)
        if scores[key][j] >= layer.threshold and np.all((cell > 0) & (cell < SHAPE)):
            landed[key[0], *cell.tolist()].append(scores[key][j])
    grown = {key: np.zeros(2) for key in landed}
    for key, features in cells.items():
        grown[key] = features * (scores[key][26] if layer.scale_features else 1)
        if key in foreground and layer.weight_foreground:
            grown[key] = grown[key] * np.mean([1, *landed.get(key, [])])
    out = np.maximum(norm(layer.norm, conv(grown, layer.conv.kernel[...], sorted(grown))), 0)
    return sorted(grown), out, np.array([score[26] for score in scores.values()])


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": False, "threshold": 0.6, "scale_features": True, "weight_foreground": False}],
)
def test_matches_numpy_in_sites_values_and_the_gradient_of_the_scores(x, options):
    def total(layer):
        y, importance = layer(x)
        return y.features.sum(), (y, importance)

    layer, cells = layer_of(**options), table(x)
    grads, (y, importance) = jax.device_get(nnx.jit(nnx.grad(total, has_aux=True))(layer))
    sites, out, own = by_the_paper(layer, cells)
    assert keys(y) == sites
    assert len(sites) > 2 * len(cells)
    assert_close(y.features, np.pad(out, ((0, y.capacity - len(out)), (0, 0))))
    assert_close(importance.features[:, 0], np.pad(own, (0, 3)))
    direction = np.random.default_rng(0).standard_normal(layer.score.kernel.shape)
    up, down = (by_the_paper(layer, cells, h * direction)[1].sum() for h in (1e-7, -1e-7))
    slope = (grads["score"]["kernel"].get_value() * direction).sum()
    assert_close(slope, (up - down) / 2e-7, 1e-3)


def test_calibrate_sizes_the_growth_and_more_growth_is_a_fault(x):
    layer = layer_of()
    needed = len(by_the_paper(layer, table(x))[0])
    assert nn.calibrate(layer, [x], headroom=1) == {"": needed / x.capacity}
    layer.threshold, layer.top_k = 0.0, False
    with pytest.raises(js.CapacityError, match=f"focal_conv needs .* capacity is {needed}"):
        layer(x)


def test_loss_is_the_originals_over_live_rows(x):
    score, target = np.random.default_rng(0).random((2, 44)).astype(np.float32)

    @jax.jit
    @jax.value_and_grad
    def loss(score):
        return nn.focal_loss(x.with_features(score[:, None]), target > 0.5)

    odds = np.exp([1 - score[:41], score[:41]])
    q = np.where(target[:41] > 0.5, odds[1], odds[0]) / odds.sum(axis=0)
    value, gradient = loss(np.where(x.mask, score, np.nan))
    assert_close(value, np.mean(-((1 - q) ** 2) * np.log(q)) / 2)
    np.testing.assert_array_equal(np.sign(gradient), np.sign(0.5 - target) * x.mask)


@pytest.mark.parametrize("axes", ["xyz", "zyx"])
def test_targets_are_low_corners_in_turned_boxes_of_the_same_sample(axes):
    order = slice(None, None, 1 if axes == "xyz" else -1)
    cells = np.array([[0, 0, 0], [1, 1, 0], [1, -1, 0], [3, 3, 0], [0, 0, 1], [0, 0, 0]])
    diagonal = [[10, 20, 30, 4, 1, 1, np.pi / 4], [0] * 7]
    bounds = np.array([[10, 20, 30], [50, 50, 50]])[:, order]

    @jax.jit
    def inside():
        batch = [0, 0, 0, 0, 0, 1]
        x = js.SparseTensor.from_coords(cells[:, order], cells, batch=batch, batch_size=2, scale=2)
        boxes = [diagonal, [[0] * 7] * 2]
        found = models.in_boxes(x, boxes, (0.5, 0.5, 0.3)[order], bounds, axes=axes)
        return x.with_features(found[:, None]).lookup(cells[:, order], batch)

    assert inside()[:, 0].tolist() == [True, True, False, False, False, False]
