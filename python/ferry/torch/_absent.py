"""Tensors whose values are elsewhere: those of a sleeping model, and offloaded weights.

An absent tensor is the same Python object, with the same shape, type and device. Its class is
swapped for a subclass whose `__torch_function__` hands every use of its values to its *owner*.
"""

import abc
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

import torch

_OWNER: Final = "_ferry_owner"
_ATTRIBUTES_WITH_VALUES: Final = {"data", "T", "mT", "H", "mH", "real", "imag", ""}
_METHODS_WITHOUT_VALUES: Final = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "__dir__"),
    *("get_device", "is_floating_point", "is_complex", "is_signed", "is_inference"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook"),
}


class Owner(abc.ABC):
    """Holds the values of absent tensors."""

    @abc.abstractmethod
    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes a call that needs the values of an absent argument, or raises."""


def owner_of(tensor: torch.Tensor) -> Owner | None:
    return getattr(tensor, _OWNER, None)


def own_class(tensor: torch.Tensor) -> Any:
    """The class that a tensor has while it is present."""
    return type(tensor) if owner_of(tensor) is None else type(tensor).__base__


def mark_absent(tensor: torch.Tensor, owner: Owner) -> None:
    tensor.__class__ = _absent_class(own_class(tensor))
    vars(tensor)[_OWNER] = owner


def mark_present(tensor: torch.Tensor) -> None:
    tensor.__class__ = own_class(tensor)
    vars(tensor).pop(_OWNER, None)


def placeholders(tensors: Iterable[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Tensors of the same shapes and types that all repeat one element, and so take no memory."""
    with torch.inference_mode(False):
        # These bits are NaN in every float type, in case C++ code reads them behind Python's back.
        storage = torch.full((16,), 255, dtype=torch.uint8, device=device).untyped_storage()
        return [
            torch.empty(0, dtype=each.dtype, device=device).set_(
                storage, 0, each.shape, [0] * each.ndim
            )
            for each in tensors
        ]


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors among a call's arguments."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(member)


def _needs_values(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(function.__self__, "__name__", "") in _ATTRIBUTES_WITH_VALUES
    return name not in _METHODS_WITHOUT_VALUES


# Unlike torch.compiler.disable, this does not import the compiler until it is called.
@torch._disable_dynamo  # type: ignore[untyped-decorator]
def _route(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # The compiler inspects a tensor as it is in memory, and then leaves its operations to Python.
    if _needs_values(function) and torch._guards.CompileContext.try_get() is None:
        for owner in filter(None, map(owner_of, tensors_in((args, kwargs)))):
            return owner.call(function, args, kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


@functools.cache
def _absent_class(kind: Any) -> Any:
    class AbsentTensor(kind):  # type: ignore[misc]
        @classmethod
        def __torch_function__(cls, function: Any, _: Any, args: Any = (), kw: Any = None) -> Any:
            return _route(function, args, kw or {})

        # Parameter's own versions of these two would give the copy this class and this owner.
        def __deepcopy__(self, memo: Any) -> Any:
            return _route(lambda tensor: copy.deepcopy(tensor, memo), (self,), {})

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _route(lambda tensor: copy.deepcopy(tensor).__reduce_ex__(protocol), (self,), {})

        def __repr__(self) -> str:
            return f"<{kind.__name__} of {self.dtype} {tuple(self.shape)}, held by ferry.torch>"

    return AbsentTensor
