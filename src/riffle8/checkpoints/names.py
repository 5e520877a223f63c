"""Between the names that a model's tensors have on disk, and those that they have in memory."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from riffle8.compat.transformers_internals import set_source_conversions, source_conversions
from riffle8.convert.expert_weights import StackForm, is_llama4, stack_forms

EXPERT_WEIGHT = re.compile(r"(?P<module>.*)\.(?P<expert>\d+)\.(?P<matrix>\w+)\.weight")

_STACK_OF_MATRIX = {
    "gate_proj": ("gate_up_proj",),
    "up_proj": ("gate_up_proj", "up_proj"),
    "gate_up_proj": ("gate_up_proj",),
    "down_proj": ("down_proj",),
}


class Names:
    """From a name on disk to those in the model, as transformers would read it."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self._transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in self._transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in self._transforms if isinstance(each, WeightConverter)]
        self._by_pattern = {key: each for each in self._converters for key in each.source_patterns}
        self._model, self._state = model, model.state_dict(keep_vars=True)

    def __call__(self, stored: str) -> tuple[list[str], bool]:
        """The names, and whether the values change on the way."""
        name, pattern = self._find(stored, self._converters)
        if name is None or pattern is None:
            return [] if name is None else [name], False
        targets = self._by_pattern[pattern].target_patterns
        return [name, *(name.replace(targets[0], each) for each in targets)], True

    def trace_rows(self, heights: Mapping[str, int]) -> dict[str, Tensor]:
        """For matrices on disk that one converter takes: what it makes of their rows' numbers."""
        name, pattern = self._find(next(iter(heights)), self._converters)
        converter = copy.deepcopy(self._by_pattern[pattern])
        numbers = torch.arange(sum(heights.values()), dtype=torch.float64, device="cpu")
        for stored, own in zip(heights, numbers.split(list(heights.values())), strict=True):
            pattern = self._find(stored, self._converters)[1]
            converter.add_tensor(name, stored, pattern, own.unsqueeze(1))
        return converter.convert(name, model=self._model, config=self._model.config)

    def whole_stack(self, stored: str) -> str | None:
        """The stack of experts that this tensor is, in one orientation or the other."""
        name, pattern = self._find(stored, self._converters)
        steps = [] if pattern is None else self._by_pattern[pattern].operations
        only_turned = all(getattr(each, "check_dims", False) for each in steps)
        is_stack = name is not None and form_of(self._model, name) is not None
        return name if is_stack and only_turned and all(map(_is_transpose, steps)) else None

    def stack_of(self, module: str, matrix: str) -> tuple[str, int] | None:
        """The stack that holds each expert's `matrix`, and which of its parts that is."""
        name, pattern = self._find(f"{module}.0.{matrix}.weight", self._converters)
        if name is None:  # a family whose own checkpoints hold whole stacks
            for stack in _STACK_OF_MATRIX.get(matrix, ()):
                name = self._find(f"{module}.{stack}", [])[0]
                if name and (form := form_of(self._model, name)) and matrix in form.matrices:
                    return name, form.matrices.index(matrix)
        elif pattern is not None and (order := _stacking_order(self._by_pattern[pattern])):
            form = form_of(self._model, name)
            if form and form.parts == len(order) and not form.transposed:
                return name, order.index(pattern)
        return None

    def remember_source(self) -> None:
        """Have the model saved under the names that have been looked up."""
        set_source_conversions(self._model, [each for each in self._transforms if each.was_used()])

    def _find(self, stored: str, converters: list) -> tuple[str | None, str | None]:
        from transformers.core_model_loading import rename_source_key

        prefix = self._model.base_model_prefix
        for transforms in ((self._renamings, converters), ([], [])):
            name, pattern = rename_source_key(stored, *transforms, prefix, self._state)
            if name in self._state:
                return name, pattern
        return None, None


def form_of(model: Any, name: str) -> StackForm | None:
    """None unless the tensor of this name in memory is a stack of experts."""
    module_name, _, own = name.rpartition(".")
    module = model.get_submodule(module_name)
    forms = stack_forms(module) if own.endswith("_proj") else {}
    stacks = [getattr(module, each, None) for each in forms]
    is_stack = all(isinstance(each, Tensor) and each.dim() == 3 for each in stacks)
    return forms.get(own) if is_stack else None


def as_on_disk(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renamed, and merged or split, as the model's source had them, or else as its family does."""
    from transformers.core_model_loading import revert_weight_conversion

    with torch.no_grad():
        return revert_weight_conversion(model, tensors)


def matrix_names(model: Any, stack: str) -> tuple[list[str], bool]:
    """A stack's matrices on disk, expert by expert, and whether transformers reads them."""
    module, form = stack.rpartition(".")[0], form_of(model, stack)
    assert form is not None
    count = len(model.get_parameter(stack))
    # Each matrix stands in as one number, its place in the stack, which shows where it goes.
    places = torch.arange(count * form.parts, dtype=torch.float32, device="cpu")
    for holder in (model, _as_its_family(model)):
        if any(_stacking_order(each) for each in source_conversions(holder) or ()):
            found = as_on_disk(holder, {stack: places.view(count, form.parts, 1)})
            if len(found) == len(places) and all(map(EXPERT_WEIGHT.fullmatch, found)):
                names = sorted(found, key=lambda name: found[name].item())
                return [name.removesuffix(".weight") for name in names], True
    # Only the module is renamed: a rule for another layer's gate_proj would catch the experts' too.
    [probe] = as_on_disk(model, {f"{module}.probe": places})
    prefix = probe.removesuffix(".probe")
    names = [f"{prefix}.{expert}.{each}" for expert in range(count) for each in form.matrices]
    # For a compressed checkpoint, transformers builds Llama 4's experts of linear layers.
    return names, is_llama4(model.get_submodule(module))


def split_weights(model: Any) -> list[str]:
    """For each weight that transformers would split on loading, the pattern of its first part."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return [
        each.target_patterns[0]
        for each in get_model_conversion_mapping(model)
        if len(each.target_patterns) > 1 and each.source_patterns[0].endswith(".weight")
    ]


def _as_its_family(model: Any) -> Any:
    """A stand-in that is saved by all the family's rules, even those that its source left out."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    prefixes = [each for each in source_conversions(model) or () if isinstance(each, PrefixChange)]
    used = [each.source_patterns for each in prefixes]
    rules = get_model_conversion_mapping(model, add_legacy=False)
    stand_in = copy.copy(model)
    set_source_conversions(
        stand_in,
        [
            each
            for each in rules
            if not isinstance(each, PrefixChange) or each.source_patterns in used
        ],
    )
    return stand_in


def _is_transpose(step: Any) -> bool:
    return type(step).__name__ == "Transpose"


def _stacking_order(converter: Any) -> Sequence[str] | None:
    """The patterns of a stack's matrices, if stacking is all that transformers' converter does."""
    operations = getattr(converter, "operations", ())
    steps = [(type(each).__name__, getattr(each, "dim", None)) for each in operations]
    patterns = converter.source_patterns
    plain = [("MergeModulelist", 0), ("Concatenate", 1)][: len(patterns)]
    return patterns if steps == plain and len(converter.target_patterns) == 1 else None
