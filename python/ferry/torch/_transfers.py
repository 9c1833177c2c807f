"""Moves the bytes of storages between the GPU and the host.

The tensors that lie in a storage are tracked by its subclass in `_store.py`.

Each method can be interrupted anywhere, and called again. Values leave one place only after they
have arrived in the other, and a single assignment records each arrival.
"""

import abc
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

import ferry
from ferry.torch import _compat, _devices


class _Digest(NamedTuple):
    hashing: _devices.Hashing
    position: int
    nbytes: int

    def value(self) -> tuple[int, list[int]]:
        return self.nbytes, self.hashing.result()[self.position]


class HostCopy(NamedTuple):
    """A storage's bytes while it is not loaded.

    Attributes:
        array: Compressed, and never changed. It is on the GPU if the storage has an allowance
            there, and a flat tensor if `state_dict` has handed it out.
        factors: What the values have since been multiplied by, which is done as they arrive.
    """

    array: ferry.CompressedArray | torch.Tensor
    digest: _Digest | None = None
    factors: tuple[torch.Tensor, ...] = ()

    @property
    def is_on_gpu(self) -> bool:
        return isinstance(self.array, ferry.CompressedArray) and self.array.device is not None


class Storage(abc.ABC):
    """The bytes of one storage: on the GPU, on the host, or on their way.

    Attributes:
        flat: Its GPU memory, once that has arrived.
        host: Its bytes on the host. `flat` is newer if they differ.
        digest: The hash of `flat`, until the program can next write it.
        reusable: The original storage, emptied, if C++ holds it and it must be filled again.
        allowance: The GPU memory that its compressed copy may take.
        is_written: Whether it is known to have changed, so that its download need not await a hash.
    """

    # For a subclass's `__del__`, which also runs if Ctrl-C has cut `__init__` short.
    flat: torch.Tensor | None = None

    def __init__(self, like: Any, device: torch.device) -> None:
        """`like` is a flat tensor or a span, and gives the size and the type to compress as."""
        self.dtype: torch.dtype = like.dtype
        self.nbytes: int = like.nbytes
        self.device = device
        self.host: HostCopy | None = None
        self.digest: _Digest | None = None
        self.reusable: torch.Tensor | None = None
        self.allowance = 0
        self.is_written = False
        self._arrival: tuple[_devices.Upload, int] | None = None
        self._departure: tuple[_devices.Download, int] | None = None
        self._stream: Any = None

    @abc.abstractmethod
    def is_needed(self) -> bool:
        """Whether anything can still read its values."""

    def is_exported(self) -> bool:
        """Whether the program holds tensors that lie in the host copy."""
        host = self.host
        if host is None or type(host.array) is ferry.CompressedArray:
            return False
        return _compat.other_users(host.array) > 0

    def is_loaded(self) -> bool:
        """Whether it has GPU memory, to which its bytes may still be on their way."""
        return self.flat is not None or self._arrival is not None

    def newest(self) -> Any:
        """Its GPU memory if it has any, and else the array on the host."""
        if self.flat is not None:
            return self.flat
        assert self.host is not None
        return self.host.array

    def on_gpu(self) -> torch.Tensor:
        """Waits for the upload."""
        if self.flat is None:
            finish_uploads([self])
        assert self.flat is not None
        return self.flat

    def use_on(self, stream: Any) -> None:
        """Orders a stream after the last one that used the GPU memory."""
        if self._stream is not stream and self._stream is not None:
            stream.wait_stream(self._stream)
        self._stream = stream

    def start_download(self) -> _devices.Download:
        """Replaces the host copy, which is good once the download has ended."""
        assert self.flat is not None
        self.use_on(_devices.current_stream(self.device))
        download = _devices.Download([self.flat], self._stream)
        self.host = HostCopy(download.arrays[0])
        return download

    def is_leaving(self) -> bool:
        return self._departure is not None

    def is_idle(self) -> bool:
        """Whether `write_back` would not have to wait for the GPU."""
        if self._departure is not None:
            return self._departure[0].done()
        return self.flat is None or (self.digest is not None and self.digest.hashing.done())

    def is_stored(self) -> bool:
        """Waits for `digest`, and says whether the host copy has the same bytes."""
        assert self.digest is not None
        host, value = self.host, self.digest.value()
        return host is not None and host.digest is not None and host.digest.value() == value

    def finish_write_back(self) -> None:
        if self._departure is not None:
            (download, position), self._departure = self._departure, None
            download.wait()
            self.host = HostCopy(download.arrays[position], self.digest)

    def write_back(self) -> None:
        """Waits for all use of it, and updates the host copy. Its tensors must be absent."""
        if (flat := self.flat) is None:
            if self._arrival is not None:
                # The other storages of its upload would keep the memory.
                (upload, position), self._arrival = self._arrival, None
                upload.take(position)
            return
        self.finish_write_back()
        if self.digest is None:
            start_hashing([self])
        if self.is_stored():
            return
        if (host := self.host) is not None and self.is_exported():
            self.host = HostCopy(host.array)
            ferry.copy(flat, host.array)
            self.host = HostCopy(host.array, self.digest)
        elif self.is_needed():
            self.host = None
            array = _devices.compress([flat], self.device if self.allowance else None)[0]
            if 0 < self.allowance < array.stored_bytes:
                array, self.allowance = _devices.compress([array])[0], 0
            self.host = HostCopy(array, self.digest)

    def unload(self) -> None:
        """Frees the GPU memory. Its tensors must be absent, and its host copy good."""
        self.flat = self._arrival = self._departure = self.digest = self._stream = None


