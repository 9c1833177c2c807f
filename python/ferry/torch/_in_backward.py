"""Steps weights during the backward pass, as soon as their gradients exist."""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, Final

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ferry.torch import _absent, _compat, _devices, _gradients, _models, _spans

_NOT_KEPT: Final = (
    "ferry.torch: with in_backward=True, each gradient is used at once and not kept, so it cannot "
    "be clipped, unscaled, accumulated or read. Weights have been updated; call "
    "optimizer.step() after each backward pass, or use in_backward=False. Checkpointing with "
    "use_reentrant=True accumulates the gradients of shared weights too"
)


class _Spent(_absent.Owner):
    """Owns the stand-in for a gradient that has been used, and raises when that is read.

    If `.grad` were simply None, clipping would do nothing, and report no error.
    """

    def __init__(self, norm: torch.Tensor | None) -> None:
        self.norm = norm

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        # Trainers log the gradients' norm, which they get by clipping them to infinity.
        if (
            function is _compat.norm_of_each
            and args[1:] == (2,)
            and not _gradients.has_options(kwargs)
        ):
            return list(map(_norm_of, args[0]))
        if function is _compat.multiply_each and _compat.norm_being_clipped_to() == math.inf:
            return args[0]
        raise RuntimeError(_NOT_KEPT)


