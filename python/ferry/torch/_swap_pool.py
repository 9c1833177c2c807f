"""Lets PyTorch allocate from one of ferry's swap pools."""

import contextlib
import functools
import threading
import weakref
from types import TracebackType
from typing import Any, NoReturn

import torch

from ferry import _core
from ferry._frameworks._torch import sees_gpu
from ferry.torch import _compat, _devices

POOLS: "weakref.WeakSet[SwapPool]" = weakref.WeakSet()


class _OpenBlocks(threading.local):
    """This thread's `with` blocks, the innermost last. PyTorch is told of that one alone."""

    def __init__(self) -> None:
        self.pools: list[SwapPool] = []
        self._routing = contextlib.ExitStack()

    def route_to_innermost(self) -> None:
        self._routing.close()
        pool = self.pools[-1] if self.pools else None
        _core.set_thread_swap_pool(None if pool is None else pool._memory)
        if pool is not None:
            # A MemPool for each block, since dropping it frees the temporaries that it has cached.
            with torch.cuda.device(pool._device):
                cache = torch.cuda.MemPool(_allocator())
            # The callback holds it until PyTorch has stopped using it.
            self._routing.callback(lambda: cache)
            self._routing.enter_context(torch.cuda.use_mem_pool(cache, pool._device))


_open_blocks = _OpenBlocks()


@functools.cache
def _allocator() -> Any:
    return _compat.allocator_of(*_core.swap_allocator())


def _make_blas_workspaces(device: torch.device) -> None:
    """PyTorch makes them at a stream's first product and keeps them, so no pool may hold them."""
    square = torch.ones(16, 16, dtype=torch.float16, device=device)
    torch.addmm(square[0], square @ square, square)


class SwapPool:
    """GPU memory that `sleep` gives to the driver, and `wake` restores at the same addresses.

    What PyTorch allocates on this thread inside `with pool:` lies in the pool. Captured CUDA
    graphs, compiled models and views of that memory go on working after `wake`.

    Args:
        discard: Keeps only the addresses, as a KV cache wants. The memory comes back zeroed.
        device: The GPU, by default the current one.

    Raises:
        ValueError: If PyTorch sees no GPU, or `device` is the CPU.
        RuntimeError: If the GPU has no virtual memory management, or PyTorch is older than 2.8.
    """

    def __init__(self, *, discard: bool = False, device: Any = None) -> None:
        if not sees_gpu(torch):
            raise ValueError(
                "ferry.torch.SwapPool: PyTorch sees no GPU that ferry can use; leave the pool out"
            )
        self._device = _devices.resolve(device)
        if self._device.type != "cuda":
            raise ValueError("ferry.torch.SwapPool: a pool is GPU memory; name a GPU")
        if not _compat.HAS_POOLS_FOR_ONE_THREAD:
            raise RuntimeError(
                f"ferry.torch.SwapPool: PyTorch {torch.__version__} would put other threads' "
                "tensors in the pool too; upgrade to 2.8 or later, or sleep without a pool"
            )
        self._discards = bool(discard)
        self._memory = _core.SwapPool(self._discards, self._device.index)
        self._open_count = 0
        POOLS.add(self)

    def __enter__(self) -> "SwapPool":
        if self._memory.is_swapped_out:
            raise RuntimeError(
                "ferry.torch.SwapPool: this pool is asleep; pass it to ferry.torch.wake() first"
            )
        if not _open_blocks.pools:
            _make_blas_workspaces(self._device)
        _open_blocks.pools.append(self)
        self._open_count += 1
        try:
            _open_blocks.route_to_innermost()
            if not self._holds(torch.empty(1, device=self._device)):
                raise RuntimeError(
                    "ferry.torch.SwapPool: PyTorch's allocator does not use the pool; remove "
                    "expandable_segments and backend from PYTORCH_CUDA_ALLOC_CONF, and enter the "
                    "pool outside any capture"
                )
        except BaseException:
            self._leave()
            raise
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._leave()

    def _leave(self) -> None:
        _open_blocks.pools.pop()
        self._open_count -= 1
        _open_blocks.route_to_innermost()

    def _holds(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.is_cuda) and self._memory.contains(tensor.untyped_storage().data_ptr())

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("ferry.torch.SwapPool: a pool cannot be copied; save its tensors instead")

    def __repr__(self) -> str:
        allocated, _, on_host = map(_core.format_byte_size, self._memory.sizes())
        state = "asleep" if self._memory.is_swapped_out else "awake"
        return f"<SwapPool of {allocated} on {self._device}, {state}, with {on_host} on the host>"
