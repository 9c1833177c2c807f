"""Runs an embedding or a fused table of experts with only the rows that a call uses.

The module's own `forward` runs on a copy of the module whose tables have just those rows, with the
indices renumbered. Each row goes through the same arithmetic, so the output has the same bits.
"""

from collections.abc import Callable
from typing import Any, Final

import torch

from ferry.torch import _compat, _models, _store
from ferry.torch._operations import OperationStreamer

# Choosing rows waits for the GPU, which takes about as long as uploading this much.
_SMALLEST_TABLE_BYTES: Final = 16 << 20
# Past this share of the rows, the whole table is uploaded ahead of its use instead.
_LARGEST_SHARE: Final = 0.5
# transformers' kernels that read only the chosen experts. Some models' own loops read them all.
_SPARSE_EXPERT_KERNELS: Final = ("batched_mm", "grouped_mm")


def _is_embedding(module: torch.nn.Module) -> bool:
    # With `max_norm`, a lookup writes the table.
    return type(module).forward is torch.nn.Embedding.forward and module.max_norm is None


def is_experts(module: torch.nn.Module) -> bool:
    """Whether transformers' `use_experts_implementation` made it, and its weights are tables."""
    attributes = vars(module)
    if not {"config", "has_gate", "is_transposed", "num_experts"} <= attributes.keys():
        return False
    if attributes.get("has_post_expert_norm") or attributes.get("_is_expert_parallel"):
        return False
    own = _models.own_weights(module)
    are_tables = all(tensor.shape[:1] == (module.num_experts,) for _, tensor in own)
    return are_tables and len(own) == len(_models.weights_of(module))


def uses_rows(module: torch.nn.Module) -> bool:
    """Whether ferry is sure which rows of a module's weights a call reads, and they are large."""
    if not (_is_embedding(module) or is_experts(module)):
        return False
    return sum(each.nbytes for _, each in _models.own_weights(module)) >= _SMALLEST_TABLE_BYTES


def _gather(
    streamer: OperationStreamer,
    module: torch.nn.Module,
    tables: list[torch.Tensor],
    rows: list[int],
) -> list[torch.Tensor] | None:
    """New tensors with some rows of each table. None if a table must be uploaded whole."""
    streamer.require_usable()
    absent = [table for table in tables if _store.entries_of([table])]
    sources = [streamer.array_of(table) if table.is_contiguous() else None for table in absent]
    if any(source is None for source in sources):
        return None
    # The next pass is expected to need no whole table here either.
    streamer.note_use(id(module), [])
    streamer.reserve(sum(table.nbytes // len(table) for table in tables) * len(rows))
    targets = {
        id(table): torch.empty(
            (len(rows), *table.shape[1:]), dtype=table.dtype, device=table.device
        )
        for table in absent
    }
    entries = _store.entries_of(absent)
    origins = None if any(each.is_exported() for each in entries) else [e.host for e in entries]
    uploaded = streamer.rows.fill(id(module), origins, sources, rows, list(targets.values()))
    streamer.bytes_this_pass += uploaded
    return [targets[id(table)] if id(table) in targets else table[rows] for table in tables]


@_compat.on_bare_tensors
def prepare(
    streamer: OperationStreamer,
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Callable[[], Any] | None:
    """The call of `forward` on the used rows, or None if it should have the whole tables."""
    tables = [tensor for _, tensor in _models.own_weights(module)]
    # The graph would keep the experts' rows on the GPU, and give the tables no gradient.
    if torch.is_grad_enabled() and (is_experts(module) or any(t.requires_grad for t in tables)):
        return None
    if _is_embedding(module):
        position, name, count = 0, "input", "num_embeddings"
    elif vars(module.config).get("_experts_implementation_internal") in _SPARSE_EXPERT_KERNELS:
        position, name, count = 1, "top_k_index", "num_experts"
    else:
        return None
    index: Any = args[position] if position < len(args) else kwargs.get(name)
    if type(index) is not torch.Tensor or index.dtype not in (torch.int32, torch.int64):
        return None
    rows = len(tables[0])
    if index.device != streamer.device or not 0 < index.numel() <= 8 * rows:
        return None
    if not _store.entries_of(tables) or not _models.are_plain([index, *tables]):
        return None
    used, renumbered = torch.unique(index.cpu(), return_inverse=True)
    if used[0] < 0 or used[-1] >= rows or len(used) > _LARGEST_SHARE * rows:
        return None
    parts = _gather(streamer, module, tables, used.tolist())
    if parts is None:
        return None
    copied = _models.stand_in(module, dict(zip(map(id, tables), parts, strict=True)))
    # The padding row matters only to gradients.
    vars(copied).update({count: len(used), "padding_idx": None})
    index = renumbered.to(index.device, index.dtype)
    if position < len(args):
        args = (*args[:position], index, *args[position + 1 :])
    else:
        kwargs = kwargs | {name: index}
    return lambda: type(module).forward(copied, *args, **kwargs)
