"""What the parts of a decoder share during one pass, and how a part that is not fused is called."""

import functools
import inspect
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from riffle8.ops.target import Target
from riffle8.runtime.cache import CACHE_NAMES
from riffle8.runtime.step import Step

_DROPOUT_RATES = ("dropout", "pdrop", "dropout_prob", "drop_prob", "drop_path_rate", "layerdrop")


class NotFusableError(Exception):
    """Its text completes "not fused, because"."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotFusableError(reason)


def has_dropout(owner: object) -> bool:
    """Of a configuration, or of a module without its children."""
    if isinstance(owner, nn.Dropout):
        return owner.p > 0
    rates = (value for name, value in vars(owner).items() if name.endswith(_DROPOUT_RATES))
    return any(isinstance(each, (int, float)) and each > 0 for each in rates)


class Operand(NamedTuple):
    """A projection's input: floats, or codes with their scales."""

    values: Tensor
    scale: Tensor | None = None


class Place(NamedTuple):
    """Of a layer in its stack."""

    number: int
    kind: str  # one of transformers' `layer_types`
    angles: Hashable  # which of a call's it takes; None if it is given none


@dataclass
class Call:
    dtype: torch.dtype
    cache: Any
    past: int | Tensor  # how many tokens the cache held before
    step: Step | None  # if this is one token, which attends to pages
    position_ids: Tensor | None
    masks: dict[str, Any]  # by kind of layer
    angles: dict[Hashable, Any]
    options: dict[str, Any]  # the caller's own, for whatever is called
    per_layer_inputs: Tensor | None = None
    quantizes_cache: bool = False
    is_text: Tensor | None = None  # for that: `[batch, past + tokens]`, False for padding
    shared: dict[Hashable, Any] = field(default_factory=dict)  # made by one layer for the rest

    def piece(self, start: int, end: int) -> "Call":
        """For some of its tokens, once those before them have run."""

        def cut(angles: Any) -> Any:
            return (
                angles[..., start:end, :] if isinstance(angles, Tensor) else tuple(map(cut, angles))
            )

        positions, inputs = (
            None if each is None else each[:, start:end]
            for each in (self.position_ids, self.per_layer_inputs)
        )
        angles = {key: cut(each) for key, each in self.angles.items()}
        return replace(
            self,
            past=self.past + start,
            position_ids=positions,
            angles=angles,
            per_layer_inputs=inputs,
            is_text=None if self.is_text is None else self.is_text[:, : self.past + end],
            shared={},
        )

    def arguments_for(self, module: Any, place: Place) -> dict[str, Any]:
        arguments = {"attention_mask": self.masks[place.kind], cache_name(type(module)): self.cache}
        names = parameter_names(module.__class__)
        if place.kind != "linear_attention" or "position_embeddings" in names:
            arguments["position_embeddings"] = self.angles.get(place.angles)
            arguments["position_ids"] = self.position_ids
        if "shared_kv_states" in names:
            arguments["shared_kv_states"] = self.shared.setdefault("keys and values", {})
        if "per_layer_input" in names and self.per_layer_inputs is not None:
            arguments["per_layer_input"] = self.per_layer_inputs[:, :, place.number]
        return self.options | arguments


class Part(Protocol):
    """Attention, another mixer of tokens, or an MLP. Its text is its line in `r8.explain`."""

    def target(self, call: Call) -> Target | None:
        """What its input is to be quantized to. None stands for floats."""

    def __call__(self, x: Operand, call: Call) -> Tensor: ...


class CalledPart:
    def __init__(self, module: nn.Module, place: Place | None, reason: str) -> None:
        """An MLP has no place: it takes its input alone."""
        self._module, self._place, self._reason = module, place, reason

    def target(self, call: Call) -> None:
        return None

    def __call__(self, x: Operand, call: Call) -> Tensor:
        if self._place is None:
            results = self._module(x.values)
        else:
            arguments = call.arguments_for(self._module, self._place)
            results = self._module(hidden_states=x.values, **arguments)
        return for_each_token(first_result(results), x.values)

    def __str__(self) -> str:
        return f"not fused, because {self._reason}"


def first_result(results: Any) -> Tensor:
    return results[0] if isinstance(results, tuple) else results


def for_each_token(result: Tensor, x: Tensor) -> Tensor:
    """Kernels neither broadcast nor promote, and a hook may give a mean, or another dtype."""
    shape = (*x.shape[:-1], result.shape[-1])
    is_whole = result.shape[:-1].numel() == x.shape[:-1].numel()  # Llama 4 gives it flat
    return (result.reshape(shape) if is_whole else result.expand(shape)).to(x.dtype).contiguous()


@functools.cache
def parameter_names(kind: Any) -> tuple[str, ...]:
    """Of a module class's `forward`. A wrapper that takes anything has none."""
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)


def cache_name(kind: type) -> str:
    """transformers has changed it, and takes the old name for a while."""
    names = parameter_names(kind)
    return next((each for each in CACHE_NAMES if each in names), "past_key_values")
