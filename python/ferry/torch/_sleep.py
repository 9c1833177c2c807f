"""Gives the GPU memory of models, optimizers and pools back to the driver, and restores it."""

import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any, Final

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ferry import _core, _memory
from ferry.torch import (
    _absent,
    _compat,
    _devices,
    _holders,
    _host_memory,
    _models,
    _optimizer,
    _spans,
    _store,
    _transfers,
)
from ferry.torch._store import Entry
from ferry.torch._streaming import Streamer
from ferry.torch._swap_pool import POOLS, SwapPool
from ferry.torch._transfers import HostCopy

# `wake` asks the driver for the next batch's memory while the last one crosses the link.
_BATCH_BYTES: Final = 256 << 20


@dataclasses.dataclass(frozen=True)
class _Sleeper:
    """What `wake` must know of an entry. One in a pool keeps its tensor, and the pool its bytes."""

    is_of_model: bool
    pool: SwapPool | None


_asleep: "weakref.WeakKeyDictionary[Entry, _Sleeper]" = weakref.WeakKeyDictionary()
# What each model or optimizer held when it fell asleep, which it may have let go of since.
_slept: "weakref.WeakKeyDictionary[Any, weakref.WeakSet[Entry]]" = weakref.WeakKeyDictionary()
# The host copies of storages that are awake again, for the next `sleep` to reuse.
_last_copies: "weakref.WeakKeyDictionary[Any, HostCopy]" = weakref.WeakKeyDictionary()
_memory.ON_TRIM.append(_last_copies.clear)
_step_hooks: list[Any] = []


def _require_awake(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Raises before a step, which would else advance its counter and only then fail."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    stepped = [each for one in weights if one.grad is not None for each in (one, one.grad)]
    tensors = [*stepped, *_absent.tensors_in(optimizer.state)]
    if any(entry in _asleep for entry in _store.entries_of(tensors)):
        _store.refuse_sleeping()


def _by_kind(caller: str, holders: tuple[Any, ...]) -> tuple[list[Any], list[Any], list[SwapPool]]:
    """The models, the optimizers and the pools."""
    kinds = torch.nn.Module, torch.optim.Optimizer, SwapPool
    for holder in holders:
        if not isinstance(holder, kinds):
            raise TypeError(
                f"ferry.torch.{caller}: a {type(holder).__name__} is no module or optimizer, and "
                "no SwapPool; pass each of those as an argument of its own"
            )
    models, optimizers, pools = (
        [one for one in holders if isinstance(one, kind)] for kind in kinds
    )
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"ferry.torch.{caller}: a CUDA graph is being captured; end that first")
    return models, optimizers, pools


def _streamers_of(models: list[Any]) -> set[Streamer]:
    """Those of the offloaded models among these, or within them."""
    modules = (
        (module for model in models for module in model.modules()) if _models.OFFLOADED else ()
    )
    return {placement.streamer for placement in _models.placements(modules)}


def _pool_of(tensor: torch.Tensor) -> SwapPool | None:
    return next((pool for pool in POOLS if pool._holds(tensor)), None) if POOLS else None


def _sleepers_of(models: list[Any], optimizers: list[Any]) -> dict[Entry, _Sleeper]:
    named, of_models = _holders.tensors_of(models, optimizers)
    for device in {tensor.device for _, tensor in named}:
        _devices.synchronize(device)
    sleepers, by_storage = {}, {}
    for group in _holders.with_views(named, lambda tensor: _pool_of(tensor) is not None):
        storage, pool = _compat.storage_id(group[0]), _pool_of(group[0])
        is_bucket = pool is None and _spans.has_unknown_users(group)
        entry = by_storage[storage] = Entry.around(group, _store.refuse_sleeping)
        # A view that its entry kept would keep its base from C++, and so the entry, for ever.
        entry.kept = [tensor for tensor in group if _compat.base_of(tensor) is None]
        entry.reusable = entry.flat if is_bucket else None
        sleepers[entry] = _Sleeper(storage in of_models, pool)
    for wrapper in filter(_spans.is_wrapper, (tensor for _, tensor in named)):
        for storage in by_storage.keys() & map(_compat.storage_id, _spans.leaves_of(wrapper)):
            by_storage[storage].add_wrapper(wrapper)
    return sleepers


def _download_changes(entries: list[Entry]) -> None:
    by_device: dict[torch.device, list[Entry]] = {}
    for entry in entries:
        by_device.setdefault(entry.device, []).append(entry)
        entry.host = _last_copies.pop(entry.on_gpu().untyped_storage(), None)
    for here in by_device.values():
        _transfers.start_hashing(here)
    # Unpinning the stale copies would take about as long as making the new ones does.
    _core.raise_pinned_cache_bound(sum(entry.nbytes for entry in entries))
    for entry in entries:
        entry.host = entry.host if entry.is_stored() else None
    changed = [entry for entry in entries if entry.host is None]
    _host_memory.require_room("sleep", changed, compressed=True)
    for here in by_device.values():
        _transfers.download([entry for entry in here if entry.host is None])


def _swap_out(pools: list[SwapPool], entries: list[Entry]) -> None:
    """Makes the entries absent first, so that no tensor is ever left on memory that is gone."""
    awake = [pool for pool in pools if not pool._memory.is_swapped_out]
    try:
        _store.make_absent(entries)
        # Discarding cannot be undone, so it comes after all that may fail.
        for pool in sorted(awake, key=lambda pool: pool._discards):
            pool._memory.swap_out()
    except BaseException:
        for pool in awake:
            pool._memory.swap_in()
        _restore([each for each in entries if not _is_swapped_out(_asleep[each].pool)])
        raise


