"""Between 8-bit codes and the float32 numbers that they stand for, before any scale."""

import torch
from torch import Tensor

from riffle8.formats import Format


def encode(values: Tensor, format: Format) -> Tensor:
    """The nearest code, ties to even, for float32 values that are in range or NaN."""
    if not format.is_float:
        return values.nan_to_num(0.0).round_().to(torch.int8)
    codes = values.to(format.dtype)
    # A NaN's sign differs between processors. One byte for all keeps backends bit-equal.
    codes.view(torch.uint8).masked_fill_(values.isnan(), format.nan_code)
    return codes


def round_stochastically(values: Tensor, format: Format, noise: Tensor) -> Tensor:
    """Move each value to a neighbouring code, the nearer one more often, so without bias."""
    magnitude = values.abs()
    if format.is_float:
        power_of_two = (magnitude.view(torch.int32) & 0x7F800000).view(torch.float32)
        smallest_normal = 2.0 ** (1 - format.bias)
        spacing = power_of_two.clamp_min(smallest_normal) * 2.0**-format.mantissa_bits
    else:
        spacing = torch.ones_like(magnitude)
    steps = magnitude / spacing
    below = steps.floor()
    return ((below + (noise < steps - below)) * spacing).copysign(values)
