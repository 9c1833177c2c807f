"""What the functions of this package need to know about any model or optimizer."""

import collections
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

import torch

from ferry.torch import _absent, _compat, _spans

Named = list[tuple[str, torch.Tensor]]
# A module, its table that has a tensor, the name there, and whether the tensor is a weight.
Slot = tuple[torch.nn.Module, dict[str, Any], str, bool]

# A smaller attribute, such as a scale or a learning rate, costs more time than its memory is worth.
SMALLEST_ATTRIBUTE_BYTES: Final = 4096
_STANDARD_ATTRIBUTES: Final = frozenset(vars(torch.nn.Module()))

# The handle of every module of every model that is offloaded now. The modules keep it alive.
OFFLOADED: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Any]]" = (
    weakref.WeakKeyDictionary()
)
# Those handles, each once.
HANDLES: "weakref.WeakSet[Any]" = weakref.WeakSet()


def all_placements() -> list[Any]:
    return [each._placement for each in HANDLES if each._placement]


def placements(modules: Iterable[torch.nn.Module]) -> list[Any]:
    """Those of the offloaded models that any of these modules belong to."""
    handles = dict.fromkeys(OFFLOADED[module]() for module in modules if module in OFFLOADED)
    return [each._placement for each in handles if each and each._placement]


def weights_of(model: torch.nn.Module, *, recurse: bool = True) -> Named:
    """Its parameters and buffers, with their names."""
    return [*model.named_parameters(recurse=recurse), *model.named_buffers(recurse=recurse)]


def own_weights(module: torch.nn.Module) -> Named:
    """Those of one module, under every name."""
    tables = vars(module)
    return [
        (name, tensor)
        for table in _compat.WEIGHT_TABLES
        for name, tensor in tables[table].items()
        if tensor is not None
    ]


def own_attributes(module: torch.nn.Module) -> Named:
    """The tensors that are plain attributes of a module, or lie in containers that are."""
    values = vars(module)
    names = sorted(values.keys() - _STANDARD_ATTRIBUTES)
    return [(name, tensor) for name in names for tensor in held_in(values[name])]


def slots_of(modules: Sequence[torch.nn.Module]) -> list[Slot]:
    """Where these modules hold tensors directly. It runs twice for each call of a block."""
    attributes: list[Any] = list(map(vars, modules))
    slots = [
        (module, table, name, True)
        for module, values in zip(modules, attributes, strict=True)
        for kind in _compat.WEIGHT_TABLES
        if (table := values[kind])
        for name in table
        if table[name] is not None
    ]
    types = set(map(type, itertools.chain.from_iterable(map(dict.values, attributes))))
    if any(issubclass(each, torch.Tensor) for each in types):
        slots += [
            (module, values, name, False)
            for module, values in zip(modules, attributes, strict=True)
            for name in values.keys() - _STANDARD_ATTRIBUTES
            if isinstance(values[name], torch.Tensor)
        ]
    return slots


def held_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in containers and optimizers, which may refer to each other."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if isinstance(value, torch.Tensor):
            yield value
        elif id(value) in seen:
            continue
        elif isinstance(value, dict | list | tuple | set | collections.deque):
            seen.add(id(value))
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, torch.optim.Optimizer):
            pending.append(vars(value))


def is_worth_taking(attribute: torch.Tensor) -> bool:
    """Whether a tensor that is no weight and no optimizer's state is treated like those."""
    # An optimizer has a scalar for each weight, and `is_movable` is slow.
    is_scalar = type(attribute) is torch.Tensor and attribute.ndim == 0
    if is_scalar or _absent.owner_of(attribute) is not None or not _spans.is_movable(attribute):
        return False
    leaves = _spans.leaves_of(attribute)
    if any(_absent.owner_of(leaf) or _spans.is_borrowed(leaf) for leaf in leaves):
        return False
    return sum(leaf.nbytes for leaf in leaves) >= SMALLEST_ATTRIBUTE_BYTES


def stand_in(module: torch.nn.Module, replacements: dict[int, torch.Tensor]) -> Any:
    """A shallow copy of a module, in which the weights with these ids are replaced."""
    copied = object.__new__(type(module))
    vars(copied).update(vars(module))
    for table in _compat.WEIGHT_TABLES:
        weights = vars(module)[table].items()
        vars(copied)[table] = {name: replacements.get(id(each), each) for name, each in weights}
    return copied


def are_plain(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether they are ordinary tensors or parameters, present or absent."""
    return all(
        _absent.own_class(each) in (torch.Tensor, torch.nn.Parameter)
        and not _compat.is_transformed(each)
        for each in tensors
    )


def gradients_of(named: Iterable[tuple[str, torch.Tensor]]) -> Named:
    leaves = [(name, tensor) for name, tensor in named if tensor.is_leaf]
    return [(f"{name}.grad", each.grad) for name, each in leaves if each.grad is not None]


def with_gradients(named: Named) -> Named:
    return named + gradients_of(named)


def require_ordinary(caller: str, model: Any) -> None:
    """Raises unless `model` is a module that is neither offloaded nor asleep."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"ferry.torch.{caller}: a {type(model).__name__} is no torch.nn.Module; pass a model, "
            "or each of a pipeline's models in turn"
        )
    if any(module in OFFLOADED for module in model.modules()):
        raise ValueError(
            f"ferry.torch.{caller}: this model, or a part of it, is already offloaded; call "
            "remove() on the handle that offload() returned first"
        )
    for name, tensor in weights_of(model):
        if _absent.owner_of(tensor) is not None:
            raise ValueError(
                f"ferry.torch.{caller}: {name} is asleep, or tied to an offloaded model; call "
                "ferry.torch.wake() or that model's remove() first"
            )


def flatten_recurrent_weights(model: torch.nn.Module) -> None:
    """Does what `.to()` does after a move, since cuDNN wants an RNN's weights in one block."""
    for module in model.modules():
        is_recurrent = isinstance(module, torch.nn.RNNBase)
        if is_recurrent and not any(map(_absent.owner_of, module.parameters())):
            module.flatten_parameters()
