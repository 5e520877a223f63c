"""A gated delta net. One token passes in riffle8's kernel, and a prompt in transformers' code."""

import functools
from typing import Any

from torch import Tensor

from riffle8.models.call import Call, CalledPart, Operand, Place, require
from riffle8.models.families import Family
from riffle8.models.merge import Spans
from riffle8.models.projections import project
from riffle8.ops.gated_delta import gated_delta
from riffle8.ops.target import Target
from riffle8.problem import DeltaHeads
from riffle8.runtime.watch import why_not_stock

_PROJECTIONS = {"by_part": ("qkv", "z", "b", "a"), "by_head": ("qkvz", "ba")}


class DeltaNet:
    def __init__(self, module: Any, family: Family, place: Place, shared: set[int]) -> None:
        for name in ("conv1d", "norm"):
            require(not (reason := why_not_stock(getattr(module, name))), f"{name} {reason}")
        is_silu = {module.activation, getattr(module.norm, "activation", "silu")} <= {
            "silu",
            "swish",
        }
        require(is_silu and module.conv1d.bias is None, "it has a bias, or an activation but SiLU")
        names = [f"in_proj_{each}" for each in _PROJECTIONS[str(family.delta_net)]]
        self._module, self._called = module, CalledPart(module, place, "")
        self._inputs = project(module, names, shared)
        self._output = project(module, ["out_proj"], shared)

    def _layer(self, call: Call) -> Any:
        """The cache's, if this is one token that only moves its state on."""
        layer = call.step and call.cache.layers[self._module.layer_idx]
        if not layer or layer.record_past or not layer.has_previous_state[0]:
            return None
        states = layer.conv_states[0], layer.recurrent_states[0]
        is_usual = states[0].shape[-1] == self._module.conv_kernel_size
        return layer if is_usual and all(each.is_contiguous() for each in states) else None

    def target(self, call: Call) -> Target | None:
        return self._inputs.target if self._layer(call) else None

    def __call__(self, x: Operand, call: Call) -> Tensor:
        module, layer = self._module, self._layer(call)
        if layer is None:
            return self._called(x, call)
        projected, spans = self._inputs(x, call.dtype)
        sizes = module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim
        heads = _laid_out(spans, *sizes, module.norm.variance_epsilon)
        weights = module.conv1d.weight, module.A_log, module.dt_bias, module.norm.weight
        y = gated_delta(projected, heads, *weights, layer.conv_states[0], layer.recurrent_states[0])
        y = self._output(Operand(y), call.dtype)[0]
        if hasattr(layer, "increase_count"):
            layer.increase_count(0)
        return y

    def __str__(self) -> str:
        kernel = "the convolution, the delta rule and the gated norm are one kernel for one token"
        return f"{self._inputs.describe('its input projections')}; {kernel}"


@functools.cache
def _laid_out(
    spans: Spans, key_heads: int, value_heads: int, key_size: int, value_size: int, eps: float
) -> DeltaHeads:
    group, first = value_heads // key_heads, [start for start, _ in spans]
    values = group * value_size  # of one key head
    if len(spans) == 4:
        starts = 0, key_heads * key_size, 2 * key_heads * key_size, *first[1:]
        strides = key_size, key_size, values, values, group, group
    else:
        starts = 0, key_size, 2 * key_size, 2 * key_size + values, first[1], first[1] + group
        strides = *[2 * key_size + 2 * values] * 4, 2 * group, 2 * group  # type: ignore[assignment]
    return DeltaHeads(key_heads, group, key_size, value_size, starts, strides, sum(spans[-1]), eps)
