"""The child processes of the check, none of which may outlive its deadline."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.bundle import ROOT
from benchmarks.timing import Worker


class Processes:
    """Work that shares the card must end within ``busy`` seconds, and all within ``total``."""

    def __init__(self, busy: float, total: float) -> None:
        self._start, self._busy, self._total = time.monotonic(), busy, total
        self._children: dict[object, subprocess.Popen[bytes]] = {}

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def _spawn(self, command: Sequence[str | Path], **streams: Any) -> subprocess.Popen[bytes]:
        child = subprocess.Popen(command, cwd=ROOT, start_new_session=True, **streams)
        self._children[child] = child
        self._limit(child, self._total)
        return child

    def _limit(self, key: object, deadline: float) -> threading.Timer:
        timer = threading.Timer(max(deadline - self.elapsed(), 0), self.stop, [key])
        timer.daemon = True
        timer.start()
        return timer

    def run(self, *command: str | Path) -> tuple[bool, str]:
        """Whether it succeeded, and what it printed."""
        try:
            child = self._spawn(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        except OSError as error:
            return False, str(error)
        timer = self._limit(child, self._busy)
        output = child.communicate()[0].decode(errors="replace")
        timer.cancel()
        stopped = "\nIt was stopped at the time limit." * (child.returncode == -signal.SIGKILL)
        return child.returncode == 0, output + stopped

    @contextlib.contextmanager
    def worker(self, python: str | None) -> Iterator[Worker]:
        """A worker that prepares inside the block, and lives on afterwards."""
        command = [python or sys.executable, "-c", "from benchmarks import timing; timing.serve(0)"]
        child = self._spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._children[worker := Worker(child)] = child
        timer = self._limit(child, self._busy if self.elapsed() < self._busy else self._total)
        try:
            yield worker
        finally:
            timer.cancel()

    def stop(self, key: object) -> None:
        child = self._children[key]
        if child.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

    def stop_all(self) -> None:
        for key in list(self._children):
            self.stop(key)
