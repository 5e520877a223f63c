"""Making new weights safe to fetch early.

A Hopper product fetches its weights without waiting for the kernels before it. CUDA shows it only
what was complete when one of those began in the ordinary way. So whoever writes weights calls
`settle`, which launches such a kernel.
"""

import torch
from torch import Tensor

from riffle8.layouts import HOPPER
from riffle8.ops.definition import define_operator


def settle(packed: Tensor, layout: str) -> None:
    if layout == HOPPER.name and packed.is_cuda:
        _operator(packed)


def _launch_ordinary_kernel(packed: Tensor) -> None:
    packed.new_ones(1, dtype=torch.uint8)


# Said to write the weights, so that a compiler keeps it between their writer and their readers.
_operator = define_operator("settle", _launch_ordinary_kernel, mutates=("packed",))
