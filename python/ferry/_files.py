"""`.npy` and safetensors files."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ferry import _copy_new, _core, _dtypes, _frameworks, _messages, _places, _structure, _views
from ferry._core import Kind
from ferry._stored import StoredArray
from ferry._structure import Structure

_Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
_Progress = Callable[[int, int], object]


class File(Mapping[str, StoredArray]):
    """The arrays of a safetensors file or a sharded model, by name, from `open`.

    Attributes:
        metadata: The text that was saved with them.
    """

    def __init__(self, arrays: dict[str, StoredArray], metadata: dict[str, str]) -> None:
        """Not for users: `open` makes these."""
        self._open_arrays: dict[str, StoredArray] | None = arrays
        self.metadata = metadata

    @property
    def _arrays(self) -> dict[str, StoredArray]:
        if self._open_arrays is None:
            raise ValueError("ferry: this file is closed; open it again")
        return self._open_arrays

    def __getitem__(self, name: str) -> StoredArray:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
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
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(f"ferry: the path {path!r} holds a null character")
    return encoded


def _print_progress(done: int, total: int) -> None:
    filled = 30 * done // total if total else 30
    line = f"\r[{'#' * filled:<30}] {done / 1e9:.2f} of {total / 1e9:.2f} GB"
    print(line, end="\n" if done == total else "", file=sys.stderr, flush=True)


def _reporter(progress: _Progress | bool | None) -> _Progress | None:
    if isinstance(progress, bool):
        return _print_progress if progress else None
    if progress is not None and not callable(progress):
        raise TypeError("ferry: progress= takes True, or a function of (done, total)")
    return progress


def open(path: _Path, *, variant: str | None = None) -> Any:
    """Reads a file's names, shapes and types, and none of its data. It needs no GPU.

    Args:
        path: A `.npy` or safetensors file, whatever its name; or a sharded model's index file or
            folder.
        variant: Which of a folder's sets of weights to read, such as "fp16", as in transformers.

    Returns:
        A `StoredArray` for a `.npy` file, and otherwise a `File` of them.

    Raises:
        OSError: If a file is missing or cannot be read.
        ValueError: If it is damaged, or of another format.
    """
    if not isinstance(variant, str | None):
        raise TypeError(f"ferry: variant={variant!r} is not text; pass a name such as 'fp16'")
    views, metadata = _core.read_contents(_encoded(path), variant or "")
    arrays = {name: StoredArray(view) for name, view in views.items()}
    return arrays[""] if metadata is None else File(arrays, metadata)


def load(
    path: _Path,
    *,
    device: Any = None,
    stream: Any = None,
    dtype: Any = None,
    like: Any = None,
    variant: str | None = None,
    progress: _Progress | bool | None = None,
) -> Any:
    """Loads the array of a `.npy` file, or a dict of all those in a model, as one batch.

    Args:
        path: As for `open`, whose errors this raises too.
        device: A GPU, by default the current one, or "cpu" for what `to_host` gives.
        stream: As for `to_device`.
        dtype: As for `to_device`.
        like: As for `to_device`. `numpy` implies "cpu".
        variant: As for `open`.
        progress: True for a bar on stderr, or a function that gets the bytes read and their
            total, ten times a second and at the end. It cancels by raising.
    """
    report = _reporter(progress)
    place = _places.place_of(device)
    maker = _frameworks.for_like(like, _frameworks.FERRY)
    if place == _places.HOST or (device is None and maker is _frameworks.NUMPY):
        kind, number, maker = Kind.host, None, _frameworks.for_like(like, _frameworks.NUMPY)
    else:
        kind, number = Kind.device, _places.gpu_of(device)
    opened = open(path, variant=variant)
    stored = Structure(dict(opened) if isinstance(opened, File) else opened, "file")
    return _copy_new.copy_to_new(
        stored, kind, maker, device=number, stream=stream, dtype=dtype, progress=report
    )


def save(
    path: _Path,
    x: Any,
    *,
    metadata: Mapping[str, str] | None = None,
    stream: Any = None,
    dtype: Any = None,
    progress: _Progress | bool | None = None,
) -> None:
    """Writes one array as a `.npy` file, or a dict of them as a safetensors file.

    On return the file is on disk. A failure or a kill leaves an earlier file whole.

    Args:
        path: The file's name, used as it is.
        x: An array in any memory and with any strides, or a dict from names to such arrays.
        metadata: Text to keep in a safetensors file.
        stream: As for `to_device`.
        dtype: As for `to_device`.
        progress: As for `load`.

    Raises:
        OSError: If the file cannot be written, as on a full disk.
        ValueError: For a type that the format lacks, or a name that belies the format.
    """
    named = isinstance(x, Mapping)
    arrays = dict(x.items()) if named else {"": x}
    if not named and metadata is not None:
        raise ValueError("ferry.save: .npy holds no metadata; pass a dict, to write safetensors")
    texts = dict(metadata or {})
    for text in (*arrays, *texts, *texts.values()):
        if not isinstance(text, str):
            raise TypeError(f"ferry.save: names and metadata must be text, and {text!r} is not")
        text.encode()  # Raises a ValueError for what is not Unicode.
    for name, array in arrays.items():
        is_container = not isinstance(_structure.role_of(array), _structure.Leaf)
        if is_container or (named and not _views.is_array(array)):
            raise TypeError(
                f"ferry.save: {repr(name) if named else 'x'} is a {type(array).__name__}; "
                "pass one array, or a flat dict of arrays"
            )
    wanted = None if dtype is None else _dtypes.name_of(dtype)
    call = _views.begin_call(arrays.values(), stream)
    stored = []
    for name, array in arrays.items():
        try:
            view = _views.view_of(array, call)
            stored.append((name, view, _dtypes.converted(view.dtype, wanted, one_of_many=named)))
        except Exception as error:
            if named:
                _messages.name_member(error, f"x[{name!r}]")
            raise
    call.save(_encoded(path), stored, texts if named else None, _reporter(progress))
