"""Runs a model whose weights do not fit on the GPU."""

import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ferry import _core
from ferry.torch import (
    _compat,
    _devices,
    _forward,
    _load_model,
    _models,
    _state_dict,
    _store,
)
from ferry.torch._placement import NO_SOURCE, Placement, Source


def _put_back(attributes: dict[str, Any], name: str, replacement: Any, hidden: Any) -> None:
    # A method that another library has wrapped since stays, and now only passes calls on.
    if attributes.get(name) is replacement:
        if hidden is None:
            del attributes[name]
        else:
            attributes[name] = hidden


class _Components(torch.nn.ModuleDict):  # type: ignore[misc]
    """The models of a pipeline, which share one budget."""


class OffloadHandle:
    """An offloaded model, from `offload`. The model stays offloaded if this is dropped."""

    def __init__(self, model: torch.nn.Module, budget: int, device: torch.device) -> None:
        """Not for users: `offload` makes these."""
        self._budget = budget
        self._device = device
        self._modules = list(model.modules())
        # None after `remove`, and while `.cpu()` has taken the model off the GPU.
        self._placement: Placement | None = None
        # Each is a method's name, what was put there, and the attribute that it hid.
        self._replaced: dict[torch.nn.Module, list[tuple[str, Any, Any]]] = {}
        self._turn = threading.RLock()

    def remove(self) -> None:
        """Puts the weights back on the devices that they came from. A second call does nothing.

        Raises:
            MemoryError, torch.OutOfMemoryError: If they do not fit. The model stays offloaded.
        """
        self._stop()
        self._unregister()
        self._modules = []

    def _unregister(self) -> None:
        for module in self._modules:
            _models.OFFLOADED.pop(module, None)

    def __repr__(self) -> str:
        """What lives where, and how much crossed the link for the last call of the model."""
        if (placement := self._placement) is None:
            return "ferry.torch.offload: not in effect"
        with placement.streamer.lock:
            budget = _core.format_byte_size(self._budget)
            return f"ferry.torch.offload, with a budget of {budget}\n{placement.describe()}"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        self._refuse_copy()

    def _refuse_copy(self, *_: object) -> NoReturn:
        raise TypeError(
            "ferry.torch: an offloaded model cannot be copied or pickled; use its state_dict(), "
            "or copy it before offload()"
        )

    def _start(self, source: Source = NO_SOURCE) -> None:
        """Offloads the model. After any error, Ctrl-C included, it is as it was."""
        model = self._modules[0]
        placement = Placement(model, self._budget, self._device, source)
        leaves = (weight for _, weight in _models.weights_of(model) if weight.is_leaf)
        gradients = [(weight, weight.grad) for weight in leaves if weight.grad is not None]
        try:
            placement.take_over()
            self._restore_methods()
            self._placement, self._modules = placement, list(model.modules())
            self._intercept(placement)
            _models.HANDLES.add(self)
            _models.OFFLOADED.update(dict.fromkeys(self._modules, weakref.ref(self)))
        except BaseException:
            self._placement = None
            placement.undo_take_over()
            self._restore_methods()
            self._unregister()
            raise
        try:
            placement.forget_originals()
            placement.streamer.gradients.take_over(gradients)
            if placement.blocks:
                # Setting up takes more scratch memory than the budget has for a pass.
                _devices.release_caches()
        except BaseException:
            placement.forget_originals()
            self._stop()
            self._unregister()
            raise

    def _stop(self, home: torch.device | None = None) -> None:
        if (placement := self._placement) is not None:
            with self._turn, placement.streamer.lock:
                placement.leave(home)
                self._placement = None
            _models.flatten_recurrent_weights(self._modules[0])
        _store.complete(self._restore_methods)

    def _replace(self, module: torch.nn.Module, name: str, replacement: Any) -> None:
        self._replaced.setdefault(module, []).append((name, replacement, vars(module).get(name)))
        vars(module)[name] = replacement

    def _restore_methods(self) -> None:
        for module, methods in self._replaced.items():
            for name, replacement, hidden in reversed(methods):
                _put_back(vars(module), name, replacement, hidden)
        self._replaced = {}

    def _outermost(self) -> list[torch.nn.Module]:
        """The modules that the program calls: the model, or a pipeline's components."""
        return [
            model
            for root in self._modules[:1]
            for model in (root.children() if isinstance(root, _Components) else [root])
        ]

    def _intercept(self, placement: Placement) -> None:
        # Hooks would miss direct calls of `forward`, and turn off PyTorch's fused attention.
        for module in dict.fromkeys([*self._outermost(), *placement.blocks]):
            turn = self._turn if module in self._outermost() else None
            self._replace(module, "forward", _forward.wrap(placement, module, turn))
        methods: dict[str, Callable[..., Any]] = {
            _compat.SAVE_METHOD: self._save,
            _compat.APPLY_METHOD: self._apply,
            _compat.REPLICATE_METHOD: self._refuse_copy,
            "__getstate__": self._state_of,
        }
        for module in self._modules:
            for name, method in methods.items():
                self._replace(
                    module, name, functools.partial(method, module, getattr(module, name))
                )
            if placement.blocks and hasattr(type(module), "get_compiled_call"):
                # With a static cache, transformers would turn on CUDA graphs by itself. Those hold
                # addresses, and so would be recorded again for every token.
                self._replace(module, "get_compiled_call", lambda *_, call=module, **__: call)

    def _state_of(self, module: torch.nn.Module, method: Callable[[], Any]) -> Any:
        """What `copy` and `pickle` take. A part of the model becomes an ordinary module."""
        if module in self._outermost():
            self._refuse_copy()
        state = dict(method())
        for name, replacement, hidden in reversed(self._replaced.get(module, [])):
            _put_back(state, name, replacement, hidden)
        return state

    def _save(
        self,
        module: torch.nn.Module,
        method: Callable[..., None],
        destination: dict[str, Any],
        prefix: str,
        keep_vars: bool,
    ) -> None:
        if self._placement is None:
            method(destination, prefix, keep_vars)
            return
        with (streamer := self._placement.streamer).lock:
            _state_dict.save(streamer, module, method, destination, prefix, keep_vars)

    def _apply(
        self,
        module: torch.nn.Module,
        method: Callable[..., Any],
        convert: Any,
        recurse: bool = True,
    ) -> Any:
        """Stands behind `.to()`, `.half()` and the like. Pipelines call them to no effect."""
        if self._placement is None:
            return method(convert, recurse)
        target = convert(torch.empty(0, device=self._device)).device
        if target != self._device:
            if target != _devices.CPU or module is not self._modules[0]:
                raise RuntimeError(
                    f"ferry.torch: an offloaded model, or a part of it, cannot move to {target}; "
                    "call remove() first"
                )
            self._stop(target)
            self._replace(module, _compat.APPLY_METHOD, functools.partial(self._resume, method))
            return method(convert, recurse)
        changed = {}
        for name, tensor in _models.weights_of(module, recurse=recurse):
            if (dtype := self._converted_type(tensor, convert)) is not None:
                changed[id(tensor)] = tensor
                if dtype.itemsize > tensor.dtype.itemsize:
                    raise RuntimeError(
                        f"ferry.torch: {name} cannot grow from {tensor.dtype} to {dtype} while it "
                        "is offloaded; convert the model before offload(), or call remove() first"
                    )
        # Modules that were added since, such as adapters, may have yet to move.
        for child in module.children() if recurse else ():
            getattr(child, _compat.APPLY_METHOD)(convert)
        if any(id(tensor) in changed for _, tensor in _models.own_weights(module)):
            with self._placement.streamer.lock:
                method(convert, False)
        return module

    def _converted_type(self, tensor: torch.Tensor, convert: Any) -> torch.dtype | None:
        """None if `convert` would leave such a tensor on the GPU as it is."""
        probe = torch.empty((2,) * min(tensor.ndim, 6), dtype=tensor.dtype, device=self._device)
        result = convert(probe)
        return None if result is probe else result.dtype

    def _resume(self, method: Callable[..., Any], convert: Any, recurse: bool = True) -> Any:
        """Offloads the model again when it is sent back to the GPU, as Lightning does."""
        if not self._modules or convert(torch.empty(0, device=_devices.CPU)).device != self._device:
            return method(convert, recurse)

        def convert_on_host(tensor: torch.Tensor) -> torch.Tensor:
            is_changed = self._converted_type(tensor, convert) is not None
            return convert(tensor).cpu() if is_changed else tensor

        model = method(convert_on_host, recurse)
        self._start()
        return model


