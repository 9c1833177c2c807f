"""Holds the tensors that autograd saves in host memory, until the backward pass needs them."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Final

import torch
from torch.multiprocessing.reductions import StorageWeakRef

import ferry
from ferry import _core
from ferry.torch import _devices, _spans

# A smaller tensor costs more time in calls than its memory is worth.
_SMALLEST_BYTES: Final = 1 << 20
# The GPU memory of tensors on their way down, and again of those that are fetched ahead.
_WINDOW_BYTES: Final = 512 << 20
# A storage is parked whole, which pays only for a tensor that is a good part of it.
_LARGEST_STORAGE_RATIO: Final = 8
# One operation unpacks its tensors in any order, so a few that were saved later may still be due.
_SAVES_PER_OPERATION: Final = 8


class _Parked:
    """One storage on the host. Views of it share this, and keep their strides and alignment."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.nbytes: int = tensor.untyped_storage().nbytes()
        self._device = tensor.device
        self._stream = _devices.current_stream(tensor.device)
        self._original = _spans.flat_window(tensor.dtype, 0, self.nbytes).within(tensor)
        self._compressed: ferry.CompressedArray | None = None
        self._upload: _devices.Upload | None = None

    def start_download(self) -> ferry.Transfer:
        self._compressed, transfer = _devices.start_download(self._original, self._stream)
        return transfer

    def start_upload(self) -> None:
        if self._compressed is not None and self._original is None and self._upload is None:
            self._upload = _devices.Upload([self._compressed], self._device)

    def on_gpu(self) -> torch.Tensor:
        """It must not have left the GPU since `start_upload`."""
        return self._original if self._upload is None else self._upload.result()[0]

    def leave_gpu(self) -> None:
        """A copy that is still running keeps the memory until it ends."""
        if self._compressed is not None:
            self._original = self._upload = None


