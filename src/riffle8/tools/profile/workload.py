"""A call of `linear` as a user describes it, and the problems that it gives the kernels."""

from dataclasses import dataclass, replace

import torch

from riffle8.blocks import Block
from riffle8.formats import FORMATS, dtype_name
from riffle8.hardware import Capabilities
from riffle8.layouts import layout_named
from riffle8.ops.linear_plan import Signature, as_kernels_give_it, pose_problems
from riffle8.ops.storage import Spec, best_layout
from riffle8.problem import LinearProblem, QuantizeProblem
from riffle8.rotation import check_rotation


@dataclass(frozen=True)
class Workload:
    """`x @ w.T` for x `[m, k]` and w `[n, k]`."""

    m: int
    n: int
    k: int
    w_dtype: torch.dtype
    x_dtype: torch.dtype  # an 8-bit one, or floats that are quantized on the way in
    w_block: str | Block = "row"
    x_block: str | Block = "row"  # as in an InputRule
    out_dtype: torch.dtype = torch.bfloat16
    bias_dtype: torch.dtype | None = None
    layout: str = "auto"
    weight_only: bool = False
    static: bool = False
    zero_point: bool = False
    fast_accum: bool = False
    amax: bool = False
    rotation: int | None = None

    def __post_init__(self) -> None:
        x, w = dtype_name(self.x_dtype), dtype_name(self.w_dtype)
        if min(self.m, self.n, self.k) < 1:
            raise ValueError(f"M, N and K must be positive, got {self.m}, {self.n} and {self.k}")
        if self.w_dtype not in FORMATS:
            raise ValueError(f"the weight must have an 8-bit dtype, got {w}")
        if self.x_dtype in FORMATS and (self.x_dtype == torch.int8) != (self.w_dtype == torch.int8):
            raise ValueError(f"FP8 and INT8 cannot be multiplied: x is {x} and w is {w}")
        quantizes_x = self.x_dtype in FORMATS or self.x_block != "row" or self.static
        if self.weight_only and (quantizes_x or self.zero_point):
            raise ValueError("a weight-only product takes floats, with no scale or zero point")
        if self.zero_point and self.w_dtype != torch.int8:
            raise ValueError(f"a zero point needs an INT8 weight, got {w}")
        if check_rotation(self.rotation) and not self.from_floats:
            raise ValueError("the quantizer rotates, so a rotation needs x in floats, to quantize")
        if self.static and self.x_block not in ("row", "tensor"):
            raise ValueError(f"a static scale is for all of x, not for blocks of {self.x_block}")

    @property
    def from_floats(self) -> bool:
        """Whether quantizing x is part of the call."""
        return self.x_dtype not in FORMATS and not self.weight_only

    def problems(self, hardware: Capabilities) -> tuple[QuantizeProblem | None, LinearProblem]:
        """How x becomes codes, if it does, and the product: the same as `linear` would pose."""
        layout = best_layout(hardware).name if self.layout == "auto" else self.layout
        rule = None if self.weight_only else self.x_block
        spec = Spec(self.w_block, layout_named(layout).name, False, rule, not self.zero_point)
        spec = spec._replace(rotation=self.rotation)
        anywhere = torch.device("meta")  # `hardware` stands for the device
        call = Signature(
            x_shape=(self.m, self.k),
            x_dtype=torch.bfloat16 if self.x_dtype in FORMATS else self.x_dtype,
            x_device=anywhere,
            x_block=None,
            w_shape=(self.n, self.k),
            w_dtype=self.w_dtype,
            w_device=anywhere,
            w_spec=spec,
            static_scale=self.static,
            static_zero_point=self.zero_point,
            bias=None if self.bias_dtype is None else ((self.n,), self.bias_dtype, anywhere),
            out_dtype=self.out_dtype,
            fast_accum=self.fast_accum,
            returns_amax=self.amax,
        )
        inputs, product = pose_problems(
            as_kernels_give_it(call, has_epilogue=hardware.is_gpu), hardware
        )
        if inputs is None or self.from_floats:
            return inputs, product
        # Codes that come ready need not have the weight's format.
        return replace(inputs, format=FORMATS[self.x_dtype]), replace(product, x_dtype=self.x_dtype)
