"""The definition of every operation, in PyTorch alone, and the last resort on any device."""

from riffle8.backends.reference.add_layernorm_quantize import ReferenceLayerNormQuantize
from riffle8.backends.reference.add_rmsnorm_quantize import ReferenceNormQuantize
from riffle8.backends.reference.attend import ReferenceAttend
from riffle8.backends.reference.experts import (
    ReferenceCombine,
    ReferenceRoute,
    ReferenceScatterQuantize,
    ReferenceSort,
)
from riffle8.backends.reference.gated_delta import ReferenceGatedDelta
from riffle8.backends.reference.grouped_linear import ReferenceGroupedLinear
from riffle8.backends.reference.linear import ReferenceLinear
from riffle8.backends.reference.prompt_attention import ReferencePromptAttention
from riffle8.backends.reference.quantize import (
    ReferenceDequantize,
    ReferenceQuantize,
    ReferenceScale,
)
from riffle8.backends.reference.rotary import ReferenceRotary
from riffle8.backends.reference.silu_mul_quantize import (
    ReferenceGeluQuantize,
    ReferenceSiluQuantize,
)

KERNELS = (
    ReferenceQuantize(),
    ReferenceScale(),
    ReferenceDequantize(),
    ReferenceNormQuantize(),
    ReferenceLayerNormQuantize(),
    ReferenceSiluQuantize(),
    ReferenceGeluQuantize(),
    ReferencePromptAttention(),
    ReferenceRotary(),
    ReferenceAttend(),
    ReferenceGatedDelta(),
    ReferenceLinear(),
    ReferenceGroupedLinear(),
    ReferenceRoute(),
    ReferenceSort(),
    ReferenceScatterQuantize(),
    ReferenceCombine(),
)
