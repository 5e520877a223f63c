"""The plain tensors behind a PackedTensor, and the operations that rearrange them."""

import ast
import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from riffle8.backends import BACKENDS
from riffle8.backends.cpu import core
from riffle8.backends.reference import dialect
from riffle8.backends.reference.quantize import dequantize
from riffle8.blocks import Block, resolve_block
from riffle8.compat.torch_internals import constant_when_compiled
from riffle8.formats import FORMATS, Format, dtype_name
from riffle8.hardware import Capabilities, capabilities_of
from riffle8.layouts import LAYOUTS, PLAIN, Layout
from riffle8.ops.input_rule import InputRule
from riffle8.ops.settle import settle
from riffle8.tracing import concrete

TENSOR_FIELDS = ("packed", "scale", "input_scale", "input_zero_point", "code_sums")
_SUM_ROWS = 256  # torch widens the whole operand of an integer sum, so give it a little at a time


class Spec(NamedTuple):
    """All about a storage that is neither data nor size. A tuple, since every call hashes it."""

    block: str | Block  # as the user named it, so that it holds for any size
    layout: str = PLAIN.name
    auto: bool = False  # layout and dialect follow the device
    input_block: str | Block | None = None  # None: weight-only
    input_symmetric: bool = True
    input_amax_limit: float | None = None
    rotation: int | None = None  # of the codes along the last axis, and so of the inputs

    def flat(self) -> tuple[str]:
        """For an operator, which cannot take a block that may be a name or extents."""
        return (repr((*self[:-2], concrete(self.input_amax_limit), self.rotation)),)

    @staticmethod
    @functools.cache
    def from_flat(text: str) -> "Spec":
        return Spec(*ast.literal_eval(text))


