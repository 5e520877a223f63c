"""Joining projections of the same input into one weight, of which each stays a view."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from riffle8.blocks import ceil_div, round_up
from riffle8.models.fusion.probe import require
from riffle8.nn.linear import Linear
from riffle8.ops.storage import Storage
from riffle8.tensor import PackedTensor, storage_of

_JOINED = ("packed", "scale", "code_sums")
_TALLEST_BLOCK = 256  # each part is padded to whole blocks


@dataclass(frozen=True)
class Merged:
    weight: Storage
    bias: Tensor | None
    starts: tuple[
        int, ...
    ]  # each part's first row; rows between parts give outputs that no one reads


def merge(layers: Sequence[Linear]) -> Merged:
    """One weight with the codes and scales of all. Layers that are merged already do not move."""
    parts = [storage_of(layer.weight) for layer in layers]  # type: ignore[arg-type]
    if len(parts) == 1:
        return Merged(parts[0], layers[0].bias, (0,))
    parts = _in_one_block(parts)
    _check_alike(layers, parts)
    first = parts[0]
    # Scales that differ between parts but not within them become runs of row scales.
    spec = first.spec._replace(block="row") if first.spec.block == "tensor" else first.spec
    block_rows = 1 if spec.block == "row" else first.block[0]
    is_tall = spec.block == "column" or block_rows > _TALLEST_BLOCK
    require(not is_tall, "its projections' scales span too many rows to be merged")

    step, starts = math.lcm(first.layout.tile_rows, block_rows), [0]
    for part in parts[:-1]:
        starts.append(starts[-1] + round_up(part.shape[0], step))
    scales = [_scale_rows(part, block_rows) for part in parts]
    packed, packed_views = _join([part.packed for part in parts], starts, 0)
    sums = [part.code_sums for part in parts if part.code_sums is not None]
    code_sums, sum_views = (
        _join(sums, starts, 0) if len(sums) == len(parts) else (None, [None] * len(parts))
    )
    scale, scale_views = _join(scales, [start // block_rows for start in starts], 1)
    for layer, part, *views in zip(
        layers, parts, packed_views, scale_views, sum_views, strict=True
    ):
        moved = part._replace(spec=spec, **dict(zip(_JOINED, views, strict=True)))  # type: ignore[arg-type]
        PackedTensor.__init__(layer.weight, moved, layer.weight.dtype)  # type: ignore[arg-type]

    bias = None
    if layers[0].bias is not None:
        bias, bias_views = _join([layer.bias.data for layer in layers], starts, 0)
        for layer, view in zip(layers, bias_views, strict=True):
            layer.bias.data = view
    shape = (starts[-1] + parts[-1].shape[0], first.shape[1])
    weight = first._replace(shape=shape, spec=spec, packed=packed, scale=scale, code_sums=code_sums)
    return Merged(weight, bias, tuple(starts))


def _in_one_block(parts: list[Storage]) -> list[Storage]:
    """A rank's share of the keys may cut blocks that its share of the queries leaves whole."""
    if any(isinstance(part.spec.block, str) or part.block[1] == 1 for part in parts):
        return parts  # scales by tensor, row or column stay that
    rows = math.gcd(*(part.block[0] for part in parts))

    def refined(part: Storage) -> Storage:
        assert part.scale is not None
        scale = part.scale.repeat_interleave(part.block[0] // rows, 0)
        spec = part.spec._replace(block=(rows, part.block[1]))
        return part._replace(spec=spec, scale=scale[: ceil_div(part.shape[0], rows)])

    return [part if part.block[0] == rows else refined(part) for part in parts]


def _check_alike(layers: Sequence[Linear], parts: Sequence[Storage]) -> None:
    def kind(layer: Linear, part: Storage) -> tuple:
        bias = None if layer.bias is None else (layer.bias.dtype, layer.bias.device)
        return part.spec, part.shape[1], part.packed.dtype, part.packed.device, bias

    require(len(set(map(kind, layers, parts))) == 1, "its projections differ in scheme or in bias")
    require(not parts[0].packed.is_meta, "its weights hold no values")
    require(len({part.rule for part in parts}) == 1, "its projections have different input scales")
    are_tied = len({id(layer.weight) for layer in layers}) < len(layers)
    require(not are_tied, "its projections share a weight")


def _scale_rows(part: Storage, block_rows: int) -> Tensor:
    """The part's scales, with one row of them for every `block_rows` rows of codes."""
    assert part.scale is not None
    return part.scale if part.block[0] == block_rows else part.scale.expand(part.shape[0], 1)


def _join(
    parts: Sequence[Tensor], starts: Sequence[int], filler: int
) -> tuple[Tensor, list[Tensor]]:
    """A tensor that holds each part from its starting row on, and the parts as views of it."""
    first = parts[0]
    shape = (starts[-1] + len(parts[-1]), *first.shape[1:])
    row_bytes, memory = first[0].numel() * first.itemsize, first.untyped_storage()
    is_joined = memory.nbytes() == shape[0] * row_bytes and all(
        part.is_contiguous() and part.data_ptr() == memory.data_ptr() + start * row_bytes
        for part, start in zip(parts, starts, strict=True)
    )
    if is_joined:
        return first.as_strided(shape, first.stride()), list(parts)
    whole = first.new_full(shape, filler)
    views = [whole[start : start + len(part)] for part, start in zip(parts, starts, strict=True)]
    for view, part in zip(views, parts, strict=True):
        view.copy_(part)
    return whole, views
