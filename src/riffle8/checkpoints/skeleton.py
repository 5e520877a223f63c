"""Building a transformers model whose parameters take no memory yet."""

import threading
from pathlib import Path
from typing import Any

import torch
from torch import nn

from riffle8.checkpoints.files import CONFIG, GENERATION_CONFIG, CheckpointError, read_json


def read_config(folder: Path) -> Any:
    from transformers import CONFIG_MAPPING

    fields = read_json(folder / CONFIG)
    kind = fields.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise CheckpointError(
            f"{folder / CONFIG} has the model_type {kind!r}, which transformers does not know"
        )
    try:
        return CONFIG_MAPPING[kind].from_dict(fields)
    except Exception as error:  # each configuration class checks its fields in its own way
        raise CheckpointError(f"{folder / CONFIG} is not valid: {error}") from error


def model_class(config: Any) -> Any:
    import transformers

    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise CheckpointError(f"transformers has no model for the architecture {config.architectures}")


def build_skeleton(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    """The model with its parameters on the meta device.

    Buffers are real, since those that a checkpoint leaves out exist only as the constructor
    computes them.
    """
    from transformers import GenerationConfig

    builder = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if threading.get_ident() != builder or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        model = model_class(config)._from_config(config, dtype=dtype)
    finally:
        hook.remove()
    model.tie_weights()
    if model.can_generate() and (folder / GENERATION_CONFIG).is_file():
        model.generation_config = GenerationConfig.from_dict(read_json(folder / GENERATION_CONFIG))
    return model.eval()
