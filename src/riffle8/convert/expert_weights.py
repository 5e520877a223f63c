"""Finding transformers' layers of experts, and turning their stacked weights into codes.

A stack `[E, parts * N, K]` holds one or two matrices for each expert. Checkpoints store each matrix
as a linear layer with its own scales, so here too no block spans two of them.
"""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from riffle8.blocks import Block, resolve_block
from riffle8.compat.modules import own_parameters
from riffle8.compat.transformers_internals import (
    apply_expert_gate,
    has_experts_interface,
    has_plain_expert_gate,
)
from riffle8.convert.scheme import Scheme
from riffle8.functional import preshuffle, quantize
from riffle8.host_memory import release_freed_memory
from riffle8.nn.experts import Experts
from riffle8.nn.family_experts import FamilyExperts, Llama4Experts
from riffle8.nn.linear import as_parameter
from riffle8.ops.cuts import Cut, cut_storage
from riffle8.ops.storage import Storage
from riffle8.tensor import PackedTensor, oriented, storage_of

TensorT = TypeVar("TensorT", bound=Tensor)


@dataclass(frozen=True)
class StackForm:
    matrices: tuple[str, ...]  # those of each expert, under their usual names on disk
    transposed: bool  # the module holds it as `[E, K, parts * N]`

    @property
    def parts(self) -> int:
        return len(self.matrices)

    def turned(self, stack: TensorT) -> TensorT:
        """From the way in which the module holds it to `[E, parts * N, K]`, or back."""
        return stack.mT if self.transposed else stack  # type: ignore[return-value]

    def turned_cut(self, cut: Cut) -> Cut:
        return Cut(-3 - cut.axis, cut.size, cut.runs) if self.transposed else cut


def holds_experts(module: nn.Module) -> bool:
    return isinstance(module, Experts) or has_experts_interface(type(module)) or is_llama4(module)


def is_llama4(module: nn.Module) -> bool:
    """Its experts are outside transformers' interface. By name, which needs no import."""
    kind = getattr(module, "float_class", None) or type(module)
    return kind.__name__ == "Llama4TextExperts" and kind.__module__.startswith("transformers.")


def stack_forms(module: nn.Module) -> dict[str, StackForm]:
    """The two stacks of a module that holds experts, by name: the first, and then the down one."""
    transposed = is_llama4(module) or getattr(module, "is_transposed", False)
    first = _first_stack(module)
    # Gate and up rows that alternate, as gpt-oss's do, count as one matrix.
    has_halves = first == "gate_up_proj" and not _alternates(module)
    return {
        first: StackForm(("gate_proj", "up_proj") if has_halves else (first,), transposed),
        "down_proj": StackForm(("down_proj",), transposed),
    }


def _first_stack(module: nn.Module) -> str:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"


def _alternates(module: nn.Module) -> bool:
    """Asked of the gate itself, since not every family's `is_concatenated` is right."""
    kind = getattr(module, "float_class", None) or type(module)
    if not has_experts_interface(kind) or has_plain_expert_gate(kind):
        return False
    if any(True for child in module.children() for _ in child.parameters()):
        return not module.is_concatenated  # a learned gate takes only its own width
    rows = torch.tensor([[1, 1, 1, 1], [1, 0.5, 1, 1]], dtype=torch.float32, device="cpu")
    same, changed = apply_expert_gate(kind, module, rows)[:, 0].tolist()
    return same != changed


def why_not_convertible(module: Any) -> str | None:
    """Why a module that holds experts may compute something that no 8-bit class here does."""
    if isinstance(module, Experts):
        return None
    forward_is_from = type(module).forward.__globals__["__name__"]
    is_usual = is_llama4(module) or forward_is_from == "transformers.integrations.moe"
    if not is_usual or "forward" in vars(module):
        return "have a forward of their own"
    if getattr(module, "has_post_expert_norm", False):
        return "normalize their outputs"
    expected = [_first_stack(module), "down_proj"]
    if getattr(module, "has_bias", False):
        expected += ["gate_up_proj_bias", "down_proj_bias"]
    if dict(module.named_parameters()).keys() != set(expected):
        return f"have other parameters than {' and '.join(expected)}"
    return None


