"""Brings offloaded weights to the GPU as they are used, and ahead of that as the schedule says."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from ferry.torch import _absent, _devices, _spans
from ferry.torch._schedule import Schedule
from ferry.torch._spans import Span


def refuse_training() -> NoReturn:
    raise RuntimeError(
        "ferry.torch: an offloaded model cannot be trained, since its weights leave the GPU before "
        "the backward pass; run it under torch.no_grad() or torch.inference_mode(), or call "
        "remove() first"
    )


class Group:
    """Weights that come and go together.

    They are *loaded* while they have memory on the GPU, and *present* only while a module or an
    operation uses them. At all other times they are absent, so that no use goes unseen.
    """

    def __init__(self, spans: list[Span], device: torch.device) -> None:
        """Compresses the weights, and does not change them yet."""
        self.spans = spans
        self.leaves = [tensor for span in spans for tensor in span.tensors]
        self.wrappers: list[torch.Tensor] = []
        self.is_present = True
        self._device = device
        self._placeholders = _absent.placeholders(self.leaves, device)
        self._upload: _devices.Upload | None = None
        flats = [span.original() for span in spans]
        # The GPU codes them faster than the CPU, even with two trips over the link.
        if any(span.device != device for span in spans):
            flats = _devices.copy_to(flats, device)
        self.compressed = _devices.compress(flats)
        self._stored_version = 0

    def _version(self) -> int:
        """A number that grows whenever PyTorch writes one of the weights in place."""
        with torch._C.DisableTorchFunctionSubclass():
            return sum(each._version for each in self.leaves + self.wrappers)

    def load(self) -> None:
        self._upload = _devices.Upload(self.compressed, self._device)
        self._stored_version = self._version()

    def store_changes(self) -> None:
        if self._upload is not None and (version := self._version()) != self._stored_version:
            self.compressed = _devices.compress(self._upload.result())
            self._stored_version = version

    def unload(self) -> None:
        """Frees the memory in the order of its stream. A view of a weight keeps that weight's."""
        self.store_changes()
        self._upload = None

    def make_present(self, flats: Sequence[torch.Tensor] | None = None) -> None:
        """Puts the weights on `flats`, or by default on what was loaded."""
        if flats is None:
            assert self._upload is not None
            flats = self._upload.result()
        self.is_present = True
        for tensor in self.leaves + self.wrappers:
            _absent.mark_present(tensor)
        for span, flat in zip(self.spans, flats, strict=True):
            span.bind(flat)

    def drop_values(self) -> None:
        for tensor, placeholder in zip(self.leaves, self._placeholders, strict=True):
            _spans.set_data(tensor, placeholder)

    def make_absent(self, owner: _absent.Owner) -> None:
        if self.is_present:
            self.drop_values()
            for tensor in self.leaves + self.wrappers:
                _absent.mark_absent(tensor, owner)
            self.is_present = False

    def host_copy(self, leaf: torch.Tensor) -> torch.Tensor:
        self.store_changes()
        [(compressed, window)] = [
            (compressed, window)
            for span, compressed in zip(self.spans, self.compressed, strict=True)
            for tensor, window in zip(span.tensors, span.windows, strict=True)
            if tensor is leaf
        ]
        return window.within(*_devices.copy_to([compressed], _devices.CPU))


def _assign_in_place(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if (value.shape, value.dtype, value.device) != (tensor.shape, tensor.dtype, tensor.device):
        raise RuntimeError(
            "ferry.torch: an offloaded weight cannot change its shape, type or device; call "
            "remove() first"
        )
    tensor.copy_(value)


class Streamer(_absent.Owner):
    """The groups of one model that are not resident."""

    def __init__(self, groups: dict[int, Group], window: int) -> None:
        self.groups = groups
        sizes = {n: sum(span.nbytes for span in group.spans) for n, group in groups.items()}
        self._schedule = Schedule(sizes, window)
        self._loaded: dict[int, Group] = {}
        self._group_of = {id(leaf): n for n, group in groups.items() for leaf in group.leaves}
        self._detaches_to_host = False

    def take_over(self, weights: list[torch.Tensor]) -> None:
        """Makes the groups' tensors absent, and with them the wrappers among `weights`."""
        for group in self.groups.values():
            group.drop_values()
        _spans.update_wrappers(weights)
        for wrapper in filter(_spans.is_wrapper, weights):
            for number in self._groups_of(wrapper)[:1]:
                self.groups[number].wrappers.append(wrapper)
        for group in self.groups.values():
            group.make_absent(self)

    def _groups_of(self, tensor: torch.Tensor) -> list[int]:
        leaves = map(id, _spans.leaves_of(tensor))
        return [self._group_of[leaf] for leaf in leaves if leaf in self._group_of]

    def acquire(self, needed: Sequence[int]) -> list[Group]:
        """Makes groups present, and returns those that the caller must `release`.

        A later call may evict them before that. Their next use then brings them back.
        """
        step = self._schedule.step(needed, self._loaded)
        for number in step.evict:
            self._loaded[number].make_absent(self)
            self._loaded[number].unload()
            del self._loaded[number]
        # All uploads start before the wait below, so that the link stays busy during it.
        for number in step.upload:
            self.groups[number].load()
            self._loaded[number] = self.groups[number]
        absent = [self.groups[number] for number in needed if not self.groups[number].is_present]
        try:
            for group in absent:
                group.make_present()
        except BaseException:
            self.release(absent)
            raise
        return absent

    def release(self, groups: list[Group]) -> None:
        for group in groups:
            group.make_absent(self)
        if groups:
            # Autocast would keep its converted copy of every weight until its block ends.
            torch.clear_autocast_cache()

    def unload_all(self) -> None:
        for number in list(self._loaded):
            self._loaded[number].unload()
            del self._loaded[number]

    @contextlib.contextmanager
    def detaching_to_host(self) -> Iterator[None]:
        """Makes `detach()` give copies on the host, since a whole state_dict would not fit."""
        self._detaches_to_host = True
        try:
            yield
        finally:
            self._detaches_to_host = False

    def _host_copy(self, leaf: torch.Tensor) -> torch.Tensor:
        number = self._group_of.get(id(leaf))
        return leaf.detach().cpu() if number is None else self.groups[number].host_copy(leaf)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs one operation on weights that no running module has made present."""
        if self._detaches_to_host and function is torch.Tensor.detach:
            return _spans.with_leaves(args[0], self._host_copy)
        # A write through `.data` would not be counted in the version, and so would be lost.
        if function == torch.Tensor.data.__get__:
            function = torch.Tensor.detach
        elif function == torch.Tensor.data.__set__:
            function, args = _assign_in_place, (args[0], args[1].detach())
        needed: dict[int, None] = {}
        for tensor in _absent.tensors_in((args, kwargs)):
            numbers = self._groups_of(tensor)
            if not numbers and torch.is_grad_enabled() and tensor.grad_fn is not None:
                refuse_training()
            needed |= dict.fromkeys(numbers)
        acquired = self.acquire(list(needed))
        try:
            with torch.no_grad():
                return function(*args, **kwargs)
        finally:
            self.release(acquired)
