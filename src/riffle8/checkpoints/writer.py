"""Writing a model's tensors as a compressed-tensors checkpoint."""

import re
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from riffle8.blocks import Block, resolve_block
from riffle8.checkpoints.errors import first_names
from riffle8.checkpoints.files import CONFIG, weights_name, write_json
from riffle8.checkpoints.formats.compressed_tensors import FORMAT_VERSION, OWN_KEY, ROTATED
from riffle8.checkpoints.formats.description import WHOLE_ROW, Fields
from riffle8.checkpoints.readers import layer_obstacles, model_obstacles
from riffle8.checkpoints.shards import ShardWriter
from riffle8.checkpoints.skeleton import without_quantization
from riffle8.convert.expert_weights import holds_experts
from riffle8.convert.kept_layers import is_transformers_model, output_heads
from riffle8.convert.scheme import Scheme
from riffle8.convert.small_changes import DEQUANTIZED
from riffle8.formats import FORMATS
from riffle8.nn.stored_scales import ROTATION
from riffle8.ops.input_rule import InputRule
from riffle8.ops.storage import Storage
from riffle8.tensor import PackedTensor, oriented

_IN_EXPERTS = re.compile(r"(.*\.experts)(\..*)?")
_ONLY_FOR_RIFFLE8 = (
    "only riffle8 reads a rotated checkpoint, and other readers refuse it; 'fp8' is the scheme to "
    "publish"
)


