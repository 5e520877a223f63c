"""`explain`, for a product or for a model."""

import torch
from torch import Tensor, nn

from riffle8.convert.float_weights import count_weights, float_weights, is_8_bit, share_in_8_bits
from riffle8.functional import explain_linear
from riffle8.models.fusion import explain_fusion
from riffle8.nn.experts import Experts
from riffle8.nn.linear import Linear
from riffle8.tensor import PackedTensor

_MOST_LISTED = 5


def explain(
    x: Tensor | nn.Module,
    w: PackedTensor | None = None,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> str:
    """The kernels and configurations that `linear(x, w, ...)` runs, and why no others.

    For a model in place of x and w: the share of its weights in 8 bits and the largest that are
    not; then what is fused in it, and why the rest is not.
    """
    if isinstance(x, nn.Module):
        if w is not None:
            raise TypeError("explain takes either a model alone, or an input and a weight")
        return "\n".join((*_explain_weights(x), *explain_fusion(x).splitlines()))
    return explain_linear(x, w, bias, out_dtype, fast_accum)


def _explain_weights(model: nn.Module) -> list[str]:
    converted = [each for each in model.modules() if any(map(is_8_bit, each.parameters(False)))]
    lines = [
        f"{sum(isinstance(each, Linear) for each in converted)} linear layers have 8-bit weights"
    ]
    if experts := sum(isinstance(each, Experts) for each in converted):
        lines.append(f"{experts} layers of experts have 8-bit weights")
    if not (total := count_weights(model)):
        return lines
    left = float_weights(model)[:_MOST_LISTED]
    summary = f"{share_in_8_bits(model):.1%} of {total:,} weights are in 8 bits"
    lines.append(f"{summary}; the largest that are not:" if left else summary)
    return lines + [f"  {each.size / total:5.1%}  {each.pattern}: {each.kind}" for each in left]
