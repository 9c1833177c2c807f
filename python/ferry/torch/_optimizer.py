"""Keeps an optimizer's state on the host, and steps its weights on the GPU a few at a time."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

import torch

from ferry import _core
from ferry.torch import _absent, _compat, _devices, _host_memory, _models, _spans
from ferry.torch._in_backward import InBackward
from ferry.torch._operations import OperationStreamer
from ferry.torch._store import Entry
from ferry.torch._streaming import Streamer

# The GPU memory for the state of a resident model's optimizer, which has no budget to share.
_LARGEST_ROOM: Final = 1 << 30
# With two moments for each weight, three batches then fit: one arrives, one steps and one leaves.
_ROOM_OVER_BATCH: Final = 6
# The backward pass computes between batches, so room for two is enough there. Larger batches are
# fewer, and each takes CPU time.
_ROOM_OVER_BATCH_IN_BACKWARD: Final = 4
# How many tensors of its weight's size an optimizer keeps, where that is not two.
_MOMENTS: Final = {"Adafactor": 0, "Adagrad": 1, "ASGD": 1, "Muon": 1, "RMSprop": 1, "SGD": 1}

_STEPPERS: "weakref.WeakKeyDictionary[torch.optim.Optimizer, _Stepper]" = (
    weakref.WeakKeyDictionary()
)


class _StateStreamer(OperationStreamer):
    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        # `torch.save` holds every tensor until it ends, and the state would not fit on the GPU.
        if function is _absent.copy_to_pickle:
            return super().call(lambda each: each.to("cpu", copy=True), args, kwargs)
        return super().call(function, args, kwargs)

    def park(self, tensors: Iterable[torch.Tensor]) -> None:
        """Takes over tensors of the state, and starts their downloads."""
        with self.lock:
            for tensor in filter(_models.is_worth_taking, tensors):
                self.send(self.take(tensor))
                self.reserve(0)


def _allows_foreach(weight: torch.Tensor) -> bool:
    """Whether PyTorch may still choose its `foreach` kernels for a group with this weight."""
    is_usual = weight.is_cuda and _compat.supports_foreach(_absent.own_class(weight))
    return bool(is_usual or not weight.requires_grad)


class _Stepper:
    """Stands behind one optimizer's `step`."""

    def __init__(self, optimizer: torch.optim.Optimizer, in_backward: bool) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.streamers: dict[torch.device, _StateStreamer] = {}
        self._lenders: weakref.WeakSet[Any] = weakref.WeakSet()
        self._overrides: dict[int, dict[str, Any]] = {}
        self._in_backward = (
            InBackward(self._step_weights, self._limit, optimizer) if in_backward else None
        )

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    def _weights(self) -> list[torch.Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def _state_of(self, weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return list(_absent.tensors_in(list(map(self.optimizer.state.get, weights))))

    def _streamer_on(self, device: torch.device) -> _StateStreamer:
        if device not in self.streamers:
            nbytes = sum(each.nbytes for each in self._weights() if each.requires_grad)
            self.streamers[device] = _StateStreamer(device, min(_LARGEST_ROOM, nbytes // 2))
        return self.streamers[device]

    def _limit(self, device: torch.device) -> int:
        """The bytes of weights that are stepped together."""
        share = _ROOM_OVER_BATCH if self._in_backward is None else _ROOM_OVER_BATCH_IN_BACKWARD
        return self._streamer_on(device).room // share

    @_compat.on_bare_tensors
    def prepare(self) -> None:
        """Catches up with new weights, new state, and models that have been offloaded since."""
        weights = self._weights()
        for placement in _models.all_placements():
            lender = placement.streamer
            with lender.lock:
                if placement not in self._lenders and any(map(lender.entry_of, weights)):
                    self._lenders.add(placement)
                    self._streamer_on(lender.device).room = placement.lend_room(self)
        # One weight can make PyTorch step its whole group without `foreach` kernels, which round
        # differently. A batch that lacks that weight must then do without them too.
        self._overrides = {
            position: {"foreach": False}
            for position, group in enumerate(self.optimizer.param_groups)
            if group.get("foreach", False) is None
            and not group.get("fused")
            and not all(map(_allows_foreach, group["params"]))
        }
        on_gpu = list(filter(_devices.is_on_gpu, weights))
        for device in {weight.device for weight in on_gpu}:
            here = (weight for weight in on_gpu if weight.device == device)
            self._streamer_on(device).park(self._state_of(here))
        if self._in_backward is not None:
            self._in_backward.watch(weights)

    @_compat.on_bare_tensors
    def require_host_room(self, is_due: Callable[[torch.Tensor], bool]) -> None:
        """Raises MemoryError if the state that the next step will make cannot fit."""
        optimizer, new = self.optimizer, []
        names = (kind.__name__ for kind in type(optimizer).__mro__)
        moments = next((_MOMENTS[each] for each in names if each in _MOMENTS), 2)
        for group in optimizer.param_groups:
            # SGD, which alone has dampening, keeps no state without momentum.
            count = 0 if group.get("momentum") == 0 and "dampening" in group else moments
            due = [each for each in group["params"] if is_due(each) and each not in optimizer.state]
            new += due * count
        _host_memory.require_room("offload_optimizer", new, compressed=True)

    def step(self, _: torch.optim.Optimizer, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._in_backward is not None:
            self._in_backward.end_step()
        self.prepare()
        self.require_host_room(lambda weight: weight.grad is not None)
        with _compat.without_subclasses():
            due = [weight for weight in self._weights() if weight.grad is not None]
        try:
            self._step_weights(due)
        finally:
            # `in_backward` keeps no gradients, so the program need not call `zero_grad`. These few
            # weights had to wait for this step, and would otherwise accumulate theirs.
            for weight in due if self._in_backward is not None else ():
                weight.grad = None
        return loss

    @_compat.on_bare_tensors
    def _batches(self, weights: list[torch.Tensor]) -> list[list[torch.Tensor]]:
        batches: list[list[torch.Tensor]] = []
        device, left = None, 0
        for weight in weights:
            if weight.device != device or weight.nbytes > left:
                device = weight.device
                left = self._limit(device)
                batches.append([])
            batches[-1].append(weight)
            left -= weight.nbytes
        return batches

    def _step_weights(self, weights: list[torch.Tensor]) -> None:
        models = [each.streamer for each in _models.all_placements()]
        begun: list[bool] = []
        try:
            for batch in self._batches(weights):
                self._step_batch(batch, models, begun)
        except BaseException as error:
            if not begun and self._in_backward is None:
                raise
            kind = KeyboardInterrupt if isinstance(error, KeyboardInterrupt) else RuntimeError
            raise kind(
                f"ferry.torch: the optimizer's step was partial, because of {error!r}. No weight "
                "is lost, but only some have been updated; go on from here, or load a checkpoint"
            ) from error

    def _step_batch(
        self, weights: list[torch.Tensor], models: list[Streamer], begun: list[bool]
    ) -> None:
        optimizer, numbers = self.optimizer, set(map(id, weights))
        # The copy shares the state, and an interruption cannot leave the real groups changed.
        part = object.__new__(type(optimizer))
        vars(part).update(vars(optimizer))
        groups = (
            group
            | self._overrides.get(position, {})
            | {"params": [each for each in group["params"] if id(each) in numbers]}
            for position, group in enumerate(optimizer.param_groups)
        )
        part.param_groups = [group for group in groups if group["params"]]
        with _compat.without_subclasses():
            own = self._streamer_on(weights[0].device)
            is_on_gpu = _devices.is_on_gpu(weights[0])
            written = [*weights, *self._state_of(weights)]
            read = [weight.grad for weight in weights]
        with contextlib.ExitStack() as stack:
            for streamer in [*models, own]:
                stack.enter_context(_present(streamer, (id(self), id(weights[0])), written, read))
            begun.append(True)
            _compat.step_without_hooks(type(optimizer))(part)
        if is_on_gpu:
            own.park(self._state_of(weights))

    def before_loading(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> Any:
        """Parks each tensor of a state_dict in turn, which PyTorch would all put on the GPU."""
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        weights = dict(zip(numbers, self._weights(), strict=False))
        state = dict(saved["state"])
        for number in state.keys() & weights.keys():
            state[number] = {
                name: self._parked_for(weights[number], value)
                for name, value in state[number].items()
            }
        return saved | {"state": state}

    def _parked_for(self, weight: torch.Tensor, value: Any) -> Any:
        is_large = isinstance(value, torch.Tensor) and _models.is_worth_taking(value)
        if not is_large or not _devices.is_on_gpu(weight):
            return value
        dtype = weight.dtype if weight.is_floating_point() else value.dtype
        value = value.detach().to(weight.device, dtype, copy=True)
        self._streamer_on(weight.device).park([value])
        return value


@contextlib.contextmanager
def _present(streamer: Streamer, key: Any, written: list[Any], read: list[Any]) -> Iterator[None]:
    """Has those of the tensors that are this streamer's on the GPU, and then sends them back."""

    with streamer.lock:
        changed = streamer.entries_of(written)
        entries = list(dict.fromkeys(changed + streamer.entries_of(read)))
        taken: list[Entry] = []
        try:
            if entries:
                streamer.acquire(key, entries, taken)
            yield
            for entry in changed:
                entry.is_written = True
                # The first step makes each weight a key of the state.
                entry.note_references()
        finally:
            streamer.release(taken)
        if entries:
            streamer.prefetch()


def streamers_of(optimizer: torch.optim.Optimizer) -> list[Streamer]:
    return list(_STEPPERS[optimizer].streamers.values()) if optimizer in _STEPPERS else []


def _require_divisible(optimizer: Any) -> None:
    """Raises unless stepping the weights a few at a time is sure to give the same result."""
    caller, name = "ferry.torch.offload_optimizer", type(optimizer).__name__
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"{caller}: a {name} is no torch.optim.Optimizer")
    if optimizer in _STEPPERS:
        raise ValueError(f"{caller}: this optimizer is already offloaded")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError(f"{caller}: L-BFGS needs all parameters at once; use another optimizer")
    # PyTorch puts a class's inherited `step`, wrapped, into that class, so ask the function.
    if not _compat.step_without_hooks(type(optimizer)).__module__.startswith("torch.optim."):
        raise TypeError(
            f"{caller}: {name} has a step of its own, which may need all parameters at once; pass "
            "one of torch.optim's optimizers, before any library wraps it"
        )
    if _compat.has_foreign_step(optimizer):
        raise ValueError(f"{caller}: this optimizer's step has been replaced; offload it first")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError(f"{caller}: a differentiable step cannot be offloaded; turn that off")
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    present = [("a parameter", each) for each in weights if _absent.owner_of(each) is None]
    _spans.require_movable("offload_optimizer", present)


def offload_optimizer(optimizer: torch.optim.Optimizer, *, in_backward: bool = False) -> None:
    """Keeps an optimizer's state compressed on the host, and steps a few weights at a time.

    The step runs on the GPU with the optimizer's own arithmetic, so its results keep their bits.
    Schedulers, hooks, parameter groups and `state_dict()` work as before. With an offloaded model
    the state passes through that model's budget, and otherwise through at most 1 GiB.

    Args:
        optimizer: Any of `torch.optim`'s but L-BFGS, for a resident or an offloaded model.
        in_backward: Steps each weight as soon as its gradient exists, which is faster and keeps no
            gradients. Clipping and accumulating them then raise. Still call `optimizer.step()` once
            after each backward pass, and never run two passes at once, which can deadlock.

    Raises:
        TypeError, ValueError: For an optimizer that cannot be stepped in parts.
        MemoryError: If the host has no room for the state. Nothing has changed then.
    """
    _require_divisible(optimizer)
    stepper = _Stepper(optimizer, in_backward)
    stepper.require_host_room(lambda weight: weight.requires_grad)
    stepper.prepare()
    _compat.replace_step(optimizer, stepper.step)
    optimizer.register_load_state_dict_pre_hook(stepper.before_loading)
    _STEPPERS[optimizer] = stepper
    # Each step frees every copy on the host, and pinning anew is slower than the link.
    _core.raise_pinned_cache_bound(sum(each.room for each in stepper.streamers.values()))
