"""All that differs between a GPU and the CPU, so that the rest of this package runs on both.

Copies run on side streams, under two rules that keep PyTorch's caching allocator safe:

- Memory is allocated on the current stream, and a copy starts after that stream's queued work,
  which may still be using the same block.
- The host waits for a copy before anything uses or frees its tensors. Copies start well ahead, so
  the wait also keeps the host from queueing more than the GPU has room for.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, TypeVar

import torch

import ferry
from ferry import _core, _frameworks
from ferry._arrays import _places
from ferry._frameworks._torch import sees_gpu
from ferry.torch import _compat

CPU = torch.device("cpu")
_TORCH: Final = _frameworks.for_like(torch, _frameworks.FERRY)
_Result = TypeVar("_Result")


def resolve(device: Any) -> torch.device:
    """The CPU, or a GPU with its number. None and "cuda" are the current GPU."""
    place = _places.place_of(device)
    if isinstance(place, str):
        return CPU
    if not sees_gpu(torch):
        raise ValueError("ferry.torch: PyTorch sees no GPU that ferry can use; pass device='cpu'")
    number = _TORCH.current_device()
    if place is not None and not 0 <= (number := place) < torch.cuda.device_count():
        raise ValueError(
            f"ferry.torch: there is no device {number}; PyTorch sees {torch.cuda.device_count()}"
        )
    return torch.device("cuda", number)


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda)


def current_stream(device: torch.device) -> Any:
    return _compat.current_stream(device.index) if device.type == "cuda" else None


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.cuda.is_current_stream_capturing())


def _with_room(copy: Callable[[], _Result]) -> _Result:
    """Makes a copy that needs scratch memory, which PyTorch's cache may be holding unused."""
    try:
        return copy()
    except MemoryError:
        torch.cuda.empty_cache()
    return copy()


def compress(flats: Sequence[Any], gpu: torch.device | None = None) -> list[ferry.CompressedArray]:
    """Compressed copies of tensors or compressed arrays, on a GPU or else on the host."""
    number = None if gpu is None else gpu.index or 0
    return list(_with_room(lambda: ferry.compress(list(flats), device=number)))


def release_caches() -> None:
    """Gives the driver the GPU memory that PyTorch and ferry are keeping for later."""
    torch.cuda.empty_cache()
    _core.trim_devices()


def keep_for_current_stream(tensor: torch.Tensor) -> None:
    """Once it is freed, its memory is not reused until this stream's queued work has ended."""
    if tensor.is_cuda and tensor.layout is torch.strided:
        tensor.record_stream(current_stream(tensor.device))


def take_from(stream: Any, tensor: torch.Tensor) -> None:
    """Lets the current stream use, and then free, a tensor that was made on `stream`."""
    if stream is not (current := current_stream(tensor.device)):
        current.wait_stream(stream)
        keep_for_current_stream(tensor)


