"""Copies into new arrays, and into existing ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferry import _core, _dtypes, _frameworks, _nest, _places, _views
from ferry._core import Call, Kind, View
from ferry._frameworks import Framework


class Transfer:
    """A copy in flight, from `copy_async`. It keeps its arrays alive, and waits when deleted."""

    __slots__ = ("_pending",)

    def __init__(self, pending: _core.PendingCopy) -> None:
        """Not for users: `copy_async` makes these."""
        self._pending = pending

    def done(self) -> bool:
        """Whether the copy has ended."""
        return self._pending.done()

    def wait(self) -> None:
        """Waits until the copy has ended."""
        self._pending.wait()


def new_for(call: Call, maker: Framework, kind: Kind, dtype: str, shape: Sequence[int]) -> Any:
    """A new array and its view, for `call` to fill."""
    array = maker.new(kind, dtype, shape, call.device)
    view = _views.view_of(array, call)
    if kind is Kind.host:
        view.request_huge_pages()
    return array, view


def copy_to_new(
    source: Any,
    kind: Kind,
    maker: Framework,
    *,
    device: int | None,
    stream: Any,
    dtype: Any,
    progress: Callable[[int, int], object] | None = None,
    follow_borrowers: bool = False,
) -> Any:
    """Copies an array, or all those in a structure, into new memory as one batch."""
    wanted = None if dtype is None else _dtypes.name_of(dtype)
    nested = _nest.is_nest(source)
    arrays = list(filter(_views.is_sent, _nest.leaves(source))) if nested else [source]
    call = _views.begin_call(arrays, stream, device, maker if kind is Kind.device else None)
    call.stream_named &= not follow_borrowers
    views = [_views.view_of(array, call) for array in arrays]
    names = [_dtypes.converted(view.dtype, wanted, one_of_many=nested) for view in views]
    results, pairs = [], []
    for view, name in zip(views, names, strict=True):
        result, destination = new_for(call, maker, kind, name, view.shape)
        results.append(result)
        pairs.append((view, destination))
    call.copy(pairs, progress=progress)
    if not nested:
        return results[0]
    made = iter(results)
    return _nest.rebuild(source, lambda leaf: next(made) if _views.is_sent(leaf) else leaf)


def _refuse_plain_numbers(x: Any) -> None:
    """`[1.0, 2.0]` is surely meant as an array, and would otherwise come back as it was."""
    if isinstance(x, list | tuple):
        kinds = {isinstance(leaf, int | float | complex) for leaf in _nest.leaves(x)}
        if kinds == {True}:
            raise TypeError("ferry: this holds numbers and no array; make one with numpy.asarray()")


def to_device(
    x: Any, *, device: Any = None, stream: Any = None, dtype: Any = None, like: Any = None
) -> Any:
    """Copies an array to a GPU, into a new row-major one. The copy is complete on return.

    Args:
        x: An array in any memory and with any strides, or lists, tuples, dicts and dataclasses of
            them. These go as one batch, and keep their structure, text and other values.
        device: A GPU's number, "cuda:1", or a framework's device. By default the current one.
        stream: The stream whose earlier work comes first. By default the current one of the
            framework in use.
        dtype: The float type that floats become on the way.
        like: `torch` or `cupy`, to get that framework's arrays, from its own memory pool.
            Otherwise they are `ferry.Array`s.

    Raises:
        TypeError: For a type that cannot be copied or converted.
        MemoryError: If the GPU is full.
    """
    maker = _frameworks.for_like(like, _frameworks.FERRY)
    plain = device is None and stream is None and dtype is None and type(x) is np.ndarray
    if plain and (made := maker.upload_plainly(x)) is not None:
        return made
    _refuse_plain_numbers(x)
    number = _places.gpu_of(device)
    return copy_to_new(x, Kind.device, maker, device=number, stream=stream, dtype=dtype)


def to_host(x: Any, *, stream: Any = None, dtype: Any = None, like: Any = None) -> Any:
    """Copies an array to the host, into a new row-major one. The copy is complete on return.

    It takes the arguments of `to_device`, and gives NumPy arrays, or tensors with `like=torch`.

    Raises:
        TypeError: For a type that NumPy cannot hold, such as bfloat16.
    """
    _refuse_plain_numbers(x)
    maker = _frameworks.for_like(like, _frameworks.NUMPY)
    return copy_to_new(x, Kind.host, maker, device=None, stream=stream, dtype=dtype)


def _positions(index: Any, name: str, stream: Any) -> list[int] | None:
    if index is None:
        return None
    if _views.is_array(index) and not isinstance(index, np.ndarray):
        index = to_host(index, stream=stream)
    positions = np.asarray(index)
    if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise TypeError(
            f"ferry.copy: {name} must be one axis of integers, not {positions.dtype} of shape "
            f"{positions.shape}; turn a mask into positions with nonzero()"
        )
    if positions.size and positions.max() >= 2**63:
        raise ValueError(f"ferry.copy: {name} {positions.max()} is out of range")
    return [int(position) for position in positions.tolist()]


def _chosen_shape(view: View, index: list[int] | None) -> tuple[int, ...]:
    if index is None:
        return view.shape
    if not view.shape:
        raise ValueError("ferry.copy: an array of no axes cannot be indexed; leave the index out")
    return (len(index), *view.shape[1:])


def _prepare(
    src: Any, dst: Any, stream: Any, dtype: Any, src_index: Any, dst_index: Any
) -> tuple[Call, list[tuple[View, View]], list[int] | None, list[int] | None]:
    wanted = None if dtype is None else _dtypes.name_of(dtype)
    reads = _positions(src_index, "src_index", stream)
    writes = _positions(dst_index, "dst_index", stream)
    arrays = [
        (source, target, where)
        for source, target, where in _nest.paired(src, dst)
        if not where or _views.is_sent(source) or _views.is_sent(target)
    ]
    if not arrays and any(True for _ in _nest.leaves(src)):
        raise TypeError("ferry.copy: neither side holds an array; make some with numpy.asarray()")
    call = _views.begin_call([pair[side] for side in (1, 0) for pair in arrays], stream)
    pairs = []
    for source, target, where in arrays:
        read, written = _views.view_of(source, call), _views.destination_view(target, call)
        shapes = _chosen_shape(read, reads), _chosen_shape(written, writes)
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"ferry.copy: src{where} has shape {shapes[0]} and dst{where} has {shapes[1]}; "
                "they must match, so slice one, or reshape it in its own library"
            )
        arriving = _dtypes.converted(read.dtype, wanted, one_of_many=bool(where))
        if arriving != written.dtype:
            convertible = {read.dtype, written.dtype} <= _dtypes.CONVERTIBLE
            advice = f"pass dtype='{written.dtype}' to convert" if convertible else "convert one"
            raise TypeError(
                f"ferry.copy: src{where} gives dtype {arriving} and dst{where} has "
                f"{written.dtype}; {advice}"
            )
        pairs.append((read, written))
    for _, target, _ in arrays:
        if owner := _frameworks.owner_of(target):
            owner.note_written(target)
    return call, pairs, reads, writes


def copy(
    src: Any,
    dst: Any,
    *,
    stream: Any = None,
    dtype: Any = None,
    src_index: Any = None,
    dst_index: Any = None,
) -> None:
    """Copies `src` into `dst`, each in any memory and with any strides. It is complete on return.

    Args:
        src: An array, part of a file from `open`, or lists, tuples and dicts of them.
        dst: Arrays of the same structure, shapes and types.
        stream: As for `to_device`.
        dtype: The float type of `dst`, which allows the floats of `src` to be converted to it.
        src_index: The positions on the first axis of each source to read, counted from 0.
        dst_index: Those of each destination to write, each at most once.

    Raises:
        TypeError, ValueError: If types or shapes differ, or `dst` is read-only or overlaps itself
            or `src`. Nothing is written.
    """
    call, pairs, reads, writes = _prepare(src, dst, stream, dtype, src_index, dst_index)
    call.copy(pairs, reads, writes)


def copy_async(
    src: Any,
    dst: Any,
    *,
    stream: Any = None,
    dtype: Any = None,
    src_index: Any = None,
    dst_index: Any = None,
) -> Transfer:
    """Starts a `copy`, whose result later work on the stream sees.

    Leave both sides' host memory alone until the transfer is done. A dense copy between pinned
    and GPU memory returns at once. One that needs the CPU holds the calling thread, but not the
    GIL.
    """
    call, pairs, reads, writes = _prepare(src, dst, stream, dtype, src_index, dst_index)
    return Transfer(call.copy_async(pairs, reads, writes))
