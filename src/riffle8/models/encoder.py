"""The one encoder, which runs neighbouring layers of any family that has a row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from riffle8.models.call import Operand, first_result, parameter_names
from riffle8.models.encoder_layer import Sublayer, Visibility
from riffle8.ops.add_layernorm_quantize import add_layernorm_quantize
from riffle8.ops.target import Target


class Encoder(nn.Module):
    """It takes a layer's arguments, so the stack's own loop can call it in the place of many."""

    def __init__(
        self,
        layers: Sequence[Any],
        sublayers: Sequence[Sublayer],
        dtype: torch.dtype,
        *,
        implies_causal_mask: bool,
        returns_tuple: bool,
    ) -> None:
        super().__init__()
        self._layers, self._dtype = tuple(layers), dtype
        self._implies_causal_mask, self._returns_tuple = implies_causal_mask, returns_tuple
        self._parts = [each.part for each in sublayers]
        # A join leads into each part, and one more follows the last.
        norms, gains = [each.norm for each in sublayers], [None, *(s.gain for s in sublayers)]
        joins = [None, *norms] if norms[0].carries_normalized else [*norms, None]
        self._joins = [n and n._replace(x_gain=g) for n, g in zip(joins, gains, strict=True)]
        self._last_gain = gains[-1]
        projections = [each for part in self._parts for each in (part.inputs, part.output)]
        self.keeps_rows_apart = all(each.keeps_rows_apart for each in projections)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        names = parameter_names(self._layers[0].__class__)
        given = dict(zip(names[1:], args, strict=False), **kwargs)
        mask, bias = given.get("attention_mask"), given.get("position_bias")
        if not self._takes(x, mask) or (bias is not None and "position_bias" not in names):
            for layer in self._layers:
                x = first_result(layer(x, *args, **kwargs))
        else:
            is_causal = mask is None and self._implies_causal_mask and bool(given.get("is_causal"))
            if bias is not None:
                mask = bias if mask is None else bias + mask
            x = self.run(x, mask, is_causal)
        return (x,) if self._returns_tuple else x

    def _takes(self, x: Tensor, mask: Any) -> bool:
        if type(x) is not Tensor or x.dim() != 3 or not x.numel() or x.dtype != self._dtype:
            return False
        # Eager attention would add a mask of flags to its logits.
        kinds = (x.dtype, torch.bool) if self._implies_causal_mask else (x.dtype,)
        return mask is None or (type(mask) is Tensor and mask.dim() == 4 and mask.dtype in kinds)

    def run(self, x: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
        if mask is not None and mask.dtype is torch.bool and not mask.is_cpu:
            mask = _as_logits(mask, x.dtype)  # which torch's attention would do in every layer
        visibility, floats, residual = Visibility(mask, is_causal), Target.floats(x.dtype), None
        for join, part in zip(self._joins, self._parts, strict=False):
            operand = Operand(x)
            if join is None:
                residual = x
            else:
                target = part.inputs.target or floats
                codes, scale, residual = add_layernorm_quantize(x, residual, join, target)
                operand = Operand(codes, scale)
            x = part(operand, self._dtype, visibility)
        if (join := self._joins[-1]) is not None:
            return add_layernorm_quantize(x, residual, join, floats)[0]
        return torch.add(x if self._last_gain is None else x * self._last_gain, residual)  # type: ignore[arg-type]


def _as_logits(mask: Tensor, dtype: torch.dtype) -> Tensor:
    distinct = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:-1])]
    return torch.full_like(distinct, -torch.inf, dtype=dtype).masked_fill_(distinct, 0.0)
