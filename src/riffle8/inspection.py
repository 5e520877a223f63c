"""`explain`, for a product or for a model."""

import torch
from torch import Tensor, nn

from riffle8.functional import explain_linear
from riffle8.models.fusion import explain_fusion
from riffle8.tensor import PackedTensor


def explain(
    x: Tensor | nn.Module,
    w: PackedTensor | None = None,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> str:
    """The kernels and configurations that `linear(x, w, ...)` runs, and why no others.

    For a model in place of x and w: what is fused in it, and why the rest is not.
    """
    if isinstance(x, nn.Module):
        if w is not None:
            raise TypeError("explain takes either a model alone, or an input and a weight")
        return explain_fusion(x)
    return explain_linear(x, w, bias, out_dtype, fast_accum)
