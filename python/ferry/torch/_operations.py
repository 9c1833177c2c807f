"""Runs an operation on offloaded tensors outside any module, with those tensors on the GPU."""

from collections.abc import Callable
from typing import Any

import torch

import ferry
from ferry.torch import _absent, _compat, _gradients, _saved_weights, _spans, _store
from ferry.torch._store import Entry
from ferry.torch._streaming import Streamer


def _as_views(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_as_views, value))
    return value.detach() if isinstance(value, torch.Tensor) else value


def _is_collective(function: Any) -> bool:
    return getattr(function, "namespace", "") == "c10d"


def _can_split(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the arguments of an operation on lists are lists of one length, and scalars."""
    values = [*args, *kwargs.values()]
    lengths = {len(each) for each in values if isinstance(each, list | tuple)} - {0}
    are_scalars = all(each.numel() == 1 for each in values if isinstance(each, torch.Tensor))
    return are_scalars and len(lengths) == 1 and len(args) > 0 and len(args[0]) > 1


def _call_for_each(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    def at(position: int, value: Any) -> Any:
        return value[position : position + 1] if isinstance(value, list | tuple) else value

    results = [
        function(*(at(n, each) for each in args), **{k: at(n, each) for k, each in kwargs.items()})
        for n in range(len(args[0]))
    ]
    return results[0] and type(results[0])(each for result in results for each in result)


class OperationStreamer(Streamer):
    """A streamer, with what it does for each kind of call that an absent tensor hands it."""

    def __init__(self, device: torch.device, room: int) -> None:
        super().__init__(device, room)
        self.gradients = _gradients.Gradients(self)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        with self.lock:
            leaves = [
                leaf
                for each in _absent.tensors_in((args, kwargs))
                for leaf in _spans.leaves_of(each)
            ]
            found = {id(leaf): self.entry_of(leaf) for leaf in leaves if self._may_own(leaf)}
            key = tuple(entry.locator or number for number, entry in found.items() if entry)
            entries = list(dict.fromkeys(filter(None, found.values())))
            if not entries:
                return self._run(function, args, kwargs, key, entries)
            if function is torch.Tensor.untyped_storage and entries[0].is_exported():
                return entries[0].newest().untyped_storage()
            if function is torch.Tensor.data_ptr:
                return self._address_of(args[0], entries[0])
            array = self.array_of(args[0]) if function is _absent.array_to_save else None
            if isinstance(array, ferry.CompressedArray):
                return array
            if _compat.works_on_each(function):
                has_gradients = any(entry.locator for entry in entries)
                if has_gradients and (result := self.gradients.clip(function, args, kwargs)):
                    return result
                is_large = sum(entry.nbytes for entry in entries) > self.room
                if (has_gradients or is_large) and _can_split(args, kwargs):
                    return _call_for_each(function, args, kwargs)
            return self._run(function, args, kwargs, key, entries)

    def _run(
        self, function: Any, args: Any, kwargs: dict[str, Any], key: Any, entries: list[Entry]
    ) -> Any:
        taken: list[Entry] = []
        result = views = saving = None
        try:
            self.acquire(key, entries, taken)
            self._show_arguments(args, kwargs)
            if _is_collective(function) or function is torch.Tensor.__dlpack__:
                # Only a view shows that the memory is still in use afterwards.
                args = views = _as_views(args)
            if torch.is_grad_enabled():
                self.gradients.watch(_absent.tensors_in((args, kwargs)))
            with (saving := _saved_weights.during_operation(self, entries)):
                result = function(*args, **kwargs)
            if _is_collective(function) and any(entry.is_exported() for entry in entries):
                _compat.wait_for_collective(result)
            for entry in taken:
                # A gradient always has a reference from C++, which is its weight's.
                from_dispatcher = _compat.is_operator(function) and entry.locator is None
                entry.note_cpp_references(from_dispatcher=from_dispatcher)
            self.release(taken, (result, views))
        except BaseException:
            _saved_weights.after_failure(saving)
            self.release(taken, (result, views))
            raise
        self.prefetch()
        return result

    def array_of(self, tensor: torch.Tensor) -> Any:
        """A tensor's part of its entry's copy, or None if it must be read on the GPU."""
        entry = self.entry_of(tensor)
        if entry is None or _spans.is_wrapper(tensor) or tensor.dtype != entry.dtype:
            return None
        host = self.stored(entry)
        return None if host is None else entry.geometry_of(tensor).within_host(host.array)

    def _address_of(self, weight: torch.Tensor, entry: Entry) -> int:
        """An address that is good until a module next runs, for a kernel or to compare."""
        nbytes = sum(each.nbytes for each in {*self._addressed, entry})
        if entry.is_exported() or (self._addressed and nbytes > self.room):
            raise RuntimeError(_absent.NO_ADDRESS)
        view = self._addressed[entry] = weight.detach()
        return int(view.data_ptr())

    def _may_own(self, leaf: torch.Tensor) -> bool:
        return _absent.owner_of(leaf) is not None or _spans.is_movable(leaf)

    def _show_arguments(self, args: Any, kwargs: dict[str, Any]) -> None:
        """An interruption can leave a present entry with absent members, or wrappers."""
        for tensor in _absent.tensors_in((args, kwargs)):
            owner = _absent.owner_of(tensor)
            if isinstance(owner, Entry) and owner.server == self.call:
                if owner.is_present:
                    owner.refresh()
                    _store.make_present([owner])
                _absent.mark_present(tensor)
