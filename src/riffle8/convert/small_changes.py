"""Keeping a small change to dequantized weights, such as a merged adapter, when they convert again.

Such weights lie on the 8-bit grid, so rounding to the nearest code would undo the change.
"""

import warnings
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from riffle8.convert.kept_layers import is_transformers_model
from riffle8.convert.linear_weights import WeightGroup
from riffle8.convert.scheme import Scheme
from riffle8.functional import preshuffle, quantize
from riffle8.ops.input_rule import InputRule
from riffle8.tensor import PackedTensor

DEQUANTIZED = "riffle8_dequantized"  # a configuration's field, which outlasts save_pretrained
_SAMPLES = "dequantized_samples"  # a module's attribute: some values of each parameter, by name
_SAMPLE_SIZE = 4096
_LARGEST_SHARE_LOST = 0.25
_CHANCE_CORRELATION = 0.1  # six standard deviations, for a sample of that size


@dataclass(frozen=True)
class Change:
    """A sample of a weight as it was dequantized, and as it is now."""

    before: Tensor
    after: Tensor

    def is_undone_in(self, rounded: Tensor) -> bool:
        change, error = self.after - self.before, _sample(rounded) - self.after
        bound = max(_LARGEST_SHARE_LOST * change.norm(), _CHANCE_CORRELATION * error.norm())
        return bool(-(error @ change) > bound * change.norm())


def note_dequantized(module: nn.Module, name: str) -> None:
    vars(module).setdefault(_SAMPLES, {})[name] = _sample(module.get_parameter(name))


def mark_dequantized(model: nn.Module) -> None:
    """If any of its weights has been noted."""
    if _has_samples(model) and (config := _config_of(model)) is not None:
        setattr(config, DEQUANTIZED, True)


def warn_of_unknown_changes(model: nn.Module) -> None:
    """As it converts. Through a file, only the mark comes along, and not the samples."""
    config = _config_of(model)
    if config is not None and vars(config).pop(DEQUANTIZED, False) and not _has_samples(model):
        warnings.warn(
            "these weights were widened from 8 bits and then saved, so rounding them again undoes "
            "a small change, such as a merged adapter; call r8.quantize_model on the merged model "
            "while it is in memory, or merge into the original 16-bit weights",
            stacklevel=3,
        )


def forget_dequantized(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        vars(module).pop(_SAMPLES, None)


def changes_of(module: nn.Module) -> dict[str, Change]:
    """By name, the module's dequantized parameters that have changed since. A cast is no change."""
    changes = {}
    for name, before in vars(module).get(_SAMPLES, {}).items():
        weight = module.get_parameter(name)
        change = Change(before.to(weight.dtype).float(), _sample(weight))
        if not torch.equal(change.before, change.after):
            changes[name] = change
    return changes


def would_lose_change(group: WeightGroup, scheme: Scheme) -> bool:
    if (change := changes_of(group.layers[0]).get("weight")) is None:
        return False
    matrix = group.as_matrix(group.weight.detach())
    rounded = quantize(matrix, scheme.dtype, scheme.block, rotation=scheme.rotation)
    return change.is_undone_in(group.as_matrix(rounded))


def pack_unbiased(group: WeightGroup, scheme: Scheme, rule: InputRule | None) -> PackedTensor:
    """As `scheme.pack`, but rounding stochastically, which keeps any change on average."""
    matrix = group.as_matrix(group.weight.detach())
    generator = torch.Generator(matrix.device).manual_seed(zlib.crc32(group.name.encode()))
    codes = quantize(
        matrix,
        scheme.dtype,
        scheme.block,
        rounding="stochastic",
        generator=generator,
        rotation=scheme.rotation,
    )
    return preshuffle(codes.with_inputs(rule or scheme.inputs))


def warn_of_lost_changes(model: nn.Module, changes: Mapping[str, Mapping[str, Change]]) -> None:
    """changes: those of modules that have now been converted, by the module's name."""
    lost = [
        f"{path}.{name}"
        for path, of_module in changes.items()
        for name, change in of_module.items()
        if change.is_undone_in(model.get_submodule(path).get_parameter(name))
    ]
    if lost:
        others = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
        warnings.warn(
            f"rounding undid much of what was changed in {lost[0]}{others} since "
            "r8.dequantize_model; make the change in the original 16-bit weights",
            stacklevel=3,
        )


def _has_samples(model: nn.Module) -> bool:
    return any(_SAMPLES in vars(module) for module in model.modules())


def _config_of(model: nn.Module) -> object:
    return getattr(next(filter(is_transformers_model, model.modules()), None), "config", None)


def _sample(weight: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    places = torch.randint(weight.numel(), (_SAMPLE_SIZE,), generator=generator, device="cpu")
    return weight.detach().take(places.to(weight.device)).float().cpu()
