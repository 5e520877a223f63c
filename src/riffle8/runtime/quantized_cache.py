"""A layer of the cache whose pages hold INT8 codes, with a scale for each token and head.

What transformers does to a cache while it generates is done to the codes, so nothing is rounded
twice. Reading `keys` or `values` turns the layer back into floats, like any paged one. It keeps
its `key_mean` then, by which the next step knows to quantize it again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from riffle8.blocks import round_up
from riffle8.formats import FORMATS
from riffle8.ops.dequantize import dequantize
from riffle8.ops.quantize import quantize
from riffle8.ops.storage import plain_storage
from riffle8.pages import KEY_ROTATION, PAGE_TOKENS, Slab, gathered, page_table
from riffle8.runtime.cache import PagedLayer, mixed, own_class_of, paged

_QUANTIZABLE = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_INT8 = FORMATS[torch.int8]


class QuantizedLayer(PagedLayer):
    key_mean: Tensor  # [batch, heads, 1, head_size], in the model's dtype

    def host_table(self) -> Tensor:
        return page_table(self.slabs, self.key_mean)

    def floats(self) -> list[Tensor]:
        return _decode(self._codes(), self.key_mean)

    def add(self, keys: Tensor, values: Tensor, is_text: Tensor | None) -> list[Tensor]:
        """Several tokens. Gives all the keys and values that they see, as they are now stored.

        is_text: `[batch, tokens]` bool, the old tokens included; False for padding.
        """
        past, length, mean = self.length, self.length + keys.shape[2], self.key_mean
        if past == 0:
            mean = _mean_of(keys, is_text)
        elif is_text is not None:  # a sequence's earlier pieces may have been padding alone
            has_begun = is_text[:, :past].any(1).view(-1, 1, 1, 1)
            mean = mean.where(has_begun, _mean_of(keys, is_text))
        both = zip(self._codes(), _encode(keys, values, mean), strict=True)
        codes = [torch.cat(pair, 2) for pair in both]
        seen = kept = codes
        if self.is_sliding:
            seen = _last(codes, keys.shape[2] + self.sliding_window - 1)
            kept = codes if self.record_past else _last(codes, self.sliding_window - 1)
        self.hold_codes(kept, length, mean)
        return _decode(seen, mean)

    def crop(self, *arguments: Any, **options: Any) -> None:
        """transformers' own rules say what is kept, on a layer that holds the tokens' numbers."""
        twin: Any = object.__new__(self.own_class)
        vars(twin).update(vars(self))
        twin.keys = twin.values = torch.arange(self.length - self.oldest).view(1, 1, -1, 1)
        twin.crop(*arguments, **options)
        kept = twin.keys.flatten()
        if len(kept) < self.length - self.oldest:
            start = int(kept[0]) if len(kept) else 0
            codes = [each.narrow(2, start, len(kept)) for each in self._codes()]
            self.hold_codes(codes, twin.get_seq_length(), self.key_mean)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._change_batch(lambda each: each.index_select(0, beam_idx.to(each.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_batch(lambda each: each.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change_batch(lambda each: each[indices])

    def hold_codes(self, codes: Sequence[Tensor], length: int, key_mean: Tensor) -> None:
        """In place of all that it held: those of the last tokens before `length`."""
        self._take(_slab_of(codes, length), length - codes[0].shape[2], length, key_mean)

    def _take(self, slab: Slab, oldest: int, length: int, key_mean: Tensor) -> None:
        self.oldest, self.length, self.key_mean = oldest, length, key_mean.contiguous()
        if self.is_sliding:
            self.cumulative_length = length
        self.hold([slab])

    def _change_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        self.hold_codes(list(map(change, self._codes())), self.length, change(self.key_mean))

    def _codes(self) -> list[Tensor]:
        return gathered(self.slabs, self.oldest, self.length)


def is_quantized(layer: object) -> bool:
    """Whether riffle8's attention finds codes in it."""
    return "key_mean" in vars(layer)


