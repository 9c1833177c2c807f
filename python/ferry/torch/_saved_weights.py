"""Keeps autograd's graph from holding offloaded weights on the GPU.

A weight, or a view of one, that autograd saves joins the weight's entry and leaves the GPU with it.
Any other tensor goes to the hooks that were in force before, such as gradient checkpointing's. The
backward pass brings back a whole block when it first asks for what the block saved.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ferry.torch import _compat, _models, _spans
from ferry.torch._store import Entry
from ferry.torch._streaming import Streamer

# The hooks of checkpoints under which a layer has run. Each run of a checkpoint makes new ones.
_SEEN_HOOKS: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Saved:
    """What autograd holds in the place of a tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # A detached tensor shares the count of writes, and makes no cycle with the graph.
        self.tensor = tensor.detach()
        self.version = _compat.version_of(tensor)

    def require_unchanged(self) -> None:
        """Autograd leaves this check to whoever packs its tensors."""
        if _compat.version_of(self.tensor) != self.version:
            raise RuntimeError(
                "ferry.torch: a tensor that the backward pass needs was modified by an inplace "
                "operation after it was saved; use the operation's out-of-place form, or clone the "
                "tensor first"
            )

    def unpack(self) -> torch.Tensor:
        self.require_unchanged()
        return self.tensor


class _Forwarded(NamedTuple):
    """A tensor that the earlier hooks have packed."""

    packed: Any
    hook: Callable[[Any], torch.Tensor]

    def unpack(self) -> torch.Tensor:
        return self.hook(self.packed)


class _Use(NamedTuple):
    """Entries that the backward pass needs together."""

    streamer: Streamer
    key: Hashable
    entries: list[Entry]

    def hold(self) -> None:
        streamer, backward_pass = self.streamer, _compat.backward_pass()
        # This is called for every tensor that the block has saved, and only the first has work.
        if streamer.last_hold == (self.entries, backward_pass):
            return
        # The model may have been restored, or a weight replaced, since the forward pass.
        streamer.hold(self.key, [e for e in self.entries if e.is_loaded() or e.host])
        if backward_pass is not None:
            _compat.after_backward_pass(self.let_go)
            streamer.last_hold = list(self.entries), backward_pass

    def let_go(self) -> None:
        with self.streamer.lock:
            self.streamer.let_go(is_final=True)


class _SavedWeight(Saved):
    def __init__(self, tensor: torch.Tensor, block: _Use) -> None:
        super().__init__(tensor)
        own = block.streamer.adopt(self.tensor, may_start_entry=False)
        is_of_block = all(entry in block.entries for entry in own)
        self._use = block if is_of_block else _Use(block.streamer, tuple(map(id, own)), own)

    def unpack(self) -> torch.Tensor:
        self.require_unchanged()
        with self._use.streamer.lock:
            self._use.hold()
            # This view shows `let_go` that the operation is still under way.
            view = self.tensor.detach()
            if _compat.backward_pass() is None:
                self._use.let_go()
            return view