def start_hashing(storages: Sequence[Storage]) -> None:
    """Takes the digests of loaded storages of one device, behind all the work that used them."""
    if storages:
        stream = _devices.current_stream(storages[0].device)
        for storage in storages:
            storage.use_on(stream)
        hashing = _devices.Hashing([storage.on_gpu() for storage in storages])
        for position, storage in enumerate(storages):
            storage.digest = _Digest(hashing, position, storage.nbytes)


def start_write_back(storages: Sequence[Storage]) -> None:
    """Starts what `write_back` would do, as one batch, for storages that are known to have changed.

    Their tensors must be absent, and `start_hashing` must have just ordered them on this stream.
    """
    for storage in storages:
        storage.is_written = False
        # The new copy can then have the old one's memory.
        storage.host = None
    if storages:
        stream = _devices.current_stream(storages[0].device)
        download = _devices.Download([storage.on_gpu() for storage in storages], stream)
        for position, storage in enumerate(storages):
            storage._departure = download, position


def download(storages: Sequence[Storage], gpu: torch.device | None = None) -> None:
    """Compresses the GPU memory of storages as one batch, to the host or within `gpu`."""
    arrays = _devices.compress([storage.on_gpu() for storage in storages], gpu) if storages else []
    for storage, array in zip(storages, arrays, strict=True):
        storage.host = HostCopy(array, storage.digest)


def move_copies(storages: Iterable[Storage], gpu: torch.device | None) -> None:
    """Moves the compressed copies of storages to a GPU, or else to the host."""
    for storage in storages:
        host = storage.host
        if host is None or not isinstance(host.array, ferry.CompressedArray):
            continue
        if host.is_on_gpu != (gpu is not None):
            storage.host = host._replace(array=_devices.compress([host.array], gpu)[0])


def start_upload(storages: Sequence[Storage], *, at_once: bool = False) -> None:
    """Starts one copy for unloaded storages of one device. `Upload` explains `at_once`."""
    if storages:
        sources = [storage.newest() for storage in storages]
        into = {at: each.reusable for at, each in enumerate(storages) if each.reusable is not None}
        for position, flat in into.items():
            flat.untyped_storage().resize_(storages[position].nbytes)
        upload = _devices.Upload(sources, storages[0].device, into=into, at_once=at_once)
        for position, storage in enumerate(storages):
            storage._arrival = upload, position


def finish_uploads(storages: Iterable[Storage]) -> None:
    """Waits for the GPU memory of storages of one device, and applies their factors."""
    scaled: dict[Storage, tuple[torch.Tensor, HostCopy]] = {}
    for storage in storages:
        assert storage._arrival is not None
        assert storage.host is not None
        (upload, position), storage._arrival = storage._arrival, None
        flat = upload.take(position)
        if storage.host.factors:
            scaled[storage] = flat, storage.host
        else:
            storage.digest, storage.flat = storage.host.digest, flat
    if not scaled:
        return
    for flat, host in scaled.values():
        _devices.keep_for_current_stream(flat)
        for factor in host.factors:
            _compat.multiply_each([flat], factor)
    hashing = _devices.Hashing([flat for flat, _ in scaled.values()])
    for position, (storage, (flat, host)) in enumerate(scaled.items()):
        storage.host = host._replace(digest=_Digest(hashing, position, storage.nbytes))
        storage.digest, storage.flat = storage.host.digest, flat
