"""Stands in for the `forward` of an offloaded model and its blocks, and fetches their weights."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from ferry.torch import _compat, _models, _rows, _saved_weights
from ferry.torch._placement import Placement
from ferry.torch._store import Entry


def _traced(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Lets `torch.compile` trace a `torch.nn` layer, whose own `forward` it never starts at.

    It would otherwise start at a quantised weight's `__torch_function__`, and fail on torchao's.
    """
    return forward(*args, **kwargs)


def wrap(placement: Placement, module: torch.nn.Module, model_turn: Any) -> Any:
    """`model_turn` is the lock that threads take turns with, or None for a part of the model."""
    forward, streamer = module.forward, placement.streamer
    holders = placement.blocks.get(module, [])
    is_layer = (getattr(forward, "__module__", None) or "").startswith("torch.nn.")
    run = functools.partial(_traced, forward) if is_layer else forward
    # A call on rows runs the class's `forward`, and so would skip another library's wrapper.
    uses_rows = bool(holders) and _rows.uses_rows(module) and "forward" not in vars(module)
    # Threads take turns with the model, and with each block. A module above the blocks holds no
    # lock while it runs, since it may call them from threads of its own.
    is_block = bool(holders) and not any(map(placement.blocks.get, list(module.modules())[1:]))
    is_whole_layer = is_block and module in placement.layers
    is_model, turn = model_turn is not None, model_turn or contextlib.nullcontext()
    block_lock = streamer.lock if is_block else contextlib.nullcontext()

    @_compat.outside_compiler
    def before(taken: list[Entry], args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Returns a call that needs only some rows, or else makes the weights present.

        The second result is the context in which to run the module.
        """
        with streamer.lock:
            if not placement.blocks:
                return None, contextlib.nullcontext()
            if torch.is_grad_enabled():
                _saved_weights.require_supported()
            is_recomputed = _compat.backward_pass() is not None
            streamer.let_go(is_final=not is_recomputed)
            streamer.begin_forward(is_model=is_model and not is_recomputed)
            if uses_rows and (call := _rows.prepare(streamer, module, args, kwargs)):
                return _compat.outside_compiler(call), contextlib.nullcontext()
            slots = _models.slots_of(holders)
            entries = placement.entries_in(slots)
            key = _saved_weights.backward_key(id(module)) if is_recomputed else id(module)
            if is_recomputed and is_block:
                _saved_weights.hold_for_backward(streamer, id(module), entries)
            streamer.acquire(key, entries, taken)
            if torch.is_grad_enabled():
                placement.watch_gradients(slots)
            return None, _saved_weights.during_block(
                streamer, id(module), entries, is_layer=is_whole_layer
            )

    @_compat.outside_compiler
    def after(taken: list[Entry], result: Any, *, has_failed: bool) -> None:
        with streamer.lock:
            if placement.blocks:
                used = [*taken, *streamer.held] if is_block else taken
                placement.entries_in(_models.slots_of(holders), known=used)
                for entry in used if torch.is_grad_enabled() else ():
                    entry.note_cpp_references(from_dispatcher=False)
                streamer.release(taken, result)
                if not has_failed:
                    streamer.prefetch()

    # Copying a compiled `forward`'s attributes would make the compiler unwrap this function.
    @functools.wraps(forward, updated=())
    def offloaded_forward(*args: Any, **kwargs: Any) -> Any:
        # A backward pass from inside must run on this thread, which holds the locks.
        with turn, block_lock, torch.autograd.set_multithreading_enabled(False):
            taken: list[Entry] = []
            result = saving = None
            try:
                call, saving = before(taken, args, kwargs)
                with saving:
                    result = run(*args, **kwargs) if call is None else call()
                after(taken, result, has_failed=False)
            except BaseException:
                _saved_weights.after_failure(saving)
                after(taken, result, has_failed=True)
                raise
            return result

    # The compiler skips this function, and compiles the module's own with its weights present.
    return _compat.not_compiled(offloaded_forward)
