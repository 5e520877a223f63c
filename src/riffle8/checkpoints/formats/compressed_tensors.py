"""The compressed-tensors format, which is also the one that riffle8 writes."""

import re
from collections.abc import Sequence
from dataclasses import replace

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

# Of what riffle8 writes. Each version keeps a checkpoint in tests/fixtures for good.
FORMAT_VERSION = 2  # which adds the rotation. A checkpoint without one is still version 1
OWN_KEY = "riffle8"  # holds that version, and what compressed-tensors has no field for
# It ends the `format` of a rotated group. Other readers then refuse what they would misread.
ROTATED, _ROTATION = "rotated", 64

_DTYPES = {"float": "fp8", "int": "int8"}
_STORAGE_FORMATS = (
    "float_quantized",
    "int_quantized",
    f"float_quantized_{ROTATED}",
    f"int_quantized_{ROTATED}",
    "naive_quantized",
    "pack_quantized",
    "mxfp8_quantized",
    "mixed_precision",
    "dense",
)


def describe(fields: Fields) -> Description:
    own = section(fields, OWN_KEY)
    if own and extent(own, "format_version") > FORMAT_VERSION:
        raise ValueError(
            f"it was written in riffle8's format {own['format_version']}, and this riffle8 reads "
            f"formats up to {FORMAT_VERSION}; upgrade riffle8"
        )
    if section(fields, "transform_config"):
        raise ValueError("transform_config describes rotations that riffle8 does not apply")
    if (sparsity := word(section(fields, "sparsity_config"), "format", "dense")) != "dense":
        raise ValueError(f"weights in the sparse format {sparsity!r} cannot be read")

    schemes: dict[str, Scheme] = {}
    groups = section(fields, "config_groups")
    for name in groups:
        group = section(groups, name)
        if section(group, "weights"):
            scheme = _scheme(group, section(section(own, "inputs"), name))
            schemes |= dict.fromkeys(_targets(group), scheme)
        _check_storage_format(group)
    _check_storage_format(fields)
    patterns = sorted(target for target in schemes if target.startswith("re:"))

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        # As in compressed-tensors: a name comes before a pattern, and a pattern before a class.
        matching = [each for each in patterns if any(re.match(each[3:], name) for name in names)]
        found = (schemes[each] for each in (*names, *matching, "Linear") if each in schemes)
        return next(found, None)

    widened: dict[str, Scheme] = {}
    for name in (stacks := section(own, "widened_experts")):
        group = section(stacks, name)
        scheme = _scheme(group, section(section(own, "inputs"), name))
        widened |= dict.fromkeys(_targets(group), scheme)
    return Description("compressed-tensors", scheme_of, widened)


def _check_storage_format(fields: Fields) -> None:
    if word(fields, "format", "dense") not in _STORAGE_FORMATS:
        raise ValueError(f"the format {fields['format']!r} is not an 8-bit one that can be read")


def _targets(group: Fields) -> list[str]:
    targets = group.get("targets")
    if not isinstance(targets, list) or not all(isinstance(each, str) for each in targets):
        raise ValueError(f"targets must be a list of strings, got {targets!r}")
    for target in targets:
        try:
            re.compile(target[3:] if target.startswith("re:") else "")
        except re.error as error:
            raise ValueError(f"the target {target!r} is not a valid pattern: {error}") from error
    return targets


def _scheme(group: Fields, own_inputs: Fields) -> Scheme:
    weights, inputs = section(group, "weights"), section(group, "input_activations")
    dtype, block = _dtype(weights, "weights"), _weight_block(weights)
    rotation = _ROTATION if word(group, "format", "dense").endswith(ROTATED) else None
    if not inputs:
        return Scheme(dtype, block, inputs=None, rotation=rotation)
    if _dtype(inputs, "input_activations") != dtype:
        raise ValueError("weights and input_activations must both be float or both be int")

    symmetric = flag(inputs, "symmetric", True)
    dynamic, strategy = flag(inputs, "dynamic", False), _strategy(inputs)
    if strategy == "tensor":
        rule = InputRule("tensor", symmetric=symmetric)
    elif dynamic and strategy in ("token", "group"):
        size = extent(inputs, "group_size") if strategy == "group" else WHOLE_ROW
        rule = group_inputs(size, block, symmetric=symmetric)
    else:
        kind = "dynamic" if dynamic else "static"
        raise ValueError(f"{kind} input_activations with the strategy {strategy!r} cannot be read")
    rule = replace(
        rule, block=own_inputs.get("block", rule.block), amax_limit=own_inputs.get("amax_limit")
    )
    return Scheme(dtype, block, rule, static=not dynamic, rotation=rotation)


def _dtype(arguments: Fields, name: str) -> str:
    bits, kind = arguments.get("num_bits", 8), word(arguments, "type", "int")
    if bits != 8 or kind not in _DTYPES:
        raise ValueError(f"{name} are {bits}-bit {kind}; only 8-bit float and int can be read")
    return _DTYPES[kind]


def _strategy(arguments: Fields) -> str:
    size = arguments.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    return word(arguments, "strategy", implied)


def _weight_block(weights: Fields) -> str | Block:
    match _strategy(weights):
        case "tensor":
            return "tensor"
        case "channel":
            return "row"
        case "group":
            return 1, extent(weights, "group_size")
        case "block":
            return extents(weights, "block_structure")
    raise ValueError(f"weights with the strategy {weights['strategy']!r} cannot be read")
