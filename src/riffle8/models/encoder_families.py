"""Where each family of encoders keeps the parts of a layer, as data. The defaults are BERT's.

A row names its stack's class in transformers, and the rest are paths to modules. Where releases of
transformers differ, a `|` stands between the paths that they use.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class EncoderFamily:
    layers: str = "encoder.layer"  # from the stack; the other paths start at a layer
    attention: str = "attention.self"
    inputs: str = "query key value"  # from the attention
    output: str = "attention.output.dense"
    mlp: tuple[str, str, str] = (
        "intermediate.dense",
        "intermediate.intermediate_act_fn",
        "output.dense",
    )
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")
    is_post_norm: bool = True  # each norm follows a residual sum; else it leads into its part
    gains: tuple[str, str] | None = None  # which multiply each part's result
    clamps_float16: bool = False
    ignores_padding: bool = True  # masked tokens at the end of a text change no result


_VIT = EncoderFamily(
    layers="layers",
    attention="attention",
    inputs="q_proj k_proj v_proj",
    output="attention.o_proj",
    mlp=("mlp.fc1", "mlp.activation_fn", "mlp.fc2"),
    norms=("layernorm_before", "layernorm_after"),
    is_post_norm=False,
    ignores_padding=False,
)
_CLIP = replace(
    _VIT,
    layers="encoder.layers",
    attention="self_attn",
    output="self_attn.out_proj",
    norms=("layer_norm1", "layer_norm2"),
)

_ROWS = {
    "BertModel RobertaModel XLMRobertaModel": EncoderFamily(),
    "DistilBertModel": EncoderFamily(
        layers="transformer.layer",
        attention="attention",
        inputs="q_lin k_lin v_lin",
        output="attention.out_lin",
        mlp=("ffn.lin1", "ffn.activation", "ffn.lin2"),
        norms=("sa_layer_norm", "output_layer_norm"),
    ),
    "MPNetModel": EncoderFamily(
        attention="attention.attn",
        inputs="q k v",
        output="attention.attn.o",
        norms=("attention.LayerNorm", "output.LayerNorm"),
    ),
    "ViTModel": _VIT,
    "Dinov2Model": replace(
        _VIT,
        layers="encoder.layer",
        attention="attention.attention|attention",
        inputs="q_proj|query k_proj|key v_proj|value",
        output="attention.o_proj|attention.output.dense",
        mlp=("mlp.fc1", "mlp.activation_fn|mlp.activation", "mlp.fc2"),
        norms=("norm1", "norm2"),
        gains=("layer_scale1", "layer_scale2"),
    ),
    "CLIPTextModel CLIPVisionModel SiglipTextModel SiglipVisionModel": _CLIP,
    "WhisperEncoder": replace(
        _CLIP,
        layers="layers",
        mlp=("fc1", "activation_fn", "fc2"),
        norms=("self_attn_layer_norm", "final_layer_norm"),
        clamps_float16=True,
    ),
}

ENCODER_FAMILIES = {name: row for names, row in _ROWS.items() for name in names.split()}
