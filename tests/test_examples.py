import numpy as np
from flax import nnx

from examples import shape_completion as example


def test_shape_completion_learns():
    model = example.Completer(resolution=8, width=8, rngs=nnx.Rngs(0))
    losses = list(example.train(model, steps=150))
    assert np.mean(losses[-10:]) < 0.3 * losses[0]
    seen, whole = example.random_batch(np.random.default_rng(1), 8, 8)
    assert example.overlap(seen, whole) == 0.5  # every shape is symmetric, and half is hidden
    assert example.overlap(example.complete(model, seen), whole) > 0.75
