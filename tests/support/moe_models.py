"""Tiny mixture-of-experts models."""

from tests.support import tiny_model

FAMILIES = ("qwen3_moe", "mixtral", "deepseek_v3")

_SIZES = {
    "mixtral": {"num_local_experts": 4, "intermediate_size": 32},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "aria_text": {"moe_num_experts": 4, "intermediate_size": 48},
    "llama4_text": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 96,
        "intermediate_size_mlp": 128,
    },
    "nemotron_h": {
        "layers_block_type": ["attention", "moe"],
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
    "deepseek_v3": {
        "moe_intermediate_size": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
    },
}


def moe_model(family, *args, **overrides):
    return tiny_model(family, *args, **_SIZES.get(family, {}) | overrides)
