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


class Slab(NamedTuple):
    """Whole pages, from token `first` up to `end`, of all the sequences in a batch."""

    first: int
    end: int
    keys: Tensor  # [batch, heads, at least end - first, head_size], contiguous and 16-byte aligned
    values: Tensor

    @staticmethod
    def empty(first: int, end: int, keys_like: Tensor, values_like: Tensor) -> "Slab":
        with torch.inference_mode(False):  # so that it can be written both in that mode and out
            keys, values = (
                each.new_empty((*each.shape[:2], end - first, each.shape[3]))
                for each in (keys_like, values_like)
            )
        return Slab(first, end, keys, values)

    def between(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Views of its keys and values for those of these tokens that it holds."""
        own = slice(max(start, self.first) - self.first, min(stop, self.end) - self.first)
        return self.keys[:, :, own], self.values[:, :, own]


class PageEntry(NamedTuple):
    """A row of the table, which is `[pages, 4]` int64. A page that was let go has zeros."""

    keys: int  # the address of its slab's
    values: int
    first: int  # the slab's first token
    tokens: int  # the slab's length


_by_address: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def page_table(slabs: Sequence[Slab]) -> Tensor:
    """On the host. It does not keep the slabs alive."""
    rows = [PageEntry(0, 0, 0, 0)] * (slabs[0].first // PAGE_TOKENS)
    for first, end, keys, values in slabs:
        entry = PageEntry(keys.data_ptr(), values.data_ptr(), first, keys.shape[2])
        _by_address[entry.keys], _by_address[entry.values] = keys, values
        rows += [entry] * ((end - first) // PAGE_TOKENS)
    return torch.tensor(rows, dtype=torch.int64, device="cpu")


def tensor_at(address: int) -> Tensor:
    """For code that cannot follow a pointer."""
    return _by_address[address]
