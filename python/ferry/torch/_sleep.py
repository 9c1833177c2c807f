"""Gives the GPU memory of models and optimizers back to the driver, and restores it."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Final, NoReturn

import torch

import ferry
from ferry import _core
from ferry.torch import _absent, _devices, _host_memory, _models, _spans
from ferry.torch._spans import Span

# `wake` asks the driver for the next batch's memory while the last one crosses the link.
_BATCH_BYTES: Final = 256 << 20

_step_hooks: "weakref.WeakKeyDictionary[torch.optim.Optimizer, Any]" = weakref.WeakKeyDictionary()


def _refuse_use(*_: object) -> NoReturn:
    raise RuntimeError(
        "ferry.torch: this model or optimizer is asleep, so its values are not on the GPU; pass "
        "it to ferry.torch.wake() first"
    )


class _Sleeper(_absent.Owner):
    """The values of one span, and every tensor that is absent for want of them."""

    def __init__(self, span: Span, compressed: ferry.CompressedArray) -> None:
        self.span = span
        self.compressed = compressed
        self.tensors = list(span.tensors)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> NoReturn:
        _refuse_use()


def _tensors_of(caller: str, holders: tuple[Any, ...]) -> _models.Named:
    named: _models.Named = []
    for holder in holders:
        if isinstance(holder, torch.nn.Module):
            _models.require_not_offloaded(caller, holder)
            named += _models.with_gradients(_models.weights_of(holder))
        elif isinstance(holder, torch.optim.Optimizer):
            name = f"a tensor in the state of {type(holder).__name__}"
            named += [(name, tensor) for tensor in _absent.tensors_in(holder.state)]
        else:
            raise TypeError(
                f"ferry.torch.{caller}: a {type(holder).__name__} is no module or optimizer; pass "
                "each of those as an argument of its own"
            )
    return named


def sleep(*holders: torch.nn.Module | torch.optim.Optimizer) -> None:
    """Compresses models and optimizers into host memory, and gives their GPU memory to the driver.

    It takes a model's parameters, gradients and buffers, and an optimizer's state, after all the
    work on their GPUs. They stay the same objects, and using their values raises RuntimeError
    until `wake`. Tensors on the CPU, and those already asleep, are left alone.

    Raises:
        TypeError: For a tensor whose memory ferry cannot find, which it names.
        ValueError: If a model is offloaded.
        MemoryError: If the host has no room. Everything is then still awake.
    """
    named = [
        (name, tensor)
        for name, tensor in _tensors_of("sleep", holders)
        if _absent.owner_of(tensor) is None and _devices.is_on_gpu(tensor)
    ]
    _spans.require_movable("sleep", named)
    spans = _spans.spans_of(tensor for _, tensor in named)
    _host_memory.require_room("sleep", spans, compressed=True)

    sleepers: list[_Sleeper] = []
    placeholders: list[torch.Tensor] = []
    for device in {span.device for span in spans}:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        here = [span for span in spans if span.device == device]
        sleepers += map(_Sleeper, here, _devices.compress([span.original() for span in here]))
        placeholders += _absent.placeholders([t for span in here for t in span.tensors], device)

    # Nothing from here on can run out of memory.
    leaves = {id(leaf): (leaf, each) for each in sleepers for leaf in each.span.tensors}
    for _, tensor in named:
        if _spans.is_wrapper(tensor):
            leaves[id(_spans.leaves_of(tensor)[0])][1].tensors.append(tensor)
    for (leaf, _), placeholder in zip(leaves.values(), placeholders, strict=True):
        _spans.set_data(leaf, placeholder)
    for sleeper in sleepers:
        for tensor in sleeper.tensors:
            _absent.mark_absent(tensor, sleeper)
    for holder in holders:
        # A step would otherwise count itself before it came to a sleeping tensor.
        if isinstance(holder, torch.optim.Optimizer) and holder not in _step_hooks:
            _step_hooks[holder] = holder.register_step_pre_hook(_refuse_use)
    torch.cuda.empty_cache()
    ferry.trim()


def _in_batches(sleepers: list[_Sleeper]) -> Iterator[list[_Sleeper]]:
    batch: list[_Sleeper] = []
    nbytes = 0
    for sleeper in sleepers:
        if batch and (nbytes >= _BATCH_BYTES or sleeper.span.device != batch[0].span.device):
            yield batch
            batch, nbytes = [], 0
        batch.append(sleeper)
        nbytes += sleeper.span.nbytes
    if batch:
        yield batch


def wake(*holders: torch.nn.Module | torch.optim.Optimizer) -> None:
    """Brings models and optimizers back to the GPUs that they slept on. It is complete on return.

    The host memory stays pinned for the next `sleep`, until `ferry.trim()`.

    Raises:
        torch.OutOfMemoryError: If a GPU has no room. Everything is then still asleep.
    """
    tensors = [tensor for _, tensor in _tensors_of("wake", holders)]
    owners = [_absent.owner_of(leaf) for tensor in tensors for leaf in _spans.leaves_of(tensor)]
    sleepers = list(dict.fromkeys(each for each in owners if isinstance(each, _Sleeper)))
    uploads = [
        _devices.Upload([each.compressed for each in batch], batch[0].span.device)
        for batch in _in_batches(sleepers)
    ]
    flats = [flat for upload in uploads for flat in upload.result()]
    # Unpinning would take about as long as the copy did.
    _core.raise_pinned_cache_bound(sum(each.span.nbytes for each in sleepers))
    for sleeper, flat in zip(sleepers, flats, strict=True):
        for tensor in sleeper.tensors:
            _absent.mark_present(tensor)
        sleeper.span.bind(flat)
    for holder in holders:
        if isinstance(holder, torch.nn.Module):
            _models.flatten_recurrent_weights(holder)
        elif holder in _step_hooks:
            _step_hooks.pop(holder).remove()