class _Stepped(torch.nn.Parameter):  # type: ignore[misc]
    """The class of a weight from its update until `optimizer.step()`.

    The rest of the backward pass would compute with its new values where it needs the old ones.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # `deepcopy` makes its result by `type(weight)(values)`.
        return torch.nn.Parameter(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kw: Any = None) -> Any:
        if _compat.backward_pass() is not None and _absent.needs_values(function):
            raise RuntimeError(
                "ferry.torch: with in_backward=True, the backward pass has read a weight that it "
                "had already updated, as a checkpointed block does that uses a later weight's "
                "detach(). The step was partial; clone that weight first, or use in_backward=False"
            )
        with _compat.without_subclasses():
            return function(*args, **(kw or {}))


def _norm_of(gradient: torch.Tensor) -> torch.Tensor:
    if not isinstance(owner := _absent.owner_of(gradient), _Spent):
        return _compat.norm_of_each([gradient], 2.0)[0]
    if owner.norm is None:
        raise RuntimeError(_NOT_KEPT)
    return owner.norm.clone()


@functools.lru_cache(maxsize=256)
def _placeholder(geometry: _spans.Geometry, device: torch.device) -> torch.Tensor:
    return _compat.placeholder(geometry, device, _NOT_KEPT)


def _spent_gradient(weight: torch.Tensor, owner: _Spent) -> torch.Tensor:
    gradient = torch.empty(size=(0,), dtype=weight.dtype, device=weight.device)
    geometry = _spans.Geometry(weight.dtype, 0, weight.shape, weight.stride())
    _compat.set_data(gradient, _placeholder(geometry, weight.device))
    _absent.mark_absent(gradient, owner)
    return gradient


@_compat.on_bare_tensors
def _spend(weights: list[torch.Tensor], owners: list[_Spent]) -> None:
    for weight, owner in zip(weights, owners, strict=True):
        weight.grad = _spent_gradient(weight, owner)
        if _absent.own_class(weight) is torch.nn.Parameter:
            _absent.set_own_class(weight, _Stepped)


def _is_spent(weight: torch.Tensor) -> bool:
    return weight.grad is not None and isinstance(_absent.owner_of(weight.grad), _Spent)


def _can_be_guarded(weight: torch.Tensor) -> bool:
    """Whether `_Stepped` would see every later read, as it would not one through a view."""
    if _absent.own_class(weight) is not torch.nn.Parameter:
        return False
    for placement in _models.all_placements():
        with (streamer := placement.streamer).lock:
            if (entry := streamer.entry_of(weight)) is not None:
                return len(entry.members()) == 1 and not entry.is_shared()
    return _compat.other_users(weight) == 0


def _note_references(weight: torch.Tensor) -> None:
    """Keeps the gradient hook's own references to a weight from looking like a running call's.

    A step that needs the weight's room could otherwise free it only after a wait for the device.
    """
    for placement in _models.all_placements():
        with (streamer := placement.streamer).lock:
            for entry in streamer.entries_of([weight]):
                if entry.is_present:
                    entry.note_references()


def _options_of(optimizer: Any) -> list[dict[str, Any]]:
    def mark(value: Any) -> Any:
        # Reading a learning rate that is a tensor would wait for the GPU.
        return (id(value), _compat.version_of(value)) if isinstance(value, torch.Tensor) else value

    return [
        {name: mark(value) for name, value in group.items() if name != "params"}
        for group in optimizer.param_groups
    ]


def _require_one_rank() -> None:
    ranks = torch.distributed
    if ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1:
        raise RuntimeError(
            "ferry.torch: in_backward=True would use each gradient before the ranks have averaged "
            "it; use in_backward=False"
        )


class InBackward:
    """Collects the weights whose gradients are ready, and has them stepped in batches."""

    def __init__(
        self,
        step: Callable[[list[torch.Tensor]], None],
        limit: Callable[[torch.device], int],
        optimizer: torch.optim.Optimizer,
    ) -> None:
        """`step` and `limit` are methods of one object. This stops working when that goes."""
        _require_one_rank()
        self._step, self._limit = weakref.WeakMethod(step), weakref.WeakMethod(limit)
        self._optimizer = weakref.ref(optimizer)
        # The optimizer's options when this step began.
        self._options: list[dict[str, Any]] = []
        self._hooks = WeakIdKeyDictionary()
        # A strong reference would look to the streamer like a call that is using the weight.
        self._ready: list[tuple[weakref.ref[torch.Tensor], Any]] = []
        self._ready_bytes = 0
        self._stepped = WeakIdKeyDictionary()
        self._lock = threading.RLock()
        weakref.finalize(step.__self__, self._close)  # type: ignore[attr-defined]

    def watch(self, weights: list[torch.Tensor]) -> None:
        for weight in weights:
            if weight.requires_grad and weight not in self._hooks:
                self._hooks[weight] = weight.register_post_accumulate_grad_hook(self._on_gradient)
                _gradients.STEPPED_IN_BACKWARD[weight] = self

    def _close(self) -> None:
        self._forget_step()
        for weight, hook in list(self._hooks.items()):
            hook.remove()
            if _gradients.STEPPED_IN_BACKWARD.get(weight) is self:
                del _gradients.STEPPED_IN_BACKWARD[weight]

    def _on_gradient(self, weight: torch.Tensor) -> None:
        # An optimizer that was made later for this weight has taken it over.
        if _gradients.STEPPED_IN_BACKWARD.get(weight) is not self or weight.grad is None:
            return
        _require_one_rank()
        if torch.is_grad_enabled():
            raise RuntimeError(
                "ferry.torch: in_backward=True changes the weights that a second derivative needs; "
                "use torch.autograd.grad for create_graph=True, or in_backward=False"
            )
        with self._lock:
            if weight in self._stepped:
                weight.grad = None
                self._forget_step()
                raise RuntimeError(
                    "ferry.torch: with in_backward=True, a weight got a second gradient before "
                    "optimizer.step(). Gradients cannot be accumulated, and a step cannot be "
                    "skipped. If the last backward pass failed, its step was partial; go on from "
                    "here, or load a checkpoint"
                )
            if not self._stepped:
                self._options = _options_of(self._optimizer())
            with _compat.without_subclasses():
                device, nbytes = weight.device, weight.nbytes
            _compat.after_backward_pass(self._step_ready)
            if (limit := self._limit()) is not None and self._ready_bytes + nbytes > limit(device):
                _note_references(weight)
                self._step_ready()
            self._ready.append((weakref.ref(weight), _devices.current_stream(device)))
            self._ready_bytes += nbytes

    def _step_ready(self) -> None:
        with self._lock:
            if not self._ready:
                return
            weights, owners = self._take_ready()
            try:
                if weights and (step := self._step()) is not None:
                    step(weights)
            finally:
                _spend(weights, owners)

    @_compat.on_bare_tensors
    def _take_ready(self) -> tuple[list[torch.Tensor], list[_Spent]]:
        ready, self._ready, self._ready_bytes = self._ready, [], 0
        weights = []
        for reference, stream in ready:
            weight = reference()
            if weight is None or weight.grad is None or weight in self._stepped:
                continue
            # A weight that cannot be guarded keeps its gradient for `optimizer.step()`. The end of
            # this pass would be too soon, since a reentrant checkpoint runs one pass in another.
            if _can_be_guarded(weight):
                _devices.take_from(stream, weight.grad)
                self._stepped[weight] = None
                weights.append(weight)
        dense = [each.grad for each in weights if each.grad.layout is torch.strided]
        norms = dict(zip(map(id, dense), _gradients.norms_of(dense), strict=True))
        return weights, [_Spent(norms.get(id(each.grad))) for each in weights]

    @_compat.on_bare_tensors
    def end_step(self) -> None:
        """Lets the next backward pass begin. Raises if the program has tried to alter this one."""
        with self._lock:
            options = _options_of(self._optimizer())[: len(self._options)]
            is_altered = bool(self._stepped) and (
                options != self._options or not all(map(_is_spent, self._stepped))
            )
            self._forget_step()
        if is_altered:
            raise RuntimeError(
                "ferry.torch: with in_backward=True, the weights were updated during the backward "
                "pass, so it was too late to change a gradient or the learning rate; do that "
                "before the pass, or use in_backward=False"
            )

    def _forget_step(self) -> None:
        with self._lock:
            for weight in list(self._stepped):
                if _is_spent(weight):
                    weight.grad = None
                if _absent.own_class(weight) is _Stepped:
                    _absent.set_own_class(weight, torch.nn.Parameter)
            self._stepped.clear()
            self._ready, self._ready_bytes = [], 0
