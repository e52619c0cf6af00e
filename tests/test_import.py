import subprocess
import sys
from pathlib import Path

import jaxsparse as js

SCRIPT = """
import sys, jax, jaxsparse
heavy = {"flax", "orbax", "optax", "matplotlib", "laspy", "scipy", "torch"} & set(sys.modules)
assert not heavy, heavy
jax.config.update("jax_num_cpu_devices", 3)  # which is refused once a backend has started
assert jax.device_count("cpu") == 3
"""


def test_importing_loads_nothing_heavy_and_starts_no_backend(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, cwd=Path(__file__).parents[1])


def test_every_exported_name_exists():
    for module in (js, js.nn, js.models, js.parallel, js.interop):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []
