"""Giving a model its tensors one at a time: 8-bit weights as they are, float ones quantized."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from riffle8.checkpoints.files import Progress
from riffle8.checkpoints.joined_rows import JoinedRows
from riffle8.checkpoints.matching import Match
from riffle8.checkpoints.placement import Placement, Slot
from riffle8.checkpoints.stored_layer import LayerSource
from riffle8.compat.modules import own_buffers, own_parameters
from riffle8.convert.expert_weights import (
    StackForm,
    find_experts,
    install_experts,
    pack_stack,
    stack_forms,
)
from riffle8.convert.linear_weights import WeightGroup, find_weights
from riffle8.convert.scheme import Scheme
from riffle8.convert.small_changes import (
    mark_dequantized,
    note_dequantized,
    warn_of_unknown_changes,
)
from riffle8.functional import preshuffle
from riffle8.ops.cuts import Cut
from riffle8.parallel.sharding import Sharding
from riffle8.parallel.weights import pack_part, pack_stack_part
from riffle8.tensor import PackedTensor

_Source = LayerSource | JoinedRows


class Filler:
    """Takes each tensor from `match` if it is there, and from the model itself if not."""

    def __init__(
        self,
        model: nn.Module,
        match: Match,
        scheme: Scheme,
        skipped: set[nn.Module],
        placement: Placement,
        sharding: Sharding | None,
    ) -> None:
        self._model, self._match, self._scheme, self._skipped = model, match, scheme, skipped
        self._placement, self._sharding = placement, sharding
        state = model.state_dict(keep_vars=True)
        self._sources = {id(state[name]): source for name, source in match.tensors.items()}
        self._placeholders = [state[name] for name in match.tensors]  # or ids could be reused

    def fill(self, progress: Progress) -> None:
        model, match = self._model, self._match
        stored = _stored_groups(model, match)
        if match.is_8_bit:
            groups, stacks = list(stored), (*match.code_stacks, *match.widened)
            experts = {name.rpartition(".")[0] for name in stacks}
        else:
            groups = find_weights(model, self._skipped, head=self._scheme.head)
            experts = set(find_experts(model, self._skipped))
            if groups or experts:
                warn_of_unknown_changes(model)
        converted = {(layer, "weight") for group in groups for layer in group.layers}
        stacked = sorted(experts | {name.rpartition(".")[0] for name in match.stacks})
        for module in map(model.get_submodule, stacked):
            converted |= {(module, name) for name in stack_forms(module)}

        # Largest first: the memory needed to quantize it is then free again for what follows.
        groups.sort(key=lambda each: -each.weight.numel())
        steps: list[Callable[[], None]] = [
            *(partial(self._install_experts, name, name in experts) for name in stacked),
            *(partial(self._install, group, stored.get(group)) for group in groups),
            *(partial(self._move, slots) for slots in _other_tensors(model, converted)),
        ]
        for done, step in enumerate(steps, 1):
            step()
            progress(done, len(steps))
        mark_dequantized(model)

    def _cut(self, module: nn.Module, name: str) -> Cut | None:
        return None if self._sharding is None else self._sharding.cuts.get((module, name))

    def _values(self, tensor: Tensor, cut: Cut | None, device: torch.device) -> Tensor:
        if id(tensor) in self._sources:
            return self._sources[id(tensor)].read(device, tensor.dtype, cut)
        if cut is None:
            return tensor.detach().to(device)
        return cut.copy_of(tensor.detach(), device)

    def _install(self, group: WeightGroup, source: _Source | None) -> None:
        slots = [(layer, "weight") for layer in group.layers]
        cut, device = self._cut(*slots[0]), self._placement.runs_on(slots[0])
        if source is not None:
            weight = source.read(device, group.weight.dtype, cut)
            if self._skipped.isdisjoint(group.layers):
                group.install(preshuffle(weight))
            else:
                group.install_floats(weight.dequantize(weight.dtype))
                note_dequantized(group.layers[0], "weight")
        elif self._sharding is None or cut is None:
            matrix = group.as_matrix(self._values(group.weight, None, device))
            group.install(self._scheme.pack(matrix))
        else:
            values, ranks = self._values(group.weight, cut, device), self._sharding.ranks
            group.install(pack_part(values, self._scheme, cut, ranks))
        self._placement.settle(slots)

    def _install_experts(self, module_name: str, in_8_bits: bool) -> None:
        module, stacks = self._model.get_submodule(module_name), {}
        for name, form in stack_forms(module).items():
            path, old, cut = (
                f"{module_name}.{name}",
                module.get_parameter(name),
                self._cut(module, name),
            )
            turned_cut, device = (
                cut and form.turned_cut(cut),
                self._placement.runs_on((module, name)),
            )
            if (source := self._match.stacks.get(path)) is None:
                values = form.turned(self._values(old, cut, device))
            else:
                values = source.read(device, old.dtype, turned_cut)
            if in_8_bits and module not in self._skipped:
                stacks[name] = self._packed_stack(values, path, form, turned_cut)
            else:
                floats = (
                    values.dequantize(old.dtype) if isinstance(values, PackedTensor) else values
                )
                module.register_parameter(name, nn.Parameter(form.turned(floats).contiguous()))
                if in_8_bits:
                    note_dequantized(module, name)
            del values  # before the next stack is read
        if stacks:
            install_experts(module, stacks)
        for name in stack_forms(module):
            self._placement.settle([(module, name)])

    def _packed_stack(
        self, values: Tensor, name: str, form: StackForm, cut: Cut | None
    ) -> PackedTensor:
        if isinstance(values, PackedTensor):
            return preshuffle(values)
        scheme = self._match.widened.get(name, self._scheme)
        if self._sharding is None or cut is None:
            return pack_stack(values, form, scheme)
        return pack_stack_part(values, form, scheme, cut, self._sharding.ranks)

    def _move(self, slots: list[Slot]) -> None:
        module, name = slots[0]
        old = (own_parameters(module) | own_buffers(module))[name]
        assert old is not None
        new = self._values(old, self._cut(module, name), self._placement.rests_on(slots[0]))
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        for module, name in slots:
            parameters = own_parameters(module)
            table: dict = parameters if name in parameters else own_buffers(module)
            table[name] = new
        self._placement.settle(slots)


def _stored_groups(model: nn.Module, match: Match) -> dict[WeightGroup, _Source]:
    """Each 8-bit layer on disk, with the layers that are tied to it and have no codes there."""
    modules = {model.get_submodule(name): name for name in match.layers}
    tied: dict[int, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        if isinstance(module, nn.Linear) and module not in modules:
            tied[id(module.weight)].append(module)
    return {
        WeightGroup(name, (module, *tied[id(module.weight)])): match.layers[name]
        for module, name in modules.items()
    }


def _other_tensors(model: nn.Module, converted: set[tuple[nn.Module, str]]) -> list[list[Slot]]:
    """For each tensor but the `converted` ones, the places that hold it."""
    slots: dict[int, list[Slot]] = defaultdict(list)
    for module in model.modules():
        for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            if tensor is not None and (module, name) not in converted:
                slots[id(tensor)].append((module, name))
    return list(slots.values())
