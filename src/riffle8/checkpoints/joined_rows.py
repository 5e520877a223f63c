"""8-bit layers whose rows transformers splits, merges or reorders as it loads them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from riffle8.blocks import Block
from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.stacks import common_rule
from riffle8.checkpoints.stored_layer import LayerSource
from riffle8.functional import from_codes
from riffle8.ops.cuts import Cut, cut_storage
from riffle8.tensor import PackedTensor, storage_of


@dataclass(frozen=True, eq=False)
class JoinedRows:
    """A layer in memory, as some of the rows of the layers on disk, each with its own scales."""

    sources: Sequence[LayerSource]
    rows: Tensor  # [N] int64, into the rows of all sources put end to end

    def __post_init__(self) -> None:
        first = self.sources[0]
        for each in self.sources:
            if (each.scheme, each.stored.codes.dtype) != (first.scheme, first.stored.codes.dtype):
                raise CheckpointError(
                    f"{each.stored.codes} has another scheme than {first.stored.name}, but the "
                    "model holds them as one layer"
                )

    def read(
        self, device: torch.device, dtype: torch.dtype, cut: Cut | None = None
    ) -> PackedTensor:
        parts = [source.read(device, dtype) for source in self.sources]
        rows, (height, width) = self.rows.to(device), parts[0].block
        codes = torch.cat([each.codes.view(torch.uint8) for each in parts])[rows]
        scale = torch.cat([_scale_of_each_row(each) for each in parts])[rows]
        block: str | Block = (1, width)
        if isinstance(self.sources[0].scheme.block, str):
            block = "row"
        elif torch.equal(scale[::height].repeat_interleave(height, 0)[: len(rows)], scale):
            scale, block = scale[::height], (height, width)  # no block was cut
        codes, rotation = codes.view(parts[0].codes.dtype), parts[0].rotation
        weight = from_codes(codes, scale, block, dtype=dtype, rotation=rotation)
        weight = weight.with_inputs(common_rule({each.inputs for each in parts}))
        return weight if cut is None else PackedTensor(cut_storage(storage_of(weight), cut), dtype)


def _scale_of_each_row(weight: PackedTensor) -> Tensor:
    assert weight.scale is not None
    return weight.scale.repeat_interleave(weight.block[0], 0)[: len(weight)]
