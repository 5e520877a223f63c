"""Choosing layers to leave in 16 bits, so that the servers still read the model."""

from collections.abc import Sequence

from torch import nn

from riffle8.checkpoints.merged_layers import differing_layers
from riffle8.nn.linear import Linear


def with_merged_layers(model: nn.Module, names: Sequence[str]) -> list[str]:
    """`names`, and each 8-bit layer that vLLM and SGLang would then multiply with a float one."""
    stays_8_bit = {
        name: isinstance(layer, Linear) and name not in names
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
    }
    return [*names, *(name for name in differing_layers(stays_8_bit) if stays_8_bit[name])]
