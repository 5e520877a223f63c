"""Which activations the fused quantizers can stand in for."""

import torch.nn.functional as F
from torch import nn

from riffle8.compat.modules import has_hook

# By name, so that models from elsewhere do not import transformers.
_TRANSFORMERS = "transformers.activations"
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
    if kind.__module__ == _TRANSFORMERS:
        return _OF_TRANSFORMERS.get(kind.__name__)
    return "silu" if kind is nn.SiLU else None


def ungated_activation(activation: object) -> str | None:
    """The same for `gelu_quantize`, which knows one more."""
    kind = type(activation)
    is_quick = kind.__name__ == "QuickGELUActivation" and kind.__module__ == _TRANSFORMERS
    return "quick_gelu" if is_quick else fused_activation(activation)
