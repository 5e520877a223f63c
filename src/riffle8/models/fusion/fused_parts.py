"""The fused forms of attention and of the gated MLP."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from riffle8.models.fusion.merge import merge
from riffle8.models.fusion.recognize import AttentionForm, MlpForm, is_silu
from riffle8.models.sharded_layers import RowParallel
from riffle8.nn.linear import Linear
from riffle8.ops.linear import linear
from riffle8.ops.ranks import Ranks
from riffle8.ops.rotary import rotary
from riffle8.ops.silu_mul_quantize import silu_mul_quantize
from riffle8.ops.storage import Storage
from riffle8.ops.target import Target
from riffle8.problem import Heads
from riffle8.tensor import storage_of


class Operand(NamedTuple):
    """A projection's input: floats, or codes with their scales."""

    values: Tensor
    scale: Tensor | None = None


class Projection:
    def __init__(self, weight: Storage, bias: Tensor | None, ranks: Ranks | None = None) -> None:
        self._weight, self._bias, self._ranks = weight, bias, ranks
        self.target = Target.input_of(weight)  # None if it takes only floats

    @staticmethod
    def of(layer: Linear) -> "Projection":
        weight = storage_of(layer.weight)  # type: ignore[arg-type]
        if isinstance(layer, RowParallel):
            return Projection(weight, layer.own_bias, layer.ranks)
        return Projection(weight, layer.bias)

    def __call__(self, x: Operand, dtype: torch.dtype) -> Tensor:
        scale, block = x.scale, None
        if scale is not None and self.target is not None:
            scale = scale.view(-1, scale.shape[-1])
            k, extents = self._weight.shape[1], self.target.block
            block = (x.values.numel() // k, k) if isinstance(extents, str) else (1, extents[-1])
        y = linear(x.values, scale, block, self._weight, self._bias, dtype, False)
        return y if self._ranks is None else self._ranks.sum(y)


class FusedMlp:
    def __init__(self, form: MlpForm) -> None:
        merged = merge(form.projections)
        self.first, self._down = Projection(merged.weight, merged.bias), Projection.of(form.down)
        self._size = form.down.in_features
        self._up_start = merged.starts[1] if len(merged.starts) > 1 else self._size
        self._activation = form.activation
        self._silu_target = self._down.target if is_silu(form.activation) else None

    def __call__(self, x: Operand, dtype: torch.dtype) -> Tensor:
        both = self.first(x, dtype)
        gate, up = both.narrow(-1, 0, self._size), both.narrow(-1, self._up_start, self._size)
        if self._silu_target is None:
            return self._down(Operand(self._activation(gate) * up), dtype)
        return self._down(Operand(*silu_mul_quantize(gate, up, self._silu_target)), dtype)

    def __str__(self) -> str:
        if self._silu_target is not None:
            return "gate and up are one product; SiLU, multiplying and quantizing are one kernel"
        cause = (
            "is hooked or is not SiLU"
            if self._down.target
            else "feeds a rule with no fused quantizer"
        )
        return f"gate and up are one product; the activation runs apart, as it {cause}"


class FusedAttention:
    def __init__(self, module: Any, form: AttentionForm) -> None:
        merged = merge(form.projections)
        self.first, self._output = (
            Projection(merged.weight, merged.bias),
            Projection.of(form.output),
        )
        self._module, self._form = module, form
        starts = merged.starts
        if len(starts) == 1:
            key_start = form.query_heads * form.head_size
            starts = (0, key_start, key_start + form.key_heads * form.head_size)
        norms = form.head_norms
        self._norm_weights = norms and (norms[0].weight, norms[1].weight)
        self._heads = Heads(
            form.query_heads,
            form.key_heads,
            form.head_size,
            key_start=starts[1],
            value_start=starts[2],
            width=merged.weight.shape[0],
            norm_eps=norms[0].eps if norms else 0.0,
            norm_weight_offset=norms[0].weight_offset if norms else 0.0,
        )
        # A configuration is slow to read, and a change to it ends the plan that holds this.
        self._outputs_weights = module.config.output_attentions
        self._implementation = module.config._attn_implementation

    def accepts(self, x: Tensor, arguments: dict[str, Any]) -> bool:
        angles, size = arguments.get("position_embeddings"), self._heads.head_size
        if angles is None or arguments.get("output_attentions", self._outputs_weights):
            return False
        cos = angles[0]
        if cos.dim() != 3 or cos.dtype != x.dtype or cos.device != x.device or cos.requires_grad:
            return False
        return cos.shape[2] == size or (cos.shape[2] < size and self._form.rotates_part)

    def __call__(
        self, x: Operand, dtype: torch.dtype, arguments: dict[str, Any], masks: dict[int, Any]
    ) -> Tensor:
        """`arguments` are the layer's. `masks` is shared by the layers of one forward pass."""
        module, form, heads = self._module, self._form, self._heads
        angles, mask = arguments.pop("position_embeddings"), arguments.pop("attention_mask", None)
        cache = arguments.pop(form.cache_name, None)
        projected = self.first(x, dtype)
        batch, tokens, _ = projected.shape

        position = getattr(cache, "write_position", None)
        if position is None:
            keys = projected.new_empty((batch, heads.key_heads, tokens, heads.head_size))
            values = torch.empty_like(keys)
        else:
            keys, values = (
                cache.layers[module.layer_idx].keys,
                cache.layers[module.layer_idx].values,
            )
        queries = rotary(projected, heads, angles, self._norm_weights, keys, values, position)
        if cache is not None and position is None:
            extras = {"kwargs": arguments} if form.cache_takes_kwargs else {}
            keys, values = cache.update(keys, values, module.layer_idx, **extras)

        function = ALL_ATTENTION_FUNCTIONS.get_interface(self._implementation, form.eager_attention)
        options = form.options | arguments
        is_plain = function is sdpa_attention_forward and not (
            options.get("dropout") or options.get("softcap") or "position_bias" in options
        )
        # With a GPU's default cache, transformers' own choice among torch's kernels stands.
        is_one_token = is_plain and tokens == 1 and (position is not None or queries.is_cpu)
        if is_one_token and (mask is None or _is_shared_by_heads(mask)):
            bias = None if mask is None else _additive(mask, dtype, masks)
            attended = _attend_one_token(queries, keys, values, bias, options.get("scaling"))
        else:
            attended, _ = function(module, queries.transpose(1, 2), keys, values, mask, **options)
        return self._output(Operand(attended.reshape(batch, tokens, -1)), dtype)

    def __str__(self) -> str:
        norms = "the heads' norms, " if self._norm_weights else ""
        return f"q, k and v are one product; {norms}rotating and caching are one kernel"


def _attend_one_token(
    queries: Tensor,  # [batch, 1, query_heads, head_size]
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    scale: float | None,
) -> Tensor:
    batch, _, heads, size = queries.shape
    if queries.is_cuda:
        # cuDNN splits a long cache among SMs, but only if it is told of the grouping.
        operands = queries.view(batch, heads, 1, size), keys, values, bias
        choice = torch._fused_sdp_choice(*operands, scale=scale, enable_gqa=True)
        if choice == SDPBackend.CUDNN_ATTENTION.value:
            return F.scaled_dot_product_attention(*operands, scale=scale, enable_gqa=True)
    # The queries that share a key head pass as its rows, so each key is read once.
    grouped = queries.view(batch, keys.shape[1], -1, size)
    return F.scaled_dot_product_attention(grouped, keys, values, bias, scale=scale)


def _is_shared_by_heads(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape[1:3] == (1, 1)


def _additive(mask: Tensor, dtype: torch.dtype, masks: dict[int, Any]) -> Tensor:
    """torch would convert a boolean mask anew in every layer."""
    if id(mask) not in masks:
        bias = torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill_(
            ~mask, -torch.inf
        )
        masks[id(mask)] = bias, mask  # which keeps the id taken
    return masks[id(mask)][0]