class CheckpointWriter:
    """Takes tensors in any order, under their names on disk."""

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self._folder, self._shards = folder, ShardWriter(folder, shard_bytes)
        self._layers: dict[Scheme, list[str]] = defaultdict(list)
        self._widened: dict[Scheme, list[str]] = defaultdict(list)
        self._disk_names: dict[str, str] = {}  # of the 8-bit layers, by their names in memory
        self._8_bit_experts: set[str] = set()
        self._float_layers: list[str] = []
        self._notes: dict[str, list[str]] = defaultdict(list)

    def add_tensor(self, name: str, tensor: Tensor) -> None:
        self._shards.add({name: tensor})
        is_matrix = name.endswith(".weight") and tensor.dim() == 2
        is_stack = tensor.dim() == 3 and _IN_EXPERTS.fullmatch(name) is not None
        if (
            (is_matrix or is_stack)
            and tensor.dtype not in FORMATS
            and "_scale" not in name.rpartition(".")[2]
        ):
            self._float_layers.append(name.removesuffix(".weight"))

    def add_layer(self, name: str, alias: str, weight: PackedTensor, *, transposed: bool) -> Scheme:
        """weight: `[N, K]`. alias: the module's name in memory. transposed: it is a Conv1D."""
        stored = oriented(weight)
        stored = stored.in_dialect(FORMATS[stored.packed.dtype].in_dialect(fnuz=False))
        assert stored.scale is not None
        if not stored.scale.isfinite().all():
            raise ValueError(f"{name}.weight holds values that are not finite")
        scheme = written_scheme(stored)
        parts = {
            "weight": stored.packed.t() if transposed else stored.packed,
            "weight_scale": stored.scale.view(1) if scheme.block == "tensor" else stored.scale,
        }
        if stored.input_scale is not None:
            parts["input_scale"] = stored.input_scale.view(1)
        if stored.input_zero_point is not None:
            parts["input_zero_point"] = stored.input_zero_point.view(1).to(torch.int8)
        if scheme.rotation is not None:
            parts[ROTATION] = stored.packed.new_full((1,), scheme.rotation, dtype=torch.int32)
        self._shards.add({f"{name}.{part}": tensor for part, tensor in parts.items()})
        self._layers[scheme] += dict.fromkeys((name, alias))
        self._disk_names[alias] = name
        for obstacle in layer_obstacles(name, scheme, stored, transposed):
            self.note_obstacle(obstacle, name)
        return scheme

    def add_alias(self, name: str, alias: str) -> None:
        """The layer `name`, which has been added, also holds the rows of the module `alias`."""
        next(names for names in self._layers.values() if name in names).append(alias)
        self._disk_names[alias] = name

    def mark_experts(self, module: str) -> None:
        """The module of this name in memory has been written in 8 bits."""
        self._8_bit_experts.add(module)

    def mark_widened(self, stack: str, scheme: Scheme) -> None:
        """The stack of this name in memory has been written as floats, which `scheme` restores."""
        self._widened[scheme].append(stack)

    def note(self, message: str, *layers: str) -> None:
        """`finish` warns once of each message, with the layers in place of its `{}`."""
        self._notes[message] += layers

    def note_obstacle(self, obstacle: str, *layers: str) -> None:
        self.note(f"{obstacle} ({{}}); riffle8 reads them", *layers)

    def finish(self, config: Fields, model: Any) -> None:
        """model: the one that was written, or its skeleton."""
        self._shards.finish(weights_name(config))
        scheme_of = {name: scheme for scheme, names in self._layers.items() for name in names}
        modules = dict(model.named_modules())
        linear = [name for name, each in modules.items() if isinstance(each, nn.Linear)]
        # A layer that shares another's weight has none on disk, and so no scheme by its name.
        schemes = {name: scheme_of.get(name) for name in (*linear, *self._disk_names)}
        for_servers = is_transformers_model(model)  # only riffle8 reads the models of diffusers
        for obstacle, names in model_obstacles(model, schemes) if for_servers else ():
            self.note_obstacle(obstacle, *names)

        experts = [name for name, each in modules.items() if holds_experts(each)]
        floats = {*self._float_layers, *linear, *experts} - scheme_of.keys() - self._8_bit_experts
        heads = output_heads(model)
        named = [
            each
            for name in self._disk_names
            if modules.get(name) in heads
            for each in (name, self._disk_names[name])
        ]
        embeddings = {name for name, each in modules.items() if isinstance(each, nn.Embedding)}
        aliases = _in_other_classes(model, floats - embeddings) if for_servers else set()
        ignore = _ignore_entries(floats, aliases, set(scheme_of))
        quantization = self._quantization_config(ignore, set(named))
        notes = [text.format(first_names(names)) for text, names in self._notes.items() if names]
        if for_servers:
            for note in [_ONLY_FOR_RIFFLE8] if self._has_rotation else notes:
                warnings.warn(note, stacklevel=3)
        # Last, so that a folder that was cut short is never taken for a checkpoint.
        fields = without_quantization(config) | {"quantization_config": quantization}
        fields.pop(DEQUANTIZED, None)
        write_json(self._folder / CONFIG, fields)

    @property
    def _has_rotation(self) -> bool:
        return any(scheme.rotation for scheme in self._layers)

    def _quantization_config(self, ignore: list[str], heads: set[str]) -> Fields:
        version = FORMAT_VERSION if self._has_rotation else 1
        own: Fields = {"format_version": version, "inputs": {}}

        def group(name: str, scheme: Scheme, targets: list[str]) -> Fields:
            inputs, beyond_the_format = _input_arguments(scheme)
            own["inputs"] |= {name: beyond_the_format} if beyond_the_format else {}
            fields = {
                "targets": targets,
                "format": f"{_number_type(scheme)}-quantized"
                + f"-{ROTATED}" * bool(scheme.rotation),
                "weights": _arguments(scheme, dynamic=False) | _weight_strategy(scheme.block),
                "input_activations": inputs,
                "output_activations": None,
            }
            return {name: fields}

        groups: Fields = {}
        by_size = sorted(self._layers.items(), key=lambda item: -len(item[1]))
        for number, (scheme, names) in enumerate(by_size):
            # To a server a head is no Linear, so it is found only by its name.
            targets = names if number else ["Linear", *sorted(heads.intersection(names))]
            groups |= group(f"group_{number}", scheme, targets)
        for number, (scheme, names) in enumerate(self._widened.items()):
            own.setdefault("widened_experts", {}).update(
                group(f"widened_{number}", scheme, sorted(names))
            )
        formats = {str(each["format"]) for each in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": ignore,
            "kv_cache_scheme": None,
            OWN_KEY: own,
        }


def _ignore_entries(floats: set[str], aliases: set[str], quantized: set[str]) -> list[str]:
    """One pattern stands for all the experts of a layer, by whatever names a reader asks."""
    partly_8_bit = {each[1] for each in map(_IN_EXPERTS.fullmatch, quantized) if each}

    def entry(name: str) -> str:
        if (experts := _IN_EXPERTS.fullmatch(name)) and experts[1] not in partly_8_bit:
            return rf"re:{re.escape(experts[1])}($|\.)"
        # An alias is anchored, since it may also be the end of another layer's name.
        return name if name in floats else f"re:{re.escape(name)}$"

    return sorted(set(map(entry, floats | (aliases - quantized))))


def _in_other_classes(model: Any, names: set[str]) -> set[str]:
    """What the modules are called where a reader takes the model without its head, or with one."""
    prefix = f"{model.base_model_prefix}."
    if model.base_model is model and model.base_model_prefix:
        return {"lm_head", *(prefix + name for name in names)}  # a tied head needs no tensor
    return {name.removeprefix(prefix) for name in names}


def written_scheme(stored: Storage) -> Scheme:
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
    dtype = "int8" if stored.packed.dtype == torch.int8 else "fp8"
    return Scheme(dtype, block, rule, static, rotation=stored.spec.rotation)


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
