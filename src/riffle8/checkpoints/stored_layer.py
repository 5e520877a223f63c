"""One 8-bit layer or stack on disk: its codes, and the tensors that give them meaning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from riffle8.blocks import block_grid, ceil_div, resolve_block
from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.files import StoredTensor
from riffle8.checkpoints.formats.description import WHOLE_ROW, Description
from riffle8.convert.scheme import Scheme
from riffle8.functional import from_codes
from riffle8.nn.stored_scales import (
    INPUT_SCALES,
    ROTATION,
    WEIGHT_SCALES,
    fits_grid,
    stored_rotation,
    weight_scale,
    widen_scale,
)
from riffle8.ops.cuts import Cut, cut_storage
from riffle8.ops.input_rule import InputRule
from riffle8.tensor import PackedTensor, storage_of

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class StoredLayer:
    name: str  # of the module, as on disk
    codes: StoredTensor
    unpacked_shape: StoredTensor | None  # of codes that are packed in int32 words
    scale: StoredTensor
    weight_zero_point: StoredTensor | None
    input_scale: StoredTensor | None
    input_zero_point: StoredTensor | None
    rotation: StoredTensor | None

    @property
    def weight_name(self) -> str:
        return self.codes.name.removesuffix("_packed")

    @property
    def tensors(self) -> list[StoredTensor]:
        return [each for each in vars(self).values() if isinstance(each, StoredTensor)]

    @property
    def size(self) -> int:
        """How many codes the header shows, with any that pad a last word."""
        return self.codes.nbytes

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weight, as its module holds it."""
        if self.unpacked_shape is None:
            return self.codes.shape
        shape = tuple(self.unpacked_shape.read(_CPU, torch.int64).flatten().tolist())
        words = (shape[0], ceil_div(shape[1], 4)) if len(shape) == 2 else None
        if self.codes.dtype_code != "I32" or self.codes.shape != words:
            raise CheckpointError(f"{self.codes} does not hold 8-bit codes of shape {shape}")
        return shape

    def scheme(self, description: Description, aliases: Sequence[str] = ()) -> Scheme:
        """Its scheme, checked against the tensors that it has."""
        scheme = description.scheme_of((self.name, *aliases))
        if scheme is None:
            raise CheckpointError(
                f"{self.codes} is {self.codes.dtype_code}, but the configuration gives it no scheme"
            )
        if (scheme.dtype == "fp8") != self.codes.dtype_code.startswith("F8"):
            raise CheckpointError(
                f"{self.codes} is {self.codes.dtype_code}, but the configuration says "
                f"{scheme.dtype}"
            )
        if scheme.rotation and self.rotation is None:
            raise _lacks(self.codes, f"{self.name}.{ROTATION}")
        if self.rotation is not None and not scheme.rotation:
            raise CheckpointError(f"{self.rotation} marks rotated codes, but their format does not")
        # Mistral's block checkpoints hold input scales that their configuration does not use.
        is_spare = self.input_scale is not None and self.input_scale.name.endswith(".qscale_act")
        if is_spare and isinstance(scheme.block, tuple) and not scheme.static:
            return scheme
        if self.input_scale is None:
            if scheme.static:
                raise _lacks(self.codes, f"{self.name}.input_scale")
            if self.input_zero_point is not None:
                raise CheckpointError(f"{self.input_zero_point} has no input_scale beside it")
            return scheme
        symmetric = scheme.inputs is None or scheme.inputs.symmetric
        if not symmetric and self.input_zero_point is None:
            raise _lacks(self.codes, f"{self.name}.input_zero_point")
        return replace(scheme, inputs=InputRule("tensor", symmetric=symmetric), static=True)

    def read(
        self,
        scheme: Scheme,
        device: torch.device,
        dtype: torch.dtype,
        cut: Cut | None,
        *,
        transposed: bool,
    ) -> PackedTensor:
        """The weight as `[N, K]` in the plain layout. `transposed`: it is stored as `[K, N]`."""
        assert cut is None or not transposed
        if cut is not None and cut.breaks(scheme.rotation):
            whole = storage_of(self.read(scheme, device, dtype, None, transposed=False))
            return PackedTensor(cut_storage(whole, cut), dtype)
        shape = self.shape[::-1] if transposed else self.shape
        grid = block_grid(shape, resolve_block(scheme.block, shape))
        if not fits_grid(self.scale.shape, grid):
            raise CheckpointError(
                f"{self.scale} has shape {self.scale.shape}, but a weight of shape {shape} with "
                f"block={scheme.block!r} has {grid} scales"
            )
        if self.weight_zero_point is not None and self.weight_zero_point.read(_CPU).float().any():
            raise CheckpointError(
                f"{self.weight_zero_point} is not zero; asymmetric weights cannot be read"
            )
        codes = self._read_codes(device, cut)
        codes = codes.t() if transposed else codes
        try:
            scale, block = widen_scale(str(self.scale), self.scale.read(_CPU)), scheme.block
            if cut is not None:
                scale, block = cut.scales(scale.reshape(grid), block, shape)
            scale = weight_scale(str(self.scale), scale, codes, block)
            rule, mark = self._input_rule(scheme, shape[1]), self.rotation
            rotation = None if mark is None else stored_rotation(str(mark), _single(mark))
        except ValueError as error:
            raise CheckpointError(str(error)) from error
        return from_codes(codes, scale, block, dtype=dtype, rotation=rotation).with_inputs(rule)

    def _read_codes(self, device: torch.device, cut: Cut | None) -> Tensor:
        if self.codes.dtype_code != "I32":
            return self.codes.read(device, None, cut)
        # Four to a word, lowest byte first, each with 128 added.
        codes = self.codes.mapped().view(torch.uint8)[:, : self.shape[1]]
        return ((codes if cut is None else cut.of(codes)).to(device) ^ 0x80).view(torch.int8)

    def _input_rule(self, scheme: Scheme, k: int) -> InputRule | None:
        rule = scheme.inputs
        if rule is None or self.input_scale is None or not scheme.static:
            if rule is not None and rule.block[-1] == WHOLE_ROW:
                return replace(rule, block=(int(rule.block[0]), k))
            return rule
        scale = widen_scale(str(self.input_scale), _single(self.input_scale)).item()
        if scale == 0:
            raise CheckpointError(f"{self.input_scale} must be positive and finite, but holds 0")
        zero = 0.0 if self.input_zero_point is None else _single(self.input_zero_point).item()
        if zero == 0 and rule.symmetric:
            return InputRule("tensor", scale)
        if scheme.dtype != "int8" or zero not in range(-128, 128):
            raise CheckpointError(
                f"{self.input_zero_point} is {zero}, which {scheme.dtype} inputs cannot have"
            )
        return InputRule("tensor", scale, int(zero), symmetric=False)


