"""The standard jobs of the benchmarks, at a reduced size."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from benchmarks.workloads import jobs
from jaxsparse import models

SMALL = jobs.Size(most_rows=128, most_channels=4)
JOBS = {name: job for name, job in jobs.JOBS.items() if name != "computed k17"} | {
    network.__name__: functools.partial(jobs.on_points, network=network)
    for network in (models.MinkUNet14, models.MinkUNet34)
}


@pytest.mark.parametrize("name", JOBS)
def test_loss_falls_and_every_kernel_learns(name):
    job = JOBS[name](SMALL)
    step, state = jobs.trainer(job, rate=1e-2)
    before, losses = state[0], []
    for _ in range(30):
        state, loss = step(state, job.batch)
        losses.append(float(loss))
    assert losses[-1] < losses[0] - 0.1 * abs(losses[0])
    for (path, old), new in zip(nnx.to_flat_state(before), jax.tree.leaves(state[0]), strict=True):
        assert np.isfinite(new).all()
        assert path[-1] != "kernel" or not np.array_equal(old.get_value(), new), path


def test_the_full_size_dense_mean_holds_one_dense_array_in_training():
    step, _ = jobs.trainer(jobs.exported(jobs.Size()))
    assert step.memory_analysis().temp_size_in_bytes < 1.1 * 4 * 128 * 200**3
