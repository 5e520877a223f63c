"""Saving a model that is in memory."""

import json
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from riffle8.checkpoints.companions import copy_companions
from riffle8.checkpoints.contents import read_contents
from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.expert_writing import write_experts, write_float_matrices
from riffle8.checkpoints.files import CONFIG, GENERATION_CONFIG, Progress, folder_if_here, read_json
from riffle8.checkpoints.formats import CONFIG_KEYS
from riffle8.checkpoints.legacy_tokenizer import absorb_legacy_files
from riffle8.checkpoints.matching import match_tensors
from riffle8.checkpoints.names import as_on_disk
from riffle8.checkpoints.shards import DEFAULT_SHARD_BYTES
from riffle8.checkpoints.skeleton import read_skeleton
from riffle8.checkpoints.source import Source
from riffle8.checkpoints.staging import staged_folder
from riffle8.checkpoints.writer import CheckpointWriter
from riffle8.convert.expert_weights import is_llama4, stack_forms
from riffle8.convert.float_weights import is_8_bit
from riffle8.convert.kept_layers import is_diffusers_model, is_transformers_model
from riffle8.convert.origin import may_be_lost_source, origin_of, was_loaded_from
from riffle8.formats import dtype_name
from riffle8.models.sharded_layers import is_sharded
from riffle8.nn.experts import Experts
from riffle8.nn.linear import TransposedLinear
from riffle8.tensor import PackedTensor


def save(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    overwrite: bool = False,
    compact: bool = False,
    shard_bytes: int = DEFAULT_SHARD_BYTES,
    progress: Progress | None = None,
) -> None:
    """Write an 8-bit model of transformers or diffusers as a compressed-tensors checkpoint.

    The checkpoint appears in the folder `path` whole or not at all.

    tokenizer: by default, the files of the one that the model was loaded with are copied.
    overwrite: replace a checkpoint that is already there, but never the model's own source.
    compact: write experts as codes even where transformers reads them only as floats.
    shard_bytes: the size at which a new file is begun.
    progress: called with the steps done and the steps in all.
    """
    if type(shard_bytes) is not int or shard_bytes < 1:
        raise ValueError(f"shard_bytes must be a positive integer, got {shard_bytes!r}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must be one of transformers', got {type(tokenizer).__name__}")
    write_checkpoint(
        model,
        path,
        tokenizer=tokenizer,
        overwrite=overwrite,
        compact=compact,
        shard_bytes=shard_bytes,
        progress=progress,
    )


def write_checkpoint(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    overwrite: bool,
    shard_bytes: int,
    shared: bool = False,
    tokenizer: Any = None,
    compact: bool = False,
    progress: Progress | None = None,
) -> None:
    _check_model(model)
    target, (name, options) = Path(path).expanduser(), origin_of(model)
    origin = Source(name, **options)
    is_source = was_loaded_from(model, target) or (
        may_be_lost_source(model, target) and _holds_floats(target)
    )
    source = target if is_source else folder_if_here(origin)
    with staged_folder(path, overwrite=overwrite, source=source, shared=shared) as folder:
        _write_companions(model, origin, tokenizer, folder)
        writer = CheckpointWriter(folder, shard_bytes)
        steps = list(_steps(writer, model, compact))
        for done, step in enumerate(steps, 1):
            step()
            if progress is not None:
                progress(done, len(steps))
        writer.finish(_config_fields(model), model)
    _note_if_it_cannot_load(model, target)


