"""Points tensors at their storage while that is on the GPU, for offload, sleep and activations.

An *entry* is one storage and the tensors that are known to lie in it, its *members*. They are
*present* while they point at its GPU memory, and otherwise absent. Three rules keep values safe:

- An entry is *shared* while anything but its members can reach its GPU memory. Its members then
  stay present, since whoever has a view may read or write at any time.
- Only a hash shows that the host copy is still good after the members were present.
- Each method can be interrupted anywhere, and called again.
"""

import collections
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, NoReturn

import torch

from ferry.torch import _absent, _compat, _devices, _spans, _transfers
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


class Entry(_transfers.Storage, _absent.Owner):
    """One storage and its members. Its absent members keep it alive.

    Attributes:
        is_present: Whether any member may be present.
        kept: Members that only C++ refers to, which a weak reference might lose.
        norm: The Euclidean norm of a gradient, until the members are next present.
        locator: For a gradient, finds the entry of its weight's current gradient, to prefetch that.
    """

    def __init__(self, like: Any, device: torch.device, server: Server | None) -> None:
        super().__init__(like, device)
        self.server = server
        self.is_present = False
        self.kept: list[torch.Tensor] = []
        self.norm: torch.Tensor | None = None
        self.locator: Callable[[], Entry | None] | None = None
        self._members: dict[int, _Member] = {}
        self._wrappers: weakref.WeakValueDictionary[int, torch.Tensor] | None = None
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

    def is_needed(self) -> bool:
        return bool(self.members())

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
        entry.finish_write_back()
    with _compat.without_subclasses(), _compat.without_interception():
        for entry in entries:
            entry._point_at_memory()


def make_absent(entries: Iterable[Entry]) -> None:
    """Points the members at placeholders. The entries keep their GPU memory."""
    with _compat.without_subclasses(), _compat.without_interception():
        for entry in entries:
            entry._point_at_placeholders()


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