@dataclass(frozen=True)
class LayerSource:
    """An 8-bit layer on disk, with the scheme and orientation that its module gives it."""

    stored: StoredLayer
    scheme: Scheme
    transposed: bool

    def read(
        self, device: torch.device, dtype: torch.dtype, cut: Cut | None = None
    ) -> PackedTensor:
        return self.stored.read(self.scheme, device, dtype, cut, transposed=self.transposed)


def take_layer(weight: str, tensors: dict[str, StoredTensor]) -> StoredLayer:
    """Remove the codes called `weight` and their scales from `tensors`, and return them."""
    # A stack of experts is a parameter and no module, so its scales are as in down_proj_scale.
    is_parameter = weight.endswith("_proj")
    name, separator = (weight, "_") if is_parameter else (weight.rpartition(".")[0], ".")

    def take(*parts: str) -> StoredTensor | None:
        found = [key for part in parts if (key := f"{name}{separator}{part}") in tensors]
        if len(found) > 1:
            raise CheckpointError(f"{tensors[found[1]]} is unexpected beside {found[0]}")
        return tensors.pop(found[0]) if found else None

    codes = tensors.pop(weight) if is_parameter else take("weight", "weight_packed")
    assert codes is not None
    if len(codes.shape) not in (2, 3) or 0 in codes.shape:
        raise CheckpointError(
            f"{codes} has shape {codes.shape}; an 8-bit weight must be a matrix or a stack of them"
        )
    shape = None
    if codes.name.endswith("_packed") and (shape := take("weight_shape")) is None:
        raise _lacks(codes, f"{name}.weight_shape")
    if (scale := take(*WEIGHT_SCALES)) is None:
        raise _lacks(codes, f"{name}{separator}weight_scale")
    take("input_scale_ub")  # FBGEMM's copy of a number that the configuration holds
    inputs = take(*INPUT_SCALES), take("input_zero_point")
    return StoredLayer(
        name, codes, shape, scale, take("weight_zero_point"), *inputs, take(ROTATION)
    )


def _single(stored: StoredTensor) -> Tensor:
    if math.prod(stored.shape) != 1:
        raise CheckpointError(f"{stored} has shape {stored.shape}, but must be a single number")
    return stored.read(_CPU)


def _lacks(codes: StoredTensor, name: str) -> CheckpointError:
    return CheckpointError(f"{codes.file.parent} lacks the tensor {name}")
