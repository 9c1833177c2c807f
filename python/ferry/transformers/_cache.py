"""A cache of keys and values that lies compressed on the host."""

from typing import Any, Final, NamedTuple

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

import ferry
from ferry.torch import _devices

# The newest tokens stay on the GPU until there are this many, since a compressed array cannot grow.
_CHUNK_TOKENS: Final = 256


class _Chunk(NamedTuple):
    """The keys and values of some tokens, written once.

    Attributes:
        tokens: How many of them still count, after a crop.
        rows: For each sequence of the batch, its row in the arrays. None if that is its own.
    """

    keys: ferry.CompressedArray
    values: ferry.CompressedArray
    tokens: int
    rows: torch.Tensor | None = None


class _Layer(DynamicLayer):  # type: ignore[misc]
    """The chunks of one layer on the host, and its newest tokens on the GPU."""

    def __init__(self) -> None:
        self._chunks: list[_Chunk] = []
        self._newest: list[torch.Tensor] = []
        self._upload: _devices.Upload | None = None
        self._downloads: list[_devices.Download] = []
        self.is_initialized = False

    def lazy_initialization(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any
    ) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device
        self._newest = [each[..., :0, :].clone() for each in (key_states, value_states)]
        self.is_initialized = True

    def prefetch(self) -> None:
        if self._chunks and self._upload is None:
            arrays = [array for chunk in self._chunks for array in (chunk.keys, chunk.values)]
            self._upload = _devices.Upload(arrays, self.device)

    def offload(self) -> None:
        """Frees the GPU memory of the chunks that were on their way down."""
        while self._downloads:
            self._downloads[-1].wait()
            self._downloads.pop()

    def _whole(self, newest: list[torch.Tensor]) -> list[torch.Tensor]:
        self.prefetch()
        upload, self._upload = self._upload, None
        if upload is None:
            return newest
        whole = []
        for side, last in enumerate(newest):
            parts = []
            for number, chunk in enumerate(self._chunks):
                part = upload.take(2 * number + side)[..., : chunk.tokens, :]
                parts.append(part if chunk.rows is None else part[chunk.rows])
            whole.append(torch.cat([*parts, last], dim=-2))
        return whole

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> Any:
        if key_states.requires_grad or value_states.requires_grad:
            raise RuntimeError(
                "ferry.transformers.OffloadedCache: no gradient can pass through this cache; run "
                "the model under torch.no_grad(), or use transformers' DynamicCache"
            )
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        pairs = zip(self._newest, (key_states, value_states), strict=True)
        newest = [torch.cat(pair, dim=-2) for pair in pairs]
        keys, values = self._whole(newest)
        if (tokens := newest[0].shape[-2]) >= _CHUNK_TOKENS:
            download = _devices.Download(newest, _devices.current_stream(self.device))
            self._downloads.append(download)
            self._chunks.append(_Chunk(download.arrays[0], download.arrays[1], tokens))
            newest = [each[..., :0, :].clone() for each in newest]
        self._newest = newest
        return keys, values

    @property
    def keys(self) -> torch.Tensor | None:
        return self._whole(self._newest)[0] if self.is_initialized else None

    @property
    def values(self) -> torch.Tensor | None:
        return self._whole(self._newest)[1] if self.is_initialized else None

    def get_seq_length(self) -> int:
        newest: int = self._newest[0].shape[-2] if self.is_initialized else 0
        return newest + sum(chunk.tokens for chunk in self._chunks)

    def reset(self) -> None:
        self.offload()
        self._chunks, self._newest, self._upload, self.is_initialized = [], [], None, False

    def crop(self, length: int) -> None:
        """Removes `-length` tokens. Older versions of transformers also pass a length to keep."""
        excess = -length if length <= 0 else max(0, self.get_seq_length() - length)
        if not excess or not self.is_initialized:
            return
        kept = self._newest[0].shape[-2] - excess
        self._newest = [each[..., : max(0, kept), :] for each in self._newest]
        while kept < 0 and self._chunks:
            self._upload = None
            last = self._chunks.pop()
            if (kept := kept + last.tokens) > 0:
                self._chunks.append(last._replace(tokens=kept))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.is_initialized:
            own = torch.arange(len(self._newest[0]), device=self.device)
            chosen = own[torch.as_tensor(indices, device=self.device)]
            self._newest = [each[chosen] for each in self._newest]
            self._chunks = [
                chunk._replace(rows=chosen if chunk.rows is None else chunk.rows[chosen])
                for chunk in self._chunks
            ]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(len(self._newest[0])).repeat_interleave(repeats))

    def __deepcopy__(self, memo: Any) -> "_Layer":
        """Nothing here is written in place, so a copy shares it all."""
        self.offload()
        made = _Layer()
        made.__dict__ = vars(self) | {
            "_chunks": list(self._chunks),
            "_upload": None,
            "_downloads": [],
        }
        return made


class OffloadedCache(Cache):  # type: ignore[misc]
    """A cache for `past_key_values` that keeps the keys and values compressed on the host.

    Each token is written once, and a layer is uploaded while the one before it runs. The GPU holds
    about three layers, and up to 255 tokens of each other one. The tokens and logits are those of
    transformers' `DynamicCache` with the same `config`.

    Args:
        config: The model's configuration. With it, layers that have a sliding window or a state of
            fixed size stay on the GPU, where they do not grow. A model with such states needs it.
    """

    def __init__(self, config: Any = None) -> None:
        if config is None:
            super().__init__(layer_class_to_replicate=_Layer)
        else:
            usual = DynamicCache(config=config).layers
            super().__init__(
                layers=[_Layer() if type(each) is DynamicLayer else each for each in usual]
            )

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Not for users: the model calls it."""
        in_turn = self.layers[layer_idx:] + self.layers[:layer_idx]
        ours = [layer for layer in in_turn if isinstance(layer, _Layer)]
        if ours and ours[0] is in_turn[0] and layer_idx < len(self.layers):
            # The next upload starts before the wait for this one, so that the link stays busy.
            for layer in ours[:2]:
                layer.prefetch()
        # The last layer's download may go on beside this layer.
        for layer in ours[-2:-1] + ours[:1]:
            layer.offload()
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def __iter__(self) -> Any:
        return ((layer.keys, layer.values, None) for layer in self.layers)
