"""The key-value cache: transformers' own `DynamicCache`, whose layers turn into pages for decoding.

A paged layer grows a page at a time and never moves what it holds. It keeps the prompt's tensors
as its first pages. Whoever reads or sets its `keys` or `values` turns it back, so cropping,
reordering, copying and reading a longer input all remain transformers' code.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from riffle8.blocks import round_up
from riffle8.pages import PAGE_TOKENS, Slab, page_table

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # as an argument
_PAGEABLE = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


def _turning_back(name: str) -> property:
    def write(layer: "PagedLayer", value: Any) -> None:
        setattr(layer.unpaged(), name, value)

    return property(lambda layer: getattr(layer.unpaged(), name), write)


class PagedLayer(cache_utils.CacheLayerMixin):
    """Mixed into the class of a layer, for as long as it is paged."""

    own_class: type
    is_sliding: bool
    sliding_window: int
    record_past: bool

    slabs: list[Slab]
    stamp: object  # a new one with each change of slabs
    length: int  # tokens so far
    oldest: int  # the first that is kept
    device_table: Tensor | None

    keys, values = _turning_back("keys"), _turning_back("values")

    def get_seq_length(self) -> int:
        return self.length

    def hold(self, slabs: list[Slab]) -> None:
        self.slabs, self.stamp, self.device_table = slabs, object(), None

    def make_room(self) -> None:
        """For one more token. Pages that have left the window go."""
        last = self.slabs[-1]
        if self.length == last.end:
            fresh = Slab.empty(last.end, last.end + PAGE_TOKENS, last.keys, last.values)
            self.hold([each for each in self.slabs if each.end > self.oldest] + [fresh])

    def table(self) -> Tensor:
        self.make_room()
        if self.device_table is None:
            self.device_table = page_table(self.slabs).to(self.slabs[0].keys.device)
        return self.device_table

    def advance(self) -> None:
        self.length += 1
        if self.is_sliding:
            self.cumulative_length = self.length
            if not self.record_past:
                self.oldest = max(self.oldest, self.length - self.sliding_window + 1)

    def unpaged(self) -> Any:
        parts = [each.between(self.oldest, self.length) for each in self.slabs]
        keys, values = (torch.cat(each, 2) for each in zip(*parts, strict=True))
        del self.slabs, self.stamp, self.length, self.oldest, self.device_table
        self.__class__ = self.own_class
        self.keys, self.values = keys, values
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.unpaged().__reduce_ex__(protocol)


@functools.cache
def mixed(kind: type, own_class: type) -> Any:
    return type(own_class.__name__, (kind, own_class), {"own_class": own_class})


def own_class_of(layer: object) -> Any:
    return getattr(layer, "own_class", type(layer))


def is_default(cache: Any) -> bool:
    return type(cache) is cache_utils.DynamicCache and not cache.offloading


def is_pageable(layer: Any) -> bool:
    return own_class_of(layer) in _PAGEABLE and layer.get_seq_length() > 0


def form_of_layer(layer: Any) -> tuple:
    """For its keys and for its values: batch, heads, head size, dtype and device."""
    held = layer.slabs[-1][2:] if isinstance(layer, PagedLayer) else (layer.keys, layer.values)
    return tuple((*each.shape[:2], *each.shape[3:], each.dtype, each.device) for each in held)


def check_form(found: tuple, wanted: tuple) -> None:
    """A kernel follows the table's addresses, and cannot know what lies there."""
    if found != (wanted, wanted):
        raise ValueError(
            "the cache does not fit this model and input: its batch, heads, head size, dtype and "
            f"device are {found[0]}, and should be {wanted}"
        )


def paged(layer: Any, within: Slab | None = None) -> PagedLayer:
    """The same layer. With `within`, it moves into that memory, which must reach past its end."""
    if isinstance(layer, PagedLayer) and (within is None or layer.slabs[0] is within):
        return layer
    keys, values, length = layer.keys, layer.values, layer.get_seq_length()
    oldest, slabs = length - keys.shape[2], []
    first = oldest // PAGE_TOKENS * PAGE_TOKENS
    if within is None:
        can_stay = all(
            each.is_contiguous() and each.data_ptr() % 16 == 0 for each in (keys, values)
        )
        if can_stay and oldest == 0 and length >= PAGE_TOKENS:
            first = length // PAGE_TOKENS * PAGE_TOKENS
            slabs = [Slab(0, first, keys, values)]
        within = Slab.empty(first, round_up(length + 1, PAGE_TOKENS), keys, values)
    else:
        within.keys.zero_(), within.values.zero_()  # a NaN from earlier would pass through a mask
    first = max(first, oldest)
    for place, held in zip(within.between(first, length), (keys, values), strict=True):
        place.copy_(held[:, :, first - oldest :])

    del layer.keys, layer.values
    layer.__class__ = mixed(PagedLayer, own_class_of(layer))
    layer.length, layer.oldest = length, oldest
    layer.hold([*slabs, within])
    return layer


class Step:
    """What one-token attention needs to know of a cache, as tensors on its device."""

    def __init__(self, position: Tensor, mask: Tensor | None, starts: Tensor | None) -> None:
        self.position, self.mask, self.starts = position, mask, starts
        self._counters: dict[int, Tensor] = {}

    def counters(self, count: int) -> Tensor:
        """Zeros, which attention leaves as zeros. So a graph has them from its rehearsal."""
        if count not in self._counters:
            self._counters[count] = self.position.new_zeros(count, dtype=torch.int32)
        return self._counters[count]

    def table(self, layer: Any, form: tuple) -> Tensor:
        """Of one of the cache's layers, which takes the new token as added."""
        check_form(form_of_layer(layer), form)
        pages = paged(layer)
        table = pages.table()
        pages.advance()
        return table

    @staticmethod
    def at(length: int, mask: Tensor | None, device: torch.device) -> "Step":
        position = torch.full((), length, device=device)
        if mask is None:
            return Step(position, None, None)
        mask = mask.to(device, torch.bool).contiguous()
        return Step(position, mask, left_padding(mask))


def left_padding(mask: Tensor) -> Tensor:
    return mask.view(torch.uint8).argmax(1)
