"""Experts, which checkpoints store as separate linear layers and transformers holds in stacks."""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from riffle8.checkpoints.files import CheckpointError, StoredTensor, files_kept_open
from riffle8.checkpoints.stored_layer import LayerSource
from riffle8.convert.expert_weights import STACKS, block_of_each, join_matrices
from riffle8.ops.cuts import Cut
from riffle8.ops.input_rule import InputRule
from riffle8.ops.storage import plain_storage
from riffle8.tensor import PackedTensor, storage_of

EXPERT_WEIGHT = re.compile(r"(?P<module>.*)\.(?P<expert>\d+)\.(?P<matrix>\w+)\.weight")


@dataclass(frozen=True)
class FloatStack:
    name: str  # a key of STACKS
    matrices: Sequence[StoredTensor]  # expert by expert

    def read(self, device: torch.device, dtype: torch.dtype, cut: Cut | None = None) -> Tensor:
        parts, shape = len(STACKS[self.name]), self.matrices[0].shape
        if cut is not None:
            cut = cut.within_part(parts)
            shape = cut.shape_of(shape)
        stack = torch.empty((len(self.matrices), *shape), dtype=dtype, device=device)
        with files_kept_open():
            for place, stored in zip(stack, self.matrices, strict=True):
                place.copy_(stored.mapped(cut))
        return stack.view(-1, parts * shape[0], shape[1])


@dataclass(frozen=True)
class CodeStack:
    name: str
    matrices: Sequence[LayerSource]

    def __post_init__(self) -> None:
        first = self.matrices[0]
        for each in self.matrices:
            if (each.scheme, each.stored.codes.dtype) != (first.scheme, first.stored.codes.dtype):
                raise CheckpointError(
                    f"{each.stored.codes} has another scheme than {first.stored.name}, but the "
                    "experts of a layer are multiplied as one"
                )

    def read(
        self, device: torch.device, dtype: torch.dtype, cut: Cut | None = None
    ) -> PackedTensor:
        """In the plain layout."""
        cut = cut and cut.within_part(len(STACKS[self.name]))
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
        stored = plain_storage(codes, scale, block_of_each(matrix.spec.block, matrix.shape))
        return join_matrices(PackedTensor(stored, dtype), self.name).with_inputs(_common(rules))


def _common(rules: set[InputRule | None]) -> InputRule | None:
    """The largest of several static scales would round the other experts' inputs more coarsely."""
    if len(rules) == 1:
        return rules.pop()
    warnings.warn(
        "the experts of a layer have different static input scales; they are not used, and each "
        "token's scale is computed instead",
        stacklevel=1,
    )
    return InputRule(symmetric=not any(rule and rule.has_zero_point for rule in rules))


def stacking_order(converter: Any) -> Sequence[str] | None:
    """The patterns of a stack's matrices, if stacking is all that transformers' converter does."""
    steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
    patterns = converter.source_patterns
    plain = [("MergeModulelist", 0), ("Concatenate", 1)][: len(patterns)]
    return patterns if steps == plain and len(converter.target_patterns) == 1 else None


def names_on_disk(model: Any, stacks: Iterable[str]) -> dict[str, list[str]]:
    """Each stack's matrices, expert by expert; under the family's own names if it has any."""
    from transformers.core_model_loading import revert_weight_conversion

    result = {}
    for stack in stacks:
        (module, _, kind), experts = stack.rpartition("."), range(len(model.get_parameter(stack)))
        usual = [f"{module}.{expert}.{each}" for expert in experts for each in STACKS[kind]]
        # Each matrix stands in as one number, its place in the stack, which shows where it goes.
        places = torch.arange(len(usual), dtype=torch.float32, device="cpu")
        stand_in = places.view(-1, len(STACKS[kind]), 1)
        reverted = revert_weight_conversion(model, {stack: stand_in})
        if len(reverted) == len(usual) and all(map(EXPERT_WEIGHT.fullmatch, reverted)):
            names = sorted(reverted, key=lambda name: reverted[name].item())
            result[stack] = [name.removesuffix(".weight") for name in names]
        else:
            result[stack] = usual
    return result
