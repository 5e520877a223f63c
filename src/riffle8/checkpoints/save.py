"""Saving a model that is in memory."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from riffle8.checkpoints.companions import copy_companions
from riffle8.checkpoints.files import GENERATION_CONFIG, Progress
from riffle8.checkpoints.shards import DEFAULT_SHARD_BYTES
from riffle8.checkpoints.stacks import names_on_disk
from riffle8.checkpoints.staging import staged_folder
from riffle8.checkpoints.writer import CheckpointWriter
from riffle8.convert.expert_weights import STACKS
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
    shard_bytes: int = DEFAULT_SHARD_BYTES,
    progress: Progress | None = None,
) -> None:
    """Write a transformers model with 8-bit layers as a compressed-tensors checkpoint.

    The folder `path` appears whole or not at all.

    tokenizer: by default, the files of the one that the model was loaded with are copied.
    overwrite: replace a checkpoint that is already there.
    shard_bytes: the size at which a new file is begun.
    progress: called with the steps done and the steps in all.
    """
    _check_model(model)
    if type(shard_bytes) is not int or shard_bytes < 1:
        raise ValueError(f"shard_bytes must be a positive integer, got {shard_bytes!r}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must be one of transformers', got {type(tokenizer).__name__}")
    with staged_folder(path, overwrite=overwrite) as folder:
        writer = CheckpointWriter(folder, shard_bytes)
        stacks = names_on_disk(model, _8_bit_stacks(model))
        tensors = _tensors_on_disk(model, stacks.keys()) | stacks
        for done, (name, entry) in enumerate(tensors.items(), 1):
            if isinstance(entry, list):
                stack: Any = model.get_parameter(name)
                writer.add_stack(entry, stack, name.rpartition(".")[2])
            elif isinstance(entry, str):
                layer: Any = model.get_submodule(entry)
                transposed = isinstance(layer, TransposedLinear)
                weight = layer.weight.t() if transposed else layer.weight
                writer.add_layer(name.removesuffix(".weight"), entry, weight, transposed=transposed)
            elif isinstance(entry, PackedTensor):  # shuffled, but in 16 bits
                writer.add_tensor(name, entry.codes.to(entry.dtype))
            else:
                writer.add_tensor(name, entry)
            if progress is not None:
                progress(done, len(tensors))
        _write_companions(model, tokenizer, folder)
        writer.finish(_config_fields(model), linear_layer_names(model))


def linear_layer_names(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]


def _is_8_bit(tensor: Tensor) -> bool:
    return isinstance(tensor, PackedTensor) and tensor.scale is not None


def _8_bit_stacks(model: nn.Module) -> list[str]:
    layers = ((name, each) for name, each in model.named_modules() if isinstance(each, Experts))
    return [
        f"{name}.{stack}"
        for name, layer in layers
        for stack in STACKS
        if _is_8_bit(getattr(layer, stack))
    ]


def _check_model(model: Any) -> None:
    from transformers import PreTrainedModel

    if isinstance(model, nn.Module) and any(hasattr(m, "base_layer") for m in model.modules()):
        raise ValueError(
            "the model holds a peft adapter; write that with save_pretrained, and the model "
            "itself after unloading it"
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}; for any other, "
            "use torch.save(model.state_dict(), path)"
        )
    if is_sharded(model):
        raise ValueError("the model holds only one rank's share; save it before r8.parallelize")
    state, stacks = model.state_dict(keep_vars=True), _8_bit_stacks(model)
    for name, tensor in state.items():
        if tensor.is_meta:
            raise ValueError(f"{name} holds no values")
        is_matrix = name.endswith(".weight") and tensor.dim() == 2
        if _is_8_bit(tensor) and not (is_matrix or name in stacks):
            raise ValueError(f"{name} is 8-bit, but is not the weight of a linear layer")
    if not any(_is_8_bit(tensor) for tensor in state.values()):
        raise ValueError("the model has no 8-bit layers; call r8.quantize_model(model) first")


def _tensors_on_disk(model: Any, stacks: Iterable[str]) -> dict[str, Tensor | str]:
    """All but `stacks`, under the names that other readers know.

    An 8-bit weight is given as its module's name.
    """
    from transformers.core_model_loading import revert_weight_conversion

    state = model.state_dict(keep_vars=True)
    for name in stacks:
        del state[name]
    for name, source in model.all_tied_weights_keys.items():
        if name != source and name in state and state[name] is state.get(source):
            del state[name]

    # transformers may merge or split tensors on the way, which codes must not go through.
    stand_ins = {
        name: torch.zeros((), device=tensor.device).expand(tensor.shape)
        for name, tensor in state.items()
        if _is_8_bit(tensor)
    }
    layers = {id(tensor): name.removesuffix(".weight") for name, tensor in stand_ins.items()}
    with torch.no_grad():
        reverted = revert_weight_conversion(model, state | stand_ins)
    if not layers.keys() <= {id(tensor) for tensor in reverted.values()}:
        reverted = state | stand_ins
    return {name: layers.get(id(tensor), tensor) for name, tensor in reverted.items()}


def _write_companions(model: Any, tokenizer: Any, folder: Path) -> None:
    if model.name_or_path:
        has_code = bool(getattr(model.config, "auto_map", None))
        copy_companions(model.name_or_path, folder, tokenizer=tokenizer is None, code=has_code)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)


def _config_fields(model: Any) -> dict[str, Any]:
    fields = json.loads(model.config.to_json_string())
    return fields | {"architectures": [type(model).__name__], "dtype": dtype_name(model.dtype)}
