"""Telling eager calls from traced ones, without importing torch's compiler."""

from collections.abc import Callable
from typing import TypeVar

import torch

FunctionT = TypeVar("FunctionT", bound=Callable)

_REAL_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether an operation on `tensor` must pass through torch's dispatcher to be seen.

    That costs more than a small kernel runs, so eager calls launch directly.
    """
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in _REAL_TYPES
        or torch._C._len_torch_dispatch_stack() > 0
    )


def constant_when_compiled(function: FunctionT) -> FunctionT:
    """`torch.compiler.assume_constant_result`, which itself would import Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
