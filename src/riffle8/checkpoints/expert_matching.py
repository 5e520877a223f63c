"""Finding a model's stacks of experts on disk, as single matrices or as 3-D tensors."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from riffle8.checkpoints.contents import Contents, check_shape
from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.files import StoredTensor
from riffle8.checkpoints.names import EXPERT_WEIGHT, Names, form_of
from riffle8.checkpoints.stacks import CodeStack, FloatStack, layer_slices, slices
from riffle8.checkpoints.stored_layer import LayerSource, StoredLayer
from riffle8.convert.expert_weights import holds_experts, stack_forms, why_not_convertible

Stacks = dict[str, FloatStack | CodeStack]  # by their names in memory


def match_stacks(model: Any, contents: Contents, names: Names) -> Stacks:
    stacks = dict(_stacks_of_matrices(model, contents, names))
    for name, stack in _whole_stacks(model, contents, names):
        if stacks.setdefault(name, stack) is not stack:
            raise CheckpointError(f"{contents.folder} holds {name} both whole and expert by expert")
    for name, stack in stacks.items():
        if isinstance(stack, CodeStack):
            _check_8_bit_experts(model, name, stack.matrices[0].stored.codes, stacks)
    return stacks


def stored_names(stack: FloatStack | CodeStack) -> set[str]:
    if isinstance(stack, FloatStack):
        return {each.name for each in stack.matrices}
    return {each.stored.codes.name for each in stack.matrices}


def _shape(model: Any, stack: str) -> tuple[int, ...]:
    """As `[E, parts * N, K]`."""
    form = form_of(model, stack)
    assert form is not None
    return tuple(form.turned(model.get_parameter(stack)).shape)


def _stacks_of_matrices(
    model: Any, contents: Contents, names: Names
) -> Iterator[tuple[str, FloatStack | CodeStack]]:
    coded = {f"{name}.weight" for name in contents.layers}
    highest: dict[tuple[str, ...], int] = defaultdict(int)
    for each in filter(None, map(EXPERT_WEIGHT.fullmatch, (*coded, *contents.others))):
        key = each.group("module", "matrix")
        highest[key] = max(highest[key], int(each["expert"]))
    patterns: dict[str, dict[int, str]] = defaultdict(dict)
    for (module, matrix), last in sorted(highest.items()):
        if place := names.stack_of(module, matrix):
            patterns[place[0]][place[1]] = pattern = f"{module}.{{}}.{matrix}.weight"
            if last >= (count := len(model.get_parameter(place[0]))):
                raise CheckpointError(
                    f"{contents.folder} has {pattern.format(last)}, but only {count} experts"
                )

    for stack, by_part in patterns.items():
        (experts, rows, k), form = _shape(model, stack), form_of(model, stack)
        assert form is not None
        for part, matrix in enumerate(form.matrices):
            if part not in by_part:
                raise CheckpointError(f"{contents.folder} lacks the experts' {matrix} for {stack}")
        keys = [by_part[part].format(i) for i in range(experts) for part in range(form.parts)]
        contents.check_complete(
            [key for key in keys if not (key in coded or key in contents.others)]
        )
        shape = (rows // form.parts, k)
        if coded.isdisjoint(keys):
            for stored in (floats := [contents.others[key] for key in keys]):
                contents.check_is_float(stored)
                check_shape(stored, stored.shape, shape)
            yield stack, FloatStack(floats, form.parts)
        else:
            yield stack, CodeStack([_matrix(contents, key, shape) for key in keys], form.parts)


def _matrix(contents: Contents, key: str, shape: tuple[int, int]) -> LayerSource:
    if key in contents.others:
        raise CheckpointError(f"{contents.others[key]} is not 8-bit, but others of its layer are")
    layer = contents.layers[key.removesuffix(".weight")]
    check_shape(layer.codes, layer.shape, shape)
    return LayerSource(layer, contents.scheme_of(layer), transposed=False)


def _whole_stacks(
    model: Any, contents: Contents, names: Names
) -> Iterator[tuple[str, FloatStack | CodeStack]]:
    layers: dict[str, StoredLayer] = {each.codes.name: each for each in contents.layers.values()}
    tensors = (*contents.others.values(), *(each.codes for each in layers.values()))
    found = {
        stack: each
        for each in tensors
        if len(each.shape) == 3
        and (
            stack := names.whole_stack(each.name)
            or names.whole_stack(each.name.removesuffix(".weight"))
        )
    }
    # A square stack does not show which way it lies, but the other one of its layer does.
    turned = {
        stack.rpartition(".")[0]: each.shape != _shape(model, stack)
        for stack, each in found.items()
        if each.shape[1] != each.shape[2]
    }
    for stack, stored in found.items():
        module, form, (experts, n, k) = (
            stack.rpartition(".")[0],
            form_of(model, stack),
            _shape(model, stack),
        )
        assert form is not None
        transposed = (
            turned.get(module, form.transposed) if n == k else stored.shape == (experts, k, n)
        )
        if stored.shape not in ((experts, n, k), (experts, k, n)):
            check_shape(stored, stored.shape, model.get_parameter(stack).shape)
        if (layer := layers.get(stored.name)) is None:
            contents.check_is_float(stored)
            yield stack, FloatStack(slices(stored, transposed=transposed), parts=1)
        else:
            scheme = contents.scheme_of(layer, (module, f"{module}.0.{form.matrices[0]}"))
            yield stack, CodeStack(layer_slices(layer, scheme, transposed=transposed), parts=1)


def _check_8_bit_experts(model: Any, stack: str, codes: StoredTensor, stacks: Stacks) -> None:
    name = stack.rpartition(".")[0]
    module = model.get_submodule(name)
    reason = why_not_convertible(module) if holds_experts(module) else "have a forward of their own"
    if reason:
        raise CheckpointError(f"{codes} is 8-bit, but experts that {reason} cannot be")
    if not all(isinstance(stacks.get(f"{name}.{each}"), CodeStack) for each in stack_forms(module)):
        raise CheckpointError(f"{codes} is 8-bit, but not all matrices of its expert are")
