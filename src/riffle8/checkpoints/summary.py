"""Describing a checkpoint from its configuration and its files' headers."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePosixPath

from riffle8.blocks import Block
from riffle8.checkpoints.config_checks import check_fields
from riffle8.checkpoints.contents import read_contents
from riffle8.checkpoints.files import (
    CONFIG,
    StoredTensor,
    find_folder,
    list_tensors,
    read_json,
    weight_files,
)
from riffle8.checkpoints.formats.description import WHOLE_ROW
from riffle8.checkpoints.hub import Snapshot, hub_errors
from riffle8.checkpoints.source import Place, Source
from riffle8.checkpoints.stored_layer import StoredLayer
from riffle8.convert.scheme import Scheme
from riffle8.formats import dtype_name


@dataclass(frozen=True)
class SchemeSummary:
    codes: str
    weight_scales: str
    inputs: str
    parameters: int
    layers: list[str]


@dataclass(frozen=True)
class Summary:
    architecture: str | None
    format: str | None  # None if it is not quantized
    files: int
    tensor_bytes: int
    parameters: int
    schemes: list[SchemeSummary]
    unquantized_parameters: dict[str, int]  # by dtype
    kv_cache_scales: int


def summarize(place: Place) -> Summary:
    source = Source.of(place)
    folder = find_folder(source, weights=False)
    is_here = source.is_local or all((folder / file).is_file() for file in weight_files(folder))
    tensors = list_tensors(folder) if is_here else _list_on_hub(Snapshot(source, folder))
    contents = read_contents(folder, tensors)

    alike: dict[tuple[str, str, str], list[StoredLayer]] = defaultdict(list)
    for layer in contents.layers.values():
        scheme = contents.scheme_of(layer)
        codes = dtype_name(layer.codes.dtype) if layer.codes.dtype else "int8"
        rotation = f", rotated by {scheme.rotation}" if scheme.rotation else ""
        alike[codes, _per(scheme.block) + rotation, _inputs(scheme)].append(layer)
    schemes = [
        SchemeSummary(*key, sum(each.size for each in layers), [each.name for each in layers])
        for key, layers in alike.items()
    ]
    others: dict[str, int] = defaultdict(int)
    for each in contents.others.values():
        others[dtype_name(each.dtype) if each.dtype else each.dtype_code] += math.prod(each.shape)
    config = read_json(folder / CONFIG)
    check_fields(config, folder / CONFIG)
    kind = config.get("model_type") or config.get("_class_name")
    return Summary(
        architecture=next(iter(config.get("architectures") or ()), kind),
        format=contents.description.format if contents.description else None,
        files=len({each.file for each in tensors.values()}),
        tensor_bytes=sum(each.nbytes for each in tensors.values()),
        parameters=sum(each.parameters for each in schemes) + sum(others.values()),
        schemes=schemes,
        unquantized_parameters=dict(others),
        kv_cache_scales=len(contents.cache_scales),
    )


def _list_on_hub(snapshot: Snapshot) -> dict[str, StoredTensor]:
    from huggingface_hub import parse_safetensors_file_metadata

    source, listing = snapshot.source, {}
    for file in weight_files(snapshot.folder):
        with hub_errors(f"the safetensors headers of {source} cannot be read"):
            name = PurePosixPath(source.subfolder, file).as_posix()
            metadata = parse_safetensors_file_metadata(source.name, name, revision=snapshot.commit)
        for key, header in metadata.tensors.items():
            shape = tuple(header.shape)
            listing[key] = StoredTensor(snapshot.folder / file, key, shape, header.dtype)
    return listing


def _per(block: str | Block) -> str:
    return f"per {block}" if isinstance(block, str) else f"per {' x '.join(map(str, block))} block"


def _inputs(scheme: Scheme) -> str:
    rule = scheme.inputs
    if rule is None:
        return "not quantized"
    block = rule.block
    if block == "row" and isinstance(scheme.block, tuple):
        block = (1, scheme.block[1])
    words = ["static"] if scheme.static else ["dynamic"]
    words.append("per token" if block in ("row", (1, WHOLE_ROW)) else _per(block))
    words += [] if rule.symmetric else ["asymmetric"]
    words += [] if rule.amax_limit is None else [f"capped at {rule.amax_limit:g}"]
    return ", ".join(words)
