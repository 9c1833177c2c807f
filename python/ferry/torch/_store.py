"""Holds the bytes of storages on the GPU or the host. Offload, sleep and activations all use it.

An *entry* is one storage and the tensors that are known to lie in it, its *members*. They are
*present* while they point at its GPU memory, and otherwise absent. Three rules keep values safe:

- An entry is *shared* while anything but its members can reach its GPU memory. Its members then
  stay present, since whoever has a view may read or write at any time.
- Only a hash shows that the host copy is still good after the members were present.
- Each method can be interrupted anywhere, and called again. Values leave one place only after they
  have arrived in the other, and each such fact is one attribute.
"""

import collections
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, NamedTuple, NoReturn

import torch

import ferry
from ferry.torch import _absent, _compat, _devices, _spans
from ferry.torch._spans import Geometry

# What an entry does with a call that needs the values of an absent member.
Server = Callable[[Callable[..., Any], Any, dict[str, Any]], Any]

# A view is usually dropped soon after it was taken, or else much later.
_RECENT_ENTRIES: Final = 16


def refuse_sleeping(*_: object) -> NoReturn:
    raise RuntimeError(
        "ferry.torch: this model or optimizer is asleep, so its values are not on the GPU; pass "
        "it to ferry.torch.wake() first"
    )


def complete(change: Callable[[], object]) -> None:
    """Makes a change that is safe to repeat, and makes all of it even after Ctrl-C."""
    try:
        change()
    except BaseException:
        change()
        raise


class _Digest(NamedTuple):
    hashing: _devices.Hashing
    position: int
    nbytes: int

    def value(self) -> tuple[int, list[int]]:
        return self.nbytes, self.hashing.result()[self.position]


class HostCopy(NamedTuple):
    """An entry's bytes while it is not loaded.

    Attributes:
        array: Compressed, and never changed. It is on the GPU if the entry has an allowance there,
            and a flat tensor if `state_dict` has handed it out.
        factors: What the values have since been multiplied by, which is done as they arrive.
    """

    array: ferry.CompressedArray | torch.Tensor
    digest: _Digest | None = None
    factors: tuple[torch.Tensor, ...] = ()

    @property
    def is_on_gpu(self) -> bool:
        return isinstance(self.array, ferry.CompressedArray) and self.array.device is not None


