"""Finding which of a model's tensors each stored tensor is."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from riffle8.checkpoints.contents import Contents, check_shape, not_a_layers_weight
from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.expert_matching import Stacks, match_stacks, stored_names
from riffle8.checkpoints.files import CONFIG, StoredTensor
from riffle8.checkpoints.joined_rows import JoinedRows
from riffle8.checkpoints.leftovers import account_for, warn_of_unused
from riffle8.checkpoints.names import Names
from riffle8.checkpoints.stacks import CodeStack
from riffle8.checkpoints.stored_layer import LayerSource, StoredLayer
from riffle8.compat.transformers_internals import optional_tensor_patterns
from riffle8.convert.expert_weights import holds_experts, stack_forms, why_not_convertible
from riffle8.convert.kept_layers import output_heads
from riffle8.convert.linear_layers import is_conv1d
from riffle8.convert.linear_weights import untie_embeddings
from riffle8.convert.scheme import Scheme

_EXPERT = re.compile(r"(.*\.experts\.)(\d+)(\..*)")
_ONLY_FOR_TRAINING = r"(^|\.)masked_spec_embed$"  # speech models are published without it


@dataclass
class Match:
    """Sources under the model's own names: of modules or of tensors."""

    layers: dict[str, LayerSource | JoinedRows] = field(default_factory=dict)  # modules
    weight_names: dict[str, str] = field(default_factory=dict)  # of those, in a float checkpoint
    stacks: Stacks = field(default_factory=dict)
    widened: dict[str, Scheme] = field(default_factory=dict)  # 8-bit stacks, stored as floats
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    derived: list[StoredTensor] = field(default_factory=list)  # merged or split on the way
    misshapen: list[StoredTensor] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # on disk, with no reason to be passed over
    # With both sides of a tie on disk, only their values tell whether it still holds.
    tied_on_disk: list[str] = field(default_factory=list)

    @property
    def code_stacks(self) -> dict[str, CodeStack]:
        return {name: each for name, each in self.stacks.items() if isinstance(each, CodeStack)}

    @property
    def is_8_bit(self) -> bool:
        return bool(self.layers or self.widened or self.code_stacks)


def match_tensors(model: Any, contents: Contents, *, strict: bool = True) -> Match:
    """Check the checkpoint against `model`, a skeleton. An 8-bit head is untied in it.

    strict: False leaves it to the caller to tell of float tensors that are missing, misshapen or
        unused, as they are when a model gets a new head.
    """
    state, names_of = model.state_dict(keep_vars=True), Names(model)
    match = Match(widened=_widened(model, contents), stacks=match_stacks(model, contents, names_of))
    stacked = {name for stack in match.stacks.values() for name in stored_names(stack)}
    layers = [each for each in contents.layers.values() if each.codes.name not in stacked]
    leftovers = _match_layers(model, contents, names_of, layers, match)
    found = {*match.stacks, *(f"{name}.weight" for name in match.layers)}

    for stored in (contents.others[name] for name in sorted(contents.others.keys() - stacked)):
        names, is_derived = names_of(stored.name)
        if not names and stored.name.endswith("_proj.bias"):  # Quark's name for a stack's
            names, is_derived = names_of(stored.name.removesuffix(".bias") + "_bias")
        if not names:
            leftovers.append(stored)
            continue
        if state[names[0]].is_floating_point():
            contents.check_is_float(stored)
        if is_derived:
            _check_has_siblings(stored, len(state[names[0]]), contents)
            match.derived.append(stored)
        elif not strict and stored.shape != state[names[0]].shape:
            match.misshapen.append(stored)
        else:
            check_shape(stored, stored.shape, state[names[0]].shape)
            if (other := match.tensors.setdefault(names[0], stored)) is not stored:
                leftovers.append(stored if other.name == names[0] else other)
                match.tensors[names[0]] = other if other.name == names[0] else stored
        found.update(names)

    match.unused = account_for(leftovers, model, contents)
    _untie_8_bit_heads(model, match)
    aliases = _aliases(model)
    for each in aliases:
        if len(stored_aliases := [name for name in each if name in match.tensors]) > 1:
            match.tied_on_disk += stored_aliases
    if strict:
        check_none_is_needed(
            [each[0] for each in aliases if found.isdisjoint(each)], model, contents
        )
        warn_of_unused(match.unused, model, contents)
    names_of.remember_source()
    return match


