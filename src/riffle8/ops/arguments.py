"""Checks and conversions of arguments that several operations take."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from riffle8.blocks import BlockLike, block_grid, resolve_block
from riffle8.formats import FLOAT_DTYPES, dtype_name
from riffle8.tracing import is_traced

Form = tuple[Sequence[int], torch.dtype, torch.device]  # what a plan may know of a tensor

_FLOAT32 = torch.finfo(torch.float32)
_SMALLEST_FLOAT32 = 2.0**-149


def check_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    return value


def check_float_dtype(name: str, dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        known = ", ".join(dtype_name(each) for each in FLOAT_DTYPES)
        raise TypeError(f"{name} must be one of {known}; got {dtype!r}")


def positive_number(name: str, value: object) -> float:
    """A number, or a tensor of one element, that is positive and finite as a float32."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must be a single number, got shape {tuple(value.shape)}")
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (int, float, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    number = float(value)
    if not _SMALLEST_FLOAT32 <= number <= _FLOAT32.max:
        raise ValueError(f"{name} must be positive and finite in float32, got {number}")
    return number


def checked_limit(amax_limit: object) -> float | None:
    if isinstance(amax_limit, Tensor) and not amax_limit.is_cpu:
        raise TypeError(
            f"amax_limit must be a number; reading a tensor on {amax_limit.device} would make "
            "every call wait for that device"
        )
    return None if amax_limit is None else positive_number("amax_limit", amax_limit)


def finite_number(name: str, value: object, least: float = -_FLOAT32.max) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not least <= float(value) <= _FLOAT32.max:
        bound = f" and at least {least}" if least > -_FLOAT32.max else ""
        raise ValueError(f"{name} must be finite{bound}, got {value}")
    return float(value)


def check_alike(name: str, found: Form, shape: Sequence[int], device: torch.device) -> None:
    """That a float operand has the shape and device that go with the first operand."""
    check_float_dtype(f"{name}'s dtype", found[1])
    if tuple(found[0]) != tuple(shape) or found[2] != device:
        raise ValueError(
            f"{name} must have shape {tuple(shape)} on {device}, "
            f"got {tuple(found[0])} on {found[2]}"
        )


def form_of(tensor: Tensor) -> Form:
    return tensor.shape, tensor.dtype, tensor.device


def optional_form(tensor: Tensor | None) -> Form | None:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)


def given_scale(
    scale: object, shape: Sequence[int], block: BlockLike, device: torch.device, name: str = "scale"
) -> Tensor:
    """A user's scale as a new float32 tensor on `device`, in the shape of the block grid."""
    grid = block_grid(shape, resolve_block(block, shape))
    given_shape = tuple(scale.shape) if isinstance(scale, Tensor) else ()
    fits = [size for size in given_shape if size != 1] == [size for size in grid if size != 1]
    if not fits and not (math.prod(grid) == 0 and math.prod(given_shape) == 1):
        hint = "; for a single scale, pass block='tensor'" if math.prod(given_shape) == 1 else ""
        raise ValueError(
            f"{name} must have shape {grid} for block={block!r} over shape {tuple(shape)}, "
            f"got shape {given_shape}{hint}"
        )
    if not isinstance(scale, Tensor):
        return torch.full(grid, positive_number(name, scale), dtype=torch.float32, device=device)

    if not scale.is_floating_point():
        raise TypeError(f"{name} must be a float tensor, got {scale.dtype}")
    if scale.device != device and not scale.is_cpu:
        raise ValueError(
            f"{name} is on {scale.device}, but the tensor that it scales is on {device}"
        )
    values = scale.detach().to(torch.float32)
    if values.is_cpu and not is_traced(values):  # elsewhere, looking would synchronize
        bad = values[~((values > 0) & values.isfinite())]
        if len(bad):
            raise ValueError(f"{name} must be positive and finite in float32, got {bad[0].item()}")
    result = torch.empty(grid, dtype=torch.float32, device=device)
    return result.copy_(values.reshape(grid)) if fits else result


def kernel_input(x: Tensor) -> Tensor:
    """x as kernels read it: contiguous, 16-byte aligned and no wider than float32."""
    return kernel_aligned(x.float() if x.dtype is torch.float64 else x)


def kernel_aligned(x: Tensor) -> Tensor:
    if x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype is torch.float64 else dtype
