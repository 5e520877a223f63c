"""A key-value cache at fixed addresses, which stands behind the one that transformers holds."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticLayer,
)


def why_not_static(cache: Any) -> str | None:
    if type(cache) is not DynamicCache or cache.offloading:
        return "its cache is not the default one"
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            return f"its cache has a {type(layer).__name__}"
        if getattr(layer, "record_past", False):
            return "its cache is recording steps in order to undo them"
    return None


class _Layer(StaticLayer):
    """Writes one token at a position that all layers share, so it launches only the two writes.

    Sliding-window layers are as long as the others. The mask, not the cache, makes their window.
    """

    def __init__(self, like: DynamicLayer, capacity: int, position: Tensor) -> None:
        super().__init__(max_cache_len=capacity)
        self.lazy_initialization(like.keys, like.values)
        self.cumulative_length = position

    def update(
        self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        position = self.cumulative_length.view(1)
        return self.keys.index_copy_(2, position, keys), self.values.index_copy_(
            2, position, values
        )


class StaticMirror:
    """Holds the contents of a `DynamicCache`, whose layers then become views of it.

    So whatever reads that cache finds it current, and whatever changes it (a beam search, say) is
    noticed, because it replaces the views.
    """

    def __init__(self, like: DynamicCache, capacity: int) -> None:
        self.position = torch.zeros((), dtype=torch.int64, device=like.layers[0].keys.device)
        self.cache = Cache(layers=[_Layer(each, capacity, self.position) for each in like.layers])
        self.cache.write_position = self.position  # fused attention writes into the buffers itself
        self._lent: list[tuple[Tensor, Tensor]] = []

    def read(self, source: DynamicCache) -> None:
        """Take over the contents of `source`, unless it is still as `lend` left it."""
        length = source.get_seq_length()
        self.position.fill_(length)
        if self.is_lent_to(source):
            return
        for layer, mirror in zip(source.layers, self.cache.layers, strict=True):
            for held, buffer in ((layer.keys, mirror.keys), (layer.values, mirror.values)):
                if held.untyped_storage().data_ptr() == buffer.untyped_storage().data_ptr():
                    held = held.clone()
                buffer.zero_()  # a NaN left by an earlier call would pass through the mask
                buffer[:, :, length - held.shape[2] : length] = held

    def lend(self, target: DynamicCache, length: int) -> None:
        """Make `target` show the first `length` positions."""
        self._lent = []
        for layer, mirror in zip(target.layers, self.cache.layers, strict=True):
            kept = length
            if layer.is_sliding:
                kept, layer.cumulative_length = min(length, layer.sliding_window - 1), length
            layer.keys = mirror.keys.narrow(2, length - kept, kept)
            layer.values = mirror.values.narrow(2, length - kept, kept)
            self._lent.append((layer.keys, layer.values))

    def release(self, target: DynamicCache) -> None:
        """Give `target` memory of its own, as the next call overwrites this one's."""
        for layer in target.layers:
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        self.forget()

    def forget(self) -> None:
        self._lent = []

    def is_lent_to(self, cache: DynamicCache) -> bool:
        return bool(self._lent) and all(
            layer.keys is keys and layer.values is values
            for layer, (keys, values) in zip(cache.layers, self._lent, strict=True)
        )