def find_experts(model: nn.Module, skipped: set[nn.Module]) -> dict[str, nn.Module]:
    """The layers of experts to convert, by name. Any that cannot be are named in a warning."""
    holders = Counter(
        id(each) for module in model.modules() for each in own_parameters(module).values()
    )
    found: dict[str, nn.Module] = {}
    left: dict[str, str] = {}
    for name, module in model.named_modules():
        if not holds_experts(module) or isinstance(module, Experts) or module in skipped:
            continue
        reason = why_not_convertible(module)
        if reason is None and any(holders[id(each)] > 1 for each in module.parameters()):
            reason = "share their weights with another layer"
        if reason is None:
            found[name] = module
        else:
            left.setdefault(reason, name)
    for reason, name in left.items():
        warnings.warn(f"experts that {reason} stay in 16 bits, as in {name}", stacklevel=3)
    return found


def quantize_experts(module: nn.Module, scheme: Scheme) -> None:
    stacks = {
        name: pack_stack(form.turned(module.get_parameter(name).detach()), form, scheme)
        for name, form in stack_forms(module).items()
    }
    install_experts(module, stacks)


def install_experts(module: nn.Module, stacks: dict[str, PackedTensor]) -> None:
    """Give the module `stacks`, which are `[E, parts * N, K]`.

    It stays the same object, so that its hooks and every reference to it stay valid.
    """
    vars(module)["float_class"], module.__class__ = type(module), _8_bit_class(module)
    for name, form in stack_forms(module).items():
        module.register_parameter(name, as_parameter(form.turned(stacks[name])))
    release_freed_memory()


def _8_bit_class(module: Any) -> type[Experts]:
    if is_llama4(module):
        return Llama4Experts
    is_plain = module.has_gate and not module.has_bias and has_plain_expert_gate(type(module))
    return Experts if is_plain else FamilyExperts


def pack_stack(stack: Tensor, form: StackForm, scheme: Scheme) -> PackedTensor:
    """Static input scales are left out: an expert may meet few of the samples, or none."""
    matrices = as_matrices(stack, form.parts)
    block = block_of_each(scheme.block, matrices.shape[1:])
    codes = quantize(matrices, scheme.dtype, block, rotation=scheme.rotation)
    return preshuffle(join_matrices(codes, form.parts).with_inputs(scheme.inputs))


def as_matrices(stack: Tensor, parts: int) -> Tensor:
    """A float stack as `[E * parts, N, K]`."""
    return stack.unflatten(1, (parts, -1)).flatten(0, 1)


def block_of_each(block: str | Block, shape: tuple[int, ...]) -> str | Block:
    """A matrix's block, for many matrices of `shape` `[N, K]` one behind another."""
    return block if block == "row" else (1, *resolve_block(block, shape))


def join_matrices(matrices: PackedTensor, parts: int) -> PackedTensor:
    """Plain `[E * parts, N, K]` as a stack, with the same codes."""
    stored = storage_of(matrices)
    (count, n, k), scale, block = stored.shape, stored.scale, stored.spec.block
    assert scale is not None
    if scale.shape[1:] in ((1, 1), (n, 1)):  # the fastest kernels take row scales
        scale, block = scale.expand(count, n, 1), "row"
    elif parts > 1 and stored.block[1] >= n:
        block = (1, n, stored.block[2])
    elif parts > 1:  # a partial block cannot lie between two whole ones
        scale, block = Cut(-2, n, (range(n),)).scales(scale, block, stored.shape)
    shape = (count // parts, parts * n, k)
    joined = stored._replace(
        shape=shape,
        spec=stored.spec._replace(block=block),
        packed=stored.packed.view(shape),
        scale=scale.reshape(shape[0], -1, scale.shape[2]).contiguous(),
        code_sums=None,
    )
    return PackedTensor(joined, matrices.dtype)


def split_matrices(stack: PackedTensor, parts: int) -> Iterator[PackedTensor]:
    """Each expert's matrices in turn, in the plain layout. They are for reading only."""
    stored = oriented(stack).logical()
    (experts, rows, k), scale = stored.shape, stored.scale
    assert scale is not None
    spec = stored.spec._replace(block="row" if stored.spec.block == "row" else stored.block[1:])
    n = rows // parts
    for expert in range(experts):
        tensors = stored.packed[expert], scale[expert // stored.block[0]]
        whole = Storage((rows, k), spec, *tensors, stored.input_scale, stored.input_zero_point)
        for start in range(0, rows, n):
            cut = Cut(-2, rows, (range(start, start + n),))
            yield PackedTensor(cut_storage(whole, cut) if parts > 1 else whole, stack.dtype)
