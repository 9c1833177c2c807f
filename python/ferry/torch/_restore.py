"""Makes an offloaded model's tensors ordinary again."""

import collections
from typing import Any

import torch

from ferry.torch import _absent, _devices, _host_memory, _models, _spans, _store
from ferry.torch._operations import OperationStreamer
from ferry.torch._spans import Span
from ferry.torch._store import Entry


def restore(
    streamer: OperationStreamer,
    origins: dict[tuple[torch.nn.Module, str], torch.device],
    home: torch.device | None,
) -> None:
    """Puts each tensor and its gradient on `home`, or else on the device that it came from."""
    if streamer.is_asleep:
        _store.refuse_sleeping()
    device = streamer.device
    entries = streamer.settle()
    homes: dict[Entry | Span, torch.device] = dict.fromkeys(entries, device)
    others: dict[torch.device, list[torch.Tensor]] = collections.defaultdict(list)
    wrappers = []
    for module in dict.fromkeys(module for module, _ in origins):
        held = _models.own_weights(module) + _models.own_attributes(module)
        for name, tensor in held:
            if (module, name) not in origins:
                continue
            target = home or origins[module, name]
            wrappers += [tensor] if _spans.is_wrapper(tensor) else []
            with_gradient = _models.with_gradients([(name, tensor)])
            for leaf in (leaf for _, each in with_gradient for leaf in _spans.leaves_of(each)):
                if (entry := streamer.entry_of(leaf)) is not None and entry in homes:
                    homes[entry] = target
                    streamer.adopt(leaf)
                elif leaf.device == device != target and _absent.owner_of(leaf) is None:
                    others[target] += [leaf] if _spans.is_movable(leaf) else []
    sources: dict[Entry | Span, Any] = {entry: entry.newest() for entry in entries}
    for target, tensors in others.items():
        for span in _spans.spans_of(tensors):
            homes[span], sources[span] = target, span.original()
    flats = _gather(sources, homes)

    def bind() -> None:
        streamer.close()
        streamer.gradients.close()
        for part, flat in flats.items():
            if isinstance(part, Span):
                part.bind(flat)
            else:
                part.flat, part.host = flat, None
                _store.make_present([part])
                part.give_up()
        _spans.update_wrappers(wrappers)

    _store.complete(bind)


def _gather(sources: dict[Any, Any], homes: dict[Any, torch.device]) -> dict[Any, torch.Tensor]:
    """A flat tensor on its home for each source. One that is there already is not copied."""
    flats = {
        part: source
        for part, source in sources.items()
        if isinstance(source, torch.Tensor) and source.device == homes[part]
    }
    rest = [part for part in sources if part not in flats]
    to_host = [part for part in rest if homes[part] == _devices.CPU]
    _host_memory.require_room("offload(...).remove", to_host, compressed=False)
    for device in {homes[part] for part in rest}:
        parts = [part for part in rest if homes[part] == device]
        flats |= zip(
            parts, _devices.copy_to([sources[part] for part in parts], device), strict=True
        )
    return flats
