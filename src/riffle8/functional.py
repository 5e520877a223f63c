"""The public functions on tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from riffle8.blocks import Block, BlockLike, block_grid, check_block, resolve_block
from riffle8.formats import FORMATS, HALF_DTYPES, Format, dtype_name, resolve_format
from riffle8.hardware import uses_fnuz
from riffle8.layouts import layout_named
from riffle8.ops import add_layernorm_quantize as layernorm_ops
from riffle8.ops import add_rmsnorm_quantize as norm_ops
from riffle8.ops import gelu_quantize as gelu_ops
from riffle8.ops import grouped_linear as grouped_ops
from riffle8.ops import linear as linear_ops
from riffle8.ops import quantize as quantize_ops
from riffle8.ops import silu_mul_quantize as silu_ops
from riffle8.ops.arguments import (
    check_float_dtype,
    check_tensor,
    finite_number,
    form_of,
    given_scale,
)
from riffle8.ops.quantize_input import quantize_input, target_apart
from riffle8.ops.storage import Storage, plain_storage
from riffle8.ops.target import Target
from riffle8.rotation import check_rotation
from riffle8.tensor import PackedTensor, can_orient, oriented, storage_of


def quantize(
    x: Tensor,
    dtype: str | torch.dtype = "fp8",
    block: BlockLike = "row",
    *,
    scale: float | Tensor | None = None,
    amax_limit: float | None = None,
    rows: int | Tensor | None = None,
    rounding: str = "nearest",
    generator: torch.Generator | None = None,
    rotation: int | None = None,
) -> PackedTensor:
    """x as 8-bit codes, with one float32 scale for each block.

    dtype: "fp8" (e4m3 in the device's dialect), "int8", or an 8-bit torch dtype.
    block: what shares a scale: "tensor", "row", "column", or extents such as (128, 128).
    scale: used in place of computed scales; values beyond its range saturate.
    amax_limit: a cap on the magnitude from which a scale is computed.
    rows: how many leading rows are valid. The rest affect no scale and become zeros.
    rounding: "nearest", or "stochastic" with numbers drawn from `generator`.
    rotation: 64 rotates each run of 64 along the last axis first, which evens out outliers.
    """
    x = _values(x)
    codes, scales = quantize_ops.quantize(
        x,
        _format(dtype, x),
        block,
        scale=scale,
        amax_limit=amax_limit,
        rows=rows,
        rounding=rounding,
        generator=generator,
        rotation=rotation,
    )
    return PackedTensor(plain_storage(codes, scales, check_block(block), rotation), x.dtype)


def compute_scale(
    x: Tensor,
    dtype: str | torch.dtype = "fp8",
    block: BlockLike = "row",
    *,
    amax_limit: float | None = None,
    rows: int | Tensor | None = None,
    rotation: int | None = None,
) -> Tensor:
    """The scales that `quantize` would compute."""
    x = _values(x)
    return quantize_ops.compute_scale(
        x, _format(dtype, x), block, amax_limit=amax_limit, rows=rows, rotation=rotation
    )


def from_codes(
    codes: Tensor,
    scale: float | Tensor | None,
    block: BlockLike,
    *,
    dtype: torch.dtype = torch.bfloat16,
    layout: str = "plain",
    shape: Sequence[int] | None = None,
    rotation: int | None = None,
    copy: bool = True,
) -> PackedTensor:
    """A PackedTensor with a copy of existing codes and scales. Nothing is requantized.

    dtype: the float type that the tensor stands for.
    layout, shape: the order of codes that come shuffled, and their shape before padding.
    rotation: the one that the values were given before they became these codes.
    copy: False shares the memory of both, which must be contiguous and in the plain layout.
    """
    check_tensor("codes", codes)
    check_float_dtype("dtype", dtype)
    order = layout_named(layout)
    if codes.dtype not in FORMATS and not (codes.dtype in HALF_DTYPES and scale is None):
        raise TypeError(
            f"codes must have an 8-bit dtype, or a 16-bit one and no scale; got {codes.dtype}. "
            "Use .view(dtype) to say what raw bytes mean"
        )
    if check_rotation(rotation) and codes.dtype not in FORMATS:
        raise ValueError(f"only 8-bit codes can be rotated, got {codes.dtype}")
    logical = tuple(codes.shape if shape is None else shape)
    if len(logical) not in (2, 3) and not (order.is_plain and logical):
        raise ValueError(f"codes in the {layout} layout cannot have shape {logical}")
    padded = order.incoming_shape(logical, codes)
    is_flat = codes.dim() < len(padded) and codes.numel() == torch.Size(padded).numel()
    if tuple(codes.shape) != padded and not is_flat:
        raise ValueError(
            f"a tensor of shape {logical} takes {padded} codes in the {layout} layout, "
            f"got {tuple(codes.shape)}"
        )
    if not copy:
        if not order.is_plain:
            raise ValueError(f"copy=False needs the plain layout, got {layout!r}")
        return PackedTensor(_shared_storage(codes, scale, logical, block, rotation), dtype)
    scales = given_scale(scale, logical, block, codes.device) if codes.dtype in FORMATS else None
    # Shuffled anew, so that whatever the padding held becomes zero.
    in_order = order.unshuffle(codes.detach().reshape(padded).contiguous(), logical)
    stored = plain_storage(in_order, scales, check_block(block), rotation)
    return PackedTensor(stored.packed_as(order), dtype)


def to_dialect(q: PackedTensor, dtype: str | torch.dtype) -> PackedTensor:
    """The same values in the OCP or the fnuz dialect of q's FP8 format, in the same layout."""
    stored = storage_of(_packed("q", q))
    source, target = FORMATS.get(stored.packed.dtype), _format(dtype, q)
    if source is None or source.in_dialect(fnuz=target.is_fnuz) != target:
        raise ValueError(
            f"{target.name} is not a dialect of {dtype_name(stored.packed.dtype)}; "
            "to change the format, quantize q.dequantize()"
        )
    converted = stored.in_dialect(target).packed_as(stored.layout)
    return PackedTensor(converted, q.dtype, q._transposed)


def preshuffle(w: Tensor, layout: str = "auto") -> PackedTensor:
    """A copy of the weight w in the order in which kernels read it.

    w: a PackedTensor, or a plain bfloat16 or float16 tensor; `[N, K]`, or `[E, N, K]` for experts.
    layout: a layout's name, or "auto" for the best layout and dialect wherever w is, or goes.
    """
    order = None if layout == "auto" else layout_named(layout)
    if check_tensor("w", w).dim() not in (2, 3):
        raise ValueError(f"w must have shape [N, K] or [E, N, K], got {tuple(w.shape)}")
    if isinstance(w, PackedTensor):
        stored = oriented(w)
    elif w.dtype in HALF_DTYPES:
        stored = plain_storage(w.detach(), None, "tensor")
    else:
        raise TypeError(
            f"w must be a PackedTensor or a 16-bit float tensor, got {w.dtype}; "
            "make one with r8.quantize or r8.from_codes"
        )
    return PackedTensor(stored.packed_as(order), w.dtype)


def linear(
    x: Tensor,
    w: PackedTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | str | None = None,
    out_scale: float | Tensor | None = None,
    return_amax: bool = False,
    fast_accum: bool = False,
) -> Any:
    """`x @ w.T + bias` for x `[..., K]` and w `[N, K]`.

    A float x is quantized to w's format as `w.inputs` says; a PackedTensor is used as it is.

    out_dtype: x's float dtype by default. An 8-bit one needs `out_scale`, and gives a PackedTensor.
    return_amax: return `(y, amax)`, with the largest magnitude of y before its last rounding.
    fast_accum: allow FP8 sums to stay in the tensor cores' shorter accumulators.
    """
    weight = oriented(_packed("w", w))
    wants_codes = isinstance(out_dtype, str) or out_dtype in FORMATS
    if not (wants_codes or return_amax or out_scale is not None):
        return multiply(x, weight, bias, out_dtype, fast_accum)  # type: ignore[arg-type]

    operand, scale, block = _operand(x, weight)
    dtype, given = _output_dtype(out_dtype, x), None
    if wants_codes != (out_scale is not None):
        raise ValueError(
            f"an 8-bit out_dtype and out_scale go together; got out_dtype={out_dtype!r} "
            f"{'without' if wants_codes else 'with'} out_scale"
        )
    if wants_codes:
        given = given_scale(out_scale, (1,) * x.dim(), "tensor", x.device, "out_scale")
    bias = None if bias is None else _values(bias, "bias")
    y, amax = linear_ops.linear_with_epilogue(
        operand, scale, block, weight, bias, dtype, fast_accum, given, return_amax
    )
    if given is not None:
        y = PackedTensor(plain_storage(y, given, "tensor"), x.dtype)
    return (y, amax) if return_amax else y


def grouped_linear(
    x: Tensor, w: PackedTensor, offsets: Tensor, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`x[start:end] @ w[e].T` for each expert e, with x `[T, K]` and w `[E, N, K]`.

    x is quantized as in `linear`. Rows past the last group become zeros.

    offsets: `[E]` integers on w's device, the row at which each expert's group ends. They are
        read there, and so are not checked: each is held between the one before it and T.
    """
    weight = oriented(_packed("w", w))
    operand, scale, block = _operand(x, weight)
    check_tensor("offsets", offsets)
    return grouped_ops.grouped_linear(operand, scale, block, weight, offsets, out_dtype or x.dtype)


def add_rmsnorm_quantize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float = 1e-6,
    dtype: str | torch.dtype = "fp8",
    block: BlockLike = "row",
    *,
    weight_offset: float = 0.0,
    smooth: Tensor | None = None,
    scale: float | Tensor | None = None,
    amax_limit: float | None = None,
    rotation: int | None = None,
) -> tuple[PackedTensor, Tensor]:
    """`(quantize(rmsnorm(h) * (weight + weight_offset) * smooth), h)` for `h = x + residual`.

    It takes one pass over memory. `weight_offset=1` is Gemma's norm. The rest is as in `quantize`.
    """
    x = _values(x)
    target = Target.checked(x, _format(dtype, x), block, scale, amax_limit, rotation)
    residual, smooth = _detached(residual, "residual"), _detached(smooth, "smooth")
    norm = norm_ops.Norm(
        _values(weight, "weight").detach(),
        finite_number("eps", eps, least=0.0),
        finite_number("weight_offset", weight_offset),
        smooth,
    )
    codes, scales, total = norm_ops.add_rmsnorm_quantize(x.detach(), residual, norm, target)
    return PackedTensor(plain_storage(codes, scales, target.block, rotation), x.dtype), total


def add_layernorm_quantize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    dtype: str | torch.dtype = "fp8",
    block: BlockLike = "row",
    *,
    modulation: tuple[Tensor, Tensor] | None = None,
    post_norm: bool = False,
    scale: float | Tensor | None = None,
    amax_limit: float | None = None,
    rotation: int | None = None,
) -> tuple[PackedTensor, Tensor]:
    """`(quantize(y), h)` for `h = x + residual` and `y = layer_norm(h) * weight + bias`.

    It takes one pass over memory. The rest is as in `quantize`.

    modulation: a diffusion block's `(scale, shift)`, which make `y * (1 + scale) + shift`. For x
        `[B, T, K]`, both are `[B, 1, K]`, `[1, 1, K]` or `[B, T, K]`.
    post_norm: return y in x's dtype in place of h, as the next residual of a post-norm layer.
    """
    x = _values(x)
    target = Target.checked(x, _format(dtype, x), block, scale, amax_limit, rotation)
    stretch = shift = None
    if modulation is not None:
        if not isinstance(modulation, (tuple, list)) or len(modulation) != 2:
            raise TypeError("modulation must be a pair of tensors, (scale, shift)")
        stretch, shift = (_values(each, "each part of modulation").detach() for each in modulation)
    norm = layernorm_ops.LayerNorm(
        _detached(weight, "weight"),
        _detached(bias, "bias"),
        finite_number("eps", eps, least=0.0),
        bool(post_norm),
        stretch=stretch,
        shift=shift,
    )
    codes, scales, carried = layernorm_ops.add_layernorm_quantize(
        x.detach(), _detached(residual, "residual"), norm, target
    )
    return PackedTensor(plain_storage(codes, scales, target.block, rotation), x.dtype), carried


def silu_mul_quantize(
    gate: Tensor,
    up: Tensor,
    dtype: str | torch.dtype = "fp8",
    block: BlockLike = "row",
    *,
    scale: float | Tensor | None = None,
    amax_limit: float | None = None,
    rotation: int | None = None,
) -> PackedTensor:
    """`quantize(silu(gate) * up)`, computed in float32 and in one pass over memory."""
    gate, up = _values(gate, "gate"), _values(up, "up")
    target = Target.checked(gate, _format(dtype, gate), block, scale, amax_limit, rotation)
    codes, scales = silu_ops.silu_mul_quantize(gate.detach(), up.detach(), target)
    return PackedTensor(plain_storage(codes, scales, target.block, rotation), gate.dtype)


def gelu_quantize(
    x: Tensor,
    dtype: str | torch.dtype = "fp8",
    block: BlockLike = "row",
    *,
    approximate: str = "none",
    scale: float | Tensor | None = None,
    amax_limit: float | None = None,
    rotation: int | None = None,
) -> PackedTensor:
    """`quantize(gelu(x))`, computed in float32 and in one pass. `approximate` is torch's."""
    x = _values(x)
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    target = Target.checked(x, _format(dtype, x), block, scale, amax_limit, rotation)
    activation = "gelu_tanh" if approximate == "tanh" else "gelu"
    codes, scales = gelu_ops.gelu_quantize(x.detach(), target, activation)
    return PackedTensor(plain_storage(codes, scales, target.block, rotation), x.dtype)


def multiply(
    x: Tensor,
    weight: Storage,
    bias: Tensor | None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """`linear` with a float result, for callers that already hold the weight's storage."""
    operand, scale, block = (x, None, None) if type(x) is Tensor else _operand(x, weight)
    if bias is not None and type(bias) is not torch.nn.Parameter:
        bias = _values(bias, "bias")
    if is_compiling() and scale is None and (target := target_apart(operand, weight, bias)):
        codes, scale = quantize_input(operand, target)
        scale, block = target.for_product(codes, scale)
        dtype = out_dtype or x.dtype
        return linear_ops.linear_detached(codes, scale, block, weight, bias, dtype, fast_accum)
    return linear_ops.linear(operand, scale, block, weight, bias, out_dtype or x.dtype, fast_accum)


def explain_linear(
    x: Tensor, w: object, bias: Tensor | None, out_dtype: torch.dtype | None, fast_accum: bool
) -> str:
    w = _packed("w", w)
    weight = oriented(w)
    operand, _, block = _operand(x, weight)
    dtype = _output_dtype(out_dtype, x)
    if len(weight.shape) == 3:  # the offsets' values have no part in the choice
        offsets = weight.packed.new_empty(weight.shape[0], dtype=torch.int32)
        text = str(grouped_ops.plan(operand, block, weight, offsets, dtype))
    else:
        text = str(linear_ops.plan(operand, block, weight, bias, dtype, fast_accum))
    if w._transposed:
        text += "\nw is a transposed view, which each call copies; r8.preshuffle(w) does that once"
    return text


def _shared_storage(
    codes: Tensor, scale: object, shape: tuple[int, ...], block: BlockLike, rotation: int | None
) -> Storage:
    """The scales' values are not checked, since their owner may write them later."""
    if not codes.is_contiguous():
        raise ValueError(f"copy=False needs contiguous codes, got strides {codes.stride()}")
    if not is_compiling() and codes.data_ptr() % 16:
        raise ValueError("copy=False needs codes that begin at a multiple of 16 bytes")
    if codes.dtype not in FORMATS:
        return plain_storage(codes.detach().view(shape), None, check_block(block))
    grid = block_grid(shape, resolve_block(block, shape))
    if not (
        isinstance(scale, Tensor)
        and (scale.dtype, scale.device) == (torch.float32, codes.device)
        and scale.is_contiguous()
        and scale.squeeze().shape == tuple(size for size in grid if size != 1)
    ):
        raise ValueError(
            f"copy=False needs scale to be a contiguous float32 tensor of shape {grid} on "
            f"{codes.device}, got {form_of(scale) if isinstance(scale, Tensor) else scale}"
        )
    shared = codes.detach().view(shape), scale.detach().view(grid)
    return plain_storage(*shared, check_block(block), rotation)


def _output_dtype(out_dtype: torch.dtype | str | None, x: Tensor) -> torch.dtype:
    return _format(out_dtype, x).dtype if isinstance(out_dtype, str) else out_dtype or x.dtype


def _operand(x: Tensor, weight: Storage) -> tuple[Tensor, Tensor | None, Block | None]:
    """An input as floats, or as codes with their scales and block."""
    if not isinstance(x, PackedTensor):
        return check_tensor("x", x), None, None
    if x._scale is None or not can_orient(x):
        return x.dequantize(x.dtype), None, None
    stored = oriented(x)
    if stored.spec.rotation != weight.spec.rotation:
        raise ValueError(
            f"x has rotation={stored.spec.rotation}, but w has rotation={weight.spec.rotation}; "
            "quantize both with the same one, or pass x as floats"
        )
    return stored.codes, *linear_ops.matrix_scales(stored)


def _values(x: Tensor, name: str = "x") -> Tensor:
    return x.dequantize(x.dtype) if isinstance(x, PackedTensor) else check_tensor(name, x)


def _detached(x: Tensor | None, name: str) -> Tensor | None:
    return None if x is None else _values(x, name).detach()


def _packed(name: str, value: object) -> PackedTensor:
    if not isinstance(value, PackedTensor):
        raise TypeError(
            f"{name} must be a PackedTensor, got {type(value).__name__}; "
            "make one with r8.quantize, r8.from_codes or r8.preshuffle"
        )
    return value


def _format(dtype: object, beside: Tensor) -> Format:
    return resolve_format(dtype, fnuz=uses_fnuz(beside.device))