class Storage(NamedTuple):
    """Codes in kernel order, with everything that gives them meaning.

    Whoever writes `packed` must `settle` it afterwards.
    """

    shape: tuple[int, ...]  # logical
    spec: Spec
    packed: Tensor
    scale: Tensor | None  # None for a 16-bit weight
    # A static rule's numbers are tensors, so that a captured graph sees them change.
    input_scale: Tensor | None = None  # [1, 1] float32
    input_zero_point: Tensor | None = None  # [1, 1] int32
    code_sums: Tensor | None = None  # [..., N] int32, for a preshuffled INT8 weight

    @property
    def block(self) -> Block:
        return resolve_block(self.spec.block, self.shape)

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.spec.layout]

    @property
    def codes(self) -> Tensor:
        return self.layout.unshuffle(self.packed, self.shape)

    @property
    def rule(self) -> InputRule | None:
        spec = self.spec
        if spec.input_block is None:
            return None
        scale = None if self.input_scale is None else self.input_scale.item()
        zero_point = None if self.input_zero_point is None else int(self.input_zero_point)
        return InputRule(
            spec.input_block, scale, zero_point, spec.input_symmetric, spec.input_amax_limit
        )

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return dequantize(self.codes, self.scale, self.block, dtype, self.spec.rotation)

    def with_rule(self, rule: InputRule | None) -> "Storage":
        """The same codes and scales, not copied, under another input rule."""
        spec = Spec(self.spec.block, self.spec.layout, self.spec.auto, rotation=self.spec.rotation)
        if rule is None:
            return self._replace(spec=spec, input_scale=None, input_zero_point=None)
        if not isinstance(rule, InputRule):
            raise TypeError(f"rule must be an r8.InputRule or None, got {type(rule).__name__}")
        if self.scale is None:
            raise ValueError("a 16-bit weight takes its input as it is, so its rule must be None")
        if rule.has_zero_point and self.packed.dtype != torch.int8:
            raise ValueError(
                f"a zero point needs an INT8 weight, got {dtype_name(self.packed.dtype)}"
            )

        def on_device(number: float | None, dtype: torch.dtype) -> Tensor | None:
            return None if number is None else self.packed.new_full((1, 1), number, dtype=dtype)

        return self._replace(
            spec=spec._replace(
                input_block=rule.block,
                input_symmetric=rule.symmetric,
                input_amax_limit=rule.amax_limit,
            ),
            input_scale=on_device(rule.scale, torch.float32),
            input_zero_point=on_device(rule.zero_point, torch.int32),
        )

    def settled(self) -> "Storage":
        settle(self.packed, self.spec.layout)
        return self

    def copied_to(self, device: torch.device, non_blocking: bool = False) -> "Storage":
        """A copy on `device` with the same bytes."""
        tensors = {name: getattr(self, name) for name in TENSOR_FIELDS}
        copies = {
            name: None
            if tensor is None
            else tensor.to(device, non_blocking=non_blocking, copy=True)
            for name, tensor in tensors.items()
        }
        return self._replace(**copies).settled()  # type: ignore[arg-type]

    def logical(self) -> "Storage":
        """The same values in the plain layout. It may share memory, so it is for reading."""
        return self._replace(spec=self.spec._replace(layout=PLAIN.name), packed=self.codes)

    def transposed(self) -> "Storage":
        """The transposed values in the plain layout; also for reading."""
        if self.spec.rotation is not None:
            raise ValueError(
                "a rotated PackedTensor cannot be transposed in 8 bits, as its rotation runs along "
                "the axis that was last when it was quantized; quantize the transposed values"
            )
        return self._replace(
            shape=self.shape[:-2] + self.shape[:-3:-1],
            spec=self.spec._replace(
                block=self.block[:-2] + self.block[:-3:-1], layout=PLAIN.name, auto=False
            ),
            packed=self.codes.mT.contiguous(),
            scale=None if self.scale is None else self.scale.mT.contiguous(),
            code_sums=None,
        )

    def in_dialect(self, target: Format) -> "Storage":
        """The same values as codes of `target`, in the plain layout; also for reading."""
        plain = self.logical()
        if target.dtype == self.packed.dtype:
            return plain
        assert self.scale is not None
        codes, scale = dialect.to_dialect(plain.packed, self.scale, self.block, target)
        input_scale = self.input_scale
        if input_scale is not None:
            input_scale = input_scale * (2.0 if target.is_fnuz else 0.5)
        return plain._replace(packed=codes, scale=scale, input_scale=input_scale)

    def packed_as(self, layout: Layout | None) -> "Storage":
        """A copy in `layout`. None stands for the best layout and dialect of the device."""
        auto, source, device = layout is None, self.logical(), self.packed.device
        if layout is None:
            name, fnuz = _layout_and_dialect(device, self.packed.element_size())
            layout = LAYOUTS[name]
            if self.scale is not None:
                source = source.in_dialect(FORMATS[self.packed.dtype].in_dialect(fnuz=fnuz))
        is_int8_weight = source.packed.dtype == torch.int8 and len(self.shape) > 1
        packed = layout.shuffle(source.packed)
        if is_compiling() or packed.untyped_storage() is self.packed.untyped_storage():
            packed = packed.clone()
        numbers = source.scale, source.input_scale, source.input_zero_point
        scale, input_scale, zero_point = (
            None if each is None else each.clone() for each in numbers
        )
        sums = sum_codes(source.packed) if is_int8_weight else None
        # torch 2.11 cannot pass on a tuple that `_replace` has made while it compiles.
        spec = Spec(*source.spec._replace(layout=layout.name, auto=auto))
        return Storage(self.shape, spec, packed, scale, input_scale, zero_point, sums).settled()

    def moved_to(self, device: torch.device) -> "Storage":
        """A copy on `device`, packed anew if it follows its device."""
        moved = self.copied_to(device)
        if self.spec.auto and capabilities_of(device) != capabilities_of(self.packed.device):
            return moved.packed_as(None)
        return moved

    def overwrite(self, source: "Storage") -> None:
        """Take the values of `source`, which has this shape, format and block grid, in place."""
        codes = source.codes
        self.packed.copy_(self.layout.shuffle(codes))
        self.settled()
        if self.code_sums is not None:
            self.code_sums.copy_(sum_codes(codes))
        if self.scale is not None and source.scale is not None:
            self.scale.copy_(source.scale)
        both_static = self.input_scale is not None and source.input_scale is not None
        if both_static and (self.input_zero_point is None) == (source.input_zero_point is None):
            for name in ("input_scale", "input_zero_point"):
                if (number := getattr(self, name)) is not None:
                    number.copy_(getattr(source, name))
                    # Fused layers watch this count, which writes below the dispatcher skip.
                    torch.autograd.graph.increment_version(number)


def best_layout(hardware: Capabilities, itemsize: int = 1) -> Layout:
    if itemsize > 1 and BACKENDS["cdna"].unavailable(hardware):
        return PLAIN  # no other backend has a kernel for 16-bit weights, and torch reads this order
    if hardware.vendor == "cpu" and core.active() is None:
        return PLAIN  # torch's own kernels would unshuffle any other on every call
    return LAYOUTS[hardware.layout]


@constant_when_compiled
def _layout_and_dialect(device: torch.device, itemsize: int) -> tuple[str, bool]:
    hardware = capabilities_of(device)
    return best_layout(hardware, itemsize).name, hardware.fnuz


def plain_storage(
    codes: Tensor, scale: Tensor | None, block: str | Block, rotation: int | None = None
) -> Storage:
    """Contiguous codes in logical order, under the default input rule."""
    spec = Spec(block, input_block=None if scale is None else "row", rotation=rotation)
    return Storage(tuple(codes.shape), spec, codes, scale)


def sum_codes(codes: Tensor) -> Tensor:
    """Each row's sum, which a zero point in the input multiplies."""
    return torch.cat([rows.sum(-1, dtype=torch.int32) for rows in codes.split(_SUM_ROWS, -2)], -1)
