"""Plain Triton kernels, for any NVIDIA or AMD GPU."""

from riffle8.backends.gpu.add_layernorm_quantize import TritonLayerNormQuantize
from riffle8.backends.gpu.add_rmsnorm_quantize import TritonNormQuantize
from riffle8.backends.gpu.attend import TritonAttend
from riffle8.backends.gpu.compute_scale import TritonScale
from riffle8.backends.gpu.dequantize import TritonDequantize
from riffle8.backends.gpu.experts import (
    TritonCombine,
    TritonRoute,
    TritonScatterQuantize,
    TritonSort,
)
from riffle8.backends.gpu.gated_delta import TritonGatedDelta
from riffle8.backends.gpu.grouped_linear import TritonGroupedLinear
from riffle8.backends.gpu.linear import TritonLinear
from riffle8.backends.gpu.linear_split_k import TritonSplitLinear
from riffle8.backends.gpu.quantize import TritonGeluQuantize, TritonQuantize, TritonSiluQuantize
from riffle8.backends.gpu.quantize_blocks import TritonBlockQuantize
from riffle8.backends.gpu.rotary import TritonRotary

KERNELS = (
    TritonQuantize(),
    TritonBlockQuantize(),
    TritonScale(TritonQuantize()),
    TritonScale(TritonBlockQuantize()),
    TritonDequantize(),
    TritonNormQuantize(),
    TritonLayerNormQuantize(),
    TritonSiluQuantize(),
    TritonGeluQuantize(),
    TritonRotary(),
    TritonAttend(),
    TritonGatedDelta(),
    TritonSplitLinear(),
    TritonLinear(),
    TritonGroupedLinear(),
    TritonRoute(),
    TritonSort(),
    TritonScatterQuantize(),
    TritonCombine(),
)