class _Block:
    """The context in which a block runs, with its entries present."""

    def __init__(
        self, streamer: Streamer, key: Hashable, entries: Sequence[Entry], *, may_pack: bool
    ) -> None:
        self._streamer, self._weights = streamer, entries
        self._use = _Use(streamer, backward_key(key), list(entries))
        self._packs = may_pack and torch.is_grad_enabled() and _compat.allows_saving_hooks()
        self._earlier = _compat.saving_hooks() if self._packs else None
        self._was_caching = torch.is_autocast_cache_enabled()
        kind = streamer.device.type
        is_converting = torch.is_autocast_enabled(kind)
        self._autocast_type = torch.get_autocast_dtype(kind) if is_converting else None

    @_compat.outside_compiler
    def __enter__(self) -> None:
        # Autocast would keep its converted copy of every weight until its own block ends.
        torch.set_autocast_cache_enabled(False)
        if self._packs:
            self._hooks().__enter__()

    def _hooks(self) -> Any:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def restore_thread(self) -> None:
        """Undoes as much of `__enter__` as is still in force."""
        if self._packs and (hooks := _compat.saving_hooks()) and hooks[0] == self._pack:
            self._hooks().__exit__()
        torch.set_autocast_cache_enabled(self._was_caching)

    @_compat.outside_compiler
    def __exit__(self, *_: object) -> None:
        self.restore_thread()
        if conversions := self._use.entries[len(self._weights) :]:
            with self._streamer.lock:
                self._streamer.expect_entries(self._use.key, self._use.entries)
                self._streamer.send(conversions)

    @_compat.outside_compiler
    def _pack(self, tensor: torch.Tensor) -> Any:
        with self._streamer.lock:
            if any(map(self._is_streamed, _spans.leaves_of(tensor))):
                return _SavedWeight(tensor, self._use)
            if self._earlier is not None:
                return _Forwarded(self._earlier[0](tensor), self._earlier[1])
            if not self._looks_converted(tensor):
                return Saved(tensor)
            self._use.entries.extend(self._streamer.take(tensor.detach()))
            return _SavedWeight(tensor, self._use)

    @_compat.outside_compiler
    def _unpack(self, saved: Any) -> torch.Tensor:
        tensor = saved.unpack()
        # A block that checkpoints inside its `forward`, as transformers' layers do, has saved only
        # its inputs, and now runs again unseen. An embedding needs its indices, and no weight.
        is_input = not isinstance(saved, _SavedWeight) and tensor.is_floating_point()
        if is_input and _compat.backward_pass() is not None:
            with self._streamer.lock:
                self._use.hold()
        return tensor

    def _is_streamed(self, leaf: torch.Tensor) -> bool:
        # Most saved tensors are activations, which this rules out faster than `is_movable` would.
        if type(leaf) is torch.Tensor and self._streamer.entry_of(leaf) is None:
            return False
        return _spans.is_movable(leaf) and self._streamer.entry_of(leaf) is not None

    def _looks_converted(self, tensor: torch.Tensor) -> bool:
        """Whether it seems to be autocast's copy of a weight, which is then parked like one.

        Converting the weight again would be cheaper, but the weight may have changed by then.
        """
        if tensor.dtype is not self._autocast_type or type(tensor) is not torch.Tensor:
            return False
        if tensor.device != self._streamer.device or not _models.is_worth_taking(tensor):
            return False
        base = _compat.base_of(tensor)
        shape = (tensor if base is None else base).shape
        weights = (each for entry in self._weights for each, _ in entry.members())
        return any(each.dtype is torch.float32 and each.shape == shape for each in weights)


@_compat.outside_compiler
def after_failure(context: Any) -> None:
    """Ctrl-C can cut the start or the end of a block's context short, and leave its hooks set."""
    if isinstance(context, _Block):
        context.restore_thread()


def require_supported() -> None:
    if not _compat.SHOWS_SAVING_HOOKS:
        raise RuntimeError(
            "ferry.torch: an offloaded model cannot be trained under PyTorch before 2.8; upgrade "
            "it, or run the model under torch.no_grad()"
        )


def backward_key(block: Hashable) -> Hashable:
    """Names a block's use by a backward pass, after which other uses come than after its first."""
    return block, "backward"


def hold_for_backward(streamer: Streamer, key: Hashable, entries: list[Entry]) -> None:
    """Makes a block's entries present for its recomputation, and for the gradients after that."""
    _Use(streamer, backward_key(key), entries).hold()


def _begins_checkpoint() -> bool:
    """Whether this is the first layer under a checkpoint's hooks, and so usually the only one.

    Such a layer needs no hooks of ferry's, which would take much of a step's time on the CPU. Its
    first run saves nothing, and its weights are held from its second run until its gradients exist.
    """
    hooks = _compat.saving_hooks() if torch.is_grad_enabled() else None
    if hooks is None or not _compat.is_checkpoint_hook(hooks[0]) or hooks[0] in _SEEN_HOOKS:
        return False
    _SEEN_HOOKS.add(hooks[0])
    return True


def during_block(
    streamer: Streamer, key: Hashable, entries: Sequence[Entry], *, is_layer: bool
) -> Any:
    """The context in which to run a block whose entries are present."""
    if not entries:
        return contextlib.nullcontext()
    return _Block(streamer, key, entries, may_pack=not (is_layer and _begins_checkpoint()))


def during_operation(streamer: Streamer, entries: Sequence[Entry]) -> Any:
    """The same for one operation outside the blocks.

    It leaves saved tensors to any other hooks. Gradient checkpointing must see the same tensors
    both times, and what it recomputes here may first have run inside a block.
    """
    may_pack = _compat.SHOWS_SAVING_HOOKS and _compat.saving_hooks() is None
    return _Block(streamer, tuple(map(id, entries)), entries, may_pack=may_pack)
