"""Writing a layer of experts in the form that its family's readers take."""

from typing import Any

import torch
from torch import Tensor

from riffle8.checkpoints.names import as_on_disk, matrix_names
from riffle8.checkpoints.readers import transformers_stacks
from riffle8.checkpoints.writer import CheckpointWriter, written_scheme
from riffle8.convert.expert_weights import is_llama4, pack_stack, split_matrices, stack_forms
from riffle8.convert.scheme import Scheme
from riffle8.formats import FORMATS
from riffle8.tensor import PackedTensor, oriented

_WIDENED = (
    "transformers reads this family's experts only as floats, so they take their full size on "
    "disk ({}); riffle8 reads them as the same codes, which compact=True or --compact would write"
)
_NOT_FOR_TRANSFORMERS = (
    "transformers does not read this family's 8-bit experts, and fills in random ones"
)
_ONLY_FP8_ROWS = "transformers reads 8-bit experts only in FP8, without blocks"
_NOT_FOR_SERVERS = "vLLM and SGLang do not read 8-bit experts that have biases"


def write_experts(
    writer: CheckpointWriter,
    model: Any,
    name: str,
    stacks: dict[str, PackedTensor],
    *,
    compact: bool,
) -> None:
    """stacks: those of the module `name`, as `[E, parts * N, K]`."""
    module = model.get_submodule(name)
    forms, is_read = stack_forms(module), matrix_names(model, f"{name}.down_proj")[1]
    compact = compact or any(each.rotation for each in stacks.values())  # for no other reader
    if not (is_read or compact) and (schemes := _schemes_that_restore(module, stacks)):
        for kind, stack in stacks.items():
            floats = forms[kind].turned(stack.dequantize(stack.dtype))
            for stored, tensor in as_on_disk(model, {f"{name}.{kind}": floats}).items():
                writer.add_tensor(stored, tensor)
            writer.mark_widened(f"{name}.{kind}", schemes[kind])
        writer.note(_WIDENED, name)
        return
    for kind, stack in stacks.items():
        names = matrix_names(model, f"{name}.{kind}")[0]
        for stored, matrix in zip(names, split_matrices(stack, forms[kind].parts), strict=True):
            scheme = writer.add_layer(stored, stored, matrix, transposed=False)
    note_expert_codes(writer, model, name, scheme)


def note_expert_codes(writer: CheckpointWriter, model: Any, name: str, scheme: Scheme) -> None:
    """The module `name` has been written as one 8-bit layer for each matrix."""
    module = model.get_submodule(name)
    writer.mark_experts(name)
    if not matrix_names(model, f"{name}.down_proj")[1]:
        writer.note_obstacle(_NOT_FOR_TRANSFORMERS, name)
    elif not (transformers_stacks(scheme) or is_llama4(module)):
        writer.note_obstacle(_ONLY_FP8_ROWS, name)
    if getattr(module, "has_bias", False):
        writer.note_obstacle(_NOT_FOR_SERVERS, name)


def write_float_matrices(writer: CheckpointWriter, model: Any, stack: str, values: Tensor) -> None:
    """A float stack `[E, parts * N, K]` of Llama 4, which transformers reads only so."""
    names = matrix_names(model, stack)[0]
    for name, matrix in zip(names, values.reshape(len(names), -1, values.shape[2]), strict=True):
        writer.add_tensor(f"{name}.weight", matrix)


def _schemes_that_restore(module: Any, stacks: dict[str, PackedTensor]) -> dict[str, Scheme]:
    """By stack, the scheme that makes its very codes of its widened values; empty if one has none.

    Scales that riffle8 computed come back, since each block's largest value does.
    """
    schemes = {}
    for kind, form in stack_forms(module).items():
        stack = stacks[kind]
        matrix = oriented(next(split_matrices(stack, form.parts)))
        written = written_scheme(matrix)
        format = FORMATS[stack.packed.dtype].in_dialect(fnuz=False)
        again = pack_stack(
            stack.dequantize(stack.dtype), form, Scheme(written.dtype, written.block)
        )
        ours, theirs = (oriented(each).in_dialect(format) for each in (stack, again))
        assert ours.scale is not None
        assert theirs.scale is not None
        is_same = torch.equal(ours.packed.view(torch.uint8), theirs.packed.view(torch.uint8))
        if written.static or not (is_same and torch.equal(ours.scale, theirs.scale)):
            return {}
        schemes[kind] = written
    return schemes
