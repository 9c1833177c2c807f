"""Finds the memory behind tensors, so that it can be replaced while the tensors stay the same."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, NamedTuple

import torch

from ferry._arrays import _sharing
from ferry.torch import _absent, _compat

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


def _parts_of(wrapper: torch.Tensor) -> tuple[dict[str, torch.Tensor], Any]:
    # Some wrappers use their own methods here, which must not reach an absent one's owner.
    with _compat.without_subclasses():
        names, context = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in names}, context


def leaves_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that hold its memory: itself, or those within a wrapper."""
    if not is_wrapper(tensor):
        return [tensor]
    return [leaf for inner in _parts_of(tensor)[0].values() for leaf in leaves_of(inner)]


def with_leaves(tensor: torch.Tensor, replace: Callable[[torch.Tensor], Any]) -> torch.Tensor:
    """`replace(tensor)`, or for a wrapper a new one around its replaced leaves."""
    if not is_wrapper(tensor):
        return replace(tensor)
    parts, context = _parts_of(tensor)
    inner = {name: with_leaves(part, replace) for name, part in parts.items()}
    with _compat.without_subclasses():
        shape, strides = tensor.shape, tensor.stride()
    return _absent.own_class(tensor).__tensor_unflatten__(inner, context, shape, strides)


def update_wrappers(tensors: Iterable[torch.Tensor]) -> None:
    """Gives each wrapper among `tensors` the device that its leaves now have."""
    for tensor in filter(is_wrapper, tensors):
        update_wrappers(_parts_of(tensor)[0].values())
        with torch.inference_mode(False):
            _compat.set_data(tensor, with_leaves(tensor, lambda leaf: leaf))


