"""Writing a model's tensors as a compressed-tensors checkpoint."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from riffle8.blocks import Block, resolve_block
from riffle8.checkpoints.files import CONFIG, write_json
from riffle8.checkpoints.formats.compressed_tensors import FORMAT_VERSION, OWN_KEY
from riffle8.checkpoints.formats.description import WHOLE_ROW, Fields
from riffle8.checkpoints.shards import ShardWriter
from riffle8.checkpoints.skeleton import without_quantization
from riffle8.convert.expert_weights import split_matrices
from riffle8.convert.scheme import Scheme
from riffle8.formats import FORMATS
from riffle8.ops.input_rule import InputRule
from riffle8.ops.storage import Storage
from riffle8.tensor import PackedTensor, oriented

_EXPERT = re.compile(r"\.experts\.\d+\.")


class CheckpointWriter:
    """Takes tensors in any order, under their names on disk."""

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self._folder, self._shards = folder, ShardWriter(folder, shard_bytes)
        self._layers: dict[Scheme, list[str]] = defaultdict(list)
        self._float_layers: list[str] = []
        self._obstacles: dict[str, list[str]] = defaultdict(list)

    def add_tensor(self, name: str, tensor: Tensor) -> None:
        self._shards.add({name: tensor})
        if name.endswith(".weight") and tensor.dim() == 2:
            self._float_layers.append(name.removesuffix(".weight"))

    def add_layer(self, name: str, alias: str, weight: PackedTensor, *, transposed: bool) -> None:
        """weight: `[N, K]`. alias: the module's name in memory. transposed: it is a Conv1D."""
        stored = oriented(weight)
        stored = stored.in_dialect(FORMATS[stored.packed.dtype].in_dialect(fnuz=False))
        assert stored.scale is not None
        if not stored.scale.isfinite().all():
            raise ValueError(f"{name}.weight holds values that are not finite")
        scheme = _scheme(stored)
        parts = {
            "weight": stored.packed.t() if transposed else stored.packed,
            "weight_scale": stored.scale.view(1) if scheme.block == "tensor" else stored.scale,
        }
        if stored.input_scale is not None:
            parts["input_scale"] = stored.input_scale.view(1)
        if stored.input_zero_point is not None:
            parts["input_zero_point"] = stored.input_zero_point.view(1).to(torch.int8)
        self._shards.add({f"{name}.{part}": tensor for part, tensor in parts.items()})
        self._layers[scheme] += dict.fromkeys((name, alias))
        for obstacle in _obstacles(scheme, stored, transposed):
            self._obstacles[obstacle].append(name)

    def add_stack(self, names: Iterable[str], stack: PackedTensor, kind: str) -> None:
        """A stack of experts as linear layers with these names. kind: a key of `STACKS`."""
        for name, matrix in zip(names, split_matrices(stack, kind), strict=True):
            self.add_layer(name, name, matrix, transposed=False)

    def finish(self, config: Fields, linear_layers: Iterable[str]) -> None:
        """linear_layers: the names in memory of all of them, a tied head included."""
        self._shards.finish()
        quantized = {name for names in self._layers.values() for name in names}
        ignored = {*self._float_layers, *linear_layers} - quantized
        quantization = self._quantization_config(sorted({_ignore_entry(n) for n in ignored}))
        for obstacle, names in self._obstacles.items():
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            warnings.warn(f"{obstacle} ({names[0]}{others}); riffle8 reads them", stacklevel=3)
        # Last, so that a folder that was cut short is never taken for a checkpoint.
        fields = without_quantization(config) | {"quantization_config": quantization}
        write_json(self._folder / CONFIG, fields)

    def _quantization_config(self, ignore: list[str]) -> Fields:
        groups: Fields = {}
        own_inputs: Fields = {}
        by_size = sorted(self._layers.items(), key=lambda item: -len(item[1]))
        for number, (scheme, names) in enumerate(by_size):
            inputs, own = _input_arguments(scheme)
            groups[f"group_{number}"] = {
                "targets": names if number else ["Linear"],
                "format": f"{_number_type(scheme)}-quantized",
                "weights": _arguments(scheme, dynamic=False) | _weight_strategy(scheme.block),
                "input_activations": inputs,
                "output_activations": None,
            }
            own_inputs |= {f"group_{number}": own} if own else {}
        formats = {str(group["format"]) for group in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": ignore,
            "kv_cache_scheme": None,
            OWN_KEY: {"format_version": FORMAT_VERSION, "inputs": own_inputs},
        }