def _holds_floats(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and read_json(folder / CONFIG).keys().isdisjoint(CONFIG_KEYS)


def _note_if_it_cannot_load(model: Any, folder: Path) -> None:
    """A model that was changed by hand may not be what its configuration builds."""
    if is_diffusers_model(model) or getattr(model.config, "auto_map", None):
        return
    try:
        contents = read_contents(folder)
        match_tensors(read_skeleton(contents, Source(str(folder)), None, False), contents)
    except CheckpointError as error:
        warnings.warn(
            f"the model is written, but it will not load by its configuration: {error}",
            stacklevel=4,
        )


def _8_bit_experts(model: nn.Module) -> list[str]:
    layers = ((name, each) for name, each in model.named_modules() if isinstance(each, Experts))
    return [
        name
        for name, layer in layers
        if all(is_8_bit(getattr(layer, stack)) for stack in stack_forms(layer))
    ]


def _check_model(model: Any) -> None:
    if isinstance(model, nn.Module) and any(hasattr(m, "base_layer") for m in model.modules()):
        raise ValueError(
            "the model holds a peft adapter; write that with save_pretrained, and the model "
            "itself after unloading it"
        )
    if not (is_transformers_model(model) or is_diffusers_model(model)):
        raise TypeError(
            f"model must be a transformers model or one of diffusers, got {type(model).__name__}; "
            "for any other, use torch.save(model.state_dict(), path)"
        )
    if is_sharded(model):
        raise ValueError("the model holds only one rank's share; save it before r8.parallelize")
    state, experts = model.state_dict(keep_vars=True), _8_bit_experts(model)
    for name, tensor in state.items():
        if "._orig_mod." in name:
            raise ValueError(
                f"{name.partition('._orig_mod.')[0]} is wrapped by torch.compile, which renames "
                "its tensors; compile it with its own .compile(), or save the model before that"
            )
        if tensor.is_meta:
            raise ValueError(f"{name} holds no values; was the model offloaded, or never loaded?")
        is_matrix = name.endswith(".weight") and tensor.dim() == 2
        if is_8_bit(tensor) and not (is_matrix or name.rpartition(".")[0] in experts):
            raise ValueError(f"{name} is 8-bit, but is not the weight of a linear layer")
    if not any(is_8_bit(tensor) for tensor in state.values()):
        raise ValueError("the model has no 8-bit layers; call r8.quantize_model(model) first")


def _steps(writer: CheckpointWriter, model: Any, compact: bool) -> Iterator[Callable[[], object]]:
    state, experts = model.state_dict(keep_vars=True), _8_bit_experts(model)
    for name, module in model.named_modules():
        if name in experts or is_llama4(module):
            forms = stack_forms(module).items()
            stacks = {
                kind: form.turned(state.pop(f"{name}.{kind}").detach()) for kind, form in forms
            }
            if name in experts:
                yield partial(write_experts, writer, model, name, stacks, compact=compact)
            else:
                for kind, stack in stacks.items():
                    yield partial(write_float_matrices, writer, model, f"{name}.{kind}", stack)
    for name, entry in _tensors_on_disk(writer, model, state).items():
        yield partial(_write, writer, model, name, entry)


def _write(writer: CheckpointWriter, model: Any, name: str, entry: Tensor | str) -> None:
    if isinstance(entry, str):
        layer = model.get_submodule(entry)
        transposed = isinstance(layer, TransposedLinear)
        weight = layer.weight.t() if transposed else layer.weight
        writer.add_layer(name.removesuffix(".weight"), entry, weight, transposed=transposed)
    elif isinstance(entry, PackedTensor):  # shuffled, but in 16 bits
        writer.add_tensor(name, entry.codes.to(entry.dtype))
    else:
        writer.add_tensor(name, entry)


def _tensors_on_disk(
    writer: CheckpointWriter, model: Any, state: dict[str, Tensor]
) -> dict[str, Tensor | str]:
    """`state` under the names that other readers know. An 8-bit weight is its module's name."""
    if is_diffusers_model(model):
        return {
            name: name.removesuffix(".weight") if is_8_bit(tensor) else tensor
            for name, tensor in state.items()
        }
    for name, source in model.all_tied_weights_keys.items():
        if name != source and name in state and state[name] is state.get(source):
            del state[name]

    # transformers may merge or split tensors on the way, which codes must not go through.
    stand_ins = {
        name: torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
        for name, tensor in state.items()
        if is_8_bit(tensor)
    }
    layers = {id(tensor): name.removesuffix(".weight") for name, tensor in stand_ins.items()}
    reverted = as_on_disk(model, state | stand_ins)
    whole = {id(tensor) for name, tensor in reverted.items() if name.endswith(".weight")}
    if merged := [name for key, name in layers.items() if key not in whole]:
        writer.note_obstacle(
            "this family's checkpoints merge or rearrange some layers, which codes cannot be, so "
            "all keep their names in memory, and vLLM and SGLang may not know those",
            *merged,
        )
        reverted = state | stand_ins
    return {name: layers.get(id(tensor), tensor) for name, tensor in reverted.items()}


def _write_companions(model: Any, origin: Source, tokenizer: Any, folder: Path) -> None:
    # The name that diffusers keeps may be that of a whole pipeline.
    if origin.name and is_transformers_model(model):
        try:
            copy_companions(origin, folder, tokenizer=tokenizer is None)
            absorb_legacy_files(folder)
        except CheckpointError as error:  # the model in memory may be the only copy, so go on
            warnings.warn(
                f"the other files of {origin}, such as its tokenizer's, are not written: {error}",
                stacklevel=3,
            )
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if is_transformers_model(model) and model.can_generate():
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)


def _config_fields(model: Any) -> dict[str, Any]:
    if is_diffusers_model(model):
        return json.loads(model.to_json_string())
    fields = json.loads(model.config.to_json_string())
    # No reader knows a user's own subclass, unless its code comes along.
    known = (
        each for each in type(model).mro() if each.__module__.startswith("transformers.models.")
    )
    kind = type(model) if fields.get("auto_map") else next(known, type(model))
    return fields | {"architectures": [kind.__name__], "dtype": dtype_name(model.dtype)}
