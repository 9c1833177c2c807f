"""Puts a model's tensors where its budget says, and takes them back."""

import collections
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple

import torch

from ferry import _core
from ferry.torch import (
    _absent,
    _blocks,
    _compat,
    _devices,
    _host_memory,
    _models,
    _restore,
    _rows,
    _schedule,
    _spans,
    _store,
    _transfers,
)
from ferry.torch._operations import OperationStreamer
from ferry.torch._spans import Span
from ferry.torch._store import Entry

# Decoding a group takes calls that cost about as much time as uploading this much.
_SMALLEST_SAVING_BYTES: Final = 16 << 20
# A step has weights, gradients and two moments on their way, where a pass has only weights.
_ROOMS_FOR_A_STEP: Final = 4


class Source(NamedTuple):
    """Where weights get their values, as from a file.

    Attributes:
        origins: For the id of each such weight, whatever names its values.
        write: Fills tensors, each from its origin.
    """

    origins: Mapping[int, Any]
    write: Callable[[list[tuple[Any, torch.Tensor]]], None]


NO_SOURCE = Source({}, lambda _: None)


def _require_offloadable(model: torch.nn.Module, source: Source) -> None:
    weights = _models.weights_of(model)
    own = [
        (name, each) for name, each in weights if not (each.is_meta and id(each) in source.origins)
    ]
    _spans.require_movable("offload", own)
    for name, module in model.named_modules(prefix="model"):
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"ferry.torch.offload: {name} is TorchScript, which reads its weights where ferry "
                "cannot see it; pass the module that it was made from"
            )


def _require_budget(division: _blocks.Division, sizes: list[int], budget: int) -> None:
    needed = [sum(sizes[group] for group in need) for need in division.needs]
    if (largest := max(needed, default=0)) > budget:
        number = needed.index(largest)
        spans = [span for group in division.needs[number] for span in division.groups[group]]
        advice = "give it at least that, and about three times that for copies to overlap compute"
        if any(span.is_whole and span.nbytes > budget for span in spans):
            advice += ", or delete the other tensors that share its weights' storage"
        raise ValueError(
            f"ferry.torch.offload: the budget of {budget} bytes is below the {largest} bytes "
            f"({_core.format_byte_size(largest)}) of {division.blocks[number].name}; {advice}"
        )


def _is_part_of_storage(span: Span) -> bool:
    return bool(span.nbytes < span.tensors[0].untyped_storage().nbytes())


def _size_on_gpu(spans: list[Span], device: torch.device) -> int:
    """A group's compressed size if keeping it so on the GPU would pay, and else its full size."""
    size, compressed = sum(span.nbytes for span in spans), _host_memory.compressed_bytes(spans)
    is_gpu = _devices.is_on_gpu(torch.empty(0, device=device))
    is_free = not any(span.is_whole for span in spans)
    return (
        compressed if is_gpu and is_free and size - compressed >= _SMALLEST_SAVING_BYTES else size
    )


def _on_device(
    spans: list[Span], device: torch.device, source: Source, *, must_copy: bool = False
) -> dict[Span, torch.Tensor]:
    """The flat tensors of spans on the device, with the source's values wherever it has any."""
    real = [span for span in spans if span.device.type != "meta"]
    flats = {span: span.original() for span in real}
    if copied := [span for span in real if must_copy or span.device != device]:
        copies = _devices.copy_to([flats[span] for span in copied], device)
        flats |= zip(copied, copies, strict=True)
    with torch.inference_mode(False), torch.no_grad():
        flats |= {span: span.empty(device) for span in spans if span not in flats}
        source.write(
            [
                (source.origins[id(tensor)], geometry.after(flat).within(flat))
                for span, flat in flats.items()
                for tensor, geometry in zip(span.tensors, span.geometries, strict=True)
                if id(tensor) in source.origins
            ]
        )
    return flats


def _return_room(lender: "weakref.ref[OperationStreamer]", nbytes: int) -> None:
    if (streamer := lender()) is not None:
        streamer.room += nbytes


