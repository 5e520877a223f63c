"""TMA descriptors as arguments of a `Program`."""

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from riffle8.backends.gpu.program import TRITON_TYPES, Argument


class TileMap:
    """A matrix that TMA copies in tiles. Past its edges it reads zeros and writes nothing."""

    def __init__(self, dtype: torch.dtype, shape: tuple[int, int], tile: tuple[int, int]) -> None:
        layout = gl.NVMMASharedLayout(128, 8 * dtype.itemsize, 2)
        self.argument = Argument(f"tensordesc<{TRITON_TYPES[dtype]}{list(tile)},{layout!r}>")
        nowhere = torch.empty(0, dtype=dtype, device="cpu")
        self._fields = vars(TensorDescriptor(nowhere, shape, (shape[1], 1), list(tile), layout))

    def over(self, tensor: Tensor) -> TensorDescriptor:
        # The constructor's checks take microseconds, and only the address is new.
        descriptor = object.__new__(TensorDescriptor)
        descriptor.__dict__.update(self._fields, base=tensor)
        return descriptor
