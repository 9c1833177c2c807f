"""All that differs between a GPU and the CPU, so that the rest of this package runs on both.

Copies run on side streams, under two rules that keep PyTorch's caching allocator safe:

- Memory is allocated on the current stream, and a copy starts after that stream's queued work,
  which may still be using the same block. `copy_async` follows the current stream by itself.
- The host waits for a copy before anything uses or frees its tensors. Copies start well ahead, so
  the wait also keeps the host from queueing more than the GPU has room for.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

import ferry
from ferry import _core, _frameworks, _places

CPU = torch.device("cpu")
_Result = TypeVar("_Result")


def resolve(device: Any) -> torch.device:
    """The CPU, or a GPU with its number. None and "cuda" are the current GPU."""
    place = _places.place_of(device)
    if isinstance(place, str):
        return CPU
    if _core.is_simulated() or not torch.cuda.is_available():
        raise ValueError("ferry.torch: PyTorch sees no GPU that ferry can use; pass device='cpu'")
    number = _frameworks.for_like(torch, _frameworks.FERRY).current_device()
    if place is not None and not 0 <= (number := place) < torch.cuda.device_count():
        raise ValueError(
            f"ferry.torch: there is no device {number}; PyTorch sees {torch.cuda.device_count()}"
        )
    return torch.device("cuda", number)


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda)


def current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def _with_room(copy: Callable[[], _Result]) -> _Result:
    """Makes a copy that needs scratch memory, which PyTorch's cache may be holding unused."""
    try:
        return copy()
    except MemoryError:
        torch.cuda.empty_cache()
    return copy()


def compress(flats: Sequence[torch.Tensor]) -> list[ferry.CompressedArray]:
    return list(_with_room(lambda: ferry.compress(list(flats))))


def copy_to(sources: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
    """New tensors with the elements of tensors or compressed arrays, copied as one batch."""
    # A tensor that is made in inference mode could never be trained.
    with torch.inference_mode(False):
        if device.type == "cuda":
            return list(
                _with_room(lambda: ferry.to_device(list(sources), device=device, like=torch))
            )
        return list(ferry.to_host(list(sources), like=torch))


@functools.cache
def _side_streams(device: torch.device, is_upload: bool) -> Iterator[Any]:
    # Copies take two streams in turn, so that one uses the link while the other is being coded.
    # Their priority lets that coding start ahead of the model's waiting thread blocks.
    if device.type != "cuda":
        return itertools.repeat(None)
    return itertools.cycle([torch.cuda.Stream(device, priority=-1) for _ in range(2)])


def start_download(flat: torch.Tensor, after: Any) -> tuple[ferry.CompressedArray, ferry.Transfer]:
    """Compresses a tensor behind the work on the stream `after`, and beside its later work."""
    compressed = ferry.empty(flat.shape, flat.dtype, kind="compressed")
    stream = next(_side_streams(flat.device, False))
    if after is not None:
        stream.wait_stream(after)
    return compressed, _with_room(lambda: ferry.copy_async(flat, compressed, stream=stream))


class Upload:
    """Compressed arrays on their way into new tensors, beside the current stream's later work."""

    def __init__(self, sources: Sequence[ferry.CompressedArray], device: torch.device) -> None:
        with torch.inference_mode(False):
            self._tensors = [
                torch.empty(size=each.shape, dtype=getattr(torch, each._view.dtype), device=device)
                for each in sources
            ]
        stream = next(_side_streams(device, True))
        # It holds the tensors until it has ended, and waits if it is dropped before then.
        self._transfer = _with_room(
            lambda: ferry.copy_async(list(sources), self._tensors, stream=stream)
        )

    def result(self) -> list[torch.Tensor]:
        """Waits for the tensors, and makes them safe on the current stream."""
        self._transfer.wait()
        if self._tensors and self._tensors[0].is_cuda:
            current = torch.cuda.current_stream(self._tensors[0].device)
            # This does nothing unless the stream has changed since they were allocated.
            for tensor in self._tensors:
                tensor.record_stream(current)
        return self._tensors
