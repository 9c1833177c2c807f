"""Runs a model whose weights do not fit on the GPU."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ferry import _core
from ferry.torch import _blocks, _devices, _host_memory, _models, _schedule, _spans, _streaming
from ferry.torch._spans import Span
from ferry.torch._streaming import Group, Streamer


class OffloadHandle:
    """An offloaded model, from `offload`. The model stays offloaded if this is dropped."""

    def __init__(
        self, model: torch.nn.Module, streamer: Streamer, resident: list[Span], device: torch.device
    ) -> None:
        """Not for users: `offload` makes these."""
        self._weights = [tensor for _, tensor in _models.weights_of(model)]
        self._modules = list(model.modules())
        self._streamer: Streamer | None = streamer
        self._resident = resident
        self._device = device
        # Each is a module, a method's name, what was put there, and the attribute that it hid.
        self._replaced: list[tuple[torch.nn.Module, str, Any, Any]] = []

    def remove(self) -> None:
        """Puts the weights back on the devices that they came from. A second call does nothing.

        Raises:
            MemoryError, torch.OutOfMemoryError: If they do not fit. The model stays offloaded.
        """
        if (streamer := self._streamer) is None:
            return
        streamer.unload_all()
        groups = streamer.groups.values()
        returning = [
            (span, source, span.device)
            for group in groups
            for span, source in zip(group.spans, group.compressed, strict=True)
        ]
        # The program may have given resident weights other memory since, so it is found anew.
        homes = {id(tensor): span.device for span in self._resident for tensor in span.tensors}
        resident = [tensor for span in self._resident for tensor in span.tensors]
        for span in _spans.spans_of(resident):
            if (home := homes[id(span.tensors[0])]) != span.device:
                returning.append((span, span.original(), home))
        to_host = [span for span, _, home in returning if home.type == "cpu"]
        _host_memory.require_room("offload(...).remove", to_host, compressed=False)
        flats: dict[Span, torch.Tensor] = {}
        for device in {home for _, _, home in returning}:
            sources = {span: source for span, source, home in returning if home == device}
            flats |= zip(sources, _devices.copy_to(list(sources.values()), device), strict=True)

        for group in groups:
            group.make_present([flats.pop(span) for span in group.spans])
        for span, flat in flats.items():
            span.bind(flat)
        _spans.update_wrappers(self._weights)
        for module, name, replacement, hidden in reversed(self._replaced):
            # A method that another library has wrapped since stays, and now only passes calls on.
            if vars(module).get(name) is replacement:
                del vars(module)[name]
                vars(module).update({} if hidden is None else {name: hidden})
        _models.OFFLOADED.difference_update(self._modules)
        _models.flatten_recurrent_weights(self._modules[0])
        self._streamer = None
        self._weights, self._modules, self._resident, self._replaced = [], [], [], []

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "ferry.torch: an offloaded model cannot be copied or pickled; use its state_dict(), "
            "or call remove() first"
        )

    def _replace(self, module: torch.nn.Module, name: str, replacement: Any) -> None:
        self._replaced.append((module, name, replacement, vars(module).get(name)))
        vars(module)[name] = replacement

    def _attach(self, needs: dict[torch.nn.Module, list[int]]) -> None:
        """Intercepts the model's methods. `needs` has the groups to upload for each `forward`."""
        # Hooks would miss direct calls of `forward`, and turn off PyTorch's fused attention.
        for module, groups in needs.items():
            self._replace(module, "forward", self._wrap_forward(module.forward, groups))
        for module in self._modules:
            save = functools.partial(self._save_to_state_dict, module._save_to_state_dict)
            self._replace(module, "_save_to_state_dict", save)
            self._replace(module, "_apply", functools.partial(self._apply, module))
        _models.OFFLOADED.update(self._modules)

    def _wrap_forward(self, forward: Callable[..., Any], groups: list[int]) -> Any:
        @functools.wraps(forward)
        def offloaded_forward(*args: Any, **kwargs: Any) -> Any:
            acquired = self._acquire(groups)
            try:
                return forward(*args, **kwargs)
            finally:
                self._release(acquired)

        # The compiler skips this function, and compiles the module's own with its weights present.
        return torch.compiler.disable(offloaded_forward, recursive=False)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _acquire(self, groups: list[int]) -> list[Group]:
        if self._streamer is None:
            return []
        if torch.is_grad_enabled():
            _streaming.refuse_training()
        return self._streamer.acquire(groups) if groups else []

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _release(self, acquired: list[Group]) -> None:
        if self._streamer is not None:
            self._streamer.release(acquired)

    def _save_to_state_dict(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        assert self._streamer is not None
        with self._streamer.detaching_to_host():
            save(*args, **kwargs)

    def _apply(self, module: torch.nn.Module, convert: Any, recurse: bool = True) -> Any:
        """Stands behind `.to()`, `.half()` and the like. Pipelines call them to no effect."""
        for dtype in {tensor.dtype for _, tensor in _models.weights_of(module)}:
            probe = torch.empty(0, dtype=dtype, device=self._device)
            result = convert(probe)
            if (result.dtype, result.device) != (probe.dtype, probe.device):
                raise RuntimeError(
                    f"ferry.torch: an offloaded model cannot become {result.dtype} on "
                    f"{result.device}; convert it before offload(), or call remove() first"
                )
        # Modules that were added since, such as adapters, may have yet to move.
        for child in module.children() if recurse else ():
            child._apply(convert)
        return module


def _budget_bytes(budget: Any) -> int:
    if isinstance(budget, str):
        return _core.parse_byte_size(budget, "budget")
    if isinstance(budget, bool) or not hasattr(budget, "__index__"):
        raise TypeError(
            f"ferry.torch.offload: budget={budget!r} is no size; pass a whole number of bytes, or "
            "text such as '8G'"
        )
    return operator.index(budget)


def _require_budget(layout: _blocks.Layout, sizes: list[int], budget: int) -> None:
    needed = [sum(sizes[group] for group in need) for need in layout.needs]
    if (largest := max(needed, default=0)) > budget:
        raise ValueError(
            f"ferry.torch.offload: the budget of {budget} bytes is below the {largest} bytes "
            f"({_core.format_byte_size(largest)}) of {layout.blocks[needed.index(largest)].name}; "
            "give it at least that, and about three times that for copies to overlap compute"
        )


def offload(model: torch.nn.Module, budget: int | str, *, device: Any = None) -> OffloadHandle:
    """Makes a model run for inference with at most `budget` of its weights on the GPU at a time.

    What fits stays there. The rest is held compressed on the host, and uploaded ahead of its use
    in the order of the last forward pass. Outputs are bit-identical to the resident model's. Run
    it under `torch.no_grad()` or `torch.inference_mode()`, from one thread at a time, with inputs
    on the GPU.

    Args:
        model: Any `torch.nn.Module`, on the CPU or a GPU. It never has to fit on the GPU.
        budget: The bytes for parameters and buffers, or text such as "8G". Activations are extra.
        device: The GPU that runs it, by default the current one, or "cpu".

    Returns:
        A handle, whose `remove()` undoes this.

    Raises:
        ValueError: If the budget is below one module's own weights, or the model is asleep or
            already offloaded. After any of these errors the model is as it was.
        TypeError: For a tensor whose memory ferry cannot find, which it names.
        MemoryError, torch.OutOfMemoryError: If the host or the GPU has no room.
    """
    _models.require_ordinary("offload", model)
    nbytes, target = _budget_bytes(budget), _devices.resolve(device)
    weights = _models.weights_of(model)
    _spans.require_movable("offload", weights)
    for name, module in model.named_modules(prefix="model"):
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"ferry.torch.offload: {name} is TorchScript, which reads its weights where ferry "
                "cannot see it; pass the module that it was made from"
            )
    if with_gradient := _models.with_gradients(weights)[len(weights) :]:
        raise ValueError(
            f"ferry.torch.offload: {with_gradient[0][0]} is set, and an offloaded model cannot be "
            "trained; call model.zero_grad() first"
        )
    layout = _blocks.layout_of(model, nbytes)
    sizes = [sum(span.nbytes for span in spans) for spans in layout.groups]
    _require_budget(layout, sizes, nbytes)
    kept = _schedule.choose_resident(sizes, layout.needs, nbytes)
    leaving = {number: spans for number, spans in enumerate(layout.groups) if number not in kept}
    _host_memory.require_room(
        "offload", [span for spans in leaving.values() for span in spans], compressed=True
    )

    # All the memory is taken before the model changes, so that running out leaves it as it was.
    groups = {number: Group(spans, target) for number, spans in leaving.items()}
    resident = [span for number in sorted(kept) for span in layout.groups[number]]
    arriving = [span for span in resident if span.device != target]
    flats = _devices.copy_to([span.original() for span in arriving], target)

    for span, flat in zip(arriving, flats, strict=True):
        span.bind(flat)
    streamer = Streamer(groups, nbytes - sum(sizes[number] for number in kept))
    streamer.take_over([tensor for _, tensor in weights])
    needs: dict[torch.nn.Module, list[int]] = {model: []}
    for block, need in zip(layout.blocks, layout.needs, strict=True):
        if streamed := [number for number in need if number in groups]:
            needs[block.module] = streamed
    handle = OffloadHandle(model, streamer, resident, target)
    handle._attach(needs)
    return handle
