"""Converting a checkpoint on disk, one tensor at a time."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn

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
from riffle8.checkpoints.matching import Match, match_tensors
from riffle8.checkpoints.save import linear_layer_names
from riffle8.checkpoints.shards import DEFAULT_SHARD_BYTES
from riffle8.checkpoints.skeleton import build_skeleton, model_dtype, read_config
from riffle8.checkpoints.stacks import names_on_disk
from riffle8.checkpoints.staging import check_target, staged_folder
from riffle8.checkpoints.stored_layer import LayerSource
from riffle8.checkpoints.writer import CheckpointWriter
from riffle8.convert.expert_weights import STACKS, find_experts, pack_stack
from riffle8.convert.linear_weights import find_weights, is_conv1d, skipped_modules
from riffle8.convert.scheme import SCHEMES, Scheme
from riffle8.functional import quantize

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
    dtype = model_dtype(config, contents.others.values())
    model = build_skeleton(contents.folder, config, dtype, trust_remote_code)
    match = match_tensors(model, contents)
    contents.note_cache_scales()
    if match.is_8_bit and (scheme is not None or skip):
        warnings.warn(f"{source} is already 8-bit, so every layer keeps its scheme", stacklevel=2)
    scheme = scheme or SCHEMES[DEFAULT_SCHEME]

    skipped = set(model.modules()) if match.is_8_bit else skipped_modules(model, skip)
    to_quantize, whole_stacks = _float_weights(model, match, skipped)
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
                alias, transposed = to_quantize[name]
                values = stored.mapped().to(device, dtype)
                weight = quantize(values.t() if transposed else values, scheme.dtype, scheme.block)
                weight = weight.with_inputs(scheme.inputs)
                writer.add_layer(name.removesuffix(".weight"), alias, weight, transposed=transposed)
                del values, weight
            elif name in whole_stacks:
                kind, matrices = whole_stacks[name]
                weight = pack_stack(stored.read(device, dtype), kind, scheme)
                writer.add_stack(matrices, weight, kind)
                del weight
            else:
                writer.add_tensor(name, stored.mapped())
            report(done, total)

        fields = read_json(contents.folder / CONFIG)
        copy_companions(source, folder, tokenizer=True, code="auto_map" in fields)
        if (contents.folder / GENERATION_CONFIG).is_file():
            write_json(folder / GENERATION_CONFIG, read_json(contents.folder / GENERATION_CONFIG))
        writer.finish(fields | {"model_type": config.model_type}, linear_layer_names(model))


def _float_weights(
    model: nn.Module, match: Match, skipped: set[nn.Module]
) -> tuple[dict[str, tuple[str, bool]], dict[str, tuple[str, list[str]]]]:
    """What to quantize, by its name on disk.

    A matrix comes with its layer's name in memory, and whether that is a Conv1D. A whole stack of
    experts comes with its kind, and the names under which to write its matrices.
    """
    matrices, stacks, left = {}, {}, []
    name_of = {module: name for name, module in model.named_modules()}
    for group in find_weights(model, skipped, head=False):
        names = (name_of[layer] for layer in group.layers)
        found = [name for name in names if f"{name}.weight" in match.tensors]
        for name in found:
            matrices[match.tensors[f"{name}.weight"].name] = name, is_conv1d(group.layers[0])
        left += [] if found else [group.name]
    for module in find_experts(model, skipped):
        for kind in STACKS:
            if (name := f"{module}.{kind}") in match.float_stacks:
                for each in match.float_stacks[name].matrices:
                    matrices[each.name] = each.name.removesuffix(".weight"), False
            elif name in match.tensors:
                stacks[match.tensors[name].name] = kind, names_on_disk(model, [name])[name]
            else:
                left.append(name)
    if left:
        warnings.warn(
            f"{left[0]}{f' and {len(left) - 1} more' * (len(left) > 1)} stay in 16 bits, as "
            "transformers rearranges them when it loads; r8.load and r8.save convert them",
            stacklevel=3,
        )
    return matrices, stacks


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