def pages_of(layer: Any, within: Slab | None = None) -> PagedLayer:
    """As `paged`, in the layer's own format. Other attention, which gives `within`, gets floats."""
    return (
        _quantized(layer, None) if within is None and is_quantized(layer) else paged(layer, within)
    )


def can_quantize(cache: Any, index: int) -> bool:
    """For a layer of the default cache, which may make it only when it is first used."""
    return index >= len(cache.layers) or own_class_of(cache.layers[index]) in _QUANTIZABLE


def add_in_8_bits(
    cache: Any, index: int, keys: Tensor, values: Tensor, is_text: Tensor | None
) -> list[Tensor]:
    """What `cache.update` would give, after rounding."""
    if index >= len(cache.layers) or not cache.layers[index].get_seq_length():
        cache.update(keys[:, :, :0], values[:, :, :0], index)  # which gives the layer its shape
    earlier = None if is_text is None else is_text[:, : -keys.shape[2]]
    return _quantized(cache.layers[index], earlier).add(keys, values, is_text)


def _quantized(layer: Any, is_text: Tensor | None) -> QuantizedLayer:
    """The same layer."""
    if isinstance(layer, QuantizedLayer):
        return layer
    keys, values, length = layer.keys, layer.values, layer.get_seq_length()
    # Under the mean that they came from, keys fall on their old codes again.
    mean = vars(layer).get("key_mean")
    if mean is None or mean.shape[:2] != keys.shape[:2]:
        mean = _mean_of(keys, is_text)
    mean = mean.to(keys)
    slab = _slab_of(_encode(keys, values, mean), length)

    del layer.keys, layer.values
    layer.__class__ = mixed(QuantizedLayer, own_class_of(layer))
    layer._take(slab, length - keys.shape[2], length, mean)
    return layer


def _mean_of(keys: Tensor, is_text: Tensor | None) -> Tensor:
    """Some families' keys have a few huge biases, which would leave the rest a code or two."""
    tokens = keys.shape[2]
    if is_text is None or tokens == 0:
        return (keys.sum(2, True, dtype=torch.float32) / max(tokens, 1)).to(keys.dtype)
    counts = is_text[:, None, -tokens:, None]
    total = keys.where(counts, 0).sum(2, True, dtype=torch.float32)
    return (total / counts.sum(2, True).clamp_min(1)).to(keys.dtype)


def _encode(keys: Tensor, values: Tensor, mean: Tensor) -> list[Tensor]:
    """In the order of a slab's parts."""
    key_codes, key_scales = quantize(keys - mean.float(), _INT8, "row", rotation=KEY_ROTATION)
    value_codes, value_scales = quantize(values, _INT8, "row")
    return [key_codes, value_codes, key_scales, value_scales]


def _decode(codes: Sequence[Tensor], mean: Tensor) -> list[Tensor]:
    key_codes, value_codes, key_scales, value_scales = (each.contiguous() for each in codes)
    keys = dequantize(plain_storage(key_codes, key_scales, "row", KEY_ROTATION), torch.float32)
    values = dequantize(plain_storage(value_codes, value_scales, "row"), mean.dtype)
    return [torch.add(keys, mean, out=torch.empty_like(keys, dtype=mean.dtype)), values]


def _slab_of(codes: Sequence[Tensor], length: int) -> Slab:
    oldest = length - codes[0].shape[2]
    first, end = oldest // PAGE_TOKENS * PAGE_TOKENS, round_up(length + 1, PAGE_TOKENS)
    slab = Slab.empty(first, end, *codes)
    for place, part in zip(slab.between(oldest, length), codes, strict=True):
        place.copy_(part)
    return slab


def _last(codes: Sequence[Tensor], tokens: int) -> list[Tensor]:
    return [each[:, :, max(each.shape[2] - tokens, 0) :] for each in codes]
