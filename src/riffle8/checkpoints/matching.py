"""Finding which of a model's tensors each stored tensor is."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from riffle8.checkpoints.contents import Contents
from riffle8.checkpoints.files import CheckpointError, StoredTensor
from riffle8.checkpoints.stored_layer import StoredLayer
from riffle8.formats import FLOAT_DTYPES, FORMATS
from riffle8.nn.layers import is_conv1d, output_heads, untie_embeddings
from riffle8.nn.scheme import Scheme
from riffle8.tensor import PackedTensor

_EXPERT = re.compile(r"(.*\.experts\.)(\d+)(\..*)")
_QUANTIZATION_TENSOR = re.compile(
    r"_quantizer\.|\.(qweight|qzeros|g_idx|pre_quant_scale"
    r"|(weight|input|output|activation|bias)_(global_)?(scale|zero_point|g_idx|shape)\w*)$"
)


@dataclass(frozen=True)
class LayerSource:
    """An 8-bit layer on disk, with the scheme and orientation that its module gives it."""

    stored: StoredLayer
    scheme: Scheme
    transposed: bool

    def read(self, device: torch.device, dtype: torch.dtype) -> PackedTensor:
        return self.stored.read(self.scheme, device, dtype, transposed=self.transposed)


@dataclass
class Match:
    """Sources under the model's own names: of modules in `layers`, of tensors in `tensors`."""

    layers: dict[str, LayerSource] = field(default_factory=dict)
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    needs_transformers: bool = False  # some are merged, split or tied in a way that only it knows


def match_tensors(model: Any, contents: Contents) -> Match:
    """Check the checkpoint against `model`, a skeleton. An 8-bit head is untied in it."""
    state = model.state_dict(keep_vars=True)
    rename, match, derived = _renamer(model, state), Match(), set()
    stacks: set[tuple[str, ...]] = set()  # of experts, which the model holds as one tensor
    spare = _matcher(model._keys_to_ignore_on_load_unexpected)

    for layer in contents.layers.values():
        names, is_derived = rename(f"{layer.name}.weight")
        if names or not spare(layer.codes.name):
            name, source = _layer_source(model, contents, layer, [] if is_derived else names)
            match.layers[name] = source
    for stored in sorted(contents.others.values(), key=lambda each: each.name):
        names, is_derived = rename(stored.name)
        if not names:
            if not spare(stored.name):
                _check_unused(stored, contents)
            continue
        _check_dtype(stored, state[names[0]], contents)
        if is_derived:
            if (expert := _EXPERT.fullmatch(stored.name)) and expert.group(1, 3) not in stacks:
                stacks.add(expert.group(1, 3))
                siblings = (f"{expert[1]}{i}{expert[3]}" for i in range(len(state[names[0]])))
                check_complete(contents, [each for each in siblings if each not in contents.others])
            derived.update(names)
        else:
            _check_shape(stored, stored.shape, state[names[0]])
            match.tensors[names[0]] = stored

    _untie_8_bit_heads(model, match)
    found = {*match.tensors, *derived, *(f"{name}.weight" for name in match.layers)}
    match.needs_transformers = not _each_is_stored_once(model, contents, found) or bool(derived)
    return match


def _renamer(model: Any, state: dict[str, Tensor]) -> Callable[[str], tuple[list[str], bool]]:
    """From a name on disk to those in the model, and whether the values change on the way."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    targets = {key: each.target_patterns for each in converters for key in each.source_patterns}
    prefix = model.base_model_prefix

    def rename(stored: str) -> tuple[list[str], bool]:
        name, pattern = rename_source_key(stored, renamings, converters, prefix, state)
        if name not in state:
            name, pattern = rename_source_key(stored, [], [], prefix, state)
        if name not in state:
            return [], False
        if pattern is None:
            return [name], False
        return [name, *(name.replace(targets[pattern][0], each) for each in targets[pattern])], True

    return rename


def _matcher(patterns: Iterable[str] | None) -> Callable[[str], bool]:
    return lambda name: any(re.search(pattern, name) for pattern in patterns or ())


def _layer_source(
    model: nn.Module, contents: Contents, layer: StoredLayer, names: list[str]
) -> tuple[str, LayerSource]:
    name = names[0].removesuffix(".weight") if names else ""
    module = model.get_submodule(name) if names else None
    if module is None or not (isinstance(module, nn.Linear) or is_conv1d(module)):
        raise _not_linear(layer.codes)
    _check_shape(layer.codes, layer.shape, module.get_parameter("weight"))
    assert contents.description is not None
    scheme = layer.scheme(contents.description, (name,))
    return name, LayerSource(layer, scheme, is_conv1d(module))


def _not_linear(stored: StoredTensor) -> CheckpointError:
    if ".experts." in stored.name:
        return CheckpointError(f"{stored} is an 8-bit expert weight, and those cannot be read")
    return CheckpointError(f"{stored} is 8-bit, but is not the weight of one of the model's layers")


def _check_unused(stored: StoredTensor, contents: Contents) -> None:
    """Old buffers and other tasks' heads can be passed over, but nothing that changes a weight."""
    in_8_bit_layer = stored.name.rpartition(".")[0] in contents.layers
    if in_8_bit_layer or stored.dtype in FORMATS or _QUANTIZATION_TENSOR.search(stored.name):
        raise CheckpointError(f"{stored} is a quantization tensor that its format does not explain")


def _check_dtype(stored: StoredTensor, tensor: Tensor, contents: Contents) -> None:
    if not tensor.is_floating_point() or stored.dtype in FLOAT_DTYPES:
        return
    if contents.description is None:
        raise CheckpointError(
            f"{stored} is {stored.dtype_code}, but the configuration describes no quantization"
        )
    if stored.dtype in FORMATS:
        raise _not_linear(stored)
    raise CheckpointError(f"{stored} is {stored.dtype_code}, neither float nor an 8-bit format")


def _check_shape(stored: StoredTensor, shape: tuple[int, ...], tensor: Tensor) -> None:
    if shape != tensor.shape:
        raise CheckpointError(f"{stored} has shape {shape}, not {tuple(tensor.shape)}")


def _untie_8_bit_heads(model: nn.Module, match: Match) -> None:
    for head in output_heads(model) & {model.get_submodule(name) for name in match.layers}:
        head.register_parameter("weight", nn.Parameter(head.get_parameter("weight").detach()))
        untie_embeddings(model)


def _each_is_stored_once(model: Any, contents: Contents, found: set[str]) -> bool:
    """Raises for a missing tensor, unless the model says that it computes that one itself."""
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        aliases[id(tensor)].append(name)
    counts = {names[0]: len(found.intersection(names)) for names in aliases.values()}
    optional = _matcher(model._keys_to_ignore_on_load_missing)
    check_complete(contents, [name for name in counts if not counts[name] and not optional(name)])
    # With both sides of a tie on disk, only their values tell whether it still holds.
    return all(count == 1 for count in counts.values())


def check_complete(contents: Contents, missing: list[str]) -> None:
    if missing:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise CheckpointError(f"{contents.folder} lacks the tensor {missing[0]}{others}")