def _widened(model: nn.Module, contents: Contents) -> dict[str, Scheme]:
    widened = dict(contents.description.widened) if contents.description else {}
    layers = {name.rpartition(".")[0] for name in widened}
    stacks = {
        f"{name}.{stack}"
        for name, module in model.named_modules()
        if name in layers and holds_experts(module) and not why_not_convertible(module)
        for stack in stack_forms(module)
    }
    for name in sorted(stacks ^ widened.keys()):
        raise CheckpointError(
            f"the widened_experts in {contents.folder / CONFIG} do not fit the model at {name}"
        )
    return widened


def _check_has_siblings(stored: StoredTensor, count: int, contents: Contents) -> None:
    """For experts that transformers joins in a way of its own."""
    if (expert := _EXPERT.fullmatch(stored.name)) and expert[2] == "0":
        siblings = (f"{expert[1]}{index}{expert[3]}" for index in range(count))
        contents.check_complete([each for each in siblings if each not in contents.others])


def _match_layers(
    model: nn.Module, contents: Contents, names_of: Names, layers: list[StoredLayer], match: Match
) -> list[StoredTensor]:
    """Put the 8-bit layers into `match`, and give the codes that have no place there."""
    leftovers, rearranged = [], defaultdict(list)
    for layer in layers:
        # A family may store a weight as a bare parameter, to whose name the codes add ".weight".
        key = layer.weight_name if names_of(layer.weight_name)[0] else layer.name
        names, is_derived = names_of(key)
        if not names:
            leftovers.append(layer.codes)
        elif is_derived:
            rearranged[names[0]].append(layer)
        else:
            name, module = _linear_layer(model, names[0], layer)
            check_shape(layer.codes, layer.shape, module.get_parameter("weight").shape)
            source = LayerSource(layer, contents.scheme_of(layer, (name,)), is_conv1d(module))
            if match.layers.setdefault(name, source) is not source:
                raise CheckpointError(f"{layer.codes} is the second weight for {name}")
            match.weight_names[name] = key
    for parts in rearranged.values():
        match.layers |= _joined_layers(model, contents, names_of, parts)
    return leftovers


def _joined_layers(
    model: nn.Module, contents: Contents, names_of: Names, parts: list[StoredLayer]
) -> dict[str, JoinedRows]:
    try:
        traced = names_of.trace_rows({each.weight_name: each.shape[0] for each in parts})
    except (RuntimeError, ValueError, IndexError) as error:  # it does more than move rows
        raise not_a_layers_weight(parts[0].codes) from error
    joined = {}
    for weight, rows in traced.items():
        name, module = _linear_layer(model, weight, parts[0])
        if rows.shape[1:] != (1,) or is_conv1d(module):
            raise not_a_layers_weight(parts[0].codes)
        for part in parts:
            shape = (len(rows), *part.shape[1:])
            check_shape(part.codes, shape, module.get_parameter("weight").shape)
        sources = [LayerSource(each, contents.scheme_of(each, (name,)), False) for each in parts]
        joined[name] = JoinedRows(sources, rows.flatten().long())
    return joined


def _linear_layer(model: nn.Module, weight: str, layer: StoredLayer) -> tuple[str, nn.Module]:
    name, _, own = weight.rpartition(".")
    module = model.get_submodule(name)
    if own != "weight" or not (isinstance(module, nn.Linear) or is_conv1d(module)):
        raise not_a_layers_weight(layer.codes)
    return name, module


def _untie_8_bit_heads(model: nn.Module, match: Match) -> None:
    for head in output_heads(model) & {model.get_submodule(name) for name in match.layers}:
        head.register_parameter("weight", nn.Parameter(head.get_parameter("weight").detach()))
        untie_embeddings(model)


def check_none_is_needed(absent: list[str], model: Any, contents: Contents) -> None:
    """Raises for a missing tensor, unless the model says that it computes that one itself."""
    optional = (*(optional_tensor_patterns(model) or ()), _ONLY_FOR_TRAINING)
    contents.check_complete(
        [name for name in absent if not any(re.search(each, name) for each in optional)],
        "; if the model does not use it, as may hold for a pooler, load it by from_pretrained with "
        "quantization_config=r8.Riffle8Config(), which initializes it at random",
    )


def _aliases(model: nn.Module) -> list[list[str]]:
    """For each of the model's tensors, the names that it has."""
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        aliases[id(tensor)].append(name)
    return list(aliases.values())
