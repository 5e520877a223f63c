"""Rows of x on 16-byte boundaries, which cp.async, TMA and wide buffer loads all need."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from riffle8.blocks import round_up
from riffle8.problem import LinearProblem


def aligned_stride(k: int, itemsize: int = 1) -> int:
    return round_up(k, 16 // itemsize)


def with_aligned_rows(x: Tensor, k: int) -> Tensor:
    missing_bytes = (aligned_stride(k, x.itemsize) - k) * x.itemsize
    if not missing_bytes:
        return x
    return F.pad(x.view(-1, k).view(torch.uint8), (0, missing_bytes)).view(x.dtype)


def aligning_rows(run: Callable[..., None], problem: LinearProblem) -> Callable[..., None]:
    """A product's launch, which first pads the rows of x if they need it."""
    k = problem.k
    if aligned_stride(k, problem.x_dtype.itemsize) == k:
        return run
    return lambda given, *rest: run(given._replace(x=with_aligned_rows(given.x, k)), *rest)