def _why_unmovable(tensor: torch.Tensor) -> str | None:
    kind = type(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        return f"an {kind.__name__}; run the model once first"
    if hasattr(kind, "to_local"):
        return f"a {kind.__name__}, whose memory its own library manages; use that library's way"
    if _compat.is_transformed(tensor):
        return "wrapped by torch.func; call this outside the transform"
    if tensor.is_meta:
        return "on the meta device; fill it by ferry.torch.load_model(), or offload(weights=...)"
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


def is_movable(tensor: torch.Tensor) -> bool:
    return _why_unmovable(tensor) is None


def is_borrowed(tensor: torch.Tensor) -> bool:
    """Whether its GPU memory is another library's, which may use it without PyTorch's knowing."""
    return bool(tensor.is_cuda and not tensor.untyped_storage().resizable())


def require_movable(caller: str, named: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Raises TypeError for the first tensor whose memory cannot be replaced."""
    for name, tensor in named:
        if reason := _why_unmovable(tensor):
            raise TypeError(f"ferry.torch.{caller}: {name} is {reason}")


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    """Where in its storage a tensor's elements begin and end."""
    if tensor.numel() == 0:
        return 0, 0
    first, strides, size = tensor.storage_offset(), tensor.stride(), tensor.element_size()
    last = first + sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    return first * size, (last + 1) * size


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements, in some order of the axes, follow each other with no gap."""
    step = 1
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if extent != 1 and stride != step:
            return False
        step *= extent
    return True


class Geometry(NamedTuple):
    """Where a tensor lies in a storage. The offset and strides count elements."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor, skipped_bytes: int = 0) -> "Geometry":
        """That of `tensor`, in a copy of its storage that lacks the first `skipped_bytes`."""
        offset = tensor.storage_offset() - skipped_bytes // tensor.element_size()
        return Geometry(
            tensor.dtype, offset if tensor.numel() else 0, tensor.shape, tensor.stride()
        )

    def after(self, flat: torch.Tensor) -> "Geometry":
        """This place counted from the start of `flat`, which need not be its storage's."""
        skipped = flat.storage_offset() * flat.element_size() // self.dtype.itemsize
        return self._replace(offset=self.offset + skipped)

    def within(self, other: torch.Tensor) -> torch.Tensor:
        """A new tensor at this place in the storage of `other`."""
        # A tensor that is made in inference mode could never be trained.
        with _compat.outside_inference_mode():
            made = torch.empty(0, dtype=self.dtype, device=other.device)
            return made.set_(other.untyped_storage(), self.offset, self.shape, self.strides)

    def view_of(self, flat: torch.Tensor) -> torch.Tensor:
        """As `within`, but faster, since the result may be a view of `flat`."""
        if flat.dtype is self.dtype:
            return flat.as_strided(self.shape, self.strides, self.offset)
        return self.within(flat)

    def within_host(self, flat: Any) -> Any:
        """The same within a flat tensor or compressed array of this type."""
        if isinstance(flat, torch.Tensor):
            return self.within(flat)
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides]
        return type(flat)(flat._view.part(self.offset * size, self.shape, strides))


def flat_geometry(dtype: torch.dtype, begin: int, end: int) -> Geometry:
    """A range of bytes as one axis: of `dtype` if ferry compresses that, and otherwise of bytes."""
    if dtype not in _CODED_TYPES or (begin | end) % dtype.itemsize:
        dtype = torch.uint8
    return Geometry(dtype, begin // dtype.itemsize, ((end - begin) // dtype.itemsize,), (1,))


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    """The flat tensor of all the memory that `tensor` lies in."""
    return flat_geometry(tensor.dtype, 0, tensor.untyped_storage().nbytes()).within(tensor)


class Span:
    """A range of memory and all the tensors that overlap in it. Most hold only one.

    A copy of the range, as one *flat* tensor, keeps the tensors' strides and what they share.
    """

    def __init__(self, tensors: list[torch.Tensor], *, is_whole: bool = False) -> None:
        """With `is_whole`, the range is the tensors' whole storage."""
        ranges = [(0, tensors[0].untyped_storage().nbytes())] if is_whole else []
        begins, ends = zip(*ranges, *map(byte_range, tensors), strict=True)
        # The widest type must stay aligned in the copy.
        begin = min(begins) - min(begins) % max(each.element_size() for each in tensors)
        self._flat = flat_geometry(tensors[0].dtype, begin, max(ends))
        self.tensors = tensors
        self.geometries = [Geometry.of(each, begin) for each in tensors]
        self.device = tensors[0].device
        self.dtype = self._flat.dtype
        self.nbytes = max(ends) - begin
        self.is_whole = is_whole

    def original(self) -> torch.Tensor:
        """The flat tensor of the memory that was found. It is valid until the first `bind`."""
        return self._flat.within(self.tensors[0])

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self._flat.shape, dtype=self.dtype, device=device)

    def bind(self, flat: torch.Tensor) -> None:
        """Puts the tensors on the memory of `flat`. Views made earlier keep the old memory."""
        for tensor, geometry in zip(self.tensors, self.geometries, strict=True):
            _compat.drop_base(tensor)
            _compat.set_data(tensor, geometry.within(flat))


def _overlapping(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Splits the tensors of one storage, which for a mapped file may be a whole model's."""
    for run in _sharing.overlapping_ranges(list(map(byte_range, tensors))):
        yield [tensors[at] for at in run]


def by_storage(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The leaves of `tensors`, each once, in groups that share a storage."""
    groups: dict[int, dict[int, torch.Tensor]] = {}
    for tensor in tensors:
        for leaf in leaves_of(tensor):
            groups.setdefault(_compat.storage_id(leaf), {})[id(leaf)] = leaf
    return [list(group.values()) for group in groups.values()]


def with_bases(group: list[torch.Tensor]) -> list[torch.Tensor]:
    """Adds to the tensors of one storage those that they are views of, and so keep alive."""
    storage = _compat.storage_id(group[0])
    bases = (base for base in map(_compat.base_of, group) if base is not None)
    near = [base for base in bases if not _absent.owner_of(base)]
    near = [base for base in near if _compat.storage_id(base) == storage]
    return list({id(each): each for each in group + near}.values())


def has_unknown_users(group: list[torch.Tensor]) -> bool:
    """Whether anything but these tensors can reach their storage."""
    return _compat.other_users(group[0]) >= len(group) or is_borrowed(group[0])


def spans_of(tensors: Iterable[torch.Tensor], staying_on: torch.device | None = None) -> list[Span]:
    """The spans that hold the leaves of `tensors`, each once.

    On the device `staying_on`, a storage that others can reach is one span, so that it can go on
    being shared.
    """
    spans = []
    for group in by_storage(tensors):
        if group[0].device == staying_on:
            group = with_bases(group)
            if has_unknown_users(group):
                spans.append(Span(group, is_whole=True))
                continue
        spans += map(Span, _overlapping(group))
    return spans
