"""The training loop: one compiled step, from raw points to updated weights."""

import contextlib
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from tqdm import tqdm

import jaxsparse as js
from jaxsparse.demo._checkpoints import Run
from jaxsparse.demo._crops import Batch, Crops
from jaxsparse.demo._model import Segmenter, outline
from jaxsparse.demo._recipe import Recipe

_PEAK_RATE = 8e-3
_WARM_UP = 0.08
_SAMPLED_BATCHES = 24
_HEADROOM = (1.15, 1.3, 1.5, 1.5)  # coarse levels vary more, and cost little
# One update of all parameters as a vector compiles much faster than one for each array.
_OPTIMIZER = optax.flatten(
    optax.chain(
        optax.zero_nans(),
        optax.clip_by_global_norm(1.0),
        optax.scale_by_adam(),
        optax.add_decayed_weights(0.02),
    )
)


class State(NamedTuple):
    weights: nnx.State
    optimizer: Any
    skipped: Array | np.ndarray  # batches that overflowed


def train(recipe: Recipe, crops: Crops, run: Run, steps: int, save_every: int) -> State:
    """Trains up to ``steps``, from the run's newest checkpoint if it has one."""
    model = outline(recipe)
    state, done = _initial(model, crops.seed), run.step
    if done:
        state = State(*(run.restore(name, like) for name, like in state._asdict().items()))
        if done >= steps:
            print(f"Already trained for {done} steps; --restart trains again.")
            return state
        print(f"Resuming from the checkpoint of step {done}.")

    _set_capacities(model, crops)
    size = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
    print(f"Compiling the step: {size:,} parameters, up to {model.capacity:,} voxels.", flush=True)
    with js.options(on_fault="flag"):
        step = _step(nnx.graphdef(model), crops.class_weights, recipe.scored)
        compiled = jax.jit(step, donate_argnums=0).lower(state, crops[0], _rate(0, 1)).compile()

    pace = 0.1 if sys.stderr.isatty() else 10  # a log gets few lines
    bar = tqdm(total=steps, initial=done, desc="Training", unit="step", mininterval=pace)
    with bar, _deferred_signals() as stop:
        batch = crops[done]
        while done < steps and not stop.is_set():
            state, loss = compiled(state, batch, _rate(done, steps))
            done += 1
            batch = crops[done]  # while the step runs
            bar.set_postfix(loss=f"{float(loss):.3f}", refresh=False)
            bar.update()
            if done % save_every == 0 and done < steps:
                run.save(done, {"recipe": recipe.to_json()}, **state._asdict())
        if done > run.step:
            run.save(done, {"recipe": recipe.to_json()}, **state._asdict())
    if stop.is_set():
        raise KeyboardInterrupt(f"Stopped after step {done}, and saved. The same command resumes.")
    return state


def _initial(model: Segmenter, seed: int) -> State:
    """Drawn with NumPy, since JAX's generator takes seconds to compile for so many shapes."""
    rng = np.random.default_rng(seed)

    def draw(path: tuple, like: jax.ShapeDtypeStruct) -> np.ndarray:
        name = path[-2].key
        if name == "kernel":
            deviation = math.prod(like.shape[:-1]) ** -0.5
            return rng.normal(0, deviation, like.shape).astype(like.dtype)
        return np.full(like.shape, name in ("scale", "var"), like.dtype)

    weights = jax.tree.map_with_path(draw, nnx.state(model))
    moments = jax.eval_shape(_OPTIMIZER.init, nnx.filter_state(weights, nnx.Param))
    zeros = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), moments)
    return State(weights, zeros, np.zeros((), np.int32))


def _set_capacities(model: Segmenter, crops: Crops) -> None:
    """What ``nn.calibrate`` does, with nothing to compile: each level's cells are twice as wide."""
    levels = range(len(model.unet.down) + 1)
    batches = (crops[step] for step in range(_SAMPLED_BATCHES))
    counts = [[batch.cells(2**level) for level in levels] for batch in batches]
    rows = np.ceil(np.max(counts, axis=0) * _HEADROOM[: len(levels)])
    model.capacity = int(rows[0])
    ratios = {f"down.{level}.conv": rows[level + 1] / rows[level] for level in levels[:-1]}
    js.nn.set_capacities(model.unet, ratios)


def _rate(step: int, steps: int) -> np.float32:
    """Up to its peak and down to nothing, along straight lines."""
    progress = (step + 0.5) / steps
    return np.float32(_PEAK_RATE * min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP)))


def _loss(
    logits: Array, targets: np.ndarray, class_weights: np.ndarray, scored: np.ndarray
) -> Array:
    """Weighted cross-entropy, plus a smooth form of one minus the score."""
    truth = jax.nn.one_hot(targets, logits.shape[1])  # zeros for points that have no class
    log_odds = jax.nn.log_softmax(logits)
    weighted = truth * class_weights
    entropy = -(weighted * log_odds).sum() / jnp.maximum(weighted.sum(), 1)
    odds = jnp.exp(log_odds) * (targets < logits.shape[1])[:, None]
    both, either = (odds * truth).sum(0), (odds + truth - odds * truth).sum(0)
    return entropy + 1 - jnp.mean((both + 1) / (either + 1), where=scored)


def _step(
    graph: nnx.GraphDef[Segmenter],
    class_weights: np.ndarray,
    scored: np.ndarray,
) -> Callable[[State, Batch, Array], tuple[State, Array]]:
    def train_step(state: State, batch: Batch, rate: Array) -> tuple[State, Array]:
        params, statistics = nnx.split_state(state.weights, nnx.Param, ...)

        def objective(params: nnx.State) -> tuple[Array, nnx.State]:
            model = nnx.merge(graph, params, statistics, copy=True)
            loss = _loss(model(batch), batch.targets, class_weights, scored)
            return loss, nnx.state(model, nnx.BatchStat)

        (loss, statistics), gradients = jax.value_and_grad(objective, has_aux=True)(params)
        updates, moments = _OPTIMIZER.update(gradients, state.optimizer, params)
        # A rare batch that overflows a capacity has a NaN loss, and changes no parameter.
        fits = jnp.isfinite(loss)
        rate = jnp.where(fits, rate, 0)
        params = jax.tree.map(lambda value, update: value - rate * update, params, updates)
        return State(nnx.merge_state(params, statistics), moments, state.skipped + ~fits), loss

    return train_step


@contextlib.contextmanager
def _deferred_signals() -> Iterator[threading.Event]:
    """Turns Ctrl-C and ``kill`` into an event, so that the loop can finish its step and save."""
    stop = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    kinds = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous = {kind: signal.signal(kind, lambda *_: stop.set()) for kind in kinds}
    try:
        yield stop
    finally:
        for kind, handler in previous.items():
            signal.signal(kind, handler)
