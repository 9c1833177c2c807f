"""Brings offloaded tensors to the GPU as they are used, and ahead of that as the schedule says."""

import abc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from ferry.torch import (
    _absent,
    _compat,
    _devices,
    _host_memory,
    _schedule,
    _spans,
    _store,
    _transfers,
)
from ferry.torch._row_cache import RowCache
from ferry.torch._store import Entry
from ferry.torch._transfers import HostCopy

Locator = Callable[[], Entry | None]


class Streamer(abc.ABC):
    """The entries of one model that are not resident, or those of one optimizer.

    They are present only while a module or an operation uses them, or the program holds a view.
    Every method needs `lock`.

    Attributes:
        room: The GPU memory for the entries. Those that views hold are outside it.
        headroom: The part of the room that prefetching leaves free, for gradients or gathered rows.
        waiting_bytes: The size of new gradients that await parking, and count against the room.
        last_hold: The entries and the backward pass of the last `hold`, which its caller sets to
            skip repeats. Releasing any entry resets it to None.
        rows: The rows of tables that are kept in the room while no whole entry needs it.
    """

    def __init__(self, device: torch.device, room: int) -> None:
        self.lock = threading.RLock()
        self.device = device
        self.entries: weakref.WeakSet[Entry] = weakref.WeakSet()
        self.room = room
        self.headroom = self.waiting_bytes = 0
        self.rows = RowCache()
        self.last_hold: object = None
        self.is_asleep = False
        # The original size of what has been uploaded since the model was last called.
        self.bytes_this_pass = 0
        self._order = _schedule.Order([])
        # The use that is expected next, once `prefetch` has started every upload that fits. Its
        # `acquire` then need not look ahead again.
        self._prepared: Hashable = None
        # No key may lead to the model. Its gradients lead here, by way of C++, where Python's
        # collector could not see the cycle.
        self._uses: dict[Hashable, list[Locator]] = {}
        self._by_storage: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()
        # The sizes of the entries that take up the room, the oldest first.
        self._loaded: dict[Entry, int] = {}
        self._shared: set[Entry] = set()
        self._shared_at_last_pass: set[Entry] = set()
        self._waiting = _store.SharedEntries()
        # The GPU has yet to run the module that used these.
        self._just_used: set[Entry] = set()
        # A view of each weight whose address the program has asked for.
        self._addressed: dict[Entry, torch.Tensor] = {}
        # What the backward pass is using. Nothing marks the end of a block there, so these stay
        # until it asks for other entries, or ends.
        self.held: list[Entry] = []

    @abc.abstractmethod
    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs one operation on entries that nothing has made present."""

    def expect(self, uses: dict[Hashable, list[Entry]]) -> None:
        """Sets the first guess of the order."""
        self._order = _schedule.Order(list(uses))
        for key, entries in uses.items():
            self.expect_entries(key, entries)

    def expect_entries(self, key: Hashable, entries: Sequence[Entry]) -> None:
        self._uses[key] = [weakref.ref(entry) for entry in entries]

    def note_use(self, key: Hashable, locators: list[Locator]) -> None:
        self._uses[key], self._prepared = locators, None
        self._order.note(key)

    # Finding entries

    def entry_of(self, leaf: torch.Tensor) -> Entry | None:
        if isinstance(owner := _absent.owner_of(leaf), Entry):
            return owner if owner.server == self.call else None
        if (
            leaf.layout is not torch.strided
            or leaf.device != self.device
            or _compat.is_transformed(leaf)
        ):
            return None
        storage = _compat.storage_id(leaf)
        entry = self._by_storage.get(storage)
        return entry if entry is not None and entry.lies_at(storage) else None

    def adopt(self, tensor: torch.Tensor, *, may_start_entry: bool = True) -> list[Entry]:
        """The entries of a tensor that the model holds. One that is new to ferry joins them."""
        owner = _absent.owner_of(tensor)
        if type(owner) is Entry and owner.server == self.call and owner.has(tensor):
            return [owner]
        found = []
        for leaf in _spans.leaves_of(tensor):
            entry = self.entry_of(leaf)
            if entry is None and may_start_entry and self._can_stream(leaf):
                entry = Entry.around([leaf], self.call)
                self.start_shared(entry)
            if entry is not None:
                if not entry.has(leaf):
                    entry.add_present([leaf])
                if leaf is not tensor:
                    entry.add_wrapper(tensor)
                found.append(entry)
        return found

    @_compat.on_bare_tensors
    def entries_of(self, tensors: Iterable[torch.Tensor]) -> list[Entry]:
        """Those that these tensors lie in already, each once."""
        found = [each for tensor in tensors for each in self.adopt(tensor, may_start_entry=False)]
        return list(dict.fromkeys(found))

    def take(self, tensor: torch.Tensor) -> list[Entry]:
        """As `adopt`, for a tensor that only the current stream has used. `release` the result."""
        if not _spans.is_wrapper(tensor) and not self.entry_of(tensor) and self._can_stream(tensor):
            entry = Entry.around([tensor], self.call)
            self.entries.add(entry)
            self._by_storage[_compat.storage_id(tensor)] = entry
        return self.adopt(tensor, may_start_entry=False)

    def _can_stream(self, leaf: torch.Tensor) -> bool:
        is_free = leaf.device == self.device and _absent.owner_of(leaf) is None
        return is_free and _spans.is_movable(leaf) and leaf.numel() > 0

    def start_shared(self, entry: Entry) -> None:
        """Takes a present entry, which leaves the GPU once no view holds it."""
        self.entries.add(entry)
        self._by_storage[_compat.storage_id(entry.on_gpu())] = entry
        self._loaded.pop(entry, None)
        self._waiting.add(entry)
        self._shared.add(entry)

    # Using entries

    def require_usable(self) -> None:
        if self.is_asleep:
            _store.refuse_sleeping()
        if _devices.is_capturing(self.device):
            raise RuntimeError(
                "ferry.torch: an offloaded model cannot be captured in a CUDA graph, since its "
                "weights change their addresses; run it without one, or call remove() first"
            )

    @_compat.on_bare_tensors
    def acquire(self, key: Hashable, entries: Sequence[Entry], taken: list[Entry]) -> None:
        """Makes entries present, and adds to `taken` those that the caller must `release`.

        A nested use may evict them before that. Their next use then brings them back. A `key`
        of None leaves this use out of the learned order.
        """
        self.require_usable()
        is_prepared = key in (None, self._prepared) or all(each.is_present for each in entries)
        if entries and key is not None:
            self.note_use(key, [entry.locator or weakref.ref(entry) for entry in entries])
        self._take_back_unshared()
        taken += [entry for entry in entries if not entry.is_present]
        # All uploads start before the wait below, so that the link stays busy during it.
        if not (is_prepared and all(map(Entry.is_loaded, entries))):
            self._load(entries)
        stream = _devices.current_stream(self.device)
        for entry in entries:
            if entry.flat is None and entry.host and type(entry.host.array) is torch.Tensor:
                self._receive_exported(entry, entry.host.array)
        _transfers.finish_uploads(dict.fromkeys(each for each in entries if each.flat is None))
        for entry in entries:
            entry.use_on(stream)
        absent = [entry for entry in entries if not entry.is_present]
        for entry in absent:
            self._by_storage[_compat.storage_id(entry.on_gpu())] = entry
        _store.make_present(absent)
        for entry in absent:
            entry.note_references()

    def hold(self, key: Hashable, entries: Sequence[Entry]) -> None:
        """As `acquire`, until the next `hold` or `let_go`."""
        if not all(entry.is_present and entry in self.held for entry in entries):
            self.let_go(keeping=entries)
            self.acquire(key, entries, self.held)

    @_compat.on_bare_tensors
    def let_go(self, *, keeping: Sequence[Entry] = (), is_final: bool = False) -> None:
        """Releases what `hold` took, except what an operation that is under way has views of."""
        free = [
            entry
            for entry in dict.fromkeys(self.held)
            if is_final or not entry.is_present or not (entry in keeping or entry.is_shared())
        ]
        if free:
            self.last_hold = None
            self.release([entry for entry in free if entry.is_present])
            self.held = [entry for entry in self.held if entry not in free]

    def _receive_exported(self, entry: Entry, array: torch.Tensor) -> None:
        """The program may have written the tensors of a state_dict since the last use."""
        entry.host = HostCopy(array)
        _transfers.start_hashing([entry])
        entry.host = HostCopy(array, entry.digest) if entry.is_exported() else None

    @_compat.on_bare_tensors
    def release(self, taken: Sequence[Entry], results: Any = None) -> None:
        """Makes entries absent again. `results` may have views of them."""
        exported = {entry for entry in taken if entry.is_exported()}
        if exported:
            # A state_dict must see each write, so these views are absent between their uses too.
            for tensor in _absent.tensors_in(results):
                if any(self.entry_of(leaf) in exported for leaf in _spans.leaves_of(tensor)):
                    self.adopt(tensor, may_start_entry=False)
        returned = set(map(id, _absent.tensors_in(results)))
        for entry in taken if returned else ():
            if entry.has_any(returned):
                entry.note_references(in_cpp=False)
        self._put_away(taken)
        self._take_back_unshared()
        self._just_used = set(taken)
        if not exported.isdisjoint(self._shared):
            raise RuntimeError(
                "ferry.torch: an offloaded weight cannot be shared with a state_dict() on the host "
                "and with other memory on the GPU at once; delete the state_dict, or clone it"
            )

    def send(self, entries: Sequence[Entry]) -> None:
        """Releases entries that are new or have changed, and starts their downloads."""
        for entry in entries:
            entry.is_written = True
        self.release(entries)

    @_compat.on_bare_tensors
    def prefetch(self) -> None:
        if self._prepared is None and self._load([]):
            self._prepared = next(self._order.expected(), None)

    @_compat.on_bare_tensors
    def begin_forward(self, *, is_model: bool) -> None:
        self._addressed = {}
        if is_model:
            self.bytes_this_pass = 0
            self._put_away(list(self._shared))
            # A reference that has lasted a whole pass is no running call's.
            for entry in self._shared & self._shared_at_last_pass:
                entry.note_references()
            self._shared_at_last_pass = set(self._shared)

    def _take_back_unshared(self) -> None:
        if self._shared:
            free = self._waiting.take(
                lambda each: each not in self._shared or self._is_unshared(each)
            )
            self._put_away([entry for entry in free if entry in self._shared])

    def _is_unshared(self, entry: Entry) -> bool:
        if entry.was_only_used():
            return True
        for tensor in entry.refresh():
            self.adopt(tensor)
        if not entry.members():
            return True
        return not entry.is_shared() and (entry.is_exported() or not entry.may_be_in_use())

    def _put_away(self, entries: Sequence[Entry]) -> None:
        if not entries:
            return
        absent, self._prepared, self.last_hold = [], None, None
        for entry in entries:
            if entry.is_present and not self._is_unshared(entry):
                if entry not in self._shared:
                    self.start_shared(entry)
            elif entry.is_present and not entry.members():
                self._forget(entry)
                entry.give_up()
            elif entry.is_loaded():
                self._loaded[entry] = entry.nbytes
                absent.append(entry)
        leaving = [entry for entry in absent if entry.is_present]
        _store.make_absent(absent)
        # Another thread may have taken a view since the check.
        for entry in [each for each in leaving if _compat.other_users(each.on_gpu())]:
            _store.make_present([entry])
            self.start_shared(entry)
            absent = [each for each in absent if each is not entry]
        if not self._shared.isdisjoint(absent):
            # Whoever had a view may have queued work on any stream.
            _devices.synchronize(self.device)
            self._shared.difference_update(absent)
        _transfers.start_hashing([entry for entry in absent if entry.flat is not None])
        for entry in absent:
            if entry.is_exported():
                self._evict(entry)
        written = [each for each in absent if each.is_written and each.flat is not None]
        _transfers.start_write_back([entry for entry in written if not entry.is_leaving()])

    def _forget(self, entry: Entry) -> None:
        self._loaded.pop(entry, None)
        self._shared.discard(entry)

    def _evict(self, entry: Entry) -> None:
        # An interruption can leave an absent entry among the shared ones.
        if entry.is_present or entry in self._shared:
            self._put_away([entry])
        if not entry.is_present:
            entry.write_back()
            entry.unload()
            if self._loaded.pop(entry, None) is not None:
                self._prepared = None

    def _load(self, needed: Sequence[Entry]) -> bool:
        """Uploads what is needed, even if it overflows the room, and then what is expected.

        Returns whether there was room for all of that.
        """
        needed = [entry for entry in needed if entry not in self._shared]
        in_use = {*needed, *(entry for entry in self.held if entry in self._loaded)}
        if self.rows.nbytes and sum(each.nbytes for each in in_use) > self.room - self.rows.nbytes:
            self.rows.clear()
        expected = map(self._to_prefetch, self._order.expected())
        uses = _schedule.ahead(in_use, expected, self.room - self.headroom - self.rows.nbytes)
        wanted = {*in_use, *(entry for use in uses for entry in use)}
        # What the GPU has made, such as gradients, may have overfilled the room.
        self._make_room(0, wanted, is_urgent=False)
        for use in needed, *uses:
            missing = [entry for entry in use if not entry.is_loaded()]
            if not missing:
                continue
            nbytes = sum(entry.nbytes for entry in missing)
            if not self._make_room(nbytes, wanted, is_urgent=use is needed):
                if use is not needed:
                    return False
                self._make_room(nbytes, set(needed), is_urgent=True)
            self._loaded.update({entry: entry.nbytes for entry in missing})
            _transfers.start_upload(missing, at_once=True)
            self.bytes_this_pass += sum(each.nbytes for each in missing if not each.allowance)
        return True

    def _to_prefetch(self, key: Hashable) -> list[Entry]:
        return [
            entry
            for locate in self._uses[key]
            if (entry := locate()) is not None
            and entry not in self._shared
            and (entry in self._loaded or (entry.host is not None and not entry.is_exported()))
        ]

    def _make_room(self, nbytes: int, wanted: set[Entry], *, is_urgent: bool) -> bool:
        used = sum(self._loaded.values()) + self.rows.nbytes + self.waiting_bytes
        excess = used + nbytes - self.room
        for entry in list(self._loaded) if excess > 0 else ():
            if (
                entry in self._loaded
                and entry not in wanted
                and (is_urgent or self._is_free(entry))
            ):
                excess -= self._loaded[entry]
                self._evict(entry)
                if excess <= 0:
                    break
        return excess <= 0

    def _is_free(self, entry: Entry) -> bool:
        # Waiting for the module that was queued last would leave the GPU with nothing to do.
        is_recent = entry in self._just_used or entry.is_leaving()
        return not entry.is_present and (not is_recent or entry.is_idle())

    def reserve(self, nbytes: int) -> None:
        """Makes room for tensors that are about to be made, now and in later passes."""
        self.headroom = max(nbytes, self.headroom // 2)
        self._make_room(nbytes, set(), is_urgent=True)

    def leave_room_for_gradients(self) -> None:
        """Sets aside a third of the room, or less if the next block could not be prefetched."""
        held = sum(entry.nbytes for entry in set(self.held))
        self.headroom = max(1, min(self.room // 3, self.room - 2 * held))

    # Leaving the GPU

    def stored(self, entry: Entry) -> HostCopy | None:
        """Unloads an entry, and returns its values. None if a view keeps it on the GPU."""
        if entry.host is not None and entry.host.factors:
            taken: list[Entry] = []
            self.acquire(None, [entry], taken)
            entry.host = None
            self._put_away(taken)
        self._evict(entry)
        return None if entry.is_loaded() else entry.host

    def multiply_later(self, entry: Entry, factor: torch.Tensor) -> bool:
        """Notes a factor for an absent entry's next upload. False if it must be applied now."""
        self._evict(entry)
        if entry.is_loaded() or entry.host is None or entry.is_exported():
            return False
        entry.norm = None
        entry.host = entry.host._replace(factors=(*entry.host.factors, factor))
        return True

    def export(self, entries: Iterable[Entry]) -> bool:
        """Moves entries to ordinary host memory for a state_dict. False if one must stay."""
        entries, self._addressed = list(dict.fromkeys(entries)), {}
        if None in [self.stored(entry) for entry in entries]:
            return False
        coded = [each for each in entries if not isinstance(each.newest(), torch.Tensor)]
        _host_memory.require_room("offload: state_dict", coded, compressed=False)
        flats = _devices.copy_to([each.newest() for each in coded], _devices.CPU) if coded else []
        for entry, flat in zip(coded, flats, strict=True):
            entry.host = HostCopy(flat)
        return True

    def settle(self) -> list[Entry]:
        """All the entries, each with its members up to date and no upload on its way."""
        self._addressed, self.held, self.last_hold = {}, [], None
        self.rows.clear()
        self._put_away([entry for entry in self.entries if entry.is_present])
        for entry in [entry for entry in self.entries if entry.host and entry.host.factors]:
            self.stored(entry)
        for entry in list(self._loaded):
            self._evict(entry)
        return [entry for entry in self.entries if entry.members()]

    def close(self) -> None:
        self._loaded, self._shared, self._uses, self._order = {}, set(), {}, _schedule.Order([])
        self._addressed, self._shared_at_last_pass, self.held = {}, set(), []
        self.last_hold = None
