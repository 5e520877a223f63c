"""The models of diffusers, whose tensors have the same names on disk as in memory."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from riffle8.checkpoints.contents import Contents, check_shape, not_a_layers_weight
from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.files import CONFIG, first_line, read_json
from riffle8.checkpoints.matching import Match
from riffle8.checkpoints.skeleton import without_quantization
from riffle8.checkpoints.stored_layer import LayerSource
from riffle8.compat.diffusers_internals import float32_module_parts
from riffle8.convert.linear_weights import skipped_modules


def build_skeleton(contents: Contents) -> Any:
    file = contents.folder / CONFIG
    try:
        import diffusers
    except ImportError as error:
        raise CheckpointError(f"{file} describes a model of diffusers; install that") from error

    fields = without_quantization(read_json(file))
    kind: Any = getattr(diffusers, str(fields["_class_name"]), None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise CheckpointError(f"{file} names {fields['_class_name']!r}, no model of diffusers")
    try:
        with torch.device("meta"):
            return kind.from_config(fields)  # type: ignore[attr-defined]
    except Exception as error:  # each model meets a bad field in its own way
        raise CheckpointError(f"{file} is not valid: {first_line(error)}") from error


def match_by_name(model: Any, contents: Contents) -> Match:
    """Tensors under other names are left to diffusers, which renames a few old ones."""
    match, modules, state = Match(), dict(model.named_modules()), model.state_dict()
    for name, layer in contents.layers.items():
        if not isinstance(module := modules.get(name), nn.Linear):
            raise not_a_layers_weight(layer.codes)
        check_shape(layer.codes, layer.shape, module.weight.shape)
        match.layers[name] = LayerSource(layer, contents.scheme_of(layer), transposed=False)
    for name in contents.others.keys() & state.keys():
        stored = match.tensors[name] = contents.others[name]
        if state[name].is_floating_point():
            contents.check_is_float(stored)
        check_shape(stored, stored.shape, state[name].shape)
    return match


def left_in_floats(model: Any, skip: Iterable[str]) -> set[nn.Module]:
    parts = float32_module_parts(model)
    wanted = (each for name, each in model.named_modules() if parts.intersection(name.split(".")))
    return skipped_modules(model, skip).union(wanted)
