"""The way into a part: the residual sum, an RMS norm and the quantizer, as one kernel."""

from typing import Any

import torch
from torch import Tensor

from riffle8.models.call import NotFusableError, Operand, require
from riffle8.ops.add_rmsnorm_quantize import Norm, add_rmsnorm_quantize
from riffle8.ops.target import Target
from riffle8.runtime.watch import why_not_stock


def read_norm(module: Any, offset: float, like: Tensor, size: int) -> Norm:
    """`like` has the dtype and device of its input, and `size` is for one that has no weight."""
    is_named_so = type(module).__name__.endswith(("RMSNorm", "L2Norm"))
    require(is_named_so and not any(module.children()), "is no plain RMS norm")
    require(not (reason := why_not_stock(module)), str(reason))
    eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    weight = getattr(module, "weight", None)
    if weight is None:
        return Norm(like.new_ones(size), eps, 0.0)
    require((weight.dtype, weight.device) == (like.dtype, like.device), "has another dtype")
    return Norm(weight, eps, offset)


class AddNorm:
    """Without a module, it only adds."""

    def __init__(self, module: Any, offset: float, like: Tensor) -> None:
        self._module, self._norm, self._reason = module, None, ""
        try:
            self._norm = read_norm(module, offset, like, like.shape[-1])
        except NotFusableError as reason:
            self._reason = str(reason)

    def __call__(
        self, x: Tensor, residual: Tensor | None, target: Target | None
    ) -> tuple[Operand, Tensor]:
        """The normalized sum, and the sum."""
        if self._norm is None:
            total = x if residual is None else torch.add(residual, x)
            return Operand(total if self._module is None else self._module(total)), total
        target = target or Target.floats(x.dtype)
        codes, scale, total = add_rmsnorm_quantize(x, residual, self._norm, target)
        return Operand(codes, scale), total

    def __bool__(self) -> bool:
        return self._module is not None

    def alone(self, x: Tensor) -> Tensor:
        return self(x, None, None)[0].values

    def __str__(self) -> str:
        return f"not fused, because it {self._reason}" if self._norm is None else "one kernel"
