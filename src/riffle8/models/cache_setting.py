"""`cache="int8"`: asking a model's stacks to store their keys and values in 8 bits."""

import warnings
from collections.abc import Iterator

from torch import nn

from riffle8.models.families import FAMILIES

CACHE_SETTING = "riffle8_cache"  # an attribute of the stack, so copies and pickles keep it


def check_cache(cache: object, fuse: bool = True) -> None:
    if cache is not None and cache != "int8":
        raise ValueError(f"cache must be 'int8' or None, got {cache!r}")
    if cache is not None and not fuse:
        raise ValueError("only fused attention reads an 8-bit cache, so cache= needs fuse=True")


def set_cache(model: nn.Module, cache: str | None) -> None:
    """For a model that has been fused."""
    if cache is None:
        return
    stacks = dict(_paged_layers(model))
    for stack in stacks:
        vars(stack)[CACHE_SETTING] = cache
    if not any(stacks.values()):
        warnings.warn(
            f"cache={cache!r} has no effect, as none of this model's attention is fused; "
            "r8.explain(model) says why",
            stacklevel=3,
        )


def has_8_bit_cache(model: nn.Module) -> bool:
    return any(CACHE_SETTING in vars(each) for each in model.modules())


def describe_cache(model: nn.Module) -> Iterator[str]:
    for stack, count in _paged_layers(model):
        if CACHE_SETTING in vars(stack):
            yield f"cache: {vars(stack)[CACHE_SETTING]} in the {count} layers of fused attention"


def _paged_layers(model: nn.Module) -> Iterator[tuple[nn.Module, int]]:
    for module in model.modules():
        forward = vars(module).get("forward")
        if type(module).__name__ in FAMILIES and (make_plan := getattr(forward, "plan", None)):
            plan = make_plan()
            yield module, 0 if isinstance(plan, str) else plan.decoder.paged_layers
