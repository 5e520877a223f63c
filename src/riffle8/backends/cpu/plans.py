"""Problems as the structures of csrc/plans.h."""

import ctypes
import functools
from ctypes import POINTER, c_float, c_int32, c_int64, c_uint8

import torch

from riffle8.blocks import ceil_div
from riffle8.formats import FORMATS, dtype_name
from riffle8.problem import LinearProblem, QuantizeProblem, RotaryProblem

ACTIVATIONS = ("silu", "gelu_tanh", "gelu", "quick_gelu")
OUT_OF_RANGE = 2  # a Status
TYPES = {
    dtype: number
    for number, dtype in enumerate(
        (
            torch.float32,
            torch.bfloat16,
            torch.float16,
            torch.int8,
            torch.float8_e4m3fn,
            torch.float8_e5m2,
            torch.float8_e4m3fnuz,
            torch.float8_e5m2fnuz,
        )
    )
}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Quantizer(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "columns group block_rows rotated_columns"),
        *_fields(c_int32, "format mantissa_bits exponent_bias computes_scale"),
        *_fields(c_float, "qmax lowest highest"),
    )


class Blocks(ctypes.Structure):
    _fields_ = _fields(c_int64, "rows columns per_row")


class LinearPlan(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "m n k segment"),
        *_fields(Blocks, "x_blocks w_blocks"),
        *_fields(c_int32, "x_type w_type bias_type out_type"),
        ("quantizer", POINTER(Quantizer)),
        ("x_values", POINTER(c_float)),
        ("w_bfloat16", POINTER(c_uint8)),
    )


class NormPlan(ctypes.Structure):
    _fields_ = (
        ("quantizer", Quantizer),
        ("rows", c_int64),
        *_fields(c_int32, "type weight_type smooth_type"),
    )


class LayerNormPlan(ctypes.Structure):
    _fields_ = (
        ("quantizer", Quantizer),
        *_fields(c_int64, "rows modulated_rows"),
        *_fields(c_int32, "type x_gain_type weight_type bias_type stretch_type shift_type"),
        ("carries_normalized", c_int32),
    )


_HEAD_SIZES = "query_heads key_heads head_size query_stride key_start value_start width"
_HEAD_NUMBERS, _HEAD_FLAGS = "norm_eps norm_weight_offset", "pairs_neighbours normalizes_values"


class RotaryPlan(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, f"batch tokens rotary_size angle_batch angle_width {_HEAD_SIZES}"),
        *_fields(c_float, _HEAD_NUMBERS),
        *_fields(c_int32, f"{_HEAD_FLAGS} type angle_type"),
    )


class AttendPlan(ctypes.Structure):
    _fields_ = (
        ("rotary", RotaryPlan),
        *_fields(c_int64, "page_tokens window"),
        *_fields(c_float, "scale softcap"),
        *_fields(c_int32, "sinks_type quantized"),
        ("key_quantizer", Quantizer),
    )


class PromptPlan(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "batch query_heads key_heads tokens keys head_size"),
        *_fields(c_int64 * 3, "query_strides key_strides value_strides mask_strides"),
        *_fields(c_float, "scale softcap"),
        *_fields(c_int32, "is_causal type bias_type sinks_type"),
    )


class DeltaPlan(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "batch key_heads group key_size value_size width taps"),
        *_fields(c_int64 * 6, "starts strides"),
        ("norm_eps", c_float),
        *_fields(c_int32, "type taps_type log_rate_type time_bias_type gain_type history_type"),
    )


def unknown_type(*dtypes: torch.dtype | None) -> str | None:
    """As a reason to decline."""
    unknown = (each for each in dtypes if each is not None and each not in TYPES)
    return next((f"does not compute in {dtype_name(each)}" for each in unknown), None)


def rotary_plan(problem: RotaryProblem) -> RotaryPlan:
    names = f"{_HEAD_SIZES} {_HEAD_NUMBERS} {_HEAD_FLAGS}".split()
    return RotaryPlan(
        problem.batch,
        problem.tokens,
        problem.rotary_size,
        problem.angle_batch,
        problem.angle_width,
        *(getattr(problem.heads, name) for name in names),
        TYPES[problem.dtype],
        TYPES[problem.angle_dtype],
    )


def quantizer(problem: QuantizeProblem) -> Quantizer:
    format = problem.format
    return Quantizer(
        problem.columns,
        problem.block_columns,
        problem.block_rows,
        problem.rotated_columns,
        TYPES[problem.out_dtype],
        format.mantissa_bits,
        format.bias,
        problem.scaling == "computed",
        format.qmax,
        *problem.bounds,
    )


def linear_plan(problem: LinearProblem, segment: int, inputs: QuantizeProblem | None) -> LinearPlan:
    """`inputs` describes the quantizing, if the same call is to do it."""
    k = problem.k
    x_blocks, w_blocks = (
        Blocks(rows, columns, ceil_div(k, columns))
        for rows, columns in (problem.x_block or (1, k), problem.w_block or (1, k))
    )
    x_is_fp8 = problem.x_dtype in FORMATS and not problem.is_integer
    return LinearPlan(
        problem.m,
        problem.n,
        k,
        segment,
        x_blocks,
        w_blocks,
        TYPES[problem.x_dtype if inputs is None else inputs.dtype],
        TYPES[problem.w_dtype],
        TYPES[bias_dtype(problem)],
        TYPES[problem.out_dtype],
        None if inputs is None else ctypes.pointer(quantizer(inputs)),
        _values(problem.x_dtype) if x_is_fp8 else None,
        _bfloat16_bytes(problem.w_dtype) if problem.w_dtype in FORMATS else None,
    )


def bias_dtype(problem: LinearProblem) -> torch.dtype:
    """The type in which the core reads the bias."""
    dtype = problem.bias_dtype
    return dtype if dtype is not None and dtype in TYPES else torch.float32


@functools.cache
def _values(dtype: torch.dtype) -> "ctypes.Array[c_float]":
    codes = torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype)
    return (c_float * 256)(*codes.float().tolist())


@functools.cache
def _bfloat16_bytes(dtype: torch.dtype) -> "ctypes.Array[c_uint8]":
    magnitudes = torch.arange(128, dtype=torch.uint8, device="cpu").view(dtype).bfloat16()
    return (c_uint8 * 256)(*magnitudes.view(torch.uint8).view(128, 2).T.flatten().tolist())
