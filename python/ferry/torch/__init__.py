"""The parts of ferry that need PyTorch. No module outside this package imports it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ferry.torch._distributed import StorageReader, StorageWriter

__all__ = [
    "StorageReader",
    "StorageWriter",
]


def __getattr__(name: str) -> Any:
    # torch.distributed.checkpoint is slow to import, and some builds of PyTorch lack it.
    if name in ("StorageReader", "StorageWriter"):
        return getattr(importlib.import_module("ferry.torch._distributed"), name)
    raise AttributeError(f"module 'ferry.torch' has no attribute {name!r}")
