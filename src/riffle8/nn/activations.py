"""Which activations `silu_mul_quantize` can stand in for."""

import torch.nn.functional as F
from torch import nn

from riffle8.compat.modules import has_hook

# By name, so that models from elsewhere do not import transformers.
_OF_TRANSFORMERS = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def fused_activation(activation: object) -> str | None:
    """The kernel's name for it. None, if it has to be called."""
    if not isinstance(activation, nn.Module):
        return "silu" if activation is F.silu else None
    kind = type(activation)
    if has_hook(activation) or "forward" in vars(activation):
        return None
    if kind.__module__ == "transformers.activations":
        return _OF_TRANSFORMERS.get(kind.__name__)
    return "silu" if kind is nn.SiLU else None
