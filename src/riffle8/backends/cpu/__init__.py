"""Products on a CPU, through torch's own kernels."""

from riffle8.backends.cpu.linear import IntegerLinear, WideningLinear

KERNELS = (IntegerLinear(), WideningLinear())
