"""Schemes: how a model's linear layers are quantized."""

from dataclasses import dataclass

import torch
from torch import Tensor

from riffle8.backends.cpu import core
from riffle8.blocks import Block, check_block
from riffle8.formats import resolve_format
from riffle8.functional import preshuffle, quantize
from riffle8.hardware import capabilities_of
from riffle8.ops.input_rule import InputRule
from riffle8.rotation import check_rotation
from riffle8.tensor import PackedTensor


@dataclass(frozen=True)
class Scheme:
    """How to quantize a model.

    dtype, block: the weights' format and scale block, as in `quantize`.
    inputs: the rule for each layer's input; None leaves inputs in 16 bits.
    static: give each layer one fixed input scale, found by calibration.
    head: also quantize task heads, and the output head, which unties it from the embedding.
    rotation: 64 rotates the weights and their inputs before rounding, as in `quantize`.
    """

    dtype: str | torch.dtype = "fp8"
    block: str | Block = "row"
    inputs: InputRule | None = InputRule()  # noqa: RUF009  (frozen)
    static: bool = False
    head: bool = False
    rotation: int | None = None

    def __post_init__(self) -> None:
        format = resolve_format(self.dtype, fnuz=False)
        check_rotation(self.rotation)
        block = check_block(self.block)
        if isinstance(block, tuple) and len(block) > 2:
            raise ValueError(f"a weight is [N, K], so its block cannot be {block}")
        object.__setattr__(self, "block", block)
        if self.inputs is None:
            if self.static:
                raise ValueError("static=True fixes the inputs' scales, so inputs cannot be None")
        elif not isinstance(self.inputs, InputRule):
            raise TypeError(f"inputs must be an r8.InputRule or None, got {self.inputs!r}")
        elif self.inputs.has_zero_point and format.is_float:
            raise ValueError(f"inputs with a zero point need dtype='int8', got {self.dtype!r}")

    @property
    def needs_calibration(self) -> bool:
        return self.static and self.inputs is not None and self.inputs.scale is None

    def pack(self, weight: Tensor, inputs: InputRule | None = None) -> PackedTensor:
        """`weight` `[N, K]` under this scheme, with calibrated `inputs` if there are any."""
        codes = quantize(weight, self.dtype, self.block, rotation=self.rotation)
        return preshuffle(codes.with_inputs(inputs or self.inputs))


SCHEMES = {
    "fp8": Scheme("fp8"),
    "int8": Scheme("int8"),
    "int8-rotated": Scheme("int8", rotation=64),
    "fp8-block": Scheme("fp8", (128, 128)),
    "fp8-static": Scheme("fp8", static=True),
    "int8-static": Scheme("int8", static=True),
    "fp8-weight-only": Scheme("fp8", inputs=None),
    "int8-weight-only": Scheme("int8", inputs=None),
    "int8-group": Scheme("int8", inputs=InputRule((1, 64))),
}


def default_scheme_name(device: torch.device) -> str:
    hardware = capabilities_of(device)
    if hardware.vendor == "cpu" and core.active() is not None:
        return "int8-group"
    return "fp8" if hardware.fp8 is not None else "int8"


def resolve_scheme(scheme: Scheme | str, device: torch.device) -> Scheme:
    if isinstance(scheme, Scheme):
        return scheme
    if not isinstance(scheme, str):
        raise TypeError(f"scheme must be an r8.Scheme or a name, got {type(scheme).__name__}")
    if scheme != "auto" and scheme not in SCHEMES:
        raise ValueError(f"unknown scheme {scheme!r}; the schemes are auto, {', '.join(SCHEMES)}")
    return SCHEMES[default_scheme_name(device) if scheme == "auto" else scheme]
