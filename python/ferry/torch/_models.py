"""What the functions of this package need to know about any model."""

import weakref
from typing import Any

import torch

from ferry.torch import _absent

Named = list[tuple[str, torch.Tensor]]

# Every module of every model that is offloaded now.
OFFLOADED: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


def weights_of(model: torch.nn.Module, *, recurse: bool = True) -> Named:
    """Its parameters and buffers, with their names."""
    return [*model.named_parameters(recurse=recurse), *model.named_buffers(recurse=recurse)]


def with_gradients(named: Named) -> Named:
    leaves = [(name, tensor) for name, tensor in named if tensor.is_leaf]
    return named + [(f"{name}.grad", each.grad) for name, each in leaves if each.grad is not None]


def require_not_offloaded(caller: str, model: torch.nn.Module) -> None:
    if any(module in OFFLOADED for module in model.modules()):
        raise ValueError(
            f"ferry.torch.{caller}: this model, or a part of it, is already offloaded; call "
            "remove() on the handle that offload() returned first"
        )


def require_ordinary(caller: str, model: Any) -> None:
    """Raises unless `model` is a module that is neither offloaded nor asleep."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"ferry.torch.{caller}: a {type(model).__name__} is no torch.nn.Module; pass a model, "
            "or each of a pipeline's models in turn"
        )
    require_not_offloaded(caller, model)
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
