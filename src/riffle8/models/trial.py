"""Verifying a row against the installed transformers, whose code moves between releases.

A twin of the stack runs a few tokens and then one more, both ways. It has the model's classes and
settings, but float32 on a CPU, and cheap maps in place of its large weights. So no rounding hides a
fault, and a model of any size takes a fraction of a second.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from riffle8.compat.modules import bare_copy, own_buffers, own_children, own_parameters
from riffle8.compat.transformers_internals import attention_implementation, set_attention
from riffle8.models.call import NotFusableError, cache_name
from riffle8.models.decoder import PAGED_IMPLEMENTATIONS, Decoder
from riffle8.models.families import Family
from riffle8.models.sharded_layers import GathersOutput

_TOLERANCE = 1e-3  # of a token's hidden state; float32 leaves about 1e-6
_TOKENS, _WINDOW = 7, 4
_FAR = 100_000  # a position past what models are first trained on


class Verdict(NamedTuple):
    output_type: type  # of the stack's own `forward`
    cache_field: str  # in that type
    mixer_fault: str | None  # why attention must be called, although the rest agrees


_verdicts: dict[Hashable, Verdict | str] = {}


def verify(stack: Any, family: Family) -> Verdict:
    kinds = [_kind_of(layer) for layer in stack.layers]
    code = (each for each in vars(sys.modules[type(stack).__module__]).values() if callable(each))
    settings = stack.config.to_json_string(use_diff=False), attention_implementation(stack.config)
    key = family, settings, frozenset(kinds), tuple(code)
    if key not in _verdicts:
        kinds = list(zip(kinds, getattr(stack.config, "layer_types", None) or kinds, strict=False))
        depth = 1 + max(map(kinds.index, kinds), default=0)
        # A thread of its own has none of the caller's modes, autocast or choice of backend.
        with ThreadPoolExecutor(1) as pool:
            _verdicts[key] = pool.submit(_try, stack, family, depth).result()
    if isinstance(verdict := _verdicts[key], str):
        raise NotFusableError(verdict)
    return verdict


def _kind_of(layer: nn.Module) -> Hashable:
    return tuple(
        (type(each).forward, *(v for n, v in vars(each).items() if _is_setting(n, v)))
        for each in layer.modules()
    )


def _is_setting(name: str, value: object) -> bool:
    return isinstance(value, (bool, int, float, str)) and name not in ("layer_idx", "training")


@torch.no_grad()
def _try(stack: Any, family: Family, depth: int) -> Verdict | str:
    try:
        twin = _Twins(stack, depth).twin
        argument = cache_name(type(stack))

        def original(**inputs: Any) -> tuple[Tensor, Any]:
            output = type(twin).forward(twin, **{argument: inputs.pop("cache")}, **inputs, **_PLAIN)
            seen.append(output)
            return output[0], output[1]

        seen: list[Any] = []
        expected = _hidden_states(original)
    except Exception as error:  # whatever it is, the model itself may well run
        return f"it could not be tried: {type(error).__name__}: {error}"
    verdict = Verdict(type(seen[0]), dataclasses.fields(seen[0])[1].name, None)
    if (fault := _fault(twin, family, None, expected)) is None:
        return verdict
    return fault if _fault(twin, family, fault, expected) else verdict._replace(mixer_fault=fault)


_PLAIN = {"return_dict": True, "output_hidden_states": False, "output_attentions": False}


def _fault(twin: Any, family: Family, mixer_fault: str | None, expected: Tensor) -> str | None:
    try:
        decoder = Decoder(twin, family, mixer_fault)
        actual = _hidden_states(lambda **inputs: decoder(twin, **inputs))
    except NotFusableError as reason:
        return str(reason)
    except Exception as error:  # a row may name what the code no longer has
        return f"its row does not fit transformers' code: {type(error).__name__}: {error}"
    error_size = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    if error_size <= _TOLERANCE:
        return None
    return f"its row differs from transformers' code by {error_size:.2g} on a few tokens"


def _hidden_states(forward: Callable[..., tuple[Tensor, Any]]) -> Tensor:
    tokens = torch.arange(2 * _TOKENS).view(2, -1) + 3
    mask, positions = torch.ones_like(tokens), 3 * tokens + torch.tensor([[0], [_FAR]])
    mask[0, 0] = 0
    states, cache = [], None
    for part in (slice(0, _TOKENS - 1), slice(_TOKENS - 1, _TOKENS)):
        inputs = {"input_ids": tokens[:, part], "position_ids": positions[:, part]}
        state, cache = forward(
            **inputs, attention_mask=mask[:, : part.stop], cache=cache, use_cache=True
        )
        states.append(state)
    return torch.cat(states, 1)[mask.bool()]


class _Map(nn.Module):
    """For a linear layer or an embedding. Each output reads one input, or turns with the id."""

    def __init__(self, size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.sources = torch.randint(2**30, (size,), generator=generator)
        self.weight = nn.Parameter(torch.randn(1, size, generator=generator, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return x[..., self.sources % x.shape[-1]] * self.weight[0]
        return torch.sin(x[..., None] * self.weight[0])


class _Experts(nn.Module):
    """Its result depends on which experts were chosen, and on their weights."""

    def forward(self, x: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        if not (routing := (*routing, *named.values())):
            return x
        return x * (routing[0].cos() * routing[1]).sum(-1, keepdim=True)


class _Twins:
    def __init__(self, stack: Any, depth: int) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._own_config, self._config = stack.config, copy.deepcopy(stack.config)
        for name in ("sliding_window", "attention_chunk_size"):
            if getattr(self._config, name, None):
                setattr(self._config, name, _WINDOW)
        if attention_implementation(stack.config) not in PAGED_IMPLEMENTATIONS:
            set_attention(self._config, "eager")
        shallow = bare_copy(stack)
        shallow.layers = nn.ModuleList(list(stack.layers)[:depth])
        self.twin: Any = self._of(shallow)

    def _of(self, module: Any, name: str = "") -> Any:
        module = getattr(module, "base_layer", module)  # within an adapter
        if isinstance(module, nn.Embedding):
            return _Map(module.embedding_dim, self._generator)
        if isinstance(module, nn.Linear) and not type(module).__name__.endswith("Router"):
            is_gathered = isinstance(module, GathersOutput)
            return _Map(module.whole_size if is_gathered else module.out_features, self._generator)  # type: ignore[arg-type]
        if module is None or (name == "experts" and not isinstance(module, nn.ModuleList)):
            return module and _Experts()
        twin = bare_copy(module)
        twin.training = False
        if vars(twin).get("config") is self._own_config:
            twin.config = self._config
        own_children(twin).update({n: self._of(each, n) for n, each in own_children(twin).items()})
        for key, each in own_parameters(twin).items():
            own_parameters(twin)[key] = None if each is None else nn.Parameter(self._random(each))
        for key, each in own_buffers(twin).items():
            own_buffers(twin)[key] = None if each is None else self._on_host(each)
        return twin

    def _random(self, like: Tensor) -> Tensor:
        values = torch.randn(like.shape, generator=self._generator, dtype=torch.float32)
        return 1 + 0.3 * values if like.dim() <= 1 else values / like.shape[-1] ** 0.5

    def _on_host(self, buffer: Tensor) -> Tensor:
        dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
        if buffer.is_meta:
            return self._random(buffer).to(dtype)
        return buffer.to("cpu", dtype, copy=True)
