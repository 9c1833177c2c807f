"""Holds the tensors that autograd saves in host memory, until the backward pass needs them.

A storage leaves the GPU only once nothing but the graph can reach it. Before that, leaving would
free no memory, and the program could still write it.
"""

import collections
import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Final, NamedTuple

import torch

from ferry import _core
from ferry.torch import _compat, _devices, _schedule, _spans, _store, _transfers
from ferry.torch._saved_weights import Saved
from ferry.torch._store import Entry

# A smaller storage costs more time in calls than its memory is worth.
_SMALLEST_BYTES: Final = 1 << 20
# The GPU memory of tensors on their way down, and again of those that are fetched ahead.
_IN_FLIGHT_BYTES: Final = 512 << 20
# One operation unpacks its tensors in any order, so a few that were saved later may still be due.
_SAVES_PER_OPERATION: Final = 8


class _SavedInStore(Saved):
    """Only autograd can ask for it, so it needs no absent tensor, and its entry has no members."""

    def __init__(self, tensor: torch.Tensor, entry: Entry, position: int) -> None:
        super().__init__(tensor)
        self.entry = entry
        self.position = position
        self.geometry = _spans.Geometry.of(tensor)
        self.storage_bytes = entry.nbytes
        # The last backward pass that has used it. With `retain_graph` there are several.
        self.used_in: int | None = None
        self.tensor.data = tensor.new_empty(0)

    def on_gpu(self) -> torch.Tensor:
        flat = self.entry.on_gpu()
        if flat.untyped_storage().nbytes() < self.storage_bytes:
            raise RuntimeError(
                "ferry.torch.offload_activations: the storage of a tensor that the backward pass "
                "needs has been freed; restore it first"
            )
        return self.geometry.within(flat)


