"""Storage for `torch.distributed.checkpoint`, which does the planning and resharding.

Each rank writes one file of shards under a new name. The coordinator then replaces the index,
which is the moment at which the new checkpoint takes the place of an earlier one.
"""

import contextlib
import io
import os
import pathlib
import re
import uuid
from typing import Any, Final

import numpy as np
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.storage import WriteResult

from ferry import _copy_new, _core, _dtypes, _files, _formats, _loading, _messages, _stored, _views
from ferry._loading import Restore

_VERSION: Final = 1
_INDEX: Final = "index.ferry"
_SHARD_FILE: Final = re.compile(r"rank-\d+-[0-9a-f]{32}\.safetensors")

_Folder = str | os.PathLike[str]


class _InFolder:
    """What the writer and the reader share."""

    def __init__(self, folder: _Folder) -> None:
        self._folder = self._local(folder)

    @classmethod
    def _local(cls, folder: _Folder) -> pathlib.Path:
        if not cls.validate_checkpoint_id(folder):
            raise ValueError(f"ferry: {folder!r} is a URL; name a folder that every rank can reach")
        return pathlib.Path(folder).absolute()

    def reset(self, checkpoint_id: _Folder | None = None) -> None:
        """Changes to another folder, if one is given."""
        if checkpoint_id:
            self._folder = self._local(checkpoint_id)

    @property
    def checkpoint_id(self) -> pathlib.Path:
        """The folder."""
        return self._folder

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: _Folder) -> bool:
        """Whether this names a folder, and is no URL."""
        return "://" not in str(checkpoint_id)

    def prepare_local_plan(self, plan: Any) -> Any:
        """Keeps the planner's plan."""
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Keeps the planner's plans."""
        return plans


class StorageWriter(_InFolder, dcp.StorageWriter):  # type: ignore[misc]
    """The `storage_writer=` of `torch.distributed.checkpoint.save` and `async_save`.

    Each rank writes its own shards, after the work on PyTorch's current stream. An earlier
    checkpoint in the folder stays whole until all of the new one is on disk, and is then removed.
    Run one save at a time in a folder. PyTorch raises any error of `ferry.save` on every rank, in
    a `CheckpointException`.

    Args:
        folder: A folder that every rank can reach. It is made if it is missing.
    """

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Notes this process's rank."""
        if not kwargs.get("use_collectives", True):
            raise ValueError(
                "ferry.torch.StorageWriter: the ranks must agree on one index, so that a save is "
                "whole or absent; leave use_collectives=False out"
            )
        self._rank = kwargs.get("rank") or 0

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Writes and syncs this rank's file, and returns a completed future of its entries."""
        name = f"rank-{self._rank}-{uuid.uuid4().hex}.safetensors"
        shards, results = {}, []
        for item in plan.items:
            data = planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                data = np.frombuffer(data.getbuffer(), np.uint8)
            key = _key_of(item.index)
            shards[key] = data
            results.append(WriteResult(item.index, data.nbytes, (name, key)))
        self._folder.mkdir(parents=True, exist_ok=True)
        if shards:
            # In a nested state, tied weights are stored once.
            _files.save(self._folder / name, {"shards": shards})
        return _completed(results)

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        """Replaces the index, and removes the files of earlier and of unfinished saves."""
        file_of = {each.storage_data[1]: each.storage_data[0] for rank in results for each in rank}
        entries = {name: _describe(each) for name, each in metadata.state_dict_metadata.items()}
        index = {
            "version": _VERSION,
            "entries": entries,
            "files": file_of,
            "planner_data": metadata.planner_data,
        }
        _files.save(self._folder / _INDEX, index)
        current = set(file_of.values())
        for path in self._folder.iterdir():
            if _SHARD_FILE.fullmatch(path.name) and path.name not in current:
                # The checkpoint is complete, and a file that stays only takes room.
                with contextlib.suppress(OSError):
                    path.unlink()


