"""What a fused operation quantizes its result to."""

import ast
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from riffle8.blocks import Block, BlockLike, block_grid, check_block, resolve_block
from riffle8.formats import FORMATS, Format, dtype_name
from riffle8.hardware import capabilities_of
from riffle8.ops.arguments import (
    Form,
    check_float_dtype,
    checked_limit,
    given_scale,
    kernel_dtype,
)
from riffle8.ops.storage import Storage
from riffle8.problem import QuantizeProblem, Scaling
from riffle8.rotation import check_rotation
from riffle8.tracing import concrete


class Target(NamedTuple):
    dtype: torch.dtype
    block: str | Block
    scaling: Scaling
    amax_limit: float | None
    rotation: int | None
    scale: Tensor | None  # unless it is computed

    @staticmethod
    def checked(
        x: Tensor,
        format: Format,
        block: BlockLike,
        scale: float | Tensor | None,
        amax_limit: float | None,
        rotation: int | None = None,
    ) -> "Target":
        """From a user's arguments for quantizing a tensor like x."""
        check_float_dtype("x's dtype", x.dtype)
        if x.dim() == 0:
            raise ValueError("x must have at least one dimension, got a scalar")
        resolve_block(block, x.shape)
        check_rotation(rotation)
        if scale is None:
            limit = checked_limit(amax_limit)
            return Target(format.dtype, check_block(block), "computed", limit, rotation, None)
        if amax_limit is not None:
            raise ValueError("amax_limit bounds a computed scale, so it cannot go with a given one")
        given = given_scale(scale, x.shape, block, x.device)
        return Target(format.dtype, check_block(block), "given", None, rotation, given)

    @staticmethod
    def floats(dtype: torch.dtype, block: str | Block = "row") -> "Target":
        """No quantizing. `dtype` is the input's own, and `block` only shares out the work."""
        return Target(dtype, block, "none", None, None, None)

    def scale_beside(self, computed: Tensor) -> Tensor | None:
        """The scale that goes with the result, given the tensor of `computed_grid`'s shape."""
        return computed if self.scaling == "computed" else self.scale

    @staticmethod
    def input_of(w: Storage) -> "Target | None":
        """What w's input rule asks for; None unless a row at a time can provide that."""
        spec = w.spec
        if spec.input_block is None or w.input_zero_point is not None:
            return None
        if w.input_scale is not None:
            return Target(w.packed.dtype, "tensor", "static", None, spec.rotation, w.input_scale)
        block = (1, w.block[-1]) if spec.input_block == "row" else spec.input_block
        if isinstance(block, str) or block[:-1] not in ((), (1,)) or not spec.input_symmetric:
            return None
        limit = spec.input_amax_limit
        return Target(w.packed.dtype, block[-1:], "computed", limit, spec.rotation, None)

    def for_product(self, codes: Tensor, scale: Tensor) -> tuple[Tensor, Block]:
        """The scales and the block of a result, as a product takes them. From `input_of` only."""
        rows, k = codes.shape[:-1].numel(), codes.shape[-1]
        if isinstance(self.block, str):
            return scale, (torch.sym_max(rows, 1), k)
        return scale if scale.dim() == 2 else scale.view(rows, scale.shape[-1]), (1, self.block[-1])

    def flat(self) -> tuple[str, Tensor | None]:
        """For an operator, which cannot take a block that may be a name or extents."""
        fields = self.block, self.scaling, concrete(self.amax_limit), self.rotation
        return repr((dtype_name(self.dtype), *fields)), self.scale

    @staticmethod
    def from_flat(rule: str, scale: Tensor | None) -> "Target":
        name, *fields = _parse(rule)
        return Target._make((getattr(torch, name), *fields, scale))

    def problem(self, x: Form) -> QuantizeProblem:
        shape, dtype, device = x
        return QuantizeProblem(
            capabilities_of(device),
            tuple(shape),
            kernel_dtype(dtype),
            FORMATS[torch.int8 if self.scaling == "none" else self.dtype],
            resolve_block(self.block, shape),
            scaling=self.scaling,
            amax_limit=self.amax_limit is not None,
            rotation=self.rotation,
        )

    def computed_grid(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the scales to compute: empty if none is."""
        if self.scaling != "computed":
            return (0,)
        return block_grid(shape, resolve_block(self.block, shape))


_parse = functools.cache(ast.literal_eval)
