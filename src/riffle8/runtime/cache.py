"""The key-value cache: transformers' own `DynamicCache`, whose layers turn into pages for decoding.

A paged layer grows a page at a time and never moves what it holds. It keeps the prompt's tensors
as its first pages. Whoever reads or sets its `keys` or `values` turns it back, so cropping,
reordering, copying and reading a longer input all remain transformers' code.
"""

import functools
from typing import Any

from torch import Tensor
from transformers import cache_utils

from riffle8.blocks import round_up
from riffle8.pages import PAGE_TOKENS, Slab, gathered, page_table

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
            fresh = Slab.empty(last.end, last.end + PAGE_TOKENS, *last.parts)
            self.hold([each for each in self.slabs if each.end > self.oldest] + [fresh])

    def table(self) -> Tensor:
        self.make_room()
        if self.device_table is None:
            self.device_table = self.host_table().to(self.slabs[0].keys.device)
        return self.device_table

    def host_table(self) -> Tensor:
        return page_table(self.slabs)

    def floats(self) -> list[Tensor]:
        """A copy of its keys and of its values."""
        return gathered(self.slabs, self.oldest, self.length)

    def advance(self) -> None:
        self.length += 1
        if self.is_sliding:
            self.cumulative_length = self.length
            if not self.record_past:
                self.oldest = max(self.oldest, self.length - self.sliding_window + 1)

    def unpaged(self) -> Any:
        keys, values = self.floats()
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
    is_paged = isinstance(layer, PagedLayer)
    held = layer.slabs[-1][2:4] if is_paged else (layer.keys, layer.values)
    has_codes = is_paged and layer.slabs[-1].key_scales is not None
    stands_for = layer.key_mean.dtype if has_codes else None
    return tuple((*x.shape[:2], *x.shape[3:], stands_for or x.dtype, x.device) for x in held)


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
