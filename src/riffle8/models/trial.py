"""Verifying a row against the installed transformers, whose code moves between releases.

A twin of the stack runs a few tokens and then one more, both ways.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from riffle8.compat.modules import bare_copy
from riffle8.compat.transformers_internals import attention_implementation
from riffle8.models.call import NotFusableError, cache_name
from riffle8.models.decoder import Decoder
from riffle8.models.families import Family
from riffle8.models.twins import Twins, code_of_module, difference, kind_of, verdict_for

_TOKENS = 7
_FAR = 100_000  # a position past what models are first trained on


class Verdict(NamedTuple):
    output_type: type  # of the stack's own `forward`
    cache_field: str  # in that type
    mixer_fault: str | None  # why attention must be called, although the rest agrees


_verdicts: dict[Hashable, Verdict | str] = {}


def verify(stack: Any, family: Family) -> Verdict:
    kinds = [kind_of(layer) for layer in stack.layers]
    settings = stack.config.to_json_string(use_diff=False), attention_implementation(stack.config)
    key = family, settings, frozenset(kinds), code_of_module(stack)
    kinds = list(zip(kinds, getattr(stack.config, "layer_types", None) or kinds, strict=False))
    depth = 1 + max(map(kinds.index, kinds), default=0)
    return verdict_for(_verdicts, key, lambda: _try(stack, family, depth))


@torch.no_grad()
def _try(stack: Any, family: Family, depth: int) -> Verdict | str:
    try:
        shallow = bare_copy(stack)
        shallow.layers = nn.ModuleList(list(stack.layers)[:depth])
        twin, argument = Twins(stack.config).of(shallow), cache_name(type(stack))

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
    return difference(actual, expected)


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