class _Saved:
    """What autograd holds in the place of a tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # A detached tensor shares the count of writes, and makes no cycle with the graph.
        self.tensor = tensor.detach()
        self.version = tensor._version

    def require_unchanged(self) -> None:
        """Autograd leaves this check to whoever packs its tensors."""
        if self.tensor._version != self.version:
            raise RuntimeError(
                "ferry.torch.offload_activations: a tensor that the backward pass needs was "
                "modified by an inplace operation after it was saved; use the operation's "
                "out-of-place form, or clone the tensor first"
            )


class _SavedOnHost(_Saved):
    def __init__(self, tensor: torch.Tensor, parked: _Parked, position: int) -> None:
        super().__init__(tensor)
        self.window = _spans.Window.of(tensor)
        self.parked = parked
        self.position = position
        # The last backward pass that has used it. With `retain_graph` there are several.
        self.used_in: int | None = None
        self.tensor.data = tensor.new_empty(0)


def _is_worth_parking(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or not _devices.is_on_gpu(tensor):
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    # The model keeps its weights on the GPU in any case.
    if isinstance(tensor._base, torch.nn.Parameter) or tensor.is_conj() or tensor.is_neg():
        return False
    whole = tensor.untyped_storage().nbytes()
    return bool(_SMALLEST_BYTES <= whole <= tensor.nbytes * _LARGEST_STORAGE_RATIO)


class _SavedTensors:
    """The tensors of one `with` block. Only the graph keeps them alive."""

    def __init__(self) -> None:
        # Autograd has a thread for each GPU.
        self._lock = threading.Lock()
        self._saves: list[weakref.ref[_SavedOnHost]] = []
        self._by_storage: weakref.WeakValueDictionary[Any, _Parked] = weakref.WeakValueDictionary()
        self._on_gpu: weakref.WeakSet[_Parked] = weakref.WeakSet()
        self._downloads: collections.deque[tuple[ferry.Transfer, int, weakref.ref[_Parked]]]
        self._downloads = collections.deque()
        self._parked_bytes = 0
        # The storages that the latest operation has saved, whose downloads have not started.
        self._operation = -1
        self._waiting: weakref.WeakValueDictionary[Any, _Parked] = weakref.WeakValueDictionary()

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def pack(self, tensor: torch.Tensor) -> _Saved:
        with self._lock:
            # An operation may save a tensor before it fills it, as RReLU does with its noise. So a
            # download starts only once a later operation saves something.
            if (operation := torch.autograd._get_sequence_nr()) != self._operation:
                self._operation = operation
                for storage, parked in list(self._waiting.items()):
                    self._start_download(parked)
                    del self._waiting[storage]
            if not _is_worth_parking(tensor):
                return _Saved(tensor)
            if not self._by_storage:
                # Every earlier graph has gone, as when the block spans many steps.
                self._saves, self._parked_bytes = [], 0
            # The weak reference keeps another storage from taking this one's identity.
            storage = StorageWeakRef(tensor.untyped_storage())
            # An earlier copy serves only the same bytes. Other parts of the storage may have been
            # written since with no change of version, as by a kernel that PyTorch does not know.
            key = storage, tensor._version, _spans.byte_range(tensor)
            if (shared := self._by_storage.get(key) or self._waiting.get(storage)) is None:
                shared = self._waiting[storage] = _Parked(tensor)
            self._by_storage[key] = shared
            saved = _SavedOnHost(tensor, shared, len(self._saves))
            self._saves.append(weakref.ref(saved))
            return saved

    def _start_download(self, parked: _Parked) -> None:
        # The next step will want as much again, and pinning it anew would be slower than the link.
        self._parked_bytes += parked.nbytes
        _core.raise_pinned_cache_bound(self._parked_bytes)
        self._downloads.append((parked.start_download(), parked.nbytes, weakref.ref(parked)))
        self._on_gpu.add(parked)
        # The newest is never waited for, so that the GPU has work during the wait.
        while len(self._downloads) > 1:
            oldest, _, owner = self._downloads[0]
            if sum(each[1] for each in self._downloads) <= _WINDOW_BYTES and not oldest.done():
                break
            oldest.wait()
            self._downloads.popleft()
            if (finished := owner()) is not None:
                self._evict(finished)

    def _evict(self, parked: _Parked) -> None:
        parked.leave_gpu()
        self._on_gpu.discard(parked)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def unpack(self, saved: _Saved) -> torch.Tensor:
        saved.require_unchanged()
        if not isinstance(saved, _SavedOnHost):
            return saved.tensor
        with self._lock:
            while self._downloads and self._downloads[0][0].done():
                self._downloads.popleft()
            saved.used_in = torch._C._current_graph_task_id()
            ahead = self._due_after(saved)
            later = range(saved.position, saved.position + _SAVES_PER_OPERATION)
            kept = {*ahead, *self._unused(later, saved.used_in)}
            for parked in set(self._on_gpu) - kept - {saved.parked}:
                self._evict(parked)
            for parked in saved.parked, *ahead:
                parked.start_upload()
                self._on_gpu.add(parked)
            tensor = saved.window.within(saved.parked.on_gpu())
            if saved.parked not in kept:
                self._evict(saved.parked)
            return tensor

    def _unused(self, positions: range, backward_pass: int | None) -> Iterator[_Parked]:
        for position in positions:
            saved = self._saves[position]() if position < len(self._saves) else None
            if saved is not None and saved.used_in != backward_pass:
                yield saved.parked

    def _due_after(self, saved: _SavedOnHost) -> list[_Parked]:
        """What fills the window next, since the backward pass goes through the saves in reverse."""
        due: list[_Parked] = []
        nbytes = 0
        for parked in self._unused(range(saved.position - 1, -1, -1), saved.used_in):
            if parked not in due:
                nbytes += parked.nbytes
                if due and nbytes > _WINDOW_BYTES:
                    break
                due.append(parked)
        return due


@contextlib.contextmanager
def offload_activations() -> Iterator[None]:
    """Within this block, the tensors that autograd saves go to compressed host memory.

    They leave while the forward pass computes, and come back ahead of the backward pass, which may
    run after the block. Gradients are bit-identical. Parameters, subclasses and tensors under
    1 MiB stay on the GPU. The host memory stays pinned for the next step, until `ferry.trim()`.
    """
    saved = _SavedTensors()
    with torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack):
        yield