def _is_swapped_out(pool: SwapPool | None) -> bool:
    return pool is not None and pool._memory.is_swapped_out


def sleep(*holders: torch.nn.Module | torch.optim.Optimizer | SwapPool) -> None:
    """Compresses models, optimizers and pools to the host, and gives the driver their GPU memory.

    It takes a model's parameters, gradients, buffers and other tensor attributes, and all that an
    optimizer holds and no model does, after all the work on their GPUs. They stay the same objects.
    Using their values, or those of a view of them, raises RuntimeError until `wake`. Tensors on the
    CPU, and those already asleep, are left alone. What has not changed since the last `wake` does
    not cross the link again.

    A `SwapPool` goes as a whole, and keeps its addresses. Pass its models with it: using any other
    tensor in a sleeping pool is a fault on the GPU.

    Raises:
        TypeError: For a tensor whose memory ferry cannot find, which it names.
        ValueError: If a model lies in a pool that is not passed.
        RuntimeError: If another library shares a tensor's memory, during a capture, or inside a
            pool's `with` block.
        MemoryError: If the host has no room. After any of these errors, all is as it was.
    """
    models, optimizers, pools = _by_kind("sleep", holders)
    if any(pool._open_count for pool in pools):
        raise RuntimeError("ferry.torch.sleep: a pool's `with` block is open; leave it first")
    streamers = _streamers_of(models)
    for streamer in streamers.union(*map(_optimizer.streamers_of, optimizers)):
        with streamer.lock:
            streamer.settle()
    sleepers = _sleepers_of(models, optimizers)
    for pool in {each.pool for each in sleepers.values()} - {None, *pools}:
        if not _is_swapped_out(pool):
            raise ValueError(f"ferry.torch.sleep: some of this lies in {pool}; pass that pool too")
    moving = [entry for entry, sleeper in sleepers.items() if sleeper.pool is None]
    compressed = [entry for each in streamers for entry in each.entries if entry.allowance]
    _host_memory.require_room("sleep", compressed, compressed=True)
    _download_changes(moving)

    def leave() -> None:
        for streamer in streamers:
            streamer.is_asleep = True
        _store.make_absent(moving)
        for entry in moving:
            entry.unload()
            if entry.reusable is not None:
                entry.reusable.untyped_storage().resize_(0)

    _asleep.update(sleepers)
    if not _step_hooks:
        _step_hooks.append(register_optimizer_step_pre_hook(_require_awake))
    _swap_out(pools, [entry for entry, sleeper in sleepers.items() if sleeper.pool is not None])
    _store.complete(leave)
    for holder in models + optimizers:
        is_alone = len(models + optimizers) == 1
        _slept.setdefault(holder, weakref.WeakSet()).update(
            sleepers if is_alone else _sleeping_entries(holder)
        )
    _transfers.move_copies(compressed, None)
    _devices.release_caches()


def _in_batches(entries: list[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    nbytes = 0
    for entry in entries:
        if batch and (nbytes >= _BATCH_BYTES or entry.device != batch[0].device):
            yield batch
            batch, nbytes = [], 0
        batch.append(entry)
        nbytes += entry.nbytes
    if batch:
        yield batch


def _sleeping_entries(holder: Any) -> list[Entry]:
    entries = _store.entries_of(tensor for named in _holders.held_by(holder) for _, tensor in named)
    entries = [entry for entry in (*entries, *_slept.get(holder, ())) if entry in _asleep]
    is_model = isinstance(holder, torch.nn.Module)
    return [entry for entry in entries if is_model or not _asleep[entry].is_of_model]


def _restore(entries: list[Entry]) -> None:
    for entry in entries:
        if entry.flat is not None:
            if entry.host is not None:
                _last_copies[entry.flat.untyped_storage()] = entry.host
            _store.make_present([entry])
        entry.give_up()
        _asleep.pop(entry, None)
    while _step_hooks and not _asleep:
        _step_hooks.pop().remove()


def wake(*holders: torch.nn.Module | torch.optim.Optimizer | SwapPool) -> None:
    """Brings models, optimizers and pools back to their GPUs. It is complete on return.

    A pool wakes with all its models, and a model with its pools. The host copies stay for the next
    `sleep`, until `ferry.trim()`.

    Raises:
        MemoryError, torch.OutOfMemoryError: If a GPU has no room. Everything is then still asleep.
    """
    models, optimizers, named_pools = _by_kind("wake", holders)
    found = {entry: None for holder in models + optimizers for entry in _sleeping_entries(holder)}
    pools = {*named_pools, *filter(None, (_asleep[entry].pool for entry in found))}
    entries = list(found | {entry: None for entry, each in _asleep.items() if each.pool in pools})
    uploading = [entry for entry in entries if not entry.is_loaded()]
    swapping = list(filter(_is_swapped_out, pools))
    try:
        if swapping:
            # The driver can map only memory that PyTorch is not keeping for later.
            torch.cuda.empty_cache()
        for pool in swapping:
            pool._memory.swap_in()
        for batch in _in_batches(uploading):
            _transfers.start_upload(batch)
        for entry in uploading:
            entry.on_gpu()
    except BaseException:
        for entry in uploading:
            entry.unload()
        for pool in swapping:
            pool._memory.swap_out()
        raise
    _store.complete(lambda: _restore(entries))
    for streamer in _streamers_of(models):
        streamer.is_asleep = False
        _transfers.move_copies(
            [each for each in streamer.entries if each.allowance], streamer.device
        )
    # Flattening would move a recurrent network's weights out of their pool.
    for model in () if pools else models:
        _models.flatten_recurrent_weights(model)
