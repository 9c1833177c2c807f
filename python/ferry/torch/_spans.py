"""Finds the memory behind tensors, so that it can be replaced while the tensors stay the same."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, NamedTuple

import torch

from ferry.torch import _absent

# The types that ferry compresses. Any other is copied as bytes.
_CODED_TYPES: Final = {
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
}


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass, such as a quantised one, that lists the tensors within it."""
    return hasattr(type(tensor), "__tensor_flatten__")


def leaves_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that hold its memory: itself, or those within a wrapper."""
    if not is_wrapper(tensor):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    return [leaf for name in names for leaf in leaves_of(getattr(tensor, name))]


def with_leaves(tensor: torch.Tensor, replace: Callable[[torch.Tensor], Any]) -> torch.Tensor:
    """`replace(tensor)`, or for a wrapper a new one around its replaced leaves."""
    if not is_wrapper(tensor):
        return replace(tensor)
    names, context = tensor.__tensor_flatten__()
    inner = {name: with_leaves(getattr(tensor, name), replace) for name in names}
    with torch._C.DisableTorchFunctionSubclass():
        shape, strides = tensor.shape, tensor.stride()
    return _absent.own_class(tensor).__tensor_unflatten__(inner, context, shape, strides)


def set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Gives `tensor` the memory, strides and device of `value`, which is no inference tensor."""
    with torch._C.DisableTorchFunctionSubclass():
        # A gradient must keep its identity, since its parameter refers to it from C++.
        is_plain_view = tensor._is_view() and not tensor.requires_grad and tensor._use_count() == 1
        if not (tensor.is_inference() or is_plain_view):
            tensor.data = value
            return
        # Assigning would leave a view holding its base's memory, and a tensor from inference mode
        # without a count of its writes. Both become ordinary tensors.
        with torch.inference_mode(False):
            torch._C._swap_tensor_impl(tensor, value.detach().requires_grad_(tensor.requires_grad))


def update_wrappers(tensors: Iterable[torch.Tensor]) -> None:
    """Gives each wrapper among `tensors` the device that its leaves now have."""
    for tensor in filter(is_wrapper, tensors):
        names, _ = tensor.__tensor_flatten__()
        update_wrappers(getattr(tensor, name) for name in names)
        with torch.inference_mode(False):
            set_data(tensor, with_leaves(tensor, lambda leaf: leaf))


def _why_unmovable(tensor: torch.Tensor) -> str | None:
    kind = type(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        return f"an {kind.__name__}; run the model once first"
    if hasattr(kind, "to_local"):
        return f"a {kind.__name__}, whose memory its own library manages; use that library's way"
    if tensor.is_meta:
        return "on the meta device; fill the model with ferry.torch.load_model() first"
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return "sparse, nested or of a quantized dtype; use a dense tensor"
    if is_wrapper(tensor):
        return next(filter(None, map(_why_unmovable, leaves_of(tensor))), None)
    if kind.to is not torch.Tensor.to or kind.__torch_dispatch__ != torch.Tensor.__torch_dispatch__:
        return (
            f"a {kind.__name__}, which may hold memory that ferry cannot find; use a class with "
            "__tensor_flatten__, or the model's own .to()"
        )
    if not (tensor.is_cuda or tensor.is_cpu):
        return f"on {tensor.device}; bring the model to the CPU first"
    if tensor.is_conj() or tensor.is_neg():
        return "a lazy conjugate or negation; call resolve_conj().resolve_neg() on it"
    if byte_range(tensor)[1] > tensor.untyped_storage().nbytes():
        return "without its memory, as when FSDP has freed it; gather it first"
    return None


def require_movable(caller: str, named: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Raises TypeError for the first tensor whose memory cannot be replaced."""
    for name, tensor in named:
        if reason := _why_unmovable(tensor):
            raise TypeError(f"ferry.torch.{caller}: {name} is {reason}")


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    """Where in its storage a tensor's elements begin and end."""
    if tensor.numel() == 0:
        return 0, 0
    first = tensor.storage_offset()
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return first * tensor.element_size(), (last + 1) * tensor.element_size()


class Window(NamedTuple):
    """Where a tensor lies in a storage. The offset and strides count elements."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor, skipped_bytes: int = 0) -> "Window":
        """That of `tensor`, in a copy of its storage that lacks the first `skipped_bytes`."""
        offset = (byte_range(tensor)[0] - skipped_bytes) // tensor.element_size()
        return Window(tensor.dtype, offset, tensor.shape, tensor.stride())

    def within(self, other: torch.Tensor) -> torch.Tensor:
        """A new tensor at this place in the storage of `other`."""
        made = torch.empty(0, dtype=self.dtype, device=other.device)
        return made.set_(other.untyped_storage(), self.offset, self.shape, self.strides)


def flat_window(dtype: torch.dtype, begin: int, end: int) -> Window:
    """A range of bytes as one axis: of `dtype` if ferry compresses that, and otherwise of bytes."""
    if dtype not in _CODED_TYPES or (begin | end) % dtype.itemsize:
        dtype = torch.uint8
    return Window(dtype, begin // dtype.itemsize, ((end - begin) // dtype.itemsize,), (1,))


class Span:
    """A range of memory and all the tensors that overlap in it. Most hold only one.

    A copy of the range, as one *flat* tensor, keeps the tensors' strides and what they share.
    """

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        begins, ends = zip(*map(byte_range, tensors), strict=True)
        # The widest type must stay aligned in the copy.
        begin = min(begins) - min(begins) % max(each.element_size() for each in tensors)
        self._flat = flat_window(tensors[0].dtype, begin, max(ends))
        self.tensors = tensors
        self.windows = [Window.of(each, begin) for each in tensors]
        self.device = tensors[0].device
        self.dtype = self._flat.dtype
        self.nbytes = max(ends) - begin

    def original(self) -> torch.Tensor:
        """The flat tensor of the memory that was found. It is valid until the first `bind`."""
        return self._flat.within(self.tensors[0])

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self._flat.shape, dtype=self.dtype, device=device)

    def bind(self, flat: torch.Tensor) -> None:
        """Puts the tensors on the memory of `flat`. Views made earlier keep the old memory."""
        with torch.inference_mode(False):
            for tensor, window in zip(self.tensors, self.windows, strict=True):
                set_data(tensor, window.within(flat))


def _overlapping(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Splits the tensors of one storage, which for a mapped file may be a whole model's."""
    run: list[torch.Tensor] = []
    reach = 0
    for tensor in sorted(tensors, key=byte_range):
        begin, end = byte_range(tensor)
        if run and begin >= reach:
            yield run
            run = []
        run.append(tensor)
        reach = max(reach, end)
    yield run


def spans_of(tensors: Iterable[torch.Tensor]) -> list[Span]:
    """The spans that hold the leaves of `tensors`, each once."""
    leaves = {id(leaf): leaf for tensor in tensors for leaf in leaves_of(tensor)}
    by_storage: dict[int, list[torch.Tensor]] = {}
    for leaf in leaves.values():
        by_storage.setdefault(leaf.untyped_storage()._cdata, []).append(leaf)
    return [Span(run) for shared in by_storage.values() for run in _overlapping(shared)]
