"""One signature, two implementations: ``xla`` in plain JAX, and ``native`` through the FFI."""

import functools
import warnings
from collections.abc import Callable

from jax import Array

from jaxsparse.backends import native, xla

# Backend, then lowering platform. The tests add the CUDA emulator here.
LIBRARIES: dict[str, dict[str, native.Library]] = {
    "native": {"cpu": native.CPU, "cuda": native.CUDA},
    "xla": {},
}


def implementation(
    op: str, backend: str, platform: str, exporting: bool = False
) -> Callable[..., tuple[Array, ...]]:
    """The function that computes ``op``. It warns when plain JAX stands in for a missing module.

    An exported program runs elsewhere, so it may call a module that is missing here.
    """
    library = LIBRARIES[backend].get(platform)
    # XLA copies well on a GPU, so only the CPU has kernels for these two.
    if op == "concat" and library is not native.CPU:
        return xla.concat
    if op == "conv_back" and library is not native.CPU:
        return functools.partial(
            xla.conv_back, conv=implementation("conv", backend, platform, exporting)
        )
    if library and (library.module or exporting):
        return functools.partial(library.call, op)
    if library:
        warnings.warn(
            f"jaxsparse has no native {platform} kernels, and runs in plain JAX, which is much "
            f"slower: {library.problem} To choose plain JAX, use jaxsparse.options(backend='xla').",
            RuntimeWarning,
            stacklevel=2,
        )
    return getattr(xla, op)
