"""A layer of experts with 8-bit weights."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from riffle8.backends.reference import experts as differentiable
from riffle8.backends.reference.grouped_linear import runs
from riffle8.formats import dtype_name
from riffle8.nn.activations import fused_activation
from riffle8.nn.linear import as_parameter
from riffle8.ops.arguments import check_float_dtype, check_tensor
from riffle8.ops.definition import needs_gradient
from riffle8.ops.experts import combine, scatter_quantize, sort_choices
from riffle8.ops.grouped_linear import grouped_linear
from riffle8.ops.silu_mul_quantize import silu_mul_quantize
from riffle8.ops.storage import Storage
from riffle8.ops.target import Target
from riffle8.tensor import PackedTensor, oriented

Activation = Callable[[Tensor], Tensor]
Stack = Storage | Tensor  # `[E, N, K]`; plain where an adapter has put its own in place


class Experts(nn.Module):
    """Gated MLPs, of which each token runs a few: `down(activation(gate(x)) * up(x))`.

    gate_up: a PackedTensor `[E, 2 * I, H]`, with each expert's gate rows before its up rows.
    down: a PackedTensor `[E, H, I]`. `r8.preshuffle` both for speed.
    activation: an elementwise function or module, or transformers' name for one, such as "silu".
    """

    float_class: type[nn.Module] | None = None  # what a converted module was before
    is_transposed = False  # a converted module holds its stacks as `[E, K, N]` views

    def __init__(
        self, gate_up: PackedTensor, down: PackedTensor, activation: Activation | str = "silu"
    ) -> None:
        _check_weights(gate_up, down)
        super().__init__()
        self.num_experts, self.hidden_dim, self.intermediate_dim = down.shape
        self.gate_up_proj, self.down_proj = as_parameter(gate_up), as_parameter(down)
        self.act_fn = _resolve_activation(activation)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For tokens `[T, H]`, the weighted sums of the experts that they chose, `[T, top_k]`.

        A choice outside `range(E)` adds nothing. The same call gives the same bits.
        """
        x = hidden_states
        gate_up, down = self._stack(self._first_stack()), self._stack(self.down_proj)
        _check_inputs(x, top_k_index, top_k_weights, down.shape[1], self.down_proj.device)
        if top_k_index.numel() == 0:
            return torch.zeros_like(x)
        rows, offsets = sort_choices(top_k_index, down.shape[0])

        target = _target(gate_up, x)
        if target is None:
            hidden = grouped_product(differentiable.scatter(x, rows), gate_up, offsets)
        else:
            hidden = _product_of_codes(
                *scatter_quantize(x, rows, target), target, gate_up, offsets, x.dtype
            )
        y = self._project_down(hidden, down, offsets)

        if needs_gradient(y, top_k_weights):
            return differentiable.combine(y, rows, top_k_weights)
        return combine(y, rows, top_k_weights)

    def _first_stack(self) -> Tensor:
        return self.gate_up_proj

    def _stack(self, weight: Tensor) -> Stack:
        if isinstance(weight, PackedTensor):
            return oriented(weight, self.is_transposed)
        return weight.mT if self.is_transposed else weight

    def _project_down(self, hidden: Tensor, down: Stack, offsets: Tensor) -> Tensor:
        """From the first product's result to the second's."""
        gate, up = hidden.chunk(2, -1)
        target, activation = _target(down, hidden), fused_activation(self.act_fn)
        if target is None or activation is None:
            return grouped_product(self.act_fn(gate) * up, down, offsets)
        return _product_of_codes(
            *silu_mul_quantize(gate, up, target, activation), target, down, offsets, hidden.dtype
        )

    def extra_repr(self) -> str:
        down = self._stack(self.down_proj)
        text = "experts={}, hidden={}, intermediate={}".format(*down.shape)
        if isinstance(down, Tensor):
            return text
        codes = dtype_name(down.packed.dtype)
        text += f", codes={codes}, block={down.block}, layout={down.spec.layout}"
        return f"{text}, rotation={down.spec.rotation}" if down.spec.rotation else text


def _target(weight: Stack, x: Tensor) -> Target | None:
    """What a fused quantizer may turn x into. Those record no gradient."""
    return None if isinstance(weight, Tensor) or needs_gradient(x) else Target.input_of(weight)


def grouped_product(x: Tensor, weight: Stack, offsets: Tensor) -> Tensor:
    if not isinstance(weight, Tensor):
        return grouped_linear(x, None, None, weight, offsets, x.dtype)
    y = x.new_zeros((len(x), weight.shape[1]))
    for expert, rows in runs(offsets, len(x)):
        y[rows] = F.linear(x[rows], weight[expert])
    return y


def _product_of_codes(
    codes: Tensor,
    scale: Tensor | None,
    target: Target,
    weight: Stack,
    offsets: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    assert not isinstance(weight, Tensor)
    block = tuple(codes.shape) if isinstance(target.block, str) else (1, target.block[-1])
    return grouped_linear(codes, scale, block, weight, offsets, dtype)


def _resolve_activation(activation: Activation | str) -> Activation:
    if callable(activation):
        return activation
    if not isinstance(activation, str):
        raise TypeError(f"activation must be a function or a name, got {activation!r}")
    if activation == "silu":
        return nn.SiLU()
    from transformers.activations import ACT2FN

    if activation not in ACT2FN:
        raise ValueError(f"unknown activation {activation!r}; the names are {', '.join(ACT2FN)}")
    return ACT2FN[activation]


def _check_weights(gate_up: object, down: object) -> None:
    if not (isinstance(gate_up, PackedTensor) and isinstance(down, PackedTensor)):
        raise TypeError(
            f"gate_up and down must be PackedTensors, got {type(gate_up).__name__} and "
            f"{type(down).__name__}; make each with r8.preshuffle(r8.quantize(weight))"
        )
    fits = down.dim() == 3 and gate_up.shape == (down.shape[0], 2 * down.shape[2], down.shape[1])
    if not fits or down.numel() == 0:
        raise ValueError(
            "gate_up and down must have shapes [E, 2 * I, H] and [E, H, I], none of them 0; "
            f"got {tuple(gate_up.shape)} and {tuple(down.shape)}"
        )
    if gate_up.device != down.device:
        raise ValueError(f"gate_up is on {gate_up.device}, but down is on {down.device}")


def _check_inputs(
    x: Tensor, choices: Tensor, weights: Tensor, hidden: int, device: torch.device
) -> None:
    check_float_dtype("hidden_states' dtype", check_tensor("hidden_states", x).dtype)
    check_float_dtype("top_k_weights' dtype", check_tensor("top_k_weights", weights).dtype)
    if check_tensor("top_k_index", choices).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"top_k_index must be int32 or int64, got {choices.dtype}")
    if x.dim() != 2 or x.shape[1] != hidden:
        raise ValueError(f"hidden_states must have shape [T, {hidden}], got {tuple(x.shape)}")
    if choices.dim() != 2 or choices.shape[0] != x.shape[0] or weights.shape != choices.shape:
        raise ValueError(
            f"top_k_index and top_k_weights must both have shape [{x.shape[0]}, top_k], "
            f"got {tuple(choices.shape)} and {tuple(weights.shape)}"
        )
    if not x.device == choices.device == weights.device == device:
        raise ValueError(
            f"the experts are on {device}, but their inputs are on {x.device}, "
            f"{choices.device} and {weights.device}"
        )
