"""One rank's share of a weight, and the scales that fit it."""

import math
from dataclasses import dataclass, replace

import torch

from riffle8.checkpoints.formats.description import WHOLE_ROW
from riffle8.convert.scheme import Scheme
from riffle8.ops.input_rule import InputRule


@dataclass(frozen=True)
class Share:
    name: str
    part_rows: tuple[int, ...]  # of each merged projection, such as q, k and v
    columns: int
    dtype: torch.dtype
    device: torch.device
    cuts_rows: bool = False  # other ranks hold more of them
    cuts_columns: bool = False
    experts: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        matrix = (sum(self.part_rows), self.columns)
        return matrix if self.experts is None else (self.experts, *matrix)

    def block(self, scheme: Scheme) -> tuple[int, int]:
        """The largest block of which none spans two of the checkpoint's.

        Merged projections and other ranks' shares may begin in the middle of one of those.
        """
        if isinstance(scheme.block, str):
            return 1, self.columns
        height, width = scheme.block
        if self.cuts_rows or len(self.part_rows) > 1:
            height = math.gcd(height, *self.part_rows)
        return height, math.gcd(width, self.columns) if self.cuts_columns else width

    def computed_inputs(self, scheme: Scheme) -> InputRule | None:
        """The scheme's rule where no static scale is used."""
        rule = scheme.inputs
        if rule is not None and scheme.static:
            return InputRule(symmetric=rule.symmetric)
        if rule is not None and rule.block[-1] == WHOLE_ROW:
            return replace(rule, block=(int(rule.block[0]), self.columns))
        return rule

    def has_static_inputs(self, scheme: Scheme) -> bool:
        """Each expert has a static scale of its own, but a token is quantized once for all."""
        return scheme.static and self.experts is None
