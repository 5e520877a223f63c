"""Estimating how much of a model's loss each 8-bit layer causes.

A small error `e` in a layer's output adds `(g . e)^2 / 2` to the loss, where `g` is the gradient
there of the measure's probe. So one backward pass ranks all layers, where trying them one by one
would take a forward pass for each.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from riffle8.convert.linear_weights import first_input
from riffle8.nn.linear import Linear, TransposedLinear
from riffle8.tools.tasks import Example, Task

_FITTING_ROUNDS = 8


@dataclass(frozen=True)
class LayerLoss:
    name: str
    loss: float


def layer_losses(
    task: Task, model: Any, reference: Any, examples: Sequence[Example]
) -> list[LayerLoss]:
    """The model's 8-bit layers, worst first."""
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, Linear)}
    originals = {layer: _original(reference, name, layer) for layer, name in names.items()}
    # Fitting is slow, and its factors are small.
    factors = functools.cache(lambda layer: _fit(originals[layer], layer.weight.dequantize()))
    totals: dict[str, float] = defaultdict(float)
    probes: list[tuple[str, Tensor]] = []

    def add_probe(layer: Any, args: tuple, kwargs: dict, y: Tensor) -> Tensor:
        with torch.no_grad():
            of_rows, of_columns = factors(layer)
            weight = originals[layer].to(of_rows) * of_rows * of_columns
            weight = weight.t() if isinstance(layer, TransposedLinear) else weight
            bias = None if layer.bias is None else layer.bias.float()
            error = y - F.linear(first_input(args, kwargs).float(), weight, bias)
        # The gradient of a zero that multiplies the error is `g . e`, token by token.
        probe = y.new_zeros((*y.shape[:-1], 1), requires_grad=True)
        probes.append((names[layer], probe))
        return y + probe * error.to(y.dtype)

    generator, rows = torch.Generator().manual_seed(0), 0
    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(add_probe, with_kwargs=True))
        for example in examples:
            outputs = task.outputs(model, example).float()
            if not probes:
                return []
            signs = torch.randint(2, outputs.shape, generator=generator, dtype=torch.int8) * 2 - 1
            sums = task.measure.probe(outputs, signs.to(outputs))
            zeros = [each for _, each in probes]
            slopes = torch.autograd.grad(sums.sum(), zeros, materialize_grads=True)
            for (name, _), slope in zip(probes, slopes, strict=True):
                # The errors of all tokens meet in a single result, and are partly the same.
                parts = slope.float().sum() if len(sums) == 1 else slope.float()
                totals[name] += parts.square().sum().item() / 2
            rows += len(sums)
            probes.clear()
    losses = [LayerLoss(name, total / rows) for name, total in totals.items()]
    return sorted(losses, key=lambda each: -each.loss)


def _original(reference: nn.Module, name: str, layer: Linear) -> Tensor:
    try:
        weight = reference.get_parameter(f"{name}.weight")
    except AttributeError as error:
        raise ValueError(f"the reference is another model: it has no {name}") from error
    if weight.shape != layer.weight.shape:
        raise ValueError(f"the reference is another model: its {name} has another shape")
    return weight


def _fit(original: Tensor, quantized: Tensor) -> list[Tensor]:
    """Factors for the rows and the columns of `original`, since smoothing is no loss."""
    fitted = original.to(quantized, copy=True)
    factors = [torch.ones_like(fitted[:, :1]), torch.ones_like(fitted[:1])]
    for axis in (0, 1) * _FITTING_ROUNDS:
        ratio = (fitted * quantized).sum(axis, True) / fitted.square().sum(axis, True)
        fitted *= ratio.nan_to_num_(1.0)
        factors[1 - axis] *= ratio
    return factors
