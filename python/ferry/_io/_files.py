"""The calls that read and write files."""

import errno
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ferry import _core
from ferry._io import _background_save, _failures, _formats, _loading, _saving
from ferry._io._background_save import PendingSave
from ferry._io._stored import Contents, Progress

_Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class File(Mapping[Any, Any]):
    """The `StoredArray`s of a file or a sharded model, by name, from `open`.

    It is a read-only mapping, which a `with` block closes. For a nested state, its values are the
    state's containers and plain values, with a `StoredArray` in the place of each array.

    Attributes:
        metadata: The text that was saved with the arrays, as a dict.
    """

    def __init__(self, arrays: Mapping[Any, Any], metadata: dict[str, str]) -> None:
        """Not for users: `open` makes these."""
        self._open_arrays: Mapping[Any, Any] | None = arrays
        self.metadata = metadata

    @property
    def _arrays(self) -> Mapping[Any, Any]:
        if self._open_arrays is None:
            raise ValueError("ferry: this file is closed; open it again")
        return self._open_arrays

    def __getitem__(self, name: Any) -> Any:
        if name not in self._arrays:  # A Counter or a defaultdict would make up a value.
            raise KeyError(name)
        return self._arrays[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def close(self) -> None:
        """Closes the files, as soon as no array that was taken from them is left."""
        self._open_arrays = None

    def __enter__(self) -> "File":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _encoded(path: _Path) -> bytes:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"ferry: a {type(path).__name__} is no path; the path comes first")
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(f"ferry: the path {path!r} holds a null character")
    return encoded


def _print_progress(done: int, total: int) -> None:
    filled = 30 * done // total if total else 30
    line = f"\r[{'#' * filled:<30}] {done / 1e9:.2f} of {total / 1e9:.2f} GB"
    print(line, end="\n" if done == total else "", file=sys.stderr, flush=True)


def _reporter(progress: Progress | bool | None) -> Progress | None:
    if isinstance(progress, bool):
        return _print_progress if progress else None
    if progress is not None and not callable(progress):
        raise TypeError("ferry: progress= takes True, or a function of (done, total)")
    return progress


def _read(path: _Path, variant: str | None) -> Contents:
    if not isinstance(variant, str | None):
        raise TypeError(f"ferry: variant={variant!r} is not text; pass a name such as 'fp16'")
    encoded = _encoded(path)
    _background_save.WRITER.require_saved(encoded)
    return _formats.read(os.fsdecode(encoded), variant)


def open(path: _Path, *, variant: str | None = None) -> Any:
    """Reads a file's structure, shapes and types, and leaves its arrays there. It needs no GPU.

    It first waits for a `save_async` that is writing the file.

    Args:
        path: A `.npy`, `.npz`, safetensors, compressed or `torch.save` file, whatever its name; or
            a sharded model's index file or folder.
        variant: Which of a folder's sets of weights to read, such as "fp16", as in transformers.

    Returns:
        A `StoredArray` for one array, and a `File` for a dict. Any other state comes as it was
        saved, with a `StoredArray` in the place of each array.

    Raises:
        OSError: If a file is missing or cannot be read, or that `save_async` fails.
        ValueError: If it is damaged, of another format or a newer version, or needs arbitrary code.
    """
    state, metadata, _ = _read(path, variant)
    return File(state, metadata) if isinstance(state, Mapping) else state


def load(
    path: _Path,
    *,
    into: Any = None,
    device: Any = None,
    stream: Any = None,
    dtype: Any = None,
    like: Any = None,
    variant: str | None = None,
    progress: Progress | bool | None = None,
) -> Any:
    """Loads what a file or a model's folder holds, as one batch. It is complete on return.

    Args:
        path: As for `open`, whose errors this raises too.
        into: A state of the same structure, whose arrays are overwritten in place. A None or an
            empty dict within it takes whatever the file has there, in new arrays beside the others.
        device: For new arrays: a GPU, by default the current one, or "cpu" for what `to_host`
            gives.
        stream: As for `to_device`.
        dtype: As for `to_device`. In a nested state, arrays with no axes keep their type.
        like: As for `to_device`. `numpy` implies "cpu".
        variant: As for `open`.
        progress: True for a bar on stderr, or a function that gets the bytes read and their
            total, ten times a second and at the end. It cancels by raising.

    Returns:
        The array or the structure that was saved. With `into`, new containers around its arrays
        and the file's plain values; the containers of `into` do not change.

    Raises:
        ValueError: With every name, shape and type in which `into` differs. Nothing is written.
    """
    options = _loading.Options(device, stream, dtype, like, _reporter(progress))
    contents = _read(path, variant)
    if into is None:
        return _loading.load_new(contents, options)
    return _loading.load_into(os.fsdecode(path), contents, into, options)


