"""Timing a call, in this process or in a worker. Needs only NumPy, so that the peers can use it."""

import contextlib
import ctypes
import dataclasses
import gc
import importlib
import os
import pickle
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

Name = TypeVar("Name")
Timer = Callable[[], float]


@dataclasses.dataclass
class Case:
    """``run()`` finishes some work, and ``read`` turns its result into NumPy arrays."""

    run: Callable[[], Any]
    read: Callable[[Any], Any] = np.asarray

    def result(self) -> Any:
        return self.read(self.run())

    def seconds(self, calls: int = 2, duration: float = 0.05) -> float:
        """The fastest of at least ``calls`` calls in a row, which last at least ``duration``.

        The first call after another process had the machine meets cold caches and fresh memory.
        """
        times: list[float] = []
        while len(times) < calls or sum(times) < duration:
            start = time.perf_counter()
            self.run()
            times.append(time.perf_counter() - start)
        return min(times)

    def peak_bytes(self) -> int:
        """How far one call raises the process's resident memory. Needs Linux and glibc."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
        before = _high_water_mark()
        self.run()
        return _high_water_mark() - before


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def race(timers: Mapping[Name, Timer], rounds: int) -> dict[Name, float]:
    """Each timer's best. They take turns, so that a slow spell of the machine hits them all."""
    laps = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: min(lap[name] for lap in laps) for name in timers}


def require_close(what: str, got: Any, wanted: Any, tolerance: float = 1e-4) -> None:
    """Stops the benchmark unless two results agree: a wrong answer has no speed."""
    for a, b in zip(got, wanted, strict=True):
        a, b = np.asarray(a), np.asarray(b)
        if a.shape != b.shape:
            raise SystemExit(f"{what}: results have shapes {a.shape} and {b.shape}")
        limit = 0 if b.dtype.kind == "i" else tolerance * np.linalg.norm(b.astype(float))
        error = np.linalg.norm(a.astype(float) - b.astype(float))
        if not error <= limit:
            raise SystemExit(f"{what}: results differ by {error:.3g}, where {limit:.3g} is allowed")


class Worker:
    """Another Python process, which holds one :class:`Case` at a time."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process

    def call(self, function: str, *args: Any) -> Any:
        """Calls ``module:function`` there, and keeps the result there if it is a case.

        With no colon, ``function`` is a method of that case.
        """
        assert self._process.stdin
        assert self._process.stdout
        pickle.dump((function, args), self._process.stdin)
        self._process.stdin.flush()
        try:
            failure, value = pickle.load(self._process.stdout)
        except EOFError:
            failure = f"the process ended with status {self._process.wait()}"
        if failure:
            raise RuntimeError(f"{function} failed in {self._process.args!r}:\n{failure}")
        return value

    def seconds(self, calls: int = 2) -> float:
        return self.call("seconds", calls)


@contextlib.contextmanager
def worker(python: str = sys.executable, cores: int = 0, **env: str) -> Iterator[Worker]:
    """Starts a worker with extra ``env``, on the first few ``cores`` or on all of them."""
    command = [python, "-c", f"from benchmarks import timing; timing.serve({cores})"]
    pipe, root = subprocess.PIPE, Path(__file__).parents[1]
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, cwd=root, env=os.environ | env
    ) as child:
        yield Worker(child)


def serve(cores: int) -> None:
    """The worker's side."""
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    case = None
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, args = pickle.load(sys.stdin.buffer)
        module, _, name = function.rpartition(":")
        try:
            value = getattr(importlib.import_module(module) if module else case, name)(*args)
            if isinstance(value, Case):
                case, value = value, None
            pickle.dump((None, value), replies)
        except Exception:
            pickle.dump((traceback.format_exc(), None), replies)
        replies.flush()
