"""Allocating tensors whose form a plan knows, at the least cost to the host."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from riffle8.compat.torch_internals import empty_on_current_gpu, raw_cuda_queries

Allocator = Callable[[], Tensor]


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Allocator:
    anywhere = functools.partial(torch.empty, tuple(shape), dtype=dtype, device=device)
    if device.type != "cuda":
        return anywhere
    strides = torch.empty(shape, device="meta").stride()
    here = functools.partial(empty_on_current_gpu, tuple(shape), strides, dtype)
    index, current_device = device.index, raw_cuda_queries()[0]
    if torch.cuda.device_count() == 1:
        return here
    return lambda: here() if current_device() == index else anywhere()
