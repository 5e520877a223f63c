"""What each family of decoders computes, as data. The defaults are Llama's.

A row names its stack's class in transformers. Sizes, biases, epsilons and the activation are read
from the model's own modules. Whatever a row does not describe is called as the module it is.
"""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Family:
    # Around attention and around the MLP: the norm before it, and the norm of its result.
    attention_norms: tuple[str | None, str | None] = ("input_layernorm", None)
    mlp_norms: tuple[str | None, str | None] = ("post_attention_layernorm", None)
    final_norm: str = "norm"
    norm_offset: float = 0.0  # added to the weight of every RMS norm
    embedding: Literal["plain", "multiplied", "root_of_width", "normed"] = "plain"
    residual_multiplier: bool = False
    per_layer_extras: bool = False  # Gemma 4's inputs, experts and scalar of each layer

    # Which layers have a window: none, all if the configuration has one, or by `layer_types`.
    windows: Literal["none", "all", "by_layer"] = "none"
    angles: Literal["shared", "by_layer_type", "by_theta", "in_windows", "none"] = "shared"
    angle_form: Literal["doubled", "single", "complex"] = "doubled"  # columns for each pair
    position_axes: int = 1  # 3 for time, height and width
    rotates: Literal["always", "if_use_rope", "in_windows"] = "always"
    pairs_neighbours: bool = False

    attention: Literal["grouped", "called"] = "grouped"
    head_norms: Literal["each_head", "all_heads"] = "each_head"  # if it has q_norm and k_norm
    gated_attention: bool = False
    softcap: bool = False
    sinks: bool = False
    query_scale: Literal["by_position", "by_length"] | None = None
    delta_net: Literal["by_part", "by_head"] | None = None  # the order of its projected inputs

    mlp: Literal["gated", "called"] = "gated"
    mlp_name: str = "mlp"
    router: Literal["softmax", "softmax_float32", "called"] = "called"


_LLAMA = Family()
_MISTRAL = Family(windows="all")
_QWEN = Family(windows="by_layer")
_QWEN_VL = Family(windows="by_layer", position_axes=3)
_QWEN_NEXT = Family(
    norm_offset=1.0, windows="by_layer", gated_attention=True, delta_net="by_head", router="softmax"
)
_QWEN_3_5 = replace(_QWEN_NEXT, delta_net="by_part", position_axes=3)
_GEMMA_2 = Family(
    attention_norms=("input_layernorm", "post_attention_layernorm"),
    mlp_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    norm_offset=1.0,
    windows="by_layer",
    softcap=True,
)
_GEMMA_3 = replace(_GEMMA_2, angles="by_layer_type", softcap=False)
_GEMMA_4 = replace(_GEMMA_3, norm_offset=0.0, per_layer_extras=True)
_GRANITE = Family(embedding="multiplied", residual_multiplier=True)
_OLMO_2 = Family(
    attention_norms=(None, "post_attention_layernorm"),
    mlp_norms=(None, "post_feedforward_layernorm"),
    head_norms="all_heads",
)
_GLM_4 = Family(
    attention_norms=("input_layernorm", "post_self_attn_layernorm"),
    mlp_norms=("post_attention_layernorm", "post_mlp_layernorm"),
    pairs_neighbours=True,
)
_EXAONE_MOE = Family(windows="by_layer", rotates="in_windows")
_OWN_ATTENTION = Family(attention="called")
_OWN_ATTENTION_BY_LAYER = Family(attention="called", windows="by_layer")
_OWN_ANGLES_BY_LAYER = replace(_OWN_ATTENTION_BY_LAYER, angles="by_layer_type")

