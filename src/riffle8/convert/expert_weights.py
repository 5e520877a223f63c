"""Finding transformers' layers of experts, and turning their stacked weights into codes.

A stack `[E, parts * N, K]` holds one or two matrices for each expert. Checkpoints store each matrix
as a linear layer with its own scales, so here too no block spans two of them.
"""

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from riffle8.blocks import Block, resolve_block
from riffle8.compat.modules import own_parameters
from riffle8.convert.scheme import Scheme
from riffle8.functional import preshuffle, quantize
from riffle8.host_memory import release_freed_memory
from riffle8.nn.experts import Experts
from riffle8.nn.linear import as_parameter
from riffle8.ops.cuts import Cut, cut_storage
from riffle8.ops.storage import Storage
from riffle8.tensor import PackedTensor, oriented, storage_of

# Each stack's matrices, under their usual names on disk.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def holds_experts(module: nn.Module) -> bool:
    """transformers marks each class that its experts interface can run."""
    return isinstance(module, Experts) or hasattr(type(module), "_apply_gate")


def why_not_gated_mlps(module: Any) -> str | None:
    """Why a module that holds experts may compute something else than `Experts` does."""
    if isinstance(module, Experts):
        return None
    kind = type(module)
    forward_is_from = kind.forward.__globals__["__name__"]
    if forward_is_from != "transformers.integrations.moe" or "forward" in vars(module):
        return "have a forward of their own"
    if module.has_bias or module.is_transposed or not (module.has_gate and module.is_concatenated):
        return "have biases, no gate, or weights in another order"
    if kind._apply_gate.__name__ != "_default_apply_gate":
        return "have a gate of their own"
    if getattr(module, "has_post_expert_norm", False):
        return "normalize their outputs"
    if dict(module.named_parameters()).keys() != STACKS.keys() or not hasattr(module, "act_fn"):
        return "have other parameters than gate_up_proj and down_proj"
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
        reason = why_not_gated_mlps(module)
        if reason is None and any(holders[id(each)] > 1 for each in module.parameters()):
            reason = "share their weights with another layer"
        if reason is None:
            found[name] = module
        else:
            left.setdefault(reason, name)
    for reason, name in left.items():
        warnings.warn(f"experts that {reason} stay in 16 bits, as in {name}", stacklevel=3)
    return found


def install_experts(module: nn.Module, stacks: dict[str, PackedTensor]) -> None:
    """The module stays the same object, so that its hooks and every reference to it stay valid."""
    module.__class__ = Experts
    for name, stack in stacks.items():
        module.register_parameter(name, as_parameter(stack))
    release_freed_memory()


def pack_stack(stack: Tensor, name: str, scheme: Scheme) -> PackedTensor:
    """Static input scales are left out: an expert may meet few of the samples, or none."""
    matrices = as_matrices(stack.detach(), name)
    codes = quantize(matrices, scheme.dtype, block_of_each(scheme.block, matrices.shape[1:]))
    return preshuffle(join_matrices(codes, name).with_inputs(scheme.inputs))


def as_matrices(stack: Tensor, name: str) -> Tensor:
    """A float stack as `[E * parts, N, K]`."""
    return stack.unflatten(1, (len(STACKS[name]), -1)).flatten(0, 1)


def block_of_each(block: str | Block, shape: tuple[int, ...]) -> str | Block:
    """A matrix's block, for many matrices of `shape` `[N, K]` one behind another."""
    return block if block == "row" else (1, *resolve_block(block, shape))


def join_matrices(matrices: PackedTensor, name: str) -> PackedTensor:
    """Plain `[E * parts, N, K]` as the stack called `name`, with the same codes."""
    stored, parts = storage_of(matrices), len(STACKS[name])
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


def split_matrices(stack: PackedTensor, name: str) -> Iterator[PackedTensor]:
    """Each expert's matrices in turn, in the plain layout. They are for reading only."""
    stored, parts = oriented(stack).logical(), len(STACKS[name])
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
