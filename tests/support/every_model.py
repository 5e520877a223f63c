"""A tiny random model of every type in transformers, for the tests that sweep over all of them."""

import dataclasses

import torch
import transformers
from transformers import AutoModel
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCAB_SIZE, LAYERS = 211, 4

CANNOT_BUILD = {
    "cohere_compass_text": "its default config has no rotary parameters",
    "gemma3n": "its vision tower needs timm; gemma3n_text is its language model",
    "gemma4_assistant": "it runs only on the hidden states and cache of another model",
    "gemma4_unified_assistant": "it runs only on the hidden states and cache of another model",
    "musicgen": "it reads several streams of audio codes, not text",
    "musicgen_melody": "it reads several streams of audio codes, not text",
}

CAUSAL_TYPES = tuple(name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in CANNOT_BUILD)

# An encoder's name is "encoder:" and its type, since BERT and others are causal types as well.
ENCODER_TYPES = tuple(
    f"encoder:{name}"
    for name in (
        *("albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra", "esm"),
        *("modernbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta"),
        *("beit", "clip_vision_model", "deit", "dinov2", "siglip_vision_model", "vit"),
    )
    if name in CONFIG_MAPPING
)

# Each size, and the config fields that are set to it. A field whose default is None keeps that.
_FIELDS_BY_SIZE = {
    VOCAB_SIZE: """vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input
        pronunciation_vocab_size shape_vocab_size encoder_hash_byte_group_vocab
        ngram_vocab_size_base""",
    256: "max_position_embeddings n_positions n_ctx max_seq_len",
    128: """intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim dff dim_ff
        decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner feed_forward_size hidden_dim
        first_dense_intermediate_size mlp_only_intermediate_size mlp_dim mamba_d_ssm""",
    64: """hidden_size d_model n_embd dim emb_dim embedding_dim embedding_size word_embed_proj_dim
        hidden_size_global out_hidden_size input_embedding_size output_embedding_size
        pooler_hidden_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size
        q_lora_rank kv_lora_rank o_lora_rank index_head_dim indexer_head_dim router_hidden_size
        pronunciation_embed_dim shape_embed_dim prompt_mid_dim image_size ple_embed_dim""",
    16: """head_dim d_head dim_head kv_channels v_head_dim swa_head_dim attention_head_size
        linear_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input
        mamba_d_state ssm_state_size state_size mamba_head_dim mamba_chunk_size chunk_size
        hc_lowrank laurel_rank adapter_rank patch_size""",
    8: """qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads
        num_experts num_local_experts n_routed_experts moe_num_experts""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads index_n_heads
        index_num_heads indexer_n_heads zero_expert_num""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok
        num_experts_per_token moe_k moe_topk depth o_groups
        n_input_layers n_output_layers n_recurrent_layers num_layers_per_stack num_blocks
        max_window_layers conf_num_hidden_layers""",
    1: "n_group n_groups topk_group num_expert_group first_k_dense_replace",
}
_SIZES = {name: size for size, names in _FIELDS_BY_SIZE.items() for name in names.split()}
_DEPTHS = """num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers
    encoder_layers num_encoder_layers"""
_SIZES |= dict.fromkeys(_DEPTHS.split(), LAYERS)
_LAYER_KINDS = ("layer_types", "mlp_layer_types", "layers_block_type")

_DENSE_FIRST = ["dense"] + ["sparse"] * (LAYERS - 1)
_SHARED_CACHE = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_LATENT_ATTENTION = """num_attention_heads q_lora_rank kv_lora_rank head_dim v_head_dim
    qk_nope_head_dim qk_rope_head_dim"""

# What a type needs besides, to be consistent or to have each of its kinds of layer.
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3], "mamba_d_head": 16},
    "blenderbot": {"encoder_layers": LAYERS},
    "blt": {"num_hidden_layers": LAYERS},
    "cohere2_moe": {"mlp_layer_types": _DENSE_FIRST},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 128, "moe_num_experts": 4},
    },
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {f"swa_{name}": _SIZES[name] for name in _LATENT_ATTENTION.split()}
    | {"swa_num_key_value_heads": 4},
    "esm": {"vocab_size": VOCAB_SIZE, "pad_token_id": 0},
    "gemma3n_text": _SHARED_CACHE | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_CACHE
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoeshared": {"shared_intermediate_size": 32},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 4, "moe_topk": 2},
    "inkling_text": {"mlp_layer_types": _DENSE_FIRST},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "mellum": {"mlp_layer_types": _DENSE_FIRST},
    "minimax_m3_vl_text": {
        "index_n_heads": 2,
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "mlp_layer_types": _DENSE_FIRST,
    },
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "phi4_multimodal_audio": {
        "nemo_conv_channels": 16,
        "depthwise_separable_out_channel": 64,
        "ext_pw_out_channel": 64,
    },
    "qwen3_moe": {"mlp_only_layers": [0]},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds_dim": (16, 48), "axial_pos_shape": (16, 16), "hash_seed": 0},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
}


def build(model_type, **config_overrides):
    """A float32 model in eval mode, from torch's current seed, for one of the types listed above.

    A type whose causal model is the text part of a larger one gives that part.
    """
    name = model_type.removeprefix("encoder:")
    config_class = CONFIG_MAPPING[name]
    if name == model_type:
        model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name])
        if config_class.sub_configs and model_class.config_class is not config_class:
            config_class = model_class.config_class
        if "is_decoder" in _defaults(config_class):
            config_overrides = {"is_decoder": True} | config_overrides
    config = config_class(**(_tiny_fields(config_class) | config_overrides))
    if name != model_type:
        model = AutoModel.from_config(config, dtype=torch.float32)
    else:
        model = model_class._from_config(config, dtype=torch.float32)
    # Zero biases and unit norms would hide a conversion that loses them.
    for parameter in model.parameters():
        has_values = parameter.is_floating_point() and not parameter.is_meta and parameter.numel()
        if has_values and parameter.min() == parameter.max():
            parameter.data += 0.02 * torch.randn_like(parameter)
    return model.eval()


def sample_inputs(model, batch=2, tokens=12):
    """Keyword arguments for one call of a model that `build` made, the same each time."""
    generator = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        size = model.config.image_size
        return {"pixel_values": torch.randn(batch, 3, size, size, generator=generator)}
    return {"input_ids": torch.randint(4, VOCAB_SIZE - 8, (batch, tokens), generator=generator)}


def _defaults(config_class):
    return {field.name: field.default for field in dataclasses.fields(config_class)}


def _tiny_fields(config_class):
    full_size, fields = config_class(), {}
    for name, default in _defaults(config_class).items():
        if name in _SIZES and type(default) is int and default > 0:
            fields[name] = min(default, _SIZES[name]) if _SIZES[name] < 64 else _SIZES[name]
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and default is not None:
            fields[name] = ("pad_token_id", "bos_token_id", "eos_token_id").index(name)
        elif name in _LAYER_KINDS and isinstance(kinds := vars(full_size).get(name), list):
            kinds = list(dict.fromkeys(kinds))
            fields[name] = kinds[:1] * (LAYERS - len(kinds)) + kinds
    if "qk_rope_head_dim" in fields and "kv_lora_rank" in fields:  # latent attention
        fields.pop("head_dim", None)
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    for name in config_class.sub_configs:
        if isinstance(part := getattr(full_size, name, None), transformers.PreTrainedConfig):
            fields[name] = type(part)(**_tiny_fields(type(part)))
    return fields | _SPECIAL.get(config_class.model_type, {})
