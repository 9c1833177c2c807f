"""Divides a model into blocks: the modules whose weights are uploaded as a whole."""

import collections
from collections.abc import Iterator
from typing import Final, NamedTuple

import torch

from ferry.torch import _models, _spans
from ferry.torch._spans import Span

_LISTS: Final = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
# These take a fused path, which rounds differently, only if all their weights are present.
_FUSED: Final = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)


class Block(NamedTuple):
    """A module, and the weights to have ready when it runs."""

    name: str
    module: torch.nn.Module
    tensors: list[torch.Tensor]


class Layout(NamedTuple):
    """A model's blocks, and its memory in groups that the same blocks use.

    Attributes:
        blocks: In the order in which the model defines them.
        groups: In the order of their first blocks. Tied weights form groups of their own.
        needs: For each block, the numbers of its groups.
    """

    blocks: list[Block]
    groups: list[list[Span]]
    needs: list[list[int]]


def _runs(module: torch.nn.Module) -> bool:
    """Whether it has a `forward`. That of `torch.compile`'s wrapper is not in its class."""
    return "forward" in vars(module) or type(module).forward is not torch.nn.Module.forward


def _is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def _is_stack(module: torch.nn.Module) -> bool:
    """Whether it lists several blocks of one class, such as a model's layers or experts."""
    if not isinstance(module, _LISTS):
        return False
    nested = [type(each) for each in module.children() if next(each.children(), None) is not None]
    return max(collections.Counter(nested).values(), default=0) > 1


def _stays_whole(module: torch.nn.Module, tensors: list[torch.Tensor], budget: int) -> bool:
    if not _runs(module):
        return False
    nbytes = sum(leaf.nbytes for tensor in tensors for leaf in _spans.leaves_of(tensor))
    if isinstance(module, _FUSED) or _is_compiled(module):
        return bool(nbytes <= budget)
    # Large blocks take few calls and compile as one graph, but two must fit for copies to overlap.
    return 2 * nbytes <= budget and not any(map(_is_stack, module.modules()))


def _blocks_in(module: torch.nn.Module, name: str, budget: int) -> Iterator[Block]:
    tensors = [tensor for _, tensor in _models.weights_of(module)]
    if not tensors:
        return
    if _stays_whole(module, tensors, budget):
        yield Block(name, module, tensors)
        return
    own = [tensor for _, tensor in _models.weights_of(module, recurse=False)]
    if isinstance(module, torch.nn.TransformerEncoder) and module.layers:
        # It chooses the fused path for a padded batch by looking at its first layer's weights.
        first = [tensor for _, tensor in _models.weights_of(module.layers[0])]
        own += first if _stays_whole(module.layers[0], first, budget) else []
    if not _runs(module):
        # The members of a ParameterList are read one at a time.
        yield from (Block(name, module, [tensor]) for tensor in own)
    elif own:
        yield Block(name, module, own)
    for key, child in module.named_children():
        yield from _blocks_in(child, f"{name}.{key}", budget)


def layout_of(model: torch.nn.Module, budget: int) -> Layout:
    blocks = list(_blocks_in(model, "model", budget))
    users = collections.defaultdict(set)
    for number, block in enumerate(blocks):
        for tensor in block.tensors:
            for leaf in _spans.leaves_of(tensor):
                users[id(leaf)].add(number)
    groups = collections.defaultdict(list)
    for span in _spans.spans_of(tensor for block in blocks for tensor in block.tensors):
        numbers = {number for tensor in span.tensors for number in users[id(tensor)]}
        groups[tuple(sorted(numbers))].append(span)
    order = sorted(groups)
    needs: list[list[int]] = [[] for _ in blocks]
    for group, users_of_group in enumerate(order):
        for number in users_of_group:
            needs[number].append(group)
    return Layout(blocks, [groups[each] for each in order], needs)
