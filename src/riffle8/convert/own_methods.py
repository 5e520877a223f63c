"""Replacing the methods of a library's model that would get 8-bit weights wrong."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn

from riffle8.compat.transformers_internals import has_loaded_adapter
from riffle8.convert.float_weights import is_8_bit, weight_bytes
from riffle8.convert.kept_layers import is_diffusers_model, is_transformers_model
from riffle8.models.sharded_layers import is_sharded
from riffle8.runtime.stand_in import StandIn, remove_stand_ins


class SavePretrained(StandIn):
    """Pickles of whole models name this class."""

    __slots__ = ()
    method = "save_pretrained"
    write: ClassVar[Callable[..., None]]  # riffle8.checkpoints.save_pretrained fills this in

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        if is_sharded(model):
            raise ValueError("the model holds only one rank's share; save it before r8.parallelize")
        saves_adapter_alone = is_transformers_model(model) and has_loaded_adapter(model)
        if saves_adapter_alone or not _has_8_bit_weights(model):
            return self.original(model)(*args, **kwargs)
        return self.write(model, *args, **kwargs)


class MemoryFootprint(StandIn):
    """Pickles of whole models name this class."""

    __slots__ = ()
    method = "get_memory_footprint"

    def __call__(self, return_buffers: bool = True) -> int:
        buffers = self.model.buffers() if return_buffers else ()
        return weight_bytes(self.model) + sum(each.nbytes for each in buffers)


def install_own_methods(model: nn.Module) -> None:
    for module in model.modules():
        is_a_librarys = is_transformers_model(module) or is_diffusers_model(module)
        if is_a_librarys and (_has_8_bit_weights(module) or is_sharded(module)):
            for kind in (SavePretrained, MemoryFootprint):
                vars(module).pop(kind.method, None)
                kind.install(module)


def remove_own_methods(model: nn.Module) -> None:
    for module in model.modules():
        remove_stand_ins(module, SavePretrained, MemoryFootprint)


def _has_8_bit_weights(model: nn.Module) -> bool:
    return any(map(is_8_bit, model.parameters()))
