"""Finding where a scale on a layer's inputs might be folded into the layer before it.

No model family is named. The order of calls suggests candidates, and `fold_trials` decides.
"""

import contextlib
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from riffle8.convert.kept_layers import output_heads, task_heads
from riffle8.convert.linear_weights import WeightGroup, first_input
from riffle8.convert.witness import Run

_PRODUCERS_TRIED = 2  # of the latest calls; a gate or a key's norm may come after the right one


@dataclass(frozen=True, eq=False)
class Fold:
    """Input `k` of the consumers is proportional to output `channels[k]` of the producer."""

    producer: nn.Module  # a norm, or a linear layer
    linear: WeightGroup | None  # the producer's, if it is a linear layer
    offset: float  # what a norm adds to its weight: 1 in Gemma
    width: int  # of the producer's output
    channels: Tensor
    consumers: tuple[WeightGroup, ...]

    @property
    def modules(self) -> list[nn.Module]:
        """The producer, and then each consumer."""
        return [self.producer, *(layer for group in self.consumers for layer in group.layers)]


@dataclass(frozen=True)
class _Producer:
    module: nn.Module
    linear: WeightGroup | None
    offset: float
    width: int


@dataclass
class _Site:
    """The layers that were given one and the same tensor, and what ran just before the first."""

    producers: list[_Producer]
    consumers: list[WeightGroup] = field(default_factory=list)


def suggest_folds(model: nn.Module, groups: Sequence[WeightGroup], run: Run) -> list[list[Fold]]:
    """For each tensor that layers read in `run`, the folds that might scale it, likeliest first."""
    names = {module: name for name, module in model.named_modules()}
    return [list(_candidates(model, names, site)) for site in _trace(model, groups, run)]


def _trace(model: nn.Module, groups: Sequence[WeightGroup], run: Run) -> list[_Site]:
    holders = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))

    def is_own(module: nn.Module) -> bool:
        return all(holders[id(p)] == 1 for p in module.parameters(recurse=False))

    # Scaling a head's inputs would change the hidden states that the model returns.
    heads = output_heads(model) | task_heads(model)
    linears = {g.layers[0]: g for g in groups if is_own(g.layers[0]) and g.layers[0] not in heads}
    norms = [module for module in model.modules() if _may_be_norm(module) and is_own(module)]
    latest: deque[_Producer] = deque(maxlen=_PRODUCERS_TRIED)
    recent: deque[tuple[Tensor, _Site]] = deque(maxlen=4)  # holding all would cost much memory
    sites: list[_Site] = []
    placed: set[nn.Module] = set()

    def after_linear(layer: nn.Module, args: tuple, kwargs: dict, y: Tensor) -> None:
        x = first_input(args, kwargs)
        if layer not in placed and x.numel():
            site = next((site for seen, site in recent if seen is x), None)
            if site is None:
                site = _Site(list(reversed(latest)))
                recent.append((x, site))
                sites.append(site)
            site.consumers.append(linears[layer])
            placed.add(layer)
        latest.append(_Producer(layer, linears[layer], 0.0, y.shape[-1]))

    def after_norm(norm: nn.Module, args: tuple, kwargs: dict, y: object) -> None:
        if isinstance(y, Tensor) and (offset := _weight_offset(norm, args, kwargs, y)) is not None:
            latest.append(_Producer(norm, None, offset, y.shape[-1]))

    with contextlib.ExitStack() as hooks:
        for layer in linears:
            hooks.enter_context(layer.register_forward_hook(after_linear, with_kwargs=True))
        for norm in norms:
            hooks.enter_context(norm.register_forward_hook(after_norm, with_kwargs=True))
        run()
    return sites


def _may_be_norm(module: nn.Module) -> bool:
    parameters = dict(module.named_parameters())
    return (
        "weight" in parameters
        and parameters.keys() <= {"weight", "bias"}
        and all(type(each) is nn.Parameter and each.dim() == 1 for each in parameters.values())
    )


def _weight_offset(norm: nn.Module, args: tuple, kwargs: dict, y: Tensor) -> float | None:
    """0 or 1, if the norm's output is `f(x) * (weight + offset) + bias` along its last axis."""
    weight = norm.get_parameter("weight")
    if y.shape[-1:] != weight.shape or not y.numel():
        return None
    original = {parameter: parameter.data for parameter in norm.parameters()}

    def output(values: Tensor, bias: Tensor) -> Tensor:
        for parameter in original:
            parameter.data = values if parameter is weight else bias
        return norm.forward(*args, **kwargs)

    ones, pattern = torch.ones_like(weight), ones_and_twos(len(weight), 0).to(weight)
    try:
        for offset in (0.0, 1.0):
            expected = output(ones - offset, ones) * pattern
            if torch.allclose(output(pattern - offset, pattern), expected, atol=1e-6):
                return offset
    finally:
        for parameter, data in original.items():
            parameter.data = data
    return None


def _candidates(model: nn.Module, names: dict[nn.Module, str], site: _Site) -> Iterator[Fold]:
    first = site.consumers[0]
    k = first.as_matrix(first.weight).shape[1]
    inputs = torch.arange(k, device=first.weight.device)
    parent = model.get_submodule(names[first.layers[0]].rpartition(".")[0])
    head = getattr(parent, "head_dim", None)
    for producer in site.producers:
        width, linear = producer.width, producer.linear
        if width == k or (linear is not None and width > k):
            channels = inputs + (width - k)  # a merged projection has `up` or the values last
        elif linear is not None and type(head) is int and k % width == width % head == 0:
            channels = inputs // (k // width * head) * head + inputs % head  # heads share values
        else:
            continue
        yield Fold(producer.module, linear, producer.offset, width, channels, tuple(site.consumers))


def ones_and_twos(count: int, seed: int) -> Tensor:
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed), device="cpu")
    return 2.0 - order % 2
