"""Twins of a model's modules, on which a row is tried against transformers' own code.

A twin has the model's classes and settings, but float32 on a CPU, and cheap maps in place of its
large weights. So no rounding hides a fault, and a model of any size takes a fraction of a second.
"""

import copy
import sys
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from riffle8.compat.modules import bare_copy, own_buffers, own_children, own_parameters
from riffle8.compat.transformers_internals import (
    attention_functions,
    attention_implementation,
    set_attention,
)
from riffle8.models.attention import PAGED_IMPLEMENTATIONS
from riffle8.models.call import NotFusableError
from riffle8.models.sharded_layers import GathersOutput

ResultT = TypeVar("ResultT")

_TOLERANCE = 1e-3  # of a token's hidden state; float32 leaves about 1e-6
_WINDOW = 4


def verdict_for(
    verdicts: dict[Hashable, ResultT | str], key: Hashable, trial: Callable[[], ResultT | str]
) -> ResultT:
    """The trial runs once for a key. A text for its result is the reason not to fuse."""
    if key not in verdicts:
        # A thread of its own has none of the caller's modes, autocast or choice of backend.
        with ThreadPoolExecutor(1) as pool:
            verdicts[key] = pool.submit(trial).result()
    if isinstance(verdict := verdicts[key], str):
        raise NotFusableError(verdict)
    return verdict


def difference(actual: Tensor, expected: Tensor) -> str | None:
    """Between hidden states, as a reason not to fuse."""
    size = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    if size <= _TOLERANCE:
        return None
    return f"its row differs from transformers' code by {size:.2g} on a few tokens"


def code_of_module(module: nn.Module) -> tuple:
    """All the functions and classes in the source of its class, and the registered attentions."""
    tables = vars(sys.modules[type(module).__module__]), *attention_functions()
    return tuple(each for table in tables for each in table.values() if callable(each))


def kind_of(layer: nn.Module) -> Hashable:
    return tuple(
        (type(each).forward, *(v for n, v in vars(each).items() if _is_setting(n, v)))
        for each in layer.modules()
    )


def _is_setting(name: str, value: object) -> bool:
    return isinstance(value, (bool, int, float, str)) and name not in ("layer_idx", "training")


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


class Twins:
    """Makes twins of the modules of a model that has this configuration."""

    def __init__(self, config: Any) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._own_config, self._config = config, copy.deepcopy(config)
        for name in ("sliding_window", "attention_chunk_size"):
            if getattr(self._config, name, None):
                setattr(self._config, name, _WINDOW)
        if attention_implementation(config) not in PAGED_IMPLEMENTATIONS:
            set_attention(self._config, "eager")

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def of(self, module: Any, name: str = "") -> Any:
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
        own_children(twin).update({n: self.of(each, n) for n, each in own_children(twin).items()})
        for key, each in own_parameters(twin).items():
            own_parameters(twin)[key] = None if each is None else nn.Parameter(self._random(each))
        for key, each in own_buffers(twin).items():
            own_buffers(twin)[key] = None if each is None else self._on_host(each)
        return twin

    def _random(self, like: Tensor) -> Tensor:
        values = self.random(*like.shape)
        return 1 + 0.3 * values if like.dim() <= 1 else values / like.shape[-1] ** 0.5

    def _on_host(self, buffer: Tensor) -> Tensor:
        dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
        if buffer.is_meta:
            return self._random(buffer).to(dtype)
        return buffer.to("cpu", dtype, copy=True)
