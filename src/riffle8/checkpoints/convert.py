"""Converting a checkpoint on disk, one tensor at a time."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch

from riffle8.checkpoints.companions import copy_companions
from riffle8.checkpoints.contents import Contents, read_contents
from riffle8.checkpoints.files import (
    CONFIG,
    GENERATION_CONFIG,
    Progress,
    files_kept_open,
    find_folder,
    read_json,
    write_json,
)
from riffle8.checkpoints.matching import match_tensors
from riffle8.checkpoints.save import linear_layer_names
from riffle8.checkpoints.shards import DEFAULT_SHARD_BYTES
from riffle8.checkpoints.skeleton import build_skeleton, read_config, stored_dtype
from riffle8.checkpoints.stacks import usual_names
from riffle8.checkpoints.staging import check_target, staged_folder
from riffle8.checkpoints.stored_layer import LayerSource
from riffle8.checkpoints.writer import CheckpointWriter
from riffle8.functional import quantize
from riffle8.nn.expert_weights import STACKS, find_experts, pack_stack
from riffle8.nn.layers import find_weights, is_conv1d, skipped_modules
from riffle8.nn.scheme import SCHEMES, Scheme

DEFAULT_SCHEME = "fp8"  # whatever the machine, since the checkpoint is for others too

_CPU = torch.device("cpu")


def check_paths(source: str, target: str | os.PathLike[str], *, overwrite: bool) -> None:
    if Path(source).expanduser().resolve() == Path(target).expanduser().resolve():
        raise ValueError(f"{target} is the source itself, which would be lost; name another folder")
    check_target(target, overwrite=overwrite)


def convert(
    source: str,
    target: str | os.PathLike[str],
    scheme: Scheme | None = None,
    *,
    skip: Iterable[str] = (),
    device: torch.device = _CPU,
    overwrite: bool = False,
    shard_bytes: int = DEFAULT_SHARD_BYTES,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write `source` as an 8-bit compressed-tensors checkpoint. 8-bit layers keep their codes."""
    if scheme is not None and (scheme.needs_calibration or scheme.head):
        raise ValueError("a static scheme, or one with head=True, needs the model in memory")
    check_paths(source, target, overwrite=overwrite)
    contents = read_contents(find_folder(source))
    config = read_config(contents.folder, source, trust_remote_code)
    dtype = stored_dtype(config, contents.others.values())
    model = build_skeleton(contents.folder, config, dtype, trust_remote_code)
    match = match_tensors(model, contents)
    contents.note_cache_scales()
    if match.is_8_bit and (scheme is not None or skip):
        warnings.warn(f"{source} is already 8-bit, so every layer keeps its scheme", stacklevel=2)
    scheme = scheme or SCHEMES[DEFAULT_SCHEME]

    skipped = set(model.modules()) if match.is_8_bit else skipped_modules(model, skip)
    groups = find_weights(model, skipped, head=False)
    convertible = {layer: group for group in groups for layer in group.layers}
    to_quantize: dict[str, str | None] = {  # from the name on disk to the module's, if it has one
        stored.name: module
        for name, stored in match.tensors.items()
        if name.endswith(".weight")
        and model.get_submodule(module := name.removesuffix(".weight")) in convertible
    }
    stacks = [f"{name}.{stack}" for name in find_experts(model, skipped) for stack in STACKS]
    for stack in filter(None, map(match.float_stacks.get, stacks)):
        to_quantize |= dict.fromkeys(each.name for each in stack.matrices)
    whole_stacks = {match.tensors[name].name: name for name in stacks if name in match.tensors}
    if not (to_quantize or whole_stacks or match.is_8_bit):
        raise ValueError(f"{source} has no linear layer left to convert")

    report = progress or (lambda done, total: None)
    layers = match.sources_of_codes()
    layers |= _layers_outside_the_model(contents, layers.values())
    total = len(layers) + len(contents.others)
    with staged_folder(target, overwrite=overwrite) as folder, files_kept_open():
        writer = CheckpointWriter(folder, shard_bytes)
        for done, (alias, layer) in enumerate(layers.items(), 1):
            weight = layer.read(_CPU, dtype)
            writer.add_layer(layer.stored.name, alias, weight, transposed=layer.transposed)
            report(done, total)
        for done, (name, stored) in enumerate(contents.others.items(), len(layers) + 1):
            if name in to_quantize:
                in_memory = to_quantize[name]
                alias = in_memory or name.removesuffix(".weight")
                transposed = in_memory is not None and is_conv1d(model.get_submodule(in_memory))
                values = stored.mapped().to(device, dtype)
                weight = quantize(values.t() if transposed else values, scheme.dtype, scheme.block)
                weight = weight.with_inputs(scheme.inputs)
                writer.add_layer(name.removesuffix(".weight"), alias, weight, transposed=transposed)
                del values, weight
            elif name in whole_stacks:
                kind = whole_stacks[name].rpartition(".")[2]
                weight = pack_stack(stored.read(device, dtype), kind, scheme)
                writer.add_stack(usual_names(name, kind, stored.shape[0]), weight, kind)
                del weight
            else:
                writer.add_tensor(name, stored.mapped())
            report(done, total)

        fields = read_json(contents.folder / CONFIG)
        copy_companions(source, folder, tokenizer=True, code="auto_map" in fields)
        if (contents.folder / GENERATION_CONFIG).is_file():
            write_json(folder / GENERATION_CONFIG, read_json(contents.folder / GENERATION_CONFIG))
        writer.finish(fields | {"model_type": config.model_type}, linear_layer_names(model))


def _layers_outside_the_model(
    contents: Contents, inside: Iterable[LayerSource]
) -> dict[str, LayerSource]:
    """transformers passes over some, such as those for speculation, but a server may use them."""
    matched = {source.stored.name for source in inside}
    return {
        name: LayerSource(layer, layer.scheme(contents.description), transposed=False)
        for name, layer in contents.layers.items()
        if name not in matched and contents.description is not None
    }
