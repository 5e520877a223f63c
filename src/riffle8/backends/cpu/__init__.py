"""Kernels for a CPU: those of the native core, then products made of torch's own kernels."""

from riffle8.backends.cpu.linear import NativeLinear, NativeQuantizeLinear
from riffle8.backends.cpu.linear_torch import IntegerLinear, WideningLinear
from riffle8.backends.cpu.quantize import NativeQuantize

KERNELS = (
    NativeQuantize(),
    NativeQuantizeLinear(),
    NativeLinear(),
    IntegerLinear(),
    WideningLinear(),
)
