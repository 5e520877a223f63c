"""How a float input to a weight is quantized."""

from dataclasses import dataclass

import torch
from torch import Tensor

from riffle8.blocks import Block, check_block
from riffle8.ops.arguments import positive_number


@dataclass(frozen=True)
class InputRule:
    """How `linear` quantizes a float input. The rule is stored with the weight.

    block: what shares a scale in the input, seen as `[M, K]`. "row" is one scale for each row
        and each of the weight's blocks along K.
    scale: one static scale for the whole input, in place of computed ones.
    zero_point: with a static scale, the INT8 code that stands for zero.
    symmetric: False computes an INT8 zero point beside each scale.
    amax_limit: a cap on the magnitude from which a scale is computed; larger values saturate.
    """

    block: str | Block = "row"
    scale: float | None = None
    zero_point: int | None = None
    symmetric: bool = True
    amax_limit: float | None = None

    def __post_init__(self) -> None:
        block = check_block(self.block)
        if isinstance(block, tuple) and len(block) > 2:
            raise ValueError(f"an input is seen as [M, K], so its block cannot be {block}")
        object.__setattr__(self, "block", block)
        if not isinstance(self.symmetric, bool):
            raise TypeError(f"symmetric must be True or False, got {self.symmetric!r}")
        if self.scale is not None:
            # Rounded as it will be stored, so that `w.with_inputs(rule).inputs == rule`.
            scale = positive_number("scale", self.scale)
            rounded = torch.tensor(scale, dtype=torch.float32, device="cpu").item()
            object.__setattr__(self, "scale", rounded)
        if self.amax_limit is not None:
            if self.scale is not None:
                raise ValueError("amax_limit bounds computed scales; this rule's scale is static")
            object.__setattr__(self, "amax_limit", positive_number("amax_limit", self.amax_limit))
        if self.zero_point is not None:
            if self.scale is None:
                raise ValueError(
                    "zero_point needs a static scale; for computed ones, pass symmetric=False"
                )
            object.__setattr__(self, "zero_point", _int8_code(self.zero_point))

    @property
    def has_zero_point(self) -> bool:
        return not self.symmetric if self.scale is None else self.zero_point is not None


def _int8_code(zero_point: object) -> int:
    if isinstance(zero_point, Tensor) and zero_point.numel() == 1:
        zero_point = zero_point.item()
    if type(zero_point) is not int or not -128 <= zero_point <= 127:
        raise ValueError(f"zero_point must be an integer from -128 to 127, got {zero_point!r}")
    return zero_point
