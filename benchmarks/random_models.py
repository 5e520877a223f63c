"""Models of real shapes with random weights."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_FIELDS = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
SHAPES = {
    "Llama-3-8B": ("llama", 4096, 14336, 32, 32, 8, 128, 128256),
    "Qwen3-0.6B": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151936),
    "Gemma-3-4B": ("gemma3_text", 2560, 10240, 34, 8, 4, 256, 262208),
    "Qwen3.5-9B": ("qwen3_5_text", 4096, 12288, 32, 16, 4, 256, 248320),
    "Qwen3-30B-A3B": ("qwen3_moe", 2048, 6144, 48, 32, 4, 128, 151936),
}
_OTHER_FIELDS = {
    "Qwen3-0.6B": {"tie_word_embeddings": True},
    "Gemma-3-4B": {"sliding_window": 1024},
    "Qwen3-30B-A3B": {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
}


def random_model(name: str, device: str, **changes: Any) -> Any:
    """In bf16. No token ends its text."""
    fields = dict(zip(_FIELDS, SHAPES[name], strict=True)) | _OTHER_FIELDS.get(name, {}) | changes
    config = AutoConfig.for_model(**fields, max_position_embeddings=40960, pad_token_id=0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None
    return model.eval()
