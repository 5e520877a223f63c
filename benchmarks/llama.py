"""A model of Llama-3-8B's shape with random weights."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig


def random_llama(device: str, layers: int = 32, vocabulary: int = 128256) -> Any:
    config = LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        pad_token_id=0,
        eos_token_id=None,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
