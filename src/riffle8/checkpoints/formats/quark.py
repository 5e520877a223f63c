"""AMD Quark's format."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from riffle8.blocks import Block
from riffle8.checkpoints.formats.description import (
    WHOLE_ROW,
    Description,
    Fields,
    extent,
    extents,
    flag,
    group_inputs,
    section,
    word,
)
from riffle8.convert.scheme import Scheme
from riffle8.ops.input_rule import InputRule

_DTYPES = {"fp8_e4m3": "fp8", "fp8_e5m2": "fp8", "int8": "int8"}


def describe(fields: Fields) -> Description:
    stored_as = word(section(fields, "export"), "weight_format", "real_quantized")
    if stored_as != "real_quantized":
        raise ValueError(f"export.weight_format must be real_quantized, got {stored_as!r}")
    by_name = section(fields, "layer_quant_config")
    schemes = {pattern: _scheme(section(by_name, pattern)) for pattern in by_name}
    by_type = section(section(fields, "layer_type_quant_config"), "Linear")
    default = _scheme(by_type or section(fields, "global_quant_config"))

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        exact = [name for name in names if name in schemes]
        globs = [glob for glob in schemes if any(fnmatchcase(name, glob) for name in names)]
        return schemes[(exact or globs)[0]] if exact or globs else default

    return Description("quark", scheme_of)


def _scheme(entry: Fields) -> Scheme | None:
    weight, inputs = section(entry, "weight"), section(entry, "input_tensors")
    if not weight:
        return None
    dtype, block = _dtype(weight), _weight_block(weight)
    if not inputs:
        return Scheme(dtype, block, inputs=None)
    if _dtype(inputs) != dtype:
        raise ValueError(f"{weight['dtype']} weights cannot take {inputs['dtype']} inputs")

    symmetric = dtype == "fp8" or flag(inputs, "symmetric", True)
    dynamic, qscheme = flag(inputs, "is_dynamic", False), word(inputs, "qscheme")
    if qscheme == "per_tensor":
        return Scheme(dtype, block, InputRule("tensor", symmetric=symmetric), static=not dynamic)
    if not dynamic or qscheme not in ("per_channel", "per_group"):
        kind = "dynamic" if dynamic else "static"
        raise ValueError(f"{kind} input_tensors with the qscheme {qscheme!r} cannot be read")
    size = extent(inputs, "group_size") if qscheme == "per_group" else WHOLE_ROW
    return Scheme(dtype, block, group_inputs(size, block, symmetric=symmetric))


def _dtype(spec: Fields) -> str:
    if (dtype := word(spec, "dtype")) not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}; those that can be read are {', '.join(_DTYPES)}")
    return _DTYPES[dtype]


def _weight_block(weight: Fields) -> str | Block:
    match word(weight, "qscheme"), weight.get("ch_axis"):
        case "per_tensor", _:
            return "tensor"
        case "per_channel", 0 | -2:
            return "row"
        case "per_group", 1 | -1:
            return 1, extent(weight, "group_size")
        case "per_block", _:
            return extents(weight, "block_size")
    raise ValueError(
        f"weights with the qscheme {weight['qscheme']!r} and ch_axis {weight.get('ch_axis')} "
        "cannot be read"
    )