class Placement:
    """An offloaded model's tensors: which are resident, which streamed, and where each came from.

    Attributes:
        blocks: For each module that must have weights present, the modules that hold them. It is
            empty once the model is no longer offloaded.
        layers: The modules in a list of like ones, such as a transformer's layers.
    """

    def __init__(
        self, model: torch.nn.Module, budget: int, device: torch.device, source: Source
    ) -> None:
        """Takes all the memory that is needed. The model changes only in `take_over`."""
        _require_offloadable(model, source)
        held = _blocks.held_by(model, device)
        division = _blocks.divide(model, held, device, budget)
        sizes = [sum(span.nbytes for span in spans) for spans in division.groups]
        _require_budget(division, sizes, budget)
        are_tables = [_rows.uses_rows(block.module) for block in division.blocks]
        smallest = [_size_on_gpu(spans, device) for spans in division.groups]
        adapter_bytes = sum(span.nbytes for span in division.adapters)
        plan = _schedule.plan(sizes, smallest, division.needs, are_tables, budget - adapter_bytes)
        resident = [span for number in sorted(plan.resident) for span in division.groups[number]]
        resident += division.adapters
        leaving = {n: spans for n, spans in enumerate(division.groups) if n not in plan.resident}
        on_host = [span for n in leaving.keys() - plan.compressed for span in leaving[n]]
        _host_memory.require_room("offload", on_host, compressed=True)

        self.resident_bytes = sum(span.nbytes for span in resident)
        self.streamer = OperationStreamer(device, budget - self.resident_bytes - plan.scratch)
        self._plan = plan
        groups = {
            n: self._park(spans, source, n in plan.compressed) for n, spans in leaving.items()
        }
        self._streamed = {span: entry for group in groups.values() for span, entry in group.items()}
        resident += [span for spans in leaving.values() for span in spans if not span.nbytes]
        # A resident part of a large storage would keep all of that on the GPU.
        moving = [
            span
            for span in resident
            if span.device != device or (leaving and span.nbytes and _is_part_of_storage(span))
        ]
        if leaving:
            # PyTorch would put the resident tensors into the large segments that parking has left
            # in its cache, and could then never give those back.
            _devices.release_caches()
        self._moving = _on_device(moving, device, source, must_copy=True)
        _on_device([span for span in resident if span not in self._moving], device, source)

        self.blocks = {
            block.module: block.holders for block in division.blocks if block.holders and leaving
        }
        uses: dict[Any, list[Entry]] = collections.defaultdict(list)
        for block, need in zip(division.blocks, division.needs, strict=True):
            if block.holders and (streamed := [groups[n] for n in need if n in groups]):
                uses[block.module] = [entry for group in streamed for entry in group.values()]
        self.streamer.expect({id(module): entries for module, entries in uses.items()})
        experts = [
            module for module in uses if _rows.uses_rows(module) and _rows.is_experts(module)
        ]
        spare = max(0, self.streamer.room - plan.working)
        self.streamer.rows.allowances = {id(module): spare // len(experts) for module in experts}
        self._adapters = {id(each) for span in division.adapters for each in span.tensors}
        self._modules = list(held)
        self.layers = _blocks.layers_among(held)
        self._homes = {
            (module, name): _devices.CPU if each.is_meta else each.device
            for module in held
            for name, each in held[module]
        }
        staying = {id(each) for span in resident if span.nbytes for each in span.tensors}
        self._resident = {
            (module, name)
            for module in held
            for name, tensor in held[module]
            if any(id(leaf) in staying for leaf in _spans.leaves_of(tensor))
        }
        self._wrappers = [
            each for named in held.values() for _, each in named if _spans.is_wrapper(each)
        ]
        self._originals = [
            (tensor, _spans.Geometry.of(tensor).within(tensor))
            for span in [*self._moving, *self._streamed]
            for tensor in span.tensors
        ]

    def _park(self, spans: list[Span], source: Source, stays_on_gpu: bool) -> dict[Span, Entry]:
        """Makes the entries of a group, and compresses those that no view holds."""
        streamer = self.streamer
        free = [span for span in spans if span.nbytes and not span.is_whole]
        # The GPU codes them faster than the CPU, even with two trips over the link.
        flats = _on_device([span for span in spans if span.nbytes], streamer.device, source)
        entries = {span: Entry(span, streamer.device, streamer.call) for span in free}
        for span, entry in entries.items():
            entry.flat = flats.pop(span)
            for tensor, geometry in zip(span.tensors, span.geometries, strict=True):
                entry.add(tensor, geometry)
        _transfers.start_hashing(list(entries.values()))
        _transfers.download(list(entries.values()), streamer.device if stays_on_gpu else None)
        for entry in entries.values():
            entry.unload()
            # The plan had only a guess of how well they compress.
            if stays_on_gpu and (size := entry.newest().stored_bytes) <= self._spare_room():
                entry.allowance = size
                streamer.room -= size
            else:
                _transfers.move_copies([entry], None)
        shared = list(flats)
        flats.clear()
        return entries | {span: Entry.around(span.tensors, streamer.call) for span in shared}

    def _spare_room(self) -> int:
        return self.streamer.room - self._plan.working

    def take_over(self) -> None:
        """Changes the model. Until `forget_originals`, `undo_take_over` restores it."""
        for span, flat in self._moving.items():
            span.bind(flat)
        for span, entry in self._streamed.items():
            if span.is_whole:
                self.streamer.start_shared(entry)
                continue
            if span.device != self.streamer.device:
                for tensor in span.tensors:
                    _compat.drop_base(tensor)
            self.streamer.entries.add(entry)
            _store.make_absent([entry])
        _spans.update_wrappers(self._wrappers)
        for wrapper in self._wrappers:
            for entry in self.streamer.adopt(wrapper, may_start_entry=False):
                if not entry.is_present:
                    _store.make_absent([entry])

    def undo_take_over(self) -> None:
        self.blocks = {}
        for tensor, original in self._originals:
            _compat.set_data(tensor, original)
            _absent.mark_present(tensor)
        for wrapper in self._wrappers:
            _absent.mark_present(wrapper)
        _spans.update_wrappers(self._wrappers)
        for entry in self._streamed.values():
            entry.give_up()

    def forget_originals(self) -> None:
        """From here on only the model keeps its tensors alive."""
        self._moving, self._streamed, self._wrappers, self._originals = {}, {}, [], []

    @_compat.on_bare_tensors
    def entries_in(self, slots: list[_models.Slot], known: Sequence[Entry] = ()) -> list[Entry]:
        """The streamed entries in slots, apart from `known`. New tensors are streamed from now on.

        One that the program holds too is left alone, as an activation or a weight that
        `functional_call` has put there for one call should be.
        """
        found, streamer = [], self.streamer
        members = {id(each) for entry in known for each, _ in entry.members()}
        for module, table, name, is_weight in slots:
            if _absent.owner_of(table[name]) is not None:
                found += streamer.adopt(table[name])
            elif id(table[name]) not in members and (module, name) not in self._resident:
                # The table has one reference, and the call's argument is the other.
                is_new = sys.getrefcount(table[name]) <= 2
                if is_weight or _spans.is_movable(table[name]):
                    is_new = is_new and (is_weight or _models.is_worth_taking(table[name]))
                    found += streamer.adopt(table[name], may_start_entry=is_new)
        return list(dict.fromkeys(found))

    @_compat.on_bare_tensors
    def watch_gradients(self, slots: list[_models.Slot]) -> None:
        weights = (table[name] for _, table, name, is_weight in slots if is_weight)
        trained = (each for each in weights if id(each) not in self._adapters)
        self.streamer.gradients.watch(trained, with_resident=True)

    def lend_room(self, borrower: object) -> int:
        """Makes the room large enough for a step, and lends up to half while `borrower` lives."""
        streamer = self.streamer
        for entry in [entry for entry in streamer.entries if entry.allowance]:
            streamer.stored(entry)
            _transfers.move_copies([entry], None)
            streamer.room, entry.allowance = streamer.room + entry.allowance, 0
        # Downloads take as much scratch memory again as uploads do.
        wanted = _ROOMS_FOR_A_STEP * self._plan.working + self._plan.scratch
        places = collections.defaultdict(set)
        for module, name in self._resident:
            places[id(getattr(module, name, None))].add((module, name))
        for module in self._modules:
            for name, weight in _models.own_weights(module):
                is_resident = (module, name) in self._resident and id(weight) not in self._adapters
                if is_resident and streamer.room < wanted and _models.is_worth_taking(weight):
                    self._stream_from_now_on(weight, places[id(weight)])
        scratch = min(self._plan.scratch, streamer.room // 8)
        left = streamer.room - scratch
        lent = max(left // 4, min(left // 2, left - self._plan.working))
        streamer.room -= lent + scratch
        weakref.finalize(borrower, _return_room, weakref.ref(streamer), lent + scratch)
        streamer.reserve(0)
        return lent

    def _stream_from_now_on(
        self, weight: torch.Tensor, places: set[tuple[torch.nn.Module, str]]
    ) -> None:
        self._resident -= places
        for entry in self.streamer.adopt(weight):
            if self.streamer.stored(entry) is not None:
                self.streamer.room += entry.nbytes
                self.resident_bytes -= entry.nbytes

    def describe(self) -> str:
        """What lives where, and what crosses the link."""
        streamer, size = self.streamer, _core.format_byte_size
        lines = [f"resident    {size(self.resident_bytes)} on {streamer.device}"]
        for title, place, entries in [
            ("compressed", streamer.device, [each for each in streamer.entries if each.allowance]),
            ("streamed", "the host", [each for each in streamer.entries if not each.allowance]),
        ]:
            copies = [entry.host.array for entry in entries if entry.host is not None]
            stored = sum(getattr(array, "stored_bytes", array.nbytes) for array in copies)
            if entries:
                nbytes = sum(entry.nbytes for entry in entries)
                lines.append(f"{title:<12}{size(nbytes)}, held in {size(stored)} on {place}")
        cached = f", with {size(streamer.rows.nbytes)} of experts" if streamer.rows.nbytes else ""
        lines.append(f"room        {size(streamer.room)} on {streamer.device} to stream in{cached}")
        lines.append(f"uploaded    {size(streamer.bytes_this_pass)} for the last call")
        return "\n".join(f"  {line}" for line in lines)

    def leave(self, home: torch.device | None = None) -> None:
        """Makes every tensor ordinary again, on `home` or else on the device that it came from."""
        _restore.restore(self.streamer, self._homes, home)
        self.blocks = {}