_ROWS = {
    "Llama AriaText Glm4Moe HYV3 SeedOss SolarOpen Emu3Text": _LLAMA,
    "Arcee Jais2": Family(mlp="called"),
    "Apertus Apertus1p5Text": Family(
        attention_norms=("attention_layernorm", None),
        mlp_norms=("feedforward_layernorm", None),
        mlp="called",
    ),
    "Mistral Phi3 Phi4Multimodal Phimoe": _MISTRAL,
    "Ministral3": replace(_MISTRAL, query_scale="by_position"),
    "Mixtral": replace(_MISTRAL, router="softmax_float32"),
    "Starcoder2": replace(_MISTRAL, mlp="called"),
    "Qwen2 Qwen3 Ministral Cwm Dots1": _QWEN,
    "Qwen2Moe": replace(_QWEN, router="softmax"),
    "Qwen3Moe": replace(_MISTRAL, router="softmax"),
    "Qwen2VLText Qwen2_5_VLText": _QWEN_VL,
    "Qwen3VLText": Family(position_axes=3),
    "Qwen3VLMoeText": Family(position_axes=3, router="softmax"),
    "Qwen3Next": _QWEN_NEXT,
    "Qwen3_5Text Qwen3_5MoeText": _QWEN_3_5,
    "Mellum": replace(_QWEN, angles="by_layer_type", router="softmax"),
    "SmolLM3": replace(_QWEN, rotates="if_use_rope"),
    "Gemma": Family(norm_offset=1.0),
    "Gemma2": _GEMMA_2,
    "VaultGemma": replace(
        _GEMMA_2,
        attention_norms=("input_layernorm", None),
        mlp_norms=("pre_feedforward_layernorm", None),
    ),
    "Gemma3Text": _GEMMA_3,
    "Gemma4Text Gemma4UnifiedText": _GEMMA_4,
    "Granite": _GRANITE,
    "GraniteMoe": replace(_GRANITE, mlp_name="block_sparse_moe"),
    "GraniteSWA": replace(_GRANITE, windows="by_layer", angles="by_theta", sinks=True),
    "HyperCLOVAX": replace(
        _GRANITE,
        attention_norms=("input_layernorm", "post_norm1"),
        mlp_norms=("post_attention_layernorm", "post_norm2"),
    ),
    "Olmo2 FlexOlmo": _OLMO_2,
    "Olmo3": replace(_OLMO_2, windows="by_layer", angles="by_layer_type"),
    "Olmo": _LLAMA,
    "Olmoe": Family(head_norms="all_heads", router="softmax"),
    "MiniMaxM2": Family(head_norms="all_heads"),
    "Glm Helium Ernie4_5 Ernie4_5_Moe": Family(pairs_neighbours=True),
    "Glm4": _GLM_4,
    "ExaoneMoe": _EXAONE_MOE,
    "Exaone4": replace(_OLMO_2, head_norms="each_head", windows="by_layer", rotates="in_windows"),
    "Kolibri1": replace(_GLM_4, pairs_neighbours=False, windows="by_layer", rotates="in_windows"),
    "Flint": replace(_EXAONE_MOE, sinks=True),
    "LaraMini": replace(_QWEN, angles="in_windows"),
    "GptOss": replace(_QWEN, angle_form="single", sinks=True),
    "Llama4Text": Family(
        windows="by_layer",
        angle_form="complex",
        rotates="if_use_rope",
        pairs_neighbours=True,
        query_scale="by_length",
        mlp_name="feed_forward",
    ),
    "DeepseekV2 DeepseekV3 Glm4MoeLite MiniCPM5Moe Youtu AXK1 DiffLlama": _OWN_ATTENTION,
    "HunYuanDenseV1 HunYuanMoEV1": _OWN_ATTENTION,
    "DeepseekV32 AXK2 BailingHybrid": _OWN_ATTENTION_BY_LAYER,
    "KimiLinear": replace(_OWN_ATTENTION_BY_LAYER, angles="none"),
    "Laguna MiMoV2Flash Dots3NoteText": _OWN_ANGLES_BY_LAYER,
    "MiniMaxM3VLText": replace(_OWN_ATTENTION_BY_LAYER, norm_offset=1.0, mlp="called"),
    "Afmoe": replace(
        _OWN_ATTENTION_BY_LAYER,
        attention_norms=("input_layernorm", "post_attention_layernorm"),
        mlp_norms=("pre_mlp_layernorm", "post_mlp_layernorm"),
        embedding="root_of_width",
    ),
    "BitNet": replace(_OWN_ATTENTION, mlp="called"),
    "NanoChat": replace(_OWN_ATTENTION, mlp="called", embedding="normed"),
    "Persimmon": replace(_OWN_ATTENTION, mlp="called", final_norm="final_layernorm"),
}

FAMILIES = {f"{name}Model": row for names, row in _ROWS.items() for name in names.split()}
