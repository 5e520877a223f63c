"""The native `fp8` format of DeepSeek, Qwen, AutoFP8 and transformers, and `mxfp8`."""

from riffle8.checkpoints.formats.description import (
    MXFP8,
    Description,
    Fields,
    extents,
    uniform,
    word,
)
from riffle8.convert.scheme import Scheme


def describe(fields: Fields) -> Description:
    activations = word(fields, "activation_scheme", "dynamic")
    if activations not in ("static", "dynamic"):
        raise ValueError(f"activation_scheme must be static or dynamic, got {activations!r}")
    block = extents(fields, "weight_block_size") if fields.get("weight_block_size") else "tensor"
    return uniform("fp8", Scheme("fp8", block, static=activations == "static"))


def describe_mx(fields: Fields) -> Description:
    return uniform("mxfp8", MXFP8)
