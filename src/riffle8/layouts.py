"""The orders in which a weight's elements can be stored.

A weight `[N, K]` is padded with zeros to `[Np, Kp]` and cut into tiles of L rows by P elements:

    offset(n, k) = (n // L) * L * Kp + (k // P) * L * P + (n % L) * P + k % P
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from riffle8.blocks import round_up

_BITS = {1: torch.uint8, 2: torch.int16}


@dataclass(frozen=True)
class Layout:
    name: str
    tile_rows: int  # L
    tile_bytes: int  # P, in bytes
    padded_row_bytes: int  # what a padded row is a multiple of

    @property
    def is_plain(self) -> bool:
        return self.tile_rows == 1

    def padded_shape(self, shape: Sequence[int], itemsize: int = 1) -> tuple[int, ...]:
        if self.is_plain:
            return tuple(shape)
        *experts, n, k = shape
        padded_k = round_up(k, self.padded_row_bytes // itemsize)
        return (*experts, round_up(n, self.tile_rows), padded_k)

    def incoming_shape(self, shape: Sequence[int], packed: Tensor) -> tuple[int, ...]:
        """The shape that another library's `packed` must have. AITER pads nothing past a tile."""
        if not self.is_plain and packed.numel() == math.prod(shape):
            n, k = shape[-2:]
            if n % self.tile_rows == 0 and k * packed.itemsize % self.tile_bytes == 0:
                return tuple(shape)
        return self.padded_shape(shape, packed.itemsize)

    def shuffle(self, codes: Tensor) -> Tensor:
        """`[..., N, K]` in logical order to a contiguous `[..., Np, Kp]` in this layout's."""
        if self.is_plain:
            return codes.contiguous()
        *experts, rows, columns = padded = self.padded_shape(codes.shape, codes.itemsize)
        width = self.tile_bytes // codes.itemsize
        bits = codes.view(_BITS[codes.itemsize])  # torch moves FP8 slowly, or not at all
        if bits.shape != padded:
            bits = F.pad(bits, (0, columns - bits.shape[-1], 0, rows - bits.shape[-2]))
        tiles = bits.reshape(
            *experts, rows // self.tile_rows, self.tile_rows, columns // width, width
        )
        return tiles.transpose(-3, -2).contiguous().view(padded).view(codes.dtype)

    def unshuffle(self, packed: Tensor, shape: Sequence[int]) -> Tensor:
        """The inverse of `shuffle`, for a weight whose logical shape is `shape`."""
        if self.is_plain:
            return packed
        *experts, rows, columns = packed.shape
        width = self.tile_bytes // packed.itemsize
        tiles = packed.view(_BITS[packed.itemsize]).view(
            *experts, rows // self.tile_rows, columns // width, self.tile_rows, width
        )
        padded = tiles.transpose(-3, -2).reshape(packed.shape)
        return padded[..., : shape[-2], : shape[-1]].contiguous().view(packed.dtype)


PLAIN = Layout("plain", 1, 1, 1)
MFMA16 = Layout("mfma16", 16, 16, 64)
MFMA32 = Layout("mfma32", 32, 16, 32)
# 128 bytes is one swizzled row of a wgmma operand, and a tile is one contiguous TMA copy.
HOPPER = Layout("hopper", 128, 128, 128)
# A 32-bit lane sums 4 bytes of one row. Every instruction set reads this one order.
CPU = Layout("cpu", 32, 4, 4)

LAYOUTS = {each.name: each for each in (PLAIN, MFMA16, MFMA32, HOPPER, CPU)}


def layout_named(name: object) -> Layout:
    if not isinstance(name, str) or name not in LAYOUTS:
        raise ValueError(f"unknown layout {name!r}; the layouts are {', '.join(LAYOUTS)}")
    return LAYOUTS[name]
