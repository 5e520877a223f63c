"""Taking part of a weight in logical order, with the scales that its codes already have."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from riffle8.blocks import Block, resolve_block
from riffle8.formats import FORMATS
from riffle8.ops.quantize import quantize
from riffle8.ops.storage import Storage
from riffle8.rotation import rotated_columns


@dataclass(frozen=True)
class Cut:
    """Runs along one axis of a tensor, put end to end."""

    axis: int  # from the end, so that it means the same for one expert and for all
    size: int  # of the axis, before the cut
    runs: tuple[range, ...]

    @property
    def length(self) -> int:
        return sum(map(len, self.runs))

    def shape_of(self, whole: Sequence[int]) -> tuple[int, ...]:
        return _with(whole, self.axis, self.length)

    def whole_shape(self, part: Sequence[int]) -> tuple[int, ...]:
        return _with(part, self.axis, self.size)

    def of(self, whole: Tensor) -> Tensor:
        """A view if there is one run. Nothing outside the runs is read."""
        pieces = [whole.narrow(self.axis, run.start, len(run)) for run in self.runs]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.axis)

    def copy_of(self, whole: Tensor, device: torch.device) -> Tensor:
        return self.of(whole).to(device, copy=True, memory_format=torch.contiguous_format)

    def breaks(self, rotation: int | None) -> bool:
        """Whether the part's rotated runs would be others than they are in the whole."""
        if self.axis != -1 or rotation is None or not rotated_columns(self.size, rotation):
            return False
        ends = [end for run in self.runs for end in (run.start, run.stop)]
        return any(end % rotation for end in (ends[:-1] if ends[-1] == self.size else ends))

    def within_part(self, parts: int) -> "Cut":
        """Of an axis made of equal parts that are all cut alike: the cut of one part."""
        return (
            self if self.axis == -1 else replace(self, size=self.size // parts, runs=self.runs[:1])
        )

    def blocks(self, block: str | Block, whole: Sequence[int]) -> tuple[str | Block, list[int]]:
        """The part's block, and for each of those along the axis, the whole's block around it.

        Where a run cuts a block, the part takes a finer one.
        """
        extents = resolve_block(block, whole)
        extent = extents[self.axis]
        if extent >= self.size:
            return block, [0]
        finer = math.gcd(extent, *(end for run in self.runs for end in (run.start, run.stop)))
        owners = [start // extent for run in self.runs for start in run[::finer]]
        return block if finer == extent else _with(extents, self.axis, finer), owners

    def scales(
        self, scale: Tensor, block: str | Block, whole: Sequence[int]
    ) -> tuple[Tensor, str | Block]:
        """The part's scales and block. A finer block repeats the scales, so no code changes."""
        finer, owners = self.blocks(block, whole)
        return scale.index_select(self.axis, torch.tensor(owners, device=scale.device)), finer


def cut_storage(stored: Storage, cut: Cut) -> Storage:
    """The part in the plain layout. It may share memory, so it is for reading."""
    plain = stored.logical()
    part = plain._replace(shape=cut.shape_of(stored.shape), packed=cut.of(plain.packed))
    if stored.scale is None:
        return part
    scale, block = cut.scales(stored.scale, stored.spec.block, stored.shape)
    if cut.breaks(rotation := stored.spec.rotation):
        warnings.warn(
            f"a rank's share of {cut.size} inputs ends inside a rotated run of {rotation}, so its "
            "weights are rounded a second time; to avoid that, load the float checkpoint",
            stacklevel=1,
        )
        values = cut.of(stored.dequantize(torch.float32))
        codes, scale = quantize(values, FORMATS[part.packed.dtype], block, rotation=rotation)
        part = part._replace(packed=codes)
    return part._replace(spec=part.spec._replace(block=block), scale=scale, code_sums=None)


def _with(sizes: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    changed = list(sizes)
    changed[axis] = size
    return tuple(changed)
