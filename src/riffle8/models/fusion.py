"""Putting a model on the fast path: its stacks on the decoder or the encoder, its steps in graphs.

The functions import transformers only once they meet one of its models.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from riffle8.host_memory import release_freed_memory
from riffle8.models.cache_setting import CACHE_SETTING, describe_cache
from riffle8.models.encoder_families import ENCODER_FAMILIES
from riffle8.models.families import FAMILIES
from riffle8.models.float_layers import release_float_layers, take_float_layers
from riffle8.runtime.stand_in import StandIn, remove_stand_ins

_STACKS = FAMILIES.keys() | ENCODER_FAMILIES.keys()


def fuse_model(model: nn.Module) -> None:
    take_float_layers(model)
    for _, module in reversed(list(_transformers_models(model))):
        install_stand_ins(module)
        if plan := getattr(vars(module).get("forward"), "plan", None):
            plan()
            release_freed_memory()


def install_stand_ins(model: nn.Module, fuses: bool = True) -> None:
    """On one of transformers' models, which need not have its modules yet."""
    from transformers import GenerationMixin

    from riffle8.models.fused_encoder import FusedEncoder
    from riffle8.models.fused_forward import FusedForward
    from riffle8.runtime.generation import capture_steps

    if isinstance(model, GenerationMixin):
        capture_steps(model)
    elif fuses and type(model).__name__ in FAMILIES:
        FusedForward.install(model)
    elif fuses and type(model).__name__ in ENCODER_FAMILIES:
        FusedEncoder.install(model)


def unfuse_model(model: nn.Module) -> None:
    release_float_layers(model)
    for _, module in _transformers_models(model):
        from riffle8.models.fused_encoder import FusedEncoder
        from riffle8.models.fused_forward import FusedForward
        from riffle8.runtime.generation import uncapture_steps

        uncapture_steps(module)
        remove_stand_ins(module, FusedForward, FusedEncoder)
        vars(module).pop(CACHE_SETTING, None)


def is_fused(model: nn.Module) -> bool:
    return any(isinstance(vars(each).get("forward"), StandIn) for each in model.modules())


def explain_fusion(model: nn.Module) -> str:
    """What is fused in each layer, and why the rest is not. Equal layers are grouped."""
    stacks = [each for each in _transformers_models(model) if type(each[1]).__name__ in _STACKS]
    lines = [line for name, stack in stacks for line in _explain_stack(name, stack)]
    if not stacks:
        lines.append("nothing is fused, because no family describes this model")
    for _, module in _transformers_models(model):
        if describe := getattr(vars(module).get("forward"), "describe", None):
            lines.append(describe())
    return "\n".join((*lines, *describe_cache(model)))


def _explain_stack(name: str, stack: nn.Module) -> Iterator[str]:
    forward: Any = vars(stack).get("forward")
    if not isinstance(forward, StandIn):
        reason = "fusion was not asked for" if forward is None else "its forward was replaced"
        yield f"{name or 'the model'}: not fused, because {reason}"
    elif isinstance(plan := forward.plan(), str):  # type: ignore[attr-defined]
        yield f"{name or 'the model'}: not fused, because {plan}"
    else:
        reports: dict[str, list[str]] = {}
        for path, report in forward.explain(plan):  # type: ignore[attr-defined]
            reports.setdefault(report, []).append(f"{name}.{path}".lstrip("."))
        for report, names in reports.items():
            yield f"{names[0]} and {len(names) - 1} more" if len(names) > 3 else ", ".join(names)
            yield from (f"  {line}" for line in report.splitlines())


def _transformers_models(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((n, each) for n, each in model.named_modules() if hasattr(type(each), "post_init"))