def save(
    path: _Path,
    x: Any,
    *,
    metadata: Mapping[str, str] | None = None,
    stream: Any = None,
    dtype: Any = None,
    compress: bool = False,
    progress: Progress | bool | None = None,
) -> None:
    """Writes one array as a `.npy` file, or a dict or any nested state as a safetensors file.

    It follows an earlier `save_async` to the same file, and on return the file is on disk. A
    failure or a kill leaves an earlier file whole.

    Args:
        path: The file's name, used as it is.
        x: An array in any memory and with any strides; or dicts, lists, tuples and namespaces of
            arrays and plain values, such as numbers, text, paths, sets and dtypes. Arrays that
            share memory are stored once, except in a flat dict from text to arrays, which is a
            plain safetensors file.
        metadata: Text to keep in a safetensors file.
        stream: As for `to_device`.
        dtype: As for `to_device`. In a nested state, arrays with no axes keep their type.
        compress: Writes ferry's compressed format instead, which loses nothing and has checksums.
            bfloat16 shrinks by a third. Only ferry reads it, so end its name in `.ferry`.
        progress: As for `load`.

    Raises:
        TypeError: With the path of a value that cannot be stored. Nothing is written.
        OSError: If the file cannot be written, as on a full disk. Or, once it is written, for an
            earlier `save_async` whose failure has not been raised.
        ValueError: For a type that the format lacks, or a name that suggests another format.
    """
    encoded, report = _encoded(path), _reporter(progress)
    call, plan = _saving.plan_file(x, metadata, stream, dtype, bool(compress))
    _background_save.WRITER.wait_for(encoded)
    plan.write(call, encoded, report)
    _failures.raise_oldest()


def save_async(
    path: _Path,
    state: Any,
    *,
    metadata: Mapping[str, str] | None = None,
    stream: Any = None,
    dtype: Any = None,
    compress: bool = False,
) -> PendingSave:
    """Copies a state to host memory, and writes it as `save` does while the program goes on.

    The state may change as soon as this returns. There is one snapshot, which is kept for the next
    save until `trim`, so this first waits for the write before it, and saves land in order. The
    program's exit waits for the write. A failure that nobody waits for is raised by the next save,
    or else fails the exit status.

    Args:
        path: As for `save`.
        state: As for `save`.
        metadata: As for `save`.
        stream: As for `to_device`. The snapshot follows the work that is queued there.
        dtype: As for `to_device`. In a nested state, arrays with no axes keep their type.
        compress: As for `save`. The snapshot of what is on a GPU is then compressed too.

    Returns:
        A handle whose `wait()` returns once the file is on disk, or raises what went wrong.

    Raises:
        TypeError, ValueError: With the path of a value that cannot be stored. Nothing is written.
        OSError: If the file could never be written, as when its folder does not exist. Or, once
            this save has started, for an earlier one whose failure has not been raised.
        MemoryError: If the host has no room for the snapshot.
    """
    encoded = _encoded(path)
    # Training could otherwise go on for hours before anyone learns of a wrong folder or name.
    if not os.path.isdir(folder := os.path.dirname(os.fsdecode(encoded)) or "."):
        raise FileNotFoundError(
            errno.ENOENT, "ferry.save_async: there is no such folder; create it first", folder
        )
    call, plan = _saving.plan_file(state, metadata, stream, dtype, bool(compress))
    _core.require_savable(encoded, plan.arrays, plan.metadata, plan.compress)
    return _background_save.WRITER.start(call, plan, encoded)
