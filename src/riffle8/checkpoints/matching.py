"""Finding which of a model's tensors each stored tensor is."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from riffle8.checkpoints.contents import Contents
from riffle8.checkpoints.files import CheckpointError, StoredTensor
from riffle8.checkpoints.stacks import EXPERT_WEIGHT, CodeStack, FloatStack, stacking_order
from riffle8.checkpoints.stored_layer import LayerSource, StoredLayer
from riffle8.compat.transformers_internals import optional_tensor_patterns, spare_tensor_patterns
from riffle8.convert.expert_weights import STACKS, holds_experts, why_not_gated_mlps
from riffle8.convert.linear_weights import is_conv1d, output_heads, untie_embeddings
from riffle8.formats import FLOAT_DTYPES, FORMATS

_EXPERT = re.compile(r"(.*\.experts\.)(\d+)(\..*)")
_QUANTIZATION_TENSOR = re.compile(
    r"_quantizer\.|\.(qweight|qzeros|g_idx|pre_quant_scale"
    r"|(weight|input|output|activation|bias)_(global_)?(scale|zero_point|g_idx|shape)\w*)$"
)


@dataclass
class Match:
    """Sources under the model's own names: of modules in `layers`, and of tensors in the rest."""

    layers: dict[str, LayerSource] = field(default_factory=dict)
    code_stacks: dict[str, CodeStack] = field(default_factory=dict)
    float_stacks: dict[str, FloatStack] = field(default_factory=dict)
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    needs_transformers: bool = False  # some are merged, split or tied in a way that only it knows

    @property
    def is_8_bit(self) -> bool:
        return bool(self.layers or self.code_stacks)

    def sources_of_codes(self) -> dict[str, LayerSource]:
        """The linear layers under their names in memory, and the experts' under those on disk."""
        matrices = (each for stack in self.code_stacks.values() for each in stack.matrices)
        return self.layers | {each.stored.name: each for each in matrices}


def match_tensors(model: Any, contents: Contents) -> Match:
    """Check the checkpoint against `model`, a skeleton. An 8-bit head is untied in it."""
    state = model.state_dict(keep_vars=True)
    names_of, match, derived = _Names(model, state), Match(), set()
    stacked = _match_stacks(model, contents, names_of, match)
    merged: set[tuple[str, ...]] = set()  # experts that transformers joins in some other way
    spare = _matcher(spare_tensor_patterns(model))

    for layer in contents.layers.values():
        if f"{layer.name}.weight" in stacked:
            continue
        names, is_derived = names_of(f"{layer.name}.weight")
        if names or not spare(layer.codes.name):
            name, source = _layer_source(model, contents, layer, [] if is_derived else names)
            match.layers[name] = source
    for stored in sorted(contents.others.values(), key=lambda each: each.name):
        if stored.name in stacked:
            continue
        names, is_derived = names_of(stored.name)
        if not names:
            if not spare(stored.name):
                _check_unused(stored, contents)
            continue
        _check_dtype(stored, state[names[0]], contents)
        if is_derived:
            if (expert := _EXPERT.fullmatch(stored.name)) and expert.group(1, 3) not in merged:
                merged.add(expert.group(1, 3))
                siblings = (f"{expert[1]}{i}{expert[3]}" for i in range(len(state[names[0]])))
                check_complete(contents, [each for each in siblings if each not in contents.others])
            derived.update(names)
        else:
            _check_shape(stored, stored.shape, state[names[0]].shape)
            match.tensors[names[0]] = stored

    _untie_8_bit_heads(model, match)
    found = {*match.tensors, *match.float_stacks, *match.code_stacks, *derived}
    found |= {f"{name}.weight" for name in match.layers}
    match.needs_transformers = not _each_is_stored_once(model, contents, found) or bool(derived)
    return match


