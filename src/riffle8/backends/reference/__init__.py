"""The definition of every operation, in PyTorch alone, and the last resort on any device."""

from riffle8.backends.reference.linear import ReferenceLinear
from riffle8.backends.reference.quantize import ReferenceQuantize

KERNELS = (ReferenceQuantize(), ReferenceLinear())
