"""Codes and scales back to floats."""

import torch
from torch import Tensor

from riffle8.formats import FORMATS
from riffle8.hardware import capabilities_of
from riffle8.ops.arguments import kernel_input
from riffle8.ops.choice import Choice, choose
from riffle8.ops.definition import planned
from riffle8.ops.storage import Storage
from riffle8.problem import DequantizeProblem
from riffle8.tracing import is_traced


def dequantize(stored: Storage, dtype: torch.dtype) -> Tensor:
    # A compiler does better with the plain arithmetic, which it can fuse into what follows.
    if stored.scale is None or is_traced(stored.packed) or stored.packed.numel() == 0:
        return stored.dequantize(dtype)
    out = stored.packed.new_empty(stored.shape, dtype=dtype)
    plan(stored, dtype).launch(kernel_input(stored.codes), stored.scale, out)
    return out


def plan(stored: Storage, dtype: torch.dtype) -> Choice:
    device, format = stored.packed.device, FORMATS[stored.packed.dtype]
    problem = DequantizeProblem(
        capabilities_of(device), stored.shape, format, stored.block, dtype, stored.spec.rotation
    )
    return _choose(problem, device)


_choose = planned(choose)
