"""Converting a model's linear layers and experts in place."""

import warnings
from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor, nn

from riffle8.convert.calibration import Calibration, calibrate
from riffle8.convert.expert_weights import find_experts, quantize_experts, stack_forms
from riffle8.convert.linear_weights import WeightGroup, find_weights, skipped_modules, untie_heads
from riffle8.convert.origin import remember_origin
from riffle8.convert.own_methods import install_own_methods
from riffle8.convert.scheme import Scheme, resolve_scheme
from riffle8.convert.small_changes import (
    changes_of,
    forget_dequantized,
    pack_unbiased,
    warn_of_lost_changes,
    warn_of_unknown_changes,
    would_lose_change,
)
from riffle8.formats import FLOAT_DTYPES
from riffle8.hardware import default_device
from riffle8.models.cache_setting import check_cache, set_cache
from riffle8.models.fusion import fuse_model
from riffle8.models.sharded_layers import is_sharded
from riffle8.offloading import allow_disk_offloading
from riffle8.ops.input_rule import InputRule

ModelT = TypeVar("ModelT", bound=nn.Module)


def quantize_model(
    model: ModelT,
    scheme: Scheme | str = "auto",
    *,
    skip: Iterable[str] = (),
    fuse: bool = True,
    calibration: Calibration | None = None,
    cache: str | None = None,
) -> ModelT:
    """Give the model's linear layers and experts 8-bit weights, in place, and return it.

    Layers are converted one at a time, so the model still runs if this fails partway.

    scheme: a `Scheme`, or the name of one.
    skip: glob patterns of the modules to leave in 16 bits, with everything inside them.
    fuse: allow neighbouring operations to be merged into one kernel.
    calibration: sample inputs, each a tensor or a dict of keyword arguments. With them, outlying
        inputs are smoothed into the weights, and a static scheme gets its scales.
    cache: "int8" stores the keys and values of a decoder's fused attention in 8 bits.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if is_sharded(model):
        raise ValueError("the model is parallelized; quantize it first, or use r8.load(..., mesh=)")
    check_cache(cache, fuse)
    first = next(model.parameters(), None)
    scheme = resolve_scheme(scheme, first.device if first is not None else default_device())
    if scheme.needs_calibration and calibration is None:
        raise ValueError("a static scheme needs sample inputs: pass calibration=")
    skipped = skipped_modules(model, skip)
    groups, experts = find_weights(model, skipped, head=scheme.head), find_experts(model, skipped)
    for group in groups:
        _check_weight(group.name, "weight", group.weight)
    for name, module in experts.items():
        for stack in stack_forms(module):
            _check_weight(name, stack, module.get_parameter(stack))

    if groups or experts:
        warn_of_unknown_changes(model)
    fragile = {group for group in groups if would_lose_change(group, scheme)}
    expert_changes = {name: changes_of(module) for name, module in experts.items()}
    rules: dict[str, InputRule] = {}
    # Smoothing moves error from the inputs into the weights, so exact inputs gain nothing by it.
    quantizes_inputs = scheme.inputs is not None and scheme.inputs.scale is None
    if calibration is not None and quantizes_inputs and groups:
        rules = calibrate(model, groups, scheme, calibration)
    if scheme.needs_calibration:
        _warn_of_unseen(groups, rules)
    for group in groups:
        _convert(group, scheme, rules.get(group.name), unbiased=group in fragile)
    for module in experts.values():
        quantize_experts(module, scheme)
    if scheme.head:
        untie_heads(model)
    remember_origin(model)
    if fuse:
        fuse_model(model)
        set_cache(model, cache)
    install_own_methods(model)
    allow_disk_offloading()
    forget_dequantized(experts.values())
    warn_of_lost_changes(model, expert_changes)
    return model


def _convert(group: WeightGroup, scheme: Scheme, rule: InputRule | None, *, unbiased: bool) -> None:
    # Smoothing takes a weight off the 8-bit grid, and then the nearest code is the best again.
    if unbiased and not getattr(group.layers[0], "smoothed", False):
        group.install(pack_unbiased(group, scheme, rule))
    else:
        group.install(scheme.pack(group.as_matrix(group.weight.detach()), rule))
    forget_dequantized(group.layers)


def _check_weight(module: str, parameter: str, weight: Tensor) -> None:
    name = f"{module}.{parameter}".lstrip(".")
    if nn.parameter.is_lazy(weight) or weight.is_meta:
        raise ValueError(f"{name} holds no values yet; load or initialize the model first")
    if weight.dtype not in FLOAT_DTYPES or type(weight) is not nn.Parameter:
        raise TypeError(
            f"{name} must be a plain float tensor, got a {type(weight).__name__} of "
            f"{weight.dtype}; pass skip=[{module!r}] to leave it"
        )


def _warn_of_unseen(groups: list[WeightGroup], rules: dict[str, InputRule]) -> None:
    if unseen := [group.name for group in groups if group.name not in rules]:
        warnings.warn(
            f"calibration never called {', '.join(unseen)}; their input scales stay dynamic",
            stacklevel=3,
        )