def copy_to(sources: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
    """New tensors with the elements of tensors or compressed arrays, copied as one batch."""
    # A tensor that is made in inference mode could never be trained.
    with torch.inference_mode(False):
        if device.type == "cuda":
            return list(
                _with_room(lambda: ferry.to_device(list(sources), device=device, like=torch))
            )
        return list(ferry.to_host(list(sources), like=torch))


def copy_rows(
    tables: list[Any], rows: list[int], targets: list[torch.Tensor], places: list[int] | None
) -> None:
    """Copies the same rows of each array to these places of its target, as one batch."""
    _with_room(lambda: ferry.copy(tables, targets, src_index=rows, dst_index=places))


@functools.cache
def _side_streams(device: torch.device, is_upload: bool) -> Iterator[Any]:
    # Copies take two streams in turn, so that one uses the link while the other is being coded.
    # Their priority lets that coding start ahead of the model's waiting thread blocks.
    if device.type != "cuda":
        return itertools.repeat(None)
    return itertools.cycle([torch.cuda.Stream(device, priority=-1) for _ in range(2)])


def _handle_of(stream: Any) -> int:
    return _places.LEGACY_STREAM if stream is None else _places.handle_of(stream)


def _start_copy(
    pairs: list[tuple[_core.View, _core.View]], device: torch.device, after: Any, *, is_upload: bool
) -> ferry.Transfer:
    """Starts a batch on a side stream, behind the work on the stream `after`.

    A model's speed depends on how long this takes, so it skips what `copy_async` checks of arrays
    that a program passes.
    """
    stream = next(_side_streams(device, is_upload))
    call = _core.Call(_handle_of(stream), None if stream is None else device.index, True)
    if after is not None:
        call.follow(_handle_of(after), device.index)
    return ferry.Transfer(_with_room(lambda: call.copy_async(pairs, None, None)))


def _dense_views(tensors: list[torch.Tensor], like: list[_core.View]) -> list[_core.View]:
    types, shapes = [each.dtype for each in like], [each.shape for each in like]
    return _core.dense_views(list(map(torch.Tensor.data_ptr, tensors)), types, shapes, tensors)


class Download:
    """Tensors on their way into compressed arrays on the host, as one batch.

    Attributes:
        arrays: One for each tensor. They are good once the copy has ended.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], after: Any) -> None:
        """It runs behind the work on the stream `after`, and beside that stream's later work."""
        sources = list(map(_TORCH.view_of, tensors))
        targets = [_core.View.new_compressed(each.dtype, each.shape) for each in sources]
        self.arrays = list(map(ferry.CompressedArray, targets))
        pairs = list(zip(sources, targets, strict=True))
        self._transfer: ferry.Transfer | None = _start_copy(
            pairs, tensors[0].device, after, is_upload=False
        )

    def done(self) -> bool:
        return self._transfer is None or self._transfer.done()

    def wait(self) -> None:
        if self._transfer is not None:
            self._transfer.wait()
            self._transfer = None


@functools.cache
def _allocation_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else None


def _allocate(
    kinds: Iterable[tuple[Any, torch.dtype]], device: torch.device, stream: Any
) -> list[torch.Tensor]:
    """Tensors of these shapes and types, from the pool that PyTorch keeps for `stream`."""
    # A tensor that is made in inference mode could never be trained.
    with _compat.outside_inference_mode(), _compat.on_stream(stream):
        return [torch.empty(size=shape, dtype=dtype, device=device) for shape, dtype in kinds]


def clone_among_uploads(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in the pool of `Upload`'s tensors, so that the two can reuse each other's memory."""
    device = tensor.device
    [clone] = _allocate([(tensor.shape, tensor.dtype)], device, _allocation_stream(device))
    keep_for_current_stream(clone)
    return clone.copy_(tensor)


class Upload:
    """Host arrays on their way into dense tensors, beside the current stream's later work."""

    def __init__(
        self,
        sources: Sequence[Any],
        device: torch.device,
        *,
        into: Mapping[int, torch.Tensor] | None = None,
        at_once: bool = False,
    ) -> None:
        """Allocates a tensor for each position that `into` does not have.

        With `at_once`, the copy does not wait for the current stream's queued work either. The
        tensors then come from a pool of their own, and must be idle when they are freed.
        """
        stream = _allocation_stream(device) if at_once else current_stream(device)
        self._stream = None if at_once else stream
        self._failure: Exception | None = None
        given = into or {}
        views = [
            each._view if type(each) is ferry.CompressedArray else _TORCH.view_of(each)
            for each in sources
        ]
        kinds = [
            (view.shape, getattr(torch, view.dtype))
            for position, view in enumerate(views)
            if position not in given
        ]
        self._tensors: list[Any] = _allocate(kinds, device, stream)
        for position in sorted(given):
            self._tensors.insert(position, given[position])
        pairs = list(zip(views, _dense_views(self._tensors, views), strict=True))
        # It holds the tensors until it has ended, and waits if it is dropped before then.
        self._transfer: ferry.Transfer | None = _start_copy(pairs, device, stream, is_upload=True)

    def take(self, position: int) -> torch.Tensor:
        """Waits for the copy, and hands over one of its tensors."""
        if self._failure is not None:
            raise self._failure
        if self._transfer is not None:
            try:
                self._transfer.wait()
            except (RuntimeError, MemoryError) as failure:
                self._failure = failure
                raise
            self._transfer = None
        tensor, self._tensors[position] = self._tensors[position], None
        if self._stream is not None and self._stream is not current_stream(tensor.device):
            keep_for_current_stream(tensor)
        return tensor


class Hashing:
    """The 128-bit hashes of flat tensors, as they are after the current stream's queued work."""

    # Each is kept alive until its kernel has ended. PyTorch does not know that the kernel writes
    # its pinned memory, and would otherwise reuse that too soon.
    _running: Final[set["Hashing"]] = set()

    def __init__(self, flats: Sequence[torch.Tensor]) -> None:
        device, size = flats[0].device, (len(flats), 2)
        ranges = [(flat.data_ptr(), flat.nbytes) for flat in flats]
        self._values: list[list[int]] | None = None
        self._end: _core.Mark | None = None
        if (stream := current_stream(device)) is None:
            self._sums = torch.empty(size=size, dtype=torch.int64, device=CPU)
            _core.hash(ranges, self._sums.data_ptr(), 0, None, _places.LEGACY_STREAM)
            return
        # Asking also removes those that have ended.
        for each in list(self._running):
            each.done()
        self._sums = torch.empty(size=size, dtype=torch.int64, device=CPU, pin_memory=True)
        scratch = torch.empty(size=size, dtype=torch.int64, device=device)
        handle = _handle_of(stream)
        try:
            _core.hash(ranges, self._sums.data_ptr(), scratch.data_ptr(), device.index, handle)
            self._end = _core.Mark(handle, device.index)
            self._running.add(self)
        except BaseException:
            stream.synchronize()
            raise

    def done(self) -> bool:
        if (end := self._end) is not None:
            if not end.done():
                return False
            self._end = None
        self._running.discard(self)
        return True

    def result(self) -> list[list[int]]:
        """Waits for them, and so for all the work that was queued before."""
        if self._values is None:
            if (end := self._end) is not None:
                end.wait()
            self._values = self._sums.tolist()
        return self._values
