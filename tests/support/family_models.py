"""A tiny model for each row of families, with its windows and other options switched on."""

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from tests.support import every_model

# Those that people use most. Between them they have every field of a row but a few.
COMMON = (
    *("llama", "mistral", "ministral3", "qwen2", "qwen3", "qwen3_5_text", "qwen3_next", "phi3"),
    *("gemma", "gemma2", "gemma3_text", "gemma4_text", "granite", "olmo2", "olmo3", "glm4"),
    *("mixtral", "qwen3_moe", "glm4_moe", "deepseek_v3", "gpt_oss", "llama4_text"),
)
OTHERS = (
    *("afmoe", "apertus", "apertus1p5_text", "arcee", "aria_text", "axk1", "axk2"),
    *("bailing_hybrid", "bitnet", "cwm", "deepseek_v2", "deepseek_v32", "diffllama", "dots1"),
    *("dots3_note_text", "emu3", "ernie4_5", "ernie4_5_moe", "exaone4", "exaone_moe", "flex_olmo"),
    *("flint", "gemma4_unified_text", "glm", "glm4_moe_lite", "granite_swa", "granitemoe"),
    *("helium", "hunyuan_v1_dense", "hunyuan_v1_moe", "hy_v3", "hyperclovax", "jais2"),
    *("kimi_linear", "kolibri1", "laguna", "lara_mini", "mellum", "mimo_v2_flash", "minicpm5_moe"),
    *("minimax_m2", "minimax_m3_vl_text", "ministral", "nanochat", "olmo", "olmoe", "persimmon"),
    *("phi4_multimodal", "phimoe", "qwen2_moe", "qwen3_5_moe_text", "seed_oss", "smollm3"),
    *("solar_open", "starcoder2", "vaultgemma", "youtu"),
)
WITH_VISION = (
    *("gemma3", "gemma4", "llama4", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"),
    *("qwen3_vl_moe", "qwen3_5"),
)

_SOME_WINDOWS = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.3,
}
_SOON_STRETCHED = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 8}
_OPTIONS = {
    **{name: {"sliding_window": 6} for name in ("mixtral", "phi3", "phimoe", "starcoder2")},
    **dict.fromkeys(("qwen2", "qwen3", "qwen2_moe"), _SOME_WINDOWS | {"layer_types": None}),
    **dict.fromkeys(("granite", "granite_swa", "granitemoe", "hyperclovax"), _MULTIPLIERS),
    "llama": {"attention_bias": True, "mlp_bias": True},
    "gemma2": {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma4_unified_text": {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "glm4_moe": {"use_qk_norm": True},
    "llama4_text": {"attention_chunk_size": 6, "floor_scale": 4, "interleave_moe_layer_step": 2},
    "ministral3": {
        "rope_parameters": _SOON_STRETCHED | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.5}
    },
    "qwen3_moe": {"use_sliding_window": True, "sliding_window": 6, "norm_topk_prob": True},
}


def tiny_family(name, **changes):
    """Weights are large enough for attention to depend on positions and windows."""
    if name in WITH_VISION:
        model = _with_vision(name)
    else:
        has_window = getattr(CONFIG_MAPPING[name]().get_text_config(), "sliding_window", None)
        options = ({"sliding_window": 6} if has_window else {}) | _OPTIONS.get(name, {})
        model = every_model.build(name, **(options | changes))
    embedding = model.get_input_embeddings().weight
    for parameter in model.parameters():
        if parameter.dim() > 1 and parameter is not embedding:
            parameter.data.normal_(0, 0.1)
    return model


def _with_vision(name):
    config_class = CONFIG_MAPPING[name]
    fields = every_model._tiny_fields(config_class)
    text = fields["text_config"]
    if name.startswith("qwen"):
        pairs = 2 if name == "qwen3_5" else 8  # that turn in a head
        text.rope_parameters["mrope_section"] = [pairs // 2, pairs // 4, pairs // 2 - pairs // 4]
    if getattr(text, "sliding_window", None):
        text.sliding_window = 6
    auto = transformers.AutoModelForImageTextToText
    return auto.from_config(config_class(**fields), dtype=torch.float32).eval()
