"""The five 8-bit number formats, as data."""

from dataclasses import dataclass

import torch

SMALLEST_AMAX = 2.0**-96  # keeps the scale of an all-zero block a normal, positive float32
HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)


@dataclass(frozen=True)
class Format:
    name: str
    largest: float
    qmax: float  # where a computed scale puts a block's largest magnitude
    mantissa_bits: int = 0
    bias: int = 0
    is_float: bool = True
    is_fnuz: bool = False  # one NaN, at 0x80; no negative zero and no infinity
    has_infinity: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.name)

    @property
    def nan_code(self) -> int:
        """The byte that quantizing NaN gives."""
        if not self.is_float:
            return 0
        return 0x80 if self.is_fnuz else 0x7F

    def in_dialect(self, *, fnuz: bool) -> "Format":
        """The format of the same bit fields in the OCP or the fnuz dialect. INT8 has only one."""
        if not self.is_float:
            return self
        if self.mantissa_bits == 3:
            return E4M3_FNUZ if fnuz else E4M3
        return E5M2_FNUZ if fnuz else E5M2


# A fnuz byte is worth half the OCP one. Halving qmax too gives both dialects the same bytes.
E4M3 = Format("float8_e4m3fn", 448.0, 448.0, mantissa_bits=3, bias=7)
E4M3_FNUZ = Format("float8_e4m3fnuz", 240.0, 224.0, mantissa_bits=3, bias=8, is_fnuz=True)
E5M2 = Format("float8_e5m2", 57344.0, 57344.0, mantissa_bits=2, bias=15, has_infinity=True)
E5M2_FNUZ = Format("float8_e5m2fnuz", 57344.0, 28672.0, mantissa_bits=2, bias=16, is_fnuz=True)
INT8 = Format("int8", 127.0, 127.0, is_float=False)

FORMATS = {each.dtype: each for each in (E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, INT8)}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def resolve_format(dtype: object, *, fnuz: bool) -> Format:
    """The format that a user's `dtype` names, on a device whose FP8 dialect is or is not fnuz."""
    if isinstance(dtype, torch.dtype) and dtype in FORMATS:
        return FORMATS[dtype]
    if dtype == "fp8":
        return E4M3_FNUZ if fnuz else E4M3
    if dtype == "int8":
        return INT8
    known = ", ".join(f"torch.{each.name}" for each in FORMATS.values())
    raise ValueError(f"dtype must be 'fp8', 'int8' or one of {known}; got {dtype!r}")
