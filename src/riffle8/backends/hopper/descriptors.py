"""TMA descriptors as arguments of a `Program`."""

import functools

import torch
from triton.experimental.gluon import language as gl

from riffle8.backends.gpu.cuda_driver import tensor_map_encoder
from riffle8.backends.gpu.program import TRITON_TYPES, Argument
from riffle8.compat.triton_parameters import MappedMatrix


class TileMap:
    """A matrix that TMA copies in tiles. Past its edges it reads zeros and writes nothing."""

    def __init__(self, dtype: torch.dtype, shape: tuple[int, int], tile: tuple[int, int]) -> None:
        swizzle_bytes = min(tile[1] * dtype.itemsize, 128)
        layout = gl.NVMMASharedLayout(swizzle_bytes, 8 * dtype.itemsize, 2)
        self.argument = Argument(f"tensordesc<{TRITON_TYPES[dtype]}{list(tile)},{layout!r}>")
        self._described = dtype, shape, tile, layout
        self._encode = tensor_map_encoder(dtype.itemsize, shape, tile, swizzle_bytes)

    # Encoding takes microseconds. Weights stay put, and torch's allocator reuses few addresses.
    @functools.lru_cache(8192)  # noqa: B019  (it keeps no tensor alive)
    def at(self, address: int) -> MappedMatrix:
        return MappedMatrix.of(self._encode(address), address, *self._described)
