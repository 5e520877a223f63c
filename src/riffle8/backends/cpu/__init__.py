"""Kernels for a CPU: those of the native core, then products made of torch's own kernels."""

from riffle8.backends.cpu.add_layernorm_quantize import NativeLayerNormQuantize
from riffle8.backends.cpu.add_rmsnorm_quantize import NativeNormQuantize
from riffle8.backends.cpu.attend import NativeAttend
from riffle8.backends.cpu.experts import EXPERT_KERNELS
from riffle8.backends.cpu.gated_delta import NativeGatedDelta
from riffle8.backends.cpu.grouped_linear import GROUPED_KERNELS
from riffle8.backends.cpu.linear import NativeLinear, NativeQuantizeLinear
from riffle8.backends.cpu.linear_16bit import Native16BitLinear
from riffle8.backends.cpu.linear_torch import IntegerLinear, WideningLinear
from riffle8.backends.cpu.prompt_attention import NativePromptAttention
from riffle8.backends.cpu.quantize import NativeQuantize
from riffle8.backends.cpu.rotary import NativeRotary
from riffle8.backends.cpu.silu_mul_quantize import NativeGeluQuantize, NativeSiluQuantize

KERNELS = (
    NativeQuantize(),
    NativeNormQuantize(),
    NativeLayerNormQuantize(),
    NativeSiluQuantize(),
    NativeGeluQuantize(),
    NativePromptAttention(),
    NativeRotary(),
    NativeAttend(),
    NativeGatedDelta(),
    NativeQuantizeLinear(),
    NativeLinear(),
    IntegerLinear(),
    WideningLinear(),
    Native16BitLinear(),
    *GROUPED_KERNELS,
    *EXPERT_KERNELS,
)
