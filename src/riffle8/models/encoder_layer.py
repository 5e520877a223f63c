"""An encoder's layer, read from its modules as its row describes them."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from riffle8.models.call import NotFusableError, Operand, has_dropout, require
from riffle8.models.encoder_families import EncoderFamily
from riffle8.models.projections import Projections, project
from riffle8.nn.activations import ungated_activation
from riffle8.ops.add_layernorm_quantize import LayerNorm
from riffle8.ops.gelu_quantize import gelu_quantize
from riffle8.ops.prompt_attention import prompt_attention
from riffle8.ops.target import Target
from riffle8.runtime.watch import why_not_stock


class Visibility(NamedTuple):
    mask: Tensor | None  # as torch's attention takes it
    is_causal: bool


class SelfAttention:
    def __init__(self, module: Any, inputs: Projections, output: Projections) -> None:
        self.inputs, self.output = inputs, output
        self._size = getattr(module, "head_dim", None) or module.attention_head_size
        self._scale = getattr(module, "scaling", getattr(module, "scale", self._size**-0.5))

    def __call__(self, x: Operand, dtype: torch.dtype, visibility: Visibility) -> Tensor:
        projected, spans = self.inputs(x, dtype)
        queries, keys, values = (
            projected.narrow(2, *span).unflatten(2, (-1, self._size)).transpose(1, 2)
            for span in spans
        )
        mask, is_causal = visibility
        if queries.is_cpu:
            y = prompt_attention(queries, keys, values, mask, None, self._scale, None, is_causal)
        else:  # torch's kernels lay their result out by token, so it needs no copy
            y = F.scaled_dot_product_attention(
                queries, keys, values, mask, is_causal=is_causal, scale=self._scale
            )
            y = y.transpose(1, 2).flatten(2)
        return self.output(Operand(y), dtype)[0]

    def __str__(self) -> str:
        return f"attention: {self.inputs.describe('q, k and v')}; attending is one kernel"


class PlainMlp:
    def __init__(self, inputs: Projections, activation: str, output: Projections) -> None:
        self.inputs, self._activation, self.output = inputs, activation, output

    def __call__(self, x: Operand, dtype: torch.dtype, visibility: Visibility) -> Tensor:
        target = self.output.target or Target.floats(dtype)
        y = gelu_quantize(self.inputs(x, dtype)[0], target, self._activation)
        return self.output(Operand(*y), dtype)[0]

    def __str__(self) -> str:
        return f"MLP: {self._activation} and quantizing are one kernel"


class Sublayer(NamedTuple):
    part: SelfAttention | PlainMlp
    norm: LayerNorm  # after the part's residual sum, or before the part
    gain: Tensor | None


def read_layer(
    layer: nn.Module, family: EncoderFamily, like: Tensor, shared: set[int]
) -> list[Sublayer]:
    """Its attention, then its MLP. Projections that are hooked or adapted are called."""
    attention = find_path(layer, family.attention)
    inputs = [f"{attention}.{find_path(_at(layer, attention), p)}" for p in family.inputs.split()]
    output, up, activation, down = (find_path(layer, each) for each in (family.output, *family.mlp))
    _require_stock(layer, (*inputs, output, up, down))
    require(not getattr(_at(layer, attention), "is_causal", False), "its attention is causal")
    name = ungated_activation(_at(layer, activation))
    require(name, "its activation is neither a GELU nor SiLU")
    norms = [_read_norm(_at(layer, each), like, family.is_post_norm) for each in family.norms]
    gains = [_at(layer, each).lambda1 for each in family.gains] if family.gains else [None, None]
    _require_alike(like, gains, "a layer scale")

    qkv, out, first, second = (
        project(layer, names, shared) for names in (inputs, [output], [up], [down])
    )
    parts = SelfAttention(_at(layer, attention), qkv, out), PlainMlp(first, str(name), second)
    return list(map(Sublayer, parts, norms, gains))  # type: ignore[arg-type]


def find_path(owner: nn.Module, choices: str) -> str:
    for path in choices.split("|"):
        try:
            _at(owner, path)
        except AttributeError:
            continue
        return path
    raise NotFusableError(f"it has no {choices.partition('|')[0]}")


def _at(owner: nn.Module, path: str) -> Any:
    return attrgetter(path)(owner)


def _require_stock(layer: nn.Module, projections: Sequence[str]) -> None:
    within = tuple(f"{each}." for each in projections)
    for name, module in layer.named_modules():
        if not f"{name}.".startswith(within):
            require(not (reason := why_not_stock(module)), f"{name or 'it'} {reason}")
            require(not (module.training and has_dropout(module)), "it trains with dropout")


def _read_norm(module: Any, like: Tensor, is_post_norm: bool) -> LayerNorm:
    is_plain = type(module) is nn.LayerNorm and module.normalized_shape == like.shape[-1:]
    require(is_plain and module.weight is not None, "a norm is no plain LayerNorm")
    _require_alike(like, (module.weight, module.bias), "a norm")
    return LayerNorm(module.weight, module.bias, module.eps, is_post_norm)


def _require_alike(like: Tensor, tensors: Sequence[Tensor | None], owner: str) -> None:
    kinds = {(each.dtype, each.device) for each in (like, *tensors) if each is not None}
    require(len(kinds) == 1, f"{owner} has another dtype or device")
