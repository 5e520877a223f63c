"""Comparing two tensors of any float or 8-bit types, by the rule in docs/numerics.md."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from riffle8.formats import FLOAT_DTYPES, FORMATS, dtype_name
from riffle8.ops.arguments import check_tensor, finite_number
from riffle8.tensor import PackedTensor

_LISTED = 10
_SLAB_ELEMENTS = 1 << 20  # bounds the float64 copies
_GPU_SLAB_ELEMENTS = 1 << 24


class Mismatch(NamedTuple):
    position: tuple[int, ...]
    actual: float
    expected: float

    def __str__(self) -> str:
        return f"at {list(self.position)}: {self.actual:.7g}, expected {self.expected:.7g}"


@dataclass(frozen=True)
class Comparison:
    """How two tensors differ. It is true if they match, and prints as a report.

    Both errors are infinite if a NaN or an infinity on one side is not matched on the other.
    """

    elements: int
    mismatches: int
    max_error: float  # the largest |a - b| / (max(|a|, |b|) + 1)
    rms_error: float  # relative to the root mean square of the expected values
    first_mismatches: tuple[Mismatch, ...]  # at most ten, in row-major order

    @property
    def ok(self) -> bool:
        return self.mismatches == 0

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "all match" if self.ok else f"{self.mismatches} differ"
        summary = (
            f"of {self.elements} elements {verdict}; "
            f"largest error {self.max_error:.3g}, relative RMS error {self.rms_error:.3g}"
        )
        return "\n".join((summary, *(f"  {each}" for each in self.first_mismatches)))


@torch.no_grad()
def compare(actual: Tensor, expected: Tensor, *, tolerance: float = 0.1) -> Comparison:
    """Compare element by element, on the device of `actual`.

    Elements a and b match if both are NaN, if both are the same infinity, or if
    `|a - b| / (max(|a|, |b|) + 1) <= tolerance`. That passes any two tensors of small values, so
    check `rms_error` too. Each side is decoded in its own format, and a PackedTensor dequantized.
    """
    tolerance = finite_number("tolerance", tolerance, least=0.0)
    actual, expected = _elements("actual", actual), _elements("expected", expected)
    shape = tuple(actual.shape)
    if shape != tuple(expected.shape):
        raise ValueError(f"actual has shape {shape}, but expected has {tuple(expected.shape)}")

    actual, expected = actual.reshape(-1), expected.reshape(-1)
    step = _SLAB_ELEMENTS if actual.is_cpu else _GPU_SLAB_ELEMENTS
    mismatches, max_error, difference_norm, expected_norm = 0, 0.0, 0.0, 0.0
    listed: list[Mismatch] = []
    for start in range(0, len(actual), step):
        a, b = (
            side[start : start + step].to(actual.device).double() for side in (actual, expected)
        )
        same = (a == b) | (a.isnan() & b.isnan())
        difference = _nan_to_infinity((a - b).abs_()).masked_fill_(same, 0.0)
        error = _nan_to_infinity(difference / torch.maximum(a.abs(), b.abs()).add_(1.0))
        differs = error.masked_fill_(same, 0.0) > tolerance

        count = int(differs.count_nonzero())
        mismatches += count
        max_error = max(max_error, float(error.max()))
        difference_norm = math.hypot(difference_norm, float(difference.norm()))
        expected_norm = math.hypot(expected_norm, float(b.nan_to_num(0.0, 0.0, 0.0).norm()))
        if count and len(listed) < _LISTED:
            for index in differs.nonzero()[: _LISTED - len(listed), 0].tolist():
                position = _position(start + index, shape)
                listed.append(Mismatch(position, float(a[index]), float(b[index])))

    rms_error = 0.0
    if difference_norm:
        rms_error = difference_norm / expected_norm if expected_norm else math.inf
    return Comparison(len(actual), mismatches, max_error, rms_error, tuple(listed))


def _elements(name: str, tensor: Tensor) -> Tensor:
    if isinstance(tensor, PackedTensor):
        return tensor.dequantize()
    if check_tensor(name, tensor).dtype not in (*FLOAT_DTYPES, *FORMATS):
        raise TypeError(
            f"{name} must have a float or an 8-bit dtype, got {dtype_name(tensor.dtype)}; "
            "use .view(dtype) to say what raw bytes mean"
        )
    return tensor


def _nan_to_infinity(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num_(nan=math.inf, posinf=math.inf)


def _position(index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
