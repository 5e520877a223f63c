"""Plain Triton kernels, for any NVIDIA or AMD GPU."""

from riffle8.backends.gpu.linear import TritonLinear
from riffle8.backends.gpu.quantize import TritonQuantize

KERNELS = (TritonQuantize(), TritonLinear())
