"""Finding static input scales by running a model on sample inputs."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from riffle8.formats import SMALLEST_AMAX, resolve_format
from riffle8.hardware import uses_fnuz
from riffle8.nn.layers import WeightGroup
from riffle8.nn.scheme import Scheme
from riffle8.ops.input_rule import InputRule

Calibration = Iterable[Tensor | Mapping[str, object]]


def input_ranges(
    model: nn.Module, groups: Sequence[WeightGroup], calibration: Calibration
) -> dict[str, tuple[float, float]]:
    """The lowest and highest input, widened to hold 0, of each weight that the samples reach."""
    extremes: dict[str, Tensor] = {}
    owner = {layer: group.name for group in groups for layer in group.layers}

    def observe(layer: nn.Module, args: tuple, kwargs: dict) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        if x.numel():
            seen = torch.stack((-x.amin(), x.amax())).float().clamp_min(0.0)
            extremes[owner[layer]] = torch.maximum(seen, extremes.get(owner[layer], seen))

    hooks = [layer.register_forward_pre_hook(observe, with_kwargs=True) for layer in owner]
    try:
        _run(model, calibration, groups[0].weight.device)
    finally:
        for hook in hooks:
            hook.remove()
    for name, seen in extremes.items():
        if not seen.isfinite().all():
            raise ValueError(f"calibration gave {name} an input that is not finite")
    return {name: (-seen[0].item(), seen[1].item()) for name, seen in extremes.items()}


def static_rule(scheme: Scheme, low: float, high: float, device: torch.device) -> InputRule:
    assert scheme.inputs is not None
    if (limit := scheme.inputs.amax_limit) is not None:
        low, high = max(low, -limit), min(high, limit)
    if scheme.inputs.symmetric:
        qmax = resolve_format(scheme.dtype, fnuz=uses_fnuz(device)).qmax
        return InputRule("tensor", scale=max(-low, high, SMALLEST_AMAX) / qmax)
    scale = max(high - low, SMALLEST_AMAX) / 255
    return InputRule("tensor", scale, zero_point=round(-128 - low / scale), symmetric=False)


@torch.no_grad()
def _run(model: nn.Module, calibration: Calibration, device: torch.device) -> None:
    def placed(value: object) -> object:
        return value.to(device) if isinstance(value, Tensor) else value

    modes = {module: module.training for module in model.modules()}
    model.eval()
    count = 0
    try:
        for count, sample in enumerate(calibration, 1):
            if isinstance(sample, Mapping):
                model(**{name: placed(value) for name, value in sample.items()})
            elif isinstance(sample, Tensor):
                model(placed(sample))
            else:
                raise TypeError(
                    f"calibration sample {count} must be a tensor or a dict of keyword arguments, "
                    f"got {type(sample).__name__}"
                )
    finally:
        for module, training in modes.items():
            module.training = training
    if count == 0:
        raise ValueError("calibration holds no samples")