class _Names:
    """From a name on disk to those in the model."""

    def __init__(self, model: Any, state: dict[str, Tensor]) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._by_pattern = {key: each for each in self._converters for key in each.source_patterns}
        self._prefix, self._state = model.base_model_prefix, state

    def __call__(self, stored: str) -> tuple[list[str], bool]:
        """The names, and whether the values change on the way."""
        name, pattern = self._find(stored, self._converters)
        if name is None or pattern is None:
            return [] if name is None else [name], False
        targets = self._by_pattern[pattern].target_patterns
        return [name, *(name.replace(targets[0], each) for each in targets)], True

    def stack_of(self, module: str, matrix: str) -> tuple[str, int] | None:
        """The stack that holds each expert's `matrix`, and which of its parts that is."""
        name, pattern = self._find(f"{module}.0.{matrix}.weight", self._converters)
        if name is None:  # a family whose own checkpoints hold whole stacks
            for stack, matrices in STACKS.items():
                if matrix in matrices and (name := self._find(f"{module}.{stack}", [])[0]):
                    return name, matrices.index(matrix)
        elif pattern is not None and (order := stacking_order(self._by_pattern[pattern])):
            is_usual = len(order) == len(STACKS.get(name.rpartition(".")[2], ()))
            return (name, order.index(pattern)) if is_usual else None
        return None

    def _find(self, stored: str, converters: list) -> tuple[str | None, str | None]:
        from transformers.core_model_loading import rename_source_key

        for transforms in ((self._renamings, converters), ([], [])):
            name, pattern = rename_source_key(stored, *transforms, self._prefix, self._state)
            if name in self._state:
                return name, pattern
        return None, None


