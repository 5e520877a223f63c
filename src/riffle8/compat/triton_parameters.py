"""How an NVIDIA kernel that Triton has compiled takes its arguments."""

import re
import struct
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

# After a matrix's CUtensorMap come its two sizes and its two strides.
_MAP_FIELDS = ("128s", "i", "i", "q", "q")
_MAP = struct.Struct("=" + "".join(_MAP_FIELDS))
_NUMBERS = {"i32": "i", "i64": "q", "fp32": "f"}
_PARAMETER = re.compile(r"\.param [^,]*?\.[bufs](\d+)\b[^,\[]*(?:\[(\d+)\])?")


class MappedMatrix(bytes):
    """The parameters that stand for a `tensordesc` argument."""

    described: tuple[int, torch.dtype, tuple[int, int], tuple[int, int], Any]

    @staticmethod
    def of(tensor_map: bytes, *described: Any) -> "MappedMatrix":
        """described: the address, dtype, shape, tile and shared layout."""
        rows, columns = described[2]
        found = MappedMatrix(_MAP.pack(tensor_map, rows, columns, columns, 1))
        found.described = described
        return found

    def for_triton(self) -> Any:
        """As Triton's own launcher takes it."""
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        address, dtype, shape, tile, layout = self.described
        matrix = SimpleNamespace(data_ptr=lambda: address, dtype=dtype)
        return TensorDescriptor(matrix, shape, (shape[1], 1), list(tile), layout)


def packed_format(kind: str) -> str:
    """`struct`'s, for an argument of this Triton type."""
    return f"{_MAP.size}s" if kind.startswith("tensordesc") else _NUMBERS.get(kind, "Q")


def parameter_sizes(binary: Any, kinds: Sequence[str]) -> list[int] | None:
    """In bytes. None unless the PTX takes these arguments, then scratch memory that is unused."""
    declared = binary.asm["ptx"].partition(".entry")[2].partition(")")[0]
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(declared)]
    expected = [
        struct.calcsize(field)
        for kind in kinds
        for field in (_MAP_FIELDS if kind.startswith("tensordesc") else packed_format(kind))
    ]
    metadata = binary.metadata
    needs_more = metadata.global_scratch_size or metadata.profile_scratch_size
    return sizes if sizes == [*expected, 8, 8] and not needs_more else None
