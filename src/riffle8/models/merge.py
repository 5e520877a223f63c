"""Joining projections of the same input into one weight, of which each stays a view."""

import itertools
import math
from collections.abc import Sequence

from torch import Tensor, nn

from riffle8.blocks import ceil_div, round_up
from riffle8.models.call import require
from riffle8.nn.linear import Linear
from riffle8.ops.storage import Storage
from riffle8.tensor import PackedTensor, storage_of

_JOINED = ("packed", "scale", "code_sums")
_TALLEST_BLOCK = 256  # each part is padded to whole blocks


# Each part's first row and its number of rows. Those between parts give outputs that no one reads.
Spans = tuple[tuple[int, int], ...]


def merge_floats(layers: Sequence[nn.Linear]) -> tuple[Tensor, Tensor | None, Spans]:
    kinds = {(each.weight.dtype, each.weight.device) for each in layers}
    require(len(kinds) == 1 and _have_alike_biases(layers), "they differ in dtype or in bias")
    sizes = [len(layer.weight) for layer in layers]
    starts = list(itertools.accumulate(sizes[:-1], initial=0))
    weight = _join_parameters([layer.weight for layer in layers], starts)
    return weight, _join_biases(layers, starts), tuple(zip(starts, sizes, strict=True))


def merge(layers: Sequence[Linear]) -> tuple[Storage, Tensor | None, Spans]:
    """One weight with the codes and scales of all. Layers that are merged already do not move."""
    parts = [storage_of(layer.weight) for layer in layers]  # type: ignore[arg-type]
    if len(parts) == 1:
        return parts[0], layers[0].bias, ((0, parts[0].shape[0]),)
    require(all(part.scale is not None for part in parts), "they have no scales")
    parts = _in_one_block(parts)
    _check_alike(layers, parts)
    first = parts[0]
    # Scales that differ between parts but not within them become runs of row scales.
    spec = first.spec._replace(block="row") if first.spec.block == "tensor" else first.spec
    block_rows = 1 if spec.block == "row" else first.block[0]
    is_tall = spec.block == "column" or block_rows > _TALLEST_BLOCK
    require(not is_tall, "their scales span too many rows to be merged")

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

    shape = (starts[-1] + parts[-1].shape[0], first.shape[1])
    weight = first._replace(shape=shape, spec=spec, packed=packed, scale=scale, code_sums=code_sums)
    spans = tuple((start, part.shape[0]) for start, part in zip(starts, parts, strict=True))
    return weight.settled(), _join_biases(layers, starts), spans


def _join_biases(layers: Sequence[nn.Linear], starts: Sequence[int]) -> Tensor | None:
    """A layer without one gets zeros, beside those that have one."""
    some = next((layer.bias for layer in layers if layer.bias is not None), None)
    if some is None:
        return None
    biases = [
        some.new_zeros(len(each.weight)) if each.bias is None else each.bias for each in layers
    ]
    return _join_parameters(biases, starts)


def _have_alike_biases(layers: Sequence[nn.Linear]) -> bool:
    biases = [each.bias for each in layers if each.bias is not None]
    return len({(each.dtype, each.device) for each in biases}) <= 1


def _join_parameters(parameters: Sequence[Tensor], starts: Sequence[int]) -> Tensor:
    if len(parameters) == 1:
        return parameters[0]
    whole, views = _join([each.data for each in parameters], starts, 0)
    for parameter, view in zip(parameters, views, strict=True):
        parameter.data = view
    return whole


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
    kinds = {(each.spec, each.shape[1], each.packed.dtype, each.packed.device) for each in parts}
    require(len(kinds) == 1 and _have_alike_biases(layers), "they differ in scheme or in bias")
    require(not parts[0].packed.is_meta, "their weights hold no values")
    require(len({part.rule for part in parts}) == 1, "they have different input scales")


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