def checked_options(budget: Any, device: Any) -> tuple[int, torch.device]:
    if isinstance(budget, str):
        return _core.parse_byte_size(budget, "budget"), _devices.resolve(device)
    if isinstance(budget, bool) or not hasattr(budget, "__index__"):
        raise TypeError(
            f"ferry.torch.offload: budget={budget!r} is no size; pass a whole number of bytes, or "
            "text such as '8G'"
        )
    return operator.index(budget), _devices.resolve(device)


def start(
    model: torch.nn.Module, budget: int, device: torch.device, source: Source
) -> OffloadHandle:
    handle = OffloadHandle(model, budget, device)
    handle._start(source)
    return handle


def offload(
    model: Any,
    budget: int | str,
    *,
    device: Any = None,
    weights: str | os.PathLike[str] | None = None,
) -> OffloadHandle:
    """Makes a model run and train with at most `budget` of its weights on the GPU at a time.

    What fits stays there, compressed if that lets more fit. The rest is held compressed on the
    host, and uploaded ahead of its use in the order of the last pass. Gradients go to the host as
    they are made. Results are bit-identical to the resident model's. Inputs belong on the GPU.
    Threads take turns.

    Args:
        model: Any `torch.nn.Module`, on the CPU or a GPU. It never has to fit on the GPU. Or a
            diffusers pipeline, whose components share the budget.
        budget: The bytes for the model's tensors and ferry's scratch memory, or text such as "8G".
            Activations are extra.
        device: The GPU that runs it, by default the current one, or "cpu".
        weights: A file or folder to fill the model from, as `load_model` does, a block at a time.
            The model may then be on the meta device, and is never in RAM uncompressed.

    Returns:
        A handle, whose `remove()` undoes this. Printing it shows what lives where.

    Raises:
        ValueError: If the budget is below one module's own weights, or the model is asleep or
            already offloaded. After any of these errors the model is as it was.
        TypeError: For a tensor whose memory ferry cannot find, which it names.
        RuntimeError: If the keys or shapes of `weights` are not the model's.
        MemoryError, torch.OutOfMemoryError: If the host or the GPU has no room.
    """
    if not isinstance(model, torch.nn.Module) and isinstance(getattr(model, "components", 0), dict):
        parts = model.components.items()
        model = _Components(
            {name: each for name, each in parts if isinstance(each, torch.nn.Module)}
        )
    _models.require_ordinary("offload", model)
    options = checked_options(budget, device)
    if weights is None:
        return start(model, *options, NO_SOURCE)
    match = _load_model.match("offload", model, weights, strict=True, variant=None)
    origins = {id(tensor): key for key, tensor in match.targets.items()}
    handle = start(model, *options, Source(origins, lambda pairs: match.write(dict(pairs))))
    match.load_extra_state(model)
    return handle
