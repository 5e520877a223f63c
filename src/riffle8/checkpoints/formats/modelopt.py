"""NVIDIA ModelOpt's format, from `config.json` or from `hf_quant_config.json`."""

from collections.abc import Sequence

from riffle8.checkpoints.formats.description import (
    MXFP8,
    Description,
    Fields,
    extent,
    section,
    uniform,
    word,
)
from riffle8.convert.scheme import Scheme


def describe(fields: Fields) -> Description:
    fields = section(fields, "quantization") or fields
    if word(fields, "quant_algo") != "mixed_precision":
        return uniform("modelopt", _scheme(fields))
    layers = section(fields, "quantized_layers")
    schemes = {name: _scheme(section(layers, name)) for name in layers}

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        return next((schemes[name] for name in names if name in schemes), None)

    return Description("modelopt", scheme_of)


def _scheme(fields: Fields) -> Scheme:
    match word(fields, "quant_algo"):
        case "fp8":
            return Scheme("fp8", "tensor", static=True)
        case "fp8_per_channel_per_token":
            return Scheme("fp8", "row")
        case "fp8_pb_wo":
            size = extent(fields, "group_size") if fields.get("group_size") else 128
            return Scheme("fp8", (size, size), inputs=None)
        case "mxfp8":
            return MXFP8
    raise ValueError(
        f"quant_algo is {fields['quant_algo']!r}; those that can be read are FP8, "
        "FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO and MXFP8"
    )
