"""A rank's slice of a weight, with the very codes and scales that the whole weight has there.

A slice that ends inside a rotated run is the exception: it has runs of its own, as its inputs do.
"""

import torch
from torch import Tensor, nn

from riffle8.blocks import Block, block_grid, resolve_block
from riffle8.convert.expert_weights import StackForm, as_matrices, block_of_each, join_matrices
from riffle8.convert.scheme import Scheme
from riffle8.functional import compute_scale, preshuffle, quantize
from riffle8.nn.linear import as_parameter
from riffle8.ops.cuts import Cut, cut_storage
from riffle8.ops.ranks import Ranks
from riffle8.tensor import PackedTensor, storage_of


def cut_parameter(whole: Tensor, cut: Cut) -> nn.Parameter:
    if not isinstance(whole, PackedTensor):
        return nn.Parameter(cut.copy_of(whole.detach(), whole.device), whole.requires_grad)
    stored, transposed = storage_of(whole), whole._transposed
    cut = Cut(-3 - cut.axis, cut.size, cut.runs) if transposed else cut
    part = cut_storage(stored, cut).packed_as(None if stored.spec.auto else stored.layout)
    return as_parameter(PackedTensor(part, whole.dtype, transposed))


def pack_part(values: Tensor, scheme: Scheme, cut: Cut, ranks: Ranks) -> PackedTensor:
    """`scheme.pack`, where each rank has only its slice of the floats."""
    codes = _quantize_part(values, scheme, scheme.block, cut, ranks)
    return preshuffle(codes.with_inputs(scheme.inputs))


def pack_stack_part(
    stack: Tensor, form: StackForm, scheme: Scheme, cut: Cut, ranks: Ranks
) -> PackedTensor:
    """`pack_stack`, likewise."""
    matrices, cut = as_matrices(stack, form.parts), cut.within_part(form.parts)
    block = block_of_each(scheme.block, cut.whole_shape(matrices.shape[1:]))
    codes = _quantize_part(matrices, scheme, block, cut, ranks)
    return preshuffle(join_matrices(codes, form.parts).with_inputs(scheme.inputs))


def _quantize_part(
    values: Tensor, scheme: Scheme, block: str | Block, cut: Cut, ranks: Ranks
) -> PackedTensor:
    """A scale rises with its block's amax, so the largest of the pieces' is the whole block's."""
    shape, dtype, rotation = cut.whole_shape(values.shape), scheme.dtype, scheme.rotation
    extents = resolve_block(block, shape)
    if extents[cut.axis] == 1:
        return quantize(values, dtype, block, rotation=rotation)
    finer, owners = cut.blocks(block, shape)
    pieces = compute_scale(values, dtype, finer, rotation=rotation).movedim(cut.axis, -1)
    index = torch.tensor(owners, device=values.device).expand(pieces.shape)
    whole = pieces.new_zeros((*pieces.shape[:-1], block_grid(shape, extents)[cut.axis]))
    whole = ranks.maximum(whole.scatter_reduce_(-1, index, pieces, "amax"))
    scale = whole.gather(-1, index).movedim(-1, cut.axis)
    return quantize(values, dtype, finer, scale=scale, rotation=rotation)
