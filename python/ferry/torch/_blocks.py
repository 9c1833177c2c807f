"""Divides a model into blocks: the modules whose weights are uploaded as a whole."""

import collections
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

import torch

from ferry.torch import _absent, _compat, _models, _rows, _spans
from ferry.torch._spans import Span

_LISTS: Final = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
# These take a fused path, which rounds differently, only if all their weights are present.
_FUSED: Final = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)

Held = dict[torch.nn.Module, _models.Named]


class Block(NamedTuple):
    """A module, the modules whose tensors to have ready when it runs, and those tensors."""

    name: str
    module: torch.nn.Module
    holders: list[torch.nn.Module]
    tensors: list[torch.Tensor]


class Division(NamedTuple):
    """A model's blocks, and its memory in groups that the same blocks use.

    Attributes:
        blocks: In the order in which the model defines them.
        groups: In the order of their first blocks. Tied weights form groups of their own.
        needs: For each block, the numbers of its groups.
        adapters: The few trainable weights of a frozen model. They are in no group, and stay on the
            GPU, where any optimizer and DistributedDataParallel can work with them.
    """

    blocks: list[Block]
    groups: list[list[Span]]
    needs: list[list[int]]
    adapters: list[Span]


def _runs(module: torch.nn.Module) -> bool:
    """Whether it has a `forward`. That of `torch.compile`'s wrapper is not in its class."""
    return "forward" in vars(module) or type(module).forward is not torch.nn.Module.forward


def _is_stack(module: torch.nn.Module) -> bool:
    """Whether it lists several blocks of one class, such as a model's layers or experts."""
    if not isinstance(module, _LISTS):
        return False
    nested = [type(each) for each in module.children() if next(each.children(), None) is not None]
    return max(collections.Counter(nested).values(), default=0) > 1


def layers_among(modules: Iterable[torch.nn.Module]) -> set[torch.nn.Module]:
    """Those that lie in a stack, and that gradient checkpointing usually takes one at a time."""
    return {layer for stack in filter(_is_stack, modules) for layer in stack.children()}


def _stays_whole(module: torch.nn.Module, tensors: list[torch.Tensor], budget: int) -> bool:
    if not _runs(module):
        return False
    nbytes = sum(leaf.nbytes for tensor in tensors for leaf in _spans.leaves_of(tensor))
    if isinstance(module, _FUSED) or _compat.is_compiled(module):
        return bool(nbytes <= budget)
    if any(map(_rows.uses_rows, list(module.modules())[1:])):
        return False
    # Large blocks take few calls and compile as one graph, but two must fit for copies to overlap.
    return 2 * nbytes <= budget and not any(map(_is_stack, module.modules()))


def _tensors_in(modules: Iterable[torch.nn.Module], held: Held) -> list[torch.Tensor]:
    return list({id(each): each for module in modules for _, each in held[module]}.values())


def _blocks_in(module: torch.nn.Module, name: str, held: Held, budget: int) -> Iterator[Block]:
    modules = list(module.modules())
    tensors = _tensors_in(modules, held)
    if not tensors:
        return
    if _stays_whole(module, tensors, budget):
        yield Block(name, module, modules, tensors)
        return
    modules = [module]
    if isinstance(module, torch.nn.TransformerEncoder) and module.layers:
        # It chooses the fused path for a padded batch by looking at its first layer's weights.
        first = list(module.layers[0].modules())
        modules += first if _stays_whole(first[0], _tensors_in(first, held), budget) else []
    own = _tensors_in(modules, held)
    if not _runs(module):
        # The members of a ParameterList are read one at a time.
        yield from (Block(name, module, [], [tensor]) for tensor in own)
    elif own:
        yield Block(name, module, modules, own)
    for key, child in module.named_children():
        yield from _blocks_in(child, f"{name}.{key}", held, budget)


def held_by(model: torch.nn.Module, device: torch.device) -> Held:
    """The tensors that the budget covers: weights, and the attributes that go with them."""
    held = {module: _models.own_weights(module) for module in model.modules()}
    groups = _spans.by_storage(tensor for named in held.values() for _, tensor in named)
    storages = {_compat.storage_id(group[0]) for group in groups}
    for module, named in held.items():
        names = {name for name, _ in named}
        for name, tensor in _models.own_attributes(module):
            if _absent.owner_of(tensor) is not None or not _spans.is_movable(tensor):
                continue
            # Pruning and the older weight_norm compute it from these, wherever those are.
            is_computed = f"{name}_orig" in names or f"{name}_v" in names
            if _compat.storage_id(tensor) in storages or (
                (tensor.device == device or is_computed) and _models.is_worth_taking(tensor)
            ):
                named.append((name, tensor))
    return held


def _adapters_among(spans: list[Span], held: Held, budget: int) -> list[Span]:
    trainable = [span for span in spans if any(each.requires_grad for each in span.tensors)]
    largest = max((sum(each.nbytes for _, each in named) for named in held.values()), default=0)
    are_few = sum(span.nbytes for span in trainable) <= min(budget // 4, budget - largest)
    return trainable if are_few else []


def divide(model: torch.nn.Module, held: Held, device: torch.device, budget: int) -> Division:
    blocks = list(_blocks_in(model, "model", held, budget))
    users = collections.defaultdict(set)
    for number, block in enumerate(blocks):
        for tensor in block.tensors:
            for leaf in _spans.leaves_of(tensor):
                users[id(leaf)].add(number)
    groups = collections.defaultdict(list)
    spans = _spans.spans_of((each for block in blocks for each in block.tensors), device)
    adapters = dict.fromkeys(_adapters_among(spans, held, budget))
    for span in (span for span in spans if span not in adapters):
        numbers = {number for tensor in span.tensors for number in users[id(tensor)]}
        groups[tuple(sorted(numbers))].append(span)
    order = sorted(groups)
    needs: list[list[int]] = [[] for _ in blocks]
    for group, users_of_group in enumerate(order):
        for number in users_of_group:
            needs[number].append(group)
    return Division(blocks, [groups[each] for each in order], needs, list(adapters))
