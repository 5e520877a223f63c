"""What riffle8 needs of torch, and torch has no public name for."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

FunctionT = TypeVar("FunctionT", bound=Callable)

count_dispatch_modes = torch._C._len_torch_dispatch_stack
make_wrapper_subclass = Tensor._make_wrapper_subclass
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
int_mm = torch._int_mm
scaled_mm = torch._scaled_mm


def has_vnni() -> bool:
    return torch.cpu._is_vnni_supported()


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def raw_cuda_queries() -> tuple[Callable[[], int], Callable[[int], int]]:
    """The current device's index, and a device's current stream, without a Python wrapper."""
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


def constant_when_compiled(function: FunctionT) -> FunctionT:
    """`torch.compiler.assume_constant_result`, which itself would import Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