class _Member:
    __slots__ = ("geometry", "in_cpp", "in_python", "placeholder", "tensor")

    def __init__(self, tensor: torch.Tensor, geometry: Geometry) -> None:
        self.tensor = weakref.ref(tensor)
        self.geometry = geometry
        self.placeholder: torch.Tensor | None = None
        # The references to it when it became present, if ferry made it so.
        self.in_python = self.in_cpp = sys.maxsize

    def count_references(self) -> tuple[int, int]:
        if (tensor := self.tensor()) is None:
            return 0, 0
        _compat.revive(tensor)
        return sys.getrefcount(tensor), _compat.cpp_references(tensor)

    def is_as_noted(self, storage: int) -> bool:
        """Whether it is present, lies where it did, and has gained no reference."""
        in_python, in_cpp = self.count_references()
        tensor = self.tensor()
        return (
            in_python <= self.in_python
            and in_cpp <= self.in_cpp
            and tensor is not None
            and _absent.owner_of(tensor) is None
            and _compat.storage_id(tensor) == storage
            and self.geometry
            == (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        )


class Entry(_absent.Owner):
    """One storage. Its absent members keep it alive.

    Attributes:
        flat: Its GPU memory, once that has arrived.
        host: Its bytes on the host. `flat` is newer if they differ.
        digest: The hash of `flat`, until the members are next present.
        is_present: Whether any member may be present.
        kept: Members that only C++ refers to, which a weak reference might lose.
        reusable: The original storage, emptied, if C++ holds it and it must be filled again.
        allowance: The GPU memory that its compressed copy may take.
        is_written: Whether it is known to have changed, so that its download need not await a hash.
        norm: The Euclidean norm of a gradient, until the members are next present.
        locator: For a gradient, finds the entry of its weight's current gradient, to prefetch that.
    """

    # For `__del__`, which also runs if Ctrl-C has cut `__init__` short.
    flat: torch.Tensor | None = None

    def __init__(self, like: Any, device: torch.device, server: Server | None) -> None:
        """`like` is a flat tensor or a span, and gives the size and the type to compress as."""
        self.dtype: torch.dtype = like.dtype
        self.nbytes: int = like.nbytes
        self.device = device
        self.server = server
        self.host: HostCopy | None = None
        self.digest: _Digest | None = None
        self.is_present = False
        self.kept: list[torch.Tensor] = []
        self.reusable: torch.Tensor | None = None
        self.allowance = 0
        self.is_written = False
        self.norm: torch.Tensor | None = None
        self.locator: Callable[[], Entry | None] | None = None
        self._members: dict[int, _Member] = {}
        self._wrappers: weakref.WeakValueDictionary[int, torch.Tensor] | None = None
        self._arrival: tuple[_devices.Upload, int] | None = None
        self._departure: tuple[_devices.Download, int] | None = None
        self._stream: Any = None
        self._last_placeholder: tuple[Geometry, torch.Tensor] | None = None

    @staticmethod
    def of(tensor: torch.Tensor, server: Server | None = None) -> "Entry":
        """The entry of the storage on the GPU in which `tensor` lies, with no members yet."""
        flat = _spans.whole_storage(tensor)
        entry = Entry(flat, flat.device, server)
        entry.flat, entry.is_present = flat, True
        entry.use_on(_devices.current_stream(entry.device))
        return entry

    @staticmethod
    def around(group: list[torch.Tensor], server: Server) -> "Entry":
        """The entry of the one storage of these tensors, with them as its present members."""
        entry = Entry.of(group[0], server)
        entry.add_present(group)
        return entry

    def __del__(self) -> None:
        if self.flat is not None:
            self.give_up()

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        assert self.server is not None
        return self.server(function, args, kwargs)

    # Members

    def add(self, tensor: torch.Tensor, geometry: Geometry) -> None:
        self._members[id(tensor)] = _Member(tensor, geometry)

    def add_present(self, group: list[torch.Tensor]) -> None:
        """Adds tensors that lie in `flat`, and those that they are views of."""
        for position, tensor in enumerate(_spans.with_bases(group)):
            if not self.has(tensor):
                self.add(tensor, Geometry.of(tensor))
                self.kept += [tensor] if position >= len(group) else []

    def add_wrapper(self, wrapper: torch.Tensor) -> None:
        """Notes a subclass that has a member within it, and so is absent when that is."""
        if self._wrappers is None:
            self._wrappers = weakref.WeakValueDictionary()
        self._wrappers[id(wrapper)] = wrapper

    def has(self, tensor: torch.Tensor) -> bool:
        member = self._members.get(id(tensor))
        return member is not None and member.tensor() is tensor

    def has_any(self, ids: set[int]) -> bool:
        return not ids.isdisjoint(self._members)

    def geometry_of(self, tensor: torch.Tensor) -> Geometry:
        return self._members[id(tensor)].geometry

    def members(self) -> list[tuple[torch.Tensor, _Member]]:
        alive = []
        for key, member in list(self._members.items()):
            if (tensor := member.tensor()) is None:
                del self._members[key]
            else:
                _compat.revive(tensor)
                alive.append((tensor, member))
        return alive

    def wrappers(self) -> list[torch.Tensor]:
        return [] if self._wrappers is None else list(self._wrappers.values())

    def lies_at(self, storage: int) -> bool:
        """Whether that is the `storage_id` of its GPU memory."""
        flat = self.flat
        return flat is not None and not self._is_asleep() and _compat.storage_id(flat) == storage

    def _is_asleep(self) -> bool:
        """Whether `sleep` has taken the storage, since it is also that of a model's tensor."""
        return _absent.owner_of(self.flat) is not None

    def refresh(self) -> list[torch.Tensor]:
        """Catches up with what was done to present members. Returns those that left the storage."""
        if self.flat is None or self._is_asleep():
            return []
        if self.flat.untyped_storage().nbytes() != self.nbytes:
            self.host = None
            self.flat = _spans.whole_storage(self.flat)
            self.dtype, self.nbytes = self.flat.dtype, self.flat.nbytes
        storage, left = _compat.storage_id(self.flat), []
        for tensor, member in self.members():
            if _absent.owner_of(tensor) is self:
                continue
            if _absent.owner_of(tensor) is not None or _compat.storage_id(tensor) != storage:
                del self._members[id(tensor)]
                left.append(tensor)
            elif (geometry := Geometry.of(tensor)) != member.geometry:
                self.add(tensor, geometry)
        return left

    def was_only_used(self) -> bool:
        """Whether it is as `note_references` left it, and so neither shared nor in use.

        That is the usual case. This finds it in one pass over the members, where `refresh`,
        `is_shared` and `may_be_in_use` each make their own.
        """
        flat = self.flat
        if flat is None or self._is_asleep() or _compat.other_users(flat) != len(self._members):
            return False
        if flat.untyped_storage().nbytes() != self.nbytes or _spans.is_borrowed(flat):
            return False
        storage = _compat.storage_id(flat)
        for member in self._members.values():
            if not member.is_as_noted(storage):
                return False
        return bool(self._members)

    def is_shared(self) -> bool:
        """Whether anything but the members can reach the GPU memory. Call `refresh` first."""
        if self.flat is None:
            return False
        if self._is_asleep() or (users := _compat.other_users(self.flat)) > len(self._members):
            return True
        present = sum(_absent.owner_of(tensor) is None for tensor, _ in self.members())
        return users > present or _spans.is_borrowed(self.flat)

    def note_references(self, *, in_cpp: bool = True) -> None:
        """Takes the members' references as usual ones, which `may_be_in_use` will not count."""
        for member in list(self._members.values()):
            member.in_python, count = member.count_references()
            member.in_cpp = count if in_cpp else member.in_cpp

    def note_cpp_references(self, *, from_dispatcher: bool) -> None:
        """The same after an operation, whose graph may have saved a member and can fetch it again.

        The dispatcher still holds its arguments, which would hide a later call's references.
        """
        for member in list(self._members.values()):
            count = member.count_references()[1]
            # Since PyTorch 2.10, the first reference from C++ adds one in Python.
            if count > 0 and member.in_cpp == 0:
                member.in_python += 1
            member.in_cpp = 0 if from_dispatcher else count

    def may_be_in_use(self) -> bool:
        """Whether a call that took a present member may still be running.

        A collective runs on after it returns, and another thread's operation lets go of the GIL.
        Neither has passed through ferry, but each holds one more reference than was noted.
        """
        has_threads = threading.active_count() > 1
        for member in list(self._members.values()):
            in_python, in_cpp = member.count_references()
            if in_cpp > member.in_cpp or (has_threads and in_python > member.in_python):
                return True
        return False

    def is_exported(self) -> bool:
        """Whether the program holds tensors that lie in the host copy."""
        host = self.host
        if host is None or type(host.array) is ferry.CompressedArray:
            return False
        return _compat.other_users(host.array) > 0

    def _point_at_memory(self) -> None:
        flat = self.on_gpu()
        self.digest, self.norm, self.is_present = None, None, True
        for tensor, member in self.members():
            _compat.assign_data(tensor, member.geometry.view_of(flat))
            _absent.mark_present(tensor)
        for wrapper in self.wrappers():
            _absent.mark_present(wrapper)

    def _point_at_placeholders(self) -> None:
        for wrapper in self.wrappers():
            _absent.mark_absent(wrapper, self)
        for tensor, member in self.members():
            if member.placeholder is None:
                member.placeholder = self._placeholder_for(member.geometry)
            _absent.mark_absent(tensor, self)
            _compat.assign_data(tensor, member.placeholder)
        self.is_present = False

    def _placeholder_for(self, geometry: Geometry) -> torch.Tensor:
        # Each step of training saves the same view of a weight again.
        if self._last_placeholder is None or self._last_placeholder[0] != geometry:
            made = _compat.placeholder(geometry, self.device, _absent.NO_ADDRESS)
            self._last_placeholder = geometry, made
        return self._last_placeholder[1]

    # Bytes

    def is_loaded(self) -> bool:
        """Whether it has GPU memory, to which its bytes may still be on their way."""
        return self.flat is not None or self._arrival is not None

    def newest(self) -> Any:
        """Its GPU memory if it has any, and else the array on the host."""
        if self.flat is not None:
            return self.flat
        assert self.host is not None
        return self.host.array

    def on_gpu(self) -> torch.Tensor:
        """Waits for the upload."""
        if self.flat is None:
            finish_uploads([self])
        assert self.flat is not None
        return self.flat

    def use_on(self, stream: Any) -> None:
        """Orders a stream after the last one that used the GPU memory."""
        if self._stream is not stream and self._stream is not None:
            stream.wait_stream(self._stream)
        self._stream = stream

    def start_download(self) -> _devices.Download:
        """Replaces the host copy, which is good once the download has ended."""
        assert self.flat is not None
        self.use_on(_devices.current_stream(self.device))
        download = _devices.Download([self.flat], self._stream)
        self.host = HostCopy(download.arrays[0])
        return download

    def is_leaving(self) -> bool:
        return self._departure is not None

    def is_idle(self) -> bool:
        """Whether `write_back` would not have to wait for the GPU."""
        if self._departure is not None:
            return self._departure[0].done()
        return self.flat is None or (self.digest is not None and self.digest.hashing.done())

    def is_stored(self) -> bool:
        """Waits for `digest`, and says whether the host copy has the same bytes."""
        assert self.digest is not None
        host, value = self.host, self.digest.value()
        return host is not None and host.digest is not None and host.digest.value() == value

    def _finish_write_back(self) -> None:
        if self._departure is not None:
            (download, position), self._departure = self._departure, None
            download.wait()
            self.host = HostCopy(download.arrays[position], self.digest)

    def write_back(self) -> None:
        """Waits for all use of the absent entry, and brings the host copy up to date."""
        if (flat := self.flat) is None:
            if self._arrival is not None:
                # The other entries of its upload would keep the memory.
                (upload, position), self._arrival = self._arrival, None
                upload.take(position)
            return
        self._finish_write_back()
        if self.digest is None:
            start_hashing([self])
        if self.is_stored():
            return
        if (host := self.host) is not None and self.is_exported():
            self.host = HostCopy(host.array)
            ferry.copy(flat, host.array)
            self.host = HostCopy(host.array, self.digest)
        elif self.members():
            self.host = None
            array = _devices.compress([flat], self.device if self.allowance else None)[0]
            if 0 < self.allowance < array.stored_bytes:
                array, self.allowance = _devices.compress([array])[0], 0
            self.host = HostCopy(array, self.digest)

    def unload(self) -> None:
        """Frees the GPU memory of an absent entry whose host copy is good."""
        self.flat = self._arrival = self._departure = self.digest = self._stream = None

    def give_up(self) -> None:
        """Leaves the GPU memory to whoever else has it, and frees it in the stream's order."""
        flat = self.flat
        if flat is not None and self._stream is not None and flat.is_cuda and not self._is_asleep():
            flat.record_stream(self._stream)
        self.unload()
        self.host = self.reusable = None
        self._members, self._wrappers, self.kept = {}, None, []


def make_present(entries: Sequence[Entry]) -> None:
    """Waits for the copies of loaded entries, and points their members at the GPU memory."""
    for entry in entries:
        entry.on_gpu()
        entry._finish_write_back()
    with _compat.without_subclasses(), _compat.without_interception():
        for entry in entries:
            entry._point_at_memory()


def make_absent(entries: Iterable[Entry]) -> None:
    """Points the members at placeholders. The entries keep their GPU memory."""
    with _compat.without_subclasses(), _compat.without_interception():
        for entry in entries:
            entry._point_at_placeholders()


def start_hashing(entries: Sequence[Entry]) -> None:
    """Takes the digests of loaded entries of one device, behind all the work that used them."""
    if entries:
        stream = _devices.current_stream(entries[0].device)
        for entry in entries:
            entry.use_on(stream)
        hashing = _devices.Hashing([entry.on_gpu() for entry in entries])
        for position, entry in enumerate(entries):
            entry.digest = _Digest(hashing, position, entry.nbytes)


def start_write_back(entries: Sequence[Entry]) -> None:
    """Starts what `write_back` would do, as one batch, for entries that are known to have changed.

    They must be absent, and `start_hashing` must have just ordered them on the current stream.
    """
    for entry in entries:
        entry.is_written = False
        # The new copy can then have the old one's memory.
        entry.host = None
    if entries:
        stream = _devices.current_stream(entries[0].device)
        download = _devices.Download([entry.on_gpu() for entry in entries], stream)
        for position, entry in enumerate(entries):
            entry._departure = download, position


def download(entries: Sequence[Entry], gpu: torch.device | None = None) -> None:
    """Compresses the GPU memory of entries as one batch, to the host or within `gpu`."""
    arrays = _devices.compress([entry.on_gpu() for entry in entries], gpu) if entries else []
    for entry, array in zip(entries, arrays, strict=True):
        entry.host = HostCopy(array, entry.digest)


def move_copies(entries: Iterable[Entry], gpu: torch.device | None) -> None:
    """Moves the compressed copies of entries to a GPU, or else to the host."""
    for entry in entries:
        host = entry.host
        if host is None or not isinstance(host.array, ferry.CompressedArray):
            continue
        if host.is_on_gpu != (gpu is not None):
            entry.host = host._replace(array=_devices.compress([host.array], gpu)[0])


def start_upload(entries: Sequence[Entry], *, at_once: bool = False) -> None:
    """Starts one copy for entries of one device that are not loaded. `Upload` explains the rest."""
    if entries:
        sources = [entry.newest() for entry in entries]
        into = {at: each.reusable for at, each in enumerate(entries) if each.reusable is not None}
        for position, flat in into.items():
            flat.untyped_storage().resize_(entries[position].nbytes)
        upload = _devices.Upload(sources, entries[0].device, into=into, at_once=at_once)
        for position, entry in enumerate(entries):
            entry._arrival = upload, position


def finish_uploads(entries: Iterable[Entry]) -> None:
    """Waits for the GPU memory of entries of one device, and applies their factors."""
    scaled: dict[Entry, tuple[torch.Tensor, HostCopy]] = {}
    for entry in entries:
        assert entry._arrival is not None
        assert entry.host is not None
        (upload, position), entry._arrival = entry._arrival, None
        flat = upload.take(position)
        if entry.host.factors:
            scaled[entry] = flat, entry.host
        else:
            entry.digest, entry.flat = entry.host.digest, flat
    if not scaled:
        return
    for flat, host in scaled.values():
        _devices.keep_for_current_stream(flat)
        for factor in host.factors:
            _compat.multiply_each([flat], factor)
    hashing = _devices.Hashing([flat for flat, _ in scaled.values()])
    for position, (entry, (flat, host)) in enumerate(scaled.items()):
        entry.host = host._replace(digest=_Digest(hashing, position, entry.nbytes))
        entry.digest, entry.flat = entry.host.digest, flat


class SharedEntries:
    """Present entries that wait for the last view of them to go. Nothing announces that."""

    def __init__(self) -> None:
        self._recent: collections.deque[weakref.ref[Entry]] = collections.deque()
        self._older: collections.deque[weakref.ref[Entry]] = collections.deque()

    def add(self, entry: Entry) -> None:
        self._recent.append(weakref.ref(entry))
        if len(self._recent) > _RECENT_ENTRIES:
            self._older.append(self._recent.popleft())

    def take(self, is_free: Callable[[Entry], bool]) -> list[Entry]:
        """Removes entries that are free. The older ones are looked at in turn, over many calls."""
        free = []
        for waiting, misses in (self._older, 2), (self._recent, _RECENT_ENTRIES):
            # `is_free` may add entries, so each is taken out before it is looked at.
            for _ in range(len(waiting)):
                reference = waiting.popleft()
                if (entry := reference()) is not None and is_free(entry):
                    free.append(entry)
                elif entry is not None:
                    waiting.append(reference)
                    if (misses := misses - 1) == 0:
                        break
        return free


def entries_of(tensors: Iterable[torch.Tensor]) -> list[Entry]:
    """The entries in which the absent leaves of `tensors` lie, each once."""
    owners = (_absent.owner_of(leaf) for tensor in tensors for leaf in _spans.leaves_of(tensor))
    return list(dict.fromkeys(owner for owner in owners if isinstance(owner, Entry)))
