"""A decoder layer as stages, each of which takes and gives a last update and the residual stream.

Their sum is the hidden state. It is left to the next norm, whose kernel adds them for nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from riffle8.models.attention import Attention
from riffle8.models.call import (
    Call,
    CalledPart,
    NotFusableError,
    Part,
    Place,
    first_result,
    require,
)
from riffle8.models.delta_net import DeltaNet
from riffle8.models.families import Family
from riffle8.models.mlp import GatedMlp, RoutedExperts
from riffle8.models.norms import AddNorm
from riffle8.runtime.watch import why_not_stock

Stream = tuple[Tensor, Tensor | None]
Stage = Callable[[Tensor, Tensor | None, Call], Stream]


def _total(update: Tensor, residual: Tensor | None) -> Tensor:
    return update if residual is None else residual + update


@dataclass
class Block:
    name: str
    norm: AddNorm
    part: Part
    result_norm: AddNorm | None
    multiplier: float
    beside: Callable[[Tensor, Tensor], Tensor] | None = None  # takes the result and the stream

    def __call__(self, update: Tensor, residual: Tensor | None, call: Call) -> Stream:
        x, residual = self.norm(update, residual, self.part.target(call))
        update = self.part(x, call)
        if self.beside is not None:
            update = self.beside(update, residual)
        if self.result_norm is not None:
            update = self.result_norm.alone(update)
        return update if self.multiplier == 1 else update * self.multiplier, residual

    def __str__(self) -> str:
        norms = {"norm": self.norm, "result's norm": self.result_norm}
        lines = (f"\n{self.name}'s {name}: {each}" for name, each in norms.items() if each)
        return f"{self.name}: {self.part}{''.join(lines)}"


@dataclass
class CalledLayer:
    layer: Any
    place: Place
    reason: str

    def __call__(self, update: Tensor, residual: Tensor | None, call: Call) -> Stream:
        arguments = call.arguments_for(self.layer, self.place)
        return first_result(self.layer(_total(update, residual), **arguments)), None

    def __str__(self) -> str:
        return f"not fused, because it {self.reason}"


@dataclass
class Gemma4Extras:
    layer: Any
    place: Place

    def add_experts(self, dense: Tensor, stream: Tensor) -> Tensor:
        layer, tokens = self.layer, stream.flatten(0, 1)
        _, weights, choices = layer.router(tokens)
        routed = layer.experts(layer.pre_feedforward_layernorm_2(tokens), choices, weights)
        routed = layer.post_feedforward_layernorm_2(routed.view(stream.shape))
        return layer.post_feedforward_layernorm_1(dense) + routed

    def __call__(self, update: Tensor, residual: Tensor | None, call: Call) -> Stream:
        layer, x = self.layer, _total(update, residual)
        if call.per_layer_inputs is not None:
            own = call.per_layer_inputs[:, :, self.place.number]
            gated = layer.act_fn(layer.per_layer_input_gate(x)) * own
            x += layer.post_per_layer_input_norm(layer.per_layer_projection(gated))
        return x.mul_(layer.layer_scalar), None

    def __str__(self) -> str:
        return "its own inputs, experts and scalar: called"


@dataclass
class StageMaker:
    family: Family
    like: Tensor  # has the hidden states' dtype, device and width
    shared: set[int]  # the ids of weights that several layers use
    shares_keys: bool  # among layers
    mixer_fault: str | None  # why no attention may be fused

    def stages(self, layer: Any, place: Place) -> list[Stage]:
        if reason := why_not_stock(layer):
            return [CalledLayer(layer, place, reason)]
        family, mixer = self.family, getattr(layer, "linear_attn", None) or layer.self_attn
        mlp = getattr(layer, family.mlp_name)
        attention = _or_called(mixer, place, lambda: self._mixer(mixer, place))
        feed_forward = _or_called(mlp, None, lambda: self._mlp(mlp))
        first = self._block("attention", layer, family.attention_norms, attention)
        second = self._block("MLP", layer, family.mlp_norms, feed_forward)
        if not family.per_layer_extras:
            return [first, second]
        extras = Gemma4Extras(layer, place)
        second.beside = extras.add_experts if getattr(layer, "enable_moe_block", False) else None
        return [first, second, extras]

    def norm(self, owner: Any, name: str | None) -> AddNorm:
        return AddNorm(name and getattr(owner, name), self.family.norm_offset, self.like)

    def _block(self, name: str, layer: Any, norms: tuple, part: Part) -> Block:
        before, after = (self.norm(layer, each) for each in norms)
        multiplier = layer.residual_multiplier if self.family.residual_multiplier else 1
        return Block(name, before, part, after or None, multiplier)

    def _mixer(self, module: Any, place: Place) -> Part:
        require(not self.mixer_fault, str(self.mixer_fault))
        if place.kind == "linear_attention":
            require(self.family.delta_net, "its row does not describe it")
            return DeltaNet(module, self.family, place, self.shared)
        require(self.family.attention == "grouped", "its row does not describe it")
        is_lent = self.shares_keys and (module.is_kv_shared_layer or module.store_full_length_kv)
        require(not is_lent, "its keys and values are shared among layers")
        return Attention(module, self.family, place, self.like, self.shared)

    def _mlp(self, module: Any) -> Part:
        if hasattr(module, "experts"):
            return RoutedExperts(module, self.family)
        require(self.family.mlp == "gated", "its row does not describe it")
        return GatedMlp(module, self.shared)


def _or_called(module: Any, place: Place | None, fuse: Callable[[], Part]) -> Part:
    try:
        require(not (reason := why_not_stock(module)), f"it {reason}")
        return fuse()
    except NotFusableError as error:
        return CalledPart(module, place, str(error))
