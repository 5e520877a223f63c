"""Checking a prompt. On a GPU, a bad index would end the process with a device-side assertion."""

from typing import Any

import torch
from torch import Tensor

from riffle8.ops.arguments import check_tensor

_STRETCHING_ROPES = ("dynamic", "linear", "yarn")


def context_length(config: Any) -> int | None:
    """The most positions that a model takes, if its configuration says."""
    config = config.get_text_config(decoder=True)
    length = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if length is not None and length <= 0:  # as XLNet says that it has no limit
        return None
    if length is not None and rope.get("rope_type") in _STRETCHING_ROPES:
        trained = rope.get("original_max_position_embeddings") or length
        return max(length, int(trained * (rope.get("factor") or 1)))
    return length


def check_prompt(model: Any, input_ids: Tensor, options: dict[str, Any]) -> None:
    check_tensor("input_ids", input_ids)
    if input_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"input_ids must hold integer token ids, got {input_ids.dtype}")
    if input_ids.dim() != 2 or input_ids.numel() == 0:
        raise ValueError(
            f"input_ids must have shape [batch, tokens] and not be empty, "
            f"got {tuple(input_ids.shape)}"
        )
    embedding = model.get_input_embeddings()
    if input_ids.device != embedding.weight.device and not embedding.weight.is_meta:
        raise ValueError(
            f"input_ids is on {input_ids.device}, but the model is on {embedding.weight.device}"
        )
    lowest, highest = torch.stack(input_ids.aminmax()).tolist()
    vocabulary = getattr(embedding, "num_embeddings", None) or len(embedding.weight)  # all ranks'
    is_text_only = model.config.get_text_config() is model.config  # else some ids mark images
    if is_text_only and (lowest < 0 or highest >= vocabulary):
        raise ValueError(
            f"input_ids must lie between 0 and {vocabulary - 1}, "
            f"got {lowest if lowest < 0 else highest}"
        )
    check_prompt_length(model.config, input_ids.shape[1])
    _check_answer_length(model, input_ids.shape[1], options)


def check_prompt_length(config: Any, length: int) -> None:
    context = context_length(config)
    if context is not None and length > context:
        raise ValueError(f"the prompt has {length} tokens, but the model's context is {context}")


def _check_answer_length(model: Any, length: int, options: dict[str, Any]) -> None:
    context = context_length(model.config)
    if context is None or model.config.is_encoder_decoder:
        return
    # Rotary positions merely lose accuracy past the context. A table of positions ends there.
    has_position_table = any(
        isinstance(module, torch.nn.Embedding) and 0 <= module.num_embeddings - context <= 2
        for module in model.modules()
        if module is not model.get_input_embeddings()
    )
    new_tokens = options.get("max_new_tokens") or (options.get("max_length") or 0) - length
    if has_position_table and length + new_tokens > context + 1:
        raise ValueError(
            f"the prompt's {length} tokens and {new_tokens} new ones exceed the model's context "
            f"of {context}; ask for at most {context + 1 - length} new tokens"
        )