def _match_stacks(model: Any, contents: Contents, names_of: _Names, match: Match) -> set[str]:
    """Put the experts into `match`, and give the names on disk of the weights that this takes."""
    coded = {f"{name}.weight": layer for name, layer in contents.layers.items()}
    weights = filter(None, map(EXPERT_WEIGHT.fullmatch, (*coded, *contents.others)))
    highest: dict[tuple[str, ...], int] = defaultdict(int)
    for each in weights:
        key = each.group("module", "matrix")
        highest[key] = max(highest[key], int(each["expert"]))
    patterns: dict[str, dict[int, str]] = defaultdict(dict)
    for (module, matrix), last in sorted(highest.items()):
        if place := names_of.stack_of(module, matrix):
            patterns[place[0]][place[1]] = pattern = f"{module}.{{}}.{matrix}.weight"
            if last >= (count := len(model.get_parameter(place[0]))):
                raise CheckpointError(
                    f"{contents.folder} has {pattern.format(last)}, but only {count} experts"
                )

    taken: set[str] = set()
    for stack, by_part in patterns.items():
        (experts, rows, k), name = model.get_parameter(stack).shape, stack.rpartition(".")[2]
        parts = [by_part.get(part) for part in range(len(STACKS[name]))]
        if None in parts:
            missing = STACKS[name][parts.index(None)]
            raise CheckpointError(f"{contents.folder} lacks the experts' {missing} for {stack}")
        keys = [part.format(expert) for expert in range(experts) for part in parts if part]
        check_complete(
            contents, [each for each in keys if not (each in coded or each in contents.others)]
        )
        shape = (rows // len(parts), k)
        if coded.keys().isdisjoint(keys):
            for stored in (floats := [contents.others[key] for key in keys]):
                _check_dtype(stored, model.get_parameter(stack), contents)
                _check_shape(stored, stored.shape, shape)
            match.float_stacks[stack] = FloatStack(name, floats)
        else:
            sources = [_matrix_source(contents, key, shape) for key in keys]
            match.code_stacks[stack] = CodeStack(name, sources)
        taken.update(keys)
    _check_8_bit_experts(model, match)
    return taken


def _matrix_source(contents: Contents, key: str, shape: tuple[int, int]) -> LayerSource:
    if key in contents.others:
        raise CheckpointError(f"{contents.others[key]} is not 8-bit, but others of its layer are")
    layer = contents.layers[key.removesuffix(".weight")]
    _check_shape(layer.codes, layer.shape, shape)
    assert contents.description is not None
    return LayerSource(layer, layer.scheme(contents.description), transposed=False)


def _check_8_bit_experts(model: nn.Module, match: Match) -> None:
    for stack, source in match.code_stacks.items():
        name, codes = stack.rpartition(".")[0], source.matrices[0].stored.codes
        module = model.get_submodule(name)
        if not holds_experts(module):
            raise _not_linear(codes)
        if reason := why_not_gated_mlps(module):
            raise CheckpointError(f"{codes} is 8-bit, but experts that {reason} cannot be")
        if any(f"{name}.{other}" not in match.code_stacks for other in STACKS):
            raise CheckpointError(f"{codes} is 8-bit, but not all matrices of its expert are")


def _matcher(patterns: Iterable[str] | None) -> Callable[[str], bool]:
    return lambda name: any(re.search(pattern, name) for pattern in patterns or ())


def _layer_source(
    model: nn.Module, contents: Contents, layer: StoredLayer, names: list[str]
) -> tuple[str, LayerSource]:
    name = names[0].removesuffix(".weight") if names else ""
    module = model.get_submodule(name) if names else None
    if module is None or not (isinstance(module, nn.Linear) or is_conv1d(module)):
        raise _not_linear(layer.codes)
    _check_shape(layer.codes, layer.shape, module.get_parameter("weight").shape)
    assert contents.description is not None
    scheme = layer.scheme(contents.description, (name,))
    return name, LayerSource(layer, scheme, is_conv1d(module))


def _not_linear(stored: StoredTensor) -> CheckpointError:
    if ".experts." in stored.name:
        return CheckpointError(
            f"{stored} is an 8-bit expert weight, and those are read only as one matrix for each "
            "expert of a gated MLP"
        )
    return CheckpointError(f"{stored} is 8-bit, but is not the weight of one of the model's layers")


def _check_unused(stored: StoredTensor, contents: Contents) -> None:
    """Old buffers and other tasks' heads can be passed over, but nothing that changes a weight."""
    in_8_bit_layer = stored.name.rpartition(".")[0] in contents.layers
    if in_8_bit_layer or stored.dtype in FORMATS or _QUANTIZATION_TENSOR.search(stored.name):
        raise CheckpointError(f"{stored} is a quantization tensor that its format does not explain")


def _check_dtype(stored: StoredTensor, tensor: Tensor, contents: Contents) -> None:
    if not tensor.is_floating_point() or stored.dtype in FLOAT_DTYPES:
        return
    if contents.description is None:
        raise CheckpointError(
            f"{stored} is {stored.dtype_code}, but the configuration describes no quantization"
        )
    if stored.dtype in FORMATS:
        raise _not_linear(stored)
    raise CheckpointError(f"{stored} is {stored.dtype_code}, neither float nor an 8-bit format")


def _check_shape(stored: StoredTensor, shape: tuple[int, ...], expected: Sequence[int]) -> None:
    if shape != tuple(expected):
        raise CheckpointError(f"{stored} has shape {shape}, not {tuple(expected)}")


def _untie_8_bit_heads(model: nn.Module, match: Match) -> None:
    for head in output_heads(model) & {model.get_submodule(name) for name in match.layers}:
        head.register_parameter("weight", nn.Parameter(head.get_parameter("weight").detach()))
        untie_embeddings(model)


def _each_is_stored_once(model: Any, contents: Contents, found: set[str]) -> bool:
    """Raises for a missing tensor, unless the model says that it computes that one itself."""
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        aliases[id(tensor)].append(name)
    counts = {names[0]: len(found.intersection(names)) for names in aliases.values()}
    optional = _matcher(optional_tensor_patterns(model))
    check_complete(contents, [name for name in counts if not counts[name] and not optional(name)])
    # With both sides of a tie on disk, only their values tell whether it still holds.
    return all(count == 1 for count in counts.values())


def check_complete(contents: Contents, missing: list[str]) -> None:
    if missing:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise CheckpointError(f"{contents.folder} lacks the tensor {missing[0]}{others}")
