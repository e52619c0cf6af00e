"""How much scratch memory each CUDA kernel needs. The handlers check what they are given."""

from typing import Any


def scratch_bytes(op: str, *operands: Any, **static: Any) -> int:
    """Bytes of scratch for ``op``, from shapes alone, so that lowering needs no driver."""
    raise NotImplementedError(op)
