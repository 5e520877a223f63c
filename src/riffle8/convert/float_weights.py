"""Accounting for the weights that are not in 8 bits."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from riffle8.convert.expert_weights import holds_experts
from riffle8.convert.kept_layers import kept_layers
from riffle8.convert.linear_layers import is_convertible
from riffle8.tensor import PackedTensor, storage_of

_LARGE_SHARE = 0.05  # of a model's parameters
_MOST_NAMED = 3


@dataclass
class FloatWeights:
    """A weight, together with its like in the model's other layers."""

    pattern: str  # the name, with * in place of a layer's number
    kind: str
    size: int


def is_8_bit(tensor: Tensor) -> bool:
    return isinstance(tensor, PackedTensor) and tensor.scale is not None


def count_weights(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters() if not nn.parameter.is_lazy(each))


def weight_bytes(model: nn.Module) -> int:
    tensors: list[Tensor] = []
    for parameter in model.parameters():
        parts = storage_of(parameter) if isinstance(parameter, PackedTensor) else (parameter,)
        tensors += (part for part in parts if isinstance(part, Tensor))
    return sum(tensor.nbytes for tensor in tensors)


def share_in_8_bits(model: nn.Module) -> float:
    return sum(each.numel() for each in filter(is_8_bit, model.parameters())) / max(
        count_weights(model), 1
    )


def float_weights(model: nn.Module, leave_out: Iterable[nn.Module] = ()) -> list[FloatWeights]:
    """Largest first, without biases, norms and whatever a module in `leave_out` holds."""
    kept = kept_layers(model)
    found: dict[tuple[str, str], list[tuple[str, int]]] = {}
    seen = {id(each) for module in leave_out for each in module.parameters(recurse=False)}
    for prefix, module in model.named_modules():
        for name, weight in module.named_parameters(prefix, recurse=False):
            if id(weight) in seen or nn.parameter.is_lazy(weight) or is_8_bit(weight):
                continue
            seen.add(id(weight))
            if sum(size > 1 for size in weight.shape) > 1:
                key = re.sub(r"(?<![^.])\d+(?=\.)", "*", name), kept.get(module) or _kind(module)
                found.setdefault(key, []).append((name, weight.numel()))
    weights = [
        FloatWeights(pattern if len(each) > 1 else each[0][0], kind, sum(size for _, size in each))
        for (pattern, kind), each in found.items()
    ]
    return sorted(weights, key=lambda each: -each.size)


def warn_of_float_weights(model: nn.Module, settled: set[nn.Module]) -> None:
    """settled: the modules that will be converted, and those that are meant to stay."""
    # Experts are converted apart, or have a warning of their own.
    apart = {each for each in model.modules() if _is_embedding(each) or holds_experts(each)}
    left, total = float_weights(model, settled | apart), count_weights(model)
    if left and (share := sum(each.size for each in left) / total) >= _LARGE_SHARE:
        names = ", ".join(f"{each.pattern} ({each.kind})" for each in left[:_MOST_NAMED])
        others = f" and {len(left) - _MOST_NAMED} more" if len(left) > _MOST_NAMED else ""
        warnings.warn(
            f"{share:.0%} of the model's weights cannot be converted and stay in floats: {names}"
            f"{others}. Name their modules in skip= to accept that",
            stacklevel=4,
        )


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(module, (nn.Embedding, nn.EmbeddingBag))


def _kind(module: nn.Module) -> str:
    if _is_embedding(module):
        return "an embedding"
    if holds_experts(module):
        return "experts that were left"
    if is_convertible(module):
        return "a linear layer that was left"
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return "parametrized"
    if isinstance(module, nn.Linear):
        return f"{type(module).__name__} is not a plain product"
    return f"{type(module).__name__} is not a linear layer"
