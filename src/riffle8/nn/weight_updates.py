"""Letting `load_state_dict` take codes and scales as a checkpoint stores them."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from riffle8.blocks import Block, block_grid
from riffle8.formats import FORMATS, Format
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
from riffle8.ops.input_rule import InputRule
from riffle8.tensor import PackedTensor


def take_stored_weight(state: dict[str, Any], prefix: str, current: PackedTensor) -> PackedTensor:
    """Remove a layer's scales from `state`, and give them to its codes.

    current: the layer's weight, whose orientation the result has.
    """
    codes = state[f"{prefix}weight"]
    name = _first_key(state, prefix, WEIGHT_SCALES)
    if name is None:
        raise ValueError(f"{prefix}weight holds 8-bit codes, but there is no {prefix}weight_scale")
    if codes.shape != current.shape:
        raise ValueError(
            f"{prefix}weight has shape {tuple(codes.shape)}, not {tuple(current.shape)}"
        )
    zero_point = state.pop(f"{prefix}weight_zero_point", None)
    if zero_point is not None and zero_point.float().any():
        raise ValueError(f"{prefix}weight_zero_point is not zero; weights must be symmetric")

    transposed = current._transposed
    matrix: Any = current.t() if transposed else current
    codes = codes.t() if transposed else codes
    block = _block_of(state[name], matrix)
    scale = weight_scale(name, state.pop(name), codes, block)
    mark = state.pop(f"{prefix}{ROTATION}", None)
    rotation = None if mark is None else stored_rotation(f"{prefix}{ROTATION}", mark)
    weight: Any = from_codes(
        codes.to(current.device), scale, block, dtype=current.dtype, rotation=rotation
    )
    rule, key = current.inputs, _first_key(state, prefix, INPUT_SCALES)
    is_static = rule is not None and rule.scale is not None
    # An input scale is for one format and rotation. Left in `state`, it is reported as unexpected.
    is_alike = (_format(codes), rotation) == (_format(current.packed), current.rotation)
    if rule and is_static and key and is_alike:
        weight = weight.with_inputs(_take_static_rule(state, prefix, key, rule))
    return weight.t() if transposed else weight


def _format(codes: Tensor) -> Format:
    return FORMATS[codes.dtype].in_dialect(fnuz=False)


def _first_key(state: dict[str, Any], prefix: str, names: tuple[str, ...]) -> str | None:
    return next((prefix + name for name in names if prefix + name in state), None)


def _block_of(scale: Tensor, matrix: PackedTensor) -> str | Block:
    """The layer's own block, unless the scales can only be the tensor's or the rows'."""
    if not fits_grid(scale.shape, block_grid(matrix.shape, matrix.block)):
        if scale.numel() == 1:
            return "tensor"
        if fits_grid(scale.shape, (len(matrix), 1)):
            return "row"
    return matrix.block


def _take_static_rule(state: dict[str, Any], prefix: str, name: str, rule: InputRule) -> InputRule:
    scale: Any = widen_scale(name, state.pop(name))
    stored = state.pop(f"{prefix}input_zero_point", None)
    zero_point = 0 if stored is None else int(stored.item())
    if zero_point and not rule.has_zero_point:
        raise ValueError(f"{prefix}input_zero_point is {zero_point}, but the layer has none")
    return replace(rule, scale=scale, zero_point=zero_point if rule.has_zero_point else None)
