"""A call of `linear` as a user describes it, and the problems that it gives the kernels."""

from dataclasses import dataclass, replace

import torch

from riffle8.blocks import Block, matrix_block
from riffle8.formats import FORMATS, dtype_name
from riffle8.hardware import Capabilities
from riffle8.layouts import layout_named
from riffle8.ops.storage import best_layout
from riffle8.problem import LinearProblem, QuantizeProblem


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
        if self.static and self.x_block not in ("row", "tensor"):
            raise ValueError(f"a static scale is for all of x, not for blocks of {self.x_block}")

    @property
    def from_floats(self) -> bool:
        """Whether quantizing x is part of the call."""
        return self.x_dtype not in FORMATS and not self.weight_only

    def problems(self, hardware: Capabilities) -> tuple[QuantizeProblem | None, LinearProblem]:
        """How x becomes codes, if it does, and the product: the same as `linear` would pose."""
        w_block = matrix_block(self.w_block, self.n, self.k)
        # A CPU's kernels give float32, from which `linear` makes an 8-bit output and the amax.
        leaves_epilogue = not hardware.is_gpu and (self.amax or self.out_dtype in FORMATS)
        product = LinearProblem(
            hardware,
            self.m,
            self.n,
            self.k,
            x_dtype=self.x_dtype,
            x_block=None,
            w_dtype=self.w_dtype,
            w_block=w_block,
            layout=best_layout(hardware) if self.layout == "auto" else layout_named(self.layout),
            out_dtype=torch.float32 if leaves_epilogue else self.out_dtype,
            bias_dtype=self.bias_dtype,
            zero_point=self.zero_point,
            fast_accum=self.fast_accum,
            returns_amax=self.amax and not leaves_epilogue,
        )
        if self.weight_only:
            return None, product

        named = (1, w_block[1]) if self.x_block == "row" else self.x_block
        x_block = matrix_block("tensor" if self.static else named, self.m, self.k)
        inputs = QuantizeProblem(
            hardware,
            (self.m, self.k),
            self.x_dtype if self.from_floats else torch.bfloat16,
            FORMATS[self.w_dtype if self.from_floats else self.x_dtype],
            x_block,
            scaling="static" if self.static else "computed",
            zero_point=self.zero_point,
        )
        return inputs, replace(product, x_dtype=inputs.format.dtype, x_block=x_block)
