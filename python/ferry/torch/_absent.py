"""Tensors whose values are elsewhere, as those of a sleeping model and offloaded weights are.

An absent tensor is the same Python object, with the same shape, strides, type and device. No use
of its values goes unseen:

- Its class is swapped for a subclass, whose `__torch_function__` hands calls to its *owner*.
- Its data is a placeholder, for which the dispatcher does the same with calls from C++.
- Asking the placeholder for its address raises.
"""

import abc
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Final

import torch

from ferry.torch import _compat

_OWNER: Final = "_ferry_owner"
_ATTRIBUTES_WITH_VALUES: Final = {"data", "T", "mT", "H", "mH", "real", "imag", ""}
_METHODS_WITHOUT_VALUES: Final = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "__dir__"),
    *("stride", "storage_offset", "is_contiguous", "get_device"),
    *("is_floating_point", "is_complex", "is_signed", "is_inference", "is_conj", "is_neg"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook"),
    # `torch.autograd`'s two functions take weights only to know which gradients are wanted.
    *("grad", "backward"),
}
NO_ADDRESS: Final = (
    "ferry.torch: this tensor's values are on the host, so it has no address. If its model is "
    "asleep, call ferry.torch.wake() first. If it is offloaded, use the weight's .data, which "
    "stays on the GPU while you hold it, unless you also hold a state_dict() of the model"
)


class Owner(abc.ABC):
    """Holds the values of absent tensors."""

    @abc.abstractmethod
    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes a call that needs the values of an absent argument, or raises."""


class _Absent:
    """The mark by which the classes of absent tensors are known."""


def owner_of(tensor: torch.Tensor) -> Owner | None:
    return vars(tensor).get(_OWNER) if isinstance(tensor, _Absent) else None


def own_class(tensor: torch.Tensor) -> Any:
    """The class that a tensor has while it is present."""
    return type(tensor).__bases__[0] if isinstance(tensor, _Absent) else type(tensor)


def set_own_class(tensor: torch.Tensor, kind: Any) -> None:
    tensor.__class__ = _absent_class(kind) if isinstance(tensor, _Absent) else kind


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Those that the program has set."""
    return {name: value for name, value in vars(tensor).items() if name != _OWNER}


def mark_absent(tensor: torch.Tensor, owner: Owner) -> None:
    vars(tensor)[_OWNER] = owner
    if not isinstance(tensor, _Absent):
        tensor.__class__ = _absent_class(own_class(tensor))


def mark_present(tensor: torch.Tensor) -> None:
    if isinstance(tensor, _Absent):
        tensor.__class__ = own_class(tensor)
    vars(tensor).pop(_OWNER, None)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors among a call's arguments or results."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(member)


def copy_to_pickle(tensor: torch.Tensor) -> torch.Tensor:
    """What `pickle` stores for an absent tensor. Its owner may substitute a copy on the CPU."""
    return copy.deepcopy(tensor)


def array_to_save(tensor: torch.Tensor) -> Any:
    """A snapshot for `ferry.save`. Its owner may substitute the compressed copy that it holds."""
    return tensor.detach().to("cpu", copy=True)


def _first_owner(args: Any, kwargs: dict[str, Any]) -> Owner | None:
    return next(filter(None, map(owner_of, tensors_in((args, kwargs)))), None)


def needs_values(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        name = getattr(function.__self__, "__name__", "")
        is_needed = name in _ATTRIBUTES_WITH_VALUES
    else:
        is_needed = name not in _METHODS_WITHOUT_VALUES
    if name in ("const_data_ptr", "__cuda_array_interface__"):
        # Nothing would keep the memory there while the address is in use.
        raise RuntimeError(NO_ADDRESS)
    # Only some versions offer collectives here, so they are all left to the dispatcher.
    return is_needed and getattr(function, "__module__", "") != "torch.distributed.distributed_c10d"


@_compat.outside_compiler
def _route(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # The compiler inspects a tensor as it is in memory, and then leaves its operations to Python.
    if not _compat.is_compiler_inspecting() and needs_values(function):
        owner = _first_owner(args, kwargs)
        if owner is not None:
            return owner.call(function, args, kwargs)
    with _compat.without_subclasses():
        return function(*args, **kwargs)


def _route_operator(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    owner = _first_owner(args, kwargs)
    # `other.data = weight` would give `other` the placeholder, which nobody would replace.
    if owner is None or operator is _compat.ASSIGNMENT_CHECK:
        raise RuntimeError(NO_ADDRESS)
    return owner.call(operator, args, kwargs)


_compat.intercept_placeholders(_route_operator)


@functools.cache
def _absent_class(kind: Any) -> Any:
    class AbsentTensor(kind, _Absent):  # type: ignore[misc]
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            # Libraries make a weight's replacement by `type(weight)(values)`.
            return kind(*args, **kwargs)

        @classmethod
        def __torch_function__(cls, function: Any, _: Any, args: Any = (), kw: Any = None) -> Any:
            return _route(function, args, kw or {})

        # Parameter's own versions of these two would give the copy this class and this owner.
        def __deepcopy__(self, memo: Any) -> Any:
            return _route(lambda tensor: copy.deepcopy(tensor, memo), (self,), {})

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _route(copy_to_pickle, (self,), {}).__reduce_ex__(protocol)

        def _ferry_array_to_save(self) -> Any:
            return _route(array_to_save, (self,), {})

        def __repr__(self) -> str:
            return f"<{kind.__name__} of {self.dtype} {tuple(self.shape)}, held by ferry.torch>"

    return AbsentTensor


_compat.allow_in_lists(_absent_class(torch.Tensor))
_compat.allow_in_lists(_absent_class(torch.nn.Parameter))
