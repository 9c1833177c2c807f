"""Sends the gradients of an offloaded model to the host as they are made."""

import weakref
from collections.abc import Iterable
from typing import Any, Final

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ferry import _core
from ferry.torch import _absent, _compat, _devices, _host_memory, _models, _spans
from ferry.torch._store import Entry
from ferry.torch._streaming import Streamer

# The weights whose optimizer uses each gradient at once, and keeps none.
STEPPED_IN_BACKWARD: Final = WeakIdKeyDictionary()


def norms_of(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    """Their Euclidean norms, grouped by device and type so that they round as in clipping."""
    norms: dict[int, torch.Tensor] = {}
    for kind in {(each.device, each.dtype) for each in gradients}:
        alike = [each for each in gradients if (each.device, each.dtype) == kind]
        norms |= zip(map(id, alike), _compat.norm_of_each(alike, 2.0), strict=True)
    return [norms[id(each)] for each in gradients]


def has_options(kwargs: dict[str, Any]) -> bool:
    return any(value is not None for value in kwargs.values())


class _Watched:
    """A trainable weight. Calling this finds its gradient's entry, which is new in most steps."""

    def __init__(self, weight: torch.Tensor, hook: Any) -> None:
        self._weight = weakref.ref(weight)
        self.hook = hook

    def gradient(self) -> torch.Tensor | None:
        weight = self._weight()
        return None if weight is None else weight.grad

    def __call__(self) -> Entry | None:
        gradient = self.gradient()
        owner = None if gradient is None else _absent.owner_of(gradient)
        return owner if isinstance(owner, Entry) and owner.locator is self else None


class Gradients:
    """Those of one model. While only resident weights are trained, they stay on the GPU."""

    def __init__(self, streamer: Streamer) -> None:
        self._streamer = streamer
        self._watched = WeakIdKeyDictionary()
        self._trains_streamed = False
        self._has_host_room = False
        # The gradients that wait to be parked together, each with the stream that made it.
        self._made: dict[_Watched, Any] = {}
        self._made_bytes = 0

    def watch(self, weights: Iterable[torch.Tensor], *, with_resident: bool = False) -> None:
        """Has the gradients of these present weights parked from now on."""
        for weight in weights:
            if not (weight.requires_grad and weight.is_leaf) or weight in self._watched:
                continue
            is_streamed = _spans.is_movable(weight) and self._streamer.entry_of(weight) is not None
            if (is_streamed or with_resident) and _models.is_worth_taking(weight):
                hook = weight.register_post_accumulate_grad_hook(self._on_gradient)
                self._watched[weight] = _Watched(weight, hook)
                self._trains_streamed |= is_streamed

    def take_over(self, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Makes earlier gradients follow their weights. It empties the list, to free each one."""
        streamer = self._streamer
        with streamer.lock:
            while pairs:
                weight, gradient = pairs[-1]
                weight.grad = gradient = gradient.to(streamer.device)
                if _absent.owner_of(weight) is not None and _models.is_worth_taking(gradient):
                    streamer.send(streamer.take(gradient))
                    streamer.reserve(0)
                pairs.pop()

    def close(self) -> None:
        for watched in self._watched.values():
            watched.hook.remove()
        self._watched.clear()
        self._made = {}

    @_compat.on_bare_tensors
    def _on_gradient(self, weight: torch.Tensor) -> None:
        streamer = self._streamer
        if not self._trains_streamed or weight.grad is None:
            return
        with streamer.lock:
            streamer.leave_room_for_gradients()
            _compat.after_backward_pass(self._end_pass)
            if weight in STEPPED_IN_BACKWARD:
                return
            self._require_host_room()
            # Only earlier gradients can leave now. Autograd holds a view of this one until the hook
            # returns, and DistributedDataParallel reads it after that. A batch takes half of the
            # headroom, so that one can leave while the next is made.
            if self._made_bytes + weight.nbytes > streamer.headroom // 2:
                self._park_made()
            watched = self._watched[weight]
            # A pass that accumulates reads the gradient here, so every pass notes this use.
            streamer.note_use((watched,), [watched])
            self._made[watched] = _devices.current_stream(streamer.device)
            self._made_bytes += weight.nbytes
            if (entry := watched()) is not None:
                streamer.acquire(None, [entry], [])
            else:
                streamer.waiting_bytes += weight.nbytes

    @_compat.on_bare_tensors
    def _end_pass(self) -> None:
        with self._streamer.lock:
            self._park_made()
            self._streamer.headroom = 0

    def _require_host_room(self) -> None:
        if not self._has_host_room:
            weights = [each for each in self._watched if each not in STEPPED_IN_BACKWARD]
            _host_memory.require_room("offload: the backward pass", weights, compressed=True)
            # Each step frees the gradients, and pinning their memory anew is slower than the link.
            _core.raise_pinned_cache_bound(sum(weight.nbytes for weight in weights))
            self._has_host_room = True

    def _park_made(self) -> None:
        streamer, made = self._streamer, self._made
        self._made, self._made_bytes, streamer.waiting_bytes = {}, 0, 0
        taken = {each: self._take(each, stream) for each, stream in made.items()}
        parked = {watched: entry for watched, entry in taken.items() if entry is not None}
        entries = list(dict.fromkeys(parked.values()))
        if not entries:
            return
        try:
            streamer.acquire(None, entries, [])
            # `clip` can then answer without an upload.
            norms = norms_of([watched.gradient() for watched in parked])
            for watched, entry in parked.items():
                entry.locator, entry.is_written = watched, True
        finally:
            streamer.release(entries)
        for entry, norm in zip(parked.values(), norms, strict=True):
            entry.norm = None if entry.is_present or len(entry.members()) > 1 else norm
        streamer.prefetch()

    def _take(self, watched: _Watched, stream: Any) -> Entry | None:
        gradient = watched.gradient()
        # With `create_graph`, a gradient is part of a graph, which keeps it on the GPU anyway.
        if gradient is None or gradient.requires_grad or not _models.are_plain([gradient]):
            return None
        if _absent.owner_of(gradient) is None:
            # DistributedDataParallel's buckets hold their views on the GPU too.
            if gradient.layout is not torch.strided or _compat.base_of(gradient) is not None:
                return None
            _devices.take_from(stream, gradient)
        return next(iter(self._streamer.take(gradient)), None)

    def clip(self, function: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor] | None:
        """The result of either half of `clip_grad_norm_`, or None for any other call.

        Uploading every gradient for them would take nearly as long as the optimizer's step. So the
        norm is taken before a gradient leaves, and it is multiplied when it next arrives.
        """
        if has_options(kwargs) or len(args) != 2 or not isinstance(args[0], list):
            return None
        gradients, other = args
        if function is _compat.norm_of_each and type(other) is float and other == 2:
            answers = list(map(_noted_norm, gradients))
        elif function is _compat.multiply_each and self._is_factor(other):
            factor = other.clone()
            answers = [self._multiply_later(each, factor) for each in gradients]
        else:
            return None
        rest = [each for each, answer in zip(gradients, answers, strict=True) if answer is None]
        if len(rest) == len(gradients):
            return None
        # Older versions of PyTorch return nothing from an operation in place.
        results = iter((rest and function(rest, other)) or rest)
        return [next(results) if answer is None else answer for answer in answers]

    def _is_factor(self, value: Any) -> bool:
        is_scalar = type(value) is torch.Tensor and value.ndim == 0 and value.is_floating_point()
        return is_scalar and not value.requires_grad and value.device == self._streamer.device

    @_compat.on_bare_tensors
    def _multiply_later(self, gradient: torch.Tensor, factor: torch.Tensor) -> torch.Tensor | None:
        entry = _whole_entry(gradient)
        if entry is None or not (gradient.is_floating_point() and gradient.dtype == entry.dtype):
            return None
        is_own = self._streamer.entry_of(gradient) is entry
        if not (is_own and self._streamer.multiply_later(entry, factor)):
            return None
        torch.autograd.graph.increment_version(gradient)
        return gradient


def _whole_entry(gradient: torch.Tensor) -> Entry | None:
    """That of an absent gradient that is all of it."""
    if not isinstance(entry := _absent.owner_of(gradient), Entry) or gradient.requires_grad:
        return None
    return entry if gradient.nbytes == entry.nbytes and _spans.is_dense(gradient) else None


@_compat.on_bare_tensors
def _noted_norm(gradient: torch.Tensor) -> torch.Tensor | None:
    entry = _whole_entry(gradient)
    return None if entry is None or entry.norm is None else entry.norm.clone()
