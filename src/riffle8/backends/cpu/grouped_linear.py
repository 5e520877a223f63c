"""Grouped products on a CPU. One expert's product already uses every core."""

from riffle8.backends.cpu.linear import NativeLinear
from riffle8.backends.cpu.linear_torch import IntegerLinear, WideningLinear
from riffle8.backends.reference.grouped_linear import ExpertByExpert

GROUPED_KERNELS = tuple(
    ExpertByExpert(dense) for dense in (NativeLinear(), IntegerLinear(), WideningLinear())
)
