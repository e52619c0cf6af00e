"""The other libraries. They run in a worker, from an environment of their own."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.timing import Timer, Worker, worker

_MODULES = {"spconv": "spconv_cases", "MinkowskiEngine": "minkowski_cases"}


@dataclasses.dataclass
class Peer:
    """One library, in its worker."""

    name: str
    process: Worker

    def call(self, function: str, *args: Any) -> Any:
        return self.process.call(f"{__name__}.{_MODULES[self.name]}:{function}", *args)

    def prepare(self, function: str, *args: Any) -> Any:
        """Sets a case up, and returns its result on one thread: spconv is wrong on more."""
        self._use_threads(1)
        self.call(function, *args)
        return self.process.call("result")

    def timer(self) -> Timer:
        """Times the case on all cores and on one, less a setting that is far behind at first."""
        tries = {threads: self._seconds(threads, calls=1) for threads in sorted({1, cores()})}
        near = [n for n, seconds in tries.items() if seconds < min(tries.values()) + 0.25]
        return lambda: min(*tries.values(), *map(self._seconds, near))

    def _seconds(self, threads: int, calls: int = 2) -> float:
        self._use_threads(threads)
        return self.process.seconds(calls)

    def _use_threads(self, threads: int) -> None:
        self.process.call("torch:set_num_threads", threads)


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _best_settings() -> dict[str, str]:
    settings = {"THP_MEM_ALLOC_ENABLE": "1"}  # PyTorch asks for huge pages, as jaxsparse does
    cpu = Path("/proc/cpuinfo")
    if cpu.exists() and "avx512bw" in cpu.read_text():
        settings["OPENBLAS_CORETYPE"] = "SkylakeX"  # on processors newer than itself it picks AVX2
    return {name: value for name, value in settings.items() if name not in os.environ}


@contextlib.contextmanager
def start(python: str | None) -> Iterator[dict[str, Peer]]:
    """The peers that ``python`` can import. It says why any other is left out."""
    peers = {}
    with contextlib.ExitStack() as stack:
        for name in _MODULES if python else ():
            assert python
            peer = Peer(name, stack.enter_context(worker(python, 0, **_best_settings())))
            try:
                peer.call("version")
                peers[name] = peer
            except RuntimeError as error:
                print(f"{name} is left out: {str(error).splitlines()[-1]}")
        yield peers
