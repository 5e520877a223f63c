"""Turning a model's 8-bit layers back into float ones, in place."""

from collections import defaultdict
from typing import TypeVar

from torch import nn

from riffle8.compat.modules import own_parameters
from riffle8.convert.kept_layers import is_adapted
from riffle8.convert.linear_layers import is_conv1d
from riffle8.convert.own_methods import remove_own_methods
from riffle8.convert.small_changes import mark_dequantized, note_dequantized
from riffle8.host_memory import release_freed_memory
from riffle8.models.fusion import unfuse_model
from riffle8.models.sharded_layers import is_sharded
from riffle8.nn.experts import Experts
from riffle8.nn.linear import Linear, float_class_of
from riffle8.tensor import PackedTensor

ModelT = TypeVar("ModelT", bound=nn.Module)


def dequantize_model(model: ModelT) -> ModelT:
    """Give the model plain float layers with the values of its 8-bit ones, in place, and return it.

    The weights can be trained again, unless the model is frozen or holds a peft adapter.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if is_sharded(model):
        raise ValueError("the model holds only one rank's share; dequantize it before parallelize")
    unfuse_model(model)
    trains = _is_trainable(model)
    for slots in _packed_slots(model):
        module, name = slots[0]
        packed = own_parameters(module)[name]
        weight = nn.Parameter(packed.dequantize(packed.dtype).contiguous(), trains)
        for module, name in slots:
            module.register_parameter(name, weight)
            note_dequantized(module, name)
            if isinstance(module, Linear):
                vars(module).pop("smoothed", None)
                module.__class__ = float_class_of(type(module))
        release_freed_memory()
    for module in model.modules():
        if isinstance(module, Experts) and "float_class" in vars(module):
            module.__class__ = vars(module).pop("float_class")
        # peft took a converted Conv1D for an nn.Linear, and would merge into its transpose.
        if hasattr(module, "fan_in_fan_out") and any(map(is_conv1d, module.children())):
            vars(module)["fan_in_fan_out"] = True
    mark_dequantized(model)
    remove_own_methods(model)
    return model


def _packed_slots(model: nn.Module) -> list[list[tuple[nn.Module, str]]]:
    """For each PackedTensor, the modules that hold it and their names for it."""
    slots: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, parameter in own_parameters(module).items():
            if isinstance(parameter, PackedTensor):
                slots[id(parameter)].append((module, name))
    return list(slots.values())


def _is_trainable(model: nn.Module) -> bool:
    if any(map(is_adapted, model.modules())):
        return False
    flags = [each.requires_grad for each in model.parameters() if type(each) is nn.Parameter]
    return any(flags) or not flags
