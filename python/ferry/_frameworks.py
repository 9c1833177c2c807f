"""The libraries that ferry can allocate through. It imports none of them."""

import abc
import functools
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ferry import _core, _dtypes, _places, _tensors
from ferry._array import Array
from ferry._compressed_array import CompressedArray
from ferry._core import Kind, View

# The driver stages a pageable upload of up to this size and returns, even on a busy stream.
_SMALL_BYTES = 64 << 10
_FEW_ARRAYS = 16


class Framework(abc.ABC):
    """A library's arrays and streams. One without streams of its own has the default stream."""

    def current_device(self) -> int:
        return _core.current_device()

    def current_stream(self, device: int) -> int:
        return _places.LEGACY_STREAM

    def device_of(self, array: Any) -> int | None:
        """The GPU on whose current stream the work on `array` is queued, if there is one."""
        return None

    @abc.abstractmethod
    def view_of(self, array: Any) -> View: ...

    @abc.abstractmethod
    def new(self, kind: Kind, dtype: str, shape: Sequence[int], device: int | None) -> Any: ...

    @abc.abstractmethod
    def window_of(
        self, whole: Any, dtype: str, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Any:
        """An array that shares the memory of one from `new`. Offset and strides count bytes."""

    def upload_plainly(self, array: Any) -> Any:
        """A short way for one NumPy array and no options, or None to take the general one."""
        return None

    def upload_small(self, arrays: list[Any], device: int) -> list[Any] | None:
        """Uploads a few tiny arrays of its own on its current stream, or returns None.

        The sources may change on return. For these, planning a copy takes longer than making it.
        """
        return None

    def plain_views(self, arrays: list[Any]) -> list[View] | None:
        """The views of many arrays at once, if all are ordinary ones that are placed alike."""
        return None

    def new_on_gpu(self, models: list[View], device: int) -> tuple[list[Any], list[View]]:
        """New arrays with the types and shapes of `models`, and their views."""
        arrays = [self.new(Kind.device, each.dtype, each.shape, device) for each in models]
        return arrays, list(map(self.view_of, arrays))

    def with_class_of(self, source: Any, array: Any) -> Any:
        """A new `array`, with whatever a copy of `source` keeps besides its elements."""
        return array

    def check_write(self, array: Any) -> None:  # noqa: B027 - most have nothing to check
        """Called for each destination, before anything is changed."""

    def note_written(self, array: Any) -> None:  # noqa: B027 - most have nothing to note
        """Called for each array that a copy is about to change."""


def _refuse_kind(library: str, kind: Kind) -> ValueError:
    return ValueError(f"ferry: like={library} cannot give {kind.name} memory; leave like= out")


class _Ferry(Framework):
    def view_of(self, array: Any) -> View:
        view: View = array._view
        return view

    def new(self, kind: Kind, dtype: str, shape: Sequence[int], device: int | None) -> Array:
        return Array(View.new(kind, dtype, shape, device))

    def window_of(
        self, whole: Any, dtype: str, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Any:
        return Array(_core.retyped(whole._view, offset, dtype, shape, strides))

    def upload_plainly(self, array: Any) -> Array | None:
        view = _core.upload(array)
        return None if view is None else Array(view)

    def new_on_gpu(self, models: list[View], device: int) -> tuple[list[Any], list[View]]:
        views = _core.new_device_arrays(models, device)
        return list(map(Array, views)), views


class _Compressed(Framework):
    """Makes compressed arrays. Once made, they are ferry's arrays like any other."""

    def view_of(self, array: Any) -> View:
        return FERRY.view_of(array)

    def new(self, kind: Kind, dtype: str, shape: Sequence[int], device: int | None) -> Any:
        return CompressedArray(View.new_compressed(dtype, shape))

    def window_of(
        self, whole: Any, dtype: str, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Any:
        return CompressedArray(_core.retyped(whole._view, offset, dtype, shape, strides))


class _NumPy(Framework):
    def plain_views(self, arrays: list[Any]) -> list[View] | None:
        if set(map(type, arrays)) != {np.ndarray}:
            return None
        views = list(filter(None, map(View.of_buffer, arrays)))
        return views if len(views) == len(arrays) else None

    def view_of(self, array: Any) -> View:
        if (masked := sys.modules.get("numpy.ma")) and isinstance(array, masked.MaskedArray):
            raise TypeError("ferry: a copy would lose this array's mask; pass array.filled()")
        # Some scalars, such as dates, offer their raw bytes as a buffer, and so lose their type.
        is_scalar = isinstance(array, np.generic) and not isinstance(array, bytes)
        if not is_scalar and (view := View.of_buffer(array)):
            return view
        # Types that were added to NumPy, such as bfloat16, have no buffer.
        array = np.asarray(array)
        if is_scalar:
            array.flags.writeable = False
        name = _dtypes.name_of(array.dtype)
        read_only = not array.flags.writeable
        return View.at(array.ctypes.data, name, array.shape, array.strides, read_only, array)

    def new(self, kind: Kind, dtype: str, shape: Sequence[int], device: int | None) -> Any:
        if kind is Kind.device:
            raise _refuse_kind("numpy", kind)
        if kind is Kind.host:
            return np.empty(shape, _dtypes.in_numpy(dtype))
        return np.asarray(FERRY.new(kind, dtype, shape, device))

    def window_of(
        self, whole: Any, dtype: str, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Any:
        data = whole.reshape(-1).view(np.uint8)
        return np.ndarray(shape, _dtypes.in_numpy(dtype), data, offset, strides)


class Torch(Framework):
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._current_gpu = torch.device("cuda")
        self._own_types = {
            np.dtype(code): getattr(torch, np.dtype(code).name) for code in "?bBhilefd"
        }
        # Private, but ten times as fast as the public call, and PyTorch's compiler relies on it.
        self._raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)

    def current_device(self) -> int:
        if not self._torch.cuda.is_initialized():
            if not self._torch.cuda.is_available():
                raise ValueError(
                    "ferry: like=torch needs a PyTorch that sees a GPU; for tensors on the CPU, "
                    "use to_host(), or load(device='cpu')"
                )
            self._torch.cuda.init()
        return int(self._torch.cuda.current_device())

    def current_stream(self, device: int) -> int:
        if not self._torch.cuda.is_initialized():
            return _places.LEGACY_STREAM
        if self._raw_stream is None:
            return _places.handle_of(self._torch.cuda.current_stream(device))
        return self._raw_stream(device) or _places.LEGACY_STREAM

    def device_of(self, array: Any) -> int | None:
        if array.is_cuda:
            return int(array.get_device())
        # A non-blocking copy may still be using a pinned tensor.
        try:
            is_pinned = self._torch.cuda.is_initialized() and array.is_pinned()
        except Exception:  # Wrappers raise all kinds of errors here, and `view_of` refuses them.
            return None
        return self.current_device() if is_pinned else None

    def view_of(self, array: Any) -> View:
        return _tensors.view_of(self._torch, array)

    def new(self, kind: Kind, dtype: str, shape: Sequence[int], device: int | None) -> Any:
        own = getattr(self._torch, dtype, None)
        if own is None:
            raise TypeError(f"ferry: this PyTorch cannot hold {dtype}; leave like= out")
        if kind is Kind.managed:
            raise _refuse_kind("torch", kind)
        if kind is Kind.device:
            number = self.current_device() if device is None else device
            gpu = self._torch.device("cuda", number)
            # PyTorch takes a microsecond longer to parse a size that is passed by position.
            return self._torch.empty(size=shape, dtype=own, device=gpu)
        return self._torch.empty(shape, dtype=own, device="cpu", pin_memory=kind is Kind.pinned)

    def window_of(
        self, whole: Any, dtype: str, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Any:
        tensor = whole.new_empty(0, dtype=getattr(self._torch, dtype))
        size = tensor.element_size()
        steps = [stride // size for stride in strides]
        return tensor.set_(whole.untyped_storage(), offset // size, shape, steps)

    def plain_views(self, arrays: list[Any]) -> list[View] | None:
        return _tensors.plain_views(self._torch, arrays)

    def new_on_gpu(self, models: list[View], device: int) -> tuple[list[Any], list[View]]:
        names, shapes = [each.dtype for each in models], [each.shape for each in models]
        # This refuses a type that PyTorch lacks.
        empty = {name: self.new(Kind.device, name, (0,), device).new_empty for name in set(names)}
        tensors = [empty[name](size=shape) for name, shape in zip(names, shapes, strict=True)]
        addresses = list(map(self._torch.Tensor.data_ptr, tensors))
        return tensors, _core.dense_views(addresses, names, shapes, tensors)

    def upload_plainly(self, array: Any) -> Any:
        own = self._own_types.get(array.dtype)
        if own is None or not self._torch.cuda.is_initialized():
            return None
        tensor = self._torch.empty(size=array.shape, dtype=own, device=self._current_gpu)
        device = tensor.get_device()
        _core.upload_to(array, tensor.data_ptr(), device, self.current_stream(device))
        return tensor

    def upload_small(self, arrays: list[Any], device: int) -> list[Any] | None:
        if len(arrays) > _FEW_ARRAYS or not all(map(self._is_small_and_pageable, arrays)):
            return None
        return [each.to(device, non_blocking=True) for each in arrays]

    def _is_small_and_pageable(self, array: Any) -> bool:
        if type(array) is not self._torch.Tensor or array.layout is not self._torch.strided:
            return False
        is_plain = array.is_cpu and array.is_contiguous() and not array.requires_grad
        return bool(is_plain and array.nbytes <= _SMALL_BYTES and not array.is_pinned())

    def with_class_of(self, source: Any, array: Any) -> Any:
        if type(source) is self._torch.Tensor:
            return array
        return _tensors.with_class_of(self._torch, source, array)

    def check_write(self, array: Any) -> None:
        if array.requires_grad:
            _tensors.warn_if_autograd_misses(self._torch, array)

    def note_written(self, array: Any) -> None:
        # Autograd then refuses a backward pass through the old values, as after copy_().
        if not array.is_inference():
            self._torch.autograd.graph.increment_version(array)


class CuPy(Framework):
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def current_stream(self, device: int) -> int:
        return _places.handle_of(self._cupy.cuda.get_current_stream(device))

    def device_of(self, array: Any) -> int | None:
        return int(array.device.id) if array.device.id >= 0 else None

    def view_of(self, array: Any) -> View:
        name = _dtypes.name_of(array.dtype)
        return View.at(array.data.ptr, name, array.shape, array.strides, False, array)

    def new(self, kind: Kind, dtype: str, shape: Sequence[int], device: int | None) -> Any:
        if kind is not Kind.device:
            return NUMPY.new(kind, dtype, shape, device)
        with self._cupy.cuda.Device(device):
            return self._cupy.empty(shape, _dtypes.in_numpy(dtype))

    def window_of(
        self, whole: Any, dtype: str, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Any:
        if isinstance(whole, np.ndarray):
            return NUMPY.window_of(whole, dtype, offset, shape, strides)
        return self._cupy.ndarray(shape, _dtypes.in_numpy(dtype), whole.data + offset, strides)


FERRY: Framework = _Ferry()
COMPRESSED: Framework = _Compressed()
NUMPY: Framework = _NumPy()


@functools.cache
def _named(library: str) -> Framework | None:
    if library == "torch":
        return Torch(sys.modules[library])
    if library == "cupy":
        return CuPy(sys.modules[library])
    return {"ferry": FERRY, "numpy": NUMPY}.get(library)


_ARRAY_TYPES = {
    ("ferry", "Layout"),
    ("numpy", "ndarray"),
    ("numpy", "generic"),
    ("torch", "Tensor"),
    ("cupy", "ndarray"),
}


@functools.lru_cache(maxsize=256)
def owner_of_type(array_type: type) -> Framework | None:
    for base in array_type.__mro__:
        library = base.__module__.partition(".")[0]
        if (library, base.__name__) in _ARRAY_TYPES:
            return _named(library)
    return None


def owner_of(array: Any) -> Framework | None:
    """The framework whose array this is. Other arrays are reached through protocols."""
    array_type: type = type(array)
    return owner_of_type(array_type)


def loaded() -> list[Framework]:
    """The frameworks with streams of their own that the program has imported."""
    # Their streams and device numbers mean nothing to the host back end.
    names = [] if _core.is_simulated() else ["torch", "cupy"]
    return [for_like(module, FERRY) for name in names if (module := sys.modules.get(name))]


def is_capturing() -> bool:
    """Whether a framework is capturing a graph. CUDA can say so only of a stream that is named."""
    devices = range(_core.device_count())
    streams = {each.current_stream(device) for each in loaded() for device in devices}
    # Other threads do not have this stream as their current one.
    graphs = sys.modules.get("torch.cuda.graphs")
    if graphs is not None and graphs.graph.default_capture_stream is not None:
        streams.add(_places.handle_of(graphs.graph.default_capture_stream))
    return any(map(_core.is_capturing, streams - {_places.LEGACY_STREAM}))


_core.set_capture_probe(is_capturing)


def for_like(like: Any, default: Framework) -> Framework:
    """The framework that `like=` names, by its module."""
    if like is None:
        return default
    found = _named(like.__name__) if isinstance(like, ModuleType) else None
    if found is None:
        name = like.__name__ if isinstance(like, ModuleType) else f"a {type(like).__name__}"
        raise TypeError(
            f"ferry: like= takes the module torch, cupy or numpy, not {name}; other libraries "
            "can take ferry's own result with their from_dlpack()"
        )
    return found
