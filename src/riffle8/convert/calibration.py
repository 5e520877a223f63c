"""Running a model on sample inputs, to smooth its outliers and find static input scales."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from riffle8.convert.fold_trials import FoldTrials
from riffle8.convert.folds import suggest_folds
from riffle8.convert.linear_weights import WeightGroup, first_input
from riffle8.convert.scheme import Scheme
from riffle8.convert.smoothing import smooth, smoothing_factors
from riffle8.convert.witness import Witness
from riffle8.formats import SMALLEST_AMAX, resolve_format
from riffle8.hardware import uses_fnuz
from riffle8.ops.input_rule import InputRule
from riffle8.rotation import rotate

Sample = Tensor | Mapping[str, object]
Calibration = Iterable[Sample]

_PROBE_TOKENS = 32  # choosing the folds takes many runs; whole samples then confirm them


@torch.no_grad()
def calibrate(
    model: nn.Module, groups: Sequence[WeightGroup], scheme: Scheme, calibration: Calibration
) -> dict[str, InputRule]:
    """Smooth `model`. For a static scheme, give the rule of each weight that the samples reach."""
    if isinstance(calibration, (str, Mapping)):
        raise TypeError("calibration must hold model inputs; put a single one in a list")
    device = groups[0].weight.device
    samples = [_checked(sample, number) for number, sample in enumerate(calibration, 1)]
    if not samples:
        raise ValueError("calibration holds no samples")
    runs = [functools.partial(_call, model, sample, device) for sample in samples]
    probe = functools.partial(_call, model, _shortened(model, samples[0]), device)
    with _evaluating(model):
        witness = Witness(model)
        with _input_extremes(groups) as extremes:
            sketches = [witness.watch(run) for run in runs]
        trials = FoldTrials(witness, called=itertools.chain.from_iterable(sketches))
        factors = {
            fold: smoothing_factors(fold, extremes[fold.consumers[0].name].amax(0))
            for fold in trials.choose(suggest_folds(model, groups, probe), probe)
        }
        folds = trials.confirm(factors, zip(runs, sketches, strict=True))
    for fold in folds:
        achieved = smooth(fold, factors[fold])
        for group in fold.consumers:
            extremes[group.name] = extremes[group.name] / achieved
    if not scheme.needs_calibration:
        return {}
    if scheme.rotation:  # the range of rotated inputs does not follow from that of their channels
        with _evaluating(model), _input_extremes(groups, scheme.rotation) as extremes:
            for run in runs:
                run()
    ranges = {name: seen.amax(1).tolist() for name, seen in extremes.items()}
    return {name: _static_rule(scheme, -low, high, device) for name, (low, high) in ranges.items()}


@contextlib.contextmanager
def _input_extremes(
    groups: Sequence[WeightGroup], rotation: int | None = None
) -> Iterator[dict[str, Tensor]]:
    """`[2, K]` for each weight: how far each of its inputs reaches below zero, and above."""
    extremes: dict[str, Tensor] = {}
    owner = {layer: group.name for group in groups for layer in group.layers}

    def observe(layer: nn.Module, args: tuple, kwargs: dict) -> None:
        x = first_input(args, kwargs)
        if x.numel():
            x = rotate(x.reshape(-1, x.shape[-1]), rotation)
            seen = torch.stack((-x.amin(0), x.amax(0))).float().clamp_min(0.0)
            extremes[owner[layer]] = torch.maximum(seen, extremes.get(owner[layer], seen))

    with contextlib.ExitStack() as hooks:
        for layer in owner:
            hooks.enter_context(layer.register_forward_pre_hook(observe, with_kwargs=True))
        yield extremes
    for name, seen in extremes.items():
        if not seen.isfinite().all():
            raise ValueError(f"calibration gave {name} an input that is not finite")


def _static_rule(scheme: Scheme, low: float, high: float, device: torch.device) -> InputRule:
    assert scheme.inputs is not None
    if (limit := scheme.inputs.amax_limit) is not None:
        low, high = max(low, -limit), min(high, limit)
    if scheme.inputs.symmetric:
        qmax = resolve_format(scheme.dtype, fnuz=uses_fnuz(device)).qmax
        return InputRule("tensor", scale=max(-low, high, SMALLEST_AMAX) / qmax)
    scale = max(high - low, SMALLEST_AMAX) / 255
    return InputRule("tensor", scale, zero_point=round(-128 - low / scale), symmetric=False)


def _checked(sample: object, number: int) -> Sample:
    """A copy, since each sample is run again, and a loader may reuse its buffers."""
    if not isinstance(sample, (Tensor, Mapping)):
        raise TypeError(
            f"calibration sample {number} must be a tensor or a dict of keyword arguments, "
            f"got {type(sample).__name__}"
        )
    return _copied(sample, None)


def _copied(sample: Sample, device: torch.device | None) -> Sample:
    if isinstance(sample, Tensor):
        return sample.to(device, copy=True)
    return {
        name: _copied(value, device) if isinstance(value, Tensor) else value
        for name, value in sample.items()
    }


def _shortened(model: nn.Module, sample: Sample) -> Sample:
    """A plain text's start. Other inputs may not stay valid when they are cut."""
    is_text = getattr(model, "main_input_name", None) == "input_ids"
    if isinstance(sample, Tensor):
        return sample[:1, :_PROBE_TOKENS] if is_text and sample.dim() == 2 else sample
    ids = sample.get("input_ids")
    if is_text and len(sample) == 1 and isinstance(ids, Tensor):
        return {"input_ids": _shortened(model, ids)}
    return sample


def _call(model: nn.Module, sample: Sample, device: torch.device) -> object:
    sample = _copied(sample, device)  # the model may write to its input
    return model(sample) if isinstance(sample, Tensor) else model(**sample)


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
