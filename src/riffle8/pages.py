"""How a layer's keys and values lie in memory, and the table by which a kernel finds them.

The table holds addresses, not indices into one pool. So a cache grows by one more allocation, and
one captured graph serves any cache whose table is copied into its own.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

PAGE_TOKENS = 128
KEY_ROTATION = 64  # of the keys in an 8-bit cache, and so of the queries that meet them


class Slab(NamedTuple):
    """Whole pages, from token `first` up to `end`, of all the sequences in a batch."""

    first: int
    end: int
    keys: Tensor  # [batch, heads, at least end - first, head_size], contiguous and 16-byte aligned
    values: Tensor
    # Where keys and values are INT8 codes:
    key_scales: Tensor | None = None  # [batch, heads, as many tokens, 1] float32
    value_scales: Tensor | None = None

    @staticmethod
    def empty(first: int, end: int, *like: Tensor) -> "Slab":
        with torch.inference_mode(False):  # so that it can be written both in that mode and out
            parts = [each.new_empty((*each.shape[:2], end - first, each.shape[3])) for each in like]
        return Slab(first, end, *parts)

    @property
    def parts(self) -> list[Tensor]:
        return [each for each in self[2:] if each is not None]

    def between(self, start: int, stop: int) -> list[Tensor]:
        """Views of its parts for those of these tokens that it holds."""
        own = slice(max(start, self.first) - self.first, min(stop, self.end) - self.first)
        return [each[:, :, own] for each in self.parts]


def gathered(slabs: Sequence[Slab], start: int, stop: int) -> list[Tensor]:
    """A copy of each part for these tokens."""
    pieces = (each.between(start, stop) for each in slabs)
    return [torch.cat(part, 2) for part in zip(*pieces, strict=True)]


class PageEntry(NamedTuple):
    """A row of the table, which is int64. A page that was let go has zeros."""

    first: int = 0  # its slab's first token
    tokens: int = 0  # the slab's length
    keys: int = 0  # the addresses of the slab's parts
    values: int = 0
    key_scales: int = 0
    value_scales: int = 0
    key_mean: int = 0  # [batch, heads, 1, head_size] floats, taken from keys before their rounding


ENTRY_FIELDS = len(PageEntry._fields)
_by_address: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def page_table(slabs: Sequence[Slab], key_mean: Tensor | None = None) -> Tensor:
    """On the host. It keeps none of the tensors alive."""
    rows = [PageEntry()] * (slabs[0].first // PAGE_TOKENS)
    for slab in slabs:
        tensors = slab.parts if key_mean is None else [*slab.parts, key_mean]
        addresses = [each.data_ptr() for each in tensors]
        _by_address.update(zip(addresses, tensors, strict=True))
        entry = PageEntry(slab.first, slab.keys.shape[2], *addresses)
        rows += [entry] * ((slab.end - slab.first) // PAGE_TOKENS)
    return torch.tensor(rows, dtype=torch.int64, device="cpu")


def tensor_at(address: int) -> Tensor:
    """For code that cannot follow a pointer."""
    return _by_address[address]
