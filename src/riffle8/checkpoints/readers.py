"""What vLLM, SGLang and transformers refuse or misread in a checkpoint that riffle8 writes.

The facts about the servers are from the source of vLLM 0.35 and SGLang 1.0.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from riffle8.checkpoints.formats.description import WHOLE_ROW
from riffle8.checkpoints.merged_layers import EXPERT_LAYER, differing_layers, precedes_another
from riffle8.checkpoints.names import split_weights
from riffle8.compat.transformers_internals import float32_module_names
from riffle8.convert.kept_layers import output_heads
from riffle8.convert.scheme import Scheme
from riffle8.ops.storage import Storage

_FP8_BLOCKS = ("fp8", (128, 128))


def layer_obstacles(name: str, scheme: Scheme, stored: Storage, transposed: bool) -> Iterator[str]:
    """scheme: as it is written."""
    rule, (n, k), (rows, columns) = scheme.inputs, stored.shape, stored.block
    input_rows, group = rule.block if rule and isinstance(rule.block, tuple) else (1, WHOLE_ROW)
    has_groups = input_rows == 1 and group != WHOLE_ROW
    is_expert = EXPERT_LAYER.fullmatch(name) is not None
    splits_rows = n < rows or (n % rows and (is_expert or precedes_another(name)))
    if k % columns or (has_groups and k % group) or splits_rows:
        yield "other readers refuse blocks that do not divide a layer's inputs or outputs"
    if stored.packed.dtype == torch.float8_e5m2:
        yield "other readers take FP8 weights as e4m3 only"
    if transposed:
        yield "transformers misreads 8-bit Conv1D layers, leaving out their scales"
    if rule is not None and rule.amax_limit is not None:
        yield "other readers do not apply an input rule's amax_limit"
    if input_rows > 1:
        yield "other readers do not apply an input rule's block"

    has_blocks = isinstance(scheme.block, tuple)
    if scheme.dtype == "int8" and rule is None:
        yield "vLLM and SGLang may refuse INT8 weight-only layers, which they expect in int32 words"
    elif (has_groups or has_blocks) and (scheme.dtype, scheme.block) != _FP8_BLOCKS:
        yield "vLLM and SGLang may refuse groups and blocks other than FP8's 128 x 128"
    elif has_blocks and rule is None:
        yield "SGLang refuses weight-only layers with block scales"
    elif scheme.dtype == "int8" and rule and rule.block == "tensor" and not scheme.static:
        yield "vLLM and SGLang refuse INT8 inputs with one computed scale"
    if is_expert:
        yield from _expert_obstacles(scheme)


def _expert_obstacles(scheme: Scheme) -> Iterator[str]:
    if scheme.inputs is None:
        yield "vLLM and SGLang refuse weight-only experts"
    elif scheme.static != (scheme.block == "tensor"):
        yield "vLLM and SGLang take one scale for an expert's matrix only with a static input scale"
    elif scheme.dtype == "int8":
        yield "SGLang refuses INT8 experts"


def model_obstacles(
    model: Any, schemes: Mapping[str, Scheme | None]
) -> Iterator[tuple[str, list[str]]]:
    """Each with the layers that it concerns. schemes: of all linear layers, by name in memory."""
    quantized = [name for name, scheme in schemes.items() if scheme is not None]
    yield (
        "vLLM and SGLang multiply some layers as one, and refuse them if their schemes differ",
        differing_layers(schemes),
    )
    modules, heads = dict(model.named_modules()), output_heads(model)
    yield (
        "vLLM and SGLang read an 8-bit head only for some families, and SGLang not in blocks",
        [name for name in quantized if modules.get(name) in heads],
    )
    floats = [modules[name] for name, scheme in schemes.items() if scheme is None]
    tied = {id(layer.weight) for layer in floats if layer not in heads}
    yield (
        "transformers ties the codes of a shared layer, but not its scales",
        [name for name in quantized if name in modules and id(modules[name].weight) in tied],
    )
    yield (
        "transformers may refuse this family in 8 bits, unless it has these weights as codes",
        [
            pattern
            for pattern in split_weights(model)
            if not any(re.search(pattern, f"{name}.weight") for name in quantized)
        ],
    )
    has_encoder = (
        model.config.is_encoder_decoder or model.config.get_text_config() is not model.config
    )
    decoder = set(model.get_decoder().modules()) if has_encoder and model.can_generate() else None
    yield (
        "transformers' generate fails on an 8-bit encoder, unless the model is loaded with "
        "quantization_config=CompressedTensorsConfig(dequantize=True)",
        [name for name in quantized if decoder and modules.get(name) not in {*decoder, *heads}],
    )
    kept = [rf"(^|\.){re.escape(each)}($|\.)" for each in float32_module_names(model)]
    yield (
        "other readers keep this model's _keep_in_fp32_modules in floats, and may refuse codes",
        [name for name in quantized if any(re.search(each, name) for each in kept)],
    )


def transformers_stacks(scheme: Scheme) -> bool:
    """Whether transformers widens experts of this scheme before it stacks them."""
    return scheme.dtype == "fp8" and isinstance(scheme.block, str)