def _ignore_entry(name: str) -> str:
    """One pattern stands for all the experts of a layer, which may be hundreds."""
    before, *after = _EXPERT.split(name, maxsplit=1)
    return rf"re:{re.escape(before)}\.experts($|\.)" if after else name


def _scheme(stored: Storage) -> Scheme:
    """In a spelling that does not depend on the layer's size, so that layers share it."""
    k, block = stored.shape[1], stored.spec.block
    if block not in ("tensor", "row"):
        block = "row" if stored.block == (1, k) else stored.block
    rule = stored.rule
    static = rule is not None and rule.scale is not None
    if rule is not None and static:
        rule = InputRule("tensor", symmetric=not rule.has_zero_point)
    elif rule is not None and isinstance(rule.block, tuple):
        rows, columns = resolve_block(rule.block, (1, k))
        is_token = (rows, columns) == (1, k) and columns != stored.block[1]
        rule = replace(rule, block=(rows, WHOLE_ROW if is_token else columns))
    elif rule is not None and rule.block == "row":
        rule = replace(rule, block=(1, WHOLE_ROW if isinstance(block, str) else block[1]))
    if rule is not None and isinstance(block, str) and rule.block == (1, k):
        rule = replace(rule, block=(1, WHOLE_ROW))
    return Scheme("int8" if stored.packed.dtype == torch.int8 else "fp8", block, rule, static)


def _number_type(scheme: Scheme) -> str:
    return "int" if scheme.dtype == "int8" else "float"


def _arguments(scheme: Scheme, *, dynamic: bool, symmetric: bool = True) -> Fields:
    return {"num_bits": 8, "type": _number_type(scheme), "symmetric": symmetric, "dynamic": dynamic}


def _weight_strategy(block: str | Block) -> Fields:
    if isinstance(block, str):
        return {"strategy": "tensor" if block == "tensor" else "channel"}
    if block[0] == 1:
        return {"strategy": "group", "group_size": block[1]}
    return {"strategy": "block", "block_structure": list(block)}


def _input_arguments(scheme: Scheme) -> tuple[Fields | None, Fields]:
    """The rule in compressed-tensors' fields, and what of it they cannot say."""
    rule = scheme.inputs
    if rule is None:
        return None, {}
    arguments = _arguments(scheme, dynamic=not scheme.static, symmetric=rule.symmetric)
    own: Fields = {} if rule.amax_limit is None else {"amax_limit": rule.amax_limit}
    if rule.block == "tensor":
        return arguments | {"strategy": "tensor"}, own
    if rule.block == (1, WHOLE_ROW):
        return arguments | {"strategy": "token"}, own
    if rule.block[0] == 1:
        return arguments | {"strategy": "group", "group_size": rule.block[1]}, own
    return arguments | {"strategy": "token"}, own | {"block": rule.block}


def _obstacles(scheme: Scheme, stored: Storage, transposed: bool) -> Iterable[str]:
    """Why other readers may refuse this layer, or compute something else."""
    inputs, own = _input_arguments(scheme)
    group = (inputs or {}).get("group_size", 1)
    if stored.shape[1] % stored.block[1] or stored.shape[1] % group:
        yield "other readers refuse blocks that do not divide a layer's inputs"
    if stored.packed.dtype == torch.float8_e5m2:
        yield "other readers take FP8 weights as e4m3 only"
    if transposed:
        yield "transformers does not read 8-bit Conv1D layers"
    if own:
        yield f"other readers do not apply an input rule's {' and '.join(own)}"
    has_blocks = isinstance(scheme.block, tuple)
    if scheme.dtype == "int8" and inputs is None:
        yield "vLLM and SGLang may refuse INT8 weight-only layers, which they expect in int32 words"
    elif (group > 1 or has_blocks) and (scheme.dtype, scheme.block) != ("fp8", (128, 128)):
        yield "vLLM and SGLang may refuse groups and blocks other than FP8's 128 x 128"
