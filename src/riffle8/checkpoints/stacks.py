"""Reading a stack of experts from its matrices on disk."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from riffle8.blocks import block_grid, resolve_block
from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.files import StoredTensor, files_kept_open
from riffle8.checkpoints.stored_layer import LayerSource, StoredLayer
from riffle8.convert.expert_weights import block_of_each, join_matrices
from riffle8.convert.scheme import Scheme
from riffle8.nn.stored_scales import fits_grid
from riffle8.ops.cuts import Cut
from riffle8.ops.input_rule import InputRule
from riffle8.ops.storage import plain_storage
from riffle8.tensor import PackedTensor, storage_of


@dataclass(frozen=True)
class ExpertSlice(StoredTensor):
    """One expert's part of a tensor that holds all of them."""

    expert: int
    transposed: bool

    def mapped(self, cut: Cut | None = None) -> Tensor:
        own = super().mapped()[self.expert]
        own = own.mT if self.transposed else own
        return own if cut is None else cut.of(own)


@dataclass(frozen=True)
class FloatStack:
    matrices: Sequence[StoredTensor]  # expert by expert
    parts: int  # how many of them each expert has

    @property
    def is_whole(self) -> bool:
        return isinstance(self.matrices[0], ExpertSlice)

    def read(self, device: torch.device, dtype: torch.dtype, cut: Cut | None = None) -> Tensor:
        """As `[E, parts * N, K]`."""
        shape = self.matrices[0].shape
        if cut is not None:
            cut = cut.within_part(self.parts) if self.parts > 1 else cut
            shape = cut.shape_of(shape)
        stack = torch.empty((len(self.matrices), *shape), dtype=dtype, device=device)
        with files_kept_open():
            for place, stored in zip(stack, self.matrices, strict=True):
                place.copy_(stored.mapped(cut))
        return stack.view(-1, self.parts * shape[0], shape[1])


@dataclass(frozen=True)
class CodeStack:
    matrices: Sequence[LayerSource]
    parts: int

    def __post_init__(self) -> None:
        first = self.matrices[0]
        for each in self.matrices:
            if (each.scheme, each.stored.codes.dtype) != (first.scheme, first.stored.codes.dtype):
                raise CheckpointError(
                    f"{each.stored.codes} has another scheme than {first.stored.name}, but the "
                    "experts of a layer are multiplied as one"
                )

    @property
    def is_whole(self) -> bool:
        return isinstance(self.matrices[0].stored.codes, ExpertSlice)

    def read(
        self, device: torch.device, dtype: torch.dtype, cut: Cut | None = None
    ) -> PackedTensor:
        """As `[E, parts * N, K]`, in the plain layout."""
        cut = cut.within_part(self.parts) if cut and self.parts > 1 else cut
        rules = set()
        with files_kept_open():
            for index, source in enumerate(self.matrices):
                matrix = storage_of(source.read(device, dtype, cut))
                assert matrix.scale is not None
                if index == 0:
                    codes = matrix.packed.new_empty((len(self.matrices), *matrix.shape))
                    scale = matrix.scale.new_empty((len(self.matrices), *matrix.scale.shape))
                codes[index], scale[index] = matrix.packed, matrix.scale
                rules.add(matrix.rule)
        block = block_of_each(matrix.spec.block, matrix.shape)
        stored = plain_storage(codes, scale, block, matrix.spec.rotation)
        return join_matrices(PackedTensor(stored, dtype), self.parts).with_inputs(
            common_rule(rules)
        )


def slices(whole: StoredTensor, *, transposed: bool = False) -> list[ExpertSlice]:
    count, *shape = whole.shape
    own = tuple(shape[::-1] if transposed else shape)
    fields = whole.file, whole.name, own, whole.dtype_code
    return [ExpertSlice(*fields, expert, transposed) for expert in range(count)]


def layer_slices(whole: StoredLayer, scheme: Scheme, *, transposed: bool) -> list[LayerSource]:
    """A 3-D tensor of codes as one layer `[N, K]` for each expert."""
    codes = slices(whole.codes, transposed=transposed)

    def for_each(numbers: StoredTensor | None, turned: bool = False) -> Sequence:
        is_shared = numbers is None or numbers.shape[:1] != (len(codes),)
        return (
            [numbers] * len(codes)
            if numbers is None or is_shared
            else slices(numbers, transposed=turned)
        )

    # Block scales lie as the codes do. Exporters store row scales either way.
    grid, shape = (
        block_grid(codes[0].shape, resolve_block(scheme.block, codes[0].shape)),
        whole.scale.shape[1:],
    )
    turned = len(shape) == 2 and fits_grid(shape[::-1], grid) and (transposed or 1 in shape)
    columns = (
        for_each(whole.scale, turned),
        for_each(whole.input_scale),
        for_each(whole.input_zero_point),
    )
    layers = (
        replace(whole, codes=matrix, scale=scale, input_scale=inputs, input_zero_point=zero)
        for matrix, scale, inputs, zero in zip(codes, *columns, strict=True)
    )
    return [LayerSource(layer, scheme, transposed=False) for layer in layers]


def common_rule(rules: set[InputRule | None]) -> InputRule | None:
    """The largest of several static scales would round the other matrices' inputs more coarsely."""
    if len(rules) == 1:
        return rules.pop()
    warnings.warn(
        "the matrices of a layer have different static input scales; they are not used, and each "
        "token's scale is computed instead",
        stacklevel=1,
    )
    return InputRule(symmetric=not any(rule and rule.has_zero_point for rule in rules))
