"""What the kernels of the native core share: when they can run, and how tensors reach them."""

from abc import abstractmethod

import torch
from torch import Tensor

from riffle8.backends.cpu import core
from riffle8.backends.cpu.core import Core
from riffle8.backends.kernel import Kernel, LaunchT, ProblemT


class NativeKernel(Kernel[ProblemT, Core, LaunchT]):
    """Its configuration is the instruction set, which `explain` therefore shows."""

    def declines(self, problem: ProblemT) -> str | None:
        if reason := core.why_missing():
            return f"the native core {reason}"
        return self.unsupported(problem)

    @abstractmethod
    def unsupported(self, problem: ProblemT) -> str | None:
        """Why the core cannot take `problem`, or None if it can."""

    def default_config(self, problem: ProblemT) -> Core:
        active = core.active()
        assert active is not None
        return active


def torch_multiplies_faster(dtype: torch.dtype) -> bool:
    """The core widens 16-bit operands to float32. torch has AMX and AVX-512 BF16 for them."""
    return dtype is torch.bfloat16 and str(core.active()) == "avx512_bf16"


def address(name: str, tensor: Tensor | None, dtype: torch.dtype, count: int) -> int:
    """Where `tensor` starts, once it is known to be the memory that the core will take it for."""
    if (
        tensor is not None
        and tensor.dtype is dtype
        and tensor.numel() == count
        and tensor.is_contiguous()
        and tensor.is_cpu
        and (start := tensor.data_ptr())
    ):
        return start
    raise _mismatch(name, f"{count} contiguous {dtype} elements", tensor)


def optional_address(
    name: str, tensor: Tensor | None, dtype: torch.dtype, count: int
) -> int | None:
    return None if tensor is None else address(name, tensor, dtype, count)


def rows_address(
    name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], span: int
) -> int:
    """`address`, for rows with gaps: `span` elements reach from the first one to the last one."""
    if (
        tensor.dtype is dtype
        and tensor.shape == shape
        and tensor.is_cpu
        and (start := tensor.data_ptr())
        and (tensor.storage_offset() + span) * dtype.itemsize <= tensor.untyped_storage().nbytes()
    ):
        return start
    raise _mismatch(name, f"{dtype} {list(shape)} spanning {span} elements", tensor)


def _mismatch(name: str, expected: str, tensor: Tensor | None) -> ValueError:
    found = "None"
    if tensor is not None:
        found = f"{tensor.dtype} {list(tensor.shape)}, strides {tensor.stride()} on {tensor.device}"
    return ValueError(f"{name} must be {expected} on the CPU, got {found}")


def out_of_memory(problem: object) -> MemoryError:
    return MemoryError(f"no working memory is left for {problem}")
