"""What riffle8 needs of torch, and torch has no public name for."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

FunctionT = TypeVar("FunctionT", bound=Callable)

EXTENSION_PATH = torch._C.__file__
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing  # the public function costs three times as much
make_wrapper_subclass = Tensor._make_wrapper_subclass
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
forbid_data_pointer = torch._C._set_throw_on_mutable_data_ptr
can_exchange_data = torch._has_compatible_shallow_copy_type
# (shape, strides, dtype). It passes by the dispatcher, as Inductor's own code does.
empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
int_mm = torch._int_mm
scaled_mm = torch._scaled_mm


def has_vnni() -> bool:
    return torch.cpu._is_vnni_supported()


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def count_writes(tensor: Tensor) -> int:
    return tensor._version


def is_forward_mode() -> bool:
    """Whether tensors may carry tangents, as under `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether tensors may carry tangents, or be wrapped by `torch.func.vmap` or `grad`."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


_aten = torch.library.Library("aten", "IMPL")


def before_taking_memory(check: Callable[[Tensor, Tensor], None]) -> None:
    """Have `a.data = b` and `a.set_(b, offset, size)` call `check(a, b)` first.

    No override of b's class sees either. Only tensors with a `__torch_dispatch__` reach this
    dispatch key, so plain ones are not slowed.
    """

    def checked(operator: Any, target: Tensor, source: Tensor, *rest: Any) -> Any:
        check(target, source)
        return operator.decompose(target, source, *rest)

    aten = torch.ops.aten
    for operator in (
        aten._has_compatible_shallow_copy_type.default,
        aten.set_.source_Tensor_storage_offset,
    ):
        _aten.impl(operator, functools.partial(checked, operator), "PythonTLSSnapshot")


def raw_cuda_queries() -> tuple[Callable[[], int], Callable[[int], int]]:
    """The current device's index, and a device's current stream, without a Python wrapper."""
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


def constant_when_compiled(function: FunctionT) -> FunctionT:
    """`torch.compiler.assume_constant_result`, which itself would import Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
