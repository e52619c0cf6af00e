"""One job's training step, measured in a fresh process."""

import math
import resource
import sys
import time

import jax

from benchmarks.workloads.jobs import JOBS, Size, trainer
from jaxsparse import nn


def measure(name: str, steps: int) -> tuple[float, float, float, str]:
    """GiB of buffers and of the whole process, the fastest step in seconds, and the job's note."""
    job = JOBS[name](Size())
    if job.calibrated:
        nn.calibrate(job.model, [job.batch])
    step, state = trainer(job)
    batch, seconds = jax.device_put(job.batch), math.inf
    for _ in range(steps):
        start = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, batch))
        seconds = min(seconds, time.perf_counter() - start)
        if not math.isfinite(loss):
            raise ArithmeticError(f"The loss of {name} is {loss}.")
    unit = 1 if sys.platform == "darwin" else 1024
    process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    kinds = ("argument", "output", "temp")
    buffers = sum(getattr(step.memory_analysis(), f"{kind}_size_in_bytes") for kind in kinds)
    return buffers / 2**30, process / 2**30, seconds, job.note()