class StorageReader(_InFolder, dcp.StorageReader):  # type: ignore[misc]
    """The `storage_reader=` of `torch.distributed.checkpoint.load`, for a `StorageWriter`'s folder.

    Each rank reads only the parts that it needs, as one batch, straight into its tensors. The copy
    follows the work on PyTorch's current stream, and is complete when `load` returns. PyTorch
    raises any error of `ferry.load` on every rank, in a `CheckpointException`.

    Args:
        folder: The folder that was saved to, by any number of ranks.
    """

    def read_metadata(self) -> Any:
        """Reads the index."""
        try:
            return self._read_index()
        except (OSError, ValueError) as error:
            # Before 2.13, `load` drops this error, and says only "metadata is None".
            if torch.__version__ < (2, 13):
                _messages.warn(str(error))
            raise

    def _read_index(self) -> Any:
        path = self._folder / _INDEX
        if not path.exists() and (self._folder / ".metadata").exists():
            raise _stored.unreadable(
                str(self._folder), "PyTorch's own writer saved it; use its FileSystemReader"
            )
        index = _formats.read(str(path)).state
        try:
            if index["version"] != _VERSION:
                raise _stored.unreadable(
                    str(path),
                    f"it has format version {index['version']}, and this ferry reads version "
                    f"{_VERSION}; install a newer ferry",
                )
            entries = {name: _entry_from(each) for name, each in index["entries"].items()}
            return dcp.Metadata(entries, index["planner_data"], dict(index["files"]))
        except (LookupError, TypeError, AttributeError) as error:
            raise _stored.unreadable(str(path), f"this index is damaged: {error!r}") from None

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool) -> None:
        """Notes which file holds each shard."""
        self._file_of: dict[str, str] = metadata.storage_data

    def read_data(self, plan: Any, planner: Any) -> Any:
        """Reads this rank's part, and returns a completed future."""
        stored = self._open_shards(plan.items)
        restores, tensors, objects = [], [], []
        for item, source in zip(plan.items, stored, strict=True):
            if item.type == LoadItemType.BYTE_IO:
                objects.append((item, _copy_new.to_host(source)))
                continue
            bounds = zip(item.storage_offsets, item.lengths, strict=True)
            if any(item.storage_offsets) or source.shape != tuple(item.lengths):
                source = source[tuple(slice(start, start + length) for start, length in bounds)]
            target = planner.resolve_tensor(item).detach()
            landing = target if _can_arrive_in(source, target) else _host_tensor_for(source)
            restores.append(Restore(source, landing, f"[{item.dest_index.fqn!r}]"))
            tensors.append((item, landing, target))
            if source.shape != target.shape:
                raise ValueError(
                    f"ferry.torch.StorageReader: {item.dest_index.fqn!r} needs a part of shape "
                    f"{tuple(target.shape)}, and '{self._folder}' has {source.shape}"
                )
        call = _views.begin_call([each.target for each in restores], None)
        pairs = [(src._view, _views.destination_view(dst, call)) for src, dst, _ in restores]
        _loading.write_in_place(call, restores, pairs)
        for item, landing, target in tensors:
            if landing is not target:
                target.copy_(landing)
            planner.commit_tensor(item, target)
        for item, data in objects:
            planner.load_bytes(item, io.BytesIO(data))
        return _completed(None)

    def _open_shards(self, items: list[Any]) -> list[Any]:
        """The stored array that each item reads from. Other ranks' files stay closed."""
        files: dict[str, Any] = {}
        found = []
        for item in items:
            key = _key_of(item.storage_index)
            name = self._file_of.get(key)
            if not isinstance(name, str) or not _SHARD_FILE.fullmatch(name):
                index = str(self._folder / _INDEX)
                raise _stored.unreadable(index, f"it is damaged, and names no file for {key!r}")
            if name not in files:
                files[name] = _formats.read(str(self._folder / name)).state
            try:
                found.append(files[name]["shards"][key])
            except (LookupError, TypeError):
                cause = f"it lacks {key!r}, so it is from another checkpoint"
                raise _stored.unreadable(str(self._folder / name), cause) from None
        return found


def _key_of(index: Any) -> str:
    """A shard's name: its tensor's, and where in that it starts."""
    return f"{index.fqn}@{','.join(map(str, index.offset or ()))}"


def _describe(entry: Any) -> dict[str, Any] | None:
    if not isinstance(entry, dcp.TensorStorageMetadata):
        return None
    return {
        "dtype": _dtypes.name_of(entry.properties.dtype),
        "requires_grad": entry.properties.requires_grad,
        "shape": list(entry.size),
        "chunks": [[list(chunk.offsets), list(chunk.sizes)] for chunk in entry.chunks],
    }


def _entry_from(description: dict[str, Any] | None) -> Any:
    if description is None:
        return dcp.BytesStorageMetadata()
    dtype = getattr(torch, _core.require_dtype(description["dtype"]))
    return dcp.TensorStorageMetadata(
        dcp_metadata.TensorProperties(dtype=dtype, requires_grad=description["requires_grad"]),
        torch.Size(description["shape"]),
        [dcp.ChunkStorageMetadata(*map(torch.Size, chunk)) for chunk in description["chunks"]],
    )


def _can_arrive_in(source: Any, target: Any) -> bool:
    """ferry converts only between floats, and PyTorch's own reader between any two types."""
    stored, wanted = source._view.dtype, str(target.dtype).removeprefix("torch.")
    return stored == wanted or _core.can_convert(stored, _dtypes.name_of(target.dtype))


def _host_tensor_for(source: Any) -> Any:
    return torch.empty(source.shape, dtype=getattr(torch, source._view.dtype), device="cpu")


def _completed(result: Any) -> Any:
    future = torch.futures.Future()
    future.set_result(result)
    return future
