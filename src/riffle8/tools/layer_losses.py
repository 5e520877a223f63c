"""Estimating how much of a model's KL divergence each 8-bit layer causes.

A small error `e` in a layer's output adds `(g . e)^2 / 2` to the divergence, where `g` is the
gradient there of the log-probability of a token drawn from the model. So one backward pass ranks
all layers, where trying them one by one would take a forward pass for each.
"""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from riffle8.convert.linear_weights import first_input
from riffle8.nn.linear import Linear, TransposedLinear
from riffle8.tools.evaluate import next_token_logits

_FITTING_ROUNDS = 8


@dataclass(frozen=True)
class LayerLoss:
    name: str
    kl_divergence: float


def layer_losses(model: Any, reference: Any, windows: Sequence[Tensor]) -> list[LayerLoss]:
    """The model's 8-bit layers, worst first."""
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, Linear)}
    originals = {layer: _original(reference, name, layer) for layer, name in names.items()}
    totals: dict[str, float] = defaultdict(float)
    probes: list[tuple[str, Tensor]] = []

    def add_probe(layer: Any, args: tuple, kwargs: dict, y: Tensor) -> Tensor:
        with torch.no_grad():
            weight = _rescaled(originals[layer], layer.weight.dequantize())
            weight = weight.t() if isinstance(layer, TransposedLinear) else weight
            bias = None if layer.bias is None else layer.bias.float()
            error = y - F.linear(first_input(args, kwargs).float(), weight, bias)
        # The gradient of a zero that multiplies the error is `g . e`, token by token.
        probe = y.new_zeros((*y.shape[:-1], 1), requires_grad=True)
        probes.append((names[layer], probe))
        return y + probe * error.to(y.dtype)

    generator = torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(add_probe, with_kwargs=True))
        for window in windows:
            logits = next_token_logits(model, window).float()
            if not probes:
                return []
            drawn = logits.detach().softmax(-1).cpu().multinomial(1, generator=generator)
            loss = F.cross_entropy(logits, drawn[:, 0].to(logits.device), reduction="sum")
            slopes = torch.autograd.grad(loss, [each for _, each in probes], materialize_grads=True)
            for (name, _), slope in zip(probes, slopes, strict=True):
                totals[name] += slope.float().square().sum().item() / 2
            probes.clear()
    tokens = sum(window.shape[1] - 1 for window in windows)
    losses = [LayerLoss(name, total / tokens) for name, total in totals.items()]
    return sorted(losses, key=lambda each: -each.kl_divergence)


def _original(reference: nn.Module, name: str, layer: Linear) -> Tensor:
    try:
        weight = reference.get_parameter(f"{name}.weight")
    except AttributeError as error:
        raise ValueError(f"the reference is another model: it has no {name}") from error
    if weight.shape != layer.weight.shape:
        raise ValueError(f"the reference is another model: its {name} has another shape")
    return weight


def _rescaled(original: Tensor, quantized: Tensor) -> Tensor:
    """`original` with rows and columns scaled to fit `quantized`, since smoothing is no loss."""
    fitted = original.to(quantized, copy=True)
    for axis in (0, 1) * _FITTING_ROUNDS:
        ratio = (fitted * quantized).sum(axis, True) / fitted.square().sum(axis, True)
        fitted *= ratio.nan_to_num(1.0)
    return fitted