def _is_worth_parking(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or not _devices.is_on_gpu(tensor):
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    # The model keeps its weights on the GPU in any case.
    if isinstance(_compat.base_of(tensor), torch.nn.Parameter):
        return False
    if tensor.is_conj() or tensor.is_neg():
        return False
    return bool(tensor.untyped_storage().nbytes() >= _SMALLEST_BYTES)


def _is_unshared(entry: Entry) -> bool:
    return not entry.is_shared()


class _Download(NamedTuple):
    transfer: _devices.Download
    entry: "weakref.ref[Entry]"
    nbytes: int


class _SavedTensors:
    """The tensors of one `with` block. Only the graph keeps them alive."""

    def __init__(self) -> None:
        # Autograd has a thread for each GPU.
        self._lock = threading.RLock()
        self._saves: list[weakref.ref[_SavedInStore]] = []
        # The bytes that each entry has had on the host, which is 0 until its first download.
        self._entries: weakref.WeakKeyDictionary[Entry, int] = weakref.WeakKeyDictionary()
        self._by_storage: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()
        self._shared = _store.SharedEntries()
        self._downloads: collections.deque[_Download] = collections.deque()
        self._fetched: weakref.WeakSet[Entry] = weakref.WeakSet()
        self._parked_bytes = 0

    @_compat.outside_compiler
    def pack(self, tensor: torch.Tensor) -> Saved:
        with self._lock:
            for unshared in self._shared.take(_is_unshared):
                self._park(unshared)
            if not _is_worth_parking(tensor):
                return Saved(tensor)
            if not self._entries:
                # Every earlier graph has gone, as when the block spans many steps.
                self._saves, self._parked_bytes = [], 0
            storage = _compat.storage_id(tensor)
            entry = self._by_storage.get(storage)
            if entry is None or not entry.lies_at(storage):
                entry = self._by_storage[storage] = Entry.of(tensor)
                self._entries[entry] = 0
                self._shared.add(entry)
            else:
                entry.refresh()
                entry.use_on(_devices.current_stream(entry.device))
            saved = _SavedInStore(tensor, entry, len(self._saves))
            self._saves.append(weakref.ref(saved))
            return saved

    def _park(self, entry: Entry) -> None:
        entry.refresh()
        # The next step will want as much again, and pinning it anew would be slower than the link.
        self._parked_bytes += entry.nbytes - self._entries[entry]
        self._entries[entry] = entry.nbytes
        _core.raise_pinned_cache_bound(self._parked_bytes)
        entry.is_present = False
        self._downloads.append(_Download(entry.start_download(), weakref.ref(entry), entry.nbytes))
        # The newest is never waited for, so that the GPU has work during the wait.
        while len(self._downloads) > 1:
            in_flight = sum(each.nbytes for each in self._downloads)
            if in_flight <= _IN_FLIGHT_BYTES and not self._downloads[0].transfer.done():
                break
            self._finish_download(set())

    def _finish_download(self, wanted: set[Entry]) -> None:
        transfer, reference, _ = self._downloads.popleft()
        transfer.wait()
        [array], entry = transfer.arrays, reference()
        # The backward pass may have used the entry meanwhile, and so may have written it.
        if entry is not None and entry.host is not None and entry.host.array is array:
            if entry in wanted:
                self._fetched.add(entry)
            else:
                entry.unload()

    @_compat.outside_compiler
    def unpack(self, saved: Saved) -> torch.Tensor:
        saved.require_unchanged()
        if not isinstance(saved, _SavedInStore):
            return saved.tensor
        entry = saved.entry
        with self._lock:
            saved.used_in = _compat.backward_pass()
            # The backward pass goes through the saves in reverse.
            due = self._unused(range(saved.position - 1, -1, -1), saved.used_in)
            first = list(itertools.islice((each for each in due if each is not entry), 1))
            room = max([_IN_FLIGHT_BYTES, *(each.nbytes for each in first)])
            uses = _schedule.ahead(first, ([each] for each in due), room)
            ahead = [*first, *(each for use in uses for each in use)]
            later = range(saved.position, saved.position + _SAVES_PER_OPERATION)
            wanted = {entry, *ahead, *self._unused(later, saved.used_in)}

            while self._downloads and self._downloads[0].transfer.done():
                self._finish_download(wanted)
            # What was fetched in vain may yet be due, so it stays until there is much of it.
            in_vain = set(self._fetched) - wanted
            if sum(each.nbytes for each in in_vain) > room:
                for unwanted in in_vain:
                    self._fetched.discard(unwanted)
                    unwanted.unload()

            def may_leave_again(each: Entry) -> bool:
                return each not in wanted and self._entries[each] > 0 and _is_unshared(each)

            for unwanted in self._shared.take(may_leave_again):
                self._park(unwanted)
            for each in entry, *ahead:
                if not each.is_loaded():
                    _transfers.start_upload([each])
                    self._fetched.add(each)
            if not entry.is_present:
                self._fetched.discard(entry)
                self._by_storage[_compat.storage_id(entry.on_gpu())] = entry
                # A backward function may write what it was given, so the host copy is void.
                entry.host, entry.is_present = None, True
                self._shared.add(entry)
            entry.use_on(_devices.current_stream(entry.device))
            return saved.on_gpu()

    def _unused(self, positions: range, backward_pass: int | None) -> Iterator[Entry]:
        for position in positions:
            saved = self._saves[position]() if position < len(self._saves) else None
            if saved is not None and (saved.used_in is None or saved.used_in != backward_pass):
                yield saved.entry


@contextlib.contextmanager
def offload_activations() -> Iterator[None]:
    """Within this block, the tensors that autograd saves go to compressed host memory.

    They leave while the forward pass computes, and come back ahead of the backward pass, which may
    run after the block. Gradients are bit-identical. Subclasses, tensors under 1 MiB and those that
    the program still holds stay on the GPU. The host memory stays pinned for the next step, until
    `ferry.trim()`.
    """
    saved = _SavedTensors()
    with torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack):
        yield
